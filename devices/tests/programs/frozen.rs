//! Products with a frozen weight that is packed once, against the sequential engine, which packs nothing beforehand.

use polyreme_core::executor::Engine;
use polyreme_core::ir::{Builder, StoredAs, Type};
use polyreme_core::ops::{MatMul, Reduction, Unary};
use polyreme_core::random::Key;
use polyreme_core::{Array, DType, Result, Scope};
use polyreme_devices::cpu::Isa;

use crate::harness::{eager_threads, executor};

/// Multiples of 1/64, which both narrow types hold.
fn coarse(seed: u64, shape: [usize; 2]) -> Array {
    let numbers = (0..(shape[0] * shape[1]) as u64).map(|at| Key::new(seed).below(at, 33) as f32 / 64.0 - 0.25);
    Array::new(&shape, &Vec::from_iter(numbers)).unwrap()
}

/// Numbers whose sums round, so that their order shows.
fn fine(seed: u64, shape: [usize; 2]) -> Array {
    let numbers = (0..(shape[0] * shape[1]) as u64).map(|at| Key::new(seed).uniform(at) - 0.5);
    Array::new(&shape, &Vec::from_iter(numbers)).unwrap()
}

/// The product and its left operand's gradient, for each of the `weights` in turn.
fn multiply(
    isa: Isa,
    engine: Engine,
    stored_as: StoredAs,
    op: MatMul,
    x: &Array,
    weights: &[Array],
) -> Result<Vec<Array>> {
    let mut b = Builder::new();
    let variable = b.variable("w", DType::F32, weights[0].shape())?;
    b.freeze(variable, stored_as);
    let left = b.feed("x", Type::fixed(DType::F32, x.shape()))?;
    let right = b.load(variable)?;
    let product = b.apply(op, &[left, right])?;
    let bent = b.apply(Unary::Tanh, &[product])?;
    let total = b.reduce_all(Reduction::Sum, bent)?;
    let fetch = [product, b.gradients(total, &[left])?[0]];
    let program = b.finish(&fetch)?;
    let mut executor = executor(isa, engine);
    let mut scope = Scope::new();
    let mut results = Vec::new();
    for weight in weights {
        scope.variables.set("w", weight.clone());
        results.extend_from_slice(executor.run(&program, &mut scope, &[("x", x)], &fetch)?.values()?);
    }
    Ok(results)
}

#[test]
fn panels_give_the_same_bits_in_both_directions_and_follow_a_weight_that_is_set() -> Result<()> {
    for isa in Isa::available() {
        for [rows, depth, columns] in
            [[1, 64, 64], [1, 2301, 203], [1, 300, 1250], [13, 5, 901], [30, 1301, 7], [130, 523, 275]]
        {
            for transpose_right in [false, true] {
                let op = MatMul { transpose_left: false, transpose_right };
                let x = fine(0, [rows, depth]);
                let weights =
                    [1, 2].map(|seed| coarse(seed, if transpose_right { [columns, depth] } else { [depth, columns] }));
                let expected = multiply(isa, Engine::Sequential, StoredAs::Computed, op, &x, &weights)?;
                for stored_as in [StoredAs::Computed, StoredAs::Bf16, StoredAs::F16] {
                    let packed = multiply(isa, eager_threads(2), stored_as, op, &x, &weights)?;
                    assert!(packed == expected, "{isa} {stored_as:?} {op:?} {rows} {depth} {columns}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_weight_with_more_bits_than_its_file_is_refused() {
    let fine = Array::new(&[64, 64], &[0.1f32; 4096]).unwrap();
    let x = coarse(0, [1, 64]);
    let error = multiply(Isa::best(), eager_threads(1), StoredAs::F16, MatMul::default(), &x, &[fine]).unwrap_err();
    assert!(error.to_string().contains("more bits than the model's file"), "{error}");
}
