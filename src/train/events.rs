//! What training reports as it goes, and at its end.

use std::path::PathBuf;
use std::time::Duration;

use crate::Weights;

/// One update of the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub step: u64,
    /// The number of the run's last step, unless a generator decides that.
    pub steps: Option<u64>,
    /// Its epoch, from 1.
    pub epoch: u64,
    /// Whether it is the last of its epoch or of the run.
    pub ends_epoch: bool,
    /// The samples in its batch.
    pub samples: usize,
    /// Their tokens, if they are the rows of a [language model's data](crate::LanguageModel::data).
    pub tokens: Option<usize>,
    /// The loss before the update.
    pub loss: f64,
    /// What the loss is a mean over: the samples, or the labels that are not ignored.
    pub counted: f64,
    /// The mean loss of its epoch so far, with each step weighted by that, and the steps before a resume included.
    /// There is none if nothing has counted, or if the checkpoint does not have those steps' losses.
    pub epoch_loss: Option<f64>,
    /// The time from the trainer's clock to the end of the step.
    pub elapsed: Duration,
    /// The time that it has taken.
    pub duration: Duration,
    /// Its learning rate, for the weights that have none of their own.
    pub learning_rate: f64,
    /// The norm of all gradients together, before any clipping, if that [is measured](crate::Trainer::measure_gradient_norm).
    pub gradient_norm: Option<f64>,
}

/// How a model does on data. Each sample counts once.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss.
    pub loss: f64,
    /// The share of labels predicted right, for the two cross-entropies.
    pub accuracy: Option<f64>,
    /// Of a language model, the exponential of the loss.
    pub perplexity: Option<f64>,
    /// The mean over the classes of their F1 score, or over the outputs for `bce`. Tokens have none.
    pub f1: Option<f64>,
    /// Where each pixel has a label, the same mean of the intersection over the union.
    pub iou: Option<f64>,
    /// For the `mse` loss.
    pub mean_absolute_error: Option<f64>,
    /// The number of samples.
    pub samples: usize,
}

/// Something that has just happened in training.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A step has ended.
    Step(Step),
    /// The model has been evaluated after the latest step.
    Evaluation(Evaluation),
    /// Training goes on from this checkpoint.
    #[non_exhaustive]
    Resumed {
        /// Its file.
        path: PathBuf,
    },
    /// This checkpoint has been written. Training goes on meanwhile, so later steps may come first.
    #[non_exhaustive]
    Checkpoint {
        /// Its file.
        path: PathBuf,
    },
    /// The latest evaluation has the lowest loss so far, and the model has been saved.
    #[non_exhaustive]
    Best {
        /// Its file or folder.
        path: PathBuf,
    },
    /// A [layout](crate::Layout::auto) has been chosen.
    #[non_exhaustive]
    Layout {
        /// What asks for it on the command line.
        flags: String,
    },
    /// Something may not be as the user means it.
    Warning(String),
}

/// The evaluation with the lowest loss of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Best {
    /// The step that it has followed.
    pub step: u64,
    /// Its loss.
    pub loss: f64,
}

/// What training has come to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The last step.
    pub last_step: Step,
    /// The evaluation after it, if there was data for one.
    pub evaluation: Option<Evaluation>,
    /// If it has watched for the best model, the evaluation of that.
    pub best: Option<Best>,
    /// The trained weights. With adapters it has only those, unless they have been merged for saving. It is empty
    /// if [`Trainer::report_weights`](crate::Trainer::report_weights) says so.
    pub weights: Weights,
    /// The number of the signal that has stopped training early, on this rank or another.
    pub signal: Option<i32>,
}

pub(crate) type Observer<'a> = Box<dyn FnMut(&Event) + 'a>;
