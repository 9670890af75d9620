//! Chooses along which axis each weight is split, and then each node.
//!
//! A [`Region`] is *closed* if nothing has to be gathered or sliced at its border, as the heads of attention and the inner
//! features of a feed-forward layer are. Those come first. Only the sizes of weights count, never those of a batch, so
//! the choice is the same on every layout.

use std::collections::{HashMap, HashSet};

use polyreme_core::ir::{Operation, Purpose, Type, VariableId};
use polyreme_core::ops::{Along, Index, Sharding};

use super::region::{Ground, Region};
use super::{Cut, Splits};
use crate::partition::Dataflow;

/// A weight is worth exchanges of its own if it has at least so many rows and columns.
const LARGE: usize = 32;

/// How a node is split.
pub(super) struct Choice {
    pub index: Index,
    pub units: usize,
}

/// What a region gains and costs.
struct Merit {
    /// The elements of its matrices.
    elements: usize,
    /// Whether it has two of those, or a large one.
    is_worth_it: bool,
    sums: usize,
    /// The values that are gathered or sliced.
    openings: usize,
}

impl Merit {
    fn score(&self) -> f64 {
        self.elements as f64 / (1 + self.sums + self.openings) as f64
    }
}

fn is_large(ty: &Type) -> bool {
    ty.rank() >= 2 && ty.shape[0].size() >= LARGE && ty.elements() / ty.shape[0].size() >= LARGE
}

/// The choice for each node that is split, by its position. Variables that are new get their splits.
pub(super) fn choose(flow: &Dataflow, splits: &mut Splits, members: usize) -> HashMap<usize, Choice> {
    let mut loaded = Vec::new();
    let mut seen = HashSet::new();
    for node in flow.nodes {
        if let Operation::Load(id) = node.operation
            && seen.insert(id)
        {
            loaded.push(id);
        }
    }

    let mut ground = Ground::new(flow, splits, members);
    ground.take_decided(&loaded);
    ground.decide(&loaded);
    // The nodes follow from the splits alone, so the program that has decided gets the same as every later one.
    ground.taken.clear();
    ground.take_decided(&loaded)
}

impl Ground<'_> {
    fn take_decided(&mut self, loaded: &[VariableId]) -> HashMap<usize, Choice> {
        let mut choices = HashMap::new();
        let mut reached = HashSet::new();
        for &id in loaded {
            let Some(cut) = self.split_of(id).flatten().filter(|_| !reached.contains(&id)) else { continue };
            let Region { nodes, variables, units, .. } = self.grow(id, cut);
            reached.extend(variables.into_keys());
            self.taken.extend(nodes.keys());
            choices.extend(nodes.into_iter().map(|(at, index)| (at, Choice { index, units })));
        }
        choices
    }

    fn decide(&mut self, loaded: &[VariableId]) {
        let program = self.flow.program;
        let communicates = program.main().communicates();
        let in_blocks = self.flow.used_in_blocks();
        for (id, variable) in program.variables() {
            if communicates || in_blocks.contains(&id) || !variable.ty.dtype.is_float() {
                self.splits.entry(variable.name.clone()).or_insert(None);
            }
        }

        for &id in loaded {
            if let Some(region) = program.variable(id).split.and_then(|axis| self.attempt(id, axis)) {
                self.take(region);
            }
        }

        let is_matrix = |id: &VariableId| {
            let variable = program.variable(*id);
            variable.purpose == Purpose::Weight && variable.ty.rank() >= 2
        };
        let matrices = Vec::from_iter(loaded.iter().copied().filter(is_matrix));
        self.take_closed(&matrices);
        for &id in matrices.iter().filter(|&&id| is_large(&program.variable(id).ty)) {
            let regions = (0..2).filter_map(|axis| self.attempt(id, axis));
            let judged = regions.map(|region| (self.judge(&region), region)).filter(|(merit, _)| merit.is_worth_it);
            if let Some((_, best)) = judged.max_by(|a, b| a.0.score().total_cmp(&b.0.score())) {
                self.take(best);
            }
        }

        let used = self.flow.nodes.iter().flat_map(|node| node.effects());
        for effect in used {
            self.splits.entry(program.variable(effect.variable()).name.clone()).or_insert(None);
        }
    }

    fn take_closed(&mut self, matrices: &[VariableId]) {
        let is_closed = |merit: &Merit| merit.openings == 0 && merit.is_worth_it;
        let mut reached = HashSet::new();
        let mut candidates = Vec::new();
        for &id in matrices {
            for axis in 0..2 {
                if reached.contains(&(id, Along::axis(axis))) {
                    continue;
                }
                let Some(region) = self.attempt(id, axis) else { continue };
                let merit = self.judge(&region);
                if is_closed(&merit) {
                    candidates.push((merit.score(), id, axis));
                    reached.extend(region.variables);
                }
            }
        }

        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, id, axis) in candidates {
            if let Some(region) = self.attempt(id, axis).filter(|region| is_closed(&self.judge(region))) {
                self.take(region);
            }
        }
    }

    /// The region of an axis of a variable that is still undecided.
    fn attempt(&self, id: VariableId, axis: usize) -> Option<Region> {
        let units = self.flow.program.variable(id).ty.shape[axis].size();
        (self.split_of(id).is_none() && units >= self.members)
            .then(|| self.grow(id, Cut { along: Along::axis(axis), units }))
    }

    fn take(&mut self, region: Region) {
        self.taken.extend(region.nodes.keys());
        for (id, along) in region.variables {
            let name = self.flow.program.variable(id).name.clone();
            self.splits.insert(name, Some(Cut { along, units: region.units }));
        }
    }

    /// Only the forward pass counts.
    fn judge(&self, region: &Region) -> Merit {
        let flow = self.flow;
        let end = flow.end_of_forward_pass();
        let mut sums = 0;
        let mut spread = HashSet::new();
        let mut computes = false;
        for (&at, index) in region.nodes.range(..end) {
            let node = &flow.nodes[at];
            computes |= !node.is_view();
            sums += usize::from(!matches!(index.outputs[0], Sharding::Split(_)));
            let shared = node.inputs.iter().zip(&index.inputs).filter(|(_, along)| along.is_none());
            spread.extend(shared.map(|(&input, _)| flow.root(input)).filter(|input| self.of_model.contains(input)));
        }

        let is_outside = |&at: &usize| match flow.nodes[at].operation {
            _ if at >= end => false,
            Operation::Load(id) | Operation::Store(id) => !region.variables.contains_key(&id),
            _ => !region.nodes.contains_key(&at),
        };
        let is_opening = |&&value: &&_| is_outside(&flow.position(value)) || flow.users(value).iter().any(is_outside);
        let openings = region.values.keys().filter(is_opening).count();

        let variables = region.variables.keys().map(|&id| flow.program.variable(id));
        let matrices = Vec::from_iter(variables.filter(|own| own.purpose == Purpose::Weight && own.ty.rank() >= 2));
        Merit {
            elements: matrices.iter().map(|matrix| matrix.ty.elements()).sum(),
            is_worth_it: computes && (matrices.len() > 1 || matrices.iter().any(|matrix| is_large(&matrix.ty))),
            sums: sums + spread.len(),
            openings,
        }
    }
}
