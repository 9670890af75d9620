//! Language models and adapters on many places, and across a stop.

use polyreme::Weights;
use serde_json::json;

use crate::sandbox::{Sandbox, assert_close};
use crate::started::Started;

const STEPS: &str = "--data rows.jsonl --batch-size 5 --optimizer sgd --lr 0.1 --momentum 0.9";
const MODELS: [&str; 3] = ["llama", "qwen3 --lora 2", "gpt2"];

/// GPT-2 has its dropout here.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_language_models();
    sandbox.change_json("gpt2/config.json", json!({ "attn_pdrop": 0.2, "embd_pdrop": 0.1, "resid_pdrop": 0.1 }));
    sandbox
}

fn losses(sandbox: &Sandbox, line: &str) -> Vec<f64> {
    Started::new(sandbox, &format!("{line} --metrics metrics.jsonl")).succeed();
    sandbox.losses_in("metrics.jsonl")
}

/// In `lines`, `@` stands for the command.
fn assert_all_agree(lines: &[&str]) {
    let sandbox = sandbox();
    for model in MODELS {
        let train = format!("$P train {model} {STEPS} --steps 4");
        let expected = losses(&sandbox, &train);
        for line in lines {
            assert_close(&losses(&sandbox, &line.replace('@', &train)), &expected, 2e-5);
        }
    }
}

#[test]
fn every_layout_gives_the_same_losses() {
    assert_all_agree(&[
        "@ --places cpu:0,cpu:1,cpu:2",
        "@ --micro-batches 2 --recompute",
        "@ --places cpu:0,cpu:1 --stages 2",
        "@ --places cpu:0,cpu:1,cpu:2,cpu:3 --stages 2 --shards 8",
        "@ --executor sequential",
        "@ --places cpu:0,cpu:1,cpu:2 --shard-weights --recompute",
        "@ --places cpu:0,cpu:1,cpu:2 --tensor-parallel 3",
        "@ --places cpu:0,cpu:1,cpu:2,cpu:3,cpu:4,cpu:5,cpu:6,cpu:7 --tensor-parallel 2 --stages 2 --shard-weights --micro-batches 2",
    ]);
}

#[test]
#[cfg(feature = "mpi")]
fn ranks_give_the_same_losses() {
    assert_all_agree(&[
        "$MPIRUN -np 3 @",
        "$MPIRUN -np 2 @ --stages 2",
        "$MPIRUN -np 4 @ --tensor-parallel 2 --shard-weights --collectives mpi",
    ]);
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_give_the_same_losses_and_text() {
    assert_all_agree(&[
        "@ --places cuda:0",
        "@ --places cuda:0,cuda:1",
        "@ --places cuda:0,cuda:1 --shard-weights",
        "@ --places cuda:0,cuda:1 --tensor-parallel 2",
    ]);
    let sandbox = sandbox();
    let line = "generate llama --adapter llama-adapter --prompt ship --max-tokens 8";
    assert_eq!(sandbox.run(&format!("{line} --places cuda:0")), sandbox.run(line));
}

#[test]
fn split_products_write_the_same_text() {
    let sandbox = sandbox();
    let line = "generate llama --adapter llama-adapter --prompt ship --max-tokens 8";
    assert_eq!(sandbox.run(&format!("{line} --places cpu:0,cpu:1 --tensor-parallel 2")), sandbox.run(line));
}

#[test]
fn each_dropout_changes_training_and_not_evaluation() {
    let line = format!("train gpt2 {STEPS} --steps 1");
    let without = Sandbox::with_language_models();
    for rate in ["attn_pdrop", "embd_pdrop", "resid_pdrop"] {
        let sandbox = Sandbox::with_language_models();
        sandbox.change_json("gpt2/config.json", json!({ rate: 0.3 }));
        assert!((sandbox.losses(&line)[0] - without.losses(&line)[0]).abs() > 1e-3, "{rate}");
        assert_eq!(sandbox.run("eval gpt2 --data rows.jsonl"), without.run("eval gpt2 --data rows.jsonl"));
    }
}

#[test]
fn shards_give_the_same_bits_on_any_layout_and_across_a_stop() {
    for model in MODELS {
        let sandbox = sandbox();
        let train = format!("train {model} {STEPS} --shards 3");
        sandbox.run(&format!("{train} --steps 5 --save whole.safetensors"));
        sandbox.run(&format!("{train} --steps 3 --places cpu:0,cpu:1,cpu:2 --checkpoint run"));
        let layout = "--places cpu:0,cpu:1 --stages 2";
        sandbox.run(&format!("{train} --steps 5 {layout} --checkpoint run --resume --save resumed.safetensors"));
        assert!(sandbox.read("whole.safetensors") == sandbox.read("resumed.safetensors"), "{model}");
    }
}

#[test]
fn a_checkpoint_has_only_the_adapters_and_knows_their_model_and_rows() {
    let sandbox = sandbox();
    let flags = format!("{STEPS} --lora 2 --checkpoint run --resume");
    sandbox.run(&format!("train qwen3 {flags} --steps 1"));
    let kept = Weights::load(sandbox.path("run/step-1.safetensors")).unwrap();
    assert_eq!(kept.iter().filter(|(name, _)| name.contains(".lora_")).count(), 2 * 7 * 2);
    assert_eq!(kept.iter().count(), 2 * 7 * 2);

    sandbox.run(&format!("train qwen3 {STEPS} --save other"));
    let refusal = |line: &str| sandbox.refusal(&format!("train {line} {flags} --steps 2"));
    assert!(refusal("other").contains("the frozen weights"));
    assert!(refusal("qwen3 --lora-alpha 1").contains("LoRA scale"));
    assert!(refusal("qwen3 --context 40").contains("data \"x\""));
}

#[test]
fn replicas_get_about_equal_tokens_and_the_plan_knows_it() {
    let sandbox = sandbox();
    // In the file's order, the first replica would get all long rows.
    let row = |digits: usize| format!("{}\n", json!({ "text": "1".repeat(digits) }));
    sandbox.write("uneven.jsonl", [row(199).repeat(4), row(7).repeat(4)].concat());
    let traffic = |places: &str| {
        let plan = sandbox.run(&format!("inspect llama --data uneven.jsonl --json --places {places}"));
        plan.parse::<serde_json::Value>().unwrap()["places"][0]["traffic_bytes"].as_f64().unwrap()
    };
    let share = traffic("cpu:0,cpu:1") / traffic("cpu:0");
    assert!((0.45..0.6).contains(&share), "{share}");
}
