//! `polyreme train`.

use std::path::PathBuf;
use std::time::Instant;

use clap::{Args, ValueEnum};
use polyreme::models::BuiltIn;
use polyreme::optim::{Optimizer, Schedule};
use polyreme::{Error, ErrorKind, Length, Result, Trainer};

use crate::flags::{DataFlags, LayoutFlags, ModelFlags};
use crate::progress::{Progress, describe};

/// Trains a model
#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "Examples:
  polyreme train
  polyreme train cnn --data fashion-mnist/ --epochs 2 --save cnn.safetensors
  polyreme train gpt --data book.txt --batch-size 16 --steps 2000 --trace trace.json"
)]
pub struct Train {
    /// mlp, cnn, resnet or gpt
    #[arg(default_value = "mlp")]
    model: BuiltIn,
    #[command(flatten)]
    data: DataFlags,
    /// Data to evaluate on after each epoch and the last step [default: an IDX folder's test set]
    #[arg(long, value_name = "PATH")]
    eval_data: Option<PathBuf>,
    /// Keep the order of the samples
    #[arg(long)]
    no_shuffle: bool,
    /// Leave out a short last batch
    #[arg(long)]
    drop_last: bool,
    #[command(flatten)]
    model_flags: ModelFlags,
    /// Keep the weights that match as they are; repeatable
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<String>,
    /// Let only the weights that match learn; repeatable
    #[arg(long, value_name = "GLOB")]
    train_only: Vec<String>,
    #[command(flatten)]
    training: Training,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    outputs: Outputs,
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
    /// The learning rate
    #[arg(long, value_name = "RATE", default_value_t = 0.001)]
    lr: f64,
    /// The momentum of sgd
    #[arg(long, default_value_t = 0.0)]
    momentum: f64,
    /// The decay of every weight that learns
    #[arg(long, value_name = "DECAY", default_value_t = 0.0)]
    weight_decay: f64,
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
    /// The trained weights, as .safetensors
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// A line of JSON for each step and evaluation
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// A Chrome trace, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl Training {
    fn optimizer(&self) -> Optimizer {
        let optimizer = match self.optimizer {
            Rule::Sgd => Optimizer::sgd(self.lr),
            Rule::Adam => Optimizer::adam(self.lr),
            Rule::Adamw => Optimizer::adamw(self.lr),
        };
        let schedule = match self.schedule {
            ScheduleName::Constant => Schedule::Constant,
            ScheduleName::Cosine => Schedule::Cosine,
            ScheduleName::Linear => Schedule::Linear,
        };
        let optimizer =
            optimizer.momentum(self.momentum).weight_decay(self.weight_decay).schedule(schedule).warmup(self.warmup);
        self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm)
    }
}

impl Train {
    pub fn run(self, start: Instant) -> Result<String> {
        self.check_paths()?;
        let Self { training, outputs, .. } = &self;
        let epochs = training.epochs.unwrap_or(if self.data.data.is_none() { 20 } else { 1 });
        let loader = self.data.loader(self.data.data()?).shuffle(!self.no_shuffle).drop_last(self.drop_last);
        let mut progress = Progress::default();
        let mut trainer = Trainer::new(self.model, training.optimizer())
            .loss(self.model_flags.loss())
            .layout(self.layout.layout())
            .seed(training.seed)
            .clock(start)
            .on_event(|event| progress.show(event));
        trainer = self.model_flags.weights()?.into_iter().fold(trainer, Trainer::weights);
        trainer = self
            .eval_data
            .as_ref()
            .map(|path| self.data.open(path))
            .transpose()?
            .into_iter()
            .map(|data| data.test().unwrap_or(&data).clone())
            .fold(trainer, Trainer::eval_data);
        trainer = self.freeze.iter().fold(trainer, Trainer::freeze);
        trainer = self.train_only.iter().fold(trainer, Trainer::train_only);
        trainer = outputs.save.iter().fold(trainer, Trainer::save);
        trainer = outputs.metrics.iter().fold(trainer, Trainer::metrics);
        trainer = outputs.trace.iter().fold(trainer, Trainer::trace);
        let report = trainer.fit(loader, training.steps.map_or(Length::Epochs(epochs), Length::Steps))?;
        let last = report.last_step;
        let trained =
            format!("trained {} steps in {:.2} s, last loss {:.4}", last.step, last.elapsed.as_secs_f64(), last.loss);
        Ok(report.evaluation.iter().fold(trained, |text, evaluation| format!("{text}\n{}", describe(evaluation))))
    }

    /// Refuses an output that would replace an input or another output. Weights may replace those they started from.
    fn check_paths(&self) -> Result<()> {
        let files = [
            ("--data", &self.data.data),
            ("--eval-data", &self.eval_data),
            ("--weights", &self.model_flags.weights),
            ("--save", &self.outputs.save),
            ("--metrics", &self.outputs.metrics),
            ("--trace", &self.outputs.trace),
        ];
        let resolve = |path: &PathBuf| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let files = files.map(|(flag, path)| (flag, path.as_ref().and_then(resolve)));
        for (index, (output, path)) in files.iter().enumerate().skip(3) {
            let same = |(flag, other): &&(&str, _)| other == path && (*flag, *output) != ("--weights", "--save");
            if let (Some(path), Some((other, _))) = (path, files[..index].iter().find(same)) {
                return Err(Error::new(
                    ErrorKind::Setting,
                    format!("{other} and {output} are both {}; give {output} another file", path.display()),
                ));
            }
        }
        Ok(())
    }
}
