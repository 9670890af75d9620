//! The messages between the ranks' watchdogs. Nothing here waits.

use std::ops::Range;

use polyreme_core::Result;
use serde::{Deserialize, Serialize};

use super::watch::Status;
use crate::transport::{Request, Wire};

const TAG: u32 = 0;

#[derive(Deserialize, Serialize)]
pub(super) enum Message {
    Beat(Status),
    Failure,
    /// The job ends, and this rank tells why.
    Verdict {
        teller: usize,
    },
    /// All ranks have left.
    Farewell,
    /// All ranks are to send their parts of what is to be saved.
    Rescue,
    Part(String),
    Saved,
}

/// A message on its way.
struct Letter {
    request: Request,
    peer: usize,
    bytes: Vec<u8>,
}

pub(super) struct Mailbox {
    wire: &'static dyn Wire,
    rank: usize,
    outbox: Vec<Letter>,
    inbox: Vec<Letter>,
}

impl Mailbox {
    pub fn new(wire: &'static dyn Wire, rank: usize) -> Self {
        Self { wire, rank, outbox: Vec::new(), inbox: Vec::new() }
    }

    /// Sends a message to these ranks, but for this one.
    pub fn post(&mut self, message: &Message, receivers: Range<usize>) -> Result<()> {
        let bytes = serde_json::to_vec(message).expect("only strings and numbers");
        for peer in receivers.filter(|&peer| peer != self.rank) {
            let bytes = bytes.clone();
            // SAFETY: the bytes are only freed once the request is done.
            let request = unsafe { self.wire.send(&raw const bytes[..], peer, TAG) }?;
            self.outbox.push(Letter { request, peer, bytes });
        }
        Ok(())
    }

    /// The messages that have arrived, each with its sender.
    pub fn collect(&mut self) -> Result<Vec<(usize, Message)>> {
        // MPI may take in only so much in one call, and find it in the next.
        for _ in 0..3 {
            while let Some((peer, len)) = self.wire.probe(TAG)? {
                let mut bytes = vec![0; len];
                // SAFETY: the bytes are only freed once the request is done.
                let request = unsafe { self.wire.receive(&raw mut bytes[..], peer, TAG) }?;
                self.inbox.push(Letter { request, peer, bytes });
            }
        }

        let is_done = |letter: &mut Letter| self.wire.test(&mut letter.request).is_ok_and(|done| done.is_some());
        self.outbox.retain_mut(|letter| !is_done(letter));
        let open = |letter: Letter| Some((letter.peer, serde_json::from_slice(&letter.bytes).ok()?));
        Ok(self.inbox.extract_if(.., is_done).filter_map(open).collect())
    }

    pub fn is_sending(&self) -> bool {
        !self.outbox.is_empty()
    }
}

/// MPI may still use the bytes of what is under way.
impl Drop for Mailbox {
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut self.outbox));
        std::mem::forget(std::mem::take(&mut self.inbox));
    }
}
