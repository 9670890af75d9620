//! What the executor itself costs, for each op, trip and `go` block, and to make a plan.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use polyreme::{Array, Carried, Channel, DType, Executor, Graph, Layout, Program, Result, Scope, Tensor, while_loop};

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
    let mut group = criterion.benchmark_group("tiny ops");
    let zero = Array::scalar(0f32);
    let chain = chain(1000).unwrap();
    group.throughput(Throughput::Elements(1000));
    for (name, layout) in [("parallel", Layout::new()), ("sequential", Layout::new().sequential(true))] {
        let mut executor = Executor::new(&layout).unwrap();
        group.bench_function(name, |bencher| bencher.iter(|| run(&mut executor, &chain, &zero)));
    }
}

fn planning(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("planning");
    let zero = Array::scalar(0f32);
    group.sample_size(10);
    for ops in [1_000, 10_000, 100_000] {
        group.throughput(Throughput::Elements(ops as u64));
        group.bench_with_input(BenchmarkId::from_parameter(ops), &chain(ops).unwrap(), |bencher, chain| {
            bencher.iter(|| run(&mut Executor::new(&Layout::new().threads(1)).unwrap(), chain, &zero));
        });
    }
}

/// Times a loop of `trips` trips, each a comparison, a count and `body`.
fn repeat<T: Carried>(
    criterion: &mut Criterion,
    name: &str,
    trips: i64,
    around: impl FnOnce(&Graph, &dyn Fn(T, &dyn Fn(T) -> Result<T>) -> Result<T>) -> Result<Tensor>,
) {
    let graph = Graph::new();
    let zero = graph.input("x", DType::F32, &[]).and_then(|x| x.cast(DType::I64)).unwrap();
    let repeat = |state, body: &dyn Fn(T) -> Result<T>| {
        Ok(while_loop((zero.clone(), state), |(i, _)| i.less(trips), |(i, state)| Ok(((i + 1)?, body(state)?)))?.1)
    };
    let result = around(&graph, &repeat).unwrap();
    let program = (graph.finish().unwrap(), result);
    let mut executor = Executor::new(&Layout::new().threads(2)).unwrap();
    let mut group = criterion.benchmark_group("control flow");
    group.sample_size(10).throughput(Throughput::Elements(trips as u64));
    group.bench_function(name, |bencher| bencher.iter(|| run(&mut executor, &program, &Array::scalar(0f32))));
}

fn control_flow(criterion: &mut Criterion) {
    repeat(criterion, "three-op loop", 10_000, |_, repeat| repeat(Tensor::scalar(0f32), &|sum| sum + 1));
    repeat(criterion, "daisy chain", 100_000, |graph, repeat| {
        let leftmost = graph.channel(DType::I64, &[], 0)?;
        let link = |left: Channel| {
            let right = graph.channel(DType::I64, &[], 0)?;
            graph.go(|| left.send(&(right.receive()?.0 + 1)?)).map(|()| right)
        };
        repeat(leftmost.clone(), &link)?.send(&Tensor::scalar(1i64))?;
        Ok(leftmost.receive()?.0)
    });
}

criterion_group!(benches, tiny_ops, planning, control_flow);
criterion_main!(benches);
