//! What the threads of a rank and its watchdog know of one another.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use polyreme_core::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

/// What a rank tells rank 0 of itself.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Status {
    pub host: String,
    pub step: u64,
    /// The messages that it has sent and received.
    pub progress: u64,
    /// The last collective that it has begun.
    pub last: Option<String>,
    /// What it can only wait for.
    pub waiting: Option<Wait>,
    /// Whether it does something that may take any time.
    pub excused: bool,
    /// Whether its program has ended.
    pub left: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Wait {
    pub collective: Arc<str>,
    /// A rank that holds it up, if that can be told.
    pub peer: Option<usize>,
}

/// Why the job ends.
pub(super) struct Verdict {
    /// The one rank that is to tell the user.
    pub teller: usize,
    /// Only that rank has it.
    pub cause: Option<Error>,
    pub time: Instant,
    /// Whether this rank has lost touch with one on another host.
    pub is_cut_off: bool,
}

/// Who tells the user the cause, on the rank that has it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Speaker {
    Application,
    Watchdog,
}

pub(crate) struct Watch {
    pub(super) timeout: Mutex<Duration>,
    pub(super) step: AtomicU64,
    progress: AtomicU64,
    excused: AtomicBool,
    pub(super) checkpoint: Mutex<Option<String>>,
    activities: Mutex<Vec<Weak<Activity>>>,
    /// This rank's own first error.
    pub(super) failure: OnceLock<Error>,
    pub(super) verdict: OnceLock<Verdict>,
    pub(super) speaker: OnceLock<Speaker>,
    /// Whether the application is getting an error for the verdict, and so has the process's end in its own hands.
    pub(super) is_handed_over: AtomicBool,
    pub(super) left: AtomicBool,
    pub(super) rescue: Mutex<Option<Arc<dyn super::Rescue>>>,
    pub(super) wants_rescue: AtomicBool,
}

/// What one place is doing.
#[derive(Default)]
pub(crate) struct Activity(Mutex<Doing>);

#[derive(Default)]
struct Doing {
    running: bool,
    /// The last collective that it has begun, and when.
    last: Option<(Instant, Arc<str>)>,
    waiting: Option<Wait>,
    /// When it last said that it waits.
    noted: Option<Instant>,
    waited: Duration,
}

impl Activity {
    fn doing(&self) -> MutexGuard<'_, Doing> {
        self.0.lock().expect("nothing panics under it")
    }

    pub fn run(&self, running: bool) {
        self.resume(None);
        self.doing().running = running;
    }

    /// Notes that a collective has ended, or that this one begins.
    pub fn resume(&self, begun: Option<&Arc<str>>) {
        let mut doing = self.doing();
        doing.waiting = None;
        doing.noted = None;
        doing.waited = Duration::ZERO;
        if let Some(begun) = begun {
            doing.last = Some((Instant::now(), begun.clone()));
        }
    }

    /// Notes a wait, and gives how long it has lasted. Time in which the process was suspended does not count.
    pub fn wait(&self, collective: &Arc<str>, peer: Option<usize>) -> Duration {
        let mut doing = self.doing();
        if let Some(noted) = doing.noted.replace(Instant::now()) {
            doing.waited += noted.elapsed().min(Duration::from_millis(300));
        }
        doing.waiting = Some(Wait { collective: collective.clone(), peer });
        doing.waited
    }
}

impl Watch {
    pub(super) const fn new() -> Self {
        Self {
            timeout: Mutex::new(Duration::from_secs(300)),
            step: AtomicU64::new(0),
            progress: AtomicU64::new(0),
            excused: AtomicBool::new(false),
            checkpoint: Mutex::new(None),
            activities: Mutex::new(Vec::new()),
            failure: OnceLock::new(),
            verdict: OnceLock::new(),
            speaker: OnceLock::new(),
            is_handed_over: AtomicBool::new(false),
            left: AtomicBool::new(false),
            rescue: Mutex::new(None),
            wants_rescue: AtomicBool::new(false),
        }
    }

    pub fn timeout(&self) -> Duration {
        *self.timeout.lock().expect("nothing panics under it")
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    pub(super) fn with_excuse<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a AtomicBool, bool);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.store(self.1, Relaxed);
            }
        }
        let _restore = Restore(&self.excused, self.excused.swap(true, Relaxed));
        work()
    }

    pub fn activity(&self) -> Arc<Activity> {
        let activity = Arc::default();
        let mut all = self.activities.lock().expect("nothing panics under it");
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&activity));
        activity
    }

    /// Fails once the job is to end.
    pub fn check(&self) -> Result<()> {
        ensure!(self.verdict.get().is_none(), Peer, "another rank has failed");
        Ok(())
    }

    /// A rank waits only if none of its places is at work.
    pub(super) fn status(&self, host: &str) -> Status {
        let mut last = None;
        let mut waiting = None;
        let mut working = false;
        for activity in self.activities.lock().expect("nothing panics under it").iter().filter_map(Weak::upgrade) {
            let doing = activity.doing();
            working |= doing.running && doing.waiting.is_none();
            last = last.max(doing.last.clone());
            waiting = waiting.or(doing.waiting.clone());
        }
        Status {
            host: host.to_owned(),
            step: self.step.load(Relaxed),
            progress: self.progress.load(Relaxed),
            last: last.map(|(_, what)| what.to_string()),
            waiting: waiting.filter(|_| !working),
            excused: self.excused.load(Relaxed),
            left: self.left.load(Relaxed),
        }
    }
}
