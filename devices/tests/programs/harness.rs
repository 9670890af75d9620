//! Checks one row of the table on every instruction set, element type and engine; and on a GPU if `TEST_GPU` is set.

use std::sync::Arc;

use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Type, Value};
use polyreme_core::ops::Reduction;
use polyreme_core::passes::Passes;
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_devices::cuda::{Cuda, Gpu};

use crate::plain::Plain;

/// Hands every instruction to whichever thread is free, so that a missing edge shows.
pub fn eager_threads(threads: usize) -> Engine {
    Engine::Parallel { threads, grain: 0 }
}

pub fn executor(isa: Isa, engine: Engine) -> Executor {
    Executor::new(Setup::new(Arc::new(Cpu { isa }), engine)).unwrap()
}

pub fn executor_with(isa: Isa, engine: Engine, passes: Passes) -> Executor {
    let mut setup = Setup::new(Arc::new(Cpu { isa }), engine);
    setup.compiler.passes = passes;
    Executor::new(setup).unwrap()
}

thread_local!(static GPU: Option<Cuda> = std::env::var_os("TEST_GPU").map(|_| Cuda::new(Gpu::get(0).unwrap(), false).unwrap()));

/// A fast path that fails its proof is replaced, which would hide it from the tests.
fn assert_no_path_has_failed() {
    GPU.with(|gpu| assert_eq!(gpu.as_ref().map(Cuda::take_warnings).unwrap_or_default(), [""; 0]));
}

/// The first GPU's sequential engine, in which each tensor has memory of its own, and its streamed one; or none.
pub fn gpu_executors() -> Vec<Executor> {
    let on = |gpu: &Cuda, engine| {
        let mut setup = Setup::new(Arc::new(Cpu { isa: Isa::best() }), engine);
        setup.compiler.device = Arc::new(gpu.clone());
        Executor::new(setup).unwrap()
    };
    GPU.with(|gpu| gpu.iter().flat_map(|gpu| [on(gpu, Engine::Sequential), on(gpu, Engine::parallel(1))]).collect())
}

/// Feeds `inputs` to what `build` makes of them.
pub fn run_on(
    executor: &mut Executor,
    inputs: &[Array],
    build: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Array>> {
    let mut b = Builder::new();
    let names = (0..inputs.len()).map(|index| format!("x{index}")).collect::<Vec<_>>();
    let feed = |(name, array): (&String, &Array)| b.feed(name, Type::fixed(array.dtype(), array.shape()));
    let values = names.iter().zip(inputs).map(feed).collect::<Result<Vec<_>>>()?;
    let fetch = build(&mut b, &values)?;
    let feeds: Vec<(&str, &Array)> = names.iter().map(String::as_str).zip(inputs).collect();
    let fetched = executor.run(&b.finish(&fetch)?, &mut Scope::new(), &feeds, &fetch)?.values()?.to_vec();
    assert_no_path_has_failed();
    Ok(fetched)
}

/// What the CPU makes of them. A GPU must give nearly the same, or refuse them too.
pub fn run(inputs: &[Array], build: impl Fn(&mut Builder, &[Value]) -> Result<Value>) -> Result<Array> {
    let on = |executor: &mut Executor| {
        run_on(executor, inputs, |b, x| Ok(vec![build(b, x)?])).map(|mut outputs| outputs.remove(0))
    };
    let expected = on(&mut executor(Isa::best(), Engine::parallel(1)));
    for gpu in &mut gpu_executors() {
        match (on(gpu), &expected) {
            (Ok(ours), Ok(expected)) if ours.dtype().is_float() => {
                assert_close("on the GPU", &ours.to_f64s(), &expected.to_f64s(), 2e-5)
            }
            (Err(ours), Err(expected)) => assert_eq!(ours.kind(), expected.kind(), "{ours}"),
            (ours, expected) => assert_eq!(&ours, expected),
        }
    }
    expected
}

/// How an input is drawn.
#[derive(Clone, Copy)]
pub enum Draw<'a> {
    Any(&'a [usize]),
    Positive(&'a [usize]),
    /// Integers from the first bound up to the second.
    Integers(&'a [usize], i64, i64),
}

fn draw(key: Key, shape: &[usize], low: f64, high: f64) -> Plain {
    let data = (0..shape.iter().product::<usize>() as u64).map(|at| low + (high - low) * f64::from(key.uniform(at)));
    Plain { shape: shape.to_vec(), data: data.collect() }
}

#[track_caller]
pub fn assert_close(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let scale = expected.iter().filter(|x| x.is_finite()).fold(1e-3, |scale: f64, x| scale.max(x.abs()));
    for (at, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!(
            a == e || (a.is_nan() && e.is_nan()) || (a - e).abs() <= tolerance * scale,
            "{what}: element {at} is {a}, not {e}"
        );
    }
}

/// Compares an op with its reference, its gradients with finite differences, and the engines with each other.
pub fn check(
    name: impl std::fmt::Debug,
    draws: &[Draw],
    build: impl Fn(&mut Builder, &[Value]) -> Result<Value>,
    reference: impl Fn(&[Plain]) -> Plain,
) {
    let key = Key::new(7);
    let input = |(index, how): (usize, &Draw)| match *how {
        Draw::Any(shape) => draw(key.child(index as u64), shape, -2.0, 2.0),
        Draw::Positive(shape) => draw(key.child(index as u64), shape, 0.5, 2.0),
        Draw::Integers(shape, low, high) => {
            Plain::zip(&[draw(key.child(index as u64), shape, low as f64, high as f64)], |x| x[0].floor())
        }
    };
    let inputs: Vec<Plain> = draws.iter().enumerate().map(input).collect();
    let floats: Vec<usize> = (0..draws.len()).filter(|&index| !matches!(draws[index], Draw::Integers(..))).collect();
    let arrays = |inputs: &[Plain], dtype| -> Vec<Array> {
        let dtype = |index| if floats.contains(&index) { dtype } else { DType::I64 };
        inputs.iter().enumerate().map(|(index, x)| Array::from_f64s(dtype(index), &x.shape, &x.data).unwrap()).collect()
    };
    let expected = reference(&inputs);
    let weights = draw(key.child(100), &expected.shape, -1.0, 1.0);
    // The output, and the gradients of a weighted sum of it.
    let both = |b: &mut Builder, x: &[Value]| {
        let y = build(b, x)?;
        if !b.dtype(y).is_float() {
            return Ok(vec![y]);
        }
        let weights = b.constant(Array::from_f64s(b.dtype(y), &weights.shape, &weights.data)?);
        let weighted = b.mul(y, weights)?;
        let loss = b.reduce_all(Reduction::Sum, weighted)?;
        Ok([vec![y], b.gradients(loss, &floats.iter().map(|&index| x[index]).collect::<Vec<_>>())?].concat())
    };
    let mut sequential = executor(Isa::best(), Engine::Sequential);
    let exact = run_on(&mut sequential, &arrays(&inputs, DType::F64), both).unwrap();
    assert_eq!(exact[0].shape(), expected.shape, "{name:?}");
    assert_close(&format!("{name:?}"), &exact[0].to_f64s(), &expected.data, 1e-12);

    for (&index, gradient) in floats.iter().zip(&exact[1..]) {
        for direction in (0..2).map(|round| draw(key.child(200 + round), &inputs[index].shape, -1.0, 1.0)) {
            const STEP: f64 = 1e-7;
            let mut moved = |step: f64| {
                let mut inputs = inputs.clone();
                inputs[index].data.iter_mut().zip(&direction.data).for_each(|(x, d)| *x += step * d);
                run_on(&mut sequential, &arrays(&inputs, DType::F64), |b, x| Ok(vec![build(b, x)?])).unwrap()[0]
                    .to_f64s()
            };
            let up = moved(STEP);
            let down = moved(-STEP);
            // The extreme of no elements is infinite, and stays so.
            let changes = up.iter().zip(down).map(|(&up, down)| if up == down { 0.0 } else { up - down });
            let measured: f64 = changes.zip(&weights.data).map(|(change, w)| change * w / (2.0 * STEP)).sum();
            let terms: Vec<f64> = gradient.to_f64s().iter().zip(&direction.data).map(|(g, d)| g * d).collect();
            let derived = terms.iter().sum::<f64>();
            let scale = terms.iter().map(|term| term * term).sum::<f64>().sqrt();
            assert!(
                (derived - measured).abs() <= 1e-5 * (scale + 0.1),
                "{name:?}: input {index}: {derived} is not {measured}"
            );
        }
    }

    for isa in Isa::available() {
        for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 2e-5)] {
            let inputs = arrays(&inputs, dtype);
            let what = format!("{name:?} in {dtype} on {isa}");
            let alone = run_on(&mut executor(isa, Engine::Sequential), &inputs, both).unwrap();
            alone
                .iter()
                .zip(&exact)
                .for_each(|(ours, exact)| assert_close(&what, &ours.to_f64s(), &exact.to_f64s(), tolerance));
            assert_eq!(run_on(&mut executor(isa, eager_threads(3)), &inputs, both).unwrap(), alone, "{what}");
        }
    }

    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 2e-5)] {
        let outputs: Vec<_> =
            gpu_executors().iter_mut().map(|gpu| run_on(gpu, &arrays(&inputs, dtype), both).unwrap()).collect();
        for (ours, exact) in outputs.iter().flat_map(|outputs| outputs.iter().zip(&exact)) {
            assert_close(&format!("{name:?} in {dtype} on the GPU"), &ours.to_f64s(), &exact.to_f64s(), tolerance);
        }
        assert!(outputs.is_sorted_by(|a, b| a == b), "{name:?} in {dtype}: the GPU's engines differ");
    }
    let narrow = arrays(&inputs, DType::Bf16);
    let rounded: Vec<Plain> = narrow.iter().map(|x| Plain { shape: x.shape().to_vec(), data: x.to_f64s() }).collect();
    let wide = run_on(&mut sequential, &arrays(&rounded, DType::F64), both).unwrap();
    // Each way to multiply `bf16`, and one that widens it.
    let widening = Isa::available().into_iter().find(|isa| !isa.has_bf16());
    let isas = Isa::available().into_iter().filter(|isa| isa.has_bf16()).chain(widening);
    for mut executor in isas.map(|isa| executor(isa, eager_threads(2))).chain(gpu_executors().pop()) {
        let ours = run_on(&mut executor, &narrow, both).unwrap();
        assert_close(&format!("{name:?} in bf16"), &ours[0].to_f64s(), &wide[0].to_f64s(), 2e-2);
        assert_eq!(ours.len(), wide.len(), "{name:?} in bf16");
        for ((index, ours), wide) in floats.iter().zip(&ours[1..]).zip(&wide[1..]) {
            let what = format!("{name:?} in bf16, the gradient of input {index}");
            assert_close(&what, &ours.to_f64s(), &wide.to_f64s(), 2e-2);
        }
    }
}
