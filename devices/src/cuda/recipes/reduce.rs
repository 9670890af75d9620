//! Reductions, and the sums down columns that norms need.

use polyreme_core::ops::{BLOCK, BlockSquares, Moments, Op, Reduce, Reduction, StandardizeSums};

use super::elementwise::bounds;
use super::{Call, Lanes, Recipe, Stack, THREADS, Tensor, widened};

/// An operand, by the name that the kernel has for it.
pub(super) type Named = (&'static str, Tensor);

/// What is kept for each column.
#[derive(Clone, Copy)]
pub(super) enum State {
    /// `first` and `second`.
    Totals(Reduction),
    /// `mean` and `squares`.
    Spread,
}

/// What `kernels/reduce.cu` is to do.
#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    pub stack: Stack,
    pub state: State,
    /// The arguments of the state's `add`.
    pub terms: &'a str,
    /// It may use the `last` inputs.
    pub finish: &'a str,
    /// The inputs that `terms` finds as `name[lane]`: those with all elements, and those with one for each column.
    pub of_elements: &'a [Named],
    pub of_columns: &'a [Named],
    /// Those that it reads itself, as `a.name[row]`.
    pub of_rows: &'a [Named],
    pub last: &'a [Named],
    pub outputs: &'a [Named],
    /// `a.setting`.
    pub setting: f64,
}

impl<'a> Columns<'a> {
    /// The sums of the input `x`, as the output `total`.
    pub fn sums(stack: Stack, of_elements: &'a [Named], outputs: &'a [Named]) -> Self {
        Self {
            stack,
            state: State::Totals(Reduction::Sum),
            terms: "x[lane]",
            finish: "put(a.total + to, state.first)",
            of_elements,
            of_columns: &[],
            of_rows: &[],
            last: &[],
            outputs,
            setting: 0.0,
        }
    }

    /// Whether a thread's lanes are rows.
    fn folds(&self) -> bool {
        let is_plain = matches!(self.state, State::Totals(_)) && self.of_columns.is_empty() && self.of_rows.is_empty();
        self.stack.width == 1 && is_plain
    }

    fn call(&self, name: &'static str, tiling: Tiling, rows: usize, parts: usize) -> Call {
        let dtype = self.of_elements[0].1.dtype;
        let [combine, unit] = match self.state {
            State::Totals(Reduction::Product) => ["times", "1"],
            State::Totals(Reduction::Max) => ["larger", bounds(dtype)[0]],
            State::Totals(Reduction::Min) => ["smaller", bounds(dtype)[1]],
            _ => ["plus", "0"],
        };
        let list = |inputs: &[Named]| String::from_iter(inputs.iter().map(|(name, _)| format!("each({name}) ")));
        Call::new(name, include_str!("../kernels/reduce.cu"))
            .computes_in(dtype)
            .constant("FOLDS", self.folds().into())
            .define("STATE", if matches!(self.state, State::Spread) { "Spread" } else { "Totals" })
            .define("COMBINE", combine)
            .define("UNIT", &format!("((A){unit})"))
            .define("ELEMENT_INPUTS(each)", &list(self.of_elements))
            .define("COLUMN_INPUTS(each)", &list(self.of_columns))
            .define("TERMS", self.terms)
            .define("FINISH", self.finish)
            .count("matrices", self.stack.matrices)
            .count("rows", rows)
            .count("width", self.stack.width)
            .divisor("tiles", tiling.tiles)
            .real("setting", self.setting)
            .grid([tiling.blocks, parts], tiling.block)
    }

    /// Has a call give the results, not parts of them.
    fn finishing(&self, mut call: Call) -> Call {
        for &(name, tensor) in self.last {
            call = call.reads(name, tensor);
        }
        for &(name, tensor) in self.outputs {
            call = call.writes(name, tensor);
        }
        call.may_write("parts", None)
    }
}

/// How blocks cover a stack.
#[derive(Clone, Copy)]
struct Tiling {
    block: [usize; 3],
    /// The blocks that lie side by side in a matrix.
    tiles: usize,
    blocks: usize,
}

impl Tiling {
    /// The rows and the width count packs.
    fn new(stack: Stack) -> Self {
        let across = stack.width.next_power_of_two().min(32);
        let down = stack.rows.next_power_of_two().min(THREADS / across);
        let deep = (THREADS / across / down).min(64);
        let tiles = stack.width.div_ceil(across);
        Self { block: [across, down, deep], tiles, blocks: tiles * stack.matrices.div_ceil(deep) }
    }
}

impl Recipe<'_> {
    pub(super) fn reduce(&mut self, columns: Columns) {
        let stack = columns.stack;
        let main = columns.of_elements[0].1;
        let (lanes, packs) = if columns.folds() {
            let lanes = self.folded_lanes(main, stack);
            (lanes, Stack { rows: stack.rows.div_ceil(lanes.count), ..stack })
        } else {
            let lanes = self.lanes(main, stack.width);
            (lanes, Stack { width: stack.width / lanes.count, ..stack })
        };

        // Enough parts to fill a GPU, but with work for each thread.
        let tiling = Tiling::new(packs);
        let wanted = (packs.rows / (8 * tiling.block[1])).clamp(1, 1024usize.div_ceil(tiling.blocks.max(1)));
        let span = packs.rows.div_ceil(wanted).max(1) * if columns.folds() { lanes.count } else { 1 };
        let parts = stack.rows.div_ceil(span).max(1);

        let mut call = columns.call("reduce", tiling, stack.rows, parts).lanes(lanes);
        call = call.count("span", span).count("elements", main.elements);
        for &(name, tensor) in [columns.of_elements, columns.of_columns, columns.of_rows].into_iter().flatten() {
            call = call.reads(name, tensor);
        }
        if parts == 1 {
            return self.launch(columns.finishing(call));
        }
        let numbers = if matches!(columns.state, State::Spread) { 3 } else { 2 };
        let states = self.reserve(widened(main.dtype), numbers * stack.matrices * parts * stack.width);
        self.launch(call.may_write("parts", Some(states)));
        let merge = columns.call("reduce_parts", Tiling::new(Stack { rows: parts, ..stack }), parts, 1);
        self.launch(columns.finishing(merge.reads("states", states)));
    }

    /// Their number is the same whether or not they are packed, so a matrix's sum does not depend on its neighbours.
    fn folded_lanes(&mut self, main: Tensor, stack: Stack) -> Lanes {
        let run = if stack.matrices == 1 { 0 } else { stack.rows };
        Lanes { are_packed: self.lanes(main, run).are_packed, are_ragged: true, ..Lanes::packed(main.dtype) }
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    const SQUARE: &str = "times(x[lane], x[lane])";
    let ty = *recipe.inputs.first()?;
    let x = [("x", recipe.input(0))];
    let total = [("total", recipe.output(0))];
    let sums = Columns::sums(Stack::of_rows(ty), &x, &total);
    if let Some(Reduce { reduction, axes, .. }) = op.downcast() {
        let terms = if *reduction == Reduction::SumSquares { SQUARE } else { sums.terms };
        recipe.reduce(Columns { stack: Stack::new(ty, axes.clone()), state: State::Totals(*reduction), terms, ..sums });
    } else if op.downcast::<BlockSquares>().is_some() {
        let stack = Stack { matrices: ty.elements().div_ceil(BLOCK), rows: BLOCK, width: 1 };
        recipe.reduce(Columns { stack, terms: SQUARE, ..sums });
    } else if op.downcast::<Moments>().is_some() {
        recipe.reduce(Columns {
            state: State::Spread,
            terms: "x[lane], (A)1 / seen",
            finish: "put(a.mean + to, state.mean); put(a.variance + to, state.squares / (A)a.setting)",
            outputs: &[("mean", recipe.output(0)), ("variance", recipe.output(1))],
            setting: sums.stack.rows.max(1) as f64,
            ..sums
        });
    } else {
        let StandardizeSums(forward) = op.downcast()?;
        recipe.reduce(Columns {
            terms: "to_y[lane] * (x[lane] - mean[lane]), to_y[lane]",
            finish: "put(a.to_scale + to, state.first * inverse_deviation(wide(a.variance[to]), a.setting)); \
                     put(a.to_shift + to, state.second)",
            of_elements: &[("to_y", recipe.input(0)), ("x", recipe.input(1))],
            of_columns: &[("mean", recipe.input(2))],
            last: &[("variance", recipe.input(3))],
            outputs: &[("to_scale", recipe.output(0)), ("to_shift", recipe.output(1))],
            setting: forward.epsilon,
            ..sums
        });
    }
    Some(())
}
