//! F1, IoU and the mean absolute error. The host sums them in the order of the samples, so the layout cannot change them.

use polyreme_core::ops::IGNORED_LABEL;

use super::objective::Objective;
use crate::loss::Compared;
use crate::model::BATCH;
use crate::{Array, DType, Dim, Loss, Result, Tensor};

/// So many classes at each position are tokens, for which these scores mean little.
const VOCABULARY: usize = 256;

#[derive(Clone, Copy)]
enum Kind {
    /// One of so many classes at each position.
    Classes(usize),
    /// So many outputs that are each true or false, and have a `run` of positions side by side.
    Truths {
        outputs: usize,
        run: usize,
    },
    Numbers,
}

/// What an evaluation fetches for them.
pub(super) struct Scored {
    kind: Kind,
    /// Whether the labels are of pixels or voxels.
    is_spatial: bool,
    /// The predictions, and the labels.
    pub tensors: [Tensor; 2],
}

/// How often a class is predicted, is the label, and is both.
#[derive(Clone, Copy, Default)]
struct Counts {
    predicted: u64,
    labelled: u64,
    both: u64,
}

pub(super) struct Tally<'a> {
    scored: &'a Scored,
    classes: Vec<Counts>,
    absolute_errors: f64,
    numbers: u64,
}

#[derive(Default)]
pub(super) struct Scores {
    pub f1: Option<f64>,
    pub iou: Option<f64>,
    pub mean_absolute_error: Option<f64>,
}

impl Scored {
    /// Unless none applies.
    pub fn record(objective: &Objective, loss: &Loss) -> Result<Option<Self>> {
        let Some(Compared { output, labels }) = &objective.terms.compared else { return Ok(None) };
        let shape = labels.shape();
        let sizes: Option<Vec<usize>> = shape.iter().skip(1).map(|dim| Dim::fixed(*dim)).collect();
        let Some(sizes) = sizes.filter(|_| shape.first() == Some(&BATCH) && !objective.is_of_language) else {
            return Ok(None);
        };

        let _section = objective.graph.section("loss");
        let (kind, tensors) = match loss {
            Loss::CrossEntropy if !sizes.is_empty() && output.size(-1)? >= VOCABULARY => return Ok(None),
            Loss::CrossEntropy => (Kind::Classes(output.size(-1)?), [output.argmax(-1)?, labels.clone()]),
            Loss::Bce => {
                // Without an axis of outputs, an image has two.
                let outputs = if sizes.len() == 2 { 1 } else { sizes.first().copied().unwrap_or(1) };
                let run = sizes.iter().product::<usize>() / outputs.max(1);
                (
                    Kind::Truths { outputs, run },
                    [output.greater(0)?.cast(DType::U8)?, labels.greater(0.5)?.cast(DType::U8)?],
                )
            }
            _ => (Kind::Numbers, [output.clone(), labels.clone()]),
        };
        Ok(Some(Self { kind, is_spatial: sizes.len() >= 2, tensors }))
    }

    pub fn tally(&self) -> Tally<'_> {
        let classes = match self.kind {
            Kind::Classes(classes) | Kind::Truths { outputs: classes, .. } => classes,
            Kind::Numbers => 0,
        };
        Tally { scored: self, classes: vec![Counts::default(); classes], absolute_errors: 0.0, numbers: 0 }
    }
}

impl Tally<'_> {
    pub fn add(&mut self, predictions: &Array, labels: &Array) {
        for (at, (predicted, label)) in predictions.iter_f64().zip(labels.iter_f64()).enumerate() {
            match self.scored.kind {
                Kind::Classes(_) if label == IGNORED_LABEL as f64 => {}
                Kind::Classes(_) => {
                    self.classes[predicted as usize].predicted += 1;
                    self.classes[label as usize].labelled += 1;
                    self.classes[label as usize].both += u64::from(predicted == label);
                }
                Kind::Truths { outputs, run } => {
                    let counts = &mut self.classes[at / run % outputs];
                    counts.predicted += predicted as u64;
                    counts.labelled += label as u64;
                    counts.both += (predicted * label) as u64;
                }
                Kind::Numbers => {
                    self.absolute_errors += (predicted - label).abs();
                    self.numbers += 1;
                }
            }
        }
    }

    /// The means are scikit-learn's `macro`: over the classes that are predicted or labelled, or over all outputs.
    pub fn scores(mut self) -> Scores {
        match self.scored.kind {
            Kind::Numbers => {
                return Scores {
                    mean_absolute_error: Some(self.absolute_errors / self.numbers as f64),
                    ..Scores::default()
                };
            }
            Kind::Classes(_) => self.classes.retain(|counts| counts.predicted + counts.labelled > 0),
            Kind::Truths { .. } => {}
        }
        let mean = |ratio: fn(&Counts) -> [u64; 2]| {
            let ratios = self.classes.iter().map(ratio).map(|[part, whole]| part as f64 / whole.max(1) as f64);
            ratios.sum::<f64>() / self.classes.len() as f64
        };
        let f1 = mean(|counts| [2 * counts.both, counts.predicted + counts.labelled]);
        let iou = mean(|counts| [counts.both, counts.predicted + counts.labelled - counts.both]);
        Scores { f1: Some(f1), iou: self.scored.is_spatial.then_some(iou), mean_absolute_error: None }
    }
}
