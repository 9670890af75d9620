//! Convolutions as matrix products whose left rows are windows of the image, read where they lie.

mod padding;
mod sweep;
mod weights;

use polyreme_core::ops::{Conv, ConvInputGrad, ConvWeightGrad, WindowAxis};

use super::gemm::Multiply;
use super::image::{Images, axes};
use super::walk::Walk;
use super::{Offer, Request};
use padding::Padding;
use sweep::{Phase, Sweep};

/// The sizes of a forward convolution.
#[derive(Clone, Copy)]
struct Geometry {
    image: Images,
    output: Images,
    axes: [WindowAxis; 3],
    groups: usize,
}

pub(super) fn offer<T: Multiply>(request: Request) -> Offer {
    let geometry = |conv: &Conv, image: &[usize], output: &[usize]| Geometry {
        image: Images::new(image),
        output: Images::new(output),
        axes: axes(&conv.window),
        groups: conv.groups,
    };
    let (input, output) = (request.input_sizes(0), request.output_sizes(0));
    if let Some(conv) = request.op.downcast() {
        geometry(conv, &input, &output).forward().kernel::<T>(request)
    } else if let Some(ConvInputGrad { conv, .. }) = request.op.downcast() {
        geometry(conv, &output, &input).backward().kernel::<T>(request)
    } else {
        let ConvWeightGrad { conv, .. } = request.op.downcast()?;
        weights::offer::<T>(request, geometry(conv, &input, &request.input_sizes(1)).forward())
    }
}

/// All ways to pick one item from each of three lists, the last fastest.
fn combinations<T>([a, b, c]: [&[T]; 3]) -> impl Iterator<Item = [&T; 3]> {
    a.iter().flat_map(move |a| b.iter().flat_map(move |b| c.iter().map(move |c| [a, b, c])))
}

/// One axis of a phase: `count` positions of the target, each a sum over taps of the source.
struct Line {
    count: usize,
    /// The first position in the target, and the distance to the next.
    target: [usize; 2],
    /// The distance between the windows in the source.
    stride: usize,
    /// Each tap's number, and its position in the source for the first window.
    taps: Vec<(usize, isize)>,
}

impl Geometry {
    fn forward(&self) -> Sweep {
        let lines = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding } = self.axes[axis];
            let taps = (0..size).map(|tap| (tap, (tap * dilation) as isize - padding[0] as isize)).collect();
            vec![Line { count: self.output.sizes[axis], target: [0, 1], stride, taps }]
        });
        let taps = self.taps();
        self.sweep(self.image, self.output, lines, [taps, self.image.channels / self.groups * taps])
    }

    /// The image's positions that leave the same remainder by the stride meet the same taps. So the gradient is one
    /// dense convolution for each remainder, and multiplies no inserted zero.
    fn backward(&self) -> Sweep {
        let lines = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding } = self.axes[axis];
            let line = |remainder: usize| {
                let taps =
                    (0..size).rev().map(|tap| (tap, (remainder + padding[0]) as isize - (tap * dilation) as isize));
                let taps =
                    taps.filter(|(_, at)| at % stride as isize == 0).map(|(tap, at)| (tap, at / stride as isize));
                let count = (self.image.sizes[axis] - remainder).div_ceil(stride);
                Line { count, target: [remainder, stride], stride: 1, taps: taps.collect() }
            };
            (0..stride.min(self.image.sizes[axis])).map(line).collect()
        });
        let taps = self.taps();
        self.sweep(self.output, self.image, lines, [self.image.channels / self.groups * taps, taps])
    }

    fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    fn sweep(&self, source: Images, target: Images, lines: [Vec<Line>; 3], weight_strides: [usize; 2]) -> Sweep {
        let margins = [0, 1, 2].map(|axis| {
            let reach = |line: &Line| {
                let last = (line.count.saturating_sub(1) * line.stride) as isize;
                line.taps.iter().map(|&(_, at)| [-at, at + last + 1 - source.sizes[axis] as isize]).collect::<Vec<_>>()
            };
            let reaches: Vec<[isize; 2]> = lines[axis].iter().flat_map(reach).collect();
            [0, 1].map(|side| reaches.iter().map(|reach| reach[side]).fold(0, isize::max) as usize)
        });
        let padding = Padding::new(source, margins);
        let ((source_image, source_strides), (target_image, target_strides)) =
            (padding.padded.strides(), target.strides());
        let phase = |lines: [&Line; 3]| {
            let walk = |first: usize, image: usize, stride: &dyn Fn(usize) -> usize| {
                let axes = (0..3).map(|axis| (lines[axis].count, stride(axis) as isize));
                Walk::new(first as isize, std::iter::once((source.batch, image as isize)).chain(axes))
            };
            let tap = |taps: [&(usize, isize); 3]| {
                let number = (0..3).fold(0, |number, axis| number * self.axes[axis].size + taps[axis].0);
                let position = |axis: usize| margins[axis][0].wrapping_add_signed(taps[axis].1);
                (number, (0..3).map(|axis| position(axis) * source_strides[axis]).sum())
            };
            let first = (0..3).map(|axis| lines[axis].target[0] * target_strides[axis]).sum();
            Phase {
                windows: walk(0, source_image, &|axis| lines[axis].stride * source_strides[axis]),
                pixels: walk(first, target_image, &|axis| lines[axis].target[1] * target_strides[axis]),
                taps: combinations(lines.map(|line| &line.taps[..])).map(tap).collect(),
            }
        };
        let phases = combinations(lines.each_ref().map(Vec::as_slice)).map(phase).collect();
        let (depth, columns) = (source.channels / self.groups, target.channels / self.groups);
        Sweep { padding, phases, groups: self.groups, depth, columns, taps: self.taps(), weight_strides }
    }
}
