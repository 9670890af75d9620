//! Reductions, running sums and the positions of extremes.

use std::ops::Range;

use polyreme_core::DType;
use polyreme_core::ops::{ArgExtreme, CumSum, Reduce, Reduction};

use super::columns::Columns;
use super::isa::vectorized;
use super::number::{Number, fold};
use super::{CHUNK, Offer, Request, fill_chunks, kernel, rows_per_chunk};

/// The input as a stack of matrices whose rows are `axes`: how many, their rows, and their columns.
fn stack(request: Request, axes: Range<usize>) -> [usize; 3] {
    let sizes = request.input_sizes(0);
    [&sizes[..axes.start], &sizes[axes.clone()], &sizes[axes.end..]].map(|sizes| sizes.iter().product())
}

pub(super) fn offer<T: Number>(request: Request) -> Offer {
    if let Some(op) = request.op.downcast() {
        return arg_extreme::<T>(request, *op);
    }
    if let Some(op) = request.op.downcast() {
        return cumsum::<T>(request, *op);
    }
    let Reduce { reduction, axes, .. } = request.op.downcast()?;
    let stack = stack(request, axes.clone());
    let same = |x: T| x;
    let highest = if request.inputs[0].dtype == DType::Bool { T::ONE } else { T::HIGHEST };
    match reduction {
        Reduction::Sum => reduce(request, stack, T::ZERO, same, T::plus),
        Reduction::SumSquares => reduce(request, stack, T::ZERO, |x| x.times(x), T::plus),
        Reduction::Product => reduce(request, stack, T::ONE, same, T::times),
        Reduction::Max => reduce(request, stack, T::LOWEST, same, T::larger),
        Reduction::Min => reduce(request, stack, highest, same, T::smaller),
    }
}

fn reduce<T: Number>(
    request: Request,
    [matrices, rows, width]: [usize; 3],
    unit: T,
    term: impl Fn(T) -> T + Copy + Send + Sync + 'static,
    combine: impl Fn(T, T) -> T + Copy + Send + Sync + 'static,
) -> Offer {
    let isa = request.isa;
    if width == 1 && rows <= CHUNK {
        return kernel(0, move |launch| {
            let x = launch.input::<T>(0);
            fill_chunks(launch, rows_per_chunk(rows), |start, output: &mut [T]| {
                vectorized!(isa, T, {
                    for (matrix, y) in (start..).zip(output) {
                        *y = fold([&x[matrix * rows..][..rows]; 2], unit, |x, _| term(x), combine);
                    }
                })
            });
        });
    }
    let columns = Columns::new(rows, width);
    kernel(matrices * columns.parts * columns.line * size_of::<T>(), move |launch| {
        let x = launch.input::<T>(0);
        let accumulate = |span: Range<usize>, partial: &mut [T]| {
            vectorized!(isa, T, {
                for line in x[span].chunks(columns.line) {
                    partial.iter_mut().zip(line).for_each(|(total, &x)| *total = combine(*total, term(x)));
                }
            })
        };
        // SAFETY: the scratch memory has that size, and this kernel alone has it and the output.
        unsafe { columns.reduce(launch.workers, (launch.scratch(), [launch.output(0)]), (unit, combine), accumulate) };
    })
}

fn arg_extreme<T: Number>(request: Request, ArgExtreme { axis, largest, last, .. }: ArgExtreme) -> Offer {
    let [_, rows, width] = stack(request, axis..axis + 1);
    let beats = move |a: T, b: T| !b.is_nan() && (a.is_nan() || if largest { a > b } else { a < b });
    kernel(0, move |launch| {
        fill_chunks(launch, rows_per_chunk(rows), |start, output: &mut [i64]| {
            for (index, y) in (start..).zip(output) {
                let column = &launch.input::<T>(0)[index / width * rows * width + index % width..];
                let better = |best: usize, row: usize| {
                    let old = column[best * width];
                    let new = column[row * width];
                    if beats(new, old) || (last && !beats(old, new)) { row } else { best }
                };
                *y = (1..rows).fold(0, better) as i64;
            }
        });
    })
}

fn cumsum<T: Number>(request: Request, CumSum { axis, reverse, exclusive }: CumSum) -> Offer {
    let [_, rows, width] = stack(request, axis..axis + 1);
    let matrix = rows * width;
    kernel(0, move |launch| {
        fill_chunks(launch, rows_per_chunk(matrix) * matrix, |start, output: &mut [T]| {
            for (y, x) in output.chunks_exact_mut(matrix).zip(launch.input::<T>(0)[start..].chunks_exact(matrix)) {
                for column in 0..width {
                    let mut total = T::ZERO;
                    for row in 0..rows {
                        let at = if reverse { rows - 1 - row } else { row } * width + column;
                        let before = total;
                        total = total.plus(x[at]);
                        y[at] = if exclusive { before } else { total };
                    }
                }
            }
        });
    })
}
