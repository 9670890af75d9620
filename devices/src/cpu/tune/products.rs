//! Has each matrix product take over the transposes around it, and a bias after it.

use std::collections::HashMap;

use polyreme_core::ir::{Builder, Node, Program, Value};
use polyreme_core::ops::{Binary, MatMul, Reshape, Transpose};
use polyreme_core::{DType, Result};

use crate::cpu::matmul::Product;

pub(super) fn absorb_into_products(program: &Program) -> Result<Program> {
    let uses = program.uses();
    // For the old values that are a product, or a view of one with no other use on the way: that product.
    let mut products = HashMap::<Value, Value>::new();

    program.rewrite(|b, node, inputs| {
        let Some(&output) = node.outputs.first() else { return Ok(None) };
        let sole_product = |index: usize| {
            let input = node.inputs[index];
            products.get(&input).copied().filter(|_| uses[input.index()] == 1)
        };

        if node.op::<Reshape>().is_some() {
            if let Some(product) = sole_product(0) {
                products.insert(output, product);
            }
            return Ok(None);
        }

        let mut absorbing = None;
        if let Some(&op) = node.op::<MatMul>() {
            absorbing = start(b, op, inputs)?;
        } else if let Some(order) = node.op::<Transpose>()
            && keeps_last_axis(order)
            && let Some(product) = sole_product(0)
        {
            absorbing = with_order(b, product, inputs[0], order)?;
        } else if node.op::<Binary>() == Some(&Binary::Add) {
            for (own, other) in [(0, 1), (1, 0)] {
                if absorbing.is_none()
                    && let Some(product) = sole_product(own)
                {
                    absorbing = with_bias(b, product, inputs[own], inputs[other])?;
                }
            }
        }

        let Some(product) = absorbing else { return Ok(None) };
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
    if op.result_order.is_some() || b.ty(product) != b.ty(used) {
        return Ok(None);
    }
    op.result_order = Some(order.clone());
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
    for (input, order) in inputs.iter_mut().zip(&mut product.operand_orders) {
        if let Some((transpose, source)) = b.made_by::<Transpose>(*input)
            && keeps_last_axis(&transpose)
        {
            *input = source;
            *order = Some(transpose);
        }
    }
    b.apply(product, &inputs).map(Some)
}
