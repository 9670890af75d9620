//! Random tensors.

use std::f64::consts::TAU;

use polyreme_core::ops::{Distribution, Random, Rows};
use polyreme_core::random::Key;

use super::isa::vectorized;
use super::{CHUNK, Offer, Request, fill_chunks, kernel};

pub(super) fn offer(request: Request) -> Offer {
    let &Random { distribution, stream, rows, .. } = request.op.downcast()?;
    let isa = request.isa;
    let Rows { axis, before, after } = rows.unwrap_or_default();
    let sizes = request.output_sizes(0);
    // Runs of this tensor's elements lie in the whole batch's with other shards' in between.
    let [run, inner] = [axis, axis + 1].map(|first| sizes.iter().skip(first).product::<usize>());
    kernel(0, move |launch| {
        let state = launch.input::<u64>(0);
        let key = Key::new(state[0]).child(state[1]).child(stream);
        fill_chunks(launch, CHUNK, |mut start, mut rest: &mut [f32]| {
            while let Some(output) =
                rest.split_off_mut(..rest.len().min(run - start % run)).filter(|part| !part.is_empty())
            {
                let first = (start + (start / run * (before + after) + before) * inner) as u64;
                start += output.len();
                match distribution {
                    Distribution::Uniform => vectorized!(isa, f32, {
                        for (index, y) in output.iter_mut().enumerate() {
                            *y = key.uniform(first + index as u64);
                        }
                    }),
                    Distribution::Normal => (first..).zip(output).for_each(|(position, y)| *y = normal(key, position)),
                }
            }
        });
    })
}

/// The Box-Muller transform, through `libm`, whose results are the same on every platform.
fn normal(key: Key, position: u64) -> f32 {
    let [radius, angle] = [0, 1].map(|half| f64::from(key.uniform(2 * position + half)));
    ((-2.0 * libm::log(1.0 - radius)).sqrt() * libm::cos(TAU * angle)) as f32
}
