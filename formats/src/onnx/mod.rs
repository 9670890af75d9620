//! ONNX models: reading, running, training and writing them.
//!
//! A [`Network`] is a checked file. Its nodes become ops when a program is lowered, with the free axes as symbols. The
//! arithmetic on shapes that exporters write is done then, and never runs.

mod batch;
mod call;
mod check;
mod constants;
mod declared;
mod digest;
mod export;
mod functions;
mod import;
mod imported;
mod learning;
mod names;
mod network;
mod operators;
mod proto;
mod save;
mod scikit;
mod sizes;
mod tensor;
mod work;

pub use export::export;
pub use imported::{Imported, Wanted};
pub use learning::{Arrangement, Decision, Float, Parameter, Trainable};
pub use network::{Axis, Network, Port};
