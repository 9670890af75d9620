//! Products of `bf16`, on the instructions that multiply pairs of them and sum in `f32`: AMX, or AVX-512 BF16.
//!
//! Both operands are read as *lines* of neighbouring elements, which may be the windows of an image, and are packed in
//! patches of 32 by 32. Each part computes one block of the result. A small result of a deep product is also cut into
//! shares of the depth, whose number follows from the shapes, and which are added in order.

mod convolution;
mod lines;
mod matmul;
mod patch;
mod tiles;

use std::mem::MaybeUninit;
use std::ops::Range;

pub(super) use lines::{Dense, Elements, Operand};
use patch::{Patch, SIDE};
use polyreme_core::device::Buffer;
use polyreme_core::executor::Workers;
pub(super) use tiles::{Sink, has_amx, peak_loop};
use tiles::{Sums, Tiles};

use super::{Isa, Offer, Request};

/// The most patches of a part along its rows, and along its columns.
const TALLEST: usize = 16;
const WIDEST: usize = 8;

/// The patches of the depth, and of the rows, that are packed at a time.
const DEEPEST: usize = 16;
const BAND: usize = 4;

pub(super) fn offer(request: Request) -> Offer {
    request.isa.has_bf16().then_some(())?;
    matmul::offer(request).or_else(|| convolution::offer(request))
}

/// A product of fixed sizes.
#[derive(Clone, Copy)]
pub(super) struct Multiplier {
    isa: Isa,
    rows: usize,
    columns: usize,
    depth: usize,
    /// Into how many shares the depth is cut.
    shares: usize,
}

/// One product of a stack.
pub(super) struct Factors<'a> {
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub result: Sink<'a>,
}

/// Some patches along each axis.
struct Part {
    rows: Range<usize>,
    columns: Range<usize>,
    depth: Range<usize>,
}

/// What a part works in. It lies on the stack of its thread, and stays in that core's second-level cache.
struct Room {
    left: [Patch; BAND * DEEPEST],
    right: [Patch; WIDEST * DEEPEST],
    sums: [Sums; TALLEST * WIDEST],
}

fn piece(size: usize, number: usize, pieces: usize) -> Range<usize> {
    let patches = size.div_ceil(SIDE);
    number * patches / pieces..(number + 1) * patches / pieces
}

impl Multiplier {
    /// For a stack of so many products.
    pub fn new(isa: Isa, [rows, columns, depth]: [usize; 3], stack: usize) -> Self {
        /// So many parts keep a few threads busy, and each share adds its sums once more.
        const ENOUGH: usize = 16;
        assert!(isa.has_bf16());
        let blocks = stack * rows.div_ceil(WIDEST * SIDE) * columns.div_ceil(WIDEST * SIDE);
        let shares = (ENOUGH / blocks.max(1)).min(depth / (2 * DEEPEST * SIDE)).max(1);
        Self { isa, rows, columns, depth, shares }
    }

    /// The `f32` of scratch memory that one product needs.
    pub fn scratch(&self) -> usize {
        if self.shares > 1 { self.shares * self.rows * self.columns } else { 0 }
    }

    /// The pieces of the rows and of the columns. They change no sum, so they may follow the threads.
    fn cuts(&self, others: usize, threads: usize) -> [usize; 2] {
        let patches = [self.rows, self.columns].map(|size| size.div_ceil(SIDE));
        let mut cuts = [patches[0].div_ceil(TALLEST).max(1), patches[1].div_ceil(WIDEST).max(1)];
        while threads > 1 && others * cuts[0] * cuts[1] < 3 * threads {
            let axis = usize::from(patches[1] / cuts[1] > patches[0] / cuts[0]);
            if patches[axis] / cuts[axis] < 2 {
                break;
            }
            cuts[axis] *= 2;
        }
        cuts
    }

    /// Computes so many products. `with` hands the one of a number to its second argument.
    ///
    /// # Safety
    /// The operands and results have its sizes, and nothing else uses the results or the scratch memory meanwhile.
    pub unsafe fn run(
        &self,
        workers: Workers,
        scratch: Buffer<f32>,
        stack: usize,
        with: impl Fn(usize, &dyn Fn(&Factors)) + Sync,
    ) {
        let Self { rows, columns, depth, shares, .. } = *self;
        let cuts = self.cuts(stack * shares, workers.threads());
        let blocks = cuts[0] * cuts[1];
        let shares_of = |product: usize| scratch.part(product * self.scratch(), self.scratch());
        workers.each(stack * shares * blocks, |number| {
            let product = number / blocks / shares;
            let share = number / blocks % shares;
            let part = Part {
                rows: piece(rows, number % blocks / cuts[1], cuts[0]),
                columns: piece(columns, number % cuts[1], cuts[1]),
                depth: piece(depth, share, shares),
            };
            with(product, &|factors| {
                let own = || Sink::of_f32(shares_of(product).part(share * rows * columns, rows * columns), columns);
                let sink = if shares > 1 { own() } else { factors.result };
                // SAFETY: the caller's promise; and each part has its own block of the result or of a share.
                unsafe { self.part(&part, factors, sink) }
            });
        });

        let bands = if shares > 1 { rows.div_ceil(SIDE / 4) } else { 0 };
        workers.each(stack * bands, |number| {
            let top = number % bands * (SIDE / 4);
            with(number / bands, &|factors| {
                for row in top..rows.min(top + SIDE / 4) {
                    let first = shares_of(number / bands).as_ptr().wrapping_add(row * columns);
                    // SAFETY: the shares are finished, and each part has its own rows of the result.
                    unsafe { factors.result.write_total(row, columns, first, shares, rows * columns) };
                }
            })
        });
    }

    #[inline(never)]
    unsafe fn part(&self, part: &Part, factors: &Factors, sink: Sink) {
        let mut room = MaybeUninit::<Room>::uninit();
        let room = room.as_mut_ptr();
        let tiles = Tiles::new(self.isa);
        let layers = part.depth.len().div_ceil(DEEPEST).max(1);
        // SAFETY: the caller's promise. The room is made for the largest part. Sums are read
        // only after the first layer has written them.
        unsafe {
            let left = (&raw mut (*room).left).cast::<Patch>();
            let right = (&raw mut (*room).right).cast::<Patch>();
            let all_sums = (&raw mut (*room).sums).cast::<Sums>();
            for layer in 0..layers {
                let [front, back] =
                    [layer, layer + 1].map(|layer| part.depth.start + layer * part.depth.len() / layers);
                let deep = back - front;
                factors.right.pack_right(self.isa, part.columns.clone(), front..back, right);
                for (down, row) in part.rows.clone().enumerate() {
                    if down % BAND == 0 {
                        factors.left.pack_left(self.isa, row..part.rows.end.min(row + BAND), front..back, left);
                    }
                    for (across, column) in part.columns.clone().enumerate() {
                        let sums = all_sums.add(if layers > 1 { down * part.columns.len() + across } else { 0 });
                        let [top, first] = [row, column].map(|patch| patch * SIDE);
                        if layer + 1 == layers {
                            sink.prefetch(top, first);
                        }
                        tiles.multiply(left.add(down % BAND * deep), right.add(across * deep), deep, sums, layer > 0);
                        if layer + 1 == layers {
                            sink.write(&*sums, top..self.rows.min(top + SIDE), first..self.columns.min(first + SIDE));
                        }
                    }
                }
            }
        }
    }
}
