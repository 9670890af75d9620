//! Spells out batch norm's last pass where it can join the elementwise ops after it, and joins softmax's gradient.

use std::collections::HashMap;

use polyreme_core::ir::{Builder, Node, Operation, Program, Value};
use polyreme_core::ops::{Binary, Formula, Reduce, Reduction, Standardize, Unary};
use polyreme_core::{DType, Result};

use crate::cpu::CHUNK;
use crate::cpu::softmax::SoftmaxGrad;

/// The node of a batch norm's last pass, by its operands.
struct Norm {
    node: Node,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    epsilon: f64,
}

impl Norm {
    /// The one that makes a value. One of `bf16` would round between its ops, so it does not count.
    fn making(b: &Builder, value: Value) -> Option<Self> {
        let node = b.producer(value).filter(|_| b.dtype(value) != DType::Bf16)?;
        let epsilon = node.op::<Standardize>()?.epsilon;
        let [x, scale, shift, mean, variance] = node.inputs[..] else { return None };
        Some(Self { node: node.clone(), x, scale, shift, mean, variance, epsilon })
    }

    fn output(&self) -> Value {
        self.node.outputs[0]
    }

    /// What it multiplies each centred feature by.
    fn factor(&self, b: &mut Builder) -> Result<Value> {
        b.inherit(&self.node);
        let variance = b.with_number(self.variance, Binary::Add, self.epsilon)?;
        let deviation = b.apply(Unary::Sqrt, &[variance])?;
        let inverse = b.number_with(1.0, Binary::Div, deviation)?;
        b.mul(self.scale, inverse)
    }

    fn spell_out(&self, b: &mut Builder, factor: Value) -> Result<Value> {
        let centred = b.apply(Binary::Sub, &[self.x, self.mean])?;
        let scaled = b.mul(centred, factor)?;
        b.apply(Binary::Add, &[scaled, self.shift])
    }
}

pub(super) fn prepare_chains(program: &Program) -> Result<Program> {
    let mut spelled = HashMap::<Value, Value>::new();
    program.rewrite(|b, node, inputs| {
        let Operation::Compute(op) = &node.operation else { return Ok(None) };
        if let Some(operands) = softmax_gradient(b, node, inputs) {
            return b.apply_all(SoftmaxGrad, &operands).map(Some);
        }
        let mut norms = Vec::from_iter(inputs.iter().filter_map(|&input| Norm::making(b, input)));
        if Formula::of(&**op).is_none() || norms.is_empty() {
            return Ok(None);
        }

        // All factors come first, for they would part the chain.
        norms.retain(|norm| !spelled.contains_key(&norm.output()));
        let factors: Vec<Value> = norms.iter().map(|norm| norm.factor(b)).collect::<Result<_>>()?;
        for (norm, factor) in norms.iter().zip(factors) {
            spelled.insert(norm.output(), norm.spell_out(b, factor)?);
        }

        b.inherit(node);
        let replacement = |&input: &Value| match spelled.get(&input) {
            Some(&spelled) if b.producer(input).is_some() => spelled,
            _ => input,
        };
        let inputs = Vec::from_iter(inputs.iter().map(replacement));
        Ok(Some(b.add(node.operation.clone(), &inputs, Vec::new())?.into_vec()))
    })
}

/// `g` and `y`, if the node is `g y - y sum(g y)`, with the sum over rows that a reduction would add in one go.
fn softmax_gradient(b: &Builder, node: &Node, inputs: &[Value]) -> Option<[Value; 2]> {
    if node.op::<Binary>() != Some(&Binary::Sub) {
        return None;
    }
    let [g, y] = b.operands(inputs[0], Binary::Mul)?;
    let [factor, total] = b.operands(inputs[1], Binary::Mul)?;
    let (Reduce { reduction, axes, .. }, terms) = b.made_by(total)?;

    let sizes = b.sizes(y);
    let is_formula = reduction == Reduction::Sum && factor == y && terms == inputs[0];
    let is_over_rows = axes.len() == 1 && axes.end == sizes.len() && b.rank(total) == sizes.len();
    let fits = b.ty(g) == b.ty(y) && matches!(b.dtype(y), DType::F32 | DType::F64) && sizes.last() <= Some(&CHUNK);
    (is_formula && is_over_rows && fits).then_some([g, y])
}
