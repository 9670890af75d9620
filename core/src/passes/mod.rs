//! The stages of the compiler. Each maps a program to a program, and [`crate::compiler`] has their order.

mod adapters;
mod autodiff;
mod expand;
mod fuse;
mod join_losses;
mod lower;
mod own_loss;
mod precision;
mod probe;
mod prune;
mod purify;
mod recognize;
mod recompute;
mod simplify;
mod sink;
mod stabilize;
mod update_early;

pub(crate) use adapters::factor_adapters;
pub(crate) use autodiff::{differentiate, pull_back};
pub(crate) use expand::{expand_all, expand_unsupported, has_second_derivative};
pub use fuse::fuse;
pub(crate) use join_losses::join_losses;
pub(crate) use lower::{Lowered, axis_sizes, bind, lower};
pub(crate) use precision::{join_biases, mark_activations, narrow};
pub use probe::Culprit;
pub(crate) use probe::{culprit, probe};
pub use prune::prune;
pub use purify::purify;
pub(crate) use recognize::recognize;
pub(crate) use recompute::Recomputation;
pub(crate) use simplify::simplify;
pub(crate) use stabilize::stabilize;
pub(crate) use update_early::update_early;

/// A pass that only makes a program faster or leaner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Replaces attention, norms and other functions that are spelled out by ops of their own.
    Recognize,
    /// Folds constants, cancels transposes and joins slices.
    Simplify,
    /// Has products and norms take over the small ops around them, and read frozen weights in the form that suits them.
    Absorb,
    /// Joins elementwise ops.
    Fuse,
    /// Updates each weight as soon as its gradient is there, and drops the activations that cost next to nothing.
    Schedule,
}

impl Pass {
    /// In the order in which they run.
    pub const ALL: [Self; 5] = [Self::Recognize, Self::Simplify, Self::Absorb, Self::Fuse, Self::Schedule];

    /// What users call it.
    pub fn name(self) -> &'static str {
        ["recognize", "simplify", "absorb", "fuse", "schedule"][self as usize]
    }
}

/// Which optional passes run. By default, those that are a [`Pass`] do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Passes {
    /// For each [`Pass`], whether it is left out.
    pub skipped: [bool; Pass::ALL.len()],
    /// Have products take their operands in `bf16`, and activations lie in it. Only this one changes more than the last bits.
    pub bf16: bool,
    /// Leave out what would let the layout change the order of a library's sums.
    pub same_bits: bool,
}

impl Passes {
    /// Leaves out those that change no bit, as the reference does.
    pub fn skip_exact_ones(&mut self) {
        for pass in [Pass::Absorb, Pass::Fuse, Pass::Schedule] {
            self.skipped[pass as usize] = true;
        }
    }

    /// Whether a pass runs.
    pub fn has(&self, pass: Pass) -> bool {
        !self.skipped[pass as usize]
    }
}
