//! What lies between the dot products of one head and its softmax: the scale, the bias and the conditions. And dropout.

use std::ops::Range;

use polyreme_core::device::Launch;
use polyreme_core::ops::Hiding;
use polyreme_core::random::Key;

use super::{Head, Layout, MOST_KEYS};
use crate::cpu::gemm::Multiply;

pub(super) struct Mask<'a, T: 'static> {
    layout: &'a Layout<T>,
    bias: &'a [T],
    /// A row for each condition.
    bounds: &'a [i64],
    marks: &'a [i64],
    conditions: usize,
    hiding: Hiding,
    dropout: Option<Key>,
}

/// One head's matrix in a tensor of these sizes, which may have one for all samples or heads.
fn matrix_of<E>(all: &[E], sizes: [usize; 4], at: Head) -> &[E] {
    let len = sizes[2] * sizes[3];
    &all[(at.sample % sizes[0] * sizes[1] + at.head % sizes[1]) * len..][..len]
}

impl<'a, T: Multiply> Mask<'a, T> {
    pub fn new(layout: &'a Layout<T>, launch: &Launch<'a>, at: Head) -> Self {
        let slots = layout.slots;
        let [batch, heads, conditions, _] = layout.bounds;
        let side = |side: usize, positions: usize| {
            let sizes = [batch, heads, conditions, positions];
            slots.bounds.map_or(&[][..], |first| matrix_of(launch.input(first + side), sizes, at))
        };
        let key = |seeds: usize| {
            let draws = &launch.input::<f32>(seeds)[2 * (at.sample * layout.heads + at.head)..];
            Key::new(u64::from(draws[0].to_bits()) << 32 | u64::from(draws[1].to_bits()))
        };
        Self {
            layout,
            bias: slots.bias.map_or(&[], |bias| matrix_of(launch.input(bias), layout.bias, at)),
            bounds: side(0, layout.queries),
            marks: side(1, layout.keys),
            conditions,
            hiding: layout.op.hiding.unwrap_or(Hiding::FULLY),
            dropout: slots.seeds.map(key),
        }
    }

    fn bounds(&self, condition: usize, queries: &Range<usize>) -> &[i64] {
        &self.bounds[condition * self.layout.queries..][queries.clone()]
    }

    fn marks(&self, condition: usize, keys: &Range<usize>) -> &[i64] {
        &self.marks[condition * self.layout.keys..][keys.clone()]
    }

    /// How many of `keys` there are up to the last that one of `queries` may see.
    pub fn seen_keys(&self, queries: &Range<usize>, keys: &Range<usize>) -> usize {
        let mut seen = keys.len();
        for condition in 0..self.conditions {
            let highest = self.bounds(condition, queries).iter().copied().max().unwrap_or(i64::MIN);
            let marks = &self.marks(condition, keys)[..seen];
            seen = marks.iter().rposition(|&mark| mark <= highest).map_or(0, |last| last + 1);
        }
        seen
    }

    /// Whether the conditions may hide one of `keys` from one of `queries`.
    pub fn hides_any(&self, queries: &Range<usize>, keys: &Range<usize>) -> bool {
        (0..self.conditions)
            .any(|condition| self.marks(condition, keys).iter().max() > self.bounds(condition, queries).iter().min())
    }

    /// Whether the hidden keys have weight in a row whose largest score is `top`, because it sees nothing.
    #[inline(always)]
    pub fn weighs_hidden(&self, top: T) -> bool {
        self.hiding.score.is_finite() && top.to_f64() < self.hiding.score / 2.0
    }

    /// Whether all scores of such a row have been replaced, so that they have no gradient.
    #[inline(always)]
    pub fn is_replaced(&self, top: T) -> bool {
        self.hiding.replaces && top == T::from_f64(self.hiding.score)
    }

    /// Turns a query's dot products with `keys` into scores. Unless it `hides`, the conditions all hold.
    #[inline(always)]
    pub fn score(&self, row: &mut [T], query: usize, keys: &Range<usize>, hides: bool) {
        let scale = T::from_f64(self.layout.op.scale);
        let [_, _, rows, columns] = self.layout.bias;
        if self.bias.is_empty() {
            row.iter_mut().for_each(|score| *score = *score * scale);
        } else if columns == 1 {
            let bias = self.bias[query % rows];
            row.iter_mut().for_each(|score| *score = *score * scale + bias);
        } else {
            let biases = &self.bias[query % rows * columns..][keys.clone()];
            row.iter_mut().zip(biases).for_each(|(score, &bias)| *score = *score * scale + bias);
        }
        if hides {
            self.hide(row, query, keys);
        }
    }

    #[inline(always)]
    fn hide(&self, row: &mut [T], query: usize, keys: &Range<usize>) {
        let mut hidden = [0u32; MOST_KEYS];
        for condition in 0..self.conditions {
            let bound = self.bounds[condition * self.layout.queries + query];
            for (hidden, &mark) in hidden.iter_mut().zip(self.marks(condition, keys)) {
                *hidden |= u32::from(mark > bound);
            }
        }
        let low = T::from_f64(self.hiding.score);
        let replaces = self.hiding.replaces;
        for (score, &hidden) in row.iter_mut().zip(&hidden) {
            let lowered = if replaces { low } else { *score + low };
            *score = if hidden != 0 { lowered } else { *score };
        }
    }

    /// Zeroes the elements of a query's row that dropout picks, and scales the others.
    #[inline(always)]
    pub fn drop_out(&self, row: &mut [T], query: usize, keys: &Range<usize>) {
        let Some(key) = self.dropout else { return };
        let rate = self.layout.op.dropout;
        let factor = T::from_f64(1.0 / (1.0 - rate));
        let first = (query * self.layout.keys + keys.start) as u64;
        for (index, element) in row.iter_mut().enumerate() {
            let is_kept = key.uniform(first + index as u64) >= rate as f32;
            *element = if is_kept { *element * factor } else { T::ZERO };
        }
    }
}
