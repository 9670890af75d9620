//! ONNX's own operator cases, and more from ONNX Runtime: their outputs, their gradients against finite differences, and damaged copies of them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Type, Value};
use polyreme_core::ops::Reduction;

use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_formats::npz;
use polyreme_formats::onnx::{Imported, Network, Trainable, Wanted};

use crate::fixture;
use crate::mutations::survive;

#[derive(Default)]
struct Case {
    model: Vec<u8>,
    inputs: Vec<(String, Array)>,
    outputs: Vec<(String, Array)>,
}

fn cases() -> BTreeMap<String, Case> {
    let mut cases: BTreeMap<String, Case> = BTreeMap::new();
    let archives = ["onnx_cases.npz", "runtime_cases.npz"].map(|name| npz::read(&fixture(name)).unwrap());
    for (key, stored) in archives.into_iter().flatten() {
        let [case, part, name] = key.splitn(3, ' ').collect::<Vec<_>>().try_into().unwrap();
        let array = stored.to_array().unwrap();
        let case = cases.entry(String::from(case)).or_default();
        match part {
            "model" => case.model = array.bytes().to_vec(),
            "in" => case.inputs.push((name.into(), array)),
            _ => case.outputs.push((name.into(), array)),
        }
    }
    assert!(cases.len() > 900);
    cases
}

fn cpu() -> Arc<Cpu> {
    Arc::new(Cpu { isa: Isa::best() })
}

fn borrowed(arrays: &[(String, Array)]) -> Vec<(&str, &Array)> {
    arrays.iter().map(|(name, array)| (name.as_str(), array)).collect()
}

impl Case {
    fn network(&self) -> Network {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &self.model).unwrap();
        Network::read(file.path()).unwrap()
    }
}

fn executor(engine: Engine) -> Executor {
    Executor::new(Setup::new(cpu(), engine)).unwrap()
}

#[test]
fn outputs_are_the_specifications() {
    let mut executors = [Engine::Sequential, Engine::parallel(2)].map(executor);
    for (name, case) in cases() {
        let (program, feeds) = case.network().program(&*cpu(), &borrowed(&case.inputs)).expect(&name);
        for executor in &mut executors {
            let outputs = executor
                .run(&program, &mut Scope::new(), &borrowed(&feeds), &program.main().results)
                .expect(&name)
                .values()
                .unwrap();
            for (ours, (_, theirs)) in outputs.iter().zip(&case.outputs) {
                let close =
                    |(a, b): (f64, f64)| a == b || (a - b).abs() <= 1e-5 + 1e-3 * b.abs() || (a.is_nan() && b.is_nan());
                let same = (ours.dtype(), ours.shape()) == (theirs.dtype(), theirs.shape())
                    && ours.to_f64s().into_iter().zip(theirs.to_f64s()).all(close);
                assert!(same, "{name}: {ours:?} is not {theirs:?}");
            }
        }
    }
}

fn noise(seed: u64, like: &Array) -> Vec<f64> {
    (0..like.to_f64s().len() as u64).map(|at| 2.0 * f64::from(Key::new(seed).uniform(at)) - 1.0).collect()
}

/// The slope of a weighted sum of the first output along one direction: derived, and measured on either side,
/// over unequal steps so that a jump shows.
fn slopes(case: &Case, executor: &mut Executor) -> Result<[f64; 3]> {
    const STEP: f64 = 2e-3;
    let mut b = Builder::new();
    let (output, expected) = &case.outputs[0];
    let inputs: Vec<(String, Type)> =
        case.inputs.iter().map(|(name, array)| (name.clone(), Type::fixed(array.dtype(), array.shape()))).collect();
    let fed: Vec<Value> = inputs.iter().map(|(name, ty)| b.feed(name, ty.clone())).collect::<Result<_>>()?;
    let wanted = Wanted {
        is_loss: false,
        output: output.clone(),
        inputs,
        learning: None,
        statistics: Vec::new(),
        stream: 0,
        batch_sizes: vec![usize::MAX],
    };
    let key = b.constant(Array::zeros(DType::I64, &[2])?);
    let y = b.apply(Imported::new(Arc::new(case.network()), cpu(), wanted)?, &[&fed[..], &[key]].concat())?;
    let y = b.cast(y, DType::F64)?;
    let weights = b.constant(Array::new(expected.shape(), &noise(0, expected))?);
    let weighted = b.mul(y, weights)?;
    let loss = b.reduce_all(Reduction::Sum, weighted)?;
    let fetch = [vec![loss], b.gradients(loss, &fed)?].concat();
    let program = b.finish(&fetch)?;
    let mut at = |step: f64| -> Result<Vec<Array>> {
        let moved = |(seed, (name, x)): (u64, &(String, Array))| {
            let numbers: Vec<f64> =
                x.to_f64s().iter().zip(noise(seed, x)).map(|(x, direction)| x + step * direction).collect();
            Ok((name.clone(), Array::from_f64s(x.dtype(), x.shape(), &numbers)?))
        };
        let feeds: Vec<_> = (1..).zip(&case.inputs).map(moved).collect::<Result<_>>()?;
        Ok(executor.run(&program, &mut Scope::new(), &borrowed(&feeds), &fetch)?.values()?.to_vec())
    };
    let here = at(0.0)?;
    let below = at(-STEP / 2.0)?[0].item()?;
    let above = at(STEP)?[0].item()?;
    let derived =
        (1..).zip(&here[1..]).flat_map(|(seed, gradient)| gradient.to_f64s().into_iter().zip(noise(seed, gradient)));
    Ok([
        derived.map(|(gradient, direction)| gradient * direction).sum(),
        (here[0].item()? - below) * 2.0 / STEP,
        (above - here[0].item()?) / STEP,
    ])
}

#[test]
fn gradients_match_finite_differences() {
    let mut executor = executor(Engine::parallel(1));
    let mut checked = 0;
    for (name, case) in
        cases().iter().filter(|(_, case)| case.outputs[0].1.dtype().is_float() && !case.inputs.is_empty())
    {
        let [derived, left, right] = match slopes(case, &mut executor) {
            Err(error) if error.to_string().contains("depends on the data") => continue,
            slopes => slopes.expect(name),
        };
        // The cases are full of ties and zeros, where the two sides differ.
        let tolerance = 0.01 * (1.0 + left.abs());
        if (left - right).abs() < tolerance {
            assert!((derived - (left + right) / 2.0).abs() < 3.0 * tolerance, "{name}: {derived} is not {left}");
            checked += 1;
        }
    }
    assert!(checked > 600, "only {checked} were smooth");
}

fn import(path: &Path, case: &Case) -> Result<()> {
    let trainable = Trainable::new(Network::read(path)?)?;
    trainable.tie(|_| true)?.untie(|_| true)?.stacked();
    trainable.network.program(&*cpu(), &borrowed(&case.inputs)).map(drop)
}

#[test]
fn damaged_models_never_panic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for case in cases().values() {
        survive(file.path(), &case.model, 40, || import(file.path(), case));
    }
}
