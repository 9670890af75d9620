//! Messages between the places of one process. The sender offers its memory, and the receiver copies from there.

use std::sync::Mutex;

/// Names a message between two places.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Name {
    /// The count of its collective among those of the two.
    pub collective: u32,
    /// Its own count within that.
    pub message: usize,
}

struct Offer {
    name: Name,
    bytes: *const [u8],
}

// SAFETY: the memory is only read, under the lock that its owner takes to withdraw it.
unsafe impl Send for Offer {}

/// What one place has offered to another.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<Vec<Offer>>);

impl Mailbox {
    /// # Safety
    /// The bytes stay as they are until they have been taken or withdrawn.
    pub unsafe fn offer(&self, name: Name, bytes: *const [u8]) {
        self.0.lock().expect("nothing panics under it").push(Offer { name, bytes });
    }

    pub fn is_taken(&self, name: Name) -> bool {
        self.0.try_lock().is_ok_and(|offers| offers.iter().all(|offer| offer.name != name))
    }

    /// Copies a message if it has been offered, and gives its length.
    ///
    /// # Safety
    /// Nothing else touches `into`.
    pub unsafe fn take(&self, name: Name, into: *mut [u8]) -> Option<usize> {
        let mut offers = self.0.try_lock().ok()?;
        let at = offers.iter().position(|offer| offer.name == name)?;
        let Offer { bytes, .. } = offers.remove(at);
        // SAFETY: both promises, and the lock.
        unsafe { into.cast::<u8>().copy_from_nonoverlapping(bytes.cast(), bytes.len().min(into.len())) };
        Some(bytes.len())
    }

    pub fn withdraw(&self) {
        self.0.lock().expect("nothing panics under it").clear();
    }
}
