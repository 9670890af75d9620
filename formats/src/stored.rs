//! An array as a file holds it, decoded only as far as it is asked for.

use std::path::Path;

use bytemuck::{Pod, pod_read_unaligned};
use bytes::Bytes;
use polyreme_core::ir::{Overlap, Part, StoredAs, Type};
use polyreme_core::{Array, DType, Deferred, Result, ensure};

use crate::file;

const _: () = assert!(cfg!(target_endian = "little"), "arrays are copied to and from little-endian files");

/// How one element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Plain(DType),
    F16,
    I8,
    I16,
    U16,
    U32,
    U64,
    /// A byte that stands for a 255th of itself.
    Pixel,
    /// A byte that stands for a class.
    Class,
}

impl Encoding {
    /// The narrowest element type that holds it.
    pub fn dtype(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::F16 | Self::Pixel => DType::F32,
            Self::I8 | Self::I16 | Self::U16 => DType::I32,
            Self::U32 | Self::U64 | Self::Class => DType::I64,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.size(),
            Self::I8 | Self::Pixel | Self::Class => 1,
            Self::F16 | Self::I16 | Self::U16 => 2,
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }

    fn decode(self, from: &[u8], to: &mut [u8]) {
        match self {
            Self::Plain(_) => to.copy_from_slice(from),
            Self::F16 => convert(from, to, half::f16::to_f32),
            Self::I8 => convert::<i8, i32>(from, to, i32::from),
            Self::I16 => convert::<i16, i32>(from, to, i32::from),
            Self::U16 => convert::<u16, i32>(from, to, i32::from),
            Self::U32 => convert::<u32, i64>(from, to, i64::from),
            Self::U64 => convert(from, to, |x: u64| x.min(i64::MAX as u64) as i64),
            Self::Pixel => convert(from, to, |x: u8| f32::from(x) / 255.0),
            Self::Class => convert::<u8, i64>(from, to, i64::from),
        }
    }
}

fn convert<S: Pod, D: Pod>(from: &[u8], to: &mut [u8], widen: impl Fn(S) -> D) {
    for (to, from) in bytemuck::cast_slice_mut(to).iter_mut().zip(from.chunks_exact(size_of::<S>())) {
        *to = widen(pod_read_unaligned(from));
    }
}

/// An array in a file. Its bytes match its shape.
#[derive(Clone, Debug)]
pub struct Stored {
    pub(crate) encoding: Encoding,
    shape: Vec<usize>,
    bytes: Bytes,
    pub(crate) big_endian: bool,
    /// Whether the first axis is the fastest.
    pub(crate) fortran: bool,
}

impl Stored {
    /// The most axes of an array.
    const MAX_RANK: usize = 32;

    pub(crate) fn new(encoding: Encoding, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        let needed = Self::bytes_for(encoding, &shape)?;
        let present = bytes.len();
        ensure!(
            needed == present,
            Data,
            "its shape, {shape:?}, needs {needed} bytes, but it has {present}; the file is truncated or damaged"
        );
        Ok(Self { encoding, shape, bytes, big_endian: false, fortran: false })
    }

    pub(crate) fn bytes_for(encoding: Encoding, shape: &[usize]) -> Result<usize> {
        ensure!(
            shape.len() <= Self::MAX_RANK,
            Data,
            "it has {} axes, and the limit is {}",
            shape.len(),
            Self::MAX_RANK
        );
        Type::fixed(encoding.dtype(), shape).check_size()?;
        Ok(shape.iter().product::<usize>() * encoding.size())
    }

    /// An array that takes no memory, because it lies in a file without a name, in this folder.
    pub fn spilled(array: &Array, folder: &Path) -> Result<Self> {
        let bytes = file::spill(folder, |write| write(array.bytes()))?;
        Self::new(Encoding::Plain(array.dtype()), array.shape().to_vec(), bytes)
    }

    /// Its bytes, as the file has them.
    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Whether all its elements are equal.
    pub(crate) fn is_uniform(&self) -> bool {
        let size = self.encoding.size().min(self.bytes.len());
        self.bytes[size..] == self.bytes[..self.bytes.len() - size]
    }

    /// The type of its elements once they are decoded.
    pub fn dtype(&self) -> DType {
        self.encoding.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// All of it.
    pub fn to_array(&self) -> Result<Array> {
        self.deferred().make()
    }

    /// All of it or a part, once that is needed.
    pub fn deferred(&self) -> Deferred {
        let stored = self.clone();
        let read = move |part: &Part| {
            let mut array = part.zeros()?;
            stored.fill(&Part::all(&part.whole), part, &mut array)?;
            Ok(array)
        };
        let mut deferred = Deferred::in_parts(Type::fixed(self.dtype(), &self.shape), read);
        if self.encoding == Encoding::F16 {
            deferred.stored_as = Some(StoredAs::F16);
        }
        deferred
    }

    /// Being the `own` part of a variable, it decodes what a `wanted` one has of that into `array`, and reads nothing else.
    pub(crate) fn fill(&self, own: &Part, wanted: &Part, array: &mut Array) -> Result<()> {
        /// After so many elements, the file's pages are given back.
        const STRETCH: usize = 1 << 20;
        let size = self.dtype().size();
        let mut unreturned = 0;
        if wanted.overlaps(own).next().is_none() {
            return Ok(());
        }
        array.write_bytes(|bytes| {
            for Overlap { first, second, len } in wanted.overlaps(own) {
                for (number, to) in bytes[first * size..][..len * size].chunks_mut(STRETCH * size).enumerate() {
                    self.decode(second + number * STRETCH, to);
                    unreturned += to.len() / size;
                    if unreturned >= STRETCH {
                        file::give_back(&self.bytes);
                        unreturned = 0;
                    }
                }
            }
        })?;
        file::give_back(&self.bytes);
        file::check_unchanged(&self.bytes)
    }

    /// Decodes elements from the `first` on.
    fn decode(&self, first: usize, to: &mut [u8]) {
        let size = self.encoding.size();
        let wide = self.dtype().size();
        if !self.fortran && !self.big_endian {
            return self.encoding.decode(&self.bytes[first * size..][..to.len() / wide * size], to);
        }
        for (index, to) in to.chunks_exact_mut(wide).enumerate() {
            self.element(first + index, to);
        }
    }

    /// Decodes `rows` of the first axis into `batch`.
    pub(crate) fn gather(&self, rows: impl Iterator<Item = usize>, batch: &mut Array) -> Result<()> {
        let elements: usize = self.shape.iter().skip(1).product();
        let row_bytes = elements * self.dtype().size();
        let written = batch.write_bytes(|batch| {
            for (to, row) in batch.chunks_exact_mut(row_bytes.max(1)).zip(rows) {
                self.decode(row * elements, to);
            }
        });
        file::check_unchanged(&self.bytes)?;
        written
    }

    fn element(&self, index: usize, to: &mut [u8]) {
        let size = self.encoding.size();
        let word = &mut [0; 8][..size];
        word.copy_from_slice(&self.bytes[self.position(index) * size..][..size]);
        if self.big_endian {
            word.reverse();
        }
        self.encoding.decode(word, to);
    }

    /// Where the element of this row-major index is stored.
    fn position(&self, index: usize) -> usize {
        if !self.fortran {
            return index;
        }
        self.shape.iter().rev().fold((index, 0), |(rest, at), size| (rest / size, at * size + rest % size)).1
    }
}

impl From<Array> for Stored {
    fn from(array: Array) -> Self {
        struct Owner(Array);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.bytes()
            }
        }
        let encoding = Encoding::Plain(array.dtype());
        let shape = array.shape().to_vec();
        Self { encoding, shape, bytes: Bytes::from_owner(Owner(array)), big_endian: false, fortran: false }
    }
}
