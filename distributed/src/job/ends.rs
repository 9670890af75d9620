//! Timeouts for starting and finalising MPI. Both wait for all ranks, at a time when no watchdog can talk to another.

use std::io::Write;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use polyreme_core::{Result, error};

use super::launcher::{ALONE, Launched, is_set};
use crate::transport::Wire;

/// The shortest timeout for either. MPI takes seconds on a busy machine, however short a step is.
const LEAST: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);
/// How long a launcher takes to end the other ranks once one has failed.
const TURN: Duration = Duration::from_secs(4);

/// Waits for the thread that starts MPI.
pub(super) fn await_start<T>(started: &Receiver<Result<T>>, launched: Launched, timeout: Duration) -> Result<T> {
    let timeout = timeout.max(LEAST);
    let outcome = receive(started, timeout).unwrap_or_else(|cause| match cause {
        RecvTimeoutError::Disconnected => Err(error!(Panic, "MPI could not be started")),
        RecvTimeoutError::Timeout => Err(error!(
            Peer,
            "not all of the {} ranks have started MPI within {} s\n  {}\n  (on rank {}, {})",
            launched.ranks,
            timeout.as_secs_f64(),
            advice(),
            launched.rank,
            super::host_name()
        )),
    });

    if outcome.is_err() {
        wait_for_turn(launched.rank);
    }
    outcome
}

fn advice() -> String {
    if is_set("SLURM_PTY_PORT") {
        format!("in a shell from srun --pty, only this task runs what is typed; to run by itself, set {ALONE}=1")
    } else {
        "one is stuck, cannot be reached, or runs another program; if they are only slow, raise the timeout".to_owned()
    }
}

/// Finalises MPI, or ends the process if that does not return.
pub(super) fn close(wire: &dyn Wire, rank: usize, timeout: Duration) {
    let timeout = timeout.max(LEAST);
    let (closing, closed) = channel::<()>();
    let _ = std::thread::Builder::new().spawn(move || {
        if receive(&closed, timeout) == Err(RecvTimeoutError::Disconnected) {
            return;
        }

        wait_for_turn(rank);
        let text = format!(
            "error: not all ranks have finalised MPI within {} s, so one has stalled at its very end\n  all had \
             finished their work, and what they have written is whole\n",
            timeout.as_secs_f64()
        );
        let _ = std::io::stderr().write_all(text.as_bytes());
        // SAFETY: it ends the process without running anything that could wait for another rank.
        unsafe { libc::_exit(1) }
    });

    wire.close();
    drop(closing);
}

/// Without a wire, the only way to say something once is to let rank 0 go first, and then rank 1 in case rank 0 is the
/// one at fault. The launcher then ends the others.
fn wait_for_turn(rank: usize) {
    std::thread::sleep(TURN * rank.min(2) as u32);
}

/// It counts ticks, so time in which the job is suspended does not count.
fn receive<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<T, RecvTimeoutError> {
    for _ in 0..timeout.as_millis() / TICK.as_millis() {
        match receiver.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => {}
            outcome => return outcome,
        }
    }
    Err(RecvTimeoutError::Timeout)
}
