//! An op of `f32` whose operands lie in memory as `bf16`.

use std::sync::Arc;

use super::Op;
use crate::ir::{Builder, Operation, Type, Value};
use crate::{DType, Result};

/// The op on its inputs, with those of `bf16` widened, and with its outputs rounded to these types. A product or attention
/// whose operands are `bf16` may also round what it multiplies on the way. It is made after gradients are taken.
#[derive(Clone, Debug)]
pub struct Mixed {
    /// The op.
    pub op: Arc<dyn Op>,
    /// The element type of each output.
    pub outputs: Vec<DType>,
}

fn widened(dtype: DType) -> DType {
    if dtype == DType::Bf16 { DType::F32 } else { dtype }
}

impl Mixed {
    /// The op inside, if it is mixed, and else itself.
    pub fn inner(op: &dyn Op) -> &dyn Op {
        op.downcast::<Self>().map_or(op, |mixed| &*mixed.op)
    }
}

impl Op for Mixed {
    fn name(&self) -> &str {
        self.op.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let wide = Vec::from_iter(inputs.iter().map(|ty| Type::new(widened(ty.dtype), ty.shape.clone())));
        let mut outputs = self.op.infer(&Vec::from_iter(&wide))?;
        for (output, &dtype) in outputs.iter_mut().zip(&self.outputs) {
            output.dtype = dtype;
        }
        Ok(outputs)
    }

    fn resolve(&self, b: &Builder, inputs: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        let Some(op) = self.op.resolve(b, inputs)? else { return Ok(None) };
        Ok(Some(Arc::new(Self { op, outputs: self.outputs.clone() })))
    }

    fn can_expand(&self) -> bool {
        true
    }

    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let wide = inputs.iter().map(|&input| b.cast(input, widened(b.dtype(input)))).collect::<Result<Vec<_>>>()?;
        // An op that is only a few elementwise ones joins the casts in one chain.
        let spelled_out = if self.op.is_large() { None } else { self.op.expand(b, &wide)? };
        let outputs = match spelled_out {
            Some(outputs) => outputs,
            None => b.add(Operation::Compute(self.op.clone()), &wide, Vec::new())?.into_vec(),
        };
        outputs.into_iter().zip(&self.outputs).map(|(output, &dtype)| b.cast(output, dtype).map(Some)).collect()
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.op.flops(inputs, outputs)
    }

    fn in_place(&self, output: usize, input: usize) -> bool {
        self.op.in_place(output, input)
    }

    fn attributes(&self) -> Option<String> {
        self.op.attributes()
    }
}
