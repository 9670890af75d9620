//! Convolutions with one channel in each group. They have no matrix to multiply, so vectors run across the groups.
//!
//! A few pixels are in registers at a time, and go through all channels, so that memory is read nearly in order.

use polyreme_core::device::Buffer;

use super::Slide;
use super::weights::add_shares;
use crate::cpu::isa::{Fma, prefetch, vectorized};
use crate::cpu::number::Float;
use crate::cpu::phases::Tap;
use crate::cpu::stored::Stored;
use crate::cpu::{CHUNK, Offer, Request, kernel};

const LANES: usize = 16;
const PIXELS: usize = 6;

/// How many elements ahead memory is asked for.
const AHEAD: usize = 1536;

/// Some pixels of the target.
#[derive(Clone, Copy)]
struct Group<'a, const N: usize> {
    taps: &'a [Tap],
    channels: usize,
    windows: &'a [usize; N],
    pixels: &'a [usize; N],
}

/// Runs `$body` for each group of some pixels, and in that for each run of `$len` channels from `$first` on. All lengths but
/// that of a short rest are constants.
macro_rules! each_group {
    ($taps:expr, $channels:expr, $windows:expr, $pixels:expr, |$group:ident, $first:ident, $len:ident| $body:expr) => {{
        let (windows, last_windows) = $windows.as_chunks::<PIXELS>();
        let (pixels, last_pixels) = $pixels.as_chunks::<PIXELS>();
        each_group!(@ $taps, $channels, windows, pixels, |$group, $first, $len| $body);
        let [windows, pixels] = [last_windows, last_pixels].map(|rest| rest.as_chunks::<1>().0);
        each_group!(@ $taps, $channels, windows, pixels, |$group, $first, $len| $body);
    }};
    (@ $taps:expr, $channels:expr, $windows:expr, $pixels:expr, |$group:ident, $first:ident, $len:ident| $body:expr) => {
        for (windows, pixels) in $windows.iter().zip($pixels) {
            let $group = Group { taps: $taps, channels: $channels, windows, pixels };
            for $first in (0..$channels / LANES).map(|vector| vector * LANES) {
                let $len = LANES;
                $body;
            }
let $first = $channels / LANES * LANES;
let $len = $channels % LANES;
            if $len > 0 {
                $body;
            }
        }
    };
}

/// `len` elements from `at` on, and zeros after them.
///
/// # Safety
/// They lie inside `all`.
#[inline(always)]
unsafe fn load<S: Stored>(all: &[S], at: usize, len: usize) -> [S::Wide; LANES] {
    let mut stored = [S::zeroed(); LANES];
    // SAFETY: the caller's promise.
    stored[..len].copy_from_slice(unsafe { all.get_unchecked(at..at + len) });
    std::array::from_fn(|lane| stored[lane].widen())
}

#[inline(always)]
fn add_products<T: Float>(sums: &mut [T; LANES], a: [T; LANES], b: [T; LANES], fma: Fma) {
    *sums = std::array::from_fn(|lane| a[lane].multiply_add(b[lane], sums[lane], fma));
}

/// The operands of a sweep. The weights have a pixel for each tap, and then one for the bias.
#[derive(Clone, Copy)]
struct Sweep<'a, S, T> {
    source: &'a [S],
    weights: &'a [T],
    target: Buffer<'a, S>,
}

// The sums stay in registers only while each loop over them has constant bounds, and so is unrolled.
#[allow(clippy::needless_range_loop)]
impl<const N: usize> Group<'_, N> {
    /// Asks for the pixels that later windows are the first to meet. The processor sees no stream across the channels.
    #[inline(always)]
    fn prefetch<S>(self, source: &[S], first: usize) {
        let Some(last) = self.taps.last() else { return };
        let step = self.windows[N - 1].wrapping_sub(self.windows[N.saturating_sub(2)]);
        for window in self.windows {
            let ahead = source.as_ptr().wrapping_add((window + last.offset) * self.channels + first + AHEAD);
            prefetch(ahead);
            if step > 1 {
                prefetch(ahead.wrapping_add(self.channels));
                let above = self.taps[self.taps.len() / 2].offset;
                let above = ahead.wrapping_sub((last.offset - above) * self.channels);
                prefetch(above);
                prefetch(above.wrapping_add(self.channels));
            }
        }
    }

    /// # Safety
    /// The taps of each window lie on the source, and no other thread has these pixels.
    #[inline(always)]
    unsafe fn sweep<S: Stored>(self, sweep: &Sweep<S, S::Wide>, first: usize, len: usize, fma: Fma) {
        let Self { channels, windows, pixels, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            self.prefetch(sweep.source, first);
            let mut sums = [load(sweep.weights, sweep.weights.len() - channels + first, len); N];
            for tap in self.taps {
                let weights = load(sweep.weights, tap.number * channels + first, len);
                let start = tap.offset * channels + first;
                for pixel in 0..N {
                    add_products(
                        &mut sums[pixel],
                        load(sweep.source, windows[pixel] * channels + start, len),
                        weights,
                        fma,
                    );
                }
            }
            for pixel in 0..N {
                let stored: [S; LANES] = std::array::from_fn(|lane| S::narrow(sums[pixel][lane]));
                let to = sweep.target.as_ptr().add(pixels[pixel] * channels + first);
                prefetch(to.wrapping_add(AHEAD));
                to.copy_from_nonoverlapping(stored.as_ptr(), len);
            }
        }
    }

    /// # Safety
    /// The taps of each window lie on the image, the gradient has the pixels, and `totals` a pixel for each tap.
    #[inline(always)]
    unsafe fn add_gradient<S: Stored>(
        self,
        [image, gradient]: [&[S]; 2],
        totals: &mut [S::Wide],
        first: usize,
        len: usize,
        fma: Fma,
    ) {
        let Self { channels, windows, pixels, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            self.prefetch(image, first);
            let mut gradients = [load(gradient, first, len); N];
            for pixel in 0..N {
                gradients[pixel] = load(gradient, pixels[pixel] * channels + first, len);
                prefetch(gradient.as_ptr().wrapping_add(pixels[pixel] * channels + first + AHEAD));
            }
            for tap in self.taps {
                let at = tap.number * channels + first;
                let start = tap.offset * channels + first;
                let mut sums = load(totals, at, len);
                for pixel in 0..N {
                    add_products(&mut sums, load(image, windows[pixel] * channels + start, len), gradients[pixel], fma);
                }
                totals.as_mut_ptr().add(at).copy_from_nonoverlapping(sums.as_ptr(), len);
            }
        }
    }
}

#[expect(clippy::redundant_locals, reason = "the copies stay in registers")]
pub(super) fn sweep<S: Stored<Wide = T>, T: Float>(request: Request, slide: Slide) -> Offer {
    let Slide { phases, groups: channels, taps, .. } = slide;
    let isa = request.isa;
    let has_bias = request.inputs.len() == 3;
    let parts = (phases.pixels * channels).div_ceil(CHUNK).min(phases.pixels.div_ceil(48));
    kernel((taps + 1) * channels * size_of::<T>(), move |launch| {
        // SAFETY: only this thread has the scratch memory so far.
        let weights = unsafe { launch.scratch::<T>().write(0, (taps + 1) * channels) };
        let (of_taps, bias) = weights.split_at_mut(taps * channels);
        for (tap, line) in of_taps.chunks_exact_mut(channels).enumerate() {
            let given = launch.input::<S>(1)[tap..].iter().step_by(taps);
            line.iter_mut().zip(given).for_each(|(weight, given)| *weight = given.widen());
        }
        if has_bias {
            bias.copy_from_slice(launch.input(2))
        } else {
            bias.fill(T::ZERO)
        }

        let sweep = Sweep { source: launch.input::<S>(0), weights: &*weights, target: launch.output(0) };
        launch.workers.each(parts, |part| {
            phases.visit(part, parts, |phase, windows, pixels| {
                vectorized!(isa, T, |fma| {
                    // Copies, which the compiler knows that no store changes.
                    let sweep = sweep;
                    let taps = &phases.all[phase].taps[..];
                    let channels = channels;
                    // SAFETY: a phase's taps lie on the source, and each pixel belongs to one part.
                    each_group!(taps, channels, windows, pixels, |group, first, len| unsafe {
                        group.sweep(&sweep, first, len, fma)
                    });
                })
            })
        });
    })
}

#[expect(clippy::redundant_locals, reason = "the copies stay in registers")]
pub(super) fn weights<S: Stored<Wide = T>, T: Float>(request: Request, slide: Slide) -> Offer {
    let Slide { phases, groups: channels, taps, .. } = slide;
    let isa = request.isa;
    let len = taps * channels;
    let shares = (phases.pixels * channels / CHUNK).min(phases.pixels / 96).clamp(1, 128);
    kernel(shares * len * size_of::<T>(), move |launch| {
        let operands = [0, 1].map(|index| launch.input::<S>(index));
        launch.workers.each(shares, |share| {
            // SAFETY: each share has its own sums.
            let totals = unsafe { launch.scratch::<T>().write(share * len, len) };
            totals.fill(T::ZERO);
            phases.visit(share, shares, |phase, windows, pixels| {
                vectorized!(isa, T, |fma| {
                    let operands = operands;
                    let totals = &mut *totals;
                    let taps = &phases.all[phase].taps[..];
                    let channels = channels;
                    // SAFETY: a phase's taps lie on the image.
                    each_group!(taps, channels, windows, pixels, |group, first, len| unsafe {
                        group.add_gradient(operands, totals, first, len, fma)
                    });
                })
            });
        });
        // SAFETY: the shares are finished, and the output has a line of taps for each channel.
        unsafe {
            let shares = launch.scratch::<T>().write(0, shares * len);
            add_shares(isa, shares, [taps, channels], (launch.output(0).as_ptr(), taps));
        }
    })
}
