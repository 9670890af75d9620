//! `If` and `Loop`. What follows from shapes and constants is decided on import; the rest becomes `cond` and `while`.
//!
//! Those need one type for each value. A node whose types depend on the data can only be run, with its inputs known.

use polyreme_core::ir::{Builder, Shape, Value};
use polyreme_core::ops::{Binary, Compare};
use polyreme_core::{Array, DType, Result, ensure, error};

use super::subgraph::Subgraph;
use super::{Call, Operator, general};
use crate::onnx::import::Mode;
use crate::onnx::names::Item;
use crate::onnx::proto::Graph;

pub(super) const ALL: &[Operator] =
    &[general("If", "then_branch else_branch", branch), general("Loop", "body", repeat)];

/// The most trips of a loop that is unrolled though it need not be.
const SHORT: f64 = 32.0;

/// The most copies of a body that such loops make where they are nested.
const MAX_COPIES: f64 = SHORT * SHORT;

/// The running statistics that the node's batch norms may update, which pass through its blocks after their results.
struct Statistics<'a, 'c>(&'a Call<'c>, Vec<&'a str>);

impl<'a, 'c> Statistics<'a, 'c> {
    fn of(c: &'a Call<'c>) -> Self {
        let mut names = Vec::new();
        let mut graphs =
            c.node.subgraphs().filter(|_| matches!(c.importer.mode, Mode::Training(_))).collect::<Vec<_>>();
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

fn items(values: &[Value]) -> Vec<Item> {
    values.iter().copied().map(Item::Tensor).collect()
}

fn branch(c: &Call) -> Result<Vec<Item>> {
    let predicate = c.x()?;
    let on_true = Subgraph::of(c, "then_branch")?;
    let on_false = Subgraph::of(c, "else_branch")?;
    let decided = |inputs| {
        let Some(known) = c.importer.known(&c.b(), predicate, inputs)? else { return Ok(None) };
        let taken = if known.item()? != 0.0 { &on_true } else { &on_false };
        taken.call(&mut c.b(), &[]).map(Some)
    };
    if let Some(outputs) = decided(c.importer.follows_inputs)? {
        return Ok(outputs);
    }
    let statistics = Statistics::of(c);
    let before = statistics.after(Vec::new())?;
    let block = |b: &mut Builder, graph: &Subgraph| {
        statistics.restore(&before);
        statistics.after(graph.tensors(b, &[])?)
    };
    let recorded = c.b().cond(predicate, |b| block(b, &on_true), |b| block(b, &on_false));
    recorded.map(|outputs| items(&statistics.restore(&outputs))).or_else(|error| decided(true)?.ok_or(error))
}

fn repeat(c: &Call) -> Result<Vec<Item>> {
    let body = Subgraph::of(c, "body")?;
    let state = c.items(2)?;
    let outputs = body.graph.outputs.len();
    ensure!(outputs > state.len(), Data, "its body gives too few outputs");

    let most = match c.optional(0) {
        Some(trips) => c.constant_number(trips)?,
        None => Some(f64::INFINITY),
    };
    let certain = if never_breaks(c, body.graph)? { most.map(|trips| trips.max(0.0)) } else { None };
    c.importer.work.expect_trips(certain.unwrap_or(0.0))?;
    let unrolled = |inputs| unroll(c, &body, state.clone(), certain, inputs);
    if outputs > state.len() + 1 || !state.iter().all(Item::is_tensor) || c.importer.follows_inputs {
        // The length of a sequence, and of what it gives for each trip, must be known.
        return unrolled(true);
    }

    let statistics = Statistics::of(c);
    let before = statistics.after(Vec::new())?;
    let copies = c.importer.short_copies.get();
    if let Some(trips) = most.filter(|&trips| trips <= SHORT && copies * trips <= MAX_COPIES) {
        c.importer.short_copies.set(copies * trips);
        let outputs = unrolled(false);
        c.importer.short_copies.set(copies);
        if outputs.is_ok() {
            return outputs;
        }
    }
    statistics.restore(&before);
    // Trips that depend on the data count as one.
    let recorded = c.importer.work.repeating(certain.unwrap_or(1.0), || record(c, &body, &c.inputs(2)?, &statistics));
    recorded.map(|outputs| items(&outputs)).or_else(|error| {
        statistics.restore(&before);
        unrolled(true).map_err(|_| error)
    })
}

/// Whether a loop's condition is plainly true throughout, so that only its trip count can end it.
fn never_breaks(c: &Call, body: &Graph) -> Result<bool> {
    let Some(going) = c.optional(1) else { return Ok(true) };
    let mut name = &*body.outputs[0].name;
    let mut literal = None;
    for node in body.nodes.iter().rev() {
        match &*node.operator {
            _ if node.output(0) != name => {}
            "Identity" | "Cast" => name = node.input(0),
            "Constant" => literal = node.attribute("value").and_then(|value| value.tensor.as_deref()),
            _ => return Ok(false),
        }
    }

    let is_true = |value| c.constant_number(value).map(|number| number.is_some_and(|number| number != 0.0));
    let stays_true = match literal.or(body.initializers.iter().find(|tensor| tensor.name == name)) {
        Some(tensor) => tensor.array()?.item()? != 0.0,
        None => match body.inputs.iter().position(|input| input.name == name) {
            Some(input) => input == 1,
            None => c.names.get(name).map_or(Ok(false), is_true)?,
        },
    };
    Ok(stays_true && is_true(going)?)
}

/// The state of the `while` is the number of the trip, whether to go on, the loop's own, and the statistics.
fn record(c: &Call, body: &Subgraph, state: &[Value], statistics: &Statistics) -> Result<Vec<Value>> {
    let trips = c.optional(0).map(|trips| c.reshape(trips, &[])).transpose()?;
    let going = c.optional(1).map(|going| c.reshape(going, &[])).transpose()?;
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
        let results = body.tensors(b, &items(&statistics.restore(state)));
        c.importer.random_key.set(outer);
        let mut results = results?;
        results[0] = if going.is_some() { b.reshape(results[0], &Shape::default())? } else { state[1] };
        statistics.after([vec![b.with_number(state[0], Binary::Add, 1.0)?], results].concat())
    };
    Ok(statistics.restore(&b.while_loop(&initial, condition, trip)?[2..]))
}

/// With `inputs`, its trips may follow from the model's inputs, if those are known.
fn unroll(c: &Call, body: &Subgraph, mut state: Vec<Item>, certain: Option<f64>, inputs: bool) -> Result<Vec<Item>> {
    let number = |value| {
        let known = c.importer.known(&c.b(), value, inputs)?;
        let unknown =
            || error!(Data, "the length of its outputs depends on the data, but must follow from shapes and constants");
        known.ok_or_else(unknown)?.item()
    };
    let trips = c.optional(0).map_or(Ok(f64::INFINITY), number)?;
    let mut going = c.optional(1).unwrap_or_else(|| c.b().scalar(DType::Bool, 1.0));
    let outputs = &body.graph.outputs;
    let first_scan = 1 + state.len();
    let mut scans = vec![Vec::new(); outputs.len() - first_scan];

    body.unroll(certain.map(|trips| trips as usize), |trip| {
        if trip as f64 >= trips || (c.optional(1).is_some() && number(going)? == 0.0) {
            return Ok(false);
        }
        let counter = c.b().constant(Array::scalar(trip as i64));
        let arguments = [&[counter.into(), going.into()], &state[..]].concat();
        let results = body.call(&mut c.b(), &arguments)?;
        for (output, rows) in (first_scan..).zip(&mut scans) {
            rows.push(results[output].tensor(&outputs[output].name)?);
        }
        going = results[0].tensor(&outputs[0].name)?;
        state = results[1..first_scan].to_vec();
        Ok(true)
    })?;

    for (output, rows) in (first_scan..).zip(&scans) {
        state.push(body.stacked(output, rows, 0)?.into());
    }
    Ok(state)
}
