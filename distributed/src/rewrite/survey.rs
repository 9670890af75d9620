//! Finds where the shards of a compiled program meet, and what each of its nodes is needed for.

use std::collections::{HashMap, HashSet};

use polyreme_core::ir::{Block, Node, Operation, Value};
use polyreme_core::ops::{Across, Combine, Join};

/// Whether a node needs all of this replica's shards at once.
pub(super) fn meets(node: &Node) -> bool {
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
    pub nodes: &'a [Node],
    pub phases: Vec<Phase>,
    /// The positions of the nodes that meet. They come in the same order for shards of any size.
    pub meetings: Vec<usize>,
    /// For a value, the numbers of the late meetings that sum it.
    pub sums: HashMap<Value, Vec<usize>>,
    /// The position of the node that makes each value.
    pub makers: HashMap<Value, usize>,
    /// The shards' nodes, by their stage and whether they are part of a gradient.
    turns: HashMap<(Option<usize>, bool), Vec<&'a Node>>,
}

impl<'a> Survey<'a> {
    pub fn new(block: &'a Block) -> Self {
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
        let mut makers = HashMap::new();
        let mut turns = HashMap::<_, Vec<&Node>>::new();
        for (at, node) in nodes.iter().enumerate() {
            makers.extend(node.outputs.iter().map(|&output| (output, at)));
            if phases[at] == Phase::Shard {
                turns.entry((node.place, node.is_backward())).or_default().push(node);
            }
        }
        Self { nodes, phases, meetings, sums, makers, turns }
    }

    /// The nodes of one stage's forward or backward pass over a shard.
    pub fn turn(&self, stage: usize, backward: bool) -> impl Iterator<Item = &'a Node> {
        self.turns.get(&(Some(stage), backward)).into_iter().flatten().copied()
    }

    pub fn meeting(&self, number: usize) -> &'a Node {
        &self.nodes[self.meetings[number]]
    }

    /// The numbers of the meetings of a phase.
    pub fn meetings_in(&self, phase: Phase) -> Vec<usize> {
        (0..self.meetings.len()).filter(|&number| self.phases[self.meetings[number]] == phase).collect()
    }
}
