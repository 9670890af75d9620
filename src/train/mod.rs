//! Training and evaluation, from a model and data to weights and figures.

mod checkpoints;
mod criterion;
mod divergence;
mod evaluator;
mod events;
mod figures;
mod identity;
mod metrics;
mod objective;
mod predict;
mod run;
mod save;
mod scores;
mod session;
pub(crate) mod signals;

mod trainer;
mod verify;

pub use checkpoints::Checkpoints;
pub use evaluator::Evaluator;
pub use events::{Evaluation, Event, Report, Step};
pub use trainer::{Length, Trainer};
pub use verify::Verification;
