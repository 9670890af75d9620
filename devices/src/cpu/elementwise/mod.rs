//! Elementwise ops, and chains of them. The inputs are brought into dense tiles, and each link is a loop over those, so
//! what passes between the links stays in the first-level cache.

mod loops;

use std::mem::MaybeUninit;

use polyreme_core::DType;
use polyreme_core::device::Launch;
use polyreme_core::ops::{Fused, Link};

use super::walk::Walk;
use super::{CHUNK, Offer, Request, kernel};
use loops::Loop;

/// The elements of a tile: few enough that all operands stay in the first-level cache.
const TILE: usize = 512;
const VALUES: usize = Fused::MAX_INPUTS + Fused::MAX_LINKS;

/// It has a spare cache line, so that neighbours do not fall on the same cache sets.
#[repr(align(64))]
struct Tile(#[expect(dead_code, reason = "it is used through pointers")] MaybeUninit<[u64; TILE + 8]>);

struct Source {
    walk: Walk,
    /// Whether it is the same in every tile, as a bias or a scalar is, and so is gathered once for many.
    repeats: bool,
}

#[derive(Clone, Copy)]
enum Home {
    Output(usize),
    Tile(usize),
}

struct PreparedLink {
    body: Loop,
    operands: Vec<usize>,
    value: usize,
    home: Home,
}

/// Its values are numbered as in [`Fused`]. Each source has the tile of its number.
struct Chain {
    sources: Vec<Source>,
    steps: Vec<PreparedLink>,
    /// The bytes of an element of each value.
    sizes: Vec<usize>,
    tile: usize,
}

pub(super) fn offer(Request { isa, op, inputs, outputs }: Request) -> Offer {
    let single = Fused::of_one(op, inputs.len(), outputs[0]);
    let Fused { links, results, shape, .. } = single.as_ref().or(op.downcast())?;
    let walks: Vec<Walk> = inputs.iter().map(|input| Walk::broadcast(&input.shape.sizes(), &shape.sizes())).collect();
    let period = walks.iter().map(Walk::period).filter(|&period| period <= TILE).max().unwrap_or(1);
    let tile = TILE / period * period;
    let sources = walks.into_iter().map(|walk| Source { repeats: tile.is_multiple_of(walk.period()), walk }).collect();
    let dtypes: Vec<_> = inputs.iter().map(|input| input.dtype).chain(links.iter().map(|link| link.dtype)).collect();
    // For each tile after those of the sources, the last link that reads what it holds.
    let mut steps = Vec::new();
    let mut busy_until = Vec::<usize>::new();
    let last_use = |value: usize| links.iter().rposition(|link| link.operands.contains(&value));
    let mut first = 0;
    while first < links.len() {
        let feeds_only_the_next = |index: &usize| {
            let value = inputs.len() + index;
            let uses = links.iter().flat_map(|link| &link.operands).chain(results).filter(|&&used| used == value);
            uses.count() == 1 && links.get(index + 1).is_some_and(|next| next.operands[0] == value)
        };
        let run = links[first..=first + (first..).take_while(feeds_only_the_next).count()].iter();
        let formulas = Vec::from_iter(run.take_while(|link| link.dtype == DType::F32).map(|link| link.formula));
        let Link { formula, ref operands, dtype } = links[first];
        let (body, count) = loops::of_run(isa, &formulas)
            .or_else(|| Some((loops::of(isa, formula, dtypes[operands[0]], dtype)?, 1)))?;
        let last = first + count - 1;
        let value = inputs.len() + first + count - 1;
        let home = results.iter().position(|&result| result == value).map(Home::Output).unwrap_or_else(|| {
            let free = busy_until.iter().position(|&until| until < first).unwrap_or(busy_until.len());
            busy_until.resize(busy_until.len().max(free + 1), 0);
            busy_until[free] = last_use(value).unwrap_or(last);
            Home::Tile(inputs.len() + free)
        });
        let others = links[first + 1..=last].iter().flat_map(|link| &link.operands[1..]);
        steps.push(PreparedLink { body, operands: operands.iter().chain(others).copied().collect(), value, home });
        first += count;
    }
    let sizes = dtypes.iter().map(|dtype| dtype.size()).collect();
    let chain = Chain { sources, steps, sizes, tile };
    let count = outputs[0].elements();
    let chunk = CHUNK / tile * tile;
    // Room on the stack is not free, for each page of it is probed.
    let run = match inputs.len() + busy_until.len() {
        0..=3 => Chain::run::<3>,
        4..=8 => Chain::run::<8>,
        _ => Chain::run::<VALUES>,
    };
    kernel(0, move |launch| {
        launch
            .workers
            .each(count.div_ceil(chunk), |part| run(&chain, launch, part * chunk, count.min((part + 1) * chunk)));
    })
}

impl Chain {
    fn run<const TILES: usize>(&self, launch: &Launch, first: usize, end: usize) {
        let mut tiles = [const { Tile(MaybeUninit::uninit()) }; TILES];
        let tiles = tiles.as_mut_ptr();
        let mut values = [std::ptr::null::<u8>(); VALUES];
        let room = |tile: usize| tiles.wrapping_add(tile).cast::<u8>();
        let mut direct = [false; Fused::MAX_INPUTS];
        for (index, source) in self.sources.iter().enumerate() {
            let input = launch.shared_input::<u8>(index).as_ptr();
            let overwrites = |step: &PreparedLink| matches!(step.home, Home::Output(output) if launch.output(output).as_ptr() == input);
            let mut from_then_on = self.steps.iter().skip_while(|step| !overwrites(step));
            direct[index] = source.walk.is_dense() && !from_then_on.any(|step| step.operands.contains(&index));
        }
        let mut start = first;
        while start < end {
            let len = self.tile.min(end - start);
            for (index, (Source { walk, repeats }, &size)) in self.sources.iter().zip(&self.sizes).enumerate() {
                let input = launch.shared_input::<u8>(index).as_ptr();
                values[index] = if direct[index] { input.wrapping_add(start * size) } else { room(index) };
                if !direct[index] && (start == first || !repeats) {
                    // SAFETY: the walk stays inside the input. An input that an output would overwrite too early is
                    // copied out before that, and no other part touches this tile.
                    unsafe { walk.gather(size, input, start, len, room(index)) };
                }
            }
            for &PreparedLink { ref body, ref operands, value, home } in &self.steps {
                let (size, mut inputs): (_, [&[u8]; 4]) = (self.sizes[value], [&[]; 4]);
                let result = match home {
                    Home::Output(output) => launch.output::<u8>(output).part(start * size, len * size).as_ptr(),
                    Home::Tile(tile) => room(tile),
                };
                // SAFETY: each operand has been made for this tile, and lies apart from the result.
                unsafe {
                    for (input, &operand) in inputs.iter_mut().zip(operands) {
                        *input = std::slice::from_raw_parts(values[operand], len * self.sizes[operand]);
                    }
                    body(&inputs, std::slice::from_raw_parts_mut(result, len * size));
                }
                values[value] = result;
            }
            start += len;
        }
    }
}
