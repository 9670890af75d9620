//! An export beside the PyTorch module that it was made of: weights go both ways, and what is lost is said.
//! `tests/fixtures/make_modules.py` records what PyTorch does.

use polyreme::{Onnx, Weights};
use serde_json::json;

use crate::sandbox::{Sandbox, assert_close};

const WAYS: [&str; 3] = ["legacy", "dynamo", "unoptimized"];
const STEP: &str = "--steps 1 --optimizer sgd --lr 0.5";

#[track_caller]
fn assert_same_weights(sandbox: &Sandbox, file: &str, expected: &str) {
    let [actual, expected] = [file, expected].map(|name| Weights::load(sandbox.path(name)).unwrap());
    let exported = expected.iter().filter(|(name, _)| !name.ends_with("num_batches_tracked"));
    let expected = Weights::from_iter(exported.map(|(name, array)| (name, array.clone())));
    let shapes =
        |weights: &Weights| Vec::from_iter(weights.iter().map(|(name, array)| format!("{name} {:?}", array.shape())));
    assert_eq!(shapes(&actual), shapes(&expected), "{file}");
    for ((_, actual), (_, expected)) in actual.iter().zip(expected.iter()) {
        assert_close(&actual.to_f64s(), &expected.to_f64s(), 1e-5);
    }
}

#[test]
fn a_state_dict_goes_into_its_export_and_comes_back_trained_as_in_pytorch() {
    let sandbox = Sandbox::with_fixtures_in("modules");
    let mut cases =
        Vec::from_iter(["recurrent", "by-channel", "bare"].iter().flat_map(|name| WAYS.map(|way| (*name, way, ""))));
    cases.extend([("tied", "dynamo", "--tie *"), ("tied", "unoptimized", "")]);
    cases.extend(["legacy", "unoptimized"].map(|way| ("standardized", way, "--places cpu:0,cpu:1")));
    cases.extend([("detaching", "dynamo", "--tie *"), ("detaching", "unoptimized", "")]);
    for (name, way, flags) in cases {
        let saved = format!("{name}-{way}.safetensors");
        let weights = format!("--weights {name}-before.safetensors --save {saved}");
        sandbox.run(&format!("train {name}-{way}.onnx --data {name}.npz {STEP} {weights} {flags}"));
        assert_same_weights(&sandbox, &saved, &format!("{name}-after.safetensors"));
    }
}

#[test]
fn a_tied_weight_may_be_given_once_and_is_saved_under_both_names() {
    let sandbox = Sandbox::with_fixtures_in("modules");
    let all = Weights::load(sandbox.path("tied-before.safetensors")).unwrap();
    let once = all.iter().filter(|(name, _)| *name != "head.weight").map(|(name, array)| (name, array.clone()));
    Weights::from_iter(once).save(sandbox.path("once.safetensors")).unwrap();
    for model in ["legacy.onnx", "legacy.onnx --tie *", "dynamo.onnx --tie *", "unoptimized.onnx"] {
        sandbox.run(&format!(
            "train tied-{model} --data tied.npz --lr 0 --weights once.safetensors --save both.safetensors"
        ));
        assert_same_weights(&sandbox, "both.safetensors", "tied-before.safetensors");
    }
}

#[test]
fn weights_by_the_names_in_the_file_still_load() {
    let sandbox = Sandbox::with_fixtures_in("modules");
    let model = Onnx::load(sandbox.path("recurrent-legacy.onnx")).unwrap();
    let data = polyreme::DataLoader::new(polyreme::Data::open(sandbox.path("recurrent.npz")).unwrap());
    let trainer =
        polyreme::Trainer::new(model, polyreme::optim::Optimizer::sgd(0.5)).save(sandbox.path("module.safetensors"));
    let weights = trainer.fit(data, polyreme::Length::Steps(1)).unwrap().weights;
    assert!(weights.iter().any(|(name, _)| name.starts_with("onnx::LSTM")));
    weights.save(sandbox.path("file.safetensors")).unwrap();

    let evaluate = |flags: &str| sandbox.run(&format!("eval recurrent-legacy.onnx --data recurrent.npz {flags}"));
    assert_eq!(evaluate("--weights file.safetensors"), evaluate("--weights module.safetensors"));
    assert_ne!(evaluate("--weights file.safetensors"), evaluate(""));
}

#[test]
fn a_state_dict_in_several_files_loads_by_its_index_or_its_folder() {
    let sandbox = Sandbox::with_fixtures_in("modules");
    let whole = Weights::load(sandbox.path("recurrent-before.safetensors")).unwrap();
    let shard_of = |name: &str| if name.contains("bias") { "biases.safetensors" } else { "others.safetensors" };
    for shard in ["biases.safetensors", "others.safetensors"] {
        let own = whole.iter().filter(|(name, _)| shard_of(name) == shard).map(|(name, array)| (name, array.clone()));
        Weights::from_iter(own).save(sandbox.path(shard)).unwrap();
    }
    let mut map = serde_json::Map::from_iter(whole.iter().map(|(name, _)| (name.to_owned(), json!(shard_of(name)))));
    sandbox.write("model.safetensors.index.json", json!({ "metadata": {}, "weight_map": map }).to_string());
    for path in ["model.safetensors.index.json", "."] {
        assert_eq!(Weights::load(sandbox.path(path)).unwrap(), whole);
    }

    map.insert("head.bias".to_owned(), json!("others.safetensors"));
    sandbox.write("stale.json", json!({ "weight_map": map }).to_string());
    assert!(Weights::load(sandbox.path("stale.json")).unwrap_err().to_string().contains("which lacks it"));
}

#[test]
fn what_an_exporter_has_removed_is_warned_of_and_nothing_else() {
    let sandbox = Sandbox::with_fixtures_in("modules");
    let mut calls = Vec::new();
    for name in ["recurrent", "tied", "by-channel", "bare", "folded"] {
        calls.extend(WAYS.map(|way| format!("train {name}-{way}.onnx --data {name}.npz --places cpu:0,cpu:1")));
    }
    calls.extend(["zeros", "random_normal"].map(|bias| format!("train keras-{bias}.onnx --data recurrent.npz")));
    calls.push("train folded-training.onnx --data folded.npz".to_owned());
    calls.extend(["dynamo", "merged"].map(|way| format!("train detaching-{way}.onnx --data detaching.npz")));
    calls.push("train folded-legacy.onnx --data folded.npz --save folded.safetensors".to_owned());

    let mut said =
        Vec::from_iter(calls.iter().map(|call| [vec![call.clone()], sandbox.warnings(call)].concat().join("\n")));
    for way in ["legacy", "dynamo"] {
        said.push(
            sandbox.refusal(&format!("eval folded-{way}.onnx --data folded.npz --weights folded-before.safetensors")),
        );
    }
    insta::assert_snapshot!(said.join("\n\n"));
}
