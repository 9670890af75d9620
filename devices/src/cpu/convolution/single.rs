//! Convolutions to one channel, such as the gradient of a grey image. A product would use one lane of each vector, so here
//! vectors run across the source's channels.

use super::Slide;
use crate::cpu::isa::vectorized;
use crate::cpu::number::{Float, sum};
use crate::cpu::{Offer, Request, kernel, rows_per_chunk};

const LANES: usize = 16;

pub(super) fn sweep<T: Float>(request: Request, Slide { phases, depth, taps, .. }: Slide) -> Offer {
    let isa = request.isa;
    let has_bias = request.inputs.len() == 3;
    let parts = phases.pixels.div_ceil(rows_per_chunk(depth).max(48));
    kernel(taps * depth * size_of::<T>(), move |launch| {
        let source = launch.input::<T>(0);
        let bias = if has_bias { launch.input::<T>(2)[0] } else { T::ZERO };
        // SAFETY: only this thread has the scratch memory so far.
        let weights = unsafe { launch.scratch::<T>().write(0, taps * depth) };
        for (at, &weight) in launch.input::<T>(1).iter().enumerate() {
            weights[at % taps * depth + at / taps] = weight;
        }
        launch.workers.each(parts, |part| {
            phases.visit(part, parts, |phase, windows, pixels| {
                vectorized!(isa, T, {
                    for (window, &pixel) in windows.iter().zip(pixels) {
                        let mut sums = [T::ZERO; LANES];
                        let mut rest = bias;
                        for tap in &phases.all[phase].taps {
                            let (x, last_x) = source[(window + tap.offset) * depth..][..depth].as_chunks::<LANES>();
                            let (w, last_w) = weights[tap.number * depth..][..depth].as_chunks::<LANES>();
                            for (x, w) in x.iter().zip(w) {
                                sums = std::array::from_fn(|lane| sums[lane] + x[lane] * w[lane]);
                            }
                            last_x.iter().zip(last_w).for_each(|(&x, &w)| rest += x * w);
                        }
                        // SAFETY: each pixel belongs to one part.
                        unsafe { launch.output::<T>(0).write(pixel, 1)[0] = sum([&sums; 2], |x, _| x) + rest };
                    }
                })
            })
        });
    })
}
