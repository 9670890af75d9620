//! Keeps in `bf16` the frozen weights that products take in that type, unless that would change a bit.

use std::collections::{BTreeSet, HashMap, HashSet};

use polyreme_core::ir::{Effect, Node, Operation, Program, StoredAs, Value, VariableId};
use polyreme_core::ops::{Cast, Gather, Mixed};
use polyreme_core::{DType, Result};

fn narrows(node: &Node) -> bool {
    node.op::<Cast>().is_some_and(|cast| cast.to == DType::Bf16)
}

pub(crate) fn keep_narrow(program: Program) -> Result<Program> {
    let loads = narrow_loads(&program);
    if loads.is_empty() {
        return Ok(program);
    }
    program.rebuild(|rewriter| {
        for &id in BTreeSet::from_iter(loads.values()) {
            rewriter.b.read_as(id, Cast { to: DType::Bf16 })?;
        }
        rewriter.apply(program.main(), &mut |b, node, inputs| {
            if !node.inputs.iter().any(|input| loads.contains_key(input)) {
                return Ok(None);
            }
            let Operation::Compute(op) = &node.operation else { unreachable!("it has no other uses") };
            if narrows(node) {
                return Ok(Some(inputs.to_vec()));
            }
            if Mixed::inner(&**op).downcast::<Gather>().is_some() {
                let op = node.op::<Mixed>().map_or(op, |mixed| &mixed.op).clone();
                return b.apply_all(Mixed { op, outputs: vec![program.ty(node.outputs[0]).dtype] }, inputs).map(Some);
            }
            let mut inputs = inputs.to_vec();
            for (input, old) in inputs.iter_mut().zip(&node.inputs) {
                *input = b.cast(*input, program.ty(*old).dtype)?;
            }
            Ok(Some(b.add(node.operation.clone(), &inputs, Vec::new())?.into_vec()))
        })
    })
}

/// The loads of those weights. One whose file has it in `bf16` may have other uses too.
fn narrow_loads(program: &Program) -> HashMap<Value, VariableId> {
    let nodes = &program.main().nodes;
    // A model may still write a frozen weight itself, as a variable of that name, or load it inside a block.
    let others = nodes.iter().filter(|node| !matches!(node.operation, Operation::Load(_)));
    let mut barred = HashSet::<VariableId>::from_iter(others.flat_map(Node::effects).map(Effect::variable));
    let mut narrowed = HashSet::new();
    let mut loads = HashMap::new();
    for node in nodes {
        if let Operation::Load(id) = node.operation
            && program.variable(id).frozen.is_some()
            && program.variable(id).ty.dtype == DType::F32
        {
            loads.insert(node.outputs[0], id);
        }
        for &id in node.inputs.iter().filter_map(|input| loads.get(input)) {
            let is_exact = program.variable(id).frozen == Some(StoredAs::Bf16);
            if narrows(node) {
                narrowed.insert(id);
            } else if !is_exact || !matches!(node.operation, Operation::Compute(_)) {
                barred.insert(id);
            }
        }
    }
    barred.extend(program.main().results.iter().filter_map(|result| loads.get(result)));
    loads.retain(|_, id| narrowed.contains(id) && !barred.contains(id));
    loads
}
