//! Control flow and channels. On eager tensors, control flow is plain Rust; on traced ones, it records blocks.

mod block;
mod branch;
mod carried;
mod channel;
pub mod converted;
mod repeat;
mod trips;

pub use branch::cond;
pub use carried::Carried;
pub use channel::{Case, Channel, Selected};
pub use repeat::while_loop;
