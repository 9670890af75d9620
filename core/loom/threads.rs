//! What `core/src/crew/threads.rs` has, as loom models it.

use std::time::Duration;

pub use loom::hint::spin_loop;
pub use loom::sync::Mutex;
pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
pub use loom::thread::yield_now;

/// A clock on which a helper has always lingered long enough, so that it tries to fall asleep at each chance.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        Duration::MAX
    }
}

/// Runs each job on a new thread.
pub struct Pool;

impl Pool {
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        loom::thread::spawn(job);
    }
}

pub fn helpers(_name: &'static str, _threads: usize) -> crate::Result<Pool> {
    Ok(Pool)
}
