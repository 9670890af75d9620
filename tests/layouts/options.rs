//! The everyday options against PyTorch, the scores against scikit-learn, and predictions, each on several layouts.

use polyreme::Weights;
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close};

const TWO: &str = "--places cpu:0,cpu:1";

fn layouts() -> [String; 6] {
    [
        String::new(),
        "--places cpu:0,cpu:1,cpu:2".to_owned(),
        "--micro-batches 2".to_owned(),
        format!("{TWO} --stages 2 --micro-batches 3"),
        format!("{TWO} --shard-weights"),
        format!("{TWO} --tensor-parallel 2"),
    ]
}

fn cases(sandbox: &Sandbox, name: &str) -> Vec<Value> {
    serde_json::from_slice(&sandbox.read(name)).unwrap()
}

#[track_caller]
fn assert_has(record: &Value, expected: &Value, line: &str) {
    for (name, number) in expected.as_object().unwrap() {
        let difference = record[name].as_f64().map(|own| (own - number.as_f64().unwrap()).abs());
        assert!(difference.is_some_and(|difference| difference < 1e-5), "{line}: {record} has not {name} {number}");
    }
}

#[test]
fn each_option_trains_as_in_pytorch() {
    let sandbox = Sandbox::with_fixtures_in("options");
    let train = "train classifier.onnx --data rows.npz --eval-data rows.npz --batch-size 6 --steps 6 --no-shuffle \
                 --optimizer adamw --lr 0.05 --weight-decay 0.3 --schedule linear --gradient-norm --save w.safetensors";
    for case in cases(&sandbox, "runs.json") {
        for layout in layouts() {
            let line = format!("{train} {} {layout}", case["flags"].as_str().unwrap());
            let records = sandbox.metrics(&line);
            let steps = Vec::from_iter(records.iter().filter(|record| record["loss"].is_number()));
            assert_eq!(steps.len(), 6);
            for (record, expected) in steps.into_iter().zip(case["steps"].as_array().unwrap()) {
                assert_has(record, expected, &line);
            }
            assert_has(records.last().unwrap(), &case["evaluation"], &line);

            let weights = Weights::load(sandbox.path("w.safetensors")).unwrap();
            for (name, expected) in case["weights"].as_object().unwrap() {
                let expected: Vec<f64> = serde_json::from_value(expected.clone()).unwrap();
                assert_close(&weights.get(name).unwrap().to_f64s(), &expected, 1e-5);
            }
        }
    }
}

#[test]
fn scores_are_scikit_learns() {
    let sandbox = Sandbox::with_fixtures_in("options");
    for case in cases(&sandbox, "scores.json") {
        let model = case["line"].as_str().unwrap();
        let data = model.split(' ').nth(2).unwrap();
        for layout in layouts().iter().filter(|layout| !layout.contains("--stages")) {
            let line = format!("train {model} --eval-data {data} --lr 0 --steps 1 --batch-size 5 {layout}");
            assert_has(sandbox.metrics(&line).last().unwrap(), &case["evaluation"], &line);
        }
    }
}

#[test]
fn averages_and_groups_keep_their_bits_across_layouts_and_a_stop() {
    let sandbox = Sandbox::with_own_files();
    let line = "train cnn --data photos --image-size 8 --augment crop,flip --batch-size 5 --shards 2 --ema 0.9 \
                --group-lr 9.*=0.01 --class-weights 1,2,3 --label-smoothing 0.1 --save w.safetensors";
    let saved = |flags: &str| {
        sandbox.run(&format!("{line} {flags}"));
        sandbox.read("w.safetensors")
    };
    let expected = saved("--steps 5");
    assert!(saved(&format!("--steps 5 {TWO} --workers 2")) == expected);
    saved(&format!("--steps 2 {TWO} --shard-weights --checkpoint run"));
    assert!(saved(&format!("--steps 5 {TWO} --stages 2 --checkpoint run --resume")) == expected);
}

/// The same text, and nearly the same numbers.
#[track_caller]
fn assert_same_table(actual: &[Vec<String>], expected: &[Vec<String>]) {
    assert_eq!(actual.len(), expected.len());
    for (own, other) in actual.iter().flatten().zip(expected.iter().flatten()) {
        match (own.parse(), other.parse()) {
            (Ok(own), Ok(other)) => assert_close(&[own], &[other], 1e-4),
            _ => assert_eq!(own, other),
        }
    }
}

#[test]
fn sentences_and_images_train_and_predict_alike_on_any_layout() {
    let sandbox = Sandbox::with_own_files();
    let jobs = [
        ("bert.onnx --label stars --tokenizer tokenizer.json --text review", "reviews.csv"),
        ("cnn --image-size 8 --augment crop,flip", "photos"),
    ];
    for (model, data) in jobs {
        let mut expected = None;
        for layout in layouts() {
            let flags = format!("--data {data} --batch-size 5 {layout}");
            sandbox.run(&format!("train {model} {flags} --optimizer sgd --lr 0.02 --steps 4 --save m.onnx"));
            sandbox.run(&format!("predict m.onnx {flags} --output answers.csv"));
            let rows = sandbox.table("answers.csv");
            assert_same_table(&rows, expected.get_or_insert_with(|| rows.clone()));
        }

        #[cfg(feature = "mpi")]
        {
            let line = format!("$MPIRUN -np 3 $P predict m.onnx --data {data} --batch-size 5 --output ranks.csv");
            crate::started::Started::new(&sandbox, &line).succeed();
            assert_same_table(&sandbox.table("ranks.csv"), &expected.unwrap());
        }
    }
}
