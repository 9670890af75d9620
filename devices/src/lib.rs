//! The devices that programs run on, each with its kernels.

pub mod cpu;
pub mod cuda;
mod narrow_weights;
pub mod survey;
