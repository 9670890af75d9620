//! The metrics file across kills, full disks and resumed runs.

use serde_json::Value;

use crate::sandbox::Sandbox;
use crate::started::{Started, sandbox};

/// An epoch has three steps, so the checkpoint of step 6 is followed by an evaluation.
const LINE: &str = "train --data images.npz --eval-data images.npz --batch-size 10 --epochs 3 --threads 1";
const RESUMING: &str = "--checkpoint run --checkpoint-every 2 --checkpoint-keep 9 --resume";

fn timeless(mut records: Vec<Value>) -> Vec<Value> {
    for record in &mut records {
        record.as_object_mut().unwrap().retain(|name, _| name != "elapsed" && !name.ends_with("_per_second"));
    }
    records
}

/// Runs to the end, and gives the records and their lines.
fn whole_run(sandbox: &Sandbox) -> (Vec<Value>, Vec<String>) {
    let records = timeless(sandbox.metrics(&format!("{LINE} {RESUMING}")));
    let text = String::from_utf8(sandbox.read("metrics.jsonl")).unwrap();
    assert_eq!(records.len(), 9 + 3);
    (records, text.split_inclusive('\n').map(str::to_owned).collect())
}

/// The records after a resume from the checkpoint of `step`, with `text` in the file.
fn resumed(sandbox: &Sandbox, step: u64, text: &str) -> Vec<Value> {
    for later in step + 1..=9 {
        let _ = std::fs::remove_file(sandbox.path(&format!("run/step-{later}.safetensors")));
    }
    sandbox.write("metrics.jsonl", text);
    timeless(sandbox.metrics(&format!("{LINE} {RESUMING}")))
}

#[test]
fn wherever_a_run_is_killed_each_step_and_evaluation_is_there_once() {
    let sandbox = sandbox();
    let (expected, lines) = whole_run(&sandbox);
    // The step of the last checkpoint, and the whole lines at the kill.
    for (step, count) in [(0, 1), (2, 4), (6, 7), (6, 8), (6, 9), (9, 11), (9, 12)] {
        let torn = lines.get(count).map_or("", |line| &line[..9]);
        let text = lines[..count].concat() + torn;
        assert_eq!(resumed(&sandbox, step, &text), expected, "from step {step}, with {count} lines");
    }
}

#[test]
fn lines_that_the_first_release_has_repeated_are_dropped() {
    let sandbox = sandbox();
    let (expected, lines) = whole_run(&sandbox);
    let text = lines[..4].concat() + &lines[2..9].concat();
    assert_eq!(resumed(&sandbox, 6, &text), expected);
}

#[test]
fn a_full_disk_leaves_only_whole_lines() {
    let sandbox = sandbox();
    let line = "sh -c 'ulimit -f 1; exec $P train --steps 99 --metrics metrics.jsonl'";
    let (code, log) = Started::new(&sandbox, line).end();
    // Only if a line ends just at the limit does the next one kill the process.
    assert!(code.is_none() || (code == Some(1) && log.contains("cannot write metrics.jsonl")), "{log}");

    let text = String::from_utf8(sandbox.read("metrics.jsonl")).unwrap();
    assert!(text.ends_with("}\n") && text.lines().all(|line| line.parse::<Value>().is_ok()), "{text}");
}

#[test]
fn a_resumed_run_can_write_to_standard_output() {
    let sandbox = sandbox();
    let line = "train --data images.npz --checkpoint run --resume --metrics /dev/stdout";
    sandbox.run(&format!("{line} --steps 1"));
    assert!(sandbox.run(&format!("{line} --steps 2")).starts_with("{\"step\":2,"));
}
