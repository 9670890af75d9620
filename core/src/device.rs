//! What the executors ask of a device: kernels, and what they are handed.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

use bytemuck::Pod;

use crate::Result;
use crate::accelerator::Accelerator;
use crate::crew::Workers;
use crate::ir::{Program, Type};
use crate::ops::Op;
use crate::passes::Passes;

/// Something that computes. It has no method per op: it prepares kernels.
pub trait Device: Send + Sync {
    /// Makes the kernel of `op` for these types. All their axes are fixed, and some output has elements.
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>>;

    /// Whether it has a kernel for this.
    fn supports(&self, _op: &dyn Op, _inputs: &[&Type], _outputs: &[&Type]) -> bool {
        true
    }

    /// What [`Self::prepare`]'s kernel would take. An accelerator knows that without its driver.
    fn demand(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Demand> {
        Ok(Demand { scratch: self.prepare(op, inputs, outputs)?.scratch(), ..Demand::of_one_pass(inputs, outputs) })
    }

    /// A number that changes when the kernels that it has prepared so far must no longer be used.
    fn revision(&self) -> usize {
        0
    }

    /// Whether passes over memory take so much of its time that none is repeated unless memory is short.
    fn spares_passes(&self) -> bool {
        false
    }

    /// Rewrites a compiled program for its kernels. At most the order of a library's sums changes. The sequential engine goes without.
    fn tune(&self, program: Program, _passes: Passes) -> Result<Program> {
        Ok(program)
    }

    /// Its streams and memory, unless its kernels run on the host.
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }
}

/// What one run of a kernel takes.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Bytes of scratch memory.
    pub scratch: usize,
    /// Calls of the device or of its libraries.
    pub launches: usize,
    /// The bytes that those read and write.
    pub traffic: usize,
}

impl Demand {
    /// That of one launch, which goes through each operand once.
    pub fn of_one_pass(inputs: &[&Type], outputs: &[&Type]) -> Self {
        Self { scratch: 0, launches: 1, traffic: inputs.iter().chain(outputs).map(|ty| ty.bytes()).sum() }
    }
}

/// An op made ready for fixed types. It allocates nothing, and its result does not depend on the number of workers.
pub trait Kernel: Send + Sync {
    /// How many bytes of scratch memory a run needs.
    fn scratch(&self) -> usize {
        0
    }

    /// Whether it waits for its accelerator, and so cannot be captured.
    fn waits(&self) -> bool {
        false
    }

    /// Writes every element of every output. Outputs and scratch hold arbitrary bytes beforehand.
    fn run(&self, launch: &Launch) -> Result<()>;
}

/// A range of memory, relative to one of the base addresses that are bound for each run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    /// The index of the base address.
    pub base: usize,
    /// Bytes from that address.
    pub offset: usize,
    /// The length.
    pub bytes: usize,
}

impl Operand {
    #[inline]
    pub(crate) fn address(&self, bases: &[AtomicPtr<u8>]) -> *mut u8 {
        bases[self.base].load(Ordering::Relaxed).wrapping_add(self.offset)
    }
}

/// The buffers and threads of one run of a kernel.
pub struct Launch<'a> {
    inputs: &'a [Operand],
    outputs: &'a [Operand],
    scratch: Operand,
    bases: &'a [AtomicPtr<u8>],
    /// The threads that may share the work.
    pub workers: Workers<'a>,
}

impl<'a> Launch<'a> {
    /// # Safety
    /// For `'a`, every operand is initialised, aligned memory; nobody else writes the inputs or touches the outputs
    /// and scratch; and an output overlaps nothing, except exactly an input that [`Op::in_place`] allows.
    #[inline]
    pub unsafe fn new(
        inputs: &'a [Operand],
        outputs: &'a [Operand],
        scratch: Operand,
        bases: &'a [AtomicPtr<u8>],
        workers: Workers<'a>,
    ) -> Self {
        Self { inputs, outputs, scratch, bases, workers }
    }

    /// The same buffers, for other threads.
    pub fn with_workers(&self, workers: Workers<'a>) -> Self {
        Self { workers, ..*self }
    }

    /// An input that the op does not allow to be overwritten.
    #[inline]
    pub fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        let input = self.shared_input(index);
        // SAFETY: only outputs are written, and writing one is itself unsafe, with the duty not to overlap a borrow.
        unsafe { input.read(0, input.len) }
    }

    /// An input that may also be an output.
    #[inline]
    pub fn shared_input<T: Pod>(&self, index: usize) -> Buffer<'a, T> {
        self.buffer(&self.inputs[index])
    }

    /// An output.
    #[inline]
    pub fn output<T: Pod>(&self, index: usize) -> Buffer<'a, T> {
        self.buffer(&self.outputs[index])
    }

    /// The address of each input, of each output, and of the scratch memory.
    pub fn addresses(&self) -> impl Iterator<Item = *mut u8> {
        self.inputs.iter().chain(self.outputs).chain([&self.scratch]).map(|operand| operand.address(self.bases))
    }

    /// The scratch memory.
    #[inline]
    pub fn scratch<T: Pod>(&self) -> Buffer<'a, T> {
        self.buffer(&self.scratch)
    }

    #[inline]
    fn buffer<T>(&self, operand: &Operand) -> Buffer<'a, T> {
        Buffer { start: operand.address(self.bases).cast(), len: operand.bytes / size_of::<T>(), life: PhantomData }
    }
}

/// Memory that several workers use at once, each its own part.
#[derive(Clone, Copy)]
pub struct Buffer<'a, T> {
    start: *mut T,
    len: usize,
    life: PhantomData<&'a [T]>,
}

// SAFETY: every access is an unsafe call, whose caller rules out races.
unsafe impl<T: Send + Sync> Sync for Buffer<'_, T> {}

impl<'a, T: Pod> Buffer<'a, T> {
    /// The number of elements.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first element.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.start
    }

    /// The `len` elements from `start`.
    #[inline(always)]
    pub fn part(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start, "a kernel reached past its buffer");
        Self { start: self.start.wrapping_add(start), len, life: PhantomData }
    }

    /// # Safety
    /// Nothing writes these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn read(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: in bounds by `part`, valid by `Launch::new`, and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.part(start, len).start, len) }
    }

    /// # Safety
    /// This is an output or scratch, and nothing else reads or writes these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn write(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: in bounds by `part`, valid by `Launch::new`, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.part(start, len).start, len) }
    }
}
