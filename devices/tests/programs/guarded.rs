//! A guarded update steps as a plain one does, and raises its alarm for a gradient that is not finite.

use std::sync::Arc;

use polyreme_core::Array;
use polyreme_core::executor::Executor;
use polyreme_core::ir::{Builder, Operation, Value};
use polyreme_core::ops::{Adam, Guarded, Op, Sgd};
use polyreme_devices::cpu::Isa;

use crate::harness::{eager_threads, executor, gpu_executors, run_on};

const LEN: usize = 70_001;

/// The outputs of an update whose weight and state are ones, and whose gradient is too but for its last element.
fn step(executor: &mut Executor, update: Arc<dyn Op>, states: usize, last: f32, factor: f64) -> Vec<Vec<f64>> {
    let mut gradient = vec![1f32; LEN];
    let mut inputs = vec![Array::new(&[LEN], &gradient).unwrap(); states];
    gradient[LEN - 1] = last;
    inputs.push(Array::new(&[LEN], &gradient).unwrap());
    inputs.push(Array::new(&[3], &[0.1, factor, 1.0]).unwrap());
    let apply =
        |b: &mut Builder, values: &[Value]| Ok(b.add(Operation::Compute(update), values, Vec::new())?.into_vec());
    let outputs = run_on(executor, &inputs, apply).unwrap();
    outputs.iter().map(Array::to_f64s).collect()
}

#[test]
fn only_a_gradient_that_is_not_finite_raises_the_alarm_and_it_reaches_no_weight() {
    let adam = Adam { betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.1, decoupled: true };
    let updates: [(Arc<dyn Op>, usize); 3] = [
        (Arc::new(Sgd { momentum: 0.0, weight_decay: 0.1 }), 1),
        (Arc::new(Sgd { momentum: 0.5, weight_decay: 0.0 }), 2),
        (Arc::new(adam), 3),
    ];
    let mut executors = gpu_executors();
    executors.push(executor(Isa::best(), eager_threads(2)));
    for executor in &mut executors {
        for (update, states) in updates.clone() {
            let guarded: Arc<dyn Op> = Arc::new(Guarded(update.clone()));
            let mut plain = step(executor, update, states, 1e18, 1.0);
            plain.push(vec![0.0]);
            assert!(step(executor, guarded.clone(), states, 1e18, 1.0) == plain);

            for (last, factor) in [(f32::NAN, 1.0), (f32::NEG_INFINITY, 1.0), (1.0, f64::NAN)] {
                let outputs = step(executor, guarded.clone(), states, last, factor);
                assert!(outputs[states][0].is_nan(), "{guarded:?} {last} {factor}");
                assert_eq!(outputs[0][LEN - 1], 1.0);
            }
        }
    }
}
