//! Where tiles lie: in an image, and as values at the points.

use super::transforms::{Channels, LANES};
use crate::cpu::room::Rest;

pub const POINTS: usize = 36;

/// A matrix for each point. They lie an odd number of cache lines apart, so that a tile's points fall in different sets.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: *mut f32,
    pub rows: usize,
    pub columns: usize,
    /// The columns of a panel, if the matrices are packed as right operands, and else all.
    pub panel: usize,
}

// SAFETY: it only gives addresses.
unsafe impl Sync for Planes {}

impl Planes {
    pub fn new(room: &mut Rest, rows: usize, columns: usize, panel: usize) -> Self {
        Self { start: room.take(Self::len(rows, columns)), rows, columns, panel }
    }

    fn stride(rows: usize, columns: usize) -> usize {
        (rows * columns).next_multiple_of(2 * LANES) + LANES
    }

    pub fn len(rows: usize, columns: usize) -> usize {
        POINTS * Self::stride(rows, columns)
    }

    /// Where a vector of a point's matrix lies.
    #[inline(always)]
    pub fn at(&self, point: usize, row: usize, column: usize) -> *mut f32 {
        let first = column / self.panel * self.panel;
        let width = self.panel.min(self.columns - first);
        let offset = point * Self::stride(self.rows, self.columns) + first * self.rows + row * width + column - first;
        self.start.wrapping_add(offset)
    }

    /// The same vector of all points, by their row and column in the square.
    #[inline(always)]
    pub fn points(&self, row: usize, column: usize) -> impl Fn(usize, usize) -> *mut Channels {
        let first = self.at(0, row, column);
        let stride = Self::stride(self.rows, self.columns);
        move |down, across| first.wrapping_add((6 * down + across) * stride).cast()
    }
}

/// For each point, the numbers that a part's planes can have together.
pub const ROOM_FOR_A_POINT: usize = 7 << 10;

pub type Room = crate::cpu::room::Room<{ POINTS * (ROOM_FOR_A_POINT + 9 * LANES) * size_of::<f32>() }>;

/// A batch of channels-last images.
#[derive(Clone, Copy)]
pub struct Images {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

/// Some pixels of an image, which may reach past its edges.
#[derive(Clone, Copy)]
pub struct Square {
    pub images: Images,
    pub image: usize,
    /// They wrap around above the image, and left of it.
    pub top: usize,
    pub left: usize,
}

impl Square {
    /// The position of a pixel's first channel, if it is on the image.
    #[inline(always)]
    pub fn pixel(&self, row: usize, column: usize) -> Option<usize> {
        let Images { height, width, channels } = self.images;
        let row = self.top.wrapping_add(row);
        let column = self.left.wrapping_add(column);
        (row < height && column < width).then(|| ((self.image * height + row) * width + column) * channels)
    }

    /// The same positions, for a square with this side, if all of it is on the image.
    #[inline(always)]
    pub fn inner_pixels(&self, side: usize) -> Option<impl Fn(usize, usize) -> usize> {
        let Images { width, channels, .. } = self.images;
        let first = self.pixel(side - 1, side - 1).and(self.pixel(0, 0))?;
        Some(move |row, column| first + (row * width + column) * channels)
    }
}
