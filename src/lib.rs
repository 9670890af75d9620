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
//! [`Trainer::start`] leaves it to you when each step is taken. For a step of your own design, build a [`Program`] on a [`Graph`], and run it with an [`Executor`].

mod classes;
mod curves;
mod custom;
mod data;
mod debug;
mod executor;
mod flow;
mod glob;
mod gradient_check;
mod graph;
mod host;
mod job;
mod language;
mod layout;
mod lora;
mod loss;
mod model;
pub mod models;
pub mod nn;
pub mod npz;
mod onnx;
pub mod optim;
mod places;
mod preset;
mod profile;
mod scope;
mod signals;
mod step_plan;
mod summary;
mod tensor;
mod trace;
mod train;
mod weights;

pub use curves::Curves;
pub use custom::{Buffers, CustomOp, TensorType};
pub use data::{Augmentation, Data, DataLoader, DataOptions, Epoch, Loaded, Normalization, Registry, Sources, Workers};
pub use executor::{Canceller, Executor};
#[doc(hidden)]
pub use flow::converted;
pub use flow::{Carried, Case, Channel, Selected, cond, while_loop};
pub use gradient_check::check_gradient;
pub use graph::{Graph, Init, Program, Variable};
pub use job::Job;
pub use language::{Generator, LanguageModel};
pub use layout::{Layout, Precision};
pub use lora::Lora;
pub use loss::Loss;
pub use model::{Batch, Model};
pub use onnx::Onnx;
pub use places::Places;
pub use polyreme_core::executor::Outcome;
pub use polyreme_core::ir::Dim;
pub use polyreme_core::random::Draws;
pub use polyreme_core::reader::{Dataset, Field};
pub use polyreme_core::{Array, DType, Element, Error, ErrorKind, Result, bf16};
/// Makes a function's `if`, `while`, `loop` and `for` work on tensors. On eager tensors it runs as written, and on
/// traced ones it records [`cond`] and [`while_loop`] blocks. Conditions on plain Rust values stay plain.
///
/// ```
/// use polyreme::{Result, Tensor, to_static};
///
/// #[to_static]
/// fn halvings(mut x: Tensor) -> Result<Tensor> {
///     let mut count = Tensor::scalar(0i32);
///     while x > 1 {
///         x = (x / 2)?;
///         count = (count + 1)?;
///     }
///     Ok(count)
/// }
///
/// assert_eq!(halvings(Tensor::scalar(40f32))?.item()?, 6.0);
/// # Ok::<(), polyreme::Error>(())
/// ```
///
/// - Conditions may compare tensors, and join such comparisons with `&&`, `||` and `!`. After a traced left side, the
///   right side is always evaluated. A bound of a `for` range may be a tensor.
/// - Under a condition on a tensor, only [`Carried`] variables may change. `return`, a variable's first assignment, and
///   a `break` or `continue` that is not a plain statement of its own loop are compile errors there.
/// - Both branches may run, so they cannot both move one value. `#[plain]` on an `if` or a loop leaves it as it is.
/// - A traced block's Rust code runs once, when it is recorded. The macro sees assignments, `&mut`, and the standard
///   library's mutating methods, but not into other methods or macros.
/// - A closure is converted if it names its result, as in `|| -> Result<()> { .. }`.
pub use polyreme_macros::to_static;
pub use polyreme_profiler::Bottleneck;
pub use profile::Profile;
pub use scope::Scope;
pub use step_plan::StepPlan;
pub use summary::Summary;
pub use tensor::{Operand, Tensor};
pub use trace::Trace;
pub use train::{
    AnyThread, Best, Checkpoints, Evaluation, Evaluator, Event, Length, Report, Step, ThisThread, Trainer, Training,
    Verification,
};
pub use weights::Weights;
