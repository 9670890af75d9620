//! Joins batch norm with the residual and the activation after it. Backward, the activation's input is computed again from
//! the norm's, which is read anyway. No bit changes.

use std::collections::HashMap;
use std::sync::Arc;

use polyreme_core::ir::{Node, Operation, Program, Type, Value};
use polyreme_core::ops::{Binary, Cast, Mixed, Op, Standardize, StandardizeGrad, StandardizeSums, Unary};
use polyreme_core::passes::prune;
use polyreme_core::{DType, Result};

use super::is_narrow;
use crate::cpu::gate::Gate;

/// One of batch norm's ops, of any types. After its own inputs, [`Standardize`] may take a residual. The others take the
/// gradient of the gate's result first, and the scale and the shift last.
#[derive(Debug)]
pub(super) struct Gated {
    op: Arc<dyn Op>,
    inputs: usize,
    pub gate: Gate,
}

impl Gated {
    pub fn inner(&self) -> &dyn Op {
        Mixed::inner(&*self.op)
    }
}

impl Op for Gated {
    fn name(&self) -> &str {
        self.op.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        self.op.infer(&inputs[..self.inputs])
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.op.flops(inputs, outputs)
    }

    fn in_place(&self, output: usize, input: usize) -> bool {
        self.op.in_place(output, input)
    }

    fn attributes(&self) -> Option<String> {
        None
    }
}

/// What takes the place of a node.
struct Joined<'a> {
    norm: &'a Node,
    gate: Gate,
    inputs: Vec<Value>,
}

struct Finder<'a> {
    program: &'a Program,
    makers: HashMap<Value, &'a Node>,
    uses: Vec<usize>,
    /// For each value, how many of its uses are as the gradient that a norm gets.
    uses_by_norms: HashMap<Value, usize>,
}

fn is<T: Op>(node: &Node) -> bool {
    matches!(&node.operation, Operation::Compute(op) if Mixed::inner(&**op).downcast::<T>().is_some())
}

fn is_backward_pass(node: &Node) -> bool {
    is::<StandardizeSums>(node) || is::<StandardizeGrad>(node)
}

pub(in crate::cpu) fn join_gates(program: Program) -> Result<Program> {
    let nodes = &program.main().nodes;
    if !nodes.iter().any(is::<Standardize>) {
        return Ok(program);
    }
    let mut finder =
        Finder { program: &program, makers: HashMap::new(), uses: program.uses(), uses_by_norms: HashMap::new() };
    for node in nodes {
        finder.makers.extend(node.outputs.iter().map(|&output| (output, node)));
        if is_backward_pass(node) {
            *finder.uses_by_norms.entry(node.inputs[0]).or_default() += 1;
        }
    }
    let rebuilt = program.rebuild(|rewriter| {
        for node in nodes {
            let joined = if is_backward_pass(node) { finder.backward(node) } else { finder.forward(node) };
            if let Some(Joined { norm, gate, inputs }) = joined
                && let Operation::Compute(op) = &norm.operation
            {
                let gated = Gated { op: op.clone(), inputs: norm.inputs.len(), gate };
                rewriter.b.inherit(norm);
                let outputs = rewriter.b.apply_all(gated, &rewriter.images.of(&inputs))?;
                rewriter.images.bind(&node.outputs, &outputs);
            } else {
                rewriter.copy(node)?;
            }
        }
        Ok(rewriter.images.of(&program.main().results))
    });
    rebuilt.map(prune)
}

impl<'a> Finder<'a> {
    fn maker(&self, value: Value) -> Option<&'a Node> {
        self.makers.get(&value).copied()
    }

    fn sole_maker(&self, value: Value) -> Option<&'a Node> {
        self.maker(value).filter(|_| self.uses[value.index()] == 1)
    }

    /// The value of `bf16` that one has been widened from, or else itself.
    fn stored(&self, value: Value) -> Value {
        let is_widening = |node: &&Node| node.op::<Cast>().is_some() && self.dtype(node.inputs[0]) == DType::Bf16;
        let widening = self.maker(value).filter(is_widening).filter(|_| self.dtype(value) == DType::F32);
        widening.map_or(value, |cast| cast.inputs[0])
    }

    /// The node that computes what `node` rounds to `bf16`, or else itself.
    fn unrounded(&self, node: &'a Node) -> Option<&'a Node> {
        let rounds = node.op::<Cast>().is_some_and(|cast| cast.to == DType::Bf16);
        if rounds { self.sole_maker(node.inputs[0]) } else { Some(node) }
    }

    fn dtype(&self, value: Value) -> DType {
        self.program.ty(value).dtype
    }

    fn has_kernel(&self, norm: &Node) -> bool {
        let [inputs, outputs] = [&norm.inputs[..], &norm.outputs[..]].map(|values| self.program.types_of(values));
        is_narrow(&inputs, &outputs) || (norm.op::<Mixed>().is_none() && inputs[0].dtype != DType::Bf16)
    }

    /// The norm whose only use is to make this value.
    fn sole_norm(&self, value: Value) -> Option<&'a Node> {
        self.sole_maker(value)?;
        self.sole_maker(self.stored(value)).filter(|node| is::<Standardize>(node) && self.has_kernel(node))
    }

    fn forward(&self, last: &'a Node) -> Option<Joined<'a>> {
        let node = self.unrounded(last)?;
        let gate = node.op::<Unary>().and_then(|&activation| Gate::of(activation));
        let (norm, residual) = match gate {
            Some(_) if self.sole_norm(node.inputs[0]).is_some() => (self.sole_norm(node.inputs[0])?, None),
            Some(_) => self.with_residual(self.sole_maker(node.inputs[0])?)?,
            None => self.with_residual(node)?,
        };
        let ty = self.program.ty(norm.outputs[0]);
        let fits = residual.iter().chain(&last.outputs).all(|&value| self.program.ty(value) == ty);
        let inputs = norm.inputs.iter().copied().chain(residual).collect();
        fits.then_some(Joined { norm, gate: gate.unwrap_or(Gate::OPEN), inputs })
    }

    /// The norm and the residual that a node adds.
    fn with_residual(&self, sum: &Node) -> Option<(&'a Node, Option<Value>)> {
        sum.op::<Binary>().filter(|&&op| op == Binary::Add)?;
        let [left, right] = [sum.inputs[0], sum.inputs[1]];
        match [left, right].map(|term| self.sole_norm(term)) {
            // A chain takes both in one pass.
            [Some(norm), Some(_)] if norm.op::<Mixed>().is_none() => None,
            [Some(norm), _] => Some((norm, Some(self.stored(right)))),
            [None, norm] => Some((norm?, Some(self.stored(left)))),
        }
    }

    fn backward(&self, node: &'a Node) -> Option<Joined<'a>> {
        let gradient = node.inputs[0];
        let gating = self.unrounded(self.maker(gradient)?)?;
        let activation = Gate::activation_of(*gating.op::<Binary>()?)?;
        let [given, result] = [0, 1].map(|index| self.stored(gating.inputs[index]));
        let gated = self.unrounded(self.maker(result)?).filter(|gated| gated.op() == Some(&activation))?;
        let norm = self.maker(self.stored(gated.inputs[0])).filter(|norm| is::<Standardize>(norm))?;

        let moments = if is::<StandardizeSums>(node) { &node.inputs[2..4] } else { &node.inputs[3..5] };
        let is_own = norm.inputs[0] == node.inputs[1] && norm.inputs[3..] == *moments;
        let is_spared = self.uses_by_norms.get(&gradient) == Some(&self.uses[gradient.index()]);
        let ty = self.program.ty(gradient);
        let fits = [given, result, norm.outputs[0]].iter().all(|&value| self.program.ty(value) == ty);
        let inputs = [&[given], &node.inputs[1..], &norm.inputs[1..3]].concat();
        let joined = Joined { norm: node, gate: Gate::of(activation)?, inputs };
        (is_own && is_spared && fits && self.has_kernel(node)).then_some(joined)
    }
}
