//! The variables that launchers leave in a process's environment.

use crate::started::{Started, sandbox};

const TORCHRUN: &str = "WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none";

#[test]
fn one_of_several_processes_that_cannot_be_joined_is_refused_unless_it_is_alone_on_purpose() {
    let sandbox = sandbox();
    let launchers = [
        (TORCHRUN, "torchrun"),
        ("WORLD_SIZE=8 RANK=0 TORCHELASTIC_RUN_ID=none SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "torchrun"),
        ("PMI_PORT=127.0.0.1:1 PMI_ID=0 MPI_LOCALNRANKS=2", "-pmi-port has started"),
        ("PMI_PORT=127.0.0.1:1 PMI_ID=1 MPI_LOCALNRANKS=1", "-pmi-port has started"),
        ("HOROVOD_SIZE=2 HOROVOD_RANK=0", "horovodrun"),
        ("PMIX_RANK=3", "PMIX_RANK=3"),
    ];
    for (variables, name) in launchers {
        let (code, log) = Started::new(&sandbox, &format!("env {variables} $P train --steps 1")).end();
        let parts = [name, "mpirun", "srun", "POLYREME_ALONE=1"];
        assert!(code == Some(2) && parts.iter().all(|part| log.contains(part)), "{variables}: {log}");

        let line = format!("env {variables} POLYREME_ALONE=1 $P train --steps 1");
        assert!(Started::new(&sandbox, &line).succeed().contains("trained to step 1"));
    }
}

#[test]
fn a_single_process_is_not_refused() {
    let sandbox = sandbox();
    let environments = [
        "WORLD_SIZE=1 RANK=0 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none",
        "WORLD_SIZE=8",
        "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0",
        "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 WORLD_SIZE=4 RANK=0",
        "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0",
        "PMI_PORT=127.0.0.1:1 PMI_ID=0 MPI_LOCALNRANKS=1",
    ];
    for variables in environments {
        Started::new(&sandbox, &format!("env {variables} $P train --steps 1")).succeed();
    }
}

/// Joining would fail here, as there is no other rank.
#[test]
fn commands_that_need_no_job_join_none() {
    let sandbox = sandbox();
    sandbox.run("train --steps 2 --trace trace.json");
    sandbox.npz("in.npz", &[("x", crate::sandbox::noise(1, &[2, 4]))]);
    let commands = [
        "--help",
        "--version",
        "train --help",
        "completions bash",
        "inspect mlp --json",
        "report trace.json",
        "run plain.onnx --inputs in.npz --output out.npz",
    ];
    for variables in ["SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", TORCHRUN] {
        for command in commands {
            assert!(!Started::new(&sandbox, &format!("env {variables} $P {command}")).succeed().is_empty());
        }
        let (code, log) = Started::new(&sandbox, &format!("env {variables} $P train --no-such-flag")).end();
        assert!(code == Some(2) && log.contains("unexpected argument"), "{log}");
    }
}
