//! Training and evaluation, from a model and data to weights and figures.

mod evaluator;
mod events;
mod metrics;
mod objective;
mod run;
mod save;
mod trainer;

pub use evaluator::Evaluator;
pub use events::{Evaluation, Event, Report, Step};
pub use trainer::{Length, Trainer};
