//! Finds the optimizer's step that a sum feeds, if each replica can take that on a slice.

use std::collections::{BTreeSet, HashMap, HashSet};

use polyreme_core::ir::{Node, Operation, Purpose, Value, VariableId};
use polyreme_core::ops::{Adam, BlockSquares, Cast, Combine, Compare, Guarded, Reduction, Select, Sgd};

use super::survey::{Phase, Survey};
use crate::mesh::MeshPosition;
use crate::partition::Dataflow;

/// An optimizer's op, with the casts and choices around it, such as those of a master weight. All work element by element.
pub(super) struct Update {
    /// The sum.
    pub gradient: Value,
    /// The positions of its nodes.
    pub nodes: BTreeSet<usize>,
    /// Those of the nodes that take the squares of the gradient.
    pub squares: Vec<usize>,
    /// What it reads of variables.
    pub leaves: HashMap<Value, VariableId>,
    /// What it reads that is the same for all elements.
    pub factors: Vec<Value>,
    /// What it writes to the variables that are kept in slices.
    pub stores: Vec<(VariableId, Value)>,
    /// What it makes that is needed whole.
    pub exports: Vec<Value>,
    pub alarm: Option<Value>,
}

/// The positions of the nodes of all such updates.
pub(crate) fn updating_nodes(flow: &Dataflow, mesh: &MeshPosition) -> HashSet<usize> {
    let survey = Survey::new(flow.program);
    let sums = survey.collectives_in(Phase::Late).into_iter().map(|number| survey.collective(number));
    sums.filter_map(|sum| Update::of(flow, sum, mesh)).flat_map(|update| update.nodes).collect()
}

fn is_optimizer(node: &Node) -> bool {
    let Operation::Compute(op) = &node.operation else { return false };
    let update = Guarded::update(&**op);
    update.downcast::<Adam>().is_some() || update.downcast::<Sgd>().is_some()
}

impl Update {
    pub fn of(flow: &Dataflow, sum: &Node, mesh: &MeshPosition) -> Option<Self> {
        sum.op::<Combine>().filter(|combine| combine.0 == Reduction::Sum)?;
        let mut update = Self {
            gradient: sum.outputs[0],
            nodes: BTreeSet::new(),
            squares: Vec::new(),
            leaves: HashMap::new(),
            factors: Vec::new(),
            stores: Vec::new(),
            exports: Vec::new(),
            alarm: None,
        };

        let at = update.follow_gradient(flow, sum.outputs[0])?;
        let node = &flow.nodes[at];
        // After the weight and its state come the gradient and the settings.
        let updated = node.inputs.len() - 2;
        for &old in &node.inputs[..updated] {
            update.add_source(flow, old)?;
        }
        update.factors.push(node.inputs[updated + 1]);
        update.alarm = node.outputs.get(updated).copied();

        let mut made = Vec::new();
        for &new in &node.outputs[..updated] {
            made.extend(update.follow_result(flow, new));
        }
        update.sort_out(flow, &made, mesh)?;
        Some(update)
    }

    /// The position of the optimizer's op, if that and the norm are the gradient's only uses.
    fn follow_gradient(&mut self, flow: &Dataflow, gradient: Value) -> Option<usize> {
        let (squares, others): (Vec<usize>, Vec<usize>) =
            flow.users(gradient).iter().partition(|&&at| flow.nodes[at].op::<BlockSquares>().is_some());
        let (&[at], false) = (&others[..], flow.is_result(gradient)) else { return None };
        self.squares.extend(squares);
        self.nodes.insert(at);

        let node = &flow.nodes[at];
        if node.op::<Cast>().is_some() {
            return self.follow_gradient(flow, node.outputs[0]);
        }
        (is_optimizer(node) && node.inputs[node.inputs.len() - 2] == gradient).then_some(at)
    }

    /// Takes in a value that goes into the step, and how it comes from variables.
    fn add_source(&mut self, flow: &Dataflow, value: Value) -> Option<()> {
        if flow.program.ty(value).elements() != flow.program.ty(self.gradient).elements() {
            return None;
        }
        if let Some(id) = flow.source(value) {
            self.leaves.insert(value, id);
            return Some(());
        }
        let node = flow.maker(value);
        if node.op::<Select>().is_none() && node.op::<Cast>().is_none() && node.op::<Compare>().is_none() {
            return None;
        }
        self.nodes.insert(flow.position(value));
        node.inputs.iter().try_for_each(|&input| self.add_source(flow, input))
    }

    /// A result of the step, and what is made of it on the way to a variable.
    fn follow_result(&mut self, flow: &Dataflow, new: Value) -> Vec<Value> {
        let mut made = vec![new];
        // It is kept only in the runs that have a gradient.
        if let &[at] = flow.users(new)
            && let (Some(Select), &[exists, chosen, old]) = (flow.nodes[at].op(), &flow.nodes[at].inputs[..])
            && chosen == new
            && flow.program.ty(exists).elements() == 1
            && (self.leaves.contains_key(&old) || self.nodes.contains(&flow.position(old)))
        {
            self.nodes.insert(at);
            self.factors.push(exists);
            made.push(flow.nodes[at].outputs[0]);
        }

        let is_store = |&at: &usize| matches!(flow.nodes[at].operation, Operation::Store(_));
        for &at in flow.users(made[made.len() - 1]) {
            let node = &flow.nodes[at];
            if node.op::<Cast>().is_some() && flow.users(node.outputs[0]).iter().any(is_store) {
                self.nodes.insert(at);
                made.push(node.outputs[0]);
            }
        }
        made
    }

    /// Decides which variables stay in slices, and which of the values that it has `made` are gathered.
    fn sort_out(&mut self, flow: &Dataflow, made: &[Value], mesh: &MeshPosition) -> Option<()> {
        let is_sliced = |id: VariableId| {
            let variable = flow.program.variable(id);
            if mesh.shard_weights {
                mesh.placement.units.of(variable).is_some()
            } else {
                variable.purpose == Purpose::State
            }
        };
        let is_inside = |at: &usize| self.nodes.contains(at) || self.squares.contains(at);
        let stays_inside = |value: Value| !flow.is_result(value) && flow.users(value).iter().all(is_inside);

        for &value in made {
            let mut is_exported = flow.is_result(value);
            for &at in flow.users(value).iter().filter(|at| !is_inside(at)) {
                match flow.nodes[at].operation {
                    Operation::Store(id) if is_sliced(id) && self.leaves.values().any(|&own| own == id) => {
                        self.stores.push((id, value));
                    }
                    _ => is_exported = true,
                }
            }
            if is_exported {
                self.exports.push(value);
            }
        }

        let mut inner = self.nodes.iter().flat_map(|&at| &flow.nodes[at].outputs);
        let is_closed = inner.all(|value| made.contains(value) || self.alarm == Some(*value) || stays_inside(*value));
        // Without sharded weights, nothing gathers a variable for another use.
        let can_be_sliced = |(&leaf, &id): (&Value, &VariableId)| match mesh.shard_weights {
            true => is_sliced(id),
            false => {
                let is_only_here = flow.root(leaf) == leaf && stays_inside(leaf);
                !is_sliced(id) || (is_only_here && self.stores.iter().any(|&(own, _)| own == id))
            }
        };
        (is_closed && self.leaves.iter().all(can_be_sliced)).then_some(())
    }
}
