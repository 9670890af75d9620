//! Leaves a collective to the MPI library, where the order of its sums is free. Each tensor is one call.

use std::ffi::c_int;
use std::ops::Range;

use polyreme_core::DType;
use polyreme_core::ir::Type;
use polyreme_core::ops::Reduction;

use super::{Round, Schedule, Span};
use crate::collective::{Collective, Kind, Sum};

/// How much each member has, and where that begins. MPI reads them until the call is done.
#[derive(Debug)]
#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
pub(crate) struct Counts {
    pub lengths: Vec<c_int>,
    pub starts: Vec<c_int>,
}

/// One of MPI's collectives. Sums are of `f32` or `f64`.
#[derive(Debug)]
#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
pub(crate) enum Call {
    AllReduce(DType),
    /// It counts elements.
    ReduceScatter(DType, Counts),
    /// It counts bytes.
    AllGather(Counts),
}

impl Counts {
    fn new(cuts: &[Range<usize>], unit: usize) -> Self {
        Self {
            lengths: cuts.iter().map(|cut| (cut.len() * unit) as c_int).collect(),
            starts: cuts.iter().map(|cut| (cut.start * unit) as c_int).collect(),
        }
    }
}

impl Schedule {
    /// `None` if MPI has no such call. All members come to the same answer.
    pub fn native(collective: &Collective, inputs: &[&Type], outputs: &[&Type]) -> Option<Self> {
        let group = &collective.group;
        group.circle?;
        let is_plain = |sum: &Sum| {
            sum.tree.is_none() && sum.reduction == Reduction::Sum && matches!(inputs[0].dtype, DType::F32 | DType::F64)
        };

        let mut round = Round::default();
        let mut scratch = 0;
        for (tensor, (input, output)) in inputs.iter().zip(outputs).enumerate() {
            let from = Span { buffer: tensor, offset: 0, bytes: input.bytes() };
            let mut to = Span { buffer: inputs.len() + tensor, offset: 0, bytes: output.bytes() };
            let dtype = input.dtype;
            let call = match &collective.kind {
                Kind::AllReduce(sum) if is_plain(sum) => Call::AllReduce(dtype),
                Kind::ReduceScatter(sum, cuts) if is_plain(sum) => {
                    Call::ReduceScatter(dtype, Counts::new(&cuts[tensor], 1))
                }
                Kind::AllGather(cuts) => {
                    if to.bytes == 0 {
                        // This member has it whole, but MPI still wants to write it somewhere.
                        to = Span { buffer: inputs.len() + outputs.len(), offset: scratch, bytes: from.bytes };
                        scratch += from.bytes;
                    }
                    Call::AllGather(Counts::new(&cuts[tensor], dtype.size()))
                }
                _ => return None,
            };
            c_int::try_from(from.bytes.max(to.bytes)).ok()?;
            round.calls.push((call, [from, to]));
        }
        let is_served = matches!(collective.kind, Kind::AllReduce(_) | Kind::ReduceScatter(..) | Kind::AllGather(_));
        is_served.then(|| Self { rounds: vec![round], scratch })
    }
}
