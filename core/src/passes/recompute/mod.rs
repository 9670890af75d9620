//! Frees activations after the forward pass, and computes them again where the backward pass needs them.
//!
//! It works on a place's final program, and repeats the very kernels of its forward pass, so no bit changes.

mod lives;
mod segments;

use std::collections::BTreeSet;

use lives::Lives;
use segments::{ForwardPass, forward_passes};

use super::prune;
use crate::Result;
use crate::ir::{Direction, Images, Node, Operation, Program, Rewriter, Value};
use crate::ops::{Formula, Fused, LayerNorm, Mixed, RmsNorm};

/// The ways to trade time for memory in one program, as levels.
///
/// Level 0 keeps all activations. Level 1 repeats the norms and elementwise ops whose inputs are kept anyway, which
/// costs a percent or so. Each further level also repeats one more segment of each forward pass, from its start.
pub(crate) struct Recomputation<'a> {
    lives: Lives<'a>,
    passes: Vec<ForwardPass>,
}

impl<'a> Recomputation<'a> {
    pub fn new(program: &'a Program) -> Self {
        let lives = Lives::new(program);
        Self { passes: forward_passes(&lives), lives }
    }

    /// What the largest forward pass keeps at level 0.
    pub fn activation_bytes(&self) -> usize {
        self.passes.iter().map(|pass| pass.activation_bytes).max().unwrap_or(0)
    }

    pub fn highest_level(&self) -> usize {
        1 + self.passes.iter().map(|pass| pass.segments.len()).max().unwrap_or(0)
    }

    pub fn at_level(&self, level: usize) -> Result<Program> {
        let Lives { program, nodes, .. } = self.lives;
        let Some(segments) = level.checked_sub(1) else { return Ok(program.clone()) };
        let mut repeater = Repeater { lives: &self.lives, dropped: self.dropped(segments), again: Images::default() };
        let rebuilt = program.rebuild(|rewriter| {
            for node in nodes {
                if node.is_backward() && !node.is_view() {
                    repeater.provide(rewriter, node)?;
                    let inputs = repeater.operands(&rewriter.images, node);
                    rewriter.copy_with(node, &inputs, Rewriter::copy_block)?;
                } else {
                    rewriter.copy(node)?;
                }
            }
            Ok(rewriter.images.of(&program.main().results))
        });
        rebuilt.map(prune)
    }

    /// For each tensor, whether the backward pass gets it anew.
    fn dropped(&self, segments: usize) -> Vec<bool> {
        let lives = &self.lives;
        let mut dropped = vec![false; lives.program.value_count()];
        for weight in lives.twins.keys() {
            dropped[weight.index()] = true;
        }
        let mut is_in_segment = vec![false; lives.nodes.len()];
        for segment in self.passes.iter().flat_map(|pass| pass.segments.iter().take(segments)) {
            is_in_segment[segment.clone()].fill(true);
            for &value in segment.clone().flat_map(|at| lives.computed(at)) {
                dropped[value.index()] = lives.of(value).last_forward_use < segment.end;
            }
        }
        for (at, node) in lives.nodes.iter().enumerate().filter(|&(at, node)| !is_in_segment[at] && is_cheap(node)) {
            let is_kept = |&input: &Value| {
                let is_activation = lives.of(input).first_backward_use.is_some();
                lives.is_given(input) || (is_activation && !dropped[lives.root(input).index()])
            };
            if node.inputs.iter().all(is_kept) {
                for &value in lives.computed(at).iter().take(1) {
                    let life = lives.of(value);
                    dropped[value.index()] = life.first_backward_use > Some(life.last_forward_use);
                }
            }
        }
        dropped
    }
}

fn is_cheap(node: &Node) -> bool {
    let Operation::Compute(op) = &node.operation else { return false };
    let op = Mixed::inner(&**op);
    let is_norm = op.downcast::<LayerNorm>().is_some() || op.downcast::<RmsNorm>().is_some();
    is_norm || op.downcast::<Fused>().is_some() || Formula::of(op).is_some()
}

struct Repeater<'a> {
    lives: &'a Lives<'a>,
    dropped: Vec<bool>,
    /// The second copies of the values that have been computed again.
    again: Images,
}

impl Repeater<'_> {
    fn is_dropped(&self, value: Value) -> bool {
        self.dropped[self.lives.root(value).index()]
    }

    fn operands(&self, first: &Images, node: &Node) -> Vec<Value> {
        let image = |&input: &Value| if self.is_dropped(input) { self.again.one(input) } else { first.one(input) };
        node.inputs.iter().map(image).collect()
    }

    /// Repeats the nodes that `user` needs, and that have not been repeated yet.
    fn provide(&mut self, rewriter: &mut Rewriter, user: &Node) -> Result<()> {
        let mut missing = BTreeSet::new();
        let mut needed = user.inputs.to_vec();
        while let Some(value) = needed.pop() {
            let at = self.lives.maker(value);
            if !self.is_dropped(value) || self.again.get(value).is_some() {
                continue;
            }
            if let Some(&twin) = self.lives.twins.get(&value) {
                // No gather is added or moved, because the other replicas may recompute something else.
                let weight = rewriter.images.get(twin).unwrap_or_else(|| rewriter.images.one(value));
                self.again.bind(&[value], &[weight]);
            } else if missing.insert(at) {
                needed.extend(&self.lives.nodes[at].inputs);
            }
        }
        for node in missing.into_iter().map(|at| &self.lives.nodes[at]) {
            let inputs = self.operands(&rewriter.images, node);
            rewriter.b.inherit(node);
            rewriter.b.direction = Direction::Backward;
            let outputs = rewriter.b.add(node.operation.clone(), &inputs, Vec::new())?;
            self.again.bind(&node.outputs, &outputs);
        }
        Ok(())
    }
}
