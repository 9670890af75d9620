//! Rebuilding a program node by node, which is how passes change one.

use std::collections::HashMap;

use super::Compiled;
use crate::Result;
use crate::ir::{Block, Builder, Node, Operation, Program, Value};
use crate::ops::Identity;

/// Rebuilds a specialised program. `rule` gets each node with its inputs in the new program, and gives the values that
/// stand for its outputs, or `None` to keep it.
pub fn rewrite(
    program: &Program,
    rule: impl FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
) -> Result<Program> {
    let (Compiled::Whole(program) | Compiled::Question(program)) =
        Rewriter::new(program, rule).run(Builder::lowering(program, program.inputs.clone(), HashMap::new()))?;
    Ok(program)
}

pub(super) struct Rewriter<'a, R> {
    program: &'a Program,
    rule: R,
    /// What stands for each old value.
    images: Vec<Value>,
    /// Old values whose image is wrapped in an identity.
    pub shielded: Vec<bool>,
    /// The branch to take at each `cond` whose branches give different types, in the order in which they come.
    pub decisions: &'a [bool],
    /// The predicate of the first such `cond` for which there was no decision.
    question: Option<Value>,
}

impl<'a, R: FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>> Rewriter<'a, R> {
    pub fn new(program: &'a Program, rule: R) -> Self {
        let values = program.types.len();
        Self {
            program,
            rule,
            images: vec![Value(u32::MAX); values],
            shielded: vec![false; values],
            decisions: &[],
            question: None,
        }
    }

    pub fn run(mut self, mut b: Builder) -> Result<Compiled> {
        match (self.block(&mut b, &self.program.main, &[]), self.question) {
            (_, Some(predicate)) => b.finish(&[predicate]).map(Compiled::Question),
            (results, None) => b.finish(&results?).map(Compiled::Whole),
        }
    }

    fn keep(&mut self, b: &mut Builder, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
        b.disagreed = false;
        let nest = |inner: &Block| {
            b.nest(&inputs[inputs.len() - inner.arguments.len()..], |b, arguments| self.block(b, inner, arguments))
        };
        let kept = node.blocks.iter().map(nest).collect::<Result<_>>().and_then(|blocks| {
            b.inherit(node);
            b.add(node.operation.clone(), inputs, blocks)
        });
        match kept {
            Err(error) if b.disagreed && !matches!(node.operation, Operation::Cond) => {
                b.disagreed = false;
                Err(error.context(format!(
                    "inside {}{}, both branches of a cond must give the same types",
                    node.operation.name(),
                    node.origin
                )))
            }
            Err(error) if b.disagreed && !b.is_nested() => {
                let Some((&taken, later)) = self.decisions.split_first() else {
                    self.question = Some(inputs[0]);
                    return Err(error);
                };
                self.decisions = later;
                self.block(b, &node.blocks[usize::from(!taken)], &inputs[1..])
            }
            kept => Ok(kept?.into_vec()),
        }
    }

    fn block(&mut self, b: &mut Builder, block: &Block, arguments: &[Value]) -> Result<Vec<Value>> {
        self.bind(b, &block.arguments, arguments)?;
        for node in &block.nodes {
            let inputs = self.images_of(&node.inputs);
            b.inherit(node);
            let outputs = match (self.rule)(b, node, &inputs)? {
                Some(outputs) => outputs,
                None => self.keep(b, node, &inputs)?,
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
