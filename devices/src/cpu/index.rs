//! Gather and its transpose. Positions are checked before anything is written.

use polyreme_core::ops::{Gather, ScatterAdd};
use polyreme_core::{Result, bail};

use super::number::Float;
use super::{Offer, Request, fallible, fill_chunks, rows_per_chunk};

fn check(positions: &[i64], size: usize, gather: Gather) -> Result<()> {
    let valid = if gather.from_end { -(size as i64) } else { 0 }..size as i64;
    let Some(at) = positions.iter().position(|position| !valid.contains(position)) else { return Ok(()) };
    bail!(Data, "index {} (element {at} of the indices) is out of range for an axis of size {size}", positions[at])
}

#[inline(always)]
fn resolve(position: i64, size: usize) -> usize {
    (if position < 0 { position + size as i64 } else { position }) as usize
}

pub(super) fn offer_gather(request: Request) -> Offer {
    let &gather: &Gather = request.op.downcast()?;
    let sizes = request.input_sizes(0);
    let (size, elements) = (sizes[gather.axis], sizes[gather.axis + 1..].iter().product::<usize>());
    let row = elements * request.inputs[0].dtype.size();
    fallible(0, move |launch| {
        let (table, positions) = (launch.input::<u8>(0), launch.input::<i64>(1));
        check(positions, size, gather)?;
        fill_chunks(launch, rows_per_chunk(elements) * row, |start, output: &mut [u8]| {
            for (index, output) in (start / row..).zip(output.chunks_exact_mut(row)) {
                let picked = index / positions.len() * size + resolve(positions[index % positions.len()], size);
                output.copy_from_slice(&table[picked * row..][..row]);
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
        let (terms, positions) = (launch.input::<T>(0), launch.input::<i64>(1));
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
