//! Rebuilding a program node by node, which is how passes change one.

use std::collections::HashMap;

use crate::Result;
use crate::ir::{Block, Builder, Node, Program, Value};
use crate::ops::Identity;

/// Rebuilds a specialised program. `rule` gets each node with its inputs in the new program, and gives the values that
/// stand for its outputs, or `None` to keep it.
pub(crate) fn rewrite(
    program: &Program,
    rule: impl FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
) -> Result<Program> {
    Rewriter::new(program, rule).run(Builder::lowering(program, program.inputs.clone(), HashMap::new()))
}

pub(super) struct Rewriter<'a, R> {
    program: &'a Program,
    rule: R,
    /// What stands for each old value.
    images: Vec<Value>,
    /// Old values whose image is wrapped in an identity.
    pub shielded: Vec<bool>,
}

impl<'a, R: FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>> Rewriter<'a, R> {
    pub fn new(program: &'a Program, rule: R) -> Self {
        let values = program.types.len();
        Self { program, rule, images: vec![Value(u32::MAX); values], shielded: vec![false; values] }
    }

    pub fn run(mut self, mut b: Builder) -> Result<Program> {
        let results = self.block(&mut b, &self.program.main, &[])?;
        b.finish(&results)
    }

    fn block(&mut self, b: &mut Builder, block: &Block, arguments: &[Value]) -> Result<Vec<Value>> {
        self.bind(b, &block.arguments, arguments)?;
        for node in &block.nodes {
            let inputs = self.images_of(&node.inputs);
            b.origin = node.origin.clone();
            let outputs = match (self.rule)(b, node, &inputs)? {
                Some(outputs) => outputs,
                None => {
                    let nest = |inner: &Block| {
                        let passed = &inputs[inputs.len() - inner.arguments.len()..];
                        b.nest(passed, |b, arguments| self.block(b, inner, arguments))
                    };
                    let blocks = node.blocks.iter().map(nest).collect::<Result<_>>()?;
                    b.origin = node.origin.clone();
                    b.add(node.operation.clone(), &inputs, blocks)?.into_vec()
                }
            };
            self.bind(b, &node.outputs, &outputs)?;
        }
        Ok(self.images_of(&block.results))
    }

    fn bind(&mut self, b: &mut Builder, old: &[Value], new: &[Value]) -> Result<()> {
        assert_eq!(old.len(), new.len(), "a rewrite gives one value for each output");
        for (old, &new) in old.iter().zip(new) {
            let identity = Identity { differentiable: true };
            self.images[old.index()] = if self.shielded[old.index()] { b.apply(identity, &[new])? } else { new };
        }
        Ok(())
    }

    fn images_of(&self, values: &[Value]) -> Vec<Value> {
        values.iter().map(|value| self.images[value.index()]).collect()
    }
}
