//! `polyreme train`.

use std::path::PathBuf;
use std::time::Instant;

use clap::{Args, ValueEnum};

use polyreme::optim::{Optimizer, ParameterGroup, Schedule};
use polyreme::{
    Augmentation, Best, Checkpoints, DType, Data, DataLoader, Error, ErrorKind, Event, Length, Model, Report, Result,
    Step, Trace, Trainer, Workers,
};

use crate::Ending;
use crate::data::DataFlags;
use crate::flags::{Chosen, File, LayoutFlags, LearningFlags, ModelFlags};
use crate::progress::{Progress, describe};
use crate::signals::{self, Phase};

/// A job's own command line can be verified without waiting for the whole job.
const MOST_VERIFIED: u64 = 20;

/// Trains a model
#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "Examples:
  polyreme train
  polyreme train cnn --data fashion-mnist/ --epochs 2 --save cnn.safetensors
  polyreme train model.onnx --data train.npz --eval-data test.npz --save trained.onnx
  polyreme train HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 8 --save adapter
  polyreme train gpt --data book.txt --batch-size 16 --steps 2000 --trace trace.json
  mpirun -np 4 polyreme train resnet --data train.npz --epochs 30 --checkpoint run --resume"
)]
pub struct Train {
    /// An .onnx file, a language model's folder or its name in the Hugging Face cache, or mlp, cnn, resnet or gpt
    #[arg(default_value = "mlp")]
    model: String,
    #[command(flatten)]
    data: DataFlags,
    /// Data to evaluate on after each epoch and the last step [default: the data's test set]
    #[arg(long, value_name = "PATH", conflicts_with = "holdout")]
    eval_data: Option<PathBuf>,
    /// Beside an .npy file as --eval-data, the one with its labels; or its label's name, if that differs
    #[arg(long, value_name = "NAME", requires = "eval_data")]
    eval_label: Option<String>,
    /// What is done to training images by chance, such as crop,flip
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, value_name = "LIST", requires = "data")]
    augment: Vec<AugmentationName>,
    /// Keep the order of the samples
    #[arg(long)]
    no_shuffle: bool,
    /// Leave out a short last batch
    #[arg(long)]
    drop_last: bool,
    /// The threads that assemble batches for each place
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: usize,
    #[command(flatten)]
    model_flags: ModelFlags,
    #[command(flatten)]
    learning: LearningFlags,
    /// Leave those that match out of --weights, as for a new head; repeatable
    #[arg(long, value_name = "GLOB", requires = "weights", help_heading = "Model")]
    skip_weights: Vec<String>,
    #[command(flatten)]
    training: Training,
    #[command(flatten)]
    watching: Watching,
    #[command(flatten)]
    pub layout: LayoutFlags,
    #[command(flatten)]
    outputs: Outputs,
}

#[derive(Clone, Copy, ValueEnum)]
enum AugmentationName {
    /// Take 8 to 100% of the area
    Crop,
    /// Mirror half of them
    Flip,
}

#[derive(Args)]
#[command(next_help_heading = "Watching")]
struct Watching {
    /// Evaluate after every so many steps, instead of after each epoch
    #[arg(long, value_name = "STEPS")]
    eval_every: Option<u64>,
    /// Where the model with the lowest evaluation loss goes, as for --save
    #[arg(long, value_name = "PATH")]
    save_best: Option<PathBuf>,
    /// Stop after so many evaluations without a lower loss
    #[arg(long, value_name = "N")]
    patience: Option<u64>,
    /// A folder for TensorBoard's events
    #[arg(long, value_name = "DIR")]
    tensorboard: Option<PathBuf>,
    /// Put the norm of the gradients into the metrics, as --clip-norm and --tensorboard do; it takes a pass over them
    #[arg(long)]
    gradient_norm: bool,
}

impl Watching {
    fn apply<'a>(&self, mut trainer: Trainer<'a>) -> Trainer<'a> {
        if let Some(steps) = self.eval_every {
            trainer = trainer.eval_every(steps);
        }
        if let Some(path) = &self.save_best {
            trainer = trainer.save_best(path);
        }
        if let Some(evaluations) = self.patience {
            trainer = trainer.patience(evaluations);
        }
        if let Some(folder) = &self.tensorboard {
            trainer = trainer.tensorboard(folder);
        }
        trainer.measure_gradient_norm(self.gradient_norm || self.tensorboard.is_some())
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Rule {
    Sgd,
    Adam,
    Adamw,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleName {
    Constant,
    Cosine,
    Linear,
}

#[derive(Args)]
#[command(next_help_heading = "Training")]
struct Training {
    /// Times through the data [default: 1; for the digits, 20]
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<u64>,
    /// Batches, going round the data as often as needed
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// The seed of the first weights, the shuffling and dropout
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The update rule, as in PyTorch
    #[arg(long, value_enum, default_value = "adam", ignore_case = true)]
    optimizer: Rule,
    /// The learning rate [default: 0.001; for a language model without adapters, 0.00002]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// The momentum of sgd
    #[arg(long, default_value_t = 0.0)]
    momentum: f64,
    /// The decay of every weight that learns
    #[arg(long, value_name = "DECAY", default_value_t = 0.0)]
    weight_decay: f64,
    /// Leave the weights that match without decay; repeatable
    #[arg(long, value_name = "GLOB")]
    no_decay: Vec<String>,
    /// Give the weights that match a rate of their own, as in 'head.*=0.01'; repeatable
    #[arg(long, value_name = "GLOB=RATE", value_parser = setting)]
    group_lr: Vec<(String, f64)>,
    /// Give the weights that match a decay of their own; repeatable
    #[arg(long, value_name = "GLOB=DECAY", value_parser = setting)]
    group_decay: Vec<(String, f64)>,
    /// How much Adam keeps of its two running means [default: 0.9,0.999]
    #[arg(long, value_name = "FIRST,SECOND", value_parser = betas)]
    betas: Option<[f64; 2]>,
    /// Evaluate and save a moving average of the weights, of which each step keeps this share, such as 0.999
    #[arg(long, value_name = "DECAY")]
    ema: Option<f64>,
    /// Scale the gradients down to this joint norm
    #[arg(long, value_name = "NORM")]
    clip_norm: Option<f64>,
    /// How the rate falls after the warm-up
    #[arg(long, value_enum, default_value = "constant", ignore_case = true)]
    schedule: ScheduleName,
    /// Raise the rate evenly over the first steps
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    warmup: u64,
}

#[derive(Args)]
#[command(next_help_heading = "Outputs")]
struct Outputs {
    /// The trained weights, as .safetensors, or the trained model, as .onnx; a folder gets the adapter, or else the
    /// language model
    #[arg(long, value_name = "PATH")]
    save: Option<PathBuf>,
    /// Save the language model with its adapter merged in, instead of the adapter
    #[arg(long, requires = "save")]
    merge: bool,
    /// Of the weights that have changed, in a language model's folder
    #[arg(long, value_parser = ["f32", "bf16"], default_value = "f32", ignore_case = true, requires = "save")]
    save_dtype: String,
    /// A line of JSON for each step and evaluation
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// A folder for checkpoints; one is written at the end, and on SIGUSR1, SIGTERM or SIGINT
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Also write one every so many steps
    #[arg(long, value_name = "STEPS", requires = "checkpoint")]
    checkpoint_every: Option<u64>,
    /// How many of them to keep
    #[arg(long, value_name = "N", requires = "checkpoint", default_value_t = 3)]
    checkpoint_keep: usize,
    /// Go on from the last checkpoint, or start afresh if there is none
    #[arg(long, requires = "checkpoint")]
    resume: bool,
    /// A Chrome trace of the whole job, for Perfetto and `report`; gzipped if the name ends in .gz
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Trace only these steps, such as 100-120
    #[arg(long, value_name = "FIRST-LAST", requires = "trace", value_parser = window)]
    trace_steps: Option<(u64, u64)>,
    /// The trace's size, beyond which its oldest steps are dropped
    #[arg(long, value_name = "MB", requires = "trace", default_value_t = 100)]
    trace_limit: usize,
}

fn window(text: &str) -> Result<(u64, u64), &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    first.parse().ok().zip(last.parse().ok()).ok_or("give a step, or the first and the last, as in 100-120")
}

fn setting(text: &str) -> Result<(String, f64), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(glob, number)| Some((glob.to_owned(), number.trim().parse().ok()?)));
    parsed.ok_or("give a glob and a number, as in 'head.*=0.01'")
}

fn betas(text: &str) -> Result<[f64; 2], &'static str> {
    let parsed = text
        .split_once(',')
        .and_then(|(first, second)| Some([first.trim().parse().ok()?, second.trim().parse().ok()?]));
    parsed.ok_or("give two numbers, as in 0.9,0.95")
}

impl Training {
    fn optimizer(&self, default_rate: f64) -> Result<Optimizer> {
        let rate = self.lr.unwrap_or(default_rate);
        let optimizer = match self.optimizer {
            Rule::Sgd => Optimizer::sgd(rate),
            Rule::Adam => Optimizer::adam(rate),
            Rule::Adamw => Optimizer::adamw(rate),
        };
        let schedule = match self.schedule {
            ScheduleName::Constant => Schedule::Constant,
            ScheduleName::Cosine => Schedule::Cosine,
            ScheduleName::Linear => Schedule::Linear,
        };
        let mut optimizer =
            optimizer.momentum(self.momentum).weight_decay(self.weight_decay).schedule(schedule).warmup(self.warmup);
        if let Some([first, second]) = self.betas {
            if matches!(self.optimizer, Rule::Sgd) {
                return Err(Error::new(ErrorKind::Setting, "only Adam has betas; sgd has its --momentum"));
            }
            optimizer = optimizer.betas(first, second);
        }
        if let Some(norm) = self.clip_norm {
            optimizer = optimizer.clip_norm(norm);
        }
        for (glob, rate) in &self.group_lr {
            optimizer = optimizer.group(ParameterGroup::new(glob).rate(*rate));
        }
        for (glob, decay) in &self.group_decay {
            optimizer = optimizer.group(ParameterGroup::new(glob).weight_decay(*decay));
        }
        Ok(self.no_decay.iter().fold(optimizer, Optimizer::no_decay))
    }
}

impl Outputs {
    fn apply<'a>(&self, mut trainer: Trainer<'a>) -> Trainer<'a> {
        trainer = trainer.merge_lora(self.merge);
        if let Some(path) = &self.save {
            trainer = trainer.save(path);
        }
        if self.save_dtype.eq_ignore_ascii_case("bf16") {
            trainer = trainer.save_dtype(DType::Bf16);
        }
        if let Some(path) = &self.metrics {
            trainer = trainer.metrics(path);
        }
        if let Some(path) = &self.trace {
            let (first, last) = self.trace_steps.unwrap_or((1, u64::MAX));
            let limit = self.trace_limit.saturating_mul(1_000_000);
            trainer = trainer.trace(Trace::new(path).steps(first..=last).limit(limit));
        }
        if let Some(folder) = &self.checkpoint {
            let mut checkpoints = Checkpoints::new(folder).keep(self.checkpoint_keep).resume(self.resume);
            if let Some(steps) = self.checkpoint_every {
                checkpoints = checkpoints.every(steps);
            }
            trainer = trainer.checkpoints(checkpoints);
        }
        trainer
    }
}

fn summary(report: &Report) -> String {
    let Step { step, elapsed, loss, .. } = report.last_step;
    let mut text = format!("trained to step {step} in {:.2} s, last loss {loss:.4}", elapsed.as_secs_f64());
    if let Some(evaluation) = &report.evaluation {
        text += &format!("\n{}", describe(evaluation));
    }
    if let Some(Best { step, loss, .. }) = report.best {
        text += &format!("\nthe lowest evaluation loss was {loss:.4}, after step {step}");
    }
    text
}

impl Train {
    fn trainer<'a>(&self) -> Result<(Trainer<'a>, DataLoader)> {
        let layout = self.layout.layout()?;
        let model = self.model_flags.model(&self.model)?;
        let eval_data = self.eval_data(&model)?;
        let mut opener = self.data.opener(&model, &self.model_flags)?;
        for name in &self.augment {
            opener.options = opener.options.augment(match name {
                AugmentationName::Crop => Augmentation::RandomResizedCrop,
                AugmentationName::Flip => Augmentation::HorizontalFlip,
            });
        }
        let loader = self
            .data
            .loader(opener.data()?, &model)
            .shuffle(!self.no_shuffle)
            .drop_last(self.drop_last)
            .workers(Workers::Threads(self.workers));
        // The usual rate would undo what a language model has learnt.
        let has_adapters = self.learning.lora.is_some() || self.model_flags.adapter.is_some();
        let default_rate = if model.as_language_model().is_some() && !has_adapters { 2e-5 } else { 1e-3 };
        let mut trainer =
            Trainer::new(model, self.training.optimizer(default_rate)?).layout(layout).seed(self.training.seed);
        trainer = self.model_flags.apply(trainer)?;
        trainer = self.skip_weights.iter().fold(trainer, Trainer::skip_weights);
        if let Some(decay) = self.training.ema {
            trainer = trainer.moving_average(decay);
        }
        if let Some(data) = &eval_data {
            trainer = trainer.eval_data(data.test().unwrap_or(data).clone());
        }
        Ok((self.learning.apply(trainer), loader))
    }

    fn eval_data(&self, model: &Chosen) -> Result<Option<Data>> {
        let Some(path) = &self.eval_data else { return Ok(None) };
        let mut opener = self.data.opener(model, &self.model_flags)?;
        match &self.eval_label {
            Some(label) => opener.options = opener.options.label(label),
            None if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) => {
                return Err(Error::new(
                    ErrorKind::Setting,
                    "an .npy file as --eval-data needs its labels' file as --eval-label",
                ));
            }
            None => {}
        }
        opener.open(path).map(Some)
    }

    fn length(&self) -> Length {
        let default_epochs = if self.data.data.is_none() { 20 } else { 1 };
        match self.training.steps {
            Some(steps) => Length::Steps(steps),
            None => Length::Epochs(self.training.epochs.unwrap_or(default_epochs)),
        }
    }

    pub fn run(self, start: Instant) -> Result<Ending> {
        self.check_paths()?;
        let mut progress = Progress::default();
        let (trainer, loader) = self.trainer()?;
        let trainer = self.watching.apply(self.outputs.apply(trainer));
        let trainer = trainer.clock(start).stop_on_signals(true).report_weights(false).on_event(|event| {
            if matches!(event, Event::Step(_)) {
                Phase::UnderWay.enter();
            }
            progress.show(event);
        });

        signals::listen()?;
        let mut training = trainer.start(loader, self.length())?;
        while training.step()?.is_some() {}
        // A resumed run may have had no step left to take.
        Phase::UnderWay.enter();
        let report = training.finish()?;
        Phase::Over.enter();

        let Some(signal) = report.signal else { return Ok(Ending::Done(summary(&report))) };
        let mut text = format!("stopped by signal {signal} after step {}", report.last_step.step);
        if let Some(path) = &progress.checkpoint {
            text += &format!("; --resume goes on from {}", path.display());
        }
        Ok(Ending::Stopped(signal, text))
    }

    pub fn verify(self) -> Result<String> {
        let (trainer, loader) = self.trainer()?;
        let found = trainer.verify(loader, self.training.steps.unwrap_or(3).min(MOST_VERIFIED))?;
        let bits = if found.bitwise { "\nwith the same shards, all bits are equal" } else { "" };
        Ok(format!(
            "{} steps agree with one place, to {:.1e} of what each has changed{bits}",
            found.steps, found.difference
        ))
    }

    /// What is saved may replace what the run started from. Nothing else may replace anything.
    fn check_paths(&self) -> Result<()> {
        let mut files = vec![File::new("--data", &self.data.data), File::new("--eval-data", &self.eval_data)];
        let saved = File::new("--save", &self.outputs.save);
        saved.check_apart(&files)?;

        let model = PathBuf::from(&self.model);
        files.extend([saved, File::new("the model", &model), File::new("--weights", &self.model_flags.weights)]);
        let outputs = [
            File::new("--metrics", &self.outputs.metrics),
            File::new("--trace", &self.outputs.trace),
            File::new("--save-best", &self.watching.save_best),
        ];
        for output in outputs {
            output.check_apart(&files)?;
            files.push(output);
        }
        Ok(())
    }
}
