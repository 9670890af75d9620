//! The gradients that a step is taken along. A program and an eager graph choose the same.

use super::reach::{Reach, reach};
use crate::graph::Weight;
use crate::{Result, Tensor};

/// A weight's gradient.
pub(super) struct Gradient {
    pub tensor: Tensor,
    /// Whether the run under way has it, unless all have.
    pub exists: Option<Tensor>,
}

/// The gradient of each weight that has one. It is taken at the newest value of the weight that the loss comes from.
pub(super) fn gradients(loss: &Tensor, weights: &[Weight]) -> Result<Vec<Option<Gradient>>> {
    let candidates = candidates(loss, weights)?;
    let sources = Vec::from_iter(candidates.iter().map(|candidate| &candidate.reading));
    let tensors = loss.gradients_where_used(&sources)?;

    let mut gradients: Vec<Option<Gradient>> = weights.iter().map(|_| None).collect();
    for (candidate, tensor) in candidates.into_iter().zip(tensors) {
        let Some(tensor) = tensor else { continue };
        let newer = Gradient { tensor, exists: candidate.is_reached };
        let chosen = &mut gradients[candidate.weight];
        *chosen = Some(match chosen.take() {
            Some(older) => newer.or(older)?,
            None => newer,
        });
    }
    Ok(gradients)
}

impl Gradient {
    /// This one in the runs that have it, and else the other.
    fn or(self, other: Self) -> Result<Self> {
        let Some(exists) = &self.exists else { return Ok(self) };
        Ok(Self {
            tensor: exists.where_cond(&self.tensor, &other.tensor)?,
            exists: other.exists.map(|other| other.maximum(exists)).transpose()?,
        })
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

/// Those of one weight come oldest first.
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
