//! When a signal ends the command without waiting for a step.
//!
//! Training answers a signal after each step. What comes before the first can take any time, and leaves nothing to
//! save, so a signal then ends the process after a short wait.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use polyreme::{Error, ErrorKind, Job, Result};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, exit};

use crate::progress::say;

/// How long after a signal the first step has to end. The library writes the trace meanwhile.
const GRACE: Duration = Duration::from_millis(800);
/// One signal may come twice within this time, to a process and to its group.
const ECHO: Duration = Duration::from_secs(1);

/// How far training has got.
#[derive(Clone, Copy)]
pub enum Phase {
    Starting,
    /// It has something to save.
    UnderWay,
    Over,
}

static PHASE: AtomicU8 = AtomicU8::new(Phase::Starting as u8);

impl Phase {
    pub fn enter(self) {
        PHASE.store(self as u8, SeqCst);
    }

    fn is_current(self) -> bool {
        PHASE.load(SeqCst) == self as u8
    }
}

pub fn listen() -> Result<()> {
    let spawn = |signals| std::thread::Builder::new().name("exits".to_owned()).spawn(|| answer(signals));
    let started = Signals::new([SIGTERM, SIGINT, SIGUSR1]).and_then(spawn);
    started.map(drop).map_err(|cause| Error::new(ErrorKind::System, format!("cannot listen for signals: {cause}")))
}

fn answer(mut signals: Signals) {
    let mut first = None::<Instant>;
    for signal in &mut signals {
        let is_second_ctrl_c = signal == SIGINT && first.is_some_and(|first| first.elapsed() >= ECHO);
        if is_second_ctrl_c || Phase::Over.is_current() || Job::has_failed() {
            let _ = emulate_default_handler(signal);
        }
        if first.is_none() {
            first = Some(Instant::now());
            exit_unless_under_way(signal);
        }
    }
}

fn exit_unless_under_way(signal: i32) {
    if !Phase::Starting.is_current() {
        return;
    }
    std::thread::sleep(GRACE);
    if Phase::Starting.is_current() {
        if Job::launched_rank() == 0 && !Job::has_failed() {
            say(format_args!("stopped by signal {signal} before a step had ended; nothing is saved"));
        }
        exit(128 + signal);
    }
}
