//! The state of a training run, and what it does in and between its steps.

mod begin;
mod finish;
mod watch;

use std::cmp::Ordering;
use std::rc::Rc;

use polyreme_core::ops::Reduction;
use polyreme_distributed::Job;
use polyreme_formats::Note;
use polyreme_formats::checkpoint::{Header, Mean, Progress};
use polyreme_profiler::{Category, LabelId, Track};

use super::checkpoints::{Folder, Writing};
use super::evaluator::Pass;
use super::figures::Board;
use super::metrics::Metrics;
use super::session::Session;
use super::setup::Setup;
use super::{Evaluation, Event, Length, Step, identity};
use crate::signals::Listener;
use crate::{Array, DataLoader, ErrorKind, Result};

pub(super) struct Run<'a> {
    job: &'static Job,
    setup: Setup<'a>,
    session: Session,
    loader: DataLoader,
    length: Length,
    listener: Option<Rc<Listener>>,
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

impl<'a> Run<'a> {
    /// Does all that comes before the first step.
    pub fn start(
        job: &'static Job,
        setup: Setup<'a>,
        loader: DataLoader,
        length: Length,
        listener: Option<Rc<Listener>>,
    ) -> Result<Self> {
        let session = Session::new(&setup, &setup.layout, &loader, length)?;
        let track = session.executor.track().cloned();
        let mut run = Self {
            counter: track.as_ref().filter(|_| job.rank() == 0).map(|track| track.counter("loss")),
            track,
            last_step: describe_step(&setup, &session, length),
            job,
            setup,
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
        };
        run.begin()?;
        Ok(run)
    }

    /// Takes a step, with the checkpoint and the evaluation that are due after it, unless the run is over.
    pub fn advance(&mut self) -> Result<Option<Step>> {
        if self.signal.is_some() || !self.has_steps_left() {
            return Ok(None);
        }

        let outcome = self.step().and_then(|()| self.follow_step());
        // All ranks have this error at once, so they can still commit what came before it.
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Diverged) {
            self.end_checkpoint()?;
        }
        outcome.map(|()| Some(self.last_step))
    }

    fn follow_step(&mut self) -> Result<()> {
        if let Some(writing) = &mut self.writing
            && let Some(path) = writing.poll()?
        {
            self.announce(Event::Checkpoint { path })?;
        }
        if self.is_checkpoint_due() {
            self.begin_checkpoint()?;
        }
        if self.is_at_end() {
            self.end_checkpoint()?;
        }
        if self.is_evaluation_step() && self.signal.is_none() {
            self.evaluate()?;
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        if let Some(track) = &self.track {
            track.begin_step(Some(self.last_step.step + 1));
        }

        self.session.step()?;
        let waiting = self.track.as_ref().filter(|_| self.job.ranks() > 1);
        self.signal = Track::time(waiting, Category::Comm, "wait for peers", || {
            agreed_signal(self.job, self.listener.as_deref())
        })?;
        self.last_step = describe_step(&self.setup, &self.session, self.length);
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
        let every = self.setup.checkpoints.as_ref().and_then(|checkpoints| checkpoints.every);
        self.is_at_end() || every.is_some_and(|every| self.last_step.step.is_multiple_of(every))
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

    fn has_steps_left(&self) -> bool {
        standing(&self.session.progress, self.length) == Ordering::Less
    }

    fn is_at_end(&self) -> bool {
        standing(&self.session.progress, self.length) == Ordering::Equal
    }

    fn header(&self) -> Header {
        let mut header = self.session.header();
        header.settings.extend(identity::of_layout(&self.setup.layout));
        header
    }

    fn note(&self) -> Note {
        let objective = &self.session.objective;
        let note = self.loader.data.note(&objective.graph);
        Note { task: self.setup.loss.describe(note.task.clone(), objective.class_axis), ..note }
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) -> Result<()> {
        warnings.into_iter().try_for_each(|warning| self.announce(Event::Warning(warning)))
    }

    fn announce(&mut self, event: Event) -> Result<()> {
        self.setup.callbacks.announce(&event);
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
fn describe_step(setup: &Setup, session: &Session, length: Length) -> Step {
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
        elapsed: setup.clock.elapsed(),
        duration: session.duration,
        learning_rate: rate,
        gradient_norm: session.gradient_norm,
    }
}
