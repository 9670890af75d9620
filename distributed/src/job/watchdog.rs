//! A thread in each rank that finds out when a job has failed, and makes sure that one rank says why.
//!
//! All ranks report to rank 0, which takes the first failure or silence for the cause, and names the rank that is to
//! tell it. The others watch rank 0. The application then gets an error, and what follows is up to it. Only a process that
//! never comes back for that error is ended from here.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use polyreme_core::{Error, ErrorKind, Result};

use super::judge::{Record, judge};
use super::mailbox::{Mailbox, Message};
use super::rescue::Rescuing;
use super::watch::{Speaker, Status, Verdict, Watch};
use crate::transport::Wire;

const TICK: Duration = Duration::from_millis(40);
const BEAT: Duration = Duration::from_millis(200);
/// How long a rank waits for a verdict from elsewhere before it gives its own.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long after the verdict the teller's application has to take the cause, and to end.
const TO_TELL: Duration = Duration::from_secs(2);
const TO_END: Duration = Duration::from_secs(4);
/// When the other ranks get their errors. Usually the launcher has ended them by then, so the cause stands alone.
pub(super) const OTHERS_TURN: Duration = Duration::from_secs(6);

/// How long the parts of a rescue are waited for before a kill, which `mpirun` sends a second after SIGTERM.
const RESCUE_BEFORE_KILL: Duration = Duration::from_millis(300);
const RESCUE_AFTER_VERDICT: Duration = Duration::from_secs(1);

enum Ending {
    /// All ranks have left in good order.
    Farewell,
    /// Only the teller has the cause.
    Failure { teller: usize, cause: Option<Error> },
}

pub(super) struct Watchdog {
    wire: &'static dyn Wire,
    watch: &'static Watch,
    rank: usize,
    ranks: usize,
    host: String,
    /// Rank 0 has one for each rank, and the others for themselves and rank 0.
    records: BTreeMap<usize, Record>,
    mailbox: Mailbox,
    rescuing: Rescuing,
    since_beat: Duration,
    /// The time since this rank has told rank 0 of its failure.
    unanswered: Option<Duration>,
}

impl Watchdog {
    pub fn new(wire: &'static dyn Wire, watch: &'static Watch, rank: usize, ranks: usize, host: String) -> Self {
        let status = Status { host: "never heard from".to_owned(), ..Status::default() };
        let unknown = Record { status, ..Record::default() };
        let watched = (0..ranks).filter(|&other| rank == 0 || other == 0 || other == rank);
        Self {
            wire,
            watch,
            rank,
            ranks,
            host,
            records: watched.map(|other| (other, unknown.clone())).collect(),
            mailbox: Mailbox::new(wire, rank),
            rescuing: Rescuing::default(),
            since_beat: BEAT,
            unanswered: None,
        }
    }

    pub fn run(mut self) {
        match self.watch_over() {
            Ok(Ending::Farewell) => super::ends::close(self.wire, self.rank, self.watch.timeout()),
            Ok(Ending::Failure { teller, cause }) => self.fail(teller, cause),
            Err(error) => self.fail(self.rank, Some(self.watch.failure.get().cloned().unwrap_or(error))),
        }
    }

    fn watch_over(&mut self) -> Result<Ending> {
        let mut tick = Instant::now();
        loop {
            let passed = self.pass_time(&mut tick);
            self.beat(passed)?;
            if self.watch.wants_rescue.swap(false, Relaxed) {
                self.mailbox.post(&Message::Rescue, 0..self.ranks)?;
                self.begin_rescue(RESCUE_BEFORE_KILL)?;
            }

            let has_failed = self.watch.failure.get().is_some();
            let mut failed = (self.rank == 0 && has_failed).then_some(0);
            for (sender, message) in self.messages()? {
                match message {
                    Message::Beat(status) => self.hear(sender, status),
                    Message::Failure => failed = failed.or(Some(sender)),
                    Message::Verdict { teller } => return Ok(self.failure_of(teller)),
                    Message::Farewell => return self.flush().map(|()| Ending::Farewell),
                    Message::Rescue => self.begin_rescue(RESCUE_BEFORE_KILL)?,
                    Message::Part(_) | Message::Saved => {}
                }
            }
            if self.rank > 0 && has_failed && self.report_failure(passed)? > PATIENCE {
                failed = Some(self.rank);
            }

            if let Some(ending) = self.decide(failed)? {
                return Ok(ending);
            }
            self.pause();
        }
    }

    /// Gives the time since the last tick. Time in which the whole job was suspended does not count.
    fn pass_time(&mut self, tick: &mut Instant) -> Duration {
        let slept = std::mem::replace(tick, Instant::now()).elapsed();
        if slept > self.watch.timeout() {
            self.rescuing.woken = Some(*tick);
        }

        let passed = slept.min(8 * TICK);
        for record in self.records.values_mut() {
            record.unheard += passed;
            record.unmoved += passed;
        }
        passed
    }

    /// Rank 0 tells all ranks how it is, and the others tell rank 0 until they have left.
    fn beat(&mut self, passed: Duration) -> Result<()> {
        let status = self.watch.status(&self.host);
        let had_left = self.records[&self.rank].status.left;
        self.since_beat += passed;
        let is_due = self.since_beat >= BEAT || status.left != had_left;
        if is_due && (self.rank == 0 || !had_left) {
            self.since_beat = Duration::ZERO;
            let receivers = if self.rank == 0 { 0..self.ranks } else { 0..1 };
            self.mailbox.post(&Message::Beat(status.clone()), receivers)?;
        }
        self.records.entry(self.rank).or_default().hear(status);
        Ok(())
    }

    fn hear(&mut self, sender: usize, mut status: Status) {
        // Rank 0 has to go on beating when it has left, and so is never excused for that.
        status.left &= sender != 0;
        self.records.entry(sender).or_default().hear(status);
    }

    /// Tells rank 0 once, and gives the time since then.
    fn report_failure(&mut self, passed: Duration) -> Result<Duration> {
        let waited = match self.unanswered {
            Some(waited) => waited + passed,
            None => self.mailbox.post(&Message::Failure, 0..1).map(|()| Duration::ZERO)?,
        };
        self.unanswered = Some(waited);
        Ok(waited)
    }

    fn failure_of(&self, teller: usize) -> Ending {
        let cause = if teller == self.rank { self.watch.failure.get().cloned() } else { None };
        Ending::Failure { teller, cause }
    }

    /// Tells all ranks if the job is over.
    fn decide(&mut self, failed: Option<usize>) -> Result<Option<Ending>> {
        if let Some(teller) = failed {
            self.mailbox.post(&Message::Verdict { teller }, 0..self.ranks)?;
            return Ok(Some(self.failure_of(teller)));
        }
        if let Some(cause) = self.silence() {
            self.mailbox.post(&Message::Verdict { teller: self.rank }, 0..self.ranks)?;
            return Ok(Some(Ending::Failure { teller: self.rank, cause: Some(cause) }));
        }
        if self.rank == 0 && self.records.values().all(|record| record.status.left) {
            self.mailbox.post(&Message::Farewell, 0..self.ranks)?;
            self.flush()?;
            return Ok(Some(Ending::Farewell));
        }
        Ok(None)
    }

    fn pause(&self) {
        let own = &self.records[&self.rank];
        let is_ending = own.status.left && own.unmoved < PATIENCE;
        let is_hurried = is_ending || self.rescuing.under_way.is_some();
        std::thread::park_timeout(if is_hurried { Duration::from_millis(1) } else { TICK });
    }

    /// Only rank 0 knows enough to judge the job. Rank 1 judges rank 0's silence, and the others do so later.
    fn silence(&self) -> Option<Error> {
        let timeout = self.watch.timeout();
        let grace = PATIENCE * self.rank.min(2) as u32 / 2;
        if self.rank > 0 && self.records[&0].unheard <= timeout.saturating_add(grace) {
            return None;
        }

        let mut text = judge(&self.records, timeout)?;
        if let Some(path) = &*self.watch.checkpoint.lock().expect("nothing panics under it") {
            text += &format!("\n  the last checkpoint is {path}");
        }
        Some(Error::new(ErrorKind::Peer, text))
    }

    fn fail(&mut self, teller: usize, cause: Option<Error>) {
        let _ = self.begin_rescue(RESCUE_AFTER_VERDICT).and_then(|()| self.flush());
        let is_lost = |record: &Record| {
            record.status.host != self.host && !record.status.left && record.unheard > self.watch.timeout()
        };
        let is_cut_off = cause.is_some() && self.records.values().any(is_lost);
        let verdict = self.watch.verdict.get_or_init(|| Verdict { teller, cause, time: Instant::now(), is_cut_off });

        std::thread::sleep(TO_TELL);
        if let Some(cause) = &verdict.cause
            && self.watch.speaker.set(Speaker::Watchdog).is_ok()
        {
            // In one piece, so that no other rank's output comes between its lines.
            let _ = std::io::stderr().write_all(format!("error: {cause}\n").as_bytes());
        }

        while !self.watch.is_handed_over.load(Relaxed) {
            if verdict.time.elapsed() >= self.time_to_come_back(verdict) {
                self.end_process(verdict);
            }
            std::thread::sleep(TICK);
        }
    }

    /// The rank that tells ends first, and a launcher then ends the rest.
    fn time_to_come_back(&self, verdict: &Verdict) -> Duration {
        if verdict.cause.is_some() {
            TO_END
        } else if self.watch.left.load(Relaxed) {
            OTHERS_TURN
        } else {
            self.watch.timeout().max(OTHERS_TURN)
        }
    }

    fn end_process(&self, verdict: &Verdict) -> ! {
        if verdict.is_cut_off {
            super::launcher::release_launcher();
        }
        let wire = self.wire;
        let _ = std::thread::Builder::new().spawn(move || wire.abort());
        std::thread::sleep(Duration::from_secs(1));
        // SAFETY: it ends the process without running anything that could wait for another rank.
        unsafe { libc::_exit(1) }
    }

    fn begin_rescue(&mut self, patience: Duration) -> Result<()> {
        let rescue = self.watch.rescue.lock().expect("nothing panics under it").clone();
        let Some(rescue) = rescue.filter(|_| self.rescuing.may_begin()) else { return Ok(()) };
        let part = rescue.part();
        self.mailbox.post(&Message::Part(part.clone()), 0..2)?;
        self.rescuing.parts.insert(self.rank, part);
        self.rescuing.under_way = Some((rescue, Instant::now() + patience));
        Ok(())
    }

    /// The messages that have arrived, each with its sender. It also moves a rescue on.
    fn messages(&mut self) -> Result<Vec<(usize, Message)>> {
        let mut messages = self.mailbox.collect()?;
        for (sender, message) in &mut messages {
            match message {
                Message::Part(part) => _ = self.rescuing.parts.insert(*sender, std::mem::take(part)),
                Message::Saved => self.rescuing.is_saved = true,
                _ => {}
            }
        }
        if self.rescuing.advance(self.rank, self.ranks) {
            self.mailbox.post(&Message::Saved, 0..self.ranks)?;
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
        while self.mailbox.is_sending() && start.elapsed() < 10 * TICK {
            self.messages()?;
            std::thread::yield_now();
        }
        Ok(())
    }
}
