//! Adds up the shards' terms of the late sums, sends them in buckets, and takes in what comes back.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use polyreme_core::Result;
use polyreme_core::ir::{Images, Node, Origin, Type, Value};
use polyreme_core::ops::{Binary, Combine, Reduction};

use super::buckets::{Bucket, cuts};
use super::merge::Merger;
use super::survey::{Phase, Survey};
use super::updates::{Alarm, Sliced, Squares};
use super::{Scheduler, slices};
use crate::collective::{Collective, Cuts, Kind, Sum};
use crate::tree::Terms;

/// A bucket whose sums are being scattered.
struct Scattered {
    number: usize,
    cuts: Cuts,
    slices: Vec<Value>,
    /// Whether no later shard adds to it.
    is_last: bool,
    /// The position in the last copy from which it is to be taken in.
    due: usize,
}

pub(super) struct Gradients {
    /// One for each collective.
    terms: Vec<Terms<Value>>,
    /// Whether each shard's gradients are scattered by themselves, so that no replica holds whole ones for long. The
    /// order of their sums then depends on the layout.
    by_shard: bool,
    /// The collectives that this applies to.
    scattered_by_shard: Vec<bool>,
    /// For each copy, how many buckets it has passed. Unless that goes by shard, only the last one counts.
    passed: Vec<usize>,
    scattered: Option<Scattered>,
    /// For a bucket, this replica's slices of the sums over the shards so far.
    accumulated: HashMap<usize, Vec<Value>>,
    /// Whether an update needs some other sum than its own.
    updates_wait: bool,
    pub waiting: Vec<Sliced>,
    pub alarms: Vec<Alarm>,
    /// By place.
    pub squares: BTreeMap<Option<usize>, Vec<Squares>>,
    /// Whether any collective holds the shards up. They keep one order on all replicas, and a bucket is then the only
    /// landmark that they share.
    is_held: bool,
}

impl Gradients {
    pub fn new(merger: &Merger, lead: &Survey, buckets: &[Bucket]) -> Self {
        let mesh = merger.mesh;
        let by_shard = mesh.shard_weights && mesh.tree.is_none() && merger.copies.len() > 1;
        let mut scattered_by_shard = vec![false; lead.collectives.len()];
        for &number in buckets.iter().filter(|bucket| !bucket.updates.is_empty()).flat_map(|bucket| &bucket.sums) {
            scattered_by_shard[number] = by_shard;
        }

        let factors = buckets.iter().flat_map(|bucket| &bucket.updates).flat_map(|update| update.factors.clone());
        let behind_factors = lead.flow.program.main().ancestors(factors);
        let mut late = lead.collectives_in(Phase::Late).into_iter();
        Self {
            terms: lead.collectives.iter().map(|_| merger.terms()).collect(),
            by_shard,
            scattered_by_shard,
            passed: vec![0; merger.copies.len()],
            scattered: None,
            accumulated: HashMap::new(),
            updates_wait: late.any(|number| behind_factors.contains(&lead.collective(number).outputs[0])),
            waiting: Vec::new(),
            alarms: Vec::new(),
            squares: BTreeMap::new(),
            is_held: !lead.collectives_in(Phase::Shard).is_empty(),
        }
    }
}

impl Scheduler<'_, '_> {
    /// Adds what a node has made to the late sums, and sends the buckets that this fills.
    pub(super) fn collect(&mut self, copy: usize, node: &Node) -> Result<()> {
        let survey = self.surveys[copy];
        let numbers = Vec::from_iter(node.outputs.iter().filter_map(|output| survey.sums.get(output)).flatten());
        for &&number in numbers.iter().filter(|&&&number| !self.gradients.scattered_by_shard[number]) {
            let collective = survey.collective(number);
            let &Combine(reduction) = collective.op().expect("only sums wait");
            let term = self.merger.copies[copy].images.one(collective.inputs[0]);
            self.merger.b.place = collective.place;
            self.merger.add(&mut self.gradients.terms[number], reduction, copy, term)?;
        }
        if numbers.is_empty() { Ok(()) } else { self.send_full_buckets(copy) }
    }

    fn term(&self, copy: usize, number: usize) -> Option<Value> {
        self.merger.copies[copy].images.get(self.surveys[copy].collective(number).inputs[0])
    }

    fn send_full_buckets(&mut self, copy: usize) -> Result<()> {
        let last = self.surveys.len() - 1;
        let sender = if self.gradients.by_shard { copy } else { last };
        while let Some(bucket) = self.buckets.get(self.gradients.passed[sender]) {
            let number = self.gradients.passed[sender];
            if self.gradients.scattered_by_shard[bucket.sums[0]] {
                if !self.have_come(bucket, sender..sender + 1) {
                    break;
                }
                self.send(number, Some(sender))?;
            } else if sender == last {
                // A stand-in's sums are complete from the start, but its buckets must keep their place in the order.
                let is_added = |&sum: &usize| self.gradients.terms[sum].shards() == self.merger.mesh.shards().len();
                if !bucket.sums.iter().all(is_added) || !self.have_come(bucket, 0..last + 1) {
                    break;
                }
                self.send(number, None)?;
            }
            self.gradients.passed[sender] += 1;
        }
        Ok(())
    }

    fn have_come(&self, bucket: &Bucket, copies: Range<usize>) -> bool {
        copies.rev().all(|copy| bucket.sums.iter().all(|&sum| self.term(copy, sum).is_some()))
    }

    /// The position in the last copy by which half of the arithmetic between a bucket and the next is done.
    fn halfway(&self, bucket: usize) -> Option<usize> {
        let survey = self.surveys.last()?;
        let filled = |bucket: &Bucket| {
            bucket.sums.iter().map(|&number| survey.flow.position(survey.collective(number).inputs[0])).max()
        };
        let between = filled(&self.buckets[bucket])? + 1..filled(self.buckets.get(bucket + 1)?)?;
        let flops = |at: usize| survey.flow.program.flops(&survey.nodes[at]);
        let mut left = between.clone().map(flops).sum::<u64>() / 2;
        between.into_iter().find(|&at| {
            left = left.saturating_sub(flops(at));
            left == 0
        })
    }

    /// Sends a bucket: the terms of `only` one copy, or else the sums over all.
    fn send(&mut self, number: usize, only: Option<usize>) -> Result<()> {
        let mesh = self.merger.mesh;
        let Bucket { sums, reduction, updates, place, .. } = &self.buckets[number];
        let is_held = self.gradients.is_held && !mesh.shard_weights;
        if !is_held {
            self.receive()?;
        }

        let lead = self.surveys[0];
        let outputs = Vec::from_iter(sums.iter().map(|&sum| lead.collective(sum).outputs[0]));
        let types = lead.flow.program.types_of(&outputs);
        let terms = Vec::from_iter(sums.iter().zip(&types).map(|(&sum, &ty)| (&self.gradients.terms[sum], ty.clone())));
        let subject = format!("bucket {number}");
        self.merger.b.origin = Origin::default();
        self.merger.b.place = *place;
        if updates.is_empty() {
            let whole = self.merger.all_reduce(&terms, *reduction, subject)?;
            self.merger.copies[0].images.bind(&outputs, &whole);
            return Ok(());
        }

        let lengths = Vec::from_iter(types.iter().map(|ty| ty.elements()));
        let cuts = match mesh.shard_weights {
            true => lengths.iter().map(|&length| slices::of_variable(length, mesh)).collect(),
            false => cuts(&lengths, &mesh.replicas),
        };
        let (sum, inputs) = match only {
            Some(copy) => (Sum { reduction: Reduction::Sum, tree: None }, self.terms_of(copy, sums, &types)?),
            None => self.merger.parts(&terms, *reduction)?,
        };
        let own = |(ty, cuts): (&&Type, &Vec<Range<usize>>)| Type::fixed(ty.dtype, &[cuts[mesh.replicas.own].len()]);
        let slices = types.iter().zip(&cuts).map(own).collect();
        let scatter = Collective::new(Kind::ReduceScatter(sum, cuts.clone()), subject, &mesh.replicas, slices);
        let slices = scatter.add(&mut self.merger.b, &inputs)?;

        self.receive()?;
        let is_last = only.is_none_or(|copy| copy + 1 == self.surveys.len());
        let is_timed = !self.gradients.is_held && !mesh.shard_weights;
        let due = is_timed.then(|| self.halfway(number)).flatten().unwrap_or(usize::MAX);
        self.gradients.scattered = Some(Scattered { number, cuts, slices, is_last, due });
        Ok(())
    }

    /// A stand-in's terms change no bit.
    fn terms_of(&mut self, copy: usize, sums: &[usize], types: &[&Type]) -> Result<Vec<Value>> {
        if self.merger.copies[copy].shard.is_none() {
            return types.iter().map(|ty| self.merger.b.fill(ty.dtype, &ty.shape, -0.0)).collect();
        }
        Ok(sums.iter().map(|&sum| self.term(copy, sum).expect("the bucket is full")).collect())
    }

    pub(super) fn receive_if_due(&mut self, at: usize) -> Result<()> {
        if self.gradients.scattered.as_ref().is_some_and(|bucket| bucket.due <= at) { self.receive() } else { Ok(()) }
    }

    /// Takes in the bucket that is under way, if one is.
    pub(super) fn receive(&mut self) -> Result<()> {
        let Some(Scattered { number, cuts, mut slices, is_last, .. }) = self.gradients.scattered.take() else {
            return Ok(());
        };
        let bucket = &self.buckets[number];
        let b = &mut self.merger.b;
        b.origin = Origin::default();
        b.place = bucket.place;
        if let Some(earlier) = self.gradients.accumulated.remove(&number) {
            for (slice, earlier) in slices.iter_mut().zip(earlier) {
                *slice = b.apply(Binary::Add, &[earlier, *slice])?;
            }
        } else if self.merger.mesh.shard_weights && (!is_last || self.gradients.updates_wait) {
            // A collective holds its whole inputs until an output is used. This use changes no bit.
            for slice in &mut slices {
                *slice = b.with_number(*slice, Binary::Add, -0.0)?;
            }
        }
        if !is_last {
            self.gradients.accumulated.insert(number, slices);
            return Ok(());
        }

        let mut images = Images::default();
        images.bind(&Vec::from_iter(bucket.updates.iter().map(|update| update.gradient)), &slices);
        let mut sliced = Sliced { number, cuts, images };
        self.take_squares(&mut sliced)?;
        if self.gradients.updates_wait {
            self.gradients.waiting.push(sliced);
            return Ok(());
        }
        self.update(sliced)
    }
}
