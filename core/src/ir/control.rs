//! Building nodes that own blocks. What a block uses from outside becomes an explicit argument here.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;

use super::{Block, Builder, Operation, Value};
use crate::{Result, ensure};

/// How deep blocks may nest. Passes recurse over blocks, so this bounds their stack.
const MAX_DEPTH: usize = 64;

impl Builder {
    /// Runs one of two blocks, chosen by the single `bool` `predicate`.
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

    /// Starts a block whose arguments have the types of `operands`. New nodes go into it until it is closed.
    pub fn open(&mut self, operands: &[Value]) -> Result<Vec<Value>> {
        ensure!(self.enclosing.len() < MAX_DEPTH, Invalid, "blocks may nest at most {MAX_DEPTH} deep{}", self.origin);
        self.enclosing.push(mem::take(&mut self.block));
        self.blocks += 1;
        self.path.push(self.blocks);
        self.block.arguments = operands.iter().map(|&operand| self.define(self.ty(operand).clone())).collect();
        Ok(self.block.arguments.clone())
    }

    /// Ends the open block. Its results are still to be set.
    pub fn close(&mut self) -> Block {
        self.path.pop();
        mem::replace(&mut self.block, self.enclosing.pop().expect("a block is open"))
    }

    /// Whether a nested block is open.
    pub fn is_nested(&self) -> bool {
        !self.enclosing.is_empty()
    }

    /// Adds nodes to the outermost block, before the node whose blocks are open, so that all that follows sees them.
    pub fn outermost<R>(&mut self, build: impl FnOnce(&mut Self) -> R) -> R {
        let mut enclosing = mem::take(&mut self.enclosing);
        let path = mem::take(&mut self.path);
        enclosing.iter_mut().take(1).for_each(|main| mem::swap(main, &mut self.block));
        let result = build(self);
        enclosing.iter_mut().take(1).for_each(|main| mem::swap(main, &mut self.block));
        self.enclosing = enclosing;
        self.path = path;
        result
    }

    /// Builds a block whose arguments have the types of `operands`.
    pub fn nest(
        &mut self,
        operands: &[Value],
        build: impl FnOnce(&mut Self, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Block> {
        let arguments = self.open(operands)?;
        let results = build(self, &arguments);
        let block = self.close();
        Ok(Block { results: results?, ..block })
    }

    /// Adds a node whose blocks may use values from outside. Those follow its inputs, and each block's arguments.
    pub fn add_capturing(
        &mut self,
        operation: Operation,
        inputs: &[Value],
        mut blocks: Vec<Block>,
    ) -> Result<Vec<Value>> {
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
