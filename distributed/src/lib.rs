//! Runs one program, written for one device, on many places and ranks.
//!
//! `partition` shares its values out over the `mesh`, and `schedule` orders each place's work, in which collectives are
//! ops. `transport` moves their bytes. A [`Team`]
//! runs the places of one process, and the [`Job`] watches over the processes.

mod balance;
mod collective;
mod fast_paths;
mod job;
mod memory;
mod mesh;
mod partition;
mod peaks;
mod preview;
mod schedule;
mod team;
mod transport;
mod tree;

pub use balance::Balance;
pub use job::{Cores, Holdings, Job, LAUNCHER_VARIABLES, Piece, Rescue, differences};
pub use mesh::Arrangement;
pub use preview::{PlacePreview, Preview, Sketch};
pub use team::{Member, Team};
pub use transport::nccl::version as nccl_version;
