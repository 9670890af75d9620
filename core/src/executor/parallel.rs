//! The parallel engine: runs the tasks of a plan as their dependencies allow, in one arena.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::frame::Frame;
use super::{Preparer, Run, Workers, concurrent};
use crate::communicator::Transfer;
use crate::crew::{Crew, Patience};
use crate::ir::Program;
use crate::plan::{Action, Plan};
use crate::{Array, Error, Memory, Result, Store, panicked};

/// A task of so many nanoseconds has a kernel that the workers can share.
const WIDE: u64 = 50_000;

/// How long an idle worker expects to help with a wide task, before it starts another beside it. Two at once would each
/// run on one core, and so read half of their rows from the other's cache.
const HOLD_BACK: Duration = Duration::from_micros(40);

pub(super) struct Parallel {
    pub crew: Crew,
    grain: u64,
    /// Shared by all plans, and as large as the largest needs.
    arena: Memory,
}

/// A plan, with the counters of its runs.
pub(super) struct Planned {
    pub plan: Plan,
    /// For each task, how many of its predecessors have not finished.
    waiting: Vec<AtomicUsize>,
    /// The earliest task goes first: program order is the order that keeps caches warm.
    ready: Mutex<BinaryHeap<Reverse<usize>>>,
    /// The length of `ready`, which idle workers watch without taking the lock.
    ready_count: AtomicUsize,
    /// How many wide tasks have been taken and have not ended.
    wide: AtomicUsize,
    /// The tasks that wait only for another place.
    parked: Mutex<Vec<usize>>,
}

/// How one run's tasks stand.
struct Tally {
    unfinished: AtomicUsize,
    running: AtomicUsize,
    failure: OnceLock<Error>,
}

impl Parallel {
    pub fn new(threads: usize, grain: u64) -> Result<Self> {
        Ok(Self { crew: Crew::new("compute", threads)?, grain, arena: Memory::zeroed(0)? })
    }

    /// Never frees the arena, and goes on without it.
    pub fn leak_arena(&mut self) -> Result<()> {
        std::mem::forget(std::mem::replace(&mut self.arena, Memory::zeroed(0)?));
        Ok(())
    }

    pub fn plan(&self, program: &Program, preparer: &Preparer) -> Result<Planned> {
        let plan = Plan::new(program, preparer, self.grain)?;
        let tasks = plan.main.tasks.len();
        let waiting = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        Ok(Planned {
            plan,
            waiting,
            ready: Mutex::new(BinaryHeap::with_capacity(tasks)),
            ready_count: 0.into(),
            wide: 0.into(),
            parked: Mutex::new(Vec::with_capacity(tasks)),
        })
    }

    pub fn run(&mut self, planned: &Planned, run: &Run, variables: &mut Store, fetched: &mut [Array]) -> Result<()> {
        let Plan { main, bases, .. } = &planned.plan;
        if self.arena.len() < main.arena_bytes {
            self.arena = Memory::zeroed(main.arena_bytes)?;
        }
        bases[main.arena].store(self.arena.as_mut_ptr(), Relaxed);
        for (base, input) in bases.iter().zip(run.inputs) {
            base.store(input.as_ref().map_or(std::ptr::null_mut(), |array| array.bytes().as_ptr().cast_mut()), Relaxed);
        }
        for used in run.variables {
            let array = variables.array(run.program.variable(used.id));
            let address =
                if used.written { array.bytes_mut()?.as_mut_ptr() } else { array.bytes().as_ptr().cast_mut() };
            bases[Plan::variable_base(run.program, used.id)].store(address, Relaxed);
        }
        let crew = Some(&self.crew).filter(|crew| !crew.is_alone() && main.cost >= self.grain);
        if planned.plan.concurrent {
            concurrent::run(&planned.plan, run, crew)?;
        } else if crew.is_some() || planned.plan.has_collectives {
            planned.schedule(crew, run)?;
        } else {
            planned.frame(run, Workers::ALONE).run(main, 0..main.instructions.len())?;
        }

        for (array, result) in fetched.iter_mut().zip(&main.results) {
            // SAFETY: all tasks have ended, results stay alive to the end, and the array has the result's type.
            unsafe { array.bytes_mut()?.as_mut_ptr().copy_from_nonoverlapping(result.address(bases), result.bytes) };
        }
        Ok(())
    }
}

impl Planned {
    fn frame<'a>(&'a self, run: &'a Run, workers: Workers<'a>) -> Frame<'a> {
        Frame { bases: &self.plan.bases, workers, track: run.tracks.get(workers.index()), run }
    }

    fn schedule(&self, crew: Option<&Crew>, run: &Run) -> Result<()> {
        self.reset();
        let tally =
            Tally { unfinished: self.plan.main.tasks.len().into(), running: 0.into(), failure: OnceLock::new() };

        // A panic is a failure like any other: the other workers stop waiting for its task, and transfers are given up.
        let work = |workers: Workers| {
            let ended = catch_unwind(AssertUnwindSafe(|| self.work(run, workers, &tally)));
            if let Err(error) = ended.unwrap_or_else(|payload| Err(panicked(payload))) {
                _ = tally.failure.set(error);
            }
        };
        match crew {
            Some(crew) => crew.gather(&work),
            None => work(Workers::ALONE),
        }
        tally.failure.into_inner().map_or(Ok(()), Err)
    }

    /// Leaves ready the tasks that wait for nothing.
    fn reset(&self) {
        self.ready.lock().expect("nothing panics under it").clear();
        // Transfers are asked under this lock, and one may have panicked in an earlier run.
        self.parked.clear_poison();
        self.parked.lock().expect("no worker has started").clear();
        self.ready_count.store(0, Relaxed);
        self.wide.store(0, Relaxed);

        for (index, task) in self.plan.main.tasks.iter().enumerate() {
            self.waiting[index].store(task.predecessors, Relaxed);
            if task.predecessors == 0 {
                self.push(index);
            }
        }
    }

    /// One worker's part in a run. It helps with another's kernel if it can, takes a task if not, and else waits.
    fn work(&self, run: &Run, workers: Workers, tally: &Tally) -> Result<()> {
        let frame = self.frame(run, workers);
        let mut patience = Patience::new();
        let mut stalled = None;
        let mut idle_since = None;

        while tally.unfinished.load(Acquire) > 0 && tally.failure.get().is_none() {
            let awaited = self.unpark();
            if workers.help() {
                patience = Patience::new();
                idle_since = None;
            } else if let Some(index) = self.pop(&mut idle_since) {
                if self.awaited(index).is_some() {
                    self.parked.lock().unwrap_or_else(PoisonError::into_inner).push(index);
                    continue;
                }
                run.record_stall(stalled.take(), frame.track);
                self.run_task(index, &frame, tally)?;
                patience = Patience::new();
            } else if let Some(transfer) = awaited
                && workers.index() == 0
                && tally.running.load(Relaxed) == 0
            {
                run.idle(transfer, *stalled.get_or_insert_with(Instant::now))?;
            } else {
                run.record_stall(stalled.take(), frame.track);
                run.progress()?;
                patience.wait();
            }
        }
        Ok(())
    }

    #[inline]
    fn run_task(&self, index: usize, frame: &Frame, tally: &Tally) -> Result<()> {
        let task = &self.plan.main.tasks[index];
        tally.running.fetch_add(1, Relaxed);
        frame.run(&self.plan.main, task.instructions.clone())?;

        for &next in &task.successors {
            if self.waiting[next].fetch_sub(1, AcqRel) == 1 {
                self.push(next);
            }
        }
        self.wide.fetch_sub(usize::from(task.cost >= WIDE), Relaxed);
        tally.running.fetch_sub(1, Relaxed);
        tally.unfinished.fetch_sub(1, Release);
        Ok(())
    }

    /// The collective that a task would have to wait for.
    fn awaited(&self, task: usize) -> Option<&dyn Transfer> {
        let main = &self.plan.main;
        match &main.instructions[main.tasks[task].instructions.start].action {
            Action::Finish(transfer) if !transfer.is_done() => Some(&**transfer),
            _ => None,
        }
    }

    /// Makes ready the parked tasks that can go on, and gives what the first of the others waits for.
    fn unpark(&self) -> Option<&dyn Transfer> {
        if !self.plan.has_collectives {
            return None;
        }
        let mut parked = self.parked.try_lock().ok()?;
        for task in parked.extract_if(.., |task| self.awaited(*task).is_none()) {
            self.push(task);
        }
        self.awaited(*parked.iter().min()?)
    }

    fn push(&self, task: usize) {
        let mut ready = self.ready.lock().expect("nothing panics under it");
        ready.push(Reverse(task));
        self.ready_count.store(ready.len(), Relaxed);
    }

    /// Whether an idle worker should wait a little longer to help with a wide task, rather than start another.
    fn holds_back(&self, idle_since: &mut Option<Instant>) -> bool {
        self.wide.load(Relaxed) > 0 && idle_since.get_or_insert_with(Instant::now).elapsed() < HOLD_BACK
    }

    fn pop(&self, idle_since: &mut Option<Instant>) -> Option<usize> {
        if self.ready_count.load(Relaxed) == 0 || self.holds_back(idle_since) {
            return None;
        }
        let mut ready = self.ready.try_lock().ok()?;
        // The last holder of the lock may just have taken a wide task.
        if self.holds_back(idle_since) {
            return None;
        }

        let Reverse(task) = ready.pop()?;
        self.ready_count.store(ready.len(), Relaxed);
        self.wide.fetch_add(usize::from(self.plan.main.tasks[task].cost >= WIDE), Relaxed);
        *idle_since = None;
        Some(task)
    }
}
