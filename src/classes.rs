//! What a cross-entropy makes of a model's output: which axis has the classes, and whether it holds logits.

use polyreme_core::ensure;
use polyreme_core::ops::{Logits, Squash};

use crate::loss::class_axis;
use crate::{Batch, Loss, Result, Tensor};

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
