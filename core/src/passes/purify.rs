//! Turns the loads and stores inside control flow into plain values.
//!
//! The backward pass runs a block again, so the block must neither write nor see a variable that has changed since.

use std::collections::{BTreeMap, BTreeSet};

use crate::Result;
use crate::ir::{Block, Builder, Effect, Node, Operation, Program, Rewriter, Value, VariableId};
use crate::ops::Identity;

/// What each variable holds at this point.
type Contents = BTreeMap<VariableId, Value>;

/// Makes each `cond` and `while` load its variables before it, pass them through, and store them after it.
pub fn purify(program: Program) -> Result<Program> {
    if program.main.nodes.iter().all(|node| node.blocks.is_empty()) {
        return Ok(program);
    }
    program.rewrite(|b, node, inputs| {
        if node.blocks.is_empty() || node.effects().is_empty() || node.communicates() || writes_in_condition(node) {
            return Ok(None);
        }
        let used: BTreeSet<VariableId> = node.effects().into_iter().map(Effect::variable).collect();
        let mut contents = used.into_iter().map(|id| Ok((id, b.load(id)?))).collect::<Result<Contents>>()?;
        let outputs = copy_node(b, node, inputs, &mut contents)?;
        for id in written(node) {
            b.store(id, contents[&id])?;
        }
        Ok(Some(outputs))
    })
}

fn written(node: &Node) -> BTreeSet<VariableId> {
    node.effects().into_iter().filter(|effect| matches!(effect, Effect::Write(_))).map(Effect::variable).collect()
}

/// A loop's condition has no results through which a write could pass.
fn writes_in_condition(node: &Node) -> bool {
    let own = matches!(node.operation, Operation::While)
        && node.blocks[0].nodes.iter().any(|inner| !written(inner).is_empty());
    own || node.blocks.iter().flat_map(|block| &block.nodes).any(writes_in_condition)
}

fn copy(b: &mut Builder, block: &Block, arguments: &[Value], contents: &mut Contents) -> Result<Vec<Value>> {
    let mut rewriter = Rewriter::new(b);
    rewriter.images.bind(&block.arguments, arguments);
    rewriter.apply(block, &mut |b: &mut Builder, node: &Node, inputs: &[Value]| {
        let has_effects = !node.effects().is_empty();
        has_effects.then(|| copy_node(b, node, inputs, contents)).transpose()
    })
}

fn copy_node(b: &mut Builder, node: &Node, inputs: &[Value], contents: &mut Contents) -> Result<Vec<Value>> {
    b.inherit(node);
    let written = written(node);
    let count = node.outputs.len();
    // A block's results, and then what it leaves in the written variables, given what they held before.
    let through = |b: &mut Builder, block: &Block, arguments: &[Value], before: &[Value]| {
        let mut inner = contents.clone();
        inner.extend(written.iter().copied().zip(before.iter().copied()));
        let results = copy(b, block, arguments, &mut inner)?;
        b.inherit(node);
        Ok(results.into_iter().chain(written.iter().map(|id| inner[id])).collect::<Vec<_>>())
    };
    let mut outputs = match (&node.operation, &node.blocks[..]) {
        // As outside control flow, no gradient passes through a variable.
        (Operation::Load(id), _) => return b.apply_all(Identity { differentiable: false }, &[contents[id]]),
        (Operation::Store(_), _) => inputs.to_vec(),
        (Operation::Cond, [on_true, on_false]) => {
            b.cond(inputs[0], |b| through(b, on_true, &inputs[1..], &[]), |b| through(b, on_false, &inputs[1..], &[]))?
        }
        (Operation::While, [condition, body]) => {
            let initial: Vec<Value> =
                inputs[..count].iter().copied().chain(written.iter().map(|id| contents[id])).collect();
            let trip = |b: &mut Builder, block, state: &[Value]| {
                through(b, block, &[&state[..count], &inputs[count..]].concat(), &state[count..])
            };
            b.while_loop(&initial, |b, state| Ok(trip(b, condition, state)?[0]), |b, state| trip(b, body, state))?
        }
        _ => unreachable!("no other node that touches a variable is recorded"),
    };
    contents.extend(written.iter().copied().zip(outputs.split_off(count)));
    Ok(outputs)
}
