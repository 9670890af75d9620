//! Loaders: samples a second, and how much of a slow source double buffering hides.

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use polyreme::{Array, DType, Data, DataLoader, Executor, Field, Graph, Layout, Outcome, Result, Sources, Workers};

/// Times one step, which takes a batch and then keeps its thread busy for `work`.
fn bench(criterion: &mut Criterion, name: &str, loader: &DataLoader, work: Duration) -> Result<()> {
    let graph = Graph::new();
    graph.read(loader)?;
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new().threads(1))?;
    let mut scope = executor.start(&program)?;
    loader.start(&mut scope)?;
    criterion.benchmark_group("loader").throughput(Throughput::Elements(64)).bench_function(name, |bencher| {
        bencher.iter(|| {
            while executor.run(&program, &mut scope, &[], &[]).unwrap() == Outcome::EndOfData {
                loader.reset(&mut scope).unwrap();
            }
            spin(work);
        });
    });
    Ok(())
}

fn spin(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {}
}

fn images(rows: usize) -> Result<Data> {
    Data::from_arrays([
        ("x", Array::new(&[rows, 784], &vec![0.5f32; rows * 784])?),
        ("label", Array::zeros(DType::I64, &[rows])?),
    ])
}

fn main() -> Result<()> {
    let registry = Sources::new().add("images", images).serve();
    let mut criterion = Criterion::default().configure_from_args();
    for (name, workers) in
        [("shuffled on a thread", Workers::Threads(1)), ("shuffled in a process", Workers::Processes(1))]
    {
        bench(
            &mut criterion,
            name,
            &DataLoader::new(registry.data("images", 60_032)?).workers(workers),
            Duration::ZERO,
        )?;
    }
    let step = Duration::from_millis(2);
    let slow = move |_| {
        std::iter::repeat_with(move || {
            spin(step);
            Ok(vec![Array::zeros(DType::F32, &[64])?])
        })
    };
    let loader = DataLoader::new(Data::from_batches(&[Field::new("x", DType::F32, &[])], slow));
    bench(&mut criterion, "2 ms source and step, double-buffered", &loader, step)?;
    bench(&mut criterion, "2 ms source and step, in turns", &loader.workers(Workers::Threads(0)), step)?;
    criterion.final_summary();
    Ok(())
}
