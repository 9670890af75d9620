//! Finds where the shards of a compiled program meet, and what each of its nodes is needed for.

use std::collections::{HashMap, HashSet};

use polyreme_core::ir::{Node, Operation, Program, Value};
use polyreme_core::ops::{Across, Combine, Join, Reshard};

use super::pipeline::Work;
use crate::partition::{Assemble, Dataflow};

/// Whether a node needs all of this replica's shards at once.
pub(crate) fn meets(node: &Node) -> bool {
    node.contains(&|node| {
        node.op::<Combine>().is_some() || node.op::<Join>().is_some() || node.op::<Across>().is_some()
    })
}

/// When a node runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Before the model: it needs only the data, as the count of labels does.
    Early,
    /// In each shard. A meeting in this phase holds up all of them.
    Shard,
    /// Once, when the shards are done. A sum in this phase travels while they work.
    Late,
}

pub(super) struct Survey<'a> {
    pub flow: Dataflow<'a>,
    pub nodes: &'a [Node],
    pub phases: Vec<Phase>,
    /// The positions of the nodes that meet. They come in the same order for shards of any size.
    pub meetings: Vec<usize>,
    /// For a value, the numbers of the late meetings that sum it.
    pub sums: HashMap<Value, Vec<usize>>,
    /// The shards' nodes, by their stage and whether they are part of a gradient.
    turns: HashMap<(Option<usize>, bool), Vec<&'a Node>>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &'a Program) -> Self {
        let block = program.main();
        let nodes = &block.nodes[..];
        let meetings: Vec<usize> = (0..nodes.len()).filter(|&at| meets(&nodes[at])).collect();
        let mut of_model: HashSet<Value> = HashSet::new();
        for node in nodes {
            if matches!(node.operation, Operation::Load(_))
                || meets(node)
                || node.inputs.iter().any(|input| of_model.contains(input))
            {
                of_model.extend(&node.outputs);
            }
        }
        let is_early = |node: &Node| node.op::<Combine>().is_some() && !of_model.contains(&node.inputs[0]);
        let feeding = |such: &dyn Fn(&Node) -> bool| {
            block.ancestors(
                meetings.iter().map(|&at| &nodes[at]).filter(|node| such(node)).flat_map(|node| node.inputs.clone()),
            )
        };
        let (early, shard) = (feeding(&is_early), feeding(&|_| true));
        let phase = |node: &Node| {
            let among = |values: &HashSet<Value>| node.outputs.iter().any(|output| values.contains(output));
            if is_early(node) || among(&early) {
                Phase::Early
            } else if among(&shard) || (meets(node) && node.op::<Combine>().is_none()) {
                Phase::Shard
            } else {
                Phase::Late
            }
        };
        let (phases, mut sums): (Vec<Phase>, HashMap<Value, Vec<usize>>) =
            (nodes.iter().map(phase).collect(), HashMap::new());
        for (number, &at) in meetings.iter().enumerate().filter(|&(_, &at)| phases[at] == Phase::Late) {
            sums.entry(nodes[at].inputs[0]).or_default().push(number);
        }
        let mut turns = HashMap::<_, Vec<&Node>>::new();
        for (at, node) in nodes.iter().enumerate() {
            if phases[at] == Phase::Shard {
                turns.entry((node.place, node.is_backward())).or_default().push(node);
            }
        }
        Self { flow: Dataflow::new(program), nodes, phases, meetings, sums, turns }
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

    /// About what the forward pass of a shard keeps for the backward one.
    pub fn activation_bytes(&self) -> usize {
        let backward = self.nodes.iter().filter(|node| node.is_backward());
        let read: HashSet<Value> = backward.flat_map(|node| &node.inputs).map(|&input| self.flow.root(input)).collect();
        let is_activation = |value: &Value| {
            let maker = self.flow.maker(*value);
            !maker.is_backward() && matches!(maker.operation, Operation::Compute(_))
        };
        read.into_iter().filter(is_activation).map(|value| self.flow.program.bytes(value)).sum()
    }

    pub fn meeting(&self, number: usize) -> &'a Node {
        &self.nodes[self.meetings[number]]
    }

    /// The numbers of the meetings of a phase.
    pub fn meetings_in(&self, phase: Phase) -> Vec<usize> {
        (0..self.meetings.len()).filter(|&number| self.phases[self.meetings[number]] == phase).collect()
    }
}
