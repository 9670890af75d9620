//! Operators with random attributes, types and opsets, against what ONNX Runtime and ONNX's evaluator have given.
//!
//! `make_onnx_corners.py` draws the cases. With `--binary` and an operator, it shows those that fail in full.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};

use flate2::read::GzDecoder;
use polyreme_core::executor::Engine;
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result};
use polyreme_formats::onnx::Network;
use serde::Deserialize;

use crate::fixture;
use crate::mutations::survive;
use crate::onnx_scenarios::{Step, cpu, executor, read, run};

#[derive(Deserialize)]
struct Case {
    operator: String,
    seed: u64,
    /// In hexadecimal digits.
    model: String,
    inputs: BTreeMap<String, Numbers>,
    outputs: Vec<Numbers>,
    /// Whether the outputs are fractions, for which the model gives integers.
    rounds: bool,
    tolerance: Tolerance,
}

#[derive(Deserialize)]
struct Numbers {
    float: bool,
    shape: Vec<usize>,
    numbers: String,
}

#[derive(Deserialize)]
struct Tolerance {
    absolute: f64,
    relative: f64,
}

fn cases() -> Vec<Case> {
    let lines = BufReader::new(GzDecoder::new(File::open(fixture("onnx_corners.jsonl.gz")).unwrap())).lines();
    let cases: Vec<Case> = lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
    assert!(cases.len() > 2000);
    cases
}

impl Numbers {
    /// Of `f64` or `i64`.
    fn array(&self) -> Result<Array> {
        let words = self.numbers.split_whitespace();
        match self.float {
            true => Array::new(&self.shape, &Vec::from_iter(words.map(|word| word.parse::<f64>().unwrap()))),
            false => Array::new(&self.shape, &Vec::from_iter(words.map(|word| word.parse::<i64>().unwrap()))),
        }
    }
}

impl Tolerance {
    fn admits(&self, ours: f64, theirs: f64) -> bool {
        if theirs.is_finite() {
            (ours - theirs).abs() <= self.absolute + self.relative * theirs.abs()
        } else {
            ours == theirs || (ours.is_nan() && theirs.is_nan())
        }
    }
}

impl Case {
    fn file(&self) -> Vec<u8> {
        let byte = |at: usize| u8::from_str_radix(&self.model[at..at + 2], 16).unwrap();
        (0..self.model.len()).step_by(2).map(byte).collect()
    }

    fn resizes_or_recurs(&self) -> bool {
        ["Resize", "Upsample", "RNN", "GRU", "LSTM"].contains(&self.operator.as_str())
    }

    /// In the types that the model takes.
    fn inputs(&self, network: &Network) -> Result<Vec<(String, Array)>> {
        let mut inputs = Vec::new();
        for port in network.inputs() {
            let array = self.inputs[&port.name].array()?.cast(port.dtype.unwrap())?;
            inputs.push((port.name, array));
        }
        Ok(inputs)
    }

    fn matches(&self, ours: &Array, theirs: &Numbers) -> Result<bool> {
        let expected = theirs.array()?;
        if ours.shape() != expected.shape() || ours.dtype().is_float() != (theirs.float && !self.rounds) {
            return Ok(false);
        }
        if theirs.float {
            Ok(ours.iter_f64().zip(expected.iter_f64()).all(|(ours, theirs)| self.tolerance.admits(ours, theirs)))
        } else {
            Ok(ours.cast(DType::I64)?.bytes() == expected.bytes())
        }
    }
}

fn borrowed(arrays: &[(String, Array)]) -> Vec<(&str, &Array)> {
    arrays.iter().map(|(name, array)| (name.as_str(), array)).collect()
}

#[test]
fn outputs_are_those_of_the_references() -> Result<()> {
    let mut executors = [Engine::Sequential, Engine::parallel(2)].map(executor);
    for case in cases() {
        let name = format!("{} seed {}", case.operator, case.seed);
        let network = read(&case.file())?;
        let inputs = case.inputs(&network)?;
        for executor in &mut executors {
            let outputs = run(&network, &borrowed(&inputs), executor).expect(&name);
            assert_eq!(outputs.len(), case.outputs.len(), "{name}");
            for (ours, theirs) in outputs.iter().zip(&case.outputs) {
                assert!(case.matches(ours, theirs)?, "{name}: {ours:?} is not {:?} {}", theirs.shape, theirs.numbers);
            }
        }
    }
    Ok(())
}

#[test]
fn damaged_resizing_and_recurrent_layers_never_panic() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    for case in cases().iter().filter(|case| case.resizes_or_recurs()) {
        let inputs = case.inputs(&read(&case.file())?)?;
        let import = || Network::read(file.path())?.program(&*cpu(), &borrowed(&inputs)).map(drop);
        survive(file.path(), &case.file(), 10, import);
    }
    Ok(())
}

/// A direction for an input, which is the same on each call.
fn direction(input: usize, at: usize) -> f64 {
    f64::from(Key::new(input as u64).uniform(at as u64)) - 0.5
}

/// Half the sum of the first output's squares, and its derivative, after the floats have moved so far.
fn loss_and_slope(network: &Network, inputs: &[(String, Array)], distance: f64) -> Result<(f64, f64)> {
    let mut moved = inputs.to_vec();
    for (input, (_, x)) in moved.iter_mut().filter(|(_, x)| x.dtype().is_float()).enumerate() {
        let numbers: Vec<f64> = x.iter_f64().enumerate().map(|(at, x)| x + distance * direction(input, at)).collect();
        *x = Array::from_f64s(x.dtype(), x.shape(), &numbers)?;
    }
    let stepped = Step { network, number: 1, batched: 0, statistics: &[] }.run(&borrowed(&moved))?;

    let mut slope = 0.0;
    for (input, gradient) in stepped.gradients.iter().enumerate() {
        slope += gradient.iter_f64().enumerate().map(|(at, slope)| slope * direction(input, at)).sum::<f64>();
    }
    Ok((stepped.output.iter_f64().map(|y| y * y / 2.0).sum(), slope))
}

#[test]
fn gradients_of_resizing_and_recurrent_layers_match_finite_differences() -> Result<()> {
    // The drawn numbers are round, and so often lie on a kink.
    const START: f64 = 0.05;
    const STEP: f64 = 4e-3;

    let mut checked = 0;
    for case in cases().iter().filter(|case| case.resizes_or_recurs()) {
        let network = read(&case.file())?;
        let inputs = case.inputs(&network)?;
        let has = |dtype| inputs.iter().any(|(_, x)| x.dtype() == dtype);
        if !(has(DType::F32) || has(DType::F64)) {
            continue;
        }
        let (before, slope_before) = loss_and_slope(&network, &inputs, START)?;
        let (after, slope_after) = loss_and_slope(&network, &inputs, START + STEP)?;

        // Across a kink, the measured slope still lies between those on its two sides.
        let measured = (after - before) / STEP;
        let margin = (slope_after - slope_before).abs() + 2e-3 + 1e-4 * before;
        let name = format!("{} seed {}", case.operator, case.seed);
        assert!((measured - slope_before).abs() <= margin, "{name}: {slope_before} is not {measured}");
        checked += 1;
    }
    assert!(checked > 150, "only {checked} have inputs of floats");
    Ok(())
}
