//! Groups the sums that nothing in the shards waits for into buckets.
//!
//! Buckets follow from the order of the sums and their sizes, so they are the same on all replicas and for all batches.

use polyreme_core::DType;
use polyreme_core::ops::{BLOCK, Combine, Reduction};

use super::survey::Survey;
use super::update::Update;
use crate::collective::{Cuts, Group};
use crate::mesh::MeshPosition;

/// A step has about so many buckets, so that only the last eighth of the gradients cannot overlap with compute.
const BUCKETS: usize = 8;
/// With sharded weights it has more, because those under way are then a large part of the memory.
const LEAN_BUCKETS: usize = 32;
/// Smaller buckets cost more in latency than they gain, and larger ones gain nothing.
const BYTES: [usize; 2] = [128 << 10, 32 << 20];

pub(super) struct Bucket {
    /// The numbers of its collectives.
    pub sums: Vec<usize>,
    pub reduction: Reduction,
    /// One for each sum, or none at all.
    pub updates: Vec<Update>,
    pub place: Option<usize>,
    dtype: DType,
    pub bytes: usize,
}

/// The buckets of these collectives, in the order in which they fill.
pub(super) fn buckets(survey: &Survey, collectives: &[usize], mesh: &MeshPosition) -> Vec<Bucket> {
    let ty = |number: usize| survey.flow.program.ty(survey.collective(number).outputs[0]);
    let total: usize = collectives.iter().map(|&number| ty(number).bytes()).sum();
    let full = (total / if mesh.shard_weights { LEAN_BUCKETS } else { BUCKETS }).clamp(BYTES[0], BYTES[1]);

    let mut buckets: Vec<Bucket> = Vec::new();
    for &number in collectives {
        let node = survey.collective(number);
        let dtype = ty(number).dtype;
        let &Combine(reduction) = node.op().expect("only sums wait");
        let update = (mesh.replica_count() > 1).then(|| Update::of(&survey.flow, node, mesh)).flatten();
        let fits = |bucket: &Bucket| {
            (bucket.dtype, bucket.reduction, bucket.updates.is_empty()) == (dtype, reduction, update.is_none())
                && bucket.place == node.place
                && bucket.bytes < full
        };
        let mut bucket = match buckets.iter().rposition(fits) {
            Some(open) => buckets.remove(open),
            None => Bucket { sums: Vec::new(), reduction, updates: Vec::new(), place: node.place, dtype, bytes: 0 },
        };
        bucket.sums.push(number);
        bucket.updates.extend(update);
        bucket.bytes += ty(number).bytes();
        buckets.push(bucket);
    }
    buckets
}

/// Cuts tensors of these lengths, laid end to end, into equal slices. A tensor is cut only between blocks.
pub(super) fn cuts(lengths: &[usize], replicas: &Group) -> Cuts {
    let total: usize = lengths.iter().sum();
    let count = replicas.places.len();
    let mut start = 0;
    let mut cuts = Cuts::new();
    for &length in lengths {
        let bound = |slice: usize| match (total * slice / count).saturating_sub(start) {
            at if at >= length => length,
            at => ((at + BLOCK / 2) / BLOCK * BLOCK).min(length),
        };
        cuts.push(replicas.deal((0..=count).map(bound)));
        start += length;
    }
    cuts
}
