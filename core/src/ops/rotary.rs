//! Rotary position embedding.

use super::sharding::broadcasting;
use super::{Backward, Binary, Concat, Gradients, Index, Op, Split, Unary, operands, same_float};
use crate::ir::{Builder, Shape, Type, Value};
use crate::{Result, ensure};

/// `x cos + turned(x) sin`, where `turned` makes `[-second, first]` of the halves of the last axis. The two tables have
/// that axis, and broadcast along the others.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    /// Whether it is the transpose of that map, which is its gradient.
    pub transposed: bool,
}

impl Rotary {
    fn turned(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let axis = b.rank(x) - 1;
        let half = b.shape(x)[axis].size() / 2;
        let mut halves = b.apply_all(Split { axis, sizes: Shape::fixed(&[half; 2]) }, &[x])?;
        halves.reverse();
        let negated = usize::from(self.transposed);
        halves[negated] = b.apply(Unary::Neg, &[halves[negated]])?;
        b.apply(Concat { axis }, &halves)
    }
}

impl Op for Rotary {
    fn name(&self) -> &str {
        "rotary"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, cos, sin] = operands(inputs)?;
        same_float(inputs)?;
        let is_even = x.shape.last().and_then(|width| width.fixed()).is_some_and(|width| width % 2 == 0);
        ensure!(is_even, Invalid, "the last axis must have a fixed and even size");
        let fits =
            cos == sin && cos.shape.last() == x.shape.last() && Shape::broadcast(&x.shape, &cos.shape)? == x.shape;
        ensure!(fits, Invalid, "the tables must have one shape, which broadcasts to the input's and has its last axis");
        Ok(vec![x.clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[inputs[0].rank() - 1]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let [x, cos, sin] = [0, 1, 2].map(|index| at.inputs[index]);
        let g = at.gradient()?;
        let to_x = b.apply(Self { transposed: !self.transposed }, &[g, cos, sin])?;
        let to_cos = b.mul(g, x)?;
        let (kept, turned) = if self.transposed { (x, g) } else { (g, x) };
        let turned = Self { transposed: false }.turned(b, turned)?;
        let to_sin = b.mul(kept, turned)?;
        Ok(vec![Some(to_x), Some(b.sum_like(to_cos, cos)?), Some(b.sum_like(to_sin, sin)?)])
    }

    fn is_large(&self) -> bool {
        true
    }

    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let [x, cos, sin] = [0, 1, 2].map(|index| inputs[index]);
        let across = if self.transposed {
            let product = b.mul(x, sin)?;
            self.turned(b, product)?
        } else {
            let turned = self.turned(b, x)?;
            b.mul(turned, sin)?
        };
        let straight = b.mul(x, cos)?;
        b.apply_all(Binary::Add, &[straight, across]).map(Some)
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        3 * inputs[0].elements() as u64
    }
}
