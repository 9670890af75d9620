//! Orders a replica's step: it joins a copy of the program for each shard into one, and adds the collectives.
//!
//! Sums of the data come first. Then the shards run, each as far as the next collective that holds all of them up: one after
//! another, or layer by layer together, or in a pipeline's turns. A bucket of `gradients` leaves as soon as it is full,
//! and a while later each replica takes its slice of the `updates`. The rest runs once, at the end. All replicas start
//! their collectives in one order, whatever shards they have.

mod buckets;
mod gradients;
mod merge;
mod pieces;
mod pipeline;
mod slices;
mod survey;
mod update;
mod updates;

use std::collections::{BTreeSet, HashMap, HashSet};

use buckets::{Bucket, buckets};
use gradients::Gradients;
use merge::Merger;
pub(crate) use merge::{Copy, without_batch};
pub(crate) use pieces::piece;
use pipeline::{Turn, turns};
use polyreme_core::compiler::Request;
use polyreme_core::ir::{Node, Operation, Program, Value};
use polyreme_core::{Result, ensure};
pub(crate) use survey::is_collective;
use survey::{Phase, Survey};
pub(crate) use update::updating_nodes;

use crate::mesh::MeshPosition;

struct Scheduler<'a, 's> {
    merger: Merger<'a>,
    /// One for each copy.
    surveys: Vec<&'s Survey<'a>>,
    buckets: &'s [Bucket],
    gradients: Gradients,
    /// Whether the shards go from landmark to landmark together.
    in_step: bool,
}

/// The program of a replica that has these copies of a program for batches of `rows`.
pub(crate) fn schedule<'a>(
    mesh: &'a MeshPosition,
    request: Request<'a>,
    rows: usize,
    copies: Vec<Copy<'a>>,
) -> Result<Program> {
    let merger = Merger::new(mesh, request, rows, copies);
    let mut surveys = HashMap::new();
    for copy in &merger.copies {
        surveys.entry(std::ptr::from_ref(copy.program)).or_insert_with(|| Survey::new(copy.program));
    }
    let surveys = Vec::from_iter(merger.copies.iter().map(|copy| &surveys[&std::ptr::from_ref(copy.program)]));
    let lead = surveys[0];
    let [early, held, late] = [Phase::Early, Phase::Shard, Phase::Late].map(|phase| lead.collectives_in(phase));
    let is_alike =
        |survey: &&Survey| survey.collectives_in(Phase::Shard) == held && survey.collectives_in(Phase::Late) == late;
    ensure!(
        surveys.iter().all(is_alike),
        Invalid,
        "the model has other ops for another number of rows; use shards of one size"
    );

    let buckets = buckets(lead, &late, mesh);
    let mut step = Scheduler {
        gradients: Gradients::new(&merger, lead, &buckets),
        in_step: go_in_step(mesh, lead, &buckets, surveys.len()),
        merger,
        surveys,
        buckets: &buckets,
    };

    step.shards(Phase::Early, None, None)?;
    for &number in early.iter() {
        step.add_collective(number)?;
    }
    if held.is_empty() && mesh.stage_count() > 1 {
        step.pipeline()?;
    }
    let mut last = None;
    for &number in &held {
        step.shards(Phase::Shard, last.replace(number), Some(number))?;
        step.add_collective(number)?;
    }
    step.shards(Phase::Shard, last, None)?;
    step.end_updates()?;
    step.finish()
}

/// Shards that run one after another hold a copy of all gradients for each level of their tree. Those that go through each
/// layer together hold none, but the activations of all.
fn go_in_step(mesh: &MeshPosition, lead: &Survey, buckets: &[Bucket], copies: usize) -> bool {
    // Members must keep one order, and their sizes may lie on either side of the balance.
    if mesh.shard_weights || mesh.tree.is_none() || mesh.stage_count() > 1 || mesh.member_count() > 1 {
        return mesh.gathers_once();
    }
    let gradients: usize = buckets.iter().map(|bucket| bucket.bytes).sum();
    (copies - 1) * lead.held_bytes() < copies.ilog2() as usize * gradients
}

impl Scheduler<'_, '_> {
    /// Adds each shard's nodes of a phase that lie between two collectives.
    fn shards(&mut self, phase: Phase, after: Option<usize>, before: Option<usize>) -> Result<()> {
        let stretch = |survey: &&Survey| {
            let bound = |collective: Option<usize>| collective.map(|number| survey.collectives[number]);
            bound(after).unwrap_or(0)..bound(before).unwrap_or(survey.nodes.len())
        };
        let mut rests = Vec::from_iter(self.surveys.iter().map(stretch));
        while rests.iter().any(|rest| !rest.is_empty()) {
            for (copy, rest) in rests.iter_mut().enumerate() {
                let survey = self.surveys[copy];
                for at in rest {
                    let node = &survey.nodes[at];
                    if survey.phases[at] != phase || is_collective(node) || self.merger.copies[copy].has(node) {
                        continue;
                    }
                    self.emit(copy, at)?;
                    if self.in_step && survey.is_landmark(node) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn emit(&mut self, copy: usize, at: usize) -> Result<()> {
        let node = &self.surveys[copy].nodes[at];
        self.merger.emit(copy, node)?;
        self.collect(copy, node)?;
        if copy + 1 == self.surveys.len() { self.receive_if_due(at) } else { Ok(()) }
    }

    /// Adds the shards' nodes turn by turn. Where the user has placed them out of order, a turn takes what it needs.
    fn pipeline(&mut self) -> Result<()> {
        let mesh = self.merger.mesh;
        let defers = mesh.placement.defers == Some(true);
        for Turn { stage, batch, work } in turns(mesh.stage_count(), self.surveys.len(), defers) {
            for at in self.missing(batch, self.surveys[batch].made_by(stage, work)) {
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
            let at = survey.flow.position(value);
            if images.get(value).is_none() && missing.insert(at) {
                needed.extend(&survey.nodes[at].inputs);
            }
        }
        missing.into_iter().collect()
    }

    fn add_collective(&mut self, number: usize) -> Result<()> {
        let nodes: Vec<&Node> = self.surveys.iter().map(|survey| survey.collective(number)).collect();
        self.merger.add_collective(&nodes)?;
        nodes.iter().enumerate().try_for_each(|(copy, node)| self.collect(copy, node))
    }

    /// Adds the late nodes that these values still need.
    fn demand(&mut self, values: impl IntoIterator<Item = Value>) -> Result<()> {
        self.missing(0, values).into_iter().try_for_each(|at| self.merger.emit(0, &self.surveys[0].nodes[at]))
    }

    /// Adds the stores that the updates have not made, and the results.
    fn finish(mut self) -> Result<Program> {
        let updates = self.buckets.iter().flat_map(|bucket| &bucket.updates);
        let stored: HashSet<_> = updates.flat_map(|update| &update.stores).map(|&(id, _)| id).collect();
        let main = self.merger.copies[0].program.main();
        let is_due = |node: &&Node| matches!(node.operation, Operation::Store(id) if !stored.contains(&id));
        let stores = main.nodes.iter().filter(is_due);

        self.demand(stores.clone().map(|store| store.inputs[0]).chain(main.results.iter().copied()))?;
        for store in stores {
            self.merger.emit(0, store)?;
        }
        let results = self.merger.copies[0].images.of(&main.results);
        self.merger.b.finish(&results)
    }
}
