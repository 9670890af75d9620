//! Slides packed weights over images: the forward convolution, and the gradient of its image.

use polyreme_core::device::Launch;

use super::Slide;
use crate::cpu::gemm::{Block, Finish, Gemm, Matrix, Multiply, Prefetch, ROWS, Run, Strip, each_row};
use crate::cpu::phases::Phase;
use crate::cpu::transpose::transpose;
use crate::cpu::{CHUNK, Isa, Offer, Request, kernel, rows_per_chunk};

/// The rows of the packed weights that some pixels go through before any goes on, so that they stay in the cache.
const LAYER: usize = 640;

/// The multiply-adds below which a part is not cut further for more threads.
const SMALLEST_PART: usize = 1 << 18;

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
    let Slide { groups, depth, columns, taps, .. } = slide;
    let gemm = T::gemm(request.isa);
    let sweep = Sweep {
        isa: request.isa,
        gemm,
        has_bias: request.inputs.len() == 3,
        layers: slide.phases.all.iter().map(|phase| layers(&slide, phase)).collect(),
        rows: (0..taps * depth).map(|weight| weight % taps * depth + weight / taps).collect(),
        slide,
    };
    kernel(groups * taps * depth * gemm.padded(columns) * size_of::<T>(), move |launch| sweep.run(launch))
}

/// The first packed row of a tap. They are in the order of the source's pixels, so that neighbours make one run.
fn first_row(slide: &Slide, tap: usize) -> usize {
    slide.depth * if slide.backward { slide.taps - 1 - tap } else { tap }
}

fn layers(slide: &Slide, phase: &Phase) -> Vec<Vec<Run>> {
    let mut layers = vec![Vec::<Run>::new()];
    let mut filled = 0;
    for (tap, done) in phase.taps.iter().flat_map(|tap| (0..slide.depth).step_by(LAYER).map(move |done| (tap, done))) {
        let offset = tap.offset * slide.groups * slide.depth + done;
        let len = LAYER.min(slide.depth - done);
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
    fn run(&self, launch: &Launch) {
        let Slide { ref phases, groups, depth, columns, taps, .. } = self.slide;
        let workers = launch.workers;
        let panel = self.gemm.panel();
        let rows = (taps * depth).max(1);
        let mut width = (Block::BYTES / size_of::<T>() / rows / panel).max(1) * panel;
        let worthwhile = (1 << 21) / (rows * width.min(columns)).max(1);
        let mut parts = phases.pixels.div_ceil(worthwhile.clamp(16 * ROWS, 64 * ROWS));
        let bands = |width: usize| groups * columns.div_ceil(width);
        while parts * bands(width) < workers.enough_parts() {
            let pixels = phases.pixels / parts.max(1);
            if pixels * rows * width.min(columns) <= SMALLEST_PART {
                break;
            } else if width > panel {
                width = width.div_ceil(2).next_multiple_of(panel);
            } else if pixels > 4 * ROWS {
                parts += 1;
            } else if width > self.gemm.padded(1) {
                width /= 2;
            } else {
                break;
            }
        }

        let bands = bands(width);
        let together = rows_per_chunk(rows * width.min(columns));
        let slices = if parts > 1 && width >= panel && rows * panel >= 2 * CHUNK { self.gemm.vectors() } else { 1 };
        workers.each(bands.div_ceil(together) * slices, |part| {
            for number in (part / slices * together..bands).take(together) {
                let band = self.band(number, width);
                self.pack(launch, &band, part % slices, slices);
                if parts == 1 {
                    self.compute(launch, &band, 0, 1);
                }
            }
        });

        // By image, as other kernels split their work, unless it is the weights that do not fit the cache.
        let by_image = launch.scratch::<u8>().len() <= 3 * Block::BYTES;
        workers.each(if parts == 1 { 0 } else { parts * bands }, |index| {
            let (band, part) = if by_image { (index % bands, index / bands) } else { (index / parts, index % parts) };
            self.compute(launch, &self.band(band, width), part, parts)
        });
    }

    fn band(&self, number: usize, width: usize) -> Band {
        let Slide { depth, columns, taps, .. } = self.slide;
        let group = number / columns.div_ceil(width);
        let first = number % columns.div_ceil(width) * width;
        let offset = (group * self.gemm.padded(columns) + first) * taps * depth;
        Band { group, first, columns: width.min(columns - first), offset }
    }

    /// Packs one of so many `slices` of a band.
    fn pack(&self, launch: &Launch, band: &Band, slice: usize, slices: usize) {
        let gemm = self.gemm;
        let Slide { backward, depth, columns, taps, .. } = &self.slide;
        let rows = taps * depth;
        let packed = launch.scratch::<T>().part(band.offset, rows * gemm.padded(band.columns)).as_ptr();
        let weights = launch.input::<T>(1)[band.group * rows * columns..].as_ptr();
        let own = |len: usize, slices: usize| slice.min(slices) * len / slices..(slice + 1).min(slices) * len / slices;
        // SAFETY: all of this lies inside the weights of one group, and each slice has its own scratch memory.
        unsafe {
            if *backward && *taps == 1 {
                let own = own(rows, slices);
                let start = weights.wrapping_add(own.start * columns + band.first);
                let right = Matrix { start, depth: own.len(), width: band.columns, strides: [*columns, 1] };
                return gemm.pack(right, packed, own.start, rows);
            }
            for column in (0..band.columns).step_by(gemm.panel()) {
                let count = gemm.panel().min(band.columns - column);
                let first = band.first + column;
                let width = gemm.padded(count);
                let panel = packed.add(column * rows);
                let slices = if count == gemm.panel() { slices } else { 1 };
                if count < width && slice == 0 {
                    panel.write_bytes(0, rows * width);
                }
                if *backward {
                    for channel in own(*depth, slices) {
                        let from = (weights.add((channel * columns + first) * taps), *taps);
                        transpose(self.isa, [count, *taps], from, |tap| {
                            panel.add((first_row(&self.slide, tap) + channel) * width)
                        });
                    }
                } else {
                    let own = own(count, slices);
                    transpose(self.isa, [own.len(), rows], (weights.add((first + own.start) * rows), rows), |weight| {
                        panel.add(self.rows[weight] * width + own.start)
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
            let is_dense = taps * groups == 1 && depth <= LAYER && phases.all[phase].windows.step() == 1;
            let prefetch = if is_dense { Prefetch::LaterRows } else { Prefetch::Nothing };
            for (layer, runs) in self.layers[phase].iter().enumerate() {
                for (windows, pixels) in windows.chunks(ROWS).zip(pixels.chunks(ROWS)) {
                    let strip = Strip {
                        rows: windows.len(),
                        left: each_row(windows.len(), |row| source.wrapping_add(windows[row] * groups * depth)),
                        runs,
                        step: 1,
                        prefetch,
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
