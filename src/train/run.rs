//! The training loop, with what comes before and after it.

mod begin;
mod watch;

use std::cmp::Ordering;

use polyreme_core::ops::Reduction;
use polyreme_distributed::{Holdings, Job};
use polyreme_formats::Note;
use polyreme_formats::checkpoint::{Facts, Header, Mean, Progress};
use polyreme_profiler::{Category, LabelId, Track};
use signal_hook::consts::SIGTERM;

use super::checkpoints::{Folder, Writing};
use super::evaluator::Pass;
use super::figures::Board;
use super::identity::{self, facts};
use super::metrics::Metrics;
use super::save::{self, save};
use super::session::Session;
use super::signals::Listener;
use super::{Evaluation, Event, Length, Report, Step, Trainer};
use crate::weights::check_finite;
use crate::{Array, DataLoader, ErrorKind, Result, Weights};

pub(super) fn fit(mut trainer: Trainer, loader: DataLoader, length: Length, job: &'static Job) -> Result<Report> {
    let listener = trainer.listens().then(Listener::start).transpose()?;
    let loader = trainer.prepare(loader)?;
    job.agree(&plan(&trainer)?)?;

    if trainer.layout.is_auto() {
        trainer.layout = trainer.chosen_layout(&loader)?;
        (trainer.observer)(&Event::Layout { flags: trainer.layout.flags() });
    }

    let trace = trainer.trace.clone();
    let train = || Run::new(job, trainer, loader, length, listener.as_ref())?.train();
    let report = match trace {
        Some(trace) => trace.record_in(job, train, |report: &Report| report.signal == Some(SIGTERM))?,
        None => train()?,
    };

    // A rank that left now would no longer listen, and a signal that killed it would end rank 0 in its writing.
    job.barrier("the end of training")?;
    Ok(report)
}

/// What the ranks do together beside their steps.
fn plan(trainer: &Trainer) -> Result<Facts> {
    let checkpoints = trainer.checkpoints.as_ref();
    let every = checkpoints.and_then(|own| own.every);
    let plan = facts([
        ("checkpoints", checkpoints.is_some().to_string()),
        ("steps between checkpoints", every.map_or("none".to_owned(), |steps| steps.to_string())),
        ("resume", checkpoints.is_some_and(|own| own.resume).to_string()),
        ("early stopping", trainer.stop_when.is_some().to_string()),
        ("trace", trainer.trace.is_some().to_string()),
        ("stop on signals", trainer.listens().to_string()),
        ("choice of the layout", trainer.layout.is_auto().to_string()),
        ("weights in the report", trainer.reports_weights.to_string()),
        ("merging", save::merges(trainer, trainer.saving.path.as_deref())?.to_string()),
        ("steps between evaluations", format!("{:?}", trainer.watching.every)),
        ("patience", format!("{:?}", trainer.watching.patience)),
        ("the best model", trainer.watching.best.is_some().to_string()),
        ("merging of the best model", save::merges(trainer, trainer.watching.best.as_deref())?.to_string()),
    ]);
    Ok([plan, identity::of_layout(&trainer.layout)].concat())
}

struct Run<'a, 'l> {
    job: &'static Job,
    trainer: Trainer<'a>,
    session: Session,
    loader: DataLoader,
    length: Length,
    listener: Option<&'l Listener>,
    track: Option<Track>,
    /// The trace's counter of the loss, on rank 0.
    counter: Option<LabelId>,
    pass: Option<Pass>,
    metrics: Option<Metrics>,
    board: Option<Board>,
    /// The checkpoint that is being written. It ends before the folder is let go.
    writing: Option<Writing>,
    folder: Option<Folder>,
    /// The step of the last checkpoint.
    saved: u64,
    last_step: Step,
    /// The evaluation after the last step.
    evaluation: Option<Evaluation>,
    /// The signal that the ranks have agreed to stop for.
    signal: Option<i32>,
}

/// The signal that any rank has had.
fn agreed_signal(job: &Job, listener: Option<&Listener>) -> Result<Option<i32>> {
    let Some(listener) = listener else { return Ok(None) };
    let signal = vote(job, listener.received())?;
    listener.note_under_way();
    Ok((signal != 0).then_some(signal))
}

/// The largest of the ranks' reasons to stop.
fn vote(job: &Job, own: i32) -> Result<i32> {
    if job.ranks() == 1 {
        return Ok(own);
    }
    Ok(job.all_reduce("the vote on stopping", Reduction::Max, &Array::scalar(own))?.item()? as i32)
}

impl<'a, 'l> Run<'a, 'l> {
    fn new(
        job: &'static Job,
        trainer: Trainer<'a>,
        loader: DataLoader,
        length: Length,
        listener: Option<&'l Listener>,
    ) -> Result<Self> {
        let session = Session::new(&trainer, &trainer.layout, &loader, length)?;
        let track = session.executor.track().cloned();
        Ok(Self {
            counter: track.as_ref().filter(|_| job.rank() == 0).map(|track| track.counter("loss")),
            track,
            last_step: describe_step(&trainer, &session, length),
            job,
            trainer,
            session,
            loader,
            length,
            listener,
            pass: None,
            metrics: None,
            board: None,
            writing: None,
            folder: None,
            saved: 0,
            evaluation: None,
            signal: None,
        })
    }

    fn train(mut self) -> Result<Report> {
        self.begin()?;

        if let Err(error) = self.take_steps() {
            // All ranks have this error at once, so they can still commit what came before it.
            if error.kind() == ErrorKind::Diverged {
                self.end_checkpoint()?;
            }
            return Err(error);
        }

        self.begin_checkpoint()?;
        self.end_checkpoint()?;
        self.finish()
    }

    fn take_steps(&mut self) -> Result<()> {
        while self.signal.is_none() && self.standing().is_lt() {
            self.step()?;
            if let Some(path) = self.writing.as_mut().map(Writing::poll).transpose()?.flatten() {
                self.announce(Event::Checkpoint { path })?;
            }
            if self.is_checkpoint_due() {
                self.begin_checkpoint()?;
            }
            if self.standing().is_eq() {
                self.end_checkpoint()?;
            }
            if self.is_evaluation_step() && self.signal.is_none() {
                self.evaluate()?;
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        if let Some(track) = &self.track {
            track.begin_step(Some(self.last_step.step + 1));
        }

        self.session.step()?;
        let waiting = self.track.as_ref().filter(|_| self.job.ranks() > 1);
        self.signal =
            Track::time(waiting, Category::Comm, "wait for peers", || agreed_signal(self.job, self.listener))?;
        self.last_step = describe_step(&self.trainer, &self.session, self.length);
        self.evaluation = None;

        self.warn(self.session.executor.take_warnings())?;
        self.announce(Event::Step(self.last_step))?;

        if let Some(track) = &self.track {
            if let Some(counter) = self.counter {
                track.count(counter, self.last_step.loss);
            }
            track.end_step(true);
        }
        Ok(())
    }

    fn is_checkpoint_due(&self) -> bool {
        let every = self.trainer.checkpoints.as_ref().and_then(|checkpoints| checkpoints.every);
        self.standing().is_eq() || every.is_some_and(|every| self.last_step.step.is_multiple_of(every))
    }

    /// Begins one, unless the last step has one.
    fn begin_checkpoint(&mut self) -> Result<()> {
        if self.saved == self.last_step.step {
            return Ok(());
        }
        self.end_checkpoint()?;
        let Some(folder) = &self.folder else { return Ok(()) };

        let writing = Track::time(self.track.as_ref(), Category::Host, "checkpoint", || {
            if let Some(metrics) = &self.metrics {
                self.job.excused(|| metrics.sync())?;
            }
            folder.write(&self.session, self.header(), self.note())
        })?;
        self.writing = Some(writing);
        self.saved = self.last_step.step;
        Ok(())
    }

    /// Waits for the one that is being written.
    fn end_checkpoint(&mut self) -> Result<()> {
        let Some(writing) = self.writing.take() else { return Ok(()) };
        match Track::time(self.track.as_ref(), Category::Host, "wait for the checkpoint", || writing.finish())? {
            Some(path) => self.announce(Event::Checkpoint { path }),
            None => Ok(()),
        }
    }

    /// Saves the weights if training has run its length, and gathers them for the report.
    fn finish(self) -> Result<Report> {
        if let Some(listener) = self.listener {
            listener.note_under_way();
        }

        let is_whole = self.standing().is_eq();
        let note = self.note();
        let frozen = self.session.objective.frozen();
        let best = self.session.progress.best.map(|best| (best.step, best.loss));
        let path = self.trainer.saving.path.as_deref();
        let (scope, objective) = self.session.into_weights(save::merges(&self.trainer, path)?);
        let holdings = Holdings::new(self.job, &scope.places, |_| true)?;
        for (name, _) in holdings.types().filter(|(name, _)| !frozen.contains(*name)) {
            for piece in holdings.pieces(name)? {
                holdings.bring(name, piece, piece.rank)?.iter().try_for_each(|array| check_finite(name, array))?;
            }
        }
        if is_whole {
            save(&self.trainer, &self.loader, &objective, self.job, &holdings, note.clone(), path)?;
        }

        let reported = holdings.types().filter(|_| self.trainer.reports_weights);
        let mut weights: Weights =
            reported.map(|(name, _)| objective.as_weight(name, holdings.everywhere(name)?)).collect::<Result<_>>()?;
        weights.note = note;
        Ok(Report { last_step: self.last_step, evaluation: self.evaluation, best, weights, signal: self.signal })
    }

    fn standing(&self) -> Ordering {
        standing(&self.session.progress, self.length)
    }

    fn header(&self) -> Header {
        let mut header = self.session.header();
        header.settings.extend(identity::of_layout(&self.trainer.layout));
        header
    }

    fn note(&self) -> Note {
        let objective = &self.session.objective;
        let note = self.loader.data.note(&objective.graph);
        Note { task: self.trainer.loss.describe(note.task.clone(), objective.class_axis), ..note }
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) -> Result<()> {
        warnings.into_iter().try_for_each(|warning| self.announce(Event::Warning(warning)))
    }

    fn announce(&mut self, event: Event) -> Result<()> {
        (self.trainer.observer)(&event);
        if let Some(metrics) = &mut self.metrics {
            metrics.write(&event)?;
        }
        if let Some(board) = &mut self.board {
            board.write(&event)?;
        }
        Ok(())
    }
}

/// Whether training is before its end, at it, or past it.
fn standing(progress: &Progress, length: Length) -> Ordering {
    match length {
        Length::Steps(steps) => progress.step.cmp(&steps),
        Length::Epochs(epochs) => (progress.epoch, progress.epoch_ended).cmp(&(epochs, true)),
    }
}

/// The step that a session has just taken.
fn describe_step(trainer: &Trainer, session: &Session, length: Length) -> Step {
    let Progress { step, epoch, epoch_ended, samples, tokens, loss, counted, epoch_loss, rate, .. } = session.progress;
    let ends_epoch = epoch_ended || standing(&session.progress, length).is_eq();
    let epoch_loss = epoch_loss.and_then(Mean::value);
    Step {
        step,
        steps: session.steps,
        epoch,
        ends_epoch,
        samples,
        tokens,
        loss,
        counted,
        epoch_loss,
        elapsed: trainer.clock.elapsed(),
        duration: session.duration,
        rate,
        gradient_norm: session.gradient_norm,
    }
}
