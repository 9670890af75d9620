//! A strided path through memory. Broadcasts, transposes, slices and convolution windows are all such paths.

use smallvec::SmallVec;

/// Visits the offsets, in elements, of a box of positions, last axis fastest.
#[derive(Clone, Debug)]
pub(super) struct Walk {
    pub first: isize,
    /// Size and stride of each axis; at least one. Axes that continue one another are merged.
    pub axes: SmallVec<[(usize, isize); 4]>,
}

/// The strides of a dense row-major array.
pub(super) fn strides(sizes: &[usize]) -> Vec<isize> {
    (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl Walk {
    pub fn new(first: isize, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut merged: SmallVec<[(usize, isize); 4]> = SmallVec::new();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
                _ => merged.push((size, stride)),
            }
        }
        if merged.is_empty() {
            merged.push((1, 1));
        }
        Self { first, axes: merged }
    }

    /// For each element of a tensor of shape `to`, the element of shape `from` that broadcasts to it.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        let own = from.iter().zip(strides(from)).map(|(&size, stride)| if size == 1 { 0 } else { stride });
        Self::new(0, to.iter().copied().zip(std::iter::repeat_n(0, to.len() - from.len()).chain(own)))
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// The distance between neighbours within a run.
    pub fn step(&self) -> isize {
        self.axes[self.axes.len() - 1].1
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.axes[..], [(_, 1)])
    }

    /// After how many positions the offsets repeat.
    pub fn period(&self) -> usize {
        self.axes.iter().skip_while(|axis| axis.1 == 0).map(|axis| axis.0).product()
    }

    /// The offset of one position.
    pub fn offset(&self, position: usize) -> usize {
        let mut found = 0;
        self.runs(position, 1, |_, offset, _| found = offset);
        found
    }

    /// Cuts `count` positions from `start` into evenly spaced runs, and gives for each how many positions came before
    /// it, its first offset and its length.
    #[inline(always)]
    pub fn runs(&self, start: usize, count: usize, mut run: impl FnMut(usize, usize, usize)) {
        let Some((&(width, step), outer)) = self.axes.split_last().filter(|_| count > 0) else { return };
        let mut counters: SmallVec<[usize; 8]> = SmallVec::from_elem(0, outer.len());
        let mut row = start / width;
        let mut column = start % width;
        let mut offset = self.first;
        for (counter, &(size, stride)) in counters.iter_mut().zip(outer).rev() {
            (row, *counter) = (row / size, row % size);
            offset += *counter as isize * stride;
        }
        let mut done = 0;
        while done < count {
            let len = (width - column).min(count - done);
            run(done, (offset + column as isize * step) as usize, len);
            done += len;
            column = 0;
            for (counter, &(size, stride)) in counters.iter_mut().zip(outer).rev() {
                *counter += 1;
                offset += stride;
                if *counter < size {
                    break;
                }
                *counter = 0;
                offset -= size as isize * stride;
            }
        }
    }

    /// Writes the offsets of the positions from `start`.
    pub fn offsets(&self, start: usize, out: &mut [usize]) {
        let step = self.step();
        self.runs(start, out.len(), |done, offset, len| {
            for (index, slot) in out[done..][..len].iter_mut().enumerate() {
                *slot = offset.wrapping_add_signed(index as isize * step);
            }
        });
    }

    /// Copies `count` elements of `size` bytes, from position `start` of this walk over `from`, densely into `to`.
    ///
    /// # Safety
    /// Both are valid and aligned for those elements, and do not overlap.
    pub unsafe fn gather(&self, size: usize, from: *const u8, start: usize, count: usize, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.transfer::<false>(size, from.cast_mut(), start, count, to) }
    }

    /// The reverse of [`Self::gather`]: copies dense elements to positions of this walk over `to`.
    ///
    /// # Safety
    /// As for [`Self::gather`].
    pub unsafe fn scatter(&self, size: usize, from: *const u8, start: usize, count: usize, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.transfer::<true>(size, to, start, count, from.cast_mut()) }
    }

    unsafe fn transfer<const SCATTER: bool>(
        &self,
        size: usize,
        strided: *mut u8,
        start: usize,
        count: usize,
        dense: *mut u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match size {
                1 => self.transfer_words::<u8, SCATTER>(strided, start, count, dense),
                2 => self.transfer_words::<u16, SCATTER>(strided.cast(), start, count, dense.cast()),
                4 => self.transfer_words::<u32, SCATTER>(strided.cast(), start, count, dense.cast()),
                _ => self.transfer_words::<u64, SCATTER>(strided.cast(), start, count, dense.cast()),
            }
        }
    }

    unsafe fn transfer_words<W: Copy, const SCATTER: bool>(
        &self,
        strided: *mut W,
        start: usize,
        count: usize,
        dense: *mut W,
    ) {
        let step = self.step();
        // SAFETY: each run lies within what the caller has promised.
        self.runs(start, count, |done, offset, len| unsafe {
            let strided = strided.add(offset);
            let dense = dense.add(done);
            match (step, SCATTER) {
                (1, false) => dense.copy_from_nonoverlapping(strided, len),
                (1, true) => strided.copy_from_nonoverlapping(dense, len),
                (0, false) => {
                    let word = *strided;
                    (0..len).for_each(|index| dense.add(index).write(word));
                }
                (_, false) => (0..len).for_each(|index| dense.add(index).write(*strided.offset(index as isize * step))),
                (_, true) => (0..len).for_each(|index| strided.offset(index as isize * step).write(*dense.add(index))),
            }
        });
    }
}
