//! Runs a table of layers and their gradients on a GPU and on the CPU, so that a user can confirm a card.

use std::sync::Arc;

use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Builder, Dim, Type, Value};
use polyreme_core::ops::{
    Adam, Attention, AttentionInputs, AvgPool, BatchNorm, Binary, Concat, Conv, CrossEntropy, Dropout, Gather, Hiding,
    LayerNorm, LinearCrossEntropy, MatMul, MaxPool, Reduction, RmsNorm, Rotary, Softmax, Transpose, Unary, Window,
};
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result, Scope, ensure};

use crate::cpu::Cpu;
use crate::cuda::{Cuda, Paths};

/// A function of an activation and some weights. Each is large enough for the fast paths.
struct Layer {
    name: &'static str,
    shapes: &'static [&'static [usize]],
    build: fn(&mut Builder, &[Value]) -> Result<Value>,
}

const ROWS: &[usize] = &[160, 64];
const IMAGES: &[usize] = &[2, 12, 12, 32];

const LAYERS: &[Layer] = &[
    Layer { name: "elementwise ops", shapes: &[ROWS, &[64]], build: elementwise },
    Layer { name: "copies", shapes: &[ROWS, &[64, 8]], build: copies },
    Layer { name: "sums", shapes: &[ROWS], build: sums },
    Layer { name: "dropout", shapes: &[ROWS], build: dropout },
    Layer { name: "a dense layer", shapes: &[ROWS, &[64, 72], &[72]], build: dense },
    Layer {
        name: "stacked products",
        shapes: &[&[3, 21, 33], &[3, 33, 5]],
        build: |b, x| b.apply(MatMul::default(), x),
    },
    Layer { name: "layer norm", shapes: &[ROWS, ROWS, &[64], &[64]], build: layer_norm },
    Layer { name: "RMS norm", shapes: &[ROWS, &[64]], build: |b, x| b.apply(RmsNorm { epsilon: 1e-5 }, x) },
    Layer { name: "batch norm", shapes: &[IMAGES, &[32], &[32]], build: batch_norm },
    Layer { name: "a convolution", shapes: &[IMAGES, &[16, 32, 3, 3], &[16]], build: convolution },
    Layer { name: "pooling", shapes: &[IMAGES], build: pooling },
    Layer { name: "attention", shapes: &[&[1, 2, 80, 64], &[1, 1, 80, 64], &[1, 1, 80, 64]], build: attention },
    Layer {
        name: "rotary embedding",
        shapes: &[ROWS, ROWS, ROWS],
        build: |b, x| b.apply(Rotary { transposed: false }, x),
    },
    Layer { name: "softmax", shapes: &[ROWS], build: |b, x| b.apply(Softmax { log: false }, x) },
    Layer { name: "an embedding", shapes: &[&[37, 64]], build: embedding },
    Layer { name: "cross-entropy", shapes: &[ROWS], build: cross_entropy },
    Layer { name: "a loss head", shapes: &[&[24, 64], &[523, 64]], build: loss_head },
];

fn elementwise(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let mut y = b.apply(Binary::SwiGlu, x)?;
    for function in [Unary::Gelu, Unary::Tanh, Unary::Exp, Unary::Sqrt, Unary::Log, Unary::Sin] {
        y = b.apply(function, &[y])?;
    }
    Ok(y)
}

fn copies(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let turned = b.apply(Transpose { axes: vec![1, 0] }, &x[..1])?;
    b.apply(Concat { axis: 1 }, &[turned, x[1]])
}

fn sums(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let of_columns = b.reduce(Reduction::Sum, x[0], &[0], true)?;
    let of_rows = b.reduce(Reduction::Max, x[0], &[1], true)?;
    b.mul(of_columns, of_rows)
}

fn dropout(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let key = b.constant(Array::new(&[2], &[1i64, 2])?);
    b.apply(Dropout { rate: 0.25, stream: 0, batch_axis: None }, &[x[0], key])
}

fn dense(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let product = b.apply(MatMul::default(), x)?;
    let activated = b.apply(Unary::GeluTanh, &[product])?;
    b.apply(MatMul { transpose_left: false, transpose_right: true }, &[activated, x[1]])
}

fn layer_norm(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let sum = b.apply(Binary::Add, &x[..2])?;
    let normal = b.apply(LayerNorm { epsilon: 1e-5 }, &[sum, x[2], x[3]])?;
    b.apply(Binary::Add, &[sum, normal])
}

/// The square has no step in its slope, which a last bit could move an element across.
fn batch_norm(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let normal = b.apply(BatchNorm { epsilon: 1e-5 }, x)?;
    let positive = b.apply(Unary::Relu, &[normal])?;
    b.mul(positive, positive)
}

fn convolution(b: &mut Builder, x: &[Value]) -> Result<Value> {
    b.apply(Conv { window: Window::uniform(2, 3, 1, 1), groups: 1 }, x)
}

fn pooling(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let largest = b.apply(MaxPool { window: Window::uniform(2, 3, 1, 1) }, x)?;
    b.apply(AvgPool { window: Window::uniform(2, 2, 2, 0), count_padding: false }, &[largest])
}

fn attention(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let mut given = AttentionInputs::new([x[0], x[1], x[2]]);
    let length = b.shape(x[0])[2];
    given.conditions.push(b.causality(length, length)?);
    let op = Attention { hiding: Some(Hiding::FULLY), ..Attention::new(0.5) };
    b.attention(op, &[1, 2].map(Dim::Fixed), &given)
}

fn positions(b: &mut Builder, count: usize, below: usize) -> Result<Value> {
    let positions = Vec::from_iter((0..count).map(|number| (number * 31 % below) as i64));
    Ok(b.constant(Array::new(&[count], &positions)?))
}

fn embedding(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let tokens = positions(b, 160, 37)?;
    b.apply(Gather { axis: 0, from_end: false }, &[x[0], tokens])
}

fn cross_entropy(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let labels = positions(b, 160, 64)?;
    b.apply(CrossEntropy, &[x[0], labels])
}

fn loss_head(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let labels = positions(b, 24, 523)?;
    let head = LinearCrossEntropy { transposed: true, has_bias: false, rounds: false, gradients: None, band: None };
    b.apply(head, &[labels, x[0], x[1]])
}

fn draws(number: usize, shape: &[usize]) -> Result<Array> {
    let key = Key::new(1).child(number as u64);
    let elements = (0..shape.iter().product::<usize>() as u64).map(|at| 2.0 * key.uniform(at) - 1.0);
    Array::new(shape, &Vec::from_iter(elements))
}

impl Layer {
    /// Its output, the gradients of a weighted sum of that, and an optimizer's step.
    fn run(&self, executor: &mut Executor) -> Result<Vec<Array>> {
        let mut b = Builder::new();
        let mut scope = Scope::new();
        let mut weights = Vec::new();
        for (number, shape) in self.shapes.iter().enumerate() {
            let name = format!("weight {number}");
            scope.variables.set(&name, draws(number, shape)?);
            let id = b.variable(&name, DType::F32, shape)?;
            weights.push(b.load(id)?);
        }
        let mut inputs = weights.clone();
        let factor = b.feed("factor", Type::fixed(DType::F32, &[]))?;
        inputs[0] = b.mul(inputs[0], factor)?;
        let output = (self.build)(&mut b, &inputs)?;

        let emphasis = b.constant(draws(weights.len(), &b.ty(output).shape.sizes())?);
        let weighted = b.mul(output, emphasis)?;
        let loss = b.reduce_all(Reduction::Sum, weighted)?;
        let mut results = b.gradients(loss, &weights)?;
        let square = b.mul(weights[0], weights[0])?;
        let settings = b.constant(Array::new(&[3], &[0.1, 1.0, 3.0])?);
        let adam = Adam { betas: [0.9, 0.99], epsilon: 0.1, weight_decay: 0.1, decoupled: true };
        results.extend(b.apply_all(adam, &[weights[0], weights[0], square, inputs[0], settings])?);
        results.push(output);

        // The second run is a replay of a graph.
        let program = b.finish(&results)?;
        let feeds = [("factor", &Array::scalar(0.5f32))];
        executor.run(&program, &mut scope, &feeds, &results)?;
        Ok(executor.run(&program, &mut scope, &feeds, &results)?.values()?.to_vec())
    }

    fn compare(&self, [gpu, cpu]: &mut [Executor; 2], tolerance: f64) -> Result<()> {
        for (number, (actual, expected)) in self.run(gpu)?.iter().zip(self.run(cpu)?).enumerate() {
            let mut size: f64 = 0.0;
            let mut error: f64 = 0.0;
            for (actual, expected) in actual.to_f64s().into_iter().zip(expected.to_f64s()) {
                size = size.hypot(expected);
                error = error.hypot(actual - expected);
            }
            ensure!(error <= tolerance * size, System, "result {number} is off by {:.1e} of its size", error / size);
        }
        Ok(())
    }
}

/// What a survey has found.
pub struct Survey {
    /// How many layers it has compared, counting each precision.
    pub layers: usize,
    /// The fast paths that the GPU has, and that have passed.
    pub paths: Paths,
    /// What went wrong.
    pub failures: Vec<String>,
}

impl Survey {
    /// Compares in `f32`, and under the precision `bf16`.
    pub fn of(device: &Cuda, cpu: Arc<Cpu>) -> Result<Self> {
        let mut survey = Self { layers: 0, paths: Paths::NONE, failures: Vec::new() };
        for (precision, tolerance) in [("f32", 1e-4), ("bf16", 3e-2)] {
            let mut setups = [(); 2].map(|()| Setup::new(cpu.clone(), Engine::parallel(1)));
            setups[0].compiler.device = Arc::new(device.clone());
            for setup in &mut setups {
                setup.compiler.passes.bf16 = precision == "bf16";
            }
            let [on_gpu, on_cpu] = setups.map(Executor::new);
            let mut executors = [on_gpu?, on_cpu?];
            for layer in LAYERS {
                survey.layers += 1;
                if let Err(error) = layer.compare(&mut executors, tolerance) {
                    survey.failures.push(format!("{} in {precision}: {error}", layer.name));
                }
            }
        }
        survey.failures.extend(device.take_warnings());
        survey.paths = device.paths();
        Ok(survey)
    }
}
