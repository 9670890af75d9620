//! The evaluations of a run, and what follows from them: the best model, and an early end.

use polyreme_distributed::Holdings;
use polyreme_formats::checkpoint::Best;
use polyreme_profiler::{Category, Track};

use super::{Run, agreed_signal, vote};
use crate::Result;
use crate::train::save::{self, save};
use crate::train::session::Session;
use crate::train::{Evaluation, Event, Length};

impl Run<'_> {
    /// Whether an evaluation follows the last step.
    pub(super) fn is_evaluation_step(&self) -> bool {
        let step = self.last_step.step;
        match self.setup.watching.every {
            Some(every) => step > 0 && (step.is_multiple_of(every) || self.is_at_end()),
            None => self.last_step.ends_epoch,
        }
    }

    /// A signal cuts it short, so that there is time to save.
    pub(super) fn evaluate(&mut self) -> Result<()> {
        let Some(pass) = &self.pass else { return Ok(()) };
        let Session { executor, scope, .. } = &mut self.session;
        let goes_on = || {
            self.signal = agreed_signal(self.job, self.listener.as_deref())?;
            Ok(self.signal.is_none())
        };

        let step = self.last_step.step;
        let outcome =
            Track::time(self.track.as_ref(), Category::Host, "evaluate", || pass.run(executor, scope, goes_on));
        self.evaluation = outcome.map_err(|error| error.context(format!("the evaluation after step {step} failed")))?;
        let Some(evaluation) = self.evaluation else { return Ok(()) };

        self.warn(self.session.executor.take_warnings())?;
        self.announce(Event::Evaluation(evaluation))?;
        if self.setup.watching.keeps_best() {
            self.compare_with_best(evaluation.loss)?;
        }
        self.stop_if_done(&evaluation)
    }

    fn compare_with_best(&mut self, loss: f64) -> Result<()> {
        let step = self.last_step.step;
        // All ranks must decide alike, whatever their processors round.
        let loss = self.job.all_gather("the evaluation's loss", &loss)?[0];
        let best = match self.session.progress.best {
            // A resumed run has made this evaluation before.
            Some(best) if best.last_step == step => best,
            Some(best) if best.loss <= loss => Best { since: best.since + 1, last_step: step, ..best },
            _ => Best { step, loss, since: 0, last_step: step },
        };
        self.session.progress.best = Some(best);
        if self.setup.watching.patience.is_some_and(|patience| best.since >= patience) {
            self.length = Length::Steps(step);
        }

        let Some(path) = self.setup.watching.best.clone().filter(|_| best.step == step) else { return Ok(()) };
        Track::time(self.track.as_ref(), Category::Host, "save the best model", || {
            let Session { objective, scope, .. } = &self.session;
            let saved = objective.saved_variables(save::merges(&self.setup, Some(&path))?);
            let holdings = Holdings::new(self.job, &scope.places, |name| saved.contains(name))?;
            save(&self.setup, &self.loader, objective, self.job, &holdings, self.note(), Some(&path))
        })?;
        self.announce(Event::Best { path })
    }

    fn stop_if_done(&mut self, evaluation: &Evaluation) -> Result<()> {
        if let Some(is_done) = &mut self.setup.callbacks.stop_when
            && vote(self.job, is_done(evaluation).into())? != 0
        {
            self.length = Length::Steps(self.last_step.step);
        }
        Ok(())
    }
}
