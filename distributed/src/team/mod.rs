//! The places of one process, each with an executor and a thread to lead it.

mod directory;
mod start;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use polyreme_core::communicator::Communicator;
use polyreme_core::compiler::Budget;
use polyreme_core::executor::{Canceller, Crew, Engine, Executor, Outcome};
use polyreme_core::fallback::FallbackOps;
use polyreme_core::ir::{Program, Value};
use polyreme_core::passes::Passes;
use polyreme_core::reader::Share;
use polyreme_core::{Array, Error, ErrorKind, Result, Scope, panicked};
use polyreme_devices::cpu::Cpu;
use polyreme_devices::cuda::Cuda;
use polyreme_profiler::Track;

use crate::Job;
use crate::fast_paths::FastPaths;
use crate::job::Activity;
use crate::mesh::Arrangement;

/// A place of this process.
pub struct Member {
    /// Its name, such as `cpu:1`.
    pub name: String,
    /// The host's processor.
    pub cpu: Arc<Cpu>,
    /// The threads that it is to act as if it had.
    pub simulated_threads: Option<usize>,
    /// What it computes on instead.
    pub gpu: Option<Cuda>,
    /// The optional passes.
    pub passes: Passes,
    /// How it runs programs.
    pub engine: Engine,
}

struct Place {
    name: String,
    executor: Executor,
    communicator: Option<Arc<dyn Communicator>>,
    activity: Arc<Activity>,
    /// During a run, its part of the caller's scope.
    scope: Scope,
}

/// Runs programs on all places of a job. Each rank has one, and all make the same calls.
pub struct Team {
    job: &'static Job,
    places: Vec<Mutex<Place>>,
    shares: Vec<Share>,
    /// The places of the job.
    all: usize,
    arrangement: Arrangement,
    /// That of the place with the least memory.
    least_budget: Budget,
    is_uniform: bool,
    /// The ops that its GPUs have left to the CPU.
    fallbacks: FallbackOps,
    fast_paths: FastPaths,
    /// Until it has been said, that its processor has no instructions for the `bf16` that it is to use.
    lacks_bf16: AtomicBool,
    /// Whether the job has several places, and a GPU among them.
    has_gpus: bool,
    tracks: Vec<Track>,
    crew: Crew,
    canceller: Canceller,
}

impl Team {
    /// The job that it is a part of.
    pub fn job(&self) -> &'static Job {
        self.job
    }

    /// The number of copies of the model in the job.
    pub fn replicas(&self) -> usize {
        self.all / self.arrangement.width()
    }

    /// The number of places in the job.
    pub fn places(&self) -> usize {
        self.all
    }

    /// The memory of the place that has least.
    pub fn least_budget(&self) -> &Budget {
        &self.least_budget
    }

    /// Whether the places of the job are all CPUs, or all GPUs.
    pub fn is_uniform(&self) -> bool {
        self.is_uniform
    }

    /// For each place of this process, the rows of each batch that it reads.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// What makes its places slower than they could be, and has not been said yet.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut warnings = [self.fallbacks.take_warnings(), self.fast_paths.take_warnings(self.job)].concat();
        if self.lacks_bf16.swap(false, Ordering::Relaxed) {
            let text = "no instructions for bf16 are in use (AMX or AVX-512 BF16), so the CPU rounds to it but multiplies in f32\n  \
                        that saves memory, but --precision f32 is faster here";
            warnings.push(text.to_owned());
        }
        warnings
    }

    /// What stops its runs.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// In a trace, the track of the thread that leads each place. The first is the one that calls [`Self::run`].
    pub fn tracks(&self) -> &[Track] {
        &self.tracks
    }

    /// Runs a program as [`Executor::run`] does, with a scope for each place. The first error stops all places.
    pub fn run(
        &mut self,
        program: &Program,
        scopes: &mut [Scope],
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<Outcome<'_>> {
        let ran = if self.all == 1 {
            let executor = &mut self.places[0].get_mut().expect("panics are caught").executor;
            executor.run(program, &mut scopes[0], feeds, fetch).map(|outcome| outcome != Outcome::EndOfData)
        } else {
            self.run_all(program, scopes, feeds, fetch)
        };
        if ran.as_ref().is_err_and(|error| self.all > 1 || error.kind() == ErrorKind::Cancelled) {
            self.canceller.clear();
        }
        let fetched = self.places[0].get_mut().expect("panics are caught").executor.fetched();
        Ok(if ran? { Outcome::Fetched(fetched) } else { Outcome::EndOfData })
    }

    /// After the run of a [probed](Program::probed) program: what made its first NaN or infinity, on any place of the job.
    pub fn culprit(&mut self, has_learnt: bool) -> Result<Option<String>> {
        let mut own = Vec::new();
        for place in &mut self.places {
            let executor = &place.get_mut().expect("panics are caught").executor;
            let culprit = executor.compiler().culprit(executor.fetched(), has_learnt);
            own.extend(culprit.map(|culprit| (culprit.precedence, culprit.description)));
        }
        let all = self.job.all_gather("the cause of a NaN", &own)?;
        Ok(all.into_iter().flatten().min_by_key(|(precedence, _)| *precedence).map(|(_, description)| description))
    }

    fn run_all(
        &mut self,
        program: &Program,
        scopes: &mut [Scope],
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<bool> {
        if self.has_gpus && self.fast_paths.is_due(program.id()) {
            self.on_all(scopes, &|executor, scope| executor.plan(program, scope, feeds, fetch))?;
            self.fast_paths.agree(self.job)?;
        }
        let had_data = self.on_all(scopes, &|executor, scope| executor.run_on_batch(program, scope, feeds, fetch))?;
        // Only now, so that a run that fails on one place leaves all at the same batch.
        if had_data {
            for scope in scopes {
                scope.release_batches(program);
            }
        }
        Ok(had_data)
    }

    fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        self.places.iter_mut().map(|place| place.get_mut().expect("panics are caught"))
    }

    fn swap_scopes(&mut self, scopes: &mut [Scope]) {
        for (place, scope) in self.places_mut().zip(scopes) {
            std::mem::swap(&mut place.scope, scope);
        }
    }

    /// Has each place of this process do `work`, which says whether there was data. The first error stops all.
    fn on_all(
        &mut self,
        scopes: &mut [Scope],
        work: &(dyn Fn(&mut Executor, &mut Scope) -> Result<bool> + Sync),
    ) -> Result<bool> {
        let outcomes = Outcomes::default();
        self.swap_scopes(scopes);
        self.crew.on_each(&|index| {
            let place = &mut *self.places[index].lock().expect("panics are caught");
            place.activity.run(true);
            let ran = catch_unwind(AssertUnwindSafe(|| work(&mut place.executor, &mut place.scope)));
            place.activity.run(false);
            match ran.unwrap_or_else(|payload| Err(panicked(payload))) {
                Ok(had_data) => _ = outcomes.had_data.set(had_data),
                Err(error) => self.fail(place, error, &outcomes),
            }
        });
        self.swap_scopes(scopes);

        let Some(error) = outcomes.failure.into_inner().or(outcomes.cancelled.into_inner()) else {
            return Ok(outcomes.had_data.get() == Some(&true));
        };
        for communicator in self.places_mut().filter_map(|place| place.communicator.as_ref()) {
            communicator.reset();
        }
        Err(error)
    }

    /// Notes a place's error, and stops the others.
    fn fail(&self, place: &Place, error: Error, outcomes: &Outcomes) {
        let _ = match error.kind() {
            ErrorKind::Cancelled => outcomes.cancelled.set(error),
            kind if kind == ErrorKind::Peer || self.places.len() == 1 => outcomes.failure.set(error),
            kind => outcomes.failure.set(Error::new(kind, format!("{error}\n  (on {})", place.name))),
        };
        self.canceller.cancel();
        // Another place may be waiting for this one where no cancelling reaches it.
        if let Some(communicator) = &place.communicator {
            communicator.abandon();
        }
    }
}

/// The first of each kind among the places of one run.
#[derive(Default)]
struct Outcomes {
    had_data: OnceLock<bool>,
    failure: OnceLock<Error>,
    /// Kept apart, for a place may be cancelled before the one that has failed has said why.
    cancelled: OnceLock<Error>,
}
