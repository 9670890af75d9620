//! What branches, loops and `go` share: a condition, and a block that is being recorded.

use polyreme_core::ensure;
use polyreme_core::ir::{Block, Operation, Origin, Value};

use crate::{DType, Dim, Graph, Result, Tensor};

/// A condition.
#[derive(Clone)]
pub enum Truth {
    /// It is known now.
    Known(bool),
    /// It is a traced scalar.
    Traced(Tensor),
}

impl Truth {
    #[track_caller]
    pub(super) fn of(tensor: &Tensor) -> Result<Self> {
        let single = tensor.dtype() == DType::Bool && tensor.shape().iter().all(|&dim| dim == Dim::Fixed(1));
        ensure!(
            single,
            Invalid,
            "the condition{} must be a single bool, not {}; compare, or reduce with max or min",
            tensor.graph().origin(),
            tensor.ty()
        );
        Ok(if tensor.is_traced() { Self::Traced(tensor.reshape(&[])?) } else { Self::Known(tensor.item()? != 0.0) })
    }

    pub(super) fn tensor(self) -> Tensor {
        match self {
            Self::Known(truth) => Tensor::scalar(truth),
            Self::Traced(tensor) => tensor,
        }
    }
}

/// An open block. If an error leaves it behind, it is thrown away.
pub(super) struct Open {
    graph: Option<Graph>,
}

impl Open {
    /// Opens a block, and gives its arguments.
    pub fn new(graph: &Graph, operands: &[Value], is_loop: bool) -> Result<(Self, Vec<Tensor>)> {
        let mut state = graph.state();
        let arguments = state.main.open(operands)?;
        state.readings.open_block(is_loop);
        Ok((Self { graph: Some(graph.clone()) }, graph.traced(arguments)))
    }

    pub fn close(mut self) -> Block {
        self.end().expect("it is open until now")
    }

    fn end(&mut self) -> Option<Block> {
        let graph = self.graph.take()?;
        let mut state = graph.state();
        state.readings.close_block();
        Some(state.main.close())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.end();
    }
}

/// Adds a node that owns blocks.
pub(super) fn add(
    graph: &Graph,
    origin: Origin,
    operation: Operation,
    inputs: &[Value],
    blocks: Vec<Block>,
) -> Result<Vec<Tensor>> {
    let mut state = graph.state();
    state.main.origin = origin;
    state.main.place = state.place;
    state.readings.note_blocks(&blocks);
    Ok(graph.traced(state.main.add_capturing(operation, inputs, blocks)?))
}
