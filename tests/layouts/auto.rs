//! Layouts that are chosen, and plans for jobs that are not there.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_close};
use crate::started::{RESNET, sandbox};

/// The folder of a Llama of 260 million weights, which has only its settings.
fn with_settings() -> Sandbox {
    let sandbox = Sandbox::new();
    let settings = json!({
        "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4,
        "num_attention_heads": 16, "vocab_size": 1000,
    });
    sandbox.write("config.json", settings.to_string());
    sandbox
}

#[test]
fn a_chosen_layout_trains_as_its_flags_do() {
    let sandbox = sandbox();
    let line = "train gpt --data text.npz --steps 3 --places cpu:0,cpu:1";
    let (_, _, log) = sandbox.call(&format!("{line} --auto-layout --metrics chosen"));
    let flags = log.lines().find_map(|line| line.strip_prefix("layout: ")).expect(&log);
    assert_eq!(sandbox.losses_in("chosen"), sandbox.losses(&format!("{line} {flags}")));
}

#[test]
fn batch_norm_keeps_its_whole_batches() {
    let sandbox = sandbox();
    let line = format!("{RESNET} --steps 2");
    assert_close(&sandbox.losses(&format!("{line} --places cpu:0,cpu:1 --auto-layout")), &sandbox.losses(&line), 1e-4);
}

#[test]
fn weights_are_spread_only_as_memory_asks_for() {
    let sandbox = with_settings();
    let plan = |flags: &str| {
        let line = format!("inspect config.json --json --context 512 --batch-size 16 --ranks 4 --auto-layout {flags}");
        sandbox.run(&line).parse::<Value>().unwrap()
    };
    assert_eq!(plan("--memory 20GB")["layout"], "--tensor-parallel 1 --stages 1 --micro-batches 1");

    let tight = plan("--memory 1700MB");
    let places = tight["places"].as_array().unwrap();
    assert!(places.len() == 4 && places.iter().all(|place| place["memory_bytes"].as_f64().unwrap() <= 1.7e9));
}

#[test]
fn a_model_that_fits_no_layout_is_told_how_many_places_would_do() {
    let sandbox = with_settings();
    let line = "inspect . --context 16 --batch-size 8 --memory 1500MB --auto-layout";
    let refusal = sandbox.refusal(&format!("{line} --ranks 2"));
    let (before, flags) = refusal.split_once(" such places would do, with ").expect(&refusal);
    let places = before.rsplit(' ').next().unwrap();

    let line = line.replace("--auto-layout", flags.lines().next().unwrap());
    let plan: Value = sandbox.run(&format!("{line} --ranks {places} --json")).parse().unwrap();
    assert!(plan["places"].as_array().unwrap().iter().all(|place| place["fits"] == true));
}
