//! Cuts one place's piece out of a placed program.
//!
//! A value is sent as soon as it is made, and its receive starts at the same point of the program. So all places keep
//! to one order, and none can wait for something that comes later.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use polyreme_core::ir::{Block, Builder, Node, Operation, Program, Type, Value};
use polyreme_core::{DType, Result};

use super::stages::{Homes, is_everywhere};
use crate::collective::{Collective, Group, Kind};

struct Cutter<'a> {
    b: Builder,
    images: HashMap<Value, Value>,
    /// The nodes that each place makes for itself, when it needs them.
    everywhere: HashMap<Value, &'a Node>,
}

/// The piece of `chain`'s own place. Every place gets all results.
pub(super) fn piece(program: &Program, chain: &Arc<Group>, homes: &Homes) -> Result<Program> {
    let Block { nodes, results, .. } = program.main();
    let everywhere = nodes.iter().filter(|node| is_everywhere(node)).map(|node| (node.outputs[0], node)).collect();
    let mut cutter =
        Cutter { b: Builder::like(program, program.inputs().to_vec()), images: HashMap::new(), everywhere };
    cutter.b.disown(|name| homes.get(name).is_some_and(|&home| home != chain.own));
    // For each value, the places that use it, and where each first does.
    let (mut routes, mut seen) = (HashMap::<Value, Vec<(usize, usize)>>::new(), HashSet::new());
    let uses = nodes
        .iter()
        .enumerate()
        .flat_map(|(at, node)| node.inputs.iter().map(move |&input| (input, node.place.unwrap_or(0), at)));
    let fetches =
        results.iter().flat_map(|&result| (0..chain.places.len()).map(move |place| (result, place, nodes.len())));
    for (value, place, at) in uses.chain(fetches).filter(|&(value, place, _)| seen.insert((value, place))) {
        routes.entry(value).or_default().push((place, at));
    }
    // A send holds its tensor until its empty output is used. The first transfer after it must have arrived does that.
    let mut receipts: Vec<(usize, Value)> = Vec::new();
    for (at, node) in nodes.iter().enumerate().filter(|(_, node)| !is_everywhere(node)) {
        let from = node.place.expect("all are placed");
        if from == chain.own {
            cutter.copy(node)?;
        }
        for &value in &node.outputs {
            for &(to, needed) in routes
                .get(&value)
                .into_iter()
                .flatten()
                .filter(|&&(to, _)| to != from && [from, to].contains(&chain.own))
            {
                let (ty, sends) = (program.ty(value), from == chain.own);
                let due = receipts.extract_if(.., |(needed, _)| *needed < at).map(|(_, receipt)| receipt);
                let inputs: Vec<Value> = cutter.images.get(&value).copied().into_iter().chain(due).collect();
                let (kind, output) = if sends {
                    (Kind::Send(to), Type::fixed(DType::U8, &[0]))
                } else {
                    (Kind::Receive(from), ty.clone())
                };
                let transfer = Collective {
                    kind,
                    subject: format!("{ty}{}", node.origin),
                    group: chain.clone(),
                    outputs: vec![output],
                };
                cutter.b.inherit(node);
                let output = cutter.b.add(Operation::Collective(Arc::new(transfer)), &inputs, Vec::new())?[0];
                if sends { receipts.push((needed, output)) } else { _ = cutter.images.insert(value, output) }
            }
        }
    }
    let results = cutter.images_of(results)?;
    cutter.b.finish(&results)
}

impl Cutter<'_> {
    fn images_of(&mut self, values: &[Value]) -> Result<Vec<Value>> {
        for value in values {
            if let Some(node) = self.everywhere.remove(value) {
                self.copy(node)?;
            }
        }
        Ok(values.iter().map(|value| self.images[value]).collect())
    }

    fn copy(&mut self, node: &Node) -> Result<()> {
        let (inputs, mut blocks) = (self.images_of(&node.inputs)?, Vec::new());
        for block in &node.blocks {
            self.images.extend(
                block.arguments.iter().copied().zip(self.b.open(&inputs[inputs.len() - block.arguments.len()..])?),
            );
            block.nodes.iter().try_for_each(|inner| self.copy(inner))?;
            let results = self.images_of(&block.results)?;
            blocks.push(Block { results, ..self.b.close() });
        }
        self.b.inherit(node);
        self.images.extend(node.outputs.iter().copied().zip(self.b.add(node.operation.clone(), &inputs, blocks)?));
        Ok(())
    }
}
