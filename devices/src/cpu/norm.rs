//! Layer norm. The variance is taken about the mean, in a pass of its own, so a large mean costs no accuracy.

use polyreme_core::ops::{LayerNorm, LayerNormGrad};

use super::columns::Partials;
use super::isa::vectorized;
use super::number::{Float, sum};
use super::{Isa, Offer, Request, fill_chunks, kernel, rows_in_cache, rows_per_chunk};

#[derive(Clone, Copy)]
struct Layout<T> {
    isa: Isa,
    rows: usize,
    width: usize,
    epsilon: T,
}

impl<T: Float> Layout<T> {
    #[inline(always)]
    fn inverse_deviation(&self, variance: T) -> T {
        T::ONE / (variance + self.epsilon).sqrt()
    }
}

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let backward = request.op.downcast::<LayerNormGrad>().map(|op| &op.0);
    let &LayerNorm { epsilon } = backward.or(request.op.downcast())?;
    let sizes = request.input_sizes(0);
    let (&width, rows) = sizes.split_last()?;
    let layout = Layout { isa: request.isa, rows: rows.iter().product(), width, epsilon: T::from_f64(epsilon) };
    if backward.is_some() { layer_norm_grad(layout) } else { layer_norm(layout) }
}

fn layer_norm<T: Float>(layout: Layout<T>) -> Offer {
    let Layout { isa, rows, width, .. } = layout;
    let band = rows_per_chunk(width);
    let group = rows_in_cache(width);
    let count = T::from_f64(width as f64);
    kernel(0, move |launch| {
        let [x, scale, shift] = [0, 1, 2].map(|index| launch.input::<T>(index));
        launch.workers.each(rows.div_ceil(band), |part| {
            let first = part * band;
            let len = band.min(rows - part * band);
            // SAFETY: each part has its own rows of the three outputs.
            let own =
                |index: usize, width: usize| unsafe { launch.output::<T>(index).write(first * width, len * width) };
            let y = own(0, width);
            let means = own(1, 1);
            let variances = own(2, 1);
            vectorized!(isa, T, {
                // A few rows go through each pass together, so that one row's wait for its sum is the next one's work.
                for top in (0..len).step_by(group) {
                    let rows = top..len.min(top + group);
                    let x = |row: usize| &x[(first + row) * width..][..width];
                    for row in rows.clone() {
                        means[row] = sum([x(row); 2], |x, _| x) / count;
                    }
                    for row in rows.clone() {
                        let mean = means[row];
                        variances[row] = sum([x(row); 2], |x, _| (x - mean) * (x - mean)) / count;
                    }
                    for row in rows {
                        let mean = means[row];
                        let factor = layout.inverse_deviation(variances[row]);
                        for ((y, &x), (&scale, &shift)) in
                            y[row * width..].iter_mut().zip(x(row)).zip(scale.iter().zip(shift))
                        {
                            *y = (x - mean) * factor * scale + shift;
                        }
                    }
                }
            })
        });
    })
}

fn layer_norm_grad<T: Float>(layout: Layout<T>) -> Offer {
    let Layout { isa, rows, width, .. } = layout;
    let band = rows_per_chunk(width).max(16);
    let count = T::from_f64(width as f64);
    let parts = rows.div_ceil(band);
    kernel(parts * 2 * width * size_of::<T>(), move |launch| {
        let [g, x, scale, means, variances] = [0, 1, 2, 3, 4].map(|index| launch.input::<T>(index));
        fill_chunks(launch, band * width, |start, to_x: &mut [T]| {
            // SAFETY: each part has its own two rows of sums.
            let sums = unsafe { launch.scratch::<T>().write(start / band * 2, 2 * width) };
            sums.fill(T::ZERO);
            let (to_scale, to_shift) = sums.split_at_mut(width);
            vectorized!(isa, T, {
                for (row, to_x) in (start / width..).zip(to_x.chunks_exact_mut(width)) {
                    let g = &g[row * width..][..width];
                    let x = &x[row * width..][..width];
                    let mean = means[row];
                    let factor = layout.inverse_deviation(variances[row]);
                    for ((to_scale, to_shift), (&g, &x)) in to_scale.iter_mut().zip(&mut *to_shift).zip(g.iter().zip(x))
                    {
                        *to_scale += g * (x - mean) * factor;
                        *to_shift += g;
                    }
                    to_x.iter_mut()
                        .zip(g.iter().zip(scale))
                        .for_each(|(to_x, (&g, &scale))| *to_x = g * scale * factor);
                    let offset = sum([to_x, to_x], |g, _| g) / count;
                    let slope = sum([to_x, x], |g, x| g * (x - mean)) * factor * factor / count;
                    to_x.iter_mut().zip(x).for_each(|(to_x, &x)| *to_x = *to_x - offset - (x - mean) * slope);
                }
            })
        });
        for which in 0..2 {
            // SAFETY: the parts have ended, so nothing writes the scratch memory, and nothing else the outputs.
            unsafe {
                let all = launch.scratch::<T>().read(0, parts * 2 * width).get(which * width..).unwrap_or_default();
                Partials { all, parts, stride: 2 * width }.sum(launch.workers, launch.output(1 + which));
            }
        }
    })
}
