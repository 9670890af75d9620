//! A matrix product together with the transposes around it.

use polyreme_core::ir::Type;
use polyreme_core::ops::{MatMul, Op, Transpose};
use polyreme_core::{DType, Result};

use crate::cpu::frozen::Panels;

#[derive(Clone, Debug, Default)]
pub(in crate::cpu) struct Product {
    pub op: MatMul,
    /// The transposes of the left and of the right input. Each leaves the last axis where it is.
    pub operand_orders: [Option<Transpose>; 2],
    /// The same, of the result.
    pub result_order: Option<Transpose>,
    /// How the right input is packed, if it is.
    pub panels: Option<Panels>,
}

fn ordered(order: &Option<Transpose>, ty: &Type) -> Result<Type> {
    match order {
        Some(order) => Ok(order.infer(&[ty])?.remove(0)),
        None => Ok(ty.clone()),
    }
}

impl Product {
    fn operands(&self, inputs: &[&Type]) -> Result<[Type; 2]> {
        let right = match self.panels {
            Some(panels) => Type::fixed(DType::F32, &panels.sizes),
            None => ordered(&self.operand_orders[1], inputs[1])?,
        };
        Ok([ordered(&self.operand_orders[0], inputs[0])?, right])
    }
}

impl Op for Product {
    fn name(&self) -> &str {
        "matmul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let result = self.op.infer(&[&self.operands(inputs)?.each_ref(), &inputs[2..]].concat())?;
        Ok(vec![ordered(&self.result_order, &result[0])?])
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.operands(inputs).map_or(0, |operands| self.op.flops(&operands.each_ref(), outputs))
    }
}
