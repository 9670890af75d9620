//! What scripts rely on: outputs, their fields, and that the layout changes nothing.

use polyreme::{Array, Weights};
use polyreme_devices::cpu::Isa;
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close, labels, noise};

#[test]
fn with_no_arguments_it_learns_the_digits() {
    let output = Sandbox::new().run("train");
    let accuracy: f64 = output.split_once("accuracy ").unwrap().1.split_once('%').unwrap().0.parse().unwrap();
    assert!(accuracy >= 95.0 && output.contains("359 samples"), "{output}");
}

#[test]
fn metrics_have_each_step_and_an_evaluation_after_each_epoch_and_the_last_step() {
    let sandbox = Sandbox::new();
    sandbox.npz("data.npz", &[("x", noise(0, &[10, 3])), ("y", labels(10, 3))]);
    let outline = |flags: &str| {
        let records = sandbox.metrics(&format!("train --data data.npz --label y --batch-size 4 {flags}"));
        let elapsed: Vec<f64> = records.iter().filter_map(|record| record["elapsed"].as_f64()).collect();
        assert!(elapsed[0] > 0.0 && elapsed.is_sorted());
        let outline = |record: &Value| match record["eval_samples"].as_u64() {
            Some(samples) => format!("[{} of {samples}]", record["step"]),
            None => format!("{}.{}", record["epoch"], record["step"]),
        };
        records.iter().map(outline).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(outline("--steps 4 --eval-data data.npz"), "1.1 1.2 1.3 [3 of 10] 2.4 [4 of 10]");
    assert_eq!(outline("--epochs 2 --drop-last"), "1.1 1.2 2.3 2.4");
    assert_eq!(outline("--drop-last --eval-data data.npz"), "1.1 1.2 [2 of 10]");
}

#[test]
fn threads_and_executors_save_the_same_bytes_and_seeds_do_not() {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "It was a bright cold day in April. ".repeat(20));
    for model in ["resnet", "gpt --data text.txt --context 16"] {
        let saved = |flags: &str| {
            sandbox.run(&format!("train {model} --steps 3 --batch-size 24 --clip-norm 1 --save w.safetensors {flags}"));
            sandbox.read("w.safetensors")
        };
        let first = saved("--threads 1");
        assert!(first == saved("--threads 3") && first == saved("--executor sequential"), "{model}");
        assert!(first != saved("--seed 1") && first != saved("--no-shuffle"), "{model}");
    }
}

#[test]
fn each_instruction_set_trains_alike() {
    let sandbox = Sandbox::new();
    let expected = sandbox.losses("train cnn --steps 3 --optimizer sgd");
    for isa in Isa::available() {
        let mut command = sandbox.command("train cnn --steps 3 --optimizer sgd --metrics isa.jsonl");
        assert!(command.env("POLYREME_ISA", isa.to_string()).output().unwrap().status.success());
        let records = String::from_utf8(sandbox.read("isa.jsonl")).unwrap();
        let losses: Vec<f64> =
            records.lines().filter_map(|line| line.parse::<Value>().unwrap()["loss"].as_f64()).collect();
        assert_close(&losses, &expected, 1e-5);
    }
}

#[test]
fn eval_repeats_the_last_evaluation_at_any_batch_size() {
    let sandbox = Sandbox::new();
    let trained = sandbox.run("train resnet --steps 5 --save w.safetensors");
    for size in [1, 50, 1000] {
        assert!(trained.ends_with(&sandbox.run(&format!("eval resnet --weights w.safetensors --batch-size {size}"))));
    }
}

#[test]
fn saved_weights_decide_the_classes_when_the_data_lacks_some() {
    let sandbox = Sandbox::new();
    sandbox.npz("all.npz", &[("x", noise(0, &[10, 3])), ("label", labels(10, 5))]);
    sandbox.npz("few.npz", &[("x", noise(0, &[4, 3])), ("label", labels(4, 2))]);
    let trained = sandbox.run("train --data all.npz --eval-data few.npz --save w.safetensors");
    assert!(trained.ends_with(&sandbox.run("eval mlp --data few.npz --weights w.safetensors")));
}

#[test]
fn frozen_weights_and_their_statistics_stay() {
    let sandbox = Sandbox::new();
    sandbox.run("train resnet --steps 1 --save before.safetensors");
    sandbox.run(
        "train resnet --steps 2 --weights before.safetensors --train-only 7.* --train-only 0.* --freeze \
        *.bias --save after.safetensors",
    );
    let [before, after] =
        ["before", "after"].map(|name| Weights::load(sandbox.path(&format!("{name}.safetensors"))).unwrap());
    let changed: Vec<&str> =
        after.iter().filter(|(name, array)| before.get(name) != Some(array)).map(|(name, _)| name).collect();
    assert_eq!(changed, ["0.0.weight", "0.1.running_mean", "0.1.running_var", "0.1.weight", "7.weight"]);
}

#[test]
fn arrays_of_other_types_and_shapes_train_as_the_plain_ones_do() {
    let sandbox = Sandbox::new();
    let x = noise(0, &[6, 1, 8, 8]);
    let label = labels(6, 3);
    let convert = |array: &Array, dtype, shape: &[usize]| Array::from_f64s(dtype, shape, &array.to_f64s()).unwrap();
    sandbox.npz("plain.npz", &[("x", x.clone()), ("label", label.clone())]);
    let expected = sandbox.losses("train cnn --data plain.npz --steps 2");
    use polyreme::DType::*;
    for (dtype, shape, label_dtype, label_shape) in
        [(F64, &[6, 8, 8][..], I32, &[6, 1][..]), (F32, &[6, 64], F32, &[6]), (F32, &[6, 8, 8, 1], U8, &[6])]
    {
        sandbox.npz(
            "other.NPZ",
            &[("Label", convert(&label, label_dtype, label_shape)), ("images", convert(&x, dtype, shape))],
        );
        assert_eq!(sandbox.losses("train cnn --data other.NPZ --steps 2"), expected);
    }
}

/// A flag that has been released must stay.
#[test]
fn the_flags_are_those_that_were_released_and_each_is_completed() {
    let sandbox = Sandbox::new();
    let script = sandbox.run("completions bash");
    let flags = |command: &str| {
        let help = sandbox.run(&format!("{command} -h"));
        assert!(help.contains("Example"), "{command}");
        let lines = help.lines().map(|line| line.trim_start().trim_start_matches("-h, "));
        let flags: Vec<&str> =
            lines.filter(|line| line.starts_with("--")).filter_map(|line| line.split(' ').next()).collect();
        assert!(flags.iter().all(|flag| script.contains(flag)), "{command}");
        format!("{command} {}", flags.join(" "))
    };
    insta::assert_snapshot!(
        ["train", "eval", "predict", "generate", "run", "inspect", "report", "verify", "doctor", "completions"]
            .map(flags)
            .join("\n")
    );
}

#[test]
fn passes_can_be_skipped_by_name() {
    let sandbox = Sandbox::new();
    let train = |skipped: &str| {
        sandbox
            .command("train resnet --steps 1 --trace trace.json")
            .env("POLYREME_SKIP_PASSES", skipped)
            .output()
            .unwrap()
    };
    let has_chains = |skipped| {
        train(skipped).status.success()
            && sandbox.events("trace.json").iter().any(|event| event["name"] == "sub+mul+add+relu")
    };
    assert!(has_chains("") && !has_chains("Absorb, fuse"));
    assert!(
        String::from_utf8_lossy(&train("fusion").stderr).contains("the passes are recognize, simplify, absorb, fuse")
    );
}
