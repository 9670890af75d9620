//! Pooling. The gradients gather from the windows that cover a pixel, so no two parts write the same.

use polyreme_core::ops::{AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, WindowAxis};

use super::channelwise::{LANES, Spot, each_spot};
use super::number::Float;
use super::phases::{Geometry, Phases, combinations};
use super::{Isa, Offer, Request, kernel};

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let isa = request.isa;
    let input = request.input_sizes(0);
    let output = request.output_sizes(0);
    let channels = *input.last()?;
    if let Some(MaxPool { window }) = request.op.downcast() {
        max_pool::<T>(isa, Geometry::new(window, &input, &output).forward(), channels)
    } else if let Some(MaxPoolGrad { pool, .. }) = request.op.downcast() {
        max_pool_grad::<T>(isa, Geometry::new(&pool.window, &output, &input).backward(), channels)
    } else if let Some(AvgPool { window, count_padding }) = request.op.downcast() {
        let geometry = Geometry::new(window, &input, &output);
        avg_pool::<T>(isa, geometry.forward(), channels, counts(&geometry, *count_padding))
    } else {
        let AvgPoolGrad { pool, .. } = request.op.downcast()?;
        let geometry = Geometry::new(&pool.window, &output, &input);
        avg_pool_grad::<T>(isa, geometry.backward(), channels, counts(&geometry, pool.count_padding))
    }
}

/// For each window of one image, how many of its taps lie on the image, or on that and its padding.
fn counts<T: Float>(geometry: &Geometry, count_padding: bool) -> Vec<T> {
    let along = [0, 1, 2].map(|axis| {
        let WindowAxis { size, stride, dilation, padding: [before, after] } = geometry.axes[axis];
        let end = before + geometry.image[axis];
        let [start, end] = if count_padding { [0, end + after] } else { [before, end] };
        let taps_before = |index: usize, end: usize| end.saturating_sub(index * stride).div_ceil(dilation).min(size);
        (0..geometry.output[axis]).map(|index| taps_before(index, end) - taps_before(index, start)).collect::<Vec<_>>()
    });
    combinations(along.each_ref().map(Vec::as_slice)).map(|[d, h, w]| T::from_f64((d * h * w) as f64)).collect()
}

fn max_pool<T: Float>(isa: Isa, phases: Phases, channels: usize) -> Offer {
    kernel(0, move |launch| {
        let x = launch.input::<T>(0);
        let y = launch.output::<T>(0);
        let taps = launch.output::<i32>(1);
        each_spot::<T>(
            isa,
            launch,
            &phases,
            channels,
            #[inline(always)]
            move |spot: Spot| {
                let mut best = [T::LOWEST; LANES];
                let mut winners = [spot.taps.first().map_or(0, |tap| tap.number as i32); LANES];
                for tap in spot.taps {
                    // SAFETY: it is a tap of a window.
                    let x = unsafe { spot.load(x, spot.window + tap.offset) };
                    for lane in 0..spot.len {
                        let wins = (x[lane] > best[lane]) | x[lane].is_nan();
                        // As arithmetic, because a choice between storing and not storing would become a branch.
                        winners[lane] += (tap.number as i32 - winners[lane]) & -i32::from(wins);
                        best[lane] = x[lane].larger(best[lane]);
                    }
                }
                spot.store(y, best);
                spot.store(taps, winners);
            },
        );
    })
}

fn max_pool_grad<T: Float>(isa: Isa, phases: Phases, channels: usize) -> Offer {
    kernel(0, move |launch| {
        let g = launch.input::<T>(0);
        let winners = launch.input::<i32>(1);
        let to_x = launch.output::<T>(0);
        each_spot::<T>(
            isa,
            launch,
            &phases,
            channels,
            #[inline(always)]
            move |spot: Spot| {
                let mut sums = [T::ZERO; LANES];
                for tap in spot.taps {
                    let window = spot.window + tap.offset;
                    // SAFETY: it is a tap of a window.
                    let (g, winners) = unsafe { (spot.load(g, window), spot.load(winners, window)) };
                    for lane in 0..spot.len {
                        sums[lane] += if winners[lane] == tap.number as i32 { g[lane] } else { T::ZERO };
                    }
                }
                spot.store(to_x, sums);
            },
        );
    })
}

fn avg_pool<T: Float>(isa: Isa, phases: Phases, channels: usize, counts: Vec<T>) -> Offer {
    kernel(0, move |launch| {
        let x = launch.input::<T>(0);
        let y = launch.output::<T>(0);
        let counts = &counts[..];
        each_spot::<T>(
            isa,
            launch,
            &phases,
            channels,
            #[inline(always)]
            move |spot: Spot| {
                let mut sums = [T::ZERO; LANES];
                let count = counts[spot.pixel % counts.len()];
                for tap in spot.taps {
                    // SAFETY: it is a tap of a window.
                    let x = unsafe { spot.load(x, spot.window + tap.offset) };
                    (0..spot.len).for_each(|lane| sums[lane] += x[lane]);
                }
                sums[..spot.len].iter_mut().for_each(|sum| *sum = *sum / count);
                spot.store(y, sums);
            },
        );
    })
}

fn avg_pool_grad<T: Float>(isa: Isa, phases: Phases, channels: usize, counts: Vec<T>) -> Offer {
    let shares: Vec<T> = counts.into_iter().map(|count| T::ONE / count).collect();
    kernel(0, move |launch| {
        let g = launch.input::<T>(0);
        let to_x = launch.output::<T>(0);
        let shares = &shares[..];
        each_spot::<T>(
            isa,
            launch,
            &phases,
            channels,
            #[inline(always)]
            move |spot: Spot| {
                let mut sums = [T::ZERO; LANES];
                for window in spot.taps.iter().map(|tap| spot.window + tap.offset) {
                    // SAFETY: it is a tap of a window.
                    let (g, share) = (unsafe { spot.load(g, window) }, shares[window % shares.len()]);
                    (0..spot.len).for_each(|lane| sums[lane] += g[lane] * share);
                }
                spot.store(to_x, sums);
            },
        );
    })
}
