//! The reference engine: each node in turn, on the calling thread, into fresh memory. It shares no code with the
//! planner, so that comparing the two tests the planner.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::channels::{ChannelCall, Payload};
use super::fibers::{Fiber, Port, Task, drive};
use super::{Prepared, Preparer, Run, Workers};
use crate::at_once::launch;
use crate::communicator::Transfer;
use crate::device::Launch;
use crate::ir::{Block, Node, Operation, Program, Type, Value};
use crate::{Array, Result, Store};

pub(super) struct Interpreter {
    /// Each under the first output of its node.
    kernels: HashMap<Value, Prepared>,
    /// Each under the address of its op.
    transfers: HashMap<usize, Arc<dyn Transfer>>,
}

impl Interpreter {
    pub fn new(program: &Program, preparer: &Preparer) -> Result<Self> {
        let mut kernels = HashMap::new();
        let mut nodes = program.main.nodes.iter().collect::<Vec<&Node>>();
        let mut transfers = HashMap::new();
        while let Some(node) = nodes.pop() {
            if let Operation::Collective(op) = &node.operation {
                transfers.insert(Arc::as_ptr(op).addr(), preparer.collective(program, node, &**op)?);
            }
            nodes.extend(node.blocks.iter().flat_map(|block| &block.nodes));
            if let Operation::Compute(op) = &node.operation
                && !op.is_view()
            {
                kernels.insert(node.outputs[0], preparer.node(program, node, &**op)?);
            }
        }
        Ok(Self { kernels, transfers })
    }

    pub fn run(&self, run: &Run, variables: &mut Store) -> Result<Vec<Array>> {
        let shared = &Shared { interpreter: self, run, variables: Mutex::new(variables) };
        let mut results = Vec::new();
        let slot = &mut results;
        let main = Fiber::new(|port| {
            Box::pin(async move {
                Walker { shared, port }.block(&run.program.main, Vec::new()).await.map(|values| *slot = values)
            })
        });
        drive(main, None, run.canceller)?;
        Ok(results)
    }
}

struct Shared<'s> {
    interpreter: &'s Interpreter,
    run: &'s Run<'s>,
    variables: Mutex<&'s mut Store>,
}

/// Walks the main block or a `go` block.
struct Walker<'a, 's> {
    shared: &'a Shared<'s>,
    port: Port<'a>,
}

impl<'a, 's> Walker<'a, 's> {
    fn variables(&self) -> MutexGuard<'a, &'s mut Store> {
        self.shared.variables.lock().expect("nothing panics under it")
    }

    fn block(&self, block: &'a Block, arguments: Vec<Array>) -> Task<'_, Vec<Array>> {
        Box::pin(async move {
            let mut last_uses: HashMap<Value, usize> = HashMap::new();
            for (position, node) in block.nodes.iter().enumerate() {
                last_uses.extend(node.inputs.iter().map(|&input| (input, position)));
            }
            last_uses.extend(block.results.iter().map(|&result| (result, usize::MAX)));
            let mut values: HashMap<Value, Array> = block.arguments.iter().copied().zip(arguments).collect();
            for (position, node) in block.nodes.iter().enumerate() {
                let inputs: Vec<Array> = node.inputs.iter().map(|input| values[input].clone()).collect();
                for input in node.inputs.iter().filter(|input| last_uses[input] == position) {
                    values.remove(input);
                }
                let outputs = self.node(node, inputs).await?;
                values.extend(node.outputs.iter().copied().zip(outputs));
            }
            Ok(block.results.iter().map(|result| values[result].clone()).collect())
        })
    }

    async fn node(&self, node: &'a Node, mut inputs: Vec<Array>) -> Result<Vec<Array>> {
        let shared = self.shared;
        let run = self.shared.run;
        let types = run.program.types_of(&node.outputs);
        Ok(match &node.operation {
            Operation::Compute(op) if op.is_view() => vec![inputs[0].reshape(&types[0].shape.sizes())?],
            Operation::Compute(_) => {
                let kernel = &shared.interpreter.kernels[&node.outputs[0]];
                launch(Some(run), kernel.scratch(), &inputs, &types, Workers::ALONE, |launch| {
                    kernel.run(launch, run.tracks.first(), run.accelerator)
                })?
            }
            Operation::Collective(op) => {
                let transfer = &shared.interpreter.transfers[&Arc::as_ptr(op).addr()];
                let exchange = |launch: &Launch| {
                    // SAFETY: `launch` holds the memory until the transfer is done or abandoned.
                    unsafe { transfer.clone().start(launch) }?;
                    run.await_transfer(&**transfer, run.tracks.first())
                };
                launch(Some(run), transfer.scratch(), &inputs, &types, Workers::ALONE, exchange)?
            }
            Operation::Constant(array) => vec![array.clone()],
            Operation::Input(index) => run.inputs[*index].iter().cloned().collect(),
            Operation::Load(id) => vec![self.variables().array(run.program.variable(*id)).clone()],
            Operation::Store(id) => {
                *self.variables().array(run.program.variable(*id)) = inputs.remove(0);
                Vec::new()
            }
            Operation::Cond => {
                let holds = inputs.remove(0).item()? != 0.0;
                self.block(&node.blocks[usize::from(!holds)], inputs).await?
            }
            Operation::While | Operation::Rewind => self.repeat(node, inputs).await?,
            Operation::Go => {
                self.port
                    .start(Fiber::new(|port| {
                        Box::pin(async move { Walker { shared, port }.block(&node.blocks[0], inputs).await.map(drop) })
                    }))
                    .await;
                Vec::new()
            }
            Operation::Communicate(what) => {
                let inputs = inputs.iter().map(|input| Payload::from_slice(input.bytes())).collect();
                let array = |(ty, bytes): (&Type, Payload)| {
                    if bytes.is_empty() {
                        Array::zeros(ty.dtype, &ty.shape.sizes())
                    } else {
                        Array::from_bytes(ty.dtype, &ty.shape.sizes(), &bytes)
                    }
                };
                let answers = self.port.call(ChannelCall { what, origin: &node.origin, inputs }).await?;
                types.into_iter().zip(answers).map(array).collect::<Result<_>>()?
            }
            Operation::Gradients => unreachable!("the autodiff pass has replaced it"),
        })
    }

    async fn repeat(&self, node: &'a Node, mut all: Vec<Array>) -> Result<Vec<Array>> {
        let state = node.blocks[1].results.len();
        let mut tape = Vec::new();
        let mut trips = 0;
        while self.block(&node.blocks[0], all.clone()).await?[0].item()? != 0.0 {
            if matches!(node.operation, Operation::Rewind) {
                tape.push(all[..state].to_vec());
            }
            let next = self.block(&node.blocks[1], all.clone()).await?;
            all.splice(..state, next);
            self.port.trip(&mut trips).await;
        }
        let carried = all.len() - (node.outputs.len() - state);
        while let Some(earlier) = tape.pop() {
            all.splice(..state, earlier);
            let next = self.block(&node.blocks[2], all.clone()).await?;
            all.splice(carried.., next);
            self.port.trip(&mut trips).await;
        }
        all.drain(state..carried);
        Ok(all)
    }
}
