//! Softmax and cross-entropy. Each row's largest logit is taken off first, so nothing overflows.

use polyreme_core::ir::Type;
use polyreme_core::ops::{CrossEntropy, CrossEntropyGrad, IGNORED_LABEL, Op, Softmax};
use polyreme_core::{Result, bail};

use super::isa::{Fma, vectorized};
use super::number::{Float, fold, sum};
use super::{MOST_ROWS, Offer, Request, fallible, fill_chunks, kernel, rows_in_cache, rows_per_chunk};

/// The gradient of a softmax's input, from that of its output and the output.
#[derive(Debug)]
pub(super) struct SoftmaxGrad;

impl Op for SoftmaxGrad {
    fn name(&self) -> &str {
        "softmax_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        4 * inputs[0].elements() as u64
    }
}

/// A NaN is passed over here; it reaches the result through the sum.
#[inline(always)]
pub(super) fn largest<T: Float>(row: &[T]) -> T {
    fold([row, row], T::LOWEST, |x, _| x, |a, b| if b > a { b } else { a })
}

/// Writes the exponentials of `x` less `top`, and gives their sum.
#[inline(always)]
fn exponentials<T: Float>(x: &[T], y: &mut [T], top: T, fma: Fma) -> T {
    for (y, &x) in y.iter_mut().zip(x) {
        *y = (x - top).quick_exp(fma);
    }
    sum([y, y], |y, _| y)
}

pub(super) fn check(labels: &[i64], classes: usize) -> Result<()> {
    let wrong = |label: &i64| *label != IGNORED_LABEL && !(0..classes as i64).contains(label);
    let Some(at) = labels.iter().position(wrong) else { return Ok(()) };
    let label = labels[at];
    bail!(
        Data,
        "label {label} (element {at} of the batch) is out of range: there are {classes} classes, counted from 0"
    )
}

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let isa = request.isa;
    let classes = *request.input_sizes(0).last()?;
    let band = rows_per_chunk(4 * classes);
    if let Some(&Softmax { log }) = request.op.downcast() {
        return kernel(0, move |launch| {
            fill_chunks(launch, band * classes, |start, y: &mut [T]| {
                vectorized!(isa, T, |fma| {
                    // A few rows go through each pass together, so that one row's wait for its sum is the next one's work.
                    let group = rows_in_cache(classes) * classes;
                    for (y, x) in y.chunks_mut(group).zip(launch.input::<T>(0)[start..].chunks(group)) {
                        let [mut tops, mut totals] = [[T::ZERO; MOST_ROWS]; 2];
                        for (top, x) in tops.iter_mut().zip(x.chunks_exact(classes)) {
                            *top = largest(x);
                        }
                        for ((y, x), &top) in y.chunks_exact_mut(classes).zip(x.chunks_exact(classes)).zip(&tops) {
                            y.iter_mut().zip(x).for_each(|(y, &x)| *y = x - top);
                        }
                        for y in &mut *y {
                            *y = y.quick_exp(fma);
                        }
                        for (total, y) in totals.iter_mut().zip(y.chunks_exact(classes)) {
                            *total = sum([y, y], |y, _| y);
                        }
                        for (row, (y, x)) in y.chunks_exact_mut(classes).zip(x.chunks_exact(classes)).enumerate() {
                            if log {
                                let top = tops[row];
                                let shift = totals[row].ln();
                                y.iter_mut().zip(x).for_each(|(y, &x)| *y = x - top - shift);
                            } else {
                                let factor = T::ONE / totals[row];
                                y.iter_mut().for_each(|y| *y = *y * factor);
                            }
                        }
                    }
                })
            });
        });
    }
    if let Some(SoftmaxGrad) = request.op.downcast() {
        return kernel(0, move |launch| {
            fill_chunks(launch, rows_per_chunk(classes) * classes, |start, to_x: &mut [T]| {
                let [g, y] = [0, 1].map(|index| launch.input::<T>(index)[start..].chunks_exact(classes));
                vectorized!(isa, T, {
                    for (to_x, (g, y)) in to_x.chunks_exact_mut(classes).zip(g.zip(y)) {
                        let total = sum([g, y], |g, y| g * y);
                        to_x.iter_mut().zip(g.iter().zip(y)).for_each(|(to_x, (&g, &y))| *to_x = g * y - y * total);
                    }
                })
            });
        });
    }
    if let Some(CrossEntropy) = request.op.downcast() {
        return fallible(0, move |launch| {
            let logits = launch.input::<T>(0);
            let labels = launch.input::<i64>(1);
            check(labels, classes)?;
            fill_chunks(launch, band, |start, losses: &mut [T]| {
                vectorized!(isa, T, |fma| {
                    let mut tile = [T::ZERO; 512];
                    for (row, loss) in (start..).zip(losses) {
                        *loss = T::ZERO;
                        if let Ok(label) = usize::try_from(labels[row]) {
                            let x = &logits[row * classes..][..classes];
                            let top = largest(x);
                            let mut total = T::ZERO;
                            for part in x.chunks(tile.len()) {
                                total += exponentials(part, &mut tile[..part.len()], top, fma);
                            }
                            *loss = total.ln() - (x[label] - top);
                        }
                    }
                })
            });
            Ok(())
        });
    }
    let CrossEntropyGrad = request.op.downcast()?;
    fallible(0, move |launch| {
        let logits = launch.input::<T>(0);
        let labels = launch.input::<i64>(1);
        let gradients = launch.input::<T>(2);
        check(labels, classes)?;
        fill_chunks(launch, band * classes, |start, y: &mut [T]| {
            vectorized!(isa, T, |fma| {
                for (row, y) in (start / classes..).zip(y.chunks_exact_mut(classes)) {
                    let Ok(label) = usize::try_from(labels[row]) else {
                        y.fill(T::ZERO);
                        continue;
                    };
                    let x = &logits[row * classes..][..classes];
                    let factor = gradients[row] / exponentials(x, y, largest(x), fma);
                    y.iter_mut().for_each(|y| *y = *y * factor);
                    y[label] = y[label] - gradients[row];
                }
            })
        });
        Ok(())
    })
}
