//! What holds for every GPU, and so needs no driver.

use polyreme_core::device::{Demand, Device, Kernel};
use polyreme_core::ir::{Program, Type};
use polyreme_core::ops::{Binary, Conv, MatMul, Op};
use polyreme_core::passes::{Pass, Passes, fuse};
use polyreme_core::{Result, bail};

use super::recipes::Recipe;

/// A device for which programs can be compiled and measured, but not run.
pub struct AnyGpu;

impl Device for AnyGpu {
    fn prepare(&self, op: &dyn Op, _: &[&Type], _: &[&Type]) -> Result<Box<dyn Kernel>> {
        bail!(Invalid, "{} needs a real GPU to run", op.name())
    }

    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        Recipe::of(op, inputs, outputs, 0).is_ok()
    }

    /// An op that is left to the host takes a copy of each operand.
    fn demand(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Demand> {
        Ok(match Recipe::of(op, inputs, outputs, 0) {
            Ok(recipe) => Demand { scratch: recipe.scratch, launches: recipe.steps.len() },
            Err(_) => Demand { scratch: 0, launches: inputs.len() + outputs.len() },
        })
    }

    /// cuBLAS adds no bias, so that joins the chain after the product.
    fn tune(&self, program: Program, passes: Passes) -> Result<Program> {
        if !passes.has(Pass::Fuse) {
            return Ok(program);
        }
        fuse(&program.rewrite(|b, node, inputs| match inputs {
            &[left, right, bias] if node.op::<MatMul>().is_some() || node.op::<Conv>().is_some() => {
                let product = b.add(node.operation.clone(), &[left, right], Vec::new())?[0];
                b.apply_all(Binary::Add, &[product, bias]).map(Some)
            }
            _ => Ok(None),
        })?)
    }
}
