//! Stopping and going on, in one process.

use polyreme::nn::{Linear, dropout};
use polyreme::optim::{Optimizer, Schedule};
use polyreme::{Array, Checkpoints, DType, Data, DataLoader, Field, Layout, Length, Tensor, Trainer};

use crate::places;
use crate::sandbox::{Sandbox, labels, noise, sample};
use crate::started::{RESNET, Started, eventually, preload, sandbox, saved, signal, with_other_float};

pub fn files(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let mut names: Vec<String> = sandbox
        .path(folder)
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_run_goes_on_from_any_step_on_another_layout_with_the_same_bits() {
    let fields = [Field::new("x", DType::F32, &[90]), Field::new("label", DType::I64, &[])];
    let generated = Data::from_samples(&fields, |epoch| {
        (0..11).map(move |at| Ok(vec![noise(at + epoch, &[90]), Array::scalar(at as i64 % 3)]))
    });
    for data in [Data::from_arrays([("x", noise(1, &[11, 90])), ("label", labels(11, 3))]).unwrap(), generated] {
        let fit = |sandbox: &Sandbox, layout: Layout, length| {
            let model =
                |x: &Tensor| Linear::new("head", 3).forward(&dropout(&Linear::new("wide", 99).forward(x)?, 0.3)?);
            let trainer = Trainer::new(model, Optimizer::adamw(0.01).schedule(Schedule::Cosine).warmup(2).steps(9))
                .layout(layout.shards(3));
            let trainer =
                trainer.checkpoints(Checkpoints::new(sandbox.path("run")).resume(true)).stop_on_signals(false);
            let report = trainer.fit(DataLoader::new(data.clone()).batch_size(4), length).unwrap();
            (report.weights, report.last_step.step, report.last_step.epoch, report.last_step.loss)
        };
        let expected = fit(&Sandbox::new(), Layout::new(), Length::Epochs(3));
        for stop in [1, 3, 5, 9] {
            let sandbox = Sandbox::new();
            fit(&sandbox, places(3), Length::Steps(stop));
            assert!(fit(&sandbox, places(2), Length::Epochs(3)) == expected, "after a stop at step {stop}");
        }
    }
}

#[test]
fn old_checkpoints_are_pruned_and_metrics_appended() {
    let sandbox = sandbox();
    let steps = |line: &str| {
        sandbox
            .metrics(&format!("{RESNET} --checkpoint run --checkpoint-every 2 --resume {line}"))
            .iter()
            .map(|record| record["step"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(steps("--steps 3"), [1, 2, 3]);
    sandbox.write("run/.polyreme-half", "left by a killed run");
    sandbox.write("run/notes.txt", "the user's");
    assert_eq!(steps("--steps 11"), Vec::from_iter(1..=11));
    assert_eq!(
        files(&sandbox, "run"),
        ["notes.txt", "step-10.safetensors", "step-11.safetensors", "step-8.safetensors"]
    );
    let evaluate = |weights: &str| sandbox.call(&format!("eval resnet --data images.npz --weights {weights}"));
    saved(&sandbox, &format!("$P {RESNET} --steps 11"));
    assert_eq!(evaluate("run/step-11.safetensors"), evaluate("saved.safetensors"));
}

#[test]
fn a_damaged_checkpoint_is_set_aside_for_the_one_before() {
    let sandbox = sandbox();
    let line = format!("$P {RESNET} --checkpoint run --checkpoint-every 2 --resume --steps 4");
    let expected = saved(&sandbox, &line);
    let mut bytes = sandbox.read("run/step-4.safetensors");
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    sandbox.write("run/step-4.safetensors", &bytes);
    assert!(saved(&sandbox, &line) == expected);
    assert_eq!(files(&sandbox, "run"), ["step-2.safetensors", "step-4.damaged", "step-4.safetensors"]);
    ["run/step-2.safetensors", "run/step-4.safetensors"]
        .into_iter()
        .for_each(|name| sandbox.write(name, &bytes[..middle]));
    assert!(sandbox.refusal(&line[3..]).contains("no checkpoint in run is whole"));
}

#[test]
fn another_run_is_refused_with_the_difference() {
    let sandbox = sandbox();
    sandbox.npz("other.npz", &[("x", noise(2, &[23, 1, 8, 8])), ("label", labels(23, 4))]);
    sandbox.run("train --data images.npz --checkpoint run --steps 2");
    let flags = [
        "--data images.npz",
        "--data other.npz --resume",
        "cnn --data images.npz --resume",
        "--data images.npz --resume --batch-size 3 --optimizer sgd --freeze *.bias",
        "--data images.npz --resume --steps 1",
    ];
    insta::assert_snapshot!(flags.map(|flags| sandbox.refusal(&format!("train --checkpoint run {flags}"))).join("\n"));
    let warnings = sandbox.call("train --data images.npz --checkpoint run --resume --steps 3 --lr 0.5").2;
    assert!(warnings.contains("warning: learning rate: 0.001 in the checkpoint, but 0.5 now"), "{warnings}");
}

#[test]
fn a_full_disk_leaves_the_previous_checkpoint_whole() {
    let sandbox = sandbox();
    let line = format!("$P {RESNET} --checkpoint run --checkpoint-keep 1 --resume");
    Started::new(&sandbox, &format!("{line} --steps 2")).succeed();
    let (code, log) = Started::new(&sandbox, &format!("sh -c 'trap \"\" XFSZ; ulimit -f 100; {line} --steps 3'")).end();
    assert!(code == Some(1) && log.contains("cannot write run/step-3.safetensors"), "{log}");
    assert_eq!(files(&sandbox, "run"), ["step-2.safetensors"]);
    assert!(saved(&sandbox, &format!("{line} --steps 4")) == saved(&sandbox, &format!("$P {RESNET} --steps 4")));
}

#[test]
fn a_signal_saves_and_stops() {
    for (name, number) in [("INT", 2), ("USR1", signal_hook::consts::SIGUSR1), ("TERM", 15)] {
        let sandbox = sandbox();
        let mut started = Started::new(
            &sandbox,
            &format!("$P {RESNET} --steps 999999 --checkpoint run --metrics metrics.jsonl --save w.safetensors"),
        );
        started.reach(2);
        signal(started.child.id(), name);
        let (code, log) = started.end();
        let steps = String::from_utf8(sandbox.read("metrics.jsonl")).unwrap().lines().count();
        assert_eq!(
            (code, files(&sandbox, "run")),
            (Some(128 + number), vec![format!("step-{steps}.safetensors")]),
            "{log}"
        );
        assert!(!sandbox.path("w.safetensors").exists(), "an unfinished run saves no result");
    }
}

#[test]
fn a_signal_before_the_first_step_has_ended_stops_the_process() {
    for (name, number) in [("INT", 2), ("TERM", 15)] {
        let sandbox = sandbox();
        // Nobody reads the pipe, so the run never gets to its first step.
        Started::new(&sandbox, "mkfifo pipe").succeed();
        let started = Started::new(&sandbox, "$P train --checkpoint run --metrics pipe");
        eventually("the folder", || sandbox.path("run").exists().then_some(()));
        signal(started.child.id(), name);

        let (code, log) = started.end();
        assert!(code == Some(128 + number) && log.contains("before a step had ended"), "{code:?}: {log}");
    }
}

#[test]
fn a_folder_is_one_jobs_until_that_is_killed() {
    let sandbox = sandbox();
    let line = "train --data rows.npz --threads 1 --checkpoint run --resume --metrics metrics.jsonl";
    let mut first = Started::new(&sandbox, &format!("$P {line} --steps 999999999"));
    first.reach(2);
    assert!(sandbox.refusal(&format!("{line} --steps 1")).contains("another job is using run"));
    assert!(sandbox.read("metrics.jsonl").starts_with(b"{\"step\":1,"), "the first job's metrics are untouched");

    first.child.kill().unwrap();
    sandbox.run(&format!("{line} --steps 1"));
    assert_eq!(files(&sandbox, "run"), ["step-1.safetensors"]);
}

#[test]
fn a_folder_that_cannot_be_locked_is_used_with_a_warning() {
    let sandbox = sandbox();
    preload(&sandbox, "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }\n");
    let line = "env LD_PRELOAD=./preload.so $P train --steps 1 --checkpoint run --metrics metrics.jsonl";
    let log = Started::new(&sandbox, line).succeed();
    assert!(log.contains("warning: run cannot be locked") && log.matches("warning").count() == 1, "{log}");
    assert_eq!(files(&sandbox, "run"), ["step-1.safetensors"]);
}

#[test]
fn other_constants_are_refused_and_other_precision_or_frozen_weights_warned_of() {
    let sandbox = sandbox();
    let resume = |model: &str, flags: &str| {
        let (code, _, log) = sandbox.call(&format!("train {model} --data rows.npz --resume {flags}"));
        (code, log)
    };

    resume("dropout.onnx", "--checkpoint a --steps 1");
    let (code, log) = resume("dropout.onnx", "--checkpoint a --steps 2");
    assert!(code == 0 && !log.contains("in the checkpoint"), "{log}");
    let (code, log) = resume("dropout.onnx", "--checkpoint a --steps 3 --precision bf16");
    assert!(code == 0 && log.contains("warning: precision: f32 in the checkpoint, but bf16 now"), "{log}");
    with_other_float(&sandbox, "dropout.onnx", 0.5, 0.25);
    let (code, log) = resume("other.onnx", "--checkpoint a --steps 4");
    assert!(code == 1 && log.contains("ONNX constants"), "{log}");

    resume("across-rows.onnx", "--checkpoint b --steps 1 --save w.safetensors");
    resume("across-rows.onnx", "--checkpoint c --steps 1 --freeze r --weights w.safetensors");
    let (_, log) = resume("across-rows.onnx", "--checkpoint c --steps 2 --freeze r --weights w.safetensors");
    assert!(log.contains("resuming") && !log.contains("frozen"), "{log}");
    let (code, log) = resume("across-rows.onnx", "--checkpoint c --steps 3 --freeze r");
    assert!(code == 0 && log.contains("for frozen weights, such as \"r\""), "{log}");
}

/// The sample is of this command with `--steps 3`. Change neither it nor the command.
#[test]
fn a_checkpoint_of_format_1_goes_on() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.npz("rows.npz", &[("x", noise(1, &[11, 4])), ("label", labels(11, 2))]);
    std::fs::create_dir(sandbox.path("run")).unwrap();
    let line = "train across-rows.onnx --data rows.npz --batch-size 5 --optimizer adam --lr 0.01";
    std::fs::copy(sample("checkpoint-1.safetensors"), sandbox.path("run/step-3.safetensors")).unwrap();
    let resumed = sandbox.losses(&format!("{line} --steps 6 --checkpoint run --resume"));
    crate::sandbox::assert_close(&resumed, &sandbox.losses(&format!("{line} --steps 6"))[3..], 1e-5);
}
