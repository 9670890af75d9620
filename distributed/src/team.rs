//! The places of one process, each with an executor and a thread to lead it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use polyreme_core::communicator::Communicator;
use polyreme_core::compiler::{Budget, Compiler};
use polyreme_core::executor::{Canceller, Crew, Engine, Executor, Outcome, Setup};
use polyreme_core::fallback::{Detours, WithFallback};
use polyreme_core::ir::{Program, Value};
use polyreme_core::passes::Passes;
use polyreme_core::reader::Share;
use polyreme_core::{Array, Error, ErrorKind, Result, Scope, ensure};
use polyreme_devices::cpu::{Cpu, Simulation};
use polyreme_devices::cuda::Cuda;
use polyreme_profiler::{Recorder, Track};
use serde::{Deserialize, Serialize};

use crate::Job;
use crate::fast_paths::FastPaths;
use crate::job::Activity;
use crate::memory::{self, Pool};
use crate::mesh::{Address, Arrangement, Circles, Seat};
use crate::transport::nccl::{Clique, Nccl};
use crate::transport::{Endpoint, Staged};

/// The most places in a process. Each pair of them needs tags of its own.
const MAX_PLACES: usize = 64;

/// A place of this process.
pub struct Member {
    /// Its name, such as `cpu:1`.
    pub name: String,
    /// The host's processor.
    pub cpu: Arc<Cpu>,
    /// The threads that it is to act as if it had.
    pub simulated_threads: Option<usize>,
    /// What it computes on instead.
    pub gpu: Option<Cuda>,
    /// The optional passes.
    pub passes: Passes,
    /// How it runs programs.
    pub engine: Engine,
}

/// What the other ranks learn of a place.
#[derive(Clone, Serialize, Deserialize)]
struct Introduction {
    name: String,
    gpu: Option<String>,
    pools: Vec<Pool>,
}

impl Member {
    fn introduction(&self) -> Result<Introduction> {
        let name = self.name.clone();
        let Some(gpu) = self.gpu.as_ref().map(Cuda::gpu) else {
            return Ok(Introduction { name, gpu: None, pools: Pool::of_process() });
        };
        let identity = format!("{:x}", gpu.identity);
        let [free, _] = gpu.memory()?;
        Ok(Introduction { name, pools: vec![Pool::of_gpu(&identity, free)], gpu: Some(identity) })
    }
}

struct Place {
    name: String,
    executor: Executor,
    communicator: Option<Arc<dyn Communicator>>,
    activity: Arc<Activity>,
    /// During a run, its part of the caller's scope.
    scope: Scope,
}

/// Runs programs on all places of a job. Each rank has one, and all make the same calls.
pub struct Team {
    job: &'static Job,
    places: Vec<Mutex<Place>>,
    shares: Vec<Share>,
    /// The places of the job.
    all: usize,
    arrangement: Arrangement,
    /// That of the place with the least memory.
    least_budget: Budget,
    is_uniform: bool,
    /// The ops that its GPUs have left to the CPU.
    detours: Detours,
    fast_paths: FastPaths,
    /// Until it has been said, that its processor has no instructions for the `bf16` that it is to use.
    lacks_bf16: AtomicBool,
    /// Whether the job has several places, and a GPU among them.
    has_gpus: bool,
    tracks: Vec<Track>,
    crew: Crew,
    canceller: Canceller,
}

impl Team {
    /// Starts the threads of `members`, and meets the other ranks' places.
    pub fn new(
        job: &'static Job,
        members: Vec<Member>,
        arrangement: &Arrangement,
        recorder: Option<&Recorder>,
    ) -> Result<Self> {
        ensure!(
            members.len() <= MAX_PLACES,
            Setting,
            "a process has at most {MAX_PLACES} places; start more ranks instead"
        );
        if let Some(recorder) = recorder {
            Self::record_peaks(&members, recorder)?;
        }
        let addresses = Self::meet(job, &members, arrangement)?;
        let first = addresses.iter().position(|place| place.rank == job.rank()).expect("it has a place");
        let (network, canceller, several) = (job.network(addresses), Canceller::default(), members.len() > 1);
        let (mut places, mut shares, all) = (Vec::new(), Vec::new(), network.places.len());
        let detours = Detours::default();
        if let Some(recorder) = recorder {
            recorder.set_mesh(arrangement.stages.unwrap_or(1), arrangement.members.unwrap_or(1));
        }
        let circles = Self::circles(job, all, arrangement)?;
        let gpus: Vec<_> = members.iter().filter_map(|member| Some(member.gpu.as_ref()?.gpu())).collect();
        let is_uniform = network.places.iter().all(|place| place.gpu.is_some() != gpus.is_empty());
        // It allocates for each op, and that waits for all GPUs of the process, also for one whose NCCL kernel waits for it.
        ensure!(
            gpus.len() < 2 || !is_uniform || members.iter().all(|member| member.engine != Engine::Sequential),
            Setting,
            "the sequential executor takes one GPU in a process; use the parallel one, or a rank for each GPU"
        );
        let mut clique = None;
        if all > 1 && is_uniform && !gpus.is_empty() {
            // The others would wait for a sequential one to choose a graph.
            let is_sequential = members[0].engine == Engine::Sequential;
            job.agree(&[("sequential executor".to_owned(), is_sequential.to_string())])?;
            clique = Some(Clique::join(job, network.watch, &gpus, first, all)?);
        }
        let lacks_bf16 = members.iter().any(|own| own.passes.bf16 && own.gpu.is_none() && !own.cpu.isa.has_bf16());
        let fast_paths = FastPaths::new(members.iter().filter_map(|member| member.gpu.clone()).collect());
        for (place, Member { name, cpu, simulated_threads, gpu, passes, engine }) in (first..).zip(members) {
            let seat = Seat::new(&network.places, place, arrangement, circles)?;
            let recorder =
                recorder.map(|recorder| (recorder.clone(), if several { format!("{name} ") } else { String::new() }));
            let activity = network.watch.activity();
            let endpoint = || Endpoint::new(&network, place, activity.clone(), recorder.clone());
            let communicator: Option<Arc<dyn Communicator>> = match (gpu.clone(), &clique) {
                _ if all == 1 => None,
                (Some(device), Some(clique)) => Some(Nccl::new(
                    job,
                    clique,
                    &network,
                    place,
                    device,
                    activity.clone(),
                    recorder.clone().map(|(recorder, _)| recorder),
                )?),
                (Some(device), None) => Some(Arc::new(Staged { endpoint: endpoint(), device })),
                (None, _) => Some(endpoint()),
            };
            shares.push(seat.share(seat.shards()));
            let mut compiler = Compiler::new(cpu.clone());
            compiler.passes = passes;
            compiler.budget = network.places[place].budget.clone();
            if let Some(gpu) = gpu {
                compiler.device = Arc::new(WithFallback { device: Arc::new(gpu), host: cpu, detours: detours.clone() });
            } else if let Some(threads) = simulated_threads {
                compiler.device = Arc::new(Simulation::new(*cpu, threads));
            }
            if seat.partitions() {
                compiler.partitioner = Some(Box::new(seat));
            }
            let executor = Executor::new(Setup {
                compiler,
                engine,
                communicator: communicator.clone(),
                recorder,
                canceller: canceller.clone(),
            })?;
            places.push(Mutex::new(Place { name, executor, communicator, activity, scope: Scope::new() }));
        }
        Ok(Self {
            job,
            tracks: places.iter_mut().filter_map(|place| place.get_mut().ok()?.executor.track().cloned()).collect(),
            crew: Crew::new("place", places.len())?,
            places,
            shares,
            all,
            arrangement: arrangement.clone(),
            least_budget: network
                .places
                .iter()
                .map(|place| &place.budget)
                .min_by_key(|budget| budget.bytes)
                .cloned()
                .unwrap_or_default(),
            is_uniform,
            detours,
            fast_paths,
            lacks_bf16: lacks_bf16.into(),
            has_gpus: all > 1 && network.places.iter().any(|place| place.gpu.is_some()),
            canceller,
        })
    }

    fn record_peaks(members: &[Member], recorder: &Recorder) -> Result<()> {
        for member in members {
            if let Some(peaks) = crate::peaks::measure(member)? {
                recorder.set_peaks(if members.len() > 1 { &member.name } else { "" }, peaks);
            }
        }
        Ok(())
    }

    /// MPI's collectives are among ranks, so each must be one place.
    fn circles(job: &Job, places: usize, arrangement: &Arrangement) -> Result<Circles> {
        arrangement.replicas(places)?;
        if !arrangement.mpi_collectives || places != job.ranks() {
            return Ok(Circles::default());
        }
        let members = arrangement.members.unwrap_or(1);
        Ok(Circles {
            replicas: job.circle((0..places).map(|place| place % arrangement.width()).collect())?,
            members: job.circle((0..places).map(|place| place / members).collect())?,
        })
    }

    /// The places of all ranks.
    fn meet(job: &Job, members: &[Member], arrangement: &Arrangement) -> Result<Vec<Address>> {
        let &Arrangement { shards, micro_batches, local_norm, stages, recompute, ref balance, .. } = arrangement;
        let count = |count: Option<usize>| count.map_or("none".to_owned(), |count| count.to_string());
        let facts = [
            ("version", env!("CARGO_PKG_VERSION").to_owned()),
            ("shards", count(shards)),
            ("stages", count(stages)),
            ("tensor parallelism", count(arrangement.members)),
            ("sharded weights", arrangement.shard_weights.to_string()),
            ("MPI's collectives", arrangement.mpi_collectives.to_string()),
            ("balance", format!("{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{balance:?}")))),
            ("recompute", recompute.to_string()),
            ("memory", count(arrangement.memory)),
            ("micro-batches", count(micro_batches)),
            ("local batch norm", local_norm.to_string()),
            ("bf16", members[0].passes.bf16.to_string()),
        ];
        job.agree(&facts.map(|(name, value)| (name.to_owned(), value)))?;
        let own: Vec<Introduction> = members.iter().map(Member::introduction).collect::<Result<_>>()?;
        let ranks = job.all_gather("the ranks' places", &own)?;
        let mut addresses = Vec::new();
        for (rank, places) in ranks.iter().enumerate() {
            let neighbours = Vec::from_iter((0..ranks.len()).filter(|&other| job.host(other) == job.host(rank)));
            let on_host = neighbours.iter().flat_map(|&other| &ranks[other]);
            let on_host = Vec::from_iter(on_host.map(|place| place.pools.as_slice()));
            let cpu_places = places.iter().filter(|place| place.gpu.is_none()).count();
            for (local, Introduction { name, gpu, pools }) in places.iter().enumerate() {
                let process_bytes = gpu.is_none().then(|| memory::process_bytes(cpu_places, job.ranks()));
                addresses.push(Address {
                    rank,
                    host: neighbours[0],
                    local,
                    name: if job.ranks() > 1 { format!("{name} of rank {rank}") } else { name.clone() },
                    gpu: gpu.clone(),
                    budget: memory::budget(pools, &on_host, process_bytes, arrangement),
                });
            }
        }
        let mut users = std::collections::HashMap::new();
        for Address { name, gpu, .. } in addresses.iter().filter(|place| place.gpu.is_some()) {
            let other = users.insert(gpu, name).unwrap_or(name);
            ensure!(
                std::ptr::eq(other, name),
                Setting,
                "{other} and {name} are the same GPU\n  start at most one rank for each GPU, with --places cuda, which picks by local rank"
            );
        }
        Ok(addresses)
    }

    /// The job that it is a part of.
    pub fn job(&self) -> &'static Job {
        self.job
    }

    /// The number of copies of the model in the job.
    pub fn replicas(&self) -> usize {
        self.all / self.arrangement.width()
    }

    /// The number of places in the job.
    pub fn places(&self) -> usize {
        self.all
    }

    /// The memory of the place that has least.
    pub fn least_budget(&self) -> &Budget {
        &self.least_budget
    }

    /// Whether the places of the job are all CPUs, or all GPUs.
    pub fn is_uniform(&self) -> bool {
        self.is_uniform
    }

    /// For each place of this process, the rows of each batch that it reads.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// What makes its places slower than they could be, and has not been said yet.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut warnings = [self.detours.take_warnings(), self.fast_paths.take_warnings(self.job)].concat();
        if self.lacks_bf16.swap(false, Ordering::Relaxed) {
            let text = "no instructions for bf16 are in use (AMX or AVX-512 BF16), so the CPU rounds to it but multiplies in f32\n  \
                        that saves memory, but --precision f32 is faster here";
            warnings.push(text.to_owned());
        }
        warnings
    }

    /// What stops its runs.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// In a trace, the track of the thread that leads each place. The first is the one that calls [`Self::run`].
    pub fn tracks(&self) -> &[Track] {
        &self.tracks
    }

    /// Runs a program as [`Executor::run`] does, with a scope for each place. The first error stops all places.
    pub fn run(
        &mut self,
        program: &Program,
        scopes: &mut [Scope],
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<Outcome<'_>> {
        let ran = if self.all == 1 {
            let executor = &mut self.places[0].get_mut().expect("panics are caught").executor;
            executor.run(program, &mut scopes[0], feeds, fetch).map(|outcome| outcome != Outcome::EndOfData)
        } else {
            self.run_all(program, scopes, feeds, fetch)
        };
        if ran.as_ref().is_err_and(|error| self.all > 1 || error.kind() == ErrorKind::Cancelled) {
            self.canceller.clear();
        }
        let fetched = self.places[0].get_mut().expect("panics are caught").executor.fetched();
        Ok(if ran? { Outcome::Fetched(fetched) } else { Outcome::EndOfData })
    }

    /// After the run of a [probed](Program::probed) program: what made its first NaN or infinity, on any place of the job.
    pub fn culprit(&mut self, has_learnt: bool) -> Result<Option<String>> {
        let mut own = Vec::new();
        for place in &mut self.places {
            let executor = &place.get_mut().expect("panics are caught").executor;
            let culprit = executor.compiler().culprit(executor.fetched(), has_learnt);
            own.extend(culprit.map(|culprit| (culprit.precedence, culprit.description)));
        }
        let all = self.job.all_gather("the cause of a NaN", &own)?;
        Ok(all.into_iter().flatten().min_by_key(|(precedence, _)| *precedence).map(|(_, description)| description))
    }

    fn run_all(
        &mut self,
        program: &Program,
        scopes: &mut [Scope],
        feeds: &[(&str, &Array)],
        fetch: &[Value],
    ) -> Result<bool> {
        if self.has_gpus && self.fast_paths.is_due(program.id()) {
            self.on_all(scopes, &|executor, scope| executor.plan(program, scope, feeds, fetch))?;
            self.fast_paths.agree(self.job)?;
        }
        let had_data = self.on_all(scopes, &|executor, scope| executor.run_on_batch(program, scope, feeds, fetch))?;
        // Only now, so that a run that fails on one place leaves all at the same batch.
        scopes.iter_mut().filter(|_| had_data).for_each(|scope| scope.release_batches(program));
        Ok(had_data)
    }

    /// Has each place of this process do `work`, which says whether there was data. The first error stops all.
    fn on_all(
        &mut self,
        scopes: &mut [Scope],
        work: &(dyn Fn(&mut Executor, &mut Scope) -> Result<bool> + Sync),
    ) -> Result<bool> {
        let swap = |places: &mut [Mutex<Place>], scopes: &mut [Scope]| {
            places.iter_mut().zip(scopes).for_each(|(place, scope)| {
                std::mem::swap(&mut place.get_mut().expect("panics are caught").scope, scope)
            });
        };
        swap(&mut self.places, scopes);
        // A place may be cancelled before the one that has failed has said why.
        let (failure, cancelled, had_data) = (OnceLock::<Error>::new(), OnceLock::new(), OnceLock::new());
        self.crew.on_each(&|index| {
            let Place { name, executor, communicator, activity, scope } =
                &mut *self.places[index].lock().expect("panics are caught");
            activity.run(true);
            let ran = catch_unwind(AssertUnwindSafe(|| work(executor, scope)));
            activity.run(false);
            match ran.unwrap_or_else(|payload| Err(polyreme_core::panicked(payload))) {
                Ok(ran) => _ = had_data.set(ran),
                Err(error) => {
                    let is_own =
                        self.places.len() > 1 && !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Peer);
                    let kept = if error.kind() == ErrorKind::Cancelled { &cancelled } else { &failure };
                    kept.get_or_init(|| {
                        if is_own { Error::new(error.kind(), format!("{error}\n  (on {name})")) } else { error }
                    });
                    self.canceller.cancel();
                    // Another place may be waiting for this one where no cancelling reaches it.
                    communicator.iter().for_each(|communicator| _ = communicator.abandon());
                }
            }
        });
        swap(&mut self.places, scopes);
        if let Some(error) = failure.into_inner().or(cancelled.into_inner()) {
            self.places
                .iter_mut()
                .filter_map(|place| place.get_mut().expect("panics are caught").communicator.as_ref())
                .for_each(|communicator| communicator.reset());
            return Err(error);
        }
        Ok(had_data.get() == Some(&true))
    }
}
