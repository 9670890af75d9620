//! The order of a replica's step.
//!
//! Sums of the data come first. Then the shards run one after another, each as far as the next meeting that holds all
//! of them up; or, in a pipeline, in turns. A bucket leaves as soon as it is full. A while later each replica updates its slice of the weights and
//! sends that back, unless clipping has to see all gradients first. The rest runs once, at the end.

use std::collections::{BTreeSet, HashMap, HashSet};

use polyreme_core::ir::{Node, Operation, Origin, Program, Type, Value, VariableId};
use polyreme_core::ops::{BLOCK, Binary, BlockSquares, Combine, Reduction, Slice};
use polyreme_core::{Result, ensure};

use super::buckets::{Bucket, buckets, cuts};
use super::merge::{Merger, collective};
use super::pipeline::{Turn, turns};
use super::survey::{Phase, Survey, meets};
use crate::collective::{Cuts, Kind};
use crate::tree::Terms;

/// A bucket whose sums have been scattered.
struct Scattered {
    number: usize,
    cuts: Cuts,
    gradients: Vec<Value>,
    /// The position in the last copy from which its update is due.
    due: usize,
}

struct Step<'a, 's> {
    merger: Merger<'a>,
    /// One for each copy.
    surveys: Vec<&'s Survey<'a>>,
    /// One for each meeting.
    terms: Vec<Terms<Value>>,
    buckets: &'s [Bucket],
    /// How many buckets have left.
    sent: usize,
    scattered: Vec<Scattered>,
    /// Whether an update needs some other sum than its own.
    updates_wait: bool,
    /// Whether meetings hold the shards up. Collectives keep one order on all replicas, and a bucket is then the only
    /// landmark that they share.
    is_held: bool,
}

pub(super) fn merge(merger: Merger) -> Result<Program> {
    let mut surveys = HashMap::new();
    for copy in &merger.copies {
        surveys.entry(std::ptr::from_ref(copy.program)).or_insert_with(|| Survey::new(copy.program.main()));
    }
    let surveys: Vec<&Survey> = merger.copies.iter().map(|copy| &surveys[&std::ptr::from_ref(copy.program)]).collect();
    let (program, lead) = (merger.copies[0].program, surveys[0]);
    let [early, held, late] = [Phase::Early, Phase::Shard, Phase::Late].map(|phase| lead.meetings_in(phase));
    let alike = surveys
        .iter()
        .all(|survey| survey.meetings_in(Phase::Shard) == held && survey.meetings_in(Phase::Late) == late);
    ensure!(alike, Invalid, "the model has other ops for another number of rows; use shards of one size");
    let buckets = buckets(program, lead, &late, merger.seat.replica_count() > 1);
    let updates = buckets.iter().flat_map(|bucket| &bucket.updates);
    let settings =
        program.main().ancestors(updates.clone().filter_map(|update| lead.nodes[update.node].inputs.last().copied()));
    let mut step = Step {
        terms: lead.meetings.iter().map(|_| merger.terms()).collect(),
        updates_wait: late.iter().any(|&number| settings.contains(&lead.meeting(number).outputs[0])),
        is_held: !held.is_empty(),
        merger,
        surveys,
        buckets: &buckets,
        sent: 0,
        scattered: Vec::new(),
    };
    step.shards(Phase::Early, None, None)?;
    early.iter().try_for_each(|&number| step.meet(number))?;
    if held.is_empty() && step.merger.seat.stage_count() > 1 {
        step.pipeline()?;
    }
    let mut last = None;
    for &number in &held {
        step.shards(Phase::Shard, last.replace(number), Some(number))?;
        step.meet(number)?;
    }
    step.shards(Phase::Shard, last, None)?;
    buckets
        .iter()
        .map(|bucket| bucket.place)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .try_for_each(|place| step.gather_squares(place))?;
    std::mem::take(&mut step.scattered).into_iter().try_for_each(|bucket| step.update(bucket))?;
    step.finish(&updates.flat_map(|update| &update.state).copied().collect())
}

impl<'a> Step<'a, '_> {
    /// Adds each shard's nodes of a phase that lie between two meetings.
    fn shards(&mut self, phase: Phase, after: Option<usize>, before: Option<usize>) -> Result<()> {
        for (copy, survey) in self.surveys.clone().into_iter().enumerate() {
            let bound = |meeting: Option<usize>| meeting.map(|number| survey.meetings[number]);
            for at in bound(after).unwrap_or(0)..bound(before).unwrap_or(survey.nodes.len()) {
                if survey.phases[at] == phase
                    && !meets(&survey.nodes[at])
                    && !self.merger.copies[copy].has(&survey.nodes[at])
                {
                    self.emit(copy, at)?;
                }
            }
        }
        Ok(())
    }

    fn emit(&mut self, copy: usize, at: usize) -> Result<()> {
        let node = &self.surveys[copy].nodes[at];
        self.merger.emit(copy, node)?;
        self.collect(copy, node)?;
        self.update_if(|step, bucket| copy + 1 == step.surveys.len() && bucket.due <= at)
    }

    /// Adds the shards' nodes turn by turn. Where the user has placed them out of order, a turn takes what it needs.
    fn pipeline(&mut self) -> Result<()> {
        let seat = self.merger.seat;
        for Turn { stage, batch, backward } in turns(seat.stage_count(), self.surveys.len()) {
            let survey = self.surveys[batch];
            let wanted = survey.turn(stage, backward).flat_map(|node| node.outputs.clone());
            for at in self.missing(batch, wanted) {
                self.emit(batch, at)?;
            }
        }
        Ok(())
    }

    /// The positions of the nodes that a copy still needs for these values.
    fn missing(&self, copy: usize, values: impl IntoIterator<Item = Value>) -> Vec<usize> {
        let survey = self.surveys[copy];
        let images = &self.merger.copies[copy].images;
        let mut missing = BTreeSet::new();
        let mut needed = Vec::from_iter(values);
        while let Some(value) = needed.pop() {
            let at = survey.makers[&value];
            if images.get(value).is_none() && missing.insert(at) {
                needed.extend(&survey.nodes[at].inputs);
            }
        }
        missing.into_iter().collect()
    }

    fn meet(&mut self, number: usize) -> Result<()> {
        let nodes: Vec<&Node> = self.surveys.iter().map(|survey| survey.meeting(number)).collect();
        self.merger.meet(&nodes)?;
        nodes.iter().enumerate().try_for_each(|(copy, node)| self.collect(copy, node))
    }

    /// Adds what a node has made to the late sums, and sends the buckets that this fills.
    fn collect(&mut self, copy: usize, node: &Node) -> Result<()> {
        let survey = self.surveys[copy];
        for (output, &number) in node
            .outputs
            .iter()
            .flat_map(|output| survey.sums.get(output).into_iter().flatten().map(move |number| (output, number)))
        {
            let (&Combine(reduction), term) =
                (survey.meeting(number).op().expect("only sums wait"), self.merger.copies[copy].images.one(*output));
            self.merger.b.place = survey.meeting(number).place;
            self.merger.add(&mut self.terms[number], reduction, copy, term)?;
            // A stand-in's sums are complete from the start, but its buckets must keep their place among the meetings.
            let has_come = |step: &Self, number: usize| {
                step.terms[number].shards() == step.merger.seat.shards().len()
                    && step.merger.copies[0].images.get(step.surveys[0].meeting(number).inputs[0]).is_some()
            };
            while self
                .buckets
                .get(self.sent)
                .is_some_and(|bucket| bucket.sums.iter().all(|&number| has_come(self, number)))
            {
                self.send()?;
            }
        }
        Ok(())
    }

    fn update_if(&mut self, is_due: impl Fn(&Self, &Scattered) -> bool) -> Result<()> {
        let due = !self.updates_wait && self.scattered.first().is_some_and(|bucket| is_due(self, bucket));
        if due {
            let bucket = self.scattered.remove(0);
            self.update(bucket)
        } else {
            Ok(())
        }
    }

    /// The position in the last copy by which half of the arithmetic between a bucket and the next is done.
    fn halfway(&self, bucket: usize) -> Option<usize> {
        let (survey, program) = (self.surveys.last()?, self.merger.copies.last()?.program);
        let filled = |bucket: &Bucket| {
            let terms: HashSet<Value> = bucket.sums.iter().map(|&number| survey.meeting(number).inputs[0]).collect();
            survey.nodes.iter().rposition(|node| node.outputs.iter().any(|output| terms.contains(output)))
        };
        let between = filled(&self.buckets[bucket])? + 1..filled(self.buckets.get(bucket + 1)?)?;
        let flops = |at: usize| program.flops(&survey.nodes[at]);
        let mut left = between.clone().map(flops).sum::<u64>() / 2;
        between.into_iter().find(|&at| {
            left = left.saturating_sub(flops(at));
            left == 0
        })
    }

    fn send(&mut self) -> Result<()> {
        self.update_if(|step, _| !step.is_held)?;
        let due = (!self.is_held).then(|| self.halfway(self.sent)).flatten().unwrap_or(usize::MAX);
        let (number, lead, merger) = (self.sent, self.surveys[0], &mut self.merger);
        let (Bucket { sums, reduction, updates, .. }, seat) = (&self.buckets[number], merger.seat);
        self.sent += 1;
        merger.b.origin = Origin::default();
        merger.b.place = self.buckets[number].place;
        let outputs: Vec<Value> = sums.iter().map(|&sum| lead.meeting(sum).outputs[0]).collect();
        let types = merger.copies[0].program.types_of(&outputs);
        let terms: Vec<_> = sums.iter().zip(&types).map(|(&sum, &ty)| (&self.terms[sum], ty.clone())).collect();
        if updates.is_empty() {
            let whole = merger.all_reduce(&terms, *reduction, format!("bucket {number}"))?;
            merger.copies[0].images.bind(&outputs, &whole);
            return Ok(());
        }
        let (cuts, own) =
            (cuts(&types.iter().map(|ty| ty.elements()).collect::<Vec<_>>(), &seat.replicas), seat.replicas.own);
        let slices = types.iter().zip(&cuts).map(|(ty, cuts)| Type::fixed(ty.dtype, &[cuts[own].len()])).collect();
        let (sum, inputs) = merger.parts(&terms, *reduction)?;
        let gradients = collective(
            &mut merger.b,
            seat,
            Kind::ReduceScatter(sum, cuts.clone()),
            format!("bucket {number}"),
            &inputs,
            slices,
        )?;
        self.update_if(|_, _| true)?;
        self.scattered.push(Scattered { number, cuts, gradients, due });
        Ok(())
    }

    /// Adds the late nodes that these values still need.
    fn demand(&mut self, values: impl IntoIterator<Item = Value>) -> Result<()> {
        self.missing(0, values).into_iter().try_for_each(|at| self.merger.emit(0, &self.surveys[0].nodes[at]))
    }

    /// Gives each replica the squares of all gradients' blocks, of which it has computed its own.
    fn gather_squares(&mut self, place: Option<usize>) -> Result<()> {
        let (merger, mut old, mut own, mut cuts) = (&mut self.merger, Vec::new(), Vec::new(), Cuts::new());
        for bucket in self.scattered.iter().filter(|bucket| self.buckets[bucket.number].place == place) {
            for ((update, &gradient), elements) in
                self.buckets[bucket.number].updates.iter().zip(&bucket.gradients).zip(&bucket.cuts)
            {
                for node in update.squares.iter().map(|&at| &self.surveys[0].nodes[at]) {
                    merger.b.inherit(node);
                    merger.b.place = place;
                    old.push(node.outputs[0]);
                    own.push(merger.b.apply(BlockSquares, &[gradient])?);
                    cuts.push(elements.iter().map(|cut| cut.start.div_ceil(BLOCK)..cut.end.div_ceil(BLOCK)).collect());
                }
            }
        }
        if !old.is_empty() {
            let types = merger.copies[0].program.types_of(&old).into_iter().cloned().collect();
            let all = collective(
                &mut merger.b,
                merger.seat,
                Kind::AllGather(cuts),
                "the gradients' norm".to_owned(),
                &own,
                types,
            )?;
            merger.copies[0].images.bind(&old, &all);
        }
        Ok(())
    }

    fn update(&mut self, Scattered { number, mut cuts, gradients, .. }: Scattered) -> Result<()> {
        let (updates, place, own) =
            (&self.buckets[number].updates, self.buckets[number].place, self.merger.seat.replicas.own);
        let nodes: Vec<&Node> = updates.iter().map(|update| &self.surveys[0].nodes[update.node]).collect();
        self.demand(nodes.iter().flat_map(|node| [node.inputs[0], node.inputs[node.inputs.len() - 1]]))?;
        let (Merger { b, seat, copies, .. }, mut slices, mut wanted) = (&mut self.merger, Vec::new(), Vec::new());
        let mut alarms = Vec::new();
        let mut old_alarms = Vec::new();
        for (((update, node), cuts), gradient) in updates.iter().zip(&nodes).zip(&cuts).zip(gradients) {
            b.inherit(node);
            b.place = place;
            let [weight, settings] = [0, node.inputs.len() - 1].map(|index| copies[0].images.one(node.inputs[index]));
            let (elements, all) = (cuts[own].clone(), b.ty(weight).elements());
            let flat = b.reshape(weight, &[all])?;
            let mut inputs = vec![if elements.len() == all {
                flat
            } else {
                b.apply(Slice::run(0, elements.start, elements.len()), &[flat])?
            }];
            for &id in &update.state {
                b.keep_slice(id, elements.clone());
                inputs.push(b.load(id)?);
            }
            let outputs = b.add(node.operation.clone(), &[inputs, vec![gradient, settings]].concat(), Vec::new())?;
            update.state.iter().zip(&outputs[1..]).try_for_each(|(&id, &state)| b.store(id, state))?;
            slices.push(outputs[0]);
            alarms.extend(outputs.get(1 + update.state.len()));
            old_alarms.extend(node.outputs.get(1 + update.state.len()));
            wanted.push(Type::fixed(b.dtype(weight), &[if elements.len() == all { 0 } else { all }]));
        }
        b.origin = Origin::default();
        b.place = place;
        // Each replica has seen only its slices of the gradients, so its alarm travels with its slices of the weights.
        if let Some((&first, others)) = alarms.split_first() {
            slices.push(others.iter().try_fold(first, |sum, &alarm| b.apply(Binary::Add, &[sum, alarm]))?);
            cuts.push(crate::collective::between(0..=seat.replica_count()));
            wanted.push(Type::fixed(b.dtype(first), &[seat.replica_count()]));
        }
        let gathered =
            collective(b, seat, Kind::AllGather(cuts), format!("the weights of bucket {number}"), &slices, wanted)?;
        if let Some(&alarms) = gathered.get(nodes.len()) {
            let alarm = b.reduce(Reduction::Sum, alarms, &[0], true)?;
            copies[0].images.bind(&old_alarms, &vec![alarm; old_alarms.len()]);
        }
        for ((node, slice), gathered) in nodes.iter().zip(slices).zip(gathered) {
            let sizes = copies[0].program.ty(node.outputs[0]).shape.sizes();
            let weight = b.reshape(if b.ty(gathered).elements() == 0 { slice } else { gathered }, &sizes)?;
            copies[0].images.bind(&node.outputs[..1], &[weight]);
        }
        Ok(())
    }

    /// Adds the stores, but for those of `sliced` variables, and the results.
    fn finish(mut self, sliced: &HashSet<VariableId>) -> Result<Program> {
        let main = self.merger.copies[0].program.main();
        let stores =
            main.nodes.iter().filter(|node| matches!(node.operation, Operation::Store(id) if !sliced.contains(&id)));
        self.demand(stores.clone().map(|store| store.inputs[0]).chain(main.results.iter().copied()))?;
        stores.into_iter().try_for_each(|store| self.merger.emit(0, store))?;
        let results = self.merger.copies[0].images.of(&main.results);
        self.merger.b.finish(&results)
    }
}
