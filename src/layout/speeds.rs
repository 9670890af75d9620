//! How fast places compute and send, and how long a step then takes.

use std::time::Instant;

use polyreme_distributed::{PlacePreview, Preview};

use crate::{Array, DType, Executor, Graph, Result, Tensor};

/// Those of one place, while all others are at work too.
#[derive(Clone, Copy, Debug)]
pub(super) struct Speeds {
    /// Of large products, a second.
    flops: f64,
    /// What kernels read and write in memory, a second.
    bytes: f64,
    /// What it sends in a sum, a second.
    sent_bytes: f64,
    /// The seconds of the smallest collective.
    latency: f64,
}

/// The median seconds of storing `function` of a variable in that variable.
fn time(executor: &mut Executor, shape: &[usize], function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<f64> {
    let graph = Graph::new();
    let variable = graph.variable("probe", Array::zeros(DType::F32, shape)?)?;
    variable.store(&function(&variable.load()?)?)?;
    // A GPU is waited for only if something is fetched.
    let end = graph.variable("end", Array::scalar(0f32))?.load()?;
    let program = graph.finish()?;

    let mut scope = executor.start(&program)?;
    let mut times = Vec::new();
    for _ in 0..7 {
        let start = Instant::now();
        executor.run_unsettled(&program, &mut scope, &[], &[&end])?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

impl Speeds {
    /// For a plan, which starts no place: a few cores, or an H100 with `bf16` products, on a fast network.
    pub fn assumed(is_gpu: bool) -> Self {
        match is_gpu {
            true => Self { flops: 5e14, bytes: 2.5e12, sent_bytes: 4e10, latency: 2e-5 },
            false => Self { flops: 1e11, bytes: 2e10, sent_bytes: 3e9, latency: 1e-5 },
        }
    }

    /// On an executor all of whose places are replicas.
    pub fn measure(executor: &mut Executor, is_gpu: bool) -> Result<Self> {
        let side = if is_gpu { 4096 } else { 768 };
        let length = (8 * side * side).min(executor.team.least_budget().bytes / 32).max(1);
        let others = executor.team.places() as f64 - 1.0;

        let product = time(executor, &[side, side], |x| x.matmul(x))?;
        let stream = time(executor, &[length], |x| x + 1.0)?;
        let latency = time(executor, &[1], Tensor::all_reduce)?;
        let sum = time(executor, &[length], Tensor::all_reduce)?;
        Ok(Self {
            flops: 2.0 * (side as f64).powi(3) / product,
            bytes: 8.0 * length as f64 / stream,
            sent_bytes: (8.0 * length as f64 * others / (others + 1.0) / sum).max(1.0),
            latency,
        })
    }

    /// The seconds of a step: the slowest place's, and the time in which a pipeline fills and drains.
    pub fn step(&self, preview: &Preview, stages: usize, micro_batches: usize) -> f64 {
        let busy = |place: &PlacePreview| {
            let computing = place.flops as f64 / self.flops + place.footprint.traffic() as f64 / self.bytes;
            computing + place.sent as f64 / self.sent_bytes + place.collectives as f64 * self.latency
        };
        let slowest = preview.places.iter().map(busy).fold(0.0, f64::max);
        slowest * (1.0 + (stages - 1) as f64 / micro_batches as f64)
    }
}
