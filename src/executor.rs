//! Runs finished programs.

use std::collections::HashSet;

use polyreme_core::error;
use polyreme_core::ir::Value;

use polyreme_distributed::{Holdings, Job, Team};
use polyreme_profiler::Track;

use crate::{Array, Layout, Outcome, Program, Result, Scope, Tensor, Weights};

/// Stops an executor's run, from any thread. Clones stop the same executor.
#[derive(Clone, Debug)]
pub struct Canceller(polyreme_core::executor::Canceller);

impl Canceller {
    /// Makes the run under way, or else the next, fail with an error of kind `Cancelled`.
    ///
    /// A run stops between two trips of a loop, or while it waits for a channel or a loader, never within a kernel.
    /// Variables stay as far as they had been written. Later runs are not affected.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

/// Runs programs. Each is planned when it first meets a set of input shapes; after that, a run allocates nothing,
/// unless it has `go` blocks or channels.
///
/// On several places or ranks, each takes its rows of every input that has an axis called `"batch"`, so every rank is
/// fed the whole batch. What is fetched is what one device would give.
///
/// ```
/// use polyreme::{Array, DType, Executor, Graph, Init, Layout};
///
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, &["batch".into(), 2.into()])?;
/// let y = (x * graph.parameter("scale", &[2], Init::Constant(3.0))?)?;
/// let program = graph.finish()?;
///
/// let mut executor = Executor::new(&Layout::new())?;
/// let mut scope = executor.start(&program)?;
/// let feed = Array::new(&[1, 2], &[1f32, 2.0])?;
/// let fetched = executor.run(&program, &mut scope, &[("x", &feed)], &[&y])?.values()?;
/// assert_eq!(fetched[0].as_slice::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), polyreme::Error>(())
/// ```
pub struct Executor {
    pub(crate) team: Team,
    /// Kept so that a run need not allocate it.
    fetch: Vec<Value>,
}

impl Executor {
    /// An executor with threads of its own.
    pub fn new(layout: &Layout) -> Result<Self> {
        layout.job()?.settle(Self::unsettled(layout))
    }

    pub(crate) fn unsettled(layout: &Layout) -> Result<Self> {
        Ok(Self { team: layout.team()?, fetch: Vec::new() })
    }

    pub(crate) fn job(&self) -> &'static Job {
        self.team.job()
    }

    /// That of this thread, if it is traced.
    pub(crate) fn track(&self) -> Option<&Track> {
        self.team.tracks().first()
    }

    /// What it has had to warn of since the last call, such as an op that a GPU has left to the CPU.
    pub fn take_warnings(&self) -> Vec<String> {
        [self.team.take_warnings(), polyreme_formats::file::take_warnings()].concat()
    }

    /// What stops its runs from another thread.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.team.canceller())
    }

    /// A scope in which each variable has the first value that the start-up program gives it. That takes memory only on
    /// the places that come to use it.
    pub fn start(&mut self, program: &Program) -> Result<Scope> {
        let mut scope = Scope::new();
        scope.admit(program, &self.team)?;
        scope.tracks = self.team.tracks().to_vec();
        Ok(scope)
    }

    /// All variables of a scope, whole, also those that the ranks have shared out. All ranks must call it together.
    pub fn variables(&self, scope: &Scope) -> Result<Weights> {
        self.gather(scope, |_| true)
    }

    /// The same, for only the model's weights and statistics, which is what is saved of it.
    pub fn weights(&self, program: &Program, scope: &Scope) -> Result<Weights> {
        let names: HashSet<String> =
            program.graph.declared().into_iter().map(|mut weight| weight.names.swap_remove(0)).collect();
        self.gather(scope, |name| names.contains(name))
    }

    pub(crate) fn gather(&self, scope: &Scope, wanted: impl Fn(&str) -> bool) -> Result<Weights> {
        let gather =
            |holdings: Holdings| holdings.types().map(|(name, _)| Ok((name, holdings.everywhere(name)?))).collect();
        self.job().settle(Holdings::new(self.job(), &scope.places, wanted).and_then(gather))
    }

    /// Runs what `fetch` needs of the main program, and all its writes. A feed that names a variable sets it first.
    /// Variables that the scope lacks start from their first values.
    pub fn run(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[&Tensor],
    ) -> Result<Outcome<'_>> {
        let job = self.job();
        let track = self.track().cloned();
        if let Some(track) = &track {
            track.begin_step(None);
        }
        let outcome = job.settle(self.run_unsettled(program, scope, feeds, fetch))?;
        if let Some(track) = &track {
            track.end_step(outcome != Outcome::EndOfData);
        }
        Ok(outcome)
    }

    /// The same, for a caller that marks its own steps, and has more to do about an error before it ends the job.
    pub(crate) fn run_unsettled(
        &mut self,
        program: &Program,
        scope: &mut Scope,
        feeds: &[(&str, &Array)],
        fetch: &[&Tensor],
    ) -> Result<Outcome<'_>> {
        scope.admit(program, &self.team)?;
        self.fetch.clear();
        for tensor in fetch {
            let missing = || {
                error!(
                    Invalid,
                    "cannot fetch {tensor:?}: it is eager or of another graph, or was made after the program was \
                     finished"
                )
            };
            self.fetch.push(program.value(tensor).ok_or_else(missing)?);
        }
        self.team.run(&program.main, &mut scope.places, feeds, &self.fetch)
    }
}
