//! Makes collectives and slices of a scheduled program's changes of sharding.

use std::sync::Arc;

use polyreme_core::Result;
use polyreme_core::ir::{Builder, Node, Program, Type, Value};
use polyreme_core::ops::{Band, Concat, LinearCrossEntropy, Op, Reduction, Reshard, Slice, Split};
use polyreme_core::passes::prune;

use crate::collective::{Collective, Kind, Sum, between};
use crate::mesh::MeshPosition;
use crate::tree::Tree;

pub(in crate::partition) fn exchange(program: &Program, mesh: &MeshPosition) -> Result<Program> {
    // No kernel can wait for the other members in the middle.
    let spelled_out = program.rewrite(|b, node, inputs| match node.op::<LinearCrossEntropy>() {
        Some(op) if op.band.is_some() => op.expand(b, inputs),
        _ => Ok(None),
    })?;

    // With shards, the order of a sum must not depend on where the members run.
    let tree = mesh.tree.as_ref().map(|_| Arc::new(Tree::of_shards(&Vec::from_iter(0..=mesh.member_count()))));
    prune(spelled_out).rewrite(|b, node, inputs| {
        let Some(&reshard) = node.op() else { return Ok(None) };
        let x = inputs[0];
        let output = match reshard {
            Reshard::Spread => x,
            Reshard::Sum => {
                let sum = Kind::AllReduce(Sum { reduction: Reduction::Sum, tree: tree.clone() });
                let subject = format!("a split product{}", node.origin);
                Collective::new(sum, subject, &mesh.members, vec![b.ty(x).clone()]).add(b, &[x])?[0]
            }
            Reshard::Keep { axis, band } => {
                let own = band.of(b.sizes(x)[axis]);
                b.apply(Slice::run(axis, own.start, own.len()), &[x])?
            }
            Reshard::Join { axis, band } => join(b, mesh, node, x, axis, band)?,
        };
        Ok(Some(vec![output]))
    })
}

fn join(b: &mut Builder, mesh: &MeshPosition, node: &Node, x: Value, axis: usize, band: Band) -> Result<Value> {
    let shape = b.shape(x);
    let size = band.whole(shape[axis].size());
    let whole = Type::new(b.dtype(x), shape.with(axis, size));
    let bands = Vec::from_iter((0..band.members).map(|member| Band { member, ..band }.of(size)));
    let each = whole.elements() / size;
    let cuts = between(bands.iter().map(|own| own.start * each).chain([whole.elements()]));

    let lie_in_order = whole.shape.sizes()[..axis].iter().all(|&outer| outer == 1);
    let gathered = if lie_in_order { whole } else { Type::fixed(whole.dtype, &[whole.elements()]) };
    let subject = format!("a split tensor{}", node.origin);
    let gathered =
        Collective::new(Kind::AllGather(vec![cuts]), subject, &mesh.members, vec![gathered]).add(b, &[x])?[0];
    if lie_in_order {
        return Ok(gathered);
    }

    let sizes = bands.iter().map(|own| (own.len() * each).into()).collect();
    let mut parts = b.apply_all(Split { axis: 0, sizes }, &[gathered])?;
    for (part, own) in parts.iter_mut().zip(&bands) {
        *part = b.reshape(*part, &shape.with(axis, own.len()))?;
    }
    b.apply(Concat { axis }, &parts)
}
