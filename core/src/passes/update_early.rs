//! Moves each weight's update up into the backward pass, so that its gradient is freed at once.
//!
//! The tail is what comes after the first gradient, and is neither a gradient nor needed for one. A node of it that needs a gradient moves to just after its last input.
//! If it is to be written into a variable, it also waits until the old value has been read for the last time, so that it
//! can work in place. Clipping needs all gradients, so then nothing moves far. Stores stay where they are.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Effect, Node, Operation, Program, Value, VariableId};

/// When a value can be had.
#[derive(Clone, Copy, Default)]
struct Readiness {
    /// The position of the node that it must follow.
    after: usize,
    needs_gradient: bool,
}

pub(crate) fn update_early(mut program: Program) -> Program {
    if !program.main.nodes.iter().any(Node::is_backward) || program.main.communicates() {
        return program;
    }
    let order = new_order(&program, &moves(&program));
    let mut nodes = Vec::from_iter(std::mem::take(&mut program.main.nodes).into_iter().map(Some));
    program.main.nodes = order.into_iter().filter_map(|at| nodes[at].take()).collect();
    program
}

fn tail(program: &Program) -> Vec<bool> {
    let nodes = &program.main.nodes;
    let first_gradient = nodes.iter().position(Node::is_backward).unwrap_or(nodes.len());
    let mut is_in_tail = vec![false; nodes.len()];
    let mut is_needed = vec![false; program.value_count()];
    for (at, node) in nodes.iter().enumerate().skip(first_gradient).rev() {
        if node.is_backward() || node.outputs.iter().any(|output| is_needed[output.index()]) {
            for input in &node.inputs {
                is_needed[input.index()] = true;
            }
        } else {
            is_in_tail[at] = true;
        }
    }
    is_in_tail
}

/// For the position of a node, those of the tail that are to follow it.
fn moves(program: &Program) -> FxHashMap<usize, Vec<usize>> {
    let nodes = &program.main.nodes;
    let roots = program.roots();
    let mut destinations = FxHashMap::<Value, VariableId>::default();
    for node in nodes {
        if let Operation::Store(id) = node.operation {
            destinations.insert(roots[node.inputs[0].index()], id);
        }
    }
    let is_in_tail = tail(program);
    let mut readiness = vec![Readiness::default(); roots.len()];
    let mut sources = FxHashMap::<Value, VariableId>::default();
    let mut last_reads = FxHashMap::<VariableId, usize>::default();
    let mut written = FxHashSet::default();
    let mut moves = FxHashMap::<usize, Vec<usize>>::default();
    for (at, node) in nodes.iter().enumerate() {
        let inputs = node.inputs.iter().map(|input| readiness[input.index()]);
        let mut own = Readiness { after: at, needs_gradient: node.is_backward() };
        let can_move = match node.operation {
            Operation::Compute(_) | Operation::Constant(_) => true,
            Operation::Load(id) => !written.contains(&id),
            _ => false,
        };
        if is_in_tail[at] && can_move {
            let overwritten = node.outputs.iter().filter_map(|output| destinations.get(output));
            let reads = overwritten.filter_map(|id| last_reads.get(id)).copied();
            own.after = inputs.clone().map(|input| input.after).chain(reads).max().unwrap_or(0);
            own.needs_gradient = inputs.clone().any(|input| input.needs_gradient);
            if own.needs_gradient {
                moves.entry(own.after).or_default().push(at);
            }
        } else if node.has_collective() {
            // Its first user waits for it, and would hold up what the transfer was to overlap with.
            own.after = nodes.len();
        }
        for output in &node.outputs {
            readiness[output.index()] = own;
        }
        for id in node.inputs.iter().filter_map(|input| sources.get(&roots[input.index()])) {
            let last_read = last_reads.entry(*id).or_default();
            *last_read = own.after.max(*last_read);
        }
        if let Operation::Load(id) = node.operation {
            sources.insert(node.outputs[0], id);
        }
        written.extend(
            node.effects().into_iter().filter(|effect| matches!(effect, Effect::Write(_))).map(Effect::variable),
        );
    }
    moves
}

/// Each node that moves takes along what it needs of the tail. A position counts where it first occurs.
fn new_order(program: &Program, moves: &FxHashMap<usize, Vec<usize>>) -> Vec<usize> {
    let nodes = &program.main.nodes;
    let makers = program.makers();
    let mut is_placed = vec![false; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    for at in 0..nodes.len() {
        is_placed[at] = true;
        order.push(at);
        let mut cone = BTreeSet::new();
        let mut needed = moves.get(&at).cloned().unwrap_or_default();
        while let Some(later) = needed.pop() {
            if !std::mem::replace(&mut is_placed[later], true) {
                cone.insert(later);
                needed.extend(nodes[later].inputs.iter().map(|input| makers[input.index()]));
            }
        }
        order.extend(cone);
    }
    order
}
