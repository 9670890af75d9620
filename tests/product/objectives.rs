//! The loss is the one that the user means, and is finite wherever PyTorch's is. `tests/fixtures/make_objectives.py`
//! records what PyTorch does.

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Evaluator, Length, Loss, Result, Tensor, Trainer};
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close, labels, noise};

fn assert_all_train_as_in_pytorch(layout: &str) {
    let sandbox = Sandbox::with_fixtures_in("objectives");
    let cases: Vec<Value> = serde_json::from_slice(&sandbox.read("pytorch.json")).unwrap();
    let mut failures = Vec::new();
    for case in cases {
        let line = case["line"].as_str().unwrap();
        let (_, _, errors) =
            sandbox.call(&format!("train {line} --steps 3 --optimizer sgd --lr 0.1 --metrics m {layout}"));
        let losses = sandbox.losses_in("m");
        let expected: Vec<f64> = serde_json::from_value(case["losses"].clone()).unwrap();
        let agree = losses.len() == 3 && losses.iter().zip(&expected).all(|(own, theirs)| (own - theirs).abs() < 2e-5);

        let warnings = Vec::from_iter(errors.lines().filter(|line| line.starts_with("warning")));
        let warns_rightly = match case["warning"].as_str().unwrap() {
            "" => warnings.is_empty(),
            words => matches!(warnings[..], [only] if only.contains(words)),
        };
        if !agree || !warns_rightly {
            failures.push(format!("{line}: {losses:?}, not {expected:?}\n{errors}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn exported_objectives_train_as_in_pytorch() {
    assert_all_train_as_in_pytorch("--threads 1");
}

#[test]
fn exported_objectives_train_alike_on_uneven_shares() {
    assert_all_train_as_in_pytorch("--places cpu:0,cpu:1 --micro-batches 2");
}

#[test]
fn the_evaluation_of_a_mean_over_counted_labels_does_not_depend_on_the_batches() {
    let sandbox = Sandbox::with_fixtures_in("objectives");
    for model in ["own-mean-legacy", "own-mean-dynamo", "own-weighted-dynamo", "own-masked-legacy"] {
        let evaluate =
            |flags| sandbox.run(&format!("eval {model}.onnx --data plain-tokens.npz --loss-output y {flags}"));
        for flags in ["--batch-size 1", "--batch-size 3 --places cpu:0,cpu:1"] {
            assert_eq!(evaluate(flags), evaluate(""), "{model} {flags}");
        }
    }
}

#[test]
fn a_loss_that_is_linear_in_its_sums_lets_each_micro_batch_finish_by_itself() {
    let sandbox = Sandbox::with_fixtures_in("objectives");
    let rows = 40_000;
    sandbox.npz(
        "many.npz",
        &[("x", noise(0, &[rows, 4, 5])), ("label", labels(4 * rows, 3).reshape(&[rows, 4]).unwrap())],
    );
    let memory = |model: &str, flags: &str| {
        let line = format!(
            "inspect {model}-legacy.onnx --data many.npz --batch-size {rows} --micro-batches 16 --json {flags}"
        );
        sandbox.run(&line).parse::<Value>().unwrap()["places"][0]["memory_bytes"].as_f64().unwrap()
    };
    let surplus = memory("own-mean", "--loss-output y") - memory("shifted", "");
    let all_logits = (rows * 4 * 3 * 4) as f64;
    assert!(surplus < all_logits / 2.0, "{surplus}");
}

#[test]
fn labels_that_are_not_the_next_tokens_are_warned_of() {
    let sandbox = Sandbox::new();
    let tokens = |first: i64| Array::new(&[4, 6], &Vec::from_iter((first..first + 24).map(|at| at * at % 11))).unwrap();
    let mut padded = tokens(0);
    padded.as_mut_slice::<i64>().unwrap()[3..6].fill(-100);
    sandbox.npz("copy.npz", &[("x", tokens(0)), ("label", padded)]);
    sandbox.npz("next.npz", &[("x", tokens(0)), ("label", tokens(1))]);

    let warning = |flags: &str| sandbox.warnings(&format!("train gpt --steps 1 --data {flags}")).concat();
    assert!(warning("copy.npz").contains("a copy of \"x\", so the model learns to repeat"));
    assert!(warning("next.npz --shift-labels").contains("leave out --shift-labels"));
    assert_eq!(warning("copy.npz --shift-labels"), "");
    assert_eq!(warning("next.npz"), "");
}

#[test]
fn a_rust_model_may_end_in_probabilities_too() -> Result<()> {
    let data = || Data::from_arrays([("x", noise(0, &[8, 3])), ("label", labels(8, 2))]).map(DataLoader::new);
    let last_loss = |loss: Loss, outputs: usize, end: fn(&Tensor) -> Result<Tensor>| -> Result<f64> {
        let model = |x: &Tensor| end(&Linear::new("layer", outputs).forward(x)?);
        Ok(Trainer::new(model, Optimizer::sgd(0.5)).loss(loss).fit(data()?, Length::Steps(3))?.last_step.loss)
    };
    let of_logits = [last_loss(Loss::Bce, 1, |y| Ok(y.clone()))?, last_loss(Loss::CrossEntropy, 2, |y| Ok(y.clone()))?];
    let of_probabilities = [
        last_loss(Loss::Bce, 1, |y| y.sigmoid()?.unsqueeze(1))?,
        last_loss(Loss::CrossEntropy, 2, |y| y.unsqueeze(2)?.softmax(1))?,
    ];
    assert_close(&of_probabilities, &of_logits, 1e-6);
    Ok(())
}

#[test]
fn a_rust_models_own_mean_is_weighted_by_its_count() -> Result<()> {
    let x = Array::new(&[4, 1], &[1f32, -1.0, 3.0, 8.0])?;
    let mean_of_positive = |x: &Tensor| x.relu()?.sum_all()? / x.greater(0)?.cast(x.dtype())?.sum_all()?;
    let loader = DataLoader::new(Data::from_arrays([("x", x)])?).batch_size(2);
    assert_eq!(Evaluator::new(mean_of_positive).loss(Loss::Output(String::new())).run(loader)?.loss, 4.0);
    Ok(())
}

#[test]
fn settings_that_do_not_fit_the_loss_are_refused() {
    let sandbox = Sandbox::with_fixtures_in("objectives");
    let calls = [
        "train axis-one-legacy.onnx --data plain-tokens.npz --class-axis 3",
        "train axis-one-legacy.onnx --data plain-tokens.npz --class-axis 2",
        "train axis-one-legacy.onnx --data plain-class.npz",
        "train axis-one-legacy.onnx --data plain-tokens.npz --loss mse --shift-labels",
        "train axis-one-legacy.onnx --data plain-tokens.npz --model-output logits",
        "train mlp --shift-labels",
    ];
    insta::assert_snapshot!(calls.map(|call| sandbox.refusal(call)).join("\n"));
}

#[test]
fn hundreds_of_whole_numbers_are_warned_of_unless_the_loss_is_chosen() {
    let sandbox = Sandbox::new();
    sandbox.npz("prices.npz", &[("x", noise(0, &[600, 2])), ("label", labels(600, 300))]);
    sandbox.npz("hundred.npz", &[("x", noise(0, &[600, 2])), ("label", labels(600, 100))]);
    let warning = |flags: &str| sandbox.warnings(&format!("train mlp --steps 1 --data {flags}")).concat();
    assert!(warning("prices.npz").contains("300 different whole numbers"));
    for flags in ["prices.npz --loss cross-entropy", "prices.npz --loss mse", "hundred.npz"] {
        assert_eq!(warning(flags), "", "{flags}");
    }
}

#[test]
fn an_epochs_mean_is_over_the_labels_that_count_also_across_a_resume() {
    let sandbox = Sandbox::new();
    let mut sparse = labels(12, 3);
    sparse.as_mut_slice::<i64>().unwrap()[1..8].fill(-100);
    sandbox.npz("sparse.npz", &[("x", noise(0, &[12, 2])), ("label", sparse)]);
    let line = "train mlp --data sparse.npz --batch-size 4 --no-shuffle --lr 0.1";
    let [first, _, last] = sandbox.losses(line)[..] else { panic!("an epoch has three steps") };
    let expected = format!("epoch 1, step 3: loss {:.4}", (first + 4.0 * last) / 5.0);

    sandbox.run(&format!("{line} --steps 1 --checkpoint run"));
    for flags in ["", "--checkpoint run --resume"] {
        let (_, _, errors) = sandbox.call(&format!("{line} {flags}"));
        assert!(errors.contains(&expected), "{errors} lacks {expected}");
    }
}
