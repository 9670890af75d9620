//! Slides packed weights over padded images: the forward convolution, and the gradient of its image.

use polyreme_core::device::Launch;

use super::padding::Padding;
use crate::cpu::gemm::{Addend, Block, Gemm, Multiply, ROWS, Right, Run, Strip, each_row};
use crate::cpu::walk::Walk;
use crate::cpu::{Offer, Request, kernel, rows_per_chunk};

/// The most pixels of one part.
const PIXELS: usize = 64 * ROWS;

pub(super) struct Sweep {
    pub padding: Padding,
    pub phases: Vec<Phase>,
    pub groups: usize,
    /// The channels of a group in the source.
    pub depth: usize,
    /// The channels of a group in the target.
    pub columns: usize,
    /// The taps of the weights.
    pub taps: usize,
    /// In the weights, the distance between channels of the source, and of the target.
    pub weight_strides: [usize; 2],
}

/// Pixels of the target that meet the same taps.
pub(super) struct Phase {
    /// Where each pixel's window starts in the padded source.
    pub windows: Walk,
    /// Where each pixel lies in the target.
    pub pixels: Walk,
    /// The number of each tap, and its offset in a window, by rising offset.
    pub taps: Vec<(usize, usize)>,
}

/// Columns of the packed weights of one phase and group.
#[derive(Clone, Copy)]
struct Band {
    phase: usize,
    group: usize,
    first: usize,
    columns: usize,
    /// Where it starts in the scratch memory.
    offset: usize,
}

struct Part {
    band: Band,
    first: usize,
    pixels: usize,
}

impl Sweep {
    pub fn kernel<T: Multiply>(self, request: Request) -> Offer {
        let (gemm, has_bias) = (T::gemm(request.isa), request.inputs.len() == 3);
        let (mut bands, mut parts, mut scratch) = (Vec::new(), Vec::new(), self.padding.scratch());
        for (index, phase) in self.phases.iter().enumerate() {
            let (depth, count) = (phase.taps.len() * self.depth, phase.pixels.len());
            let width = (Block::BYTES / size_of::<T>() / depth.max(1) / gemm.panel()).max(1) * gemm.panel();
            let worthwhile = (1 << 20) / (depth * width.min(self.columns)).max(1);
            let pixels = worthwhile.clamp(16 * ROWS, PIXELS).next_multiple_of(ROWS);
            for (group, first) in
                (0..self.groups).flat_map(|group| (0..self.columns).step_by(width).map(move |first| (group, first)))
            {
                let band =
                    Band { phase: index, group, first, columns: width.min(self.columns - first), offset: scratch };
                scratch += depth * gemm.padded(band.columns);
                bands.push(band);
                parts.extend((0..count).step_by(pixels).map(|first| Part {
                    band,
                    first,
                    pixels: pixels.min(count - first),
                }));
            }
        }
        // By image, as other kernels split their work, unless it is the weights that do not fit the cache.
        if (scratch - self.padding.scratch()) * size_of::<T>() <= 2 * Block::BYTES {
            parts.sort_by_key(|part| part.first * 64 / self.phases[part.band.phase].pixels.len());
        }
        let runs: Vec<Vec<Run>> = self.phases.iter().map(|phase| self.runs(phase)).collect();
        let together = rows_per_chunk((scratch - self.padding.scratch()) / bands.len().max(1));
        kernel(scratch * size_of::<T>(), move |launch| {
            launch.workers.each(bands.len().div_ceil(together), |part| {
                bands[part * together..].iter().take(together).for_each(|band| self.pack(gemm, launch, band));
            });
            // SAFETY: the bands lie after the padded source.
            let source = unsafe { self.padding.apply::<T>(launch) };
            let bias = has_bias.then(|| launch.input::<T>(2));
            launch.workers.each(parts.len(), |part| self.compute(gemm, launch, source, bias, &runs, &parts[part]));
        })
    }

    /// The taps of a phase, joined where they are neighbours in memory.
    fn runs(&self, phase: &Phase) -> Vec<Run> {
        let neighbours = phase.taps.chunk_by(|a, b| a.1 + self.depth == b.1);
        neighbours.map(|taps| Run { offset: taps[0].1, len: taps.len() * self.depth }).collect()
    }

    fn pack<T: Multiply>(&self, gemm: Gemm<T>, launch: &Launch, band: &Band) {
        let taps = &self.phases[band.phase].taps;
        let depth = taps.len() * self.depth;
        let packed = launch.scratch::<T>().part(band.offset, depth * gemm.padded(band.columns)).as_ptr();
        let first = band.group * self.depth * self.columns * self.taps + band.first * self.weight_strides[1];
        for (index, &(tap, _)) in taps.iter().enumerate() {
            let start = launch.input::<T>(1).as_ptr().wrapping_add(first + tap);
            let right = Right { start, depth: self.depth, columns: band.columns, strides: self.weight_strides };
            // SAFETY: one tap of one group lies inside the weights, and each band has its own scratch memory.
            unsafe { gemm.pack(right, packed, index * self.depth, depth) };
        }
    }

    fn compute<T: Multiply>(
        &self,
        gemm: Gemm<T>,
        launch: &Launch,
        source: &[T],
        bias: Option<&[T]>,
        runs: &[Vec<Run>],
        part: &Part,
    ) {
        let (band, phase) = (part.band, &self.phases[part.band.phase]);
        let (mut windows, mut pixels) = ([0; PIXELS], [0; PIXELS]);
        phase.windows.offsets(part.first, &mut windows[..part.pixels]);
        phase.pixels.offsets(part.first, &mut pixels[..part.pixels]);
        let channel = band.group * self.columns + band.first;
        let source = source.as_ptr().wrapping_add(band.group * self.depth);
        let target = launch.output::<T>(0).as_ptr().wrapping_add(channel);
        let packed = launch.scratch::<T>().as_ptr().wrapping_add(band.offset);
        for (windows, pixels) in windows[..part.pixels].chunks(ROWS).zip(pixels.chunks(ROWS)) {
            let strip = Strip {
                rows: windows.len(),
                left: each_row(windows.len(), |row| source.wrapping_add(windows[row])),
                runs: &runs[band.phase],
                step: 1,
                results: each_row(windows.len(), |row| target.wrapping_add(pixels[row])),
                addend: bias.map_or(Addend::Nothing, |bias| Addend::Bias(bias[channel..].as_ptr())),
            };
            // SAFETY: the padding covers every window, and each channel of each pixel belongs to one part.
            unsafe { gemm.multiply(&strip, packed, phase.taps.len() * self.depth, band.columns) };
        }
    }
}
