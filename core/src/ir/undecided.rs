//! Values whose type depends on the branch that a `cond` takes.
//!
//! Such a value has the element type of the first branch, and an unknown size wherever the branches differ. That is
//! enough to go on building. The executor finds out which branch runs before it plans the rest, and each node is
//! checked again then.

use super::{Block, Builder, Dim, Operation, Type, Value};
use crate::ops::Cast;
use crate::{Result, ensure};

/// What is not known of a value, beyond its sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Undecided {
    Element,
    Rank,
}

/// The type that stands for the results of both branches.
pub(super) fn either(first: &Type, second: &Type) -> Type {
    let dim = |(axis, &dim): (usize, &Dim)| {
        if first.rank() == second.rank() && second.shape[axis] == dim { dim } else { Dim::Unknown }
    };
    Type { dtype: first.dtype, shape: first.shape.iter().enumerate().map(dim).collect() }
}

impl Builder {
    /// Whether a value may turn out to have another element type than it has now.
    pub fn is_undecided(&self, value: Value) -> bool {
        self.undecided.contains_key(&value)
    }

    /// What is undecided about each of a new node's `outputs`.
    pub(super) fn undecided_outputs(
        &mut self,
        operation: &Operation,
        inputs: &[Value],
        blocks: &[Block],
        outputs: usize,
    ) -> Result<Vec<Option<Undecided>>> {
        let inherited: Vec<Undecided> = inputs.iter().filter_map(|input| self.undecided.get(input).copied()).collect();
        ensure!(
            !inherited.contains(&Undecided::Rank),
            Invalid,
            "the number of axes of an input depends on a branch, so it can only be fetched; reshape it in the branches"
        );
        let is_cast = matches!(operation, Operation::Compute(op) if op.downcast::<Cast>().is_some());
        let inherited = inherited.first().copied().filter(|_| !is_cast);
        let (Operation::Cond, [on_true, on_false]) = (operation, blocks) else {
            return Ok(vec![inherited; inherited.map_or(0, |_| outputs)]);
        };
        let mut found = Vec::new();
        for (&first, &second) in on_true.results.iter().zip(&on_false.results) {
            let one = self.ty(first).clone();
            let other = self.ty(second).clone();
            self.disagreed = self.is_lowering() && one != other;
            ensure!(!self.disagreed, Invalid, "its branches give {one} and {other}");
            let own = if one.rank() != other.rank() {
                Some(Undecided::Rank)
            } else {
                (one.dtype != other.dtype).then_some(Undecided::Element)
            };
            found.push(
                own.or([first, second].iter().find_map(|result| self.undecided.get(result).copied())).or(inherited),
            );
        }
        Ok(found)
    }
}
