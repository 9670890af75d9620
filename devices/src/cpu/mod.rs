//! The CPU as a device, with a file of kernels for each family of ops.
//!
//! The order of each sum follows from the shapes. The number of threads decides only cuts that change no sum. Only the matrix
//! tiles and the transpose are written in intrinsics; the rest are plain loops, compiled once for each instruction set.

mod attention;
mod batch_norm;
mod channelwise;
mod columns;
mod convolution;
mod elementwise;
mod frozen;
mod gate;
mod gemm;
mod index;
mod isa;
mod linear_loss;
mod math;
mod matmul;
mod movement;
mod norm;
mod number;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod peak;
mod phases;
mod pool;
mod random;
mod reduce;
mod rms_norm;
mod room;
mod rotary;
mod rounding;
mod simulation;
mod softmax;
mod stored;
mod transpose;
mod tune;
mod update;
mod walk;
mod widen;

use bytemuck::Pod;
pub use isa::Isa;
use polyreme_core::device::{Device, Kernel, Launch};
use polyreme_core::ir::{Program, Type};
use polyreme_core::ops::{Mixed, Op};
use polyreme_core::passes::Passes;
use polyreme_core::{DType, Result, error};
use rounding::Rounding;
pub use simulation::Simulation;

/// About how many elements of a cheap kernel are worth handing to another thread.
const CHUNK: usize = 1 << 14;

/// This machine's processor.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    /// The instructions that its kernels use.
    pub isa: Isa,
}

/// What a family of kernels is asked for.
#[derive(Clone, Copy)]
struct Request<'a> {
    isa: Isa,
    op: &'a dyn Op,
    inputs: &'a [&'a Type],
    outputs: &'a [&'a Type],
}

impl Request<'_> {
    fn input_sizes(&self, index: usize) -> Vec<usize> {
        self.inputs[index].shape.sizes()
    }

    fn output_sizes(&self, index: usize) -> Vec<usize> {
        self.outputs[index].shape.sizes()
    }
}

/// A family's kernel for a request, or `None` if the op is not of that family.
type Offer = Option<Box<dyn Kernel>>;

fn offer(request: Request) -> Offer {
    let mixed = request.op.downcast::<Mixed>().or(request.op.downcast().map(|rounding: &Rounding| &rounding.0));
    if let Some(mixed) = mixed {
        return offer_narrow(Request { op: &*mixed.op, ..request });
    }
    let of_any_type = [movement::offer, index::offer_gather, elementwise::offer, linear_loss::offer, frozen::offer];
    if let Some(kernel) = of_any_type.iter().find_map(|f| f(request)) {
        return Some(kernel);
    }
    match request.inputs.first()?.dtype {
        DType::Bf16 => offer_narrow(request),
        DType::F32 => offer_float::<f32>(request),
        DType::F64 => offer_float::<f64>(request),
        DType::I32 => reduce::offer::<i32>(request),
        DType::I64 => reduce::offer::<i64>(request).or_else(|| random::offer(request)),
        DType::U8 | DType::Bool => reduce::offer::<u8>(request),
        _ => None,
    }
}

/// For an op with operands of `bf16`.
fn offer_narrow(request: Request) -> Offer {
    #[cfg(target_arch = "x86_64")]
    if let Some(kernel) = pairs::offer(request).or_else(|| linear_loss::offer_pairs(request)) {
        return Some(kernel);
    }
    let families = [batch_norm::offer_narrow, convolution::offer_narrow, index::offer_gather, widen::offer];
    families.iter().find_map(|family| family(request))
}

fn offer_float<T: gemm::Multiply>(request: Request) -> Offer {
    let families = [
        reduce::offer::<T>,
        matmul::offer::<T>,
        convolution::offer::<T>,
        pool::offer::<T>,
        norm::offer::<T>,
        rms_norm::offer::<T>,
        rotary::offer::<T>,
        attention::offer::<T>,
        batch_norm::offer::<T>,
        softmax::offer::<T>,
        index::offer_scatter::<T>,
        update::offer::<T>,
    ];
    families.iter().find_map(|family| family(request))
}

impl Device for Cpu {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
        op.host_kernel(inputs, outputs)
            .or_else(|| offer(Request { isa: self.isa, op, inputs, outputs }))
            .ok_or_else(|| error!(Invalid, "the CPU has no kernel for it"))
    }

    /// Batch norm's passes over an odd mix of types are better spelled out, and joined with their neighbours.
    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        let Some(Mixed { op, .. }) = op.downcast() else { return true };
        op.is_large() || !op.can_expand() || batch_norm::is_narrow(inputs, outputs)
    }

    fn tune(&self, program: Program, passes: Passes) -> Result<Program> {
        tune::tune(self.isa, program, passes)
    }
}

struct Closure<F> {
    scratch: usize,
    run: F,
}

impl<F: Fn(&Launch) -> Result<()> + Send + Sync> Kernel for Closure<F> {
    fn scratch(&self) -> usize {
        self.scratch
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        (self.run)(launch)
    }
}

/// A kernel that can fail, with `scratch` bytes of scratch memory.
fn fallible(scratch: usize, run: impl Fn(&Launch) -> Result<()> + Send + Sync + 'static) -> Offer {
    Some(Box::new(Closure { scratch, run }))
}

/// A kernel with `scratch` bytes of scratch memory.
fn kernel(scratch: usize, run: impl Fn(&Launch) + Send + Sync + 'static) -> Offer {
    fallible(scratch, move |launch| {
        run(launch);
        Ok(())
    })
}

/// How many rows of `width` elements make a chunk.
fn rows_per_chunk(width: usize) -> usize {
    (CHUNK / width.max(1)).max(1)
}

/// The most that [`rows_in_cache`] gives.
const MOST_ROWS: usize = 16;

/// How many rows of `width` elements stay in the first-level cache from one pass over them to the next.
fn rows_in_cache(width: usize) -> usize {
    (2048 / width.max(1)).clamp(1, MOST_ROWS)
}

/// Has the workers fill the first output of an op that does not work in place. `fill` gets each chunk of `len`
/// elements, the last perhaps shorter, and the position of its first element.
#[inline(always)]
fn fill_chunks<T: Pod + Send + Sync>(launch: &Launch, len: usize, fill: impl Fn(usize, &mut [T]) + Sync) {
    let output = launch.output::<T>(0);
    launch.workers.each(output.len().div_ceil(len), |chunk| {
        // SAFETY: the chunks are disjoint, and the output overlaps no input.
        fill(chunk * len, unsafe { output.write(chunk * len, len.min(output.len() - chunk * len)) });
    });
}
