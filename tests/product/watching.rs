//! Evaluations during a run, the best model, patience, and what draws the curves.

use polyreme::{Array, Weights};
use serde_json::Value;

use crate::sandbox::{Sandbox, labels, noise};

/// The labels follow the first feature, but for a quarter, so the evaluation's loss falls and then rises.
const LINE: &str = "train mlp --data noise.npz --holdout 0.3 --batch-size 42 --lr 0.0005 --eval-every 2";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let x = noise(1, &[120, 9]);
    let class = |(row, features): (usize, &[f64])| i64::from((features[0] > 0.0) != (row % 4 == 0));
    let classes = Vec::from_iter(x.to_f64s().chunks(9).enumerate().map(class));
    sandbox.npz("noise.npz", &[("x", x), ("label", Array::new(&[120], &classes).unwrap())]);
    sandbox
}

/// The step and the loss of each.
fn evaluations(records: &[Value]) -> Vec<(u64, f64)> {
    records.iter().filter_map(|record| record["step"].as_u64().zip(record["eval_loss"].as_f64())).collect()
}

#[test]
fn evaluations_come_every_so_many_steps_and_after_the_last() {
    let steps = evaluations(&sandbox().metrics(&format!("{LINE} --steps 7"))).into_iter().map(|(step, _)| step);
    assert_eq!(Vec::from_iter(steps), [2, 4, 6, 7]);
}

#[test]
fn patience_ends_a_run_and_the_best_model_is_kept_across_any_stop() {
    let sandbox = sandbox();
    let line = format!("{LINE} --patience 3 --save-best best.safetensors");
    let whole = evaluations(&sandbox.metrics(&format!("{line} --steps 999")));
    let (best_step, best_loss) = *whole.iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert!(best_step > 2 && whole.last().unwrap().0 == best_step + 6, "{whole:?}");
    let evaluation = sandbox.run("eval mlp --weights best.safetensors --data noise.npz --holdout 0.3");
    assert!(evaluation.contains(&format!("loss {best_loss:.4}")), "{evaluation}");

    let best = sandbox.read("best.safetensors");
    for stop in [best_step - 2, best_step, best_step + 4] {
        std::fs::remove_file(sandbox.path("best.safetensors")).unwrap();
        let resuming = format!("{line} --checkpoint run-{stop} --resume");
        sandbox.metrics(&format!("{resuming} --steps {stop}"));
        assert_eq!(evaluations(&sandbox.metrics(&format!("{resuming} --steps 999"))), whole, "after step {stop}");
        // A run that has lost its patience stays ended.
        assert_eq!(evaluations(&sandbox.metrics(&format!("{resuming} --steps 999"))), whole, "after step {stop}");
        assert!(sandbox.read("best.safetensors") == best);
    }
}

#[test]
fn part_of_a_weights_file_loads_under_a_new_head() {
    let sandbox = sandbox();
    sandbox.run("train mlp --data noise.npz --steps 1 --save old.safetensors");
    sandbox.npz("five.npz", &[("x", noise(2, &[10, 9])), ("label", labels(10, 5))]);
    let line = "train mlp --data five.npz --weights old.safetensors --skip-weights 5.* --lr 0 --save new.safetensors";
    assert_eq!(sandbox.warnings(line), [""; 0]);

    let [old, new] = ["old", "new"].map(|name| Weights::load(sandbox.path(&format!("{name}.safetensors"))).unwrap());
    assert_eq!(new.get("5.bias").unwrap().shape(), [5]);
    assert!(new.iter().all(|(name, weight)| name.starts_with("5.") || old.get(name) == Some(weight)));
}

#[test]
fn tensorboard_gets_a_record_for_each_step_and_evaluation() {
    let sandbox = sandbox();
    let records = sandbox.metrics(&format!("{LINE} --steps 4 --tensorboard runs/first"));
    let file = sandbox.path("runs/first").read_dir().unwrap().next().unwrap().unwrap();
    assert!(file.file_name().to_str().unwrap().starts_with("events.out.tfevents."));

    let bytes = std::fs::read(file.path()).unwrap();
    let count = |part: &[u8]| bytes.windows(part.len()).filter(|window| *window == part).count();
    assert_eq!(
        ["train/loss", "train/lr", "train/grad_norm", "eval/loss"].map(|tag| count(tag.as_bytes())),
        [4, 4, 4, 2]
    );
    for loss in records.iter().filter_map(|record| record["loss"].as_f64()) {
        assert_eq!(count(&[b"train/loss\x15", &(loss as f32).to_le_bytes()[..]].concat()), 1);
    }
}

#[test]
fn a_report_draws_each_run_and_keeps_its_name_as_text() {
    let sandbox = sandbox();
    sandbox.run(&format!("{LINE} --steps 6 --metrics a.jsonl --trace trace.json"));
    sandbox.run(&format!("{LINE} --steps 3 --metrics <b>.jsonl"));
    let text = sandbox.run("report a.jsonl <b>.jsonl --html curves.html");
    assert!(text.starts_with("a.jsonl: 6 steps") && text.contains("\n<b>.jsonl: 3 steps"), "{text}");

    let page = String::from_utf8(sandbox.read("curves.html")).unwrap();
    assert!(page.contains("&lt;b&gt;.jsonl") && !page.contains("<b>.jsonl") && !page.contains("NaN"));
    // Three evaluations and two, each with a loss, an accuracy and an F1.
    assert_eq!(page.matches("<circle").count(), 5 * 3);

    sandbox.run("report trace.json a.jsonl --html both.html");
    assert!(String::from_utf8(sandbox.read("both.html")).unwrap().contains("learning rate by step"));
}

#[test]
fn mistakes_with_options() {
    let sandbox = sandbox();
    sandbox.run("train --data noise.npz --steps 1 --save old.safetensors --metrics a.jsonl");
    sandbox.npz("five.npz", &[("x", noise(2, &[10, 9])), ("label", labels(10, 5))]);
    sandbox.write("torn.jsonl", [&sandbox.read("a.jsonl")[..], b"oops\n"].concat());
    let flags = [
        "--patience 2",
        "--holdout 0.2 --eval-every 0",
        "--holdout 0.2 --save-best missing/w.onnx",
        "--tensorboard noise.npz",
        "--no-decay *.gamma",
        "--group-lr 5.*=-1",
        "--betas 0.9,1",
        "--betas 0.9,0.9 --optimizer sgd",
        "--ema 1",
        "--label-smoothing 2",
        "--class-weights 1,2,3",
        "--class-weights 0,0",
        "--label-smoothing 0.1 --loss mse",
        "--weights old.safetensors --skip-weights fc.*",
    ];
    let mut refusals = flags.map(|flags| sandbox.refusal(&format!("train --data noise.npz {flags}"))).concat();
    for line in ["train --data five.npz --weights old.safetensors", "report torn.jsonl", "report a.jsonl --json"] {
        refusals += &sandbox.refusal(line);
    }
    insta::assert_snapshot!(refusals);
}
