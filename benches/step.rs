//! A whole training step of each built-in model under Adam, reader included. Throughput is in samples.

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use polyreme::models::BuiltIn;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Data, DataLoader, Event, Length, Trainer};
use polyreme_core::random::Key;

const WARM_UP: u64 = 3;

fn random(dtype: DType, shape: &[usize], bound: f64) -> Array {
    let numbers = (0..shape.iter().product::<usize>() as u64)
        .map(|at| bound * f64::from(Key::new(shape.len() as u64).uniform(at)));
    Array::from_f64s(dtype, shape, &numbers.collect::<Vec<_>>()).unwrap()
}

fn steps(criterion: &mut Criterion) {
    let images = [("x", random(DType::F32, &[8192, 1, 28, 28], 1.0)), ("label", random(DType::I64, &[8192], 10.0))];
    let text = ["x", "label"].map(|name| (name, random(DType::I64, &[1024, 64], 256.0)));
    let mut group = criterion.benchmark_group("step");
    group.sample_size(10);
    for (name, arrays, batch) in
        [("mlp", &images, 128), ("cnn", &images, 64), ("resnet", &images, 64), ("gpt", &text, 16)]
    {
        let loader = DataLoader::new(Data::from_arrays(arrays.clone()).unwrap()).batch_size(batch);
        group.throughput(Throughput::Elements(batch as u64)).bench_function(name, |bencher| {
            bencher.iter_custom(|steps| {
                let mut warm = Duration::ZERO;
                let trainer =
                    Trainer::new(name.parse::<BuiltIn>().unwrap(), Optimizer::adam(1e-3)).on_event(
                        |event| match event {
                            Event::Step(step) if step.step == WARM_UP => warm = step.elapsed,
                            _ => {}
                        },
                    );
                let end = trainer.fit(loader.clone(), Length::Steps(WARM_UP + steps)).unwrap().last_step.elapsed;
                end - warm
            });
        });
    }
}

criterion_group!(benches, steps);
criterion_main!(benches);
