//! Writes one file of a checkpoint, a tensor at a time.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use polyreme_core::ir::Part;
use polyreme_core::{Array, DType, Result};
use serde_json::json;

use super::{CHECKSUM, Contents, Header, KEY, Parts, Piece};
use crate::Note;
use crate::file::{self, Written};
use crate::safetensors::{self, Slot};
use crate::stored::Encoding;

/// A variable, or a piece of one.
pub struct Entry {
    /// The variable's name.
    pub name: String,
    /// Its elements that the file gets.
    pub part: Part,
}

/// Writes a file that has no name yet. Rank 0's has a `header`. The `arrays` are those of the entries, in their order, which
/// must have wide elements first.
pub fn draft(
    path: &Path,
    header: Option<(Header, Note)>,
    parts: Option<Parts>,
    entries: &[Entry],
    arrays: &mut dyn FnMut() -> Option<Array>,
) -> Result<Written> {
    let mut slots = Vec::new();
    let mut pieces = BTreeMap::new();
    for Entry { name, part } in entries {
        let encoding = Encoding::Plain(part.whole.dtype);
        let shape = part.whole.shape.sizes();
        if part.is_all() {
            slots.push(Slot { name: name.clone(), encoding, shape });
            continue;
        }
        let Part { period, stripe, elements, .. } = part.clone();
        let key = format!("polyreme.piece.{}", pieces.len());
        slots.push(Slot { name: key.clone(), encoding, shape: vec![elements.len()] });
        pieces.insert(key, Piece { of: name.clone(), shape, period, stripe, elements });
    }
    slots.push(Slot { name: CHECKSUM.to_owned(), encoding: Encoding::Plain(DType::U8), shape: vec![4] });

    let (header, note) = header.unzip();
    let is_whole = header.is_some() && parts.is_none() && pieces.is_empty();
    let contents = Contents { format: if is_whole { 1 } else { 2 }, header, parts, pieces };
    let contents = serde_json::to_string(&contents).expect("only strings and numbers");
    let index = safetensors::index(&slots, json!({ Note::KEY: note.unwrap_or_default().to_json(), KEY: contents }));

    file::write_draft(path, |file| {
        let mut crc = crc32fast::Hasher::new();
        let mut put = |bytes: &[u8]| {
            crc.update(bytes);
            file.write_all(bytes)
        };
        put(&index)?;
        for _ in entries {
            put(arrays().ok_or_else(|| io::Error::other("training has ended in an error"))?.bytes())?;
        }
        file.write_all(&crc.finalize().to_le_bytes())
    })
}
