//! Has products and convolutions of `f32` take their operands in `bf16`. They still add up in `f32`.
//!
//! It runs before the gradients are taken, so those of the products are narrow too, and those of the weights wide.

use crate::ir::Program;
use crate::ops::{Binary, Conv, ConvInputGrad, LinearCrossEntropy, MatMul};
use crate::{DType, Result};

pub(crate) fn narrow_products(program: &Program) -> Result<Program> {
    program.rewrite(|b, node, inputs| {
        if let Some(&op) = node.op::<LinearCrossEntropy>().filter(|_| b.dtype(inputs[1]) == DType::F32) {
            return b.apply_all(LinearCrossEntropy { rounds: true, ..op }, inputs).map(Some);
        }
        let is_product =
            node.op::<MatMul>().is_some() || node.op::<Conv>().is_some() || node.op::<ConvInputGrad>().is_some();
        if !is_product || b.dtype(inputs[0]) != DType::F32 {
            return Ok(None);
        }
        // Each use of a value has a cast of its own, so that the parts of its gradient add up in `f32`.
        let operands = [b.cast(inputs[0], DType::Bf16)?, b.cast(inputs[1], DType::Bf16)?];
        let product = b.add(node.operation.clone(), &operands, Vec::new())?[0];
        let wide = b.cast(product, DType::F32)?;
        Ok(Some(vec![inputs.get(2).map_or(Ok(wide), |&bias| b.apply(Binary::Add, &[wide, bias]))?]))
    })
}
