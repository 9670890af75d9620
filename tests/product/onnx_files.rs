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
        "calls",
        "spare",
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
    let sandbox = sandbox();
    let x = noise(0, &[9, 4]).to_f64s();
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
fn what_the_loss_does_not_need_is_saved_as_it_was() {
    let sandbox = sandbox();
    for name in ["spare", "plain"] {
        sandbox.run(&format!("train {name}.onnx --data data.npz --lr 0.1 --save saved-{name}.onnx"));
    }
    assert_eq!(losses(&sandbox, "saved-spare.onnx"), losses(&sandbox, "saved-plain.onnx"));

    let saved = sandbox.read("saved-spare.onnx");
    assert!(String::from_utf8_lossy(&saved).contains("in a list"));
    let refusal = sandbox.refusal("run saved-spare.onnx --inputs data.npz --output out.npz");
    assert!(["\"note\"", "\"tag\"", "Join"].iter().all(|part| refusal.contains(part)), "{refusal}");
}

#[test]
fn draws_have_their_distributions() {
    let sandbox = sandbox();
    sandbox.run("run draws.onnx --output out.npz");
    for (name, mean, variance) in [
        ("normal", 2.0, 9.0),
        ("uniform", 2.0, 3.0),
        ("normal_like", 0.0, 1.0),
        ("uniform_like", 0.5, 1.0 / 12.0),
        ("product", 0.25, 7.0 / 144.0),
        ("coins", 0.2, 0.16),
        ("classes", 1.5, 0.75),
    ] {
        let draws = sandbox.array("out.npz", name).to_f64s();
        let scores = draws.iter().map(|draw| (draw - mean) / f64::sqrt(variance));
        let moment = |power| scores.clone().map(|score| score.powi(power)).sum::<f64>() / draws.len() as f64;
        assert!(moment(1).abs() < 0.06 && (moment(2) - 1.0).abs() < 0.1, "{name}: {} and {}", moment(1), moment(2));
    }
}

#[test]
fn draws_are_fresh_at_each_step_and_the_same_on_any_layout() {
    let sandbox = sandbox();
    let line = "train noisy.onnx --data data.npz --batch-size 9 --no-shuffle --steps 3 --lr 0";
    let alone = sandbox.losses(line);
    assert!(alone[0] != alone[1] && alone[1] != alone[2], "{alone:?}");
    assert_ne!(sandbox.losses(&format!("{line} --seed 5")), alone);

    let sharded = sandbox.losses(&format!("{line} --shards 6"));
    assert_close(&sharded, &alone, 1e-5);
    assert_eq!(sandbox.losses(&format!("{line} --shards 6 --places cpu:0,cpu:1")), sharded);
}

#[test]
fn a_tiny_file_that_declares_endless_work_is_refused() {
    let sandbox = sandbox();
    for (name, cause) in [
        ("joins", "it gives an axis of 8589934592"),
        ("axes", "a tensor of 65 axes"),
        ("shape", "its shapes follow from constant tensors of more than"),
        ("sequence", "more than the limit of 1048576 nodes"),
        ("loop", "the loop never ends"),
        ("loops", "more than the limit of"),
        ("rows", "more than the limit of 1048576 nodes"),
        ("calls", "its functions expand beyond the limit"),
        ("recursion", "calls itself"),
    ] {
        for call in ["train MODEL --data data.npz", "run MODEL --inputs data.npz --output out.npz"] {
            let refusal = sandbox.refusal(&call.replace("MODEL", &format!("endless-{name}.onnx")));
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}

#[test]
fn faults_are_named() {
    let sandbox = sandbox();
    let elsewhere = Sandbox::with_fixtures();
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
