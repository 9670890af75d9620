//! The devices that programs run on, each with its kernels.

pub mod cpu;
pub mod cuda;
pub mod survey;
