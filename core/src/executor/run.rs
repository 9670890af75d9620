//! What either engine has at hand during one run, and how it waits for other places.

use std::sync::Arc;
use std::time::Instant;

use polyreme_profiler::{LabelId, Track};

use super::Canceller;
use super::binding::Use;
use crate::accelerator::Accelerator;
use crate::at_once::Surroundings;
use crate::communicator::{Communicator, Transfer};
use crate::device::Device;
use crate::ir::Program;
use crate::{Array, Result};

pub(super) struct Run<'a> {
    pub device: &'a Arc<dyn Device>,
    /// That of the device, looked up once.
    pub accelerator: Option<&'a dyn Accelerator>,
    pub communicator: Option<&'a dyn Communicator>,
    pub program: &'a Program,
    pub inputs: &'a [Option<Array>],
    pub variables: &'a [Use],
    pub tracks: &'a [Track],
    /// The label of the time in which a place can only wait for others.
    pub stall: Option<LabelId>,
    pub canceller: &'a Canceller,
}

impl Run<'_> {
    #[inline]
    pub fn progress(&self) -> Result<()> {
        self.communicator.map_or(Ok(()), Communicator::progress)
    }

    pub fn idle(&self, transfer: &dyn Transfer, since: Instant) -> Result<()> {
        self.canceller.check()?;
        transfer.idle(since)
    }

    /// What to do while waiting for an accelerator. Kernels end by themselves, unless they wait for other places.
    pub fn idler(&self) -> impl FnMut() -> Result<()> {
        let since = Instant::now();
        move || match self.communicator {
            Some(communicator) => self.canceller.check().and_then(|()| communicator.idle(since)),
            None => {
                std::thread::yield_now();
                Ok(())
            }
        }
    }

    /// Ends a stall, if there has been one.
    pub fn record_stall(&self, since: Option<Instant>, track: Option<&Track>) {
        if let (Some(track), Some(label), Some(since)) = (track, self.stall, since) {
            track.record(label, since);
        }
    }

    /// For where there is nothing else to do: in a nested block, and in the sequential engine.
    pub fn await_transfer(&self, transfer: &dyn Transfer, track: Option<&Track>) -> Result<()> {
        let mut stalled = None;
        while !transfer.join()? {
            self.idle(transfer, *stalled.get_or_insert_with(Instant::now))?;
        }
        self.record_stall(stalled, track);
        Ok(())
    }
}

impl Surroundings for Run<'_> {
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        self.accelerator
    }

    fn synchronize(&self) -> Result<()> {
        self.accelerator.map_or(Ok(()), |accelerator| accelerator.synchronize(&mut self.idler()))
    }

    fn abandon(&self) -> bool {
        self.communicator.is_some_and(Communicator::abandon)
    }
}
