//! Recurrent layers with their default activations, unrolled over the sequence.

use polyreme_core::ir::{Dim, Node, Value};
use polyreme_core::ops::{Broadcast, Cast, Concat, MatMul, Split, Unary};
use polyreme_core::{Result, ensure};

use super::{Call, Operator, several};
use crate::onnx::call::ONE;

macro_rules! recurrent {
    ($more:literal) => {
        concat!("direction=forward|reverse|bidirectional hidden_size layout=0 ", $more)
    };
}

pub(super) const ALL: &[Operator] = &[
    several("RNN", recurrent!("activations=Tanh|Relu"), |c| unroll(c, 1, simple))
        .weights(&[1, 2, 3])
        .at_most(6, 2)
        .since(7),
    several("GRU", recurrent!("linear_before_reset"), |c| unroll(c, 1, gated))
        .weights(&[1, 2, 3])
        .at_most(6, 2)
        .since(7),
    several("LSTM", recurrent!("input_forget=0"), |c| unroll(c, 2, long)).weights(&[1, 2, 3]).at_most(7, 3).since(7),
];

/// The most steps that are unrolled.
const MAX_STEPS: usize = 10_000;

/// One step of one direction.
struct Cell<'a, 'c> {
    c: &'a Call<'c>,
    /// The input's share of all gates.
    fed: Value,
    weights: Value,
    bias: Option<Value>,
    state: &'a [Value],
}

fn linear(c: &Call, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    c.op(
        MatMul { transpose_left: false, transpose_right: true },
        &[x, weights].into_iter().chain(bias).collect::<Vec<_>>(),
    )
}

/// Cuts an axis into equal parts.
fn parts(c: &Call, x: Value, axis: usize, count: usize) -> Result<Vec<Value>> {
    let sizes = std::iter::repeat_n(Dim::Fixed(c.pin(c.shape(x)[axis]) / count), count).collect();
    c.b().apply_all(Split { axis, sizes }, &[x])
}

impl Cell<'_, '_> {
    /// The hidden state's share of all gates.
    fn recalled(&self, hidden: Value) -> Result<Value> {
        linear(self.c, hidden, self.weights, self.bias)
    }
}

fn simple(cell: &Cell) -> Result<Vec<Value>> {
    let c = cell.c;
    let relu =
        c.node.attribute("activations").is_some_and(|activations| activations.texts.iter().any(|name| name == "Relu"));
    Ok(vec![c.op(if relu { Unary::Relu } else { Unary::Tanh }, &[c.add(cell.fed, cell.recalled(cell.state[0])?)?])?])
}

fn gated(cell: &Cell) -> Result<Vec<Value>> {
    let (c, hidden) = (cell.c, cell.state[0]);
    let (fed, recalled) = (parts(c, cell.fed, 1, 3)?, parts(c, cell.recalled(hidden)?, 1, 3)?);
    let gate = |index: usize| c.op(Unary::Sigmoid, &[c.add(fed[index], recalled[index])?]);
    let (update, reset) = (gate(0)?, gate(1)?);
    let memory = match c.flag("linear_before_reset", false) {
        true => c.mul(reset, recalled[2])?,
        false => parts(c, cell.recalled(c.mul(reset, hidden)?)?, 1, 3)?[2],
    };
    let candidate = c.op(Unary::Tanh, &[c.add(fed[2], memory)?])?;
    Ok(vec![c.add(candidate, c.mul(update, c.sub(hidden, candidate)?)?)?])
}

fn long(cell: &Cell) -> Result<Vec<Value>> {
    let c = cell.c;
    let sums = parts(c, c.add(cell.fed, cell.recalled(cell.state[0])?)?, 1, 4)?;
    let [input, output, forget] = [0, 1, 2].map(|index| c.op(Unary::Sigmoid, &[sums[index]]));
    let memory = c.add(c.mul(forget?, cell.state[1])?, c.mul(input?, c.op(Unary::Tanh, &[sums[3]])?)?)?;
    Ok(vec![c.mul(output?, c.op(Unary::Tanh, &[memory])?)?, memory])
}

fn all_have_length(c: &Call, mut lengths: Value, steps: usize) -> Result<bool> {
    // One length that is repeated for each row says all, and leaves the batch free.
    let keeps_numbers =
        |node: &&Node| node.is_view() || node.op::<Broadcast>().is_some() || node.op::<Cast>().is_some();
    while let Some(node) = c.b().producer(lengths).filter(keeps_numbers) {
        lengths = node.inputs[0];
    }
    Ok(c.known(lengths)?.to_f64s().iter().all(|&len| len == steps as f64))
}

fn unroll(c: &Call, states: usize, step: fn(&Cell) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    let ([steps, batch, _], [directions, gates, width]) = (c.exactly(c.x()?)?, c.exactly(c.input(2)?)?);
    let [steps, directions] = [steps, directions].map(|dim| c.pin(dim));
    ensure!(
        (1..=MAX_STEPS).contains(&steps) && (1..=2).contains(&directions),
        Data,
        "it must have 1 to {MAX_STEPS} steps and 1 or 2 directions"
    );
    if c.optional(4).is_some() {
        ensure!(all_have_length(c, c.input(4)?, steps)?, Data, "sequences shorter than the input are not supported");
    }
    let (mut sequences, mut ends, dtype) = (Vec::new(), vec![Vec::new(); states], c.dtype(c.x()?));
    let stack = |values: &[Value], axis, sizes: &[Dim]| {
        c.op(Concat { axis }, &values.iter().map(|&value| c.reshape(value, sizes)).collect::<Result<Vec<_>>>()?)
    };
    for direction in 0..directions {
        let own = |x: Value| c.reshape(c.narrow(x, 0, direction, 1)?, c.shape(x).get(1..).unwrap_or_default());
        let biases = c.optional(3).map(|both| parts(c, c.reshape(own(both)?, &[gates.times(2)])?, 0, 2)).transpose()?;
        let bias = |index: usize| biases.as_ref().map(|biases| biases[index]);
        let first = |index: usize| {
            c.optional(5 + index).map_or_else(
                || c.b().fill(dtype, &[batch, width], 0.0),
                |given| c.reshape(own(given)?, &[batch, width]),
            )
        };
        let mut state: Vec<Value> = (0..states).map(first).collect::<Result<_>>()?;
        let (mut sequence, weights) =
            (parts(c, linear(c, c.x()?, own(c.input(1)?)?, bias(0))?, 0, steps)?, own(c.input(2)?)?);
        let backwards = direction == 1 || c.text("direction", "") == "reverse";
        for time in (0..steps).map(|time| if backwards { steps - 1 - time } else { time }) {
            state = step(&Cell {
                c,
                fed: c.reshape(sequence[time], &[batch, gates])?,
                weights,
                bias: bias(1),
                state: &state,
            })?;
            sequence[time] = state[0];
        }
        sequences.push(stack(&sequence, 0, &[ONE, batch, width])?);
        ends.iter_mut().zip(state).for_each(|(ends, last)| ends.push(last));
    }
    [stack(&sequences, 1, &[steps.into(), ONE, batch, width])]
        .into_iter()
        .chain(ends.iter().map(|ends| stack(ends, 0, &[ONE, batch, width])))
        .collect()
}
