//! Moves the bytes of collectives: through memory between the places of a process, over MPI between ranks, and
//! through NCCL between GPUs.
//!
//! Every collective is rounds of messages between two places, which [`schedule`] works out beforehand. MPI's own
//! collectives are not used: they choose the order of a sum, and most do not move until they are waited for.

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
pub(crate) use staged::Staged;

/// The bytes that a place sends in a collective.
pub(crate) fn sent_bytes(collective: &crate::collective::Collective, inputs: &[&Type], outputs: &[&Type]) -> usize {
    schedule::Schedule::new(collective, inputs, outputs, false).sent()
}

/// The scratch memory that a place needs for it.
pub(crate) fn scratch_bytes(collective: &crate::collective::Collective, inputs: &[&Type], outputs: &[&Type]) -> usize {
    schedule::Schedule::new(collective, inputs, outputs, true).scratch
}

/// A message under way between two ranks.
pub(crate) struct Request(#[cfg_attr(not(feature = "mpi"), expect(dead_code))] pub usize);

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

    /// The sender and length of a message that nobody has asked for yet.
    fn probe(&self, tag: u32) -> Result<Option<(usize, usize)>>;

    /// The largest tag.
    fn last_tag(&self) -> u32;

    /// Ends its use, together with all other ranks.
    fn close(&self);

    /// Has the launcher end all ranks.
    fn abort(&self);
}
