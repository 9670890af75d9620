//! Zeroed host memory, aligned to a cache line. Running out of it is an error, not an abort.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Result, error};

/// The alignment of every buffer: a cache line, and the widest vector.
pub(crate) const ALIGNMENT: usize = 64;

const HUGE_PAGE: usize = 2 << 20;

/// A block of host memory.
pub struct Memory {
    pages: Pages,
    start: usize,
    len: usize,
}

enum Pages {
    Heap(Vec<u8>),
    Mapped(MmapMut),
}

impl Memory {
    /// Allocates `len` zeroed bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        let refused = || error!(System, "cannot allocate {len} bytes; use a smaller batch or model");
        if len < HUGE_PAGE {
            let heap: Vec<u8> = bytemuck::try_zeroed_vec(len + ALIGNMENT).map_err(|()| refused())?;
            return Ok(Self { start: heap.as_ptr().align_offset(ALIGNMENT), pages: Pages::Heap(heap), len });
        }
        let map = MmapMut::map_anon(len.saturating_add(HUGE_PAGE)).map_err(|_| refused())?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Only hints. Huge pages spare strided kernels most of their TLB misses, but one at the end would be partly waste.
        #[cfg(target_os = "linux")]
        {
            let _ = map.advise(memmap2::Advice::NoHugePage);
            let _ = map.advise_range(memmap2::Advice::HugePage, start, len / HUGE_PAGE * HUGE_PAGE);
        }
        Ok(Self { start, pages: Pages::Mapped(map), len })
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let pages: &[u8] = match &self.pages {
            Pages::Heap(heap) => heap,
            Pages::Mapped(map) => map,
        };
        &pages[self.start..][..self.len]
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        let pages: &mut [u8] = match &mut self.pages {
            Pages::Heap(heap) => heap,
            Pages::Mapped(map) => map,
        };
        &mut pages[self.start..][..self.len]
    }
}
