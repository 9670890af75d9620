//! What the passes make of programs, and that it means the same.

use std::sync::Arc;

use insta::assert_snapshot;
use polyreme_core::compiler::{Compiler, Request};
use polyreme_core::device::Device;
use polyreme_core::executor::Engine;
use polyreme_core::ir::{Builder, Dim, Program, Type, Value};
use polyreme_core::ops::*;
use polyreme_core::passes::{Pass, Passes};
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result};
use polyreme_devices::cpu::{Cpu, Isa};

use crate::harness::{assert_close, eager_threads, executor, executor_with, run_on};

fn noise(shape: &[usize]) -> Array {
    let count = shape.iter().product::<usize>() as u64;
    Array::new(shape, &(0..count).map(|at| f64::from(Key::new(count).uniform(at)) - 0.5).collect::<Vec<_>>()).unwrap()
}

fn compiled(inputs: &[Array], build: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>) -> Program {
    let mut b = Builder::new();
    let feed = |(index, x): (usize, &Array)| b.feed(&format!("x{index}"), Type::fixed(x.dtype(), x.shape())).unwrap();
    let values: Vec<Value> = inputs.iter().enumerate().map(feed).collect();
    let y = build(&mut b, &values).unwrap();
    let inputs: Vec<Option<Type>> = inputs.iter().map(|input| Some(Type::of(input))).collect();
    let request = Request { program: &b.finish(&[]).unwrap(), fetch: &[y], inputs: &inputs, rows: None, branches: &[] };
    Compiler::new(Arc::new(Cpu { isa: Isa::best() })).compile_replica(request).unwrap().program
}

fn names(program: &Program) -> String {
    let names = program.main().nodes.iter().map(|node| node.operation.name());
    names
        .filter(|name| !["input", "constant", "reshape", "identity", "detach"].contains(name))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Two channels-first convolutions with what usually lies between, a global pool and a head.
fn network(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let conv = |b: &mut Builder, image| {
        b.on_last_axis(image, 1, |b, image| {
            b.apply(Conv { window: Window::uniform(2, 3, 1, 1), groups: 1 }, &[image, x[1]])
        })
    };
    let first = conv(b, x[0])?;
    let shifted = b.apply(Binary::Add, &[first, x[2]])?;
    let active = b.apply(Unary::Relu, &[shifted])?;
    let pooled =
        b.on_last_axis(active, 1, |b, image| b.apply(MaxPool { window: Window::uniform(2, 2, 2, 0) }, &[image]))?;
    let second = conv(b, pooled)?;
    let joined = b.apply(Concat { axis: 1 }, &[pooled, second])?;
    let features = b.mean(joined, &[2, 3], false)?;
    let head = b.apply(Transpose { axes: vec![1, 0] }, &[x[3]])?;
    b.apply(MatMul::default(), &[features, head])
}

fn network_inputs() -> [Array; 4] {
    [&[2, 3, 4, 6][..], &[3, 3, 3, 3], &[3, 1, 1], &[5, 6]].map(noise)
}

#[test]
fn only_the_first_transpose_of_a_network_is_left() {
    assert_snapshot!(names(&compiled(&network_inputs(), network)), @"transpose conv add max_pool relu conv concat reduce_sum div matmul");
}

type Build<'a> = &'a dyn Fn(&mut Builder, &[Value]) -> Result<Value>;

/// The kernels that a value and its gradients take on the CPU.
fn kernels(inputs: &[Array], build: Build) -> String {
    let program = compiled(inputs, |b, x| {
        let y = build(b, x)?;
        let loss = b.reduce_all(Reduction::SumSquares, y)?;
        Ok(b.gradients(loss, x)?[0])
    });
    names(&Cpu { isa: Isa::best() }.tune(program, Passes::default()).unwrap())
}

/// Compares a value and its gradients under each pass alone, and under all, with those under none.
#[track_caller]
fn check_passes(inputs: &[Array], build: Build) {
    for (isa, dtype, bf16) in Isa::available()
        .into_iter()
        .flat_map(|isa| [(isa, DType::F64, false), (isa, DType::F32, false), (isa, DType::F32, true)])
    {
        let inputs: Vec<Array> =
            inputs.iter().map(|x| Array::from_f64s(dtype, x.shape(), &x.to_f64s()).unwrap()).collect();
        let under = |passes: &[Pass]| {
            let passes = Passes { skipped: Pass::ALL.map(|pass| !passes.contains(&pass)), bf16, same_bits: false };
            let mut executor = executor_with(isa, eager_threads(2), passes);
            let results = run_on(&mut executor, &inputs, |b, x| {
                let y = build(b, x)?;
                let loss = b.reduce_all(Reduction::SumSquares, y)?;
                Ok([vec![y], b.gradients(loss, x)?].concat())
            });
            results.unwrap()
        };
        let plain = under(&[]);
        assert!(plain.iter().all(|array| array.to_f64s().iter().any(|x| x.is_normal())));
        for passes in [&[Pass::Absorb][..], &[Pass::Fuse], &[Pass::Absorb, Pass::Fuse]] {
            assert_eq!(under(passes), plain, "{passes:?} in {dtype} on {isa}");
        }
        for passes in [&[Pass::Recognize][..], &[Pass::Simplify], &Pass::ALL] {
            let tolerance = if bf16 {
                2e-2
            } else if dtype == DType::F32 {
                2e-5
            } else {
                1e-6
            };
            for (ours, plain) in under(passes).iter().zip(&plain) {
                assert_close(&format!("{passes:?} in {dtype} on {isa}"), &ours.to_f64s(), &plain.to_f64s(), tolerance);
            }
        }
        assert_eq!(under(&Pass::ALL), under(&[Pass::Recognize, Pass::Simplify]));
    }
}

#[test]
fn passes_change_no_value_and_no_gradient_of_a_network() {
    check_passes(&network_inputs(), &network);
}

#[test]
fn a_value_that_passes_would_remove_still_has_its_gradient() {
    let gradient = run_on(&mut executor(Isa::best(), Engine::parallel(1)), &[noise(&[2, 3])], |b, x| {
        let turned = b.apply(Transpose { axes: vec![1, 0] }, x)?;
        let back = b.apply(Transpose { axes: vec![1, 0] }, &[turned])?;
        let loss = b.reduce_all(Reduction::Sum, back)?;
        b.gradients(loss, &[turned])
    });
    assert_eq!(gradient.unwrap()[0].to_f64s(), [1.0; 6]);
}

/// Attention as PyTorch exports it, between two linear layers.
fn attention(b: &mut Builder, x: &[Value]) -> Result<Value> {
    let permute = |b: &mut Builder, x, axes: &[usize]| b.apply(Transpose { axes: axes.to_vec() }, &[x]);
    let qkv = b.apply(MatMul::default(), &x[..2])?;
    let qkv = b.apply(Binary::Add, &[x[2], qkv])?;
    let qkv = b.reshape(qkv, &[2, 13, 3, 4, 5])?;
    let qkv = permute(b, qkv, &[2, 0, 3, 1, 4])?;
    let mut part = |index| b.apply(Slice::run(0, index, 1), &[qkv]).and_then(|part| b.reshape(part, &[2, 4, 13, 5]));
    let value = part(2)?;
    let query = part(0)?;
    let key = part(1)?;
    let key = b.reshape(key, &[8, 13, 5])?;
    let key = permute(b, key, &[0, 2, 1])?;
    let key = b.reshape(key, &[2, 4, 5, 13])?;
    let scores = b.apply(MatMul::default(), &[query, key])?;
    let weights = b.apply(Softmax { log: false }, &[scores])?;
    let attended = b.apply(MatMul::default(), &[weights, value])?;
    let attended = permute(b, attended, &[0, 2, 1, 3])?;
    let attended = b.reshape(attended, &[2, 13, 20])?;
    b.apply(MatMul::default(), &[attended, x[3]])
}

#[test]
fn attention_copies_no_transpose() {
    let inputs = [&[2, 13, 7][..], &[7, 60], &[60], &[20, 3]].map(noise);
    check_passes(&inputs, &attention);
    assert_snapshot!(kernels(&inputs, &attention), @"matmul split attention matmul mul mul matmul attention_grad concat matmul");
}

#[test]
fn a_product_with_two_uses_or_shares_of_depth_keeps_its_bits() {
    check_passes(&[&[20, 2101][..], &[2101, 33], &[33]].map(noise), &|b, x| {
        let [once, twice] = [b.apply(MatMul::default(), &x[..2])?, b.apply(MatMul::default(), &x[..2])?];
        let [first, second] = [b.apply(Binary::Add, &[once, x[2]])?, b.apply(Binary::Add, &[twice, x[2]])?];
        let product = b.mul(first, second)?;
        b.apply(Binary::Sub, &[product, twice])
    });
}

#[test]
fn batch_norm_joins_the_ops_after_it() {
    let inputs = [&[900, 19][..], &[19], &[19]].map(noise);
    let block = |b: &mut Builder, x: &[Value]| {
        let body = b.apply(BatchNorm { epsilon: 1e-3 }, x)?;
        let skip = b.apply(BatchNorm { epsilon: 1e-2 }, &[x[0], x[2], x[1]])?;
        let sum = b.apply(Binary::Add, &[body, skip])?;
        b.apply(Unary::Relu, &[sum])
    };
    check_passes(&inputs, &block);
    assert!(!kernels(&inputs, &block).contains("batch_standardize "));
}

#[test]
fn batch_norm_takes_over_its_residual_and_its_gate() {
    let inputs = [&[900, 19][..], &[19], &[19]].map(noise);
    for (gate, has_residual) in [(Unary::Relu, false), (Unary::Relu6, false), (Unary::Relu6, true)] {
        let block = |b: &mut Builder, x: &[Value]| {
            let scale = b.with_number(x[1], Binary::Mul, 12.0)?;
            let mut y = b.apply(BatchNorm { epsilon: 1e-3 }, &[x[0], scale, x[2]])?;
            if has_residual {
                y = b.apply(Binary::Add, &[x[0], y])?;
            }
            b.apply(gate, &[y])
        };
        check_passes(&inputs, &block);
        let kernels = kernels(&inputs, &block);
        assert_eq!(kernels.contains("relu"), has_residual, "{kernels}");
    }
}

/// Builds a formula of `x` in reverse Polish notation.
fn formula(b: &mut Builder, x: Value, text: &str) -> Result<Value> {
    let mut stack = Vec::new();
    for word in text.split(' ') {
        let value = if let Some(&op) = Binary::ALL.iter().find(|op| op.name() == word) {
            b.apply(op, &stack.split_off(stack.len() - 2))?
        } else if let Some(&op) = Unary::ALL.iter().find(|op| op.name() == word) {
            b.apply(op, &stack.split_off(stack.len() - 1))?
        } else if word == "mean" {
            b.mean(stack.pop().unwrap(), &[1], true)?
        } else {
            word.parse().map_or(x, |number: f32| b.scalar(b.dtype(x), number.into()))
        };
        stack.push(value);
    }
    Ok(stack[0])
}

#[test]
fn spelled_out_functions_are_recognized_and_their_neighbours_are_not() {
    let norm = "x x mean sub x x mean sub 2 pow mean 1e-5 add sqrt div";
    for (text, expected) in [
        ("x x 1.4142135 div erf 1 add mul 0.5 mul", "gelu"),
        ("x 0.5 mul 1 x 0.70710677 mul erf add mul", "gelu"),
        ("x 2 sqrt div erf 1 add 2 div x mul", "gelu"),
        ("0.5 x mul x x 3 pow 0.044715 mul add 0.7978846 mul tanh 1 add mul", "gelu_tanh"),
        ("x 0.7978846 mul 1 0.044715 x mul x mul add mul tanh 1 add x mul 0.5 mul", "gelu_tanh"),
        ("x x 1.414 div erf 1 add mul 0.5 mul", "div erf add mul mul"),
        ("x x 1.4142135 div erf 1 add mul 0.5 mul 1 add", "gelu add"),
        ("x 9 min x 1.4142135 div erf 1 add mul 0.5 mul", "min div erf add mul mul"),
        (norm, "layer_norm"),
        ("x x mean sub x 2 pow mean 1e-5 add sqrt div", "reduce_sum div sub mul reduce_sum div add sqrt div"),
    ] {
        let inputs = [noise(&[3, 11])];
        let build = |b: &mut Builder, x: &[Value]| formula(b, x[0], text);
        assert_eq!(names(&compiled(&inputs, build)), expected, "{text}");
        check_passes(&inputs, &|b, x| {
            let stretched = formula(b, x[0], "x 8 mul")?;
            let weights = b.constant(noise(&[3, 11]));
            let weights = b.cast(weights, b.dtype(x[0]))?;
            build(b, &[stretched]).and_then(|y| b.mul(y, weights))
        });
    }
    let inputs = [&[3, 11][..], &[11], &[11]].map(noise);
    let scaled = |b: &mut Builder, x: &[Value]| {
        let y = formula(b, x[0], norm).and_then(|y| b.mul(x[1], y))?;
        b.apply(Binary::Add, &[y, x[2]])
    };
    assert_eq!(names(&compiled(&inputs, scaled)), "layer_norm");
    check_passes(&inputs, &scaled);
}

#[test]
fn a_spelled_out_function_keeps_its_second_derivative() {
    let curvature = run_on(&mut executor(Isa::best(), Engine::Sequential), &[Array::scalar(0f64)], |b, x| {
        let y = formula(b, x[0], "x x 1.4142135 div erf 1 add mul 0.5 mul")?;
        let slope = b.gradients(y, x)?[0];
        b.gradients(slope, x)
    });
    assert_close("gelu", &curvature.unwrap()[0].to_f64s(), &[(2.0 / std::f64::consts::PI).sqrt()], 1e-6);
}

#[test]
fn random_movements_keep_every_element_in_its_place() {
    for seed in 0..300 {
        let results = [true, false].map(|skipped| {
            let passes = Passes { skipped: [skipped; Pass::ALL.len()], ..Passes::default() };
            run_on(&mut executor_with(Isa::best(), Engine::parallel(1), passes), &[noise(&[4, 1, 6, 2])], |b, x| {
                let mut draws = (0..).map(|at| Key::new(seed).uniform(at));
                let mut below = |bound: usize| (draws.next().unwrap() * bound as f32) as usize;
                let mut y = x[0];
                for _ in 0..7 {
                    let mut sizes = b.sizes(y);
                    let axis = below(b.rank(y));
                    y = match below(5) {
                        0 | 1 => b.apply(Transpose::moving(sizes.len(), axis, below(sizes.len())), &[y])?,
                        2 if axis > 0 => {
                            sizes[axis - 1] *= sizes.remove(axis);
                            b.reshape(y, &sizes)?
                        }
                        3 => {
                            let factor = Some(1 + below(3)).filter(|factor| sizes[axis] % factor == 0).unwrap_or(1);
                            sizes[axis] /= factor;
                            sizes.insert(axis + below(2), factor);
                            b.reshape(y, &sizes)?
                        }
                        _ => {
                            let cut = below(sizes[axis]);
                            let halves = [
                                b.apply(Slice::run(axis, cut, sizes[axis] - cut), &[y])?,
                                b.apply(Slice::run(axis, 0, cut), &[y])?,
                            ];
                            b.apply(Concat { axis }, &halves)?
                        }
                    };
                }
                Ok(vec![y])
            })
        });
        assert_eq!(results[0], results[1], "seed {seed}");
    }
}

#[test]
fn constants_fold_and_gradients_expand() {
    let program = compiled(&[noise(&[2])], |b, x| {
        let two = b.scalar(DType::F64, 2.0);
        let four = b.mul(two, two)?;
        let scaled = b.mul(x[0], four)?;
        let y = b.apply(Unary::Exp, &[scaled])?;
        let loss = b.reduce_all(Reduction::Sum, y)?;
        Ok(b.gradients(loss, x)?[0])
    });
    assert_snapshot!(program);
}

#[test]
fn blocks_print_with_what_they_capture() -> Result<()> {
    let mut b = Builder::new();
    let x = b.feed("x", Type::new(DType::F32, &[Dim::Named("batch")][..]))?;
    let total = b.variable("total", DType::F32, &[])?;
    let limit = b.read("data", "limit", Type::fixed(DType::F32, &[]))?;
    let start = b.load(total)?;
    let body = |b: &mut Builder, state: &[Value]| {
        let sum = b.reduce_all(Reduction::Sum, x)?;
        b.apply_all(Binary::Add, &[state[0], sum])
    };
    let end = b.while_loop(&[start], |b, state| b.apply(Compare::Less, &[state[0], limit]), body)?;
    b.store(total, end[0])?;
    assert_snapshot!(b.finish(&end)?);
    Ok(())
}
