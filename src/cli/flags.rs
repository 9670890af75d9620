//! The flags that several subcommands have.

use std::path::{Path, PathBuf};

use std::time::Duration;

use clap::{Args, ValueEnum};
use polyreme::models::BuiltIn;
use polyreme::{
    Batch, Error, ErrorKind, Evaluator, LanguageModel, Layout, Lora, Loss, Model, Onnx, Places, Precision, Result,
    Tensor, Trainer,
};

/// The model that the command line names.
#[derive(Clone)]
pub enum Chosen {
    BuiltIn(BuiltIn),
    Onnx(Onnx),
    Language(LanguageModel),
}

impl Model for Chosen {
    fn forward(&self, batch: &Batch) -> Result<Tensor> {
        match self {
            Self::BuiltIn(model) => model.forward(batch),
            Self::Onnx(model) => model.forward(batch),
            Self::Language(model) => model.forward(batch),
        }
    }

    fn as_language_model(&self) -> Option<&LanguageModel> {
        if let Self::Language(model) = self { Some(model) } else { None }
    }

    fn as_onnx(&self) -> Option<&Onnx> {
        if let Self::Onnx(model) = self { Some(model) } else { None }
    }
}

/// A file that the command line may name.
#[derive(Clone, Copy)]
pub struct File<'a> {
    /// What the user knows it as.
    role: &'a str,
    path: Option<&'a PathBuf>,
}

impl<'a> File<'a> {
    pub fn new(role: &'a str, path: impl Into<Option<&'a PathBuf>>) -> Self {
        Self { role, path: path.into() }
    }

    fn resolved(&self) -> Option<PathBuf> {
        let path = self.path?;
        path.canonicalize().or_else(|_| std::path::absolute(path)).ok()
    }

    /// Refuses an output that would replace one of the other files.
    pub fn check_apart(&self, others: &[Self]) -> Result<()> {
        let Some(path) = self.resolved() else { return Ok(()) };
        let Some(other) = others.iter().find(|other| other.resolved().as_ref() == Some(&path)) else { return Ok(()) };
        let text = format!("{} and {1} are both {2}; give {1} another file", other.role, self.role, path.display());
        Err(Error::new(ErrorKind::Setting, text))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum LossName {
    /// Of logits; label -100 is ignored
    CrossEntropy,
    /// Mean squared error
    Mse,
    /// Binary cross-entropy of logits
    Bce,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// Weights to start from: a .safetensors file, or the .index.json or folder of several
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// An adapter's folder, as PEFT or --save writes it; in training, it alone learns
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// The loss of the model's output [default: cross-entropy; for eval and predict, as in training]
    #[arg(long, value_enum, ignore_case = true)]
    loss: Option<LossName>,
    /// The output of an ONNX model that the loss is taken of [default: the first of floats]
    #[arg(long, value_name = "NAME", conflicts_with = "loss_output")]
    model_output: Option<String>,
    /// The axis of the output that has the classes [default: the one that the labels' shape leaves over]
    #[arg(long, value_name = "N", allow_negative_numbers = true, requires = "data")]
    class_axis: Option<isize>,
    /// Have each position predict the next one's label, for labels that are a copy of the tokens
    #[arg(long)]
    shift_labels: bool,
    /// A label that does not count, such as 255 in masks [default: as in training]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    ignore_label: Option<i64>,
    /// The share of each label that is spread over all classes
    #[arg(long, value_name = "E", default_value_t = 0.0)]
    label_smoothing: f64,
    /// How much each class counts, in their order, such as 1,4,0.5
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    class_weights: Vec<f64>,
    /// Instead: the output in which an ONNX model gives its own loss
    #[arg(long, value_name = "NAME", conflicts_with = "loss")]
    loss_output: Option<String>,
    /// Make one weight of those that match and their copies in an ONNX file; repeatable
    #[arg(long, value_name = "GLOB")]
    tie: Vec<String>,
    /// Give each user of the weights that match in an ONNX file a copy of its own; repeatable
    #[arg(long, value_name = "GLOB")]
    untie: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct LearningFlags {
    /// Keep the weights that match as they are; repeatable
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<String>,
    /// Let only the weights that match learn; repeatable
    #[arg(long, value_name = "GLOB")]
    train_only: Vec<String>,
    /// Train only new adapters of this rank, beside the linear layers
    #[arg(long, value_name = "RANK", conflicts_with = "adapter")]
    pub lora: Option<usize>,
    /// What the adapters add is scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "A", requires = "lora")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj or '*.mlp.*'; repeatable [default: all but the head]
    #[arg(long, value_name = "GLOB", requires = "lora")]
    lora_targets: Vec<String>,
}

impl LearningFlags {
    pub fn apply<'a>(&self, mut trainer: Trainer<'a>) -> Trainer<'a> {
        if let Some(rank) = self.lora {
            let mut lora = self.lora_targets.iter().fold(Lora::new(rank), Lora::targets);
            if let Some(alpha) = self.lora_alpha {
                lora = lora.alpha(alpha);
            }
            trainer = trainer.lora(lora);
        }
        self.train_only.iter().fold(self.freeze.iter().fold(trainer, Trainer::freeze), Trainer::train_only)
    }
}

/// Whether a name is meant for a file, even if that is missing. The dot in "SmolLM2-1.7B" begins no extension.
fn is_file(name: &str) -> bool {
    let path = Path::new(name);
    let extension = path.extension().and_then(|extension| extension.to_str());
    let has_extension = extension.is_some_and(|extension| !extension.starts_with(|first: char| first.is_ascii_digit()));
    !path.is_dir() && (path.exists() || has_extension)
}

impl ModelFlags {
    pub fn model(&self, name: &str) -> Result<Chosen> {
        let built_in = name.parse();
        if built_in.is_err() && is_file(name) {
            let mut model = self.untie.iter().try_fold(Onnx::load(name)?, |model, glob| model.untie(glob))?;
            if let Some(output) = &self.model_output {
                model = model.output(output)?;
            }
            return self.tie.iter().try_fold(model, |model, glob| model.tie(glob)).map(Chosen::Onnx);
        }
        if !self.tie.is_empty() || !self.untie.is_empty() || self.model_output.is_some() {
            return Err(Error::new(ErrorKind::Setting, "--tie, --untie and --model-output are for ONNX files"));
        }

        let may_be_a_slip = !name.contains(['.', '/']) && !Path::new(name).exists();
        match built_in {
            Ok(model) => Ok(Chosen::BuiltIn(model)),
            Err(unknown) => LanguageModel::load(name).map(Chosen::Language).map_err(|error| {
                if may_be_a_slip { Error::new(ErrorKind::Setting, format!("{unknown}\n  {error}")) } else { error }
            }),
        }
    }

    pub fn loss(&self) -> Loss {
        if let Some(name) = &self.loss_output {
            return Loss::Output(name.clone());
        }
        match self.loss {
            None | Some(LossName::CrossEntropy) => Loss::CrossEntropy,
            Some(LossName::Mse) => Loss::Mse,
            Some(LossName::Bce) => Loss::Bce,
        }
    }

    /// Gives a trainer its loss and its first weights.
    pub fn apply<'a>(&self, mut trainer: Trainer<'a>) -> Result<Trainer<'a>> {
        if self.loss.is_some() || self.loss_output.is_some() {
            trainer = trainer.loss(self.loss());
        }
        if let Some(axis) = self.class_axis {
            trainer = trainer.class_axis(axis);
        }
        if let Some(path) = &self.weights {
            trainer = trainer.weights_file(path)?;
        }
        if let Some(folder) = &self.adapter {
            trainer = trainer.lora(Lora::load(folder)?);
        }
        if let Some(label) = self.ignore_label {
            trainer = trainer.ignore_label(label);
        }
        if !self.class_weights.is_empty() {
            trainer = trainer.class_weights(&self.class_weights);
        }
        Ok(trainer.shift_labels(self.shift_labels).label_smoothing(self.label_smoothing))
    }

    pub fn evaluator<'a>(&self, model: Chosen) -> Result<Evaluator<'a>> {
        let mut evaluator = Evaluator::new(model).shift_labels(self.shift_labels).label_smoothing(self.label_smoothing);
        if self.loss.is_some() || self.loss_output.is_some() {
            evaluator = evaluator.loss(self.loss());
        }
        if let Some(label) = self.ignore_label {
            evaluator = evaluator.ignore_label(label);
        }
        if !self.class_weights.is_empty() {
            evaluator = evaluator.class_weights(&self.class_weights);
        }
        if let Some(axis) = self.class_axis {
            evaluator = evaluator.class_axis(axis);
        }
        if let Some(path) = &self.weights {
            evaluator = evaluator.weights_file(path)?;
        }
        if let Some(folder) = &self.adapter {
            evaluator = evaluator.lora(Lora::load(folder)?);
        }
        Ok(evaluator)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Layout")]
pub struct LayoutFlags {
    /// The places of this process, such as cpu:0,cpu:1 or cuda:0,cuda:1; cuda alone is the rank's own GPU
    #[arg(long, value_name = "LIST", default_value = "cpu")]
    places: Places,
    /// Compute threads of this process [default: its fair share of the cores that it may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Cut each batch into N fixed shards, which gives the same bits on any layout
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// Cut the model into N pipeline stages over the places of all ranks; the remaining factor is data parallel
    #[arg(long, value_name = "N")]
    stages: Option<usize>,
    /// Have N neighbouring places share each large product; places = N x stages x replicas
    #[arg(long, value_name = "N")]
    tensor_parallel: Option<usize>,
    /// Have each replica keep only a slice of every weight, gradient and optimizer state
    #[arg(long)]
    shard_weights: bool,
    /// Choose the stages, tensor parallelism, weight sharding and micro-batches that are not given, and print them
    #[arg(long)]
    auto_layout: bool,
    /// Who does the ranks' sums and gathers: Polyreme's own schedules, or the MPI library's collectives
    #[arg(long, value_parser = ["own", "mpi"], default_value = "own", ignore_case = true)]
    collectives: String,
    /// Keep few activations, and compute the rest again
    #[arg(long)]
    recompute: bool,
    /// The most memory for one place, such as 1500MB or 12GB [default: its share of the machine, cgroup or GPU]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,
    /// Balance stages and shares by the kernel times in an earlier run's trace
    #[arg(long, value_name = "TRACE.json")]
    balance: Option<PathBuf>,
    /// Go through each replica's share in M parts, to save memory
    #[arg(long, value_name = "M")]
    micro_batches: Option<usize>,
    /// Of products and convolutions, and with bf16 of stored activations; sums and weights stay in f32
    #[arg(long, value_parser = ["f32", "tf32", "bf16"], default_value = "f32", ignore_case = true)]
    precision: String,
    /// Let batch norm see only its own replica's or shard's rows
    #[arg(long)]
    local_batch_norm: bool,
    /// How long to wait for a silent rank before naming it and stopping the job
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0)]
    timeout: f64,
    /// The sequential executor is the slow, plain reference; both give the same bits
    #[arg(long, value_parser = ["parallel", "sequential"], default_value = "parallel")]
    executor: String,
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    const UNITS: [(&str, f64); 6] =
        [("mb", 1e6), ("gb", 1e9), ("tb", 1e12), ("mib", 1048576.0), ("gib", 1073741824.0), ("tib", 1099511627776.0)];
    let text = text.trim().to_lowercase();
    let bytes = UNITS.iter().find_map(|(unit, size)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * size));
    let bytes = bytes.filter(|bytes| bytes.is_finite() && *bytes >= 1.0);
    bytes.map(|bytes| bytes as usize).ok_or("give a number above 0 and its unit, such as 1500MB, 12GB or 1.5GiB")
}

impl LayoutFlags {
    /// Whether a flag says how the work or the memory is to be shared out.
    pub fn is_given(&self) -> bool {
        let number = self.stages.or(self.shards).or(self.micro_batches).or(self.memory).or(self.tensor_parallel);
        number.is_some() || self.recompute || self.shard_weights || self.auto_layout || self.places != Places::default()
    }

    pub fn timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.timeout.clamp(0.0, 1e9)).unwrap_or_default()
    }

    pub fn layout(&self) -> Result<Layout> {
        let precision = match &*self.precision.to_lowercase() {
            "tf32" => Precision::Tf32,
            "bf16" => Precision::Bf16,
            _ => Precision::F32,
        };
        let mut layout = Layout::new()
            .precision(precision)
            .places(self.places.clone())
            .sequential(self.executor == "sequential")
            .local_batch_norm(self.local_batch_norm)
            .recompute(self.recompute)
            .auto(self.auto_layout)
            .shard_weights(self.shard_weights)
            .mpi_collectives(self.collectives.eq_ignore_ascii_case("mpi"));
        let numbers = [
            (self.threads, Layout::threads as fn(Layout, usize) -> Layout),
            (self.shards, Layout::shards),
            (self.memory, Layout::memory_limit),
            (self.stages, Layout::stages),
            (self.tensor_parallel, Layout::tensor_parallel),
            (self.micro_batches, Layout::micro_batches),
        ];
        for (number, set) in numbers {
            if let Some(number) = number {
                layout = set(layout, number);
            }
        }
        if let Some(trace) = &self.balance {
            layout = layout.balance(trace)?;
        }
        Ok(layout)
    }
}
