//! The CPU's ways of doing less than the plain formula says.

use std::sync::Arc;

use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Type, Value};
use polyreme_core::ops::*;
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Scope};
use polyreme_devices::cpu::{Cpu, Isa, Simulation};

use crate::harness::{assert_close, eager_threads, executor, run_on};

fn draws(seed: u64, dtype: DType, shape: &[usize]) -> Array {
    let count = shape.iter().product::<usize>() as u64;
    let numbers = (0..count).map(|at| Key::new(seed).uniform(at) - 0.5);
    Array::new(shape, &Vec::from_iter(numbers)).unwrap().cast(dtype).unwrap()
}

/// A convolution's output, and the gradients of its image, weights and bias.
fn convolve(
    isa: Isa,
    engine: Engine,
    dtype: DType,
    image: [usize; 4],
    filters: usize,
    padding: [[usize; 2]; 2],
) -> Vec<Array> {
    let axes = padding.map(|padding| WindowAxis { size: 3, stride: 1, dilation: 1, padding });
    let conv = Conv { window: Window { axes: axes.to_vec(), ceil: false }, groups: 1 };
    let inputs = [draws(1, dtype, &image), draws(2, dtype, &[filters, image[3], 3, 3]), draws(3, dtype, &[filters])];
    let both = |b: &mut Builder, x: &[Value]| {
        let y = b.apply(conv, x)?;
        let loss = b.reduce_all(Reduction::SumSquares, y)?;
        Ok([vec![y], b.gradients(loss, x)?].concat())
    };
    run_on(&mut executor(isa, engine), &inputs, both).unwrap()
}

#[test]
fn winograd_loses_a_few_bits_and_does_not_depend_on_threads() {
    // The last has more tiles than are taken at a time.
    for (image, filters, padding) in [
        ([2, 13, 14, 32], 48, [[1, 1], [1, 1]]),
        ([1, 17, 12, 80], 32, [[0, 0], [2, 1]]),
        ([3, 7, 9, 16], 32, [[1, 1], [1, 1]]),
        ([5, 30, 27, 48], 80, [[1, 0], [0, 2]]),
    ] {
        let exact = convolve(Isa::best(), Engine::parallel(2), DType::F64, image, filters, padding);
        for isa in Isa::available() {
            let alone = convolve(isa, Engine::Sequential, DType::F32, image, filters, padding);
            for (ours, exact) in alone.iter().zip(&exact) {
                assert_close(&format!("{image:?} on {isa}"), &ours.to_f64s(), &exact.to_f64s(), 5e-6);
            }
            assert_eq!(convolve(isa, eager_threads(3), DType::F32, image, filters, padding), alone);
        }
    }
}

#[test]
fn an_image_is_convolved_alike_in_any_batch() {
    let [one, three] = [1, 3]
        .map(|batch| convolve(Isa::best(), Engine::parallel(1), DType::F32, [batch, 14, 14, 32], 32, [[1, 1]; 2]));
    for (alone, among) in one.iter().zip(&three).take(2) {
        assert!(among.bytes().starts_with(alone.bytes()));
    }
}

#[test]
fn a_product_of_bf16_does_not_depend_on_threads() {
    for [rows, depth, columns] in [[300, 70, 290], [33, 5000, 40]] {
        let inputs = [draws(1, DType::Bf16, &[rows, depth]), draws(2, DType::Bf16, &[depth, columns])];
        for isa in Isa::available().into_iter().filter(|isa| isa.has_bf16()) {
            let [alone, shared] = [Engine::Sequential, eager_threads(7)]
                .map(|engine| run_on(&mut executor(isa, engine), &inputs, |b, x| b.apply_all(MatMul::default(), x)));
            assert_eq!(alone.unwrap(), shared.unwrap());
        }
    }
}

/// Three steps of an embedding, some of whose rows are picked twice. Gives the table and its state.
fn learn_rows(engine: Engine, update: impl Op + Clone, states: usize, shape: [usize; 2]) -> Vec<Array> {
    let mut b = Builder::new();
    let mut scope = Scope::new();
    let names = Vec::from_iter((0..=states).map(|number| format!("state {number}")));
    let ids = Vec::from_iter(names.iter().map(|name| b.variable(name, DType::F32, &shape).unwrap()));
    let mut operands = Vec::from_iter(ids.iter().map(|&id| b.load(id).unwrap()));
    let positions = b.feed("positions", Type::fixed(DType::I64, &[4, 25])).unwrap();
    let rows = b.apply(Gather { axis: 0, from_end: true }, &[operands[0], positions]).unwrap();
    let waves = b.apply(Unary::Sin, &[rows]).unwrap();
    let loss = b.reduce_all(Reduction::Sum, waves).unwrap();
    operands.extend(b.gradients(loss, &operands[..1]).unwrap());
    operands.push(b.constant(Array::new(&[3], &[0.1, 0.5, 2.0]).unwrap()));
    for (&id, new) in ids.iter().zip(b.apply_all(update, &operands).unwrap()) {
        b.store(id, new).unwrap();
    }
    let program = b.finish(&[]).unwrap();

    scope.variables.set(&names[0], draws(1, DType::F32, &shape));
    names[1..].iter().for_each(|name| scope.variables.set(name, Array::zeros(DType::F32, &shape).unwrap()));
    let mut executor = executor(Isa::best(), engine);
    for step in 0..3 {
        let picks = (0..100).map(|at| Key::new(step).below(at, 2 * shape[0]) as i64 - shape[0] as i64);
        let picks = Array::new(&[4, 25], &Vec::from_iter(picks)).unwrap();
        executor.run(&program, &mut scope, &[("positions", &picks)], &[]).unwrap();
    }
    names.iter().map(|name| scope.variables.get(name).unwrap().unwrap()).collect()
}

#[test]
fn an_embedding_learns_by_rows_as_from_its_whole_gradient() {
    fn check(update: impl Op + Clone, states: usize) {
        for shape in [[900, 37], [7, 1500]] {
            let [by_rows, whole] =
                [eager_threads(3), Engine::Sequential].map(|engine| learn_rows(engine, update.clone(), states, shape));
            assert_eq!(by_rows, whole, "{update:?}");
        }
    }
    check(Sgd { momentum: 0.0, weight_decay: 0.0 }, 0);
    check(Sgd { momentum: 0.0, weight_decay: 0.1 }, 0);
    check(Sgd { momentum: 0.9, weight_decay: 0.0 }, 1);
    check(Adam { betas: [0.9, 0.99], epsilon: 1e-8, weight_decay: 0.1, decoupled: true }, 2);
}

/// A convolution of any kind, with the gradients of its image and weights.
fn with_gradients(
    executor: &mut Executor,
    dtype: DType,
    image: [usize; 4],
    filters: [usize; 3],
    stride: usize,
) -> Vec<Array> {
    let [count, channels, size] = filters;
    let conv = Conv { window: Window::uniform(2, size, stride, size / 2), groups: image[3] / channels };
    let inputs = [draws(1, dtype, &image), draws(2, dtype, &[count, channels, size, size])];
    let both = |b: &mut Builder, x: &[Value]| {
        let y = b.apply(conv, x)?;
        let loss = b.reduce_all(Reduction::SumSquares, y)?;
        Ok([vec![y], b.gradients(loss, x)?].concat())
    };
    run_on(executor, &inputs, both).unwrap()
}

fn with_many_threads(isa: Isa) -> Executor {
    Executor::new(Setup::new(Arc::new(Simulation::new(Cpu { isa }, 64)), Engine::parallel(1))).unwrap()
}

#[test]
fn convolutions_that_are_cut_for_many_threads_keep_their_bits() {
    for (image, filters, stride) in [
        ([1, 14, 14, 144], [80, 144, 3], 1),
        ([1, 7, 7, 200], [150, 200, 3], 1),
        ([1, 15, 15, 600], [130, 600, 3], 2),
        ([2, 31, 30, 290], [200, 290, 1], 1),
        ([2, 14, 14, 300], [70, 150, 1], 2),
        ([3, 20, 21, 40], [40, 1, 3], 1),
        ([3, 20, 21, 24], [24, 1, 5], 2),
        ([2, 12, 13, 1], [37, 1, 3], 1),
        ([2, 12, 13, 19], [1, 19, 3], 2),
    ] {
        let exact = with_gradients(&mut executor(Isa::best(), Engine::parallel(2)), DType::F64, image, filters, stride);
        for isa in Isa::available() {
            let alone = with_gradients(&mut executor(isa, Engine::Sequential), DType::F32, image, filters, stride);
            for (ours, exact) in alone.iter().zip(&exact) {
                assert_close(&format!("{image:?} on {isa}"), &ours.to_f64s(), &exact.to_f64s(), 1e-5);
            }
            let shared = with_gradients(&mut with_many_threads(isa), DType::F32, image, filters, stride);
            assert!(shared == alone, "{image:?} on {isa}");
        }
    }
}

#[test]
fn products_that_are_cut_for_many_threads_keep_their_bits() {
    for (dtype, [rows, depth, columns]) in
        [(DType::F32, [197, 384, 300]), (DType::F32, [40, 3000, 90]), (DType::Bf16, [700, 600, 290])]
    {
        let inputs = [draws(1, dtype, &[rows, depth]), draws(2, dtype, &[depth, columns])];
        for isa in Isa::available() {
            let [alone, shared] = [executor(isa, Engine::Sequential), with_many_threads(isa)]
                .map(|mut executor| run_on(&mut executor, &inputs, |b, x| b.apply_all(MatMul::default(), x)).unwrap());
            assert!(alone == shared, "{rows} by {columns} on {isa}");
        }
    }
}

#[test]
fn batch_moments_are_exact_about_a_large_mean_and_beside_an_outlier() {
    const ROWS: usize = 4096;
    // The guess of the mean is taken from rows 128, 384 and so on.
    let number = |row: usize, column: usize| match column {
        0 => 1e4 + f64::from(Key::new(1).uniform(row as u64)),
        1 if row % 256 == 128 => 1e3,
        1 => f64::from(Key::new(2).uniform(row as u64)),
        _ => 0.1,
    };
    let numbers = Vec::from_iter((0..3 * ROWS).map(|at| number(at / 3, at % 3)));
    let x = Array::from_f64s(DType::F32, &[ROWS, 3], &numbers).unwrap();
    let [ours, exact] = [x.clone(), x.cast(DType::F64).unwrap()]
        .map(|x| run_on(&mut executor(Isa::best(), Engine::Sequential), &[x], |b, x| b.apply_all(Moments, x)).unwrap());
    for (ours, exact) in ours.iter().zip(&exact) {
        for (ours, exact) in ours.iter_f64().zip(exact.iter_f64()) {
            assert!((ours - exact).abs() <= 2e-6 * exact, "{ours} for {exact}");
        }
    }
}
