//! A text file as windows of bytes, each byte labelled with the next.

use std::path::Path;

use bytes::Bytes;
use polyreme_core::reader::{Dataset, Field};
use polyreme_core::{Array, DType, Result, ensure};

use crate::file;

/// The windows of a text. They do not overlap, so an epoch predicts each byte once.
pub struct Text {
    bytes: Bytes,
    window: usize,
    fields: [Field; 2],
}

/// Windows of `window` bytes, as `x`, and the same windows one byte later, as `label`.
pub fn read(path: &Path, window: usize, label: &str) -> Result<Text> {
    ensure!(window > 0, Setting, "a window needs at least one byte");
    file::read_as(path, file::Wanted::Text, |bytes| {
        // Any file would do as bytes, so one of another format would train, on nonsense.
        let binary = bytes.iter().take(4096).any(|&byte| byte == 0);
        ensure!(
            !binary,
            Data,
            "it is not text; data is a folder of IDX files, .npz, .safetensors, .csv, .tsv, or text in UTF-8"
        );
        ensure!(
            bytes.len() > window,
            Data,
            "it has {} bytes, but a window of {window} and its label need {}",
            bytes.len(),
            window.saturating_add(1)
        );
        Ok(Text { bytes, window, fields: ["x", label].map(|name| Field::new(name, DType::U8, &[window])) })
    })
}

impl Dataset for Text {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> usize {
        (self.bytes.len() - 1) / self.window
    }

    fn gather(&self, field: usize, rows: &[usize], batch: &mut Array) -> Result<()> {
        for (to, row) in batch.as_mut_slice()?.chunks_exact_mut(self.window).zip(rows) {
            to.copy_from_slice(&self.bytes[row * self.window + field..][..self.window]);
        }
        file::check_unchanged(&self.bytes)
    }
}
