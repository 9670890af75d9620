//! Removes the nodes that write nothing and that no result needs.

use crate::ir::{Block, Effect, Program};

/// Removes what writes nothing and is not needed for a result.
pub fn prune(mut program: Program) -> Program {
    prune_block(&mut program.main, &mut vec![false; program.types.len()]);
    program
}

fn prune_block(block: &mut Block, needed: &mut [bool]) {
    for result in &block.results {
        needed[result.index()] = true;
    }
    block.nodes.reverse();
    block.nodes.retain_mut(|node| {
        let keep = node.outputs.iter().any(|output| needed[output.index()])
            || node.communicates()
            || node.has_collective()
            || node.effects().iter().any(|effect| matches!(effect, Effect::Write(_)));
        if keep {
            for input in &node.inputs {
                needed[input.index()] = true;
            }
            for inner in &mut node.blocks {
                prune_block(inner, needed);
            }
        }
        keep
    });
    block.nodes.reverse();
}
