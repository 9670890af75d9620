//! Runs programs. A program is compiled and planned once for each set of input shapes, and the result is cached.

mod at_once;
mod binding;
mod cancel;
mod channels;
mod concurrent;
mod crew;
mod fibers;
mod frame;
mod parallel;
mod prepared;
mod sequential;

use std::sync::Arc;
use std::time::Instant;

pub use at_once::evaluate;
pub(crate) use at_once::evaluate_on_all_cores;
pub use cancel::Canceller;
pub use crew::Workers;
use polyreme_profiler::{Category, Label, LabelId, Recorder, Track};
pub(crate) use prepared::{Prepared, Preparer};

use crate::device::Device;
use crate::ir::{Program, Value};
use crate::passes::{Compiled, Passes, compile};
use crate::{Array, DType, ErrorKind, Result, Scope, bail, ensure, error};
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
    /// The branches that it is known to take, where their types differ.
    decisions: Vec<bool>,
    canceller: Canceller,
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
    decisions: Vec<bool>,
    /// Whether it only gives the next decision.
    is_question: bool,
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
        Ok(Self {
            device,
            passes,
            parallel,
            tracing,
            cache: Vec::new(),
            inputs: Vec::new(),
            decisions: Vec::new(),
            canceller: Canceller::default(),
        })
    }

    /// What stops its runs.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// The name of a worker's track. Worker 0 is the thread that calls [`Self::run`].
    pub fn track_name(worker: usize) -> String {
        format!("compute {worker}")
    }

    /// Runs what `fetch` needs of `program`, and all its writes. A feed that names a variable sets it first.
    ///
    /// After the first run with these shapes, a run on the parallel engine allocates nothing but for fibers.
    /// An error from a kernel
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
        if ran.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            self.canceller.clear();
        }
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
        self.canceller.check()?;
        check_feeds(program, feeds)?;
        for input in &program.inputs {
            let Some(name) = &input.reader else {
                self.inputs.push(feeds.iter().find(|(name, _)| *name == input.name).map(|&(_, array)| array.clone()));
                continue;
            };
            let reader = scope
                .reader(name)
                .ok_or_else(|| error!(Invalid, "the program reads from {name}, which was not started in this scope"))?;
            let started =
                self.tracing.as_ref().filter(|_| !reader.is_holding()).map(|tracing| (tracing, Instant::now()));
            let array = reader.field(&input.name, &self.canceller)?;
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
        self.decisions.clear();
        loop {
            match self
                .cache
                .iter()
                .rposition(|entry| entry.serves(program, &self.inputs, fetch) && entry.decisions == self.decisions)
            {
                Some(index) => self.cache[index..].rotate_left(1),
                None => {
                    let entry = self.prepare(program, fetch)?;
                    self.cache.drain(..self.cache.len().saturating_sub(CACHED - 1));
                    self.cache.push(entry);
                }
            }
            for &(name, array) in feeds.iter().filter(|(name, _)| program.variables.iter().any(|own| own.name == *name))
            {
                scope.set(name, array.clone());
            }
            let Entry { program, variables: uses, runner, fetched, is_question, .. } =
                self.cache.last_mut().expect("just put there");
            // What a question writes is written again by the whole program.
            let mut copy = (*is_question && uses.iter().any(|used| used.written)).then(|| scope.variables.clone());
            let variables = copy.as_mut().unwrap_or(&mut scope.variables);
            uses.iter().try_for_each(|used| provide(variables, program.variable(used.id), used.needs_value))?;
            let tracks = self.tracing.as_ref().map_or(&[][..], |tracing| &tracing.tracks);
            let run = Run {
                device: &*self.device,
                program,
                inputs: &self.inputs,
                variables: uses,
                tracks,
                canceller: &self.canceller,
            };
            match (runner, &mut self.parallel) {
                (Runner::Sequential(interpreter), _) => *fetched = interpreter.run(&run, variables)?,
                (Runner::Parallel(planned), parallel) => {
                    parallel.as_mut().expect("planned for it").run(planned, &run, variables, fetched)?
                }
            }
            if !*is_question {
                return Ok(());
            }
            self.decisions.push(fetched[0].item()? != 0.0);
        }
    }

    fn prepare(&self, source: &Program, fetch: &[Value]) -> Result<Entry> {
        let (program, is_question) =
            match compile(source, &self.inputs, fetch, &self.decisions, &*self.device, self.passes)? {
                Compiled::Whole(program) => (program, false),
                Compiled::Question(program) => (program, true),
            };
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
            decisions: self.decisions.clone(),
            is_question,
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
    canceller: &'a Canceller,
}

impl Entry {
    fn serves(&self, program: &Program, inputs: &[Option<Array>], fetch: &[Value]) -> bool {
        let planned = self.shapes.iter().map(|shape| shape.as_ref().map(|(dtype, shape)| (*dtype, &shape[..])));
        let given = inputs.iter().map(|input| input.as_ref().map(|array| (array.dtype(), array.shape())));
        self.source == program.id && self.fetch == fetch && planned.eq(given)
    }
}
