//! Programs and what happens to them: build, simplify, differentiate, plan, execute.
//!
//! This crate touches no file, GPU or network, and holds no kernel: those come through [`device::Device`].

pub mod accelerator;
mod array;
mod at_once;
mod cancel;
pub mod communicator;
pub mod compiler;
mod crew;
mod deferred;
pub mod device;
mod dtype;
pub mod eager;
mod error;
pub mod executor;
pub mod fallback;
pub mod ir;
mod memory;
pub mod ops;
pub mod passes;
mod plan;
mod prepared;
pub mod random;
pub mod reader;
mod scope;
mod store;

pub use array::Array;
pub use at_once::evaluate;
pub use deferred::Deferred;
pub use dtype::{DType, Element, bf16};
pub use error::{Error, ErrorKind, Result, panicked};
pub use memory::Memory;
pub use scope::Scope;
pub use store::Store;
