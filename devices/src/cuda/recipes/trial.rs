//! What a [proof](crate::cuda::proof) needs besides the two ways of an op: inputs, and the distance of their results.

use polyreme_core::DType;
use polyreme_core::ir::Type;
use polyreme_core::ops::Reduction;

use super::reduce::{Columns, State};
use super::{Call, Recipe, Stack, Target};

impl<'a> Recipe<'a> {
    /// Fills its outputs with numbers that any op takes.
    pub fn draws(outputs: &'a [&'a Type], target: Target) -> Self {
        let mut recipe = Self::empty(&[], outputs, target);
        for (index, ty) in outputs.iter().enumerate() {
            let [lowest, range, slope] = match ty.dtype {
                // Positions, which make labels, indices and a causal mask.
                DType::I64 => [0.0, 0.0, 1.0],
                DType::I32 | DType::U8 => [0.0, 4.0, 0.0],
                DType::Bool => [0.0, 2.0, 0.0],
                // A variance is among these, or the number of a step.
                dtype if dtype == DType::F64 || ty.rank() < outputs[0].rank() => [1.0, 1.0, 0.0],
                _ => [-1.0, 2.0, 0.0],
            };
            let call = Call::new("draw", include_str!("../kernels/trial.cu"))
                .writes("x", recipe.output(index))
                .count("count", ty.elements())
                .integer("seed", index as i64)
                .divisor("period", ty.shape.sizes().pop().unwrap_or(1))
                .real("lowest", lowest)
                .real("range", range)
                .real("slope", slope)
                .each(ty.elements());
            recipe.launch(call);
        }
        recipe
    }

    /// Of two tensors: the largest finite magnitude in the first, and the largest difference. Two NaNs are equal.
    pub fn distance(inputs: &'a [&'a Type; 2], output: &'a [&'a Type; 1], target: Target) -> Self {
        let mut recipe = Self::empty(inputs, output, target);
        let stack = Stack { matrices: 1, rows: inputs[0].elements(), width: 1 };
        let of_elements = [("x", recipe.input(0)), ("y", recipe.input(1))];
        let total = [("total", recipe.output(0))];
        recipe.reduce(Columns {
            state: State::Totals(Reduction::Max),
            terms: "x[lane] * 0 == 0 ? magnitude(x[lane]) : (A)0, \
                    x[lane] == y[lane] || (x[lane] != x[lane] && y[lane] != y[lane]) \
                    ? (A)0 : is_float<A> ? magnitude(minus(x[lane], y[lane])) : (A)1",
            finish: "put(a.total, state.first); put(a.total + 1, state.second)",
            ..Columns::sums(stack, &of_elements, &total)
        });
        recipe
    }
}
