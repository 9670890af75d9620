//! What the executor itself costs, for each op: to run a plan, and to make one.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use polyreme::{Array, DType, Executor, Graph, Layout, Program, Result, Scope, Tensor};

/// A chain of additions of one number each. Each also uses a value from far back, so lifetimes overlap.
fn chain(ops: usize) -> Result<(Program, Tensor)> {
    let graph = Graph::new();
    let mut values = vec![graph.input("x", DType::F32, &[])?];
    for last in 0..ops {
        values.push((&values[last] + &values[last / 2])?);
    }
    Ok((graph.finish()?, values.remove(ops)))
}

fn run(executor: &mut Executor, (program, result): &(Program, Tensor), zero: &Array) {
    executor.run(program, &mut Scope::new(), &[("x", zero)], &[result]).unwrap();
}

fn tiny_ops(criterion: &mut Criterion) {
    let (mut group, zero) = (criterion.benchmark_group("tiny ops"), Array::scalar(0f32));
    let chain = chain(1000).unwrap();
    group.throughput(Throughput::Elements(1000));
    for (name, layout) in [("parallel", Layout::new()), ("sequential", Layout::new().sequential(true))] {
        let mut executor = Executor::new(&layout).unwrap();
        group.bench_function(name, |bencher| bencher.iter(|| run(&mut executor, &chain, &zero)));
    }
}

fn planning(criterion: &mut Criterion) {
    let (mut group, zero) = (criterion.benchmark_group("planning"), Array::scalar(0f32));
    group.sample_size(10);
    for ops in [1_000, 10_000, 100_000] {
        group.throughput(Throughput::Elements(ops as u64));
        group.bench_with_input(BenchmarkId::from_parameter(ops), &chain(ops).unwrap(), |bencher, chain| {
            bencher.iter(|| run(&mut Executor::new(&Layout::new().threads(1)).unwrap(), chain, &zero));
        });
    }
}

criterion_group!(benches, tiny_ops, planning);
criterion_main!(benches);
