//! The arithmetic on shapes that exporters write, worked out with the free axes as symbols.

use polyreme_core::ir::{Builder, Node, Size, Value};
use polyreme_core::ops::{
    Binary, Broadcast, Cast, Compare, Concat, Gather, Reduce, Reduction, Select, SizeOf, Slice, Split, Unary,
};
use polyreme_core::{Array, DType, Result};

/// The most elements of a tensor that is taken for a list of sizes.
const MAX_ELEMENTS: usize = 64;

/// The most names in a size, counted in all its terms. Repeated squaring would otherwise make one of any length.
const MAX_NAMES: usize = 256;

/// The elements of a node's inputs.
type Operands = [Vec<Size>];

/// The elements of a value that follows from constants and shapes.
#[derive(Clone)]
pub(super) enum Known {
    Array(Array),
    /// A list with a symbol in it, and the value that it is.
    Sizes(Vec<Size>, Value),
}

impl Known {
    /// The elements as whole numbers.
    pub fn sizes(&self) -> Vec<Size> {
        match self {
            Self::Sizes(sizes, _) => sizes.clone(),
            Self::Array(array) => match array.as_slice::<i64>() {
                Ok(numbers) => numbers.iter().map(|&number| number.into()).collect(),
                Err(_) => array.to_f64s().into_iter().map(|number| Size::Number(number as i64)).collect(),
            },
        }
    }

    /// The elements as numbers, which pins the free axes in them.
    pub fn pinned(&self, b: &Builder) -> Result<Array> {
        let (sizes, value) = match self {
            Self::Array(array) => return Ok(array.clone()),
            Self::Sizes(sizes, value) => (sizes, *value),
        };
        let numbers = sizes.iter().map(|&size| b.axes().pin(size));
        match b.dtype(value) {
            DType::I64 => Array::new(&b.sizes(value), &Vec::from_iter(numbers)),
            other => Array::from_f64s(other, &b.sizes(value), &Vec::from_iter(numbers.map(|number| number as f64))),
        }
    }
}

/// Whether a value can hold a list of sizes, or truths about one.
pub(super) fn is_list(b: &Builder, value: Value) -> bool {
    let ty = b.ty(value);
    matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool) && ty.shape.is_fixed() && ty.elements() <= MAX_ELEMENTS
}

pub(super) fn has_symbols(node: &Node, operands: &[&Known]) -> bool {
    node.op::<SizeOf>().is_some() || operands.iter().any(|known| matches!(known, Known::Sizes(..)))
}

/// The outputs of a node on lists with symbols in them, unless it takes numbers.
pub(super) fn evaluate(b: &Builder, node: &Node, operands: &[&Known]) -> Option<Vec<Known>> {
    if !has_symbols(node, operands) || !node.inputs.iter().chain(&node.outputs).all(|&value| is_list(b, value)) {
        return None;
    }
    let operands = Vec::from_iter(operands.iter().map(|known| known.sizes()));
    let known = |&output: &Value| {
        let sizes = elements(b, node, output, &operands)?;
        let are_numbers = sizes.iter().all(|size| size.number().is_some());
        let list = Known::Sizes(sizes, output);
        if are_numbers { list.pinned(b).ok().map(Known::Array) } else { Some(list) }
    };
    node.outputs.iter().map(known).collect()
}

fn elements(b: &Builder, node: &Node, output: Value, operands: &Operands) -> Option<Vec<Size>> {
    let count = b.ty(output).elements();
    if let Some(&SizeOf { size, .. }) = node.op() {
        return Some(vec![size]);
    }
    if node.is_view() || node.op::<Cast>().is_some_and(|cast| cast.to != DType::Bool) {
        return Some(operands[0].clone());
    }
    if let Some(moved) = moved(b, node, output, operands) {
        return Some(moved);
    }
    if let Some(Reduce { reduction, .. }) = node.op().filter(|_| count == 1) {
        let (&first, rest) = operands[0].split_first()?;
        let op = Some(Binary::of(*reduction)).filter(|_| *reduction != Reduction::SumSquares)?;
        return rest.iter().try_fold(first, |total, &term| binary(b, op, total, term)).map(|total| vec![total]);
    }
    if operands.iter().any(|operand| operand.len() != 1 && operand.len() != count) {
        return None;
    }
    (0..count).map(|at| element(b, node, |index| operands[index][at % operands[index].len()])).collect()
}

/// For an op that moves the elements of vectors.
fn moved(b: &Builder, node: &Node, output: Value, operands: &Operands) -> Option<Vec<Size>> {
    if b.rank(*node.inputs.first()?) != 1 {
        return None;
    }
    let vector = &operands[0];
    if node.op::<Concat>().is_some() {
        Some(operands.concat())
    } else if let Some(&Slice { start, len, step, .. }) = node.op() {
        let position = |index: usize| start.fixed()?.checked_add_signed(index as isize * step);
        (0..len.fixed()?).map(|index| Some(vector[position(index)?])).collect()
    } else if let Some(Split { sizes, .. }) = node.op() {
        let part = node.outputs.iter().position(|&own| own == output)?;
        let start: usize = sizes.sizes()[..part].iter().sum();
        Some(vector[start..][..sizes[part].size()].to_vec())
    } else {
        let Gather { from_end, .. } = node.op()?;
        let pick = |position: &Size| {
            let position = position.number()?;
            let from_start = if position < 0 && *from_end { position + vector.len() as i64 } else { position };
            vector.get(usize::try_from(from_start).ok()?).copied()
        };
        operands[1].iter().map(pick).collect()
    }
}

/// One element of the result of an elementwise op.
fn element(b: &Builder, node: &Node, operand: impl Fn(usize) -> Size) -> Option<Size> {
    let axes = b.axes();
    let truth = |holds: bool| Some(Size::Number(holds.into()));
    if let Some(&op) = node.op::<Binary>() {
        return binary(b, op, operand(0), operand(1));
    }
    if let Some(op) = node.op::<Compare>() {
        return truth(match op {
            Compare::Equal => axes.are_equal(operand(0), operand(1)),
            Compare::NotEqual => !axes.are_equal(operand(0), operand(1)),
            Compare::Less => !axes.is_at_most(operand(1), operand(0)),
            Compare::LessEqual => axes.is_at_most(operand(0), operand(1)),
        });
    }
    match node.op::<Unary>() {
        Some(Unary::Neg) => Some(-operand(0)),
        Some(Unary::Abs) => binary(b, Binary::Max, operand(0), -operand(0)),
        _ if node.op::<Select>().is_some() => Some(operand(if operand(0).number()? != 0 { 1 } else { 2 })),
        _ if node.op::<Cast>().is_some() => truth(!axes.are_equal(operand(0), 0.into())),
        _ => node.op::<Broadcast>().map(|_| operand(0)),
    }
}

fn binary(b: &Builder, op: Binary, left: Size, right: Size) -> Option<Size> {
    let numbers = left.number().zip(right.number());
    match (op, numbers) {
        (Binary::Add, _) => Some(left + right),
        (Binary::Sub, _) => Some(left - right),
        (Binary::Mul, _) => Some(left * right).filter(|product| product.names().count() <= MAX_NAMES),
        (Binary::Div, Some((left, right))) => left.checked_div(right).map(Size::Number),
        (Binary::Div, None) => left.exactly_over(right),
        (Binary::Rem, Some((left, right))) => left.checked_rem(right).map(Size::Number),
        (Binary::Rem, None) => left.exactly_over(right).map(|_| Size::Number(0)),
        (Binary::Min, _) => Some(smaller(b, left, right)),
        (Binary::Max, _) => Some(larger(b, left, right)),
        _ => None,
    }
}

pub(super) fn smaller(b: &Builder, one: Size, other: Size) -> Size {
    if b.axes().is_at_most(one, other) { one } else { other }
}

pub(super) fn larger(b: &Builder, one: Size, other: Size) -> Size {
    if b.axes().is_at_most(other, one) { one } else { other }
}
