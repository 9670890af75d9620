//! Tensors in a model: their element types, and their data wherever it lies.

pub(super) mod narrow;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use polyreme_core::{Array, DType, Result, ensure, error};

use super::proto::{Tensor, lookup};
use crate::stored::Encoding;
use crate::{Stored, file};

const HALF: i32 = 10;

const ENCODINGS: [(i32, Encoding); 13] = [
    (1, Encoding::Plain(DType::F32)),
    (2, Encoding::Plain(DType::U8)),
    (3, Encoding::I8),
    (4, Encoding::U16),
    (5, Encoding::I16),
    (6, Encoding::Plain(DType::I32)),
    (7, Encoding::Plain(DType::I64)),
    (9, Encoding::Plain(DType::Bool)),
    (HALF, Encoding::F16),
    (11, Encoding::Plain(DType::F64)),
    (12, Encoding::U32),
    (13, Encoding::U64),
    (16, Encoding::Plain(DType::Bf16)),
];

fn encoding(code: i64) -> Result<Encoding> {
    let found = ENCODINGS.iter().find(|(own, _)| i64::from(*own) == code).map(|&(_, encoding)| encoding);
    found.ok_or_else(|| {
        error!(Data, "element type {code} (strings, complex numbers or a quantised type) is not supported")
    })
}

/// The type that elements of an ONNX type are computed in.
pub(super) fn dtype(code: i64) -> Result<DType> {
    encoding(code).map(Encoding::dtype)
}

pub(super) fn code(dtype: DType) -> i32 {
    ENCODINGS.iter().find(|(_, own)| *own == Encoding::Plain(dtype)).expect("all are listed").0
}

/// The side files of one model, each mapped once.
pub(super) struct SideFiles {
    model: PathBuf,
    mapped: HashMap<String, Bytes>,
}

impl SideFiles {
    pub fn new(model: &Path) -> Self {
        Self { model: model.to_owned(), mapped: HashMap::new() }
    }

    /// A model from elsewhere could otherwise name any file, and have it copied into what the user saves and shares.
    fn open(&mut self, location: &str) -> Result<&Bytes> {
        if !self.mapped.contains_key(location) {
            let outside = || error!(Data, "its side file {location:?} lies outside the model's folder; move it there");
            let plain = Path::new(location)
                .components()
                .all(|part| matches!(part, std::path::Component::Normal(_) | std::path::Component::CurDir));
            let path = plain.then(|| self.model.with_file_name(location)).ok_or_else(outside)?;
            let missing = |cause| {
                error!(
                    Data,
                    "its side file {} cannot be opened ({cause}); copy it along with the model",
                    path.display()
                )
            };
            let real = path.canonicalize().map_err(missing)?;
            // A download cache links both the model and its side file into another folder.
            let folders = [
                self.model.with_file_name(".").canonicalize().ok(),
                self.model.canonicalize().ok().map(|model| model.with_file_name("")),
            ];
            folders.iter().flatten().find(|folder| real.starts_with(folder)).ok_or_else(outside)?;
            self.mapped.insert(
                location.to_owned(),
                file::map(&real).map_err(|error| error.context(format!("its side file is {}", path.display())))?,
            );
        }
        Ok(&self.mapped[location])
    }
}

impl Tensor {
    pub fn new(name: &str, array: &Array) -> Self {
        Self::of_stored(name, &array.clone().into())
    }

    /// `stored` has been made of an array.
    pub fn of_stored(name: &str, stored: &Stored) -> Self {
        Self {
            name: name.to_owned(),
            sizes: stored.shape().iter().map(|&size| size as i64).collect(),
            element: code(stored.dtype()),
            raw: stored.bytes().clone(),
            ..Self::default()
        }
    }

    /// Brings its data into `raw`, from a side file or a typed field, and checks it against its shape.
    /// One of an unsupported type is left as it is.
    pub fn gather(&mut self, side_files: &mut SideFiles) -> Result<()> {
        let Ok(encoding) = encoding(self.element.into()) else { return Ok(()) };
        let size = encoding.size();
        if self.location == 1 {
            let number = |key| {
                lookup(&self.external, key)
                    .map(|text| text.parse::<usize>().map_err(|_| error!(Data, "its {key}, {text:?}, is not a number")))
                    .transpose()
            };
            let location = lookup(&self.external, "location").map_or("", String::as_str);
            let whole = side_files.open(location)?;
            let start = number("offset")?.unwrap_or(0);
            let end = start
                .saturating_add(number("length")?.map_or_else(|| Stored::bytes_for(encoding, &self.shape()?), Ok)?);
            ensure!(
                end <= whole.len(),
                Data,
                "it ends at byte {end} of {location:?}, which has {}; copy that file again",
                whole.len()
            );
            self.raw = whole.slice(start..end);
        } else if self.raw.is_empty() {
            // Narrow types are kept in the low bytes of wide ones.
            let narrow = |bytes: &[u8], wide: usize| {
                bytes.chunks(wide).flat_map(|word| word.iter().take(size)).copied().collect::<Vec<u8>>()
            };
            let fields = [
                (bytemuck::cast_slice(&self.floats), 4),
                (bytemuck::cast_slice(&self.int32s), 4),
                (bytemuck::cast_slice(&self.int64s), 8),
                (bytemuck::cast_slice(&self.doubles), 8),
                (bytemuck::cast_slice(&self.uint64s), 8),
            ];
            self.raw = fields.into_iter().flat_map(|(bytes, wide)| narrow(bytes, wide)).collect();
        }
        *self = Self {
            name: std::mem::take(&mut self.name),
            sizes: std::mem::take(&mut self.sizes),
            element: self.element,
            raw: self.raw.clone(),
            ..Self::default()
        };
        self.stored().map(drop)
    }

    fn shape(&self) -> Result<Vec<usize>> {
        self.sizes
            .iter()
            .map(|&size| usize::try_from(size).map_err(|_| error!(Data, "it has an axis of size {size}")))
            .collect()
    }

    pub fn stored(&self) -> Result<Stored> {
        Stored::new(encoding(self.element.into())?, self.shape()?, self.raw.clone())
    }

    pub fn array(&self) -> Result<Array> {
        self.stored()?.to_array()
    }

    pub fn is_float(&self) -> bool {
        dtype(self.element.into()).is_ok_and(DType::is_float)
    }

    /// Whether all its elements are equal.
    pub fn is_uniform(&self) -> bool {
        self.stored().is_ok_and(|stored| stored.is_uniform())
    }

    /// Replaces its elements by those of an array of the type that it is computed in.
    pub fn replace(&mut self, stored: &Stored) -> Result<()> {
        self.raw = stored.bytes().clone();
        if self.element == HALF {
            let array = stored.to_array()?;
            let halves: Vec<half::f16> = array.as_slice()?.iter().copied().map(half::f16::from_f32).collect();
            ensure!(
                halves.iter().all(|half| half.is_finite()),
                Diverged,
                "the weight {:?} has outgrown float16; save it as .safetensors",
                self.name
            );
            self.raw = Bytes::copy_from_slice(bytemuck::cast_slice(&halves));
        }
        self.stored().map(drop)
    }
}
