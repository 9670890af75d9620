//! What each op is on a GPU: a list of launches, with their source. Nothing here needs a GPU.

mod attention;
mod axis;
mod map;
mod product;
mod reduce;
mod rows;
mod update;
mod windows;

use polyreme_core::ir::Type;
use polyreme_core::ops::Op;
use polyreme_core::{DType, Result, error};

/// An address: so many bytes into an input, an output or the scratch memory, which are numbered in that order.
#[derive(Clone, Copy, Debug)]
pub(super) struct At(pub usize, pub usize);

impl At {
    /// The record in which kernels note a position that is out of range.
    pub const FAULT: Self = Self(usize::MAX, 0);
    /// For a word that this kernel does not use.
    pub const NOTHING: Self = Self(usize::MAX - 1, 0);

    fn plus(self, bytes: usize) -> Self {
        Self(self.0, self.1 + bytes)
    }
}

/// One kernel of ours.
pub(super) struct Call {
    pub source: String,
    pub name: &'static str,
    pub grid: [usize; 2],
    pub block: [usize; 3],
    pub addresses: Vec<At>,
    /// The words after the addresses, up to the end of the kernel's parameter.
    pub numbers: Vec<u64>,
}

/// A stack of row-major matrices.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub at: At,
    pub transposed: bool,
    /// The elements from one stored row to the next, and from one matrix to the next.
    pub row: usize,
    pub stride: usize,
}

/// `count` products of cuBLAS.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub dtype: DType,
    /// The rows and columns of the result, and the inner size.
    pub sizes: [usize; 3],
    pub count: usize,
    /// Left, right and result.
    pub operands: [Matrices; 3],
    /// Whether it adds to what the result holds.
    pub adds: bool,
}

pub(super) enum Step {
    Call(Call),
    Product(Product),
    Zero(At, usize),
}

/// The steps of one op, as they are put together.
pub(super) struct Recipe<'a> {
    inputs: &'a [&'a Type],
    outputs: &'a [&'a Type],
    /// What tells this kernel's faults from those of others.
    number: u64,
    pub steps: Vec<Step>,
    pub scratch: usize,
    /// What a fault means: the texts before its position, and after its element.
    pub fault: Option<[String; 2]>,
}

/// The words of a kernel's parameter, unless its source says otherwise.
const WORDS: usize = 48;
const THREADS: usize = 256;

fn stored(dtype: DType) -> String {
    if dtype == DType::Bool { DType::U8 } else { dtype }.to_string()
}

fn computed(dtype: DType) -> String {
    stored(if dtype == DType::Bf16 { DType::F32 } else { dtype })
}

impl<'a> Recipe<'a> {
    pub fn of(op: &dyn Op, inputs: &'a [&'a Type], outputs: &'a [&'a Type], number: u64) -> Result<Self> {
        let mut recipe = Self { inputs, outputs, number, steps: Vec::new(), scratch: 0, fault: None };
        let families = [
            map::offer,
            product::offer,
            attention::offer,
            reduce::offer,
            rows::offer,
            windows::offer,
            axis::offer,
            update::offer,
        ];
        families
            .iter()
            .find_map(|family| family(&mut recipe, op))
            .ok_or_else(|| error!(Invalid, "CUDA has no kernel for it"))?;
        Ok(recipe)
    }

    fn input(&self, index: usize) -> At {
        At(index, 0)
    }

    fn output(&self, index: usize) -> At {
        At(self.inputs.len() + index, 0)
    }

    fn reserve(&mut self, bytes: usize) -> At {
        let at = At(self.inputs.len() + self.outputs.len(), self.scratch);
        self.scratch += bytes.next_multiple_of(256);
        at
    }

    fn zero(&mut self, output: usize) {
        self.steps.push(Step::Zero(self.output(output), self.outputs[output].bytes()));
    }

    /// A file of kernels for one element type. Indices have 32 bits unless some operand needs more.
    fn source(&self, dtype: DType, defines: &str, file: &str) -> String {
        let largest = self.inputs.iter().chain(self.outputs).map(|ty| ty.elements()).chain([self.scratch]).max();
        let (index, offset) = if largest < Some(1 << 30) { ("unsigned", "int") } else { ("u64", "i64") };
        format!(
            "typedef float f32; typedef double f64; typedef int i32; typedef long long i64; typedef unsigned char u8;\n\
             typedef unsigned long long u64; struct bf16;\n\
             typedef {} T; typedef {} A; typedef {index} I; typedef {offset} OFFSET;\n{defines}\n{}\n{file}",
            stored(dtype),
            computed(dtype),
            include_str!("../kernels/prelude.cu"),
        )
    }

    fn call(
        &mut self,
        source: String,
        name: &'static str,
        (grid, block): ([usize; 2], [usize; 3]),
        addresses: &[At],
        numbers: &[u64],
    ) {
        let mut numbers = numbers.to_vec();
        numbers.resize(numbers.len().max(WORDS.saturating_sub(addresses.len())), 0);
        self.steps.extend(
            (grid[0] > 0)
                .then(|| Step::Call(Call { source, name, grid, block, addresses: addresses.to_vec(), numbers })),
        );
    }
}

/// A grid for a kernel that strides over `count` elements. Beyond what fills any GPU, threads take several each.
fn each(count: usize) -> ([usize; 2], [usize; 3]) {
    ([count.div_ceil(THREADS).min(4096), 1], [THREADS, 1, 1])
}

fn words<const N: usize>(numbers: [usize; N]) -> [u64; N] {
    numbers.map(|number| number as u64)
}

/// A tensor as a stack of matrices whose rows are `axes`: how many, their rows, and their columns.
fn stack(ty: &Type, axes: std::ops::Range<usize>) -> [usize; 3] {
    let sizes = ty.shape.sizes();
    [&sizes[..axes.start], &sizes[axes.clone()], &sizes[axes.end..]].map(|sizes| sizes.iter().product())
}
