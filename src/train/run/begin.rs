//! What a run does before its first step.

use polyreme_core::ensure;
use polyreme_formats::checkpoint::Progress;

use super::{Run, describe_step};
use crate::Result;
use crate::train::evaluator::Pass;
use crate::train::figures::Board;
use crate::train::identity::{self, facts};
use crate::train::metrics::Metrics;
use crate::train::save;
use crate::train::session::Session;

impl Run<'_> {
    /// Does all that can fail before the first step, and what an earlier run has left undone after its last.
    pub(super) fn begin(&mut self) -> Result<()> {
        self.rehearse_saving()?;
        self.prepare_evaluation()?;
        self.warn_of_settings()?;
        self.resume()?;
        self.open_metrics()?;

        let is_evaluation_due = self.is_evaluation_due()?;
        if let Some(pass) = &self.pass {
            let Progress { epoch, epoch_ended, .. } = self.session.progress;
            let has_evaluated_this_epoch = epoch_ended && !is_evaluation_due;
            let evaluated = if has_evaluated_this_epoch { epoch } else { epoch - 1 };
            pass.start_reading(&mut self.session.scope, evaluated)?;
        }
        self.session.start_reading()?;

        if is_evaluation_due { self.evaluate() } else { Ok(()) }
    }

    fn rehearse_saving(&mut self) -> Result<()> {
        let paths = [self.setup.saving.path.clone(), self.setup.watching.best.clone()];
        for path in paths.iter().flatten().filter(|_| self.job.rank() == 0) {
            save::rehearse(&self.setup, &self.loader, &self.session.objective, path)?;
            self.warn(save::warning(&self.setup, path))?;
        }
        Ok(())
    }

    fn prepare_evaluation(&mut self) -> Result<()> {
        let Self { job, setup, session, loader, .. } = self;
        let data = setup.eval_data.as_ref().or(loader.data.test());
        job.agree(&facts([("evaluation samples", format!("{:?}", data.map(|data| data.samples())))]))?;
        let watching = &setup.watching;
        ensure!(
            ![watching.every, watching.patience].contains(&Some(0)),
            Setting,
            "--eval-every and --patience must be at least 1"
        );
        let Some(data) = data else {
            ensure!(
                watching.every.is_none() && !watching.keeps_best(),
                Setting,
                "--eval-every, --save-best and --patience need data to evaluate on; pass --eval-data or --holdout"
            );
            return Ok(());
        };

        let explain = |error: crate::Error| error.context(format!("cannot evaluate on {data}"));
        let in_order = loader.in_order(data.like(&loader.data, &session.objective.graph).map_err(explain)?);
        self.pass = Some(Pass::new(setup.model(), &setup.loss, &in_order, &session.objective).map_err(explain)?);
        if job.ranks() > 1 {
            job.agree(&identity::of_evaluation(&in_order)?)?;
        }
        Ok(())
    }

    fn warn_of_settings(&mut self) -> Result<()> {
        let Session { objective, executor, .. } = &self.session;
        let layout = &self.setup.layout;
        self.warn([objective.warnings(layout, executor), layout.warnings(executor)].concat())
    }

    /// Takes the folder of checkpoints, and goes on from the last one there.
    fn resume(&mut self) -> Result<()> {
        let header = self.header();
        let Self { job, setup, session, .. } = self;
        let Some(checkpoints) = &setup.checkpoints else { return Ok(()) };

        let announce = &mut |event| setup.callbacks.announce(&event);
        let folder = self.folder.insert(checkpoints.take(job, announce)?);
        let Some(progress) = folder.resume(&header, &mut session.scope, &session.objective, announce)? else {
            return Ok(());
        };

        let Progress { step, epoch, .. } = progress;
        self.session.progress = progress;
        self.saved = step;
        self.last_step = describe_step(&self.setup, &self.session, self.length);
        ensure!(
            self.has_steps_left() || self.is_at_end(),
            Setting,
            "the last checkpoint is of step {step}, in epoch {epoch}, which is past the end of this run; train for longer"
        );
        Ok(())
    }

    fn open_metrics(&mut self) -> Result<()> {
        if let Some(folder) = self.setup.tensorboard.as_ref().filter(|_| self.job.rank() == 0) {
            self.board = Some(Board::open(folder, self.last_step.step)?);
        }
        let Some(path) = self.setup.metrics.as_ref().filter(|_| self.job.rank() == 0) else { return Ok(()) };
        let metrics = Metrics::open(path, self.last_step.step)?;
        let warning = metrics.claim();
        self.metrics = Some(metrics);
        self.warn(warning)
    }

    /// Whether a resumed run begins with one: at its end, where the best model and the patience depend on it, or where
    /// the metrics show that a kill has cut it off.
    fn is_evaluation_due(&self) -> Result<bool> {
        if self.is_at_end() || !self.is_evaluation_step() || self.setup.watching.keeps_best() {
            return Ok(self.is_evaluation_step());
        }
        let is_missing = self.metrics.as_ref().is_some_and(Metrics::ends_with_step);
        Ok(self.job.all_gather("the last evaluation", &is_missing)?[0])
    }
}
