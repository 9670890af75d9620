//! `Det`, by Gaussian elimination with the largest element of each column as its pivot.

use polyreme_core::ir::Value;
use polyreme_core::ops::{ArgExtreme, Reduction, Unary};
use polyreme_core::{Result, ensure};

use super::{Call, Operator, one};
use crate::onnx::call::{ONE, position};

pub(super) const ALL: &[Operator] = &[one("Det", "", determinant)];

/// The most rows of a matrix. Each takes some twenty ops.
const MAX_ROWS: usize = 1024;

fn determinant(c: &Call) -> Result<Value> {
    let shape = c.shape(c.x()?);
    let rows = position(-2, shape.len())?;
    let columns = rows + 1;
    let len = c.pin(shape[rows]);
    ensure!(shape[rows] == shape[columns], Data, "its matrices, of shape {shape:?}, are not square");
    ensure!(len <= MAX_ROWS, Data, "its matrices have {len} rows, and the limit is {MAX_ROWS}");

    let dtype = c.wide_float(c.x()?);
    let mut matrix = c.cast(c.x()?, dtype)?;
    let mut product = c.b().fill(dtype, &shape.with(rows, ONE).with(columns, ONE), 1.0)?;
    for left in (0..len).rev() {
        let first = |x, axis| c.narrow(x, axis, 0, 1);
        let rest = |x, axis| c.narrow(x, axis, 1, left);

        let magnitudes = c.op(Unary::Abs, &[first(matrix, columns)?])?;
        let chosen = c.op(ArgExtreme { axis: rows, largest: true, last: false, keep: true }, &[magnitudes])?;
        let is_chosen = c.equal(c.positions_along(matrix, rows)?, chosen)?;
        let only_chosen = c.select(is_chosen, matrix, 0.0)?;
        let pivot_row = c.b().reduce(Reduction::Sum, only_chosen, &[rows], true)?;
        let pivot = first(pivot_row, columns)?;

        // The first row takes the chosen one's place, and such a swap changes the sign.
        let others = rest(c.select(is_chosen, first(matrix, rows)?, matrix)?, rows)?;
        product = c.mul(product, c.select(c.equal(chosen, 0.0)?, pivot, c.op(Unary::Neg, &[pivot])?)?)?;
        let factors = c.div(first(others, columns)?, c.select(c.equal(pivot, 0.0)?, 1.0, pivot)?)?;
        matrix = c.sub(rest(others, columns)?, c.mul(factors, rest(pivot_row, columns)?)?)?;
    }
    c.cast(c.reshape(product, &shape[..rows])?, c.dtype(c.x()?))
}
