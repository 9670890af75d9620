//! What a part of a kernel works in. It lies on the stack of its thread, so it stays in that core's caches.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

#[repr(align(64))]
pub(super) struct Room<const BYTES: usize>(MaybeUninit<[u8; BYTES]>);

/// What has not been taken of a room. Inside that, a count would have the compiler clear all of it.
pub(super) struct Rest<'a> {
    start: *mut u8,
    bytes: usize,
    room: PhantomData<&'a mut [u8]>,
}

impl<const BYTES: usize> Room<BYTES> {
    pub const EMPTY: Self = Self(MaybeUninit::uninit());

    pub fn open(&mut self) -> Rest<'_> {
        Rest { start: self.0.as_mut_ptr().cast(), bytes: BYTES, room: PhantomData }
    }
}

impl Rest<'_> {
    pub fn take<T>(&mut self, elements: usize) -> *mut T {
        let start = self.start;
        let bytes = (elements * size_of::<T>()).next_multiple_of(64);
        self.bytes = self.bytes.checked_sub(bytes).expect("the tiles are chosen to fit");
        self.start = start.wrapping_add(bytes);
        start.cast()
    }
}
