//! Rotary position embedding, in one pass.

use polyreme_core::ops::Rotary;

use super::isa::vectorized;
use super::number::Float;
use super::walk::Walk;
use super::{Offer, Request, fill_chunks, kernel, rows_per_chunk};

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let &Rotary { transposed } = request.op.downcast()?;
    let isa = request.isa;
    let [sizes, table] = [0, 1].map(|index| request.input_sizes(index));
    let (&width, rows) = sizes.split_last()?;
    let half = width / 2;
    let table_rows = Walk::broadcast(&table[..table.len() - 1], rows);
    kernel(0, move |launch| {
        let [x, cos, sin] = [0, 1, 2].map(|index| launch.input::<T>(index));
        fill_chunks(launch, rows_per_chunk(width) * width, |start, y: &mut [T]| {
            table_rows.runs(start / width, y.len() / width, |done, first, len| {
                vectorized!(isa, T, {
                    for index in 0..len {
                        let at = (done + index) * width;
                        let table = (first + index * table_rows.step() as usize) * width;
                        let (x_first, x_second) = x[start + at..][..width].split_at(half);
                        let (cos_first, cos_second) = cos[table..][..width].split_at(half);
                        let (sin_first, sin_second) = sin[table..][..width].split_at(half);
                        let (y_first, y_second) = y[at..][..width].split_at_mut(half);
                        if transposed {
                            mix(y_first, [x_first, cos_first], [x_second, sin_second], T::ONE);
                            mix(y_second, [x_second, cos_second], [x_first, sin_first], -T::ONE);
                        } else {
                            mix(y_first, [x_first, cos_first], [x_second, sin_first], -T::ONE);
                            mix(y_second, [x_second, cos_second], [x_first, sin_second], T::ONE);
                        }
                    }
                })
            });
        });
    })
}

#[inline(always)]
fn mix<T: Float>(y: &mut [T], [own, cos]: [&[T]; 2], [other, sin]: [&[T]; 2], sign: T) {
    for ((y, (&own, &cos)), (&other, &sin)) in y.iter_mut().zip(own.iter().zip(cos)).zip(other.iter().zip(sin)) {
        *y = own * cos + sign * other * sin;
    }
}
