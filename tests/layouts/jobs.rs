//! Real `mpirun` jobs of the binary.

use polyreme_core::random::Key;

use crate::sandbox::{Sandbox, assert_close, labels, noise};
use crate::started::{GPT, RESNET, Started, preload, sandbox, saved, signal, with_other_float};

/// Starts ranks that leave their process ids in the sandbox.
fn ranks<'a>(sandbox: &'a Sandbox, count: usize, line: &str) -> Started<'a> {
    let _ = std::fs::remove_file(sandbox.path("metrics.jsonl"));
    Started::new(
        sandbox,
        &format!(
            "$MPIRUN -np {count} sh -c 'echo $$ > pid-$OMPI_COMM_WORLD_RANK; exec $P {line} --metrics metrics.jsonl'"
        ),
    )
}

fn process(sandbox: &Sandbox, rank: usize) -> u32 {
    String::from_utf8(sandbox.read(&format!("pid-{rank}"))).unwrap().trim().parse().unwrap()
}

/// The log of a job that must fail, and say so once.
#[track_caller]
pub fn failure(started: Started) -> String {
    let (code, log) = started.end();
    assert!(code != Some(0) && log.matches("error: ").count() == 1, "{code:?}\n{log}");
    log
}

#[test]
fn shards_give_the_same_bits_on_any_ranks_and_across_a_stop() {
    for model in [RESNET, GPT] {
        let sandbox = sandbox();
        let line = format!("$P {model} --shards 4");
        let expected = saved(&sandbox, &format!("{line} --steps 5"));
        assert!(saved(&sandbox, &format!("$MPIRUN -np 3 {line} --steps 5")) == expected);
        assert!(saved(&sandbox, &format!("$MPIRUN -np 2 {line} --steps 5 --places cpu:0,cpu:1")) == expected);
        Started::new(&sandbox, &format!("$MPIRUN -np 4 {line} --steps 4 --checkpoint run")).succeed();
        assert!(saved(&sandbox, &format!("$MPIRUN -np 2 {line} --steps 5 --checkpoint run --resume")) == expected);
    }
}

#[test]
fn ranks_match_one_process_and_speak_once() {
    let sandbox = sandbox();
    let line =
        "train resnet --data images.npz --eval-data images.npz --batch-size 11 --epochs 2 --optimizer sgd --lr 0.01";
    let figures = || {
        let records = String::from_utf8(sandbox.read("metrics.jsonl")).unwrap();
        let of_record = |record: serde_json::Value| {
            ["loss", "eval_loss", "eval_accuracy", "eval_samples"].map(|key| record[key].as_f64())
        };
        records.lines().flat_map(|line| of_record(line.parse().unwrap())).flatten().collect::<Vec<f64>>()
    };
    let log = ranks(&sandbox, 3, &format!("{line} --trace trace.json")).succeed();
    let actual = figures();
    sandbox.metrics(line);
    assert_close(&actual, &figures(), 1e-4);
    assert_eq!((log.matches("trained to step 6").count(), log.matches("epoch 1").count()), (1, 1), "{log}");
    let events = sandbox.events("trace.json");
    let has = |rank: u64, name: &str| {
        events.iter().any(|event| event["pid"] == rank && event["name"] == name && event["cat"] == "comm")
    };
    let arrows = |phase: &str| -> Vec<_> {
        events.iter().filter(|event| event["ph"] == phase && event["name"] == "transfer").collect()
    };
    // An arrow is left out if it would point back in time, as some would between clocks that are off.
    assert!(
        arrows("s").len() == arrows("f").len() && (0..3).all(|rank| arrows("f").iter().any(|end| end["pid"] == rank))
    );
    assert!((0..3).all(|rank| has(rank, "reduce_scatter") && has(rank, "all_gather")));
    let evaluation = "eval resnet --data images.npz --batch-size 11";
    assert!(
        Started::new(&sandbox, &format!("$MPIRUN -np 3 $P {evaluation}")).succeed().ends_with(&sandbox.run(evaluation))
    );
    let verified =
        Started::new(&sandbox, &format!("$MPIRUN -np 2 $P {} --shards 3", RESNET.replace("train", "verify"))).succeed();
    assert!(verified.contains("all bits are equal"), "{verified}");
}

#[test]
fn a_job_that_is_killed_at_random_moments_ends_with_the_same_bits() {
    let sandbox = sandbox();
    let line = format!("{RESNET} --shards 4");
    let resuming = format!("{line} --checkpoint run --checkpoint-every 1 --resume");
    for round in 0..3 {
        let mut started = ranks(&sandbox, 2 + round % 2, &format!("{resuming} --steps 999999"));
        started.reach(2);
        std::thread::sleep(std::time::Duration::from_micros(Key::new(7).below(round as u64, 30_000) as u64));
        signal(process(&sandbox, round % 2), "KILL");
        assert_ne!(started.end().0, Some(0));
    }
    let steps = 2 + polyreme_formats::checkpoint::steps(&sandbox.path("run")).unwrap().pop().unwrap();
    assert!(
        saved(&sandbox, &format!("$MPIRUN -np 4 $P {resuming} --steps {steps}"))
            == saved(&sandbox, &format!("$P {line} --steps {steps}"))
    );
}

#[test]
fn a_signal_to_one_rank_or_to_the_launcher_stops_all_after_one_step() {
    for (name, code, to_launcher) in [("TERM", 143, false), ("USR1", 128 + signal_hook::consts::SIGUSR1, true)] {
        let sandbox = sandbox();
        let mut started = ranks(&sandbox, 3, &format!("{RESNET} --steps 999999 --checkpoint run"));
        started.reach(2);
        signal(if to_launcher { started.child.id() } else { process(&sandbox, 2) }, name);
        let (ended, log) = started.end();
        let steps = String::from_utf8(sandbox.read("metrics.jsonl")).unwrap().lines().count();
        let checkpoints = polyreme_formats::checkpoint::steps(&sandbox.path("run")).unwrap();
        assert_eq!((ended, checkpoints), (Some(code), vec![steps as u64]), "{log}");
    }
}

#[test]
fn a_stopped_rank_is_named() {
    for rank in [2, 0] {
        let sandbox = sandbox();
        let mut started = ranks(
            &sandbox,
            3,
            &format!("{RESNET} --steps 999999 --timeout 3 --checkpoint run --checkpoint-every 2 --trace trace.json"),
        );
        // By then the first checkpoint has been committed.
        started.reach(6);
        signal(process(&sandbox, rank), "STOP");
        let log = failure(started);
        let parts = [
            &format!("error: rank {rank} (")[..],
            "has been silent for 3 s",
            "last seen: ",
            " in ",
            "the last checkpoint is run/step-",
        ];
        assert!(parts.iter().all(|part| log.contains(part)), "{log}");
        let report = sandbox.run("report trace.json");
        assert!((0..3).all(|other| other == rank || report.contains(&format!("rank {other}"))), "{report}");
    }
}

#[test]
fn a_slow_checkpoint_is_not_a_silent_rank() {
    let sandbox = sandbox();
    preload(&sandbox, "#include <unistd.h>\nint fsync(int file) { sleep(3); return fdatasync(file); }\n");
    let line = format!(
        "$MPIRUN -np 2 -x LD_PRELOAD=./preload.so $P {RESNET} --steps 2 --timeout 4 --checkpoint run --checkpoint-every 1"
    );
    assert!(Started::new(&sandbox, &line).succeed().contains("trained to step 2"));
}

#[test]
fn ranks_that_differ_are_shown_before_step_1() {
    let sandbox = sandbox();
    sandbox.npz("short.npz", &[("x", noise(1, &[20, 1, 8, 8])), ("label", labels(20, 4))]);
    let differences = [
        ("--data short.npz", "samples: 23 on rank 0, but 20 on rank 2"),
        ("--data images.npz --lr 0.5", "learning rate: 0.001 on rank 0, but 0.5 on rank 2"),
        ("--data images.npz --shards 4", "shards: none on rank 0, but 4 on rank 2"),
        ("--data images.npz --precision tf32", "precision: f32 on rank 0, but tf32 on rank 2"),
        ("--data missing.npz", "cannot read missing.npz"),
    ];
    for (flags, difference) in differences {
        let log = failure(Started::new(
            &sandbox,
            &format!("$MPIRUN -np 2 $P train --data images.npz : -np 1 $P train {flags}"),
        ));
        assert!(log.contains(difference) && !log.contains("epoch 1"), "{log}");
    }
}

#[test]
fn ranks_compare_constants_and_evaluation_data() {
    let sandbox = sandbox();
    with_other_float(&sandbox, "dropout.onnx", 0.5, 0.25);
    sandbox.npz("other.npz", &[("x", noise(2, &[11, 4])), ("label", labels(11, 2))]);
    let differences = [
        ("other.onnx --eval-data rows.npz", "ONNX constants"),
        ("dropout.onnx --eval-data other.npz", "evaluation data \"x\""),
    ];
    for (flags, difference) in differences {
        let train = "-np 1 $P train --data rows.npz";
        let line = format!("$MPIRUN {train} dropout.onnx --eval-data rows.npz : {train} {flags}");
        let log = failure(Started::new(&sandbox, &line));
        assert!(log.contains(difference), "{log}");
    }
}

#[test]
fn a_rank_that_never_starts_ends_the_job() {
    let train = "-np 1 $P train --timeout 1";
    let log = failure(Started::new(&sandbox(), &format!("$MPIRUN -np 1 sleep 999 : {train} : {train}")));
    assert!(log.contains("not all of the 3 ranks have started MPI within 10 s"), "{log}");
}

#[test]
fn a_rank_that_never_finalises_ends_the_job() {
    let sandbox = sandbox();
    preload(&sandbox, "#include <unistd.h>\nint MPI_Finalize(void) { for (;;) pause(); }\n");
    let train = "$P train --steps 1 --timeout 5 --save w.safetensors";
    let line = format!("$MPIRUN -np 1 {train} : -np 1 -x LD_PRELOAD=./preload.so {train}");
    let log = failure(Started::new(&sandbox, &line));
    assert!(log.contains("not all ranks have finalised MPI") && sandbox.path("w.safetensors").exists(), "{log}");
}

#[test]
fn the_version_is_told_once() {
    assert_eq!(Started::new(&sandbox(), "$MPIRUN -np 3 $P --version").succeed().lines().count(), 1);
}

#[test]
fn a_wrong_call_is_told_once_with_its_exit_code() {
    let sandbox = sandbox();
    let (code, log) = Started::new(&sandbox, "$MPIRUN -np 3 $P train --no-such-flag").end();
    assert_eq!((code, log.matches("unexpected argument").count()), (Some(2), 1), "{log}");
    let log = failure(Started::new(&sandbox, "env PMI_SIZE=4 PMI_RANK=0 $P train"));
    assert!(log.contains("has started 4 ranks, but MPI sees 1"), "{log}");
}

#[test]
fn the_doctor_sees_each_rank_and_idle_cores() {
    let sandbox = sandbox();
    let log = Started::new(&sandbox, "$MPIRUN -np 2 $P doctor").succeed();
    assert!(
        ["rank 0 on", "rank 1 on", "MPI v", "all-reduce of 4 MiB", "transport     shared memory"]
            .iter()
            .all(|part| log.contains(part))
            && !log.contains("idle"),
        "{log}"
    );
    let over_tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo";
    let log = Started::new(&sandbox, &format!("$MPIRUN {over_tcp} -np 2 $P doctor")).succeed();
    assert_eq!(log.matches("transport     TCP").count(), 2, "{log}");

    let has_spare = std::thread::available_parallelism().unwrap().get() > 1 && cfg!(target_os = "linux");
    let log = Started::new(
        &sandbox,
        "mpirun --allow-run-as-root --use-hwthread-cpus --bind-to hwthread -np 1 $P train --steps 1",
    )
    .succeed();
    assert!(!has_spare || log.contains("pass mpirun --bind-to none"), "{log}");
}
