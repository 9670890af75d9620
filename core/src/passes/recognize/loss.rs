//! A cross-entropy of logits that a product gives to nothing else.

use rustc_hash::FxHashMap;

use super::numbers::viewed;
use super::{Uses, either_order};
use crate::ir::{Builder, Dim, Node, Program, Value};
use crate::ops::{ArgExtreme, Binary, Cast, Compare, CrossEntropy, LinearCrossEntropy, MatMul, Slice, Transpose};
use crate::{DType, Result};

/// Logits as a product.
struct Factors {
    /// With the leading axes of the logits.
    rows: Value,
    weights: Value,
    transposed: bool,
    bias: Option<Value>,
}

/// The losses of one program.
pub(super) struct Losses {
    /// For the old logits and labels of a loss: the old values that say which rows are predicted right.
    hits: FxHashMap<[Value; 2], Vec<Value>>,
    /// What stands for those, once their loss has been found.
    found: FxHashMap<Value, Value>,
}

impl Losses {
    pub fn new(program: &Program, uses: &Uses) -> Self {
        let mut logits_of = FxHashMap::default();
        let mut hits = FxHashMap::<[Value; 2], Vec<Value>>::default();
        for node in &program.main().nodes {
            if let Some(&ArgExtreme { axis, largest: true, last: false, keep: false }) = node.op()
                && axis + 1 == program.ty(node.inputs[0]).rank()
                && uses.of_old(node.outputs[0]) == 1
            {
                logits_of.insert(node.outputs[0], node.inputs[0]);
            } else if node.op::<CrossEntropy>().is_some() {
                hits.insert([node.inputs[0], node.inputs[1]], Vec::new());
            } else if node.op() == Some(&Compare::Equal) {
                for [predicted, labels] in either_order([node.inputs[0], node.inputs[1]]) {
                    if let Some(known) = logits_of.get(&predicted).and_then(|&logits| hits.get_mut(&[logits, labels])) {
                        known.push(node.outputs[0]);
                    }
                }
            }
        }
        Self { hits, found: FxHashMap::default() }
    }

    /// What stands for a node that is a loss, or that compares its predictions with its labels.
    pub fn find(&mut self, b: &mut Builder, uses: &Uses, node: &Node, inputs: &[Value]) -> Result<Option<Value>> {
        if node.op::<CrossEntropy>().is_none() {
            return Ok(self.found.get(&node.outputs[0]).copied());
        }
        let [logits, labels] = [inputs[0], inputs[1]];
        let hits = self.hits.get(&[node.inputs[0], node.inputs[1]]).map_or(&[][..], Vec::as_slice);
        let classes = b.shape(logits)[b.rank(logits) - 1].fixed().unwrap_or(0);
        let is_all_that_is_used = uses.of_old(node.inputs[0]) == 1 + hits.len();
        if classes < LinearCrossEntropy::FEWEST_CLASSES || !is_all_that_is_used || b.dtype(logits) == DType::Bf16 {
            return Ok(None);
        }
        let Some(Factors { rows, weights, transposed, bias }) = factors(b, uses, logits)? else { return Ok(None) };

        let shape = b.shape(labels);
        let count = Dim::product(&shape);
        let width = b.shape(rows)[shape.len()];
        let rounds = b.dtype(rows) == DType::Bf16;
        let mut operands = vec![b.reshape(labels, &[count])?];
        for factor in [b.reshape(rows, &[count, width])?, weights].into_iter().chain(bias) {
            operands.push(b.cast(factor, b.dtype(logits))?);
        }
        let op = LinearCrossEntropy { transposed, has_bias: bias.is_some(), rounds, gradients: None, band: None };
        let outputs = b.apply_all(op, &operands)?;
        let right = b.reshape(outputs[1], &shape)?;
        self.found.extend(hits.iter().map(|&old| (old, right)));
        b.reshape(outputs[0], &shape).map(Some)
    }
}

/// Goes back through what only moves whole rows of the logits, and does the same to the rows of the product.
fn factors(b: &mut Builder, uses: &Uses, logits: Value) -> Result<Option<Factors>> {
    let Some(node) = b.producer(logits).cloned() else { return Ok(None) };
    let shape = b.shape(logits);
    let last = shape.len() - 1;
    let of_input = |b: &mut Builder, input: Value| {
        let has_the_classes = b.ty(input).shape.last() == shape.last() && b.dtype(input).is_float();
        if uses.is_single(input) && has_the_classes { factors(b, uses, input) } else { Ok(None) }
    };
    if let Some(product) = node.op::<MatMul>() {
        let fits = !product.transpose_left && b.rank(node.inputs[1]) == 2;
        let (weights, turned) = match b.made_by::<Transpose>(node.inputs[1]) {
            Some((order, source)) if order.axes == [1, 0] => (source, true),
            _ => (node.inputs[1], false),
        };
        let transposed = product.transpose_right != turned;
        return Ok(fits.then(|| Factors {
            rows: node.inputs[0],
            weights,
            transposed,
            bias: node.inputs.get(2).copied(),
        }));
    }
    if node.op() == Some(&Binary::Add) {
        let mut orders = either_order([node.inputs[0], node.inputs[1]]).into_iter();
        let Some([product, bias]) = orders.find(|&[_, bias]| *b.shape(bias) == shape[last..]) else { return Ok(None) };
        let unbiased = of_input(b, product)?.filter(|factors| factors.bias.is_none());
        return Ok(unbiased.map(|factors| Factors { bias: Some(bias), ..factors }));
    }
    if let Some(second) = node.op::<Transpose>() {
        // A loss that takes the classes on another axis turns them back.
        let undone = b.made_by::<Transpose>(node.inputs[0]).filter(|(first, _)| first.then(second).axes.is_sorted());
        return undone.filter(|_| uses.is_single(node.inputs[0])).map_or(Ok(None), |(_, source)| of_input(b, source));
    }
    let slice = node.op::<Slice>().filter(|slice| slice.axis != last);
    let widens = node.op::<Cast>().is_some() && b.dtype(logits) == DType::F32 && b.dtype(node.inputs[0]) == DType::Bf16;
    if slice.is_none() && !widens && viewed(b, logits).is_none() {
        return Ok(None);
    }
    let Some(inner) = of_input(b, node.inputs[0])? else { return Ok(None) };
    let rows = match slice {
        Some(&slice) => b.apply(slice, &[inner.rows])?,
        None => b.reshape(inner.rows, &shape.with(last, b.shape(inner.rows)[b.rank(inner.rows) - 1]))?,
    };
    Ok(Some(Factors { rows, ..inner }))
}
