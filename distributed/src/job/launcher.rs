//! What a launcher says, through the environment, of the job that it has started.

use polyreme_core::Result;
use rustix::process::{Pid, Signal, getppid, kill_process};

use crate::transport::Wire;

/// The variables for the number of ranks and for this rank: Open MPI's, those of MPICH and its kin, and Slurm's.
/// `SLURM_NTASKS` is not among them, because a batch script has it too.
pub const LAUNCHER_VARIABLES: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["PMI_SIZE", "PMI_RANK"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

/// The variable that makes a process a job of its own, whatever has started it.
pub(super) const ALONE: &str = "POLYREME_ALONE";

#[derive(Clone, Copy)]
pub(super) struct Launched {
    pub rank: usize,
    pub ranks: usize,
    pub by_open_mpi: bool,
}

/// What a launcher whose ranks can be joined has said.
pub(super) fn launched() -> Option<Launched> {
    let launched = LAUNCHER_VARIABLES.iter().enumerate().find_map(|(launcher, [ranks, rank])| {
        Some(Launched { rank: number(rank)?, ranks: number(ranks)?, by_open_mpi: launcher == 0 })
    })?;
    Some(if is_alone() { Launched { rank: 0, ranks: 1, ..launched } } else { launched })
}

pub(super) fn is_alone() -> bool {
    is_set(ALONE) && number(ALONE) != Some(0)
}

pub(super) fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

pub(super) fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The wire to the other ranks, and the number of this one.
#[cfg(feature = "mpi")]
pub(super) fn connect(Launched { ranks, .. }: Launched) -> Result<(&'static dyn Wire, usize)> {
    let mpi = Box::leak(Box::new(crate::transport::mpi::Mpi::join()?));
    polyreme_core::ensure!(
        mpi.ranks == ranks,
        Setting,
        "the launcher has started {ranks} ranks, but MPI sees {}, so they would train separate copies\n  use the mpirun of {}, or srun --mpi=pmix\n  to run this process by itself on purpose, set {ALONE}=1",
        mpi.ranks,
        crate::transport::mpi::version()
    );
    Ok((mpi, mpi.rank))
}

#[cfg(not(feature = "mpi"))]
pub(super) fn connect(Launched { ranks, .. }: Launched) -> Result<(&'static dyn Wire, usize)> {
    polyreme_core::bail!(
        Setting,
        "this build has no MPI, so its {ranks} ranks would train separate copies\n  build it with the cargo feature \"mpi\", or start one process\n  to run this process by itself on purpose, set {ALONE}=1"
    )
}

/// Open MPI's `mpirun` ends a job only when all hosts have answered, so it waits for one that is cut off until TCP gives
/// up. Two signals make it leave at once. They are sent only if it is this process's own parent.
pub(super) fn release_launcher() {
    let is_mpirun = |parent: &Pid| {
        let name = std::fs::read_to_string(format!("/proc/{}/comm", parent.as_raw_nonzero())).unwrap_or_default();
        ["mpirun", "mpiexec", "orterun", "prterun"].iter().any(|launcher| name.starts_with(launcher))
    };
    let Some(parent) = getppid().filter(|_| launched().is_some_and(|launched| launched.by_open_mpi)).filter(is_mpirun)
    else {
        return;
    };
    for _ in 0..2 {
        // It first has to pass on what this rank has printed.
        std::thread::sleep(std::time::Duration::from_millis(300));
        let _ = getppid().filter(|&still| still == parent).map(|parent| kill_process(parent, Signal::TERM));
    }
}

#[cfg(all(test, not(feature = "mpi")))]
mod tests {
    #[test]
    fn a_build_without_mpi_refuses_to_be_one_of_several_ranks() {
        let refusal = super::connect(super::Launched { rank: 0, ranks: 3, by_open_mpi: true }).err().unwrap();
        assert!(refusal.to_string().contains("its 3 ranks would train separate copies"));
    }
}
