//! State that persists from run to run: a model's weights, and plain variables.

use polyreme_core::ir::{Shape, Type, Value, VariableId};
use polyreme_core::ops::{Binary, Distribution, Random};
use polyreme_core::random::Key;
use polyreme_core::{bail, ensure};

use super::{Graph, State};
use crate::{Array, DType, Result, Tensor};

/// The first value of a weight. Random ones follow from the graph's seed and the weight's name alone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Init {
    /// One number throughout.
    Constant(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal, with mean 0 and this standard deviation.
    Normal(f64),
    /// These elements, whose type the weight then has. Other weights are `f32`.
    Array(Array),
}

/// A tensor that persists in a scope from run to run.
#[derive(Clone)]
pub struct Variable {
    graph: Graph,
    id: VariableId,
}

impl Variable {
    /// Its value at this point of the program. Later stores do not change that tensor.
    #[track_caller]
    pub fn load(&self) -> Result<Tensor> {
        self.graph.record(|b| b.load(self.id))
    }

    /// Writes it. A store runs whether or not anything is fetched.
    #[track_caller]
    pub fn store(&self, tensor: &Tensor) -> Result<()> {
        let value = tensor.value_in(&self.graph)?;
        self.graph.open().main.store(self.id, value)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Learns,
    Frozen,
    /// Saved with the weights, but written by the model itself.
    Statistic,
}

/// A variable that belongs to the model, and is saved with it.
#[derive(Clone)]
pub(crate) struct Weight {
    /// Its name, and any others that patterns may match.
    pub names: Vec<String>,
    pub id: VariableId,
    /// Its value at the start of a run. All uses share it, so that their gradients add up.
    pub value: Value,
    pub role: Role,
}

impl Graph {
    /// A weight that an optimizer updates. Asking for a name again gives the same weight, which ties its uses.
    #[track_caller]
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        let value = self.open().weight(&[name.to_owned()], shape, init, false)?.value;
        Ok(self.tensor(value))
    }

    /// A variable that starts as `initial`. Asking for a name again gives the same variable.
    #[track_caller]
    pub fn variable(&self, name: &str, initial: Array) -> Result<Variable> {
        let mut state = self.open();
        let id = state.main.variable(name, initial.dtype(), initial.shape())?;
        state.given.entry(name.to_owned()).or_insert(initial);
        Ok(Variable { graph: self.clone(), id })
    }

    /// The shape of a preset weight, for a model that sizes itself.
    pub(crate) fn preset_shape(&self, name: &str) -> Option<Vec<usize>> {
        Some(self.state().settings.preset.as_ref()?.get(name)?.shape().to_vec())
    }
}

impl State {
    /// Declares a weight, or finds the one whose name is the first of `names`.
    pub fn weight(&mut self, names: &[String], shape: &[usize], init: Init, statistic: bool) -> Result<Weight> {
        let name = &names[0];
        let dtype = if let Init::Array(array) = &init { array.dtype() } else { DType::F32 };
        let id = self.main.variable(name, dtype, shape)?;
        if let Some(&number) = self.weight_numbers.get(name) {
            return Ok(self.weights[number].clone());
        }
        let ty = Type::fixed(dtype, shape);
        match (&self.settings.preset, init) {
            (Some(preset), _) => _ = self.given.insert(name.clone(), preset.take(name, &ty)?),
            (None, Init::Array(array)) => {
                ensure!(
                    array.shape() == shape,
                    Invalid,
                    "the weight {name:?} is {ty}, but its first value has shape {:?}",
                    array.shape()
                );
                self.given.insert(name.clone(), array);
            }
            (None, init) => self.compute_first_value(name, shape, &init)?,
        }
        let role = match (statistic, self.settings.selection.learns(names)) {
            (true, _) => Role::Statistic,
            (false, true) => Role::Learns,
            (false, false) => Role::Frozen,
        };
        let weight = Weight { names: names.to_vec(), id, value: self.main.load(id)?, role };
        self.weight_numbers.insert(name.clone(), self.weights.len());
        self.weights.push(weight.clone());
        Ok(weight)
    }

    /// Declares a variable of zeros that is no part of the model.
    pub fn zeros(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<VariableId> {
        self.given.insert(name.to_owned(), Array::zeros(dtype, shape)?);
        self.main.variable(name, dtype, shape)
    }

    fn compute_first_value(&mut self, name: &str, shape: &[usize], init: &Init) -> Result<()> {
        let b = &mut self.startup;
        let stream = name.bytes().fold(Key::new(0), |key, byte| key.child(byte.into())).bits(0);
        let key = Array::new(&[2], &[self.settings.seed as i64, 0])?;
        let draw = |b: &mut polyreme_core::ir::Builder, distribution, scale| {
            let key = b.constant(key);
            let draws = b.apply(Random { distribution, stream, shape: Shape::fixed(shape) }, &[key])?;
            b.with_number(draws, Binary::Mul, scale)
        };
        let value = match *init {
            Init::Constant(number) if number.is_finite() => b.fill(DType::F32, shape, number)?,
            Init::Normal(deviation) if deviation.is_finite() => draw(b, Distribution::Normal, deviation)?,
            Init::Uniform(bound) if bound.is_finite() => {
                let draws = draw(b, Distribution::Uniform, 2.0 * bound)?;
                b.with_number(draws, Binary::Sub, bound)?
            }
            _ => bail!(Invalid, "the weight {name:?} cannot start as {init:?}; give a finite number"),
        };
        let id = b.variable(name, DType::F32, shape)?;
        b.store(id, value)
    }
}
