//! The road from a program as it was built to one that can be planned. Each stage maps a program to a program.

mod prune;
mod rewrite;
mod simplify;
mod specialize;

pub use prune::prune;
pub(crate) use rewrite::rewrite;

use crate::autodiff::differentiate;
use crate::device::Device;
use crate::ir::{Program, Value};
use crate::{Array, Result};

/// Which optional passes run. None of them changes what a program means.
#[derive(Clone, Copy, Debug)]
pub struct Passes {
    /// Fold constants, and cancel and absorb transposes.
    pub simplify: bool,
}

impl Default for Passes {
    fn default() -> Self {
        Self { simplify: true }
    }
}

/// The program that computes `fetch`, and has the effects of `program`, for inputs shaped like `inputs`.
///
/// `inputs` has one entry for each input of the program; those that nothing needs may be missing.
/// In the result all axes are fixed, and every op is a view or has a kernel.
pub fn compile(
    program: &Program,
    inputs: &[Option<Array>],
    fetch: &[Value],
    device: &dyn Device,
    passes: Passes,
) -> Result<Program> {
    let mut program = program.clone();
    program.main.results = fetch.to_vec();
    program.verify()?;
    let mut program = prune(specialize::specialize(&prune(program), inputs)?);
    if passes.simplify {
        program = prune(simplify::simplify(&program, device)?);
    }
    Ok(prune(differentiate(&program)?))
}
