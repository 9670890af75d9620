//! Wrong programs and wrong feeds get an error that names the op and the values.

use insta::assert_snapshot;
use polyreme_core::executor::Engine;
use polyreme_core::ir::{Builder, Dim, Shape, Type, Value};
use polyreme_core::ops::*;
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::Isa;

use crate::harness::{eager_threads, executor, run};

fn floats(shape: &[usize]) -> Array {
    Array::zeros(DType::F32, shape).unwrap()
}

fn refusal(op: impl Op + Clone, inputs: &[Array]) -> String {
    run(inputs, |b, x| b.apply(op.clone(), x)).unwrap_err().to_string()
}

#[test]
fn wrong_operands() {
    let labels = |labels: &[i64]| Array::new(&[labels.len()], labels).unwrap();
    let conv = || Conv { window: Window::uniform(2, 3, 1, 0), groups: 1 };
    let refusals = [
        refusal(MatMul::default(), &[floats(&[64, 784]), floats(&[512, 10])]),
        refusal(Binary::Add, &[floats(&[2, 3]), floats(&[4])]),
        refusal(Binary::Add, &[floats(&[2]), labels(&[1, 2])]),
        refusal(Unary::Exp, &[labels(&[1])]),
        refusal(Reshape { shape: Shape::fixed(&[4, 2]) }, &[floats(&[2, 3])]),
        refusal(Broadcast { shape: Shape::fixed(&[1 << 40, 1 << 40]) }, &[floats(&[])]),
        refusal(Transpose { axes: vec![0, 0] }, &[floats(&[2, 3])]),
        refusal(Slice::run(0, 1, 2), &[floats(&[2])]),
        refusal(conv(), &[floats(&[1, 5, 5, 2]), floats(&[4, 3, 3, 3])]),
        refusal(conv(), &[floats(&[1, 2, 5, 3]), floats(&[4, 3, 3, 3])]),
        refusal(CrossEntropy, &[floats(&[2, 10]), labels(&[3, 10])]),
        refusal(CrossEntropy, &[floats(&[2, 10]), labels(&[3])]),
        refusal(Gather { axis: 0, from_end: false }, &[floats(&[4, 2]), labels(&[0, -1])]),
    ];
    assert_snapshot!(refusals.join("\n"));
}

#[test]
fn wrong_feeds() -> Result<()> {
    let mut b = Builder::new();
    let ty = Type::new(DType::F32, &[Dim::Named("batch"), Dim::Unknown][..]);
    let x = b.feed("x", ty.clone())?;
    let y = b.feed("y", ty)?;
    let weights = b.variable("weights", DType::F32, &[3, 1])?;
    let sum = b.apply(Binary::Add, &[x, y])?;
    let weights = b.load(weights)?;
    let fetch = [b.apply(MatMul::default(), &[sum, weights])?];
    let program = b.finish(&fetch)?;
    let refusal = |feeds: &[(&str, &Array)]| {
        executor(Isa::best(), Engine::parallel(1))
            .run(&program, &mut Scope::new(), feeds, &fetch)
            .unwrap_err()
            .to_string()
    };
    let good = floats(&[2, 3]);
    let tall = floats(&[5, 3]);
    let wide = floats(&[2, 4]);
    let bytes = Array::zeros(DType::U8, &[2, 3])?;
    let refusals = [
        refusal(&[("x", &good), ("z", &good)]),
        refusal(&[("x", &good), ("x", &good)]),
        refusal(&[("x", &good)]),
        refusal(&[("x", &good), ("y", &bytes)]),
        refusal(&[("x", &good), ("y", &tall)]),
        refusal(&[("x", &wide), ("y", &wide)]),
        refusal(&[("x", &good), ("y", &good)]),
        refusal(&[("x", &good), ("y", &good), ("weights", &good)]),
    ];
    assert_snapshot!(refusals.join("\n"));
    Ok(())
}

#[test]
fn an_executor_runs_again_after_a_kernel_has_failed() -> Result<()> {
    let mut b = Builder::new();
    let logits = b.feed("logits", Type::fixed(DType::F32, &[1, 1]))?;
    let labels = b.feed("labels", Type::fixed(DType::I64, &[1]))?;
    let fetch = [b.apply(CrossEntropy, &[logits, labels])?, b.apply(Unary::Exp, &[logits])?];
    let program = b.finish(&fetch)?;
    let mut executor = executor(Isa::best(), eager_threads(3));
    for label in [1i64, 0].repeat(50) {
        let feeds = [("logits", &floats(&[1, 1])), ("labels", &Array::new(&[1], &[label])?)];
        assert_eq!(executor.run(&program, &mut Scope::new(), &feeds, &fetch).is_ok(), label == 0);
    }
    Ok(())
}

#[test]
fn nesting_is_bounded() {
    fn nest(b: &mut Builder, predicate: Value) -> Result<Vec<Value>> {
        b.cond(predicate, |b| nest(b, predicate), |_| Ok(Vec::new()))
    }
    let mut b = Builder::new();
    let predicate = b.scalar(DType::Bool, 1.0);
    assert_snapshot!(nest(&mut b, predicate).unwrap_err(), @"blocks may nest at most 64 deep");
}
