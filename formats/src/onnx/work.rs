//! Bounds the work that a file can ask for. A few hundred bytes of nested loops could otherwise take years.
//!
//! Each limit lies far above what exported models need. Once one is passed the import stays refused, so that nothing
//! goes on to try another way.

use std::cell::{Cell, OnceCell};

use polyreme_core::ir::Value;
use polyreme_core::{Error, ErrorKind, Result};

/// The most nodes that a model may have once its loops are unrolled. A sequence counts with its elements.
const MAX_NODES: usize = 1 << 20;

/// The most values that the ops which stand for those nodes may give.
const MAX_VALUES: usize = 1 << 22;

/// The most trips that all loops together may be certain to make in one run.
const MAX_TRIPS: f64 = 1e7;

/// The most elements that are computed from constants in order to find shapes.
const MAX_ELEMENTS: usize = 1 << 27;

/// What one import has spent.
#[derive(Default)]
pub(super) struct Work {
    nodes: Cell<usize>,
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
        self.require(self.nodes.get().saturating_add(count) <= MAX_NODES, || {
            format!("with its loops and sequences unrolled, the model has more than the limit of {MAX_NODES} nodes")
        })
    }

    /// Values are numbered as they are made, so the latest tells the program's size.
    pub fn check_latest(&self, value: Value) -> Result<()> {
        self.require(value.index() <= MAX_VALUES, || format!("the model needs more than the limit of {MAX_VALUES} ops"))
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
