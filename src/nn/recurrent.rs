//! Recurrent layers. Each position is recorded, so the length must be fixed.

use polyreme_core::ensure;
use polyreme_core::ops::MatMul;

use crate::{Init, Result, Tensor};

#[derive(Clone, Copy, Debug)]
enum Cell {
    Tanh,
    Gru,
    Lstm,
}

/// PyTorch's `RNN`, `GRU` or `LSTM` with `batch_first`, and with its names for the weights. The state starts as zeros.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recurrent {
    name: String,
    cell: Cell,
    width: usize,
    layers: usize,
    is_bidirectional: bool,
}

/// What passes from one position to the next. Only an LSTM has a memory.
struct State {
    hidden: Tensor,
    memory: Option<Tensor>,
}

impl Recurrent {
    fn new(name: String, cell: Cell, width: usize) -> Self {
        Self { name, cell, width, layers: 1, is_bidirectional: false }
    }

    /// One layer of `tanh` units.
    pub fn rnn(name: impl Into<String>, width: usize) -> Self {
        Self::new(name.into(), Cell::Tanh, width)
    }

    /// One layer of gated recurrent units.
    pub fn gru(name: impl Into<String>, width: usize) -> Self {
        Self::new(name.into(), Cell::Gru, width)
    }

    /// One layer of long short-term memory.
    pub fn lstm(name: impl Into<String>, width: usize) -> Self {
        Self::new(name.into(), Cell::Lstm, width)
    }

    /// Sets how many layers are stacked.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Sets whether each layer also goes from the end to the start, which doubles the width of its output.
    pub fn bidirectional(self, is_bidirectional: bool) -> Self {
        Self { is_bidirectional, ..self }
    }

    /// Gives the last layer's state at each position of `[batch, positions, features]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.name);
        let origin = x.graph().origin();
        ensure!(
            x.rank() == 3 && x.size(1)? > 0,
            Invalid,
            "a sequence is [batch, positions, features], not {}{origin}",
            x.ty()
        );
        ensure!(self.layers > 0 && self.width > 0, Invalid, "it needs a layer and a width{origin}");
        let mut y = x.clone();
        for layer in 0..self.layers {
            let forward = self.sweep(&y, &format!("l{layer}"), false)?;
            y = match self.is_bidirectional {
                true => Tensor::concat(&[&forward, &self.sweep(&y, &format!("l{layer}_reverse"), true)?], 2)?,
                false => forward,
            };
        }
        Ok(y)
    }

    fn sweep(&self, x: &Tensor, suffix: &str, is_reversed: bool) -> Result<Tensor> {
        let rows = self.width
            * match self.cell {
                Cell::Tanh => 1,
                Cell::Gru => 3,
                Cell::Lstm => 4,
            };
        let first = Init::Uniform(1.0 / (self.width as f64).sqrt());
        let weight = |part: &str, shape: &[usize]| {
            x.graph().parameter(&format!("{}.{part}_{suffix}", self.name), shape, first.clone())
        };
        let [of_input, of_state] =
            [weight("weight_ih", &[rows, x.size(2)?])?, weight("weight_hh", &[rows, self.width])?];
        let [input_bias, state_bias] = [weight("bias_ih", &[rows])?, weight("bias_hh", &[rows])?];

        let product = MatMul { transpose_left: false, transpose_right: true };
        let mut inputs = x.apply(product, &[&of_input, &input_bias])?.split(1, &vec![1; x.size(1)?])?;
        if is_reversed {
            inputs.reverse();
        }
        let mut state: Option<State> = None;
        let mut outputs = Vec::new();
        for input in &inputs {
            let recurrent = match &state {
                Some(state) => state.hidden.apply(product, &[&of_state, &state_bias])?,
                None => state_bias.clone(),
            };
            let next = self.step(input, &recurrent, state)?;
            outputs.push(next.hidden.clone());
            state = Some(next);
        }
        if is_reversed {
            outputs.reverse();
        }
        Tensor::concat(&Vec::from_iter(&outputs), 1)
    }

    /// From the products of the input and of the state.
    fn step(&self, input: &Tensor, recurrent: &Tensor, state: Option<State>) -> Result<State> {
        let gates = |all: &Tensor| all.split(-1, &vec![self.width; all.size(-1)? / self.width]);
        match self.cell {
            Cell::Tanh => Ok(State { hidden: (input + recurrent)?.tanh()?, memory: None }),
            Cell::Gru => {
                let [input, recurrent] = [gates(input)?, gates(recurrent)?];
                let reset = (&input[0] + &recurrent[0])?.sigmoid()?;
                let update = (&input[1] + &recurrent[1])?.sigmoid()?;
                let new = (&input[2] + (reset * &recurrent[2])?)?.tanh()?;
                let mut hidden = ((1.0 - &update)? * new)?;
                if let Some(state) = state {
                    hidden = (hidden + (update * state.hidden)?)?;
                }
                Ok(State { hidden, memory: None })
            }
            Cell::Lstm => {
                let gates = gates(&(input + recurrent)?)?;
                let mut memory = (gates[0].sigmoid()? * gates[2].tanh()?)?;
                if let Some(old) = state.and_then(|state| state.memory) {
                    memory = (memory + (gates[1].sigmoid()? * old)?)?;
                }
                Ok(State { hidden: (gates[3].sigmoid()? * memory.tanh()?)?, memory: Some(memory) })
            }
        }
    }
}
