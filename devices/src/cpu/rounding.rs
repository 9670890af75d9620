//! Has the products of `bf16` round weights as they read them, so that no rounded copy is made or kept.

use polyreme_core::ir::{Builder, Node, Operation, Program, Type, Value};
use polyreme_core::ops::{Cast, Conv, ConvInputGrad, LinearCrossEntropy, MatMul, Mixed, Op};
use polyreme_core::{DType, Result};

/// A mixed product, of which some factors lie in memory as `f32` and have yet to be rounded.
#[derive(Debug)]
pub(super) struct Rounding(pub Mixed);

impl Op for Rounding {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        self.0.infer(inputs)
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.0.flops(inputs, outputs)
    }

    fn attributes(&self) -> Option<String> {
        self.0.attributes()
    }
}

/// The inputs that a kernel can read in either type.
fn either_type(b: &Builder, op: &dyn Op, inputs: &[Value]) -> &'static [usize] {
    let conv = op.downcast::<Conv>().or(op.downcast::<ConvInputGrad>().map(|gradient| &gradient.conv));
    if inputs.iter().any(|&input| b.ty(input).elements() == 0) {
        &[]
    } else if op.downcast::<MatMul>().is_some() {
        &[0, 1]
    } else if conv.is_some_and(|conv| conv.groups == 1) {
        &[1]
    } else if op.downcast::<LinearCrossEntropy>().is_some() {
        &[2]
    } else {
        &[]
    }
}

/// What a cast has made a value of, unless that is computed: the cast then joins its chain, and halves what is kept.
fn stored_source(b: &Builder, value: Value) -> Option<Value> {
    let (_, source) = b.made_by::<Cast>(value).filter(|&(_, source)| b.dtype(source) == DType::F32)?;
    let mut maker: &Node = b.producer(source)?;
    while maker.is_view() {
        maker = b.producer(maker.inputs[0])?;
    }
    (!matches!(maker.operation, Operation::Compute(_))).then_some(source)
}

pub(super) fn absorb_casts(program: &Program) -> Result<Program> {
    program.rewrite(|b, node, inputs| {
        let Some(mixed) = node.op::<Mixed>() else { return Ok(None) };
        let mut operands = inputs.to_vec();
        for &index in either_type(b, &*mixed.op, inputs) {
            operands[index] = stored_source(b, inputs[index]).unwrap_or(inputs[index]);
        }
        (operands != inputs).then(|| b.apply_all(Rounding(mixed.clone()), &operands)).transpose()
    })
}
