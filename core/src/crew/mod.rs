//! The threads of a run: the caller's own, and helpers on a rayon pool.
//!
//! Waking a sleeping rayon worker takes longer than most kernels do. So a helper, once woken, stays awake through the
//! run and a little beyond, and picks work off notice boards; only then does it go back to rayon and sleep. Nobody
//! waits for a helper that has not started on something, so a slow or absent one costs speed and never progress.

mod handoff;
mod threads;

pub(crate) use handoff::Patience;
pub use handoff::{Crew, SimulatedThreads, Workers};

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};
    use std::sync::atomic::{AtomicBool, AtomicUsize};

    use super::*;

    /// Runs `lead` on worker 0 while three helpers help it.
    fn with_help(lead: impl Fn(Workers) + Sync) {
        Crew::new("compute", 4).unwrap().lead(lead);
    }

    #[test]
    fn each_part_runs_once() {
        with_help(|workers| {
            for parts in 0..300 {
                let counts: Vec<AtomicUsize> = (0..parts).map(|_| AtomicUsize::new(0)).collect();
                workers.each(parts, |part| _ = counts[part].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        });
    }

    #[test]
    #[should_panic(expected = "on a helper")]
    fn a_helpers_panic_reaches_the_kernel() {
        with_help(|workers| {
            let leader = std::thread::current().id();
            let helped = AtomicBool::new(false);
            workers.each(8, |_| {
                if std::thread::current().id() != leader {
                    helped.store(true, SeqCst);
                    panic!("on a helper");
                }
                while !helped.load(SeqCst) {
                    std::thread::yield_now();
                }
            });
        });
    }
}
