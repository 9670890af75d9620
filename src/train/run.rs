//! The training loop, with what comes before and after it.

use std::cmp::Ordering;

use polyreme_core::ensure;
use polyreme_core::ops::Reduction;
use polyreme_distributed::Job;
use polyreme_formats::Note;
use polyreme_formats::checkpoint::{Facts, Progress};
use polyreme_profiler::{Category, Track};
use signal_hook::consts::SIGTERM;

use super::evaluator::Pass;
use super::identity::facts;
use super::metrics::Metrics;
use super::save::save;
use super::session::Session;
use super::signals::Listener;

use super::{Evaluation, Event, Length, Report, Step, Trainer};
use crate::{Array, DataLoader, Result};

pub(super) fn fit(trainer: Trainer, loader: DataLoader, length: Length, job: &'static Job) -> Result<Report> {
    let listener = trainer.listens().then(Listener::start).transpose()?;
    let loader = trainer.prepare(loader)?;
    job.agree(&plan(&trainer))?;
    let (trace, listener) = (trainer.trace.clone(), listener.as_ref());
    let train = || {
        let session = Session::new(&trainer, &trainer.layout, &loader, length)?;
        let track = session.executor.track().cloned();
        let mut run =
            Run { job, trainer, session, loader, length, listener, track, evaluation: None, metrics: None, saved: 0 };
        run.begin()?;
        run.train()
    };
    let report = match trace {
        Some(trace) => trace.record_in(job, train, |report: &Report| report.signal == Some(SIGTERM))?,
        None => train()?,
    };
    // A rank that left now would no longer listen, and a signal that killed it would end rank 0 in its writing.
    job.barrier("the end of training").map(|()| report)
}

/// What the ranks do together beside their steps.
fn plan(trainer: &Trainer) -> Facts {
    let checkpoints = trainer.checkpoints.as_ref();
    facts([
        ("checkpoints", checkpoints.is_some().to_string()),
        (
            "steps between checkpoints",
            checkpoints.and_then(|own| own.every).map_or("none".to_owned(), |steps| steps.to_string()),
        ),
        ("resume", checkpoints.is_some_and(|own| own.resume).to_string()),
        ("early stopping", trainer.stop_when.is_some().to_string()),
        ("trace", trainer.trace.is_some().to_string()),
        ("stop on signals", trainer.listens().to_string()),
    ])
}

struct Run<'a, 'l> {
    job: &'static Job,
    trainer: Trainer<'a>,
    session: Session,
    loader: DataLoader,
    length: Length,
    listener: Option<&'l Listener>,
    track: Option<Track>,
    evaluation: Option<Pass>,
    metrics: Option<Metrics>,
    /// The step of the last checkpoint.
    saved: u64,
}

/// The signal that any rank has had, or 0.
fn agreed_signal(job: &Job, listener: Option<&Listener>) -> Result<i32> {
    listener.map_or(Ok(0), |listener| vote(job, listener.received()))
}

/// The largest of the ranks' reasons to stop.
fn vote(job: &Job, own: i32) -> Result<i32> {
    if job.ranks() == 1 {
        return Ok(own);
    }
    Ok(job.all_reduce("the vote on stopping", Reduction::Max, &Array::scalar(own))?.item()? as i32)
}

impl Run<'_, '_> {
    /// Does all that can fail before the first step.
    fn begin(&mut self) -> Result<()> {
        let Self { job, trainer, session, loader, .. } = self;
        let weights = session.objective.blank_weights()?;
        trainer
            .save
            .iter()
            .filter(|_| job.rank() == 0)
            .try_for_each(|path| save(trainer, loader, &weights, path, true))?;
        let data = trainer.eval_data.as_ref().or(loader.data.test());
        job.agree(&facts([("evaluation samples", format!("{:?}", data.map(|data| data.samples())))]))?;
        if let Some(data) = data {
            let pass = data
                .like(&loader.data, &session.objective.graph)
                .and_then(|data| Pass::new(&*trainer.model, &trainer.loss, &loader.in_order(data), &session.objective));
            self.evaluation = Some(pass.map_err(|error| error.context(format!("cannot evaluate on {data}")))?);
        }
        let warnings = [
            session.objective.warnings(&trainer.layout, &session.executor),
            trainer.layout.warnings(&session.executor),
        ]
        .concat();
        warnings.into_iter().for_each(|warning| (trainer.observer)(&Event::Warning(warning)));
        if let Some(checkpoints) = &trainer.checkpoints {
            let resumed = checkpoints.open(
                job,
                &session.header(),
                &mut session.scope,
                &session.objective.frozen(),
                &mut |event| (trainer.observer)(&event),
            )?;
            session.progress = resumed.unwrap_or(session.progress);
        }
        let Progress { step, epoch, epoch_ended, .. } = session.progress;
        self.saved = step;
        ensure!(
            self.standing().is_le(),
            Setting,
            "the last checkpoint is of step {step}, in epoch {epoch}, which is past the end of this run; train for longer"
        );
        self.metrics = self
            .trainer
            .metrics
            .as_deref()
            .filter(|_| self.job.rank() == 0)
            .map(|path| Metrics::open(path, step))
            .transpose()?;
        let evaluated = epoch - 1 + u64::from(epoch_ended && self.standing().is_lt());
        self.evaluation.iter().try_for_each(|pass| pass.start_reading(&mut self.session.scope, evaluated))?;
        self.session.start_reading()
    }

    /// Whether training is before its end, at it, or past it.
    fn standing(&self) -> Ordering {
        let Progress { step, epoch, epoch_ended, .. } = self.session.progress;
        match self.length {
            Length::Steps(steps) => step.cmp(&steps),
            Length::Epochs(epochs) => (epoch, epoch_ended).cmp(&(epochs, true)),
        }
    }

    fn last_step(&self) -> Step {
        let Progress { step, epoch, epoch_ended, samples, loss, .. } = self.session.progress;
        let ends_epoch = epoch_ended || self.standing().is_eq();
        Step {
            step,
            steps: self.session.steps,
            epoch,
            ends_epoch,
            samples,
            loss,
            elapsed: self.trainer.clock.elapsed(),
        }
    }

    fn announce(&mut self, event: Event) -> Result<()> {
        (self.trainer.observer)(&event);
        self.metrics.iter_mut().try_for_each(|metrics| metrics.write(&event))
    }

    fn train(mut self) -> Result<Report> {
        let (mut last_step, mut evaluation, mut signal) = (self.last_step(), None, 0);
        if self.standing().is_eq() {
            evaluation = self.evaluate(&mut signal)?;
        }
        let track = self.track.clone();
        let (track, counter) =
            (track.as_ref(), track.as_ref().map(|track| track.counter("loss")).filter(|_| self.job.rank() == 0));
        while signal == 0 && self.standing().is_lt() {
            track.iter().for_each(|track| track.begin_step(Some(last_step.step + 1)));
            self.session.step()?;
            signal = Track::time(track.filter(|_| self.job.ranks() > 1), Category::Comm, "wait for peers", || {
                agreed_signal(self.job, self.listener)
            })?;
            last_step = self.last_step();
            self.session
                .executor
                .take_warnings()
                .into_iter()
                .try_for_each(|warning| self.announce(Event::Warning(warning)))?;
            self.announce(Event::Step(last_step))?;
            track.zip(counter).into_iter().for_each(|(track, counter)| track.count(counter, last_step.loss));
            track.iter().for_each(|track| track.end_step(true));
            let every = self.trainer.checkpoints.as_ref().and_then(|checkpoints| checkpoints.every);
            if self.standing().is_eq() || every.is_some_and(|every| last_step.step.is_multiple_of(every)) {
                self.checkpoint()?;
            }
            evaluation = if last_step.ends_epoch && signal == 0 { self.evaluate(&mut signal)? } else { None };
            if let Some((is_done, evaluation)) = self.trainer.stop_when.as_mut().zip(evaluation)
                && vote(self.job, is_done(&evaluation).into())? != 0
            {
                self.length = Length::Steps(last_step.step);
            }
        }
        self.checkpoint()?;
        let (note, is_whole) = (self.note(), self.standing().is_eq());
        let mut weights = self.session.into_weights()?;
        weights.note = note;
        weights.check_finite()?;
        let path = self.trainer.save.as_ref().filter(|_| self.job.rank() == 0 && is_whole);
        path.iter()
            .try_for_each(|path| self.job.excused(|| save(&self.trainer, &self.loader, &weights, path, false)))?;
        Ok(Report { last_step, evaluation, weights, signal: (signal != 0).then_some(signal) })
    }

    fn note(&self) -> Note {
        self.loader.data.note(&self.session.objective.graph)
    }

    /// A signal cuts it short, so that there is time to save.
    fn evaluate(&mut self, signal: &mut i32) -> Result<Option<Evaluation>> {
        let (Some(pass), Session { executor, scope, progress, .. }) = (&self.evaluation, &mut self.session) else {
            return Ok(None);
        };
        let goes_on = || agreed_signal(self.job, self.listener).map(|agreed| *signal = agreed).map(|()| *signal == 0);
        let evaluation =
            Track::time(self.track.as_ref(), Category::Host, "evaluate", || pass.run(executor, scope, goes_on));
        let evaluation =
            evaluation.map_err(|error| error.context(format!("the evaluation after step {} failed", progress.step)))?;
        evaluation.into_iter().try_for_each(|evaluation| self.announce(Event::Evaluation(evaluation)))?;
        Ok(evaluation)
    }

    fn checkpoint(&mut self) -> Result<()> {
        let Some(checkpoints) = self.trainer.checkpoints.as_ref().filter(|_| self.saved != self.session.progress.step)
        else {
            return Ok(());
        };
        let path = Track::time(self.track.as_ref(), Category::Host, "checkpoint", || {
            checkpoints.write(&self.session, &self.note())
        })?;
        self.saved = self.session.progress.step;
        self.announce(Event::Checkpoint { path })
    }
}
