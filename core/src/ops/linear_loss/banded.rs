//! Cross-entropy where each place has a band of the classes. They exchange three numbers for each row.

use super::Judged;
use crate::ir::{Builder, Value};
use crate::ops::{
    ArgExtreme, Band, Binary, Compare, Concat, Gather, IGNORED_LABEL, Reduction, Reshard, Select, Split, Unary,
};
use crate::{Array, DType, Result};

/// Of a vector that each place has, a matrix with a row for each place.
fn of_all(b: &mut Builder, own: Value, band: Band) -> Result<Value> {
    let row = b.reshape(own, &[1, b.ty(own).elements()])?;
    b.apply(Reshard::Join { axis: 0, band: Band { units: band.members, ..band } }, &[row])
}

fn column(b: &mut Builder, vector: Value) -> Result<Value> {
    b.reshape(vector, &[b.ty(vector).elements(), 1])
}

pub(super) fn judge(
    b: &mut Builder,
    logits: Value,
    labels: Value,
    to_losses: Option<Value>,
    band: Band,
) -> Result<Judged> {
    let [rows, classes] = [0, 1].map(|axis| b.sizes(logits)[axis]);
    let zero = b.scalar(b.dtype(logits), 0.0);
    let first = b.scalar(DType::I64, 0.0);
    let is_ignored = b.with_number(labels, Compare::Equal, IGNORED_LABEL as f64)?;
    let counted = b.apply(Select, &[is_ignored, first, labels])?;
    let own_labels = b.within_band(counted, band, band.whole(classes), false)?;

    // A band may have only masked classes, whose largest is minus infinity.
    let top = b.reduce(Reduction::Max, logits, &[1], false)?;
    let top = b.with_number(top, Binary::Max, f32::MIN.into())?;
    let labelled = logits_of_labels(b, logits, own_labels)?;
    let hits = hits(b, logits, top, labels, band)?;
    let shift = column(b, top)?;
    let shifted = b.apply(Binary::Sub, &[logits, shift])?;
    let powers = b.apply(Unary::Exp, &[shifted])?;
    let total = b.reduce(Reduction::Sum, powers, &[1], false)?;

    let own = b.apply(Concat { axis: 0 }, &[top, total, labelled])?;
    let all = of_all(b, own, band)?;
    let parts = b.apply_all(Split { axis: 1, sizes: [rows; 3][..].into() }, &[all])?;
    let [tops, totals, labelled] = [parts[0], parts[1], parts[2]];
    let highest = b.reduce(Reduction::Max, tops, &[0], false)?;
    let scales = exp_of_difference(b, tops, highest)?;
    let totals = b.mul(totals, scales)?;
    let total = b.reduce(Reduction::Sum, totals, &[0], false)?;
    let labelled = b.reduce(Reduction::Sum, labelled, &[0], false)?;

    let margin = b.apply(Binary::Sub, &[labelled, highest])?;
    let logarithm = b.apply(Unary::Log, &[total])?;
    let losses = b.apply(Binary::Sub, &[logarithm, margin])?;
    let losses = b.apply(Select, &[is_ignored, zero, losses])?;
    let Some(to_losses) = to_losses else { return Ok(Judged { losses, hits, to_logits: None }) };

    let to_losses = b.apply(Select, &[is_ignored, zero, to_losses])?;
    let scale = exp_of_difference(b, top, highest)?;
    let share = b.apply(Binary::Div, &[scale, total])?;
    let factors = b.mul(to_losses, share)?;
    let factors = column(b, factors)?;
    let to_losses = column(b, to_losses)?;
    let own_labels = column(b, own_labels)?;
    let own_classes = b.iota(classes.into())?;

    let is_label = b.apply(Compare::Equal, &[own_classes, own_labels])?;
    let pulled = b.apply(Select, &[is_label, to_losses, zero])?;
    let pushed = b.mul(powers, factors)?;
    Ok(Judged { losses, hits, to_logits: Some(b.apply(Binary::Sub, &[pushed, pulled])?) })
}

fn exp_of_difference(b: &mut Builder, left: Value, right: Value) -> Result<Value> {
    let difference = b.apply(Binary::Sub, &[left, right])?;
    b.apply(Unary::Exp, &[difference])
}

/// Zero where the label is another place's.
fn logits_of_labels(b: &mut Builder, logits: Value, own_labels: Value) -> Result<Value> {
    let [rows, classes] = [0, 1].map(|axis| b.sizes(logits)[axis]);
    let starts = Vec::from_iter((0..rows).map(|row| (row * classes) as i64));
    let starts = b.constant(Array::new(&[rows], &starts)?);
    let within = b.with_number(own_labels, Binary::Max, 0.0)?;
    let positions = b.apply(Binary::Add, &[starts, within])?;
    let flat = b.reshape(logits, &[rows * classes])?;
    let picked = b.apply(Gather { axis: 0, from_end: false }, &[flat, positions])?;

    let is_elsewhere = b.with_number(own_labels, Compare::Less, 0.0)?;
    let zero = b.scalar(b.dtype(logits), 0.0);
    b.apply(Select, &[is_elsewhere, zero, picked])
}

/// Whether each label is the first class with the largest logit. Training prunes it, with its exchanges.
fn hits(b: &mut Builder, logits: Value, top: Value, labels: Value, band: Band) -> Result<Value> {
    let classes = band.whole(b.sizes(logits)[1]);
    let best = b.apply(ArgExtreme { axis: 1, largest: true, last: false, keep: false }, &[logits])?;
    let best = b.with_number(best, Binary::Add, band.of(classes).start as f64)?;
    let bests = of_all(b, best, band)?;
    let tops = of_all(b, top, band)?;

    let highest = b.reduce(Reduction::Max, tops, &[0], false)?;
    let wins = b.apply(Compare::Equal, &[tops, highest])?;
    let none = b.scalar(DType::I64, classes as f64);
    let winners = b.apply(Select, &[wins, bests, none])?;
    let predicted = b.reduce(Reduction::Min, winners, &[0], false)?;
    b.apply(Compare::Equal, &[predicted, labels])
}
