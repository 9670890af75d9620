//! The op of attention, against the plain reference and finite differences. The longer cases cross tiles and shares.

use polyreme_core::ir::{Builder, Dim, Value};
use polyreme_core::ops::{Attention, AttentionInputs, Binary, Condition, Hiding};
use polyreme_core::{Array, DType, Result};

use crate::harness::Draw::{Any, Integers};
use crate::harness::{check, run};
use crate::plain::Plain;

const SCALE: f64 = 0.7;

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
    causal: bool,
    window: Option<usize>,
    /// Whether each position has one of a few rows, drawn at random, and sees only its own.
    has_rows: bool,
    bias: Option<[usize; 4]>,
    hiding: Hiding,
}

const SMALL: Case = Case {
    batch: 2,
    heads: 2,
    key_heads: 2,
    queries: 9,
    keys: 9,
    width: 5,
    value_width: 5,
    causal: false,
    window: None,
    has_rows: false,
    bias: None,
    hiding: Hiding::FULLY,
};

impl Case {
    /// The inputs are the three operands, the rows of the queries and of the keys, and the bias.
    fn build(&self, b: &mut Builder, x: &[Value]) -> Result<Value> {
        let mut given = AttentionInputs { bias: x.get(5).copied(), ..AttentionInputs::new([x[0], x[1], x[2]]) };
        let causality = b.causality(self.queries.into(), self.keys.into())?;
        let opposite = |b: &mut Builder, Condition { bounds, marks }, slack: f64| {
            Ok(Condition {
                bounds: b.number_with(slack, Binary::Sub, bounds)?,
                marks: b.number_with(0.0, Binary::Sub, marks)?,
            })
        };
        if self.causal {
            given.conditions.push(causality);
        }
        if let Some(window) = self.window {
            let within: Result<Condition> = opposite(b, causality, window as f64 - 1.0);
            given.conditions.push(within?);
        }
        if self.has_rows {
            let no_later_row = Condition { bounds: x[3], marks: x[4] };
            given.conditions.extend([no_later_row, opposite(b, no_later_row, 0.0)?]);
        }
        let op = Attention { hiding: Some(self.hiding), ..Attention::new(SCALE) };
        b.attention(op, &[self.batch, self.heads].map(Dim::Fixed), &given)
    }

    fn weights(&self, x: &[Plain], [sample, head, query]: [usize; 3]) -> Vec<f64> {
        let key_head = head / (self.heads / self.key_heads);
        let score = |key: usize| {
            let terms =
                (0..self.width).map(|d| x[0].at(&[sample, head, query, d]) * x[1].at(&[sample, key_head, key, d]));
            let bias = self.bias.map_or(0.0, |sizes| {
                let at = [sample, head, query, key];
                x[5].at(&[0, 1, 2, 3].map(|axis| at[axis] % sizes[axis]))
            });
            let is_seen = (!self.causal || key <= query)
                && self.window.is_none_or(|window| key + window > query)
                && (!self.has_rows || x[3].at(&[sample, 0, query, 0]) == x[4].at(&[sample, 0, 0, key]));
            let score = SCALE * terms.sum::<f64>() + bias;
            if is_seen { score } else { self.hiding.score + if self.hiding.replaces { 0.0 } else { score } }
        };
        let scores = Vec::from_iter((0..self.keys).map(score));
        let top = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
        scores.iter().map(|score| if total == 0.0 { 0.0 } else { (score - top).exp() / total }).collect()
    }

    fn reference(&self, x: &[Plain]) -> Plain {
        let mut data = Vec::new();
        for at in crate::plain::indices(&[self.batch, self.heads, self.queries]) {
            let weights = self.weights(x, [at[0], at[1], at[2]]);
            let value = |key: usize, d: usize| x[2].at(&[at[0], at[1] / (self.heads / self.key_heads), key, d]);
            data.extend(
                (0..self.value_width).map(|d| (0..self.keys).map(|key| weights[key] * value(key, d)).sum::<f64>()),
            );
        }
        Plain { shape: vec![self.batch, self.heads, self.queries, self.value_width], data }
    }

    fn check(self) {
        let Self { batch, heads, key_heads, queries, keys, width, value_width, .. } = self;
        let shapes = [
            [batch, heads, queries, width],
            [batch, key_heads, keys, width],
            [batch, key_heads, keys, value_width],
            [batch, 1, queries, 1],
            [batch, 1, 1, keys],
        ];
        // No key is in the queries' last row, so some queries see nothing.
        let mut draws = vec![
            Any(&shapes[0]),
            Any(&shapes[1]),
            Any(&shapes[2]),
            Integers(&shapes[3], 0, 4),
            Integers(&shapes[4], 0, 3),
        ];
        draws.extend(self.bias.as_ref().map(|sizes| Any(sizes)));
        check(self, &draws, |b, x| self.build(b, x), |x| self.reference(x));
    }
}

#[test]
fn heads_may_be_shared_and_sizes_may_differ() {
    SMALL.check();
    Case { heads: 6, queries: 4, keys: 21, width: 17, value_width: 3, ..SMALL }.check();
    Case { key_heads: 1, queries: 1, ..SMALL }.check();
    Case { keys: 0, ..SMALL }.check();
    Case { queries: 0, ..SMALL }.check();
}

#[test]
fn the_widest_heads_fit_a_tile_and_wider_ones_are_spelled_out() {
    for width in [Attention::MAX_WIDTH, Attention::MAX_WIDTH + 1] {
        Case { batch: 1, key_heads: 1, queries: 70, keys: 70, width, causal: true, ..SMALL }.check();
    }
}

#[test]
fn long_sequences_skip_what_is_hidden_and_nothing_else() {
    let long = Case { batch: 1, key_heads: 1, queries: 430, keys: 430, width: 3, value_width: 2, ..SMALL };
    Case { causal: true, ..long }.check();
    Case { causal: true, window: Some(50), has_rows: true, ..long }.check();
}

#[test]
fn a_bias_broadcasts_and_learns() {
    for bias in [[2, 2, 9, 9], [2, 1, 1, 9], [1, 2, 1, 9]] {
        Case { bias: Some(bias), causal: true, ..SMALL }.check();
    }
}

#[test]
fn a_row_that_sees_nothing_gives_zeros_or_what_its_finite_mask_gives() {
    let blind = Case { batch: 1, keys: 200, queries: 12, causal: true, has_rows: true, ..SMALL };
    blind.check();
    Case { hiding: Hiding { score: -1e30, replaces: true }, ..blind }.check();
}

#[test]
fn dropout_keeps_the_mean_and_has_the_same_mask_in_both_passes() {
    const RATE: f64 = 0.25;
    const KEYS: usize = 210;
    let attend = |b: &mut Builder, operands: [Value; 3]| {
        let seeds = b.constant(Array::new(&[1, 2, 2], &[0.1f32, 0.2, 0.3, 0.4])?);
        let given = AttentionInputs { seeds: Some(seeds), ..AttentionInputs::new(operands) };
        b.attention(Attention { dropout: RATE, ..Attention::new(SCALE) }, &[1, 2].map(Dim::Fixed), &given)
    };
    // With equal scores, and the identity for values, the result shows what was kept.
    let identity = Plain::new(&[1, 2, KEYS, KEYS], |at| (at[2] == at[3]).into());
    let identity = Array::from_f64s(DType::F32, &identity.shape, &identity.data).unwrap();
    let [queries, keys] = [5, KEYS].map(|len| Array::zeros(DType::F32, &[1, 2, len, 3]).unwrap());
    let shown = run(&[queries, keys, identity], |b, x| attend(b, [x[0], x[1], x[2]])).unwrap();
    let kept = Plain { shape: shown.shape().to_vec(), data: shown.to_f64s() };
    assert!((kept.data.iter().sum::<f64>() / 10.0 - 1.0).abs() < 0.05);
    assert_ne!(kept.data[..5 * KEYS], kept.data[5 * KEYS..]);

    let case = Case { batch: 1, queries: 5, keys: KEYS, width: 3, ..SMALL };
    let draws = [Any(&[1, 2, 5, 3]), Any(&[1, 2, KEYS, 3]), Any(&[1, 2, KEYS, 2])];
    check(
        "dropout",
        &draws,
        |b, x| attend(b, [x[0], x[1], x[2]]),
        |x| {
            Plain::new(&[1, 2, 5, 2], |at| {
                let weights = case.weights(x, [0, at[1], at[2]]);
                let keys = (0..KEYS).filter(|&key| kept.at(&[0, at[1], at[2], key]) > 0.0);
                keys.map(|key| weights[key] / (1.0 - RATE) * x[2].at(&[0, at[1], key, at[3]])).sum()
            })
        },
    );
}
