//! Picks the next token.

use polyreme_core::ensure;

use crate::Result;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sampling {
    pub temperature: f64,
    pub top_p: f64,
}

impl Sampling {
    pub fn check(self) -> Result<()> {
        let Self { temperature, top_p } = self;
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            Setting,
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, Setting, "top-p must be above 0 and at most 1, not {top_p}");
        Ok(())
    }

    /// `draw` is uniform from 0 to 1.
    pub fn pick(self, logits: &[f32], draw: f64) -> Result<usize> {
        ensure!(logits.iter().all(|logit| logit.is_finite()), Diverged, "the model's logits are not finite");
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        if self.temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == largest).unwrap_or(0));
        }

        let weight = |&logit: &f32| (f64::from(logit - largest) / self.temperature).exp();
        let weights = Vec::from_iter(logits.iter().map(weight));
        let mut tokens = Vec::from_iter(0..logits.len());
        if self.top_p < 1.0 {
            tokens.sort_by(|&one, &other| weights[other].total_cmp(&weights[one]));
            let last = reaching(&tokens, &weights, self.top_p);
            tokens.truncate(last + 1);
        }
        Ok(tokens[reaching(&tokens, &weights, draw)])
    }
}

/// The position of the token with which these tokens have more than a `share` of their weight.
fn reaching(tokens: &[usize], weights: &[f64], share: f64) -> usize {
    let mut missing = share * tokens.iter().map(|&token| weights[token]).sum::<f64>();
    let reaches = |&token: &usize| {
        missing -= weights[token];
        missing < 0.0
    };
    tokens.iter().position(reaches).unwrap_or(tokens.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::Sampling;

    /// Of a thousand even draws.
    fn counts(temperature: f64, top_p: f64) -> [usize; 4] {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 4];
        for draw in 0..1000 {
            counts[Sampling { temperature, top_p }.pick(&logits, (f64::from(draw) + 0.5) / 1000.0).unwrap()] += 1;
        }
        counts
    }

    #[test]
    fn tokens_come_as_often_as_their_chances_say() {
        assert_eq!(counts(1.0, 1.0), [100, 400, 200, 300]);
        assert_eq!(counts(0.5, 1.0), [33, 534, 133, 300]);
        assert_eq!(counts(1.0, 0.6), [0, 571, 0, 429]);
        assert_eq!(counts(0.0, 1.0), [0, 1000, 0, 0]);
    }
}
