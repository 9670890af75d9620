//! The gradients that a step is taken along. A program and an eager graph choose the same.

use super::reach::{Reach, reach};
use crate::graph::Weight;
use crate::{Result, Tensor};

/// A weight's gradient.
pub(super) struct Gradient {
    pub tensor: Tensor,
    /// Whether the run under way has it, unless all have. In the others it is zero.
    pub exists: Option<Tensor>,
}

/// The gradient of each weight that has one: the sum over all its values that the loss comes from.
///
/// Whether a store has parted two of those may depend on the run, so none can be preferred.
pub(super) fn gradients(loss: &Tensor, weights: &[Weight]) -> Result<Vec<Option<Gradient>>> {
    let candidates = candidates(loss, weights)?;
    let sources = Vec::from_iter(candidates.iter().map(|candidate| &candidate.reading));
    let tensors = loss.gradients_where_used(&sources)?;

    let mut gradients: Vec<Option<Gradient>> = weights.iter().map(|_| None).collect();
    for (candidate, tensor) in candidates.into_iter().zip(tensors) {
        let Some(tensor) = tensor else { continue };
        let term = Gradient { tensor, exists: candidate.is_reached };
        let sum = &mut gradients[candidate.weight];
        *sum = Some(match sum.take() {
            Some(earlier) => earlier.plus(term)?,
            None => term,
        });
    }
    Ok(gradients)
}

impl Gradient {
    fn plus(self, other: Self) -> Result<Self> {
        let exists = self.exists.zip(other.exists).map(|(own, other)| own.maximum(other)).transpose()?;
        Ok(Self { tensor: (self.tensor + other.tensor)?, exists })
    }
}

/// A value of a weight that the loss may come from.
struct Candidate {
    /// The position of the weight.
    weight: usize,
    reading: Tensor,
    /// Whether it does so in the run under way, if that depends on the run.
    is_reached: Option<Tensor>,
}

fn candidates(loss: &Tensor, weights: &[Weight]) -> Result<Vec<Candidate>> {
    let graph = loss.graph();
    let mut all = Vec::new();
    for (weight, Weight { variable, .. }) in weights.iter().enumerate() {
        all.extend(variable.readings().into_iter().map(|reading| Candidate { weight, reading, is_reached: None }));
    }
    if !loss.is_traced() {
        return Ok(all);
    }

    let loss = loss.value_in(graph)?;
    let reaches = reach(&mut graph.open().main, loss)?;
    let mut reached = Vec::new();
    for candidate in all {
        match reaches.get(&candidate.reading.value_in(graph)?) {
            Some(Reach::Always) => reached.push(candidate),
            Some(&Reach::When(truth)) => {
                reached.push(Candidate { is_reached: graph.traced(vec![truth]).pop(), ..candidate })
            }
            None => {}
        }
    }
    Ok(reached)
}
