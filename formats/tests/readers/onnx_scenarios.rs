//! Corners of ONNX that one node with fixed inputs does not show: training, a free batch, and types that pass along.

use std::collections::HashSet;
use std::sync::Arc;

use polyreme_core::compiler::BATCH;
use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Dim, Type, Value};
use polyreme_core::ops::{Binary, Reduction};
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_formats::npz;
use polyreme_formats::onnx::{Imported, Network, Wanted};

use crate::fixture;

pub type Feeds<'a> = [(&'a str, &'a Array)];

pub fn cpu() -> Arc<Cpu> {
    Arc::new(Cpu { isa: Isa::best() })
}

pub fn read(model: &[u8]) -> Result<Network> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, model).unwrap();
    Network::read(file.path())
}

fn scenario(name: &str) -> Result<Network> {
    let models = npz::read(&fixture("onnx_scenarios.npz"))?;
    let (_, model) = models.into_iter().find(|(own, _)| own == name).unwrap();
    read(model.to_array()?.bytes())
}

pub fn executor(engine: Engine) -> Executor {
    Executor::new(Setup::new(cpu(), engine)).unwrap()
}

/// All outputs, as the file says.
pub fn run(network: &Network, inputs: &Feeds, executor: &mut Executor) -> Result<Vec<Array>> {
    let (program, feeds) = network.program(&*cpu(), inputs)?;
    let feeds: Vec<_> = feeds.iter().map(|(name, array)| (name.as_str(), array)).collect();
    Ok(executor.run(&program, &mut Scope::new(), &feeds, &program.main().results)?.values()?.to_vec())
}

/// One step of training.
pub struct Step<'a> {
    pub network: &'a Network,
    /// From 1.
    pub number: i64,
    /// The first so many inputs have the batch as their first axis, which stays free.
    pub batched: usize,
    pub statistics: &'a [&'a str],
}

pub struct Stepped {
    pub output: Array,
    pub statistics: Vec<Array>,
    /// Of half the sum of the output's squares, for each input of floats.
    pub gradients: Vec<Array>,
}

impl Step<'_> {
    pub fn run(&self, inputs: &Feeds) -> Result<Stepped> {
        let mut b = Builder::new();
        let mut types = Vec::new();
        let mut fed = Vec::new();
        for (index, &(name, array)) in inputs.iter().enumerate() {
            let mut ty = Type::fixed(array.dtype(), array.shape());
            if index < self.batched {
                ty.shape[0] = Dim::Named(BATCH);
            }
            fed.push(b.feed(name, ty.clone())?);
            types.push((name.to_owned(), ty));
        }
        let floats: Vec<Value> = fed.iter().copied().filter(|&input| b.dtype(input).is_float()).collect();
        fed.push(b.constant(Array::new(&[2], &[0, self.number])?));

        let wanted = Wanted {
            output: self.network.outputs().remove(0).name,
            is_loss: false,
            inputs: types,
            learning: Some(HashSet::from(["scale".to_owned()])),
            statistics: self.statistics.iter().map(|&name| name.to_owned()).collect(),
            stream: 0,
            batch_sizes: vec![inputs[0].1.shape().first().copied().unwrap_or(1)],
        };
        let mut fetch = b.apply_all(Imported::new(Arc::new(self.network.clone()), cpu(), wanted)?, &fed)?;
        let wide = b.cast(fetch[0], DType::F64)?;
        let squares = b.reduce_all(Reduction::SumSquares, wide)?;
        let loss = b.with_number(squares, Binary::Mul, 0.5)?;
        fetch.extend(b.gradients(loss, &floats)?);

        let program = b.finish(&fetch)?;
        let mut values =
            executor(Engine::parallel(1)).run(&program, &mut Scope::new(), inputs, &fetch)?.values()?.to_vec();
        let gradients = values.split_off(1 + self.statistics.len());
        let statistics = values.split_off(1);
        Ok(Stepped { output: values.remove(0), statistics, gradients })
    }
}

fn first_step(name: &str, inputs: &Feeds) -> Result<Stepped> {
    Step { network: &scenario(name)?, number: 1, batched: inputs.len(), statistics: &[] }.run(inputs)
}

/// The running mean and variance after batches whose means are 1, 4 and 10, and whose variances are 2, 8 and 2.
fn statistics_after_three_batches(name: &str) -> Result<Vec<f64>> {
    let network = scenario(name)?;
    let mut statistics = vec![Array::new(&[1], &[100f32])?; 2];
    for (number, rows) in (1..).zip([[0f32, 2.0], [2.0, 6.0], [9.0, 11.0]]) {
        let step = Step { network: &network, number, batched: 1, statistics: &["mean", "variance"] };
        let x = Array::new(&[2, 1], &rows)?;
        statistics = step.run(&[("x", &x), ("mean", &statistics[0]), ("variance", &statistics[1])])?.statistics;
    }
    statistics.iter().map(|statistic| Ok((statistic.item()? * 1e4).round() / 1e4)).collect()
}

#[test]
fn a_batch_norm_of_momentum_one_averages_all_batches() -> Result<()> {
    assert_eq!(statistics_after_three_batches("cumulative")?, [5.0, 4.0]);
    // It also sees each batch doubled.
    assert_eq!(statistics_after_three_batches("cumulative_twice")?, [7.5, 10.0]);

    let network = scenario("cumulative")?;
    assert!(network.momentum_warning(&HashSet::from(["shift".to_owned()])).is_some());
    assert!(network.momentum_warning(&HashSet::new()).is_none());
    Ok(())
}

#[test]
fn a_cast_to_float16_rounds_around_every_tie_and_passes_the_gradient() -> Result<()> {
    let mut numbers = Vec::new();
    for bits in 0..half::f16::MAX.to_bits() {
        let tie = f32::midpoint(half::f16::from_bits(bits).into(), half::f16::from_bits(bits + 1).into());
        numbers.extend([tie.next_down(), tie, -tie, tie.next_up()]);
    }
    let rounded: Vec<f32> = numbers.iter().map(|&number| half::f16::from_f32(number).into()).collect();

    let stepped = first_step("through_half", &[("x", &Array::new(&[numbers.len()], &numbers)?)])?;
    assert!(stepped.output.as_slice::<f32>()? == rounded);
    assert!(stepped.gradients[0].as_slice::<f32>()? == rounded);
    Ok(())
}

#[test]
fn a_batch_size_among_the_sizes_of_a_resize_leaves_the_rows_alone() -> Result<()> {
    let x = Array::new(&[3, 1, 2], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let output = first_step("baked_sizes", &[("x", &x)])?.output;
    assert_eq!(output.shape(), [3, 1, 4]);
    assert_eq!(output.to_f64s(), [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0, 5.0, 5.0, 6.0, 6.0]);
    Ok(())
}

#[test]
fn the_upper_half_of_uint64_is_an_error() -> Result<()> {
    let x = Array::new(&[2], &[1i64, -1])?;
    let error = run(&scenario("to_unsigned")?, &[("x", &x)], &mut executor(Engine::Sequential)).unwrap_err();
    assert!(error.to_string().contains("uint64 results must be below"), "{error}");
    Ok(())
}

#[test]
fn a_narrow_type_is_followed_out_of_a_branch_and_ends_at_a_cast() -> Result<()> {
    let x = Array::new(&[2], &[80, 256 + 50])?;
    let outputs = run(&scenario("byte_from_a_branch")?, &[("x", &x)], &mut executor(Engine::Sequential))?;
    assert_eq!(outputs[0].to_f64s(), [-192.0, 200.0]);
    Ok(())
}

#[test]
fn rows_of_different_lengths_train_whatever_their_padding_holds() -> Result<()> {
    let x = Array::new(&[2, 2, 1], &[1.0, 2.0, 5.0, f32::NAN])?;
    let stepped = first_step("lengths", &[("x", &x), ("lengths", &Array::new(&[2], &[2, 1])?)])?;
    assert_eq!(stepped.output.to_f64s(), [3.0, 5.0]);
    assert_eq!(stepped.gradients[0].to_f64s(), [3.0, 3.0, 5.0, 0.0]);

    let error = first_step("lengths", &[("x", &x), ("lengths", &Array::new(&[2], &[3, 1])?)]).err().unwrap();
    assert!(error.to_string().contains("out of range"), "{error}");
    Ok(())
}
