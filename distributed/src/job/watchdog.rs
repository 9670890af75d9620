//! A thread in each rank that makes sure that a job ends, and that one rank says why.
//!
//! All ranks report to rank 0, which takes the first failure or silence for the cause, and names the rank that is to
//! tell it. The others watch rank 0. Whatever the application does then, the process ends by a deadline.

use std::collections::BTreeMap;

use std::sync::atomic::Ordering::Relaxed;

use std::time::{Duration, Instant};

use polyreme_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::judge::{Record, judge};
use super::rescue::Rescuing;
use super::watch::{Status, Verdict, Watch};
use crate::transport::{Request, Wire};

const TAG: u32 = 0;
const TICK: Duration = Duration::from_millis(40);
const BEAT: Duration = Duration::from_millis(200);
/// How long a rank waits for a verdict from elsewhere before it gives its own.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long after the verdict the application has to print the cause, and to end.
const DEADLINES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(4)];

/// How long the parts of a rescue are waited for: before a kill, which `mpirun` sends a second after SIGTERM, and after
/// a verdict.
const RESCUES: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(1)];

#[derive(Deserialize, Serialize)]
enum Message {
    Beat(Status),
    Failure,
    /// The job ends, and this rank tells why.
    Verdict(usize),
    /// All ranks have left.
    Farewell,
    /// All ranks are to send their parts of what is to be saved.
    Rescue,
    Part(String),
    Saved,
}

pub(super) struct Watchdog {
    wire: &'static dyn Wire,
    watch: &'static Watch,
    rank: usize,
    ranks: usize,
    host: String,
    /// Rank 0 has one for each rank, and the others for themselves and rank 0.
    records: BTreeMap<usize, Record>,
    outbox: Vec<(Request, Vec<u8>)>,
    inbox: Vec<(Request, usize, Vec<u8>)>,
    rescuing: Rescuing,
}

impl Watchdog {
    pub fn new(wire: &'static dyn Wire, watch: &'static Watch, rank: usize, ranks: usize, host: String) -> Self {
        let unknown =
            Record { status: Status { host: "never heard from".to_owned(), ..Status::default() }, ..Record::default() };
        let records = (0..ranks)
            .filter(|&other| rank == 0 || other == 0 || other == rank)
            .map(|other| (other, unknown.clone()))
            .collect();
        Self {
            wire,
            watch,
            rank,
            ranks,
            host,
            records,
            outbox: Vec::new(),
            inbox: Vec::new(),
            rescuing: Rescuing::default(),
        }
    }

    /// Returns only when all ranks have left in good order.
    pub fn run(mut self) {
        let verdict = match self.watch_over() {
            Ok(None) => return super::ends::close(self.wire, self.rank, self.watch.timeout()),
            Ok(Some(cause)) => cause,
            Err(error) => Some(self.watch.failure.get().cloned().unwrap_or(error)),
        };
        let _ = self.begin_rescue(RESCUES[1]).and_then(|()| self.flush());
        let is_lost = |record: &Record| {
            record.status.host != self.host && !record.status.left && record.unheard > self.watch.timeout()
        };
        let is_cut_off = verdict.is_some() && self.records.values().any(is_lost);
        let verdict = self.watch.verdict.get_or_init(|| Verdict { cause: verdict, time: Instant::now(), is_cut_off });
        std::thread::sleep(DEADLINES[0]);
        if let Some(cause) = verdict.cause.as_ref().filter(|_| self.watch.told.set(false).is_ok()) {
            let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("error: {cause}\n").as_bytes());
        }
        // The rank that tells ends first, and a launcher then ends the rest.
        std::thread::sleep(
            (DEADLINES[1] + if verdict.cause.is_some() { Duration::ZERO } else { PATIENCE })
                .saturating_sub(verdict.time.elapsed()),
        );
        verdict.is_cut_off.then(super::launcher::release_launcher);
        let wire = self.wire;
        let _ = std::thread::Builder::new().spawn(move || wire.abort());
        std::thread::sleep(Duration::from_secs(1));
        // SAFETY: it ends the process without running anything that could wait for another rank.
        unsafe { libc::_exit(1) }
    }

    /// `None` at a good end. At a bad one, the cause if this rank is to tell it.
    fn watch_over(&mut self) -> Result<Option<Option<Error>>> {
        let (mut tick, mut unbeaten, mut unanswered) = (Instant::now(), BEAT, None::<Duration>);
        loop {
            // Time in which the whole job was suspended does not count.
            let slept = std::mem::replace(&mut tick, Instant::now()).elapsed();
            let passed = slept.min(8 * TICK);
            self.rescuing.woken = (slept > self.watch.timeout()).then_some(tick).or(self.rescuing.woken);
            self.records.values_mut().for_each(|record| {
                (record.unheard, record.unmoved) = (record.unheard + passed, record.unmoved + passed)
            });
            let (status, had_left) = (self.watch.status(&self.host), self.records[&self.rank].status.left);
            unbeaten += passed;
            if (unbeaten >= BEAT || status.left != had_left) && (self.rank == 0 || !had_left) {
                unbeaten = Duration::ZERO;
                self.post(&Message::Beat(status.clone()), if self.rank == 0 { self.ranks } else { 1 })?;
            }
            self.records.entry(self.rank).or_default().hear(status);
            if self.watch.wants_rescue.swap(false, Relaxed) {
                self.post(&Message::Rescue, self.ranks)?;
                self.begin_rescue(RESCUES[0])?;
            }
            let mut teller = self.watch.failure.get().filter(|_| self.rank == 0).map(|_| 0);
            for (from, message) in self.messages()? {
                match message {
                    // Rank 0 has to go on beating when it has left, and so is never excused for that.
                    Message::Beat(status) => {
                        self.records.entry(from).or_default().hear(Status { left: status.left && from != 0, ..status })
                    }
                    Message::Failure => _ = teller.get_or_insert(from),
                    Message::Verdict(teller) => {
                        return Ok(Some(self.watch.failure.get().filter(|_| teller == self.rank).cloned()));
                    }
                    Message::Farewell => return self.flush().map(|()| None),
                    Message::Rescue => self.begin_rescue(RESCUES[0])?,
                    Message::Part(_) | Message::Saved => {}
                }
            }
            if self.rank > 0 && self.watch.failure.get().is_some() {
                if unanswered.is_none() {
                    self.post(&Message::Failure, 1)?;
                }
                if *unanswered.insert(unanswered.map_or(Duration::ZERO, |time| time + passed)) > PATIENCE {
                    teller = Some(self.rank);
                }
            }
            let silence = teller.is_none().then(|| self.silence()).flatten();
            if let Some(teller) = teller.or(silence.as_ref().map(|_| self.rank)) {
                self.post(&Message::Verdict(teller), self.ranks)?;
                return Ok(Some(silence.or_else(|| self.watch.failure.get().filter(|_| teller == self.rank).cloned())));
            }
            if self.rank == 0 && self.records.values().all(|record| record.status.left) {
                self.post(&Message::Farewell, self.ranks)?;
                return self.flush().map(|()| None);
            }
            let is_ending = self.records[&self.rank].status.left && self.records[&self.rank].unmoved < PATIENCE;
            std::thread::park_timeout(if is_ending || self.rescuing.under_way.is_some() {
                Duration::from_millis(1)
            } else {
                TICK
            });
        }
    }

    /// Only rank 0 knows enough to judge the job. Rank 1 judges rank 0's silence, and the others do so later.
    fn silence(&self) -> Option<Error> {
        let timeout = self.watch.timeout();
        let grace = PATIENCE * self.rank.min(2) as u32 / 2;
        let text = (self.rank == 0 || self.records[&0].unheard > timeout.saturating_add(grace))
            .then(|| judge(&self.records, timeout))??;
        let checkpoint = self.watch.checkpoint.lock().expect("nothing panics under it");
        Some(Error::new(
            ErrorKind::Peer,
            checkpoint.iter().fold(text, |text, path| format!("{text}\n  the last checkpoint is {path}")),
        ))
    }

    fn begin_rescue(&mut self, patience: Duration) -> Result<()> {
        let rescue = self.watch.rescue.lock().expect("nothing panics under it").clone();
        let Some(rescue) = rescue.filter(|_| self.rescuing.may_begin()) else { return Ok(()) };
        let part = rescue.part();
        self.post(&Message::Part(part.clone()), 2)?;
        self.rescuing.parts.insert(self.rank, part);
        self.rescuing.under_way = Some((rescue, Instant::now() + patience));
        Ok(())
    }

    /// Sends a message to the other ranks below `end`.
    fn post(&mut self, message: &Message, end: usize) -> Result<()> {
        let bytes = serde_json::to_vec(message).expect("only strings and numbers");
        for rank in (0..end).filter(|&rank| rank != self.rank) {
            let bytes = bytes.clone();
            // SAFETY: the outbox keeps the bytes until the request is done, or the process ends.
            self.outbox.push((unsafe { self.wire.send(&raw const bytes[..], rank, TAG) }?, bytes));
        }
        Ok(())
    }

    /// The messages that have arrived, each with its sender. It also moves a rescue on.
    fn messages(&mut self) -> Result<Vec<(usize, Message)>> {
        // MPI may take in only so much in one call, and find it in the next.
        for _ in 0..3 {
            while let Some((rank, len)) = self.wire.probe(TAG)? {
                let mut bytes = vec![0; len];
                // SAFETY: the inbox keeps the bytes until the request is done, or the process ends.
                self.inbox.push((unsafe { self.wire.receive(&raw mut bytes[..], rank, TAG) }?, rank, bytes));
            }
        }
        let is_done = |request: &mut Request| self.wire.test(request).is_ok_and(|done| done.is_some());
        self.outbox.retain_mut(|(request, _)| !is_done(request));
        let arrived = self.inbox.extract_if(.., |(request, ..)| is_done(request));
        let mut messages: Vec<_> =
            arrived.filter_map(|(_, rank, bytes)| Some((rank, serde_json::from_slice(&bytes).ok()?))).collect();
        for (rank, message) in &mut messages {
            match message {
                Message::Part(part) => _ = self.rescuing.parts.insert(*rank, std::mem::take(part)),
                Message::Saved => self.rescuing.is_saved = true,
                _ => {}
            }
        }
        if self.rescuing.advance(self.rank, self.ranks) {
            self.post(&Message::Saved, self.ranks)?;
        }
        Ok(messages)
    }

    /// Sees a rescue to its end, and gives what has been posted a moment to leave.
    fn flush(&mut self) -> Result<()> {
        while self.rescuing.under_way.is_some() {
            self.messages()?;
            std::thread::sleep(Duration::from_micros(100));
        }
        let start = Instant::now();
        while !self.outbox.is_empty() && start.elapsed() < 10 * TICK {
            self.messages()?;
            std::thread::yield_now();
        }
        std::mem::forget((std::mem::take(&mut self.outbox), std::mem::take(&mut self.inbox)));
        Ok(())
    }
}
