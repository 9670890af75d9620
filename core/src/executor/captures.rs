//! The captures of one plan. Each holds one set of addresses, and replays the plan in stretches.
//!
//! The host must wait for a branch, a loop and a kernel that it runs itself, so those lie between stretches. So do
//! collectives, unless the capture is a [joint](JointCaptures) one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::frame::Frame;
use crate::Result;
use crate::accelerator::Replay;
use crate::at_once::Surroundings;
use crate::communicator::{CAPTURES, CaptureId, JointCaptures, Offer, Transfer};
use crate::plan::{Action, Instruction, Routine};

struct Stretch {
    instructions: Range<usize>,
    /// `None` if the host issues them in each run.
    replay: Option<Box<dyn Replay>>,
}

pub(super) struct Capture {
    bases: Vec<usize>,
    joint: Option<CaptureId>,
    stretches: Vec<Stretch>,
}

/// The oldest comes first.
#[derive(Default)]
pub(super) struct Captures(Vec<Capture>);

impl Captures {
    /// The capture for a run, which is made if need be. Every run asks, because the other places wait for its word.
    pub fn choose(&mut self, frame: &Frame, main: &Routine, may_capture: bool) -> Result<Option<&Capture>> {
        let joint = self.agree(frame, may_capture)?;
        if !may_capture {
            return Ok(None);
        }
        if let Some(index) = self.0.iter().position(|capture| capture.joint == joint && capture.fits(frame)) {
            return Ok(Some(&self.0[index]));
        }
        if self.0.len() == CAPTURES {
            self.0.remove(0);
        }
        self.0.push(Capture::new(frame, main, joint)?);
        Ok(self.0.last())
    }

    fn agree(&self, frame: &Frame, may_capture: bool) -> Result<Option<CaptureId>> {
        let Some(joint_captures) = joint_captures(frame) else { return Ok(None) };
        let mut offer = Offer { may_capture, fitting: [None; CAPTURES] };
        for (id, capture) in offer.fitting.iter_mut().zip(&self.0) {
            *id = capture.joint.filter(|_| capture.fits(frame));
        }
        let since = Instant::now();
        let agreed = joint_captures.agree(offer, frame.run.canceller)?;
        frame.run.record_stall(Some(since), frame.track);
        Ok(agreed)
    }
}

impl Capture {
    fn new(frame: &Frame, main: &Routine, joint: Option<CaptureId>) -> Result<Self> {
        let accelerator = frame.run.accelerator.expect("planned for it");
        let keeper = joint.and(joint_captures(frame));
        let is_captured = |instruction: &Instruction| match &instruction.action {
            Action::Kernel(kernel) => !kernel.waits(),
            Action::Copy => true,
            Action::Start(_) | Action::Finish(_) => joint.is_some(),
            _ => false,
        };

        let mut stretches = Vec::new();
        let mut start = 0;
        for instructions in main.instructions.chunk_by(|a, b| is_captured(a) == is_captured(b)) {
            let mut replay = None;
            if is_captured(&instructions[0]) {
                replay = Some(accelerator.capture(&mut || issue_to_the_end(frame, instructions))?);
            }
            if let Some(keeper) = keeper {
                replay = replay.map(|replay| keeper.keep(replay));
            }
            stretches.push(Stretch { instructions: start..start + instructions.len(), replay });
            start += instructions.len();
        }
        Ok(Self { bases: addresses(frame).collect(), joint, stretches })
    }

    fn fits(&self, frame: &Frame) -> bool {
        addresses(frame).eq(self.bases.iter().copied())
    }

    /// # Safety
    /// It was chosen for this frame.
    pub unsafe fn replay(&self, frame: &Frame, main: &Routine) -> Result<()> {
        for Stretch { instructions, replay } in &self.stretches {
            if let Some(replay) = replay {
                // SAFETY: it was captured with these very addresses, which are bound for this run.
                unsafe { replay.launch() }?;
                frame.run.progress()?;
                continue;
            }
            // A kernel's own wait would not notice that a collective before it is stuck.
            if self.joint.is_some() {
                frame.run.synchronize()?;
            }
            frame.run(main, instructions.clone())?;
        }
        Ok(())
    }
}

fn joint_captures<'a>(frame: &Frame<'a>) -> Option<&'a dyn JointCaptures> {
    frame.run.communicator?.joint_captures()
}

fn addresses(frame: &Frame) -> impl Iterator<Item = usize> {
    frame.bases.iter().map(|base| base.load(Relaxed).addr())
}

/// No wait can cross the border of a capture, so a collective ends in the stretch in which it starts.
fn issue_to_the_end(frame: &Frame, instructions: &[Instruction]) -> Result<()> {
    let mut under_way: Vec<&Arc<dyn Transfer>> = Vec::new();
    for instruction in instructions {
        match &instruction.action {
            Action::Start(transfer) => under_way.push(transfer),
            Action::Finish(transfer) => {
                let Some(index) = under_way.iter().position(|started| Arc::ptr_eq(started, transfer)) else { continue };
                under_way.remove(index);
            }
            _ => {}
        }
        frame.step(instruction)?;
    }
    for transfer in under_way {
        frame.run.await_transfer(&**transfer, frame.track)?;
    }
    Ok(())
}
