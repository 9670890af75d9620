//! An NVIDIA GPU as a device. Its libraries are loaded when it is first asked for, so a build needs none of them.
//!
//! Products go to cuBLAS, and all else to kernels in `kernels/`, which NVRTC compiles. No sum uses atomics, and each
//! has an order that follows from the shapes.

mod any_gpu;
mod blas;
mod compiler;
mod driver;
mod kernel;
mod libraries;
mod recipes;
mod timeline;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

pub use any_gpu::AnyGpu;
pub use blas::find as find_blas;
pub use compiler::{compile, version as nvrtc_version};
use cudarc::driver::sys;
pub use driver::{Event, Gpu, Handle, driver};
pub use kernel::Loaded;
pub use libraries::load;
use polyreme_core::accelerator::{Accelerator, Allocation, Replay, Stream};
use polyreme_core::device::{Demand, Device, Kernel};
use polyreme_core::ir::{Program, Type};
use polyreme_core::ops::Op;
use polyreme_core::passes::Passes;
use polyreme_core::{Result, bail, ensure};
use polyreme_profiler::{LabelId, Track};

use blas::Blas;
use driver::{Buffer, Streams, ask, check};
use timeline::{Span, Timeline};

/// A fault is three words: the kernel's number or 0, the element, and the position that it holds.
const FAULT_BYTES: usize = 24;

/// One place on a GPU, with streams of its own.
#[derive(Clone)]
pub struct Cuda(Arc<Place>);

struct Place {
    streams: Arc<Streams>,
    blas: Blas,
    /// Where kernels note a fault, and where the host reads that.
    fault: Buffer,
    fault_seen: Buffer,
    /// For each kernel that can have one: its op, and the texts of its recipe.
    faults: Mutex<Vec<(String, [String; 2])>>,
    /// For joining two streams. A wait keeps the point that it had then, so one does for all.
    joint: Event,
    /// What the host waits for.
    end: Event,
    timeline: Mutex<Option<Timeline>>,
}

impl Cuda {
    /// With `tf32`, products of `f32` round their operands to 10 bits, and run on tensor cores.
    pub fn new(gpu: &'static Gpu, tf32: bool) -> Result<Self> {
        nvrtc_version()?;
        let streams = Streams::new(gpu)?;
        let place = Self(Arc::new(Place {
            blas: Blas::new(&streams, tf32)?,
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

    /// As [`Device::prepare`], for a caller that chooses the stream.
    pub fn load(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Loaded> {
        Loaded::new(&self.0, op, inputs, outputs)
    }

    fn timeline(&self) -> MutexGuard<'_, Option<Timeline>> {
        self.0.timeline.lock().expect("nothing panics under it")
    }

    fn clear_fault(&self) -> Result<()> {
        // SAFETY: the buffer has these bytes.
        check(unsafe {
            sys::cuMemsetD8Async(self.0.fault.address().addr() as u64, 0, FAULT_BYTES, self.stream(Stream::Compute)?)
        })
    }
}

impl Device for Cuda {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.load(op, inputs, outputs)?))
    }

    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        AnyGpu.supports(op, inputs, outputs)
    }

    fn demand(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Demand> {
        AnyGpu.demand(op, inputs, outputs)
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
            sys::cuMemcpyAsync(
                to.expose_provenance() as u64,
                from.expose_provenance() as u64,
                bytes,
                self.stream(stream)?,
            )
        })
    }

    fn order(&self, first: Stream, then: Stream) -> Result<()> {
        self.0.joint.record(first).and_then(|()| self.0.joint.hold(then))
    }

    fn synchronize(&self, idle: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Place { fault, fault_seen, faults, end, .. } = &*self.0;
        // SAFETY: both buffers have these bytes, and outlive the stream's work.
        unsafe { self.copy(Stream::Compute, fault.address(), fault_seen.address(), FAULT_BYTES) }?;
        self.timeline().iter().try_for_each(|timeline| timeline.anchor.record(Stream::Compute))?;
        end.record(Stream::Compute)?;
        while !end.is_past()? {
            idle()?;
        }
        self.timeline().iter_mut().try_for_each(|timeline| timeline.resolve(Instant::now()))?;
        // SAFETY: the copy is done, and pinned memory is aligned.
        let [kernel, element, position] = unsafe { fault_seen.address().cast::<[i64; 3]>().read() };
        let Some((op, [what, why])) =
            faults.lock().expect("nothing panics under it").get((kernel as usize).wrapping_sub(1)).cloned()
        else {
            return Ok(());
        };
        self.clear_fault()?;
        bail!(Data, "{op} failed\n  {what} {position} (element {element} {why}")
    }

    fn trace(&self, tracks: [Track; 3]) -> Result<()> {
        ensure!(
            driver()?.0 >= 12080,
            System,
            "tracing a GPU needs a driver for CUDA 12.8 or later; install one, or train without a trace"
        );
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
        let (stream, _quiet) = (self.stream(Stream::Compute)?, self.gpu().quiet.read());
        let mode = |is_capturing, open| {
            self.timeline()
                .as_mut()
                .map(|timeline| (timeline.is_capturing = is_capturing, std::mem::replace(&mut timeline.open, open)).1)
                .unwrap_or_default()
        };
        // SAFETY: only this thread uses the streams, and a capture that has begun is ended whatever `work` does.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let (earlier, worked) = (mode(true, Vec::new()), work());
            let (spans, graph) = (mode(false, earlier), ask(|graph| sys::cuStreamEndCapture(stream, graph)));
            let graph = graph.or_else(|error| worked.clone().and(Err(error)))?;
            let handle = worked.and_then(|()| ask(|handle| sys::cuGraphInstantiateWithFlags(handle, graph, 0)));
            sys::cuGraphDestroy(graph);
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
        self.place.timeline().iter_mut().for_each(|timeline| timeline.open.extend(self.spans.iter().cloned()));
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuGraphLaunch(self.handle.0, self.place.stream(Stream::Compute)?) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has it, and its work is done.
        let _ = self.place.0.streams.settle().then(|| unsafe { sys::cuGraphExecDestroy(self.handle.0) });
    }
}
