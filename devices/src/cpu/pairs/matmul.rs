//! Matrix products of `bf16`.

use polyreme_core::DType;
use polyreme_core::device::{Buffer, Launch};
use polyreme_core::executor::Workers;
use polyreme_core::ops::MatMul;

use super::{Dense, Elements, Factors, Multiplier, Operand, Sink};
use crate::cpu::math::from_bf16;
use crate::cpu::walk::Walk;
use crate::cpu::{Offer, Request, kernel};

impl Multiplier {
    /// Hands `use_them` the factors of a product of two dense matrices.
    fn with_dense(&self, op: MatMul, [left, right]: [Elements; 2], result: Sink, use_them: &dyn Fn(&Factors)) {
        let dense = |elements, outer: usize, runs_deep: bool| match runs_deep {
            true => Dense { elements, lines: outer, len: self.depth },
            false => Dense { elements, lines: self.depth, len: outer },
        };
        use_them(&Factors {
            left: Operand { lines: &dense(left, self.rows, !op.transpose_left), runs_deep: !op.transpose_left },
            right: Operand { lines: &dense(right, self.columns, op.transpose_right), runs_deep: op.transpose_right },
            result,
        })
    }

    /// One product of two dense matrices.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_dense(
        &self,
        workers: Workers,
        scratch: Buffer<f32>,
        op: MatMul,
        operands: [Elements; 2],
        result: Sink,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.run(workers, scratch, 1, |_, use_them| self.with_dense(op, operands, result, use_them)) }
    }
}

/// The third input, if there is one, in `f32`. A narrow one is widened into `room`.
///
/// # Safety
/// Nothing else uses `room`, which is as long as the bias.
pub(super) unsafe fn bias<'a>(launch: &Launch<'a>, dtype: Option<DType>, room: Buffer<'a, f32>) -> Option<&'a [f32]> {
    if dtype? == DType::F32 {
        return Some(launch.input(2));
    }
    // SAFETY: the caller's promise.
    let wide = unsafe { room.write(0, room.len()) };
    wide.iter_mut().zip(launch.input::<u16>(2)).for_each(|(wide, &bits)| *wide = from_bf16(bits));
    Some(wide)
}

pub(super) fn offer(request: Request) -> Offer {
    let &op: &MatMul = request.op.downcast()?;
    let sizes = request.output_sizes(0);
    let (stack, &[rows, columns]) = sizes.split_last_chunk()?;
    let [left, right] = [0, 1].map(|index| request.input_sizes(index));
    let depth = left[left.len() - 1 - usize::from(op.transpose_left)];
    let matrices = [&left, &right].map(|sizes| Walk::broadcast(&sizes[..sizes.len() - 2], stack));
    let stack: usize = stack.iter().product();
    let multiplier = Multiplier::new(request.isa, [rows, columns, depth], stack);

    let dtypes = [request.inputs[0].dtype, request.inputs[1].dtype, request.outputs[0].dtype];
    let bias_dtype = request.inputs.get(2).map(|bias| bias.dtype);
    let shares = stack * multiplier.scratch();
    kernel((shares + columns) * size_of::<f32>(), move |launch| {
        let scratch = launch.scratch::<f32>();
        // SAFETY: the operands have the sizes that it was made for, and the output and scratch are this kernel's.
        unsafe {
            let bias = bias(launch, bias_dtype, scratch.part(shares, columns));
            multiplier.run(launch.workers, scratch, stack, |product, use_them| {
                let operand = |index: usize, elements: usize| {
                    Elements::of_input(launch, index, dtypes[index]).from(matrices[index].offset(product) * elements)
                };
                let mut result = Sink::of_output(launch, dtypes[2], product * rows * columns, columns);
                result.bias = bias;
                multiplier.with_dense(op, [operand(0, rows * depth), operand(1, depth * columns)], result, use_them);
            });
        }
    })
}
