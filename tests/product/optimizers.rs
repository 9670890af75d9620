//! Each optimizer against its formula in plain `f64`, on a loss whose gradient is known.

use std::f64::consts::PI;

use polyreme::optim::{Optimizer, Schedule};
use polyreme::{Array, Executor, Graph, Init, Layout, Result};

use crate::sandbox::assert_close;

const START: [f64; 3] = [1.5, -2.0, 0.25];
const STEPS: u64 = 8;

/// Minimises the sum of the fourth powers of two weights, and checks each step against `update`, which gets the
/// number of the step and the gradient.
fn check(optimizer: Optimizer, mut update: impl FnMut(i32, &mut [f64; 3], [f64; 3])) -> Result<()> {
    let graph = Graph::new();
    let weight =
        |name, first: &[f64]| graph.parameter(name, &[first.len()], Init::Array(Array::new(&[first.len()], first)?));
    let loss = (weight("a", &START[..2])?.pow(4)?.sum_all()? + weight("b", &START[2..])?.pow(4)?.sum_all()?)?;
    weight("unused", &[7.0])?;
    optimizer.steps(STEPS).minimize(&loss)?;
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new())?;
    let mut expected = START;
    let mut scope = executor.start(&program)?;
    for step in 1..=STEPS as i32 {
        let before = executor.run(&program, &mut scope, &[], &[&loss])?.values()?[0].item()?;
        assert_close(&[before], &[expected.iter().map(|w| w.powi(4)).sum()], 1e-12);
        let gradient = expected.map(|w| 4.0 * w.powi(3));
        update(step, &mut expected, gradient);
        assert_close(&["a", "b"].map(|name| scope.get(name).unwrap().to_f64s()).concat(), &expected, 1e-12);
    }
    assert_eq!(scope.get("unused").unwrap().item()?, 7.0, "as in PyTorch, a weight with no gradient does not decay");
    Ok(())
}

#[test]
fn sgd_with_momentum_and_decay() -> Result<()> {
    let mut velocity = [0.0; 3];
    check(Optimizer::sgd(0.01).momentum(0.9).weight_decay(0.1), |_, w, g| {
        for i in 0..3 {
            velocity[i] = 0.9 * velocity[i] + g[i] + 0.1 * w[i];
            w[i] -= 0.01 * velocity[i];
        }
    })
}

#[test]
fn adam_and_adamw() -> Result<()> {
    for (optimizer, coupled, decoupled) in [(Optimizer::adam(0.1), 0.2, 0.0), (Optimizer::adamw(0.1), 0.0, 0.2)] {
        let mut m = [0.0; 3];
        let mut v = [0.0; 3];
        check(optimizer.weight_decay(0.2), |step, w, g| {
            for i in 0..3 {
                let g = g[i] + coupled * w[i];
                m[i] = 0.9 * m[i] + 0.1 * g;
                v[i] = 0.999 * v[i] + 0.001 * g * g;
                let m = m[i] / (1.0 - 0.9f64.powi(step));
                let v = v[i] / (1.0 - 0.999f64.powi(step));
                w[i] -= 0.1 * (decoupled * w[i] + m / (v.sqrt() + 1e-8));
            }
        })?;
    }
    Ok(())
}

#[test]
fn clipping_takes_the_norm_of_all_weights_together() -> Result<()> {
    let mut clipped = Vec::new();
    check(Optimizer::sgd(0.03).clip_norm(10.0), |_, w, g| {
        let scale = (10.0 / (g.iter().map(|g| g * g).sum::<f64>().sqrt() + 1e-6)).min(1.0);
        clipped.push(scale < 1.0);
        (0..3).for_each(|i| w[i] -= 0.03 * scale * g[i]);
    })?;
    assert!(clipped.contains(&true) && clipped.contains(&false));
    Ok(())
}

#[test]
fn schedules_follow_their_warm_up() -> Result<()> {
    let cosine = |sixths: f64| (1.0 + (PI * sixths / 6.0).cos()) / 2.0;
    for (schedule, warmup, factors) in [
        (Schedule::Constant, 4, [0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0, 1.0]),
        (Schedule::Linear, 0, [8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0].map(|eighths| eighths / 8.0)),
        (Schedule::Cosine, 2, [0.5, 1.0, 1.0, cosine(1.0), cosine(2.0), cosine(3.0), cosine(4.0), cosine(5.0)]),
    ] {
        check(Optimizer::sgd(0.01).schedule(schedule).warmup(warmup), |step, w, g| {
            (0..3).for_each(|i| w[i] -= 0.01 * factors[step as usize - 1] * g[i]);
        })?;
    }
    Ok(())
}
