//! What a run does after its last step.

use std::collections::HashSet;

use polyreme_distributed::Holdings;

use super::{Run, agreed_signal};
use crate::train::objective::Objective;
use crate::train::save::{self, save};
use crate::train::session::Session;
use crate::train::{Best, Length, Report};
use crate::weights::check_finite;
use crate::{Result, Weights};

impl Run<'_> {
    /// Writes the last checkpoint, saves the weights unless a signal has cut training short, and reports.
    pub fn finish(mut self) -> Result<Report> {
        if let Some(listener) = &self.listener {
            listener.note_under_way();
        }
        if self.signal.is_none() && self.has_steps_left() {
            self.end_early()?;
        }
        self.begin_checkpoint()?;
        self.end_checkpoint()?;

        let is_whole = self.is_at_end();
        let note = self.note();
        let frozen = self.session.objective.frozen();
        let best = self.session.progress.best.map(|best| Best { step: best.step, loss: best.loss });
        let path = self.setup.saving.path.as_deref();
        let (scope, objective) = self.session.into_weights(save::merges(&self.setup, path)?);
        let holdings = Holdings::new(self.job, &scope.places, |_| true)?;
        check_learnt(&holdings, &frozen)?;
        if is_whole {
            save(&self.setup, &self.loader, &objective, self.job, &holdings, note.clone(), path)?;
        }

        let mut weights = if self.setup.reports_weights { gather(&holdings, &objective)? } else { Weights::default() };
        weights.note = note;
        Ok(Report { last_step: self.last_step, evaluation: self.evaluation, best, weights, signal: self.signal })
    }

    /// Makes the step just taken the last.
    fn end_early(&mut self) -> Result<()> {
        self.length = Length::Steps(self.last_step.step);
        if self.evaluation.is_none() {
            self.evaluate()?;
        }
        // One may have come while the caller had the run in its hands.
        if self.signal.is_none() {
            self.signal = agreed_signal(self.job, self.listener.as_deref())?;
        }
        Ok(())
    }

    /// The weights as they are now, on every rank.
    pub fn weights(&self) -> Result<Weights> {
        let Session { objective, scope, .. } = &self.session;
        let saved = objective.saved_variables(false);
        let holdings = Holdings::new(self.job, &scope.places, |name| saved.contains(name))?;
        let mut weights = gather(&holdings, objective)?;
        weights.note = self.note();
        Ok(weights)
    }
}

/// Each rank checks its own pieces.
fn check_learnt(holdings: &Holdings, frozen: &HashSet<String>) -> Result<()> {
    for (name, _) in holdings.types().filter(|(name, _)| !frozen.contains(*name)) {
        for piece in holdings.pieces(name)? {
            if let Some(array) = holdings.bring(name, piece, piece.rank)? {
                check_finite(name, &array)?;
            }
        }
    }
    Ok(())
}

fn gather(holdings: &Holdings, objective: &Objective) -> Result<Weights> {
    holdings.types().map(|(name, _)| objective.as_weight(name, holdings.everywhere(name)?)).collect()
}
