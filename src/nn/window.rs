//! Layers that slide a window over one to three spatial axes.

use polyreme_core::ensure;
use polyreme_core::ops::{self, Op, Window, WindowAxis};

use super::Affine;
use crate::{Dim, Init, Result, Tensor};

fn window(x: &Tensor, axis: WindowAxis) -> Result<Window> {
    ensure!(
        (3..=5).contains(&x.rank()),
        Invalid,
        "an image is [batch, channels] and 1 to 3 spatial axes, not {}",
        x.ty()
    );
    Ok(Window { axes: vec![axis; x.rank() - 2], ceil: false })
}

#[track_caller]
fn channels_last(x: &Tensor, op: impl Op, weights: &[&Tensor]) -> Result<Tensor> {
    x.record(weights, |b, inputs| b.on_last_axis(inputs[0], 1, |b, x| b.apply(op, &[&[x], &inputs[1..]].concat())))
}

/// A convolution, with one window size for all spatial axes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv {
    affine: Affine,
    axis: WindowAxis,
    groups: usize,
}

impl Conv {
    /// A convolution to `outputs` channels, with a bias, stride 1 and no padding.
    pub fn new(name: impl Into<String>, outputs: usize, size: usize) -> Self {
        Self { affine: Affine::new(name.into(), outputs), axis: WindowAxis { size, ..WindowAxis::POINT }, groups: 1 }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: usize) -> Self {
        Self { axis: WindowAxis { stride, ..self.axis }, ..self }
    }

    /// Sets the zeros on each side.
    pub fn padding(self, padding: usize) -> Self {
        Self { axis: WindowAxis { padding: [padding; 2], ..self.axis }, ..self }
    }

    /// Sets the distance between taps.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { axis: WindowAxis { dilation, ..self.axis }, ..self }
    }

    /// Sets into how many independent groups the channels fall.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets whether it has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { affine: Affine { bias, ..self.affine }, ..self }
    }

    /// Scales the weight's first values, which are uniform within 1/√inputs. A gain of √6 is He's, for a ReLU.
    pub fn gain(self, gain: f64) -> Self {
        Self { affine: Affine { gain, ..self.affine }, ..self }
    }

    /// Applies it to images.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _layer = x.graph().layer(&self.affine.name);
        let op = ops::Conv { window: window(x, self.axis)?, groups: self.groups };
        let shape = [vec![x.size(1)? / self.groups.max(1)], vec![self.axis.size; x.rank() - 2]].concat();
        self.affine.apply(x.graph(), &shape, |weights| channels_last(x, op, weights))
    }
}

/// A transposed convolution, with one window size for all spatial axes. Its weight is `[inputs, outputs / groups, taps..]`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvTranspose {
    name: String,
    outputs: usize,
    axis: WindowAxis,
    output_padding: usize,
    groups: usize,
    bias: bool,
}

impl ConvTranspose {
    /// One to `outputs` channels, with a bias, stride 1 and no padding.
    pub fn new(name: impl Into<String>, outputs: usize, size: usize) -> Self {
        Self {
            name: name.into(),
            outputs,
            axis: WindowAxis { size, ..WindowAxis::POINT },
            output_padding: 0,
            groups: 1,
            bias: true,
        }
    }

    /// Sets the distance between the windows of the output.
    pub fn stride(self, stride: usize) -> Self {
        Self { axis: WindowAxis { stride, ..self.axis }, ..self }
    }

    /// Sets how much is cut off each side of the output.
    pub fn padding(self, padding: usize) -> Self {
        Self { axis: WindowAxis { padding: [padding; 2], ..self.axis }, ..self }
    }

    /// Sets how much longer each axis of the output is at its end. It must be below the stride.
    pub fn output_padding(self, output_padding: usize) -> Self {
        Self { output_padding, ..self }
    }

    /// Sets into how many independent groups the channels fall.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets whether it has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Applies it to images.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self { ref name, outputs, axis, output_padding, groups, bias } = *self;
        let graph = x.graph();
        let _layer = graph.layer(name);
        let conv = ops::Conv { window: window(x, axis)?, groups };
        ensure!(
            groups > 0 && outputs.is_multiple_of(groups),
            Invalid,
            "{outputs} outputs do not fall into {groups} groups{}",
            graph.origin()
        );
        ensure!(output_padding < axis.stride, Invalid, "the output padding must be below the stride{}", graph.origin());

        let mut image = vec![x.shape()[0]];
        for position in 2..x.rank() as isize {
            let whole = x.size(position)?.saturating_sub(1) * axis.stride + axis.size + output_padding;
            ensure!(whole > 2 * axis.padding[0], Invalid, "the padding leaves nothing of the output{}", graph.origin());
            image.push((whole - 2 * axis.padding[0]).into());
        }
        image.push(outputs.into());

        let shape = [vec![x.size(1)?, outputs / groups], vec![axis.size; x.rank() - 2]].concat();
        let first = Init::Uniform(1.0 / (shape[1..].iter().product::<usize>().max(1) as f64).sqrt());
        let weight = graph.parameter(&format!("{name}.weight"), &shape, first.clone())?;
        let y = channels_last(x, ops::ConvInputGrad { conv, image: image[..].into() }, &[&weight])?;
        if !bias {
            return Ok(y);
        }
        let mut along = vec![Dim::Fixed(1); x.rank() - 1];
        along[0] = outputs.into();
        y + graph.parameter(&format!("{name}.bias"), &[outputs], first)?.reshape(&along)?
    }
}

/// Pooling, with one window size for all spatial axes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pool {
    largest: bool,
    axis: WindowAxis,
}

impl Pool {
    /// The largest element of each window, or NaN if there is one. Windows do not overlap.
    pub fn max(size: usize) -> Self {
        Self { largest: true, axis: WindowAxis { size, stride: size, ..WindowAxis::POINT } }
    }

    /// The mean of each window, with padding counted as zeros. Windows do not overlap.
    pub fn average(size: usize) -> Self {
        Self { largest: false, ..Self::max(size) }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: usize) -> Self {
        Self { axis: WindowAxis { stride, ..self.axis }, ..self }
    }

    /// Sets the padding on each side.
    pub fn padding(self, padding: usize) -> Self {
        Self { axis: WindowAxis { padding: [padding; 2], ..self.axis }, ..self }
    }

    /// Applies it to images.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let window = window(x, self.axis)?;
        match self.largest {
            true => channels_last(x, ops::MaxPool { window }, &[]),
            false => channels_last(x, ops::AvgPool { window, count_padding: true }, &[]),
        }
    }
}
