//! What a cross-entropy makes of a model's output: which axis has the classes, and whether it holds logits.

use polyreme_core::ir::Shape;
use polyreme_core::ops::{Logits, Squash};
use polyreme_core::{bail, ensure};

use crate::loss::fits;
use crate::{Batch, Dim, Loss, Result, Tensor};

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

impl Batch<'_> {
    /// The axis of the model's output that has the classes.
    pub(crate) fn class_axis(&self, output: &Tensor) -> Result<usize> {
        let Some(given) = self.given_class_axis else {
            let likely = self.likely_class_axis.get().copied();
            if self.is_for_prediction {
                // Images have their channels first.
                return Ok(likely.unwrap_or(if output.rank() > 3 { 1 } else { output.axis(-1)? }));
            }
            return class_axis(output, &self.labels()?, likely);
        };
        let axis = output.axis(given).ok().filter(|&axis| output.shape()[axis].fixed().is_some());
        ensure!(
            axis.is_some(),
            Setting,
            "the model's output, {}, cannot have its classes on axis {given}; axes count from 0, the batch",
            output.ty()
        );
        Ok(axis.unwrap_or_default())
    }

    /// The output as the loss takes it, given that it holds the probabilities which `maker` has made.
    pub(crate) fn logits(&self, output: Tensor, squash: Squash, maker: &str) -> Result<Tensor> {
        if let Squash::Softmax(Some(axis)) | Squash::LogSoftmax(Some(axis)) = squash {
            self.likely_class_axis.get_or_init(|| axis);
        }
        let warn = |what: &str| self.graph().warn(format!("the model ends in {maker}, {what}"));
        let logits = match (self.loss, squash) {
            (Loss::Mse | Loss::Output(_), _) | (_, Squash::LogSoftmax(_)) => return Ok(output),
            (Loss::Bce, _) => Logits::OfChances,
            (Loss::CrossEntropy, Squash::Sigmoid) => {
                warn("whose probabilities cross-entropy takes for logits; use --loss bce, or leave the sigmoid out");
                return Ok(output);
            }
            (Loss::CrossEntropy, _) => {
                let classes = self.class_axis(&output)?;
                if let Squash::Softmax(Some(axis)) = squash
                    && axis != classes
                {
                    warn(&format!(
                        "along axis {axis}, but has its classes on axis {classes}, so cross-entropy takes its \
                         probabilities for logits; move the softmax, or leave it out"
                    ));
                    return Ok(output);
                }
                Logits::OfClasses(classes)
            }
        };
        if !self.is_for_prediction {
            warn("and the loss takes logits, so it is taken before that");
        }
        output.apply(logits, &[])
    }
}
