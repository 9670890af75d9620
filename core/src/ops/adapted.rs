//! A weight with a low-rank adapter.

use super::{Binary, MatMul, Op, expect, operands};
use crate::ir::{Builder, Type, Value};
use crate::{Result, ensure};

/// `weight + scale · up · down`, of a matrix, a `down` of `[rank, inputs]` and an `up` of `[outputs, rank]`.
///
/// It has no kernel and no gradient. [A pass](crate::passes) has products take the two factors one after the other, and
/// spells out the sum for any other use.
#[derive(Clone, Copy, Debug)]
pub struct Adapted {
    /// The factor of the adapter.
    pub scale: f64,
    /// Whether the weight is `[inputs, outputs]`. If not, it is `[outputs, inputs]`.
    pub inputs_first: bool,
}

impl Op for Adapted {
    fn name(&self) -> &str {
        "adapted"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [weight, down, up] = operands(inputs)?;
        ensure!(weight.dtype.is_float(), Invalid, "the weight must be a float");
        let change = match self.inputs_first {
            true => MatMul { transpose_left: true, transpose_right: true }.infer(&[down, up])?,
            false => MatMul::default().infer(&[up, down])?,
        };
        expect("the weight", weight, &Type::new(weight.dtype, change[0].shape.clone()))?;
        Ok(vec![weight.clone()])
    }

    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let [weight, down, up] = [0, 1, 2].map(|index| inputs[index]);
        let up = b.with_number(up, Binary::Mul, self.scale)?;
        let change = match self.inputs_first {
            true => b.apply(MatMul { transpose_left: true, transpose_right: true }, &[down, up])?,
            false => b.apply(MatMul::default(), &[up, down])?,
        };
        let change = b.cast(change, b.dtype(weight))?;
        b.apply_all(Binary::Add, &[weight, change]).map(Some)
    }
}
