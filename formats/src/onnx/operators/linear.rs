//! Products of matrices and of tensors.

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{MatMul, Reduction};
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
    let (dtype, is_row, is_column) = (c.dtype(left), c.rank(left) == 1, c.rank(right) == 1);
    let matrix = |x, is_vector, axis| {
        c.cast(if is_vector { c.along(x, axis, 2)? } else { x }, if dtype.is_float() { c.dtype(x) } else { DType::F64 })
    };
    let product = c.op(MatMul::default(), &[matrix(left, is_row, 1)?, matrix(right, is_column, 0)?])?;
    let mut sizes = c.shape(product).to_vec();
    if is_row {
        sizes.remove(sizes.len() - 2);
    }
    sizes.truncate(sizes.len() - usize::from(is_column));
    c.cast(c.reshape(product, &sizes)?, dtype)
}

fn gemm(c: &Call) -> Result<Value> {
    let op = MatMul { transpose_left: c.flag("transA", false), transpose_right: c.flag("transB", false) };
    let (left, right, alpha) = (c.x()?, c.input(1)?, c.float("alpha", 1.0));
    let (_, columns) = (c.exactly::<2>(left)?, c.exactly::<2>(right)?[usize::from(!op.transpose_right)]);
    match c.optional(2).map(|addend| c.scale(addend, c.float("beta", 1.0))).transpose()? {
        Some(bias) if alpha == 1.0 && *c.shape(bias) == [columns] => c.op(op, &[left, right, bias]),
        addend => {
            let product = c.scale(c.op(op, &[left, right])?, alpha)?;
            addend.map_or(Ok(product), |addend| c.add(product, addend))
        }
    }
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
    let (order, sizes) = (groups.concat(), c.shape(*x));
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
    let (stack, inner, rows, columns) = (
        pick(left, right, true, true),
        pick(left, right, true, false),
        pick(left, right, false, true),
        pick(right, left, false, true),
    );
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
