//! Sentences as the inputs of a text model. Each batch is padded to its longest row.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use polyreme_core::reader::{Assemble, Dataset, DrawsOf, Field};
use polyreme_core::{Array, DType, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::file;
use crate::table::Text;
use crate::tokens::Encoder;

const FIELDS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];

/// How sentences become tokens. It is saved with the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tokenizing {
    /// The column of the sentences, or the two of pairs, in lower case.
    pub columns: Vec<String>,
    /// The most tokens of a row.
    pub context: usize,
    /// The text of a `tokenizer.json`.
    pub tokenizer: Arc<str>,
}

/// Reads a `tokenizer.json`, or the one in a folder.
pub fn read_tokenizer(path: &Path) -> Result<Arc<str>> {
    let path = if path.is_dir() { &path.join("tokenizer.json") } else { path };
    file::read(path, |bytes| {
        Encoder::new(&bytes, None)?;
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(|cause| file::damaged("JSON", cause))?;
        Ok(json.to_string().into())
    })
}

/// The tokens of all rows.
pub struct Sentences {
    /// How they have been made.
    pub tokenizing: Tokenizing,
    /// How many rows have lost their end.
    pub truncated: usize,
    /// Whether every batch is padded to the whole context.
    pub is_fixed: bool,
    texts: Arc<[Text]>,
    tokens: Vec<u32>,
    types: Vec<u8>,
    /// Where each row begins, and where the last ends.
    starts: Vec<usize>,
    padding: u32,
    fields: Vec<Field>,
}

impl Sentences {
    /// Of one column, or of the two of pairs.
    pub fn new(texts: Arc<[Text]>, tokenizing: Tokenizing, is_fixed: bool) -> Result<Self> {
        /// So many rows are encoded at a time, in parallel.
        const TOGETHER: usize = 4096;
        let context = tokenizing.context;
        ensure!(context >= 8, Setting, "sentences need a --context of at least 8 tokens, not {context}");
        let encoder = Encoder::new(tokenizing.tokenizer.as_bytes(), Some(context))?;
        let by_name = || ["[PAD]", "<pad>"].iter().find_map(|name| encoder.token(name));
        let padding = encoder.padding().or_else(by_name).unwrap_or(0);

        let mut all = Self {
            tokenizing,
            truncated: 0,
            is_fixed,
            texts: texts.clone(),
            tokens: Vec::new(),
            types: Vec::new(),
            starts: vec![0],
            padding,
            fields: Vec::new(),
        };
        let input = |row: usize| (&*texts[0].cells[row], texts.get(1).map(|second| &*second.cells[row]));
        let rows = texts[0].cells.len();
        for first in (0..rows).step_by(TOGETHER) {
            let inputs = Vec::from_iter((first..rows.min(first + TOGETHER)).map(input));
            for encoding in encoder.encode_rows(&inputs)? {
                all.tokens.extend(encoding.ids);
                all.types.extend(encoding.types.iter().map(|&own| own as u8));
                all.starts.push(all.tokens.len());
                all.truncated += usize::from(encoding.is_truncated);
            }
        }
        let longest = all.length(0..rows);
        all.fields = FIELDS.map(|name| Field::new(name, DType::I64, &[longest])).into();
        Ok(all)
    }

    /// The same for a model that takes only this length.
    pub fn of_length(&self, length: usize) -> Result<Self> {
        Self::new(self.texts.clone(), Tokenizing { context: length, ..self.tokenizing.clone() }, true)
    }

    /// What a batch of these rows is padded to.
    fn length(&self, rows: impl Iterator<Item = usize>) -> usize {
        let longest = rows.map(|row| self.starts[row + 1] - self.starts[row]).max().unwrap_or(0);
        if self.is_fixed { self.tokenizing.context } else { longest.max(1) }
    }
}

impl Dataset for Sentences {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> usize {
        self.starts.len() - 1
    }

    fn gather(&self, field: usize, rows: &[usize], batch: &mut Array) -> Result<()> {
        let length = batch.shape()[1];
        for (line, &row) in batch.as_mut_slice::<i64>()?.chunks_exact_mut(length).zip(rows) {
            line.fill(if field == 0 { self.padding.into() } else { 0 });
            for (slot, at) in line.iter_mut().zip(self.starts[row]..self.starts[row + 1]) {
                *slot = [self.tokens[at].into(), 1, self.types[at].into()][field];
            }
        }
        Ok(())
    }
}

impl Assemble for Sentences {
    /// All places pad alike, so that the layout changes nothing.
    fn assemble(&self, all: &[usize], own: Range<usize>, _: &DrawsOf, batch: &mut Vec<Array>) -> Result<()> {
        let shape = [own.len(), self.length(all.iter().copied())];
        batch.clear();
        for field in 0..FIELDS.len() {
            batch.push(Array::zeros(DType::I64, &shape)?);
            self.gather(field, &all[own.clone()], &mut batch[field])?;
        }
        Ok(())
    }
}
