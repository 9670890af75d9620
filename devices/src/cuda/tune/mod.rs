//! Rewrites a compiled program so that a GPU passes over its memory less often.

mod joins;

use polyreme_core::Result;
use polyreme_core::ir::Program;
use polyreme_core::passes::{Pass, Passes, fuse, prune};

use crate::narrow_weights::keep_narrow;

pub(super) fn tune(mut program: Program, passes: Passes) -> Result<Program> {
    if passes.has(Pass::Absorb) {
        program = prune(keep_narrow(program)?);
        program = prune(joins::join(program, passes)?);
    }
    if passes.has(Pass::Fuse) {
        program = fuse(program)?;
    }
    Ok(program)
}
