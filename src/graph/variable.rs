//! State that persists from run to run: a model's weights, and plain variables.

use polyreme_core::eager::Eager;
use polyreme_core::ir::{Builder, Purpose, Shape, StoredAs, Type, VariableId};
use polyreme_core::ops::{Binary, Distribution, Random};
use polyreme_core::random::Key;
use polyreme_core::{Deferred, bail, ensure};

use super::{Graph, Mode, Settings};
use crate::tensor::Content;
use crate::{Array, DType, Result, Tensor, Weights};

/// What the name of a weight's moving average begins with.
pub(crate) const AVERAGE: &str = "polyreme.average.";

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

/// A tensor that persists in a scope from run to run, or in an eager graph.
#[derive(Clone)]
pub struct Variable {
    graph: Graph,
    id: VariableId,
}

impl Variable {
    /// Its value at this point of the program. Later stores do not change that tensor, and no gradient passes through it
    /// to a weight of the same name.
    #[track_caller]
    pub fn load(&self) -> Result<Tensor> {
        let mut state = self.graph.open();
        let content = match state.contents.get(&self.id) {
            Some(eager) => Content::Eager(Eager::new(eager.array().clone(), false)),
            None => Content::Traced(state.main.load(self.id)?),
        };
        Ok(Tensor::new(self.graph.clone(), content))
    }

    /// Writes it. A store runs whether or not anything is fetched, and no gradient passes through it.
    #[track_caller]
    pub fn store(&self, tensor: &Tensor) -> Result<()> {
        if self.graph.mode() == Mode::Recording {
            let value = tensor.value_in(&self.graph)?;
            let state = &mut *self.graph.open();
            return state.readings.store(&mut state.main, self.id, value);
        }

        let array = tensor.to_array()?;
        let old = self.graph.state().contents[&self.id].clone();
        let ty = Type::of(old.array());
        ensure!(
            ty == tensor.ty(),
            Invalid,
            "cannot store {} in a variable of {ty}{}",
            tensor.ty(),
            self.graph.origin()
        );

        let mut state = self.graph.state();
        if old.is_tracked() {
            state.readings.replace(self.id, &old);
        }
        state.contents.insert(self.id, Eager::new(array, old.is_tracked()));
        Ok(())
    }

    /// Marks it as an optimizer's, which the replicas may share out.
    pub(crate) fn into_state(self) -> Self {
        self.graph.state().main.set_purpose(self.id, Purpose::State);
        self
    }

    /// Of a weight: each of its values that a tensor may come from, oldest first. There is at least one.
    pub(crate) fn readings(&self) -> Vec<Tensor> {
        let state = self.graph.state();
        match state.contents.get(&self.id) {
            Some(now) => {
                state.readings.replaced(self.id).chain([now.clone()]).map(|own| self.graph.wrap(own)).collect()
            }
            None => self.graph.traced(state.readings.loads(self.id).to_vec()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Learns,
    Frozen,
    /// Saved with the weights, but written by the model itself.
    Statistic,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Learns => "learns",
            Self::Frozen => "frozen",
            Self::Statistic => "statistic",
        }
    }
}

/// What a graph keeps of a variable that belongs to the model, and is saved with it.
#[derive(Clone)]
pub(super) struct Declared {
    names: Vec<String>,
    id: VariableId,
    role: Role,
}

pub(crate) struct Weight {
    /// Its name, and any others that patterns may match.
    pub names: Vec<String>,
    pub variable: Variable,
    /// Its value where it was last asked for.
    pub tensor: Tensor,
    pub role: Role,
}

impl Weight {
    /// Its value at this point, after all stores so far.
    #[track_caller]
    pub fn current(&self) -> Result<Tensor> {
        let Variable { graph, id } = &self.variable;
        graph.read_weight(*id, &self.names[0], self.role)
    }
}

impl Graph {
    /// A weight that an optimizer updates. Asking for a name again gives the same weight, which ties its uses.
    ///
    /// The tensor is its value at this point: after an optimizer's step, ask again for the new one.
    #[track_caller]
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        Ok(self.weight(&[name.to_owned()], shape, init, None)?.tensor)
    }

    /// Says along which axis the places of [`Layout::tensor_parallel`](crate::Layout::tensor_parallel) split a weight that
    /// has been declared. The splits of the ops and weights around it follow from that. Without it, all are chosen for you.
    ///
    /// ```
    /// # use polyreme::{Result, Tensor, nn::Linear};
    /// fn by_columns(x: &Tensor) -> Result<Tensor> {
    ///     let y = Linear::new("wide", 4096).forward(x)?;
    ///     x.graph().split_weight("wide.weight", 0)?;
    ///     Ok(y)
    /// }
    /// ```
    pub fn split_weight(&self, name: &str, axis: usize) -> Result<()> {
        let weight = self.declared().into_iter().find(|weight| weight.names.iter().any(|own| own == name));
        let Some(Weight { variable, tensor, .. }) = weight else {
            bail!(Invalid, "there is no weight {name:?} to split; use its layer first")
        };
        ensure!(axis < tensor.rank(), Invalid, "the weight {name:?} is {}, so it has no axis {axis}", tensor.ty());
        self.state().main.set_split(variable.id, axis);
        Ok(())
    }

    /// A variable that starts as `initial`. Asking for a name again gives the same variable.
    #[track_caller]
    pub fn variable(&self, name: &str, initial: Array) -> Result<Variable> {
        let dtype = initial.dtype();
        let shape = initial.shape().to_vec();
        self.declare(name, dtype, &shape, false, || Ok(Some(initial.into())))
    }

    /// The weights that have been declared so far and that learn, with their names, in the order of their first use. Each
    /// tensor is its value at this point.
    #[track_caller]
    pub fn parameters(&self) -> Result<Vec<(String, Tensor)>> {
        let mut parameters = Vec::new();
        for weight in self.declared().into_iter().filter(|weight| weight.role == Role::Learns) {
            parameters.push((weight.names[0].clone(), weight.current()?));
        }
        Ok(parameters)
    }

    /// The weights of an eager graph, as they are now. A program's are in its scope.
    pub fn weights(&self) -> Result<Weights> {
        self.declared().into_iter().map(|weight| Ok((weight.names[0].clone(), weight.tensor.to_array()?))).collect()
    }

    /// Finds or declares a variable. A new one starts as what `first` gives; if nothing, the start-up program sets it.
    #[track_caller]
    pub(crate) fn declare(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        learns: bool,
        first: impl FnOnce() -> Result<Option<Deferred>>,
    ) -> Result<Variable> {
        ensure!(
            self.mode() != Mode::Bare,
            Invalid,
            "{name:?} needs a graph to live in{}; pass the input through the constant method of a Graph::eager()",
            self.origin()
        );
        self.check_outside_rule("a variable or a weight")?;
        let mut state = self.state();
        let id = state.main.variable(name, dtype, shape)?;
        if !state.contents.contains_key(&id) && !state.given.contains_key(name) {
            drop(state);
            match (first()?, self.mode()) {
                (Some(array), Mode::Eager) => _ = self.state().contents.insert(id, Eager::new(array.make()?, learns)),
                (array, _) => self.state().given.extend(array.map(|array| (name.to_owned(), array))),
            }
        }
        Ok(Variable { graph: self.clone(), id })
    }

    /// Declares a weight, or finds the one whose name is the first of `names`.
    #[track_caller]
    pub(crate) fn weight(&self, names: &[String], shape: &[usize], init: Init, role: Option<Role>) -> Result<Weight> {
        let name = &names[0];
        let dtype = if let Init::Array(array) = &init { array.dtype() } else { DType::F32 };
        self.weight_from(names, dtype, shape, role, || match init {
            Init::Array(array) => {
                ensure!(
                    array.shape() == shape,
                    Invalid,
                    "the weight {name:?} is {}, but its first value has shape {:?}",
                    Type::fixed(dtype, shape),
                    array.shape()
                );
                Ok(Some(array.into()))
            }
            init => {
                let stored = self.state().source.as_ref().map(|source| source.first_value(name, shape));
                match stored.filter(|_| role.is_none()) {
                    Some(stored) => stored.map(Some),
                    None => Ok(self.first_value(name, shape, &init)?.map(Deferred::from)),
                }
            }
        })
    }

    /// The same, for a weight that starts as [`Self::declare`] says, unless it is preset. Without a `role`, it learns
    /// unless the user has frozen it.
    #[track_caller]
    pub(crate) fn weight_from(
        &self,
        names: &[String],
        dtype: DType,
        shape: &[usize],
        role: Option<Role>,
        first: impl FnOnce() -> Result<Option<Deferred>>,
    ) -> Result<Weight> {
        let name = &names[0];
        let mut state = self.state();
        if let Some(declared) = state.weight_numbers.get(name).map(|&number| state.weights[number].clone()) {
            state.main.variable(name, dtype, shape)?;
            drop(state);
            let tensor = self.read_weight(declared.id, name, declared.role)?;
            return self.adapt(self.resolve(declared, self.averaged(name, tensor)?));
        }
        let ty = Type::fixed(dtype, shape);
        let learns = state.settings.selection.learns(names);
        let role = role.unwrap_or(if learns { Role::Learns } else { Role::Frozen });
        let Settings { preset, adapters, .. } = &state.settings;
        let is_factor = || adapters.as_ref().is_some_and(|adapters| adapters.is_factor(name));
        let preset = preset.as_ref().filter(|preset| preset.values.contains_key(name) || !is_factor());
        let preset = preset.filter(|preset| !preset.skips(names));
        let preset = preset.map(|preset| preset.matching(name, &ty)).transpose()?;
        drop(state);
        let first = || preset.map_or_else(first, |value| Ok(Some(value)));
        let id = self.declare(name, dtype, shape, role == Role::Learns, first)?.id;
        let mut state = self.state();
        if role != Role::Statistic {
            state.main.set_purpose(id, Purpose::Weight);
        }
        // Of an array that is kept anyway, a packed form would be a second copy.
        let stored_as = state.given.get(name).map_or(Some(StoredAs::Computed), |first| first.stored_as);
        if let (Role::Frozen, Some(stored_as)) = (role, stored_as) {
            state.main.freeze(id, stored_as);
        }
        // It may have been declared as a plain variable before.
        if let Some(eager) = state.contents.get_mut(&id) {
            *eager = Eager::new(eager.array().clone(), role == Role::Learns);
        }
        drop(state);

        let tensor = self.read_weight(id, name, role)?;
        let declared = Declared { names: names.to_vec(), id, role };
        let mut state = self.state();
        let number = state.weights.len();
        state.weight_numbers.insert(name.clone(), number);
        state.weights.push(declared.clone());
        drop(state);
        self.adapt(self.resolve(declared, self.averaged(name, tensor)?))
    }

    /// The moving average of a weight if the graph reads that, and else the weight.
    #[track_caller]
    fn averaged(&self, name: &str, weight: Tensor) -> Result<Tensor> {
        if !self.state().settings.averaged.contains_key(name) {
            return Ok(weight);
        }
        self.average_of(name, &weight.ty())?.load()?.cast(weight.dtype())
    }

    /// The variable that has the moving average of a weight of this type.
    #[track_caller]
    pub(crate) fn average_of(&self, name: &str, ty: &Type) -> Result<Variable> {
        let ty = Type::new(if ty.dtype == DType::Bf16 { DType::F32 } else { ty.dtype }, ty.shape.clone());
        let zeros = || Ok(Some(Deferred::zeros(ty.clone())));
        self.declare(&format!("{AVERAGE}{name}"), ty.dtype, &ty.shape.sizes(), false, zeros)
    }

    #[track_caller]
    fn read_weight(&self, id: VariableId, name: &str, role: Role) -> Result<Tensor> {
        let state = &mut *self.open();
        let content = match (state.contents.get(&id), role) {
            (Some(eager), _) => Content::Eager(eager.clone()),
            (None, Role::Statistic) => Content::Traced(state.readings.read_statistic(&mut state.main, id, name)?),
            (None, _) => Content::Traced(state.readings.read(&mut state.main, id, name)?),
        };
        Ok(Tensor::new(self.clone(), content))
    }

    /// The model's variables, in the order of their first use. It records nothing.
    pub(crate) fn declared(&self) -> Vec<Weight> {
        let resolve = |declared: Declared| {
            let mut readings = Variable { graph: self.clone(), id: declared.id }.readings();
            self.resolve(declared, readings.pop().expect("declaring it has read it"))
        };
        let declared = self.state().weights.clone();
        declared.into_iter().map(resolve).collect()
    }

    fn resolve(&self, Declared { names, id, role }: Declared, tensor: Tensor) -> Weight {
        Weight { names, variable: Variable { graph: self.clone(), id }, tensor, role }
    }

    /// The shape of a preset weight, for a model that sizes itself.
    pub(crate) fn preset_shape(&self, name: &str) -> Option<Vec<usize>> {
        self.state().settings.preset.as_ref()?.shape(name)
    }

    /// Computes a weight's first value now, or has the start-up program do so.
    fn first_value(&self, name: &str, shape: &[usize], init: &Init) -> Result<Option<Array>> {
        let stream = name.bytes().fold(Key::new(0), |key, byte| key.child(byte.into())).bits(0);
        let key = Array::new(&[2], &[self.state().settings.seed as i64, 0])?;
        let draw = |b: &mut Builder, distribution, scale| {
            let key = b.constant(key);
            let draws = b.apply(Random { distribution, stream, shape: Shape::fixed(shape), rows: None }, &[key])?;
            b.with_number(draws, Binary::Mul, scale)
        };
        let build = |b: &mut Builder| match *init {
            Init::Constant(number) if number.is_finite() => b.fill(DType::F32, shape, number),
            Init::Normal(deviation) if deviation.is_finite() => draw(b, Distribution::Normal, deviation),
            Init::Uniform(bound) if bound.is_finite() => {
                draw(b, Distribution::Uniform, 2.0 * bound).and_then(|draws| b.with_number(draws, Binary::Sub, bound))
            }
            _ => bail!(Invalid, "the weight {name:?} cannot start as {init:?}; give a finite number"),
        };
        if self.mode() == Mode::Eager {
            return self.record(build)?.to_array().map(Some);
        }
        let b = &mut self.state().startup;
        let value = build(b)?;
        let id = b.variable(name, DType::F32, shape)?;
        b.store(id, value).map(|()| None)
    }
}
