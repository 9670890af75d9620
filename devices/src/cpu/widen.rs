//! Arithmetic on `bf16`: the `f32` kernel, between a widening of the inputs and a rounding of the outputs.

use std::sync::atomic::AtomicPtr;

use bytemuck::Pod;
use polyreme_core::DType;
use polyreme_core::device::{Buffer, Launch, Operand};
use polyreme_core::executor::Workers;
use polyreme_core::ir::Type;
use smallvec::SmallVec;

use super::isa::vectorized;
use super::math::{from_bf16, to_bf16};
use super::{CHUNK, Isa, Offer, Request, fallible};

/// # Safety
/// Nothing else uses `to`, which is as long as `from`.
unsafe fn convert<S: Pod + Sync, D: Pod + Send + Sync>(
    isa: Isa,
    workers: Workers,
    from: &[S],
    to: Buffer<D>,
    convert: impl Fn(S) -> D + Sync,
) {
    workers.each(from.len().div_ceil(CHUNK), |chunk| {
        let from = &from[chunk * CHUNK..from.len().min((chunk + 1) * CHUNK)];
        // SAFETY: the chunks are disjoint.
        let to = unsafe { to.write(chunk * CHUNK, from.len()) };
        vectorized!(isa, f32, { to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from)) })
    });
}

pub(super) fn offer(request: Request) -> Offer {
    let narrow: Vec<&Type> = request.inputs.iter().chain(request.outputs).copied().collect();
    let widen = |ty: &&Type| Type::new(if ty.dtype == DType::Bf16 { DType::F32 } else { ty.dtype }, ty.shape.clone());
    let wide: Vec<Type> = narrow.iter().map(widen).collect();
    let (wide, inputs): (Vec<&Type>, _) = (wide.iter().collect(), request.inputs.len());
    let inner = super::offer(Request { inputs: &wide[..inputs], outputs: &wide[inputs..], ..request })?;
    let isa = request.isa;

    // Base 0 is the scratch memory. An operand that is not widened stays where it is, under a base of its own.
    let mut used = 0;
    let mut reserve = |bytes: usize| {
        let offset = used;
        used += bytes.next_multiple_of(64);
        Operand { base: 0, offset, bytes }
    };
    let scratch = reserve(inner.scratch());
    let place = |(index, ty): (usize, &&Type)| match narrow[index].dtype {
        DType::Bf16 => reserve(ty.bytes()),
        _ => Operand { base: 1 + index, offset: 0, bytes: ty.bytes() },
    };
    let operands: Vec<Operand> = wide.iter().enumerate().map(place).collect();
    fallible(used, move |launch| {
        let (read, written) = operands.split_at(inputs);
        let outer = |index: usize| {
            index.checked_sub(inputs).map_or_else(|| launch.shared_input::<u8>(index), |index| launch.output(index))
        };
        let buffers = std::iter::once(launch.scratch::<u8>()).chain((0..operands.len()).map(outer));
        let bases: SmallVec<[AtomicPtr<u8>; 12]> = buffers.map(|buffer| AtomicPtr::new(buffer.as_ptr())).collect();
        let staged = |operand: &Operand| launch.scratch::<f32>().part(operand.offset / 4, operand.bytes / 4);
        // SAFETY: the staged operands are disjoint parts of the scratch memory, the others are the caller's own, and
        // no `bf16` output is written before all inputs have been read.
        unsafe {
            for (index, operand) in read.iter().enumerate().filter(|(_, operand)| operand.base == 0) {
                convert(isa, launch.workers, launch.input(index), staged(operand), from_bf16);
            }
            inner.run(&Launch::new(read, written, scratch, &bases, launch.workers))?;
            for (index, operand) in written.iter().enumerate().filter(|(_, operand)| operand.base == 0) {
                convert(isa, launch.workers, staged(operand).read(0, operand.bytes / 4), launch.output(index), to_bf16);
            }
        }
        Ok(())
    })
}
