//! Gather and its transpose, running sums, and the positions of extremes.

use polyreme_core::ops::{ArgExtreme, CumSum, Gather, Op, ScatterAdd};

use super::{Call, Fault, Recipe, Stack};

const FILE: &str = include_str!("../kernels/axis.cu");

impl Recipe<'_> {
    /// A kernel with a thread for each column.
    fn down_columns(&self, name: &'static str, axis: usize) -> Call {
        let stack = Stack::new(self.inputs[0], axis..axis + 1);
        let columns = stack.matrices * stack.width;
        Call::new(name, FILE)
            .reads("x", self.input(0))
            .writes("y", self.output(0))
            .count("size", stack.rows)
            .divisor("width", stack.width)
            .count("columns", columns)
            .each(columns)
    }

    /// A kernel that picks rows of `table`.
    fn picking(&mut self, name: &'static str, gather: Gather, table: Stack) -> Call {
        let why = format!("of the indices) is out of range for an axis of size {}", table.rows);
        self.fault = Some(Fault { what: "index", why });
        Call::new(name, FILE)
            .reads("positions", self.input(1))
            .integer("lowest", if gather.from_end { -(table.rows as i64) } else { 0 })
            .count("size", table.rows)
            .count("width", table.width)
            .faults(self.number)
    }

    fn gather(&mut self, gather: Gather) {
        let table = Stack::new(self.inputs[0], gather.axis..gather.axis + 1);
        let picked = self.output(0);
        let lanes = self.lanes(picked, table.width);
        let packs = picked.elements / lanes.count;
        let call = self
            .picking("gather", gather, table)
            .reads("x", self.input(0).part(0, picked.elements.min(self.input(0).elements)))
            .writes("y", picked)
            .lanes(lanes)
            .divisor("count", self.inputs[1].elements())
            .divisor("packs_of_row", table.width / lanes.count)
            .count("packs", packs)
            .each(packs);
        self.launch(call);
    }

    fn scatter_add(&mut self, gather: Gather) {
        let table = Stack::new(self.outputs[0], gather.axis..gather.axis + 1);
        let terms = self.input(0);
        let count = self.inputs[1].elements();
        let lanes = self.lanes(terms, table.width);
        let tiles = table.width.div_ceil(32 * lanes.count);
        let owners = (4096 / (table.matrices * tiles).max(1)).min(table.rows).min(count).max(1);
        self.zero(self.output(0));
        let touched = self.output(0).part(0, terms.elements.min(self.output(0).elements));
        let mut call = self
            .picking("scatter_add", gather, table)
            .reads("x", terms)
            .writes("y", touched)
            .lanes(lanes)
            .count("count", count)
            .divisor("owners", owners)
            .divisor("tiles", tiles)
            .grid([table.matrices * tiles * owners, 1], [32, 1, 1]);
        // It reads the sums too.
        call.traffic += touched.bytes();
        self.launch(call);
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    if let Some(&ArgExtreme { axis, largest, last, .. }) = op.downcast() {
        recipe.launch(recipe.down_columns("arg_extreme", axis).flag("largest", largest).flag("last", last));
    } else if let Some(&CumSum { axis, reverse, exclusive }) = op.downcast() {
        recipe.launch(recipe.down_columns("cumsum", axis).flag("reverse", reverse).flag("exclusive", exclusive));
    } else if let Some(scatter) = op.downcast::<ScatterAdd>() {
        recipe.scatter_add(scatter.gather);
    } else {
        recipe.gather(*op.downcast()?);
    }
    Some(())
}
