//! How the ranks choose one capture for a run.
//!
//! NCCL wants all ranks to capture a collective together, and then to launch the graphs of that same capture. But a rank
//! needs a new one whenever its own addresses change, or its own cache drops the plan. So before each run, all tell
//! one another on the host which captures they could replay.

use std::sync::Arc;
use std::time::Instant;

use polyreme_core::communicator::{CAPTURES, CaptureId, Communicator, Offer, Transfer};
use polyreme_core::executor::Canceller;
use polyreme_core::ir::Type;
use polyreme_core::{DType, Memory, Result, bail};

use super::clique::STOPPED;
use crate::collective::{Collective, Group, Kind};
use crate::transport::endpoint::{Endpoint, Flight};

/// An offer as it travels: whether the rank may capture, and then its captures, with 0 for none.
type Ballot = [u64; WORDS];
const WORDS: usize = 1 + CAPTURES;

pub(super) struct Vote {
    flight: Arc<Flight>,
    /// `None` after a failure.
    buffers: Option<Buffers>,
    /// The last capture that all have made.
    latest: CaptureId,
}

struct Buffers {
    own: Box<Ballot>,
    all: Vec<Ballot>,
    scratch: Memory,
}

impl Vote {
    pub fn new(endpoint: &Endpoint, group: &Arc<Group>) -> Result<Self> {
        let ranks = group.places.len();
        let own = Type::fixed(DType::I64, &[WORDS]);
        let all = Type::fixed(DType::I64, &[ranks * WORDS]);
        let cuts = group.deal((0..=ranks).map(|rank| rank * WORDS));
        let gather =
            Collective::new(Kind::AllGather(vec![cuts]), "the choice of a CUDA graph", group, vec![all.clone()]);
        let flight = endpoint.flight(&gather, &[&own], &[&all]);
        let scratch = Memory::zeroed(flight.scratch())?;
        let buffers = Buffers { own: Box::default(), all: vec![Ballot::default(); ranks], scratch };
        Ok(Self { flight, buffers: Some(buffers), latest: CaptureId(0) })
    }

    /// As [`JointCaptures::agree`](polyreme_core::communicator::JointCaptures::agree).
    pub fn hold(&mut self, offer: Offer, canceller: &Canceller) -> Result<Option<CaptureId>> {
        let Some(mut buffers) = self.buffers.take() else { bail!(Cancelled, "{STOPPED}") };
        *buffers.own = ballot(offer);
        // SAFETY: after a failure they are never freed.
        if let Err(error) = unsafe { self.gather(&mut buffers, canceller) } {
            self.flight.endpoint.abandon();
            std::mem::forget(buffers);
            return Err(error);
        }
        let buffers = self.buffers.insert(buffers);
        Ok(decide(&buffers.all, &mut self.latest))
    }

    /// # Safety
    /// If it fails, the buffers stay as they are for good, because MPI may still touch them.
    unsafe fn gather(&self, buffers: &mut Buffers, canceller: &Canceller) -> Result<()> {
        let addresses =
            [buffers.own.as_mut_ptr().cast(), buffers.all.as_mut_ptr().cast(), buffers.scratch.as_mut_ptr()];
        // SAFETY: they have the flight's sizes, and are borrowed until it is done. Otherwise the caller's promise holds.
        unsafe { self.flight.clone().begin(addresses.into_iter()) }?;
        let since = Instant::now();
        while !self.flight.is_done() {
            canceller.check()?;
            self.flight.idle(since)?;
        }
        Ok(())
    }
}

fn ballot(offer: Offer) -> Ballot {
    let mut ballot = Ballot::default();
    ballot[0] = offer.may_capture.into();
    for (word, id) in ballot[1..].iter_mut().zip(offer.fitting) {
        *word = id.map_or(0, |CaptureId(number)| number);
    }
    ballot
}

/// Each rank has the same ballots in the same order, and so comes to the same choice.
fn decide(ballots: &[Ballot], latest: &mut CaptureId) -> Option<CaptureId> {
    if ballots.iter().any(|ballot| ballot[0] == 0) {
        return None;
    }
    let fits_all = |number: &&u64| **number != 0 && ballots.iter().all(|ballot| ballot[1..].contains(number));
    if let Some(&number) = ballots[0][1..].iter().find(fits_all) {
        return Some(CaptureId(number));
    }
    latest.0 += 1;
    Some(*latest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_is_replayed_only_if_it_fits_every_rank() {
        let choice = |ballots: [Ballot; 2]| decide(&ballots, &mut CaptureId(7));
        assert_eq!(choice([[1, 2, 3, 0, 0], [1, 0, 0, 3, 0]]), Some(CaptureId(3)));
        assert_eq!(choice([[1, 2, 0, 0, 0], [1, 3, 0, 0, 0]]), Some(CaptureId(8)));
        assert_eq!(choice([[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]), Some(CaptureId(8)));
        assert_eq!(choice([[1, 2, 0, 0, 0], [0, 0, 0, 0, 0]]), None);
    }
}
