//! The last product and the cross-entropy, a chunk of rows at a time. Only rows whose labels count are in a chunk, so
//! the others cost nothing.

use polyreme_core::DType;
use polyreme_core::device::{Buffer, Launch};
use polyreme_core::ops::{IGNORED_LABEL, LinearCrossEntropy, MatMul};

use super::gemm::{Gemm, Multiply};
use super::isa::vectorized;
use super::matmul::{Multiplier, Operands};
use super::number::sum;
use super::softmax::{check, largest};
use super::{CHUNK, Isa, Offer, Request, fallible, rows_per_chunk};

/// The most rows of a chunk. With so many, packing the weights for each chunk costs about a percent.
const MOST_ROWS: usize = 512;

/// The most logits of a chunk, unless a strip of rows has more.
const MOST_LOGITS: usize = 1 << 25;

pub(super) fn offer(request: Request) -> Offer {
    let &op: &LinearCrossEntropy = request.op.downcast()?;
    match request.inputs[1].dtype {
        DType::F32 => offer_float::<f32>(request, op),
        _ => offer_float::<f64>(request, op),
    }
}

fn offer_float<T: Multiply>(request: Request, op: LinearCrossEntropy) -> Offer {
    let isa = request.isa;
    let [rows, width] = request.input_sizes(1)[..] else { return None };
    let classes = request.input_sizes(2)[usize::from(!op.transposed)];
    let rounding = op.rounds.then(|| T::rounding_gemm(isa)).flatten();
    let head = Head {
        isa,
        gemm: rounding.unwrap_or_else(|| T::gemm(isa)),
        op,
        width,
        classes,
        chunk_rows: (MOST_LOGITS / classes.max(1)).clamp(12, MOST_ROWS).min(rows).max(1),
    };
    let shares = (1..=head.chunk_rows).flat_map(|rows| head.products(rows)).map(|product| product.scratch()).max()?;
    fallible((head.chunk_rows * (classes + 2 * width) + shares) * size_of::<T>(), move |launch| {
        let labels = launch.input::<i64>(0);
        check(labels, classes)?;
        // SAFETY: the outputs and the scratch memory are this kernel's, and have the sizes that it was made for.
        unsafe { head.run(launch, labels) };
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Head<T: 'static> {
    isa: Isa,
    gemm: Gemm<T>,
    op: LinearCrossEntropy,
    width: usize,
    classes: usize,
    chunk_rows: usize,
}

/// The parts of the scratch memory, for one chunk.
#[derive(Clone, Copy)]
struct Chunk<'a, T> {
    /// Which rows of the input it has.
    picked: &'a [usize],
    rows: Buffer<'a, T>,
    /// The logits, and later their gradient.
    logits: Buffer<'a, T>,
    to_rows: Buffer<'a, T>,
    shares: Buffer<'a, T>,
}

unsafe fn whole<'a, T: bytemuck::Pod>(buffer: Buffer<'a, T>) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { buffer.write(0, buffer.len()) }
}

unsafe fn finished<'a, T: bytemuck::Pod>(buffer: Buffer<'a, T>) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { buffer.read(0, buffer.len()) }
}

impl<T: Multiply> Head<T> {
    /// Those that give the logits of so many rows, the gradient of the rows, and that of the weights.
    fn products(&self, rows: usize) -> [Multiplier<T>; 3] {
        let Self { width, classes, .. } = *self;
        let transposed = self.op.transposed;
        let product = |transpose_left, transpose_right, sizes| {
            Multiplier::of_matrices(self.isa, self.gemm, MatMul { transpose_left, transpose_right }, sizes)
        };
        [
            product(false, transposed, [rows, classes, width]),
            product(false, !transposed, [rows, width, classes]),
            product(true, false, if transposed { [classes, width, rows] } else { [width, classes, rows] }),
        ]
    }

    unsafe fn run(&self, launch: &Launch, labels: &[i64]) {
        let counted = || (0..labels.len()).filter(|&row| labels[row] != IGNORED_LABEL);
        let count = counted().count();
        let [to_rows, to_weights, to_bias] = self.op.gradients.unwrap_or_default().outputs();
        // The first chunk writes all of the weights' gradient.
        let zeroed = [Some(0), Some(1), to_rows, to_weights.filter(|_| count == 0), to_bias];
        for output in zeroed.into_iter().flatten() {
            // SAFETY: the caller's promise.
            unsafe { whole(launch.output::<u8>(output)) }.fill(0);
        }
        let chunks = count.div_ceil(self.chunk_rows);
        let mut remaining = counted();
        let mut picked = [0; MOST_ROWS];
        for number in 0..chunks {
            let len = count * (number + 1) / chunks - count * number / chunks;
            picked[..len].iter_mut().zip(&mut remaining).for_each(|(slot, row)| *slot = row);
            // SAFETY: the caller's promise.
            unsafe { self.chunk(launch, &picked[..len], number == 0) };
        }
    }

    unsafe fn chunk(&self, launch: &Launch, picked: &[usize], is_first: bool) {
        let Self { width, classes, .. } = *self;
        let scratch = launch.scratch::<T>();
        let len = picked.len();
        let fixed = self.chunk_rows * (classes + 2 * width);
        let chunk = Chunk {
            picked,
            logits: scratch.part(0, len * classes),
            rows: scratch.part(self.chunk_rows * classes, len * width),
            to_rows: scratch.part(self.chunk_rows * (classes + width), len * width),
            shares: scratch.part(fixed, scratch.len() - fixed),
        };
        let [all_rows, weights] = [1, 2].map(|index| launch.input::<T>(index));
        let [logits, rows_gradient, weights_gradient] = self.products(len);
        let [to_rows, to_weights, to_bias] = self.op.gradients.unwrap_or_default().outputs();
        // SAFETY: the caller's promise. Each step has ended before the next reads what it has written.
        unsafe {
            for (index, &row) in picked.iter().enumerate() {
                chunk.rows.write(index * width, width).copy_from_slice(&all_rows[row * width..][..width]);
            }
            let forward = Operands {
                left: finished(chunk.rows),
                right: weights,
                bias: self.op.has_bias.then(|| launch.input(3)),
                result: chunk.logits,
                scratch: chunk.shares,
                adds: false,
                rounds: false,
            };
            logits.run(launch.workers, forward);
            self.losses(launch, chunk);

            let backward = Operands { left: finished(chunk.logits), bias: None, ..forward };
            if let Some(output) = to_rows {
                rows_gradient.run(launch.workers, Operands { result: chunk.to_rows, ..backward });
                for (index, &row) in picked.iter().enumerate() {
                    let own = chunk.to_rows.read(index * width, width);
                    launch.output::<T>(output).write(row * width, width).copy_from_slice(own);
                }
            }
            if let Some(output) = to_weights {
                let [left, right] =
                    if self.op.transposed { [backward.left, forward.left] } else { [forward.left, backward.left] };
                let operands = Operands { left, right, result: launch.output(output), adds: !is_first, ..backward };
                weights_gradient.run(launch.workers, operands);
            }
            if let Some(output) = to_bias {
                self.add_rows(launch, backward.left, launch.output(output));
            }
        }
    }

    /// Writes the losses and hits of a chunk, and turns its logits into their gradient if there is one.
    unsafe fn losses(&self, launch: &Launch, chunk: Chunk<T>) {
        let labels = launch.input::<i64>(0);
        let to_losses = self.op.gradients.map(|_| launch.input::<T>(self.op.operands()));
        let band = rows_per_chunk(self.classes);
        launch.workers.each(chunk.picked.len().div_ceil(band), |part| {
            vectorized!(self.isa, T, |fma| {
                for (index, &row) in chunk.picked.iter().enumerate().skip(part * band).take(band) {
                    // SAFETY: each part has its own rows of the chunk, and so of the outputs.
                    let logits = unsafe { chunk.logits.write(index * self.classes, self.classes) };
                    let label = labels[row] as usize;
                    let top = largest(logits);
                    let margin = logits[label] - top;
                    let is_hit = margin == T::ZERO && largest(&logits[..label]) < top;
                    logits.iter_mut().for_each(|logit| *logit = (*logit - top).quick_exp(fma));
                    let total = logits.chunks(512).fold(T::ZERO, |total, part| total + sum([part; 2], |x, _| x));
                    // SAFETY: likewise.
                    unsafe {
                        launch.output::<T>(0).write(row, 1)[0] = total.ln() - margin;
                        launch.output::<u8>(1).write(row, 1)[0] = is_hit.into();
                    }
                    if let Some(to_losses) = to_losses {
                        let factor = to_losses[row] / total;
                        logits.iter_mut().for_each(|share| *share = *share * factor);
                        logits[label] = logits[label] - to_losses[row];
                    }
                }
            })
        });
    }

    /// Adds each of some rows of logits to `sums`.
    unsafe fn add_rows(&self, launch: &Launch, rows: &[T], sums: Buffer<T>) {
        let band = CHUNK / 16;
        launch.workers.each(self.classes.div_ceil(band), |part| {
            // SAFETY: each part has its own classes.
            let sums = unsafe { sums.write(part * band, band.min(self.classes - part * band)) };
            vectorized!(self.isa, T, {
                for row in rows.chunks_exact(self.classes) {
                    sums.iter_mut().zip(&row[part * band..]).for_each(|(sum, &term)| *sum += term);
                }
            })
        });
    }
}
