//! Follows one index from a weight through the program, by the ops' axis rules, as far as it goes.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use polyreme_core::ir::{Dim, Operation, Value, VariableId};
use polyreme_core::ops::{Along, Index, Reduction, Sharding};

use super::{Cut, Splits};
use crate::partition::Dataflow;

/// Nodes, values and variables that are all split along one index.
#[derive(Default)]
pub(super) struct Region {
    /// By their positions.
    pub nodes: BTreeMap<usize, Index>,
    pub values: HashMap<Value, Along>,
    pub variables: BTreeMap<VariableId, Along>,
    /// It divides the index's size in all of them.
    pub units: usize,
    /// Whether the units may still become fewer.
    is_new: bool,
    pending: VecDeque<Value>,
}

/// What is known of a program, and what earlier regions have taken of it.
pub(super) struct Ground<'a> {
    pub flow: &'a Dataflow<'a>,
    pub splits: &'a mut Splits,
    pub members: usize,
    pub taken: HashSet<usize>,
    rules: Vec<Vec<Index>>,
    /// The values that come from a variable of floats. Each member computes the others whole, and keeps its band.
    pub of_model: HashSet<Value>,
    /// The values that are loaded from each variable, or stored in it.
    accesses: HashMap<VariableId, Vec<Value>>,
}

impl<'a> Ground<'a> {
    pub fn new(flow: &'a Dataflow<'a>, splits: &'a mut Splits, members: usize) -> Self {
        let program = flow.program;
        let mut rules = Vec::new();
        let mut of_model = HashSet::new();
        let mut accesses = HashMap::<_, Vec<Value>>::new();
        for node in flow.nodes {
            let mut rule = None;
            match &node.operation {
                Operation::Load(id) if program.variable(*id).ty.dtype.is_float() => {
                    of_model.insert(node.outputs[0]);
                    accesses.entry(*id).or_default().push(node.outputs[0]);
                }
                Operation::Store(id) => accesses.entry(*id).or_default().push(node.inputs[0]),
                Operation::Compute(op) => {
                    rule = op.indices(&program.types_of(&node.inputs), &program.types_of(&node.outputs));
                }
                _ => {}
            }
            rules.push(rule.unwrap_or_default());
            if node.inputs.iter().any(|input| of_model.contains(input)) {
                of_model.extend(&node.outputs);
            }
        }
        Self { flow, splits, members, taken: HashSet::new(), rules, of_model, accesses }
    }

    /// How a variable is split, if that has been decided.
    pub fn split_of(&self, id: VariableId) -> Option<Option<Cut>> {
        self.splits.get(&self.flow.program.variable(id).name).copied()
    }

    pub fn grow(&self, id: VariableId, cut: Cut) -> Region {
        let mut region = Region { units: cut.units, is_new: self.split_of(id).is_none(), ..Region::default() };
        self.add_variable(&mut region, id, cut.along);
        while let Some(value) = region.pending.pop_front() {
            let along = region.values[&value];
            for &at in [self.flow.position(value)].iter().chain(self.flow.users(value)) {
                self.visit(&mut region, at, value, along);
            }
        }
        region
    }

    fn add_value(&self, region: &mut Region, value: Value, along: Along) {
        if self.of_model.contains(&value) && !region.values.contains_key(&value) {
            region.values.insert(value, along);
            region.pending.push_back(value);
        }
    }

    fn add_variable(&self, region: &mut Region, id: VariableId, along: Along) {
        let fits = match self.split_of(id) {
            Some(decided) => decided == Some(Cut { along, units: region.units }) && !region.is_new,
            None => region.is_new && along.outer.fixed().is_some(),
        };
        if fits && !region.variables.contains_key(&id) {
            region.variables.insert(id, along);
            for &value in self.accesses.get(&id).into_iter().flatten() {
                self.add_value(region, value, along);
            }
        }
    }

    /// Goes on from a value to a node that makes or uses it.
    fn visit(&self, region: &mut Region, at: usize, value: Value, along: Along) {
        let node = &self.flow.nodes[at];
        match node.operation {
            Operation::Load(id) | Operation::Store(id) => self.add_variable(region, id, along),
            Operation::Gradients => {
                for (&source, &gradient) in node.inputs[1..].iter().zip(&node.outputs) {
                    if source == value {
                        self.add_value(region, gradient, along);
                    }
                }
            }
            _ if self.taken.contains(&at) || region.nodes.contains_key(&at) => {}
            _ => {
                let mut indices = self.rules[at].iter().filter_map(|index| self.through(at, index, value, along));
                let Some(index) = indices.find(|index| self.admits(region, at, index)) else { return };
                region.units = num_integer::gcd(region.units, index.size.size());
                for (operand, along) in self.operands(at, &index) {
                    if let Some(along) = along {
                        self.add_value(region, operand, along);
                    }
                }
                region.nodes.insert(at, index);
            }
        }
    }

    /// A node's inputs and outputs, each with where an index lies in it.
    fn operands(&self, at: usize, index: &Index) -> Vec<(Value, Option<Along>)> {
        let node = &self.flow.nodes[at];
        let along = |sharding: &Sharding| if let Sharding::Split(along) = *sharding { Some(along) } else { None };
        let inputs = node.inputs.iter().copied().zip(index.inputs.iter().copied());
        inputs.chain(node.outputs.iter().copied().zip(index.outputs.iter().map(along))).collect()
    }

    /// The part of an index that lies so in a value, if there is one of a fixed size.
    fn through(&self, at: usize, index: &Index, value: Value, along: Along) -> Option<Index> {
        let mut operands = self.operands(at, index).into_iter();
        let own = operands.find_map(|(operand, own)| own.filter(|own| operand == value && own.axis == along.axis))?;
        let runs = along.outer.over(own.outer).filter(|&runs| !index.needs_band || runs == Dim::Fixed(1))?;
        let size = index.size.over(runs).and_then(Dim::fixed).filter(|&size| size > 1)?;

        let within = |along: Along| Along { outer: along.outer.times(runs), ..along };
        let output = |sharding: &Sharding| match *sharding {
            Sharding::Split(along) => Sharding::Split(within(along)),
            other => other,
        };
        Some(Index {
            size: size.into(),
            inputs: index.inputs.iter().map(|along| along.map(within)).collect(),
            outputs: index.outputs.iter().map(output).collect(),
            needs_band: index.needs_band,
        })
    }

    fn admits(&self, region: &Region, at: usize, index: &Index) -> bool {
        let units = num_integer::gcd(region.units, index.size.size());
        if units < self.members || (units != region.units && !region.is_new) {
            return false;
        }

        let mut outputs = self.flow.nodes[at].outputs.iter().zip(&index.outputs);
        let can_be_summed = outputs.all(|(&output, sharding)| match *sharding {
            Sharding::Partial(reduction) => {
                reduction == Reduction::Sum && self.flow.program.ty(output).dtype.is_float()
            }
            _ => true,
        });
        let agrees = |(operand, along): (Value, Option<Along>)| {
            let in_region = region.values.get(&operand).is_none_or(|&known| along == Some(known));
            in_region && self.keeps_split(operand, along.map(|along| Cut { along, units }))
        };
        can_be_summed && self.operands(at, index).into_iter().all(agrees)
    }

    /// Whether an operand that is a split weight can be used as it is.
    fn keeps_split(&self, operand: Value, wanted: Option<Cut>) -> bool {
        let program = self.flow.program;
        let weight = self.flow.source(operand).filter(|&id| program.variable(id).ty == *program.ty(operand));
        weight.and_then(|id| self.split_of(id)).flatten().is_none_or(|cut| wanted == Some(cut))
    }
}
