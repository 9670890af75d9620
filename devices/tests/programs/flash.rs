//! Attention on tensor cores, against the CPU's in `f64`. Without a GPU or the stand-in, there is nothing to test.
//!
//! Each padded width is another source, with or without a bias and dropout. So the cases keep to a few of those.

use std::process::Command;
use std::sync::Arc;

use half::bf16;
use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ops::{Attention, AttentionGrad, Hiding, Mixed, Op};
use polyreme_core::random::Key;
use polyreme_core::{Array, DType};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_devices::cuda::{Cuda, Gpu, Path};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::harness::{executor, run_on};
use crate::plain::Plain;

#[derive(Clone, Copy, Debug)]
enum Rule {
    /// The last query sees the last key.
    Causal,
    /// No key further back than this.
    Window(usize),
    /// Each sample has this many keys fewer than the one before, at its start.
    Padding(usize),
    /// Bounds and marks in no order, which differ between heads and need more than 32 bits.
    Scattered,
}

#[derive(Clone, Debug)]
struct Case {
    seed: u64,
    batch: usize,
    key_heads: usize,
    /// The heads of queries for each one of keys.
    group: usize,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
    scale: f64,
    rules: Vec<Rule>,
    hiding: Hiding,
    /// Along which of its axes the bias varies.
    bias: Option<[bool; 4]>,
    dropout: f64,
}

const NARROW: Case = Case {
    seed: 1,
    batch: 1,
    key_heads: 1,
    group: 1,
    queries: 150,
    keys: 150,
    width: 16,
    value_width: 8,
    scale: 0.125,
    rules: Vec::new(),
    hiding: Hiding::FULLY,
    bias: None,
    dropout: 0.0,
};

const HIDINGS: [Hiding; 6] = [
    Hiding::FULLY,
    Hiding { score: f64::NEG_INFINITY, replaces: false },
    Hiding { score: Hiding::HIGHEST, replaces: false },
    Hiding { score: Hiding::HIGHEST, replaces: true },
    Hiding { score: f32::MIN as f64, replaces: false },
    Hiding { score: f32::MIN as f64, replaces: true },
];

fn array(dtype: DType, shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Array {
    Array::from_f64s(dtype, shape, &Plain::new(shape, element).data).unwrap()
}

fn apply(executor: &mut Executor, op: impl Op, inputs: &[Array]) -> Vec<Array> {
    run_on(executor, inputs, |b, x| b.apply_all(op, x)).unwrap()
}

/// The first GPU, if it has tensor cores for `bf16`.
struct TensorCores {
    place: Cuda,
    executor: Executor,
}

impl TensorCores {
    fn new() -> Option<Self> {
        std::env::var_os("TEST_GPU")?;
        let gpu = Gpu::get(0).unwrap();
        if gpu.capability < 80 {
            return None;
        }
        let place = Cuda::new(gpu, false).unwrap();
        // In the sequential engine each tensor has memory of its own, so that an access beyond it shows.
        let mut setup = Setup::new(Arc::new(Cpu { isa: Isa::best() }), Engine::Sequential);
        setup.compiler.device = Arc::new(place.clone());
        Some(Self { place, executor: Executor::new(setup).unwrap() })
    }

    /// If the fast path failed its proof, the plain kernel would pass the tests in its place.
    fn apply(&mut self, op: impl Op, inputs: &[Array]) -> Vec<Array> {
        let outputs = apply(&mut self.executor, op, inputs);
        assert!(self.place.paths().has(Path::Attention), "{:?}", self.place.take_warnings());
        outputs
    }
}

fn widened(arrays: &[Array]) -> Vec<Array> {
    let widen = |x: &Array| if x.dtype() == DType::Bf16 { x.cast(DType::F64).unwrap() } else { x.clone() };
    arrays.iter().map(widen).collect()
}

impl Case {
    fn heads(&self) -> usize {
        self.key_heads * self.group
    }

    fn op(&self) -> Attention {
        Attention {
            has_bias: self.bias.is_some(),
            hiding: (!self.rules.is_empty()).then_some(self.hiding),
            dropout: self.dropout,
            ..Attention::new(self.scale)
        }
    }

    fn uniform(&self, stream: u64, at: &[usize]) -> f64 {
        let key = at.iter().fold(Key::new(self.seed).child(stream), |key, &index| key.child(index as u64));
        key.uniform(0).into()
    }

    fn draw(&self, stream: u64, shape: &[usize]) -> Array {
        array(DType::Bf16, shape, |at| 4.0 * self.uniform(stream, at) - 2.0)
    }

    fn bound(&self, at: &[usize]) -> f64 {
        let latest_key = (at[3] + self.keys) as f64 - self.queries as f64;
        match self.rules[at[2]] {
            Rule::Causal => latest_key,
            Rule::Window(size) => size as f64 - latest_key,
            Rule::Padding(_) => 0.0,
            Rule::Scattered => (8.0 * self.uniform(10, at) - 2.0).floor() * 2f64.powi(32),
        }
    }

    fn mark(&self, at: &[usize]) -> f64 {
        match self.rules[at[2]] {
            Rule::Causal => at[3] as f64,
            Rule::Window(_) => -(at[3] as f64),
            Rule::Padding(count) => f64::from(at[3] < count * (at[0] + 1)),
            Rule::Scattered => (4.0 * self.uniform(11, at) - 1.0).floor() * 2f64.powi(32),
        }
    }

    fn inputs(&self) -> Vec<Array> {
        let mut inputs = vec![
            self.draw(0, &[self.batch, self.queries, self.heads(), self.width]),
            self.draw(1, &[self.batch, self.keys, self.key_heads, self.width]),
            self.draw(2, &[self.batch, self.keys, self.key_heads, self.value_width]),
        ];
        if let Some(varies) = self.bias {
            let whole = [self.batch, self.heads(), self.queries, self.keys];
            inputs.push(self.draw(3, &[0, 1, 2, 3].map(|axis| if varies[axis] { whole[axis] } else { 1 })));
        }
        if !self.rules.is_empty() {
            let has = |wanted: fn(&Rule) -> bool| self.rules.iter().any(wanted);
            let batch = if has(|rule| matches!(rule, Rule::Padding(_))) { self.batch } else { 1 };
            let heads = if has(|rule| matches!(rule, Rule::Scattered)) { self.heads() } else { 1 };
            inputs.push(array(DType::I64, &[batch, heads, self.rules.len(), self.queries], |at| self.bound(at)));
            inputs.push(array(DType::I64, &[batch, heads, self.rules.len(), self.keys], |at| self.mark(at)));
        }
        if self.dropout > 0.0 {
            inputs.push(array(DType::F32, &[self.batch, self.heads(), 2], |at| self.uniform(4, at)));
        }
        inputs
    }

    /// Allows for a few roundings to bf16 in each row, and for a little of the largest row in those that cancel.
    fn assert_rounded(&self, what: &str, ours: &Array, exact: &Array) {
        let width = exact.shape()[3];
        let largest = |numbers: &[f64]| numbers.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
        let ours = ours.to_f64s();
        let exact = exact.to_f64s();
        let floor = 1e-5 + largest(&exact) / 1024.0;
        for (row, (ours, exact)) in ours.chunks(width).zip(exact.chunks(width)).enumerate() {
            let tolerance = floor + largest(exact) / 128.0;
            let is_close = ours.iter().zip(exact).all(|(ours, exact)| (ours - exact).abs() <= tolerance);
            assert!(is_close, "{self:?}: row {row} of {what} is {ours:?}, not {exact:?}");
        }
    }

    /// They must be as exact as the plain kernel's, whose backward pass may read them.
    fn assert_statistics(&self, ours: &Array, exact: &Array) {
        let ours = ours.to_f64s();
        let exact = exact.to_f64s();
        for (row, (ours, exact)) in ours.chunks(2).zip(exact.chunks(2)).enumerate() {
            // A score that was replaced is exact, however large.
            let slack = 1e-5 + 3e-7 * exact[0].abs().min(2e4);
            let is_close = (ours[0] - exact[0]).abs() <= slack && (ours[1] - exact[1]).abs() <= slack * exact[1];
            assert!(is_close, "{self:?}: the statistics of row {row} are {ours:?}, not {exact:?}");
        }
    }

    fn check(&self) {
        self.check_on(&self.inputs());
    }

    fn check_on(&self, inputs: &[Array]) {
        let Some(mut gpu) = TensorCores::new() else { return };
        let mut cpu = executor(Isa::best(), Engine::Sequential);
        let ours = gpu.apply(self.op(), inputs);
        let exact = apply(&mut cpu, self.op(), &widened(inputs));
        self.assert_rounded("the result", &ours[0], &exact[0]);
        self.assert_statistics(&ours[1], &exact[1]);

        // Both start from the same rounded result.
        let op = AttentionGrad { attention: self.op(), to_scores: self.bias.is_some() };
        let gradient = self.draw(5, ours[0].shape());
        let with = |statistics: &Array| [inputs, &[ours[0].clone(), statistics.clone(), gradient.clone()]].concat();
        let exact = apply(&mut cpu, op, &widened(&with(&exact[1])));
        let ours = gpu.apply(op, &with(&ours[1]));
        for (index, name) in ["queries", "keys", "values", "scores"][..exact.len()].iter().enumerate() {
            self.assert_rounded(&format!("the gradient of the {name}"), &ours[index], &exact[index]);
        }
    }
}

/// Only tensor cores need the weights in bf16. Two that differ by less than its precision then cancel exactly.
fn rounds_weights(gpu: &mut TensorCores, case: &Case) -> [bool; 2] {
    let case = Case { queries: 2, keys: 2, scale: 1.0, ..case.clone() };
    let nudge = |at: &[usize]| if at[1] == 0 && at[3] == 0 { 1.0 / 64.0 } else { 0.0 };
    let opposites = array(DType::Bf16, &[1, 2, 1, case.value_width], |at| 1.0 - 2.0 * at[1] as f64);
    let mut inputs = case.inputs();
    inputs[..2].fill(array(DType::Bf16, &[1, 2, 1, case.width], nudge));
    inputs[2] = opposites.clone();

    let outputs = gpu.apply(case.op(), &inputs);
    let op = AttentionGrad { attention: case.op(), to_scores: case.bias.is_some() };
    let gradients = gpu.apply(op, &[&inputs[..], &outputs, &[opposites]].concat());
    [&outputs[0], &gradients[2]].map(|x| x.to_f64s()[0] == 0.0)
}

#[test]
fn tensor_cores_take_widths_that_are_multiples_of_8_up_to_128() {
    let Some(mut gpu) = TensorCores::new() else { return };
    for width in [8, 40, 64, 96, 128] {
        assert_eq!(rounds_weights(&mut gpu, &Case { width, value_width: width, ..NARROW }), [true; 2], "{width}");
    }
    let with_all = Case { rules: vec![Rule::Window(5)], bias: Some([false; 4]), dropout: 1e-6, ..NARROW };
    assert_eq!(rounds_weights(&mut gpu, &with_all), [true; 2]);
    for width in [12, 256] {
        assert_eq!(rounds_weights(&mut gpu, &Case { width, ..NARROW }), [false; 2], "{width}");
    }
}

#[test]
fn each_tiling_crosses_blocks_and_ends_within_a_tile() {
    for [width, value_width] in [[32, 32], [64, 64], [80, 96], [128, 128], [128, 72]] {
        Case { width, value_width, queries: 135, keys: 170, rules: vec![Rule::Causal], ..NARROW }.check();
    }
}

#[test]
fn grouped_heads_are_summed() {
    Case { batch: 2, key_heads: 2, group: 3, queries: 40, keys: 70, ..NARROW }.check();
}

#[test]
fn a_walk_goes_on_after_32_tiles() {
    Case { queries: 3, keys: 4300, rules: vec![Rule::Window(2200)], ..NARROW }.check();
    Case { queries: 2200, keys: 20, rules: vec![Rule::Causal], ..NARROW }.check();
}

#[test]
fn hidden_tiles_are_not_read() {
    let case = Case { queries: 20, keys: 300, rules: vec![Rule::Padding(128)], ..NARROW };
    let Some(mut gpu) = TensorCores::new() else { return };
    let clean = case.inputs();
    let mut poisoned = clean.clone();
    let mut values = clean[2].to_f64s();
    values[..128 * case.value_width].fill(f64::NAN);
    poisoned[2] = Array::from_f64s(DType::Bf16, clean[2].shape(), &values).unwrap();

    let both_passes = |inputs: Vec<Array>| {
        let outputs = gpu.apply(case.op(), &inputs);
        let op = AttentionGrad { attention: case.op(), to_scores: false };
        gpu.apply(op, &[&inputs[..], &outputs, &outputs[..1]].concat())
    };
    let [clean, poisoned] = [clean, poisoned].map(both_passes);
    assert_eq!(poisoned, clean);
}

#[test]
fn a_row_that_sees_nothing_gives_what_its_mask_gives() {
    for hiding in HIDINGS {
        Case { queries: 270, keys: 260, rules: vec![Rule::Causal, Rule::Padding(70)], hiding, ..NARROW }.check();
    }
}

#[test]
fn scores_may_keep_rising_and_be_extreme() {
    // Each key scores above the one before: by little, or by enough to move the base in each tile.
    for [slope, level] in [[1.0 / 32.0, 0.0], [0.5, 0.0], [0.5, 2048.0], [0.5, -2048.0]] {
        let case = Case { queries: 20, keys: 250, scale: 1.0, ..NARROW };
        let mut inputs = case.inputs();
        inputs[0] = array(DType::Bf16, inputs[0].shape(), |at| match at[3] {
            0 => slope * (1.0 - at[1] as f64 / 32.0),
            1 => level,
            _ => 0.0,
        });
        inputs[1] = array(DType::Bf16, inputs[1].shape(), |at| match at[3] {
            0 => at[1] as f64 - 249.0,
            1 => 1.0,
            _ => 0.0,
        });
        case.check_on(&inputs);
    }
}

#[test]
fn the_bias_and_the_outputs_may_be_f32() {
    let Some(mut gpu) = TensorCores::new() else { return };
    let case = Case { width: 24, queries: 140, keys: 70, bias: Some([true; 4]), dropout: 0.2, ..NARROW };
    let narrow = case.inputs();
    let mut wide = narrow.clone();
    wide[3] = narrow[3].cast(DType::F32).unwrap();
    let in_f32 = |op: Arc<dyn Op>, outputs: usize| Mixed { op, outputs: vec![DType::F32; outputs] };
    let assert_rounds_to = |wide: &Array, narrow: &Array| {
        let rounded = Vec::from_iter(wide.as_slice::<f32>().unwrap().iter().map(|&x| bf16::from_f32(x)));
        assert_eq!(rounded, narrow.as_slice::<bf16>().unwrap());
        assert_ne!(wide.to_f64s(), narrow.to_f64s());
    };

    let outputs = gpu.apply(case.op(), &narrow);
    assert_rounds_to(&gpu.apply(in_f32(Arc::new(case.op()), 2), &wide)[0], &outputs[0]);

    let op = AttentionGrad { attention: case.op(), to_scores: true };
    let rest = [&outputs[..], &[case.draw(5, outputs[0].shape())]].concat();
    let gradients = gpu.apply(op, &[narrow, rest.clone()].concat());
    for (wide, narrow) in gpu.apply(in_f32(Arc::new(op), 4), &[wide, rest].concat()).iter().zip(&gradients) {
        assert_rounds_to(wide, narrow);
    }
}

#[test]
fn dropout_has_the_draws_of_the_cpu_beside_a_bias_that_learns() {
    let case = Case { group: 2, bias: Some([true; 4]), dropout: 0.3, rules: vec![Rule::Causal], ..NARROW };
    case.check();
    Case { group: 1, width: 128, value_width: 128, queries: 70, keys: 90, ..case }.check();
}

fn any_case() -> impl Strategy<Value = Case> {
    let length = || prop_oneof![1..280usize, select(vec![1, 32, 64, 65, 128, 256])];
    let width = || select(vec![8, 16, 24, 32]);
    let rule = prop_oneof![
        Just(Rule::Causal),
        (0..150usize).prop_map(Rule::Window),
        (0..100usize).prop_map(Rule::Padding),
        Just(Rule::Scattered),
    ];
    let sizes = ([1..3usize, 1..3, 1..3], [length(), length()], [width(), width()]);
    let mask = (prop::collection::vec(rule, 0..4), select(HIDINGS.to_vec()));
    (any::<u64>(), sizes, mask, any::<Option<[bool; 4]>>()).prop_map(|(seed, sizes, (rules, hiding), bias)| {
        let ([batch, key_heads, group], [queries, keys], [width, value_width]) = sizes;
        let dropout = if bias.is_some() { 0.2 } else { 0.0 };
        let scale = 0.25;
        Case { seed, batch, key_heads, group, queries, keys, width, value_width, scale, rules, hiding, bias, dropout }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, max_shrink_iters: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn random_cases_match_the_cpu(case in any_case()) {
        case.check();
    }
}

#[test]
fn the_stand_in_lays_out_matrices_as_cutlass_does() {
    if std::env::var_os("STANDIN_SOURCES").is_none() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("test");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/standin/tensor_cores_test.cc");
    assert!(Command::new("c++").args(["-std=c++17", source, "-o"]).arg(&program).status().unwrap().success());
    assert!(Command::new(program).status().unwrap().success());
}
