//! Recording: tensor ops add to a graph's main program, and variables add their first values to its start-up program.

mod adapt;
mod program;
mod random;
mod readings;
mod selection;
mod source;
mod variable;

use std::collections::HashMap;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use adapt::LinearLayer;
use polyreme_core::eager::Eager;
use polyreme_core::ensure;
use polyreme_core::ir::{Builder, Origin, Type, Value, VariableId};
pub use program::Program;
pub(crate) use random::RUNS;
use readings::Readings;
pub(crate) use selection::Selection;
pub(crate) use source::Source;
use variable::Declared;
pub(crate) use variable::{AVERAGE, Role, Weight};
pub use variable::{Init, Variable};

use crate::host::cpu;
use crate::lora::Adapters;
use crate::preset::Preset;
use crate::tensor::Content;
use crate::{Array, DType, Dim, Result, Tensor, Weights};

/// A program under construction; or, made by [`Graph::eager`], the home of weights whose ops run at once.
/// Clones are the same graph.
#[derive(Clone)]
pub struct Graph {
    mode: Mode,
    state: Arc<Mutex<State>>,
}

/// An op on tensors of several graphs belongs to the one whose mode comes last here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    /// That of a tensor made from an array. It holds nothing.
    Bare,
    Eager,
    Recording,
}

#[derive(Default)]
pub(crate) struct State {
    /// In an eager graph, it only declares the variables.
    pub main: Builder,
    startup: Builder,
    /// First values that need no computing.
    given: HashMap<String, polyreme_core::Deferred>,
    /// What the variables of an eager graph hold.
    contents: HashMap<VariableId, Eager>,
    weights: Vec<Declared>,
    weight_numbers: HashMap<String, usize>,
    pub linear_layers: Vec<LinearLayer>,
    /// What the weights that are being declared start as.
    source: Option<Source>,
    pub settings: Settings,
    random_key: Option<Value>,
    streams: u64,
    pub readings: Readings,
    /// Whether it only lends its methods to a custom op's gradient rule, in a program that is being compiled.
    pub is_gradient_rule: bool,
    /// The place of what is being recorded.
    pub place: Option<usize>,
    /// The layers that are recording, outermost first.
    layers: Vec<Origin>,
    pub warnings: Vec<String>,
    /// Why an imported model mixes the rows of a batch.
    pub mixing: Option<String>,
    /// How the model has got the numbers of its one input.
    pub scale: Option<polyreme_formats::Scale>,
}

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub inference: bool,
    pub seed: u64,
    pub selection: Selection,
    /// Weights that replace the model's own first values.
    pub preset: Option<Preset>,
    pub adapters: Option<Arc<Adapters>>,
    /// The weights whose moving averages are read in their stead, with their types.
    pub averaged: HashMap<String, DType>,
}

impl Default for Graph {
    fn default() -> Self {
        Self::with_settings(Settings::default())
    }
}

impl Graph {
    /// An empty program, in training mode, with seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// A graph that records nothing. Layers keep their weights in it, and an optimizer updates them at once:
    ///
    /// ```
    /// use polyreme::{Array, Graph, nn::Linear, optim::Optimizer};
    ///
    /// let x = Graph::eager().constant(Array::new(&[1, 2], &[1f32, 2.0])?);
    /// for _ in 0..50 {
    ///     let error = (Linear::new("line", 1).forward(&x)? - 3)?;
    ///     Optimizer::sgd(0.05).minimize(&error.pow(2)?.mean_all()?)?;
    /// }
    /// assert!((Linear::new("line", 1).forward(&x)?.item()? - 3.0).abs() < 1e-4);
    /// # Ok::<(), polyreme::Error>(())
    /// ```
    pub fn eager() -> Self {
        Self { mode: Mode::Eager, state: Arc::default() }
    }

    pub(crate) fn bare() -> Self {
        Self { mode: Mode::Bare, state: Arc::default() }
    }

    pub(crate) fn with_settings(settings: Settings) -> Self {
        Self { mode: Mode::Recording, state: Arc::new(Mutex::new(State { settings, ..State::default() })) }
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

    /// Starts each weight that is asked for from now on as the one of its name here, which must exist.
    pub fn with_weights(self, weights: Weights) -> Self {
        self.state().settings.preset = Some(Preset::from(&weights));
        self
    }

    /// Whether the graph is in training mode.
    pub fn is_training(&self) -> bool {
        !self.state().settings.inference
    }

    /// Declares a tensor that each run is fed by name. An axis may be a number or a name, such as `"batch"`.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: &[Dim]) -> Result<Tensor> {
        self.check_recording("an input")?;
        self.check_outside_rule("an input")?;
        self.record(|b| b.feed(name, Type::new(dtype, shape)))
    }

    /// A tensor that never changes.
    #[track_caller]
    pub fn constant(&self, array: Array) -> Tensor {
        match self.mode {
            Mode::Recording => Tensor::new(self.clone(), Content::Traced(self.open().main.constant(array))),
            _ => self.wrap(Eager::new(array, false)),
        }
    }

    /// Puts the ops that `record` adds, their gradients, and the variables that they are first to use, on one of a
    /// replica's places. Other ops follow their neighbours.
    ///
    /// A replica has as many places as the layout has [`stages`](crate::Layout::stages), and `place` counts round them
    /// from 0. A `cond` or a loop runs whole on one place, and so do all channels.
    pub fn on_place<T>(&self, place: usize, record: impl FnOnce() -> T) -> T {
        let outer = self.state().place.replace(place);
        let result = record();
        self.state().place = outer;
        result
    }

    /// The program so far. The graph can go on recording, for another.
    pub fn finish(&self) -> Result<Program> {
        static PROGRAMS: AtomicU64 = AtomicU64::new(0);
        self.check_recording("a program")?;
        self.check_outside_rule("a program of its own")?;
        let state = self.state();
        let mut main = state.main.clone();
        state.random_key.map_or(Ok(()), |key| random::advance(&mut main, key))?;
        let startup = state.startup.clone().finish(&[])?;
        let main = main.finish(&[])?;
        let number = PROGRAMS.fetch_add(1, Ordering::Relaxed);
        Ok(Program { number, graph: self.clone(), startup, given: state.given.clone(), main })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        // A refused node changes nothing, so a graph is whole even after a panic.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, with the caller's line as the origin of new nodes.
    #[track_caller]
    pub(crate) fn open(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        let origin =
            state.layers.last().cloned().unwrap_or(Origin { line: Some(Location::caller()), ..Origin::default() });
        state.main.origin = origin;
        state.main.place = state.place;
        state
    }

    /// Where a new node would be from.
    #[track_caller]
    pub(crate) fn origin(&self) -> Origin {
        self.open().main.origin.clone()
    }

    pub(crate) fn mode(&self) -> Mode {
        self.mode
    }

    #[track_caller]
    pub(crate) fn check_recording(&self, what: &str) -> Result<Origin> {
        ensure!(
            self.mode == Mode::Recording,
            Invalid,
            "{what}{} needs a graph that records, as Graph::new() does",
            self.origin()
        );
        Ok(self.origin())
    }

    /// A program's inputs, variables and effects are settled before its gradient is taken, so a rule can add none.
    #[track_caller]
    pub(crate) fn check_outside_rule(&self, what: &str) -> Result<()> {
        let is_gradient_rule = self.state().is_gradient_rule;
        ensure!(
            !is_gradient_rule,
            Invalid,
            "a gradient rule cannot have {what}{}; compute from the op's inputs, outputs and gradients, and from \
             constants",
            self.origin()
        );
        Ok(())
    }

    /// Records, or runs, the nodes that `build` adds for `inputs`.
    #[track_caller]
    pub(crate) fn apply(
        &self,
        inputs: &[&Tensor],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Tensor>> {
        let origin = self.origin();
        if self.mode == Mode::Recording {
            let values: Vec<Value> = inputs.iter().map(|input| input.value_in(self)).collect::<Result<_>>()?;
            return Ok(self.traced(build(&mut self.state().main, &values)?));
        }
        let inputs: Vec<&Eager> = inputs.iter().map(|input| input.eager()).collect::<Result<_>>()?;
        Ok(Eager::apply(&*cpu()?, origin, &inputs, build)?.into_iter().map(|eager| self.wrap(eager)).collect())
    }

    #[track_caller]
    fn record(&self, build: impl FnOnce(&mut Builder) -> Result<Value>) -> Result<Tensor> {
        Ok(self.apply(&[], |b, _| Ok(vec![build(b)?]))?.remove(0))
    }

    pub(crate) fn traced(&self, values: Vec<Value>) -> Vec<Tensor> {
        values.into_iter().map(|value| Tensor::new(self.clone(), Content::Traced(value))).collect()
    }

    pub(crate) fn wrap(&self, eager: Eager) -> Tensor {
        Tensor::new(self.clone(), Content::Eager(eager))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    /// Until the guard is dropped, errors and traces put new nodes down to this name and the caller's line.
    #[track_caller]
    pub(crate) fn layer(&self, name: &str) -> impl Drop + '_ {
        self.enter(Origin { name: Some(name.into()), line: Some(Location::caller()) })
    }

    /// Like [`Self::layer`], for nodes that no line of the user's made.
    pub(crate) fn section(&self, name: &str) -> impl Drop + '_ {
        self.enter(Origin { name: Some(name.into()), ..Origin::default() })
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

    /// For when nothing more is recorded, and a scope has the variables.
    pub(crate) fn forget_first_values(&self) {
        let mut state = self.state();
        (state.given, state.settings.preset) = Default::default();
    }

    /// Keeps a warning for the user, unless it has that one already.
    pub(crate) fn warn(&self, warning: String) {
        let warnings = &mut self.state().warnings;
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
}
