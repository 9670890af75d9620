//! Softmax and cross-entropy. Each row's largest logit is taken off first, so nothing overflows.

use polyreme_core::ops::{CrossEntropy, CrossEntropyGrad, IGNORED_LABEL, Softmax};
use polyreme_core::{Result, bail};

use super::isa::vectorized;
use super::number::{Float, fold, sum};
use super::{Offer, Request, fallible, fill_chunks, kernel, rows_per_chunk};

/// A NaN is passed over here; it reaches the result through the sum.
#[inline(always)]
fn largest<T: Float>(row: &[T]) -> T {
    fold([row, row], T::LOWEST, |x, _| x, |a, b| if b > a { b } else { a })
}

/// Writes the exponentials of `x` less `top`, and gives their sum.
#[inline(always)]
fn exponentials<T: Float>(x: &[T], y: &mut [T], top: T) -> T {
    for (y, &x) in y.iter_mut().zip(x) {
        *y = (x - top).exp();
    }
    sum([y, y], |y, _| y)
}

fn check(labels: &[i64], classes: usize) -> Result<()> {
    let wrong = |label: &i64| *label != IGNORED_LABEL && !(0..classes as i64).contains(label);
    let Some(at) = labels.iter().position(wrong) else { return Ok(()) };
    let label = labels[at];
    bail!(
        Data,
        "label {label} (element {at} of the batch) is out of range: there are {classes} classes, counted from 0"
    )
}

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let (isa, classes) = (request.isa, *request.input_sizes(0).last()?);
    let band = rows_per_chunk(4 * classes);
    if let Some(&Softmax { log }) = request.op.downcast() {
        return kernel(0, move |launch| {
            fill_chunks(launch, band * classes, |start, y: &mut [T]| {
                vectorized!(isa, T, {
                    for (y, x) in y.chunks_exact_mut(classes).zip(launch.input::<T>(0)[start..].chunks_exact(classes)) {
                        let top = largest(x);
                        let total = exponentials(x, y, top);
                        if log {
                            let shift = total.ln();
                            y.iter_mut().zip(x).for_each(|(y, &x)| *y = x - top - shift);
                        } else {
                            let factor = T::ONE / total;
                            y.iter_mut().for_each(|y| *y = *y * factor);
                        }
                    }
                })
            });
        });
    }
    if let Some(CrossEntropy) = request.op.downcast() {
        return fallible(0, move |launch| {
            let (logits, labels) = (launch.input::<T>(0), launch.input::<i64>(1));
            check(labels, classes)?;
            fill_chunks(launch, band, |start, losses: &mut [T]| {
                vectorized!(isa, T, {
                    let mut tile = [T::ZERO; 512];
                    for (row, loss) in (start..).zip(losses) {
                        *loss = T::ZERO;
                        if let Ok(label) = usize::try_from(labels[row]) {
                            let x = &logits[row * classes..][..classes];
                            let (top, mut total) = (largest(x), T::ZERO);
                            for part in x.chunks(tile.len()) {
                                total += exponentials(part, &mut tile[..part.len()], top);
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
        let (logits, labels, gradients) = (launch.input::<T>(0), launch.input::<i64>(1), launch.input::<T>(2));
        check(labels, classes)?;
        fill_chunks(launch, band * classes, |start, y: &mut [T]| {
            vectorized!(isa, T, {
                for (row, y) in (start / classes..).zip(y.chunks_exact_mut(classes)) {
                    let Ok(label) = usize::try_from(labels[row]) else {
                        y.fill(T::ZERO);
                        continue;
                    };
                    let x = &logits[row * classes..][..classes];
                    let factor = gradients[row] / exponentials(x, y, largest(x));
                    y.iter_mut().for_each(|y| *y = *y * factor);
                    y[label] = y[label] - gradients[row];
                }
            })
        });
        Ok(())
    })
}
