//! Rewrites a compiled program for the CPU's kernels. No rule here changes a bit of any result.

mod chains;
mod products;

use chains::prepare_chains;
use polyreme_core::Result;
use polyreme_core::ir::Program;
use polyreme_core::ops::{MatMul, Mixed, Reduce, Standardize};
use polyreme_core::passes::{Pass, Passes, fuse, prune};
use products::absorb_into_products;

use super::Isa;
use super::batch_norm::join_gates;
use super::frozen::use_forms;
use super::rounding::absorb_casts;
use super::update::absorb_sums;
use crate::narrow_weights::keep_narrow;

pub(super) fn tune(isa: Isa, mut program: Program, passes: Passes) -> Result<Program> {
    if passes.has(Pass::Absorb) {
        program = absorb(isa, program)?;
    }
    if passes.has(Pass::Fuse) {
        program = join_gates(program)?;
        if program.contains(|node| node.op::<Standardize>().is_some() || node.op::<Reduce>().is_some()) {
            program = prune(prepare_chains(&program)?);
        }
        program = fuse(program)?;
    }
    Ok(program)
}

/// Has kernels take over the work of their neighbours.
fn absorb(isa: Isa, mut program: Program) -> Result<Program> {
    if program.contains(|node| node.op::<MatMul>().is_some()) {
        program = prune(absorb_into_products(&program)?);
    }
    if program.contains(|node| node.op::<Mixed>().is_some()) {
        program = prune(keep_narrow(program)?);
        if isa.has_bf16() {
            program = prune(absorb_casts(&program)?);
        }
    }
    if program.contains(|node| node.operation.name() == "scatter_add") {
        program = prune(absorb_sums(&program)?);
    }
    use_forms(isa, program)
}
