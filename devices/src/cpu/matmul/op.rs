//! A matrix product together with the transposes around it.

use polyreme_core::ir::Type;
use polyreme_core::ops::{MatMul, Op, Transpose};
use polyreme_core::{DType, Result};

use crate::cpu::frozen::Panels;

#[derive(Clone, Debug, Default)]
pub(in crate::cpu) struct Product {
    pub op: MatMul,
    /// The transposes of the left and of the right input, and of the result. Each leaves the last axis where it is.
    pub orders: [Option<Transpose>; 3],
    /// How the right input is packed, if it is.
    pub panels: Option<Panels>,
}

impl Product {
    fn ordered(&self, index: usize, ty: &Type) -> Result<Type> {
        self.orders[index].as_ref().map_or_else(|| Ok(ty.clone()), |order| Ok(order.infer(&[ty])?.remove(0)))
    }

    fn operands(&self, inputs: &[&Type]) -> Result<[Type; 2]> {
        let right = match self.panels {
            Some(panels) => Type::fixed(DType::F32, &panels.sizes),
            None => self.ordered(1, inputs[1])?,
        };
        Ok([self.ordered(0, inputs[0])?, right])
    }
}

impl Op for Product {
    fn name(&self) -> &str {
        "matmul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let result = self.op.infer(&[&self.operands(inputs)?.each_ref(), &inputs[2..]].concat())?;
        Ok(vec![self.ordered(2, &result[0])?])
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.operands(inputs).map_or(0, |operands| self.op.flops(&operands.each_ref(), outputs))
    }
}
