//! `If` and `Loop`. What follows from shapes and constants is decided on import.

use polyreme_core::ir::{Builder, Value};
use polyreme_core::ops::Concat;
use polyreme_core::{Array, DType, Result, ensure, error};

use super::{Call, Operator, several};
use crate::onnx::import::Names;
use crate::onnx::proto::Graph;

pub(super) const ALL: &[Operator] =
    &[several("If", "then_branch else_branch", branch), several("Loop", "body", unroll)];

/// The most nodes that a model may have once its loops are unrolled.
const MAX_NODES: usize = 1 << 20;

fn subgraph<'a>(c: &Call<'a>, name: &str) -> Result<&'a Graph> {
    c.node
        .attribute(name)
        .and_then(|attribute| attribute.graph.as_ref())
        .ok_or_else(|| error!(Data, "it has no {name}"))
}

fn call(c: &Call, b: &mut Builder, graph: &Graph, arguments: &[Value]) -> Result<Vec<Value>> {
    ensure!(
        graph.inputs.len() == arguments.len(),
        Data,
        "its subgraph takes {} inputs, not {}",
        graph.inputs.len(),
        arguments.len()
    );
    let (mut names, origin) = (Names::inside(c.names), b.origin.clone());
    graph.inputs.iter().zip(arguments).for_each(|(input, &value)| names.set(&input.name, value));
    let results =
        c.importer.graph(b, graph, &mut names, &graph.outputs.iter().map(|output| &*output.name).collect::<Vec<_>>());
    b.origin = origin;
    results
}

fn branch(c: &Call) -> Result<Vec<Value>> {
    let (predicate, on_true, on_false) = (c.x()?, subgraph(c, "then_branch")?, subgraph(c, "else_branch")?);
    let mut b = c.b();
    match c.importer.known(&b, predicate, true)? {
        Some(known) => call(c, &mut b, if known.item()? != 0.0 { on_true } else { on_false }, &[]),
        None => b.cond(predicate, |b| call(c, b, on_true, &[]), |b| call(c, b, on_false, &[])),
    }
}

fn unroll(c: &Call) -> Result<Vec<Value>> {
    let (body, mut state) = (subgraph(c, "body")?, c.inputs(2)?);
    let trips = c.optional(0).map_or(Ok(f64::INFINITY), |trips| c.known(trips)?.item())?;
    let mut going = c.optional(1).unwrap_or_else(|| c.b().scalar(DType::Bool, 1.0));
    ensure!(body.outputs.len() > state.len(), Data, "its body gives too few outputs");
    let mut scans = vec![Vec::new(); body.outputs.len() - 1 - state.len()];
    for trip in (0i64..).take_while(|&trip| (trip as f64) < trips) {
        if c.optional(1).is_some() && c.known(going)?.item()? == 0.0 {
            break;
        }
        c.importer.nodes.set(c.importer.nodes.get() + 1);
        ensure!(c.importer.nodes.get() < MAX_NODES, Data, "unrolled, the model has more than {MAX_NODES} nodes");
        let counter = c.b().constant(Array::scalar(trip));
        let mut results = call(c, &mut c.b(), body, &[&[counter, going], &state[..]].concat())?;
        for (scan, row) in scans.iter_mut().zip(results.split_off(1 + state.len())) {
            scan.push(c.reshape(row, &[&[1], &c.sizes(row)[..]].concat())?);
        }
        (going, state) = (results.remove(0), results);
    }
    state.into_iter().map(Ok).chain(scans.iter().map(|rows| c.op(Concat { axis: 0 }, rows))).collect()
}
