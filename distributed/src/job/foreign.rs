//! Launchers whose processes cannot be joined into one job. Each of those would train a copy of its own.

use polyreme_core::{Result, bail};

use super::launcher::{ALONE, Launched, is_set, number};

/// A launcher that gives the number of its processes, and the variables for that and for this one's rank.
struct Counting {
    name: &'static str,
    size: &'static str,
    rank: &'static str,
}

const TORCHRUN: Counting = Counting { name: "torchrun, or a launcher like it,", size: "WORLD_SIZE", rank: "RANK" };

const OTHERS: [Counting; 5] = [
    Counting { name: "horovodrun", size: "HOROVOD_SIZE", rank: "HOROVOD_RANK" },
    Counting { name: "Paddle's launcher", size: "PADDLE_TRAINERS_NUM", rank: "PADDLE_TRAINER_ID" },
    Counting { name: "jsrun", size: "JSM_NAMESPACE_SIZE", rank: "JSM_NAMESPACE_RANK" },
    Counting { name: "mpirun_rsh", size: "MV2_COMM_WORLD_SIZE", rank: "MV2_COMM_WORLD_RANK" },
    Counting { name: "Flux", size: "FLUX_JOB_SIZE", rank: "FLUX_TASK_RANK" },
];

/// The variables of launchers that give only a rank. Rank 0 may be alone, but any other is not.
const RANKS: [&str; 4] = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE"];

/// Refuses to be one of several processes that `launched`, the launcher that can be joined, does not account for.
pub(super) fn check(launched: Option<Launched>) -> Result<()> {
    let Some(evidence) = evidence(launched) else { return Ok(()) };
    bail!(
        Setting,
        "{evidence}; Polyreme cannot join those, so each would work on a copy of its own\n  start one job with mpirun, \
         with mpiexec but without -pmi-port, or with srun --mpi=pmix\n  to run this process by itself on purpose, set \
         {ALONE}=1"
    )
}

fn evidence(launched: Option<Launched>) -> Option<String> {
    // Scripts copy Slurm's numbers into torchrun's variables. Only this one shows that torchrun itself is at work.
    let by_torchrun = is_set("TORCHELASTIC_RUN_ID");
    if let Some(launched) = launched.filter(|launched| launched.ranks > 1) {
        let is_nested = by_torchrun && number(TORCHRUN.size) != Some(launched.ranks);
        return TORCHRUN.evidence().filter(|_| is_nested);
    }

    let is_batch_script = is_set("SLURM_JOB_ID") && launched.is_none() && !is_set("LOCAL_RANK");
    let is_copied = is_batch_script && !by_torchrun && number(TORCHRUN.rank) == Some(0);
    let torchrun = TORCHRUN.evidence().filter(|_| !is_copied);
    torchrun.or_else(by_port).or_else(|| OTHERS.iter().find_map(Counting::evidence)).or_else(by_rank)
}

impl Counting {
    fn evidence(&self) -> Option<String> {
        let size = number(self.size).filter(|&size| size > 1 && number(self.rank).is_some())?;
        Some(format!("{} has started {size} processes, as {} says", self.name, self.size))
    }
}

/// With `-pmi-port`, MPICH's launcher gives only the number of processes on this host.
fn by_port() -> Option<String> {
    let is_only = number("PMI_ID").is_none_or(|id| id == 0) && number("MPI_LOCALNRANKS") == Some(1);
    (is_set("PMI_PORT") && !is_only).then(|| "mpiexec -pmi-port has started this job's processes".to_owned())
}

fn by_rank() -> Option<String> {
    RANKS.iter().find_map(|name| {
        let rank = number(name).filter(|&rank| rank > 0)?;
        Some(format!("an unknown launcher has started several processes, as {name}={rank} says"))
    })
}
