//! NumPy's archives of named arrays. Uncompressed ones stay mapped.

use std::io::{self, Cursor, Read, Write};
use std::path::Path;

use bytes::Bytes;
use npyz::{Endianness, NpyHeader, Order, TypeChar, WriterBuilder};
use polyreme_core::{Array, DType, Result, ensure, error, with_element};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::file::{self, damaged};
use crate::stored::Encoding;
use crate::table::Text;
use crate::{Stored, Unread};

/// What an archive holds, in the file's order.
#[derive(Default)]
pub struct Contents {
    /// The arrays of numbers.
    pub arrays: Vec<(String, Stored)>,
    /// The vectors of text.
    pub texts: Vec<Text>,
    /// Those, and the others.
    pub unread: Vec<Unread>,
}

/// The arrays of numbers, in the file's order. Those of strings or objects are left out.
pub fn read(path: &Path) -> Result<Vec<(String, Stored)>> {
    Ok(contents(path, &|_| false)?.arrays)
}

/// All arrays but those whose names are ignored, which may hold anything.
pub fn contents(path: &Path, is_ignored: &dyn Fn(&str) -> bool) -> Result<Contents> {
    file::read_as(path, file::Wanted::Npz, |bytes| {
        let broken = |cause: zip::result::ZipError| damaged("an .npz archive", cause);
        let mut archive = ZipArchive::new(Cursor::new(&bytes[..])).map_err(broken)?;
        let mut contents = Contents::default();
        let mut room = bytes.len() as u64;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).map_err(broken)?;
            let Some(name) = entry.name().map_err(broken)?.strip_suffix(".npy").map(str::to_owned) else { continue };
            if is_ignored(&name) {
                continue;
            }
            // Entries that share their bytes would let a small file unpack to any size.
            let too_many = || damaged("an .npz archive", "its entries are larger than the file");
            room = room.checked_sub(entry.compressed_size()).ok_or_else(too_many)?;

            let content = if entry.compression() == CompressionMethod::Stored {
                let range = entry
                    .data_start()
                    .and_then(|start| Some(start as usize..start.checked_add(entry.size())? as usize));
                range
                    .filter(|range| range.end <= bytes.len())
                    .map(|range| bytes.slice(range))
                    .ok_or_else(|| damaged("an .npz archive", "an entry ends after the file"))?
            } else {
                let mut plain = Vec::new();
                entry.read_to_end(&mut plain).map_err(|cause| broken(cause.into()))?;
                plain.into()
            };
            contents.add(&name, content).map_err(|error| error.context(format!("in the array {name:?}")))?;
        }
        Ok(contents)
    })
}

impl Contents {
    fn add(&mut self, name: &str, bytes: Bytes) -> Result<()> {
        match parse(name, bytes)? {
            Entry::Numbers(array) => self.arrays.push((name.to_owned(), array)),
            Entry::Text(cells) => {
                self.unread.push(Unread { name: name.to_owned(), rows: Some(cells.len()), content: "text" });
                self.texts.push(Text { name: name.to_owned(), cells });
            }
            Entry::Other(unread) => self.unread.push(unread),
        }
        Ok(())
    }

    /// Adds the array of an `.npy` file, under this name.
    pub fn add_file(&mut self, name: &str, path: &Path) -> Result<()> {
        file::read_as(path, file::Wanted::Npy, |bytes| self.add(name, bytes))
    }
}

/// The cells of a vector of text.
fn cells(element: &npyz::TypeStr, rows: usize, bytes: &[u8]) -> Result<Vec<String>> {
    let is_unicode = element.type_char() == TypeChar::UnicodeStr;
    let width = (element.size_field() as usize).saturating_mul(if is_unicode { 4 } else { 1 });
    if width == 0 || width.checked_mul(rows) != Some(bytes.len()) {
        return Err(damaged("an array", "its text has another length than it declares"));
    }
    let code = if element.endianness() == Endianness::Big { u32::from_be_bytes } else { u32::from_le_bytes };
    let cell = |bytes: &[u8]| {
        let text = if is_unicode {
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| char::from_u32(code(word)).unwrap_or(char::REPLACEMENT_CHARACTER))
                .collect()
        } else {
            String::from_utf8_lossy(bytes).into_owned()
        };
        text.trim_end_matches('\0').to_owned()
    };
    Ok(bytes.chunks_exact(width).map(cell).collect())
}

enum Entry {
    Numbers(Stored),
    Text(Vec<String>),
    Other(Unread),
}

fn parse(name: &str, bytes: Bytes) -> Result<Entry> {
    check_header(&bytes)?;
    let mut rest = &bytes[..];
    let header = NpyHeader::from_reader(&mut rest).map_err(|cause| damaged("an array", cause))?;
    let rows = header.shape().first().map(|&rows| rows as usize);
    let other = |content| Ok(Entry::Other(Unread { name: name.to_owned(), rows, content }));
    let npyz::DType::Plain(element) = header.dtype() else { return other("records") };
    let encoding = match (element.type_char(), element.size_field()) {
        (TypeChar::Bool, 1) => Encoding::Plain(DType::Bool),
        (TypeChar::Float, 2) => Encoding::F16,
        (TypeChar::Float, 4) => Encoding::Plain(DType::F32),
        (TypeChar::Float, 8) => Encoding::Plain(DType::F64),
        (TypeChar::Int, 1) => Encoding::I8,
        (TypeChar::Int, 2) => Encoding::I16,
        (TypeChar::Int, 4) => Encoding::Plain(DType::I32),
        (TypeChar::Int, 8) => Encoding::Plain(DType::I64),
        (TypeChar::Uint, 1) => Encoding::Plain(DType::U8),
        (TypeChar::Uint, 2) => Encoding::U16,
        (TypeChar::Uint, 4) => Encoding::U32,
        (TypeChar::Uint, 8) => Encoding::U64,
        (TypeChar::Float | TypeChar::Complex, _) => {
            return Err(error!(Data, "its type, {element}, is not supported; save it as float32"));
        }
        (TypeChar::Object, _) => return other("Python objects"),
        (TypeChar::DateTime | TypeChar::TimeDelta, _) => return other("dates or times"),
        (TypeChar::ByteStr | TypeChar::UnicodeStr, _) => match *header.shape() {
            [rows] | [rows, 1] => return cells(&element, rows as usize, rest).map(Entry::Text),
            _ => return other("text"),
        },
        _ => return other("raw bytes"),
    };
    let mut stored =
        Stored::new(encoding, header.shape().iter().map(|&size| size as usize).collect(), bytes.slice_ref(rest))?;
    stored.fortran = header.order() == Order::Fortran;
    stored.big_endian = element.endianness() == Endianness::Big;
    Ok(Entry::Numbers(stored))
}

/// The header's parser allocates whatever length is declared, and takes exponential time over nested brackets.
fn check_header(bytes: &[u8]) -> Result<()> {
    let text = match *bytes.get(6..).unwrap_or_default() {
        [1, _, a, b, ref rest @ ..] => rest.get(..usize::from(u16::from_le_bytes([a, b]))),
        [_, _, a, b, c, d, ref rest @ ..] => rest.get(..u32::from_le_bytes([a, b, c, d]) as usize),
        _ => None,
    };
    let text = text.ok_or_else(|| damaged("an array", "its header is cut short"))?;
    let brackets = text.iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(brackets <= 8, Data, "it is a structured array; save each of its fields as an array of its own");
    Ok(())
}

/// Writes arrays, uncompressed. NumPy has no `bf16`, so that becomes `f32`.
pub fn write(path: &Path, arrays: &[(String, Array)]) -> Result<()> {
    file::write(path, |file| {
        let mut archive = ZipWriter::new(file);
        for (name, array) in arrays {
            let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
            archive.start_file(format!("{name}.npy"), options)?;
            if array.dtype() == DType::Bf16 {
                write_array(&mut archive, array.shape(), array.iter_f64().map(|x| x as f32))?;
                continue;
            }
            with_element!(array.dtype(), T => {
                let elements = array.as_slice::<T>().map_err(io::Error::other)?;
                write_array(&mut archive, array.shape(), elements.iter().copied())?
            }, F32 f32, F64 f64, I32 i32, I64 i64, U8 u8, Bool bool);
        }
        archive.finish().map(drop).map_err(io::Error::from)
    })
}

fn write_array<T: npyz::AutoSerialize>(
    to: impl Write,
    shape: &[usize],
    elements: impl Iterator<Item = T>,
) -> io::Result<()> {
    let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
    let mut to = io::BufWriter::new(to);
    let mut writer = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut to).begin_nd()?;
    writer.extend(elements)?;
    writer.finish()?;
    to.flush()
}
