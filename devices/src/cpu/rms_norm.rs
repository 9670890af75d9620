//! RMS norm. Its gradient finds each row's mean square again, which costs less than reading it.

use polyreme_core::ops::{RmsNorm, RmsNormGrad};

use super::columns::Partials;
use super::isa::vectorized;
use super::number::{Float, sum};
use super::{Isa, Offer, Request, fill_chunks, kernel, rows_per_chunk};

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let backward = request.op.downcast::<RmsNormGrad>().map(|op| &op.0);
    let &RmsNorm { epsilon } = backward.or(request.op.downcast())?;
    let sizes = request.input_sizes(0);
    let (&width, rows) = sizes.split_last()?;
    let epsilon = T::from_f64(epsilon);
    match backward {
        Some(_) => gradient(request.isa, rows.iter().product(), width, epsilon),
        None => forward(request.isa, width, epsilon),
    }
}

#[inline(always)]
fn inverse_root<T: Float>(x: &[T], epsilon: T) -> T {
    let mean_square = sum([x, x], |x, _| x * x) / T::from_f64(x.len() as f64);
    T::ONE / (mean_square + epsilon).sqrt()
}

fn forward<T: Float>(isa: Isa, width: usize, epsilon: T) -> Offer {
    kernel(0, move |launch| {
        let [x, scale] = [0, 1].map(|index| launch.input::<T>(index));
        fill_chunks(launch, rows_per_chunk(width) * width, |start, y: &mut [T]| {
            vectorized!(isa, T, {
                for (y, x) in y.chunks_exact_mut(width).zip(x[start..].chunks_exact(width)) {
                    let factor = inverse_root(x, epsilon);
                    for (y, (&x, &scale)) in y.iter_mut().zip(x.iter().zip(scale)) {
                        *y = x * factor * scale;
                    }
                }
            })
        });
    })
}

fn gradient<T: Float>(isa: Isa, rows: usize, width: usize, epsilon: T) -> Offer {
    let band = rows_per_chunk(width).max(16);
    let parts = rows.div_ceil(band);
    let count = T::from_f64(width as f64);
    kernel(parts * width * size_of::<T>(), move |launch| {
        let [g, x, scale] = [0, 1, 2].map(|index| launch.input::<T>(index));
        fill_chunks(launch, band * width, |start, to_x: &mut [T]| {
            // SAFETY: each part has its own row of sums.
            let to_scale = unsafe { launch.scratch::<T>().write(start / band, width) };
            to_scale.fill(T::ZERO);
            vectorized!(isa, T, {
                let rows = g[start..].chunks_exact(width).zip(x[start..].chunks_exact(width));
                for (to_x, (g, x)) in to_x.chunks_exact_mut(width).zip(rows) {
                    let factor = inverse_root(x, epsilon);
                    for (to_scale, (&g, &x)) in to_scale.iter_mut().zip(g.iter().zip(x)) {
                        *to_scale += g * x * factor;
                    }
                    for (to_x, (&g, &scale)) in to_x.iter_mut().zip(g.iter().zip(scale)) {
                        *to_x = g * scale * factor;
                    }
                    let slope = sum([to_x, x], |g, x| g * x) * factor * factor / count;
                    to_x.iter_mut().zip(x).for_each(|(to_x, &x)| *to_x = *to_x - x * slope);
                }
            })
        });
        // SAFETY: the parts have ended, so nothing writes the scratch memory, and nothing else the output.
        unsafe {
            let all = launch.scratch::<T>().read(0, parts * width);
            Partials { all, parts, stride: width }.sum(launch.workers, launch.output(1));
        }
    })
}
