//! The processes that `mpirun` or `srun` has started together.

use std::time::{Duration, Instant};

use polyreme_core::ensure;
use polyreme_core::ops::Reduction;

use polyreme_devices::cuda::{self, Cuda, Gpu};
use polyreme_devices::survey::Survey;

use crate::host::cpu;
use crate::{Array, DType, Result};

const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

/// The job that this process is a rank of. Without a launcher, it is the only one.
///
/// Trainers, evaluators and executors span the job by themselves, so all ranks must make the same calls. An error in
/// one of those calls ends the job: it comes back at once on the rank that had it first, and on the others six seconds
/// later, as [`Aborted`](crate::ErrorKind::Aborted). So if `main` prints its error and exits, the launcher ends the others, and the
/// cause is printed once. A process is only ended from within if it does not come back for its error: within four
/// seconds on the rank that is to tell the cause, and within the timeout on the others.
///
/// ```
/// let job = polyreme::Job::current()?;
/// if job.rank() == 0 {
///     println!("{} ranks", job.ranks());
/// }
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Job(&'static polyreme_distributed::Job);

impl Job {
    /// Joins the job at the first call. It starts MPI if a launcher has started several ranks, and is an error if the
    /// cargo feature `mpi` is off then. So is being one of several processes of another launcher, such as `torchrun`.
    /// With `POLYREME_ALONE=1` in its environment, a process is a job of its own, whatever has started it.
    pub fn current() -> Result<Self> {
        polyreme_distributed::Job::current().map(Self)
    }

    /// [`Self::current`] and [`Self::set_timeout`] in one, so that the timeout also holds for a rank that never starts.
    pub fn join(timeout: Duration) -> Result<Self> {
        let job = polyreme_distributed::Job::current_within(timeout.max(LEAST_TIMEOUT)).map(Self)?;
        job.settle(job.set_timeout(timeout))?;
        Ok(job)
    }

    /// The rank that a launcher has given this process, or else 0. It joins no job, and so waits for no other rank.
    pub fn launched_rank() -> usize {
        polyreme_distributed::Job::launched_rank()
    }

    /// Whether this process has learnt that its job has failed. Its trace has been written by then.
    pub fn has_failed() -> bool {
        polyreme_distributed::Job::has_failed()
    }

    /// The number of this process, from 0.
    pub fn rank(self) -> usize {
        self.0.rank()
    }

    /// The number of processes.
    pub fn ranks(self) -> usize {
        self.0.ranks()
    }

    /// Sets how long to wait for a silent rank or place before naming it and ending the job. It is 5 minutes at first.
    pub fn set_timeout(self, timeout: Duration) -> Result<()> {
        ensure!(timeout >= LEAST_TIMEOUT, Setting, "the timeout must be at least 1 s");
        self.0.set_timeout(timeout);
        Ok(())
    }

    /// Does something that the other ranks may wait for beyond the timeout, such as writing a large file.
    pub fn excused<T>(self, work: impl FnOnce() -> T) -> T {
        self.0.excused(work)
    }

    /// Ends the job if `result` is an error, as the library's own errors do. Only the first cause comes back; other ranks
    /// get [`Aborted`](crate::ErrorKind::Aborted).
    pub fn settle<T>(self, result: Result<T>) -> Result<T> {
        self.0.settle(result)
    }

    /// Describes each rank's cores, instructions, libraries and transport, and times an all-reduce. All ranks must call it.
    pub fn doctor(self) -> Result<String> {
        self.settle(self.examine())
    }

    /// Runs a table of layers on each GPU of each host, compares them with the CPU, and fails if one differs or a fast
    /// path does not pass its check. All ranks must call it.
    pub fn check_gpus(self) -> Result<String> {
        let job = self.0;
        let mut own = Vec::new();
        if job.local_rank() == 0 {
            own = self.settle(self.excused(|| survey_gpus(job.host(job.rank()))))?;
        }
        let all = self.settle(job.all_gather("the checks of the GPUs", &own))?.concat();
        let text = Vec::from_iter(all.iter().map(|(text, _)| text.as_str())).join("\n");
        ensure!(
            all.iter().all(|&(_, has_passed)| has_passed),
            System,
            "not all GPUs compute what the CPU does\n{text}"
        );
        Ok(text)
    }

    fn examine(self) -> Result<String> {
        let job = self.0;
        let mpi = polyreme_distributed::Job::mpi()
            .unwrap_or("not in this build; the cargo feature \"mpi\" adds it".to_owned());
        let mut own = format!(
            "rank {} on {}\n  cores         takes {} of those numbered {}\n  instructions  {}\n  MPI           {mpi}",
            job.rank(),
            job.host(job.rank()),
            job.threads(),
            runs(&job.cores().own),
            cpu()?.isa,
        );
        let mut timings = Vec::new();
        let mut sent = 0;
        let tcp_bytes = polyreme_distributed::Job::tcp_bytes();
        for (name, bytes) in [("4 KiB", 4 << 10), ("4 MiB", 4 << 20)].into_iter().filter(|_| job.ranks() > 1) {
            let array = Array::from_f64s(DType::F32, &[bytes / 4], &vec![1.0; bytes / 4])?;
            let time = |_| {
                let start = Instant::now();
                let sum = job.all_reduce("the doctor's probe", Reduction::Sum, &array)?;
                let time = start.elapsed();
                ensure!(
                    sum.as_slice::<f32>()?.iter().all(|&sum| sum == job.ranks() as f32),
                    Peer,
                    "an all-reduce has given a wrong sum"
                );
                Ok(time)
            };
            let mut times: Vec<Duration> = (0..11).map(time).collect::<Result<_>>()?;
            times.sort();
            sent += times.len() * bytes;
            timings.push(format!(
                "all-reduce of {name}: {:.1?}, {:.2} GB/s",
                times[5],
                bytes as f64 / 1e9 / times[5].as_secs_f64()
            ));
        }

        if job.ranks() > 1 {
            let tcp_share = polyreme_distributed::Job::tcp_bytes().saturating_sub(tcp_bytes) as f64 / sent as f64;
            own += &format!("\n  transport     {}", job.transport(tcp_share));
        }
        let mut lines = job.all_gather("the ranks' descriptions", &format!("{own}\n{}", gpus()))?;
        lines.extend(timings);
        lines.extend(job.idle_cores().map(|warning| format!("warning: {warning}")));
        Ok(lines.join("\n"))
    }
}

/// For each GPU that this process sees: what was found, and whether that is all good.
fn survey_gpus(host: &str) -> Result<Vec<(String, bool)>> {
    // Without any, this says why.
    Gpu::get(0)?;
    let survey = |ordinal: usize| {
        let gpu = Gpu::get(ordinal)?;
        let Survey { layers, paths, failures } = Survey::of(&Cuda::new(gpu, false)?, cpu()?)?;
        let name = format!("cuda:{ordinal} on {host} ({})", gpu.model);
        if !failures.is_empty() {
            return Ok((format!("{name} has failed:\n  {}", failures.join("\n  ")), false));
        }
        let paths = Vec::from_iter(paths.iter().map(cuda::Path::name)).join(", ");
        Ok((format!("{name}: {layers} layers and their gradients agree with the CPU\n  fast paths: {paths}"), true))
    };
    (0..cuda::driver()?.1).map(survey).collect()
}

/// The GPUs and NVIDIA's libraries, or what is missing.
fn gpus() -> String {
    let line = |name: &str, found: Result<String>| {
        format!("  {name:14}{}", found.unwrap_or_else(|error| error.to_string().replace("\n ", ";")))
    };
    let (version, count) = match cuda::driver() {
        Ok(found) => found,
        Err(error) => return line("GPUs", Err(error)),
    };
    let describe = |gpu: &Gpu| {
        gpu.memory().map(|[free, total]| {
            format!("{}, sm_{}, {} of {} MiB free", gpu.model, gpu.capability, free >> 20, total >> 20)
        })
    };
    let libraries = [
        line("CUDA driver", Ok(format!("{}.{}, with {count} GPUs", version / 1000, version % 1000 / 10))),
        line("NVRTC", cuda::nvrtc_version().map(|[major, minor]| format!("{major}.{minor}"))),
        line("cuBLAS", cuda::find_blas().map(|()| "found".to_owned())),
        line("cuDNN", cuda::cudnn_version().map(|[major, minor]| format!("{major}.{minor}"))),
        line(
            "NCCL",
            polyreme_distributed::nccl_version()
                .map(|code| format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)),
        ),
    ];
    libraries
        .into_iter()
        .chain((0..count).map(|ordinal| line(&format!("cuda:{ordinal}"), Gpu::get(ordinal).and_then(describe))))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Numbers as "0-3,8".
fn runs(numbers: &[usize]) -> String {
    let run = |run: &[usize]| if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() };
    numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")
}
