//! Which values of a program a loss has a gradient for, and in which runs.
//!
//! As in eager mode, a weight without a gradient takes no step, so it must be told from one whose gradient is zero.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use polyreme_core::Result;
use polyreme_core::ir::{Block, Builder, Node, Operation, Value};
use polyreme_core::ops::{Binary, Compare, Identity, Unary};

/// The runs in which the gradient comes to a value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Always,
    /// Those in which this single `bool` holds.
    When(Value),
}

/// The reach of each value of the outermost block that has one. It adds the nodes that compute the conditions.
pub(super) fn reach(b: &mut Builder, loss: Value) -> Result<HashMap<Value, Reach>> {
    let mut found = HashMap::new();
    // Values are numbered as they are made, so each has its turn after all its users.
    let mut pending = BTreeMap::from([(loss, Reach::Always)]);
    while let Some((value, reach)) = pending.pop_last() {
        found.insert(value, reach);
        let Some(node) = b.producer(value) else { continue };
        let inputs = node.inputs.clone();
        let paths = paths(b, node, &|output| output == value);

        for &input in paths.if_true.union(&paths.if_false) {
            let mut own = match (paths.if_true.contains(&input), paths.if_false.contains(&input)) {
                (true, true) => reach,
                (truth, _) => only_if(b, reach, inputs[0], truth)?,
            };
            if let Some(&other) = pending.get(&input) {
                own = either(b, own, other)?;
            }
            pending.insert(input, own);
        }
    }
    Ok(found)
}

fn only_if(b: &mut Builder, reach: Reach, predicate: Value, truth: bool) -> Result<Reach> {
    let truth = b.scalar(b.dtype(predicate), truth.into());
    let holds = b.apply(Compare::Equal, &[predicate, truth])?;
    match reach {
        Reach::Always => Ok(Reach::When(holds)),
        Reach::When(earlier) => b.apply(Binary::Min, &[earlier, holds]).map(Reach::When),
    }
}

fn either(b: &mut Builder, one: Reach, other: Reach) -> Result<Reach> {
    match (one, other) {
        _ if one == other => Ok(one),
        (Reach::When(one), Reach::When(other)) => b.apply(Binary::Max, &[one, other]).map(Reach::When),
        _ => Ok(Reach::Always),
    }
}

/// The inputs of a node that the gradient goes on to. For a `cond` or a loop, that depends on its first input.
#[derive(Default)]
struct Paths {
    if_true: BTreeSet<Value>,
    if_false: BTreeSet<Value>,
}

fn paths(b: &Builder, node: &Node, is_reached: &dyn Fn(Value) -> bool) -> Paths {
    let outputs = BTreeSet::from_iter((0..node.outputs.len()).filter(|&at| is_reached(node.outputs[at])));
    if outputs.is_empty() || stops_gradients(node) {
        return Paths::default();
    }

    let floats = |inputs: &[Value], positions: &BTreeSet<usize>| -> BTreeSet<Value> {
        positions.iter().map(|&at| inputs[at]).filter(|&input| b.dtype(input).is_float()).collect()
    };
    match (&node.operation, &node.blocks[..]) {
        (Operation::Cond, [on_true, on_false]) => Paths {
            if_true: floats(&node.inputs[1..], &through_block(b, on_true, &outputs)),
            if_false: floats(&node.inputs[1..], &through_block(b, on_false, &outputs)),
        },
        (Operation::While, [_, body]) => Paths {
            if_true: floats(&node.inputs, &through_trips(b, body, &outputs)),
            if_false: floats(&node.inputs, &outputs),
        },
        _ => {
            let all = floats(&node.inputs, &(0..node.inputs.len()).collect());
            Paths { if_true: all.clone(), if_false: all }
        }
    }
}

fn stops_gradients(node: &Node) -> bool {
    node.op::<Identity>().is_some_and(|op| !op.differentiable)
        || matches!(node.op(), Some(Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round))
}

/// The positions of the arguments that the gradients of these results may come to, whichever way inner blocks go.
fn through_block(b: &Builder, block: &Block, results: &BTreeSet<usize>) -> BTreeSet<usize> {
    let mut reached: HashSet<Value> = results.iter().map(|&at| block.results[at]).collect();
    for node in block.nodes.iter().rev() {
        let paths = paths(b, node, &|output| reached.contains(&output));
        reached.extend(paths.if_true.union(&paths.if_false));
    }
    (0..block.arguments.len()).filter(|&at| reached.contains(&block.arguments[at])).collect()
}

/// The same for a loop's body, in one trip or more.
fn through_trips(b: &Builder, body: &Block, results: &BTreeSet<usize>) -> BTreeSet<usize> {
    let mut results = results.clone();
    loop {
        let arguments = through_block(b, body, &results);
        let before = results.len();
        results.extend(arguments.range(..body.results.len()));
        if results.len() == before {
            return arguments;
        }
    }
}
