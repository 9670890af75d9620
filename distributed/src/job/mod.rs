//! The processes that a launcher has started together, as one of them sees them.

mod cores;
mod ends;
mod exchanges;
mod foreign;
mod holdings;
mod judge;
mod launcher;
mod mailbox;
mod rescue;
mod route;
mod watch;
mod watchdog;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

pub use cores::Cores;
pub use exchanges::differences;
pub use holdings::{Holdings, Piece};
pub use launcher::LAUNCHER_VARIABLES;
use polyreme_core::{Error, Result, error};
pub use rescue::Rescue;
use watch::Speaker;
pub(crate) use watch::{Activity, Watch};
use watchdog::{OTHERS_TURN, Watchdog};

use crate::collective::{Circle, Group};
use crate::transport::{Address, Endpoint, Network, Wire};
use crate::tree::Tree;

static WATCH: Watch = Watch::new();
/// That of a process by itself, which has no watchdog.
static OWN_RESCUE: Mutex<Option<Arc<dyn Rescue>>> = Mutex::new(None);
static WATCHDOG: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

#[derive(Clone, serde::Deserialize, serde::Serialize)]
struct Process {
    host: String,
    cores: Cores,
}

/// The ranks of a job. Calls that involve other ranks must be made by all, in the same order.
pub struct Job {
    rank: usize,
    pub(crate) wire: Option<&'static dyn Wire>,
    /// One for each rank.
    processes: Vec<Process>,
    endpoint: Arc<Endpoint>,
    /// All ranks.
    pub(crate) group: Arc<Group>,
}

impl Job {
    /// The variable that makes a process a job of its own, whatever has started it.
    pub const ALONE: &str = launcher::ALONE;

    /// The job of this process, which it joins at the first call if a launcher has started several.
    pub fn current() -> Result<&'static Self> {
        static JOB: OnceLock<Result<Job>> = OnceLock::new();
        JOB.get_or_init(Self::join).as_ref().map_err(Error::clone)
    }

    /// The same, with a timeout that holds for joining too.
    pub fn current_within(timeout: Duration) -> Result<&'static Self> {
        Self::alone().set_timeout(timeout);
        Self::current()
    }

    /// The rank that a launcher has given this process, or else 0. It joins no job.
    pub fn launched_rank() -> usize {
        launcher::launched().map_or(0, |launched| launched.rank)
    }

    /// This process by itself.
    pub fn alone() -> &'static Self {
        static JOB: LazyLock<Job> = LazyLock::new(|| Job::new(0, 1, None, false));
        &JOB
    }

    fn new(rank: usize, ranks: usize, wire: Option<&'static dyn Wire>, by_open_mpi: bool) -> Self {
        let places = (0..ranks)
            .map(|rank| Address {
                rank,
                host: 0,
                local: 0,
                name: format!("rank {rank}"),
                gpu: None,
                budget: Default::default(),
            })
            .collect();
        let tree = Arc::new(Tree::local_first(&vec![[0; 2]; ranks]));
        Self {
            rank,
            wire,
            processes: vec![Process { host: host_name(), cores: Cores::find(by_open_mpi) }; ranks],
            endpoint: Endpoint::new(&Network::new(places, wire, &WATCH), rank, WATCH.activity(), None),
            group: Arc::new(Group { places: (0..ranks).collect(), own: rank, tree, circle: None }),
        }
    }

    fn join() -> Result<Self> {
        let launched = launcher::launched();
        if !launcher::is_alone() {
            foreign::check(launched)?;
        }
        let Some(launched) = launched.filter(|launched| launched.ranks > 1) else {
            return Ok(Self::new(0, 1, None, launched.is_some_and(|launched| launched.by_open_mpi)));
        };

        // MPI must be finalised by the thread that has started it, and only the watchdog's is sure to last.
        let (sender, connection) = std::sync::mpsc::channel();
        let watch = move || {
            let connected = launcher::connect(launched);
            let _ = sender.send(connected.clone());
            if let Ok((wire, rank)) = connected {
                Watchdog::new(wire, &WATCH, rank, launched.ranks, host_name()).run();
            }
        };
        let thread = std::thread::Builder::new().name("watchdog".to_owned()).spawn(watch);
        let thread = thread.map_err(|cause| error!(System, "cannot start the watchdog's thread: {cause}"))?;
        let (wire, rank) = ends::await_start(&connection, launched, WATCH.timeout())?;

        let mut job = Self::new(rank, launched.ranks, Some(wire), launched.by_open_mpi);
        *WATCHDOG.lock().expect("nothing panics under it") = Some(thread);
        // SAFETY: `leave` does not unwind.
        unsafe { libc::atexit(leave) };
        job.processes = job.settle(job.all_gather("the hosts' names", &job.processes[rank]))?;
        Ok(job)
    }

    /// The name and version of the MPI library, if this build has one.
    pub fn mpi() -> Option<String> {
        #[cfg(feature = "mpi")]
        return Some(crate::transport::mpi::version());
        #[cfg(not(feature = "mpi"))]
        None
    }

    /// The number of this process.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn ranks(&self) -> usize {
        self.processes.len()
    }

    /// The name of a rank's host.
    pub fn host(&self, rank: usize) -> &str {
        &self.processes[rank].host
    }

    /// The cores of this process.
    pub fn cores(&self) -> &Cores {
        &self.processes[self.rank].cores
    }

    fn neighbours(&self, rank: usize) -> Vec<&Cores> {
        self.processes.iter().filter(|other| other.host == self.host(rank)).map(|other| &other.cores).collect()
    }

    /// The number of this process among those on its host.
    pub fn local_rank(&self) -> usize {
        (0..self.rank).filter(|&rank| self.host(rank) == self.host(self.rank)).count()
    }

    /// This process's fair share of the cores that it may use.
    pub fn threads(&self) -> usize {
        self.cores().share(&self.neighbours(self.rank))
    }

    /// A warning, if the launcher has bound the ranks so that cores stay idle.
    pub fn idle_cores(&self) -> Option<String> {
        let firsts: BTreeMap<&str, usize> = (0..self.ranks()).map(|rank| (self.host(rank), rank)).collect();
        firsts.into_iter().find_map(|(host, rank)| Cores::idle(&self.neighbours(rank), host))
    }

    /// MPI's name for the ranks that have the same colour as this one. All ranks must call it together.
    pub(crate) fn circle(&self, colours: Vec<usize>) -> Result<Option<Circle>> {
        // A library has only so many, and freeing one would be a collective too.
        static MADE: Mutex<BTreeMap<Vec<usize>, Circle>> = Mutex::new(BTreeMap::new());
        let Some(wire) = self.wire else { return Ok(None) };
        let colour = colours[self.rank];
        Ok(Some(match MADE.lock().expect("nothing panics under it").entry(colours) {
            Entry::Occupied(made) => *made.get(),
            Entry::Vacant(missing) => *missing.insert(wire.circle(colour)?),
        }))
    }

    pub(crate) fn network(&self, places: Vec<Address>) -> Arc<Network> {
        Network::new(places, self.wire, &WATCH)
    }

    /// Sets how long a rank or place may be silent.
    pub fn set_timeout(&self, timeout: Duration) {
        *WATCH.timeout.lock().expect("nothing panics under it") = timeout;
    }

    /// Notes the step that begins, for errors.
    pub fn set_step(&self, step: u64) {
        WATCH.step.store(step, Relaxed);
    }

    /// Notes the last checkpoint, for errors.
    pub fn set_checkpoint(&self, path: String) {
        *WATCH.checkpoint.lock().expect("nothing panics under it") = Some(path);
    }

    /// Sets what is to be saved if the job fails.
    pub fn set_rescue(&self, rescue: Option<Arc<dyn Rescue>>) {
        let slot = if self.wire.is_some() { &WATCH.rescue } else { &OWN_RESCUE };
        *slot.lock().expect("nothing panics under it") = rescue;
    }

    /// Has all ranks save that now, because they may be about to be killed.
    pub fn rescue() {
        WATCH.wants_rescue.store(true, Relaxed);
        let own = OWN_RESCUE.lock().expect("nothing panics under it").clone();
        if let Some(rescue) = own {
            rescue.write(vec![rescue.part()]);
        }
    }

    /// Does something that the other ranks may wait for as long as it takes.
    pub fn excused<T>(&self, work: impl FnOnce() -> T) -> T {
        WATCH.with_excuse(work)
    }

    /// Whether there is a verdict.
    pub fn has_failed() -> bool {
        WATCH.verdict.get().is_some()
    }

    /// Ends the job if `result` is an error and there are other ranks. The rank that has the first cause gets that back. The
    /// others get an error of kind `Aborted`, once that rank has had the time to show the cause and exit.
    pub fn settle<T>(&self, result: Result<T>) -> Result<T> {
        let (Err(error), Some(_)) = (&result, self.wire) else { return result };
        let own = || Error::new(error.kind(), format!("{error}\n  (on rank {}, {})", self.rank, self.host(self.rank)));
        WATCH.failure.get_or_init(own);
        wake_watchdog();

        let verdict = WATCH.verdict.wait();
        WATCH.is_handed_over.store(true, Relaxed);
        if let Some(cause) = &verdict.cause {
            if *WATCH.speaker.get_or_init(|| Speaker::Application) == Speaker::Application {
                return Err(cause.clone());
            }
        } else {
            std::thread::sleep(OTHERS_TURN.saturating_sub(verdict.time.elapsed()));
        }
        Err(error!(Aborted, "the job has failed, and rank {} has the cause", verdict.teller))
    }
}

fn wake_watchdog() {
    if let Some(watchdog) = &*WATCHDOG.lock().expect("nothing panics under it") {
        watchdog.thread().unpark();
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Runs as the process exits. After a failure, exiting is all that is left to do: finalising would wait for the others.
extern "C" fn leave() {
    if WATCH.is_handed_over.load(Relaxed) {
        if WATCH.verdict.get().is_some_and(|verdict| verdict.is_cut_off) {
            launcher::release_launcher();
        }
        return;
    }
    let watchdog = WATCHDOG.lock().ok().and_then(|mut watchdog| watchdog.take());
    if let Some(thread) = watchdog {
        WATCH.left.store(true, Relaxed);
        thread.thread().unpark();
        let _ = thread.join();
    }
}
