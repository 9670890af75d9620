//! Convolution of channels-last images, and its two gradients.

use std::sync::Arc;

use super::sharding::{einsum, trailing};
use super::{
    Along, Backward, Gradients, Index, OnBand, Op, Sharding, Window, expect, operands, operands_and_option, same_float,
    with_resolved,
};
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{Result, ensure};

/// Cross-correlates an image with weights `[outputs, inputs / groups, taps..]`, and adds a bias if there is one.
#[derive(Clone, Debug)]
pub struct Conv {
    /// How the weights slide.
    pub window: Window,
    /// Into how many independent groups the channels fall.
    pub groups: usize,
}

impl Conv {
    fn arithmetic(weights: &Type, output: &Type) -> u64 {
        (output.elements() as u64).saturating_mul(2 * weights.shape.sizes()[1..].iter().product::<usize>() as u64)
    }

    fn check_gradient(&self, image: &Type, weights: &Type, gradient: &Type) -> Result<()> {
        expect("the gradient", gradient, &self.infer(&[image, weights])?[0])
    }
}

impl Op for Conv {
    fn name(&self) -> &str {
        "conv"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let ([image, weights], bias) = operands_and_option(inputs)?;
        let dtype = same_float(inputs)?;
        let groups = self.groups;
        ensure!(!self.window.ceil, Invalid, "its windows cannot overhang the padding");
        let taps: Shape = self.window.axes.iter().map(|axis| Dim::Fixed(axis.size)).collect();
        let fits = weights.shape.is_fixed() && weights.shape.get(2..) == Some(&taps[..]);
        ensure!(fits, Invalid, "the weights must be [outputs, inputs per group] followed by the window, {taps:?}");
        let outputs = weights.shape.sizes()[0];
        let per_group = weights.shape.sizes()[1];
        ensure!(groups > 0 && outputs % groups == 0, Invalid, "{outputs} outputs do not fall into {groups} groups");
        let shape = self.window.output(image, Some(outputs.into()))?;
        let have = image.shape[image.rank() - 1];
        let want = per_group.saturating_mul(groups);
        ensure!(
            have.unify(want.into()).is_some(),
            Invalid,
            "the input has {have} channels, but the weights take {want}"
        );
        bias.map_or(Ok(()), |bias| expect("the bias", bias, &Type::fixed(dtype, &[outputs])))?;
        Ok(vec![Type::new(dtype, shape)])
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let rank = inputs[0].rank();
        let [channels, features] = [rank - 1, rank];
        let image = trailing(rank, rank);
        let result = [&image[..channels], &[features]].concat();
        let mut mixed = Vec::from_iter(1..channels);
        if self.groups > 1 {
            mixed.extend([channels, features]);
        } else if inputs.len() > 2 {
            // Each term of the sum would have the bias.
            mixed.push(channels);
        }
        let mut indices = einsum(inputs, &[image, vec![features, channels], vec![features]], &[result], &mixed);

        if self.groups > 1 {
            let mut alongs = vec![Some(Along::axis(0)); inputs.len()];
            alongs[0] = Some(Along::axis(channels));
            let result = Sharding::Split(Along::axis(channels));
            indices.push(Index { size: self.groups.into(), inputs: alongs, outputs: vec![result], needs_band: false });
        }
        Some(indices)
    }

    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        if self.groups == 1 {
            return Ok(None);
        }
        let channels = b.shape(at.inputs[0])[b.rank(at.inputs[0]) - 1].size();
        let groups = channels / b.shape(at.inputs[1])[1].size();
        b.apply_all(Self { groups, ..self.clone() }, at.inputs).map(Some)
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let image = at.inputs[0];
        let weights = at.inputs[1];
        let g = at.gradient()?;
        let to_bias = at.inputs.get(2).map(|&bias| b.sum_like(g, bias)).transpose()?;
        let to_weights = b.apply(ConvWeightGrad { conv: self.clone(), weights: b.shape(weights) }, &[image, g])?;
        let to_image = b.apply(ConvInputGrad { conv: self.clone(), image: b.shape(image) }, &[g, weights])?;
        Ok(vec![Some(to_image), Some(to_weights), to_bias])
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        Self::arithmetic(inputs[1], outputs[0])
    }
}

/// The gradient of a convolution's image, from that of its output and the weights.
#[derive(Clone, Debug)]
pub struct ConvInputGrad {
    /// The forward op.
    pub conv: Conv,
    /// The shape of its image.
    pub image: Shape,
}

impl Op for ConvInputGrad {
    fn name(&self) -> &str {
        "conv_input_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [gradient, weights] = operands(inputs)?;
        let image = Type::new(gradient.dtype, self.image.clone());
        self.conv.check_gradient(&image, weights, gradient)?;
        Ok(vec![image])
    }

    fn resolve(&self, b: &Builder, _: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        with_resolved(b, &self.image, |image| Self { image, conv: self.conv.clone() })
    }

    /// As a layer of its own, this is the transposed convolution.
    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let source = at.inputs[0];
        let weights = at.inputs[1];
        let g = at.gradient()?;
        let to_weights =
            b.apply(ConvWeightGrad { conv: self.conv.clone(), weights: b.shape(weights) }, &[g, source])?;
        Ok(vec![Some(b.apply(self.conv.clone(), &[g, weights])?), Some(to_weights)])
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        Conv::arithmetic(inputs[1], inputs[0])
    }
}

/// The gradient of a convolution's weights, from its image and the gradient of its output.
#[derive(Clone, Debug)]
pub struct ConvWeightGrad {
    /// The forward op.
    pub conv: Conv,
    /// The shape of its weights.
    pub weights: Shape,
}

impl Op for ConvWeightGrad {
    fn name(&self) -> &str {
        "conv_weight_grad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [image, gradient] = operands(inputs)?;
        let weights = Type::new(gradient.dtype, self.weights.clone());
        self.conv.check_gradient(image, &weights, gradient)?;
        Ok(vec![weights])
    }

    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        Conv::arithmetic(outputs[0], inputs[1])
    }
}
