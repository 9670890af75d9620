//! Finds where the shards of a compiled program meet, and what each of its nodes is needed for.

use std::collections::{HashMap, HashSet};

use polyreme_core::ir::{Node, Operation, Program, Value};
use polyreme_core::ops::{Across, Combine, Join, Reshard};

use super::pipeline::Work;
use crate::partition::{Assemble, Dataflow};

/// Whether a node needs all of this replica's shards at once.
pub(crate) fn is_collective(node: &Node) -> bool {
    node.contains(&|node| {
        node.op::<Combine>().is_some() || node.op::<Join>().is_some() || node.op::<Across>().is_some()
    })
}

/// When a node runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Before the model: it needs only the data, as the count of labels does.
    Early,
    /// In each shard. A collective in this phase holds up all of them.
    Shard,
    /// Once, when the shards are done. A sum in this phase travels while they work.
    Late,
}

pub(super) struct Survey<'a> {
    pub flow: Dataflow<'a>,
    pub nodes: &'a [Node],
    pub phases: Vec<Phase>,
    /// The positions of its collectives. They come in the same order for shards of any size.
    pub collectives: Vec<usize>,
    /// For a value, the numbers of the late collectives that sum it.
    pub sums: HashMap<Value, Vec<usize>>,
    /// The shards' nodes, by their stage and whether they are part of a gradient.
    turns: HashMap<(Option<usize>, bool), Vec<&'a Node>>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &'a Program) -> Self {
        let block = program.main();
        let nodes = &block.nodes[..];
        let collectives: Vec<usize> = (0..nodes.len()).filter(|&at| is_collective(&nodes[at])).collect();
        let mut of_model: HashSet<Value> = HashSet::new();
        for node in nodes {
            if matches!(node.operation, Operation::Load(_))
                || is_collective(node)
                || node.inputs.iter().any(|input| of_model.contains(input))
            {
                of_model.extend(&node.outputs);
            }
        }
        let is_early = |node: &Node| node.op::<Combine>().is_some() && !of_model.contains(&node.inputs[0]);
        let feeding = |such: &dyn Fn(&Node) -> bool| {
            block.ancestors(
                collectives.iter().map(|&at| &nodes[at]).filter(|node| such(node)).flat_map(|node| node.inputs.clone()),
            )
        };
        let early = feeding(&is_early);
        let shard = feeding(&|_| true);
        let phase = |node: &Node| {
            let among = |values: &HashSet<Value>| node.outputs.iter().any(|output| values.contains(output));
            if is_early(node) || among(&early) {
                Phase::Early
            } else if among(&shard) || (is_collective(node) && node.op::<Combine>().is_none()) {
                Phase::Shard
            } else {
                Phase::Late
            }
        };
        let (phases, mut sums): (Vec<Phase>, HashMap<Value, Vec<usize>>) =
            (nodes.iter().map(phase).collect(), HashMap::new());
        for (number, &at) in collectives.iter().enumerate().filter(|&(_, &at)| phases[at] == Phase::Late) {
            sums.entry(nodes[at].inputs[0]).or_default().push(number);
        }
        let mut turns = HashMap::<_, Vec<&Node>>::new();
        for (at, node) in nodes.iter().enumerate() {
            if phases[at] == Phase::Shard {
                turns.entry((node.place, node.is_backward())).or_default().push(node);
            }
        }
        Self { flow: Dataflow::new(program), nodes, phases, collectives, sums, turns }
    }

    /// The values that a stage makes in a turn.
    pub fn made_by(&self, stage: usize, work: Work) -> Vec<Value> {
        let nodes = self.turns.get(&(Some(stage), work != Work::Forward)).into_iter().flatten();
        let is_elsewhere =
            |&at: &usize| self.phases[at] == Phase::Shard && self.nodes[at].place.is_some_and(|place| place != stage);
        let is_wanted = |value: &Value| work != Work::Inputs || self.flow.users(*value).iter().any(is_elsewhere);
        nodes.flat_map(|node| node.outputs.clone()).filter(is_wanted).collect()
    }

    /// Whether a node gathers weights, exchanges with the other members, or makes a term of a late sum. Shards of any size
    /// have those in one order.
    pub fn is_landmark(&self, node: &Node) -> bool {
        let is_term = node.outputs.iter().any(|output| self.sums.contains_key(output));
        is_term || node.op::<Assemble>().is_some() || node.op::<Reshard>().is_some()
    }

    /// The most that a shard holds of its own while it waits at a landmark. Beside activations, that is the first term of a
    /// tied weight's gradient.
    pub fn held_bytes(&self) -> usize {
        let mut of_rows = HashSet::new();
        let mut last_uses = HashMap::new();
        let is_own = |&(at, node): &(usize, &Node)| self.phases[at] != Phase::Late && !is_collective(node);
        for (at, node) in self.nodes.iter().enumerate().filter(is_own) {
            let read = Vec::from_iter(node.inputs.iter().filter(|&input| of_rows.contains(input)));
            if matches!(node.operation, Operation::Input(_)) || !read.is_empty() {
                of_rows.extend(node.outputs.iter().copied());
            }
            last_uses.extend(read.into_iter().map(|&input| (self.flow.root(input), at)));
        }

        let mut changes = vec![0; self.nodes.len()];
        for (value, last_use) in last_uses {
            let bytes = self.flow.program.bytes(value) as i64;
            changes[self.flow.position(value)] += bytes;
            changes[last_use] -= bytes;
        }
        let mut held = 0;
        let mut most = 0;
        for (node, change) in self.nodes.iter().zip(changes) {
            held += change;
            if self.is_landmark(node) {
                most = most.max(held);
            }
        }
        most as usize
    }

    pub fn collective(&self, number: usize) -> &'a Node {
        &self.nodes[self.collectives[number]]
    }

    /// The numbers of the collectives of a phase.
    pub fn collectives_in(&self, phase: Phase) -> Vec<usize> {
        (0..self.collectives.len()).filter(|&number| self.phases[self.collectives[number]] == phase).collect()
    }
}
