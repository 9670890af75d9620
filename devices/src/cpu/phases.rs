//! The geometry of convolution and pooling: which pixels of a source each pixel of a target is made from.
//!
//! The target's pixels are sorted into phases, within each of which all meet the same taps. The border has phases of its
//! own, with only the taps that lie on the source. So no kernel pads an image, tests for its edge or multiplies a zero.
//! All offsets count pixels, of images that have three spatial axes.

use std::ops::Range;

use polyreme_core::ops::{Window, WindowAxis};

use super::gemm::ROWS;
use super::walk::Walk;

/// A forward convolution or pooling.
pub(super) struct Geometry {
    batch: usize,
    pub image: [usize; 3],
    pub output: [usize; 3],
    pub axes: [WindowAxis; 3],
}

#[derive(Clone, Copy)]
pub(super) struct Tap {
    /// Its place in the weights.
    pub number: usize,
    /// Its distance from the start of a window.
    pub offset: usize,
}

/// Pixels of the target that meet the same taps.
pub(super) struct Phase {
    /// Where each pixel's window starts in the source.
    pub windows: Walk,
    /// Where each pixel lies in the target.
    pub pixels: Walk,
    /// By rising offset.
    pub taps: Vec<Tap>,
}

/// One axis of a phase: `count` positions of the target, each a sum over taps of the source.
struct Line {
    count: usize,
    /// The first position in the target, and the distance to the next.
    target: [usize; 2],
    /// The distance between the windows in the source.
    stride: usize,
    /// Each tap's number, and its position in the source for the first window, by rising position.
    taps: Vec<(usize, isize)>,
}

impl Line {
    /// Its stretches over which the same taps lie on a source of that size, with those taps alone.
    fn within(&self, size: usize) -> Vec<Self> {
        let inside = |index: usize| {
            [0, size]
                .map(|edge| self.taps.partition_point(|tap| tap.1 + ((index * self.stride) as isize) < edge as isize))
        };
        let mut stretches = Vec::new();
        let mut first = 0;
        while first < self.count {
            let taps = inside(first);
            let count = (first..self.count).take_while(|&index| inside(index) == taps).count();
            let shifted = |&(number, at): &(usize, isize)| (number, at + (first * self.stride) as isize);
            stretches.push(Self {
                count,
                target: [self.target[0] + first * self.target[1], self.target[1]],
                stride: self.stride,
                taps: self.taps[taps[0]..taps[1]].iter().map(shifted).collect(),
            });
            first += count;
        }
        stretches
    }
}

fn widened<T: Copy>(items: &[T], filler: T) -> [T; 3] {
    let mut three = [filler; 3];
    three[3 - items.len()..].copy_from_slice(items);
    three
}

/// All ways to pick one item from each of three lists, the last fastest.
pub(super) fn combinations<T>([a, b, c]: [&[T]; 3]) -> impl Iterator<Item = [&T; 3]> {
    a.iter().flat_map(move |a| b.iter().flat_map(move |b| c.iter().map(move |c| [a, b, c])))
}

impl Geometry {
    /// From the shapes of a channels-last input and output.
    pub fn new(window: &Window, image: &[usize], output: &[usize]) -> Self {
        let spatial = |shape: &[usize]| widened(&shape[1..shape.len() - 1], 1);
        Self {
            batch: image[0],
            image: spatial(image),
            output: spatial(output),
            axes: widened(&window.axes, WindowAxis::POINT),
        }
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// From the image to the output.
    pub fn forward(&self) -> Phases {
        let lines = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding } = self.axes[axis];
            let taps = (0..size).map(|tap| (tap, (tap * dilation) as isize - padding[0] as isize)).collect();
            vec![Line { count: self.output[axis], target: [0, 1], stride, taps }]
        });
        self.phases(self.image, self.output, lines)
    }

    /// From the output to the image, whose positions meet the same taps if they leave the same remainder by the stride.
    pub fn backward(&self) -> Phases {
        let lines = [0, 1, 2].map(|axis| {
            let WindowAxis { size, stride, dilation, padding } = self.axes[axis];
            let line = |remainder: usize| {
                let taps =
                    (0..size).rev().map(|tap| (tap, (remainder + padding[0]) as isize - (tap * dilation) as isize));
                let taps =
                    taps.filter(|(_, at)| at % stride as isize == 0).map(|(tap, at)| (tap, at / stride as isize));
                let count = (self.image[axis] - remainder).div_ceil(stride);
                Line { count, target: [remainder, stride], stride: 1, taps: taps.collect() }
            };
            (0..stride.min(self.image[axis])).map(line).collect()
        });
        self.phases(self.output, self.image, lines)
    }

    fn phases(&self, source: [usize; 3], target: [usize; 3], lines: [Vec<Line>; 3]) -> Phases {
        let lines: [Vec<Line>; 3] =
            [0, 1, 2].map(|axis| lines[axis].iter().flat_map(|line| line.within(source[axis])).collect());
        let offset = |sizes: [usize; 3], position: [usize; 3]| {
            (0..3).fold(0, |offset, axis| offset * sizes[axis] + position[axis])
        };
        let phase = |lines: [&Line; 3]| {
            let walk = |sizes: [usize; 3], first: [usize; 3], steps: [usize; 3]| {
                let pixels = |axis: usize| sizes[axis..].iter().product::<usize>();
                let axes = (0..3).map(|axis| (lines[axis].count, (steps[axis] * pixels(axis + 1)) as isize));
                Walk::new(offset(sizes, first) as isize, std::iter::once((self.batch, pixels(0) as isize)).chain(axes))
            };
            let tap = |taps: [&(usize, isize); 3]| Tap {
                number: offset(self.axes.map(|axis| axis.size), taps.map(|tap| tap.0)),
                offset: offset(source, taps.map(|tap| tap.1 as usize)),
            };
            Phase {
                windows: walk(source, [0; 3], lines.map(|line| line.stride)),
                pixels: walk(target, lines.map(|line| line.target[0]), lines.map(|line| line.target[1])),
                taps: combinations(lines.map(|line| &line.taps[..])).map(tap).collect(),
            }
        };
        Phases {
            all: combinations(lines.each_ref().map(Vec::as_slice)).map(phase).collect(),
            pixels: self.batch * target.iter().product::<usize>(),
        }
    }
}

pub(super) struct Phases {
    pub all: Vec<Phase>,
    /// Those of the target.
    pub pixels: usize,
}

impl Phase {
    /// The same fraction of each phase lies in nearly the same images, so together they make a part.
    pub fn part(&self, part: usize, parts: usize) -> Range<usize> {
        let len = self.pixels.len();
        let bound = |part: usize| (part * len / parts).next_multiple_of(ROWS).min(len);
        bound(part)..bound(part + 1)
    }
}

impl Phases {
    /// Gives `visit` the pixels of a part, some at a time: the number of their phase, their windows and themselves.
    #[inline(always)]
    pub fn visit(&self, part: usize, parts: usize, mut visit: impl FnMut(usize, &[usize], &[usize])) {
        const AT_ONCE: usize = 16 * ROWS;
        let mut windows = [0; AT_ONCE];
        let mut pixels = [0; AT_ONCE];
        for (index, phase) in self.all.iter().enumerate() {
            let own = phase.part(part, parts);
            for first in own.clone().step_by(AT_ONCE) {
                let count = AT_ONCE.min(own.end - first);
                phase.windows.offsets(first, &mut windows[..count]);
                phase.pixels.offsets(first, &mut pixels[..count]);
                visit(index, &windows[..count], &pixels[..count]);
            }
        }
    }
}
