//! A place's communicator on the host: it runs schedules, and moves them on whenever it is polled.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use polyreme_core::communicator::{Communicator, Transfer};
use polyreme_core::device::Launch;
use polyreme_core::ir::Type;
use polyreme_core::ops::{Op, Reduction};
use polyreme_core::{Array, DType, Memory, Result, bail, bf16, ensure};
use polyreme_profiler::{LabelId, Lanes, Recorder};

use super::local::{Mailbox, Name};
use super::schedule::{Move, Schedule, Span};
use super::{Call, Circle, Request, TESTED_AT_ONCE, Wire};
use crate::collective::{Collective, Kind};
use crate::job::{Activity, Watch};
use crate::mesh::Address;

/// What the places of one process share.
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

    fn lane(&self, from: usize, to: usize) -> usize {
        self.places[from].local * self.width + self.places[to].local
    }

    /// Tag 0 is the watchdog's.
    fn tag(&self, wire: &dyn Wire, count: u32, lane: usize) -> u32 {
        let lanes = self.mailboxes.len() as u32;
        1 + count % (wire.last_tag() / lanes) * lanes + lane as u32
    }
}

pub(crate) struct Endpoint {
    own: Weak<Self>,
    place: usize,
    network: Arc<Network>,
    activity: Arc<Activity>,
    traffic: Mutex<Traffic>,
    /// The length of the list of flights, which kernels look at without taking the lock.
    in_flight: AtomicUsize,
    recorder: Option<Recorder>,
}

struct Traffic {
    flights: Vec<Arc<Flight>>,
    /// For each place, how many collectives this one has had with it.
    counts: Vec<u32>,
    lanes: Option<Lanes>,
}

/// One collective of a plan.
pub(super) struct Flight {
    pub endpoint: Arc<Endpoint>,
    description: Arc<str>,
    schedule: Schedule,
    /// The place of each member.
    places: Vec<usize>,
    circle: Option<Circle>,
    combine: fn(&[u8], &mut [u8]),
    label: Option<LabelId>,
    state: Mutex<State>,
    done: AtomicBool,
}

struct State {
    addresses: Vec<usize>,
    /// For each member that it deals with: its count, and the messages so far to that member and from it.
    peers: BTreeMap<usize, (u32, [usize; 2])>,
    /// The rounds that have begun.
    rounds: usize,
    /// The messages under way within this process.
    local: Vec<Pending>,
    /// Those on the wire, and the request of each.
    remote: Vec<Pending>,
    requests: Vec<Request>,
    started: Instant,
}

struct Pending {
    place: usize,
    name: Name,
    /// Where it goes, if it is received.
    into: Option<Span>,
}

impl Endpoint {
    pub fn new(
        network: &Arc<Network>,
        place: usize,
        activity: Arc<Activity>,
        tracing: Option<(Recorder, String)>,
    ) -> Arc<Self> {
        let lanes = tracing.as_ref().map(|(recorder, prefix)| recorder.lanes(&format!("{prefix}communication")));
        Arc::new_cyclic(|own| Self {
            own: own.clone(),
            place,
            network: network.clone(),
            activity,
            traffic: Mutex::new(Traffic { flights: Vec::new(), counts: vec![0; network.places.len()], lanes }),
            in_flight: 0.into(),
            recorder: tracing.map(|(recorder, _)| recorder),
        })
    }

    /// Runs a collective of arrays to its end.
    pub fn exchange(&self, collective: &Collective, inputs: &[Array]) -> Result<Vec<Array>> {
        let types: Vec<Type> = inputs.iter().map(Type::of).collect();
        let flight =
            self.flight(collective, &types.iter().collect::<Vec<_>>(), &collective.outputs.iter().collect::<Vec<_>>());
        let mut outputs: Vec<Array> =
            collective.outputs.iter().map(|ty| Array::zeros(ty.dtype, &ty.shape.sizes())).collect::<Result<_>>()?;
        let (mut scratch, since) = (Memory::zeroed(flight.schedule.scratch)?, Instant::now());
        let written: Vec<*mut u8> =
            outputs.iter_mut().map(|output| output.write_bytes(<[u8]>::as_mut_ptr)).collect::<Result<_>>()?;
        let addresses =
            inputs.iter().map(|input| input.bytes().as_ptr().cast_mut()).chain(written).chain([scratch.as_mut_ptr()]);
        // SAFETY: the memory is held, untouched, until the flight is done, or for good.
        let mut outcome = unsafe { flight.clone().begin(addresses) };
        while outcome.is_ok() && !flight.is_done() {
            outcome = flight.idle(since);
        }
        if let Err(error) = outcome {
            self.abandon();
            std::mem::forget((inputs.to_vec(), outputs, scratch));
            return Err(error);
        }
        Ok(outputs)
    }

    pub(super) fn flight(&self, collective: &Collective, inputs: &[&Type], outputs: &[&Type]) -> Arc<Flight> {
        let own = Schedule::new(collective, inputs, outputs, true);
        let label = self.recorder.as_ref().map(|recorder| recorder.label(collective.label(own.sent())));
        let schedule = Schedule::native(collective, inputs, outputs).unwrap_or(own);
        let messages = || schedule.rounds.iter().flat_map(|round| round.sends.iter().chain(&round.receives));
        let most = messages().count() + inputs.len();
        let state = State {
            addresses: Vec::with_capacity(inputs.len() + outputs.len() + 1),
            peers: messages().map(|&(member, _)| (member, (0, [0; 2]))).collect(),
            rounds: 0,
            local: Vec::with_capacity(most),
            remote: Vec::with_capacity(most),
            requests: Vec::with_capacity(most),
            started: Instant::now(),
        };
        Arc::new(Flight {
            endpoint: self.own.upgrade().expect("it is borrowed"),
            description: format!("{collective:?}").into(),
            places: collective.group.places.clone(),
            circle: collective.group.circle,
            combine: match &collective.kind {
                Kind::AllReduce(sum) | Kind::ReduceScatter(sum, _) => combiner(outputs[0].dtype, sum.reduction),
                _ => |_, _| unreachable!("only reductions add"),
            },
            schedule,
            label,
            state: Mutex::new(state),
            done: true.into(),
        })
    }
}

/// The function that combines one buffer into another. It gives the bits that the kernels of the same ops do.
fn combiner(dtype: DType, reduction: Reduction) -> fn(&[u8], &mut [u8]) {
    macro_rules! of {
        ($T:ty, $plus:expr) => {{
            fn each(from: &[u8], to: &mut [u8], combine: impl Fn($T, $T) -> $T) {
                bytemuck::cast_slice_mut(to)
                    .iter_mut()
                    .zip(bytemuck::cast_slice(from))
                    .for_each(|(a, &b)| *a = combine(*a, b));
            }
            match reduction {
                Reduction::Max => {
                    |from, to| each(from, to, |a, b| if a > b || a.partial_cmp(&a).is_none() { a } else { b })
                }
                Reduction::Min => {
                    |from, to| each(from, to, |a, b| if a < b || a.partial_cmp(&a).is_none() { a } else { b })
                }
                _ => |from, to| each(from, to, $plus),
            }
        }};
    }
    match dtype {
        DType::F32 => of!(f32, |a, b| a + b),
        DType::F64 => of!(f64, |a, b| a + b),
        DType::Bf16 => of!(bf16, |a, b| a + b),
        DType::I32 => of!(i32, i32::wrapping_add),
        DType::I64 => of!(i64, i64::wrapping_add),
        _ => of!(u8, u8::wrapping_add),
    }
}

impl Communicator for Endpoint {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Arc<dyn Transfer>> {
        Ok(self.flight(op.downcast().expect("distribution has made it"), inputs, outputs))
    }

    fn progress(&self) -> Result<()> {
        let Some(mut traffic) = (self.in_flight.load(Relaxed) > 0).then(|| self.traffic.try_lock().ok()).flatten()
        else {
            return Ok(());
        };
        let (Traffic { flights, lanes, .. }, mut index) = (&mut *traffic, 0);
        while let Some(flight) = flights.get(index) {
            let mut state = flight.state.lock().expect("nothing panics under it");
            if !flight.advance(&mut state)? {
                index += 1;
                continue;
            }
            lanes.as_mut().zip(flight.label).into_iter().for_each(|(lanes, label)| lanes.record(label, state.started));
            drop(state);
            self.activity.resume(None);
            flights.remove(index).done.store(true, Release);
        }
        self.in_flight.store(flights.len(), Relaxed);
        Ok(())
    }

    fn reset(&self) {
        self.abandon();
        self.traffic.lock().expect("nothing panics under it").counts.fill(0);
    }

    fn abandon(&self) -> bool {
        let Network { mailboxes, width, places, wire, .. } = &*self.network;
        mailboxes[places[self.place].local * width..][..*width].iter().for_each(Mailbox::withdraw);
        self.in_flight.store(0, Relaxed);
        self.traffic.lock().expect("nothing panics under it").flights.drain(..).count() > 0 && wire.is_some()
    }
}

impl State {
    fn awaited(&self) -> Option<usize> {
        Some(self.remote.first().or(self.local.first())?.place)
    }

    fn bytes(&self, span: Span) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(self.addresses[span.buffer] + span.offset),
            span.bytes,
        )
    }
}

impl Flight {
    /// # Safety
    /// As for [`Transfer::start`].
    pub unsafe fn begin(self: Arc<Self>, addresses: impl Iterator<Item = *mut u8>) -> Result<()> {
        let endpoint = &self.endpoint;
        let (mut traffic, mut state) = (
            endpoint.traffic.lock().expect("nothing panics under it"),
            self.state.lock().expect("nothing panics under it"),
        );
        state.addresses.clear();
        state.addresses.extend(addresses.map(<*mut u8>::expose_provenance));
        state.local.clear();
        state.remote.clear();
        state.requests.clear();
        (state.rounds, state.started) = (0, Instant::now());
        for (&member, peer) in &mut state.peers {
            let count = &mut traffic.counts[self.places[member]];
            *count = count.wrapping_add(1);
            *peer = (*count, [0; 2]);
        }
        self.done.store(false, Relaxed);
        traffic.flights.push(self.clone());
        endpoint.in_flight.store(traffic.flights.len(), Relaxed);
        drop((state, traffic));
        endpoint.activity.resume(Some(&self.description));
        endpoint.progress()
    }

    /// Goes as far as it can without waiting, and says whether that is the end.
    fn advance(&self, state: &mut State) -> Result<bool> {
        loop {
            self.test_local(state)?;
            self.test_remote(state)?;
            if !state.local.is_empty() || !state.remote.is_empty() {
                return Ok(false);
            }
            if let Some(last) = state.rounds.checked_sub(1) {
                self.make(state, &self.schedule.rounds[last].after);
            }

            let Some(round) = self.schedule.rounds.get(state.rounds) else { return Ok(true) };
            state.rounds += 1;
            self.make(state, &round.before);
            round.receives.iter().try_for_each(|&(member, span)| self.post(state, member, span, true))?;
            round.sends.iter().try_for_each(|&(member, span)| self.post(state, member, span, false))?;
            round.calls.iter().try_for_each(|(call, spans)| self.call(state, call, *spans))?;
        }
    }

    fn call(&self, state: &mut State, call: &Call, [from, to]: [Span; 2]) -> Result<()> {
        let (wire, circle) = self.endpoint.network.wire.zip(self.circle).expect("only a circle has calls");
        // SAFETY: the flight has this memory and the call, and no move touches either until the round is done.
        let request = unsafe { wire.call(circle, call, state.bytes(from), state.bytes(to)) }?;
        state.requests.push(request);
        // It waits for all, and the watchdog finds the silent one among them.
        let place = *self.places.iter().find(|&&place| place != self.endpoint.place).expect("a group has two places");
        state.remote.push(Pending { place, name: Name::default(), into: None });
        Ok(())
    }

    fn make(&self, state: &State, moves: &[Move]) {
        for step @ &(Move::Copy(from, to) | Move::Add(from, to)) in moves {
            // SAFETY: the flight has this memory, no message is under way in `to`, and the two lie apart.
            let (from, to) = unsafe { (&*state.bytes(from), &mut *state.bytes(to)) };
            match step {
                Move::Add(..) if !to.is_empty() => (self.combine)(from, to),
                _ => to.copy_from_slice(from),
            }
        }
    }

    fn post(&self, state: &mut State, member: usize, span: Span, receives: bool) -> Result<()> {
        let (network, own, place, bytes) =
            (&self.endpoint.network, self.endpoint.place, self.places[member], state.bytes(span));
        let (count, messages) = state.peers.get_mut(&member).expect("listed from the schedule");
        messages[usize::from(receives)] += 1;
        let (name, rank) = ((*count, messages[usize::from(receives)]), network.places[place].rank);
        let lane = if receives { network.lane(place, own) } else { network.lane(own, place) };
        // SAFETY: the flight has this memory, and no move touches it until the round's messages are done.
        let request = unsafe {
            match network.wire.filter(|_| rank != network.places[own].rank) {
                Some(wire) if receives => Some(wire.receive(bytes, rank, network.tag(wire, name.0, lane))?),
                Some(wire) => Some(wire.send(bytes, rank, network.tag(wire, name.0, lane))?),
                None if receives => None,
                None => {
                    network.mailboxes[lane].offer(name, bytes);
                    None
                }
            }
        };
        let pending = Pending { place, name, into: receives.then_some(span) };
        if let Some(request) = request {
            state.requests.push(request);
            state.remote.push(pending);
        } else {
            state.local.push(pending);
        }
        Ok(())
    }

    fn test_local(&self, state: &mut State) -> Result<()> {
        let network = &self.endpoint.network;
        let own = self.endpoint.place;
        for index in (0..state.local.len()).rev() {
            let Pending { place, name, into } = state.local[index];
            let received = match into {
                // SAFETY: as in `post`.
                Some(into) => unsafe { network.mailboxes[network.lane(place, own)].take(name, state.bytes(into)) },
                None => network.mailboxes[network.lane(own, place)].is_taken(name).then_some(0),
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

    /// It spins at first, then lets others that share the core run, and sleeps only in a wait that is long anyway.
    fn idle(&self, since: Instant) -> Result<()> {
        let (Network { places, wire, watch, .. }, waited) = (&*self.endpoint.network, since.elapsed());
        self.endpoint.progress()?;
        if self.is_done() || waited < Duration::from_micros(20) {
            return Ok(());
        }
        if waited < Duration::from_millis(50) {
            std::thread::yield_now();
            return Ok(());
        }
        watch.check()?;
        let awaited = self.state.lock().expect("nothing panics under it").awaited();
        if let Some(peer) = awaited.map(|place| &places[place])
            && self.endpoint.activity.wait(&self.description, Some(peer.rank)) > watch.timeout()
            && wire.is_none()
        {
            let (own, seconds) = (&places[self.endpoint.place].name, watch.timeout().as_secs_f64());
            bail!(
                Peer,
                "{} has been silent for {seconds} s\n  {own} waits for it in {}; is its data source stuck? If it is only slow, raise the timeout",
                peer.name,
                self.description
            );
        }
        std::thread::sleep(Duration::from_micros(50));
        Ok(())
    }
}
