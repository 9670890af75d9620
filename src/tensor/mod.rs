//! The tensor, and how an op reaches a program or runs at once. Its ops are in the files beside this one.

mod activations;
mod arithmetic;
mod eager;
mod reduce;
mod replicas;
mod shape;

use std::fmt;

pub use arithmetic::Operand;
use polyreme_core::eager::Eager;
use polyreme_core::ir::{Builder, Type, Value};
use polyreme_core::ops::Op;
use polyreme_core::{ensure, error};

use crate::{DType, Dim, Graph, Result};

/// An array that ops are applied to: either eager, with real elements, or traced, as a value in a [`Graph`].
///
/// An op on eager tensors runs at once. An op on a traced one records a node, in which eager ones become constants.
/// Either way, types and shapes are checked at once.
///
/// Axes are counted from 0, or from the end if negative. Shapes broadcast as in NumPy, but element types never
/// convert unasked: use [`Tensor::cast`].
#[derive(Clone)]
pub struct Tensor {
    graph: Graph,
    content: Content,
}

#[derive(Clone)]
pub(crate) enum Content {
    Traced(Value),
    Eager(Eager),
}

impl Tensor {
    pub(crate) fn new(graph: Graph, content: Content) -> Self {
        Self { graph, content }
    }

    /// The graph that it belongs to. A tensor made from an array has an empty one of its own.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The type of its elements. If that depends on a branch, it is that of the first.
    pub fn dtype(&self) -> DType {
        self.ty().dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<Dim> {
        self.ty().shape.to_vec()
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.ty().rank()
    }

    /// The size of an axis, which must not depend on what is fed.
    #[track_caller]
    pub fn size(&self, axis: isize) -> Result<usize> {
        let dim = self.shape()[self.axis(axis)?];
        let origin = self.graph.origin();
        dim.fixed().ok_or_else(|| error!(Invalid, "axis {axis} of {} must have a fixed size{origin}", self.ty()))
    }

    pub(crate) fn ty(&self) -> Type {
        match &self.content {
            Content::Traced(value) => self.graph.state().main.ty(*value).clone(),
            Content::Eager(eager) => Type::of(eager.array()),
        }
    }

    pub(crate) fn content(&self) -> &Content {
        &self.content
    }

    /// Whether both are the very same tensor.
    pub(crate) fn is(&self, other: &Self) -> bool {
        match (&self.content, &other.content) {
            (Content::Traced(own), Content::Traced(theirs)) => own == theirs && self.graph.is(&other.graph),
            (Content::Eager(own), Content::Eager(theirs)) => own.is(theirs),
            _ => false,
        }
    }

    /// The value that stands for it in a recording graph.
    pub(crate) fn value_in(&self, graph: &Graph) -> Result<Value> {
        match &self.content {
            Content::Traced(value) => {
                ensure!(
                    self.graph.is(graph),
                    Invalid,
                    "{self:?} belongs to another graph; record each program on a graph of its own"
                );
                Ok(*value)
            }
            Content::Eager(eager) => {
                ensure!(
                    !eager.is_tracked(),
                    Invalid,
                    "{self:?} is eager and needs a gradient, which it cannot get from a program; detach it"
                );
                Ok(graph.state().main.constant(eager.array().clone()))
            }
        }
    }

    /// Applies an op to this tensor and `others`.
    #[track_caller]
    pub(crate) fn apply(&self, op: impl Op, others: &[&Self]) -> Result<Self> {
        self.record(others, |b, inputs| b.apply(op, inputs))
    }

    /// Applies the nodes that `build` adds for this tensor and `others`.
    #[track_caller]
    pub(crate) fn record(
        &self,
        others: &[&Self],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
    ) -> Result<Self> {
        Ok(self.record_all(others, |b, inputs| Ok(vec![build(b, inputs)?]))?.remove(0))
    }

    #[track_caller]
    pub(crate) fn record_all(
        &self,
        others: &[&Self],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Self>> {
        let inputs = [&[self], others].concat();
        inputs
            .iter()
            .map(|input| &input.graph)
            .rev()
            .max_by_key(|graph| graph.mode())
            .unwrap_or(&self.graph)
            .apply(&inputs, build)
    }

    /// The position of an axis that may be counted from the end.
    #[track_caller]
    pub(crate) fn axis(&self, axis: isize) -> Result<usize> {
        let rank = self.rank();
        let origin = self.graph.origin();
        let position = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        position
            .filter(|&position| position < rank)
            .ok_or_else(|| error!(Invalid, "there is no axis {axis} in {}{origin}", self.ty()))
    }

    #[track_caller]
    fn axes(&self, axes: &[isize]) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for &axis in axes {
            positions.push(self.axis(axis)?);
        }
        Ok(positions)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.content {
            Content::Traced(_) => write!(f, "tensor {}", self.ty()),
            Content::Eager(eager) => write!(f, "tensor {:?}", eager.array()),
        }
    }
}
