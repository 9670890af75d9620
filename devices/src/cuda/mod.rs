//! An NVIDIA GPU as a device. Its libraries are loaded when it is first asked for, so a build needs none of them.
//!
//! Products go to cuBLAS, convolutions to cuDNN, and all else to kernels in `kernels/`, which NVRTC compiles. No sum uses atomics, and each
//! has an order that follows from the shapes.

mod any_gpu;
mod blas;
mod blas_lt;
mod cache;
mod compiler;
mod dnn;
mod driver;
mod joined;
mod kernel;
mod libcuda;
mod libraries;
mod paths;
mod proof;
mod recipes;
mod timeline;
mod tune;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

pub use any_gpu::AnyGpu;
pub use blas::find as find_blas;
pub use compiler::{compile, version as nvrtc_version};
use cudarc::driver::sys;
pub use dnn::version as cudnn_version;
pub use driver::{Event, Gpu, Handle, driver};
pub use kernel::Loaded;
pub use libraries::load;
pub use paths::{Limits, Path, Paths};
use polyreme_core::accelerator::{Accelerator, Allocation, Replay, Stream};
use polyreme_core::device::{Demand, Device, Kernel};
use polyreme_core::ir::{Program, Type};
use polyreme_core::ops::Op;
use polyreme_core::passes::Passes;
use polyreme_core::{Result, bail};
use polyreme_profiler::{LabelId, Track};

use blas::Blas;
use blas_lt::BlasLt;
use dnn::Dnn;
use driver::{Buffer, Streams, ask, check};
use libcuda::cuda;
use paths::Target;
use proof::Trust;
use recipes::Fault;
use timeline::{Span, Timeline};

/// A fault is three words: the kernel's number or 0, the element, and the position that it holds.
const FAULT_BYTES: usize = 24;

/// Without it, a graph's collectives would have the priority of the stream that it is launched on.
const BY_PRIORITY: u64 = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0 as u64;

/// One place on a GPU, with streams of its own.
#[derive(Clone)]
pub struct Cuda(Arc<Place>);

struct Place {
    streams: Arc<Streams>,
    blas: Blas,
    blas_lt: Option<BlasLt>,
    /// It starts with the first convolution, because that loads hundreds of megabytes.
    dnn: OnceLock<Option<Arc<Dnn>>>,
    limits: Limits,
    trust: Mutex<Trust>,
    /// Where kernels note a fault, and where the host reads that.
    fault: Buffer,
    fault_seen: Buffer,
    /// For each kernel that can have one: its op, and what it means.
    faults: Mutex<Vec<(String, Fault)>>,
    /// For joining two streams. A wait keeps the point that it had then, so one does for all.
    joint: Event,
    /// What the host waits for.
    end: Event,
    timeline: Mutex<Option<Timeline>>,
}

/// An op, with the types of its operands.
#[derive(Clone, Copy)]
struct Task<'a> {
    op: &'a dyn Op,
    inputs: &'a [&'a Type],
    outputs: &'a [&'a Type],
}

impl Place {
    fn trust(&self) -> MutexGuard<'_, Trust> {
        self.trust.lock().expect("nothing panics under it")
    }

    fn target(&self, paths: Paths) -> Target {
        Target { paths, limits: self.limits }
    }
}

impl Cuda {
    /// With `tf32`, products of `f32` round their operands to 10 bits, and run on tensor cores.
    pub fn new(gpu: &'static Gpu, tf32: bool) -> Result<Self> {
        Self::with_limits(gpu, tf32, Limits::REAL)
    }

    /// The same, with other thresholds.
    pub fn with_limits(gpu: &'static Gpu, tf32: bool, limits: Limits) -> Result<Self> {
        nvrtc_version()?;
        let streams = Streams::new(gpu)?;
        let blas = Blas::new(&streams, tf32)?;
        let blas_lt = BlasLt::new(&streams).ok();
        let mut paths = Paths::ALL;
        if blas_lt.is_none() {
            paths = paths.without(Path::Epilogues);
        }
        if dnn::find().is_err() {
            paths = paths.without(Path::Convolutions);
        }
        if gpu.capability < 80 {
            paths = paths.without(Path::Attention);
        }
        let place = Self(Arc::new(Place {
            blas,
            blas_lt,
            dnn: OnceLock::new(),
            limits,
            trust: Mutex::new(Trust::new(paths)),
            fault: Buffer::new(&streams, FAULT_BYTES, false)?,
            fault_seen: Buffer::new(&streams, FAULT_BYTES, true)?,
            faults: Mutex::default(),
            joint: Event::new(&streams, false)?,
            end: Event::new(&streams, false)?,
            timeline: Mutex::default(),
            streams,
        }));
        place.clear_fault().map(|()| place)
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &'static Gpu {
        self.0.streams.gpu
    }

    /// The driver's handle of one of its streams. It binds the context.
    pub fn stream(&self, stream: Stream) -> Result<sys::CUstream> {
        self.0.streams.get(stream)
    }

    /// A new event.
    pub fn event(&self) -> Result<Event> {
        Event::new(&self.0.streams, false)
    }

    /// The plain kernel of an op, for a caller that chooses the stream, and whose operands need not be aligned.
    pub fn load(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Loaded> {
        Loaded::plain(&self.0, Task { op, inputs, outputs })
    }

    /// The fast paths that it takes.
    pub fn paths(&self) -> Paths {
        self.0.trust().paths
    }

    /// Has it take no other fast paths than these from now on.
    pub fn restrict(&self, paths: Paths) {
        self.0.trust().paths.0 &= paths.0;
    }

    /// Why it has given up fast paths, since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.0.trust().warnings)
    }

    fn timeline(&self) -> MutexGuard<'_, Option<Timeline>> {
        self.0.timeline.lock().expect("nothing panics under it")
    }

    fn clear_fault(&self) -> Result<()> {
        // SAFETY: the buffer has these bytes.
        check(unsafe {
            (cuda().set_bytes)(self.0.fault.address().addr() as u64, 0, FAULT_BYTES, self.stream(Stream::Compute)?)
        })
    }
}

impl Device for Cuda {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(proof::load_proven(&self.0, Task { op, inputs, outputs })?))
    }

    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        AnyGpu.supports(op, inputs, outputs)
    }

    fn demand(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Demand> {
        Ok(any_gpu::demand(Task { op, inputs, outputs }, self.0.target(self.paths())))
    }

    fn revision(&self) -> usize {
        self.paths().0.into()
    }

    fn spares_passes(&self) -> bool {
        AnyGpu.spares_passes()
    }

    fn tune(&self, program: Program, passes: Passes) -> Result<Program> {
        AnyGpu.tune(program, passes)
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        Some(self)
    }
}

impl Accelerator for Cuda {
    fn allocate(&self, bytes: usize, pinned: bool) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Buffer::new(&self.0.streams, bytes, pinned)?))
    }

    unsafe fn copy(&self, stream: Stream, from: *const u8, to: *mut u8, bytes: usize) -> Result<()> {
        if bytes == 0 || from == to {
            return Ok(());
        }
        // SAFETY: the caller's promise. Addresses are unified, so the driver tells the direction from them.
        check(unsafe {
            (cuda().copy)(to.expose_provenance() as u64, from.expose_provenance() as u64, bytes, self.stream(stream)?)
        })
    }

    fn order(&self, first: Stream, then: Stream) -> Result<()> {
        self.0.joint.record(first).and_then(|()| self.0.joint.hold(then))
    }

    fn synchronize(&self, idle: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Place { fault, fault_seen, faults, end, .. } = &*self.0;
        // SAFETY: both buffers have these bytes, and outlive the stream's work.
        unsafe { self.copy(Stream::Compute, fault.address(), fault_seen.address(), FAULT_BYTES) }?;
        if let Some(timeline) = self.timeline().as_ref() {
            timeline.anchor.record(Stream::Compute)?;
        }
        end.record(Stream::Compute)?;
        while !end.is_past()? {
            idle()?;
        }
        if let Some(timeline) = self.timeline().as_mut() {
            timeline.resolve(Instant::now())?;
        }
        // SAFETY: the copy is done, and pinned memory is aligned.
        let [kernel, element, position] = unsafe { fault_seen.address().cast::<[i64; 3]>().read() };
        let Some((op, Fault { what, why })) =
            faults.lock().expect("nothing panics under it").get((kernel as usize).wrapping_sub(1)).cloned()
        else {
            return Ok(());
        };
        self.clear_fault()?;
        bail!(Data, "{op} failed\n  {what} {position} (element {element} {why}")
    }

    fn trace(&self, tracks: [Track; 3]) -> Result<()> {
        *self.timeline() = Some(Timeline::new(&self.0.streams, tracks)?);
        Ok(())
    }

    fn timed(&self, stream: Stream, label: Option<LabelId>, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Some(label) = label else { return work() };
        let span = self.timeline().as_mut().map(|timeline| timeline.begin(stream, label)).transpose()?;
        work()?;
        self.timeline().as_mut().zip(span).map_or(Ok(()), |(timeline, span)| timeline.end(span))
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Replay>> {
        let stream = self.stream(Stream::Compute)?;
        let _quiet = self.gpu().quiet.read();
        let mode = |is_capturing, open| {
            self.timeline()
                .as_mut()
                .map(|timeline| (timeline.is_capturing = is_capturing, std::mem::replace(&mut timeline.open, open)).1)
                .unwrap_or_default()
        };
        // SAFETY: only this thread uses the streams, and a capture that has begun is ended whatever `work` does.
        unsafe {
            check((cuda().begin_capture)(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let earlier = mode(true, Vec::new());
            let worked = work();
            let spans = mode(false, earlier);
            let graph = ask(|graph| (cuda().end_capture)(stream, graph));
            let graph = graph.or_else(|error| worked.clone().and(Err(error)))?;
            let handle = worked.and_then(|()| ask(|handle| (cuda().instantiate_graph)(handle, graph, BY_PRIORITY)));
            (cuda().destroy_graph)(graph);
            Ok(Box::new(Graph { place: self.clone(), handle: Handle(handle?), spans }))
        }
    }
}

struct Graph {
    place: Cuda,
    handle: Handle<sys::CUgraphExec_st>,
    spans: Vec<Arc<Span>>,
}

impl Replay for Graph {
    unsafe fn launch(&self) -> Result<()> {
        if let Some(timeline) = self.place.timeline().as_mut() {
            timeline.open.extend(self.spans.iter().cloned());
        }
        // SAFETY: the caller's promise.
        check(unsafe { (cuda().launch_graph)(self.handle.0, self.place.stream(Stream::Compute)?) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has it, and its work is done.
        let _ = self.place.0.streams.settle().then(|| unsafe { (cuda().destroy_instance)(self.handle.0) });
    }
}
