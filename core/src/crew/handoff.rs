//! How work passes from one thread of a crew to the others, and how they learn that it has ended.
//!
//! `core/loom` compiles this very file against a model checker, so all that synchronises comes from `super::threads`.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::threads::{self, AtomicBool, AtomicPtr, AtomicUsize, Instant, Mutex, Pool};
use crate::Result;

/// How long a helper stays awake after a run, in the hope of the next.
const LINGER: Duration = Duration::from_millis(1);

/// Waits by spinning, and after a while by yielding, so that a thread that shares the core can run.
pub(crate) struct Patience(u32);

impl Patience {
    pub fn new() -> Self {
        Self(128)
    }

    pub fn wait(&mut self) {
        if self.0 == 0 {
            threads::yield_now();
        } else {
            self.0 -= 1;
            threads::spin_loop();
        }
    }
}

/// Takes the number of a worker, and says whether that worker found something to do.
type Work<'a> = &'a (dyn Fn(usize) -> bool + Sync);

/// Where one thread posts work that borrows from its stack.
#[derive(Default)]
struct Board {
    work: AtomicPtr<Work<'static>>,
    visitors: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Board {
    /// Runs `work` as `worker`, open to visitors meanwhile, and returns when all have left. Passes on their panics.
    fn share(&self, work: Work, worker: usize, posted: impl FnOnce()) {
        self.work.store(std::ptr::from_ref(&work).cast_mut().cast(), SeqCst);
        let own = catch_unwind(AssertUnwindSafe(|| {
            posted();
            work(worker)
        }));

        self.work.store(std::ptr::null_mut(), Release);
        // The first count is a write too, so a visitor is either in it, or comes after it and sees the work gone.
        let mut visitors = self.visitors.fetch_add(0, SeqCst);
        let mut patience = Patience::new();
        while visitors > 0 {
            patience.wait();
            visitors = self.visitors.load(SeqCst);
        }

        let theirs = self.panic.lock().expect("nothing panics under it").take();
        if let Some(payload) = own.err().or(theirs) {
            resume_unwind(payload)
        }
    }

    fn is_open(&self) -> bool {
        !self.work.load(SeqCst).is_null()
    }

    fn visit(&self, worker: usize) -> bool {
        if !self.is_open() {
            return false;
        }
        self.visitors.fetch_add(1, SeqCst);
        // SAFETY: `share` takes the work down before it counts the visitors. So whoever is counted and then still sees
        // it is waited for, and all that it borrows outlives this call.
        let work = unsafe { self.work.load(SeqCst).as_ref() };
        let worked =
            catch_unwind(AssertUnwindSafe(|| work.is_some_and(|work| work(worker)))).unwrap_or_else(|payload| {
                *self.panic.lock().expect("nothing panics under it") = Some(payload);
                true
            });
        self.visitors.fetch_sub(1, SeqCst);
        worked
    }
}

/// What belongs to one worker.
struct Station {
    /// The parts of the kernel that it is running.
    board: CachePadded<Board>,
    /// For each worker, the next part of that worker's share.
    shares: Vec<CachePadded<AtomicUsize>>,
    awake: AtomicBool,
    /// Whether it has had its turn in [`Crew::on_each`].
    called: AtomicBool,
}

struct Stations {
    run: CachePadded<Board>,
    workers: Vec<Station>,
}

/// The caller's thread and its helpers.
pub struct Crew {
    pool: Option<Pool>,
    stations: Arc<Stations>,
}

impl Crew {
    /// A crew of so many threads, whose helpers are called `name` and a number.
    pub fn new(name: &'static str, threads: usize) -> Result<Self> {
        let pool = (threads > 1).then(|| threads::helpers(name, threads)).transpose()?;
        let station = |_| Station {
            board: CachePadded::default(),
            shares: (0..threads).map(|_| CachePadded::default()).collect(),
            awake: AtomicBool::new(false),
            called: AtomicBool::new(false),
        };
        let stations = Stations { run: CachePadded::default(), workers: (0..threads).map(station).collect() };
        Ok(Self { pool, stations: Arc::new(stations) })
    }

    /// Runs `work` once on each thread, with that thread's number, and returns when all have ended.
    pub fn on_each(&self, work: &(dyn Fn(usize) + Sync)) {
        let left = AtomicUsize::new(self.stations.workers.len());
        let panic = Mutex::new(None);
        for station in &self.stations.workers {
            station.called.store(false, SeqCst);
        }
        self.gather(&|workers| {
            if !self.stations.workers[workers.index].called.swap(true, SeqCst) {
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(workers.index))) {
                    *panic.lock().expect("nothing panics under it") = Some(payload);
                }
                left.fetch_sub(1, SeqCst);
            }
            let mut patience = Patience::new();
            while left.load(SeqCst) > 0 {
                patience.wait();
            }
        });
        if let Some(payload) = panic.into_inner().expect("nothing panics under it") {
            resume_unwind(payload)
        }
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.pool.is_none()
    }

    /// Runs `work` on this thread and on each helper that turns up, perhaps more than once, before it has ended here.
    pub(crate) fn gather(&self, work: &(dyn Fn(Workers) + Sync)) {
        let work = |index| {
            work(self.workers(index));
            true
        };
        self.stations.run.share(&work, 0, || (1..self.stations.workers.len()).for_each(|helper| self.wake(helper)));
    }

    pub(crate) fn workers(&self, index: usize) -> Workers<'_> {
        Workers { stations: &self.stations.workers, index, simulated: None }
    }

    /// Runs `lead` on this thread, while the helpers help with its kernels.
    pub(crate) fn lead<R: Send + Sync>(&self, lead: impl Fn(Workers) -> R + Sync) -> R {
        let outcome = Mutex::new(None);
        let has_ended = AtomicBool::new(false);
        self.gather(&|workers| {
            if workers.index == 0 {
                let ended = catch_unwind(AssertUnwindSafe(|| lead(workers)));
                *outcome.lock().expect("nothing panics under it") = Some(ended);
                has_ended.store(true, Relaxed);
            }
            let mut patience = Patience::new();
            while !has_ended.load(Relaxed) {
                if !workers.help() {
                    patience.wait();
                }
            }
        });

        let ended = outcome.into_inner().expect("nothing panics under it").expect("worker 0 has run");
        ended.unwrap_or_else(|payload| resume_unwind(payload))
    }

    fn wake(&self, helper: usize) {
        if let Some(pool) = &self.pool
            && !self.stations.workers[helper].awake.swap(true, SeqCst)
        {
            let stations = self.stations.clone();
            pool.spawn(move || stations.attend(helper));
        }
    }
}

impl Stations {
    fn attend(&self, helper: usize) {
        let awake = &self.workers[helper].awake;
        loop {
            let since = Instant::now();
            let mut patience = Patience::new();
            while !self.run.visit(helper) {
                patience.wait();
                if since.elapsed() > LINGER {
                    // A run that opened just now has seen this helper awake, and will not wake it. Reading what that run
                    // wrote here is what shows its work.
                    awake.swap(false, SeqCst);
                    if !self.run.is_open() || awake.swap(true, SeqCst) {
                        return;
                    }
                }
            }
            // The run stays open for a moment after its work has ended.
            threads::spin_loop();
        }
    }
}

/// The threads that can share a kernel's work, as one of them sees them.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    stations: &'a [Station],
    index: usize,
    simulated: Option<&'a dyn SimulatedThreads>,
}

/// What stands in for threads, to learn how a kernel would use them.
pub trait SimulatedThreads: Sync {
    /// How many there would be.
    fn count(&self) -> usize;

    /// Calls `part` once with each number below `parts`.
    fn each(&self, parts: usize, part: &dyn Fn(usize));
}

impl<'a> Workers<'a> {
    /// The calling thread by itself.
    pub const ALONE: Self = Self { stations: &[], index: 0, simulated: None };

    /// The calling thread, in the place of many.
    pub fn simulated(threads: &'a dyn SimulatedThreads) -> Self {
        Self { simulated: Some(threads), ..Self::ALONE }
    }

    /// Calls `part` once with each number below `parts`, on any threads, and returns when all calls have.
    ///
    /// A worker starts on the same fraction of the range each time, so it finds in its own cache what it wrote in the
    /// kernel before. Then it helps the others.
    #[inline]
    pub fn each(self, parts: usize, part: impl Fn(usize) + Sync) {
        let is_alone = self.stations.is_empty() && self.simulated.is_none();
        if parts < 2 || is_alone { (0..parts).for_each(part) } else { self.share(parts, &part) }
    }

    /// How many there are. It may decide how work is cut up, where that changes no sum.
    pub fn threads(self) -> usize {
        self.simulated.map_or(self.stations.len().max(1), SimulatedThreads::count)
    }

    /// So many parts let them finish at nearly the same time.
    pub fn enough_parts(self) -> usize {
        if self.threads() == 1 { 1 } else { 3 * self.threads() }
    }

    fn share(self, parts: usize, part: &(dyn Fn(usize) + Sync)) {
        if let Some(simulated) = self.simulated {
            return simulated.each(parts, part);
        }
        let Station { board, shares, .. } = &self.stations[self.index];
        assert!(!board.is_open(), "a part of a kernel cannot be split again");
        let start = |worker: usize| (worker * parts).div_ceil(shares.len());
        shares.iter().enumerate().for_each(|(worker, next)| next.store(start(worker), Relaxed));
        let work = |worker: usize| {
            let mut worked = false;
            for owner in (worker..shares.len()).chain(0..worker) {
                let end = start(owner + 1);
                while let Ok(taken) =
                    shares[owner].fetch_update(Relaxed, Relaxed, |next| (next < end).then_some(next + 1))
                {
                    part(taken);
                    worked = true;
                }
            }
            worked
        };
        board.share(&work, self.index, || {});
    }

    pub(crate) fn index(self) -> usize {
        self.index
    }

    /// Works on the kernels that others are running, and says whether there was anything to do.
    pub(crate) fn help(self) -> bool {
        self.stations.iter().any(|station| station.board.visit(self.index))
    }
}
