//! The activations that a recurrent layer names, with their parameters.

use polyreme_core::ir::Value;
use polyreme_core::ops::Unary;
use polyreme_core::{Result, bail, ensure};

use crate::onnx::call::Call;
use crate::onnx::operators::elementwise::{elu, hard_sigmoid, leak, softsign};

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Plain(Unary),
    Softsign,
    Affine { alpha: f64, beta: f64 },
    ScaledTanh { alpha: f64, beta: f64 },
    HardSigmoid { alpha: f64, beta: f64 },
    LeakyRelu { alpha: f64 },
    ThresholdedRelu { alpha: f64 },
    Elu { alpha: f64 },
}

impl Activation {
    /// Those of each direction in turn. A layer that names none has `defaults` in each.
    pub fn all_of(c: &Call, defaults: &[Unary], directions: usize) -> Result<Vec<Self>> {
        let names = c.node.attribute("activations").map_or(&[][..], |attribute| &attribute.texts);
        if names.is_empty() {
            return Ok(defaults.repeat(directions).into_iter().map(Self::Plain).collect());
        }
        let needed = defaults.len() * directions;
        ensure!(names.len() >= needed, Data, "it names {} activations, but needs {needed}", names.len());

        // Each activation that has a parameter takes the next one of the list.
        let list = |name| c.node.attribute(name).into_iter().flat_map(|attribute| attribute.floats.iter().copied());
        let mut alphas = list("activation_alpha");
        let mut betas = list("activation_beta");
        let mut alpha = |default: f32| f64::from(alphas.next().unwrap_or(default));
        let mut beta = |default: f32| f64::from(betas.next().unwrap_or(default));

        let mut activations = Vec::new();
        for name in &names[..needed] {
            let name = String::from_utf8_lossy(name);
            activations.push(match name.to_lowercase().as_str() {
                "relu" => Self::Plain(Unary::Relu),
                "tanh" => Self::Plain(Unary::Tanh),
                "sigmoid" => Self::Plain(Unary::Sigmoid),
                "softplus" => Self::Plain(Unary::Softplus),
                "softsign" => Self::Softsign,
                "affine" => Self::Affine { alpha: alpha(1.0), beta: beta(0.0) },
                "scaledtanh" => Self::ScaledTanh { alpha: alpha(1.0), beta: beta(1.0) },
                "hardsigmoid" => Self::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) },
                "leakyrelu" => Self::LeakyRelu { alpha: alpha(0.01) },
                "thresholdedrelu" => Self::ThresholdedRelu { alpha: alpha(1.0) },
                "elu" => Self::Elu { alpha: alpha(1.0) },
                _ => bail!(Data, "{name:?} is not one of ONNX's activations for recurrent layers"),
            });
        }
        Ok(activations)
    }

    pub fn apply(self, c: &Call, x: Value) -> Result<Value> {
        match self {
            Self::Plain(op) => c.op(op, &[x]),
            Self::Softsign => softsign(c, x),
            Self::Affine { alpha, beta } => c.add(c.scale(x, alpha)?, beta),
            Self::ScaledTanh { alpha, beta } => c.scale(c.op(Unary::Tanh, &[c.scale(x, beta)?])?, alpha),
            Self::HardSigmoid { alpha, beta } => hard_sigmoid(c, x, alpha, beta),
            Self::LeakyRelu { alpha } => leak(c, x, alpha.into()),
            Self::ThresholdedRelu { alpha } => c.select(c.less(x, alpha)?, 0.0, x),
            Self::Elu { alpha } => elu(c, x, alpha),
        }
    }
}
