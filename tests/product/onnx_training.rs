//! Exported models train as PyTorch trains their source. `tests/fixtures/make_exports.py` records what it does.

use crate::sandbox::{Sandbox, assert_close};

const TRAINING: &str =
    "--optimizer sgd --lr 0.05 --momentum 0.9 --weight-decay 0.1 --batch-size 4 --epochs 2 --no-shuffle";

fn assert_parity(name: &str, exporter: &str, flags: &str) {
    let sandbox = Sandbox::with_fixtures();
    let expected = format!("{name}-pytorch.npz");
    let losses = sandbox
        .losses(&format!("train {name}-{exporter}.onnx --data {name}.npz {TRAINING} --save trained.onnx {flags}"));
    assert_close(&losses, &sandbox.array(&expected, "losses").to_f64s(), 1e-5);
    sandbox.run(&format!("run trained.onnx --inputs {name}.npz --output out.npz"));
    assert_close(&sandbox.array("out.npz", "output").to_f64s(), &sandbox.array(&expected, "output").to_f64s(), 1e-4);
}

#[test]
fn merged_norms_are_parted_and_batch_norm_trains() {
    assert_parity("images", "dynamo", "");
    assert_parity("images", "legacy", "");
}

#[test]
fn renamed_weights_learn_constants_stay_and_copies_can_be_tied() {
    for exporter in ["dynamo", "legacy"] {
        assert_parity("tokens", exporter, "--tie *");
        let warnings = Sandbox::with_fixtures().call(&format!("train tokens-{exporter}.onnx --data tokens.npz")).2;
        assert!(warnings.contains("is a copy of") && warnings.contains("--tie"), "{warnings}");
    }
}

#[test]
fn layers_that_started_out_equal_can_be_untied() {
    assert_parity("stack", "dynamo", "--untie *");
    assert_parity("stack", "legacy", "--untie *");
    let warnings = Sandbox::with_fixtures().call("train stack-dynamo.onnx --data stack.npz").2;
    assert!(warnings.contains("several layers of a stack share"), "{warnings}");
}

#[test]
fn a_layer_that_is_called_twice_stays_one_and_a_folded_parameter_is_warned_of() {
    let sandbox = Sandbox::with_fixtures();
    for (exporter, learning) in [("dynamo", "6 tensors learn"), ("legacy", "tensors learn, with 3")] {
        let summary = sandbox.run(&format!("inspect twice-{exporter}.onnx"));
        assert!(
            summary.contains(learning) && summary.matches("weight of LayerNormalization").count() == 4,
            "{summary}"
        );
    }
    let warnings = sandbox.call("train twice-dynamo.onnx --data twice.npz").2;
    assert!(warnings.contains("1 of the model's parameters, such as \"t\""), "{warnings}");
}

#[test]
fn globs_match_the_names_that_weights_had_in_pytorch() {
    let sandbox = Sandbox::with_fixtures();
    for exporter in ["dynamo", "legacy"] {
        let summary = sandbox.run(&format!("inspect tokens-{exporter}.onnx --train-only qkv.* --train-only norm2.*"));
        assert!(summary.ends_with("3 tensors learn, with 208 numbers\n"), "{summary}");
    }
}

#[test]
fn inspect_shows_each_decision() {
    let sandbox = Sandbox::with_fixtures();
    let calls = ["operands.onnx", "norm.onnx --freeze w", "tokens-dynamo.onnx", "unsupported.onnx", "cnn --freeze 0.*"];
    insta::assert_snapshot!(calls.map(|call| sandbox.run(&format!("inspect {call}"))).join("\n"));
}

#[test]
fn saved_weights_and_a_saved_model_go_on_alike() {
    let sandbox = Sandbox::with_fixtures();
    for file in ["trained.onnx", "trained.safetensors"] {
        sandbox.run(&format!("train images-legacy.onnx --data images.npz --save {file}"));
    }
    let models = ["trained.onnx", "images-legacy.onnx --weights trained.safetensors"];
    for call in ["eval MODEL --data images.npz", "run MODEL --inputs images.npz --output out.npz"] {
        assert_eq!(sandbox.run(&call.replace("MODEL", models[0])), sandbox.run(&call.replace("MODEL", models[1])));
    }
    let [first, second] = models.map(|model| sandbox.losses(&format!("train {model} --data images.npz --steps 2")));
    assert_eq!(first, second);
}
