//! The processes that a launcher has started together, as one of them sees them.

mod cores;
mod ends;
mod foreign;
mod holdings;
mod judge;
mod launcher;
mod rescue;
mod route;
mod watch;
mod watchdog;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use cores::Cores;
pub use holdings::{Holdings, Piece};
pub use launcher::LAUNCHER_VARIABLES;
use polyreme_core::ir::Type;
use polyreme_core::ops::Reduction;
use polyreme_core::{Array, DType, Error, Result, ensure, error};
pub use rescue::Rescue;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use watch::{Activity, Watch};

use crate::collective::{Collective, Group, Kind, Sum, between};
use crate::mesh::Address;
use crate::transport::{Circle, Endpoint, Network, Wire};
use crate::tree::Tree;
use watchdog::Watchdog;

static WATCH: Watch = Watch::new();
/// That of a process by itself, which has no watchdog.
static OWN_RESCUE: Mutex<Option<Arc<dyn Rescue>>> = Mutex::new(None);
static WATCHDOG: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// The ranks of a job. Calls that involve other ranks must be made by all, in the same order.
pub struct Job {
    rank: usize,
    pub(crate) wire: Option<&'static dyn Wire>,
    /// Each rank's host and cores.
    processes: Vec<(String, Cores)>,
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
            processes: vec![(host_name(), Cores::find(by_open_mpi)); ranks],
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
        &self.processes[rank].0
    }

    /// The cores of this process.
    pub fn cores(&self) -> &Cores {
        &self.processes[self.rank].1
    }

    fn neighbours(&self, rank: usize) -> Vec<&Cores> {
        self.processes.iter().filter(|(host, _)| host == self.host(rank)).map(|(_, cores)| cores).collect()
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
        *if self.wire.is_some() { &WATCH.rescue } else { &OWN_RESCUE }.lock().expect("nothing panics under it") =
            rescue;
    }

    /// Has all ranks save that now, because they may be about to be killed.
    pub fn rescue() {
        WATCH.wants_rescue.store(true, Relaxed);
        let own = OWN_RESCUE.lock().expect("nothing panics under it").clone();
        own.into_iter().for_each(|rescue| rescue.write(vec![rescue.part()]));
    }

    /// A time since `origin`, and how far rank 0's time since its own is ahead then, in nanoseconds. It is taken from the
    /// quickest of some round trips, and so is off by at most half of that.
    pub fn clock_offset(&self, origin: Instant) -> Result<(u64, i64)> {
        const TRIPS: usize = 16;
        let (now, mut best) = (|| origin.elapsed().as_nanos() as i64, (i64::MAX, 0, 0));
        let send = |to| self.exchange(Kind::Send(to), "the time", &[Array::scalar(now())], Vec::new());
        let receive = |from| self.exchange(Kind::Receive(from), "the time", &[], vec![Type::fixed(DType::I64, &[])]);
        for rank in (1..self.ranks()).filter(|&rank| [0, rank].contains(&self.rank)).flat_map(|rank| [rank; TRIPS]) {
            if self.rank == 0 {
                receive(rank).and_then(|_| send(rank))?;
                continue;
            }
            let (before, theirs, after) = (now(), send(0).and_then(|_| receive(0))?[0].as_slice::<i64>()?[0], now());
            best = best.min((after - before, after, theirs - before.midpoint(after)));
        }
        self.barrier("the comparison of clocks").map(|()| (best.1 as u64, best.2))
    }

    /// Does something that the other ranks may wait for as long as it takes.
    pub fn excused<T>(&self, work: impl FnOnce() -> T) -> T {
        WATCH.with_excuse(true, work)
    }

    /// Within such work, waits for other ranks, who are not excused.
    pub fn attentive<T>(&self, work: impl FnOnce() -> T) -> T {
        WATCH.with_excuse(false, work)
    }

    /// Ends the job if `result` is an error and there are other ranks. The rank that has the first cause gets that back,
    /// to show it and exit. On the others it does not return.
    pub fn settle<T>(&self, result: Result<T>) -> Result<T> {
        let (Err(error), Some(_)) = (&result, self.wire) else { return result };
        let own = || Error::new(error.kind(), format!("{error}\n  (on rank {}, {})", self.rank, self.host(self.rank)));
        WATCH.failure.get_or_init(own);
        WATCHDOG.lock().expect("nothing panics under it").iter().for_each(|thread| thread.thread().unpark());
        let Some(cause) = WATCH.verdict.wait().cause.as_ref().filter(|_| *WATCH.told.get_or_init(|| true)) else {
            loop {
                std::thread::park();
            }
        };

        Err(cause.clone())
    }

    fn exchange(&self, kind: Kind, subject: &str, inputs: &[Array], outputs: Vec<Type>) -> Result<Vec<Array>> {
        self.endpoint.exchange(&Collective::new(kind, subject, &self.group, outputs), inputs)
    }

    /// The sum, or the largest or smallest, of an array that each rank has.
    pub fn all_reduce(&self, subject: &str, reduction: Reduction, array: &Array) -> Result<Array> {
        Ok(self
            .exchange(
                Kind::AllReduce(Sum { reduction, tree: None }),
                subject,
                std::slice::from_ref(array),
                vec![polyreme_core::ir::Type::of(array)],
            )?
            .remove(0))
    }

    /// Rank 0's array, of a type that all know.
    pub fn broadcast(&self, subject: &str, ty: &Type, array: Option<Array>) -> Result<Array> {
        let received = self.exchange(
            Kind::Broadcast(0),
            subject,
            array.as_slice(),
            Vec::from_iter(array.is_none().then(|| ty.clone())),
        )?;
        Ok(array.into_iter().chain(received).next().expect("given or received"))
    }

    /// On rank 0, the bytes of each rank.
    pub fn gather(&self, subject: &str, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let lengths = self.all_gather(subject, &own.len())?;
        if self.rank > 0 {
            return self
                .exchange(Kind::Send(0), subject, &[Array::new(&[own.len()], &own)?], Vec::new())
                .map(|_| Vec::new());
        }
        let receive = |rank: usize| {
            self.exchange(Kind::Receive(rank), subject, &[], vec![Type::fixed(DType::U8, &[lengths[rank]])])
        };
        [Ok(own)].into_iter().chain((1..self.ranks()).map(|rank| Ok(receive(rank)?[0].bytes().to_vec()))).collect()
    }

    /// Waits until all ranks are here.
    pub fn barrier(&self, subject: &str) -> Result<()> {
        self.all_reduce(subject, Reduction::Max, &Array::scalar(0u8)).map(drop)
    }

    /// What each rank has.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, subject: &str, own: &T) -> Result<Vec<T>> {
        let bytes = serde_json::to_vec(own).expect("only strings and numbers");
        let gather = |own: Array, cuts: Vec<usize>| {
            let all = Type::fixed(own.dtype(), &cuts[self.ranks()..]);
            self.exchange(Kind::AllGather(vec![between(cuts)]), subject, &[own], vec![all]).map(|mut all| all.remove(0))
        };
        let lengths = gather(Array::new(&[1], &[bytes.len() as i64])?, (0..=self.ranks()).collect())?;
        let ends = lengths
            .as_slice::<i64>()?
            .iter()
            .scan(0, |end, &length| Some(std::mem::replace(end, *end + length as usize) + length as usize));
        let cuts: Vec<usize> = [0].into_iter().chain(ends).collect();
        let all = gather(Array::from_bytes(DType::U8, &[bytes.len()], &bytes)?, cuts.clone())?;
        let parse = |cut: &[usize]| {
            serde_json::from_slice(&all.bytes()[cut[0]..cut[1]]).map_err(|_| {
                error!(
                    Peer,
                    "a rank has sent something else than {subject}; all must run the same command, of the same version"
                )
            })
        };
        cuts.windows(2).map(parse).collect()
    }

    /// Refuses to go on unless all ranks have the same facts, each of which is a name and a value.
    pub fn agree(&self, facts: &[(String, String)]) -> Result<()> {
        let all = self.all_gather("the ranks' settings", &facts.to_vec())?;
        let others: Vec<usize> = (1..all.len()).filter(|&rank| all[rank] != all[0]).collect();
        let Some(&first) = others.first() else { return Ok(()) };
        let same: Vec<usize> = others.into_iter().filter(|&rank| all[rank] == all[first]).collect();
        let lines = differences((&all[0], "on rank 0"), (&all[first], &format!("on {}", judge::list(&same))));
        ensure!(
            lines.is_empty(),
            Peer,
            "the ranks do not run the same job\n  {}\n  give all the same command line and files",
            lines.join("\n  ")
        );
        Ok(())
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A line for each of the first facts in which two lists differ. Each list comes with where it is from.
pub fn differences(
    (first, here): (&[(String, String)], &str),
    (second, there): (&[(String, String)], &str),
) -> Vec<String> {
    let [ours, theirs]: [BTreeMap<&String, &str>; 2] =
        [first, second].map(|facts| facts.iter().map(|(name, value)| (name, value.as_str())).collect());
    let names = first.iter().chain(second.iter().filter(|(name, _)| !ours.contains_key(name))).map(|(name, _)| name);
    let line = |name: &String| {
        let [ours, theirs] = [&ours, &theirs].map(|facts| facts.get(name).copied().unwrap_or("missing"));
        (ours != theirs).then(|| format!("{name}: {ours} {here}, but {theirs} {there}"))
    };
    names.filter_map(line).take(8).collect()
}

/// Runs as the process exits. After a failure, exiting is all that is left to do: finalising would wait for the others.
extern "C" fn leave() {
    if WATCH.told.get() == Some(&true) {
        return WATCH.verdict.get().filter(|verdict| verdict.is_cut_off).map_or((), |_| launcher::release_launcher());
    }
    let watchdog = WATCHDOG.lock().ok().and_then(|mut watchdog| watchdog.take());
    if let Some(thread) = watchdog {
        WATCH.left.store(true, Relaxed);
        thread.thread().unpark();
        let _ = thread.join();
    }
}
