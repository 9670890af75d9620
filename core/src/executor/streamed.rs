//! The engine for an accelerator: one thread puts a plan's instructions on its streams, in order, and waits once.
//!
//! From a plan's second run on, it replays a [capture](super::captures) of them.

use std::sync::atomic::Ordering::Relaxed;

use polyreme_profiler::LabelId;

use super::captures::Captures;
use super::frame::Frame;
use super::tracing::Tracing;
use super::uploads::Uploads;
use super::{Preparer, Run, Workers, concurrent};
use crate::accelerator::{Accelerator, Allocation, Stream};
use crate::ir::Program;
use crate::plan::{Action, Plan, Routine};
use crate::{Array, Result, Scope};

pub(super) struct Streamed {
    /// Shared by all plans, and as large as the largest needs.
    arena: Option<Box<dyn Allocation>>,
    /// Pinned, for what is fetched.
    results: Option<Box<dyn Allocation>>,
    uploads: Uploads,
    download: Option<LabelId>,
}

/// A plan, with its captures.
pub(super) struct Issued {
    /// They go before the plan, which keeps alive the communicator that they may hold.
    captures: Captures,
    pub plan: Plan,
    /// Libraries load and connect at their first call, which a capture does not allow.
    has_run: bool,
}

impl Issued {
    pub fn new(program: &Program, preparer: &Preparer) -> Result<Self> {
        Ok(Self { captures: Captures::default(), plan: Plan::new(program, preparer, u64::MAX)?, has_run: false })
    }
}

fn reserve(
    memory: &mut Option<Box<dyn Allocation>>,
    accelerator: &dyn Accelerator,
    bytes: usize,
    pinned: bool,
) -> Result<*mut u8> {
    if memory.as_ref().is_none_or(|memory| memory.bytes() < bytes) {
        // The old one goes first, to make room.
        *memory = None;
        *memory = Some(accelerator.allocate(bytes, pinned)?);
    }
    Ok(memory.as_ref().expect("just made").address())
}

impl Streamed {
    pub fn new(tracing: Option<&Tracing>) -> Self {
        let mut uploads = Uploads::default();
        uploads.label = tracing.and_then(|tracing| tracing.upload);
        Self { arena: None, results: None, uploads, download: tracing.and_then(|tracing| tracing.download) }
    }

    pub fn run(&mut self, issued: &mut Issued, run: &Run, scope: &mut Scope, fetched: &mut [Array]) -> Result<()> {
        let accelerator = run.accelerator.expect("planned for it");
        let Issued { captures, plan, has_run } = issued;
        let Plan { main, bases, .. } = &*plan;
        bases[main.arena].store(reserve(&mut self.arena, accelerator, main.arena_bytes, false)?, Relaxed);
        let result_bytes = main.results.iter().map(|result| result.bytes).sum();
        let pinned = reserve(&mut self.results, accelerator, result_bytes, true)?;
        self.bind(accelerator, plan, run, scope)?;

        let frame = Frame { bases, workers: Workers::ALONE, track: run.tracks.first(), run };
        let capture = captures.choose(&frame, main, *has_run && !plan.concurrent)?;
        accelerator.order(Stream::Copy, Stream::Compute)?;
        if let Some(communicator) = run.communicator {
            communicator.begin(run.canceller)?;
        }
        match capture {
            // SAFETY: it was chosen for this frame.
            Some(capture) => unsafe { capture.replay(&frame, main) }?,
            None if plan.concurrent => concurrent::run(plan, run, None)?,
            None => first_run(accelerator, &frame, main)?,
        }
        *has_run = true;

        accelerator.timed(Stream::Compute, self.download, &mut || {
            for (result, place) in main.results.iter().zip(places(main, pinned)) {
                // SAFETY: results stay alive to the end, and each has its own part of the pinned memory.
                unsafe { accelerator.copy(Stream::Compute, result.address(bases), place, result.bytes) }?;
            }
            Ok(())
        })?;

        let mut idle = run.idler();
        self.send_ahead(accelerator, run, scope)?;
        accelerator.synchronize(&mut || self.send_ahead(accelerator, run, scope).and_then(|()| idle()))?;
        for (array, place) in fetched.iter_mut().zip(places(main, pinned)) {
            // SAFETY: the copy is done, and the array has the result's type.
            array.write_bytes(|bytes| unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(place, bytes.len()) })?;
        }
        Ok(())
    }

    /// Tells the plan where its variables and inputs are on the accelerator.
    fn bind(&mut self, accelerator: &dyn Accelerator, plan: &Plan, run: &Run, scope: &mut Scope) -> Result<()> {
        for used in run.variables {
            let address = scope.variables.reside(run.program.variable(used.id), run.device)?;
            plan.bases[Plan::variable_base(run.program, used.id)].store(address, Relaxed);
        }
        for ((base, input), array) in plan.bases.iter().zip(run.program.inputs()).zip(run.inputs) {
            let ticket = input.reader.as_ref().and_then(|reader| scope.reader(reader)).map(|reader| reader.ticket());
            let address = match array {
                Some(array) => self.uploads.take(accelerator, input, array, ticket)?,
                None => std::ptr::null_mut(),
            };
            base.store(address, Relaxed);
        }
        Ok(())
    }

    /// Uploads the readers' next batches, if they have arrived.
    fn send_ahead(&mut self, accelerator: &dyn Accelerator, run: &Run, scope: &mut Scope) -> Result<()> {
        for input in run.program.inputs() {
            let upcoming = input.reader.as_ref().and_then(|reader| scope.reader(reader)?.upcoming(&input.name));
            if let Some((ticket, array)) = upcoming {
                self.uploads.send_ahead(accelerator, input, array, ticket)?;
            }
        }
        Ok(())
    }
}

/// Where each result goes, if they lie end to end from `start` on.
fn places(main: &Routine, start: *mut u8) -> impl Iterator<Item = *mut u8> {
    let mut next = start;
    main.results.iter().map(move |result| {
        let place = next;
        next = next.wrapping_add(result.bytes);
        place
    })
}

/// A library that loads a kernel waits for the GPU, and holds up the process's other GPUs meanwhile. So no collective,
/// which would wait for those, is left under way.
fn first_run(accelerator: &dyn Accelerator, frame: &Frame, main: &Routine) -> Result<()> {
    for instruction in &main.instructions {
        frame.step(instruction)?;
        if let Action::Start(_) = instruction.action {
            accelerator.order(Stream::Communication, Stream::Compute)?;
            accelerator.synchronize(&mut frame.run.idler())?;
        }
    }
    Ok(())
}
