//! Layers that standardise.

use polyreme_core::ensure;
use polyreme_core::ops::{self, Normalize};

use crate::graph::Role;
use crate::{Array, Dim, Init, Result, Tensor};

/// Standardises the last axis, then scales and shifts it.
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerNorm {
    name: String,
    epsilon: f64,
}

impl LayerNorm {
    /// A layer with epsilon 1e-5.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), epsilon: 1e-5 }
    }

    /// Sets what is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Applies it to `[rows.., features]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.name);
        let weight =
            |part, first| x.graph().parameter(&format!("{}.{part}", self.name), &[x.size(-1)?], Init::Constant(first));
        x.apply(ops::LayerNorm { epsilon: self.epsilon }, &[&weight("weight", 1.0)?, &weight("bias", 0.0)?])
    }
}

/// Divides the last axis by the root of its mean square, then scales it.
#[derive(Clone, Debug)]
#[must_use]
pub struct RmsNorm {
    name: String,
    epsilon: f64,
}

impl RmsNorm {
    /// A layer with epsilon 1e-6.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), epsilon: 1e-6 }
    }

    /// Sets what is added to the mean square.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Applies it to `[rows.., features]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.name);
        let scale = x.graph().parameter(&format!("{}.weight", self.name), &[x.size(-1)?], Init::Constant(1.0))?;
        x.apply(ops::RmsNorm { epsilon: self.epsilon }, &[&scale])
    }
}

/// Standardises each group of a sample's channels, then scales and shifts each channel.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupNorm {
    name: String,
    groups: usize,
    epsilon: f64,
}

impl GroupNorm {
    /// A layer with epsilon 1e-5.
    pub fn new(name: impl Into<String>, groups: usize) -> Self {
        Self { name: name.into(), groups, epsilon: 1e-5 }
    }

    /// Sets what is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Applies it to `[batch, channels, any axes..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.name);
        let Self { groups, epsilon, .. } = *self;
        let channels = x.size(1)?;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            Invalid,
            "{channels} channels do not fall into {groups} groups{}",
            x.graph().origin()
        );
        let width = x.flatten(1)?.size(1)? / groups;
        let line = |number: f64| x.graph().constant(Array::scalar(number)).cast(x.dtype())?.broadcast(&[width.into()]);
        let grouped = x.reshape(&[x.shape()[0], groups.into(), width.into()])?;
        let standard = grouped.apply(ops::LayerNorm { epsilon }, &[&line(1.0)?, &line(0.0)?])?.reshape(&x.shape())?;

        let mut shape = vec![Dim::Fixed(1); x.rank() - 1];
        shape[0] = channels.into();
        let weight = |part, first| {
            x.graph().parameter(&format!("{}.{part}", self.name), &[channels], Init::Constant(first))?.reshape(&shape)
        };
        (standard * weight("weight", 1.0)?)? + weight("bias", 0.0)?
    }
}

/// Standardises each channel, then scales and shifts it.
///
/// In training mode it uses the batch's statistics and updates `running_mean` and `running_var`. Otherwise, and
/// whenever its weights are frozen, it uses those.
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchNorm {
    name: String,
    epsilon: f64,
    momentum: f64,
}

impl BatchNorm {
    /// A layer with epsilon 1e-5 and momentum 0.1.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), epsilon: 1e-5, momentum: 0.1 }
    }

    /// Sets what is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the share of each batch in the running statistics.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Applies it to `[batch, channels, any axes..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.name);
        let channels = x.size(1)?;
        let training = x.graph().is_training();
        let weight = |part: &str, first| {
            let names = [format!("{}.{part}", self.name)];
            x.graph().weight(
                &names,
                &[channels],
                Init::Constant(first),
                part.starts_with("running").then_some(Role::Statistic),
            )
        };
        let [scale, shift] = [weight("weight", 1.0)?, weight("bias", 0.0)?];
        let running = [weight("running_mean", 0.0)?.variable, weight("running_var", 1.0)?.variable];
        let parts = [&scale.tensor, &shift.tensor, &running[0].load()?, &running[1].load()?];
        let epsilon = self.epsilon;
        let momentum = self.momentum;
        let mut updated = Vec::new();
        let training = training && (scale.role == Role::Learns || shift.role == Role::Learns);
        let mut outputs = x.record_all(&parts, |b, inputs| {
            let y = b.on_last_axis(inputs[0], 1, |b, x| {
                if !training {
                    return b.apply(Normalize { epsilon }, &[&[x], &inputs[1..]].concat());
                }
                let [y, mean, variance] =
                    b.train_batch_norm(x, [inputs[1], inputs[2], inputs[3], inputs[4]], epsilon, momentum, true)?;
                updated = vec![mean, variance];
                Ok(y)
            })?;
            Ok([vec![y], updated].concat())
        })?;
        running.iter().zip(&outputs[1..]).try_for_each(|(variable, updated)| variable.store(updated))?;
        Ok(outputs.remove(0))
    }
}
