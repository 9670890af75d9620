//! Trains neural networks on a planned, traced executor.
//!
//! A model is a function of tensors. A [`Trainer`] records it once, differentiates and plans it, and runs that plan for
//! each batch of a [`DataLoader`]:
//!
//! ```
//! use polyreme::nn::Linear;
//! use polyreme::optim::Optimizer;
//! use polyreme::{Data, DataLoader, Length, Result, Tensor, Trainer};
//!
//! fn model(images: &Tensor) -> Result<Tensor> {
//!     let hidden = Linear::new("hidden", 64).forward(&images.flatten(1)?)?.relu()?;
//!     Linear::new("head", 10).forward(&hidden)
//! }
//!
//! let digits = DataLoader::new(Data::digits()).batch_size(32);
//! let report = Trainer::new(model, Optimizer::adam(0.01)).fit(digits, Length::Epochs(5))?;
//! assert!(report.evaluation.unwrap().accuracy.unwrap() > 0.9);
//! # Ok::<(), polyreme::Error>(())
//! ```
//!
//! For a loop of your own, build a [`Program`] on a [`Graph`], and run it with an [`Executor`].

mod data;
mod executor;
mod graph;
mod layout;
mod loss;
mod model;
pub mod models;
pub mod nn;
pub mod npz;
mod onnx;
pub mod optim;
mod summary;
mod tensor;
mod train;
mod weights;

pub use data::{Data, DataLoader, DataOptions};
pub use executor::Executor;
pub use graph::{Graph, Init, Program, Variable};
pub use layout::{Layout, Place, Places};
pub use loss::Loss;
pub use model::{Batch, Model};
pub use onnx::Onnx;
pub use polyreme_core::executor::Outcome;
pub use polyreme_core::ir::Dim;
pub use polyreme_core::reader::{Dataset, Field};
pub use polyreme_core::{Array, DType, Element, Error, ErrorKind, Result, Scope, bf16};
pub use summary::Summary;
pub use tensor::{Operand, Tensor};
pub use train::{Evaluation, Evaluator, Event, Length, Report, Step, Trainer};
pub use weights::Weights;
