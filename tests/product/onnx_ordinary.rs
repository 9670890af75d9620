//! Exports with sequences, functions, draws and the less common operators. `tests/fixtures/make_ordinary.py` writes them.

use crate::sandbox::{Sandbox, assert_close};

fn expected(sandbox: &Sandbox, name: &str) -> Vec<f64> {
    sandbox.array("ordinary-losses.npz", name).to_f64s()
}

#[test]
fn exports_train_as_in_pytorch_on_one_place_and_in_shards() {
    let sandbox = Sandbox::with_fixtures();
    for (name, data) in [
        ("gpt2-raw", "words"),
        ("experts-raw", "numbers"),
        ("experts-legacy", "numbers"),
        ("blocks-functions", "numbers"),
    ] {
        let line = format!("train {name}.onnx --data {data}.npz --optimizer sgd --lr 0.1 --batch-size 3 --no-shuffle");
        for layout in ["", "--shards 2"] {
            assert_close(&sandbox.losses(&format!("{line} --epochs 1 {layout}")), &expected(&sandbox, name), 1e-5);
        }
    }
}

#[test]
fn a_model_of_functions_goes_on_from_its_saved_file() {
    let sandbox = Sandbox::with_fixtures();
    let flags = "--data numbers.npz --optimizer sgd --lr 0.1 --batch-size 8 --no-shuffle";
    let whole = sandbox.losses(&format!("train blocks-functions.onnx {flags} --steps 4"));
    sandbox.run(&format!("train blocks-functions.onnx {flags} --steps 2 --save saved.onnx"));
    assert_close(&sandbox.losses(&format!("train saved.onnx {flags} --steps 2")), &whole[2..], 1e-6);
}

#[test]
fn a_variational_autoencoder_learns_alike_on_any_layout() {
    let sandbox = Sandbox::with_fixtures();
    for name in ["vae-raw", "vae-legacy"] {
        let line = format!("train {name}.onnx --data numbers.npz --loss-output output --batch-size 8 --lr 0.03");
        let losses = sandbox.losses(&format!("{line} --steps 200"));
        let sum = |losses: &[f64]| losses.iter().sum::<f64>();
        assert!(sum(&losses[190..]) < 0.7 * sum(&losses[..10]), "{name}: {losses:?}");
        assert_close(&sandbox.losses(&format!("{line} --steps 4 --shards 4 --places cpu:0,cpu:1")), &losses[..4], 1e-5);
    }
}

#[test]
fn scikit_learns_networks_start_at_its_loss_and_learn() {
    let sandbox = Sandbox::with_fixtures();
    for (name, loss) in
        [("scikit-classes", "cross-entropy"), ("scikit-binary", "cross-entropy"), ("scikit-regressor", "mse")]
    {
        let flags = format!("--data {name}.npz --loss {loss} --batch-size 8 --lr 0.05");
        let losses = sandbox.losses(&format!("train {name}.onnx {flags} --steps 40 --save saved.onnx"));
        assert_close(&losses[..1], &expected(&sandbox, name), 1e-5);
        let saved = sandbox.losses(&format!("train saved.onnx {flags} --steps 1"));
        assert!(saved[0] < losses[0] / 2.0, "{name}: {saved:?} after {losses:?}");
        assert!(sandbox.run(&format!("inspect {name}.onnx")).contains("4 tensors learn"));
    }
}

#[test]
fn scikit_learns_classifier_gives_its_labels_and_a_matrix_of_probabilities() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run("train scikit-binary.onnx --data scikit-binary.npz --steps 100 --lr 0.05 --save saved.onnx");
    sandbox.run("run saved.onnx --inputs scikit-binary.npz --output out.npz");
    let labels = sandbox.array("scikit-binary.npz", "label").to_f64s();
    assert_eq!(sandbox.array("out.npz", "output_label").to_f64s(), labels);
    let certain = Vec::from_iter(labels.iter().flat_map(|&label| [1.0 - label, label]));
    assert_close(&sandbox.array("out.npz", "output_probability").to_f64s(), &certain, 0.1);
}
