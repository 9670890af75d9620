//! What a change of length costs a small decoder that is recorded once, beside the step itself.

use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use polyreme::nn::{Embedding, LayerNorm, Linear, SelfAttention};
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Executor, Graph, Layout, Loss, Program, Result, Scope, Tensor};

const WIDTH: usize = 128;
const ROWS: usize = 16;
const SHORTEST: usize = 56;
const LENGTHS: usize = 17;

fn decoder(tokens: &Tensor) -> Result<Tensor> {
    let mut x = Embedding::new("token", 256, WIDTH).forward(tokens)?;
    for block in (0..4).map(|number| format!("blocks.{number}")) {
        let normed = LayerNorm::new(format!("{block}.norm1")).forward(&x)?;
        x = (x + SelfAttention::new(&block, 4).causal(true).forward(&normed)?)?;
        let normed = LayerNorm::new(format!("{block}.norm2")).forward(&x)?;
        let hidden = Linear::new(format!("{block}.up"), 4 * WIDTH).forward(&normed)?.gelu_tanh()?;
        x = (x + Linear::new(format!("{block}.down"), WIDTH).forward(&hidden)?)?;
    }
    Linear::new("head", 256).forward(&x)
}

struct Job {
    program: Program,
    executor: Executor,
    scope: Scope,
}

impl Job {
    /// One that has its template and its arena, but no plan for any of the lengths.
    fn new() -> Result<Self> {
        let graph = Graph::new();
        let tokens = graph.input("tokens", DType::I64, &["batch".into(), "length".into()])?;
        Optimizer::adam(1e-4).minimize(&Loss::CrossEntropy.of(&decoder(&tokens)?, &tokens)?)?;
        let program = graph.finish()?;
        let mut executor = Executor::new(&Layout::new())?;
        let scope = executor.start(&program)?;
        let mut job = Self { program, executor, scope };
        job.step(SHORTEST + LENGTHS)?;
        Ok(job)
    }

    fn step(&mut self, length: usize) -> Result<()> {
        let tokens = Array::new(&[ROWS, length], &Vec::from_iter((0..(ROWS * length) as i64).map(|at| at * 37 % 256)))?;
        self.executor.run(&self.program, &mut self.scope, &[("tokens", &tokens)], &[]).map(drop)
    }

    /// The mean step of a round through all lengths.
    fn round(&mut self) -> Result<Duration> {
        let start = Instant::now();
        (SHORTEST..SHORTEST + LENGTHS).try_for_each(|length| self.step(length))?;
        Ok(start.elapsed() / LENGTHS as u32)
    }
}

fn lengths(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lengths");
    group.sample_size(10).warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500));
    let mut job = Job::new().unwrap();
    group.bench_function("always the mean", |bencher| bencher.iter(|| job.step(SHORTEST + LENGTHS / 2).unwrap()));
    job.round().unwrap();
    group.bench_function("17 in rotation", |bencher| {
        bencher.iter_custom(|rounds| (0..rounds).map(|_| job.round().unwrap()).sum());
    });
    group.bench_function("each one new", |bencher| {
        bencher.iter_custom(|rounds| (0..rounds).map(|_| Job::new().unwrap().round().unwrap()).sum());
    });
}

criterion_group!(benches, lengths);
criterion_main!(benches);
