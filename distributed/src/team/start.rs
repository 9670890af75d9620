//! Gives each place of a process its compiler, its communicator and its executor.

use std::sync::{Arc, Mutex};

use polyreme_core::communicator::Communicator;
use polyreme_core::compiler::Compiler;
use polyreme_core::executor::{Canceller, Crew, Engine, Executor, Setup};
use polyreme_core::fallback::{FallbackOps, WithFallback};
use polyreme_core::{Result, Scope, ensure};
use polyreme_devices::cpu::Simulation;
use polyreme_profiler::Recorder;

use super::{Member, Place, Team, directory};
use crate::Job;
use crate::fast_paths::FastPaths;
use crate::job::Activity;
use crate::mesh::{Arrangement, Circles, MeshPosition};
use crate::transport::nccl::{Clique, Nccl};
use crate::transport::{Endpoint, Network, Staged};

/// The most places in a process. Each pair of them needs tags of its own.
const MAX_PLACES: usize = 64;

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
            record_peaks(&members, recorder)?;
            recorder.set_mesh(arrangement.stages.unwrap_or(1), arrangement.members.unwrap_or(1));
        }

        let network = job.network(directory::addresses(job, &members, arrangement)?);
        let all = network.places.len();
        let first = network.places.iter().position(|place| place.rank == job.rank()).expect("it has a place");
        let circles = circles(job, all, arrangement)?;
        let gpus = network.places.iter().filter(|place| place.gpu.is_some()).count();
        let clique = if all > 1 && gpus == all { Some(join_clique(job, &network, &members, first)?) } else { None };

        let lacks_bf16 = members.iter().any(|own| own.passes.bf16 && own.gpu.is_none() && !own.cpu.isa.has_bf16());
        let fast_paths = FastPaths::new(members.iter().filter_map(|member| member.gpu.clone()).collect());
        let shared = Shared {
            job,
            network: &network,
            clique,
            recorder,
            has_several: members.len() > 1,
            fallbacks: FallbackOps::default(),
            canceller: Canceller::default(),
        };

        let mut places = Vec::new();
        let mut shares = Vec::new();
        for (number, member) in (first..).zip(members) {
            let mesh = MeshPosition::new(&network.places, number, arrangement, circles)?;
            shares.push(mesh.share(mesh.shards()));
            places.push(shared.place(number, member, mesh)?);
        }

        let least_budget = network.places.iter().map(|place| &place.budget).min_by_key(|budget| budget.bytes);
        Ok(Self {
            job,
            tracks: places.iter().filter_map(|place| place.executor.track().cloned()).collect(),
            crew: Crew::new("place", places.len())?,
            places: places.into_iter().map(Mutex::new).collect(),
            shares,
            all,
            arrangement: arrangement.clone(),
            least_budget: least_budget.cloned().unwrap_or_default(),
            is_uniform: gpus == 0 || gpus == all,
            fallbacks: shared.fallbacks,
            fast_paths,
            lacks_bf16: lacks_bf16.into(),
            has_gpus: all > 1 && gpus > 0,
            canceller: shared.canceller,
        })
    }
}

/// What the places of a process have in common.
struct Shared<'a> {
    job: &'static Job,
    network: &'a Arc<Network>,
    clique: Option<Arc<Clique>>,
    recorder: Option<&'a Recorder>,
    has_several: bool,
    fallbacks: FallbackOps,
    canceller: Canceller,
}

impl Shared<'_> {
    /// `number` counts the places of the whole job.
    fn place(&self, number: usize, member: Member, mesh: MeshPosition) -> Result<Place> {
        let activity = self.network.watch.activity();
        let communicator =
            if self.network.places.len() > 1 { Some(self.communicator(number, &member, &activity)?) } else { None };
        let executor = Executor::new(Setup {
            compiler: self.compiler(number, &member, mesh),
            engine: member.engine,
            communicator: communicator.clone(),
            recorder: self.tracing(&member),
            canceller: self.canceller.clone(),
        })?;
        Ok(Place { name: member.name, executor, communicator, activity, scope: Scope::new() })
    }

    /// The recorder, and what the names of a place's tracks begin with.
    fn tracing(&self, member: &Member) -> Option<(Recorder, String)> {
        let prefix = if self.has_several { format!("{} ", member.name) } else { String::new() };
        self.recorder.map(|recorder| (recorder.clone(), prefix))
    }

    fn communicator(&self, number: usize, member: &Member, activity: &Arc<Activity>) -> Result<Arc<dyn Communicator>> {
        let endpoint = || Endpoint::new(self.network, number, activity.clone(), self.tracing(member));
        let Some(device) = member.gpu.clone() else { return Ok(endpoint()) };
        let Some(clique) = &self.clique else { return Ok(Arc::new(Staged { endpoint: endpoint(), device })) };
        Ok(Nccl::new(self.job, clique, self.network, number, device, activity.clone(), self.recorder.cloned())?)
    }

    fn compiler(&self, number: usize, member: &Member, mesh: MeshPosition) -> Compiler {
        let mut compiler = Compiler::new(member.cpu.clone());
        compiler.passes = member.passes;
        compiler.budget = self.network.places[number].budget.clone();
        if let Some(gpu) = &member.gpu {
            let device = Arc::new(gpu.clone());
            compiler.device =
                Arc::new(WithFallback { device, host: member.cpu.clone(), fallbacks: self.fallbacks.clone() });
        } else if let Some(threads) = member.simulated_threads {
            compiler.device = Arc::new(Simulation::new(*member.cpu, threads));
        }
        if mesh.partitions() {
            compiler.partitioner = Some(Box::new(mesh));
        }
        compiler
    }
}

/// Starts NCCL among the places of a job that has only GPUs. `first` is the number of this process's first.
fn join_clique(job: &'static Job, network: &Network, members: &[Member], first: usize) -> Result<Arc<Clique>> {
    // It allocates for each op, and that waits for all GPUs of the process, also for one whose NCCL kernel waits for it.
    let is_sequential = members.iter().any(|member| member.engine == Engine::Sequential);
    ensure!(
        members.len() == 1 || !is_sequential,
        Setting,
        "the sequential executor takes one GPU in a process; use the parallel one, or a rank for each GPU"
    );
    // The others would wait for a sequential one to choose a graph.
    job.agree(&[("sequential executor".to_owned(), is_sequential.to_string())])?;

    let gpus = Vec::from_iter(members.iter().filter_map(|member| Some(member.gpu.as_ref()?.gpu())));
    Clique::join(job, network.watch, &gpus, first, network.places.len())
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
