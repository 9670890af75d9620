//! One collective of a plan, as it goes through the rounds of its schedule.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use polyreme_core::communicator::{Communicator, Transfer};
use polyreme_core::device::Launch;
use polyreme_core::ir::Type;
use polyreme_core::{Result, bail, ensure};
use polyreme_profiler::{LabelId, Lanes};

use super::Endpoint;
use crate::collective::{Collective, Kind};
use crate::transport::combine::{Combine, combiner};
use crate::transport::local::Name;
use crate::transport::schedule::{Move, Schedule, Span};
use crate::transport::{Call, Circle, Network, Request, TESTED_AT_ONCE, Wire};

/// A wait spins at first, then lets others that share the core run, and sleeps only once it is long anyway.
const SPINNING: Duration = Duration::from_micros(20);
const YIELDING: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(50);

pub(in crate::transport) struct Flight {
    pub endpoint: Arc<Endpoint>,
    description: Arc<str>,
    schedule: Schedule,
    /// The place of each member.
    places: Vec<usize>,
    circle: Option<Circle>,
    combine: Combine,
    label: Option<LabelId>,
    state: Mutex<State>,
    done: AtomicBool,
}

struct State {
    addresses: Vec<usize>,
    /// For each member that it deals with.
    peers: BTreeMap<usize, Peer>,
    /// The rounds that have begun.
    rounds: usize,
    /// The messages under way within this process.
    local: Vec<Pending>,
    /// Those on the wire, and the request of each.
    remote: Vec<Pending>,
    requests: Vec<Request>,
    started: Instant,
}

/// The names of the last messages to a member, and from it.
#[derive(Default)]
struct Peer {
    sent: Name,
    received: Name,
}

struct Pending {
    place: usize,
    name: Name,
    /// Where it goes, if it is received.
    into: Option<Span>,
}

impl State {
    fn awaited(&self) -> Option<usize> {
        Some(self.remote.first().or(self.local.first())?.place)
    }

    fn bytes(&self, span: Span) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.addresses[span.buffer] + span.offset);
        std::ptr::slice_from_raw_parts_mut(start, span.bytes)
    }

    fn peer(&mut self, member: usize) -> &mut Peer {
        self.peers.get_mut(&member).expect("listed from the schedule")
    }

    fn push_remote(&mut self, message: Pending, request: Request) {
        self.remote.push(message);
        self.requests.push(request);
    }
}

impl Flight {
    pub fn new(endpoint: Arc<Endpoint>, collective: &Collective, inputs: &[&Type], outputs: &[&Type]) -> Self {
        let own = Schedule::new(collective, inputs, outputs, true);
        let label = endpoint.recorder.as_ref().map(|recorder| recorder.label(collective.label(own.sent())));
        let schedule = Schedule::native(collective, inputs, outputs).unwrap_or(own);

        let messages = || schedule.rounds.iter().flat_map(|round| round.sends.iter().chain(&round.receives));
        let most = messages().count() + inputs.len();
        let state = State {
            addresses: Vec::with_capacity(inputs.len() + outputs.len() + 1),
            peers: messages().map(|&(member, _)| (member, Peer::default())).collect(),
            rounds: 0,
            local: Vec::with_capacity(most),
            remote: Vec::with_capacity(most),
            requests: Vec::with_capacity(most),
            started: Instant::now(),
        };

        let combine: Combine = match &collective.kind {
            Kind::AllReduce(sum) | Kind::ReduceScatter(sum, _) => combiner(outputs[0].dtype, sum.reduction),
            _ => |_, _| unreachable!("only reductions add"),
        };
        Self {
            endpoint,
            description: format!("{collective:?}").into(),
            schedule,
            places: collective.group.places.clone(),
            circle: collective.group.circle,
            combine,
            label,
            state: Mutex::new(state),
            done: true.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under it")
    }

    /// # Safety
    /// As for [`Transfer::start`].
    pub unsafe fn begin(self: Arc<Self>, addresses: impl Iterator<Item = *mut u8>) -> Result<()> {
        let endpoint = &self.endpoint;
        let mut traffic = endpoint.traffic();
        self.restart(addresses, &mut traffic.counts);
        traffic.flights.push(self.clone());
        endpoint.in_flight.store(traffic.flights.len(), Relaxed);
        drop(traffic);

        endpoint.activity.resume(Some(&self.description));
        endpoint.progress()
    }

    /// `counts` has, for each place, how many collectives this one has had with it.
    fn restart(&self, addresses: impl Iterator<Item = *mut u8>, counts: &mut [u32]) {
        let mut state = self.state();
        state.addresses.clear();
        state.addresses.extend(addresses.map(<*mut u8>::expose_provenance));
        state.local.clear();
        state.remote.clear();
        state.requests.clear();
        state.rounds = 0;
        state.started = Instant::now();

        for (&member, peer) in &mut state.peers {
            let count = &mut counts[self.places[member]];
            *count = count.wrapping_add(1);
            let first = Name { collective: *count, message: 0 };
            *peer = Peer { sent: first, received: first };
        }
        self.done.store(false, Relaxed);
    }

    /// Goes as far as it can without waiting, and says whether that is the end.
    pub(super) fn poll(&self, lanes: Option<&mut Lanes>) -> Result<bool> {
        let mut state = self.state();
        let has_ended = self.advance(&mut state)?;
        if has_ended && let (Some(lanes), Some(label)) = (lanes, self.label) {
            lanes.record(label, state.started);
        }
        Ok(has_ended)
    }

    /// Lets those who wait for it go on.
    pub(super) fn land(&self) {
        self.done.store(true, Release);
    }

    fn advance(&self, state: &mut State) -> Result<bool> {
        loop {
            self.test_local(state)?;
            self.test_remote(state)?;
            if !state.local.is_empty() || !state.remote.is_empty() {
                return Ok(false);
            }
            if let Some(last) = state.rounds.checked_sub(1) {
                self.apply_moves(state, &self.schedule.rounds[last].after);
            }

            let Some(round) = self.schedule.rounds.get(state.rounds) else { return Ok(true) };
            state.rounds += 1;
            self.apply_moves(state, &round.before);
            for &(member, span) in &round.receives {
                self.receive(state, member, span)?;
            }
            for &(member, span) in &round.sends {
                self.send(state, member, span)?;
            }
            for (call, spans) in &round.calls {
                self.call(state, call, *spans)?;
            }
        }
    }

    fn call(&self, state: &mut State, call: &Call, [from, to]: [Span; 2]) -> Result<()> {
        let (wire, circle) = self.endpoint.network.wire.zip(self.circle).expect("only a circle has calls");
        // SAFETY: the flight has this memory and the call, and no move touches either until the round is done.
        let request = unsafe { wire.call(circle, call, state.bytes(from), state.bytes(to)) }?;
        // It waits for all, and the watchdog finds the silent one among them.
        let place = *self.places.iter().find(|&&place| place != self.endpoint.place).expect("a group has two places");
        state.push_remote(Pending { place, name: Name::default(), into: None }, request);
        Ok(())
    }

    fn apply_moves(&self, state: &State, moves: &[Move]) {
        // SAFETY: the flight has this memory, no message is under way in `to`, and the two lie apart.
        let bytes = |from, to| unsafe { (&*state.bytes(from), &mut *state.bytes(to)) };
        for &step in moves {
            match step {
                Move::Copy(from, to) => {
                    let (from, to) = bytes(from, to);
                    to.copy_from_slice(from);
                }
                Move::Add(_, to) if to.bytes == 0 => {}
                Move::Add(from, to) => {
                    let (from, to) = bytes(from, to);
                    (self.combine)(from, to);
                }
            }
        }
    }

    /// The wire to a place, and its rank, unless it is in this process.
    fn wire_to(&self, place: usize) -> Option<(&'static dyn Wire, usize)> {
        let Network { places, wire, .. } = &*self.endpoint.network;
        let rank = places[place].rank;
        wire.filter(|_| rank != places[self.endpoint.place].rank).map(|wire| (wire, rank))
    }

    fn send(&self, state: &mut State, member: usize, span: Span) -> Result<()> {
        let Endpoint { network, place: own, .. } = &*self.endpoint;
        let place = self.places[member];
        let peer = state.peer(member);
        peer.sent.message += 1;
        let message = Pending { place, name: peer.sent, into: None };

        if let Some((wire, rank)) = self.wire_to(place) {
            let tag = network.tag(wire, message.name.collective, network.lane(*own, place));
            // SAFETY: the flight has this memory, and no move touches it until the round's messages are done.
            let request = unsafe { wire.send(state.bytes(span), rank, tag) }?;
            state.push_remote(message, request);
        } else {
            // SAFETY: likewise.
            unsafe { network.mailbox(*own, place).offer(message.name, state.bytes(span)) };
            state.local.push(message);
        }
        Ok(())
    }

    fn receive(&self, state: &mut State, member: usize, span: Span) -> Result<()> {
        let Endpoint { network, place: own, .. } = &*self.endpoint;
        let place = self.places[member];
        let peer = state.peer(member);
        peer.received.message += 1;
        let message = Pending { place, name: peer.received, into: Some(span) };

        if let Some((wire, rank)) = self.wire_to(place) {
            let tag = network.tag(wire, message.name.collective, network.lane(place, *own));
            // SAFETY: as in `send`.
            let request = unsafe { wire.receive(state.bytes(span), rank, tag) }?;
            state.push_remote(message, request);
        } else {
            state.local.push(message);
        }
        Ok(())
    }

    fn test_local(&self, state: &mut State) -> Result<()> {
        let network = &self.endpoint.network;
        let own = self.endpoint.place;
        for index in (0..state.local.len()).rev() {
            let Pending { place, name, into } = state.local[index];
            let received = match into {
                // SAFETY: as in `send`.
                Some(into) => unsafe { network.mailbox(place, own).take(name, state.bytes(into)) },
                None => network.mailbox(own, place).is_taken(name).then_some(0),
            };
            if let Some(received) = received {
                self.end(&state.local.swap_remove(index), received)?;
            }
        }
        Ok(())
    }

    /// MPI moves all requests whenever it is asked for some, so the oldest will do.
    fn test_remote(&self, state: &mut State) -> Result<()> {
        let Some(wire) = self.endpoint.network.wire else { return Ok(()) };
        while let Some(first) = state.remote.first() {
            let tested = &state.requests[..state.requests.len().min(TESTED_AT_ONCE)];
            let mut received = [None; TESTED_AT_ONCE];
            wire.test_some(tested, &mut |index, bytes| received[index] = Some(bytes))
                .map_err(|error| error.context(self.failure(first)))?;
            if received.iter().all(Option::is_none) {
                break;
            }
            for (index, received) in received.into_iter().enumerate().rev() {
                if let Some(received) = received {
                    state.requests.remove(index);
                    self.end(&state.remote.remove(index), received)?;
                }
            }
        }
        Ok(())
    }

    fn end(&self, message: &Pending, received: usize) -> Result<()> {
        self.endpoint.network.watch.note_progress();
        let due = message.into.map_or(received, |span| span.bytes);
        ensure!(
            received == due,
            Peer,
            "{}\n  it has sent {received} bytes where {due} were due; all must run the same program",
            self.failure(message)
        );
        Ok(())
    }

    /// Tells the watchdog. A process by itself has none, so there this keeps the timeout.
    fn note_long_wait(&self) -> Result<()> {
        let Network { places, wire, watch, .. } = &*self.endpoint.network;
        watch.check()?;
        let Some(awaited) = self.state().awaited() else { return Ok(()) };

        let peer = &places[awaited];
        let waited = self.endpoint.activity.wait(&self.description, Some(peer.rank));
        if waited > watch.timeout() && wire.is_none() {
            let own = &places[self.endpoint.place].name;
            let seconds = watch.timeout().as_secs_f64();
            bail!(
                Peer,
                "{} has been silent for {seconds} s\n  {own} waits for it in {}; is its data source stuck? If it is only slow, raise the timeout",
                peer.name,
                self.description
            );
        }
        Ok(())
    }

    fn failure(&self, message: &Pending) -> String {
        format!("{} failed with {}", self.description, self.endpoint.network.places[message.place].name)
    }
}

impl Transfer for Flight {
    fn scratch(&self) -> usize {
        self.schedule.scratch
    }

    unsafe fn start(self: Arc<Self>, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.begin(launch.addresses()) }
    }

    fn is_done(&self) -> bool {
        self.done.load(Acquire)
    }

    fn idle(&self, since: Instant) -> Result<()> {
        let waited = since.elapsed();
        self.endpoint.progress()?;
        if self.is_done() || waited < SPINNING {
            return Ok(());
        }
        if waited < YIELDING {
            std::thread::yield_now();
            return Ok(());
        }
        self.note_long_wait()?;
        std::thread::sleep(NAP);
        Ok(())
    }
}
