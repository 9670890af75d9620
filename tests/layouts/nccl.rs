//! NCCL's start, its end and its failures, over the stand-in, which ends the process if one of NCCL's rules is broken.

use crate::sandbox::Sandbox;
use crate::started::{Started, sandbox};

const MLP: &str = "train mlp --data images.npz --batch-size 10 --optimizer sgd --lr 0.1";

struct Ended {
    code: Option<i32>,
    log: String,
    counts: String,
}

impl Ended {
    /// Runs a shell command with these of the stand-in's variables.
    fn run(sandbox: &Sandbox, variables: &str, line: &str) -> Self {
        sandbox.write("counts", "");
        let (code, log) = Started::new(sandbox, &format!("env STANDIN_COUNTS=counts {variables} {line}")).end();
        assert!(!log.contains("CUDA stand-in"), "{log}");
        Self { code, log, counts: String::from_utf8(sandbox.read("counts")).unwrap() }
    }

    fn count(&self, what: &str) -> usize {
        self.counts.lines().filter(|line| *line == what).count()
    }
}

fn in_one_process(flags: &str) -> String {
    format!("$P {MLP} --places cuda:0,cuda:1 {flags}")
}

/// The same job on two GPUs of one process, and if the build has MPI, on two ranks.
fn on_two_gpus(flags: &str) -> Vec<String> {
    let mut lines = vec![in_one_process(flags)];
    if cfg!(feature = "mpi") {
        lines.push(format!("$MPIRUN -np 2 $P {MLP} --places cuda {flags}"));
    }
    lines
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_that_succeed_destroy_their_communicators() {
    let sandbox = sandbox();
    for line in on_two_gpus("--steps 5") {
        let ended = Ended::run(&sandbox, "", &line);
        assert!(ended.code == Some(0) && !ended.log.contains("NCCL"), "{}", ended.log);
        assert_eq!(ended.count("destroyed"), 2);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_abort_nccl_after_its_error() {
    let sandbox = sandbox();
    for line in on_two_gpus("--steps 9999") {
        let ended = Ended::run(&sandbox, "STANDIN_NCCL_FAIL=30", &line);
        assert_eq!(ended.code, Some(1), "{}", ended.log);
        assert_eq!(ended.log.matches("NCCL has failed: remote process exited").count(), 1, "{}", ended.log);
        assert!(ended.count("aborted") > 0, "{line}");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_that_never_connect_time_out() {
    let sandbox = sandbox();
    for line in on_two_gpus("--steps 2 --timeout 2") {
        for (stall, awaited) in
            [("init", "NCCL has not connected the job's 2 GPUs within 2 s"), ("connect", "in NCCL's start of ")]
        {
            let ended = Ended::run(&sandbox, &format!("STANDIN_NCCL_STALL={stall}"), &line);
            assert!(ended.code == Some(1) && ended.log.contains(awaited), "{line}: {}", ended.log);
            assert!(ended.count("aborted") > 0, "{line}");
        }
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_do_not_abort_under_a_thread_that_is_inside_nccl() {
    let ended = Ended::run(&sandbox(), "STANDIN_NCCL_STALL=group", &in_one_process("--steps 2 --timeout 1"));
    assert!(ended.code == Some(1) && ended.log.contains("NCCL does not stop"), "{}", ended.log);
    assert_eq!(ended.count("aborted"), 0);
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_that_are_slow_to_part_warn_and_succeed() {
    let sandbox = sandbox();
    for (stall, warning, aborts) in
        [("finalize", "warning: NCCL has not finalized within 5 s", 2), ("destroy", "warning: NCCL has not ended", 0)]
    {
        let ended =
            Ended::run(&sandbox, &format!("STANDIN_NCCL_STALL={stall}"), &in_one_process("--steps 2 --timeout 5"));
        assert!(ended.code == Some(0) && ended.log.contains(warning), "{}", ended.log);
        assert_eq!(ended.count("aborted"), aborts);
    }
}
