//! How a file or folder of data is read.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use polyreme_core::error;
use polyreme_formats::images::{self, Wishes};
use polyreme_formats::table::Preparing;
use polyreme_formats::{Note, state_dict};

use crate::{Error, Result};

/// How a file or folder of data is read. What it does to the data is saved with the weights.
///
/// ```no_run
/// use polyreme::DataOptions;
///
/// let options = DataOptions::new().label("price").ignore("id").categorical("city").fill_missing(true).standardize(true);
/// let houses = options.open("houses.parquet")?.hold_out(0.1)?;
/// // Later, with the weights that have been trained on those:
/// let new = DataOptions::saved_with("houses.safetensors")?.for_prediction().open("new.csv")?;
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataOptions {
    pub(super) label: Option<String>,
    pub(super) context: Option<usize>,
    pub(super) ignored: Vec<String>,
    pub(super) categorical: Vec<String>,
    pub(super) preparing: Preparing,
    pub(super) images: Wishes,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) text: Vec<String>,
    pub(super) is_for_prediction: bool,
    pub(super) saved: Note,
}

/// The mean that is subtracted from each channel of an image, and the deviation that it is then divided by. They are of
/// pixels from 0 to 1. It parses from `imagenet`, or from such as `0.5,0.5,0.5/0.2,0.2,0.2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Normalization(images::Normalization);

impl Normalization {
    /// Each has a number for each channel, or one for all.
    pub fn new(means: &[f64], deviations: &[f64]) -> Self {
        Self(images::Normalization { means: means.to_vec(), deviations: deviations.to_vec() })
    }

    /// What most models that have been trained on ImageNet expect.
    pub fn imagenet() -> Self {
        Self::new(&[0.485, 0.456, 0.406], &[0.229, 0.224, 0.225])
    }
}

impl FromStr for Normalization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("imagenet") {
            return Ok(Self::imagenet());
        }
        let numbers =
            |list: &str| list.split(',').map(|number| number.trim().parse().ok()).collect::<Option<Vec<f64>>>();
        let both = text
            .split_once('/')
            .and_then(|(means, deviations)| Some(Self::new(&numbers(means)?, &numbers(deviations)?)));
        both.ok_or_else(|| {
            error!(Setting, "give imagenet, or the means and the deviations, as in 0.5,0.5,0.5/0.2,0.2,0.2")
        })
    }
}

/// What is done to a training image by chance, and alike to its mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Augmentation {
    /// Takes 8 to 100% of its area, as torchvision's `RandomResizedCrop` does.
    RandomResizedCrop,
    /// Mirrors half of the images, left to right.
    HorizontalFlip,
}

impl DataOptions {
    /// The label is called `label`, and text is cut into windows of 64 bytes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Those that a file of weights or a checkpoint has been trained with.
    pub fn saved_with(weights: impl AsRef<Path>) -> Result<Self> {
        state_dict::note(weights.as_ref()).map(Self::of_note)
    }

    pub(crate) fn of_note(saved: Note) -> Self {
        Self { saved, ..Self::new() }
    }

    /// These, with what has been saved with `others` if they have nothing of the kind, as weights from elsewhere have not.
    pub fn or_saved_in(self, others: Self) -> Self {
        if self.saved == Note::default() { Self { saved: others.saved, ..self } } else { self }
    }

    /// Sets the name of the label's array or column. For an `.npy` file, it is the path of the one with the labels.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Sets the bytes in a window of text, or the most tokens of a sentence, which are 512 by default.
    pub fn context(self, bytes: usize) -> Self {
        Self { context: Some(bytes), ..self }
    }

    /// Leaves out the columns or arrays whose names match a glob, such as `*_id`, in any letter case. It can be repeated,
    /// and never leaves out the label.
    pub fn ignore(mut self, glob: impl Into<String>) -> Self {
        self.ignored.push(glob.into());
        self
    }

    /// Makes a feature of 0 or 1 for each category of the columns that match a glob. It can be repeated.
    pub fn categorical(mut self, glob: impl Into<String>) -> Self {
        self.categorical.push(glob.into());
        self
    }

    /// Sets whether a gap among numbers gets its column's mean, and one among categories is a category.
    pub fn fill_missing(self, fills: bool) -> Self {
        Self { preparing: Preparing { fills, ..self.preparing }, ..self }
    }

    /// Sets whether each column of numbers gets mean 0 and variance 1.
    pub fn standardize(self, standardizes: bool) -> Self {
        Self { preparing: Preparing { standardizes, ..self.preparing }, ..self }
    }

    /// Sets what the shorter side of an image goes to, before the centre is cut out. By default it is the model's size.
    pub fn image_size(self, pixels: usize) -> Self {
        Self { images: Wishes { size: Some(pixels), ..self.images }, ..self }
    }

    /// Sets how images are normalised. By default their pixels run from 0 to 1.
    pub fn normalize(self, normalization: Normalization) -> Self {
        Self { images: Wishes { normalization: Some(normalization.0), ..self.images }, ..self }
    }

    /// Adds to what is done to images in training. The draws follow from the seed, the epoch and the sample.
    pub fn augment(mut self, augmentation: Augmentation) -> Self {
        match augmentation {
            Augmentation::RandomResizedCrop => self.images.crops = true,
            Augmentation::HorizontalFlip => self.images.flips = true,
        }
        self
    }

    /// Sets the `tokenizer.json` for [sentences](Self::text), or a folder that has one.
    pub fn tokenizer(self, path: impl Into<PathBuf>) -> Self {
        Self { tokenizer: Some(path.into()), ..self }
    }

    /// Makes `input_ids`, `attention_mask` and `token_type_ids` of a column of sentences, and leaves out the other columns.
    /// A second call names the second of each pair.
    pub fn text(mut self, column: impl Into<String>) -> Self {
        self.text.push(column.into());
        self
    }

    /// Reads no labels, and keeps each column that is no feature for [`Evaluator::predict`](crate::Evaluator::predict).
    pub fn for_prediction(self) -> Self {
        Self { is_for_prediction: true, ..self }
    }
}
