//! What GPUs do to pass over memory less often, against the CPU and against the same GPU's plain ways.

use std::sync::Arc;

use insta::assert_snapshot;
use polyreme_core::compiler::{Compiler, Request};
use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Program, StoredAs, Type, Value};
use polyreme_core::ops::*;
use polyreme_core::passes::Passes;
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_devices::cuda::{AnyGpu, Cuda, Gpu, Limits, Path, Paths};
use polyreme_devices::survey::Survey;

use crate::harness::{assert_close, run_on};

const F32: Passes = Passes { skipped: [false; 5], bf16: false, same_bits: false };
const BF16: Passes = Passes { bf16: true, ..F32 };

fn cpu() -> Arc<Cpu> {
    Arc::new(Cpu { isa: Isa::best() })
}

fn gpu(limits: Limits) -> Cuda {
    Cuda::with_limits(Gpu::get(0).unwrap(), false, limits).unwrap()
}

fn executor(gpu: Option<&Cuda>, engine: Engine, passes: Passes) -> Executor {
    let mut setup = Setup::new(cpu(), engine);
    if let Some(gpu) = gpu {
        setup.compiler.device = Arc::new(gpu.clone());
    }
    setup.compiler.passes = passes;
    Executor::new(setup).unwrap()
}

/// Multiples of 1/128, which `bf16` holds.
fn draws(seed: u64, shape: &[usize]) -> Array {
    let count = shape.iter().product::<usize>() as u64;
    let numbers = (0..count).map(|at| Key::new(seed).below(at, 129) as f32 / 128.0 - 0.5);
    Array::new(shape, &Vec::from_iter(numbers)).unwrap()
}

/// A model of an input and some weights, which gives its loss and the gradients of those that learn.
struct Model {
    program: Program,
    fetch: Vec<Value>,
    x: Array,
    weights: Vec<Array>,
}

impl Model {
    fn new(
        shapes: &[&[usize]],
        frozen: &[usize],
        build: impl Fn(&mut Builder, Value, &[Value]) -> Result<Value>,
    ) -> Self {
        let mut b = Builder::new();
        let x = b.feed("x", Type::fixed(DType::F32, shapes[0])).unwrap();
        let mut loads = Vec::new();
        let mut learning = Vec::new();
        for (number, shape) in shapes[1..].iter().enumerate() {
            let id = b.variable(&format!("w{number}"), DType::F32, shape).unwrap();
            loads.push(b.load(id).unwrap());
            if frozen.contains(&number) {
                b.freeze(id, StoredAs::Bf16);
            } else {
                learning.push(loads[number]);
            }
        }
        let y = build(&mut b, x, &loads).unwrap();
        let loss = b.reduce_all(Reduction::SumSquares, y).unwrap();
        let fetch = [vec![loss], b.gradients(loss, &learning).unwrap()].concat();
        let weights = (1..).zip(&shapes[1..]).map(|(seed, shape)| draws(seed, shape)).collect();
        Self { program: b.finish(&fetch).unwrap(), fetch, x: draws(0, shapes[0]), weights }
    }

    fn run(&self, mut executor: Executor) -> Vec<Array> {
        let mut scope = Scope::new();
        for (number, weight) in self.weights.iter().enumerate() {
            scope.variables.set(&format!("w{number}"), weight.clone());
        }
        executor.run(&self.program, &mut scope, &[("x", &self.x)], &self.fetch).unwrap().values().unwrap().to_vec()
    }

    /// The kernels that write a large tensor on a GPU, each with the types of those that it reads and writes.
    fn large_kernels(&self, passes: Passes) -> String {
        let mut compiler = Compiler::new(cpu());
        compiler.device = Arc::new(AnyGpu);
        compiler.passes = passes;
        let inputs = [Some(Type::of(&self.x))];
        let request =
            Request { program: &self.program, fetch: &self.fetch, inputs: &inputs, rows: None, branches: &[] };
        let program = compiler.compile(request).unwrap().program;
        let large = |values: &[Value]| {
            let types = program.types_of(values).into_iter().filter(|ty| ty.elements() >= Type::of(&self.x).elements());
            Vec::from_iter(types.map(|ty| ty.dtype.to_string())).join(" ")
        };
        let kernels = program.main().nodes.iter().filter(|node| !node.is_view() && !large(&node.inputs).is_empty());
        let lines = kernels
            .map(|node| format!("{}: {} -> {}", node.operation.name(), large(&node.inputs), large(&node.outputs)));
        Vec::from_iter(lines.map(|line| line.trim_end().to_owned())).join("\n")
    }

    /// On a GPU with lowered limits, it gives about what the CPU does; and the same bits whether ops are joined or not.
    #[track_caller]
    fn check(&self) {
        let gpu = gpu(Limits { wide_indices: usize::MAX, ..Limits::LOWERED });
        for (passes, tolerance) in [(F32, 2e-5), (BF16, 2e-2)] {
            let expected = self.run(executor(None, Engine::parallel(1), passes));
            for (actual, expected) in self.run(executor(Some(&gpu), Engine::parallel(1), passes)).iter().zip(&expected)
            {
                assert_close(&format!("{passes:?}"), &actual.to_f64s(), &expected.to_f64s(), tolerance);
            }
            let passes = Passes { same_bits: true, ..passes };
            let [joined, apart] =
                [Engine::parallel(1), Engine::Sequential].map(|engine| self.run(executor(Some(&gpu), engine, passes)));
            assert_eq!(joined, apart, "{passes:?}");
        }
        assert_eq!(gpu.take_warnings(), [""; 0]);
    }
}

/// A transformer's feed-forward block between two norms, with its biases apart as exporters have them.
fn feed_forward(frozen: &[usize]) -> Model {
    let shapes: &[&[usize]] = &[&[2, 40, 16], &[16, 16], &[16], &[16], &[16, 24], &[24], &[24, 16], &[16]];
    Model::new(shapes, frozen, |b, x, w| {
        let stream = b.apply(MatMul::default(), &[x, w[0]])?;
        let normal = b.apply(LayerNorm { epsilon: 1e-3 }, &[stream, w[1], w[2]])?;
        let up = b.apply(MatMul::default(), &[normal, w[3]])?;
        let up = b.apply(Binary::Add, &[up, w[4]])?;
        let active = b.apply(Unary::GeluTanh, &[up])?;
        let down = b.apply(MatMul::default(), &[active, w[5]])?;
        let stream = b.apply(Binary::Add, &[stream, down])?;
        b.apply(RmsNorm { epsilon: 1e-3 }, &[stream, w[6]])
    })
}

/// A residual block of a convolutional network.
fn bottleneck() -> Model {
    let shapes: &[&[usize]] = &[&[2, 6, 6, 8], &[8, 8, 1, 1], &[8, 8, 1, 1], &[8], &[8], &[8], &[8]];
    Model::new(shapes, &[4, 5], |b, x, w| {
        let conv = Conv { window: Window::uniform(2, 1, 1, 0), groups: 1 };
        let stream = b.apply(conv.clone(), &[x, w[0]])?;
        let filtered = b.apply(conv.clone(), &[stream, w[1]])?;
        let [normal, mean, _] = b.train_batch_norm(filtered, [w[2], w[3], w[4], w[5]], 1e-3, 0.1, true)?;
        let running = b.variable("running", DType::F32, &[8])?;
        b.store(running, mean)?;
        let sum = b.apply(Binary::Add, &[normal, stream])?;
        let active = b.apply(Unary::Relu, &[sum])?;
        b.apply(conv, &[active, w[0]])
    })
}

#[test]
fn under_bf16_no_activation_is_stored_wide_and_none_is_only_cast() {
    assert_snapshot!(feed_forward(&[]).large_kernels(BF16));
    assert_snapshot!(bottleneck().large_kernels(BF16));
}

#[test]
fn bf16_rounds_neither_data_that_is_a_target_nor_the_gradients_of_weights() {
    let model = Model::new(&[&[64, 8], &[8, 8]], &[], |b, x, w| {
        // A third is not among the numbers of `bf16`.
        let x = b.with_number(x, Binary::Div, 3.0)?;
        let zero = b.with_number(w[0], Binary::Mul, 0.0)?;
        let nothing = b.apply(MatMul::default(), &[x, zero])?;
        let wide = b.apply(Concat { axis: 1 }, &[nothing, x])?;
        let twice = b.apply(Concat { axis: 0 }, &[zero, zero])?;
        let nothing = b.apply(MatMul::default(), &[wide, twice])?;
        b.apply(Binary::Sub, &[nothing, x])
    });
    let [exact, narrow] = [F32, BF16].map(|passes| model.run(executor(None, Engine::parallel(1), passes)));
    assert_eq!(narrow[0], exact[0]);

    for gradient in &feed_forward(&[]).run(executor(None, Engine::parallel(1), BF16))[1..] {
        assert!(gradient.as_slice::<f32>().unwrap().iter().any(|x| x.to_bits() & 0xffff != 0));
    }
}

#[test]
fn positions_times_frequencies_keep_their_bits_under_bf16() {
    let inputs = [Array::new(&[2, 1], &[1001f32, 1003.0]).unwrap(), Array::new(&[1, 2], &[1f32, 0.3]).unwrap()];
    let outer = |b: &mut Builder, x: &[Value]| b.apply_all(MatMul::default(), x);
    let product = run_on(&mut executor(None, Engine::parallel(1), BF16), &inputs, outer).unwrap();
    assert_eq!(product[0].as_slice::<f32>().unwrap(), [1001.0, 1001.0 * 0.3, 1003.0, 1003.0 * 0.3]);
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn joined_ops_give_what_they_do_apart() {
    feed_forward(&[]).check();
    bottleneck().check();
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn frozen_weights_lie_in_bf16() {
    let model = feed_forward(&[0, 1, 3, 5]);
    model.check();
    let mut compiler = Compiler::new(cpu());
    compiler.device = Arc::new(AnyGpu);
    compiler.passes = BF16;
    let inputs = [Some(Type::of(&model.x))];
    let request = Request { program: &model.program, fetch: &model.fetch, inputs: &inputs, rows: None, branches: &[] };
    let program = compiler.compile(request).unwrap().program;
    let narrow = program.variables().filter(|(_, variable)| variable.ty.dtype == DType::Bf16);
    assert_eq!(Vec::from_iter(narrow.map(|(_, variable)| variable.name.as_str())), ["w0", "w3", "w5"]);
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn odd_products_and_a_loss_head_in_chunks_are_padded() {
    for transposed in [false, true] {
        let head = if transposed { [19, 13] } else { [13, 19] };
        let model = Model::new(&[&[70, 5], &[5, 13], &[13], &head, &[19]], &[], |b, x, w| {
            let hidden = b.apply(MatMul::default(), &[x, w[0], w[1]])?;
            let labels = (0..70).map(|row| if row % 9 == 0 { IGNORED_LABEL } else { row % 19 });
            let labels = b.constant(Array::new(&[70], &Vec::from_iter(labels))?);
            let op = LinearCrossEntropy { transposed, has_bias: true, rounds: false, gradients: None, band: None };
            b.apply(op, &[labels, hidden, w[2], w[3]])
        });
        model.check();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn every_layer_passes_with_wide_indices_and_every_fast_path() {
    let survey = Survey::of(&gpu(Limits::LOWERED), cpu()).unwrap();
    assert_eq!(survey.failures, [""; 0]);
    assert!(survey.paths.has(Path::Vectors) && survey.paths.has(Path::Epilogues));
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn a_block_has_one_sum_whether_or_not_it_is_read_in_packs() {
    let [packed, plain] = [Paths::ALL, Paths::NONE].map(|paths| {
        let gpu = gpu(Limits::REAL);
        gpu.restrict(paths);
        let x =
            Array::new(&[2 * BLOCK + 3], &Vec::from_iter((0..2 * BLOCK as u64 + 3).map(|at| Key::new(1).uniform(at))));
        run_on(&mut executor(Some(&gpu), Engine::parallel(1), F32), &[x.unwrap()], |b, x| b.apply_all(BlockSquares, x))
    });
    assert_eq!(packed.unwrap(), plain.unwrap());
}

#[test]
#[ignore = "needs a GPU or the stand-in"]
fn moments_in_one_pass_lose_nothing_to_a_large_mean() {
    let x = Vec::from_iter((0..4096 * 4).map(|at| 10_000.0 + (at / 4 % 2) as f32));
    let inputs = [Array::new(&[4096, 4], &x).unwrap()];
    let mut executor = executor(Some(&gpu(Limits::REAL)), Engine::parallel(1), F32);
    let moments = run_on(&mut executor, &inputs, |b, x| b.apply_all(Moments, x)).unwrap();
    assert_close("the means", &moments[0].to_f64s(), &[10_000.5; 4], 1e-6);
    assert_close("the variances", &moments[1].to_f64s(), &[0.25; 4], 1e-3);
}
