//! What holds for every GPU, and so needs no driver.

use polyreme_core::device::{Demand, Device, Kernel};
use polyreme_core::ir::{Program, Type};
use polyreme_core::ops::Op;
use polyreme_core::passes::Passes;
use polyreme_core::{Result, bail};

use super::Task;
use super::paths::{Limits, Paths, Target};
use super::recipes::{Recipe, Step};

/// A recent GPU with all libraries.
const TARGET: Target = Target { paths: Paths::ALL, limits: Limits::REAL };

/// A device for which programs can be compiled and measured, but not run.
pub struct AnyGpu;

impl Device for AnyGpu {
    fn prepare(&self, op: &dyn Op, _: &[&Type], _: &[&Type]) -> Result<Box<dyn Kernel>> {
        bail!(Invalid, "{} needs a real GPU to run", op.name())
    }

    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        Recipe::of(op, inputs, outputs, TARGET, 0).is_ok()
    }

    fn demand(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Demand> {
        Ok(demand(Task { op, inputs, outputs }, TARGET))
    }

    fn spares_passes(&self) -> bool {
        true
    }

    fn tune(&self, program: Program, passes: Passes) -> Result<Program> {
        super::tune::tune(program, passes)
    }
}

pub(super) fn demand(Task { op, inputs, outputs }: Task, target: Target) -> Demand {
    let Ok(recipe) = Recipe::of(op, inputs, outputs, target, 0) else {
        // An op that is left to the host takes a copy of each operand.
        return Demand { launches: inputs.len() + outputs.len(), ..Demand::of_one_pass(inputs, outputs) };
    };
    Demand {
        scratch: recipe.scratch,
        launches: recipe.steps.len(),
        traffic: recipe.steps.iter().map(Step::traffic).sum(),
    }
}
