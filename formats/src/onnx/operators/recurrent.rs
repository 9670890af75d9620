//! Recurrent layers, unrolled over the sequence.

mod activation;
mod cell;

use polyreme_core::ir::{Dim, Node, Value};
use polyreme_core::ops::{Broadcast, Cast, Concat, Gather};
use polyreme_core::{DType, Result, ensure};

use super::{Call, Operator, several};
use crate::onnx::call::{ONE, Term};
use activation::Activation;
use cell::{Cell, Kind, linear, parts};

macro_rules! recurrent {
    ($($more:literal)?) => {
        concat!(
            "direction=forward|reverse|bidirectional hidden_size layout=0|1 clip ",
            "activations activation_alpha activation_beta",
            $(" ", $more)?
        )
    };
}

pub(super) const ALL: &[Operator] = &[
    several("RNN", recurrent!(), |c| unroll(c, &cell::RNN)).weights(&[1, 2, 3]).at_most(6, 2).since(7),
    several("GRU", recurrent!("linear_before_reset"), |c| unroll(c, &cell::GRU))
        .weights(&[1, 2, 3])
        .at_most(6, 2)
        .since(7),
    several("LSTM", recurrent!("input_forget"), |c| unroll(c, &cell::LSTM))
        .weights(&[1, 2, 3, PEEPHOLES])
        .at_most(8, 3)
        .since(7),
];

/// The most steps that are unrolled.
const MAX_STEPS: usize = 10_000;

// The numbers of the inputs.
const INPUT_WEIGHTS: usize = 1;
const HIDDEN_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATES: usize = 5;
const PEEPHOLES: usize = 7;

/// What the directions of a layer share.
struct Layer<'a, 'c> {
    c: &'a Call<'c>,
    kind: &'a Kind,
    /// As `[steps, batch, features]`.
    x: Value,
    steps: usize,
    batch: Dim,
    width: Dim,
    /// The steps of each row, as `[batch, 1]`, unless all rows have all.
    lengths: Option<Value>,
}

/// What one direction gives.
struct Pass {
    /// As `[steps, batch, width]`.
    outputs: Value,
    last_state: Vec<Value>,
}

fn unroll(c: &Call, kind: &Kind) -> Result<Vec<Value>> {
    let layer = Layer::new(c, kind)?;
    let direction = c.text("direction", "forward");
    let directions = if direction == "bidirectional" { 2 } else { 1 };
    let expected = [directions.into(), layer.width.times(kind.gates), layer.width];
    let given = c.shape(c.input(HIDDEN_WEIGHTS)?);
    ensure!(*given == expected, Data, "its recurrent weights have shape {given:?}, but need {expected:?}");

    let activations = Activation::all_of(c, kind.activations, directions)?;
    let mut passes = Vec::new();
    for (index, activations) in activations.chunks(kind.activations.len()).enumerate() {
        passes.push(layer.pass(index, activations, index == 1 || direction == "reverse")?);
    }

    let outputs = stack(c, &Vec::from_iter(passes.iter().map(|pass| pass.outputs)), 1)?;
    let mut results = vec![if is_batch_first(c) { c.move_axis(outputs, 2, 0)? } else { outputs }];
    for state in 0..kind.states {
        let last: Vec<Value> = passes.iter().map(|pass| pass.last_state[state]).collect();
        results.push(stack(c, &last, usize::from(is_batch_first(c)))?);
    }
    Ok(results)
}

fn is_batch_first(c: &Call) -> bool {
    c.flag("layout", false)
}

/// An input of three axes, with the batch as the second.
fn batch_second(c: &Call, x: Value) -> Result<Value> {
    c.exactly::<3>(x)?;
    if is_batch_first(c) { c.permute(x, &[1, 0, 2]) } else { Ok(x) }
}

/// Joins values along a new axis.
fn stack(c: &Call, values: &[Value], axis: usize) -> Result<Value> {
    let mut sizes = c.shape(values[0]).to_vec();
    sizes.insert(axis, ONE);
    let slices: Vec<Value> = values.iter().map(|&value| c.reshape(value, &sizes)).collect::<Result<_>>()?;
    c.op(Concat { axis }, &slices)
}

/// Whether all lengths are known to be `steps`, whatever the data.
fn are_all_full(c: &Call, mut lengths: Value, steps: usize) -> Result<bool> {
    // One length that is repeated for each row says all, and leaves the batch free.
    let keeps_numbers =
        |node: &&Node| node.is_view() || node.op::<Broadcast>().is_some() || node.op::<Cast>().is_some();
    while let Some(node) = c.b().producer(lengths).filter(keeps_numbers) {
        lengths = node.inputs[0];
    }
    if !c.shape(lengths).is_fixed() {
        return Ok(false);
    }
    let known = c.importer.known(&c.b(), lengths, false)?;
    Ok(known.is_some_and(|lengths| lengths.iter_f64().all(|len| len == steps as f64)))
}

impl<'a, 'c> Layer<'a, 'c> {
    fn new(c: &'a Call<'c>, kind: &'a Kind) -> Result<Self> {
        let x = batch_second(c, c.x()?)?;
        let [steps, batch, _] = c.exactly(x)?;
        let [_, _, width] = c.exactly(c.input(HIDDEN_WEIGHTS)?)?;
        let steps = c.pin(steps);
        ensure!((1..=MAX_STEPS).contains(&steps), Data, "it has {steps} steps, but must have 1 to {MAX_STEPS}");

        let mut layer = Self { c, kind, x, steps, batch, width, lengths: None };
        if let Some(lengths) = c.optional(LENGTHS)
            && !are_all_full(c, lengths, steps)?
        {
            // Looking them up makes a length beyond the sequence an error when it runs.
            let lengths = c.reshape(c.cast(lengths, DType::I64)?, &[batch, ONE])?;
            let lengths = c.op(Gather { axis: 0, from_end: false }, &[c.iota(steps + 1)?, lengths])?;
            layer.lengths = Some(lengths);
            // Whatever the padding holds, it must not reach a gradient.
            layer.x = c.select(c.less(c.along(c.iota(steps)?, 0, 3)?, lengths)?, x, 0.0)?;
        }
        Ok(layer)
    }

    /// One direction's part of an input that has the directions as its first axis.
    fn own(&self, x: Value, direction: usize) -> Result<Value> {
        let c = self.c;
        c.reshape(c.narrow(x, 0, direction, 1)?, c.shape(x).get(1..).unwrap_or_default())
    }

    /// One direction's part of an optional input, as `count` vectors of `len`.
    fn vectors(&self, input: usize, direction: usize, count: usize, len: Dim) -> Result<Option<Vec<Value>>> {
        let c = self.c;
        let Some(all) = c.optional(input) else { return Ok(None) };
        let joined = c.reshape(self.own(all, direction)?, &[len.times(count)])?;
        parts(c, joined, 0, count).map(Some)
    }

    fn first_state(&self, index: usize, direction: usize) -> Result<Value> {
        let c = self.c;
        let sizes = [self.batch, self.width];
        let dtype = c.dtype(self.x);
        match c.optional(FIRST_STATES + index) {
            Some(given) => c.reshape(self.own(batch_second(c, given)?, direction)?, &sizes),
            None => c.b().fill(dtype, &sizes, 0.0),
        }
    }

    /// `value` in the rows that reach the step `time`, and `otherwise` in the rest.
    fn within_length(&self, time: usize, value: Value, otherwise: impl Into<Term>) -> Result<Value> {
        match self.lengths {
            Some(lengths) => self.c.select(self.c.less(time as f64, lengths)?, value, otherwise),
            None => Ok(value),
        }
    }

    fn pass(&self, direction: usize, activations: &[Activation], backwards: bool) -> Result<Pass> {
        let Self { c, kind, steps, batch, width, .. } = *self;
        let gates = width.times(kind.gates);
        let biases = self.vectors(BIASES, direction, 2, gates)?;
        let bias = |index: usize| biases.as_ref().map(|biases| biases[index]);
        let cell = Cell {
            c,
            weights: self.own(c.input(HIDDEN_WEIGHTS)?, direction)?,
            bias: bias(1),
            peepholes: self.vectors(PEEPHOLES, direction, 3, width)?,
            activations,
        };
        let fed = linear(c, self.x, self.own(c.input(INPUT_WEIGHTS)?, direction)?, bias(0))?;
        let fed = parts(c, fed, 0, steps)?;

        let mut state: Vec<Value> =
            (0..kind.states).map(|index| self.first_state(index, direction)).collect::<Result<_>>()?;
        let mut outputs = Vec::new();
        for step in 0..steps {
            let time = if backwards { steps - 1 - step } else { step };
            let next = (kind.step)(&cell, c.reshape(fed[time], &[batch, gates])?, &state)?;
            outputs.push(self.within_length(time, next[0], 0.0)?);
            for (last, next) in state.iter_mut().zip(next) {
                *last = self.within_length(time, next, *last)?;
            }
        }
        if backwards {
            outputs.reverse();
        }

        // A row of no steps ends with zeros, as in ONNX Runtime.
        let last_state = state.into_iter().map(|last| self.within_length(0, last, 0.0)).collect::<Result<_>>()?;
        Ok(Pass { outputs: stack(c, &outputs, 0)?, last_state })
    }
}
