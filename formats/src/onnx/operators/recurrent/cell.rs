//! One step of each kind of recurrent layer.

use polyreme_core::Result;
use polyreme_core::ir::{Dim, Value};
use polyreme_core::ops::{MatMul, Split, Unary};

use super::activation::Activation;
use crate::onnx::call::Call;
use crate::onnx::operators::elementwise::clamp;

/// What tells `RNN`, `GRU` and `LSTM` apart.
pub(super) struct Kind {
    pub gates: usize,
    /// How many tensors pass from step to step. The first is the step's output.
    pub states: usize,
    /// The default activations.
    pub activations: &'static [Unary],
    /// The next state, from the input's share of all gates and the last state.
    pub step: fn(&Cell, Value, &[Value]) -> Result<Vec<Value>>,
}

pub(super) const RNN: Kind = Kind { gates: 1, states: 1, activations: &[Unary::Tanh], step: rnn };

pub(super) const GRU: Kind = Kind { gates: 3, states: 1, activations: &[Unary::Sigmoid, Unary::Tanh], step: gru };

pub(super) const LSTM: Kind =
    Kind { gates: 4, states: 2, activations: &[Unary::Sigmoid, Unary::Tanh, Unary::Tanh], step: lstm };

/// What all steps of one direction share.
pub(super) struct Cell<'a, 'c> {
    pub c: &'a Call<'c>,
    /// Those of the hidden state.
    pub weights: Value,
    pub bias: Option<Value>,
    /// An LSTM's weights from its memory to its input, output and forget gates.
    pub peepholes: Option<Vec<Value>>,
    pub activations: &'a [Activation],
}

pub(super) fn linear(c: &Call, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let inputs: Vec<Value> = [x, weights].into_iter().chain(bias).collect();
    c.op(MatMul { transpose_left: false, transpose_right: true }, &inputs)
}

/// Cuts an axis into equal parts.
pub(super) fn parts(c: &Call, x: Value, axis: usize, count: usize) -> Result<Vec<Value>> {
    let sizes = std::iter::repeat_n(Dim::Fixed(c.pin(c.shape(x)[axis]) / count), count).collect();
    c.b().apply_all(Split { axis, sizes }, &[x])
}

impl Cell<'_, '_> {
    /// The hidden state's share of all gates.
    fn recalled(&self, hidden: Value) -> Result<Value> {
        linear(self.c, hidden, self.weights, self.bias)
    }

    /// A gate, from its sum and the number of its activation.
    fn gate(&self, activation: usize, mut sum: Value) -> Result<Value> {
        if self.c.node.attribute("clip").is_some() {
            let bound = self.c.float("clip", 0.0);
            sum = clamp(self.c, sum, Some((-bound).into()), Some(bound.into()))?;
        }
        self.activations[activation].apply(self.c, sum)
    }
}

fn rnn(cell: &Cell, fed: Value, state: &[Value]) -> Result<Vec<Value>> {
    let sum = cell.c.add(fed, cell.recalled(state[0])?)?;
    Ok(vec![cell.gate(0, sum)?])
}

fn gru(cell: &Cell, fed: Value, state: &[Value]) -> Result<Vec<Value>> {
    let c = cell.c;
    let hidden = state[0];
    let fed = parts(c, fed, 1, 3)?;
    let recalled = parts(c, cell.recalled(hidden)?, 1, 3)?;

    let update = cell.gate(0, c.add(fed[0], recalled[0])?)?;
    let reset = cell.gate(0, c.add(fed[1], recalled[1])?)?;
    let memory = match c.flag("linear_before_reset", false) {
        true => c.mul(reset, recalled[2])?,
        false => parts(c, cell.recalled(c.mul(reset, hidden)?)?, 1, 3)?[2],
    };
    let candidate = cell.gate(1, c.add(fed[2], memory)?)?;
    Ok(vec![c.add(candidate, c.mul(update, c.sub(hidden, candidate)?)?)?])
}

fn lstm(cell: &Cell, fed: Value, state: &[Value]) -> Result<Vec<Value>> {
    let c = cell.c;
    let sums = parts(c, c.add(fed, cell.recalled(state[0])?)?, 1, 4)?;
    let gate = |index: usize, memory: Value| match &cell.peepholes {
        Some(peepholes) => cell.gate(0, c.add(sums[index], c.mul(memory, peepholes[index])?)?),
        None => cell.gate(0, sums[index]),
    };

    let input = gate(0, state[1])?;
    let forget = if c.flag("input_forget", false) { c.sub(1.0, input)? } else { gate(2, state[1])? };
    let memory = c.add(c.mul(forget, state[1])?, c.mul(input, cell.gate(1, sums[3])?)?)?;

    // As in ONNX Runtime, `clip` bounds the sums of the gates, and not the memory.
    let shown = cell.activations[2].apply(c, memory)?;
    Ok(vec![c.mul(gate(1, memory)?, shown)?, memory])
}
