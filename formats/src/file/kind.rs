//! Tells what a file is from its bytes, so that one which is given in the wrong place can be named.

use std::io::Cursor;

use bytes::Bytes;
use prost::Message;
use serde::de::IgnoredAny;

use crate::checkpoint;

/// How much of a file is looked at to tell text from the rest.
const HEAD: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Onnx,
    Safetensors,
    Checkpoint,
    Npz,
    Npy,
    Idx,
    Trace,
    PyTorch,
    Pickle,
    Keras,
    Hdf5,
    Gguf,
    TensorFlowLite,
    Parquet,
    /// Rows in a format that is not read, with its description.
    Table(&'static str),
    Image(&'static str),
    Archive(&'static str),
    Gzip,
    Pdf,
    LfsPointer,
    Html,
    Xml,
    Json,
    Text,
}

/// Bytes that a kind of binary file has, and where.
const SIGNATURES: [(usize, &[u8], Kind); 19] = [
    (0, b"\x93NUMPY", Kind::Npy),
    (0, b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", Kind::PyTorch),
    (0, b"\x89HDF\r\n\x1a\n", Kind::Hdf5),
    (0, b"GGUF", Kind::Gguf),
    (4, b"TFL3", Kind::TensorFlowLite),
    (0, b"ARROW1\0", Kind::Table("an Arrow file")),
    (0, b"SQLite format 3\0", Kind::Table("an SQLite database")),
    (0, b"\x89PNG\r\n\x1a\n", Kind::Image("a PNG image")),
    (0, b"\xff\xd8\xff", Kind::Image("a JPEG image")),
    (0, b"GIF8", Kind::Image("a GIF image")),
    (8, b"WEBPVP8", Kind::Image("a WebP image")),
    (0, b"II*\0", Kind::Image("a TIFF image")),
    (0, b"MM\0*", Kind::Image("a TIFF image")),
    (0, b"\x1f\x8b", Kind::Gzip),
    (4, b"1AY&SY", Kind::Archive("a bzip2 file")),
    (0, b"\xfd7zXZ\0", Kind::Archive("an xz file")),
    (0, b"\x28\xb5\x2f\xfd", Kind::Archive("a Zstandard file")),
    (257, b"ustar", Kind::Archive("a tar archive")),
    (0, b"%PDF-", Kind::Pdf),
];

/// What every ONNX model has at its top.
#[derive(Message)]
struct OnnxModel {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(bytes = "bytes", tag = "7")]
    graph: Bytes,
}

impl Kind {
    /// `None` for a file that is of no known kind, or too damaged to tell.
    pub fn of(bytes: &Bytes) -> Option<Self> {
        if let Some(text) = text(bytes) {
            return Some(Self::of_text(text));
        }
        // These two come first, because they begin with numbers that could be anybody's signature.
        if let Some(kind) = Self::of_safetensors(bytes) {
            return Some(kind);
        }
        if OnnxModel::decode(bytes.clone()).is_ok_and(|model| model.ir_version > 0 && !model.graph.is_empty()) {
            return Some(Self::Onnx);
        }

        let is_there = |at: usize, signature: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(signature));
        if let Some(&(.., kind)) = SIGNATURES.iter().find(|(at, signature, _)| is_there(*at, signature)) {
            return Some(kind);
        }
        match bytes[..] {
            [b'P', b'K', ..] => Self::of_zip(bytes),
            [b'P', b'A', b'R', b'1', .., b'P', b'A', b'R', b'1'] => Some(Self::Parquet),
            [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..] => Some(Self::Image("a BMP image")),
            [0x80, 2..=5, .., b'.'] => Some(Self::Pickle),
            [0, 0, 0x08..=0x0e, 1..=4, ..] => Some(Self::Idx),
            _ => None,
        }
    }

    fn of_text(text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').trim_start();
        let begins = |start: &str| text.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start));
        // What is looked at may end in the middle of a value.
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        let is_json = text.starts_with(['{', '[']) && values.find_map(Result::err).is_none_or(|cause| cause.is_eof());
        let has_events = ["\"traceEvents\"", "\"polyreme_trace\"", "\"ph\""].iter().any(|key| text.contains(key));

        if begins("version https://git-lfs.") {
            Self::LfsPointer
        } else if begins("<!doctype html") || begins("<html") {
            Self::Html
        } else if begins("<?xml") {
            Self::Xml
        } else if text.starts_with(['{', '[']) && has_events {
            Self::Trace
        } else if is_json {
            Self::Json
        } else {
            Self::Text
        }
    }

    fn of_safetensors(bytes: &[u8]) -> Option<Self> {
        let (len, rest) = bytes.split_first_chunk()?;
        let len = usize::try_from(u32::try_from(u64::from_le_bytes(*len)).ok()?).ok()?;
        let header = String::from_utf8_lossy(&rest[..len.min(rest.len())]);
        // Damage may have hit one of a checkpoint's two marks.
        let is_checkpoint = [checkpoint::KEY, checkpoint::CHECKSUM].iter().any(|mark| header.contains(mark));
        header.starts_with('{').then_some(if is_checkpoint { Self::Checkpoint } else { Self::Safetensors })
    }

    fn of_zip(bytes: &[u8]) -> Option<Self> {
        let archive = zip::ZipArchive::new(Cursor::new(bytes)).ok()?;
        let has = |ending: &str| archive.file_names().flatten().any(|name| name.ends_with(ending));

        Some(if has(".npy") || archive.is_empty() {
            Self::Npz
        } else if has("data.pkl") || has("archive_format") {
            Self::PyTorch
        } else if has("model.weights.h5") {
            Self::Keras
        } else if has("xl/workbook.xml") {
            Self::Table("an Excel workbook")
        } else {
            Self::Archive("a zip archive")
        })
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Onnx => "an ONNX model",
            Self::Safetensors => "a safetensors file",
            Self::Checkpoint => "a Polyreme checkpoint (safetensors)",
            Self::Npz => "a NumPy .npz archive",
            Self::Npy => "a NumPy .npy array",
            Self::Parquet => "a Parquet file",
            Self::Idx => "an IDX file",
            Self::Trace => "a trace in JSON",
            Self::PyTorch => "a PyTorch file",
            Self::Pickle => "a Python pickle",
            Self::Keras => "a Keras model",
            Self::Hdf5 => "an HDF5 file, as Keras and h5py write",
            Self::Gguf => "a GGUF model",
            Self::TensorFlowLite => "a TensorFlow Lite model",
            Self::Table(description) | Self::Image(description) | Self::Archive(description) => description,
            Self::Gzip => "a gzip file",
            Self::Pdf => "a PDF document",
            Self::LfsPointer => "a Git LFS pointer",
            Self::Html => "an HTML page",
            Self::Xml => "an XML document",
            Self::Json => "JSON",
            Self::Text => "plain text",
        }
    }
}

/// The beginning of a file, if that is text in UTF-8.
fn text(bytes: &[u8]) -> Option<&str> {
    let head = &bytes[..bytes.len().min(HEAD)];
    let text = head.utf8_chunks().next()?.valid();
    // The cut may fall in a character.
    let is_valid = text.len() == head.len() || (head.len() == HEAD && text.len() + 4 > HEAD);
    let is_printable = text.bytes().all(|byte| byte >= b' ' || byte.is_ascii_whitespace());
    (is_valid && is_printable).then_some(text)
}
