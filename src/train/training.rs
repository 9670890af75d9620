//! A training run whose steps the caller takes.

use std::marker::PhantomData;
use std::rc::Rc;

use polyreme_distributed::Job;
use polyreme_formats::checkpoint::Facts;

use super::identity::{self, facts};
use super::run::Run;
use super::setup::Setup;
use super::{Event, Length, Report, Step, ThisThread, save};
use crate::signals::Listener;
use crate::trace::Recording;
use crate::{DataLoader, Result, Weights};

/// A run that [`Trainer::start`](super::Trainer::start) has begun. It computes only during its calls, and gives the same
/// weights, files and events as [`Trainer::fit`](super::Trainer::fit).
///
/// ```
/// use polyreme::{Data, DataLoader, Length, Tensor, Trainer, nn::Linear, optim::Optimizer};
///
/// let model = |images: &Tensor| Linear::new("head", 10).forward(&images.flatten(1)?);
/// let trainer = Trainer::new(model, Optimizer::adam(0.01));
/// let mut training = trainer.start(DataLoader::new(Data::digits()), Length::Epochs(100))?;
/// while let Some(step) = training.step()? {
///     if step.loss < 0.5 {
///         break;
///     }
/// }
/// assert!(training.finish()?.evaluation.unwrap().accuracy.unwrap() > 0.8);
/// # Ok::<(), polyreme::Error>(())
/// ```
///
/// All ranks must make the same calls, within [the timeout](crate::Job::set_timeout) of one another. After an error, each
/// call gives that again. It stays on the thread that has started it.
///
/// End it with [`Self::finish`]. Until then it notes signals, if the trainer stops on them. Dropping it saves no weights, and on
/// several ranks neither the trace nor a checkpoint that is under way.
#[must_use = "nothing is trained until it takes steps"]
pub struct Training<'a> {
    job: &'static Job,
    /// Or the error that has ended it.
    run: Result<Run<'a>>,
    recording: Option<Recording>,
    /// It outlives the run, so that no signal ends the process while the trace is written.
    listener: Option<Rc<Listener>>,
    threads: PhantomData<ThisThread>,
}

impl<'a> Training<'a> {
    pub(super) fn start(mut setup: Setup<'a>, loader: DataLoader, length: Length, job: &'static Job) -> Result<Self> {
        let listener = if setup.listens() { Some(Rc::new(Listener::start()?)) } else { None };
        let loader = setup.prepare(loader)?;
        job.agree(&plan(&setup)?)?;

        if setup.layout.is_auto() {
            setup.layout = setup.chosen_layout(&loader)?;
            setup.callbacks.announce(&Event::Layout { flags: setup.layout.flags() });
        }

        let recording = setup.trace.as_ref().map(|trace| Recording::begin(trace, job)).transpose()?;
        let run = traced(&recording, || Run::start(job, setup, loader, length, listener.clone()))?;
        Ok(Self { job, run: Ok(run), recording, listener, threads: PhantomData })
    }

    /// Takes the next step, with the checkpoint and the evaluation that are due after it. There is none once the run has had
    /// its length, or has been stopped by its patience, its condition or a signal.
    pub fn step(&mut self) -> Result<Option<Step>> {
        self.with_run(Run::advance)
    }

    /// The weights as they are now, as the [`Report`] would have them. It gathers them on every rank.
    pub fn weights(&mut self) -> Result<Weights> {
        self.with_run(|run| run.weights())
    }

    /// Ends the run. If steps are left, the one just taken counts as the last: it is evaluated, and saved.
    pub fn finish(self) -> Result<Report> {
        let Self { job, run, recording, listener, .. } = self;
        let run = run?;
        let mut outcome = traced(&recording, || run.finish());
        if let Some(mut recording) = recording {
            if outcome.as_ref().is_ok_and(|report| report.signal == Some(libc::SIGTERM)) {
                recording.hurry();
            }
            outcome = recording.end(outcome);
        }
        let report = job.settle(outcome)?;

        // A rank that left now would no longer listen, and a signal that killed it would end rank 0 in its writing.
        job.settle(job.barrier("the end of training"))?;
        drop(listener);
        Ok(report)
    }

    fn with_run<T>(&mut self, work: impl FnOnce(&mut Run<'a>) -> Result<T>) -> Result<T> {
        let run = self.run.as_mut().map_err(|error| error.clone())?;
        let outcome = traced(&self.recording, || work(run));
        let Err(error) = &outcome else { return outcome };

        self.run = Err(error.clone());
        self.recording = None;
        let settled = self.job.settle(outcome);
        if let Err(error) = &settled {
            self.run = Err(error.clone());
        }
        self.listener = None;
        settled
    }
}

fn traced<T>(recording: &Option<Recording>, work: impl FnOnce() -> T) -> T {
    match recording {
        Some(recording) => recording.within(work),
        None => work(),
    }
}

/// What the ranks do together beside their steps.
fn plan(setup: &Setup) -> Result<Facts> {
    let checkpoints = setup.checkpoints.as_ref();
    let every = checkpoints.and_then(|own| own.every);
    let plan = facts([
        ("checkpoints", checkpoints.is_some().to_string()),
        ("steps between checkpoints", every.map_or("none".to_owned(), |steps| steps.to_string())),
        ("resume", checkpoints.is_some_and(|own| own.resume).to_string()),
        ("early stopping", setup.callbacks.stop_when.is_some().to_string()),
        ("trace", setup.trace.is_some().to_string()),
        ("stop on signals", setup.listens().to_string()),
        ("choice of the layout", setup.layout.is_auto().to_string()),
        ("weights in the report", setup.reports_weights.to_string()),
        ("merging", save::merges(setup, setup.saving.path.as_deref())?.to_string()),
        ("steps between evaluations", format!("{:?}", setup.watching.every)),
        ("patience", format!("{:?}", setup.watching.patience)),
        ("the best model", setup.watching.best.is_some().to_string()),
        ("merging of the best model", save::merges(setup, setup.watching.best.as_deref())?.to_string()),
    ]);
    Ok([plan, identity::of_layout(&setup.layout)].concat())
}
