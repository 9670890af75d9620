//! Recording: tensor ops add to a graph's main program, and variables add their first values to its start-up program.

mod program;
mod selection;
mod variable;

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use polyreme_core::ir::{Builder, Origin, Type, Value};
use polyreme_core::ops::Binary;
pub use program::Program;
pub(crate) use selection::Selection;
pub use variable::{Init, Variable};
pub(crate) use variable::{Role, Weight};

use crate::{Array, DType, Dim, Result, Tensor, Weights};

/// The variable that holds the seed and the number of runs so far, which together key all random draws.
const RANDOM: &str = "polyreme.random";

/// A program under construction. Clones record into the same program.
#[derive(Clone, Default)]
pub struct Graph(Arc<Mutex<State>>);

#[derive(Default)]
pub(crate) struct State {
    pub main: Builder,
    startup: Builder,
    /// First values that need no computing.
    given: HashMap<String, Array>,
    /// The model's variables, in the order of their first use.
    pub weights: Vec<Weight>,
    weight_numbers: HashMap<String, usize>,
    pub settings: Settings,
    random_key: Option<Value>,
    streams: u64,
    /// The layers that are recording, outermost first.
    layers: Vec<Origin>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub inference: bool,
    pub seed: u64,
    pub selection: Selection,
    /// Weights that replace the model's own first values.
    pub preset: Option<Weights>,
}

impl Graph {
    /// An empty graph, in training mode, with seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn with_settings(settings: Settings) -> Self {
        Self(Arc::new(Mutex::new(State { settings, ..State::default() })))
    }

    /// Sets the seed of the first weights and of dropout. Set it before either is recorded.
    pub fn seed(self, seed: u64) -> Self {
        self.state().settings.seed = seed;
        self
    }

    /// Sets whether dropout is active and batch norm uses the batch's statistics, for what is recorded from now on.
    pub fn training(self, training: bool) -> Self {
        self.state().settings.inference = !training;
        self
    }

    /// Whether the graph is in training mode.
    pub fn is_training(&self) -> bool {
        !self.state().settings.inference
    }

    /// Declares a tensor that each run is fed by name. An axis may be a number or a name, such as `"batch"`.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: &[Dim]) -> Result<Tensor> {
        self.record(|b| b.feed(name, Type::new(dtype, shape)))
    }

    /// A tensor that never changes.
    #[track_caller]
    pub fn constant(&self, array: Array) -> Tensor {
        self.record(|b| Ok(b.constant(array))).expect("a constant is always valid")
    }

    /// The program so far. The graph can go on recording, for another.
    pub fn finish(&self) -> Result<Program> {
        let state = self.state();
        let mut main = state.main.clone();
        if let Some(key) = state.random_key {
            main.origin = Origin::default();
            let (variable, step) =
                (main.variable(RANDOM, DType::I64, &[2])?, main.constant(Array::new(&[2], &[0i64, 1])?));
            let next = main.apply(Binary::Add, &[key, step])?;
            main.store(variable, next)?;
        }
        let (startup, main) = (state.startup.clone().finish(&[])?, main.finish(&[])?);
        Ok(Program { graph: self.clone(), startup, given: state.given.clone(), main })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        // A refused node changes nothing, so a graph is whole even after a panic.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, with the caller's line as the origin of new nodes.
    #[track_caller]
    pub(crate) fn open(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        state.main.origin =
            state.layers.last().cloned().unwrap_or(Origin { name: None, line: Some(Location::caller()) });
        state
    }

    /// Adds nodes to the main program, and wraps the value that they give.
    #[track_caller]
    pub(crate) fn record(&self, build: impl FnOnce(&mut Builder) -> Result<Value>) -> Result<Tensor> {
        let value = build(&mut self.open().main)?;
        Ok(self.tensor(value))
    }

    pub(crate) fn tensor(&self, value: Value) -> Tensor {
        Tensor::new(self.clone(), value)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Until the guard is dropped, errors and traces put new nodes down to this name and the caller's line.
    #[track_caller]
    pub(crate) fn layer(&self, name: &str) -> impl Drop + '_ {
        self.enter(Origin { name: Some(name.into()), line: Some(Location::caller()) })
    }

    /// Like [`Self::layer`], for nodes that no line of the user's made.
    pub(crate) fn section(&self, name: &str) -> impl Drop + '_ {
        self.enter(Origin { name: Some(name.into()), line: None })
    }

    fn enter(&self, origin: Origin) -> impl Drop + '_ {
        struct Guard<'a>(&'a Graph);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.state().layers.pop();
            }
        }
        self.state().layers.push(origin);
        Guard(self)
    }

    pub(crate) fn warn(&self, warning: String) {
        self.state().warnings.push(warning);
    }
}

impl State {
    /// The key of this run's random draws, and the first of `count` streams that nothing else draws from.
    pub fn random(&mut self, count: u64) -> Result<(Value, u64)> {
        let key = match self.random_key {
            Some(key) => key,
            None => {
                self.given.insert(RANDOM.to_owned(), Array::new(&[2], &[self.settings.seed as i64, 1])?);
                let variable = self.main.variable(RANDOM, DType::I64, &[2])?;
                *self.random_key.insert(self.main.load(variable)?)
            }
        };
        self.streams += count;
        Ok((key, self.streams - count))
    }
}
