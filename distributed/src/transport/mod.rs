//! Moves the bytes of collectives: through memory between the places of a process, over MPI between ranks, and
//! through NCCL between GPUs.
//!
//! A collective is rounds of messages between two places, which [`schedule`] works out beforehand, or on request calls
//! of MPI's own collectives.

mod combine;
mod endpoint;
mod local;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod nccl;
mod network;
mod schedule;
mod staged;

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::Mutex;

pub(crate) use endpoint::Endpoint;
pub(crate) use network::{Address, Network};
use polyreme_core::Result;
use polyreme_core::ir::Type;
pub(crate) use schedule::Call;
use schedule::Schedule;
pub(crate) use staged::Staged;

use crate::collective::{Circle, Collective, Kind};

/// The bytes that a place sends in a collective.
pub(crate) fn sent_bytes(collective: &Collective, inputs: &[&Type], outputs: &[&Type]) -> usize {
    Schedule::new(collective, inputs, outputs, false).sent()
}

/// The scratch memory that one place needs for its collectives. Working one out takes long among hundreds of places, and
/// layers repeat, so the answers are kept.
#[derive(Default)]
pub(crate) struct ScratchSizes(Mutex<HashMap<Likeness, usize>>);

/// Collectives that agree in this need about the same.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    kind: Discriminant<Kind>,
    places: Vec<usize>,
    /// Of the inputs, and then the outputs.
    bytes: Vec<usize>,
}

impl ScratchSizes {
    pub fn of(&self, collective: &Collective, inputs: &[&Type], outputs: &[&Type]) -> usize {
        let likeness = Likeness {
            kind: discriminant(&collective.kind),
            places: collective.group.places.clone(),
            bytes: inputs.iter().chain(outputs).map(|ty| ty.bytes()).collect(),
        };
        let mut known = self.0.lock().expect("nothing panics under it");
        *known.entry(likeness).or_insert_with(|| {
            let native = Schedule::native(collective, inputs, outputs);
            native.unwrap_or_else(|| Schedule::new(collective, inputs, outputs, true)).scratch
        })
    }
}

/// A message under way between two ranks.
#[derive(Clone, Copy)]
pub(crate) struct Request(#[cfg_attr(not(feature = "mpi"), expect(dead_code))] pub usize);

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
