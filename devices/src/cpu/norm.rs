//! Layer and batch norm. The variance is taken about the mean, in a pass of its own, so a large mean costs no accuracy.

use std::marker::PhantomData;
use std::ops::Range;

use polyreme_core::device::Launch;
use polyreme_core::ops::{Norm, NormGrad, Population};

use super::columns::Columns;
use super::isa::vectorized;
use super::number::{Float, sum};
use super::{Isa, Offer, Request, fill_chunks, kernel, rows_per_chunk};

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
    let backward = request.op.downcast::<NormGrad>().map(|op| &op.norm);
    let &Norm { over, epsilon } = backward.or(request.op.downcast())?;
    let sizes = request.input_sizes(0);
    let (&width, rows) = sizes.split_last()?;
    let layout = Layout { isa: request.isa, rows: rows.iter().product(), width, epsilon: T::from_f64(epsilon) };
    match (over, backward.is_some()) {
        (Population::Row, false) => layer_norm(layout),
        (Population::Row, true) => layer_norm_grad(layout),
        (Population::Column, false) => batch_norm(layout),
        (Population::Column, true) => batch_norm_grad(layout),
    }
}

fn layer_norm<T: Float>(layout: Layout<T>) -> Offer {
    let Layout { isa, rows, width, .. } = layout;
    let (band, count) = (rows_per_chunk(width), T::from_f64(width as f64));
    kernel(0, move |launch| {
        let [x, scale, shift] = [0, 1, 2].map(|index| launch.input::<T>(index));
        launch.workers.each(rows.div_ceil(band), |part| {
            let (first, len) = (part * band, band.min(rows - part * band));
            // SAFETY: each part has its own rows of the three outputs.
            let own =
                |index: usize, width: usize| unsafe { launch.output::<T>(index).write(first * width, len * width) };
            let (y, means, variances) = (own(0, width), own(1, 1), own(2, 1));
            vectorized!(isa, T, {
                for row in 0..len {
                    let (x, y) = (&x[(first + row) * width..][..width], &mut y[row * width..][..width]);
                    let mean = sum([x, x], |x, _| x) / count;
                    let variance = sum([x, x], |x, _| (x - mean) * (x - mean)) / count;
                    let factor = layout.inverse_deviation(variance);
                    for ((y, &x), (&scale, &shift)) in y.iter_mut().zip(x).zip(scale.iter().zip(shift)) {
                        *y = (x - mean) * factor * scale + shift;
                    }
                    (means[row], variances[row]) = (mean, variance);
                }
            })
        });
    })
}

fn layer_norm_grad<T: Float>(layout: Layout<T>) -> Offer {
    let Layout { isa, rows, width, .. } = layout;
    let (band, count) = (rows_per_chunk(width).max(16), T::from_f64(width as f64));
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
                    let (g, x) = (&g[row * width..][..width], &x[row * width..][..width]);
                    let (mean, factor) = (means[row], layout.inverse_deviation(variances[row]));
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
            // SAFETY: the parts have ended, so this thread alone has the scratch memory and the outputs.
            let (sums, total) = unsafe {
                (launch.scratch::<T>().read(0, parts * 2 * width), launch.output::<T>(1 + which).write(0, width))
            };
            total.fill(T::ZERO);
            for part in sums.chunks_exact(width).skip(which).step_by(2) {
                total.iter_mut().zip(part).for_each(|(total, &part)| *total += part);
            }
        }
    })
}

/// The scratch memory of batch norm: lines of values for each column, and then the partial sums.
struct Lines<'a, 'l, T> {
    launch: &'a Launch<'l>,
    columns: Columns,
    used: usize,
    element: PhantomData<T>,
}

const LINES: usize = 4;

impl<'a, 'l, T: Float> Lines<'a, 'l, T> {
    fn bytes(columns: Columns) -> usize {
        (LINES + columns.parts) * columns.line * size_of::<T>()
    }

    fn new(launch: &'a Launch<'l>, columns: Columns) -> Self {
        Self { launch, columns, used: 0, element: PhantomData }
    }

    /// A line that holds `value(column)` for each column.
    fn of(&mut self, value: impl Fn(usize) -> T) -> &'l [T] {
        assert!(self.used < LINES);
        // SAFETY: each line is handed out once, and lies before the partial sums.
        let line = unsafe { self.launch.scratch::<T>().write(self.used * self.columns.line, self.columns.line) };
        self.used += 1;
        line[..self.columns.width].iter_mut().enumerate().for_each(|(column, slot)| *slot = value(column));
        self.columns.repeat(line);
        line
    }

    /// Sums each column into an output, where `finish` gets the column and its sum and gives what is stored.
    ///
    /// # Safety
    /// That output has not been borrowed before.
    unsafe fn sum(
        &mut self,
        output: usize,
        accumulate: impl Fn(Range<usize>, &mut [T]) + Sync,
        finish: impl Fn(usize, T) -> T,
    ) -> &'l [T] {
        let Columns { width, line, parts, .. } = self.columns;
        let (partials, results) = (self.launch.scratch().part(LINES * line, parts * line), self.launch.output(output));
        // SAFETY: the partial sums are used here alone, and the output by the caller's promise.
        let sums = unsafe {
            self.columns.reduce(self.launch.workers, (partials, results), (T::ZERO, T::plus), accumulate);
            results.write(0, width)
        };
        sums.iter_mut().enumerate().for_each(|(column, sum)| *sum = finish(column, *sum));
        sums
    }
}

/// What [`Lines::sum`] takes to add up `term(a, b, c)`, of the elements of two matrices and of a line.
fn terms<'a, T: Float>(
    isa: Isa,
    [a, b, c]: [&'a [T]; 3],
    term: impl Fn(T, T, T) -> T + Sync + 'a,
) -> impl Fn(Range<usize>, &mut [T]) + Sync + 'a {
    move |span, sums| {
        vectorized!(isa, T, {
            for (a, b) in a[span.clone()].chunks(sums.len()).zip(b[span].chunks(sums.len())) {
                sums.iter_mut().zip(c).zip(a.iter().zip(b)).for_each(|((sum, &c), (&a, &b))| *sum += term(a, b, c));
            }
        })
    }
}

fn batch_norm<T: Float>(layout: Layout<T>) -> Offer {
    let Layout { isa, rows, width, .. } = layout;
    let (columns, count) = (Columns::new(rows, width), T::from_f64(rows.max(1) as f64));
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let [x, scale, shift] = [0, 1, 2].map(|index| launch.input::<T>(index));
        let mut lines = Lines::new(launch, columns);
        let shift = lines.of(|column| shift[column]);
        // SAFETY: the only use of this output.
        let means = unsafe { lines.sum(1, terms(isa, [x, x, shift], |x, _, _| x), |_, sum| sum / count) };
        let means = lines.of(|column| means[column]);
        let squares = terms(isa, [x, x, means], |x, _, mean| (x - mean) * (x - mean));
        // SAFETY: the only use of this output.
        let variances = unsafe { lines.sum(2, squares, |_, sum| sum / count) };
        let factors = lines.of(|column| scale[column] * layout.inverse_deviation(variances[column]));
        fill_chunks(launch, rows_per_chunk(columns.line) * columns.line, |start, y: &mut [T]| {
            vectorized!(isa, T, {
                for (y, x) in y.chunks_mut(columns.line).zip(x[start..].chunks(columns.line)) {
                    let settings = means.iter().zip(factors).zip(shift);
                    for ((y, &x), ((&mean, &factor), &shift)) in y.iter_mut().zip(x).zip(settings) {
                        *y = (x - mean) * factor + shift;
                    }
                }
            })
        });
    })
}

fn batch_norm_grad<T: Float>(layout: Layout<T>) -> Offer {
    let Layout { isa, rows, width, .. } = layout;
    let (columns, count) = (Columns::new(rows, width), T::from_f64(rows.max(1) as f64));
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let [g, x, scale, means, variances] = [0, 1, 2, 3, 4].map(|index| launch.input::<T>(index));
        let inverse = |column: usize| layout.inverse_deviation(variances[column]);
        let mut lines = Lines::new(launch, columns);
        let means = lines.of(|column| means[column]);
        // SAFETY: the only uses of these outputs.
        let (to_scale, to_shift) = unsafe {
            let to_scale = lines
                .sum(1, terms(isa, [g, x, means], |g, x, mean| g * (x - mean)), |column, sum| sum * inverse(column));
            (to_scale, lines.sum(2, terms(isa, [g, g, means], |g, _, _| g), |_, sum| sum))
        };
        let offsets = lines.of(|column| to_shift[column] / count);
        let slopes = lines.of(|column| to_scale[column] * inverse(column) / count);
        let factors = lines.of(|column| scale[column] * inverse(column));
        fill_chunks(launch, rows_per_chunk(columns.line) * columns.line, |start, to_x: &mut [T]| {
            vectorized!(isa, T, {
                let inputs = g[start..].chunks(columns.line).zip(x[start..].chunks(columns.line));
                for (to_x, (g, x)) in to_x.chunks_mut(columns.line).zip(inputs) {
                    let len = to_x.len();
                    let [g, x, means, offsets, slopes, factors] =
                        [g, x, means, offsets, slopes, factors].map(|line| &line[..len]);
                    for at in 0..len {
                        to_x[at] = (g[at] - offsets[at] - (x[at] - means[at]) * slopes[at]) * factors[at];
                    }
                }
            })
        });
    })
}
