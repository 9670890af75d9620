//! The variables of which each replica keeps only a slice, and the way between those and their whole values.

use std::ops::Range;

use polyreme_core::Result;
use polyreme_core::ir::{Builder, Node, Operation, Program, Value, VariableId};
use polyreme_core::ops::Slice;

use super::buckets::cuts;
use crate::collective::{Collective, Kind};
use crate::mesh::MeshPosition;

/// Each replica's elements of such a variable. They follow from its length alone, so all programs agree on them.
pub(super) fn of_variable(length: usize, mesh: &MeshPosition) -> Vec<Range<usize>> {
    cuts(&[length], &mesh.replicas).remove(0)
}

fn own_elements(program: &Program, id: VariableId, mesh: &MeshPosition) -> Option<Range<usize>> {
    let variable = program.variable(id);
    mesh.placement.units.of(variable)?;
    Some(of_variable(variable.ty.elements(), mesh).swap_remove(mesh.replicas.own))
}

/// Has a builder that is like `program` load and store the slices.
pub(super) fn keep(b: &mut Builder, program: &Program, mesh: &MeshPosition) {
    for (id, _) in program.variables() {
        if let Some(elements) = own_elements(program, id, mesh) {
            b.keep_slice(id, elements);
        }
    }
}

/// Stores a whole value, or this replica's slice of it.
pub(super) fn store(
    b: &mut Builder,
    program: &Program,
    mesh: &MeshPosition,
    id: VariableId,
    mut value: Value,
) -> Result<()> {
    if let Some(elements) = own_elements(program, id, mesh) {
        let flat = b.reshape(value, &[b.ty(value).elements()])?;
        value = b.apply(Slice::run(0, elements.start, elements.len()), &[flat])?;
    }
    b.add(Operation::Store(id), &[value], Vec::new()).map(drop)
}

/// The collective for a node that assembles weights from these slices.
pub(super) fn gather(
    b: &mut Builder,
    program: &Program,
    mesh: &MeshPosition,
    node: &Node,
    slices: &[Value],
) -> Result<Vec<Value>> {
    let types = Vec::from_iter(program.types_of(&node.outputs).into_iter().cloned());
    let cuts = types.iter().map(|ty| of_variable(ty.elements(), mesh)).collect();
    let gather = Collective::new(Kind::AllGather(cuts), format!("the weights{}", node.origin), &mesh.replicas, types);
    Collective { gathers_weights: true, ..gather }.add(b, slices)
}
