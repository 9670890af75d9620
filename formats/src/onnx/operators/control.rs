//! `If` and `Loop`. What follows from shapes and constants is decided on import; the rest becomes `cond` and `while`.
//!
//! Those need one type for each value. A node whose types depend on the data can only be run, with its inputs known.

use polyreme_core::ir::{Builder, Shape, Value};
use polyreme_core::ops::{Binary, Compare, Concat};
use polyreme_core::{Array, DType, Result, ensure, error};

use super::{Call, Operator, several};
use crate::onnx::call::ONE;
use crate::onnx::import::{Mode, Names};
use crate::onnx::proto::{Graph, ValueInfo};
use crate::onnx::{Axis, Port};

pub(super) const ALL: &[Operator] =
    &[several("If", "then_branch else_branch", branch), several("Loop", "body", repeat)];

/// The most nodes that a model may have once its loops are unrolled.
const MAX_NODES: usize = 1 << 20;

/// The most trips of a loop that is unrolled though it need not be.
const SHORT: f64 = 32.0;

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

/// The running statistics that the node's batch norms may update, which pass through its blocks after their results.
struct Statistics<'a, 'c>(&'a Call<'c>, Vec<&'a str>);

impl<'a, 'c> Statistics<'a, 'c> {
    fn of(c: &'a Call<'c>) -> Self {
        let (mut names, mut graphs) = (
            Vec::new(),
            c.node.subgraphs().filter(|_| matches!(c.importer.mode, Mode::Training(_))).collect::<Vec<_>>(),
        );
        while let Some(graph) = graphs.pop() {
            graphs.extend(graph.nodes.iter().flat_map(|node| node.subgraphs()));
            names.extend(
                graph
                    .nodes
                    .iter()
                    .filter(|node| node.operator == "BatchNormalization")
                    .flat_map(|node| [node.input(3), node.input(4)]),
            );
        }
        names.retain(|name| c.names.get(name).is_ok());
        Self(c, names)
    }

    /// `values`, followed by the statistics as they are now.
    fn after(&self, values: Vec<Value>) -> Result<Vec<Value>> {
        let latest = |name: &&str| self.0.importer.statistic(name, self.0.names);
        values.into_iter().map(Ok).chain(self.1.iter().map(latest)).collect()
    }

    /// Takes the statistics from the end of `values`, and gives the rest.
    fn restore(&self, values: &[Value]) -> Vec<Value> {
        let (rest, statistics) = values.split_at(values.len() - self.1.len());
        self.0
            .importer
            .statistics
            .borrow_mut()
            .extend(self.1.iter().map(|name| name.to_string()).zip(statistics.iter().copied()));
        rest.to_vec()
    }
}

fn branch(c: &Call) -> Result<Vec<Value>> {
    let (predicate, graphs) = (c.x()?, [subgraph(c, "else_branch")?, subgraph(c, "then_branch")?]);
    let decided = |inputs| {
        let known = c.importer.known(&c.b(), predicate, inputs)?;
        known.map(|known| call(c, &mut c.b(), graphs[usize::from(known.item()? != 0.0)], &[])).transpose()
    };
    if let Some(outputs) = decided(c.importer.follows_inputs)? {
        return Ok(outputs);
    }
    let statistics = Statistics::of(c);
    let before = statistics.after(Vec::new())?;
    let block = |b: &mut Builder, graph| {
        statistics.restore(&before);
        statistics.after(call(c, b, graph, &[])?)
    };
    let recorded = c.b().cond(predicate, |b| block(b, graphs[1]), |b| block(b, graphs[0]));
    recorded.map(|outputs| statistics.restore(&outputs)).or_else(|error| decided(true)?.ok_or(error))
}

fn repeat(c: &Call) -> Result<Vec<Value>> {
    let (body, state) = (subgraph(c, "body")?, c.inputs(2)?);
    ensure!(body.outputs.len() > state.len(), Data, "its body gives too few outputs");
    if body.outputs.len() > state.len() + 1 || c.importer.follows_inputs {
        // The length of what it gives for each trip must be known.
        return unroll(c, body, state, true);
    }
    let statistics = Statistics::of(c);
    let before = statistics.after(Vec::new())?;
    let is_short =
        c.optional(0).map(|trips| c.constant_number(trips)).transpose()?.flatten().is_some_and(|trips| trips <= SHORT);
    if let Some(outputs) = is_short.then(|| unroll(c, body, state.clone(), false).ok()).flatten() {
        return Ok(outputs);
    }
    statistics.restore(&before);
    record(c, body, &state, &statistics).or_else(|error| {
        statistics.restore(&before);
        unroll(c, body, state, true).map_err(|_| error)
    })
}

/// The state of the `while` is the number of the trip, whether to go on, the loop's own, and the statistics.
fn record(c: &Call, body: &Graph, state: &[Value], statistics: &Statistics) -> Result<Vec<Value>> {
    let (trips, going) = (
        c.optional(0).map(|trips| c.reshape(trips, &[])).transpose()?,
        c.optional(1).map(|going| c.reshape(going, &[])).transpose()?,
    );
    let mut b = c.b();
    let initial = statistics
        .after([&[b.scalar(DType::I64, 0.0), going.unwrap_or_else(|| b.scalar(DType::Bool, 1.0))], state].concat())?;
    let condition = |b: &mut Builder, state: &[Value]| {
        let Some(trips) = trips else { return Ok(state[1]) };
        let more = b.apply(Compare::Less, &[state[0], trips])?;
        b.apply(Binary::Min, &[more, state[1]])
    };
    let trip = |b: &mut Builder, state: &[Value]| {
        // Each trip draws under a key of its own.
        let spacing = b.constant(Array::new(&[2], &[0, 1i64 << 32])?);
        let offset = b.mul(spacing, state[0])?;
        let outer = c.importer.random_key.replace(b.apply(Binary::Add, &[c.importer.random_key.get(), offset])?);
        let results = call(c, b, body, &statistics.restore(state));
        c.importer.random_key.set(outer);
        let mut results = results?;
        results[0] = if going.is_some() { b.reshape(results[0], &Shape::default())? } else { state[1] };
        statistics.after([vec![b.with_number(state[0], Binary::Add, 1.0)?], results].concat())
    };
    Ok(statistics.restore(&b.while_loop(&initial, condition, trip)?[2..]))
}

/// With `inputs`, its trips may follow from the model's inputs, if those are known.
fn unroll(c: &Call, body: &Graph, mut state: Vec<Value>, inputs: bool) -> Result<Vec<Value>> {
    let number = |value| {
        c.importer
            .known(&c.b(), value, inputs)?
            .ok_or_else(|| {
                error!(Data, "the length of its outputs depends on the data, but must follow from shapes and constants")
            })?
            .item()
    };
    let trips = c.optional(0).map_or(Ok(f64::INFINITY), number)?;
    let mut going = c.optional(1).unwrap_or_else(|| c.b().scalar(DType::Bool, 1.0));
    let mut scans = vec![Vec::new(); body.outputs.len() - 1 - state.len()];
    for trip in (0i64..).take_while(|&trip| (trip as f64) < trips) {
        if c.optional(1).is_some() && number(going)? == 0.0 {
            break;
        }
        c.importer.nodes.set(c.importer.nodes.get() + 1);
        ensure!(c.importer.nodes.get() < MAX_NODES, Data, "unrolled, the model has more than {MAX_NODES} nodes");
        let counter = c.b().constant(Array::scalar(trip));
        let mut results = call(c, &mut c.b(), body, &[&[counter, going], &state[..]].concat())?;
        for (scan, row) in scans.iter_mut().zip(results.split_off(1 + state.len())) {
            scan.push(c.reshape(row, &[&[ONE], &c.shape(row)[..]].concat())?);
        }
        (going, state) = (results.remove(0), results);
    }
    let stack = |(rows, info): (&Vec<Value>, _)| {
        if rows.is_empty() { no_rows(c, info) } else { c.op(Concat { axis: 0 }, rows) }
    };
    let stacked = scans.iter().zip(&body.outputs[1 + state.len()..]).map(stack);
    state.iter().copied().map(Ok).chain(stacked).collect()
}

/// What a loop of no trips gives for each trip, by the type that its body declares.
fn no_rows(c: &Call, info: &ValueInfo) -> Result<Value> {
    let port = Port::new(info);
    let sizes = port.shape.iter().flatten().map(|axis| if let Axis::Fixed(size) = axis { *size } else { 0 });
    c.b().fill(port.dtype.unwrap_or(DType::F32), &[0].into_iter().chain(sizes).collect::<Vec<_>>(), 0.0)
}
