//! A loss with its settings, and the checks of the labels that it is to take.

use polyreme_core::ensure;
use polyreme_core::ops::{CrossEntropy, IGNORED_LABEL};
use polyreme_formats::Task;
use polyreme_formats::checkpoint::Facts;

use crate::loss::{Compared, Terms};
use crate::{Array, DType, Data, DataLoader, Dim, Field, Loss, Result, Tensor, Workers};

#[derive(Clone, Default)]
pub(super) struct Criterion {
    pub loss: Loss,
    /// Whether the user has chosen it.
    pub is_chosen: bool,
    pub class_axis: Option<isize>,
    pub shifts_labels: bool,
    /// Beside -100.
    pub ignored_label: Option<i64>,
    pub smoothing: f64,
    pub class_weights: Option<Vec<f64>>,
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
        ensure!(
            self.loss == Loss::CrossEntropy || (self.ignored_label.is_none() && !self.is_weighted()),
            Setting,
            "--ignore-label, --label-smoothing and --class-weights are settings of the cross-entropy loss; leave them out"
        );
        let smoothing = self.smoothing;
        ensure!((0.0..=1.0).contains(&smoothing), Setting, "the label smoothing is from 0 to 1, not {smoothing}");
        if let Some(weights) = &self.class_weights {
            let are_sound =
                weights.iter().all(|weight| (0.0..1e30).contains(weight)) && weights.iter().any(|&weight| weight > 0.0);
            ensure!(are_sound, Setting, "class weights are numbers from 0 up, and not all 0");
        }
        Ok(())
    }

    fn is_weighted(&self) -> bool {
        self.smoothing != 0.0 || self.class_weights.is_some()
    }

    /// With what a model has been trained for, where the user has not said.
    pub fn inherit(&mut self, task: &Task) {
        if !self.is_chosen {
            self.loss = match task.loss.as_deref() {
                Some("mse") => Loss::Mse,
                Some("bce") => Loss::Bce,
                _ => Loss::CrossEntropy,
            };
        }
        if self.loss == Loss::CrossEntropy {
            self.class_axis = self.class_axis.or(task.class_axis.map(|axis| axis as isize));
            self.ignored_label = self.ignored_label.or(task.ignored_label);
        }
    }

    /// `task`, with what is saved of the loss.
    pub fn describe(&self, task: Task, class_axis: Option<usize>) -> Task {
        let loss = match self.loss {
            Loss::Mse => Some("mse"),
            Loss::Bce => Some("bce"),
            _ => None,
        };
        Task { loss: loss.map(str::to_owned), class_axis, ignored_label: self.ignored_label, ..task }
    }

    /// Classes are on the last axis.
    pub fn terms(&self, output: &Tensor, labels: Tensor) -> Result<Terms> {
        let terms = self.loss.terms(output, &self.targets(labels)?)?;
        let Some(Compared { labels, .. }) = terms.compared.as_ref().filter(|_| self.is_weighted()) else {
            return Ok(terms);
        };

        let classes = output.size(-1)?;
        let weights = self.class_weights.clone().unwrap_or_else(|| vec![1.0; classes]);
        ensure!(
            weights.len() == classes,
            Setting,
            "the model has {classes} classes, but there are {} class weights",
            weights.len()
        );
        let weights = Tensor::from(Array::from_f64s(output.dtype(), &[classes], &weights)?);
        let counts = labels.not_equal(IGNORED_LABEL)?;
        let own = counts.where_cond(&weights.take(0, &labels.maximum(0)?)?, 0)?;

        let mut losses = ((output.apply(CrossEntropy, &[labels])? * &own)? * (1.0 - self.smoothing))?;
        if self.smoothing > 0.0 {
            let of_all = (output.log_softmax(-1)? * &weights)?.sum(&[-1])?;
            losses = (losses - counts.where_cond(&(of_all * (self.smoothing / classes as f64))?, 0)?)?;
        }
        let count = own.sum_all()?;
        let mean = (losses.sum_all()? / count.greater(0)?.where_cond(&count, 1)?)?;
        Ok(Terms { mean, count, ..terms })
    }

    /// The settings that differ from the defaults. Checkpoints hold these, so their wording must not change.
    pub fn facts(&self) -> Facts {
        let axis = self.class_axis.map(|axis| ("class axis".to_owned(), axis.to_string()));
        let shift = self.shifts_labels.then(|| ("labels".to_owned(), "shifted".to_owned()));
        let ignored = self.ignored_label.map(|label| ("ignored label".to_owned(), label.to_string()));
        let smoothing = (self.smoothing != 0.0).then(|| ("label smoothing".to_owned(), self.smoothing.to_string()));
        let weights = self.class_weights.as_ref().map(|weights| ("class weights".to_owned(), format!("{weights:?}")));
        [axis, shift, ignored, smoothing, weights].into_iter().flatten().collect()
    }

    /// What the model is to predict at each position.
    fn targets(&self, mut labels: Tensor) -> Result<Tensor> {
        if let Some(ignored) = self.ignored_label {
            let numbers = labels.cast(DType::I64)?;
            labels = numbers.not_equal(ignored)?.where_cond(&numbers, IGNORED_LABEL)?;
        }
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
        let named = data.classes();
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
                    let is_ignored = label == IGNORED_LABEL as f64 || self.ignored_label == Some(label as i64);
                    let valid = (0.0..classes as f64).contains(&label) || is_ignored;
                    let advice = if [255.0, -1.0].contains(&label) {
                        format!("; if it marks no class, pass --ignore-label {label}")
                    } else {
                        String::new()
                    };
                    ensure!(
                        valid,
                        Data,
                        "label {label} is out of range: the model has {classes} classes, counted from 0{advice}"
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
        for (at, label) in batch.arrays()[label].iter_f64().enumerate() {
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
