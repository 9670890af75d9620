//! The flags that several subcommands have.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use polyreme::{Data, DataLoader, DataOptions, Layout, Loss, Places, Result, Weights};

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// A folder of IDX files, an .npz, .safetensors, .csv or .tsv file, or text [default: the embedded digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The label's array or column
    #[arg(long, value_name = "NAME", default_value = "label")]
    label: String,
    /// The bytes in each window of a text file
    #[arg(long, value_name = "BYTES", default_value_t = 64)]
    context: usize,
    /// The samples in each batch
    #[arg(long, value_name = "N", default_value_t = 64)]
    batch_size: usize,
}

impl DataFlags {
    pub fn open(&self, path: &Path) -> Result<Data> {
        DataOptions::new().label(&self.label).window(self.context).open(path)
    }

    pub fn data(&self) -> Result<Data> {
        self.data.as_deref().map_or_else(|| Ok(Data::digits()), |path| self.open(path))
    }

    pub fn loader(&self, data: Data) -> DataLoader {
        DataLoader::new(data).batch_size(self.batch_size)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum LossName {
    /// Of logits on the last axis; label -100 is ignored
    CrossEntropy,
    /// Mean squared error
    Mse,
    /// Binary cross-entropy of logits
    Bce,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// Weights to start from, as .safetensors
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// The loss of the model's first output
    #[arg(long, value_enum, default_value = "cross-entropy", ignore_case = true)]
    loss: LossName,
}

impl ModelFlags {
    pub fn loss(&self) -> Loss {
        match self.loss {
            LossName::CrossEntropy => Loss::CrossEntropy,
            LossName::Mse => Loss::Mse,
            LossName::Bce => Loss::Bce,
        }
    }

    pub fn weights(&self) -> Result<Option<Weights>> {
        self.weights.as_ref().map(Weights::load).transpose()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Layout")]
pub struct LayoutFlags {
    /// The places of this process
    #[arg(long, value_name = "LIST", default_value = "cpu")]
    places: Places,
    /// Compute threads [default: one for each core that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The sequential executor is the slow, plain reference; both give the same bits
    #[arg(long, value_parser = ["parallel", "sequential"], default_value = "parallel")]
    executor: String,
}

impl LayoutFlags {
    pub fn layout(&self) -> Layout {
        let layout = Layout::new().places(self.places.clone()).sequential(self.executor == "sequential");
        self.threads.into_iter().fold(layout, Layout::threads)
    }
}
