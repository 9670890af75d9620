//! Operators that standardise.

mod cumulative;

use std::collections::HashSet;

use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{LayerNorm, Normalize, Unary};
use polyreme_core::{Result, ensure};

use super::shape::flatten;
use super::{Call, Operator, one, several};
use crate::onnx::Network;
use crate::onnx::call::{ONE, counts, position};
use crate::onnx::import::Mode;
use crate::onnx::proto::Node;

pub(super) const ALL: &[Operator] = &[
    several("BatchNormalization", "epsilon momentum training_mode spatial=1", batch_norm)
        .weights(&[1, 2])
        .differentiable(3)
        .since(7),
    several("LayerNormalization", "axis epsilon stash_type", layer_norm).weights(&[1, 2]),
    one("RMSNormalization", "axis epsilon stash_type", rms_norm).weights(&[1]),
    one("InstanceNormalization", "epsilon", |c| group_norm(c, None)).weights(&[1, 2]),
    one("GroupNormalization", "epsilon num_groups stash_type", |c| {
        group_norm(c, Some(counts(&[c.int("num_groups", 0)])?[0]))
    })
    .weights(&[1, 2]),
];

fn epsilon(c: &Call) -> f64 {
    c.float("epsilon", 1e-5)
}

/// Without running statistics, PyTorch's exporters compute the batch's own in the nodes before a batch norm.
fn keeps_statistics(network: &Network, norm: &Node) -> bool {
    !network.graph().nodes.iter().any(|node| node.operator == "ReduceMean" && node.output(0) == norm.input(3))
}

/// Whether a batch norm's scale or shift learns or, if it has neither, its running mean.
fn learns(norm: &Node, learning: &HashSet<String>) -> bool {
    (1..=3).any(|index| learning.contains(norm.input(index)))
}

fn batch_norm(c: &Call) -> Result<Vec<Value>> {
    let dtype = c.dtype(c.x()?);
    let rank = c.rank(c.x()?);
    let x = c.move_axis(c.x()?, position(1, rank)?, rank)?;
    // A layer that is applied twice updates its statistics twice.
    let latest = |index| c.input(index).and_then(|_| c.importer.statistic(c.node.input(index), c.names));
    let [scale, shift, mean, variance] = [1, 2, 3, 4].map(|index| c.cast(latest(index)?, dtype));
    let parts = [scale?, shift?, mean?, variance?];
    let (training, unbiased) = match c.importer.mode {
        Mode::AsWritten => (c.flag("training_mode", c.opset < 14 && c.wants(1)), false),
        Mode::Inference => (false, false),
        Mode::Training(_) if !keeps_statistics(c.importer.network, c.node) => (false, false),
        Mode::Training(learning) => (learns(c.node, learning), true),
    };
    let [y, mean, variance] = match training {
        true if unbiased && cumulative::is_cumulative(c.node) => {
            let [y, mean, variance] = c.b().train_batch_norm(x, parts, epsilon(c), 1.0, unbiased)?;
            [y, cumulative::average(c, parts[2], mean)?, cumulative::average(c, parts[3], variance)?]
        }
        true => c.b().train_batch_norm(x, parts, epsilon(c), 1.0 - c.float("momentum", 0.9), unbiased)?,
        false => [c.op(Normalize { epsilon: epsilon(c) }, &[&[x], &parts[..]].concat())?, parts[2], parts[3]],
    };
    let [mean, variance] = [c.cast(mean, c.dtype(c.input(3)?))?, c.cast(variance, c.dtype(c.input(4)?))?];
    if training && unbiased {
        c.importer
            .statistics
            .borrow_mut()
            .extend([(c.node.input(3).to_owned(), mean), (c.node.input(4).to_owned(), variance)]);
    }
    // Before opset 14, a node in training mode had two more outputs, which only a gradient node could use.
    Ok(vec![c.move_axis(y, rank - 1, 1)?, mean, variance, mean, variance])
}

/// Standardises the rows of a matrix. It also gives their means and variances.
fn standardize(c: &Call, rows: Value, scale: Option<Value>, shift: Option<Value>) -> Result<Vec<Value>> {
    let dtype = c.dtype(rows);
    let width = c.shape(rows)[1];
    let part = |given: Option<Value>, neutral| {
        given.map_or_else(|| c.b().fill(dtype, &[width], neutral), |given| c.reshape(given, &[width]))
    };
    let inputs = [rows, part(scale, 1.0)?, part(shift, 0.0)?];
    c.b().apply_all(LayerNorm { epsilon: epsilon(c) }, &inputs)
}

fn layer_norm(c: &Call) -> Result<Vec<Value>> {
    let axis = c.axis(-1)?;
    let mut sizes = c.shape(c.x()?);
    let scale = c.input(1)?;
    let shift = c.optional(2);
    let whole = [Some(scale), shift].into_iter().flatten().all(|part| *c.shape(part) == sizes[axis..]);
    let normed =
        standardize(c, flatten(c, c.x()?, axis as i64)?, Some(scale).filter(|_| whole), shift.filter(|_| whole))?;
    let mut y = c.reshape(normed[0], &sizes)?;
    if !whole {
        y = c.add(c.mul(y, scale)?, shift.map_or(0.0.into(), crate::onnx::call::Term::Value))?;
    }
    sizes[axis..].fill(ONE);
    let inverse = c.div(1.0, c.op(Unary::Sqrt, &[c.add(normed[2], epsilon(c))?])?)?;
    let moment = |moment| c.cast(c.reshape(moment, &sizes)?, polyreme_core::DType::F32);
    Ok(vec![y, moment(normed[1])?, moment(inverse)?])
}

fn rms_norm(c: &Call) -> Result<Value> {
    let x = c.x()?;
    let axes = Vec::from_iter(c.axis(-1)?..c.rank(c.x()?));
    let squares = c.mul(x, x)?;
    let mean = c.b().mean(squares, &axes, true)?;
    c.mul(c.cast(c.div(x, c.op(Unary::Sqrt, &[c.add(mean, epsilon(c))?])?)?, c.dtype(c.input(1)?))?, c.input(1)?)
}

/// Without `groups`, each channel is one.
fn group_norm(c: &Call, groups: Option<usize>) -> Result<Value> {
    let sizes = c.shape(c.x()?);
    let channels = c.pin(sizes[position(1, sizes.len())?]);
    let groups = groups.unwrap_or(channels);
    ensure!(channels.checked_rem(groups) == Some(0), Data, "{channels} channels do not fall into {groups} groups");
    let width = Dim::product(&sizes[2..]).times(channels / groups);
    let normed = standardize(c, c.reshape(c.x()?, &[sizes[0].times(groups), width])?, None, None)?[0];
    // Before opset 21, group norm had a scale and a shift for each group instead of each channel.
    let shape =
        if *c.shape(c.input(1)?) == [channels.into()] { sizes.to_vec() } else { vec![sizes[0], groups.into(), width] };
    let part = |index| c.along(c.input(index)?, 1, shape.len());
    c.reshape(c.add(c.mul(c.reshape(normed, &shape)?, part(1)?)?, part(2)?)?, &sizes)
}
