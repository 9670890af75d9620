//! The library and the binary, as users call them.

mod adapters;
mod command;
mod custom_ops;
mod data_classes;
mod data_numbers;
mod divergence;
mod language;
mod language_files;
mod large_ops;
mod layers;
mod mistakes;
mod modules;
mod objectives;
mod onnx_export;
mod onnx_files;
mod onnx_ordinary;
mod onnx_training;
mod optimizers;
mod own_loops;
mod reports;
mod samples;
mod sandbox;
mod stored_types;
mod traces;
mod training;
