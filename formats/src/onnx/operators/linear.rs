//! Products of matrices and of tensors.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{Binary, MatMul, Reduction};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::ONE;

pub(super) const ALL: &[Operator] = &[
    one("MatMul", "", |c| matmul(c, c.x()?, c.input(1)?)).weights(&[0, 1]),
    one("Gemm", "alpha beta transA transB", gemm).weights(&[0, 1, 2]),
    one("Einsum", "equation", einsum).weights(&[0, 1, 2]),
];

/// NumPy's product: a vector counts as a row on the left and as a column on the right.
fn matmul(c: &Call, left: Value, right: Value) -> Result<Value> {
    let is_row = c.rank(left) == 1;
    let is_column = c.rank(right) == 1;
    let left = if is_row { c.along(left, 1, 2)? } else { left };
    let right = if is_column { c.along(right, 0, 2)? } else { right };
    let product = multiply(c, MatMul::default(), left, right)?;

    let mut sizes = c.shape(product).to_vec();
    if is_row {
        sizes.remove(sizes.len() - 2);
    }
    sizes.truncate(sizes.len() - usize::from(is_column));
    c.reshape(product, &sizes)
}

/// The base in which integers are multiplied. `f64` holds the sum of two million products of its digits exactly.
const BASE: f64 = 65536.0;

/// The product of matrices. Only floats have a kernel, so integers are multiplied digit by digit, and wrap around.
fn multiply(c: &Call, op: MatMul, left: Value, right: Value) -> Result<Value> {
    let dtype = c.dtype(left);
    if dtype.is_float() {
        return c.op(op, &[left, right]);
    }
    let left = digits(c, left)?;
    let right = digits(c, right)?;

    let mut total = c.b().scalar(DType::I64, 0.0);
    for place in (0..left.len().min(right.len())).rev() {
        total = c.mul(total, BASE)?;
        for own in 0..=place {
            let product = c.op(op, &[left[own], right[place - own]])?;
            total = c.add(total, c.cast(product, DType::I64)?)?;
        }
    }
    c.cast(total, dtype)
}

/// The digits of integers as `f64`, from the lowest on. Each has the sign of its number.
fn digits(c: &Call, x: Value) -> Result<Vec<Value>> {
    let mut rest = c.cast(x, DType::I64)?;
    let mut digits = Vec::new();
    for _ in 0..c.dtype(x).size().div_ceil(2) {
        let digit = c.b().with_number(rest, Binary::Rem, BASE)?;
        digits.push(c.cast(digit, DType::F64)?);
        rest = c.div(rest, BASE)?;
    }
    Ok(digits)
}

fn gemm(c: &Call) -> Result<Value> {
    let op = MatMul { transpose_left: c.flag("transA", false), transpose_right: c.flag("transB", false) };
    let left = c.x()?;
    let right = c.input(1)?;
    c.exactly::<2>(left)?;
    let columns = c.exactly::<2>(right)?[usize::from(!op.transpose_right)];

    let dtype = c.dtype(left);
    let alpha = c.float("alpha", 1.0);
    let beta = c.float("beta", 1.0);
    let needs_fractions = !dtype.is_float() && (alpha.fract() != 0.0 || beta.fract() != 0.0);
    let scaled = |x, factor| c.scale(if needs_fractions { c.cast(x, DType::F64)? } else { x }, factor);

    // As in BLAS, an addend that is scaled by zero is not read, and so may hold NaN.
    let addend = c.optional(2).filter(|_| beta != 0.0).map(|addend| scaled(addend, beta)).transpose()?;
    if let Some(bias) = addend
        && dtype.is_float()
        && alpha == 1.0
        && *c.shape(bias) == [columns]
    {
        return c.op(op, &[left, right, bias]);
    }
    let product = scaled(multiply(c, op, left, right)?, alpha)?;
    c.cast(addend.map_or(Ok(product), |addend| c.add(product, addend))?, dtype)
}

/// A value with a letter for each axis.
type Lettered = (Value, Vec<char>);

fn einsum(c: &Call) -> Result<Value> {
    let equation: String = c.text("equation", "").split_whitespace().collect();
    let (terms, result) = equation.split_once("->").map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    let (inputs, terms): (_, Vec<&str>) = (c.inputs(0)?, terms.split(',').collect());
    ensure!(terms.len() == inputs.len(), Data, "{equation:?} does not have {} operands", inputs.len());
    // The axes of an ellipsis get digits, counted from its end, so that they line up as they broadcast.
    let digits = |count: usize| {
        (0..count.min(10) as u32).rev().filter_map(|digit| char::from_digit(digit, 10)).collect::<String>()
    };
    let spell = |(&x, term): (&Value, &str)| {
        (x, term.replace("...", &digits((c.rank(x) + 3).saturating_sub(term.len()))).chars().collect())
    };
    let operands: Vec<Lettered> = inputs.iter().zip(terms).map(spell).collect();
    let all: Vec<char> = operands.iter().flat_map(|operand| operand.1.clone()).collect();
    let count = |letters: &[char], letter: &char| letters.iter().filter(|own| *own == letter).count();
    let ellipsis =
        digits(all.iter().filter_map(|letter| letter.to_digit(10)).max().map_or(0, |last| last as usize + 1));
    let result: Vec<char> = match result {
        Some(result) => result.replace("...", &ellipsis).chars().collect(),
        None => ellipsis.chars().chain(('A'..='z').filter(|letter| count(&all, letter) == 1)).collect(),
    };
    for (x, letters) in &operands {
        ensure!(letters.len() == c.rank(*x), Data, "{equation:?} does not fit an operand of shape {:?}", c.shape(*x));
    }
    let operands: Vec<Lettered> = operands.into_iter().map(|operand| diagonals(c, operand)).collect::<Result<_>>()?;
    let mut product = operands[0].clone();
    for (index, operand) in operands.iter().enumerate().skip(1) {
        let later: Vec<char> =
            operands[index + 1..].iter().flat_map(|operand| &operand.1).chain(&result).copied().collect();
        product = contract(c, &product, operand, &later)?;
    }
    arrange(c, &product, &[&result], false)
}

/// Leaves one axis of each letter.
fn diagonals(c: &Call, (mut x, mut letters): Lettered) -> Result<Lettered> {
    for second in (0..letters.len()).rev() {
        if let Some(first) = letters[..second].iter().position(|&letter| letter == letters[second]) {
            let index = |axis: usize| c.along(c.iota(c.shape(x)[axis])?, axis, letters.len());
            let diagonal = c.select(c.equal(index(first)?, index(second)?)?, x, 0.0)?;
            x = c.b().reduce(Reduction::Sum, diagonal, &[second], false)?;
            letters.remove(second);
        }
    }
    Ok((x, letters))
}

/// Sums over the letters that are in no group, and orders the rest. With `join`, each group but the first is one axis.
fn arrange(c: &Call, (x, letters): &Lettered, groups: &[&[char]], join: bool) -> Result<Value> {
    let order = groups.concat();
    let sizes = c.shape(*x);
    let (kept, summed): (Vec<usize>, Vec<usize>) = (0..letters.len()).partition(|&axis| order.contains(&letters[axis]));
    let axes: Vec<usize> =
        order.iter().filter_map(|letter| kept.iter().position(|&axis| letters[axis] == *letter)).collect();
    ensure!(axes.len() == order.len(), Data, "its result has a letter that no operand has");
    let x = c.b().reduce(Reduction::Sum, *x, &summed, false)?;
    let x = c.permute(x, &axes)?;
    if !join {
        return Ok(x);
    }
    let size = |letter: &char| letters.iter().position(|own| own == letter).map_or(ONE, |axis| sizes[axis]);
    let joined = groups[1..].iter().map(|group| Dim::product(&Vec::from_iter(group.iter().map(size))));
    c.reshape(x, &groups[0].iter().map(size).chain(joined).collect::<Vec<_>>())
}

/// The product of two operands, summed over the letters that are not needed `later`.
fn contract(c: &Call, left: &Lettered, right: &Lettered, later: &[char]) -> Result<Lettered> {
    let pick = |own: &Lettered, other: &Lettered, shared: bool, needed: bool| -> Vec<char> {
        own.1
            .iter()
            .copied()
            .filter(|letter| other.1.contains(letter) == shared && later.contains(letter) == needed)
            .collect()
    };
    let stack = pick(left, right, true, true);
    let inner = pick(left, right, true, false);
    let rows = pick(left, right, false, true);
    let columns = pick(right, left, false, true);
    let product = matmul(
        c,
        arrange(c, left, &[&stack, &rows, &inner], true)?,
        arrange(c, right, &[&stack, &inner, &columns], true)?,
    )?;
    let mut sizes = c.shape(product)[..stack.len()].to_vec();
    for ((x, letters), own) in [(left, &rows), (right, &columns)] {
        sizes.extend(
            letters.iter().zip(c.shape(*x).to_vec()).filter(|(letter, _)| own.contains(letter)).map(|(_, size)| size),
        );
    }
    Ok((c.reshape(product, &sizes)?, [stack, rows, columns].concat()))
}
