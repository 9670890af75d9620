//! NCCL's functions, and what their results mean.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use polyreme_core::{Result, bail};
use polyreme_devices::cuda::load;

const SUCCESS: c_int = 0;
/// A thread of NCCL's goes on with the call. Until that is done, its communicator and its stream must be left alone.
pub(super) const IN_PROGRESS: c_int = 7;

/// `ncclConfig_t` as NCCL 2.14 has it. Later versions take their defaults for the fields that they have added.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Later versions have a field where 2.14 has padding.
    undefined: c_int,
}

impl Config {
    /// Only such a communicator may be aborted.
    pub const NON_BLOCKING: Self =
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: 21400, blocking: 0, undefined: c_int::MIN };
}

polyreme_devices::functions! {
    load("NCCL", &["libnccl.so.2"], "nvidia-nccl-cu13 (-cu12 for a CUDA 12 driver)"), "NCCL is too old ({}); install 2.14 or later";
    version = ncclGetVersion(*mut c_int) -> c_int;
    unique_id = ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    init = ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> c_int;
    finalize = ncclCommFinalize(ncclComm_t) -> c_int;
    destroy = ncclCommDestroy(ncclComm_t) -> c_int;
    abort = ncclCommAbort(ncclComm_t) -> c_int;
    async_error = ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    error_text = ncclGetErrorString(c_int) -> *const c_char;
    last_error = ncclGetLastError(ncclComm_t) -> *const c_char;
    group_start = ncclGroupStart() -> c_int;
    group_end = ncclGroupEnd() -> c_int;
    all_reduce = ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> c_int;
    reduce = ncclReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, cudaStream_t) -> c_int;
    broadcast = ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> c_int;
    send = ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> c_int;
    receive = ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> c_int;
}

/// NCCL's version, such as 22705.
pub fn version() -> Result<i32> {
    let api = api()?;
    let mut version = 0;
    // SAFETY: it is a place for an int.
    api.check(unsafe { (api.version)(&mut version) })?;
    Ok(version)
}

impl Api {
    /// A call that is still in progress has not failed.
    pub fn check(&self, code: c_int) -> Result<()> {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it gives a static string.
        let text = unsafe { CStr::from_ptr((self.error_text)(code)) }.to_string_lossy();
        // SAFETY: so does this, which ignores its communicator.
        let detail = unsafe { CStr::from_ptr((self.last_error)(std::ptr::null_mut())) }.to_string_lossy();
        let detail = if detail.is_empty() { "NCCL_DEBUG=WARN shows more" } else { detail.trim() };
        bail!(System, "NCCL has failed: {text}\n  {detail}")
    }

    /// Makes one launch of the calls of `work`, which then cannot wait for one another. It may be left in progress.
    pub fn group(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: they take nothing, and come in a pair.
        unsafe {
            self.check((self.group_start)())?;
            let worked = work();
            worked.and(self.check((self.group_end)()))
        }
    }
}
