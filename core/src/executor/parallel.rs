//! The parallel engine: runs the tasks of a plan as their dependencies allow, in one arena.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::BinaryHeap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};

use super::crew::{Crew, Patience};
use super::frame::Frame;
use super::{Preparer, Run, Workers, concurrent};
use crate::device::Stream;
use crate::ir::Program;
use crate::plan::Plan;
use crate::{Array, Error, Memory, Result};

pub(super) struct Parallel {
    crew: Crew,
    grain: u64,
    /// Shared by all plans, and as large as the largest needs.
    arena: Memory,
}

/// A plan, with the counters of its runs.
pub(super) struct Planned {
    plan: Plan,
    /// For each task, how many of its predecessors have not finished.
    waiting: Vec<AtomicUsize>,
    /// The earliest task goes first: program order is the order that keeps caches warm.
    ready: Mutex<BinaryHeap<Reverse<usize>>>,
    /// The length of `ready`, which idle workers watch without taking the lock.
    ready_count: AtomicUsize,
}

impl Parallel {
    pub fn new(threads: usize, grain: u64) -> Result<Self> {
        Ok(Self { crew: Crew::new(threads)?, grain, arena: Memory::zeroed(0)? })
    }

    pub fn plan(&self, program: &Program, preparer: &Preparer) -> Result<Planned> {
        let plan = Plan::new(program, preparer, self.grain)?;
        let tasks = plan.main.tasks.len();
        let waiting = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        Ok(Planned { plan, waiting, ready: Mutex::new(BinaryHeap::with_capacity(tasks)), ready_count: 0.into() })
    }

    pub fn run(
        &mut self,
        planned: &Planned,
        run: &Run,
        variables: &mut BTreeMap<String, Array>,
        fetched: &mut [Array],
    ) -> Result<()> {
        let Plan { main, bases, .. } = &planned.plan;
        if self.arena.len() < main.arena_bytes {
            self.arena = run.device.allocate(main.arena_bytes)?;
        }
        bases[main.arena].store(self.arena.as_mut_ptr(), Relaxed);
        for (base, input) in bases.iter().zip(run.inputs) {
            base.store(input.as_ref().map_or(std::ptr::null_mut(), |array| array.bytes().as_ptr().cast_mut()), Relaxed);
        }
        for used in run.variables {
            let array = variables.get_mut(&run.program.variable(used.id).name).expect("provided before the run");
            let address =
                if used.written { array.bytes_mut()?.as_mut_ptr() } else { array.bytes().as_ptr().cast_mut() };
            bases[Plan::variable_base(run.program, used.id)].store(address, Relaxed);
        }
        let crew = Some(&self.crew).filter(|crew| !crew.is_alone() && main.cost >= self.grain);
        match crew {
            _ if planned.plan.concurrent => concurrent::run(&planned.plan, run, crew)?,
            Some(crew) => planned.schedule(crew, run)?,
            None => planned.frame(run, Workers::ALONE).run(main, 0..main.instructions.len())?,
        }
        run.device.wait(None, run.device.record(Stream::COMPUTE)?)?;
        for (array, result) in fetched.iter_mut().zip(&main.results) {
            // SAFETY: all tasks have ended, results stay alive to the end, and the array has the result's type.
            unsafe { array.bytes_mut()?.as_mut_ptr().copy_from_nonoverlapping(result.address(bases), result.bytes) };
        }
        Ok(())
    }
}

impl Planned {
    fn frame<'a>(&'a self, run: &'a Run, workers: Workers<'a>) -> Frame<'a> {
        Frame { bases: &self.plan.bases, workers, track: run.tracks.get(workers.index()), canceller: run.canceller }
    }

    fn schedule(&self, crew: &Crew, run: &Run) -> Result<()> {
        let main = &self.plan.main;
        self.ready.lock().expect("nothing panics under it").clear();
        self.ready_count.store(0, Relaxed);
        for (index, task) in main.tasks.iter().enumerate() {
            self.waiting[index].store(task.predecessors, Relaxed);
            if task.predecessors == 0 {
                self.push(index);
            }
        }
        let (unfinished, failure) = (AtomicUsize::new(main.tasks.len()), OnceLock::<Error>::new());
        crew.gather(&|workers| {
            let (frame, mut patience) = (self.frame(run, workers), Patience::new());
            while unfinished.load(Acquire) > 0 && failure.get().is_none() {
                if workers.help() {
                    patience = Patience::new();
                } else if let Some(task) = self.pop().map(|index| &main.tasks[index]) {
                    if let Err(error) = frame.run(main, task.instructions.clone()) {
                        failure.get_or_init(|| error);
                        return;
                    }
                    let freed = task.successors.iter().filter(|&&next| self.waiting[next].fetch_sub(1, AcqRel) == 1);
                    freed.for_each(|&next| self.push(next));
                    unfinished.fetch_sub(1, Release);
                    patience = Patience::new();
                } else {
                    patience.wait();
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn push(&self, task: usize) {
        let mut ready = self.ready.lock().expect("nothing panics under it");
        ready.push(Reverse(task));
        self.ready_count.store(ready.len(), Relaxed);
    }

    fn pop(&self) -> Option<usize> {
        if self.ready_count.load(Relaxed) == 0 {
            return None;
        }
        let mut ready = self.ready.try_lock().ok()?;
        let Reverse(task) = ready.pop()?;
        self.ready_count.store(ready.len(), Relaxed);
        Some(task)
    }
}
