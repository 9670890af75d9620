//! The two ways in which a loss head multiplies.

use polyreme_core::device::{Buffer, Launch};
use polyreme_core::ops::MatMul;

use crate::cpu::Isa;
use crate::cpu::gemm::Multiply;
use crate::cpu::matmul::{Multiplier, Operands};

#[derive(Clone, Copy)]
pub(super) enum Factor<'a, T> {
    /// The op's input.
    Weights,
    Scratch(&'a [T]),
}

#[derive(Clone, Copy)]
pub(super) struct Job<'a, T> {
    pub factors: [Factor<'a, T>; 2],
    pub bias: Option<&'a [T]>,
    pub result: Buffer<'a, T>,
    pub scratch: Buffer<'a, T>,
    /// Whether it adds to what the result holds.
    pub adds: bool,
}

/// The sizes of a product are the rows, the columns and the depth.
pub(super) trait Products<T>: Send + Sync + 'static {
    /// In elements.
    fn scratch(&self, op: MatMul, sizes: [usize; 3]) -> usize;

    /// # Safety
    /// The operands have these sizes, and nothing else uses the result or the scratch memory meanwhile.
    unsafe fn multiply<'a>(&self, launch: &Launch<'a>, product: (MatMul, [usize; 3]), job: Job<'a, T>);
}

pub(super) struct Exact(pub Isa);

impl<T: Multiply> Products<T> for Exact {
    fn scratch(&self, op: MatMul, sizes: [usize; 3]) -> usize {
        Multiplier::of_matrices(self.0, T::gemm(self.0), op, sizes).scratch()
    }

    unsafe fn multiply<'a>(&self, launch: &Launch<'a>, (op, sizes): (MatMul, [usize; 3]), job: Job<'a, T>) {
        let Job { factors, bias, result, scratch, adds } = job;
        let [left, right] = factors.map(|factor| match factor {
            Factor::Weights => launch.input(2),
            Factor::Scratch(elements) => elements,
        });
        let multiplier = Multiplier::of_matrices(self.0, T::gemm(self.0), op, sizes);
        // SAFETY: the caller's promise.
        unsafe { multiplier.run(launch.workers, Operands { left, right, bias, result, scratch, adds }) }
    }
}

/// With the factors rounded to `bf16`.
#[cfg(target_arch = "x86_64")]
pub(super) struct Rounded {
    pub isa: Isa,
    pub weights: polyreme_core::DType,
}

#[cfg(target_arch = "x86_64")]
impl Products<f32> for Rounded {
    fn scratch(&self, _: MatMul, sizes: [usize; 3]) -> usize {
        crate::cpu::pairs::Multiplier::new(self.isa, sizes, 1).scratch()
    }

    unsafe fn multiply<'a>(&self, launch: &Launch<'a>, (op, sizes): (MatMul, [usize; 3]), job: Job<'a, f32>) {
        use crate::cpu::pairs::{Elements, Multiplier, Sink};
        let factors = job.factors.map(|factor| match factor {
            Factor::Weights => Elements::of_input(launch, 2, self.weights),
            Factor::Scratch(elements) => Elements::Wide(elements),
        });
        let mut result = Sink::of_f32(job.result, sizes[1]);
        result.bias = job.bias;
        result.adds = job.adds;
        // SAFETY: the caller's promise.
        unsafe { Multiplier::new(self.isa, sizes, 1).run_dense(launch.workers, job.scratch, op, factors, result) }
    }
}
