//! What each op is on a GPU: a list of launches, with their source. Nothing here needs a GPU.
//!
//! Each operand has an element type of its own, so a recipe serves an op of `f32` whichever operands lie in `bf16`.

mod attention;
mod axis;
mod call;
mod convolution;
mod elementwise;
mod flash;
mod logits;
mod map;
mod norms;
mod pool;
mod product;
mod reduce;
mod trial;
mod update;
mod windows;

pub(super) use call::{Call, Word};
use call::{Lanes, THREADS};
pub(super) use convolution::{LibraryPass, Made};
use polyreme_core::ir::Type;
use polyreme_core::ops::{Mixed, Op};
use polyreme_core::{DType, Result, error};
pub(super) use product::{Epilogue, Matrices, Product};

use super::paths::{Limits, Path, Paths, Target};

/// An address. The operands are the inputs, the outputs and the scratch memory, in that order, and each is aligned.
#[derive(Clone, Copy, Debug)]
pub(super) struct At {
    pub operand: usize,
    pub offset: usize,
}

impl At {
    /// The record in which kernels note a position that is out of range. It is none of the operands.
    pub const FAULT: Self = Self { operand: usize::MAX, offset: 0 };
}

/// Some elements in a row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tensor {
    pub at: At,
    pub dtype: DType,
    pub elements: usize,
}

impl Tensor {
    pub fn bytes(self) -> usize {
        self.elements * self.dtype.size()
    }

    fn part(self, start: usize, elements: usize) -> Self {
        Self { at: At { offset: self.at.offset + start * self.dtype.size(), ..self.at }, elements, ..self }
    }
}

pub(super) enum Step {
    Call(Call),
    Product(Product),
    /// A product through cuBLASLt.
    Finished(Product, Epilogue),
    /// A convolution through cuDNN.
    Convolution(LibraryPass),
    Zero(Tensor),
}

impl Step {
    /// The bytes that it reads and writes, each counted once.
    pub fn traffic(&self) -> usize {
        match self {
            Self::Call(call) => call.traffic,
            Self::Product(product) => product.traffic(),
            Self::Finished(product, epilogue) => product.traffic() + epilogue.traffic(),
            Self::Convolution(pass) => pass.traffic(),
            Self::Zero(tensor) => tensor.bytes(),
        }
    }
}

/// What it means if a kernel notes a position: "<what> <position> (element <element> <why>".
#[derive(Clone)]
pub(super) struct Fault {
    pub what: &'static str,
    pub why: String,
}

/// The steps of one op, as they are put together.
pub(super) struct Recipe<'a> {
    inputs: &'a [&'a Type],
    outputs: &'a [&'a Type],
    allowed: Paths,
    limits: Limits,
    /// What tells this kernel's faults from those of others. With 0 they are not noted.
    number: u64,
    /// The bytes of scratch memory that are in use.
    reserved: usize,
    pub steps: Vec<Step>,
    /// The most that those have been.
    pub scratch: usize,
    pub fault: Option<Fault>,
    /// The fast paths that its steps take.
    pub taken: Paths,
}

fn stored(dtype: DType) -> String {
    if dtype == DType::Bool { DType::U8 } else { dtype }.to_string()
}

fn widened(dtype: DType) -> DType {
    if dtype == DType::Bf16 { DType::F32 } else { dtype }
}

fn computed(dtype: DType) -> String {
    stored(widened(dtype))
}

impl<'a> Recipe<'a> {
    pub fn of(
        op: &dyn Op,
        inputs: &'a [&'a Type],
        outputs: &'a [&'a Type],
        target: Target,
        number: u64,
    ) -> Result<Self> {
        let mut recipe = Self { number, ..Self::empty(inputs, outputs, target) };
        let families = [
            elementwise::offer,
            product::offer,
            attention::offer,
            reduce::offer,
            norms::offer,
            logits::offer,
            convolution::offer,
            pool::offer,
            axis::offer,
            update::offer,
        ];
        families
            .iter()
            .find_map(|family| family(&mut recipe, Mixed::inner(op)))
            .ok_or_else(|| error!(Invalid, "CUDA has no kernel for it"))?;
        Ok(recipe)
    }

    fn empty(inputs: &'a [&'a Type], outputs: &'a [&'a Type], target: Target) -> Self {
        Self {
            inputs,
            outputs,
            allowed: target.paths,
            limits: target.limits,
            number: 0,
            reserved: 0,
            steps: Vec::new(),
            scratch: 0,
            fault: None,
            taken: Paths::NONE,
        }
    }

    fn input(&self, index: usize) -> Tensor {
        let ty = self.inputs[index];
        Tensor { at: At { operand: index, offset: 0 }, dtype: ty.dtype, elements: ty.elements() }
    }

    fn output(&self, index: usize) -> Tensor {
        let ty = self.outputs[index];
        Tensor { at: At { operand: self.inputs.len() + index, offset: 0 }, dtype: ty.dtype, elements: ty.elements() }
    }

    /// Some scratch memory.
    fn reserve(&mut self, dtype: DType, elements: usize) -> Tensor {
        let at = At { operand: self.inputs.len() + self.outputs.len(), offset: self.reserved };
        self.reserved += (elements * dtype.size()).next_multiple_of(256);
        self.scratch = self.scratch.max(self.reserved);
        Tensor { at, dtype, elements }
    }

    /// Whether a fast path is allowed. Ask it last, because the answer yes counts as taking the path.
    fn takes(&mut self, path: Path) -> bool {
        if self.allowed.has(path) {
            self.taken = self.taken.with(path);
        }
        self.allowed.has(path)
    }

    /// The lanes for a kernel that goes through `main` in runs of `run` elements, from aligned addresses.
    fn lanes(&mut self, main: Tensor, run: usize) -> Lanes {
        let lanes = Lanes::packed(main.dtype);
        let fits = run.is_multiple_of(lanes.count) && main.elements >= self.limits.packed_elements;
        if fits && self.takes(Path::Vectors) { lanes } else { Lanes::ONE }
    }

    fn zero(&mut self, tensor: Tensor) {
        if tensor.elements > 0 {
            self.steps.push(Step::Zero(tensor));
        }
    }

    fn launch(&mut self, mut call: Call) {
        let operands = self.inputs.iter().chain(self.outputs).map(|ty| ty.elements());
        call.has_wide_indices = operands.chain([self.scratch / 2]).any(|count| count >= self.limits.wide_indices);
        call.computed.get_or_insert(self.inputs.first().map_or(DType::F32, |ty| ty.dtype));
        if call.grid[0] > 0 {
            self.steps.push(Step::Call(call));
        }
    }
}

/// A tensor as a stack of matrices.
#[derive(Clone, Copy)]
struct Stack {
    matrices: usize,
    rows: usize,
    width: usize,
}

impl Stack {
    /// With `axes` as the rows.
    fn new(ty: &Type, axes: std::ops::Range<usize>) -> Self {
        let sizes = ty.shape.sizes();
        Self {
            matrices: sizes[..axes.start].iter().product(),
            rows: sizes[axes.clone()].iter().product(),
            width: sizes[axes.end..].iter().product(),
        }
    }

    /// One matrix, with the last axis as its columns.
    fn of_rows(ty: &Type) -> Self {
        Self::new(ty, 0..ty.rank().saturating_sub(1))
    }
}
