//! One program on many places and ranks: the same answer, no hangs, nothing lost.

mod auto;
mod changes;
mod checkpoints;
mod collectives;
mod fast_paths;
mod gpus;
#[cfg(feature = "mpi")]
mod jobs;
mod kinds;
mod language;
mod launchers;
mod memory;
mod metrics;
mod nccl;
#[cfg(feature = "mpi")]
mod network;
mod options;
#[cfg(feature = "mpi")]
mod parts;
mod random_shardings;
mod replicas;
#[allow(dead_code)]
#[path = "../product/sandbox.rs"]
mod sandbox;
mod sharding;
mod stages;
mod started;

use polyreme::Layout;

/// So many CPU places, of one thread each.
fn places(count: usize) -> Layout {
    let names: Vec<String> = (0..count).map(|place| format!("cpu:{place}")).collect();
    Layout::new().places(names.join(",").parse().unwrap()).threads(count)
}

/// These places, if `TEST_GPU` says that there are three GPUs, or the stand-in.
fn gpus(places: &str) -> Option<Layout> {
    std::env::var_os("TEST_GPU").map(|_| Layout::new().places(places.parse().unwrap()))
}
