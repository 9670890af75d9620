//! Has kernels read each large frozen weight in a form that is made once: packed if only products use it, and in the 16
//! bits of its file if it has those. No bit of any result changes.

mod narrow;
mod panels;
mod row;

use std::collections::{BTreeMap, HashMap, HashSet};

use narrow::{Narrow, Widen};
pub(super) use panels::{Packed, Panels};
use polyreme_core::ir::{Builder, Effect, Node, Operation, Program, StoredAs, Value, VariableId};
use polyreme_core::ops::{Cast, Gather, MatMul};
use polyreme_core::{DType, Result};
pub(super) use row::Row;

use super::matmul::Product;
use super::{Isa, Offer, Request};

/// Smaller weights stay as they are.
const FEWEST_ELEMENTS: usize = 1 << 12;

pub(super) fn offer(request: Request) -> Offer {
    narrow::offer(request).or_else(|| panels::offer(request))
}

#[derive(Clone, Copy)]
enum Form {
    Packed(Panels),
    Narrow(StoredAs),
}

pub(super) fn use_forms(isa: Isa, program: Program) -> Result<Program> {
    let weights = frozen_weights(&program);
    let forms = choose_forms(isa, &program, &weights);
    if forms.is_empty() {
        return Ok(program);
    }
    let form_of = |value: &Value| forms.get(weights.get(value)?).copied();
    program.rebuild(|rewriter| {
        for (&id, &form) in &forms {
            match form {
                Form::Packed(panels) => rewriter.b.read_as(id, panels)?,
                Form::Narrow(stored_as) => rewriter.b.read_as(id, Narrow(stored_as))?,
            }
        }
        for node in &program.main().nodes {
            let mut inputs = rewriter.images.of(&node.inputs);
            let b = &mut *rewriter.b;
            b.inherit(node);
            let replacement = match [0, 1].map(|index| node.inputs.get(index).and_then(form_of)) {
                [_, Some(Form::Packed(panels))] => Some(packed_product(b, isa, node, &inputs, panels)?),
                // It is the cast, which the panels make needless.
                [Some(Form::Packed(_)), _] => Some(inputs[0]),
                [Some(Form::Narrow(stored_as)), _] if node.op::<Gather>().is_some() => {
                    let rows = b.add(node.operation.clone(), &inputs, Vec::new())?;
                    Some(b.apply(Widen(stored_as), &rows)?)
                }
                _ => None,
            };
            if let Some(output) = replacement {
                rewriter.images.bind(&node.outputs, &[output]);
                continue;
            }
            for (input, old) in inputs.iter_mut().zip(&node.inputs) {
                if let Some(Form::Narrow(stored_as)) = form_of(old) {
                    *input = b.apply(Widen(stored_as), &[*input])?;
                }
            }
            rewriter.copy_with(node, &inputs, |rewriter, block| rewriter.copy_block(block))?;
        }
        Ok(rewriter.images.of(&program.main().results))
    })
}

/// The values that are a large frozen weight, or such a weight of `bf16` in `f32`.
fn frozen_weights(program: &Program) -> HashMap<Value, VariableId> {
    // A model may still write a frozen weight itself, as a variable of that name, or load it inside a block.
    let others = program.main().nodes.iter().filter(|node| !matches!(node.operation, Operation::Load(_)));
    let touched: HashSet<VariableId> = others.flat_map(Node::effects).map(Effect::variable).collect();
    let mut weights = HashMap::new();
    for node in &program.main().nodes {
        if let Operation::Load(id) = node.operation {
            let variable = program.variable(id);
            let is_float = matches!(variable.ty.dtype, DType::F32 | DType::Bf16);
            let is_fixed = variable.frozen.is_some() && variable.form.is_none() && !touched.contains(&id);
            if is_fixed && is_float && variable.ty.elements() >= FEWEST_ELEMENTS {
                weights.insert(node.outputs[0], id);
            }
        } else if node.op::<Cast>().is_some_and(|cast| cast.to == DType::F32)
            && program.ty(node.inputs[0]).dtype == DType::Bf16
            && let Some(&id) = weights.get(&node.inputs[0])
        {
            weights.insert(node.outputs[0], id);
        }
    }
    weights
}

fn choose_forms(isa: Isa, program: &Program, weights: &HashMap<Value, VariableId>) -> BTreeMap<VariableId, Form> {
    // For each weight: whether its first product transposes it, or `None` if it has any other use.
    let mut transposes = BTreeMap::<VariableId, Option<bool>>::new();
    for node in &program.main().nodes {
        if node.outputs.first().is_some_and(|output| weights.contains_key(output)) {
            continue;
        }
        for (index, input) in node.inputs.iter().enumerate() {
            let Some(&id) = weights.get(input) else { continue };
            let is_right_matrix = index == 1 && program.ty(*input).rank() == 2;
            let product = in_f32(isa, node, program.ty(*input).dtype).filter(|_| is_right_matrix);
            let own = product.map(|product| product.op.transpose_right);
            transposes.entry(id).and_modify(|first| *first = own.and(*first)).or_insert(own);
        }
    }
    for id in program.main().results.iter().filter_map(|result| weights.get(result)) {
        transposes.remove(id);
    }
    let form = |(id, transposes): (VariableId, Option<bool>)| {
        let variable = program.variable(id);
        let is_bf16 = variable.ty.dtype == DType::Bf16;
        let stored_as = if is_bf16 { StoredAs::Bf16 } else { variable.frozen? };
        let Some(transposed) = transposes else {
            return (!is_bf16 && stored_as != StoredAs::Computed).then_some((id, Form::Narrow(stored_as)));
        };
        let sizes = variable.ty.shape.sizes().try_into().ok()?;
        Some((id, Form::Packed(Panels { isa, sizes, transposed, stored_as })))
    };
    transposes.into_iter().filter_map(form).collect()
}

/// The product that a node is, if its tiles multiply in `f32`. Those for `bf16` have a layout of their own.
fn in_f32(isa: Isa, node: &Node, dtype: DType) -> Option<Product> {
    if let Some(&op) = node.op::<MatMul>() {
        return (dtype == DType::Bf16 && !isa.has_bf16()).then(|| Product { op, ..Product::default() });
    }
    node.op::<Product>().filter(|product| product.operand_orders[1].is_none()).cloned()
}

fn packed_product(b: &mut Builder, isa: Isa, node: &Node, inputs: &[Value], panels: Panels) -> Result<Value> {
    let dtype = b.dtype(inputs[0]);
    let product = Product { panels: Some(panels), ..in_f32(isa, node, dtype).expect("the weight has no other use") };
    let mut operands = vec![b.cast(inputs[0], DType::F32)?, inputs[1]];
    if let Some(&bias) = inputs.get(2) {
        operands.push(b.cast(bias, DType::F32)?);
    }
    let result = b.apply(product, &operands)?;
    b.cast(result, dtype)
}
