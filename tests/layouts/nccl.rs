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

#[cfg(feature = "mpi")]
mod in_graphs {
    use polyreme::{Array, DType, Executor, Graph, Init, Layout, Result};

    use super::*;
    use crate::started::{GPT, saved};

    /// One process keeps its collectives out of its graphs.
    #[test]
    #[ignore = "needs the stand-in"]
    fn a_step_on_the_gpus_of_two_ranks_is_one_graph_each_with_the_same_bits() {
        let sandbox = sandbox();
        for layout in ["", "--shards 4", "--stages 2 --micro-batches 2", "--tensor-parallel 2", "--shard-weights"] {
            let job = format!("$P {GPT} --drop-last {layout}");
            let on_ranks = |steps: usize| {
                let line = format!("$MPIRUN -np 2 {job} --places cuda --steps {steps} --save ranks.safetensors");
                let ended = Ended::run(&sandbox, "", &line);
                assert_eq!(ended.code, Some(0), "{}", ended.log);
                ["graph", "collective", "kernel", "allocation"].map(|what| ended.count(what))
            };
            // A first start has the proofs of the fast paths.
            on_ranks(1);
            let mut expected = on_ranks(3);
            expected[0] += 2 * 2;
            assert_eq!(on_ranks(5), expected, "{layout}");
            let in_one_process = saved(&sandbox, &format!("{job} --places cuda:0,cuda:1 --steps 5"));
            assert!(sandbox.read("ranks.safetensors") == in_one_process, "{layout}");
        }
    }

    /// Short batches and evaluation each bring a plan, and not every stage takes part in every transfer.
    #[test]
    #[ignore = "needs the stand-in"]
    fn stages_on_gpus_keep_their_captures_in_step_across_plans() {
        let sandbox = sandbox();
        let job = format!("$P {MLP} --stages 3 --eval-data images.npz --steps 12");
        let on_ranks = saved(&sandbox, &format!("$MPIRUN -np 3 {job} --places cuda"));
        assert!(on_ranks == saved(&sandbox, &format!("{job} --places cuda:0,cuda:1,cuda:2")));
    }

    /// It starts itself again, as each of two ranks.
    #[test]
    #[ignore = "needs the stand-in"]
    fn gpus_mix_graphs_with_a_loop_of_collectives() -> Result<()> {
        let Ok(rank) = std::env::var("OMPI_COMM_WORLD_RANK") else {
            let tests = std::env::current_exe().unwrap();
            let line = format!("$MPIRUN -np 2 {} --ignored gpus_mix_graphs", tests.display());
            let ended = Ended::run(&Sandbox::new(), "", &line);
            assert!(ended.code == Some(0) && ended.count("graph") > 0, "{}", ended.log);
            return Ok(());
        };
        let graph = Graph::new();
        let one = graph.parameter("one", &[1], Init::Constant(1.0))?;
        let x = (&one + graph.replica()?.cast(DType::F32)?)?;
        // It is under way when the loop ends the first graph.
        let sum = x.all_reduce()?;
        let grown = polyreme::while_loop(one, |x| x.max(&[0])?.less(10), |x| x.all_reduce())?;
        let both = (sum + grown)?.all_reduce()?;
        let program = graph.finish()?;

        let mut executor = Executor::new(&Layout::new().places("cuda".parse()?))?;
        let mut scopes = [executor.start(&program)?, executor.start(&program)?];
        for run in 0..6 {
            // Only one rank's addresses change.
            let scope = &mut scopes[usize::from(rank == "1" && run == 3)];
            let fetched = executor.run(&program, scope, &[], &[&both])?.values()?;
            assert_eq!(fetched[0], Array::new(&[1], &[2.0 * (3.0 + 16f32)])?);
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs the stand-in"]
    fn gpus_trace_the_collectives_in_their_graphs() {
        let sandbox = sandbox();
        let line = format!("$MPIRUN -np 2 $P {MLP} --places cuda --drop-last --steps 5 --trace trace.json");
        Started::new(&sandbox, &line).succeed();
        let trace: serde_json::Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
        let mut collectives = Vec::new();
        for event in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["pid"] == 0) {
            if event["cat"] == "step" {
                collectives.push(0);
            } else if event["args"]["among"].is_string() {
                *collectives.last_mut().unwrap() += 1;
            }
        }
        assert!(collectives[0] > 0 && collectives == [collectives[0]; 5], "{collectives:?}");
    }

    #[test]
    #[ignore = "needs the stand-in"]
    fn gpus_that_hang_in_a_graph_time_out() {
        let line = format!("$MPIRUN -np 2 $P {MLP} --places cuda --drop-last --steps 9999 --timeout 3");
        let ended = Ended::run(&sandbox(), "STANDIN_NCCL_HANG=30", &line);
        assert!(ended.code == Some(1) && ended.log.contains("wait in a step's NCCL collectives"), "{}", ended.log);
        assert!(ended.count("graph") > 0 && ended.count("aborted") > 0);
    }
}
