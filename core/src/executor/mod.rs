//! Runs programs. A program is compiled and planned once for each set of input shapes, and the result is cached.

mod binding;
mod crew;
mod parallel;
mod prepared;
mod sequential;

use std::sync::Arc;
use std::time::Instant;

pub use crew::Workers;
use polyreme_profiler::{Category, Label, LabelId, Recorder, Track};
pub(crate) use prepared::{Prepared, Preparer};
pub use sequential::evaluate;

use crate::device::Device;
use crate::ir::{Program, Value};
use crate::passes::{Passes, compile};
use crate::{Array, DType, Result, Scope, bail, ensure, error};
use binding::{Use, check_feeds, provide, uses};
use parallel::{Parallel, Planned};
use sequential::Interpreter;

/// How many compiled programs an executor keeps. The one used longest ago goes first.
const CACHED: usize = 16;

/// The most threads that an executor takes.
const MAX_THREADS: usize = 1024;

/// How an executor runs programs. Every choice gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Node by node on the calling thread, each into fresh memory: the reference.
    Sequential,
    /// As dependencies allow, on several threads, in planned memory.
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

/// Runs programs on one device.
pub struct Executor {
    device: Arc<dyn Device>,
    passes: Passes,
    parallel: Option<Parallel>,
    tracing: Option<Tracing>,
    /// The most recently used comes last.
    cache: Vec<Entry>,
    /// The inputs of the run under way.
    inputs: Vec<Option<Array>>,
}

struct Tracing {
    recorder: Recorder,
    /// One for each worker.
    tracks: Vec<Track>,
    waiting: LabelId,
}

struct Entry {
    source: u64,
    fetch: Vec<Value>,
    shapes: Vec<Option<(DType, Vec<usize>)>>,
    program: Program,
    variables: Vec<Use>,
    runner: Runner,
    fetched: Vec<Array>,
}

enum Runner {
    Sequential(Interpreter),
    Parallel(Planned),
}

impl Executor {
    /// An executor that records its kernels with `recorder`, if there is one.
    pub fn new(device: Arc<dyn Device>, engine: Engine, passes: Passes, recorder: Option<Recorder>) -> Result<Self> {
        let (threads, parallel) = match engine {
            Engine::Sequential => (1, None),
            Engine::Parallel { threads, grain } => {
                ensure!((1..=MAX_THREADS).contains(&threads), Setting, "use 1 to {MAX_THREADS} threads, not {threads}");
                (threads, Some(Parallel::new(threads, grain)?))
            }
        };
        let tracing = recorder.map(|recorder| Tracing {
            tracks: (0..threads).map(|worker| recorder.track(&Self::track_name(worker))).collect(),
            waiting: recorder.label(Label::new(Category::Reader, "wait for batch")),
            recorder,
        });
        Ok(Self { device, passes, parallel, tracing, cache: Vec::new(), inputs: Vec::new() })
    }

    /// The name of a worker's track. Worker 0 is the thread that calls [`Self::run`].
    pub fn track_name(worker: usize) -> String {
        format!("compute {worker}")
    }

    /// Runs what `fetch` needs of `program`, and all its writes. A feed that names a variable sets it first.
    ///
    /// After the first run with these shapes, a run on the parallel engine allocates nothing. An error from a kernel
    /// leaves the variables as far as they had been written.
    pub fn run(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<Outcome<'_>> {
        let ran = self
            .gather(program, scope, feeds)
            .and_then(|complete| complete.then(|| self.run_gathered(program, scope, feeds, fetch)).transpose());
        // A batch goes back to its reader only after this, or refilling it would copy it.
        self.inputs.clear();
        if ran?.is_none() {
            return Ok(Outcome::EndOfData);
        }
        for reader in program.inputs.iter().filter_map(|input| input.reader.as_deref()) {
            scope.reader(reader).expect("gathered from").release();
        }
        Ok(Outcome::Fetched(&self.cache.last().expect("just used").fetched))
    }

    /// Collects the inputs. False at the end of the data.
    fn gather(&mut self, program: &Program, scope: &mut Scope, feeds: &[(&str, &Array)]) -> Result<bool> {
        check_feeds(program, feeds)?;
        for input in &program.inputs {
            let Some(name) = &input.reader else {
                self.inputs.push(feeds.iter().find(|(name, _)| *name == input.name).map(|&(_, array)| array.clone()));
                continue;
            };
            let reader = scope.reader(name).ok_or_else(|| error!(Invalid, "the reader {name:?} was not started"))?;
            let started =
                self.tracing.as_ref().filter(|_| !reader.is_holding()).map(|tracing| (tracing, Instant::now()));
            let array = reader.field(&input.name)?;
            if let Some((tracing, start)) = started {
                tracing.tracks[0].record(tracing.waiting, start);
            }
            let Some(array) = array else { return Ok(false) };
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
        match self.cache.iter().rposition(|entry| entry.serves(program, &self.inputs, fetch)) {
            Some(index) => self.cache[index..].rotate_left(1),
            None => {
                let entry = self.prepare(program, fetch)?;
                self.cache.drain(..self.cache.len().saturating_sub(CACHED - 1));
                self.cache.push(entry);
            }
        }
        for &(name, array) in feeds.iter().filter(|(name, _)| program.variables.iter().any(|own| own.name == *name)) {
            scope.set(name, array.clone());
        }
        let Entry { program, variables, runner, fetched, .. } = self.cache.last_mut().expect("just put there");
        variables.iter().try_for_each(|used| provide(scope, program.variable(used.id), used.needs_value))?;
        let tracks = self.tracing.as_ref().map_or(&[][..], |tracing| &tracing.tracks);
        let run = Run { device: &*self.device, program, inputs: &self.inputs, variables, tracks };
        match (runner, &mut self.parallel) {
            (Runner::Sequential(interpreter), _) => interpreter.run(&run, scope).map(|values| *fetched = values),
            (Runner::Parallel(planned), parallel) => {
                parallel.as_mut().expect("planned for it").run(planned, &run, scope, fetched)
            }
        }
    }

    fn prepare(&self, source: &Program, fetch: &[Value]) -> Result<Entry> {
        let program = compile(source, &self.inputs, fetch, &*self.device, self.passes)?;
        let preparer =
            Preparer { device: &*self.device, recorder: self.tracing.as_ref().map(|tracing| &tracing.recorder) };
        let (runner, fetched) = match &self.parallel {
            None => (Runner::Sequential(Interpreter::new(&program, &preparer)?), Vec::new()),
            Some(parallel) => {
                let types = program.types_of(&program.main.results);
                let fetched =
                    types.iter().map(|ty| Array::zeros(ty.dtype, &ty.shape.sizes())).collect::<Result<_>>()?;
                (Runner::Parallel(parallel.plan(&program, &preparer)?), fetched)
            }
        };
        let shape = |input: &Option<Array>| input.as_ref().map(|array| (array.dtype(), array.shape().to_vec()));
        let shapes = self.inputs.iter().map(shape).collect();
        Ok(Entry {
            source: source.id,
            fetch: fetch.to_vec(),
            shapes,
            variables: uses(&program),
            program,
            runner,
            fetched,
        })
    }
}

/// What either engine needs for one run.
struct Run<'a> {
    device: &'a dyn Device,
    program: &'a Program,
    inputs: &'a [Option<Array>],
    variables: &'a [Use],
    tracks: &'a [Track],
}

impl Entry {
    fn serves(&self, program: &Program, inputs: &[Option<Array>], fetch: &[Value]) -> bool {
        let planned = self.shapes.iter().map(|shape| shape.as_ref().map(|(dtype, shape)| (*dtype, &shape[..])));
        let given = inputs.iter().map(|input| input.as_ref().map(|array| (array.dtype(), array.shape())));
        self.source == program.id && self.fetch == fetch && planned.eq(given)
    }
}
