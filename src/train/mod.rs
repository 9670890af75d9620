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
mod setup;
mod threads;
mod trainer;
mod training;
mod verify;

pub use checkpoints::Checkpoints;
pub use evaluator::Evaluator;
pub(crate) use events::Observer;
pub use events::{Best, Evaluation, Event, Report, Step};
pub use setup::Length;
pub use threads::{AnyThread, ThisThread};
pub use trainer::Trainer;
pub use training::Training;
pub use verify::Verification;
