//! The communicator of a GPU among places that are not all GPUs: its tensors pass through the host's memory.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use polyreme_core::Result;
use polyreme_core::accelerator::{Accelerator, Allocation, Stream};
use polyreme_core::communicator::{Communicator, Transfer};
use polyreme_core::device::Launch;
use polyreme_core::ir::Type;
use polyreme_core::ops::Op;
use polyreme_devices::cuda::Cuda;

use super::endpoint::{Endpoint, Flight};

pub(crate) struct Staged {
    pub endpoint: Arc<Endpoint>,
    pub device: Cuda,
}

struct StagedTransfer {
    flight: Arc<Flight>,
    device: Cuda,
    /// Pinned: for each input, each output, and the flight's scratch.
    copies: Vec<Box<dyn Allocation>>,
    inputs: usize,
    /// The addresses of the outputs, until they have been uploaded.
    due: Mutex<Vec<usize>>,
}

impl Communicator for Staged {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Arc<dyn Transfer>> {
        let flight = self.endpoint.flight(op.downcast().expect("distribution has made it"), inputs, outputs);
        let sizes = inputs.iter().chain(outputs).map(|ty| ty.bytes()).chain([flight.scratch()]);
        let copies = sizes.map(|bytes| self.device.allocate(bytes, true)).collect::<Result<_>>()?;
        Ok(Arc::new(StagedTransfer {
            flight,
            device: self.device.clone(),
            copies,
            inputs: inputs.len(),
            due: Mutex::default(),
        }))
    }

    fn progress(&self) -> Result<()> {
        self.endpoint.progress()
    }

    fn abandon(&self) -> bool {
        self.endpoint.abandon()
    }

    fn reset(&self) {
        self.endpoint.reset();
    }
}

impl Transfer for StagedTransfer {
    fn scratch(&self) -> usize {
        0
    }

    unsafe fn start(self: Arc<Self>, launch: &Launch) -> Result<()> {
        let mut addresses = launch.addresses();
        for (copy, input) in self.copies[..self.inputs].iter().zip(&mut addresses) {
            // SAFETY: the caller keeps the input, and the copy is this transfer's own.
            unsafe { self.device.copy(Stream::Compute, input, copy.address(), copy.bytes()) }?;
        }
        let mut due = self.due.lock().expect("nothing panics under it");
        due.clear();
        due.extend(addresses.take(self.copies.len() - self.inputs - 1).map(<*mut u8>::addr));
        // It also lets the uploads of an earlier trip end, before their memory is written again.
        self.device.synchronize(&mut || self.flight.endpoint.progress())?;
        // SAFETY: the copies live as long as the plan, which is kept for good if the flight is abandoned.
        unsafe { self.flight.clone().begin(self.copies.iter().map(|copy| copy.address())) }
    }

    fn is_done(&self) -> bool {
        self.flight.is_done()
    }

    fn join(&self) -> Result<bool> {
        if !self.is_done() {
            return Ok(false);
        }
        for (copy, output) in
            self.copies[self.inputs..].iter().zip(self.due.lock().expect("nothing panics under it").drain(..))
        {
            // SAFETY: the outputs are still this transfer's, and later kernels come after this on their stream.
            unsafe {
                self.device.copy(
                    Stream::Compute,
                    copy.address(),
                    std::ptr::without_provenance_mut(output),
                    copy.bytes(),
                )
            }?;
        }
        Ok(true)
    }

    fn idle(&self, since: Instant) -> Result<()> {
        self.flight.idle(since)
    }
}
