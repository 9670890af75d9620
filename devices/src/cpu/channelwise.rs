//! The loops of pooling, in which each channel stays by itself.

use bytemuck::Pod;
use polyreme_core::device::{Buffer, Launch};

use super::isa::vectorized;
use super::number::Float;
use super::phases::{Phases, Tap};
use super::{CHUNK, Isa};

/// The most channels that are held in registers at once.
pub(super) const LANES: usize = 32;

/// Calls `body` with the first channel and the length of each run of channels. Where it is inlined, all lengths but
/// that of a short rest are constants.
#[inline(always)]
fn by_lanes(channels: usize, mut body: impl FnMut(usize, usize)) {
    let mut first = 0;
    while first + LANES <= channels {
        body(first, LANES);
        first += LANES;
    }
    if first + LANES / 2 <= channels {
        body(first, LANES / 2);
        first += LANES / 2;
    }
    if first < channels {
        body(first, (channels - first) % (LANES / 2));
    }
}

/// Some channels of one pixel of the target.
#[derive(Clone, Copy)]
pub(super) struct Spot<'a> {
    pub taps: &'a [Tap],
    pub window: usize,
    pub pixel: usize,
    pub channel: usize,
    pub len: usize,
    pub channels: usize,
}

impl Spot<'_> {
    /// Its channels of a pixel of `image`, and zeros after them.
    ///
    /// # Safety
    /// The image has that pixel, as a source has each tap of a window.
    #[inline(always)]
    pub unsafe fn load<T: Pod>(&self, image: &[T], pixel: usize) -> [T; LANES] {
        let mut values = [T::zeroed(); LANES];
        let first = pixel * self.channels + self.channel;
        // SAFETY: the caller's promise.
        values[..self.len].copy_from_slice(unsafe { image.get_unchecked(first..first + self.len) });
        values
    }

    /// Writes itself in an output.
    #[inline(always)]
    pub fn store<T: Pod>(&self, output: Buffer<T>, values: [T; LANES]) {
        // SAFETY: each spot is visited once, and the output overlaps no input.
        unsafe { output.write(self.pixel * self.channels + self.channel, self.len) }
            .copy_from_slice(&values[..self.len]);
    }
}

/// Has the workers call `body`, which must be `#[inline(always)]`, for every spot of the target.
#[inline(always)]
#[expect(clippy::redundant_locals, reason = "the copies stay in registers")]
pub(super) fn each_spot<T: Float>(
    isa: Isa,
    launch: &Launch,
    phases: &Phases,
    channels: usize,
    body: impl Fn(Spot) + Sync + Copy,
) {
    let parts = (phases.pixels * channels).div_ceil(CHUNK).min(phases.pixels.div_ceil(48));
    launch.workers.each(parts, |part| {
        phases.visit(part, parts, |phase, windows, pixels| {
            vectorized!(isa, T, {
                // Copies, which the compiler knows that no store changes.
                let taps = &phases.all[phase].taps[..];
                let body = body;
                let channels = channels;
                for (&window, &pixel) in windows.iter().zip(pixels) {
                    by_lanes(
                        channels,
                        #[inline(always)]
                        |channel, len| body(Spot { taps, window, pixel, channel, len, channels }),
                    );
                }
            })
        })
    });
}
