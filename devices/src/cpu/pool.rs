//! Pooling. The innermost loop runs over channels.

use std::ops::Range;

use polyreme_core::ops::{AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, Window, WindowAxis};

use super::image::{Images, axes};
use super::isa::vectorized;
use super::number::Float;
use super::{Offer, Request, fill_chunks, kernel, rows_per_chunk};

/// One window along one axis.
struct Reach {
    /// The taps that lie on the image.
    taps: Range<usize>,
    /// The position of the first of them.
    first: usize,
    /// How many taps lie on the image or its padding.
    padded: usize,
}

struct Pooling {
    image: Images,
    pooled: Images,
    axes: [WindowAxis; 3],
    reaches: [Vec<Reach>; 3],
}

impl Pooling {
    fn new(window: &Window, image: &[usize], pooled: &[usize]) -> Self {
        let (image, pooled, axes) = (Images::new(image), Images::new(pooled), axes(window));
        let reaches = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding: [before, after] } = axes[axis];
            let reach = |index: usize| {
                let taps_before = |end: usize| end.saturating_sub(index * stride).div_ceil(dilation).min(size);
                let taps = taps_before(before)..taps_before(before + image.sizes[axis]);
                let first = (index * stride + taps.start * dilation).saturating_sub(before);
                Reach { taps, first, padded: taps_before(before + image.sizes[axis] + after) }
            };
            (0..pooled.sizes[axis]).map(reach).collect()
        });
        Self { image, pooled, axes, reaches }
    }

    /// The windows of one image, in order.
    #[inline(always)]
    fn windows(&self) -> impl Iterator<Item = [&Reach; 3]> {
        let [depths, heights, widths] = &self.reaches;
        depths.iter().flat_map(move |d| heights.iter().flat_map(move |h| widths.iter().map(move |w| [d, h, w])))
    }

    /// Calls `visit` with the number of each tap on the image, and the offset of its pixel.
    #[inline(always)]
    fn taps(&self, [d, h, w]: [&Reach; 3], mut visit: impl FnMut(i32, usize)) {
        let (_, strides) = self.image.strides();
        let offset = |axis: usize, reach: &Reach, tap: usize| {
            (reach.first + (tap - reach.taps.start) * self.axes[axis].dilation) * strides[axis]
        };
        for i in d.taps.clone() {
            for j in h.taps.clone() {
                let (line, taps) = (offset(0, d, i) + offset(1, h, j), (i * self.axes[1].size + j) * self.axes[2].size);
                for k in w.taps.clone() {
                    visit((taps + k) as i32, line + offset(2, w, k));
                }
            }
        }
    }

    #[inline(always)]
    fn count<T: Float>(window: [&Reach; 3], padding: bool) -> T {
        T::from_f64(
            window.iter().map(|reach| if padding { reach.padded } else { reach.taps.len() }).product::<usize>() as f64
        )
    }
}

/// The lengths of one image, of one pooled image and of a pixel, and how many images make a chunk.
fn lengths(pooling: &Pooling) -> [usize; 4] {
    let (image, pooled) = (pooling.image.strides().0, pooling.pooled.strides().0);
    [image, pooled, pooling.image.channels, rows_per_chunk(image)]
}

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    let forward = |window| Pooling::new(window, &request.input_sizes(0), &request.output_sizes(0));
    let backward = |window| Pooling::new(window, &request.output_sizes(0), &request.input_sizes(0));
    if let Some(MaxPool { window }) = request.op.downcast() {
        max_pool::<T>(request, forward(window))
    } else if let Some(MaxPoolGrad { pool, .. }) = request.op.downcast() {
        max_pool_grad::<T>(request, backward(&pool.window))
    } else if let Some(AvgPool { window, count_padding }) = request.op.downcast() {
        avg_pool::<T>(request, forward(window), *count_padding)
    } else {
        let AvgPoolGrad { pool, .. } = request.op.downcast()?;
        avg_pool_grad::<T>(request, backward(&pool.window), pool.count_padding)
    }
}

/// Takes each of `x` that beats the best so far. The slices are parameters so that the compiler knows them apart.
#[inline(always)]
fn take_larger<T: Float>(x: &[T], tap: i32, best: &mut [T], winners: &mut [i32]) {
    for ((best, winner), &x) in best.iter_mut().zip(winners).zip(x) {
        let wins = (x > *best) | x.is_nan();
        // As arithmetic, because a choice between storing and not storing would become a slow masked store.
        *winner += (tap - *winner) & -i32::from(wins);
        *best = x.larger(*best);
    }
}

fn max_pool<T: Float>(Request { isa, .. }: Request, pooling: Pooling) -> Offer {
    let [image, pooled, channels, images] = lengths(&pooling);
    kernel(0, move |launch| {
        fill_chunks(launch, images * pooled, |start, y: &mut [T]| {
            // SAFETY: the chunks of the second output are those of the first.
            let winners = unsafe { launch.output::<i32>(1).write(start, y.len()) };
            vectorized!(isa, T, {
                let mut pixels = y.chunks_exact_mut(channels).zip(winners.chunks_exact_mut(channels));
                for index in (start / pooled..pooling.image.batch).take(images) {
                    let x = &launch.input::<T>(0)[index * image..][..image];
                    for (window, (y, winners)) in pooling.windows().zip(&mut pixels) {
                        let [d, h, w] = window.map(|reach| reach.taps.start);
                        y.fill(T::LOWEST);
                        winners.fill(((d * pooling.axes[1].size + h) * pooling.axes[2].size + w) as i32);
                        pooling.taps(
                            window,
                            #[inline(always)]
                            |tap, offset| take_larger(&x[offset..], tap, y, winners),
                        );
                    }
                }
            })
        });
    })
}

fn max_pool_grad<T: Float>(Request { isa, .. }: Request, pooling: Pooling) -> Offer {
    let [image, pooled, channels, images] = lengths(&pooling);
    kernel(0, move |launch| {
        fill_chunks(launch, images * image, |start, to_x: &mut [T]| {
            vectorized!(isa, T, {
                let gradients = launch.input::<T>(0)[start / image * pooled..].chunks_exact(channels);
                let mut pixels = gradients.zip(launch.input::<i32>(1)[start / image * pooled..].chunks_exact(channels));
                for to_x in to_x.chunks_exact_mut(image) {
                    to_x.fill(T::ZERO);
                    for (window, (g, winners)) in pooling.windows().zip(&mut pixels) {
                        pooling.taps(
                            window,
                            #[inline(always)]
                            |tap, offset| {
                                for ((to_x, &g), &winner) in to_x[offset..].iter_mut().zip(g).zip(winners) {
                                    *to_x += if winner == tap { g } else { T::ZERO };
                                }
                            },
                        );
                    }
                }
            })
        });
    })
}

fn avg_pool<T: Float>(Request { isa, .. }: Request, pooling: Pooling, count_padding: bool) -> Offer {
    let [image, pooled, channels, images] = lengths(&pooling);
    kernel(0, move |launch| {
        fill_chunks(launch, images * pooled, |start, y: &mut [T]| {
            vectorized!(isa, T, {
                for (index, y) in (start / pooled..).zip(y.chunks_exact_mut(pooled)) {
                    let x = &launch.input::<T>(0)[index * image..][..image];
                    for (window, y) in pooling.windows().zip(y.chunks_exact_mut(channels)) {
                        y.fill(T::ZERO);
                        pooling.taps(
                            window,
                            #[inline(always)]
                            |_, offset| y.iter_mut().zip(&x[offset..]).for_each(|(y, &x)| *y += x),
                        );
                        let count: T = Pooling::count(window, count_padding);
                        y.iter_mut().for_each(|y| *y = *y / count);
                    }
                }
            })
        });
    })
}

fn avg_pool_grad<T: Float>(Request { isa, .. }: Request, pooling: Pooling, count_padding: bool) -> Offer {
    let [image, pooled, channels, images] = lengths(&pooling);
    kernel(0, move |launch| {
        fill_chunks(launch, images * image, |start, to_x: &mut [T]| {
            vectorized!(isa, T, {
                let mut pixels = launch.input::<T>(0)[start / image * pooled..].chunks_exact(channels);
                for to_x in to_x.chunks_exact_mut(image) {
                    to_x.fill(T::ZERO);
                    for (window, g) in pooling.windows().zip(&mut pixels) {
                        let share = T::ONE / Pooling::count(window, count_padding);
                        pooling.taps(
                            window,
                            #[inline(always)]
                            |_, offset| {
                                to_x[offset..].iter_mut().zip(g).for_each(|(to_x, &g)| *to_x += g * share);
                            },
                        );
                    }
                }
            })
        });
    })
}
