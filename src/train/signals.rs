//! Notes SIGTERM, SIGINT and SIGUSR1 while training listens. At other times they end the process, as ever.
//!
//! Training looks for a signal after each step. What comes before the first can take any time, and leaves nothing to
//! save, so a signal then ends the process after a short wait.

use std::cell::Cell;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

use polyreme_core::error;
use polyreme_distributed::Job;
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use crate::Result;

pub(crate) const STOPPING: [i32; 3] = [SIGTERM, SIGINT, SIGUSR1];

/// How long after a signal the trace is rescued, and how much longer the first step then has to end.
const BEFORE_RESCUE: Duration = Duration::from_millis(200);
const GRACE: Duration = Duration::from_millis(600);

static LISTENERS: AtomicUsize = AtomicUsize::new(0);
/// Those of them that have something to save.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static RECEIVED: AtomicI32 = AtomicI32::new(0);

pub(super) struct Listener {
    is_under_way: Cell<bool>,
}

impl Listener {
    pub fn start() -> Result<Self> {
        static THREAD: LazyLock<Result<()>> = LazyLock::new(|| {
            let spawn = |signals| std::thread::Builder::new().name("signals".to_owned()).spawn(|| listen(signals));
            Signals::new(STOPPING)
                .and_then(spawn)
                .map(drop)
                .map_err(|cause| error!(System, "cannot listen for signals: {cause}"))
        });
        if LISTENERS.fetch_add(1, SeqCst) == 0 {
            RECEIVED.store(0, SeqCst);
        }
        let listener = Self { is_under_way: Cell::new(false) };
        THREAD.clone().map(|()| listener)
    }

    /// The number of the first signal, or 0.
    pub fn received(&self) -> i32 {
        RECEIVED.load(SeqCst)
    }

    /// Notes that training has got to where it answers signals itself.
    pub fn note_under_way(&self) {
        if !self.is_under_way.replace(true) {
            UNDER_WAY.fetch_add(1, SeqCst);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        LISTENERS.fetch_sub(1, SeqCst);
        if self.is_under_way.get() {
            UNDER_WAY.fetch_sub(1, SeqCst);
        }
    }
}

fn listen(mut signals: Signals) {
    let mut first = Instant::now();
    for signal in &mut signals {
        if RECEIVED.compare_exchange(0, signal, SeqCst, SeqCst).is_ok() {
            first = Instant::now();
            let _ = std::thread::Builder::new().spawn(move || follow_up(signal));
        }
        // One signal may come twice at once, to a process and to its group. A later Ctrl-C means at once.
        let is_echo = first.elapsed() < Duration::from_secs(1);
        if LISTENERS.load(SeqCst) == 0 || (signal == SIGINT && !is_echo) {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    }
}

/// Does what a signal asks for that training has not answered yet.
fn follow_up(signal: i32) {
    let is_starting = || UNDER_WAY.load(SeqCst) == 0 && LISTENERS.load(SeqCst) > 0 && RECEIVED.load(SeqCst) == signal;

    // A kill may follow SIGTERM, and a step that has not ended by now may be waiting for a rank that has crashed.
    std::thread::sleep(BEFORE_RESCUE);
    if signal == SIGTERM || is_starting() {
        Job::rescue();
    }

    std::thread::sleep(GRACE);
    if is_starting() {
        if Job::launched_rank() == 0 {
            let _ = writeln!(std::io::stderr(), "stopped by signal {signal} before a step had ended; nothing is saved");
        }
        signal_hook::low_level::exit(128 + signal);
    }
}
