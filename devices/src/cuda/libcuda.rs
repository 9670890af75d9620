//! The functions of the CUDA driver.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    self, CUdevice, CUdevice_attribute as Attribute, CUevent, CUfunction, CUgraph, CUgraphExec, CUresult, CUstream,
};
use libloading::Library;
use polyreme_core::{Result, error};

crate::functions! {
    open(), "the NVIDIA driver is too old ({}); install one for CUDA 12 or later";
    error_string = cuGetErrorString(CUresult, *mut *const c_char) -> CUresult;
    version = cuDriverGetVersion(*mut c_int) -> CUresult;
    init = cuInit(c_uint) -> CUresult;
    device_count = cuDeviceGetCount(*mut c_int) -> CUresult;
    device = cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
    device_attribute = cuDeviceGetAttribute(*mut c_int, Attribute, CUdevice) -> CUresult;
    device_name = cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
    device_identity = cuDeviceGetUuid_v2(*mut sys::CUuuid, CUdevice) -> CUresult;
    retain_context = cuDevicePrimaryCtxRetain(*mut sys::CUcontext, CUdevice) -> CUresult;
    set_context = cuCtxSetCurrent(sys::CUcontext) -> CUresult;
    memory_info = cuMemGetInfo_v2(*mut usize, *mut usize) -> CUresult;
    allocate = cuMemAlloc_v2(*mut u64, usize) -> CUresult;
    free = cuMemFree_v2(u64) -> CUresult;
    allocate_pinned = cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
    free_pinned = cuMemFreeHost(*mut c_void) -> CUresult;
    set_bytes = cuMemsetD8Async(u64, u8, usize, CUstream) -> CUresult;
    copy = cuMemcpyAsync(u64, u64, usize, CUstream) -> CUresult;
    load_module = cuModuleLoadData(*mut sys::CUmodule, *const c_void) -> CUresult;
    function = cuModuleGetFunction(*mut CUfunction, sys::CUmodule, *const c_char) -> CUresult;
    set_function_attribute = cuFuncSetAttribute(CUfunction, sys::CUfunction_attribute, c_int) -> CUresult;
    launch = cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    ) -> CUresult;
    create_stream = cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int) -> CUresult;
    destroy_stream = cuStreamDestroy_v2(CUstream) -> CUresult;
    synchronize = cuStreamSynchronize(CUstream) -> CUresult;
    wait_for_event = cuStreamWaitEvent(CUstream, CUevent, c_uint) -> CUresult;
    create_event = cuEventCreate(*mut CUevent, c_uint) -> CUresult;
    destroy_event = cuEventDestroy_v2(CUevent) -> CUresult;
    record_event = cuEventRecord(CUevent, CUstream) -> CUresult;
    record_event_with_flags = cuEventRecordWithFlags(CUevent, CUstream, c_uint) -> CUresult;
    query_event = cuEventQuery(CUevent) -> CUresult;
    elapsed_time = cuEventElapsedTime(*mut f32, CUevent, CUevent) -> CUresult;
    begin_capture = cuStreamBeginCapture_v2(CUstream, sys::CUstreamCaptureMode) -> CUresult;
    end_capture = cuStreamEndCapture(CUstream, *mut CUgraph) -> CUresult;
    instantiate_graph = cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64) -> CUresult;
    launch_graph = cuGraphLaunch(CUgraphExec, CUstream) -> CUresult;
    destroy_graph = cuGraphDestroy(CUgraph) -> CUresult;
    destroy_instance = cuGraphExecDestroy(CUgraphExec) -> CUresult;
}

/// The name without a version is a toolkit's stub, if it is there at all.
fn open() -> Result<&'static Library> {
    // SAFETY: the driver's initialisers ask nothing of the caller.
    let library = unsafe { Library::new("libcuda.so.1") }.map_err(|_| {
        error!(
            System,
            "there is no NVIDIA driver (libcuda.so.1)\n  install it, give the container its GPUs, or use --places cpu"
        )
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// The driver, once [`super::driver()`] has found it.
pub(super) fn cuda() -> &'static Api {
    api().expect("nothing else is called without a driver")
}
