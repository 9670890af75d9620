//! Where a program runs.

mod auto;
mod speeds;

use std::path::Path;
use std::sync::Arc;

pub(crate) use auto::Workload;
use polyreme_core::compiler::Budget;
use polyreme_core::ensure;
use polyreme_core::executor::Engine;
use polyreme_core::ir::Program;
use polyreme_core::passes::Passes;
use polyreme_devices::cuda::{self, Cuda, Gpu};
use polyreme_distributed::{Arrangement, Balance, Job, Member, Preview, Sketch, Team};
use polyreme_profiler::Unreadable;

use crate::DataLoader;
use crate::host::{cpu, simulated_threads, skipped_passes};
use crate::places::{Place, Places};
use crate::{Executor, Result};

/// The most places of a plan.
const MAX_PLANNED: usize = 1 << 16;

/// How products of `f32` tensors are computed. Sums and weights stay in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// With all their bits.
    #[default]
    F32,
    /// On a GPU's tensor cores, from operands rounded to 10 bits. The CPU uses all bits.
    Tf32,
    /// From operands rounded to `bf16`. Activations lie in memory in that type too.
    Bf16,
}

/// Where work runs: on the places of this process, and on those of the other ranks of its [`Job`](crate::Job).
///
/// It changes the speed, never the mathematics. Each place is a replica, which takes its share of the axis `"batch"`.
///
/// ```
/// use polyreme::Layout;
///
/// let pipeline = Layout::new().places("cpu:0,cpu:1".parse()?).stages(2).micro_batches(8);
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Layout {
    places: Places,
    threads: Option<usize>,
    sequential: bool,
    arrangement: Arrangement,
    alone: bool,
    is_auto: bool,
    precision: Precision,
}

impl Layout {
    /// One CPU place, with a thread for each core that is this rank's fair share.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the places of this process.
    pub fn places(self, places: Places) -> Self {
        Self { places, ..self }
    }

    /// Sets the number of compute threads of this process. Its places share them, and have at least one each.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Runs one op at a time on the calling thread, each into fresh memory. It is the slow, plain reference.
    pub fn sequential(self, sequential: bool) -> Self {
        Self { sequential, ..self }
    }

    /// Cuts each batch into so many shards, and adds their sums in a fixed order. With the same shards, seed, build and
    /// processor model, any number of threads, and any number of replicas up to this, give the same bits.
    pub fn shards(self, shards: usize) -> Self {
        Self { arrangement: Arrangement { shards: Some(shards), ..self.arrangement }, ..self }
    }

    /// Has each replica go through its share in so many parts, one after another, which takes less memory. Batch norm
    /// then sees one part at a time. With shards, those are the parts.
    pub fn micro_batches(self, micro_batches: usize) -> Self {
        Self { arrangement: Arrangement { micro_batches: Some(micro_batches), ..self.arrangement }, ..self }
    }

    /// Cuts the program into so many pipeline stages, each on a place of its own. The places of the job, in their order,
    /// then make as many replicas as they can. Batch norm sees one micro-batch at a time.
    pub fn stages(self, stages: usize) -> Self {
        Self { arrangement: Arrangement { stages: Some(stages), ..self.arrangement }, ..self }
    }

    /// Has so many neighbouring places share each large product, and its weight. The places of the job are this, times
    /// the stages, times the replicas. With shards, each such number has bits of its own.
    pub fn tensor_parallel(self, places: usize) -> Self {
        Self { arrangement: Arrangement { members: Some(places), ..self.arrangement }, ..self }
    }

    /// Has each replica keep only a slice of every weight, gradient and optimizer state, and gather a layer's weights just
    /// before it uses them. With shards, it changes no bit.
    pub fn shard_weights(self, shard_weights: bool) -> Self {
        Self { arrangement: Arrangement { shard_weights, ..self.arrangement }, ..self }
    }

    /// Leaves sums and gathers to the MPI library's own collectives, where each rank is one CPU place and no shards fix
    /// the order of a sum.
    pub fn mpi_collectives(self, mpi_collectives: bool) -> Self {
        Self { arrangement: Arrangement { mpi_collectives, ..self.arrangement }, ..self }
    }

    /// Takes the times of kernels from the trace of an earlier run, in place of estimates: for the cuts between stages
    /// and, if that run had as many places, for the replicas' shares of a batch.
    pub fn balance(self, trace: impl AsRef<Path>) -> Result<Self> {
        let balance = Arc::new(crate::profile::read_trace(trace.as_ref(), |trace| {
            Balance::new(&trace.timings())
                .ok_or_else(|| Unreadable("it has no kernels; record one with --trace".to_owned()))
        })?);
        Ok(Self { arrangement: Arrangement { balance, ..self.arrangement }, ..self })
    }

    /// Has a trainer or an evaluator choose the stages, tensor parallelism, weight sharding and micro-batches that have not
    /// been set: those that fit the places' memory, and are fastest by the speeds that it measures. An
    /// [`Event::Layout`](crate::Event::Layout) tells the choice.
    pub fn auto(self, is_auto: bool) -> Self {
        Self { is_auto, ..self }
    }

    /// The places of so many ranks, or by default of this job. With too few for one replica, as many as that takes.
    pub(crate) fn place_count(&self, ranks: Option<usize>) -> Result<usize> {
        let ranks = ranks.map_or_else(|| self.job().map(Job::ranks), Ok)?;
        Ok(self.places.len().saturating_mul(ranks).max(self.arrangement.width().min(MAX_PLANNED)))
    }

    /// What each of so many places would do in a step of a program.
    pub(crate) fn preview(&self, program: &Program, loader: &DataLoader, places: usize) -> Result<Preview> {
        self.sketch(program, loader, places, None, places > 16)
    }

    fn sketch(
        &self,
        program: &Program,
        loader: &DataLoader,
        places: usize,
        budget: Option<Budget>,
        is_rough: bool,
    ) -> Result<Preview> {
        ensure!((1..=MAX_PLANNED).contains(&places), Setting, "a plan is for 1 to {MAX_PLANNED} places, not {places}");
        let sketch = Sketch {
            gpus: self.places.0.iter().map(|place| !matches!(place, Place::Cpu(_))).collect(),
            places,
            budget,
            is_rough,
            arrangement: &self.arrangement,
            cpu: cpu()?,
            passes: self.passes()?,
        };
        let rows = loader.sizes()?[0];
        sketch.preview(program, rows, &|shards| loader.data.largest_batch(rows, shards))
    }

    fn passes(&self) -> Result<Passes> {
        Ok(Passes {
            skipped: skipped_passes()?,
            bf16: self.precision == Precision::Bf16,
            same_bits: self.arrangement.shards.is_some(),
        })
    }

    /// Has each place keep few activations, and compute the rest again in the backward pass. It changes no bit.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { arrangement: Arrangement { recompute, ..self.arrangement }, ..self }
    }

    /// Sets the most bytes that one place may take. The default is its share of what the machine, its cgroup or the
    /// GPU has. A place recomputes as little as fits, and a program that cannot fit is refused before it runs.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { arrangement: Arrangement { memory: Some(bytes), ..self.arrangement }, ..self }
    }

    /// Has batch norm standardise by each replica's or shard's own rows, which spares two exchanges for each layer.
    /// The result then depends on the layout, unless there are shards.
    pub fn local_batch_norm(self, local: bool) -> Self {
        Self { arrangement: Arrangement { local_norm: local, ..self.arrangement }, ..self }
    }

    /// Sets how products are computed. Unlike the rest of a layout, it changes the result.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Leaves the other ranks out, for work that only this process does.
    pub fn alone(self, alone: bool) -> Self {
        Self { alone, ..self }
    }

    pub(crate) fn first_place(&self) -> Self {
        Self {
            places: Places(self.places.0[..1].to_vec()),
            arrangement: Arrangement { memory: self.arrangement.memory, ..Arrangement::default() },
            alone: true,
            ..self.clone()
        }
    }

    pub(crate) fn job(&self) -> Result<&'static Job> {
        if self.alone { Ok(Job::alone()) } else { Job::current() }
    }

    pub(crate) fn team(&self) -> Result<Team> {
        let job = self.job()?;
        let cpus = self.places.0.iter().filter(|place| matches!(place, Place::Cpu(_))).count();
        // Each GPU keeps one thread busy.
        let threads = self.threads.unwrap_or_else(|| job.threads().saturating_sub(self.places.len() - cpus).max(1));
        let mut shares = (0..cpus).map(|number| ((threads + cpus - 1 - number) / cpus).max(threads.min(1)));
        let member = |place: &Place| {
            let (threads, ordinal) = match *place {
                Place::Cpu(_) => (shares.next(), None),
                Place::Cuda(ordinal) => (None, Some(ordinal)),
                Place::OwnCuda => (None, Some(if cuda::driver()?.1 == 1 { 0 } else { job.local_rank() })),
            };
            Ok(Member {
                name: ordinal.map_or(*place, Place::Cuda).to_string(),
                cpu: cpu()?,
                simulated_threads: simulated_threads()?,
                gpu: ordinal
                    .map(|ordinal| Cuda::new(Gpu::get(ordinal)?, self.precision == Precision::Tf32))
                    .transpose()?,
                passes: self.passes()?,
                engine: if self.sequential { Engine::Sequential } else { Engine::parallel(threads.unwrap_or(1)) },
            })
        };
        Team::new(
            job,
            self.places.0.iter().map(member).collect::<Result<_>>()?,
            &self.arrangement,
            crate::trace::recorder().as_ref(),
        )
    }

    /// The parts that a batch is cut into on `executor`.
    pub(crate) fn pieces(&self, executor: &Executor) -> usize {
        self.arrangement.shards.unwrap_or(executor.team.replicas() * self.arrangement.micro_batches.unwrap_or(1))
    }

    pub(crate) fn precision_name(&self) -> String {
        format!("{:?}", self.precision).to_lowercase()
    }

    pub(crate) fn is_rounded(&self) -> bool {
        self.precision != Precision::F32
    }

    pub(crate) fn accumulates(&self) -> bool {
        self.arrangement.accumulates()
    }

    pub(crate) fn warnings(&self, executor: &Executor) -> Vec<String> {
        let job = executor.job();
        let replicas = executor.team.replicas();
        let idle = job.idle_cores().filter(|_| self.threads.is_none_or(|threads| threads > job.threads()));
        let overruled = self
            .arrangement
            .shards
            .zip(self.arrangement.micro_batches)
            .filter(|&(shards, micro_batches)| shards != replicas * micro_batches);
        let overruled = overruled.map(|(shards, asked)| {
            format!(
                "with --shards, each shard is a micro-batch, so a replica has up to {}, not {asked}",
                shards.div_ceil(replicas)
            )
        });
        let stages = self.arrangement.stages.unwrap_or(1);
        let unfilled = (self.pieces(executor) < stages * replicas && stages > 1).then(|| {
            format!(
                "a pipeline of {stages} stages mostly waits with so few micro-batches; pass --micro-batches {}",
                4 * stages
            )
        });
        let is_served = job.ranks() == executor.team.places() && self.arrangement.shards.is_none();
        let unserved = (self.arrangement.mpi_collectives && job.ranks() > 1 && !is_served).then(|| {
            "MPI's collectives do no sums with --shards, and nothing where a rank has several places".to_owned()
        });
        idle.into_iter().chain(overruled).chain(unfilled).chain(unserved).collect()
    }

    /// The layouts on one place that this one must agree with, and whether in every bit.
    pub(crate) fn references(&self, executor: &Executor, has_batch_norm: bool) -> Vec<(Self, bool)> {
        let plain = Self::new().sequential(true).alone(true).precision(self.precision);
        let local = self.arrangement.local_norm || self.accumulates();
        let cut = plain.clone().shards(self.pieces(executor)).local_batch_norm(local);
        // Bits are the same only on the same kind of processor.
        let bitwise = self
            .arrangement
            .shards
            .filter(|_| executor.team.is_uniform() && self.arrangement.members.unwrap_or(1) == 1)
            .map(|_| (cut.clone().places(self.first_place().places), true));
        bitwise.into_iter().chain([(if local && has_batch_norm { cut } else { plain }, false)]).collect()
    }
}
