//! The files that Polyreme reads and writes: data, weights and models.
//!
//! Files are mapped, not loaded, wherever their format allows. No reader trusts a size that a file declares before it
//! has seen the bytes, and every error names the file.

#[cfg(not(all(feature = "images", feature = "parquet", feature = "text")))]
mod absent;
mod arrays;
pub mod checkpoint;
mod encoding;
pub mod file;
pub mod idx;
pub mod images;
mod json;
pub mod language;
mod note;
pub mod npz;
pub mod onnx;
pub mod peft;
pub mod safetensors;
pub mod sentences;
pub mod sheet;
pub mod state_dict;
mod stored;
pub mod table;
pub mod tensorboard;
pub mod text;
#[cfg(feature = "text")]
mod tokens;

#[cfg(not(feature = "text"))]
use absent::tokens;
pub use arrays::{Arrays, Unread};
use encoding::Encoding;
pub use note::{Note, Scale, Task};
pub use stored::Stored;
