//! Survives reading a mapped page that its file no longer has, which would otherwise end the process with SIGBUS.
//!
//! The page becomes zeros, and the mapping is marked, so the check that follows each read fails with a message.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Once, OnceLock};

use super::mapping;

/// What the process did on SIGBUS before.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

pub(super) fn catch() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: zeros are a valid action, and the handler has the signature that `SA_SIGINFO` asks for.
        unsafe {
            let mut previous: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGBUS, std::ptr::null(), &mut previous);
            PREVIOUS.get_or_init(|| previous);

            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
        }
    });
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid description.
    let info = unsafe { &*info };
    let is_fault = info.si_code == libc::BUS_ADRERR;
    // SAFETY: the description of a fault has an address.
    if is_fault && blank(unsafe { info.si_addr() }.addr()) {
        return;
    }

    // It is not ours. A fault comes again by itself, and a signal that was sent must be raised again.
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: both calls may be made in a handler, and the action is one that the system has given.
    unsafe {
        libc::sigaction(signal, previous, std::ptr::null_mut());
        if info.si_code <= 0 {
            libc::raise(signal);
        }
    }
}

/// Puts zeros in place of a mapped file, if `address` lies in one. None of it can be trusted any more.
fn blank(address: usize) -> bool {
    let Some(mapping) = mapping::containing(address) else { return false };
    mapping.has_faulted.store(true, SeqCst);

    let start = mapping.map.as_ptr().cast_mut().cast();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: it replaces just the pages of this mapping, which stay readable.
    unsafe { libc::mmap(start, mapping.map.len(), libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}
