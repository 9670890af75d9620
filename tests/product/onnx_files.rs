//! Peculiar and faulty ONNX files. `tests/fixtures/make_graphs.py` writes them.

use polyreme::{Array, DType, Weights};

use crate::sandbox::{Sandbox, assert_close, labels, noise};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixtures();
    sandbox.npz("data.npz", &[("x", noise(0, &[9, 4])), ("label", labels(9, 2))]);
    sandbox
}

fn losses(sandbox: &Sandbox, model: &str) -> Vec<f64> {
    sandbox.losses(&format!("train {model} --data data.npz --batch-size 5 --steps 4 --lr 0.1"))
}

#[test]
fn the_same_model_in_other_words_trains_alike() {
    let sandbox = sandbox();
    let expected = losses(&sandbox, "plain.onnx");
    assert!(expected[2] != expected[0]);
    for name in [
        "unsorted",
        "softmax",
        "constant-weights",
        "own-loss",
        "side",
        "nested-16",
        "baked-one",
        "baked-three",
        "baked-free-one",
        "baked-free-three",
    ] {
        assert_eq!(losses(&sandbox, &format!("{name}.onnx")), expected, "{name}");
    }
    assert_close(&losses(&sandbox, "own-loss.onnx --loss-output cost"), &expected, 1e-6);
}

#[test]
fn loops_and_branches_train_as_their_unrolled_form_does() {
    let sandbox = sandbox();
    let trained = |name: &str| {
        let losses = losses(&sandbox, &format!("{name}.onnx --optimizer sgd --save saved.onnx"));
        sandbox.run("run saved.onnx --inputs data.npz --output out.npz");
        [losses, sandbox.array("out.npz", "y").to_f64s()].concat()
    };
    for name in ["loop-while", "loop-for", "loop-fixed"] {
        assert_close(&trained(name), &trained("unrolled"), 1e-5);
    }
}

#[test]
fn in_a_run_a_shape_may_depend_on_a_branch_on_the_data() {
    let sandbox = sandbox();
    sandbox.run("run shape-from-branch.onnx --inputs data.npz --output out.npz");
    assert_eq!(sandbox.array("out.npz", "y").shape(), [2, 18]);
    assert!(sandbox.refusal("train shape-from-branch.onnx --data data.npz").contains("depends on the data"));
}

#[test]
fn a_batch_size_that_cannot_be_freed_still_trains_as_it_is() {
    let sandbox = sandbox();
    let [baked, plain] = ["baked-inside", "plain"]
        .map(|name| sandbox.losses(&format!("train {name}.onnx --data data.npz --batch-size 3")));
    assert_close(&baked, &plain, 1e-6);
}

#[test]
fn data_in_other_words_trains_alike() {
    let (sandbox, x) = (sandbox(), noise(0, &[9, 4]).to_f64s());
    let expected = losses(&sandbox, "plain.onnx");
    sandbox.npz("data.npz", &[("pixels", Array::new(&[9, 2, 2], &x).unwrap()), ("label", labels(9, 2))]);
    assert_eq!(losses(&sandbox, "plain.onnx"), expected);
    let rows = x
        .chunks(4)
        .zip(["no", "yes"].iter().cycle())
        .map(|(x, label)| format!("{label},{},{},{},{}\n", x[0], x[1], x[2], x[3]));
    sandbox.write("data.csv", format!("Answer,a,b,c,d\n{}", rows.collect::<String>()));
    [("x", noise(0, &[9, 4])), ("answer", labels(9, 2))]
        .into_iter()
        .collect::<Weights>()
        .save(sandbox.path("data.safetensors"))
        .unwrap();
    for data in ["data.csv", "data.safetensors"] {
        assert_eq!(
            sandbox.losses(&format!("train plain.onnx --data {data} --label answer --batch-size 5 --steps 4 --lr 0.1")),
            expected
        );
    }
}

#[test]
fn dropout_is_active_in_training_follows_the_file_in_run_and_rests_once_saved() {
    let sandbox = sandbox();
    assert!(
        losses(&sandbox, "dropout-off.onnx") == losses(&sandbox, "dropout.onnx")
            && losses(&sandbox, "dropout.onnx") != losses(&sandbox, "plain.onnx")
    );
    sandbox.run("train dropout.onnx --data data.npz --lr 0 --save saved.onnx");
    let [plain, off, saved, on] = ["plain", "dropout-off", "saved", "dropout"]
        .map(|name| sandbox.run(&format!("run {name}.onnx --inputs data.npz --output out.npz")));
    assert!(plain == off && plain == saved && plain != on);
    assert_eq!(sandbox.run("eval dropout.onnx --data data.npz"), sandbox.run("eval plain.onnx --data data.npz"));
}

#[test]
fn a_frozen_batch_norm_uses_and_keeps_its_statistics_also_once_saved() {
    let sandbox = sandbox();
    assert_close(&losses(&sandbox, "norm.onnx --train-only w"), &losses(&sandbox, "plain.onnx"), 1e-4);
    sandbox.run("train norm.onnx --data data.npz --train-only w --lr 0 --save saved.onnx");
    let [plain, saved, written] = ["plain", "saved", "norm"].map(|name| {
        sandbox.run(&format!("run {name}.onnx --inputs data.npz --output out.npz"));
        sandbox.array("out.npz", "y").to_f64s()
    });
    assert_close(&saved, &plain, 1e-4);
    assert_close(&[written.iter().sum()], &[0.0], 1e-5);
}

#[test]
fn faults_are_named() {
    let (sandbox, elsewhere) = (sandbox(), Sandbox::with_fixtures());
    std::os::unix::fs::symlink(elsewhere.path("side.bin"), sandbox.path("link.bin")).unwrap();
    sandbox.write("cut.onnx", &sandbox.read("plain.onnx")[..60]);
    sandbox.npz("wide.npz", &[("x", noise(0, &[9, 5])), ("label", labels(9, 2))]);
    sandbox.npz(
        "real.npz",
        &[("x", noise(0, &[9, 5])), ("mask", Array::zeros(DType::I64, &[9, 5]).unwrap()), ("label", labels(9, 2))],
    );
    let files = [
        "cut",
        "cycle",
        "undefined",
        "oversized",
        "side-short",
        "side-missing",
        "side-outside",
        "side-linked",
        "nested-17",
        "unsupported",
        "baked-inside",
    ];
    let calls = [
        "train plain.onnx --data wide.npz",
        "train tokens-legacy.onnx --data real.npz",
        "train tokens-legacy.onnx --data data.npz",
        "train plain.onnx --data data.npz --loss-output cost",
        "train plain.onnx --data data.npz --tie w",
        "run plain.onnx --inputs wide.npz --output out.npz",
        "run plain.onnx --output out.npz",
    ];
    let calls =
        files.map(|name| format!("train {name}.onnx --data data.npz")).into_iter().chain(calls.map(String::from));
    insta::assert_snapshot!(calls.map(|call| sandbox.refusal(&call)).collect::<Vec<_>>().join("\n"));
}
