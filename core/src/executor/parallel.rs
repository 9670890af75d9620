//! The parallel engine: runs the tasks of a plan as their dependencies allow, in one arena.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use polyreme_profiler::Track;

use super::crew::{Crew, Patience};
use super::{Preparer, Run, Workers};
use crate::device::{Launch, Operand, Stream};
use crate::ir::Program;
use crate::plan::{Action, Instruction, Plan, Routine};
use crate::{Array, Error, Memory, Result, Scope};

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

    pub fn run(&mut self, planned: &Planned, run: &Run, scope: &mut Scope, fetched: &mut [Array]) -> Result<()> {
        let Plan { main, bases, .. } = &planned.plan;
        if self.arena.len() < main.arena_bytes {
            self.arena = run.device.allocate(main.arena_bytes)?;
        }
        bases[main.arena].store(self.arena.as_mut_ptr(), Relaxed);
        for (base, input) in bases.iter().zip(run.inputs) {
            base.store(input.as_ref().map_or(std::ptr::null_mut(), |array| array.bytes().as_ptr().cast_mut()), Relaxed);
        }
        for used in run.variables {
            let array = scope.variables.get_mut(&run.program.variable(used.id).name).expect("provided before the run");
            let address =
                if used.written { array.bytes_mut()?.as_mut_ptr() } else { array.bytes().as_ptr().cast_mut() };
            bases[Plan::variable_base(run.program, used.id)].store(address, Relaxed);
        }
        if self.crew.is_alone() || main.cost < self.grain {
            Frame { bases, workers: Workers::ALONE, track: run.tracks.first() }
                .run(main, 0..main.instructions.len())?;
        } else {
            planned.schedule(&self.crew, run.tracks)?;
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
    fn schedule(&self, crew: &Crew, tracks: &[Track]) -> Result<()> {
        let Plan { main, bases, .. } = &self.plan;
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
            let (frame, mut patience) = (Frame { bases, workers, track: tracks.get(workers.index()) }, Patience::new());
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

/// What one worker needs to run instructions.
struct Frame<'a> {
    bases: &'a [AtomicPtr<u8>],
    workers: Workers<'a>,
    track: Option<&'a Track>,
}

impl Frame<'_> {
    fn run(&self, routine: &Routine, instructions: Range<usize>) -> Result<()> {
        for Instruction { action, inputs, outputs, scratch } in &routine.instructions[instructions] {
            match action {
                Action::Kernel(kernel) => {
                    // SAFETY: the bases are bound for this run, and the plan's edges keep all other tasks that touch
                    // these operands from running now.
                    let launch = unsafe { Launch::new(inputs, outputs, *scratch, self.bases, self.workers) };
                    kernel.run(&launch, self.track)?;
                }
                Action::Copy => self.copy(&inputs[0], &outputs[0]),
                Action::Cond(branches) => {
                    let branch = &branches[usize::from(!self.is_true(&inputs[0]))];
                    self.call(branch, scratch, &inputs[1..])?;
                    branch.results.iter().zip(outputs).for_each(|(result, output)| self.copy(result, output));
                }
                Action::While(blocks) => self.repeat(blocks, inputs, outputs, scratch)?,
            }
        }
        Ok(())
    }

    /// The state lives in the outputs. A trip's results pass through scratch, because they may be that very state.
    fn repeat(
        &self,
        [condition, body]: &[Routine; 2],
        inputs: &[Operand],
        state: &[Operand],
        scratch: &Operand,
    ) -> Result<()> {
        inputs.iter().zip(state).for_each(|(initial, state)| self.copy(initial, state));
        let arguments = || state.iter().chain(&inputs[state.len()..]);
        let staged = || {
            state.iter().scan(scratch.offset + scratch.bytes, |offset, state| {
                *offset -= state.bytes;
                Some(Operand { base: scratch.base, offset: *offset, bytes: state.bytes })
            })
        };
        loop {
            self.call(condition, scratch, arguments())?;
            if !self.is_true(&condition.results[0]) {
                return Ok(());
            }
            self.call(body, scratch, arguments())?;
            body.results.iter().zip(staged()).for_each(|(result, staged)| self.copy(result, &staged));
            staged().zip(state).for_each(|(staged, state)| self.copy(&staged, state));
        }
    }

    fn call<'o>(
        &self,
        routine: &Routine,
        arena: &Operand,
        arguments: impl IntoIterator<Item = &'o Operand>,
    ) -> Result<()> {
        self.bases[routine.arena].store(arena.address(self.bases), Relaxed);
        for (&base, argument) in routine.arguments.iter().zip(arguments) {
            self.bases[base].store(argument.address(self.bases), Relaxed);
        }
        self.run(routine, 0..routine.instructions.len())
    }

    fn is_true(&self, operand: &Operand) -> bool {
        // SAFETY: a predicate is one byte, which the running instruction may read.
        unsafe { *operand.address(self.bases) != 0 }
    }

    fn copy(&self, from: &Operand, to: &Operand) {
        assert_eq!(from.bytes, to.bytes);
        // SAFETY: the running instruction may read the one and write the other.
        unsafe { to.address(self.bases).copy_from(from.address(self.bases), to.bytes) };
    }
}
