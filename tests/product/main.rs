//! The library and the binary, as users call them.

mod command;
mod layers;
mod mistakes;
mod optimizers;
mod samples;
mod sandbox;
mod training;
