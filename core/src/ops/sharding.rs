//! How the work of an op can be shared out among places: its axis rule.
//!
//! As in an einsum, an op has *indices*, each of which runs along an axis of some of its operands. A place that has a
//! band of an index in the inputs can compute that band of the outputs, or its term of an output that lacks the index.

use std::ops::Range;

use super::{Op, Reduction};
use crate::ir::{Dim, Type, Value};

/// Where an index lies in a tensor. The axis falls into `outer` equal runs, and the index is the slowest part of each,
/// as the heads are in a product that gives queries, keys and values at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Along {
    /// The axis.
    pub axis: usize,
    /// The number of runs.
    pub outer: Dim,
}

impl Along {
    /// An axis as a whole.
    pub fn axis(axis: usize) -> Self {
        Self { axis, outer: Dim::Fixed(1) }
    }
}

/// What each place on one axis of the mesh has of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharding {
    /// All of it.
    Whole,
    /// A band of an index.
    Split(Along),
    /// A term.
    Partial(Reduction),
}

/// One way to share out an op.
#[derive(Clone, Debug)]
pub struct Index {
    /// The number of its positions. Where a tensor's run is longer, each stands for several of the run's.
    pub size: Dim,
    /// What a place needs of each input: a band, or all of it.
    pub inputs: Vec<Option<Along>>,
    /// What it then has of each output.
    pub outputs: Vec<Sharding>,
    /// Whether the op must know which band it has, as a lookup in a part of a table must.
    pub needs_band: bool,
}

/// One place's part of an index that is cut into `units`. The first places get one unit more if those do not divide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Band {
    /// The number of this place among those that share the index.
    pub member: usize,
    /// The number of those.
    pub members: usize,
    /// At least as many.
    pub units: usize,
}

impl Band {
    /// Its positions of `size`, which is a multiple of the units.
    pub fn of(self, size: usize) -> Range<usize> {
        let first_unit = |member: usize| member * (self.units / self.members) + member.min(self.units % self.members);
        let unit = size / self.units;
        unit * first_unit(self.member)..unit * first_unit(self.member + 1)
    }

    /// The size of which it has `len` positions.
    pub fn whole(self, len: usize) -> usize {
        len / self.of(self.units).len() * self.units
    }
}

/// What [`Op::on_band`] is given.
pub struct OnBand<'a> {
    /// This place's inputs.
    pub inputs: &'a [Value],
    /// The types that its outputs must have.
    pub outputs: &'a [Type],
    /// The index that is shared out.
    pub index: &'a Index,
    /// This place's part of it.
    pub band: Band,
}

/// The axes of an operand, by numbers that are the same wherever an index is the same.
pub(super) type Labels = Vec<usize>;

/// The labels of the last `own` of `rank` axes, as broadcasting lines them up.
pub(super) fn trailing(own: usize, rank: usize) -> Labels {
    (rank - own..rank).collect()
}

/// The indices of an op whose `inputs` and `outputs` have these labels. It cannot be shared out along the `mixed` ones.
/// An output that lacks an index is a sum over it. An axis of size 1 is repeated, and belongs to no index.
pub(super) fn einsum(types: &[&Type], inputs: &[Labels], outputs: &[Labels], mixed: &[usize]) -> Vec<Index> {
    let count = inputs.iter().flatten().max().map_or(0, |last| last + 1);
    let mut indices = Vec::new();
    for label in (0..count).filter(|label| !mixed.contains(label)) {
        let axis_in = |labels: &Labels| labels.iter().position(|&own| own == label);
        let mut size = None;
        let mut alongs = Vec::new();
        for (ty, labels) in types.iter().zip(inputs) {
            let axis = axis_in(labels).filter(|&axis| ty.shape[axis] != Dim::Fixed(1));
            size = size.or(axis.map(|axis| ty.shape[axis]));
            alongs.push(axis.map(Along::axis));
        }
        let Some(size) = size else { continue };

        let sharding = |labels| match axis_in(labels) {
            Some(axis) => Sharding::Split(Along::axis(axis)),
            None => Sharding::Partial(Reduction::Sum),
        };
        indices.push(Index {
            size,
            inputs: alongs,
            outputs: outputs.iter().map(sharding).collect(),
            needs_band: false,
        });
    }
    indices
}

/// The indices of an op whose operands all broadcast to its first output, but for the `mixed` axes of that.
pub(super) fn broadcasting(inputs: &[&Type], outputs: &[&Type], mixed: &[usize]) -> Vec<Index> {
    let rank = outputs[0].rank();
    let labels = |types: &[&Type]| Vec::from_iter(types.iter().map(|ty| trailing(ty.rank(), rank)));
    einsum(inputs, &labels(inputs), &labels(outputs), mixed)
}

impl dyn Op {
    /// Whether its rule says that it moves or mixes the elements along an axis of its first input.
    pub fn mixes(&self, axis: usize, inputs: &[&Type], outputs: &[&Type]) -> bool {
        let keeps_apart = |index: &Index| !index.needs_band && index.inputs[0] == Some(Along::axis(axis));
        !self.is_view() && self.indices(inputs, outputs).is_some_and(|indices| !indices.iter().any(keeps_apart))
    }
}
