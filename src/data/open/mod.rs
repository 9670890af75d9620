//! Opens data by the kind of its file.

mod arrays;
mod folders;
mod tables;

use std::path::Path;

use polyreme_core::ensure;
use polyreme_formats::{file, images, table, text};

use super::globs::Globs;
use super::view::View;
use crate::{Data, DataOptions, Dataset, Error, Result};

const LABEL: &str = "label";

/// One opening.
struct Opener<'a> {
    options: &'a DataOptions,
    path: &'a Path,
    label: &'a str,
    ignored: Globs<'a>,
}

impl DataOptions {
    /// Opens a folder of images or IDX files, an `.npz`, `.npy` or `.safetensors` file, a `.csv`, `.tsv`, `.csv.gz` or
    /// `.parquet` table, or any other file as text.
    ///
    /// Uncompressed arrays and text are mapped, not loaded, so the file must not change while it is in use.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Data> {
        let open = |label| {
            Opener { options: self, path: path.as_ref(), label, ignored: Globs::new(&self.ignored, label)? }.open()
        };
        match (&self.label, &self.saved.task.label) {
            (Some(label), _) => open(label),
            (None, None) => open(LABEL),
            (None, Some(saved)) => {
                let data = open(saved)?;
                if self.is_for_prediction || data.label().is_ok() {
                    return Ok(data);
                }
                Ok(open(LABEL).ok().filter(|other| other.label().is_ok()).unwrap_or(data))
            }
        }
    }
}

impl Opener<'_> {
    fn open(&self) -> Result<Data> {
        let path = self.path;
        let mut data = match file::extension(path).as_str() {
            _ if path.is_dir() => self.open_folder()?,
            _ if images::is_image(path) => self.open_images(path)?,
            _ if table::is_table(path) => self.open_table()?,
            "npz" => self.open_npz()?,
            "npy" => self.open_npy()?,
            "safetensors" => self.open_safetensors()?,
            _ => {
                let windows = text::read(path, self.options.context.unwrap_or(64), self.label)?;
                Data { source: format!("{} (read as text)", path.display()), ..self.name(windows) }
            }
        };
        self.check_flags(&data)?;

        if file::extension(path) == "jsonl" {
            data.warn(format!(
                "{} is read as plain text, with its braces and keys; only a language model's folder takes it as rows",
                path.display()
            ));
        }

        // An evaluation's file may well lack what the training file has too much.
        for glob in self.ignored.unused() {
            data.warn_in_training(format!(
                "--ignore {glob:?} leaves out nothing of {data}, which has {:?}",
                data.names()
            ));
        }
        Ok(data.warn_of_merged_classes())
    }

    /// Refuses what would do nothing to data of this kind.
    fn check_flags(&self, data: &Data) -> Result<()> {
        let DataOptions { categorical, preparing, images, tokenizer, text, .. } = self.options;
        let is_for_tables = !categorical.is_empty() || preparing.fills || preparing.standardizes;
        ensure!(
            !is_for_tables || data.table.is_some(),
            Setting,
            "--categorical, --fill-missing and --standardize are for the features of a table, which {data} has none of"
        );
        let is_for_images = images.size.is_some() || images.normalization.is_some() || images.crops || images.flips;
        ensure!(
            !is_for_images || data.images().is_some(),
            Setting,
            "--image-size, --normalize and --augment are for a folder of JPEG or PNG files, which {data} is not"
        );
        let is_for_sentences = tokenizer.is_some() || !text.is_empty();
        ensure!(
            !is_for_sentences || data.sentences().is_some(),
            Setting,
            "--tokenizer and --text are for a column of a table, which {data} is not"
        );
        Ok(())
    }

    fn name(&self, dataset: impl Dataset + 'static) -> Data {
        Data {
            source: self.path.display().to_string(),
            label: self.label.to_owned(),
            is_stored: true,
            ..Data::new(dataset)
        }
    }

    fn of_view(&self, view: View) -> Result<Data> {
        let source = self.path.display().to_string();
        let data = Data::of(view.samples()?);
        Ok(Data { source, label: self.label.to_owned(), is_stored: true, view: Some(view), ..data })
    }

    fn unreadable(&self, error: Error) -> Error {
        error.context(format!("cannot read {}", self.path.display()))
    }
}

impl Data {
    /// Opens a file or folder with the default [`DataOptions`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        DataOptions::new().open(path)
    }
}
