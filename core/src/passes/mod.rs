//! The road from a program as it was built to one that can be planned. Each stage maps a program to a program.

mod inline;
mod prune;
mod rewrite;
mod simplify;
mod specialize;

pub(crate) use inline::inline;
pub use prune::prune;
pub(crate) use rewrite::rewrite;

use crate::autodiff::differentiate;
use crate::device::Device;
use crate::ir::{Node, Operation, Program, Value};
use crate::{Array, Result, ensure};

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

/// A program in which all axes are fixed, and every op is a view or has a kernel.
pub enum Compiled {
    /// It does all that was asked.
    Whole(Program),
    /// It gives the predicate of a `cond` whose branches give different types. What follows can be compiled only when
    /// that is known.
    Question(Program),
}

/// The program that computes `fetch`, and has the effects of `program`, for inputs shaped like `inputs`.
///
/// `inputs` has one entry for each input of the program; those that nothing needs may be missing. `decisions` are the
/// answers to the questions of earlier calls.
pub fn compile(
    program: &Program,
    inputs: &[Option<Array>],
    fetch: &[Value],
    decisions: &[bool],
    device: &dyn Device,
    passes: Passes,
) -> Result<Compiled> {
    let mut program = program.clone();
    program.main.results = fetch.to_vec();
    program.verify()?;
    let finish = |program| {
        let mut program = prune(program);
        if passes.simplify {
            program = prune(simplify::simplify(&program, device)?);
        }
        if program.main.nodes.iter().any(differentiates) {
            program = prune(differentiate(&inline::purify(&program)?)?);
        }
        Ok(program)
    };
    match specialize::specialize(&prune(program), inputs, decisions)? {
        Compiled::Whole(program) => finish(program).map(Compiled::Whole),
        Compiled::Question(program) => {
            // It is run to find the answer, and run again with the rest, and a race could go otherwise then.
            ensure!(
                !program.main.communicates(),
                Invalid,
                "after a go block or a channel, both branches of a cond must give the same types"
            );
            finish(program).map(Compiled::Question)
        }
    }
}

fn differentiates(node: &Node) -> bool {
    matches!(node.operation, Operation::Gradients)
        || node.blocks.iter().flat_map(|block| &block.nodes).any(differentiates)
}
