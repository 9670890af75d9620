//! The files that Polyreme reads and writes: data, weights and models.
//!
//! Files are mapped, not loaded, wherever their format allows. No reader trusts a size that a file declares before it
//! has seen the bytes, and every error names the file.

mod arrays;
pub mod checkpoint;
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

pub use arrays::{Arrays, Unread};
pub use note::{Note, Scale, Task};
pub use stored::Stored;
