//! The system's threads, clock and atomics. `core/loom` has a module of the same names, which models them.

pub(super) use std::hint::spin_loop;
pub(super) use std::sync::Mutex;
pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
pub(super) use std::thread::yield_now;
pub(super) use std::time::Instant;

pub(super) use rayon::ThreadPool as Pool;

use crate::{Result, error};

/// All but the caller's of so many threads.
pub(super) fn helpers(name: &'static str, threads: usize) -> Result<Pool> {
    let builder = rayon::ThreadPoolBuilder::new().thread_name(move |index| format!("{name} {}", index + 1));
    let pool = builder.num_threads(threads - 1).build();
    pool.map_err(|cause| error!(System, "cannot start {threads} threads: {cause}; use fewer"))
}
