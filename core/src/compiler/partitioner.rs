//! What the compiler asks of a layout with several shards or places.

use super::Request;
use crate::ir::{Position, Program, Type};
use crate::ops::Op;
use crate::{Error, Result};

/// The axis along which a batch is shared out.
pub const BATCH: &str = "batch";

/// The stages that make one place's program of one that was written for a single device, in their order.
pub trait Partitioner: Send + Sync {
    /// The copies of the program that this replica needs: one for each size that its shards have.
    fn shares(&self, request: Request) -> Result<Vec<Share>>;

    /// Marks where the shards of a recorded program must exchange values.
    fn mark(&self, program: Program) -> Result<Program>;

    /// Gives the nodes of the forward pass their stages and splits, which their gradients inherit.
    fn place(&mut self, program: Program) -> Result<Program>;

    /// The replica's program, from a compiled one for each of [`Self::shares`].
    fn merge(&mut self, request: Request, programs: Vec<Program>) -> Result<Program>;

    /// This place's stage, if the replica has several.
    fn stage(&self) -> Option<usize>;

    /// A stage's piece of the replica's program.
    fn cut(&self, program: &Program, stage: usize) -> Result<Program>;

    /// The bytes of scratch memory that one of its collectives takes.
    fn scratch(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> usize;
}

/// What one copy of a program is compiled for.
pub struct Share {
    /// Which copy it is.
    pub position: Position,
    /// The types of its inputs.
    pub inputs: Vec<Option<Type>>,
}

impl Share {
    /// A shard's weight in the batch is part of its program, so its rows are fixed.
    pub(super) fn leaves_free(&self, axis: &str) -> bool {
        axis != BATCH || self.position.shard.is_none()
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        match self.position.shard {
            Some(shard) if shard.rows < shard.of => {
                error.context(format!("cannot run on {} of the batch's {} rows", shard.rows, shard.of))
            }
            _ => error,
        }
    }
}
