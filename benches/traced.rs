//! A benchmark that records a trace of its own body, and prints where the time of its last runs went.

use std::path::Path;

use criterion::{Criterion, criterion_group, criterion_main};
use polyreme::nn::Linear;
use polyreme::{Executor, Graph, Init, Layout, Profile, Result, Trace};

fn layer(criterion: &mut Criterion) {
    run(criterion).unwrap();
}

fn run(criterion: &mut Criterion) -> Result<()> {
    let graph = Graph::new();
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("layer.json");
    let output = Linear::new("wide", 1024).forward(&graph.parameter("x", &[256, 256], Init::Normal(1.0))?)?.tanh()?;
    let program = graph.finish()?;
    Trace::new(&path).limit(5_000_000).record(|| {
        let mut executor = Executor::new(&Layout::new())?;
        let mut scope = executor.start(&program)?;
        let mut step = || executor.run(&program, &mut scope, &[], &[&output]).map(drop);
        step()?;
        criterion.bench_function("layer", |bencher| bencher.iter(|| step().unwrap()));
        Ok(())
    })?;
    println!("{}", Profile::read(&path)?);
    Ok(())
}

criterion_group!(benches, layer);
criterion_main!(benches);
