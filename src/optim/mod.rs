//! Optimizers, with PyTorch's formulas. The schedule and the clipping are part of the program, like the update.

mod gradients;
mod group;
mod reach;
mod schedule;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use group::Groups;
pub use group::ParameterGroup;
use polyreme_core::ir::Operation;
use polyreme_core::ops::{Adam, BlockSquares, Guarded, Op, Sgd};
use polyreme_core::{Deferred, ensure, error};
pub use schedule::Schedule;

use crate::graph::{Role, Selection, Weight};
use crate::{Array, DType, Result, Tensor, Variable};
use gradients::{Gradient, gradients};

/// Whether a variable is the `f32` master of a `bf16` weight, in which most steps would be too small to show. The first
/// release kept none. Zeros do for a missing one, which is then taken from its weight at the next step.
pub(crate) fn is_master(name: &str) -> bool {
    name.starts_with("polyreme.master.")
}

/// Whether a variable is one of those that a rule keeps for each weight, and that replicas may share out.
pub(crate) fn is_state(name: &str) -> bool {
    ["polyreme.velocity.", "polyreme.mean.", "polyreme.square.", "polyreme.master."]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Sgd,
    Adam,
    AdamW,
}

/// A rule that updates weights from their gradients.
///
/// ```
/// use polyreme::optim::{Optimizer, Schedule};
///
/// let optimizer = Optimizer::adamw(3e-4).weight_decay(0.1).clip_norm(1.0).schedule(Schedule::Cosine).warmup(100);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Optimizer {
    rule: Rule,
    rate: f64,
    momentum: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    clip_norm: Option<f64>,
    schedule: Schedule,
    warmup: u64,
    pub(crate) steps: Option<u64>,
    groups: Vec<ParameterGroup>,
    /// Whether the norm of the gradients is wanted even without clipping.
    pub(crate) measures_norm: bool,
    /// How much of a weight's moving average each step keeps, if there is one.
    pub(crate) average: Option<f64>,
}

/// What a step has recorded beside its updates.
pub(crate) struct Stepped {
    /// Of each update, if they are guarded.
    alarms: Vec<Tensor>,
    pub rate: Tensor,
    pub norm: Option<Tensor>,
    /// The weights that have a moving average, with their types.
    pub averaged: HashMap<String, DType>,
}

/// What all updates of a step share.
struct Factors {
    /// The number of the step.
    step: Tensor,
    /// The share of each rate that the schedule leaves.
    share: Tensor,
    /// The factor of the gradients.
    scale: Tensor,
    norm: Option<Tensor>,
}

impl Optimizer {
    /// Gradient descent, without momentum or decay.
    pub fn sgd(rate: f64) -> Self {
        let betas = [0.9, 0.999];
        let schedule = Schedule::Constant;
        Self {
            rule: Rule::Sgd,
            rate,
            momentum: 0.0,
            betas,
            epsilon: 1e-8,
            weight_decay: 0.0,
            clip_norm: None,
            schedule,
            warmup: 0,
            steps: None,
            groups: Vec::new(),
            measures_norm: false,
            average: None,
        }
    }

    /// Adam, with betas 0.9 and 0.999 and epsilon 1e-8. Weight decay, none at first, is added to the gradient.
    pub fn adam(rate: f64) -> Self {
        Self { rule: Rule::Adam, ..Self::sgd(rate) }
    }

    /// Adam whose weight decay, none at first, shrinks the weights directly.
    pub fn adamw(rate: f64) -> Self {
        Self { rule: Rule::AdamW, ..Self::sgd(rate) }
    }

    /// Sets the momentum of gradient descent.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets how much Adam keeps of the running means of the gradient and of its square.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Sets what Adam adds to its denominator.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the weight decay, which applies to every weight that learns, unless its [group](Self::group) has another.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Gives some weights a rate or a decay of their own. It can be repeated, and the last group with a setting decides it.
    pub fn group(mut self, group: ParameterGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Adds a group without weight decay.
    pub fn no_decay(self, glob: impl Into<String>) -> Self {
        self.group(ParameterGroup::new(glob).weight_decay(0.0))
    }

    /// Scales all gradients down together whenever their joint norm exceeds `norm`.
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// Sets how the rate falls.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Raises the rate evenly over the first `steps` steps.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// Sets the steps that the schedule spans, warm-up included. A trainer takes the length of its run by default.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Records one update of each weight that the scalar `loss` depends on. Each run of the program is then a step.
    /// In an eager graph, the step is taken at once.
    ///
    /// Either way, what follows sees the new weights, and a further step starts from them.
    pub fn minimize(&self, loss: &Tensor) -> Result<()> {
        self.step(loss, None, false).map(drop)
    }

    /// The same, for only the weights whose names match a glob, such as `generator.*`. Each glob counts its own steps,
    /// so several optimizers can share a graph.
    pub fn minimize_only(&self, loss: &Tensor, glob: &str) -> Result<()> {
        self.step(loss, Some(glob), false).map(drop)
    }

    /// [`Self::minimize`] with [guarded](Guarded) updates. It gives their alarm, which is NaN if any gradient is not finite.
    pub(crate) fn minimize_guarded(&self, loss: &Tensor) -> Result<(Tensor, Stepped)> {
        let stepped = self.step(loss, None, true)?;
        let _section = loss.graph().section("optimizer");
        let mut sum = stepped.alarms[0].cast(DType::F32)?;
        for alarm in &stepped.alarms[1..] {
            sum = (sum + alarm.cast(DType::F32)?)?;
        }
        Ok((sum, stepped))
    }

    fn step(&self, loss: &Tensor, glob: Option<&str>, is_guarded: bool) -> Result<Stepped> {
        self.check()?;
        let graph = loss.graph();
        let _section = graph.section("optimizer");
        ensure!(
            !graph.state().main.is_nested(),
            Invalid,
            "an optimizer steps once in a run, so it cannot be inside cond, while or go"
        );
        let mut weights = graph.declared();
        let selection = Selection::new(&[], &Vec::from_iter(glob.map(str::to_owned)))?;
        let names = Vec::from_iter(weights.iter().flat_map(|weight| &weight.names));
        selection.check(&names)?;
        Selection::new(&[], &Vec::from_iter(self.groups.iter().map(|group| group.glob.clone())))?.check(&names)?;
        weights.retain(|weight| weight.role == Role::Learns && selection.learns(&weight.names));

        let mut stepped = Vec::new();
        let mut widened = Vec::new();
        for (weight, gradient) in weights.iter().zip(gradients(loss, &weights)?) {
            if let Some(gradient) = gradient {
                stepped.push(weight);
                widened.push(Gradient { tensor: widen(&gradient.tensor)?, ..gradient });
            }
        }
        ensure!(!stepped.is_empty(), Setting, "the loss depends on no weight that learns; freeze fewer");

        let counter = glob.map_or("polyreme.step".to_owned(), |glob| format!("polyreme.step.{glob}"));
        let Factors { step, share, scale, norm } = self.factors(&widened, &counter)?;
        let rate = (&share * self.rate)?;
        let settings_of = |rate: &Tensor| Tensor::concat(&[rate, &scale, &step], 0);
        let mut settings = HashMap::from([(self.rate.to_bits(), settings_of(&rate)?)]);
        let groups = Groups::new(&self.groups)?;
        let mut recorded = Stepped { alarms: Vec::new(), rate, norm, averaged: HashMap::new() };
        // The first step's weights are the first average.
        let pull = self
            .average
            .map(|decay| (1.0 - (step.greater(1)?.cast(DType::F64)? * decay)?)?.reshape(&[]))
            .transpose()?;

        for (weight, gradient) in stepped.iter().zip(&widened) {
            let rate = groups.setting(&weight.names, |group| group.rate).unwrap_or(self.rate);
            if let Entry::Vacant(missing) = settings.entry(rate.to_bits()) {
                missing.insert(settings_of(&(&share * rate)?)?);
            }
            let weight_decay = groups.setting(&weight.names, |group| group.weight_decay).unwrap_or(self.weight_decay);
            let own = Self { weight_decay, groups: Vec::new(), ..*self };
            let (new, alarm) = own.update(weight, gradient, &settings[&rate.to_bits()], is_guarded)?;
            recorded.alarms.extend(alarm);
            if let Some(pull) = &pull {
                let name = &weight.names[0];
                let _section = graph.section(name);
                let average = graph.average_of(name, &new.ty())?;
                let old = average.load()?;
                average.store(&(((&new - &old)? * pull.cast(new.dtype())?)? + old)?)?;
                recorded.averaged.insert(name.clone(), weight.tensor.dtype());
            }
        }
        Ok(recorded)
    }

    /// What decides its state. Checkpoints hold it, so it must not change.
    pub(crate) fn name(&self) -> &'static str {
        match self.rule {
            Rule::Sgd if self.momentum == 0.0 => "sgd",
            Rule::Sgd => "sgd with momentum",
            Rule::Adam => "adam",
            Rule::AdamW => "adamw",
        }
    }

    /// What may change between two steps, by name.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        let numbers = [
            ("learning rate", self.rate),
            ("momentum", self.momentum),
            ("first beta", self.betas[0]),
            ("second beta", self.betas[1]),
            ("epsilon", self.epsilon),
            ("weight decay", self.weight_decay),
            ("clipping norm", self.clip_norm.unwrap_or(f64::INFINITY)),
            ("warm-up", self.warmup as f64),
        ];
        let schedule = self
            .steps
            .filter(|_| self.schedule != Schedule::Constant)
            .map_or("constant".to_owned(), |steps| format!("{:?} over {steps} steps", self.schedule).to_lowercase());
        numbers
            .map(|(name, number)| (name.to_owned(), number.to_string()))
            .into_iter()
            .chain([("schedule".to_owned(), schedule)])
            .chain(self.average.map(|decay| ("decay of the moving average".to_owned(), decay.to_string())))
            .chain(self.groups.iter().flat_map(|ParameterGroup { glob, rate, weight_decay }| {
                let settings = [("learning rate", rate), ("weight decay", weight_decay)];
                settings.into_iter().filter_map(move |(name, number)| {
                    Some((format!("{name} of {glob:?}"), number.as_ref()?.to_string()))
                })
            }))
            .collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let mut numbers =
            vec![("learning rate", self.rate), ("weight decay", self.weight_decay), ("epsilon", self.epsilon)];
        for group in &self.groups {
            numbers.extend(group.rate.map(|rate| ("learning rate", rate)));
            numbers.extend(group.weight_decay.map(|decay| ("weight decay", decay)));
        }
        for (what, number) in numbers {
            ensure!(
                number.is_finite() && number >= 0.0,
                Setting,
                "the {what} must be a number from 0 up, not {number}"
            );
        }
        let shares = [("momentum", self.momentum), ("first beta", self.betas[0]), ("second beta", self.betas[1])];
        for (what, number) in shares.into_iter().chain(self.average.map(|decay| ("decay of the moving average", decay)))
        {
            ensure!((0.0..1.0).contains(&number), Setting, "the {what} must be at least 0 and below 1, not {number}");
        }
        ensure!(
            self.rule == Rule::Sgd || self.momentum == 0.0,
            Setting,
            "only sgd takes a momentum; Adam has its betas"
        );
        self.clip_norm
            .filter(|norm| norm.is_nan() || *norm <= 0.0)
            .map_or(Ok(()), |norm| Err(error!(Setting, "the clipping norm must be above 0, not {norm}")))
    }

    fn factors(&self, gradients: &[Gradient], counter: &str) -> Result<Factors> {
        let graph = gradients[0].tensor.graph();
        let counter = graph.variable(counter, Array::zeros(DType::F64, &[1])?)?;
        let step = (counter.load()? + 1.0)?;
        counter.store(&step)?;
        ensure!(
            self.schedule == Schedule::Constant || self.steps.is_some(),
            Setting,
            "a schedule needs its length; set the optimizer's steps"
        );
        let share = self.schedule.factor(&step, self.warmup, self.steps.unwrap_or(0))?;
        let mut norm = None;
        if self.clip_norm.is_some() || self.measures_norm {
            let squares = gradients.iter().map(|gradient| gradient.tensor.apply(BlockSquares, &[])?.cast(DType::F64));
            let squares = squares.collect::<Result<Vec<_>>>()?;
            norm = Some(Tensor::concat(&Vec::from_iter(&squares), 0)?.sum_all()?.sqrt()?);
        }
        let mut scale = graph.constant(Array::new(&[1], &[1f64])?);
        if let Some((limit, norm)) = self.clip_norm.zip(norm.as_ref()) {
            scale = scale.minimum((limit / (norm + 1e-6)?)?)?;
        }
        Ok(Factors { step, share, scale, norm })
    }

    fn op(&self, is_guarded: bool) -> Arc<dyn Op> {
        let Self { momentum, betas, epsilon, weight_decay, .. } = *self;
        let update: Arc<dyn Op> = match self.rule {
            Rule::Sgd => Arc::new(Sgd { momentum, weight_decay }),
            rule => Arc::new(Adam { betas, epsilon, weight_decay, decoupled: rule == Rule::AdamW }),
        };
        if is_guarded { Arc::new(Guarded(update)) } else { update }
    }

    /// Gives the new weight, and its alarm if it is guarded.
    fn update(
        &self,
        weight: &Weight,
        gradient: &Gradient,
        settings: &Tensor,
        is_guarded: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let Gradient { tensor: gradient, exists } = gradient;
        let graph = gradient.graph();
        let name = &weight.names[0];
        let _section = graph.section(name);
        let ty = gradient.ty();
        let declare = |part: &str| {
            let zeros = || Ok(Some(Deferred::zeros(ty.clone())));
            graph
                .declare(&format!("polyreme.{part}.{name}"), ty.dtype, &ty.shape.sizes(), false, zeros)
                .map(Variable::into_state)
        };
        let parts: &[&str] = match self.rule {
            Rule::Sgd if self.momentum == 0.0 => &[],
            Rule::Sgd => &["velocity"],
            Rule::Adam | Rule::AdamW => &["mean", "square"],
        };
        let state: Vec<Variable> = parts.iter().copied().map(declare).collect::<Result<_>>()?;
        let current = weight.current()?;
        let master = (current.dtype() == DType::Bf16).then(|| declare("master")).transpose()?;
        let old = match &master {
            Some(master) => in_step(&master.load()?, &current)?,
            None => current,
        };

        let loaded: Vec<Tensor> = state.iter().map(Variable::load).collect::<Result<_>>()?;
        let operands = Vec::from_iter(loaded.iter().chain([gradient, settings]));
        let operation = Operation::Compute(self.op(is_guarded));
        let mut updated =
            old.record_all(&operands, |b, inputs| Ok(b.add(operation, inputs, Vec::new())?.into_vec()))?;
        let alarm = updated.pop_if(|_| is_guarded);

        // Momentum and decay would move a weight in a run that has no gradient for it.
        if let Some(exists) = exists
            && (!state.is_empty() || self.weight_decay != 0.0)
        {
            for (new, old) in updated.iter_mut().zip([&old].into_iter().chain(&loaded)) {
                *new = exists.where_cond(new, old)?;
            }
        }

        if let Some(master) = master {
            master.store(&updated[0])?;
            weight.variable.store(&updated[0].cast(DType::Bf16)?)?;
        } else {
            weight.variable.store(&updated[0])?;
        }
        state.iter().zip(&updated[1..]).try_for_each(|(variable, value)| variable.store(value))?;
        Ok((updated.swap_remove(0), alarm))
    }
}

fn widen(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::Bf16 { tensor.cast(DType::F32) } else { Ok(tensor.clone()) }
}

/// The master where the weight is still its rounding. Elsewhere the weight is new, or has been set, and has the say.
fn in_step(master: &Tensor, weight: &Tensor) -> Result<Tensor> {
    master.cast(DType::Bf16)?.equal(weight)?.where_cond(master, &widen(weight)?)
}
