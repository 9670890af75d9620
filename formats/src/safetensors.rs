//! Safetensors files, of weights or of data, and the note that Polyreme puts in the weights that it saves.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use bytes::Bytes;
use polyreme_core::{DType, Result, bail};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, Value, json};

use crate::file::{self, Wanted, damaged};
use crate::stored::Encoding;
use crate::{Note, Stored, checkpoint};

const ENCODINGS: [(Dtype, Encoding); 13] = [
    (Dtype::F32, Encoding::Plain(DType::F32)),
    (Dtype::F64, Encoding::Plain(DType::F64)),
    (Dtype::BF16, Encoding::Plain(DType::Bf16)),
    (Dtype::I32, Encoding::Plain(DType::I32)),
    (Dtype::I64, Encoding::Plain(DType::I64)),
    (Dtype::U8, Encoding::Plain(DType::U8)),
    (Dtype::BOOL, Encoding::Plain(DType::Bool)),
    (Dtype::F16, Encoding::F16),
    (Dtype::I8, Encoding::I8),
    (Dtype::I16, Encoding::I16),
    (Dtype::U16, Encoding::U16),
    (Dtype::U32, Encoding::U32),
    (Dtype::U64, Encoding::U64),
];

type Tensors = Vec<(String, Stored)>;

/// A file of weights.
pub struct Opened {
    /// Ordered by name. Of a checkpoint, only the weights that it has whole.
    pub tensors: Tensors,
    /// An empty one for a file from elsewhere.
    pub note: Note,
    /// Whether it is a checkpoint that has other weights in pieces.
    pub has_pieces: bool,
}

/// Maps a file of weights.
pub fn read(path: &Path) -> Result<Opened> {
    file::read_as(path, Wanted::Weights, |bytes| {
        let (mut tensors, metadata) = parse(bytes)?;
        let mut has_pieces = false;
        if let Some(header) = metadata.get(checkpoint::KEY) {
            tensors.retain(|(name, _)| !name.starts_with("polyreme."));
            has_pieces = checkpoint::Checkpoint::has_weights_in_pieces(header)?;
        }
        Ok(Opened { tensors, note: Note::parse(metadata.get(Note::KEY))?, has_pieces })
    })
}

/// The tensors of a file of data, ordered by name.
pub fn read_data(path: &Path) -> Result<Tensors> {
    file::read_as(path, Wanted::Tensors, |bytes| Ok(parse(bytes)?.0))
}

fn parse(bytes: Bytes) -> Result<(Tensors, HashMap<String, String>)> {
    let (tensors, metadata) = parse_unverified(bytes.clone())?;
    if metadata.contains_key(checkpoint::KEY) {
        checkpoint::verify(&bytes)?;
    }
    Ok((tensors, metadata))
}

/// It reads only the header, and so leaves a checkpoint's checksum alone.
pub(crate) fn parse_unverified(bytes: Bytes) -> Result<(Tensors, HashMap<String, String>)> {
    let (header, index) = SafeTensors::read_metadata(&bytes).map_err(|cause| damaged("safetensors", cause))?;
    let data = bytes.slice(size_of::<u64>() + header..);
    let metadata = index.metadata().clone().unwrap_or_default();
    let mut tensors = Vec::new();
    for (name, info) in index.tensors() {
        let Some(&(_, encoding)) = ENCODINGS.iter().find(|(own, _)| *own == info.dtype) else {
            bail!(Data, "the tensor {name:?} is {}, which is not supported; save it as F32", info.dtype)
        };
        let stored = Stored::new(encoding, info.shape.clone(), data.slice(info.data_offsets.0..info.data_offsets.1));
        tensors.push((name.clone(), stored.map_err(|error| error.context(format!("in the tensor {name:?}")))?));
    }
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok((tensors, metadata))
}

/// A tensor's entry in the index of a file.
pub(crate) struct Slot {
    pub name: String,
    pub encoding: Encoding,
    pub shape: Vec<usize>,
}

/// What a file begins with, if its tensors follow in this order. Wide elements must come first, which keeps all aligned.
///
/// The format's own crate writes only tensors that are all in memory at once.
pub(crate) fn index(slots: &[Slot], metadata: Value) -> Vec<u8> {
    let mut index = Map::from_iter([("__metadata__".to_owned(), metadata)]);
    let mut start = 0;
    for Slot { name, encoding, shape } in slots {
        let (dtype, _) = ENCODINGS.iter().find(|(_, own)| own == encoding).expect("it is an array or of such a file");
        let end = start + shape.iter().product::<usize>() * encoding.size();
        index.insert(name.clone(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
        start = end;
    }
    let mut json = serde_json::to_vec(&index).expect("only strings and numbers");
    json.resize(json.len().next_multiple_of(8), b' ');
    [&(json.len() as u64).to_le_bytes(), &json[..]].concat()
}

/// Writes tensors. The same tensors and note give the same bytes.
pub fn write(path: &Path, tensors: Tensors, note: &Note) -> Result<()> {
    write_stored(path, tensors, json!({ Note::KEY: note.to_json() }))
}

/// Writes tensors with the mark that `transformers` looks for.
pub(crate) fn write_for_pytorch(path: &Path, tensors: Tensors) -> Result<()> {
    write_stored(path, tensors, json!({ "format": "pt" }))
}

fn write_stored(path: &Path, mut tensors: Tensors, metadata: Value) -> Result<()> {
    tensors.sort_by_key(|(name, stored)| (Reverse(stored.encoding.size()), name.clone()));
    let slot = |(name, stored): &(String, Stored)| Slot {
        name: name.clone(),
        encoding: stored.encoding,
        shape: stored.shape().to_vec(),
    };
    let index = index(&Vec::from_iter(tensors.iter().map(slot)), metadata);
    file::write(path, |file| {
        file.write_all(&index)?;
        tensors.iter().try_for_each(|(_, stored)| file::copy(stored.bytes(), file))
    })
}
