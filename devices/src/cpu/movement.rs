//! Kernels that move elements without looking at them.

use polyreme_core::device::Launch;
use polyreme_core::ops::{Broadcast, Concat, Slice, Split, Transpose, Unslice};

use super::transpose::transpose;
use super::walk::{Walk, strides};
use super::{CHUNK, Offer, Request, fill_chunks, kernel, rows_per_chunk};

pub(super) fn offer(request: Request) -> Offer {
    let op = request.op;
    let size = request.outputs[0].dtype.size();
    if op.downcast::<Broadcast>().is_some() {
        gather(size, vec![Walk::broadcast(&request.input_sizes(0), &request.output_sizes(0))])
    } else if let Some(Transpose { axes }) = op.downcast() {
        let sizes = request.input_sizes(0);
        let strides = strides(&sizes);
        let walk = Walk::new(0, axes.iter().map(|&axis| (sizes[axis], strides[axis])));
        match walk.axes[..] {
            [.., (_, 1), _] if size == 4 => transpose_matrices(request, walk),
            _ => gather(size, vec![walk]),
        }
    } else if let Some(slice) = op.downcast() {
        gather(size, vec![walk_of(slice, &request.input_sizes(0))])
    } else if let Some(Split { axis, sizes }) = op.downcast() {
        gather(size, parts(*axis, sizes.iter().map(|size| size.size()), &request.input_sizes(0)))
    } else if let Some(&Concat { axis }) = op.downcast() {
        let lens = (0..request.inputs.len()).map(|index| request.input_sizes(index)[axis]);
        let walks = parts(axis, lens, &request.output_sizes(0));
        kernel(0, move |launch| scatter(launch, size, &walks))
    } else {
        let Unslice { slice, .. } = op.downcast()?;
        let walks = [walk_of(slice, &request.output_sizes(0))];
        kernel(0, move |launch| {
            fill_chunks(launch, CHUNK * size, |_, bytes: &mut [u8]| bytes.fill(0));
            scatter(launch, size, &walks);
        })
    }
}

fn walk_of(slice: &Slice, sizes: &[usize]) -> Walk {
    let mut axes: Vec<(usize, isize)> = sizes.iter().copied().zip(strides(sizes)).collect();
    let stride = axes[slice.axis].1;
    let start = slice.start.size();
    let len = slice.len.size();
    // With fewer than two positions the step is never taken, and may be anything.
    axes[slice.axis] = (len, if len > 1 { stride * slice.step } else { stride });
    Walk::new(if len > 0 { start as isize * stride } else { 0 }, axes)
}

fn parts(axis: usize, lens: impl Iterator<Item = usize>, whole: &[usize]) -> Vec<Walk> {
    let slices = lens.scan(0, |end, len| Some(Slice::run(axis, std::mem::replace(end, *end + len), len)));
    slices.map(|slice| walk_of(&slice, whole)).collect()
}

/// Calls `copy` with each walk's number, and the start and length of each chunk of it.
fn each_chunk(launch: &Launch, walks: &[Walk], copy: impl Fn(usize, usize, usize) + Sync) {
    for (index, len) in walks.iter().map(Walk::len).enumerate() {
        launch.workers.each(len.div_ceil(CHUNK), |chunk| copy(index, chunk * CHUNK, CHUNK.min(len - chunk * CHUNK)));
    }
}

/// Fills each output from its walk over the input.
fn gather(size: usize, walks: Vec<Walk>) -> Offer {
    kernel(0, move |launch| {
        each_chunk(launch, &walks, |index, start, len| {
            let to = launch.output::<u8>(index).part(start * size, len * size);
            // SAFETY: the shape rule keeps the walk inside the input, and the chunks are disjoint.
            unsafe { walks[index].gather(size, launch.input::<u8>(0).as_ptr(), start, len, to.as_ptr()) };
        });
    })
}

/// Puts each input on its walk over the output.
fn scatter(launch: &Launch, size: usize, walks: &[Walk]) {
    each_chunk(launch, walks, |index, start, len| {
        let from = &launch.input::<u8>(index)[start * size..][..len * size];
        // SAFETY: the shape rule keeps the walk inside the output, and no position is on two walks, or twice on one.
        unsafe { walks[index].scatter(size, from.as_ptr(), start, len, launch.output::<u8>(0).as_ptr()) };
    });
}

/// A walk whose second last axis is the dense one: a stack of matrices to transpose.
fn transpose_matrices(request: Request, walk: Walk) -> Offer {
    let [ref outer @ .., (lines, _), (width, stride)] = walk.axes[..] else { return None };
    let isa = request.isa;
    let stack = Walk::new(0, outer.iter().copied());
    let band = rows_per_chunk(width).next_multiple_of(16);
    kernel(0, move |launch| {
        fill_chunks(launch, band * width, |start, output: &mut [u32]| {
            let mut line = start / width;
            let end = (start + output.len()) / width;
            while line < end {
                let count = (lines - line % lines).min(end - line);
                let from = &launch.input::<u32>(0)[stack.offset(line / lines) + line % lines..];
                let to = output[line * width - start..][..count * width].as_mut_ptr();
                // SAFETY: these are `count` lines of one matrix, in the input and in this chunk of the output.
                unsafe {
                    transpose(isa, [width, count], (from.as_ptr(), stride as usize), |line| to.add(line * width))
                };
                line += count;
            }
        });
    })
}
