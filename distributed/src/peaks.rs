//! Measures what a place can do at best, for its trace. It happens before the place has any tensor.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::time::{Duration, Instant};

use polyreme_core::accelerator::{Accelerator, Stream};
use polyreme_core::device::{Device, Launch, Operand};
use polyreme_core::executor::{Engine, MAX_THREADS, Workers};
use polyreme_core::ir::Type;
use polyreme_core::ops::{MatMul, Op};
use polyreme_core::{DType, Result};
use polyreme_devices::cpu::Cpu;
use polyreme_devices::cuda::Cuda;
use polyreme_profiler::Peaks;

use crate::Member;

/// A GPU is timed on so many calls in a row, so that the host's wait for it counts for little.
const CALLS: u32 = 8;

/// Its work grows until those take so long, or until it would need more than so many bytes.
const LONG_ENOUGH: Duration = Duration::from_millis(4);
const MOST_BYTES: usize = 256 << 20;

/// `None` for a GPU that has next to no memory free, and for a number of threads that the executor is going to refuse.
pub(crate) fn measure(member: &Member) -> Result<Option<Peaks>> {
    if let Some(gpu) = &member.gpu {
        return of_gpu(gpu, if member.passes.bf16 { DType::Bf16 } else { DType::F32 });
    }
    let threads = match member.engine {
        Engine::Sequential => 1,
        Engine::Parallel { threads: threads @ 1..=MAX_THREADS, .. } => threads,
        Engine::Parallel { .. } => return Ok(None),
    };
    let mut peaks = of_cpu(&member.cpu, threads)?;
    if let Some(gflops) = member.passes.bf16.then(|| member.cpu.bf16_gflops()).flatten() {
        peaks.gflops = threads as f64 * gflops;
    }
    Ok(Some(peaks))
}

fn of_cpu(cpu: &Cpu, threads: usize) -> Result<Peaks> {
    /// By the number of threads. A process may have many places, and make many executors.
    static KNOWN: Mutex<BTreeMap<usize, Peaks>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock().expect("nothing panics under it");
    if let Some(&peaks) = known.get(&threads) {
        return Ok(peaks);
    }
    // Each core has its own arithmetic and its own way to the cache, but all share the way to memory.
    let memory_gbytes = cpu.memory_gbytes(threads)?;
    let peaks = Peaks {
        threads,
        gflops: threads as f64 * cpu.gflops(),
        memory_gbytes,
        cache_gbytes: memory_gbytes.max(threads as f64 * Cpu::cache_gbytes()),
        cache_bytes: Cpu::CACHED_BYTES,
    };
    known.insert(threads, peaks);
    Ok(peaks)
}

fn of_gpu(gpu: &Cuda, dtype: DType) -> Result<Option<Peaks>> {
    let [free, _] = gpu.gpu().memory()?;
    let room = MOST_BYTES.min(free / 2);
    let sides = doublings(64).take_while(|side| 3 * side * side * dtype.size() <= room);
    let lengths = doublings(1 << 18).take_while(|length| 2 * length <= room);
    let Some(gflops) = rate(sides, |side| multiply(gpu, dtype, side))? else { return Ok(None) };
    let Some(gbytes) = rate(lengths, |length| copy(gpu, length))? else { return Ok(None) };
    // A copy that fits its cache is over too soon to be timed.
    Ok(Some(Peaks { threads: 1, gflops, memory_gbytes: gbytes, cache_gbytes: gbytes, cache_bytes: 0 }))
}

fn doublings(first: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(first), |size| Some(2 * size))
}

/// The FLOPs or bytes of one call, and the time of [`CALLS`] calls.
struct Trial {
    amount: f64,
    time: Duration,
}

/// The amount in a nanosecond, at the first size that takes long enough, or else at the last.
fn rate(sizes: impl Iterator<Item = usize>, trial: impl Fn(usize) -> Result<Trial>) -> Result<Option<f64>> {
    let mut last = None;
    for size in sizes {
        let Trial { amount, time } = trial(size)?;
        last = Some(amount * f64::from(CALLS) / time.as_nanos().max(1) as f64);
        if time >= LONG_ENOUGH {
            break;
        }
    }
    Ok(last)
}

/// The shortest of three tries, since a library may load a kernel in the first.
fn time(gpu: &Cuda, call: impl Fn() -> Result<()>) -> Result<Duration> {
    let mut shortest = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        for _ in 0..CALLS {
            call()?;
        }
        gpu.synchronize(&mut || Ok(()))?;
        shortest = shortest.min(start.elapsed());
    }
    Ok(shortest)
}

fn multiply(gpu: &Cuda, dtype: DType, side: usize) -> Result<Trial> {
    let product = MatMul::default();
    let matrix = Type::fixed(dtype, &[side, side]);
    let kernel = gpu.prepare(&product, &[&matrix, &matrix], &[&matrix])?;
    let bytes = matrix.bytes();
    let memory = gpu.allocate(3 * bytes + kernel.scratch(), false)?;
    let bases = [AtomicPtr::new(memory.address())];
    let matrices = [0, 1, 2].map(|number| Operand { base: 0, offset: number * bytes, bytes });
    let scratch = Operand { base: 0, offset: 3 * bytes, bytes: kernel.scratch() };
    // SAFETY: the operands lie apart in fresh memory, which only the GPU reads. Any bits are numbers to it.
    let launch = unsafe { Launch::new(&matrices[..2], &matrices[2..], scratch, &bases, Workers::ALONE) };
    let amount = product.flops(&[&matrix, &matrix], &[&matrix]) as f64;
    Ok(Trial { amount, time: time(gpu, || kernel.run(&launch))? })
}

fn copy(gpu: &Cuda, length: usize) -> Result<Trial> {
    let memory = gpu.allocate(2 * length, false)?;
    let from = memory.address();
    // SAFETY: the two halves lie apart in fresh memory, which is freed only after the stream's work.
    let call = || unsafe { gpu.copy(Stream::Compute, from, from.wrapping_add(length), length) };
    Ok(Trial { amount: 2.0 * length as f64, time: time(gpu, call)? })
}
