//! Copying nodes from one program into another. Every pass that changes a program does it through a [`Rewriter`].

use rustc_hash::FxHashMap;

use super::{Block, Builder, Node, Program, Value};
use crate::Result;

/// What stands in the new program for each value of the old one.
#[derive(Default)]
pub struct Images(FxHashMap<Value, Value>);

impl Images {
    /// The image of a value, if it has been copied.
    pub fn get(&self, old: Value) -> Option<Value> {
        self.0.get(&old).copied()
    }

    /// The image of a value that has been copied.
    pub fn one(&self, old: Value) -> Value {
        self.0[&old]
    }

    /// The images of values that have been copied.
    pub fn of(&self, old: &[Value]) -> Vec<Value> {
        old.iter().map(|&value| self.one(value)).collect()
    }

    /// Makes `new` stand for `old`, one by one.
    pub fn bind(&mut self, old: &[Value], new: &[Value]) {
        assert_eq!(old.len(), new.len(), "a rewrite gives one value for each output");
        self.0.extend(old.iter().copied().zip(new.iter().copied()));
    }
}

/// Adds copies of nodes to a builder, and remembers their images.
pub struct Rewriter<'b> {
    /// Where the copies go.
    pub b: &'b mut Builder,
    /// What has been copied so far.
    pub images: Images,
}

/// Says what becomes of a node, given the images of its inputs: the values that stand for its outputs, or `None` if it
/// is copied as it is.
pub trait Rule: FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>> {}

impl<R: FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>> Rule for R {}

impl<'b> Rewriter<'b> {
    /// One that has copied nothing yet.
    pub fn new(b: &'b mut Builder) -> Self {
        Self { b, images: Images::default() }
    }

    /// Puts each node of a block, and of the blocks inside it, through `rule`. Gives the images of the block's results.
    pub fn apply(&mut self, block: &Block, rule: &mut impl Rule) -> Result<Vec<Value>> {
        for node in &block.nodes {
            let inputs = self.images.of(&node.inputs);
            self.b.inherit(node);
            match rule(self.b, node, &inputs)? {
                Some(outputs) => self.images.bind(&node.outputs, &outputs),
                None => _ = self.copy_with(node, &inputs, |rewriter, inner| rewriter.apply(inner, rule))?,
            }
        }
        Ok(self.images.of(&block.results))
    }

    /// Copies the nodes of a block as they are, and gives the images of its results.
    pub fn copy_block(&mut self, block: &Block) -> Result<Vec<Value>> {
        for node in &block.nodes {
            self.copy(node)?;
        }
        Ok(self.images.of(&block.results))
    }

    /// Copies a node as it is.
    pub fn copy(&mut self, node: &Node) -> Result<Vec<Value>> {
        let inputs = self.images.of(&node.inputs);
        self.copy_with(node, &inputs, Self::copy_block)
    }

    /// Copies a node onto `inputs`. `fill` adds the nodes of each of its blocks, and gives that block's results.
    pub fn copy_with(
        &mut self,
        node: &Node,
        inputs: &[Value],
        mut fill: impl FnMut(&mut Self, &Block) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let mut blocks = Vec::new();
        for block in &node.blocks {
            let passed = &inputs[inputs.len() - block.arguments.len()..];
            let arguments = self.b.open(passed)?;
            self.images.bind(&block.arguments, &arguments);
            let results = fill(self, block);
            let filled = self.b.close();
            blocks.push(Block { results: results?, ..filled });
        }
        self.b.inherit(node);
        let outputs = self.b.add(node.operation.clone(), inputs, blocks)?;
        self.images.bind(&node.outputs, &outputs);
        Ok(outputs.into_vec())
    }
}

impl Program {
    /// The program that `fill` makes. It gets a rewriter on an empty program with the same inputs and variables, and
    /// gives the results.
    pub fn rebuild(&self, fill: impl FnOnce(&mut Rewriter) -> Result<Vec<Value>>) -> Result<Self> {
        let mut b = Builder::like(self);
        let results = fill(&mut Rewriter::new(&mut b))?;
        b.finish(&results)
    }

    /// The program that `rule` makes of each node.
    pub fn rewrite(&self, mut rule: impl Rule) -> Result<Self> {
        self.rebuild(|rewriter| rewriter.apply(&self.main, &mut rule))
    }
}

impl Builder {
    /// Adds the nodes of a block to the open one, and gives its results.
    pub(crate) fn inline(&mut self, block: &Block, arguments: &[Value]) -> Result<Vec<Value>> {
        let mut rewriter = Rewriter::new(self);
        rewriter.images.bind(&block.arguments, &arguments[..block.arguments.len()]);
        rewriter.copy_block(block)
    }
}
