//! Runs programs. A program is compiled and planned once for each set of input shapes, and the result is cached.

mod binding;
mod cache;
mod captures;
mod channels;
mod concurrent;
mod fibers;
mod frame;
mod parallel;
mod run;
mod sequential;
mod streamed;
mod tracing;
mod uploads;

use std::sync::Arc;

use polyreme_profiler::{Category, Recorder, Track};
use run::Run;

use crate::at_once::Surroundings;
pub use crate::cancel::Canceller;
use crate::communicator::Communicator;
use crate::compiler::{Compiled, Compiler};
pub use crate::crew::{Crew, SimulatedThreads, Workers};
use crate::device::Device;
use crate::ir::{Program, Purpose, Value};
use crate::prepared::{Prepared, Preparer};
use crate::store::Need;
use crate::{Array, Result, Scope, Store, bail, ensure, error};
use binding::{check_feeds, uses};
use cache::{Cache, Entry, Key, Runner, TensorBytes, Wanted};
use parallel::Parallel;
use sequential::Interpreter;
use streamed::{Issued, Streamed};
use tracing::Tracing;

/// The most threads that an executor takes.
pub const MAX_THREADS: usize = 1024;

/// How an executor runs programs. Every choice gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Node by node on the calling thread, each into fresh memory: the reference.
    Sequential,
    /// In planned memory: as dependencies allow on several threads, or in order on an accelerator's streams.
    Parallel {
        /// The number of threads, the caller's included.
        threads: usize,
        /// Instructions are handed to other threads only in runs that cost about this many nanoseconds.
        grain: u64,
    },
}

impl Engine {
    /// The parallel engine, with a grain at which a hand-off costs a few percent.
    pub fn parallel(threads: usize) -> Self {
        Self::Parallel { threads, grain: 20_000 }
    }
}

/// How a run ended.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome<'a> {
    /// The program ran, and these are the values that were asked for.
    Fetched(&'a [Array]),
    /// A reader had no batch left, so nothing ran and nothing changed.
    EndOfData,
}

impl<'a> Outcome<'a> {
    /// The fetched values, or an error at the end of the data.
    pub fn values(self) -> Result<&'a [Array]> {
        let Self::Fetched(values) = self else { bail!(Data, "the data has ended; reset the reader to go round again") };
        Ok(values)
    }
}

/// What an executor is made of.
pub struct Setup {
    /// What compiles its programs, and has its device.
    pub compiler: Compiler,
    /// How they are run.
    pub engine: Engine,
    /// Its way to the other places.
    pub communicator: Option<Arc<dyn Communicator>>,
    /// What records its kernels, and what the names of its tracks begin with.
    pub recorder: Option<(Recorder, String)>,
    /// What stops its runs, until that is cleared.
    pub canceller: Canceller,
}

impl Setup {
    /// One place by itself, which records nothing.
    pub fn new(device: Arc<dyn Device>, engine: Engine) -> Self {
        let compiler = Compiler::new(device);
        Self { compiler, engine, communicator: None, recorder: None, canceller: Canceller::default() }
    }
}

/// Runs programs on one place.
pub struct Executor {
    setup: Setup,
    parallel: Option<Parallel>,
    streamed: Option<Streamed>,
    tracing: Option<Tracing>,
    cache: Cache,
    /// The inputs of the run under way.
    inputs: Vec<Option<Array>>,
    /// The branches that it is known to take, where their types differ.
    branches: Vec<bool>,
    /// The rows of the batch of which its readers have given it a share.
    rows: Option<usize>,
}

impl Executor {
    /// Starts its threads.
    pub fn new(mut setup: Setup) -> Result<Self> {
        if setup.engine == Engine::Sequential {
            setup.compiler.passes.skip_exact_ones();
        }
        let accelerator = setup.compiler.device.accelerator();
        let mut workers = 1;
        let mut parallel = None;
        if let Engine::Parallel { threads, grain } = setup.engine
            && accelerator.is_none()
        {
            ensure!((1..=MAX_THREADS).contains(&threads), Setting, "use 1 to {MAX_THREADS} threads, not {threads}");
            workers = threads;
            parallel = Some(Parallel::new(threads, grain)?);
        }

        let tracing = match &setup.recorder {
            Some((recorder, prefix)) => Some(Tracing::new(recorder, prefix, workers, accelerator)?),
            None => None,
        };
        let is_streamed = setup.engine != Engine::Sequential && accelerator.is_some();
        let streamed = is_streamed.then(|| Streamed::new(tracing.as_ref()));
        Ok(Self {
            setup,
            parallel,
            streamed,
            tracing,
            cache: Cache::default(),
            inputs: Vec::new(),
            branches: Vec::new(),
            rows: None,
        })
    }

    /// The track of the thread that calls [`Self::run`].
    pub fn track(&self) -> Option<&Track> {
        self.tracing.as_ref().map(|tracing| &tracing.tracks[0])
    }

    /// What compiles its programs.
    pub fn compiler(&self) -> &Compiler {
        &self.setup.compiler
    }

    /// What the last run has fetched.
    pub fn fetched(&self) -> &[Array] {
        self.cache.last().map_or(&[], |entry| &entry.fetched)
    }

    /// Runs what `fetch` needs of `program`, and all its writes. A feed that names a variable sets it first.
    ///
    /// After the first run with these shapes, a run on the parallel engine allocates nothing but for fibers.
    /// An error from a kernel leaves the variables as far as they had been written.
    pub fn run(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<Outcome<'_>> {
        if !self.run_on_batch(program, scope, feeds, fetch)? {
            return Ok(Outcome::EndOfData);
        }
        scope.release_batches(program);
        Ok(Outcome::Fetched(self.fetched()))
    }

    /// The same, but the readers keep their batches. False at the end of the data.
    pub fn run_on_batch(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<bool> {
        self.with_inputs(program, scope, feeds, |own, scope| own.run_gathered(program, scope, feeds, fetch))
    }

    /// Compiles and plans what [`Self::run_on_batch`] would run first. False at the end of the data.
    pub fn plan(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<bool> {
        self.with_inputs(program, scope, feeds, |own, _| own.select(program, fetch))
    }

    /// Does `work` with the inputs gathered, and no branch known. False at the end of the data.
    fn with_inputs(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        work: impl FnOnce(&mut Self, &mut Scope) -> Result<()>,
    ) -> Result<bool> {
        self.branches.clear();
        let outcome = match self.gather(program, scope, feeds) {
            Ok(true) => work(self, scope).map(|()| true),
            ended_or_failed => ended_or_failed,
        };
        // A batch goes back to its reader only after this, or refilling it would copy it.
        self.inputs.clear();
        outcome
    }

    /// Collects the inputs. False at the end of the data.
    fn gather(&mut self, program: &Program, scope: &mut Scope, feeds: &[(&str, &Array)]) -> Result<bool> {
        self.setup.canceller.check()?;
        self.rows = None;
        check_feeds(program, feeds)?;
        for input in &program.inputs {
            let Some(name) = &input.reader else {
                self.inputs.push(feeds.iter().find(|(name, _)| *name == input.name).map(|&(_, array)| array.clone()));
                continue;
            };
            let reader = scope
                .reader(name)
                .ok_or_else(|| error!(Invalid, "the program reads from {name}, which was not started in this scope"))?;
            let Some((array, rows)) = reader.field(&input.name, &self.setup.canceller)? else { return Ok(false) };
            let first = *self.rows.get_or_insert(rows);
            ensure!(first == rows, Invalid, "one loader gives a batch of {first} samples, and another one of {rows}");
            self.inputs.push(Some(array.clone()));
        }
        Ok(true)
    }

    fn run_gathered(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<()> {
        loop {
            self.select(program, fetch)?;
            for &(name, array) in feeds {
                if program.variables.iter().any(|variable| variable.name == name) {
                    scope.variables.set(name, array.clone());
                }
            }

            let entry = self.cache.last_mut();
            if !entry.is_predicate {
                return self.run_selected(scope);
            }
            // What a predicate program writes is written again by the whole program.
            if entry.variables.iter().any(|used| used.written) {
                self.run_selected(&mut scope.snapshot()?)?;
            } else {
                self.run_selected(scope)?;
            }
            let is_taken = self.fetched()[0].item()? != 0.0;
            self.branches.push(is_taken);
        }
    }

    /// Brings the selected program's variables to where its kernels read them.
    fn provide_variables(&mut self, store: &mut Store) -> Result<()> {
        let Entry { program, variables: uses, .. } = self.cache.last_mut();
        for variable in program.variables.iter().filter(|variable| variable.elsewhere) {
            store.remove(&variable.name);
        }
        if let Some(parallel) = &self.parallel {
            let written = uses.iter().filter(|used| used.written).map(|used| program.variable(used.id));
            store.make_written(written, &parallel.crew)?;
        }

        let Compiler { device, host, .. } = &self.setup.compiler;
        let streamed_on = self.streamed.as_ref().map(|_| device);
        for used in uses.iter() {
            let variable = program.variable(used.id);
            let need = Need { variable, needs_value: used.needs_value, is_written: used.written };
            store.provide(need, &**host, streamed_on)?;
        }
        Ok(())
    }

    fn run_selected(&mut self, scope: &mut Scope) -> Result<()> {
        if let Some(tracing) = &self.tracing {
            tracing.count_memory(self.cache.last_mut().tensor_bytes);
        }
        self.provide_variables(&mut scope.variables)?;

        let Entry { program, variables, runner, fetched, .. } = self.cache.last_mut();
        let run = Run {
            device: &self.setup.compiler.device,
            accelerator: self.setup.compiler.device.accelerator(),
            communicator: self.setup.communicator.as_deref(),
            program,
            inputs: &self.inputs,
            variables,
            tracks: self.tracing.as_ref().map_or(&[][..], |tracing| &tracing.tracks),
            stall: self.tracing.as_ref().map(|tracing| tracing.stall),
            canceller: &self.setup.canceller,
        };

        // A transfer that is abandoned may still touch its memory, so that is never freed.
        match runner {
            Runner::Sequential(interpreter) => {
                *fetched = interpreter.run(&run, &mut scope.variables)?;
                Ok(())
            }
            Runner::Streamed(issued) => {
                let streamed = self.streamed.as_mut().expect("planned for it");
                let ran = streamed.run(issued, &run, scope, fetched);
                if ran.is_err() && run.abandon() {
                    self.cache.leak_last();
                }
                ran
            }
            Runner::Parallel(planned) => {
                let parallel = self.parallel.as_mut().expect("planned for it");
                let ran = parallel.run(planned, &run, &mut scope.variables, fetched);
                if ran.is_err() && run.abandon() {
                    scope.variables.leak();
                    std::mem::forget(self.inputs.clone());
                    std::mem::forget(program.clone());
                    parallel.leak_arena()?;
                }
                ran
            }
        }
    }

    /// Makes the plan for the gathered inputs the cache's last.
    fn select(&mut self, program: &Program, fetch: &[Value]) -> Result<()> {
        loop {
            // Preparing a kernel may itself withdraw others.
            self.cache.keep_revision(self.setup.compiler.device.revision());
            let wanted = Wanted { program, fetch, inputs: &self.inputs, rows: self.rows, branches: &self.branches };
            if self.cache.select(wanted) {
                return Ok(());
            }
            let key = Key::new(wanted);
            let track = self.track().cloned();
            let entry = Track::time(track.as_ref(), Category::Host, "compile", || self.prepare(program, key))?;
            self.cache.push(entry);
        }
    }

    fn prepare(&mut self, source: &Program, key: Key) -> Result<Entry> {
        let Setup { compiler, communicator, recorder, .. } = &mut self.setup;
        let Compiled { program, is_predicate, .. } = compiler.compile(key.request(source))?;
        let preparer = Preparer {
            device: &*compiler.device,
            recorder: recorder.as_ref().map(|(recorder, _)| recorder),
            communicator: communicator.as_deref(),
        };
        let runner = match (&self.parallel, &self.streamed) {
            (Some(parallel), _) => Runner::Parallel(parallel.plan(&program, &preparer)?),
            (_, Some(_)) => Runner::Streamed(Issued::new(&program, &preparer)?),
            _ => Runner::Sequential(Interpreter::new(&program, &preparer)?),
        };
        let fetched = program
            .types_of(&program.main.results)
            .iter()
            .map(|ty| Array::zeros(ty.dtype, &ty.shape.sizes()))
            .collect::<Result<_>>()?;
        let arena = runner.plan().map_or(0, |plan| plan.main.arena_bytes);
        let variables = uses(&program);
        let mut tensor_bytes = TensorBytes { arena, ..TensorBytes::default() };
        for variable in variables.iter().map(|used| program.variable(used.id)) {
            if variable.purpose == Purpose::State {
                tensor_bytes.optimizer_state += variable.ty.bytes();
            } else {
                tensor_bytes.weights += variable.ty.bytes();
            }
        }
        Ok(Entry { key, is_predicate, program, variables, tensor_bytes, runner, fetched })
    }
}
