//! The step of an embedding, whose gradient is the sum of some rows. That is never built as a whole table.

use std::sync::Arc;

use polyreme_core::Result;
use polyreme_core::device::Launch;
use polyreme_core::ir::{Operation, Program, Type};
use polyreme_core::ops::{Adam, Gather, Guarded, Mixed, Op, ScatterAdd, Sgd};

use crate::cpu::index::{check, resolve};
use crate::cpu::number::Float;
use crate::cpu::{CHUNK, Request};

/// An optimizer's step that takes the rows in place of the gradient, and their positions as a last input.
#[derive(Debug)]
pub(in crate::cpu) struct RowUpdate {
    pub update: Arc<dyn Op>,
    gather: Gather,
}

impl Op for RowUpdate {
    fn name(&self) -> &str {
        self.update.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut dense = inputs[..inputs.len() - 1].to_vec();
        dense[inputs.len() - 3] = inputs[0];
        self.update.infer(&dense)
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.update.flops(inputs, outputs)
    }

    fn in_place(&self, output: usize, input: usize) -> bool {
        self.update.in_place(output, input)
    }

    fn attributes(&self) -> Option<String> {
        Some("{ by rows }".to_owned())
    }
}

/// Has each step take over the sum of rows that only it uses. No bit changes.
pub(in crate::cpu) fn absorb_sums(program: &Program) -> Result<Program> {
    let uses = program.uses();
    program.rewrite(|b, node, inputs| {
        let Operation::Compute(update) = &node.operation else { return Ok(None) };
        let step = Guarded::update(&**update);
        if step.downcast::<Sgd>().is_none() && step.downcast::<Adam>().is_none() {
            return Ok(None);
        }
        let at = inputs.len() - 2;
        let Some(sum) = b.producer(inputs[at]).filter(|_| uses[node.inputs[at].index()] == 1) else { return Ok(None) };
        let Operation::Compute(op) = &sum.operation else { return Ok(None) };
        let Some(&ScatterAdd { gather, .. }) = Mixed::inner(&**op).downcast() else { return Ok(None) };
        let dtype = b.dtype(inputs[0]);
        if gather.axis > 0 || dtype == polyreme_core::DType::Bf16 {
            return Ok(None);
        }
        let [terms, positions] = [sum.inputs[0], sum.inputs[1]];
        let mut operands = inputs.to_vec();
        operands[at] = b.cast(terms, dtype)?;
        operands.push(positions);
        b.apply_all(RowUpdate { update: update.clone(), gather }, &operands).map(Some)
    })
}

/// The sizes of such a step.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    gather: Gather,
    count: usize,
    width: usize,
    /// The input that the rows are.
    terms: usize,
    positions: usize,
}

/// A row of the table, and which of the terms goes to it.
type Entry = [u64; 2];

impl Rows {
    pub fn new(request: Request, op: &RowUpdate) -> Self {
        let sizes = request.input_sizes(0);
        let last = request.inputs.len() - 1;
        let positions = request.inputs[last].elements();
        Self { gather: op.gather, count: sizes[0], width: sizes[1..].iter().product(), terms: last - 2, positions }
    }

    pub fn scratch(self) -> usize {
        self.positions * size_of::<Entry>()
    }

    /// By row, and within a row in the order in which they are added.
    fn sorted<'a>(self, launch: &Launch<'a>) -> Result<&'a [Entry]> {
        let positions = launch.input::<i64>(self.terms + 2);
        check(positions, self.count, self.gather)?;
        // SAFETY: the scratch memory is this kernel's.
        let entries = unsafe { launch.scratch::<Entry>().write(0, positions.len()) };
        for (term, (entry, &position)) in entries.iter_mut().zip(positions).enumerate() {
            *entry = [resolve(position, self.count) as u64, term as u64];
        }
        entries.sort_unstable();
        Ok(entries)
    }

    /// Gives `step` disjoint pieces of the gradient, with the position of each: all, or only those in the rows that are touched.
    pub fn each_piece<T: Float>(
        self,
        launch: &Launch,
        only_touched: bool,
        step: impl Fn(usize, &[T]) + Sync,
    ) -> Result<()> {
        let Self { count, width, .. } = self;
        let entries = self.sorted(launch)?;
        let terms = launch.input::<T>(self.terms);
        let piece = |start: usize, end: usize, room: &mut [T]| {
            let sums = &mut room[..end - start];
            sums.fill(T::ZERO);
            let first = entries.partition_point(|&[row, _]| (row as usize) < start / width);
            for [row, term] in entries[first..].iter().map(|entry| entry.map(|number| number as usize)) {
                if row * width >= end {
                    break;
                }
                let from = start.max(row * width);
                let own = &terms[term * width..][from - row * width..width];
                sums[from - start..].iter_mut().zip(own).for_each(|(sum, &term)| *sum += term);
            }
            step(start, sums);
        };

        /// The elements of a piece, which stays in the first-level cache.
        const PIECE: usize = 1024;
        let pieces = |elements: std::ops::Range<usize>, room: &mut [T]| {
            for start in elements.clone().step_by(PIECE) {
                piece(start, elements.end.min(start + PIECE), room);
            }
        };
        if !only_touched {
            launch.workers.each((count * width).div_ceil(CHUNK), |chunk| {
                pieces(chunk * CHUNK..(count * width).min((chunk + 1) * CHUNK), &mut [T::ZERO; PIECE]);
            });
            return Ok(());
        }
        let together = crate::cpu::rows_per_chunk(width);
        launch.workers.each(entries.len().div_ceil(together), |part| {
            let mut room = [T::ZERO; PIECE];
            for at in part * together..entries.len().min((part + 1) * together) {
                let row = entries[at][0] as usize;
                if at == 0 || entries[at - 1][0] as usize != row {
                    pieces(row * width..(row + 1) * width, &mut room);
                }
            }
        });
        Ok(())
    }
}
