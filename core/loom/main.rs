//! Runs the crew's real hand-off under the orders of threads, and the stale reads, that loom's memory model allows.
//!
//! Work touches plain cells, so loom fails a test wherever a helper's access is not ordered with the owner's. A helper
//! that is never woken shows as a model that does not end.

#[path = "../src/crew/handoff.rs"]
#[expect(dead_code, reason = "the executors use more of it")]
mod handoff;
mod threads;

use handoff::Crew;
use loom::cell::UnsafeCell;

type Result<T> = std::result::Result<T, std::convert::Infallible>;

/// Memory that work borrows, and that nothing but the hand-off protects.
#[derive(Default)]
struct Borrowed(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and reports each access that races.
unsafe impl Sync for Borrowed {}

impl Borrowed {
    fn get(&self) -> usize {
        // SAFETY: as above.
        self.0.with(|number| unsafe { *number })
    }

    fn add(&self, term: usize) {
        // SAFETY: as above.
        self.0.with_mut(|number| unsafe { *number += term });
    }
}

/// Checks each order in which threads are preempted at most so many times.
fn check(preemptions: usize, model: impl Fn(&Crew) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let Ok(crew) = Crew::new("helper", 2);
        model(&crew);
    });
}

#[test]
fn no_helper_touches_work_before_it_is_posted_or_after_it_has_returned() {
    check(3, |crew| {
        let borrowed = Borrowed::default();
        for run in 0..2 {
            crew.gather(&|_| assert_eq!(borrowed.get(), run));
            borrowed.add(1);
        }
    });
}

#[test]
fn each_part_of_a_kernel_runs_once_and_the_next_kernel_sees_it() {
    check(3, |crew| {
        let parts: [Borrowed; 2] = Default::default();
        crew.lead(|workers| {
            workers.each(2, |part| parts[part].add(1));
            workers.each(2, |part| parts[1 - part].add(10));
        });
        assert_eq!(parts.each_ref().map(Borrowed::get), [11, 11]);
    });
}

#[test]
fn a_helper_that_is_falling_asleep_misses_no_run() {
    check(3, |crew| {
        let turns: [Borrowed; 2] = Default::default();
        for run in 1..=2 {
            crew.on_each(&|worker| turns[worker].add(1));
            assert_eq!(turns.each_ref().map(Borrowed::get), [run, run]);
        }
    });
}
