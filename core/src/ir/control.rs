//! Building nodes that own blocks. What a block uses from outside becomes an explicit argument here.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;

use super::{Block, Builder, Operation, Value};
use crate::{Result, ensure};

/// How deep blocks may nest. Passes recurse over blocks, so this bounds their stack.
const MAX_DEPTH: usize = 64;

impl Builder {
    /// Runs one of two blocks, chosen by the single `bool` `predicate`. Their results must have the same types.
    pub fn cond(
        &mut self,
        predicate: Value,
        on_true: impl FnOnce(&mut Self) -> Result<Vec<Value>>,
        on_false: impl FnOnce(&mut Self) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let blocks = vec![self.nest(&[], |b, _| on_true(b))?, self.nest(&[], |b, _| on_false(b))?];
        self.add_capturing(Operation::Cond, &[predicate], blocks)
    }

    /// Starts from `initial`, and replaces the state by what `body` gives for as long as `condition` holds.
    pub fn while_loop(
        &mut self,
        initial: &[Value],
        condition: impl FnOnce(&mut Self, &[Value]) -> Result<Value>,
        body: impl FnOnce(&mut Self, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let blocks = vec![self.nest(initial, |b, state| Ok(vec![condition(b, state)?]))?, self.nest(initial, body)?];
        self.add_capturing(Operation::While, initial, blocks)
    }

    /// Builds a block whose arguments have the types of `operands`.
    pub(crate) fn nest(
        &mut self,
        operands: &[Value],
        build: impl FnOnce(&mut Self, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Block> {
        ensure!(self.enclosing.len() < MAX_DEPTH, Invalid, "blocks may nest at most {MAX_DEPTH} deep{}", self.origin);
        self.enclosing.push(mem::take(&mut self.block));
        let arguments: Vec<Value> = operands.iter().map(|&operand| self.define(self.ty(operand).clone())).collect();
        let results = build(self, &arguments);
        let block = mem::replace(&mut self.block, self.enclosing.pop().expect("pushed above"));
        Ok(Block { arguments, results: results?, ..block })
    }

    fn add_capturing(&mut self, operation: Operation, inputs: &[Value], mut blocks: Vec<Block>) -> Result<Vec<Value>> {
        let captured: BTreeSet<Value> = blocks.iter().flat_map(free_values).collect();
        for block in &mut blocks {
            let inner: HashMap<Value, Value> =
                captured.iter().map(|&outer| (outer, self.define(self.ty(outer).clone()))).collect();
            block.arguments.extend(captured.iter().map(|outer| inner[outer]));
            for used in block.nodes.iter_mut().flat_map(|node| &mut node.inputs).chain(&mut block.results) {
                *used = *inner.get(used).unwrap_or(used);
            }
        }
        let inputs: Vec<Value> = inputs.iter().copied().chain(captured).collect();
        Ok(self.add(operation, &inputs, blocks)?.into_vec())
    }
}

fn free_values(block: &Block) -> Vec<Value> {
    let own: HashSet<&Value> = block.nodes.iter().flat_map(|node| &node.outputs).chain(&block.arguments).collect();
    let used = block.nodes.iter().flat_map(|node| &node.inputs).chain(&block.results);
    used.filter(|value| !own.contains(value)).copied().collect()
}
