//! The last product and the cross-entropy, a chunk of rows at a time. Only rows whose labels count are in a chunk, so
//! the others cost nothing.

mod products;

use bytemuck::{cast_slice, cast_slice_mut};
use polyreme_core::DType;
use polyreme_core::device::{Buffer, Launch};
use polyreme_core::ops::{IGNORED_LABEL, LinearCrossEntropy, MatMul};
use products::{Exact, Factor, Job, Products};

use super::isa::vectorized;
use super::math::{from_bf16, to_bf16};
use super::number::{Float, sum};
use super::softmax::{check, largest};
use super::{CHUNK, Isa, Offer, Request, fallible, rows_per_chunk};

/// The most rows of a chunk. With so many, packing the weights for each chunk costs about a percent.
const MOST_ROWS: usize = 512;

/// The most logits of a chunk, unless a strip of rows has more.
const MOST_LOGITS: usize = 1 << 25;

pub(super) fn offer(request: Request) -> Offer {
    let &op: &LinearCrossEntropy = request.op.downcast()?;
    match request.inputs[1].dtype {
        DType::F32 => offer_float::<f32>(request, op, Exact(request.isa)),
        _ => offer_float::<f64>(request, op, Exact(request.isa)),
    }
}

/// On the instructions for `bf16`.
#[cfg(target_arch = "x86_64")]
pub(super) fn offer_pairs(request: Request) -> Offer {
    let &op: &LinearCrossEntropy = request.op.downcast()?;
    let has_wide_bias = !op.has_bias || request.inputs[3].dtype == DType::F32;
    let has_wide_sums = request.outputs.iter().skip(2 + usize::from(op.gradients.is_some_and(|own| own.rows)));
    let has_wide_rest = has_wide_sums
        .chain(&request.outputs[..1])
        .chain(&request.inputs[op.operands()..])
        .all(|ty| ty.dtype == DType::F32);
    if !(request.isa.has_bf16() && has_wide_bias && has_wide_rest && request.inputs[1].dtype == DType::Bf16) {
        return None;
    }
    offer_float::<f32>(request, op, products::Rounded { isa: request.isa, weights: request.inputs[2].dtype })
}

fn offer_float<T: Float>(request: Request, op: LinearCrossEntropy, products: impl Products<T>) -> Offer {
    let [rows, width] = request.input_sizes(1)[..] else { return None };
    let classes = request.input_sizes(2)[usize::from(!op.transposed)];
    let head = Head {
        isa: request.isa,
        products,
        op,
        width,
        classes,
        chunk_rows: (MOST_LOGITS / classes.max(1)).clamp(12, MOST_ROWS).min(rows).max(1),
        has_narrow_rows: request.inputs[1].dtype == DType::Bf16,
        has_narrow_gradient: request.outputs.get(2).is_some_and(|ty| ty.dtype == DType::Bf16),
    };
    let shapes = (1..=head.chunk_rows).flat_map(|rows| head.shapes(rows));
    let shares = shapes.map(|(op, sizes)| head.products.scratch(op, sizes)).max()?;
    fallible((head.chunk_rows * (classes + 2 * width) + shares) * size_of::<T>(), move |launch| {
        let labels = launch.input::<i64>(0);
        check(labels, classes)?;
        // SAFETY: the outputs and the scratch memory are this kernel's, and have the sizes that it was made for.
        unsafe { head.run::<T>(launch, labels) };
        Ok(())
    })
}

struct Head<P> {
    isa: Isa,
    products: P,
    op: LinearCrossEntropy,
    width: usize,
    classes: usize,
    chunk_rows: usize,
    /// Whether the rows lie in `bf16`, and whether their gradient does.
    has_narrow_rows: bool,
    has_narrow_gradient: bool,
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

impl<P: Sync> Head<P> {
    /// The ops and sizes of the products that give the logits of so many rows, the gradient of the rows, and that of the weights.
    fn shapes(&self, rows: usize) -> [(MatMul, [usize; 3]); 3] {
        let Self { width, classes, .. } = *self;
        let transposed = self.op.transposed;
        let product = |transpose_left, transpose_right, sizes| (MatMul { transpose_left, transpose_right }, sizes);
        [
            product(false, transposed, [rows, classes, width]),
            product(false, !transposed, [rows, width, classes]),
            product(true, false, if transposed { [classes, width, rows] } else { [width, classes, rows] }),
        ]
    }

    unsafe fn run<T: Float>(&self, launch: &Launch, labels: &[i64])
    where
        P: Products<T>,
    {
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
            unsafe { self.chunk::<T>(launch, &picked[..len], number == 0) };
        }
    }

    unsafe fn chunk<T: Float>(&self, launch: &Launch, picked: &[usize], is_first: bool)
    where
        P: Products<T>,
    {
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
        let [of_logits, of_rows, of_weights] = self.shapes(len);
        let [to_rows, to_weights, to_bias] = self.op.gradients.unwrap_or_default().outputs();
        // SAFETY: the caller's promise. Each step has ended before the next reads what it has written.
        unsafe {
            self.pick_rows(launch, chunk);
            let rows = Factor::Scratch(finished(chunk.rows));
            let bias = self.op.has_bias.then(|| launch.input(3));
            let job = Job {
                factors: [rows, Factor::Weights],
                bias,
                result: chunk.logits,
                scratch: chunk.shares,
                adds: false,
            };
            self.products.multiply(launch, of_logits, job);
            self.losses(launch, chunk);

            let to_logits = Factor::Scratch(finished(chunk.logits));
            let job = Job { bias: None, ..job };
            if let Some(output) = to_rows {
                self.products.multiply(
                    launch,
                    of_rows,
                    Job { factors: [to_logits, Factor::Weights], result: chunk.to_rows, ..job },
                );
                self.return_rows(launch, chunk, output);
            }
            if let Some(output) = to_weights {
                let factors = if self.op.transposed { [to_logits, rows] } else { [rows, to_logits] };
                self.products.multiply(
                    launch,
                    of_weights,
                    Job { factors, result: launch.output(output), adds: !is_first, ..job },
                );
            }
            if let Some(output) = to_bias {
                self.add_rows(launch, finished(chunk.logits), launch.output(output));
            }
        }
    }

    unsafe fn pick_rows<T: Float>(&self, launch: &Launch, chunk: Chunk<T>) {
        for (index, &row) in chunk.picked.iter().enumerate() {
            // SAFETY: the caller's promise.
            let own = unsafe { chunk.rows.write(index * self.width, self.width) };
            if self.has_narrow_rows {
                let narrow = &launch.input::<u16>(1)[row * self.width..];
                cast_slice_mut(own).iter_mut().zip(narrow).for_each(|(own, &bits)| *own = from_bf16(bits));
            } else {
                own.copy_from_slice(&launch.input(1)[row * self.width..][..self.width]);
            }
        }
    }

    unsafe fn return_rows<T: Float>(&self, launch: &Launch, chunk: Chunk<T>, output: usize) {
        for (index, &row) in chunk.picked.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let own = chunk.to_rows.read(index * self.width, self.width);
                if self.has_narrow_gradient {
                    let narrow = launch.output::<u16>(output).write(row * self.width, self.width);
                    narrow.iter_mut().zip(cast_slice(own)).for_each(|(bits, &own)| *bits = to_bf16(own));
                } else {
                    launch.output(output).write(row * self.width, self.width).copy_from_slice(own);
                }
            }
        }
    }

    /// Writes the losses and hits of a chunk, and turns its logits into their gradient if there is one.
    unsafe fn losses<T: Float>(&self, launch: &Launch, chunk: Chunk<T>) {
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
    unsafe fn add_rows<T: Float>(&self, launch: &Launch, rows: &[T], sums: Buffer<T>) {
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
