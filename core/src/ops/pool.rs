//! Pooling of channels-last images, and its gradients.

use std::sync::Arc;

use super::sharding::broadcasting;
use super::{Backward, Gradients, Index, Op, Window, expect, operands, same_float, with_resolved};
use crate::ir::{Builder, Shape, Type, Value};
use crate::{DType, Result};

/// The largest element of each window, or NaN if there is one; and, as `i32`, the number of the first tap that has it.
#[derive(Clone, Debug)]
pub struct MaxPool {
    /// How the window slides.
    pub window: Window,
}

impl Op for MaxPool {
    fn name(&self) -> &str {
        "max_pool"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [image] = operands(inputs)?;
        let shape = self.window.output(image, None)?;
        Ok(vec![Type::new(same_float(inputs)?, shape.clone()), Type::new(DType::I32, shape)])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &Vec::from_iter(1..inputs[0].rank() - 1)))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let op = MaxPoolGrad { pool: self.clone(), image: b.shape(at.inputs[0]) };
        Ok(vec![Some(b.apply(op, &[at.gradient()?, at.outputs[1]])?)])
    }
}

/// The gradient of a max pool's image, from that of its output and the taps that won.
#[derive(Clone, Debug)]
pub struct MaxPoolGrad {
    /// The forward op.
    pub pool: MaxPool,
    /// The shape of its image.
    pub image: Shape,
}

impl Op for MaxPoolGrad {
    fn name(&self) -> &str {
        "max_pool_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [gradient, taps] = operands(inputs)?;
        let image = Type::new(gradient.dtype, self.image.clone());
        let forward = self.pool.infer(&[&image])?;
        expect("the gradient", gradient, &forward[0])?;
        expect("the taps", taps, &forward[1])?;
        Ok(vec![image])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.image, |image| Self { image, pool: self.pool.clone() })
    }
}

/// The mean of each window.
#[derive(Clone, Debug)]
pub struct AvgPool {
    /// How the window slides.
    pub window: Window,
    /// Whether taps on the padding count, as zeros.
    pub count_padding: bool,
}

impl Op for AvgPool {
    fn name(&self) -> &str {
        "avg_pool"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [image] = operands(inputs)?;
        Ok(vec![Type::new(same_float(inputs)?, self.window.output(image, None)?)])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &Vec::from_iter(1..inputs[0].rank() - 1)))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let op = AvgPoolGrad { pool: self.clone(), image: b.shape(at.inputs[0]) };
        Ok(vec![Some(b.apply(op, &[at.gradient()?])?)])
    }
}

/// The gradient of an average pool's image, from that of its output.
#[derive(Clone, Debug)]
pub struct AvgPoolGrad {
    /// The forward op.
    pub pool: AvgPool,
    /// The shape of its image.
    pub image: Shape,
}

impl Op for AvgPoolGrad {
    fn name(&self) -> &str {
        "avg_pool_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [gradient] = operands(inputs)?;
        let image = Type::new(gradient.dtype, self.image.clone());
        expect("the gradient", gradient, &self.pool.infer(&[&image])?[0])?;
        Ok(vec![image])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.image, |image| Self { image, pool: self.pool.clone() })
    }
}
