//! Matrix products. Each part computes one block of the result, so parts never wait for each other.
//!
//! A small result of a deep product, such as a weight's gradient, is also cut into shares of the depth. Their number
//! follows from the shapes, and they are added in order.

mod cuts;
mod op;

use cuts::Cuts;
use polyreme_core::device::Buffer;
use polyreme_core::executor::Workers;
use polyreme_core::ops::{MatMul, Transpose};

use super::frozen::{Packed, Panels, Row};
use super::gemm::{Ahead, Block, DEPTH, Finish, Gemm, Matrix, Multiply, Prefetch, ROWS, Run, Strip, each_row};
use super::isa::vectorized;
use super::walk::{Walk, strides};
use super::{Isa, Offer, Request, kernel, rows_per_chunk};
pub(super) use op::Product;

/// Where the elements of a stack of matrices lie.
struct Stack {
    /// The start of each matrix.
    matrices: Walk,
    /// The distance between rows, and between columns.
    strides: [usize; 2],
}

/// The size and stride of each axis of a dense tensor, in the order that a transpose gives them.
fn axes(sizes: &[usize], order: Option<&Transpose>) -> Vec<(usize, isize)> {
    let stored: Vec<_> = sizes.iter().copied().zip(strides(sizes)).collect();
    order.map_or_else(|| stored.clone(), |order| order.axes.iter().map(|&axis| stored[axis]).collect())
}

impl Stack {
    /// The matrices in the last two of `axes`, broadcast to a stack of these `sizes`.
    fn new(axes: &[(usize, isize)], transposed: bool, sizes: &[usize]) -> Self {
        let (own, matrix) = axes.split_at(axes.len() - 2);
        let steps = own.iter().map(|&(size, stride)| if size == 1 { 0 } else { stride });
        Self {
            matrices: Walk::new(
                0,
                sizes.iter().copied().zip(std::iter::repeat_n(0, sizes.len() - own.len()).chain(steps)),
            ),
            strides: [transposed, !transposed].map(|second| matrix[usize::from(second)].1 as usize),
        }
    }
}

/// A product of fixed sizes.
pub(super) struct Multiplier<T: 'static> {
    isa: Isa,
    gemm: Gemm<T>,
    /// The rows, columns and depth.
    sizes: [usize; 3],
    /// For a few threads.
    cuts: Cuts,
    /// Left, right and result.
    stacks: [Stack; 3],
    /// How the right operand is packed, if it is, and whether the product transposes it.
    panels: Option<Panels>,
    transposes_right: bool,
}

/// The memory of one product.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a, T> {
    pub left: &'a [T],
    pub right: &'a [T],
    pub bias: Option<&'a [T]>,
    pub result: Buffer<'a, T>,
    /// Room for [`Multiplier::scratch`] elements.
    pub scratch: Buffer<'a, T>,
    /// Whether it adds to what the result holds.
    pub adds: bool,
}

pub(super) fn offer<T: Multiply>(request: Request) -> Offer {
    let plain = request.op.downcast().map(|&op: &MatMul| Product { op, ..Product::default() });
    let Product { op, operand_orders, result_order, panels } = plain.as_ref().or(request.op.downcast())?;
    let gemm = T::gemm(request.isa);
    let left = axes(&request.input_sizes(0), operand_orders[0].as_ref());
    let right =
        axes(&panels.map_or_else(|| request.input_sizes(1), |panels| panels.sizes.into()), operand_orders[1].as_ref());
    let result = axes(&request.output_sizes(0), result_order.as_ref().map(Transpose::inverse).as_ref());
    let sizes: Vec<usize> = result.iter().map(|axis| axis.0).collect();
    let (stack, &[rows, columns]) = sizes.split_last_chunk()?;
    let sizes = [rows, columns, left[left.len() - 1 - usize::from(op.transpose_left)].0];
    let stacks = [(left, op.transpose_left), (right, op.transpose_right), (result, false)]
        .map(|(axes, transposed)| Stack::new(&axes, transposed, stack));
    let multiplier = Multiplier { panels: *panels, ..Multiplier::new(request.isa, gemm, sizes, stacks, *op) };
    let has_bias = request.inputs.len() == 3;
    kernel(multiplier.scratch() * size_of::<T>(), move |launch| {
        let operands = Operands {
            left: launch.input(0),
            right: launch.input(1),
            bias: has_bias.then(|| launch.input(2)),
            result: launch.output(0),
            scratch: launch.scratch(),
            adds: false,
        };
        // SAFETY: the operands have the sizes that it was made for, and the output and scratch are this kernel's.
        unsafe { multiplier.run(launch.workers, operands) };
    })
}

impl<T: Multiply> Multiplier<T> {
    fn new(isa: Isa, gemm: Gemm<T>, sizes: [usize; 3], stacks: [Stack; 3], op: MatMul) -> Self {
        let cuts = Cuts::new(gemm, stacks[2].matrices.len(), sizes, op.transpose_left);
        Self { isa, gemm, sizes, cuts, stacks, panels: None, transposes_right: op.transpose_right }
    }

    /// For two dense matrices, and a result of these rows, columns and depth. It allocates nothing.
    pub fn of_matrices(isa: Isa, gemm: Gemm<T>, op: MatMul, sizes: [usize; 3]) -> Self {
        let [rows, columns, depth] = sizes;
        let matrix = |rows: usize, columns: usize, transposed: bool| Stack {
            matrices: Walk::new(0, []),
            strides: if transposed { [1, rows] } else { [columns, 1] },
        };
        let left = matrix(rows, depth, op.transpose_left);
        let right = matrix(depth, columns, op.transpose_right);
        Self::new(isa, gemm, sizes, [left, right, matrix(rows, columns, false)], op)
    }

    /// The elements of scratch memory that it needs.
    pub fn scratch(&self) -> usize {
        (self.cuts.shares() - 1) * self.stacks[2].matrices.len() * self.sizes[0] * self.sizes[1]
    }

    /// # Safety
    /// The operands have its sizes, and nothing else uses the result or the scratch memory meanwhile.
    pub unsafe fn run(&self, workers: Workers, operands: Operands<T>) {
        let matrices = self.stacks[2].matrices.len();
        let refined = self.cuts.refined(self.gemm, self.sizes, workers.enough_parts().div_ceil(matrices.max(1)));
        let cuts = refined.counts;
        let blocks = matrices * cuts.iter().product::<usize>();
        let together = cuts::SMALLEST_PART / refined.part.iter().product::<usize>() + 1;
        workers.each(blocks.div_ceil(together), |part| {
            let mut left = Block::EMPTY;
            let mut right = Block::EMPTY;
            for index in part * together..blocks.min((part + 1) * together) {
                let stacked = index / (cuts[0] * cuts[1]);
                let block = index % (cuts[0] * cuts[1]);
                let corner = [block / cuts[1], block % cuts[1], stacked / matrices];
                self.block(
                    &operands,
                    stacked % matrices,
                    refined.part,
                    corner,
                    [left.as_mut_ptr(), right.as_mut_ptr()],
                );
            }
        });
        if cuts[2] > 1 {
            self.add_shares(workers, &operands);
        }
    }

    fn block(
        &self,
        operands: &Operands<T>,
        matrix: usize,
        part: [usize; 3],
        corner: [usize; 3],
        [left_room, packed]: [*mut T; 2],
    ) {
        let gemm = self.gemm;
        let share = corner[2];
        let [top, first, front] = [0, 1, 2].map(|axis| corner[axis] * part[axis]);
        let [rows, columns, depth] = [0, 1, 2].map(|axis| part[axis].min(self.sizes[axis] - corner[axis] * part[axis]));
        let at = |index: usize, row: usize, column: usize| {
            let Stack { matrices, strides } = &self.stacks[index];
            matrices.offset(matrix) + row * strides[0] + column * strides[1]
        };
        let output = operands.result;
        let target =
            share.checked_sub(1).map_or(output, |later| operands.scratch.part(later * output.len(), output.len()));
        let result = target.as_ptr().wrapping_add(at(2, top, first));
        let below = self.stacks[2].strides[0];
        let layer = depth.div_ceil(depth.div_ceil(DEPTH).max(1)).next_multiple_of(4).max(1);
        let is_one_row = self.sizes[0] == 1 && self.stacks[0].strides[1] == 1;
        if let Some(panels) = self.panels.filter(|panels| is_one_row && panels.has_row_kernel(self.transposes_right)) {
            let bias = operands.bias.filter(|_| self.cuts.shares() == 1);
            let row = Row {
                left: bytemuck::cast_slice(&operands.left[at(0, 0, front)..][..depth]),
                front,
                layer,
                columns: first..first + columns,
                bias: bias.map(|bias| bytemuck::cast_slice(&bias[first..][..columns])),
                // SAFETY: it is this part's block of the result. Only products of `f32` have panels, and none of them adds.
                result: unsafe { std::slice::from_raw_parts_mut(result.cast(), columns) },
            };
            return panels.multiply_row(bytemuck::cast_slice(operands.right), row);
        }
        for done in (0..depth.max(1)).step_by(layer) {
            let len = layer.min(depth - done);
            let is_last = done + len == depth && self.cuts.shares() == 1;
            let finish = Finish {
                adds: done > 0 || (operands.adds && share == 0),
                bias: operands.bias.filter(|_| is_last).map(|bias| bias[first..].as_ptr()),
            };
            let [across, down] = self.stacks[0].strides;
            let left = Matrix {
                start: operands.left.as_ptr().wrapping_add(at(0, top, front + done)),
                depth: len,
                width: rows,
                strides: [down, across],
            };
            let right = Matrix {
                start: operands.right.as_ptr().wrapping_add(at(1, front + done, first)),
                depth: len,
                width: columns,
                strides: self.stacks[1].strides,
            };
            let ahead = self.ahead(left, right, done, depth);
            let right = match &self.panels {
                Some(panels) => {
                    let bytes = bytemuck::cast_slice(operands.right);
                    let rows = front + done..front + done + len;
                    // SAFETY: a part fits a block, and begins with a panel. Only products of `f32` have panels.
                    let block = unsafe {
                        panels.block(bytes, self.transposes_right, rows, first..first + columns, packed.cast())
                    };
                    Packed { start: block.start.cast(), depth: block.depth, first_row: block.first_row }
                }
                None => {
                    // SAFETY: it lies inside its matrix, and fits a block.
                    unsafe { gemm.pack(right, packed, 0, len) };
                    Packed { start: packed, depth: len, first_row: 0 }
                }
            };
            self.strips(left, left_room, |row, count, start, [step, across]| {
                let strip = Strip {
                    rows: count,
                    left: each_row(count, |own| start.wrapping_add(own * across)),
                    runs: &[Run { offset: 0, len, first_row: right.first_row }],
                    step,
                    prefetch: Prefetch::Packing(&ahead),
                    results: each_row(count, |own| result.wrapping_add((row + own) * below)),
                    finish,
                };
                // SAFETY: the strip lies inside the left matrix or its copy, and inside this part's block of the result.
                unsafe { gemm.multiply(&strip, right.start, right.depth, columns) };
            });
        }
    }

    /// What is packed after a layer that begins so far into the `depth` of its block: the next layer, or else the first
    /// of the next columns.
    fn ahead(&self, left: Matrix<T>, right: Matrix<T>, done: usize, depth: usize) -> Ahead {
        let deeper =
            |matrix: Matrix<T>| Matrix { start: matrix.start.wrapping_add(matrix.depth * matrix.strides[0]), ..matrix };
        let is_last = done + right.depth == depth;
        let beside = right.start.wrapping_sub(done * right.strides[0]).wrapping_add(right.width * right.strides[1]);
        let right = if is_last { Matrix { start: beside, ..right } } else { deeper(right) };
        let is_copied = left.strides[0] > Block::columns::<T>();
        Ahead::of([self.panels.is_none().then_some(right), (is_copied && !is_last).then(|| deeper(left))])
    }

    /// Gives `multiply` the first row of each strip, its number of rows, and the start and strides of its left operand.
    #[inline(always)]
    fn strips(&self, left: Matrix<T>, room: *mut T, multiply: impl Fn(usize, usize, *const T, [usize; 2])) {
        // An odd number of cache lines, which spreads the rows of a copy over all sets of the cache.
        let stride = Block::columns::<T>() - 64 / size_of::<T>();
        let band = stride / ROWS * ROWS;
        for top in (0..left.width).step_by(band) {
            let left = left.columns(top, band);
            if left.strides[0] > Block::columns::<T>() {
                // SAFETY: the band lies inside the left matrix, and fits a block.
                unsafe { self.gemm.deal_rows::<ROWS>(left, room, left.depth) };
                for row in (0..left.width).step_by(ROWS) {
                    multiply(top + row, ROWS.min(left.width - row), room.wrapping_add(row * left.depth), [ROWS, 1]);
                }
                continue;
            }
            for row in (0..left.width).step_by(ROWS) {
                let strip = left.columns(row, ROWS);
                multiply(top + row, strip.width, strip.start, strip.strides);
            }
        }
    }

    /// Adds the later shares to the first, which is in the output.
    fn add_shares(&self, workers: Workers, operands: &Operands<T>) {
        let output = operands.result;
        let columns = self.sizes[1];
        // SAFETY: the shares are finished, and nothing writes the scratch memory any more.
        let shares = unsafe { operands.scratch.read(0, (self.cuts.shares() - 1) * output.len()) };
        let chunk = rows_per_chunk(columns * self.cuts.shares()) * columns;
        workers.each(output.len().div_ceil(chunk), |part| {
            // SAFETY: the chunks are disjoint.
            let sums = unsafe { output.write(part * chunk, chunk.min(output.len() - part * chunk)) };
            vectorized!(self.isa, T, {
                for share in shares.chunks_exact(output.len()) {
                    sums.iter_mut().zip(&share[part * chunk..]).for_each(|(sum, &term)| *sum += term);
                }
                if let Some(bias) = operands.bias {
                    for row in sums.chunks_exact_mut(columns) {
                        row.iter_mut().zip(bias).for_each(|(sum, &bias)| *sum += bias);
                    }
                }
            })
        });
    }
}
