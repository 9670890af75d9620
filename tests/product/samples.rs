//! Files that released versions wrote. Each must open, whole, for ever: add a sample for a new version, and change
//! none.

use polyreme::nn::Linear;
use polyreme::{Data, DataLoader, Evaluator, Result, Tensor, Weights};
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close, sample};

#[test]
fn weights_of_format_1_keep_their_values_columns_and_classes() -> Result<()> {
    let weights = Weights::load(sample("weights-1.safetensors"))?;
    assert_eq!(weights.get("head.weight").unwrap().to_f64s(), [1.0, 0.0, 0.0, 0.0, 0.0, 1.0]);
    // Trained on the columns a and b and the classes high, low and wide.
    let sandbox = Sandbox::new();
    sandbox.write("data.csv", "b,label,a\n5,wide,0\n0,high,5\n");
    let evaluator = Evaluator::new(|x: &Tensor| Linear::new("head", 3).bias(false).forward(x)).weights(weights.clone());
    assert_eq!(evaluator.run(DataLoader::new(Data::open(sandbox.path("data.csv"))?))?.accuracy, Some(1.0));
    weights.save(sandbox.path("again.safetensors"))?;
    assert_eq!(Weights::load(sandbox.path("again.safetensors"))?, weights);
    Ok(())
}

#[test]
fn a_model_of_format_1_keeps_its_columns_and_classes() -> Result<()> {
    let sandbox = Sandbox::new();
    sandbox.write("data.csv", "b,label,a\n5,wide,0\n0,high,5\n");
    let evaluator = Evaluator::new(polyreme::Onnx::load(sample("model-1.onnx"))?);
    assert_eq!(evaluator.run(DataLoader::new(Data::open(sandbox.path("data.csv"))?))?.accuracy, Some(1.0));
    Ok(())
}

#[test]
fn weights_of_format_2_keep_what_was_done_to_their_table() {
    let sandbox = Sandbox::with_fixtures_in("options");
    sandbox.write("w.safetensors", std::fs::read(sample("weights-2.safetensors")).unwrap());
    sandbox.write("new.csv", "colour,size\ngreen,\nblue,30\n");
    sandbox.run("predict classifier.onnx --weights w.safetensors --data new.csv --output kinds.csv");
    let rows = sandbox.table("kinds.csv");
    assert_eq!([&rows[1][0], &rows[2][0]], ["Ash", "Elm"]);
    assert_close(&[rows[1][1].parse().unwrap(), rows[2][1].parse().unwrap()], &[0.9946515, 0.9932486], 1e-6);
}

#[test]
fn models_of_format_2_keep_what_was_done_to_their_images_and_sentences() {
    let sandbox = Sandbox::with_own_files();
    let cases = [
        ("model-2-images.onnx", "scenes", "loss 0.1426, accuracy 95.61%"),
        ("model-2-sentences.onnx", "reviews.csv", "loss 0.2101, accuracy 90.91%"),
    ];
    for (model, data, expected) in cases {
        sandbox.write(model, std::fs::read(sample(model)).unwrap());
        let evaluation = sandbox.run(&format!("eval {model} --data {data}"));
        assert!(evaluation.contains(expected), "{evaluation}");
    }
}

#[test]
fn a_checkpoint_keeps_its_best_loss_its_patience_and_its_averages() {
    let sandbox = Sandbox::with_fixtures_in("options");
    std::fs::create_dir(sandbox.path("run")).unwrap();
    std::fs::copy(sample("checkpoint-1-watched.safetensors"), sandbox.path("run/step-3.safetensors")).unwrap();
    let line = "train classifier.onnx --data rows.npz --holdout 0.3 --eval-every 1 --patience 4 --ema 0.5 --lr 0.1";
    let resumed = sandbox.run(&format!("{line} --steps 99 --checkpoint run --resume"));
    let parts = ["trained to step 5 ", "samples: loss 1.5477", "the lowest evaluation loss was 1.1174, after step 1"];
    assert!(parts.iter().all(|part| resumed.contains(part)), "{resumed}");
}

#[test]
fn an_adapter_and_its_checkpoint_of_format_1_go_on() {
    let sandbox = Sandbox::with_language_models();
    let line = "train llama --data rows.jsonl --batch-size 2 --lora 1 --lora-targets v_proj --lr 0.05";
    let whole = sandbox.losses(&format!("{line} --steps 4"));

    std::fs::create_dir(sandbox.path("run")).unwrap();
    std::fs::copy(sample("checkpoint-1-lora.safetensors"), sandbox.path("run/step-2.safetensors")).unwrap();
    std::fs::remove_file(sandbox.path("metrics.jsonl")).unwrap();
    assert_close(&sandbox.losses(&format!("{line} --steps 4 --checkpoint run --resume")), &whole[2..], 1e-5);

    sandbox.copy_folder(&sample("adapter"), "adapter");
    let trained = sandbox.run(&format!("{line} --steps 2 --eval-data rows.jsonl"));
    assert!(trained.ends_with(&sandbox.run("eval llama --adapter adapter --data rows.jsonl --batch-size 2")));
}

#[test]
fn traces_keep_every_field_of_format_1() {
    let fields = |bytes: &[u8]| {
        let trace: Value = serde_json::from_slice(bytes).unwrap();
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let paths = events.flat_map(|event| {
            [event, &event["args"]]
                .into_iter()
                .flat_map(Value::as_object)
                .flat_map(|object| object.keys())
                .map(move |key| format!("{} {key}", event["cat"]))
        });
        (trace["otherData"]["polyreme_trace"].as_u64(), paths.collect::<std::collections::BTreeSet<_>>())
    };
    let sandbox = Sandbox::new();
    sandbox.run("train --steps 3 --trace trace.json");
    let old = fields(&std::fs::read(sample("trace-1.json")).unwrap());
    let new = fields(&sandbox.read("trace.json"));
    assert!(polyreme::Profile::read(sample("trace-1.json")).unwrap().step().as_nanos() > 0);
    assert!(old.0 == Some(1) && new.0 >= old.0 && old.1.is_subset(&new.1));
}
