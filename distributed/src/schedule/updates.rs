//! Has each replica update its slices of the weights, and gathers what is then needed whole.

use std::collections::BTreeMap;
use std::ops::Range;

use polyreme_core::ir::{Images, Origin, Type, Value};
use polyreme_core::ops::{BLOCK, Binary, BlockSquares, Reduction, Slice};
use polyreme_core::{DType, Result};

use super::Scheduler;
use super::update::Update;
use crate::collective::{Collective, Cuts, Kind, Sum};

/// A bucket whose sums this replica has its slices of.
pub(super) struct Sliced {
    pub number: usize,
    pub cuts: Cuts,
    /// The slice of each value of its updates that has been computed.
    pub images: Images,
}

/// Whether a gradient is not finite, as far as this replica's slice shows.
pub(super) struct Alarm {
    place: Option<usize>,
    /// In the first copy.
    old: Value,
    own: Value,
}

/// The sums of squares of a gradient's blocks, as far as this replica's slice has them.
pub(super) struct Squares {
    /// In the first copy.
    old: Value,
    own: Value,
    /// The blocks of each replica.
    blocks: Vec<Range<usize>>,
}

impl Scheduler<'_, '_> {
    /// Takes the updates that have not been taken, and tells all replicas of the gradients' squares and the alarms.
    pub(super) fn end_updates(&mut self) -> Result<()> {
        self.receive()?;
        for (place, squares) in std::mem::take(&mut self.gradients.squares) {
            self.gather_squares(place, squares)?;
        }
        let mut waiting = std::mem::take(&mut self.gradients.waiting);
        waiting.sort_by_key(|sliced| self.buckets[sliced.number].place);
        for sliced in waiting {
            self.update(sliced)?;
        }

        let mut by_place = BTreeMap::<Option<usize>, Vec<Alarm>>::new();
        for alarm in std::mem::take(&mut self.gradients.alarms) {
            by_place.entry(alarm.place).or_default().push(alarm);
        }
        by_place.into_iter().try_for_each(|(place, alarms)| self.sum_alarms(place, &alarms))
    }

    /// This replica's `elements` of a value of an update.
    fn slice(&mut self, update: &Update, sliced: &mut Sliced, elements: &Range<usize>, old: Value) -> Result<Value> {
        if let Some(slice) = sliced.images.get(old) {
            return Ok(slice);
        }
        let place = self.buckets[sliced.number].place;
        let node = self.surveys[0].flow.maker(old);
        let leaf = update.leaves.get(&old).copied();
        let is_kept = |id| self.merger.mesh.shard_weights || update.stores.iter().any(|&(own, _)| own == id);

        if let Some(id) = leaf.filter(|&id| is_kept(id)) {
            self.merger.b.place = place;
            let slice = self.merger.load_slice(id, elements)?;
            sliced.images.bind(&[old], &[slice]);
        } else if leaf.is_some() || update.factors.contains(&old) {
            self.demand([old])?;
            let whole = self.merger.copies[0].images.one(old);
            let b = &mut self.merger.b;
            b.place = place;
            let all = b.ty(whole).elements();
            let flat = b.reshape(whole, &[all])?;
            if leaf.is_none() || elements.len() == all {
                return Ok(flat);
            }
            let slice = b.apply(Slice::run(0, elements.start, elements.len()), &[flat])?;
            sliced.images.bind(&[old], &[slice]);
        } else {
            let inputs = node.inputs.iter().map(|&input| self.slice(update, sliced, elements, input));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            self.merger.b.inherit(node);
            self.merger.b.place = place;
            let outputs = self.merger.b.add(node.operation.clone(), &inputs, Vec::new())?;
            sliced.images.bind(&node.outputs, &outputs);
        }
        Ok(sliced.images.one(old))
    }

    /// Takes the squares of this replica's slices of a bucket, if the gradients' norm is wanted.
    pub(super) fn take_squares(&mut self, sliced: &mut Sliced) -> Result<()> {
        let bucket = &self.buckets[sliced.number];
        let lead = self.surveys[0];
        for (update, cuts) in bucket.updates.iter().zip(sliced.cuts.clone()) {
            for node in update.squares.iter().map(|&at| &lead.nodes[at]) {
                let gradient = self.slice(update, sliced, &cuts[self.merger.mesh.replicas.own], node.inputs[0])?;
                self.merger.b.inherit(node);
                self.merger.b.place = bucket.place;
                let own = self.merger.b.apply(BlockSquares, &[gradient])?;
                let blocks = cuts.iter().map(|cut| cut.start.div_ceil(BLOCK)..cut.end.div_ceil(BLOCK)).collect();
                let squares = Squares { old: node.outputs[0], own, blocks };
                self.gradients.squares.entry(bucket.place).or_default().push(squares);
            }
        }
        Ok(())
    }

    /// Gives each replica the squares of all blocks.
    fn gather_squares(&mut self, place: Option<usize>, squares: Vec<Squares>) -> Result<()> {
        let mesh = self.merger.mesh;
        let old = Vec::from_iter(squares.iter().map(|squares| squares.old));
        let own = Vec::from_iter(squares.iter().map(|squares| squares.own));
        let blocks = squares.into_iter().map(|squares| squares.blocks).collect();
        let types = self.surveys[0].flow.program.types_of(&old).into_iter().cloned().collect();
        self.merger.b.origin = Origin::default();
        self.merger.b.place = place;
        let gather = Collective::new(Kind::AllGather(blocks), "the gradients' norm", &mesh.replicas, types);
        let all = gather.add(&mut self.merger.b, &own)?;
        self.merger.copies[0].images.bind(&old, &all);
        Ok(())
    }

    pub(super) fn update(&mut self, mut sliced: Sliced) -> Result<()> {
        let mesh = self.merger.mesh;
        let bucket = &self.buckets[sliced.number];
        let mut exports = Vec::new();
        let mut slices = Vec::new();
        let mut all_cuts = Cuts::new();
        for (update, cuts) in bucket.updates.iter().zip(sliced.cuts.clone()) {
            let elements = &cuts[mesh.replicas.own];
            for &(id, value) in &update.stores {
                let slice = self.slice(update, &mut sliced, elements, value)?;
                self.merger.b.store(id, slice)?;
            }
            for &value in &update.exports {
                exports.push(value);
                slices.push(self.slice(update, &mut sliced, elements, value)?);
                all_cuts.push(cuts.clone());
            }
            if let Some(old) = update.alarm {
                let own = self.slice(update, &mut sliced, elements, old)?;
                self.gradients.alarms.push(Alarm { place: bucket.place, old, own });
            }
        }
        if exports.is_empty() {
            return Ok(());
        }

        let b = &mut self.merger.b;
        b.origin = Origin::default();
        b.place = bucket.place;
        let types = self.surveys[0].flow.program.types_of(&exports);
        // What this replica has whole needs no copy.
        let has_whole =
            Vec::from_iter(types.iter().zip(&slices).map(|(ty, &slice)| b.ty(slice).elements() == ty.elements()));
        let wanted = types.iter().zip(&has_whole).map(|(&ty, &has_whole)| match has_whole {
            true => Type::fixed(ty.dtype, &[0]),
            false => ty.clone(),
        });
        let subject = format!("the weights of bucket {}", sliced.number);
        let mut gathered =
            Collective::new(Kind::AllGather(all_cuts), subject, &mesh.replicas, wanted.collect()).add(b, &slices)?;
        for number in (0..exports.len()).filter(|&number| has_whole[number]) {
            gathered[number] = b.reshape(slices[number], &types[number].shape)?;
        }
        self.merger.copies[0].images.bind(&exports, &gathered);
        Ok(())
    }

    /// An alarm is 0 or NaN, so the sum of all can stand for each.
    fn sum_alarms(&mut self, place: Option<usize>, alarms: &[Alarm]) -> Result<()> {
        let b = &mut self.merger.b;
        b.origin = Origin::default();
        b.place = place;
        let mut own = b.cast(alarms[0].own, DType::F32)?;
        for alarm in &alarms[1..] {
            let other = b.cast(alarm.own, DType::F32)?;
            own = b.apply(Binary::Add, &[own, other])?;
        }

        let sum = Kind::AllReduce(Sum { reduction: Reduction::Sum, tree: None });
        let all =
            Collective::new(sum, "the alarms", &self.merger.mesh.replicas, vec![b.ty(own).clone()]).add(b, &[own])?[0];
        for alarm in alarms {
            let image = b.cast(all, b.dtype(alarm.own))?;
            self.merger.copies[0].images.bind(&[alarm.old], &[image]);
        }
        Ok(())
    }
}
