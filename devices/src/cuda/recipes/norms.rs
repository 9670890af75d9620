//! Layer norm and RMS norm, alone or with a residual.

use polyreme_core::ops::{LayerNorm, LayerNormGrad, Mixed, Op, RmsNorm, RmsNormGrad};

use super::reduce::Columns;
use super::{Call, Recipe, Stack, THREADS, Tensor, widened};
use crate::cuda::joined::WithResidual;

const FILE: &str = concat!(include_str!("../kernels/rows.cu"), include_str!("../kernels/norms.cu"));

impl Recipe<'_> {
    /// A kernel with a block for each row of `main`.
    pub(super) fn by_rows(&mut self, call: Call, main: Tensor, stack: Stack) -> Call {
        let lanes = self.lanes(main, stack.width);
        let packs = stack.width / lanes.count;
        // A long row gets a large block, so that few rows are under way at once, and they stay in the cache.
        let threads = if packs > 8 * THREADS { 1024 } else { packs.next_multiple_of(32).clamp(32, THREADS) };
        call.computes_in(main.dtype).lanes(lanes).count("width", stack.width).grid([stack.rows, 1], [threads, 1, 1])
    }

    fn norm(&mut self, epsilon: f64, is_centred: bool, residual: Option<Tensor>) {
        let call = Call::new("norm", FILE)
            .reads("x", self.input(0))
            .may_read("residual", residual)
            .may_write("sum", residual.map(|_| self.output(self.outputs.len() - 1)))
            .reads("scale", self.input(1))
            .may_read("shift", is_centred.then(|| self.input(2)))
            .writes("y", self.output(0))
            .may_write("mean", is_centred.then(|| self.output(1)))
            .may_write("variance", is_centred.then(|| self.output(2)))
            .real("epsilon", epsilon);
        let call = self.by_rows(call, self.input(0), Stack::of_rows(self.inputs[0]));
        self.launch(call);
    }

    fn norm_grad(&mut self, epsilon: f64, is_centred: bool, residual: Option<Tensor>) {
        let stack = Stack::of_rows(self.inputs[0]);
        let factors = self.reserve(widened(self.inputs[0].dtype), stack.rows);
        let call = Call::new("norm_grad", FILE)
            .reads("to_y", self.input(0))
            .reads("x", self.input(1))
            .reads("scale", self.input(2))
            .may_read("mean", is_centred.then(|| self.input(3)))
            .may_read("variance", is_centred.then(|| self.input(4)))
            .may_read("residual", residual)
            .writes("to_x", self.output(0))
            .writes("factors", factors)
            .real("epsilon", epsilon);
        let call = self.by_rows(call, self.input(0), stack);
        self.launch(call);

        let of_elements = [("to_y", self.input(0)), ("x", self.input(1))];
        let total = [("total", self.output(1))];
        let sums = Columns::sums(stack, &of_elements, &total);
        if is_centred {
            self.reduce(Columns {
                terms: "to_y[lane] * (x[lane] - wide(a.mean[row])) * a.factors[row], to_y[lane]",
                finish: "put(a.to_scale + to, state.first); put(a.to_shift + to, state.second)",
                of_rows: &[("mean", self.input(3)), ("factors", factors)],
                outputs: &[("to_scale", self.output(1)), ("to_shift", self.output(2))],
                ..sums
            });
        } else {
            let terms = "to_y[lane] * x[lane] * a.factors[row]";
            self.reduce(Columns { terms, of_rows: &[("factors", factors)], ..sums });
        }
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let joined = op.downcast::<WithResidual>();
    let residual = joined.map(|_| recipe.input(recipe.inputs.len() - 1));
    let op = joined.map_or(op, |joined| Mixed::inner(&*joined.norm));
    if let Some(norm) = op.downcast::<LayerNorm>() {
        recipe.norm(norm.epsilon, true, residual);
    } else if let Some(norm) = op.downcast::<RmsNorm>() {
        recipe.norm(norm.epsilon, false, residual);
    } else if let Some(LayerNormGrad(norm)) = op.downcast() {
        recipe.norm_grad(norm.epsilon, true, residual);
    } else {
        let RmsNormGrad(norm) = op.downcast()?;
        recipe.norm_grad(norm.epsilon, false, residual);
    }
    Some(())
}
