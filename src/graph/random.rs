//! A graph's random draws, and their keys.

use polyreme_core::ir::{Builder, Origin, Shape, Value};
use polyreme_core::ops::{Binary, Distribution, Random, RandomLike};

use super::{Graph, Mode};
use crate::tensor::Content;
use crate::{Array, DType, Result, Tensor};

/// The variable that holds the seed and the number of runs so far.
pub(crate) const RUNS: &str = "polyreme.random";

/// The variable that is added to that key in a loop, and counts the draws there.
const TRIPS: &str = "polyreme.random.trips";

impl Tensor {
    /// Numbers of its shape and type that are uniform in [0, 1). They follow from the graph's seed, the run and the position in
    /// the whole batch, so they are the same on any layout.
    #[track_caller]
    pub fn uniform_like(&self) -> Result<Self> {
        self.random_like(Distribution::Uniform)
    }

    /// The same, normal with mean 0 and variance 1.
    #[track_caller]
    pub fn normal_like(&self) -> Result<Self> {
        self.random_like(Distribution::Normal)
    }

    #[track_caller]
    fn random_like(&self, distribution: Distribution) -> Result<Self> {
        let (key, stream) = self.graph().random(1)?;
        self.detach()?.apply(RandomLike { distribution, stream, batch_axis: None }, &[&key])
    }
}

impl Graph {
    /// Numbers of `f32` that are uniform in [0, 1), and new in each run. For a batch, use [`Tensor::uniform_like`].
    #[track_caller]
    pub fn uniform(&self, shape: &[usize]) -> Result<Tensor> {
        self.draw(Distribution::Uniform, shape)
    }

    /// The same, normal with mean 0 and variance 1.
    #[track_caller]
    pub fn normal(&self, shape: &[usize]) -> Result<Tensor> {
        self.draw(Distribution::Normal, shape)
    }

    #[track_caller]
    fn draw(&self, distribution: Distribution, shape: &[usize]) -> Result<Tensor> {
        let (key, stream) = self.random(1)?;
        let op = Random { distribution, stream, shape: Shape::fixed(shape), rows: None };
        Ok(self.apply(&[&key], |b, key| b.apply_all(op, key))?.remove(0))
    }

    /// The key of the next random draws, and the first of `count` streams that nothing else draws from.
    pub(crate) fn random(&self, count: u64) -> Result<(Tensor, u64)> {
        self.check_outside_rule("random draws")?;
        let mut state = self.open();
        state.streams += count;
        let first = Array::new(&[2], &[state.settings.seed as i64, 1])?;
        let stream = state.streams - count;
        let in_loop = state.readings.is_in_loop();
        let key = match (self.mode(), state.random_key) {
            (Mode::Recording, Some(key)) => key,
            (Mode::Recording, None) => {
                state.given.insert(RUNS.to_owned(), first.into());
                let variable = state.main.variable(RUNS, DType::I64, &[2])?;
                let key = state.main.outermost(|b| b.load(variable))?;
                *state.random_key.insert(key)
            }
            (Mode::Eager, _) => return Ok((first.into(), stream)),
            (Mode::Bare, _) => polyreme_core::bail!(
                Invalid,
                "random draws need a graph's seed{}; pass the input through the constant method of a Graph::eager()",
                state.main.origin
            ),
        };
        drop(state);
        let key = Tensor::new(self.clone(), Content::Traced(key));
        if !in_loop {
            return Ok((key, stream));
        }
        let trips = self.variable(TRIPS, Array::zeros(DType::I64, &[2])?)?;
        let offset = (trips.load()? + Tensor::from(Array::new(&[2], &[0, 1i64 << 32])?))?;
        trips.store(&offset)?;
        Ok(((key + offset)?, stream))
    }
}

/// Ends a main program with the step to the next run's key.
pub(super) fn advance(main: &mut Builder, key: Value) -> Result<()> {
    main.origin = Origin::default();
    main.place = None;
    let variable = main.variable(RUNS, DType::I64, &[2])?;
    let step = main.constant(Array::new(&[2], &[0i64, 1])?);
    let next = main.apply(Binary::Add, &[key, step])?;
    main.store(variable, next)
}
