//! Batch norm. The variance is taken about the mean, in a pass of its own, so a large mean costs no accuracy.

use std::convert::identity;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use polyreme_core::DType::{Bf16, F32};
use polyreme_core::device::Launch;
use polyreme_core::ops::{Moments, Standardize, StandardizeGrad, StandardizeSums};

use super::columns::Columns;
use super::isa::vectorized;
use super::math::from_bf16;
use super::number::Float;
use super::{Isa, Offer, Request, fill_chunks, kernel, rows_per_chunk};

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let (op, isa, sizes) = (request.op, request.isa, request.input_sizes(0));
    let (&width, rows) = sizes.split_last()?;
    let columns = || Columns::new(rows.iter().product(), width);
    if op.downcast::<Moments>().is_some() {
        moments::<T, T>(isa, columns(), rows.iter().product(), identity)
    } else if let Some(&op) = op.downcast() {
        standardize::<T>(isa, columns(), op)
    } else if let Some(&StandardizeSums(op)) = op.downcast() {
        sums::<T, T>(isa, columns(), op, identity)
    } else {
        let &StandardizeGrad(op) = op.downcast()?;
        gradient::<T>(isa, columns(), op)
    }
}

/// The sums in `f32` of activations that lie in `bf16`.
pub(super) fn offer_narrow(request: Request) -> Offer {
    let sizes = request.inputs.first()?.shape.sizes();
    let (&width, rows) = sizes.split_last()?;
    let rows = rows.iter().product();
    let dtypes = Vec::from_iter(request.inputs.iter().chain(request.outputs).map(|ty| ty.dtype));
    match dtypes[..] {
        [Bf16, F32, F32] if request.op.downcast::<Moments>().is_some() => {
            moments(request.isa, Columns::new(rows, width), rows, from_bf16)
        }
        [Bf16, Bf16, F32, F32, F32, F32] => {
            let &StandardizeSums(op) = request.op.downcast()?;
            sums(request.isa, Columns::new(rows, width), op, from_bf16)
        }
        _ => None,
    }
}

#[inline(always)]
fn inverse_deviation<T: Float>(op: Standardize, variance: T) -> T {
    T::ONE / (variance + T::from_f64(op.epsilon)).sqrt()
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
        (LINES + 2 * columns.parts) * columns.line * size_of::<T>()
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

    /// Sums each of the `terms(a, b, c)`, of the elements of two matrices and of a line, over each column of an output.
    ///
    /// # Safety
    /// Those outputs have not been borrowed before.
    unsafe fn sum<S: Copy + Sync, const N: usize>(
        &self,
        isa: Isa,
        outputs: [usize; N],
        [a, b]: [&[S]; 2],
        c: &[T],
        terms: impl Fn(S, S, T) -> [T; N] + Sync,
    ) -> [&'l mut [T]; N] {
        let Columns { width, line, parts, .. } = self.columns;
        let accumulate = |span: Range<usize>, sums: &mut [T]| {
            vectorized!(isa, T, {
                for (a, b) in a[span.clone()].chunks(line).zip(b[span].chunks(line)) {
                    for way in 0..N {
                        let sums = &mut sums[way * line..][..line];
                        sums.iter_mut()
                            .zip(c)
                            .zip(a.iter().zip(b))
                            .for_each(|((sum, &c), (&a, &b))| *sum += terms(a, b, c)[way]);
                    }
                }
            })
        };
        let (partials, results) = (
            self.launch.scratch().part(LINES * line, parts * N * line),
            outputs.map(|output| self.launch.output(output)),
        );
        // SAFETY: the partial sums are used here alone, and the outputs by the caller's promise.
        unsafe {
            self.columns.reduce(self.launch.workers, (partials, results), (T::ZERO, T::plus), accumulate);
            results.map(|result| result.write(0, width))
        }
    }
}

/// What makes a number of an element as it is stored.
trait Widen<S, T>: Fn(S) -> T + Send + Sync + 'static {}

impl<S, T, F: Fn(S) -> T + Send + Sync + 'static> Widen<S, T> for F {}

fn moments<S: Pod + Sync, T: Float>(isa: Isa, columns: Columns, rows: usize, wide: impl Widen<S, T>) -> Offer {
    let count = T::from_f64(rows.max(1) as f64);
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let (x, mut lines) = (launch.input::<S>(0), Lines::new(launch, columns));
        let unused = lines.of(|_| T::ZERO);
        // SAFETY: the only use of this output.
        let [means] = unsafe { lines.sum(isa, [0], [x, x], unused, |x, _, _| [wide(x)]) };
        means.iter_mut().for_each(|mean| *mean = *mean / count);
        let means = lines.of(|column| means[column]);
        // SAFETY: likewise.
        let [variances] =
            unsafe { lines.sum(isa, [1], [x, x], means, |x, _, mean| [(wide(x) - mean) * (wide(x) - mean)]) };
        variances.iter_mut().for_each(|variance| *variance = *variance / count);
    })
}

fn standardize<T: Float>(isa: Isa, columns: Columns, op: Standardize) -> Offer {
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let [x, scale, shift, means, variances] = [0, 1, 2, 3, 4].map(|index| launch.input::<T>(index));
        let mut lines = Lines::new(launch, columns);
        let [shift, means] = [shift, means].map(|line| lines.of(|column| line[column]));
        let factors = lines.of(|column| scale[column] * inverse_deviation(op, variances[column]));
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

fn sums<S: Pod + Sync, T: Float>(isa: Isa, columns: Columns, op: Standardize, wide: impl Widen<S, T>) -> Offer {
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let [g, x] = [0, 1].map(|index| launch.input::<S>(index));
        let [means, variances] = [2, 3].map(|index| launch.input::<T>(index));
        let mut lines = Lines::new(launch, columns);
        let means = lines.of(|column| means[column]);
        let terms = |g, x, mean| [wide(g) * (wide(x) - mean), wide(g)];
        // SAFETY: the only uses of these outputs.
        let [to_scale, _] = unsafe { lines.sum(isa, [0, 1], [g, x], means, terms) };
        to_scale.iter_mut().zip(variances).for_each(|(sum, &variance)| *sum = *sum * inverse_deviation(op, variance));
    })
}

fn gradient<T: Float>(isa: Isa, columns: Columns, op: Standardize) -> Offer {
    let count = T::from_f64(op.rows.bound().max(1) as f64);
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let [x, scale, means, variances, to_scale, to_shift] =
            std::array::from_fn(|index| launch.input::<T>(index + 1));
        let inverse = |column: usize| inverse_deviation(op, variances[column]);
        let mut lines = Lines::new(launch, columns);
        let means = lines.of(|column| means[column]);
        let offsets = lines.of(|column| to_shift[column] / count);
        let slopes = lines.of(|column| to_scale[column] * inverse(column) / count);
        let factors = lines.of(|column| scale[column] * inverse(column));
        let (g, output, chunk) =
            (launch.shared_input::<T>(0), launch.output::<T>(0), rows_per_chunk(columns.line) * columns.line);
        launch.workers.each(x.len().div_ceil(chunk), |part| {
            vectorized!(isa, T, {
                for start in (part * chunk..x.len().min((part + 1) * chunk)).step_by(columns.line) {
                    let len = columns.line.min(x.len() - start);
                    // SAFETY: the chunks are disjoint, and the output is either the gradient or apart from it.
                    let to_x = unsafe {
                        if g.as_ptr() != output.as_ptr() {
                            output.write(start, len).copy_from_slice(g.read(start, len));
                        }
                        output.write(start, len)
                    };
                    let [x, means, offsets, slopes, factors] =
                        [&x[start..], means, offsets, slopes, factors].map(|line| &line[..len]);
                    for at in 0..len {
                        to_x[at] = (to_x[at] - offsets[at] - (x[at] - means[at]) * slopes[at]) * factors[at];
                    }
                }
            })
        });
    })
}
