//! Safetensors files, of weights or of data, and the note that Polyreme puts in the weights that it saves.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use polyreme_core::{Array, DType, Result, bail};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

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

/// The tensors, ordered by name, and the note; an empty one for a file from elsewhere. Of a checkpoint, only the weights.
pub fn read(path: &Path) -> Result<(Tensors, Note)> {
    file::read_as(path, Wanted::Weights, |bytes| {
        let (mut tensors, metadata) = parse(bytes)?;
        tensors.retain(|(name, _)| !(metadata.contains_key(checkpoint::KEY) && name.starts_with("polyreme.")));
        Ok((tensors, Note::parse(metadata.get(Note::KEY))?))
    })
}

/// The tensors of a file of data, ordered by name.
pub fn read_data(path: &Path) -> Result<Tensors> {
    file::read_as(path, Wanted::Tensors, |bytes| Ok(parse(bytes)?.0))
}

pub(crate) fn parse(bytes: Bytes) -> Result<(Tensors, HashMap<String, String>)> {
    let (header, index) = SafeTensors::read_metadata(&bytes).map_err(|cause| damaged("safetensors", cause))?;
    let (data, metadata, mut tensors) =
        (bytes.slice(size_of::<u64>() + header..), index.metadata().clone().unwrap_or_default(), Vec::new());
    if metadata.contains_key(checkpoint::KEY) {
        checkpoint::verify(&bytes)?;
    }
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

pub(crate) fn dtype(dtype: DType) -> Dtype {
    ENCODINGS.iter().find(|(_, own)| *own == Encoding::Plain(dtype)).expect("all are listed").0
}

/// Writes tensors. The same tensors and note give the same bytes.
pub fn write<'a>(path: &Path, tensors: impl IntoIterator<Item = (&'a str, &'a Array)>, note: &Note) -> Result<()> {
    let tensors = Vec::from_iter(tensors.into_iter().map(|(name, array)| (name.to_owned(), array.clone().into())));
    write_stored(path, &tensors, (Note::KEY, note.to_json()))
}

/// Writes tensors in the types that they are stored in, with the mark that `transformers` looks for.
pub(crate) fn write_for_pytorch(path: &Path, tensors: &[(String, Stored)]) -> Result<()> {
    write_stored(path, tensors, ("format", "pt".to_owned()))
}

fn write_stored(path: &Path, tensors: &[(String, Stored)], (key, entry): (&str, String)) -> Result<()> {
    let mut views = Vec::new();
    for (name, stored) in tensors {
        let (dtype, _) =
            ENCODINGS.iter().find(|(_, own)| *own == stored.encoding).expect("it is an array or of such a file");
        views.push((
            name,
            TensorView::new(*dtype, stored.shape().to_vec(), stored.bytes()).expect("it fills its shape"),
        ));
    }
    let metadata = HashMap::from([(key.to_owned(), entry)]);
    file::write(path, |file| {
        let bytes = safetensors::serialize(views, Some(metadata)).map_err(io::Error::other)?;
        for (_, stored) in tensors {
            file::check_unchanged(stored.bytes()).map_err(io::Error::other)?;
        }
        file.write_all(&bytes)
    })
}
