//! ONNX models: reading, running, training and writing them.
//!
//! A [`Network`] is a checked file. Its nodes become ops only once the shapes of the inputs are known, so the
//! arithmetic on shapes that exporters write is done then, and never runs.

mod batch;
mod call;
mod check;
mod export;
mod import;
mod imported;
mod learning;
mod network;
mod operators;
mod proto;
mod save;
mod tensor;

pub use export::export;
pub use imported::{Imported, Wanted};
pub use learning::{Decision, Float, Trainable};
pub use network::{Axis, Network, Port};
