//! Bounds the work that a file can ask for. A few hundred bytes of nested loops could otherwise take years.
//!
//! Each limit lies far above what exported models need. Once one is passed the import stays refused, so that nothing
//! goes on to try another way.

use std::cell::{Cell, OnceCell};

use polyreme_core::ir::{Builder, Value};
use polyreme_core::{Error, ErrorKind, Result};

/// The most nodes that a model may have once its loops are unrolled. A sequence counts with its elements.
const MAX_NODES: usize = 1 << 20;

/// The most values that the ops which stand for those nodes may give.
const MAX_VALUES: usize = 1 << 22;

/// The most trips that all loops together may be certain to make in one run.
const MAX_TRIPS: f64 = 1e7;

/// The most elements that are computed from constants in order to find shapes.
const MAX_ELEMENTS: usize = 1 << 27;

/// The most axes of a tensor.
const MAX_RANK: usize = 64;

/// The longest axis. Whether a tensor fits into memory is the planner's to say, since some are never made.
const MAX_AXIS: usize = 1 << 32;

/// What one import has spent.
#[derive(Default)]
pub(super) struct Work {
    nodes: Cell<usize>,
    /// How many copies of the present node the loops around it are certain to make, if there are any.
    copies: Cell<Option<usize>>,
    trips: Cell<f64>,
    elements: Cell<usize>,
    refusal: OnceCell<Error>,
}

impl Work {
    pub fn nodes(&self) -> usize {
        self.nodes.get()
    }

    pub fn add_nodes(&self, count: usize) -> Result<()> {
        self.expect_nodes(count)?;
        self.nodes.set(self.nodes.get() + count);
        Ok(())
    }

    /// Refuses at once what is sure to be refused later.
    pub fn expect_nodes(&self, count: usize) -> Result<()> {
        self.require(self.nodes.get().saturating_add(count) <= MAX_NODES, too_many_nodes)
    }

    /// Imports the body of a loop at least `trips` times, and so each loop inside it that much more often.
    pub fn unrolling(&self, trips: usize, all_trips: impl FnOnce() -> Result<()>) -> Result<()> {
        let outer = self.copies.get();
        let copies = outer.unwrap_or(1).saturating_mul(trips);
        self.require(copies <= MAX_NODES, too_many_nodes)?;
        self.copies.set(Some(copies));
        let imported = all_trips();
        self.copies.set(outer);
        imported
    }

    /// Checks what a node has given.
    pub fn check_output(&self, b: &Builder, value: Value) -> Result<()> {
        // Values are numbered as they are made, so the latest tells the program's size.
        self.require(value.index() <= MAX_VALUES, || {
            format!("the model needs more than the limit of {MAX_VALUES} ops")
        })?;
        let shape = &b.ty(value).shape;
        let rank = shape.len();
        self.require(rank <= MAX_RANK, || format!("it gives a tensor of {rank} axes, and the limit is {MAX_RANK}"))?;
        let longest = shape.iter().filter_map(|dim| dim.fixed()).max().unwrap_or(0);
        self.require(longest <= MAX_AXIS, || format!("it gives an axis of {longest}, and the limit is {MAX_AXIS}"))
    }

    /// Imports, once, the body of a loop that is certain to run it `trips` times.
    pub fn repeating<T>(&self, trips: f64, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.trips.replace(0.0);
        let imported = body();
        let inner = self.trips.replace(before);
        let imported = imported?;

        let own = trips * (1.0 + inner);
        self.expect_trips(own)?;
        self.trips.set(before + own);
        Ok(imported)
    }

    pub fn expect_trips(&self, trips: f64) -> Result<()> {
        self.require(trips.is_finite(), || "the loop never ends: it has no trip count, and always goes on".to_owned())?;
        self.require(self.trips.get() + trips <= MAX_TRIPS, || {
            format!("the model's loops make more than the limit of {MAX_TRIPS} trips in all")
        })
    }

    pub fn add_elements(&self, count: usize) -> Result<()> {
        self.elements.set(self.elements.get().saturating_add(count));
        self.require(self.elements.get() <= MAX_ELEMENTS, || {
            format!("its shapes follow from constant tensors of more than the limit of {MAX_ELEMENTS} elements in all")
        })
    }

    fn require(&self, holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
        if !holds {
            self.refusal.get_or_init(|| Error::new(ErrorKind::Data, otherwise()));
        }
        self.refusal.get().cloned().map_or(Ok(()), Err)
    }
}

fn too_many_nodes() -> String {
    format!("with its loops and sequences unrolled, the model has more than the limit of {MAX_NODES} nodes")
}
