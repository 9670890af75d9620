//! Files of named arrays.

use std::path::Path;
use std::sync::Arc;

use polyreme_core::{bail, ensure};
use polyreme_formats::npz::{self, Contents};
use polyreme_formats::table::LabelColumn;
use polyreme_formats::{Arrays, Unread, file, safetensors};

use super::{LABEL, Opener};
use crate::data::view::{Inputs, View};
use crate::{Data, Dataset, Result};

impl Opener<'_> {
    pub(super) fn open_npz(&self) -> Result<Data> {
        self.of_arrays(npz::contents(self.path, &|name| self.ignored.matches(name))?)
    }

    pub(super) fn open_safetensors(&self) -> Result<Data> {
        let mut arrays = safetensors::read_data(self.path)?;
        arrays.retain(|(name, _)| !self.ignored.matches(name));
        self.of_arrays(Contents { arrays, ..Contents::default() })
    }

    pub(super) fn open_npy(&self) -> Result<Data> {
        let mut contents = Contents::default();
        contents.add_file("x", self.path)?;
        let labels = Path::new(self.label);
        let has_labels = file::extension(labels) == "npy";
        if has_labels {
            contents.add_file(LABEL, labels)?;
        }
        let data = Opener { label: LABEL, ignored: self.ignored.clone(), ..*self }.of_arrays(contents)?;
        Ok(Data { lacks_labels: (!has_labels).then_some("name the .npy file that has them with --label"), ..data })
    }

    fn is_label(&self, name: &str) -> bool {
        name.trim().eq_ignore_ascii_case(self.label.trim())
    }

    fn of_arrays(&self, Contents { arrays, mut texts, mut unread }: Contents) -> Result<Data> {
        let mut readable = Vec::new();
        for (name, array) in arrays {
            match Unread::of_large_numbers(&name, &array) {
                Some(large) => unread.push(large),
                None => readable.push((name, array)),
            }
        }

        let has_input = readable.iter().any(|(name, array)| !self.is_label(name) && !array.shape().is_empty());
        let unread_input = unread.iter().find(|own| !self.is_label(&own.name));
        if let (false, Some(Unread { name, content, .. })) = (has_input, unread_input) {
            bail!(
                Data,
                "cannot read {name:?} in {}: it holds {content}; save it as float32 or int64",
                self.path.display()
            );
        }

        let arrays = Arrays::new(readable).map_err(|error| self.unreadable(error))?;
        let samples = arrays.len();
        if self.options.is_for_prediction {
            texts.retain(|text| text.cells.len() == samples);
            return Ok(Data { unread, carried: texts.into(), ..self.name(arrays) });
        }

        let mut data = match texts.iter().find(|text| self.is_label(&text.name)) {
            Some(names) => {
                let rows = names.cells.len();
                ensure!(rows == samples, Data, "{} has {samples} samples, but {rows} labels", self.path.display());
                let labels =
                    LabelColumn::of_names(&names.name, &names.cells).map_err(|error| self.unreadable(error))?;
                self.of_view(View::of(Inputs::Arrays(Arc::new(arrays)), Some(labels)))?
            }
            None => self.name(arrays),
        };
        // An array of another length, such as the names of the classes, cannot have been meant for the model.
        for Unread { name, rows, content } in &unread {
            if *rows == Some(samples) && !self.is_label(name) {
                data.warn(format!(
                    "{name:?} in {data} holds {content}, and is not read; save it as float32 or int64 if the model \
                     needs it, or else pass --ignore {name:?}"
                ));
            }
        }
        Ok(Data { unread, ..data })
    }
}
