//! Counter-based random numbers: a draw is a pure function of a key and a position.
//!
//! The function is SplitMix64. It is part of what a seed means, so it must not change.

/// Names an endless sequence of random numbers.
#[derive(Clone, Copy, Debug)]
pub struct Key(u64);

impl Key {
    /// The sequence of a seed.
    pub fn new(seed: u64) -> Self {
        Self(seed).child(0)
    }

    /// An unrelated sequence for each `index`.
    pub fn child(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    /// The 64 bits at `position`.
    #[inline(always)]
    pub fn bits(self, position: u64) -> u64 {
        let mut x = self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    /// A number in [0, 1) with 24 random bits, so that it is the same in `f32` and `f64`.
    #[inline(always)]
    pub fn uniform(self, position: u64) -> f32 {
        (self.bits(position) >> 40) as i32 as f32 / (1 << 24) as f32
    }

    /// A number in `0..bound`.
    pub fn below(self, position: u64, bound: usize) -> usize {
        ((u128::from(self.bits(position)) * bound as u128) >> 64) as usize
    }

    /// Puts `items` in a uniformly random order.
    pub fn shuffle<T>(self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64, last + 1));
        }
    }
}

/// The random numbers for one sample in one epoch. They are the same whichever worker reads it.
#[derive(Debug)]
pub struct Draws {
    key: Key,
    position: u64,
}

impl Draws {
    pub(crate) fn new(key: Key) -> Self {
        Self { key, position: 0 }
    }

    /// The next number in [0, 1).
    pub fn uniform(&mut self) -> f32 {
        self.position += 1;
        self.key.uniform(self.position)
    }

    /// The next number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.position += 1;
        self.key.below(self.position, bound)
    }
}
