//! The tensor, and what it knows about itself. Its ops are in the files beside this one.

mod arithmetic;
mod reduce;
mod shape;

use std::fmt;

pub use arithmetic::Operand;
use polyreme_core::ir::{Builder, Type, Value};
use polyreme_core::ops::{Identity, Op};
use polyreme_core::{ensure, error};

use crate::{DType, Dim, Graph, Result};

/// A value in a [`Graph`]. Each op on it records a node, and checks types and shapes at once.
///
/// Axes are counted from 0, or from the end if negative. Shapes broadcast as in NumPy, but element types never
/// convert unasked: use [`Tensor::cast`].
#[derive(Clone)]
pub struct Tensor {
    graph: Graph,
    value: Value,
}

impl Tensor {
    pub(crate) fn new(graph: Graph, value: Value) -> Self {
        Self { graph, value }
    }

    /// The graph that it belongs to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The type of its elements.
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
        let (dim, origin) = (self.shape()[self.axis(axis)?], self.graph.open().main.origin.clone());
        dim.fixed().ok_or_else(|| error!(Invalid, "axis {axis} of {} must have a fixed size{origin}", self.ty()))
    }

    /// The gradients of this scalar with respect to each of `sources`; zeros where it does not depend on one.
    #[track_caller]
    pub fn gradients(&self, sources: &[&Self]) -> Result<Vec<Self>> {
        let sources = self.values(sources)?;
        let gradients = self.graph.open().main.gradients(self.value, &sources)?;
        Ok(self.wrap(gradients))
    }

    /// The same elements, through which no gradient flows.
    #[track_caller]
    pub fn detach(&self) -> Result<Self> {
        self.apply(Identity { differentiable: false }, &[])
    }

    pub(crate) fn ty(&self) -> Type {
        self.graph.state().main.ty(self.value).clone()
    }

    pub(crate) fn value(&self) -> Value {
        self.value
    }

    pub(crate) fn value_in(&self, graph: &Graph) -> Result<Value> {
        ensure!(
            self.graph.is(graph),
            Invalid,
            "{self:?} belongs to another graph; record each program on a graph of its own"
        );
        Ok(self.value)
    }

    fn values(&self, tensors: &[&Self]) -> Result<Vec<Value>> {
        tensors.iter().map(|tensor| tensor.value_in(&self.graph)).collect()
    }

    fn wrap(&self, values: Vec<Value>) -> Vec<Self> {
        values.into_iter().map(|value| self.graph.tensor(value)).collect()
    }

    /// Applies an op to this tensor and `others`.
    #[track_caller]
    pub(crate) fn apply(&self, op: impl Op, others: &[&Self]) -> Result<Self> {
        self.record(others, |b, inputs| b.apply(op, inputs))
    }

    /// Adds nodes on the values of this tensor and `others`.
    #[track_caller]
    pub(crate) fn record(
        &self,
        others: &[&Self],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
    ) -> Result<Self> {
        let inputs = self.values(&[&[self], others].concat())?;
        self.graph.record(|b| build(b, &inputs))
    }

    /// The position of an axis that may be counted from the end.
    #[track_caller]
    pub(crate) fn axis(&self, axis: isize) -> Result<usize> {
        let (rank, origin) = (self.rank(), self.graph.open().main.origin.clone());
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
        write!(f, "tensor {}", self.ty())
    }
}
