//! Optimizer steps, each in one pass over the weight, its state and its gradient.

mod rows;

use std::sync::atomic::{AtomicBool, Ordering};

use polyreme_core::Result;
use polyreme_core::device::Launch;
use polyreme_core::ops::{Adam, BLOCK, BlockSquares, Guarded, Sgd};
pub(super) use rows::absorb_sums;
use rows::{RowUpdate, Rows};

use super::isa::vectorized;
use super::number::{Float, sum};
use super::{CHUNK, Isa, Offer, Request, fallible, fill_chunks, kernel};

/// The state of a weight that gets no gradient decays through the subnormal numbers, which are slow to compute with.
#[inline(always)]
fn flush<T: Float>(x: T) -> T {
    if x.magnitude() < T::TINY { T::ZERO } else { x }
}

/// What all optimizers' kernels have in common.
#[derive(Clone, Copy)]
struct Pass {
    isa: Isa,
    is_guarded: bool,
    /// Unless the gradient is given whole.
    rows: Option<Rows>,
    /// Whether a gradient of zero changes nothing.
    is_idle_at_zero: bool,
}

/// Runs `step` on each chunk of the `N` outputs, which then hold the matching inputs, and on that of the gradient.
/// A guarded update leaves out the chunks that would not be finite.
#[inline(always)]
fn update<T: Float, const N: usize>(
    pass: Pass,
    launch: &Launch,
    step: impl Fn([&mut [T]; N], &[T]) + Sync,
) -> Result<()> {
    let Pass { isa, is_guarded, .. } = pass;
    let has_bad_factor = launch.input::<f64>(N + 1)[1].is_nan();
    let is_alarmed = AtomicBool::new(has_bad_factor);
    let of_chunk = |start: usize, gradient: &[T]| {
        let len = gradient.len();
        let state = std::array::from_fn(|index| {
            let old = launch.shared_input::<T>(index);
            let new = launch.output::<T>(index);
            // SAFETY: the chunks are disjoint, and an output is either its own input or apart from all of them.
            unsafe {
                if old.as_ptr() != new.as_ptr() {
                    new.write(start, len).copy_from_slice(old.read(start, len));
                }
                new.write(start, len)
            }
        });
        vectorized!(isa, T, {
            // Only a finite number times zero is zero.
            if is_guarded && (has_bad_factor || sum([gradient; 2], |g, _| g * T::ZERO) != T::ZERO) {
                is_alarmed.store(true, Ordering::Relaxed);
            } else {
                step(state, gradient);
            }
        });
    };
    if let Some(rows) = pass.rows {
        let is_in_place = launch.shared_input::<T>(0).as_ptr() == launch.output(0).as_ptr();
        rows.each_piece(launch, pass.is_idle_at_zero && is_in_place, of_chunk)?;
    } else {
        let gradient = launch.input::<T>(N);
        launch.workers.each(gradient.len().div_ceil(CHUNK), |chunk| {
            of_chunk(chunk * CHUNK, &gradient[chunk * CHUNK..gradient.len().min((chunk + 1) * CHUNK)]);
        });
    }
    if is_guarded {
        let alarm = T::from_f64(if is_alarmed.into_inner() { f64::NAN } else { 0.0 });
        // SAFETY: the workers are done, and the alarm overlaps no other operand.
        unsafe { launch.output::<T>(N).write(0, 1)[0] = alarm };
    }
    Ok(())
}

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let isa = request.isa;
    if request.op.downcast::<BlockSquares>().is_some() {
        return kernel(0, move |launch| {
            fill_chunks(launch, CHUNK / BLOCK, |start, sums: &mut [T]| {
                let blocks = launch.input::<T>(0)[start * BLOCK..].chunks(BLOCK);
                vectorized!(isa, T, {
                    for (total, block) in sums.iter_mut().zip(blocks) {
                        *total = sum([block; 2], |x, _| x * x);
                    }
                })
            });
        });
    }
    let by_rows = request.op.downcast::<RowUpdate>();
    let op = by_rows.map_or(request.op, |by_rows| &*by_rows.update);
    let rows = by_rows.map(|by_rows| Rows::new(request, by_rows));
    let scratch = rows.map_or(0, Rows::scratch);
    let pass = Pass { isa, is_guarded: op.downcast::<Guarded>().is_some(), rows, is_idle_at_zero: false };
    let op = Guarded::update(op);
    if let Some(&Sgd { momentum, weight_decay }) = op.downcast() {
        let stateless = momentum == 0.0;
        let pass = Pass { is_idle_at_zero: stateless && weight_decay == 0.0, ..pass };
        let [momentum, decay] = [momentum, weight_decay].map(T::from_f64);
        return fallible(scratch, move |launch| {
            let settings = launch.input::<f64>(if stateless { 2 } else { 3 });
            let rate = T::from_f64(settings[0]);
            let scale = T::from_f64(settings[1]);
            if stateless {
                return update(
                    pass,
                    launch,
                    #[inline(always)]
                    move |[weights]: [&mut [T]; 1], gradient| {
                        weights.iter_mut().zip(gradient).for_each(|(w, &g)| *w = *w - rate * (g * scale + decay * *w));
                    },
                );
            }
            update(
                pass,
                launch,
                #[inline(always)]
                move |[weights, velocities]: [&mut [T]; 2], gradient| {
                    for ((w, velocity), &g) in weights.iter_mut().zip(velocities).zip(gradient) {
                        *velocity = flush(momentum * *velocity + (g * scale + decay * *w));
                        *w = *w - rate * *velocity;
                    }
                },
            )
        });
    }
    let &Adam { betas, epsilon, weight_decay, decoupled } = op.downcast()?;
    fallible(scratch, move |launch| {
        let &[rate, scale, step] = launch.input::<f64>(4) else { unreachable!("the shape rule asks for three") };
        let corrections = betas.map(|beta| 1.0 - libm::pow(beta, step));
        let (shrink, decay) = if decoupled { (1.0 - rate * weight_decay, 0.0) } else { (1.0, weight_decay) };
        let [stride, unbias, epsilon, scale, shrink, decay] =
            [rate / corrections[0], 1.0 / corrections[1].sqrt(), epsilon, scale, shrink, decay].map(T::from_f64);
        let kept = betas.map(T::from_f64);
        let added = betas.map(|beta| T::from_f64(1.0 - beta));
        update(
            pass,
            launch,
            #[inline(always)]
            move |[weights, means, squares]: [&mut [T]; 3], gradient| {
                for ((w, &g), (mean, square)) in weights.iter_mut().zip(gradient).zip(means.iter_mut().zip(squares)) {
                    let g = g * scale + decay * *w;
                    *mean = flush(kept[0] * *mean + added[0] * g);
                    *square = flush(kept[1] * *square + added[1] * g * g);
                    *w = *w * shrink - stride * *mean / (square.sqrt() * unbias + epsilon);
                }
            },
        )
    })
}
