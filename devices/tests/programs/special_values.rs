//! NaN, infinities, ties, and the edges of the integers.

use polyreme_core::executor::Engine;
use polyreme_core::ir::{Builder, Shape, Value};
use polyreme_core::ops::*;
use polyreme_core::{Array, DType, Result};
use polyreme_devices::cpu::Isa;

use crate::harness::{assert_close, executor, gpu_executors, run, run_on};

#[test]
fn nan_passes_through_relu_max_and_pooling() {
    let mut executors: Vec<_> = Isa::available()
        .into_iter()
        .map(|isa| executor(isa, Engine::Sequential))
        .chain(gpu_executors().pop())
        .collect();
    for (device, place) in (0..executors.len()).flat_map(|device| (0..80).map(move |place| (device, place))) {
        let mut x: Vec<f32> = (0..80).map(|index| index as f32 - 40.0).collect();
        x[place] = f32::NAN;
        let outputs = run_on(&mut executors[device], &[Array::new(&[1, 2, 2, 20], &x).unwrap()], |b, x| {
            let x = x[0];
            let window = Window::uniform(2, 2, 2, 0);
            Ok(vec![
                b.apply(Unary::Relu, &[x])?,
                b.with_number(x, Binary::Max, 0.0)?,
                b.number_with(0.0, Binary::Max, x)?,
                b.number_with(0.0, Binary::Min, x)?,
                b.reduce_all(Reduction::Max, x)?,
                b.reduce(Reduction::Min, x, &[1, 2], false)?,
                b.apply(MaxPool { window: window.clone() }, &[x])?,
                b.apply(AvgPool { window, count_padding: false }, &[x])?,
            ])
        });
        for (index, output) in outputs.unwrap().iter().enumerate() {
            assert_eq!(
                output.to_f64s().iter().filter(|x| x.is_nan()).count(),
                1,
                "output {index}, at {place}, on device {device}"
            );
        }
    }
}

#[test]
fn large_logits_and_means_cost_no_accuracy() {
    let logits = Array::new(&[1, 3], &[1e4f32, 1e4, f32::NEG_INFINITY]).unwrap();
    let loss = run(&[logits, Array::new(&[1], &[1i64]).unwrap()], |b, x| b.apply(CrossEntropy, x)).unwrap();
    assert_close("loss", &loss.to_f64s(), &[2f64.ln()], 1e-6);
    for shape in [[1, 2], [2, 1]] {
        let y = run(&[Array::new(&shape, &[10_001f32, 9_999.0]).unwrap()], |b, x| {
            let one = b.fill(DType::F32, &shape[1..], 1.0)?;
            let zero = b.fill(DType::F32, &shape[1..], 0.0)?;
            let inputs = [x[0], one, zero];
            if shape[0] == 1 {
                b.apply(LayerNorm { epsilon: 0.0 }, &inputs)
            } else {
                b.apply(BatchNorm { epsilon: 0.0 }, &inputs)
            }
        });
        assert_eq!(y.unwrap().to_f64s(), [1.0, -1.0]);
    }
}

#[test]
fn integers_never_panic_and_keep_all_their_bits() {
    let inputs = [[7, i64::MIN, -7, (1 << 60) + 1], [0, -1, 2, 1]].map(|x| Array::new(&[4], &x).unwrap());
    let apply = |op: Binary| run(&inputs, |b, x| b.apply(op, x)).unwrap().as_slice::<i64>().unwrap().to_vec();
    assert_eq!(apply(Binary::Div), [0, i64::MIN, -3, (1 << 60) + 1]);
    assert_eq!(apply(Binary::Rem), [0, 0, -1, 0]);
    assert_eq!(apply(Binary::Add), [7, i64::MAX, -5, (1 << 60) + 2]);
    assert_eq!(apply(Binary::Pow), [1, 0, 49, (1 << 60) + 1]);
    assert_eq!(run(&inputs, |b, x| b.cast(x[0], DType::I32)).unwrap().to_f64s(), [7.0, 0.0, -7.0, 1.0]);
}

#[test]
fn gradients_at_ties_and_zeros_are_pytorchs() {
    let gradient = |x: &[f64], f: &dyn Fn(&mut Builder, Value) -> Result<Value>| {
        let gradient = run(&[Array::new(&[x.len()], x).unwrap()], |b, x| {
            let y = f(b, x[0])?;
            let loss = b.reduce_all(Reduction::Sum, y)?;
            Ok(b.gradients(loss, x)?[0])
        });
        gradient.unwrap().to_f64s()
    };
    assert_eq!(gradient(&[2.0, 1.0, 2.0], &|b, x| b.reduce_all(Reduction::Max, x)), [0.5, 0.0, 0.5]);
    assert_eq!(gradient(&[2.0, 0.0, 3.0], &|b, x| b.reduce_all(Reduction::Product, x)), [0.0, 6.0, 0.0]);
    assert_eq!(gradient(&[0.0, 0.0, 3.0], &|b, x| b.reduce_all(Reduction::Product, x)), [0.0; 3]);
    assert_eq!(gradient(&[-1.0, 0.0, 1.0], &|b, x| b.with_number(x, Binary::Max, 0.0)), [0.0, 0.5, 1.0]);
    assert_eq!(gradient(&[-1.0, 0.0, 1.0], &|b, x| b.apply(Unary::Relu, &[x])), [0.0, 0.0, 1.0]);
    assert_eq!(gradient(&[0.0, 5.0, 6.0, 7.0], &|b, x| b.apply(Unary::Relu6, &[x])), [0.0, 1.0, 0.0, 0.0]);
    assert_eq!(gradient(&[0.0, 2.0], &|b, x| b.with_number(x, Binary::Pow, 0.0)), [0.0, 0.0]);
    assert_eq!(gradient(&[3.0], &|b, x| b.apply(Identity { differentiable: false }, &[x])), [0.0]);
}

#[test]
fn draws_have_their_distribution_and_differ_by_seed_step_and_stream() {
    let draw = |distribution, key: [i64; 2], stream| {
        let random = Random { distribution, stream, shape: Shape::fixed(&[50_000]), rows: None };
        run(&[Array::new(&[2], &key).unwrap()], |b, x| b.apply(random.clone(), x)).unwrap().to_f64s()
    };
    let mean = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() / 50_000.0;
    let uniform = draw(Distribution::Uniform, [0, 0], 0);
    let normal = draw(Distribution::Normal, [0, 0], 0);
    let mut moments = vec![
        mean(&uniform, &[1.0; 50_000]),
        mean(&uniform, &uniform),
        mean(&normal, &[1.0; 50_000]),
        mean(&normal, &normal),
    ];
    moments.extend(
        [([1, 0], 0), ([0, 1], 0), ([0, 0], 1)]
            .map(|(key, stream)| mean(&normal, &draw(Distribution::Normal, key, stream))),
    );
    assert_close("moments", &moments, &[0.5, 1.0 / 3.0, 0.0, 1.0, 0.0, 0.0, 0.0], 0.015);
}

#[test]
fn a_layer_norm_of_no_features_is_empty() {
    let inputs = [&[2, 0][..], &[0], &[0]].map(|shape| Array::zeros(DType::F32, shape).unwrap());
    let mut executor = crate::harness::executor(polyreme_devices::cpu::Isa::best(), crate::harness::eager_threads(1));
    let normed = crate::harness::run_on(&mut executor, &inputs, |b, x| b.apply_all(LayerNorm { epsilon: 1e-5 }, x));
    assert_eq!(normed.unwrap()[0].shape(), [2, 0]);
}
