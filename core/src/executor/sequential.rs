//! The reference engine: each node in turn, on the calling thread, into fresh memory. It shares no code with the
//! planner, so that comparing the two tests the planner.

use std::collections::HashMap;
use std::sync::atomic::AtomicPtr;

use polyreme_profiler::Track;

use super::{Prepared, Preparer, Run, Workers};
use crate::device::{Device, Launch, Operand, Stream};
use crate::ir::{Block, Node, Operation, Origin, Program, Type, Value};
use crate::ops::Op;
use crate::{Array, Result, Scope};

/// Runs one op that is a view or has a kernel, at once.
pub fn evaluate(device: &dyn Device, op: &dyn Op, inputs: &[Array]) -> Result<Vec<Array>> {
    let types: Vec<Type> = inputs.iter().map(Array::ty).collect();
    let types: Vec<&Type> = types.iter().collect();
    let outputs = op.infer(&types)?;
    let outputs: Vec<&Type> = outputs.iter().collect();
    if op.is_view() {
        return Ok(vec![inputs[0].reshape(&outputs[0].shape.sizes())?]);
    }
    let prepared = Preparer { device, recorder: None }.op(op, &types, &outputs, &Origin::default())?;
    launch(device, &prepared, inputs, &outputs, None)
}

fn launch(
    device: &dyn Device,
    kernel: &Prepared,
    inputs: &[Array],
    types: &[&Type],
    track: Option<&Track>,
) -> Result<Vec<Array>> {
    let mut outputs: Vec<Array> =
        types.iter().map(|ty| Array::zeros(ty.dtype, &ty.shape.sizes())).collect::<Result<_>>()?;
    let mut scratch = device.allocate(kernel.scratch())?;
    let mut ranges: Vec<(*mut u8, usize)> =
        inputs.iter().map(|input| (input.bytes().as_ptr().cast_mut(), input.bytes().len())).collect();
    for bytes in outputs.iter_mut().map(Array::bytes_mut).chain([Ok(&mut scratch[..])]) {
        let bytes = bytes?;
        ranges.push((bytes.as_mut_ptr(), bytes.len()));
    }
    let bases: Vec<AtomicPtr<u8>> = ranges.iter().map(|&(address, _)| AtomicPtr::new(address)).collect();
    let mut operands: Vec<Operand> =
        ranges.iter().enumerate().map(|(base, &(_, bytes))| Operand { base, offset: 0, bytes }).collect();
    let scratch = operands.pop().expect("pushed last");
    let (read, written) = operands.split_at(inputs.len());
    // SAFETY: the inputs are borrowed, and the outputs and scratch are fresh memory that only this function holds.
    kernel.run(&unsafe { Launch::new(read, written, scratch, &bases, Workers::ALONE) }, track)?;
    device.wait(None, device.record(Stream::COMPUTE)?)?;
    Ok(outputs)
}

/// The kernels of a program, each under the first output of its node.
pub(super) struct Interpreter(HashMap<Value, Prepared>);

impl Interpreter {
    pub fn new(program: &Program, preparer: &Preparer) -> Result<Self> {
        let (mut kernels, mut nodes) = (HashMap::new(), program.main.nodes.iter().collect::<Vec<&Node>>());
        while let Some(node) = nodes.pop() {
            nodes.extend(node.blocks.iter().flat_map(|block| &block.nodes));
            if let Operation::Compute(op) = &node.operation
                && !op.is_view()
            {
                kernels.insert(node.outputs[0], preparer.node(program, node, &**op)?);
            }
        }
        Ok(Self(kernels))
    }

    pub fn run(&self, run: &Run, scope: &mut Scope) -> Result<Vec<Array>> {
        self.block(run, scope, &run.program.main, &[])
    }

    fn block(&self, run: &Run, scope: &mut Scope, block: &Block, arguments: &[Array]) -> Result<Vec<Array>> {
        let mut last_uses: HashMap<Value, usize> = HashMap::new();
        for (position, node) in block.nodes.iter().enumerate() {
            last_uses.extend(node.inputs.iter().map(|&input| (input, position)));
        }
        last_uses.extend(block.results.iter().map(|&result| (result, usize::MAX)));
        let mut values: HashMap<Value, Array> = block.arguments.iter().copied().zip(arguments.to_vec()).collect();
        for (position, node) in block.nodes.iter().enumerate() {
            let inputs: Vec<Array> = node.inputs.iter().map(|input| values[input].clone()).collect();
            for input in node.inputs.iter().filter(|input| last_uses[input] == position) {
                values.remove(input);
            }
            values.extend(node.outputs.iter().copied().zip(self.node(run, scope, node, inputs)?));
        }
        Ok(block.results.iter().map(|result| values[result].clone()).collect())
    }

    fn node(&self, run: &Run, scope: &mut Scope, node: &Node, mut inputs: Vec<Array>) -> Result<Vec<Array>> {
        let types = run.program.types_of(&node.outputs);
        Ok(match &node.operation {
            Operation::Compute(op) if op.is_view() => vec![inputs[0].reshape(&types[0].shape.sizes())?],
            Operation::Compute(_) => {
                launch(run.device, &self.0[&node.outputs[0]], &inputs, &types, run.tracks.first())?
            }
            Operation::Constant(array) => vec![array.clone()],
            Operation::Input(index) => run.inputs[*index].iter().cloned().collect(),
            Operation::Load(id) => scope.get(&run.program.variable(*id).name).into_iter().cloned().collect(),
            Operation::Store(id) => {
                scope.set(&run.program.variable(*id).name, inputs.remove(0));
                Vec::new()
            }
            Operation::Cond => {
                self.block(run, scope, &node.blocks[usize::from(inputs[0].item()? == 0.0)], &inputs[1..])?
            }
            Operation::While => {
                while self.block(run, scope, &node.blocks[0], &inputs)?[0].item()? != 0.0 {
                    let state = self.block(run, scope, &node.blocks[1], &inputs)?;
                    inputs.splice(..state.len(), state);
                }
                inputs.truncate(node.outputs.len());
                inputs
            }
            Operation::Gradients => unreachable!("the autodiff pass has replaced it"),
        })
    }
}
