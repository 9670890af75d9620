//! The flags that say which data a command takes, and what is done to it.

use std::path::{Path, PathBuf};

use clap::Args;
use polyreme::{Data, DataLoader, DataOptions, Error, ErrorKind, Model, Normalization, Result};

use crate::flags::{Chosen, ModelFlags};

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// A folder of images or IDX files; an .npz, .npy or .safetensors file; a .csv, .tsv, .csv.gz or .parquet table; or text; for a language model, .jsonl or text [default: the embedded digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The label's array or column; beside an .npy file, the one with the labels [default: as in training, or else label]
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    /// Set this share of the samples aside, such as 0.1, and evaluate on that; it is the same in every run
    #[arg(long, value_name = "SHARE")]
    pub holdout: Option<f64>,
    /// Leave out the columns or arrays that match; repeatable
    #[arg(long, value_name = "GLOB")]
    ignore: Vec<String>,
    /// Make a feature of each category of the columns that match; repeatable
    #[arg(long, value_name = "GLOB")]
    categorical: Vec<String>,
    /// Give a gap among numbers its column's mean, and make one among categories a category
    #[arg(long)]
    fill_missing: bool,
    /// Give each column of numbers but the label mean 0 and variance 1
    #[arg(long)]
    standardize: bool,
    /// What the shorter side of an image goes to, before the centre is cut out [default: the model's]
    #[arg(long, value_name = "N")]
    image_size: Option<usize>,
    /// Of pixels from 0 to 1, such as imagenet or 0.5,0.5,0.5/0.2,0.2,0.2
    #[arg(long, value_name = "imagenet|MEANS/DEVIATIONS")]
    normalize: Option<Normalization>,
    /// The tokenizer.json of an ONNX text model, or its folder
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The column of sentences; twice for pairs
    #[arg(long, value_name = "COLUMN")]
    text: Vec<String>,
    /// The most tokens of a language model's row [default: its most, up to 2048] or of a sentence [default: 512], or else
    /// the bytes in each window of a text file [default: what the model takes, or else 64]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// The samples in each batch [default: 64; for a language model, 8]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
}

/// Opens files as the flags say, and as a model has been trained.
pub struct Opener<'a> {
    flags: &'a DataFlags,
    model: &'a Chosen,
    pub options: DataOptions,
}

impl DataFlags {
    pub fn rows(&self, model: &Chosen) -> usize {
        self.batch_size.unwrap_or(if model.as_language_model().is_some() { 8 } else { 64 })
    }

    pub fn window(&self, model: &Chosen) -> Option<usize> {
        self.context.or_else(|| model.as_onnx()?.positions())
    }

    pub fn loader(&self, data: Data, model: &Chosen) -> DataLoader {
        DataLoader::new(data).batch_size(self.rows(model))
    }

    pub fn opener<'a>(&'a self, model: &'a Chosen, model_flags: &ModelFlags) -> Result<Opener<'a>> {
        let mut options = match &model_flags.weights {
            Some(weights) if model.as_language_model().is_none() => DataOptions::saved_with(weights)?,
            _ => DataOptions::new(),
        };
        if let Some(onnx) = model.as_onnx() {
            options = options.or_saved_in(onnx.data_options());
        }
        options = options.fill_missing(self.fill_missing).standardize(self.standardize);
        options = self.ignore.iter().fold(options, DataOptions::ignore);
        options = self.categorical.iter().fold(options, DataOptions::categorical);
        options = self.text.iter().fold(options, DataOptions::text);
        if let Some(label) = &self.label {
            options = options.label(label);
        }
        if let Some(window) = self.window(model) {
            options = options.context(window);
        }
        if let Some(size) = self.image_size {
            options = options.image_size(size);
        }
        if let Some(normalization) = &self.normalize {
            options = options.normalize(normalization.clone());
        }
        if let Some(tokenizer) = &self.tokenizer {
            options = options.tokenizer(tokenizer);
        }
        Ok(Opener { flags: self, model, options })
    }

    /// Whether a flag asks for something to be done to the data.
    fn prepares(&self) -> bool {
        let for_tables = !self.categorical.is_empty() || self.fill_missing || self.standardize;
        for_tables
            || self.image_size.is_some()
            || self.normalize.is_some()
            || self.tokenizer.is_some()
            || !self.text.is_empty()
    }
}

fn refusal<T>(message: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Setting, message))
}

impl Opener<'_> {
    pub fn open(&self, path: &Path) -> Result<Data> {
        let has_arrays = path
            .extension()
            .is_some_and(|own| own.eq_ignore_ascii_case("npz") || own.eq_ignore_ascii_case("safetensors"));
        match self.model {
            Chosen::Language(_) if self.flags.prepares() => refusal(
                "a language model reads .jsonl or text with its own tokenizer; leave out the flags for tables, images and sentences",
            ),
            Chosen::Language(model) if !has_arrays => model.data(path, self.flags.context),
            _ => self.options.open(path),
        }
    }

    /// That of `--data`.
    pub fn data(&self) -> Result<Data> {
        let data = match (&self.flags.data, self.model) {
            (Some(path), _) => self.open(path)?,
            (None, Chosen::Language(_)) => refusal("a language model needs --data: a .jsonl file, or plain text")?,
            (None, _) if self.flags.prepares() => refusal("the flags for tables, images and sentences need --data")?,
            (None, _) => Data::digits(),
        };
        match self.flags.holdout {
            Some(share) => data.hold_out(share),
            None => Ok(data),
        }
    }
}
