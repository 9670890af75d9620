//! Rewrites a compiled program for the CPU's kernels. No rule here changes a bit of any result.

use std::collections::HashMap;

use polyreme_core::ir::{Builder, Node, Operation, Program, Value};
use polyreme_core::ops::{Binary, Formula, MatMul, Mixed, Reduce, Reduction, Reshape, Standardize, Transpose, Unary};
use polyreme_core::passes::{Pass, Passes, fuse, prune};
use polyreme_core::{DType, Result};

use super::batch_norm::join_gates;
use super::frozen::use_forms;
use super::matmul::Product;
use super::rounding::absorb_casts;
use super::softmax::SoftmaxGrad;
use super::update::absorb_sums;
use super::{CHUNK, Isa};
use crate::narrow_weights::keep_narrow;

pub(super) fn tune(isa: Isa, mut program: Program, passes: Passes) -> Result<Program> {
    if passes.has(Pass::Absorb) && program.contains(|node| node.op::<MatMul>().is_some()) {
        program = prune(absorb(&program)?);
    }
    if passes.has(Pass::Absorb) && program.contains(|node| node.op::<Mixed>().is_some()) {
        program = prune(keep_narrow(program)?);
        if isa.has_bf16() {
            program = prune(absorb_casts(&program)?);
        }
    }
    if passes.has(Pass::Absorb) && program.contains(|node| node.operation.name() == "scatter_add") {
        program = prune(absorb_sums(&program)?);
    }
    if passes.has(Pass::Absorb) {
        program = use_forms(isa, program)?;
    }
    if passes.has(Pass::Fuse) {
        program = join_gates(program)?;
        if program.contains(|node| node.op::<Standardize>().is_some() || node.op::<Reduce>().is_some()) {
            program = prune(prepare_chains(&program)?);
        }
        program = fuse(program)?;
    }
    Ok(program)
}

/// Has each matrix product take over the transposes around it, and a bias after it.
fn absorb(program: &Program) -> Result<Program> {
    let uses = program.uses();
    // For the old values that are a product, or a view of one with no other use on the way: that product.
    let mut products = HashMap::<Value, Value>::new();
    program.rewrite(|b, node, inputs| {
        let Some(&output) = node.outputs.first() else { return Ok(None) };
        let sole_product = |index: usize| {
            let input = node.inputs[index];
            products.get(&input).copied().filter(|_| uses[input.index()] == 1)
        };
        let product = if let Some(&op) = node.op::<MatMul>() {
            start(b, op, inputs)?
        } else if node.op::<Reshape>().is_some() {
            if let Some(product) = sole_product(0) {
                products.insert(output, product);
            }
            return Ok(None);
        } else if let Some(order) = node.op::<Transpose>().filter(|order| keeps_last_axis(order)) {
            match sole_product(0) {
                Some(product) => with_order(b, product, inputs[0], order)?,
                None => None,
            }
        } else if node.op::<Binary>() == Some(&Binary::Add) {
            let mut biased = None;
            for (own, other) in [(0, 1), (1, 0)] {
                if let (None, Some(product)) = (biased, sole_product(own)) {
                    biased = with_bias(b, product, inputs[own], inputs[other])?;
                }
            }
            biased
        } else {
            None
        };
        let Some(product) = product else { return Ok(None) };
        products.insert(output, product);
        Ok(Some(vec![b.reshape(product, &program.ty(output).shape)?]))
    })
}

/// The op and the node of a value that is a [`Product`].
fn product_of(b: &Builder, value: Value) -> Option<(Product, Node)> {
    let node = b.producer(value)?;
    Some((node.op::<Product>()?.clone(), node.clone()))
}

/// The product that writes its result, which is used as `used`, in another order.
fn with_order(b: &mut Builder, product: Value, used: Value, order: &Transpose) -> Result<Option<Value>> {
    let Some((mut op, node)) = product_of(b, product) else { return Ok(None) };
    if op.orders[2].is_some() || b.ty(product) != b.ty(used) {
        return Ok(None);
    }
    op.orders[2] = Some(order.clone());
    b.inherit(&node);
    b.apply(op, &node.inputs).map(Some)
}

/// The product that adds `bias` to its result, which is used as `used`.
fn with_bias(b: &mut Builder, product: Value, used: Value, bias: Value) -> Result<Option<Value>> {
    let Some((op, node)) = product_of(b, product) else { return Ok(None) };
    let [left, right] = node.inputs[..] else { return Ok(None) };
    let columns = b.sizes(product).pop();
    let is_row = b.dtype(bias) == b.dtype(product) && b.rank(bias) == 1 && b.sizes(bias).pop() == columns;
    if !is_row || b.sizes(used).pop() != columns {
        return Ok(None);
    }
    b.inherit(&node);
    b.apply(op, &[left, right, bias]).map(Some)
}

fn keeps_last_axis(order: &Transpose) -> bool {
    order.axes.last().is_some_and(|last| last + 1 == order.axes.len())
}

/// A product that reads what its operands are transposes of. One of `bf16` has a kernel of its own.
fn start(b: &mut Builder, op: MatMul, inputs: &[Value]) -> Result<Option<Value>> {
    if b.dtype(inputs[0]) == DType::Bf16 {
        return Ok(None);
    }
    let mut product = Product { op, ..Product::default() };
    let mut inputs = inputs.to_vec();
    for (input, order) in inputs.iter_mut().zip(&mut product.orders[..2]) {
        if let Some((transpose, source)) = b.made_by::<Transpose>(*input).filter(|made| keeps_last_axis(&made.0)) {
            (*input, *order) = (source, Some(transpose));
        }
    }
    b.apply(product, &inputs).map(Some)
}

/// Spells out batch norm's last pass where it can join the elementwise ops after it, and joins softmax's gradient.
fn prepare_chains(program: &Program) -> Result<Program> {
    let mut spelled = HashMap::<Value, Value>::new();
    program.rewrite(|b, node, inputs| {
        let Operation::Compute(op) = &node.operation else { return Ok(None) };
        if let Some(operands) = softmax_gradient(b, node, inputs) {
            return b.apply_all(SoftmaxGrad, &operands).map(Some);
        }
        let is_norm = |node: &&Node| node.op::<Standardize>().is_some() && b.dtype(node.outputs[0]) != DType::Bf16;
        let norms: Vec<Node> = inputs.iter().filter_map(|&input| b.producer(input).filter(is_norm).cloned()).collect();
        if Formula::of(&**op).is_none() || norms.is_empty() {
            return Ok(None);
        }
        let new: Vec<&Node> = norms.iter().filter(|norm| !spelled.contains_key(&norm.outputs[0])).collect();
        // All factors come first, for they would part the chain.
        let factors: Vec<Value> = new.iter().map(|norm| factor(b, norm)).collect::<Result<_>>()?;
        for (norm, factor) in new.into_iter().zip(factors) {
            let centred = b.apply(Binary::Sub, &[norm.inputs[0], norm.inputs[3]])?;
            let scaled = b.mul(centred, factor)?;
            spelled.insert(norm.outputs[0], b.apply(Binary::Add, &[scaled, norm.inputs[2]])?);
        }
        b.inherit(node);
        let own =
            |&input: &Value| spelled.get(&input).copied().filter(|_| b.producer(input).is_some()).unwrap_or(input);
        let inputs: Vec<Value> = inputs.iter().map(own).collect();
        Ok(Some(b.add(node.operation.clone(), &inputs, Vec::new())?.into_vec()))
    })
}

/// What batch norm multiplies each centred feature by.
fn factor(b: &mut Builder, norm: &Node) -> Result<Value> {
    b.inherit(norm);
    let epsilon = norm.op::<Standardize>().expect("it was picked for that").epsilon;
    let variance = b.with_number(norm.inputs[4], Binary::Add, epsilon)?;
    let deviation = b.apply(Unary::Sqrt, &[variance])?;
    let inverse = b.number_with(1.0, Binary::Div, deviation)?;
    b.mul(norm.inputs[1], inverse)
}

/// `g` and `y`, if the node is `g y - y sum(g y)`, with the sum over rows that a reduction would add in one go.
fn softmax_gradient(b: &Builder, node: &Node, inputs: &[Value]) -> Option<[Value; 2]> {
    node.op::<Binary>().filter(|op| **op == Binary::Sub)?;
    let ([g, y], [factor, total]) = (b.operands(inputs[0], Binary::Mul)?, b.operands(inputs[1], Binary::Mul)?);
    let (Reduce { reduction, axes, .. }, terms) = b.made_by(total)?;
    let sizes = b.sizes(y);
    let over_rows =
        reduction == Reduction::Sum && axes.len() == 1 && axes.end == sizes.len() && b.rank(total) == sizes.len();
    let fits = b.ty(g) == b.ty(y) && matches!(b.dtype(y), DType::F32 | DType::F64) && sizes.last() <= Some(&CHUNK);
    (over_rows && fits && factor == y && terms == inputs[0]).then_some([g, y])
}
