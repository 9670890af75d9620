//! Cuts one place's piece out of a placed program.
//!
//! A value is sent as soon as it is made, and its receive starts at the same point of the program. So all places keep
//! to one order, and none can wait for something that comes later.

use std::collections::HashMap;
use std::sync::Arc;

use polyreme_core::ir::{Node, Program, Rewriter, Type, Value};
use polyreme_core::{DType, Result};

use crate::collective::{Collective, Group, Kind};
use crate::partition::{Homes, is_everywhere};

/// A place that uses a value.
#[derive(Clone, Copy)]
struct Route {
    place: usize,
    /// The position of its first use there.
    needed: usize,
}

/// The empty output of a send, which holds its tensor until that output is used.
struct Receipt {
    output: Value,
    /// The position by which the tensor must have arrived. The first transfer after it uses the output.
    needed: usize,
}

struct Cutter<'a> {
    program: &'a Program,
    chain: &'a Arc<Group>,
    /// The nodes that each place makes for itself, when it needs them.
    everywhere: HashMap<Value, &'a Node>,
    receipts: Vec<Receipt>,
}

/// The piece of `chain`'s own place. Every place gets all results.
pub(crate) fn piece(program: &Program, chain: &Arc<Group>, homes: &Homes) -> Result<Program> {
    let nodes = &program.main().nodes;
    let everywhere = nodes.iter().filter(|node| is_everywhere(node)).map(|node| (node.outputs[0], node)).collect();
    let mut cutter = Cutter { program, chain, everywhere, receipts: Vec::new() };
    let routes = routes(program, chain.places.len());
    program.rebuild(|rewriter| {
        rewriter.b.disown(|name| homes.get(name).is_some_and(|&home| home != chain.own));
        for (at, node) in nodes.iter().enumerate().filter(|(_, node)| !is_everywhere(node)) {
            let from = node.place.expect("all are placed");
            if from == chain.own {
                cutter.make_locally(rewriter, &node.inputs)?;
                rewriter.copy(node)?;
            }
            for &value in &node.outputs {
                for &route in &routes[value.index()] {
                    if route.place != from && (from == chain.own || route.place == chain.own) {
                        cutter.transfer(rewriter, node, at, value, route)?;
                    }
                }
            }
        }
        let results = &program.main().results;
        cutter.make_locally(rewriter, results)?;
        Ok(rewriter.images.of(results))
    })
}

/// For each value, the places that use it.
fn routes(program: &Program, places: usize) -> Vec<Vec<Route>> {
    let mut routes = vec![Vec::<Route>::new(); program.value_count()];
    let mut note = |value: &Value, route: Route| {
        let known = &mut routes[value.index()];
        if known.iter().all(|other| other.place != route.place) {
            known.push(route);
        }
    };
    let main = program.main();
    for (needed, node) in main.nodes.iter().enumerate() {
        for input in &node.inputs {
            note(input, Route { place: node.place.unwrap_or(0), needed });
        }
    }
    for result in &main.results {
        for place in 0..places {
            note(result, Route { place, needed: main.nodes.len() });
        }
    }
    routes
}

impl Cutter<'_> {
    fn make_locally(&mut self, rewriter: &mut Rewriter, values: &[Value]) -> Result<()> {
        for value in values {
            if let Some(node) = self.everywhere.remove(value) {
                rewriter.copy(node)?;
            }
        }
        Ok(())
    }

    /// Adds this place's end of the transfer of a value, which `node` has made at position `at`.
    fn transfer(&mut self, rewriter: &mut Rewriter, node: &Node, at: usize, value: Value, route: Route) -> Result<()> {
        let ty = self.program.ty(value);
        let from = node.place.expect("all are placed");
        let sends = from == self.chain.own;
        let due = self.receipts.extract_if(.., |receipt| receipt.needed < at).map(|receipt| receipt.output);
        let inputs: Vec<Value> = rewriter.images.get(value).into_iter().chain(due).collect();
        let (kind, output) = match sends {
            true => (Kind::Send(route.place), Type::fixed(DType::U8, &[0])),
            false => (Kind::Receive(from), ty.clone()),
        };
        rewriter.b.inherit(node);
        let transfer = Collective::new(kind, format!("{ty}{}", node.origin), self.chain, vec![output]);
        let output = transfer.add(rewriter.b, &inputs)?[0];
        if sends {
            self.receipts.push(Receipt { output, needed: route.needed });
        } else {
            rewriter.images.bind(&[value], &[output]);
        }
        Ok(())
    }
}
