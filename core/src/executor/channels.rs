//! The channels of one run, and the fibers that wait on them. The rules are Go's.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;

use smallvec::SmallVec;

use crate::ir::{Case, Communication, Origin, Type};
use crate::{Error, Result, ensure, error};

/// The bytes of a tensor. None at all stand for zeros.
pub(super) type Payload = SmallVec<[u8; 16]>;

/// The outputs of a communication.
pub(super) type Reply = Result<Vec<Payload>>;

/// A communication with its inputs.
pub(super) struct ChannelCall<'a> {
    pub what: &'a Communication,
    pub origin: &'a Origin,
    pub inputs: Vec<Payload>,
}

/// The number of the fiber that runs the main block.
pub(super) const MAIN: usize = 0;

struct Channel<'a> {
    ty: &'a Type,
    capacity: usize,
    closed: bool,
    buffer: VecDeque<Payload>,
    /// Those that wait to receive, and to send.
    waiting: [VecDeque<Waiting>; 2],
}

struct Waiting {
    fiber: usize,
    case: usize,
}

/// One or several cases, of which one is to be done.
struct Exchange<'a> {
    cases: &'a [Case],
    origin: &'a Origin,
    /// One for each case.
    offers: SmallVec<[Offer; 1]>,
}

struct Offer {
    channel: usize,
    /// What it would send.
    payload: Payload,
}

impl Exchange<'_> {
    /// The outputs when `case` was done. What is `received` is `None` if the channel is closed.
    fn reply(&self, case: usize, received: Option<Payload>) -> Reply {
        let mut outputs =
            vec![Payload::from_slice(&(case as i64).to_ne_bytes()), Payload::from_slice(&[received.is_some().into()])];
        let mut received = received.unwrap_or_default();
        let receiving = (0..self.cases.len()).filter(|&own| !self.cases[own].send);
        outputs.extend(receiving.map(|own| if own == case { std::mem::take(&mut received) } else { Payload::new() }));
        Ok(outputs)
    }

    fn refusal(&self, case: usize) -> Reply {
        Err(error!(Invalid, "cannot send{}: channel {} is closed", self.origin, self.offers[case].channel))
    }
}

#[derive(Default)]
pub(super) struct Channels<'a> {
    channels: Vec<Channel<'a>>,
    parked: HashMap<usize, Exchange<'a>>,
    /// The parked fibers that can go on.
    pub woken: Vec<(usize, Reply)>,
    /// Where the next select starts to look, so that no case starves.
    turn: usize,
}

impl<'a> Channels<'a> {
    /// Does what `fiber` asks, or parks it and gives `None`.
    pub fn call(&mut self, fiber: usize, ChannelCall { what, origin, inputs }: ChannelCall<'a>) -> Option<Reply> {
        let mut inputs = inputs.into_iter();
        let number =
            |payload: Option<Payload>| payload.map_or(0, |bytes| bytemuck::pod_read_unaligned::<i64>(&bytes) as usize);
        match what {
            Communication::Make { ty, capacity } => {
                self.channels.push(Channel {
                    ty,
                    capacity: *capacity,
                    closed: false,
                    buffer: VecDeque::new(),
                    waiting: Default::default(),
                });
                Some(Ok(vec![Payload::from_slice(&(self.channels.len() as i64 - 1).to_ne_bytes())]))
            }
            Communication::Close => Some(self.close(number(inputs.next()), origin)),
            Communication::Exchange { cases, wait } => {
                let offer = |case: &Case| {
                    let channel = number(inputs.next());
                    let payload = if case.send { inputs.next().unwrap_or_default() } else { Payload::new() };
                    Offer { channel, payload }
                };
                self.exchange(fiber, Exchange { cases, origin, offers: cases.iter().map(offer).collect() }, *wait)
            }
        }
    }

    fn close(&mut self, number: usize, origin: &Origin) -> Reply {
        let open = self.channels.get_mut(number).is_some_and(|channel| !std::mem::replace(&mut channel.closed, true));
        ensure!(open, Invalid, "cannot close channel {number}{origin}: it is closed already");
        for send in [false, true] {
            while let Some((fiber, case, waiter)) = self.take_waiter(number, send) {
                self.woken.push((fiber, if send { waiter.refusal(case) } else { waiter.reply(case, None) }));
            }
        }
        Ok(Vec::new())
    }

    fn exchange(&mut self, fiber: usize, mut own: Exchange<'a>, wait: bool) -> Option<Reply> {
        let count = own.cases.len();
        for (case, &Offer { channel: number, .. }) in own.cases.iter().zip(&own.offers) {
            if self.channels.get(number).is_none_or(|channel| *channel.ty != case.ty) {
                return Some(Err(error!(Invalid, "channel {number}, used{}, is not one of {}", own.origin, case.ty)));
            }
        }
        self.turn += usize::from(count > 1);
        for case in (0..count).map(|offset| (offset + self.turn) % count).collect::<SmallVec<[usize; 4]>>() {
            let reply = if own.cases[case].send { self.send(&mut own, case) } else { self.receive(&own, case) };
            if reply.is_some() {
                return reply;
            }
        }
        if !wait {
            return Some(own.reply(usize::MAX, None));
        }
        for (case, &Offer { channel: number, .. }) in own.offers.iter().enumerate() {
            self.channels[number].waiting[usize::from(own.cases[case].send)].push_back(Waiting { fiber, case });
        }
        self.parked.insert(fiber, own);
        None
    }

    fn send(&mut self, own: &mut Exchange, case: usize) -> Option<Reply> {
        let number = own.offers[case].channel;
        if self.channels[number].closed {
            return Some(own.refusal(case));
        }
        if let Some((fiber, theirs, receiver)) = self.take_waiter(number, false) {
            self.woken.push((fiber, receiver.reply(theirs, Some(std::mem::take(&mut own.offers[case].payload)))));
        } else {
            let channel = Some(&mut self.channels[number]).filter(|channel| channel.buffer.len() < channel.capacity)?;
            channel.buffer.push_back(std::mem::take(&mut own.offers[case].payload));
        }
        Some(own.reply(case, Some(Payload::new())))
    }

    fn receive(&mut self, own: &Exchange, case: usize) -> Option<Reply> {
        let number = own.offers[case].channel;
        // The first sender that waits takes the place that this frees.
        let offered = self.take_waiter(number, true).map(|(fiber, theirs, mut sender)| {
            self.woken.push((fiber, sender.reply(theirs, Some(Payload::new()))));
            std::mem::take(&mut sender.offers[theirs].payload)
        });
        let channel = &mut self.channels[number];
        let received = match channel.buffer.pop_front() {
            Some(oldest) => {
                channel.buffer.extend(offered);
                Some(oldest)
            }
            None => offered,
        };
        (received.is_some() || channel.closed).then(|| own.reply(case, received))
    }

    /// Unparks the first fiber that waits on a channel, and takes it out of the queues of its other cases.
    fn take_waiter(&mut self, number: usize, send: bool) -> Option<(usize, usize, Exchange<'a>)> {
        let Waiting { fiber, case } = self.channels[number].waiting[usize::from(send)].pop_front()?;
        let waiter = self.parked.remove(&fiber).expect("it is in a queue");
        for other in (0..waiter.cases.len()).filter(|&other| other != case) {
            self.channels[waiter.offers[other].channel].waiting[usize::from(waiter.cases[other].send)]
                .retain(|waiting| waiting.fiber != fiber);
        }
        Some((fiber, case, waiter))
    }

    /// The error for when every fiber is parked.
    pub fn deadlock(&self) -> Error {
        const LISTED: usize = 20;
        let mut parked: Vec<(&usize, &Exchange)> = self.parked.iter().collect();
        parked.sort_by_key(|&(fiber, _)| fiber);
        let mut text = "deadlock: every block waits, and none can go on".to_owned();
        for &(&fiber, waiter) in parked.iter().take(LISTED) {
            let wish = |(case, offer): (&Case, &Offer)| {
                format!("{} channel {}", if case.send { "to send on" } else { "to receive from" }, offer.channel)
            };
            let wishes: Vec<String> = waiter.cases.iter().zip(&waiter.offers).map(wish).collect();
            let who = if fiber == MAIN { "the main block".to_owned() } else { format!("go block {fiber}") };
            let _ = write!(text, "\n  {who} waits {}{}", wishes.join(" or "), waiter.origin);
        }
        if parked.len() > LISTED {
            let _ = write!(text, "\n  and {} more", parked.len() - LISTED);
        }
        error!(Deadlock, "{text}")
    }
}
