//! What the places of one process share to reach one another and those of other ranks.

use std::sync::Arc;

use polyreme_core::compiler::Budget;

use super::Wire;
use super::local::Mailbox;
use crate::job::Watch;

/// Where a place is.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub rank: usize,
    /// The first rank on its host.
    pub host: usize,
    /// Its number within its process.
    pub local: usize,
    pub name: String,
    /// What tells its GPU from all others, if it has one.
    pub gpu: Option<String>,
    pub budget: Budget,
}

pub(crate) struct Network {
    pub places: Vec<Address>,
    /// The most places in any process.
    width: usize,
    /// From each local place to each other.
    mailboxes: Vec<Mailbox>,
    pub wire: Option<&'static dyn Wire>,
    pub watch: &'static Watch,
}

impl Network {
    pub fn new(places: Vec<Address>, wire: Option<&'static dyn Wire>, watch: &'static Watch) -> Arc<Self> {
        let width = places.iter().map(|place| place.local + 1).max().unwrap_or(1);
        Arc::new(Self {
            places,
            width,
            mailboxes: (0..width * width).map(|_| Mailbox::default()).collect(),
            wire,
            watch,
        })
    }

    /// The number of the way from one place to another, among those between their processes.
    pub(super) fn lane(&self, from: usize, to: usize) -> usize {
        self.places[from].local * self.width + self.places[to].local
    }

    /// That between two places of this process.
    pub(super) fn mailbox(&self, from: usize, to: usize) -> &Mailbox {
        &self.mailboxes[self.lane(from, to)]
    }

    /// Takes back all that a place has offered.
    pub(super) fn withdraw(&self, place: usize) {
        let first = self.places[place].local * self.width;
        for mailbox in &self.mailboxes[first..][..self.width] {
            mailbox.withdraw();
        }
    }

    /// That of the messages in a lane, for a collective of this count. Tag 0 is the watchdog's.
    pub(super) fn tag(&self, wire: &dyn Wire, collective: u32, lane: usize) -> u32 {
        let lanes = self.mailboxes.len() as u32;
        1 + collective % (wire.last_tag() / lanes) * lanes + lane as u32
    }
}
