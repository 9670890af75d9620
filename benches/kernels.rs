//! Single kernels on all cores. Throughput is in FLOPs, where a multiply-add counts 2, or else in elements.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use polyreme::nn::{BatchNorm, Conv, LayerNorm, Linear, Pool};
use polyreme::{Executor, Graph, Init, Layout, Result, Tensor};

/// Times `op` of a tensor of `shape`, and then that together with its gradient.
fn bench(
    criterion: &mut Criterion,
    name: &str,
    shape: &[usize],
    work: usize,
    op: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let graph = Graph::new();
    let x = graph.parameter("x", shape, Init::Normal(1.0))?;
    let y = op(&x)?;
    let gradient = (&y * &y)?.sum_all()?.gradients(&[&x])?.remove(0);
    // One number of each is fetched, so that copying the result out is not timed.
    let [y, gradient] = [y, gradient].map(|tensor| tensor.flatten(0)?.narrow(0, 0, 1));
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new())?;
    let mut scope = executor.start(&program)?;
    let mut group = criterion.benchmark_group(name);
    for (pass, fetch, times) in [("forward", y?, 1), ("with input gradient", gradient?, 2)] {
        group.throughput(Throughput::Elements(times * work as u64));
        group.bench_function(pass, |bencher| {
            bencher.iter(|| executor.run(&program, &mut scope, &[], &[&fetch]).map(drop).unwrap())
        });
    }
    Ok(())
}

fn kernels(criterion: &mut Criterion) {
    let mut all = || -> Result<()> {
        for (rows, inputs, outputs) in [(128, 784, 512), (1024, 128, 512), (1024, 1024, 1024), (257, 509, 131)] {
            let name = format!("matmul {rows}x{inputs}x{outputs}");
            let layer = Linear::new("layer", outputs);
            bench(criterion, &name, &[rows, inputs], 2 * rows * inputs * outputs, |x| layer.forward(x))?;
        }
        let channels_last = |x: &Tensor, layer: &dyn Fn(&Tensor) -> Result<Tensor>| {
            layer(&x.permute(&[0, 3, 1, 2])?)?.permute(&[0, 2, 3, 1])
        };
        for (side, inputs, outputs) in [(28, 1, 32), (28, 16, 16), (14, 32, 64)] {
            let name = format!("conv {side}x{side} {inputs} to {outputs}");
            let layer = Conv::new("layer", outputs, 3).padding(1);
            bench(criterion, &name, &[64, side, side, inputs], 2 * 64 * side * side * 9 * inputs * outputs, |x| {
                channels_last(x, &|x| layer.forward(x))
            })?;
        }
        let images = [64, 28, 28, 16];
        let rows = [1024, 512];
        bench(criterion, "max pool", &images, images.iter().product(), |x| {
            channels_last(x, &|x| Pool::max(2).forward(x))
        })?;
        bench(criterion, "batch norm", &images, images.iter().product(), |x| {
            channels_last(x, &|x| BatchNorm::new("layer").forward(x))
        })?;
        bench(criterion, "layer norm", &rows, rows.iter().product(), |x| LayerNorm::new("layer").forward(x))?;
        bench(criterion, "softmax", &rows, rows.iter().product(), |x| x.softmax(-1))?;
        bench(criterion, "gelu", &rows, rows.iter().product(), Tensor::gelu)
    };
    all().unwrap();
}

criterion_group!(benches, kernels);
criterion_main!(benches);
