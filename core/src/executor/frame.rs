//! Runs planned instructions on one worker, from start to end.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use polyreme_profiler::Track;

use super::{Run, Workers};
use crate::accelerator::Stream;
use crate::device::{Launch, Operand};
use crate::plan::{Action, Instruction, Routine};
use crate::{Result, error};

thread_local! {
    /// The states of the loops that are being rewound, innermost last. It keeps its room from run to run.
    static TAPE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// What one worker needs to run instructions.
pub(super) struct Frame<'a> {
    pub bases: &'a [AtomicPtr<u8>],
    pub workers: Workers<'a>,
    pub track: Option<&'a Track>,
    pub run: &'a Run<'a>,
}

impl Frame<'_> {
    pub fn run(&self, routine: &Routine, instructions: Range<usize>) -> Result<()> {
        routine.instructions[instructions].iter().try_for_each(|instruction| self.step(instruction))
    }

    #[inline(always)]
    pub fn step(&self, instruction: &Instruction) -> Result<()> {
        let Instruction { action, inputs, outputs, scratch } = instruction;
        match action {
            Action::Kernel(kernel) => {
                // SAFETY: the bases are bound for this run, and the plan's edges keep all other tasks that touch these
                // operands from running now.
                let launch = unsafe { Launch::new(inputs, outputs, *scratch, self.bases, self.workers) };
                kernel.run(&launch, self.track, self.run.accelerator)?;
                return self.run.progress();
            }
            Action::Start(transfer) => {
                // SAFETY: as for a kernel, until the instruction that finishes it. A run that fails before that abandons it.
                return unsafe {
                    transfer.clone().start(&Launch::new(inputs, outputs, *scratch, self.bases, self.workers))
                };
            }
            Action::Finish(transfer) => return self.run.await_transfer(&**transfer, self.track),
            Action::Copy => self.copy(inputs, outputs)?,
            Action::Cond(branches) => {
                let branch = self.choose(branches, instruction)?;
                self.call(branch)?;
                self.copy(&branch.results, outputs)?;
            }
            Action::While(blocks) => {
                self.begin_loop(&blocks[..], instruction)?;
                self.repeat(&blocks[..], outputs, scratch, || Ok(()))?;
            }
            Action::Rewind(blocks) => return self.rewind(blocks, instruction),
            Action::Go(_) | Action::Communicate(..) => unreachable!("a plan that has these runs as fibers"),
        }
        Ok(())
    }

    fn call(&self, routine: &Routine) -> Result<()> {
        self.run(routine, 0..routine.instructions.len())
    }

    /// The branch to take, made ready to run.
    pub fn choose<'r>(
        &self,
        branches: &'r [Routine; 2],
        Instruction { inputs, scratch, .. }: &Instruction,
    ) -> Result<&'r Routine> {
        let branch = &branches[usize::from(!self.is_true(&inputs[0])?)];
        self.bind(branch, scratch, &inputs[1..]);
        Ok(branch)
    }

    /// A loop's state lives in its outputs, and so does what a rewind carries, which comes last.
    pub fn begin_loop(
        &self,
        blocks: &[Routine],
        Instruction { inputs, outputs, scratch, .. }: &Instruction,
    ) -> Result<()> {
        let (state, carried) = outputs.split_at(blocks[1].results.len());
        let (captured, first) = inputs[state.len()..].split_at(inputs.len() - outputs.len());
        self.copy(inputs, state)?;
        self.copy(first, carried)?;
        for block in blocks.iter() {
            self.bind(block, scratch, state.iter().chain(captured).chain(carried));
        }
        Ok(())
    }

    fn repeat(
        &self,
        blocks: &[Routine],
        state: &[Operand],
        scratch: &Operand,
        mut before_trip: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        loop {
            self.call(&blocks[0])?;
            if !self.is_true(&blocks[0].results[0])? {
                return Ok(());
            }
            before_trip()?;
            self.call(&blocks[1])?;
            self.end_trip(&blocks[1], state, scratch)?;
        }
    }

    /// Makes a block's results the new `state`. They pass through scratch if they may be parts of that very state.
    pub fn end_trip(&self, block: &Routine, state: &[Operand], scratch: &Operand) -> Result<()> {
        if block.gives_arguments {
            let staged = || {
                state.iter().scan(scratch.offset + scratch.bytes, |offset, state| {
                    *offset -= state.bytes;
                    Some(Operand { base: scratch.base, offset: *offset, bytes: state.bytes })
                })
            };
            block.results.iter().zip(staged()).try_for_each(|(result, staged)| self.copy_one(result, &staged))?;
            staged().zip(state).try_for_each(|(staged, state)| self.copy_one(&staged, state))?;
        } else {
            self.copy(&block.results, state)?;
        }
        self.run.canceller.check()
    }

    fn rewind(&self, blocks: &[Routine; 3], instruction: &Instruction) -> Result<()> {
        let bottom = TAPE.with_borrow(Vec::len);
        let outcome = self.go_forth_and_back(blocks, instruction);
        TAPE.with_borrow_mut(|tape| tape.truncate(bottom));
        outcome
    }

    fn go_forth_and_back(&self, blocks: &[Routine; 3], instruction: &Instruction) -> Result<()> {
        let Instruction { outputs, scratch, .. } = instruction;
        let [_, body, backward] = blocks;
        let (state, carried) = outputs.split_at(body.results.len());
        self.begin_loop(blocks, instruction)?;

        let mut trips = 0u64;
        self.repeat(blocks, state, scratch, || {
            trips += 1;
            TAPE.with_borrow_mut(|tape| self.push_state(tape, state))
        })?;

        for _ in 0..trips {
            TAPE.with_borrow_mut(|tape| self.pop_state(tape, state))?;
            self.call(backward)?;
            self.end_trip(backward, carried, scratch)?;
        }
        Ok(())
    }

    fn push_state(&self, tape: &mut Vec<u8>, state: &[Operand]) -> Result<()> {
        for part in state {
            tape.try_reserve(part.bytes)
                .map_err(|_| error!(System, "a loop's gradient keeps the state of each trip, and memory is full"))?;
            tape.extend_from_slice(&self.read(part)?);
        }
        Ok(())
    }

    fn pop_state(&self, tape: &mut Vec<u8>, state: &[Operand]) -> Result<()> {
        for part in state.iter().rev() {
            let start = tape.len() - part.bytes;
            self.write(part, &tape[start..])?;
            tape.truncate(start);
        }
        Ok(())
    }

    fn bind<'o>(&self, routine: &Routine, arena: &Operand, arguments: impl IntoIterator<Item = &'o Operand>) {
        self.bases[routine.arena].store(arena.address(self.bases), Relaxed);
        for (&base, argument) in routine.arguments.iter().zip(arguments) {
            self.bases[base].store(argument.address(self.bases), Relaxed);
        }
    }

    #[inline]
    pub fn is_true(&self, predicate: &Operand) -> Result<bool> {
        Ok(self.read(predicate)?[0] != 0)
    }

    /// An operand of the running instruction, or a result of its block. On an accelerator, the host waits for it.
    #[inline]
    pub fn read(&self, operand: &Operand) -> Result<Cow<'_, [u8]>> {
        let address = operand.address(self.bases);
        let bytes = operand.bytes;
        // SAFETY: the running instruction may read it, and is done with the slice before it writes.
        unsafe {
            let Some(accelerator) = self.run.accelerator else {
                return Ok(std::slice::from_raw_parts(address, bytes).into());
            };
            let mut copy = vec![0; bytes];
            accelerator.copy_now(address, copy.as_mut_ptr(), bytes, &mut self.run.idler()).map(|()| copy.into())
        }
    }

    /// Writes an output of the running instruction. No bytes stand for zeros.
    pub fn write(&self, operand: &Operand, bytes: &[u8]) -> Result<()> {
        let address = operand.address(self.bases);
        let bytes: Cow<[u8]> = if bytes.is_empty() { vec![0; operand.bytes].into() } else { bytes.into() };
        assert_eq!(bytes.len(), operand.bytes);
        // SAFETY: the running instruction alone uses its outputs.
        unsafe {
            match self.run.accelerator {
                Some(accelerator) => {
                    accelerator.copy_now(bytes.as_ptr(), address, bytes.len(), &mut self.run.idler())?
                }
                None => address.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
            }
        }
        Ok(())
    }

    #[inline]
    pub fn copy(&self, from: &[Operand], to: &[Operand]) -> Result<()> {
        from.iter().zip(to).try_for_each(|(from, to)| self.copy_one(from, to))
    }

    #[inline]
    fn copy_one(&self, from: &Operand, to: &Operand) -> Result<()> {
        assert_eq!(from.bytes, to.bytes);
        // SAFETY: the running instruction may read the one and write the other.
        unsafe { self.copy_to(from, to.address(self.bases)) }
    }

    /// # Safety
    /// `to` is memory of the device with room for the operand, which nothing else uses.
    #[inline]
    pub unsafe fn copy_to(&self, from: &Operand, to: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.run.accelerator {
                Some(accelerator) => accelerator.copy(Stream::Compute, from.address(self.bases), to, from.bytes)?,
                None => to.copy_from(from.address(self.bases), from.bytes),
            }
        }
        Ok(())
    }
}
