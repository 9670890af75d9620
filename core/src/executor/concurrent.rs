//! Runs a plan that has `go` blocks or channels. Each block runs its instructions in order, as a fiber, with an arena
//! and a table of bases of its own.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::channels::{ChannelCall, Payload};
use super::fibers::{Fiber, Port, Task, drive};
use super::frame::Frame;
use super::{Run, Workers};
use crate::Result;
use crate::accelerator::allocate;
use crate::crew::Crew;
use crate::device::Operand;
use crate::memory::ALIGNMENT;
use crate::plan::{Action, Detached, Plan, Routine};

struct Block<'a> {
    run: &'a Run<'a>,
    crew: Option<&'a Crew>,
    port: Port<'a>,
    bases: Vec<AtomicPtr<u8>>,
}

pub(super) fn run<'a>(plan: &'a Plan, run: &'a Run<'a>, crew: Option<&'a Crew>) -> Result<()> {
    let main = Fiber::new(|port| {
        Box::pin(async move { Block { run, crew, port, bases: copy(&plan.bases) }.routine(&plan.main).await })
    });
    drive(main, crew, run.canceller)
}

fn copy(bases: &[AtomicPtr<u8>]) -> Vec<AtomicPtr<u8>> {
    bases.iter().map(|base| AtomicPtr::new(base.load(Relaxed))).collect()
}

impl<'a> Block<'a> {
    fn frame(&self) -> Frame<'_> {
        let worker = self.port.worker();
        let workers = self.crew.map_or(Workers::ALONE, |crew| crew.workers(worker));
        Frame { bases: &self.bases, workers, track: self.run.tracks.get(worker), run: self.run }
    }

    fn routine(&self, routine: &'a Routine) -> Task<'_, ()> {
        Box::pin(async move {
            for instruction in &routine.instructions {
                let inputs = &instruction.inputs;
                let outputs = &instruction.outputs;
                match &instruction.action {
                    Action::Cond(branches) => {
                        let branch = self.frame().choose(branches, instruction)?;
                        self.routine(branch).await?;
                        self.frame().copy(&branch.results, outputs)?;
                    }
                    Action::While(blocks) => {
                        let [condition, body] = &**blocks;
                        let mut trips = 0;
                        self.frame().begin_loop(&blocks[..], instruction)?;
                        while self
                            .routine(condition)
                            .await
                            .and_then(|()| self.frame().is_true(&condition.results[0]))?
                        {
                            self.routine(body).await?;
                            self.frame().end_trip(body, outputs, &instruction.scratch)?;
                            self.port.trip(&mut trips).await;
                        }
                    }
                    Action::Go(block) => self.port.start(self.spawn(block, inputs)?).await,
                    Action::Communicate(what, origin) => {
                        let inputs = inputs
                            .iter()
                            .map(|input| Ok(Payload::from_slice(&self.frame().read(input)?)))
                            .collect::<Result<_>>()?;
                        let reply = self.port.call(ChannelCall { what, origin, inputs }).await?;
                        outputs.iter().zip(reply).try_for_each(|(output, bytes)| self.frame().write(output, &bytes))?;
                    }
                    _ => self.frame().step(instruction)?,
                }
            }
            Ok(())
        })
    }

    /// The new block gets copies of what it captures, after its arena, because this one goes on and reuses that memory.
    fn spawn(&self, Detached { routine, bases }: &'a Detached, captured: &[Operand]) -> Result<Fiber<'a>> {
        let room = |operand: &Operand| operand.bytes.next_multiple_of(ALIGNMENT);
        let memory = allocate(&**self.run.device, routine.arena_bytes + captured.iter().map(room).sum::<usize>())?;
        let bases = copy(bases);
        let start = memory.address();
        let mut offset = routine.arena_bytes;
        bases[routine.arena].store(start, Relaxed);
        for (&base, operand) in routine.arguments.iter().zip(captured) {
            // SAFETY: the memory has this room, and nothing else uses it yet.
            unsafe { self.frame().copy_to(operand, start.wrapping_add(offset)) }?;
            bases[base].store(start.wrapping_add(offset), Relaxed);
            offset += room(operand);
        }
        let run = self.run;
        let crew = self.crew;
        Ok(Fiber::new(|port| {
            Box::pin(async move {
                let _memory = memory;
                Block { run, crew, port, bases }.routine(routine).await
            })
        }))
    }
}
