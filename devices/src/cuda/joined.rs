//! Ops that only GPUs have, each of which stands for two that follow one another.

use std::sync::Arc;

use polyreme_core::Result;
use polyreme_core::ir::Type;
use polyreme_core::ops::{Op, Unary};

/// A norm of the sum of its first input and a further, last one; it gives that sum as a last output. Or the gradient of
/// a norm, with a further, last input added to its first output.
#[derive(Debug)]
pub(super) struct WithResidual {
    pub norm: Arc<dyn Op>,
    is_gradient: bool,
    name: String,
}

impl WithResidual {
    pub fn before(norm: Arc<dyn Op>) -> Self {
        Self { name: format!("add+{}", norm.name()), norm, is_gradient: false }
    }

    pub fn after(gradient: Arc<dyn Op>) -> Self {
        Self { name: format!("{}+add", gradient.name()), norm: gradient, is_gradient: true }
    }
}

impl Op for WithResidual {
    fn name(&self) -> &str {
        &self.name
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut outputs = self.norm.infer(&inputs[..inputs.len() - 1])?;
        if !self.is_gradient {
            outputs.push(inputs[0].clone());
        }
        Ok(outputs)
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.norm.flops(inputs, outputs) + inputs[0].elements() as u64
    }

    fn attributes(&self) -> Option<String> {
        self.norm.attributes()
    }
}

/// A matrix product, and an activation of that.
#[derive(Debug)]
pub(super) struct Activated {
    pub product: Arc<dyn Op>,
    pub activation: Unary,
    /// Whether the product itself is a second output.
    keeps_product: bool,
    name: String,
}

impl Activated {
    pub fn new(product: Arc<dyn Op>, activation: Unary, keeps_product: bool) -> Self {
        Self { name: format!("{}+{}", product.name(), activation.name()), product, activation, keeps_product }
    }
}

impl Op for Activated {
    fn name(&self) -> &str {
        &self.name
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let product = self.product.infer(inputs)?.remove(0);
        Ok(vec![product; 1 + usize::from(self.keeps_product)])
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        self.product.flops(inputs, outputs) + outputs[0].elements() as u64
    }

    fn attributes(&self) -> Option<String> {
        self.product.attributes()
    }
}
