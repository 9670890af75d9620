//! What a reader expects of a file, and the advice for a sound file of another kind.

use std::path::Path;

use bytes::Bytes;
use polyreme_core::{Error, ErrorKind, Result, bail};

use super::kind::Kind;
use super::mapping::{self, Hold};
use super::{extension, folder_of};

/// What a file is read as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// An ONNX model.
    Model,
    /// The tensors that such a model keeps outside its file.
    SideFile,
    /// Weights, in a safetensors file.
    Weights,
    /// A file in the folder of checkpoints.
    Checkpoint,
    /// A Chrome trace.
    Trace,
    /// Data in a safetensors file.
    Tensors,
    /// Data or inputs in an `.npz` archive.
    Npz,
    /// Data in an `.npy` file.
    Npy,
    /// Data in a Parquet file.
    Parquet,
    /// Data in a CSV or TSV file.
    Table,
    /// Data in an IDX file.
    Idx,
    /// Data that is text.
    Text,
    /// Data with an object of JSON on each line.
    Lines,
}

/// Refuses a file in place of a folder of checkpoints.
pub fn check_checkpoint_folder(path: &Path) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }

    let kind = mapping::map(path, Hold::Watch).ok().and_then(|bytes| Kind::of(&bytes));
    let advice = match kind {
        Some(Kind::Checkpoint) => format!(
            "name its folder, {}, to go on from the last checkpoint there, or pass it to --weights to start from its weights",
            folder_of(path).display()
        ),
        Some(Kind::Safetensors) => {
            "name a folder; to start from the weights in a file, pass it to --weights".to_owned()
        }
        _ => "name a folder, which need not exist yet".to_owned(),
    };
    let description = kind.map_or("a file", Kind::description);
    bail!(Setting, "{} is {description}, not a folder of checkpoints\n  {advice}", path.display())
}

impl Wanted {
    /// Refuses a file that is known to be of another kind. For a checkpoint the error is of kind `Setting`, because one
    /// of kind `Data` has the file set aside as damaged.
    pub(super) fn check(self, path: &Path, bytes: &Bytes) -> Result<()> {
        let Some(kind) = Kind::of(bytes).filter(|&kind| !self.admits(kind, path)) else { return Ok(()) };
        let message = format!("it is {}, {}\n  {}", kind.description(), self.contrast(), self.advice(kind));
        Err(Error::new(if self == Self::Checkpoint { ErrorKind::Setting } else { ErrorKind::Data }, message))
    }

    fn admits(self, kind: Kind, path: &Path) -> bool {
        match self {
            Self::Model => kind == Kind::Onnx,
            // Bare numbers can look like almost anything.
            Self::SideFile => !matches!(kind, Kind::LfsPointer | Kind::Html),
            Self::Weights => matches!(kind, Kind::Safetensors | Kind::Checkpoint),
            // Stray text under a checkpoint's name is damage.
            Self::Checkpoint => matches!(kind, Kind::Checkpoint | Kind::Text),
            Self::Trace => matches!(kind, Kind::Trace | Kind::Gzip),
            Self::Tensors => kind == Kind::Safetensors,
            Self::Npz => kind == Kind::Npz,
            Self::Npy => kind == Kind::Npy,
            Self::Parquet => kind == Kind::Parquet,
            Self::Table => kind == if extension(path) == "gz" { Kind::Gzip } else { Kind::Text },
            Self::Idx => matches!(kind, Kind::Idx | Kind::Gzip),
            Self::Text if kind == Kind::Html => ["html", "htm"].contains(&extension(path).as_str()),
            Self::Text if matches!(kind, Kind::Json | Kind::Trace) => extension(path) != "json",
            Self::Text => matches!(kind, Kind::Text | Kind::Xml),
            Self::Lines => matches!(kind, Kind::Text | Kind::Json | Kind::Trace),
        }
    }

    fn contrast(self) -> &'static str {
        match self {
            Self::Model => "not an ONNX model",
            Self::SideFile => "not the model's tensors",
            Self::Weights => "not weights in a safetensors file",
            Self::Checkpoint => "not a checkpoint",
            Self::Trace => "not a trace",
            Self::Tensors => "not data in a safetensors file",
            Self::Npz => "not an .npz archive",
            Self::Npy => "not an .npy array",
            Self::Parquet => "not a Parquet file",
            Self::Table => "not a table in CSV or TSV",
            Self::Idx => "not an IDX file",
            Self::Text => "but a file of this name would be read as plain text",
            Self::Lines => "not lines of JSON",
        }
    }

    fn advice(self, kind: Kind) -> &'static str {
        match (self, kind) {
            (_, Kind::LfsPointer) => "fetch the file that it stands for, with `git lfs pull`",
            (Self::Text, Kind::Html) => {
                "if a download has saved it in place of the data, fetch that again; to train on the page as text, \
                 give it a name that ends in .html"
            }
            (Self::Text, Kind::Json) => {
                "save its rows as .csv, or as arrays in an .npz archive; to train on it as text, give it a name that \
                 ends in .txt"
            }
            (_, Kind::Html) => "if a download has saved it in place of the file, fetch that from its direct address",
            (Self::Checkpoint, Kind::Safetensors) => "move it out of the folder; --weights starts a run from weights",
            (Self::Checkpoint, _) => "move it out of the folder",
            (Self::Trace, _) => "record a trace with --trace",
            (_, Kind::Archive(_)) | (Self::Model | Self::Weights, Kind::Gzip) => "unpack it first",
            (Self::Lines, Kind::Gzip) => "unpack it first",
            (Self::Lines, _) => "save each row as one line of JSON, as Dataset.to_json does",
            (_, Kind::Trace) => "`polyreme report` reads traces",
            (Self::Model | Self::SideFile, _) => advice_for_a_model(kind),
            (Self::Weights, _) => advice_for_weights(kind),
            (Self::Tensors | Self::Npz | Self::Npy | Self::Parquet | Self::Table | Self::Idx | Self::Text, _) => {
                advice_for_data(kind)
            }
        }
    }
}

fn advice_for_a_model(kind: Kind) -> &'static str {
    match kind {
        Kind::Checkpoint => {
            "it has no network; name the .onnx file or built-in model that was trained, and pass this file to --weights, \
             or its folder to --checkpoint with --resume"
        }
        Kind::Safetensors => {
            "it has no network; name an .onnx file or a built-in model, and pass weights to --weights, and data to --data"
        }
        Kind::PyTorch => "load the model in PyTorch, and export it with torch.onnx.export",
        Kind::Pickle => "load the model in Python and export it, as with torch.onnx.export or skl2onnx",
        Kind::Keras | Kind::Hdf5 => "load the model in Keras, and export it with model.export(path, format=\"onnx\")",
        Kind::Gguf | Kind::TensorFlowLite => "export the model that it was converted from to ONNX",
        Kind::Npz | Kind::Idx | Kind::Text => "name an .onnx file or a built-in model; data goes after --data",
        _ => "name an .onnx file or a built-in model",
    }
}

fn advice_for_weights(kind: Kind) -> &'static str {
    match kind {
        Kind::Onnx => "name it as the model; it has its own weights",
        Kind::PyTorch | Kind::Pickle => "load it in Python, and save its tensors with safetensors.torch.save_file",
        Kind::Npz | Kind::Npy => "if it holds weights, save them by name with safetensors.numpy.save_file",
        Kind::Keras | Kind::Hdf5 | Kind::Gguf | Kind::TensorFlowLite => {
            "export the model with its weights to ONNX, and name that as the model"
        }
        _ => "name a .safetensors file, as --save writes",
    }
}

fn advice_for_data(kind: Kind) -> &'static str {
    match kind {
        Kind::Npz => "as --data, it needs a name that ends in .npz",
        Kind::Safetensors => "as --data, it needs a name that ends in .safetensors",
        Kind::Text => "as --data, a table needs a name that ends in .csv or .tsv, and other text one such as .txt",
        Kind::Idx => "as --data, name its folder",
        Kind::Gzip => {
            "a gzipped table needs a name that ends in .csv.gz; for IDX files, name their folder; else unpack it first"
        }
        Kind::Onnx => "name it as the model",
        Kind::Checkpoint => "to start from its weights, pass it to --weights",
        Kind::Npy => "as --data, it needs a name that ends in .npy",
        Kind::Parquet => "as --data, it needs a name that ends in .parquet",
        Kind::PyTorch | Kind::Pickle | Kind::Hdf5 => {
            "load it in Python, and save the arrays by name, as with numpy.savez(path, x=x, label=label)"
        }
        Kind::Image(_) => "name a folder that has a folder of JPEG or PNG files for each class",
        Kind::Table(_) | Kind::Json => "save its rows as .csv, or as arrays in an .npz archive",
        _ => {
            "data is a folder of images or IDX files, .npz, .npy, .safetensors, .csv, .tsv, .parquet, or text in UTF-8"
        }
    }
}
