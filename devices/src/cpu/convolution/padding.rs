//! Surrounds images with zeros, so that the products need no test for the border.

use polyreme_core::device::Launch;

use crate::cpu::image::Images;
use crate::cpu::number::Float;
use crate::cpu::rows_per_chunk;

pub(super) struct Padding {
    source: Images,
    before: [usize; 3],
    pub padded: Images,
}

impl Padding {
    pub fn new(source: Images, margins: [[usize; 2]; 3]) -> Self {
        let sizes = [0, 1, 2].map(|axis| margins[axis][0] + source.sizes[axis] + margins[axis][1]);
        Self { source, before: margins.map(|margin| margin[0]), padded: Images { sizes, ..source } }
    }

    /// The elements that it takes at the start of the scratch memory. What follows them stays aligned.
    pub fn scratch(&self) -> usize {
        if self.padded == self.source { 0 } else { self.padded.len().next_multiple_of(16) }
    }

    /// The first input, padded.
    ///
    /// # Safety
    /// Nothing else uses that part of the scratch memory.
    pub unsafe fn apply<'a, T: Float>(&self, launch: &Launch<'a>) -> &'a [T] {
        let source = launch.input::<T>(0);
        if self.scratch() == 0 {
            return source;
        }
        let ([depth, height, width], channels) = (self.padded.sizes, self.source.channels);
        let (line, lines, band) =
            (width * channels, self.source.batch * depth * height, rows_per_chunk(width * channels));
        let (image, strides) = self.source.strides();
        launch.workers.each(lines.div_ceil(band), |part| {
            for index in part * band..lines.min((part + 1) * band) {
                // SAFETY: each line is written by one part.
                let to = unsafe { launch.scratch::<T>().write(index * line, line) };
                let [z, y] = [
                    (index / height % depth).wrapping_sub(self.before[0]),
                    (index % height).wrapping_sub(self.before[1]),
                ];
                if z >= self.source.sizes[0] || y >= self.source.sizes[1] {
                    to.fill(T::ZERO);
                    continue;
                }
                let (left, rest) = to.split_at_mut(self.before[2] * channels);
                let (middle, right) = rest.split_at_mut(strides[1]);
                left.fill(T::ZERO);
                middle.copy_from_slice(
                    &source[index / (height * depth) * image + z * strides[0] + y * strides[1]..][..strides[1]],
                );
                right.fill(T::ZERO);
            }
        });
        // SAFETY: the parts have ended.
        unsafe { launch.scratch::<T>().read(0, self.padded.len()) }
    }
}
