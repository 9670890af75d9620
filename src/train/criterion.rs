//! A loss with its settings, and the checks of the labels that it is to take.

use polyreme_core::ensure;
use polyreme_core::ops::IGNORED_LABEL;
use polyreme_formats::checkpoint::Facts;

use crate::{DType, Data, DataLoader, Dim, Field, Loss, Result, Tensor, Workers};

#[derive(Clone, Default)]
pub(super) struct Criterion {
    pub loss: Loss,
    /// Whether the user has chosen it.
    pub is_chosen: bool,
    pub class_axis: Option<isize>,
    pub shifts_labels: bool,
}

impl Criterion {
    pub fn check(&self, data: &Data) -> Result<()> {
        ensure!(
            !(self.shifts_labels && data.is_packed()),
            Setting,
            "the labels of {data} are the next tokens already; leave out --shift-labels"
        );
        ensure!(
            self.loss == Loss::CrossEntropy || (self.class_axis.is_none() && !self.shifts_labels),
            Setting,
            "--class-axis and --shift-labels are settings of the cross-entropy loss; leave them out"
        );
        Ok(())
    }

    /// The settings that differ from the defaults. Checkpoints hold these, so their wording must not change.
    pub fn facts(&self) -> Facts {
        let axis = self.class_axis.map(|axis| ("class axis".to_owned(), axis.to_string()));
        let shift = self.shifts_labels.then(|| ("labels".to_owned(), "shifted".to_owned()));
        axis.into_iter().chain(shift).collect()
    }

    /// What the model is to predict at each position.
    pub fn targets(&self, labels: Tensor) -> Result<Tensor> {
        if !self.shifts_labels {
            return Ok(labels);
        }
        let mut shape = labels.shape();
        let positions = shape[shape.len() - 1].fixed().unwrap_or(0);
        ensure!(positions > 1, Data, "--shift-labels needs a label for each position, but they are {}", labels.ty());

        let following = labels.cast(DType::I64)?.narrow(-1, 1, positions - 1)?;
        shape[labels.rank() - 1] = Dim::Fixed(1);
        let ignored = Tensor::scalar(IGNORED_LABEL);
        let ignored = following.record(&[&ignored], |b, inputs| b.broadcast(inputs[1], &shape))?;
        Tensor::concat(&[&following, &ignored], -1)
    }

    /// Checks every label, so that a wrong one stops the run before its first step and not hours into it.
    pub fn check_labels(&self, data: &Data, classes: usize) -> Result<()> {
        let named = data.legend().map_or(&[][..], |legend| &legend.classes);
        ensure!(
            named.is_empty() || self.loss != Loss::Mse,
            Data,
            "the labels of {data} are words, such as {:?}, and the mse loss needs numbers",
            named[0]
        );
        data.scan(data.label()?, |label| {
            match self.loss {
                Loss::CrossEntropy => {
                    ensure!(
                        label.fract() == 0.0,
                        Data,
                        "label {label} is not the number of a class; for real numbers use the mse loss"
                    );
                    let valid = (0.0..classes as f64).contains(&label) || label == IGNORED_LABEL as f64;
                    ensure!(
                        valid,
                        Data,
                        "label {label} is out of range: the model has {classes} classes, counted from 0"
                    );
                }
                Loss::Bce => {
                    ensure!(
                        (0.0..=1.0).contains(&label),
                        Data,
                        "label {label} is out of range: the bce loss takes 0 to 1"
                    )
                }
                _ => ensure!(label.is_finite(), Data, "label {label} is not finite; remove the sample"),
            }
            Ok(())
        })
    }

    /// A warning if the labels are tokens of the input, and the model is to predict other than the next one.
    /// `inputs` are the fields that the model reads.
    pub fn misplaced_labels(&self, loader: &DataLoader, inputs: &[usize]) -> Result<Option<String>> {
        let data = &loader.data;
        if self.loss != Loss::CrossEntropy || data.samples().is_none() || data.is_packed() {
            return Ok(None);
        }
        let labels = &data.fields()[data.label()?];
        for &input in inputs {
            let Field { name, dtype, shape, .. } = &data.fields()[input];
            let are_tokens =
                !dtype.is_float() && *shape == labels.shape && matches!(shape[..], [positions] if positions > 1);
            if !are_tokens || !labels_repeat(loader, input, usize::from(self.shifts_labels))? {
                continue;
            }
            return Ok(Some(if self.shifts_labels {
                format!(
                    "the labels are already the next tokens of {name:?}, so the model learns to skip one; leave out \
                     --shift-labels"
                )
            } else {
                format!(
                    "the labels are a copy of {name:?}, so the model learns to repeat its input; to predict each next \
                     token, pass --shift-labels"
                )
            }));
        }
        Ok(None)
    }
}

/// Whether each label that counts is the token of a field that comes `ahead` positions later.
fn labels_repeat(loader: &DataLoader, input: usize, ahead: usize) -> Result<bool> {
    let label = loader.data.label()?;
    let positions = loader.data.fields()[label].shape[0];
    let mut first = None;
    let mut vary = false;
    for batch in &mut loader.in_order(loader.data.clone()).workers(Workers::Threads(0)) {
        let batch = batch?;
        let tokens = batch.arrays()[input].to_f64s();
        for (at, label) in batch.arrays()[label].numbers().enumerate() {
            if label == IGNORED_LABEL as f64 || at % positions + ahead >= positions {
                continue;
            }
            if tokens[at + ahead] != label {
                return Ok(false);
            }
            vary |= *first.get_or_insert(label) != label;
        }
    }
    Ok(vary)
}
