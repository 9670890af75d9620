//! Gather and its transpose. Positions are checked before anything is written.

use std::convert::identity;

use bytemuck::Pod;
use polyreme_core::ops::{Gather, ScatterAdd};
use polyreme_core::{DType, Result, bail};

use super::math::{from_bf16, to_bf16};
use super::number::Float;
use super::{Offer, Request, fallible, fill_chunks, rows_per_chunk};

pub(super) fn check(positions: &[i64], size: usize, gather: Gather) -> Result<()> {
    let valid = if gather.from_end { -(size as i64) } else { 0 }..size as i64;
    let Some(at) = positions.iter().position(|position| !valid.contains(position)) else { return Ok(()) };
    bail!(Data, "index {} (element {at} of the indices) is out of range for an axis of size {size}", positions[at])
}

#[inline(always)]
pub(super) fn resolve(position: i64, size: usize) -> usize {
    (if position < 0 { position + size as i64 } else { position }) as usize
}

/// It converts between `f32` and `bf16`, and then only the rows that it picks.
pub(super) fn offer_gather(request: Request) -> Offer {
    let &gather: &Gather = request.op.downcast()?;
    match [request.inputs[0].dtype, request.outputs[0].dtype] {
        [DType::Bf16, DType::F32] => converting(request, gather, from_bf16),
        [DType::F32, DType::Bf16] => converting(request, gather, to_bf16),
        [dtype, _] => match dtype.size() {
            1 => converting(request, gather, identity::<u8>),
            2 => converting(request, gather, identity::<u16>),
            4 => converting(request, gather, identity::<u32>),
            _ => converting(request, gather, identity::<u64>),
        },
    }
}

fn converting<S: Pod + Sync, D: Pod + Send + Sync>(
    request: Request,
    gather: Gather,
    convert: impl Fn(S) -> D + Send + Sync + 'static,
) -> Offer {
    let sizes = request.input_sizes(0);
    let size = sizes[gather.axis];
    let row: usize = sizes[gather.axis + 1..].iter().product();
    fallible(0, move |launch| {
        let table = launch.input::<S>(0);
        let positions = launch.input::<i64>(1);
        check(positions, size, gather)?;
        fill_chunks(launch, rows_per_chunk(row) * row, |start, output: &mut [D]| {
            for (index, output) in (start / row..).zip(output.chunks_exact_mut(row)) {
                let picked = index / positions.len() * size + resolve(positions[index % positions.len()], size);
                output.iter_mut().zip(&table[picked * row..]).for_each(|(to, &from)| *to = convert(from));
            }
        });
        Ok(())
    })
}

pub(super) fn offer_scatter<T: Float>(request: Request) -> Offer {
    let &ScatterAdd { gather, size } = request.op.downcast()?;
    let size = size.size();
    let row: usize = request.output_sizes(0)[gather.axis + 1..].iter().product();
    // A part owns rows of the output and scans all positions for them, so there are few parts to a table.
    let rows = rows_per_chunk(row).max(size.div_ceil(16));
    fallible(0, move |launch| {
        let terms = launch.input::<T>(0);
        let positions = launch.input::<i64>(1);
        check(positions, size, gather)?;
        fill_chunks(launch, rows * row, |start, output: &mut [T]| {
            output.fill(T::ZERO);
            let own = start / row..(start + output.len()) / row;
            for table in own.start / size..own.end.div_ceil(size) {
                for (&position, term) in positions.iter().zip(terms[table * positions.len() * row..].chunks_exact(row))
                {
                    let target = table * size + resolve(position, size);
                    if own.contains(&target) {
                        output[(target - own.start) * row..].iter_mut().zip(term).for_each(|(sum, &term)| *sum += term);
                    }
                }
            }
        });
        Ok(())
    })
}
