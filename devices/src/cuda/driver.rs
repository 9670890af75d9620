//! The CUDA driver: GPUs, their contexts, and what lives in those.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, RwLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use polyreme_core::accelerator::{Allocation, Stream};
use polyreme_core::{Result, bail, ensure, error};

use super::compiler::compile;
use super::libcuda::{api, cuda};

pub(super) fn check(code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static string, or none.
    let text = unsafe { ((cuda().error_string)(code, &mut text), text.as_ref().map(|text| CStr::from_ptr(text))).1 };
    bail!(System, "CUDA has failed with {code:?}: {}", text.unwrap_or_default().to_string_lossy())
}

/// What a call writes to the place that it is given.
///
/// # Safety
/// Zeros are a valid `T`, and so is what `call` writes.
pub(super) unsafe fn ask<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    // SAFETY: the caller's promise.
    let mut answer = unsafe { std::mem::zeroed() };
    check(call(&mut answer)).map(|()| answer)
}

/// The driver's version, such as 13000, and the number of GPUs that it shows.
pub fn driver() -> Result<(i32, usize)> {
    static DRIVER: LazyLock<Result<(i32, usize)>> = LazyLock::new(|| {
        api()?;
        // SAFETY: each call gets a place of the type that it asks for.
        unsafe {
            let version = ask(|version| (cuda().version)(version))?;
            ensure!(
                version >= 12000,
                System,
                "the NVIDIA driver is for CUDA {}.{}; install one for 12 or later",
                version / 1000,
                version % 1000 / 10
            );
            match (cuda().init)(0) {
                CUresult::CUDA_ERROR_NO_DEVICE => Ok((version, 0)),
                code => Ok((version, check(code).and_then(|()| ask(|count| (cuda().device_count)(count)))? as usize)),
            }
        }
    });
    DRIVER.clone()
}

/// A handle of the driver's or of a library's, which any thread may use.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub *mut T);

// SAFETY: NVIDIA's libraries are thread-safe, and each use of a handle is an unsafe call.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Handle<T> {}

/// A GPU and its primary context. It lasts as long as the process.
pub struct Gpu {
    /// Its number among those that this process sees.
    pub ordinal: usize,
    /// Its model.
    pub model: String,
    /// What tells it from all other GPUs.
    pub identity: u128,
    /// Its compute capability, such as 90.
    pub capability: i32,
    context: Handle<sys::CUctx_st>,
    modules: Mutex<HashMap<String, Handle<sys::CUmod_st>>>,
    /// Read during a capture, and written by a call that waits for the whole GPU, which a capture does not survive.
    pub(super) quiet: RwLock<()>,
    /// Whether a kernel may never end. Nothing is freed then, because that would wait for it.
    pub is_stuck: AtomicBool,
}

impl Gpu {
    /// The GPU of this number.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut gpus = GPUS.lock().expect("nothing panics under it");
        let count = driver()?.1;
        ensure!(
            ordinal < count,
            Setting,
            "there is no cuda:{ordinal}: this process sees {count} GPUs, counted from 0\n  look at nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        // SAFETY: the driver is initialised, and each call gets a place of the type and size that it asks for.
        let gpu = unsafe {
            let device = ask(|device| (cuda().device)(device, ordinal as i32))?;
            let attribute = |attribute| ask(|value| (cuda().device_attribute)(value, attribute, device));
            let model: [c_char; 256] = ask(|name: *mut [c_char; 256]| (cuda().device_name)(name.cast(), 255, device))?;
            Self {
                ordinal,
                model: CStr::from_ptr(model.as_ptr()).to_string_lossy().into_owned(),
                identity: bytemuck::cast(ask(|identity| (cuda().device_identity)(identity, device))?.bytes),
                capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                context: Handle(ask(|context| (cuda().retain_context)(context, device))?),
                modules: Mutex::default(),
                quiet: RwLock::default(),
                is_stuck: false.into(),
            }
        };
        ensure!(
            gpu.capability >= 70,
            Setting,
            "cuda:{ordinal} ({}) is too old; it needs compute capability 7.0 or later",
            gpu.model
        );
        super::libraries::HAS_OLD_GPU.fetch_or(gpu.capability < 75, std::sync::atomic::Ordering::Relaxed);
        gpus.push(Box::leak(Box::new(gpu)));
        Ok(gpus[gpus.len() - 1])
    }

    /// Makes its context this thread's. An application may have changed that at any time.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        check(unsafe { (cuda().set_context)(self.context.0) })
    }

    /// Its free and its total memory.
    pub fn memory(&self) -> Result<[usize; 2]> {
        let mut total = 0;
        // SAFETY: the context is bound.
        Ok([self.bind().and_then(|()| unsafe { ask(|free| (cuda().memory_info)(free, &mut total)) })?, total])
    }

    pub(super) fn function(&self, source: &str, name: &str) -> Result<Handle<sys::CUfunc_st>> {
        let modules = || self.modules.lock().expect("nothing panics under it");
        let name = CString::new(name).expect("it is ours");
        self.bind()?;
        // Not under the lock, so that other threads can compile meanwhile.
        let is_loaded = modules().contains_key(source);
        if !is_loaded {
            let code = compile(source, self.capability)?;
            // SAFETY: the code is NVRTC's, by its checksum.
            let module = unsafe { ask(|module| (cuda().load_module)(module, code.as_ptr().cast())) };
            let module =
                module.map_err(|error| error.context("cannot load a kernel; is NVRTC newer than the driver?"))?;
            modules().insert(source.to_owned(), Handle(module));
        }
        let module = modules()[source];
        // SAFETY: modules are never unloaded.
        unsafe { ask(|function| (cuda().function)(function, module.0, name.as_ptr())) }.map(Handle)
    }

    /// Whether something of its context may be destroyed now.
    pub(super) fn may_free(&self) -> bool {
        !self.is_stuck.load(Relaxed) && self.bind().is_ok()
    }
}

/// One place's streams, in the order of [`Stream`].
pub(super) struct Streams {
    pub gpu: &'static Gpu,
    handles: [Handle<sys::CUstream_st>; 3],
}

impl Streams {
    pub fn new(gpu: &'static Gpu) -> Result<Arc<Self>> {
        gpu.bind()?;
        let create = |priority| {
            // SAFETY: the context is bound. Lower numbers are more urgent, and the driver clamps them.
            unsafe {
                ask(|stream| {
                    (cuda().create_stream)(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, priority)
                })
            }
            .map(Handle)
        };
        Ok(Arc::new(Self { gpu, handles: [create(0)?, create(0)?, create(-5)?] }))
    }

    /// A stream, with its context bound.
    pub fn get(&self, stream: Stream) -> Result<sys::CUstream> {
        self.gpu.bind().map(|()| self.handles[stream as usize].0)
    }

    /// Waits for all their work, unless that may never end.
    pub fn settle(&self) -> bool {
        // SAFETY: the streams are alive.
        self.gpu.may_free()
            && self.handles.iter().all(|stream| unsafe { (cuda().synchronize)(stream.0) } == CUresult::CUDA_SUCCESS)
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        for stream in self.handles.iter().filter(|_| self.gpu.may_free()) {
            // SAFETY: nothing else has it.
            unsafe { (cuda().destroy_stream)(stream.0) };
        }
    }
}

/// Memory of a GPU, or pinned memory of the host.
pub(super) struct Buffer {
    streams: Arc<Streams>,
    start: Handle<u8>,
    len: usize,
    pinned: bool,
}

impl Buffer {
    pub fn new(streams: &Arc<Streams>, len: usize, pinned: bool) -> Result<Self> {
        let gpu = streams.gpu;
        let mut host = null_mut();
        let mut device = 0;
        gpu.bind()?;
        // SAFETY: the context is bound. Neither call takes a length of 0.
        let code = unsafe {
            if pinned {
                (cuda().allocate_pinned)(&mut host, len.max(1), 0)
            } else {
                (cuda().allocate)(&mut device, len.max(1))
            }
        };
        if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            ensure!(!pinned, System, "cannot pin {len} bytes of the host's memory; use a smaller batch");
            let [free, total] = gpu.memory()?;
            return Err(error!(
                System,
                "cuda:{} ({}) has too little memory: {len} more bytes are needed, and {free} of {total} are free\n  use a smaller batch, --micro-batches, or more GPUs",
                gpu.ordinal,
                gpu.model
            ));
        }
        check(code).map(|()| Self {
            streams: streams.clone(),
            start: Handle(if pinned { host.cast() } else { std::ptr::without_provenance_mut(device as usize) }),
            len,
            pinned,
        })
    }
}

impl Allocation for Buffer {
    fn address(&self) -> *mut u8 {
        self.start.0
    }

    fn bytes(&self) -> usize {
        self.len
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.streams.settle() {
            // SAFETY: no work that could use it is left.
            let _ = unsafe {
                if self.pinned {
                    (cuda().free_pinned)(self.start.0.cast())
                } else {
                    (cuda().free)(self.start.0.addr() as u64)
                }
            };
        }
    }
}

/// A point in a stream.
pub struct Event {
    pub(super) streams: Arc<Streams>,
    pub(super) handle: Handle<sys::CUevent_st>,
}

impl Event {
    pub(super) fn new(streams: &Arc<Streams>, timed: bool) -> Result<Self> {
        streams.gpu.bind()?;
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        // SAFETY: the context is bound.
        let handle = unsafe { ask(|event| (cuda().create_event)(event, flags)) }?;
        Ok(Self { streams: streams.clone(), handle: Handle(handle) })
    }

    /// Makes it the point after all that a stream has been given so far.
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: both are alive, and of one context.
        check(unsafe { (cuda().record_event)(self.handle.0, self.streams.get(stream)?) })
    }

    /// Holds a stream's later work back until the point that it is now.
    pub fn hold(&self, stream: Stream) -> Result<()> {
        // SAFETY: both are alive.
        check(unsafe { (cuda().wait_for_event)(self.streams.get(stream)?, self.handle.0, 0) })
    }

    pub(super) fn is_past(&self) -> Result<bool> {
        // SAFETY: it is alive.
        match unsafe { (cuda().query_event)(self.handle.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check(code).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has it. The driver keeps what unfinished work needs.
        let _ = self.streams.gpu.may_free().then(|| unsafe { (cuda().destroy_event)(self.handle.0) });
    }
}
