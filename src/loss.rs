//! Losses, and the accuracy that goes with each.

use polyreme_core::ir::Shape;
use polyreme_core::ops::{CrossEntropy, Extent, IGNORED_LABEL, Transpose};
use polyreme_core::{bail, ensure};

use crate::{DType, Dim, Result, Tensor};

/// What training makes small: a mean over the batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Of logits and integer labels. The classes are on the axis that the labels' shape leaves over, or the last of
    /// several. Label -100 is ignored; a batch of nothing else has loss 0.
    #[default]
    CrossEntropy,
    /// The squared difference of each element.
    Mse,
    /// Binary cross-entropy of each logit and its label, from 0 to 1.
    Bce,
    /// The model's output of this name, which is a mean over the rows of a batch, or has a loss for each.
    /// A model written in Rust gives it from [`Model::forward`](crate::Model::forward), whatever the name.
    Output(String),
}

/// A batch's loss, and what is needed to combine it with that of other batches.
pub(crate) struct Terms {
    pub mean: Tensor,
    /// How many terms it is the mean of.
    pub count: Tensor,
    /// How many are predicted right, and of how many.
    pub correct: Option<[Tensor; 2]>,
    /// What the loss compares, unless it is the model's own.
    pub compared: Option<Compared>,
}

pub(crate) struct Compared {
    /// Any classes are on its last axis.
    pub output: Tensor,
    /// In the shape and type that the loss takes.
    pub labels: Tensor,
}

impl Loss {
    /// The loss of a model's output. `labels` may have axes of size 1 that the output lacks, or lack its own.
    #[track_caller]
    pub fn of(&self, output: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let _layer = output.graph().layer("loss");
        if *self == Self::CrossEntropy {
            let logits = classes_last(output, class_axis(output, labels, None)?)?;
            return Ok(self.terms(&logits, labels)?.mean);
        }
        Ok(self.terms(output, labels)?.mean)
    }

    /// Classes are on the last axis.
    pub(crate) fn terms(&self, output: &Tensor, labels: &Tensor) -> Result<Terms> {
        let count = |truths: &Tensor| truths.cast(DType::I64)?.sum_all();
        let (losses, fitted, correct) = match self {
            Self::CrossEntropy => {
                let classes = output.size(-1)?;
                ensure!(
                    classes > 1,
                    Setting,
                    "cross-entropy needs a logit for each class, but the output is {}; for one logit use the bce loss",
                    output.ty()
                );
                let labels = fit(labels, &output.shape()[..output.rank() - 1], output)?.cast(DType::I64)?;
                let valid = count(&labels.not_equal(IGNORED_LABEL as f64)?)?;
                let total = output.apply(CrossEntropy, &[&labels])?.sum_all()?;
                let mean = (total / valid.maximum(1)?.cast(output.dtype())?)?;
                let correct = Some([count(&output.argmax(-1)?.equal(&labels)?)?, valid.clone()]);
                return Ok(Terms {
                    mean,
                    count: valid,
                    correct,
                    compared: Some(Compared { output: output.clone(), labels }),
                });
            }
            Self::Mse => {
                let fitted = fit(labels, &output.shape(), output)?.cast(output.dtype())?;
                let difference = (output - &fitted)?;
                ((&difference * &difference)?, fitted, None)
            }
            Self::Bce => {
                let labels = fit(labels, &output.shape(), output)?.cast(output.dtype())?;
                let losses = (output.softplus()? - (output * &labels)?)?;
                let correct = count(&output.greater(0)?.equal(labels.greater(0.5)?)?)?;
                (losses, labels, Some(correct))
            }
            Self::Output(name) => bail!(Setting, "the loss is the model's output {name:?}, and takes no labels"),
        };
        let mean = losses.mean_all()?;
        let count = rows(labels)?;
        let correct = correct.map(|correct| correct.cast(DType::F64)? / per_row(&losses)?).transpose()?;
        let correct = correct.map(|correct| [correct, count.clone()]);
        Ok(Terms { mean, count, correct, compared: Some(Compared { output: output.clone(), labels: fitted }) })
    }
}

/// The size of the first axis.
pub(crate) fn rows(x: &Tensor) -> Result<Tensor> {
    x.cast(DType::F64)?.apply(Extent { axes: (0..x.rank().min(1)).collect() }, &[])
}

fn per_row(x: &Tensor) -> Result<Tensor> {
    x.cast(DType::F64)?.apply(Extent { axes: (1..x.rank()).collect() }, &[])
}

/// The output with one of its axes moved to the end.
pub(crate) fn classes_last(output: &Tensor, axis: usize) -> Result<Tensor> {
    let rank = output.rank();
    if axis + 1 == rank { Ok(output.clone()) } else { output.apply(Transpose::moving(rank, axis, rank), &[]) }
}

/// Whether labels can take a shape. They never broadcast: `[n]` against `[n, 1]` would pair all rows.
fn fits(labels: &[Dim], shape: &[Dim]) -> bool {
    let essential = |shape: &[Dim]| shape.iter().copied().filter(|&dim| dim != Dim::Fixed(1)).collect::<Vec<_>>();
    // A model may have joined the batch axis with the next.
    shape.contains(&Dim::Unknown) || essential(labels) == essential(shape)
}

/// The labels under the shape that the loss needs.
fn fit(labels: &Tensor, shape: &[Dim], output: &Tensor) -> Result<Tensor> {
    ensure!(
        fits(&labels.shape(), shape),
        Data,
        "the labels are {}, but the model's output, {}, needs them to be {:?}",
        labels.ty(),
        output.ty(),
        polyreme_core::ir::Shape::from(shape)
    );
    labels.reshape(shape)
}

/// The axis of the output that the labels' shape leaves over. Where several would do, it is `likely`, or else the last.
pub(crate) fn class_axis(output: &Tensor, labels: &Tensor, likely: Option<usize>) -> Result<usize> {
    let shape = output.shape();
    let last = output.axis(-1)?;
    let is_left_over = |&axis: &usize| {
        let others = [&shape[..axis], &shape[axis + 1..]].concat();
        let is_sure = !others.contains(&Dim::Unknown) || axis == likely.unwrap_or(last);
        shape[axis].fixed().is_some_and(|classes| classes > 1) && is_sure && fits(&labels.shape(), &others)
    };
    let axes = Vec::from_iter((0..shape.len()).filter(is_left_over));
    if let Some(likely) = likely.filter(|likely| axes.contains(likely)) {
        return Ok(likely);
    }

    match axes[..] {
        [] if shape[last] == Dim::Fixed(1) => Ok(last),
        [] => bail!(
            Data,
            "the labels are {}, but the model's output, {}, needs them to be {:?}\n  cross-entropy takes the classes on \
             one axis of the output, and their numbers, not one-hot rows, as labels",
            labels.ty(),
            output.ty(),
            Shape::from(&shape[..last])
        ),
        [only] => Ok(only),
        [first, second, ..] => {
            let (chosen, other) = if axes.contains(&last) { (last, first) } else { (first, second) };
            output.graph().warn(format!(
                "the labels fit the model's output, {}, with the classes on axis {other} or on axis {chosen}; axis {chosen} \
                 is taken, so pass --class-axis {other} if that is wrong",
                output.ty()
            ));
            Ok(chosen)
        }
    }
}
