//! The collectives, between two places of this process; or, under `mpirun`, between its ranks. There,
//! `COLLECTIVES=mpi` leaves them to the MPI library.

use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use polyreme::{Array, DType, Executor, Graph, Job, Layout, Program, Result, Scope, Tensor};

type Collective = fn(&Tensor) -> Result<Tensor>;

const COLLECTIVES: [(&str, Collective); 5] = [
    ("all_reduce", Tensor::all_reduce),
    ("reduce_scatter", Tensor::reduce_scatter),
    ("all_gather", Tensor::all_gather),
    ("broadcast", |x| x.broadcast_from(0)),
    ("send", |x| x.send(0, 1)),
];

/// Criterion decides on rank 0 how often to run, so that rank tells the others: a case, and how many times.
struct Bench {
    executor: Executor,
    order: (Program, Tensor),
    cases: Vec<(String, Array, Program)>,
}

impl Bench {
    fn run(&mut self, order: [i64; 2]) -> Result<Option<Duration>> {
        let mut scope = Scope::new();
        let told = self
            .executor
            .run(&self.order.0, &mut scope, &[("order", &Array::new(&[2], &order)?)], &[&self.order.1])?
            .values()?[0]
            .to_f64s();
        let Some((_, x, program)) = self.cases.get(told[0] as usize) else { return Ok(None) };
        self.executor.run(program, &mut scope, &[("x", x)], &[])?;
        let start = Instant::now();
        (0..told[1] as u64).try_for_each(|_| self.executor.run(program, &mut scope, &[("x", x)], &[]).map(drop))?;
        Ok(Some(start.elapsed()))
    }
}

fn main() -> Result<()> {
    let job = Job::current()?;
    let graph = Graph::new();
    let mut cases = Vec::new();
    let layout = Layout::new().places(if job.ranks() > 1 { "cpu" } else { "cpu:0,cpu:1" }.parse()?);
    let layout = layout.mpi_collectives(std::env::var("COLLECTIVES").is_ok_and(|whose| whose == "mpi"));
    let order = graph.input("order", DType::I64, &[2.into()])?.broadcast_from(0)?;
    for ((name, collective), bytes) in
        COLLECTIVES.into_iter().flat_map(|case| [4 << 10, 1 << 20, 25 << 20].map(|bytes| (case, bytes)))
    {
        let graph = Graph::new();
        let len = usize::next_multiple_of(bytes / 4, job.ranks());
        let result = collective(&graph.input("x", DType::F32, &[len.into()])?)?;
        let kept = if name == "all_gather" {
            len * job.ranks().max(2)
        } else if name == "reduce_scatter" {
            len / job.ranks().max(2)
        } else {
            len
        };
        graph.variable("result", Array::zeros(DType::F32, &[kept])?)?.store(&result)?;
        cases.push((
            format!("{name}/{} KiB", bytes >> 10),
            Array::from_f64s(DType::F32, &[len], &vec![1.0; len])?,
            graph.finish()?,
        ));
    }
    let mut bench = Bench { executor: Executor::new(&layout)?, order: (graph.finish()?, order), cases };
    if job.rank() > 0 {
        while bench.run([0, 0])?.is_some() {}
        return Ok(());
    }
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group(if job.ranks() > 1 { "ranks" } else { "places" });
    for case in 0..bench.cases.len() {
        group.throughput(Throughput::Bytes(bench.cases[case].1.bytes().len() as u64));
        group.bench_function(bench.cases[case].0.clone(), |b| {
            b.iter_custom(|runs| bench.run([case as i64, runs as i64]).unwrap().unwrap())
        });
    }
    group.finish();
    bench.run([bench.cases.len() as i64, 0]).map(drop)
}
