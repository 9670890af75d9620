//! Which variables the replicas share out, and which of them are gathered together.

use std::collections::{HashMap, HashSet};

use polyreme_core::ir::{Operation, Program, Purpose, Variable, VariableId};

use super::forms;
use crate::partition::Dataflow;

/// A variable of at most so many elements stays whole. Its slices would be smaller than their messages' envelopes.
const FEW: usize = 64;

/// A unit has at least so many bytes, unless that is more than a 32nd of the model.
const LEAST_BYTES: usize = 4 << 20;

/// A unit begins where fewer activations are alive than at so many weights before and after, as between two layers.
const NEIGHBOURS: usize = 8;

/// The number of each sliced variable's unit, by its name.
#[derive(Default)]
pub(crate) struct Units(HashMap<String, usize>);

/// The first use of a weight in the forward pass.
struct FirstUse {
    id: VariableId,
    place: Option<usize>,
    /// The bytes of the activations that are alive before it.
    alive: usize,
}

impl Units {
    pub fn of(&self, variable: &Variable) -> Option<usize> {
        self.0.get(&variable.name).copied()
    }

    /// Takes in the variables of a program that are new.
    pub fn extend(&mut self, program: &Program) {
        let flow = Dataflow::new(program);
        let in_blocks = flow.used_in_blocks();
        let is_new = |id: VariableId| {
            let Variable { name, ty, purpose, part, .. } = program.variable(id);
            // All members come to the same answer.
            let ty = part.as_ref().map_or(ty, |part| &part.whole);
            let is_shared = *purpose != Purpose::Other && ty.dtype.is_float() && ty.elements() > FEW;
            is_shared && !in_blocks.contains(&id) && !self.0.contains_key(name)
        };
        let uses = first_uses(&flow, &is_new);
        let others = Vec::from_iter(program.variables().map(|(id, _)| id).filter(|&id| is_new(id)));

        let bytes_of = |own: &FirstUse| program.variable(own.id).ty.bytes();
        let total: usize = uses.iter().map(bytes_of).sum();
        let mut unit = self.0.len();
        let mut bytes = 0;
        for (number, own) in uses.iter().enumerate() {
            let neighbours = &uses[number.saturating_sub(NEIGHBOURS)..uses.len().min(number + NEIGHBOURS + 1)];
            let is_narrow = neighbours.iter().all(|other| own.alive <= other.alive);
            let is_full = bytes >= if is_narrow { LEAST_BYTES.min(total / 32) } else { total / 8 };
            if is_full || uses[number.saturating_sub(1)].place != own.place {
                unit = self.0.len();
                bytes = 0;
            }
            bytes += bytes_of(own);
            self.0.insert(program.variable(own.id).name.clone(), unit);
        }

        for id in others {
            let unit = self.0.len();
            self.0.entry(program.variable(id).name.clone()).or_insert(unit);
        }
    }
}

fn first_uses(flow: &Dataflow, is_wanted: &dyn Fn(VariableId) -> bool) -> Vec<FirstUse> {
    let program = flow.program;
    let forms = forms(flow, is_wanted);
    let end = flow.end_of_forward_pass();
    let mut is_activation = vec![false; program.value_count()];
    let mut used = HashSet::new();
    let mut ending = vec![0; end];
    let mut alive = 0;
    let mut uses = Vec::new();
    for (at, node) in flow.nodes[..end].iter().enumerate() {
        if node.outputs.first().is_some_and(|output| forms.contains_key(output)) {
            continue;
        }
        for load in node.inputs.iter().filter_map(|input| forms.get(input)).map(|&load| flow.maker(load)) {
            if let Operation::Load(id) = load.operation
                && used.insert(id)
            {
                uses.push(FirstUse { id, place: load.place, alive });
            }
        }

        let is_input = matches!(node.operation, Operation::Input(_));
        if is_input || node.inputs.iter().any(|input| is_activation[input.index()]) {
            for &output in &node.outputs {
                is_activation[output.index()] = true;
                let last_use = flow.users(output).iter().rfind(|&&user| user < end).unwrap_or(&at);
                alive += program.bytes(output);
                ending[*last_use] += program.bytes(output);
            }
        }
        alive -= ending[at];
    }
    uses
}
