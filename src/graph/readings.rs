//! Which value of a weight its users get, so that a program keeps the order in which it was recorded.
//!
//! All uses of a weight between two stores share one *reading*, so that their gradients add up. In a program that is a
//! load in the outermost block, because no gradient reaches one in a `cond` or a loop.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use polyreme_core::eager::{Eager, WeakEager};
use polyreme_core::ir::{Block, Builder, Effect, Node, Value, VariableId};
use polyreme_core::{Result, bail, ensure};

/// The readings of a graph's weights.
#[derive(Default)]
pub(crate) struct Readings {
    /// In a program: those of each weight, oldest first.
    loads: HashMap<VariableId, Vec<Value>>,
    /// The variables that have been stored since their last reading.
    outdated: HashSet<VariableId>,
    /// The blocks that are being recorded, outermost first.
    open: Vec<OpenBlock>,
    /// In an eager graph: the replaced values of each weight that a tensor may still come from, oldest first.
    replaced: HashMap<VariableId, Vec<WeakEager>>,
}

#[derive(Default)]
struct OpenBlock {
    is_loop: bool,
    /// The weights that it, or a block in it, has used, with their names.
    used: HashMap<VariableId, String>,
    stored: HashSet<VariableId>,
}

impl Readings {
    pub fn open_block(&mut self, is_loop: bool) {
        self.open.push(OpenBlock { is_loop, ..OpenBlock::default() });
    }

    /// Its stores count once [`Self::note_blocks`] sees them, so that one branch does not see the other's.
    pub fn close_block(&mut self) {
        self.open.pop();
    }

    /// Notes the stores in the blocks of a new node.
    pub fn note_blocks(&mut self, blocks: &[Block]) {
        for effect in blocks.iter().flat_map(|block| &block.nodes).flat_map(Node::effects) {
            if let Effect::Write(id) = effect {
                self.note_store(id);
            }
        }
    }

    pub fn is_in_loop(&self) -> bool {
        self.open.iter().any(|block| block.is_loop)
    }

    /// The reading of a weight at this point of a program.
    pub fn read(&mut self, b: &mut Builder, id: VariableId, name: &str) -> Result<Value> {
        ensure!(
            !self.open.iter().any(|block| block.stored.contains(&id)),
            Invalid,
            "the weight {name:?} is used{} after a store to it in the same cond or while\n  use it after that has \
             ended, or, if it needs no gradient, through Variable::load",
            b.origin
        );
        for block in &mut self.open {
            block.used.insert(id, name.to_owned());
        }

        let loads = self.loads.entry(id).or_default();
        if self.outdated.remove(&id) || loads.is_empty() {
            loads.push(b.outermost(|b| b.load(id))?);
        }
        Ok(loads[loads.len() - 1])
    }

    /// The same for a statistic. That needs no gradient, so a block loads it for itself.
    pub fn read_statistic(&mut self, b: &mut Builder, id: VariableId, name: &str) -> Result<Value> {
        if self.open.is_empty() {
            return self.read(b, id, name);
        }
        if let Entry::Vacant(first) = self.loads.entry(id) {
            first.insert(vec![b.outermost(|b| b.load(id))?]);
        }
        b.load(id)
    }

    /// Records a store to any variable.
    pub fn store(&mut self, b: &mut Builder, id: VariableId, value: Value) -> Result<()> {
        let mut loops = self.open.iter().filter(|block| block.is_loop);
        if let Some(name) = loops.find_map(|block| block.used.get(&id)) {
            bail!(
                Invalid,
                "the weight {name:?} is stored{} in a loop that uses it\n  store it after the loop, or, if it needs no \
                 gradient, use it through Variable::load",
                b.origin
            );
        }

        b.store(id, value)?;
        self.note_store(id);
        Ok(())
    }

    fn note_store(&mut self, id: VariableId) {
        match self.open.last_mut() {
            Some(block) => block.stored.insert(id),
            None => self.outdated.insert(id),
        };
    }

    /// The readings of a program's weight so far, oldest first. There is at least one.
    pub fn loads(&self, id: VariableId) -> &[Value] {
        &self.loads[&id]
    }

    /// Notes the value that a store has replaced in an eager graph.
    pub fn replace(&mut self, id: VariableId, old: &Eager) {
        let replaced = self.replaced.entry(id).or_default();
        replaced.retain(|earlier| earlier.upgrade().is_some());
        replaced.push(old.downgrade());
    }

    /// The replaced values of an eager weight that are still in use, oldest first.
    pub fn replaced(&self, id: VariableId) -> impl Iterator<Item = Eager> {
        self.replaced.get(&id).into_iter().flatten().filter_map(WeakEager::upgrade)
    }
}
