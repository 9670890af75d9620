//! What eager mode costs for a small op and for a small step. `benches/compare.py eager` times the same in PyTorch.

use criterion::{Criterion, criterion_group, criterion_main};
use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Graph, Loss, Result, Tensor};

fn step(x: &Tensor, labels: &Tensor, optimizer: &Optimizer) -> Result<()> {
    let hidden = Linear::new("hidden", 64).forward(x)?.relu()?;
    let logits = Linear::new("head", 10).forward(&hidden)?;
    optimizer.minimize(&Loss::CrossEntropy.of(&logits, labels)?)
}

fn eager(criterion: &mut Criterion) {
    let graph = Graph::eager();
    let x = graph.constant(Array::new(&[32, 64], &[0.5f32; 32 * 64]).unwrap());
    let labels = graph.constant(Array::zeros(DType::I64, &[32]).unwrap());
    let optimizer = Optimizer::adam(1e-3);

    let mut group = criterion.benchmark_group("eager");
    group.bench_function("add", |bencher| bencher.iter(|| (&x + &x).unwrap()));
    group.bench_function("step", |bencher| bencher.iter(|| step(&x, &labels, &optimizer).unwrap()));
}

criterion_group!(benches, eager);
criterion_main!(benches);
