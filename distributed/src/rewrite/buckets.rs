//! Groups the sums that nothing in the shards waits for into buckets, and shares out the updates that they feed.
//!
//! Buckets follow from the order of the sums and their sizes, so they are the same on all replicas and for all batches.

use std::collections::{HashMap, HashSet};

use polyreme_core::DType;
use polyreme_core::ir::{Operation, Program, Value, VariableId};
use polyreme_core::ops::{Adam, BLOCK, BlockSquares, Combine, Guarded, Reduction, Sgd};

use super::survey::Survey;
use crate::collective::Cuts;

/// A step has about so many buckets, so that only the last eighth of the gradients cannot overlap with compute.
const BUCKETS: usize = 8;
/// Smaller buckets cost more in latency than they gain, and larger ones gain nothing.
const BYTES: [usize; 2] = [128 << 10, 32 << 20];

/// An optimizer's step that is, but for the norm, the only use of a sum. Each replica can take it on a slice.
pub(super) struct Update {
    /// The position of its node, and of those that take the squares of its gradient.
    pub node: usize,
    pub squares: Vec<usize>,
    pub state: Vec<VariableId>,
}

pub(super) struct Bucket {
    /// The numbers of its meetings.
    pub sums: Vec<usize>,
    pub reduction: Reduction,
    /// One for each sum, or none at all.
    pub updates: Vec<Update>,
    pub place: Option<usize>,
    dtype: DType,
    bytes: usize,
}

/// The buckets of these meetings, in the order in which they fill. With `slicing`, updates are shared out.
pub(super) fn buckets(program: &Program, survey: &Survey, meetings: &[usize], slicing: bool) -> Vec<Bucket> {
    let (uses, ty) = (Uses::new(program), |number: usize| program.ty(survey.meeting(number).outputs[0]));
    let full = (meetings.iter().map(|&number| ty(number).bytes()).sum::<usize>() / BUCKETS).clamp(BYTES[0], BYTES[1]);
    let mut buckets: Vec<Bucket> = Vec::new();
    for &number in meetings {
        let (node, dtype) = (survey.meeting(number), ty(number).dtype);
        let (&Combine(reduction), update) =
            (node.op().expect("only sums wait"), uses.update(node.outputs[0]).filter(|_| slicing));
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
pub(super) fn cuts(lengths: &[usize], group: &crate::collective::Group) -> Cuts {
    let replicas = group.places.len();
    let (total, mut before) = (lengths.iter().sum::<usize>(), 0);
    let of_tensor = |&length: &usize| {
        let start = std::mem::replace(&mut before, 0);
        before = start + length;
        let cut = |replica: usize| match (total * replica / replicas).saturating_sub(start) {
            at if at >= length => length,
            at => ((at + BLOCK / 2) / BLOCK * BLOCK).min(length),
        };
        group.deal((0..=replicas).map(cut))
    };
    lengths.iter().map(of_tensor).collect()
}

struct Uses<'a> {
    program: &'a Program,
    makers: HashMap<Value, usize>,
    users: HashMap<Value, Vec<usize>>,
    fetched: HashSet<Value>,
}

impl<'a> Uses<'a> {
    fn new(program: &'a Program) -> Self {
        let (mut makers, mut users) = (HashMap::new(), HashMap::<Value, Vec<usize>>::new());
        for (at, node) in program.main().nodes.iter().enumerate() {
            makers.extend(node.outputs.iter().map(|&output| (output, at)));
            node.inputs.iter().for_each(|&input| users.entry(input).or_default().push(at));
        }
        Self { program, makers, users, fetched: program.main().results.iter().copied().collect() }
    }

    fn users(&self, value: Value) -> Option<&[usize]> {
        self.users.get(&value).filter(|_| !self.fetched.contains(&value)).map(Vec::as_slice)
    }

    fn update(&self, gradient: Value) -> Option<Update> {
        let nodes = &self.program.main().nodes;
        let (squares, others): (Vec<usize>, Vec<usize>) =
            self.users(gradient)?.iter().partition(|&&at| nodes[at].op::<BlockSquares>().is_some());
        let &[at] = &others[..] else { return None };
        let node = &nodes[at];
        let Operation::Compute(op) = &node.operation else { return None };
        let update = Guarded::update(&**op);
        if update.downcast::<Adam>().is_none() && update.downcast::<Sgd>().is_none() {
            return None;
        }
        // After the weight and its state come the gradient and the settings.
        let updated = node.inputs.len() - 2;
        let mut weight = &nodes[self.makers[&node.inputs[0]]];
        while matches!(&weight.operation, Operation::Compute(op) if op.is_view()) {
            weight = &nodes[self.makers[&weight.inputs[0]]];
        }
        let variable = |(&old, &new): (&Value, &Value)| match (
            &nodes[self.makers[&old]].operation,
            self.users(old)?,
            self.users(new)?,
        ) {
            (&Operation::Load(id), [_], &[store]) if matches!(nodes[store].operation, Operation::Store(own) if own == id) => {
                Some(id)
            }
            _ => None,
        };
        let state = node.inputs[..updated].iter().zip(&node.outputs).skip(1).map(variable).collect::<Option<_>>()?;
        (matches!(weight.operation, Operation::Load(_)) && node.inputs[updated] == gradient).then_some(Update {
            node: at,
            squares,
            state,
        })
    }
}
