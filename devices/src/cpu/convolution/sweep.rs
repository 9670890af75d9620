//! Slides packed weights over images: the forward convolution, and the gradient of its image.

use polyreme_core::device::Launch;

use super::Slide;
use crate::cpu::gemm::{Block, Finish, Gemm, Matrix, Multiply, ROWS, Run, Strip, each_row};
use crate::cpu::phases::Phase;
use crate::cpu::transpose::transpose;
use crate::cpu::{Isa, Offer, Request, kernel, rows_per_chunk};

/// The rows of the packed weights that some pixels go through before any goes on, so that they stay in the cache.
const LAYER: usize = 640;

struct Sweep<T: 'static> {
    isa: Isa,
    gemm: Gemm<T>,
    slide: Slide,
    has_bias: bool,
    /// For each phase, the runs of each layer.
    layers: Vec<Vec<Vec<Run>>>,
    /// For each weight of a filter of the forward convolution, its packed row.
    rows: Vec<usize>,
}

/// Columns of the packed weights of one group.
struct Band {
    group: usize,
    first: usize,
    columns: usize,
    /// Where it starts in the scratch memory.
    offset: usize,
}

pub(super) fn offer<T: Multiply>(request: Request, slide: Slide) -> Offer {
    let (gemm, Slide { groups, depth, columns, taps, .. }) = (T::gemm(request.isa), &slide);
    let width = (Block::BYTES / size_of::<T>() / (taps * depth).max(1) / gemm.panel()).max(1) * gemm.panel();
    let (mut bands, mut scratch) = (Vec::new(), 0);
    for (group, first) in (0..*groups).flat_map(|group| (0..*columns).step_by(width).map(move |first| (group, first))) {
        let columns = width.min(columns - first);
        bands.push(Band { group, first, columns, offset: scratch });
        scratch += taps * depth * gemm.padded(columns);
    }
    let worthwhile = (1 << 21) / (taps * depth * width.min(*columns)).max(1);
    let parts = slide.phases.pixels.div_ceil(worthwhile.clamp(16 * ROWS, 64 * ROWS));
    // By image, as other kernels split their work, unless it is the weights that do not fit the cache.
    let by_image = scratch * size_of::<T>() <= 3 * Block::BYTES;
    let together = rows_per_chunk(scratch / bands.len());
    let sweep = Sweep {
        isa: request.isa,
        gemm,
        has_bias: request.inputs.len() == 3,
        layers: slide.phases.all.iter().map(|phase| layers(&slide, phase)).collect(),
        rows: (0..taps * depth).map(|weight| weight % taps * depth + weight / taps).collect(),
        slide,
    };
    kernel(scratch * size_of::<T>(), move |launch| {
        launch.workers.each(bands.len().div_ceil(together), |part| {
            for band in bands[part * together..].iter().take(together) {
                sweep.pack(launch, band);
                if parts == 1 {
                    sweep.compute(launch, band, 0, 1);
                }
            }
        });
        launch.workers.each(if parts == 1 { 0 } else { parts * bands.len() }, |index| {
            let (band, part) =
                if by_image { (index % bands.len(), index / bands.len()) } else { (index / parts, index % parts) };
            sweep.compute(launch, &bands[band], part, parts)
        });
    })
}

/// The first packed row of a tap. They are in the order of the source's pixels, so that neighbours make one run.
fn first_row(slide: &Slide, tap: usize) -> usize {
    slide.depth * if slide.backward { slide.taps - 1 - tap } else { tap }
}

fn layers(slide: &Slide, phase: &Phase) -> Vec<Vec<Run>> {
    let (mut layers, mut filled) = (vec![Vec::<Run>::new()], 0);
    for (tap, done) in phase.taps.iter().flat_map(|tap| (0..slide.depth).step_by(LAYER).map(move |done| (tap, done))) {
        let (offset, len) = (tap.offset * slide.groups * slide.depth + done, LAYER.min(slide.depth - done));
        let first_row = first_row(slide, tap.number) + done;
        filled += len;
        if filled > LAYER {
            layers.push(Vec::new());
            filled = len;
        }
        let runs = layers.last_mut().expect("it starts with one");
        match runs.last_mut() {
            Some(last) if (last.offset + last.len, last.first_row + last.len) == (offset, first_row) => last.len += len,
            _ => runs.push(Run { offset, len, first_row }),
        }
    }
    layers
}

impl<T: Multiply> Sweep<T> {
    fn pack(&self, launch: &Launch, band: &Band) {
        let (gemm, Slide { backward, depth, columns, taps, .. }) = (self.gemm, &self.slide);
        let rows = taps * depth;
        let packed = launch.scratch::<T>().part(band.offset, rows * gemm.padded(band.columns)).as_ptr();
        let weights = launch.input::<T>(1)[band.group * rows * columns..].as_ptr();
        // SAFETY: all of this lies inside the weights of one group, and each band has its own scratch memory.
        unsafe {
            if *backward && *taps == 1 {
                let right = Matrix {
                    start: weights.wrapping_add(band.first),
                    depth: rows,
                    width: band.columns,
                    strides: [*columns, 1],
                };
                return gemm.pack(right, packed, 0, rows);
            }
            for column in (0..band.columns).step_by(gemm.panel()) {
                let (count, first) = (gemm.panel().min(band.columns - column), band.first + column);
                let (width, panel) = (gemm.padded(count), packed.add(column * rows));
                if count < width {
                    panel.write_bytes(0, rows * width);
                }
                if *backward {
                    for channel in 0..*depth {
                        let from = (weights.add((channel * columns + first) * taps), *taps);
                        transpose(self.isa, [count, *taps], from, |tap| {
                            panel.add((first_row(&self.slide, tap) + channel) * width)
                        });
                    }
                } else {
                    transpose(self.isa, [count, rows], (weights.add(first * rows), rows), |weight| {
                        panel.add(self.rows[weight] * width)
                    });
                }
            }
        }
    }

    fn compute(&self, launch: &Launch, band: &Band, part: usize, parts: usize) {
        let Slide { ref phases, groups, depth, columns, taps, .. } = self.slide;
        let channel = band.group * columns + band.first;
        let source = launch.input::<T>(0).as_ptr().wrapping_add(band.group * depth);
        let target = launch.output::<T>(0).as_ptr().wrapping_add(channel);
        let packed = launch.scratch::<T>().as_ptr().wrapping_add(band.offset);
        let bias = self.has_bias.then(|| launch.input::<T>(2)[channel..].as_ptr());
        phases.visit(part, parts, |phase, windows, pixels| {
            for (layer, runs) in self.layers[phase].iter().enumerate() {
                for (windows, pixels) in windows.chunks(ROWS).zip(pixels.chunks(ROWS)) {
                    let strip = Strip {
                        rows: windows.len(),
                        left: each_row(windows.len(), |row| source.wrapping_add(windows[row] * groups * depth)),
                        runs,
                        step: 1,
                        results: each_row(pixels.len(), |row| target.wrapping_add(pixels[row] * groups * columns)),
                        finish: Finish { adds: layer > 0, bias: bias.filter(|_| layer == 0) },
                    };
                    // SAFETY: a phase's taps lie on the source, and each channel of each pixel belongs to one part.
                    unsafe { self.gemm.multiply(&strip, packed, taps * depth, band.columns) };
                }
            }
        });
    }
}
