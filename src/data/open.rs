//! Opens data by the kind of its file.

use std::path::Path;

use polyreme_core::{bail, error};
use polyreme_formats::idx::{self, Part};
use polyreme_formats::npz::Contents;
use polyreme_formats::{Arrays, Unread, file, npz, safetensors, table, text};

use super::ignore::Ignored;
use crate::{Data, Dataset, Error, Result};

/// How a file of data is read.
#[derive(Clone, Debug)]
#[must_use]
pub struct DataOptions {
    label: String,
    window: usize,
    ignored: Vec<String>,
}

impl Default for DataOptions {
    fn default() -> Self {
        Self { label: "label".to_owned(), window: 64, ignored: Vec::new() }
    }
}

impl DataOptions {
    /// The label is called `label`, and text is cut into windows of 64 bytes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the name of the label's array or column.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Sets the bytes in a window of text.
    pub fn context(self, bytes: usize) -> Self {
        Self { window: bytes, ..self }
    }

    /// Leaves out the columns or arrays whose names match a glob, such as `*_id`, in any letter case. It can be repeated,
    /// and never leaves out the label.
    pub fn ignore(mut self, glob: impl Into<String>) -> Self {
        self.ignored.push(glob.into());
        self
    }

    /// Opens a folder of IDX files, an `.npz`, `.safetensors`, `.csv` or `.tsv` file, or any other as text.
    ///
    /// Uncompressed arrays and text are mapped, not loaded, so the file must not change while it is in use.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Data> {
        let path = path.as_ref();
        let ignored = Ignored::new(&self.ignored, &self.label)?;
        let is_ignored = |name: &str| ignored.matches(name);
        let mut data = match file::extension(path).as_str() {
            _ if path.is_dir() => self.open_folder(path)?,
            "npz" => self.of_arrays(path, npz::contents(path, &is_ignored)?)?,
            "safetensors" => {
                let mut arrays = safetensors::read_data(path)?;
                arrays.retain(|(name, _)| !is_ignored(name));
                self.of_arrays(path, Contents { arrays, unread: Vec::new() })?
            }
            "csv" | "tsv" => {
                let table = table::read_without(path, &self.label, &is_ignored)?;
                let data = self.name(path, table.arrays()?);
                Data { table: Some(table), ..data }.warn_of_merged_classes()
            }
            _ => Data {
                source: format!("{} (read as text)", path.display()),
                ..self.name(path, text::read(path, self.window, &self.label)?)
            },
        };

        if file::extension(path) == "jsonl" {
            data.warn(format!(
                "{} is read as plain text, with its braces and keys; only a language model's folder takes it as rows",
                path.display()
            ));
        }

        // An evaluation's file may well lack what the training file has too much.
        for glob in ignored.unused() {
            data.warn_in_training(format!(
                "--ignore {glob:?} leaves out nothing of {data}, which has {:?}",
                data.names()
            ));
        }
        Ok(data)
    }

    fn open_folder(&self, path: &Path) -> Result<Data> {
        let part = |part| -> Result<Option<Data>> {
            let arrays = idx::read(path, part, &self.label)?;
            Ok(arrays.map(|arrays| Data { has_pixels: arrays.has_pixels(), ..self.name(path, arrays) }))
        };
        match (part(Part::Train)?, part(Part::Test)?) {
            (Some(train), test) => Ok(Data { test: test.map(Box::new), ..train }),
            (None, Some(test)) => Ok(test),
            (None, None) => Err(unreadable(path)(error!(
                Data,
                "the folder has no IDX files, such as train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz"
            ))),
        }
    }

    fn of_arrays(&self, path: &Path, Contents { arrays, mut unread }: Contents) -> Result<Data> {
        let mut readable = Vec::new();
        for (name, array) in arrays {
            match Unread::of_large_numbers(&name, &array) {
                Some(large) => unread.push(large),
                None => readable.push((name, array)),
            }
        }

        let is_label = |name: &str| name.trim().eq_ignore_ascii_case(self.label.trim());
        let has_input = readable.iter().any(|(name, array)| !is_label(name) && !array.shape().is_empty());
        if let (false, Some(Unread { name, content, .. })) = (has_input, unread.iter().find(|own| !is_label(&own.name)))
        {
            bail!(Data, "cannot read {name:?} in {}: it holds {content}; save it as float32 or int64", path.display());
        }

        let mut data = self.name(path, Arrays::new(readable).map_err(unreadable(path))?);
        // An array of another length, such as the names of the classes, cannot have been meant for the model.
        for Unread { name, rows, content } in &unread {
            if *rows == data.samples() && !is_label(name) {
                data.warn(format!(
                    "{name:?} in {data} holds {content}, and is not read; save it as float32 or int64 if the model \
                     needs it, or else pass --ignore {name:?}"
                ));
            }
        }
        Ok(Data { unread, ..data })
    }

    fn name(&self, path: &Path, dataset: impl Dataset + 'static) -> Data {
        Data { source: path.display().to_string(), label: self.label.clone(), is_stored: true, ..Data::new(dataset) }
    }
}

fn unreadable(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(format!("cannot read {}", path.display()))
}

impl Data {
    /// Opens a file or folder with the default [`DataOptions`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        DataOptions::new().open(path)
    }
}
