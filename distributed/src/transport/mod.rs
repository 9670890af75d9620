//! Moves the bytes of collectives: through memory between the places of a process, over MPI between ranks, and
//! through NCCL between GPUs.
//!
//! A collective is rounds of messages between two places, which [`schedule`] works out beforehand, or on request calls
//! of MPI's own collectives.

mod endpoint;
mod local;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod nccl;
mod schedule;
mod staged;

pub(crate) use endpoint::{Endpoint, Network};
use polyreme_core::Result;
use polyreme_core::ir::Type;
pub(crate) use schedule::Call;
pub(crate) use staged::Staged;

/// The bytes that a place sends in a collective.
pub(crate) fn sent_bytes(collective: &crate::collective::Collective, inputs: &[&Type], outputs: &[&Type]) -> usize {
    schedule::Schedule::new(collective, inputs, outputs, false).sent()
}

/// The scratch memory that a place needs for it.
pub(crate) fn scratch_bytes(collective: &crate::collective::Collective, inputs: &[&Type], outputs: &[&Type]) -> usize {
    let native = schedule::Schedule::native(collective, inputs, outputs);
    native.unwrap_or_else(|| schedule::Schedule::new(collective, inputs, outputs, true)).scratch
}

/// A message under way between two ranks.
#[derive(Clone, Copy)]
pub(crate) struct Request(#[cfg_attr(not(feature = "mpi"), expect(dead_code))] pub usize);

/// Some ranks that make MPI's own collectives together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Circle(#[cfg_attr(not(feature = "mpi"), expect(dead_code))] pub usize);

/// The most requests that [`Wire::test_some`] takes.
pub(crate) const TESTED_AT_ONCE: usize = 64;

/// Messages between ranks. Those of one tag arrive in order. Any thread may call it.
pub(crate) trait Wire: Send + Sync {
    /// # Safety
    /// The bytes stay as they are until the request is done.
    unsafe fn send(&self, bytes: *const [u8], rank: usize, tag: u32) -> Result<Request>;

    /// # Safety
    /// Nothing else touches the bytes until the request is done.
    unsafe fn receive(&self, bytes: *mut [u8], rank: usize, tag: u32) -> Result<Request>;

    /// If the request is done, the bytes that it has received. It must not be used again then.
    fn test(&self, request: &mut Request) -> Result<Option<usize>>;

    /// The same for several, in one call. `done` gets the position of each that is done, and its bytes.
    fn test_some(&self, requests: &[Request], done: &mut dyn FnMut(usize, usize)) -> Result<()>;

    /// The circle of those ranks that give the same colour, in their order. All ranks must call it together.
    fn circle(&self, colour: usize) -> Result<Circle>;

    /// Starts one of the library's collectives.
    ///
    /// # Safety
    /// As for a send of `from` and a receive of `to`. The call lives as long.
    unsafe fn call(&self, circle: Circle, call: &Call, from: *const [u8], to: *mut [u8]) -> Result<Request>;

    /// The sender and length of a message that nobody has asked for yet.
    fn probe(&self, tag: u32) -> Result<Option<(usize, usize)>>;

    /// The largest tag.
    fn last_tag(&self) -> u32;

    /// Ends its use, together with all other ranks.
    fn close(&self);

    /// Has the launcher end all ranks.
    fn abort(&self);
}
