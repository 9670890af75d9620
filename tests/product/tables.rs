//! Tables as pandas writes them, what is learnt from them, and predictions on new ones.

use polyreme::{Array, Data, DataLoader, DataOptions, Result};

use crate::sandbox::{Sandbox, assert_close};

const HOUSES: &str = "--label price --ignore id --categorical city --fill-missing --standardize --loss mse";

fn options() -> DataOptions {
    DataOptions::new().label("price").ignore("id").categorical("city").fill_missing(true).standardize(true)
}

fn arrays(data: &Data) -> Result<Vec<Array>> {
    let mut loader = DataLoader::new(data.clone()).batch_size(99).shuffle(false);
    Ok((&mut loader).into_iter().next().unwrap()?.arrays().to_vec())
}

#[test]
fn each_kind_of_file_gives_scikit_learns_features() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    let parquet = ["snappy", "zstd", "gzip", "lz4", "none"].map(|codec| format!("houses-{codec}.parquet"));
    for name in parquet.iter().map(String::as_str).chain(["houses.csv", "houses.csv.gz"]) {
        let batch = arrays(&options().open(sandbox.path(name))?)?;
        assert_close(&batch[0].to_f64s(), &sandbox.array("expected.npz", "houses.features").to_f64s(), 1e-6);
        assert_close(&batch[1].to_f64s(), &sandbox.array("expected.npz", "houses.price").to_f64s(), 1e-6);
    }
    Ok(())
}

#[test]
fn nothing_is_learnt_from_the_rows_that_are_held_out() -> Result<()> {
    let sandbox = Sandbox::with_own_files();
    let data = options().open(sandbox.path("houses.csv"))?.hold_out(0.25)?;
    let [training, test] = [arrays(&data)?, arrays(data.test().unwrap())?];
    assert_eq!([training[0].shape()[0], test[0].shape()[0]], [30, 10]);
    let areas = training[0].to_f64s().into_iter().step_by(training[0].shape()[1]);
    assert_close(&[areas.clone().sum(), areas.map(|area| area * area).sum()], &[0.0, 30.0], 1e-5);

    let sorted = |mut prices: Vec<f64>| {
        prices.sort_by(f64::total_cmp);
        prices
    };
    let prices = sorted([training[1].to_f64s(), test[1].to_f64s()].concat());
    assert_close(&prices, &sorted(sandbox.array("expected.npz", "houses.price").to_f64s()), 1e-6);
    Ok(())
}

#[test]
fn eval_and_predict_need_no_flag_again() {
    let sandbox = Sandbox::with_own_files();
    for (saved, model) in [("m.onnx", "m.onnx"), ("m.safetensors", "mlp --weights m.safetensors")] {
        let trained =
            sandbox.run(&format!("train mlp --data houses.csv {HOUSES} --holdout 0.2 --epochs 5 --save {saved}"));
        assert!(trained.ends_with(&sandbox.run(&format!("eval {model} --data houses-zstd.parquet --holdout 0.2"))));

        let line = format!("predict {model} --data houses.csv --batch-size 7 --output prices.csv");
        assert_eq!(sandbox.warnings(&line), [""; 0]);
        let rows = sandbox.table("prices.csv");
        assert_eq!(rows[0], ["id", "price", "prediction"]);
        assert!(rows[1..].iter().enumerate().all(|(number, row)| row[0] == format!("h{number}")));
        let error = |row: &Vec<String>| (row[1].parse::<f64>().unwrap() - row[2].parse::<f64>().unwrap()).abs();
        let mean = rows[1..].iter().map(error).sum::<f64>() / 40.0;
        let evaluation = sandbox.run(&format!("eval {model} --data houses.csv"));
        assert!(evaluation.contains(&format!("mean absolute error {mean:.4}")), "{mean}: {evaluation}");
    }
}

#[test]
fn a_new_table_may_have_another_order_no_labels_and_text_that_looks_like_formulas() {
    let sandbox = Sandbox::with_own_files();
    sandbox.run(&format!("train mlp --data houses.csv {HOUSES} --epochs 5 --save m.onnx"));
    sandbox.write("plain.csv", "area,city,rooms,garden\n80.5,graz,2,True\n,lyon,3,False\n70,porto,1,True\n");
    sandbox.write(
        "new.csv",
        "Garden;Note;City;Rooms;Area;prediction\n1;=1+1;Graz;2;80,5;-3\n0;\"a, \"\"b\"\"\";LYON;3;;@x\n1;é;porto;1;70;\n",
    );
    sandbox.run("predict m.onnx --data plain.csv --output plain-prices.csv");
    sandbox.run("predict m.onnx --data new.csv --output prices.csv");
    let [plain, rows] = ["plain-prices.csv", "prices.csv"].map(|name| sandbox.table(name));
    let expected = [["Note", "prediction_input"], ["'=1+1", "-3"], ["a, \"b\"", "'@x"], ["é", ""]];
    for ((row, plain), carried) in rows.iter().zip(&plain).zip(expected) {
        assert_eq!(row, &[carried[0], carried[1], &plain[0]]);
    }

    sandbox.write("far.csv", "area,city,rooms,garden\n80,oslo,2,1\n");
    let warnings = sandbox.warnings("predict m.onnx --data far.csv --output prices.csv");
    assert!(matches!(&warnings[..], [one] if one.contains("\"oslo\"")), "{warnings:?}");
}

#[test]
fn arrays_of_names_are_classes() {
    let sandbox = Sandbox::with_own_files();
    let kinds: Vec<String> = serde_json::from_slice(&sandbox.read("kinds.json")).unwrap();
    for data in ["trees.npz", "points.npy --label kinds.npy"] {
        sandbox.run(&format!("train mlp --data {data} --epochs 40 --save m.onnx"));
        sandbox.run("predict m.onnx --data points.npy --output kinds.csv");
        assert_eq!(Vec::from_iter(sandbox.table("kinds.csv")[1..].iter().map(|row| row[0].clone())), kinds);
    }
}

#[test]
fn sentences_give_what_transformers_does_in_batches_of_any_size() {
    let sandbox = Sandbox::with_own_files();
    for (columns, name) in [("--text Review", "single"), ("--text title --text review", "pairs")] {
        let expected = sandbox.array("expected.npz", &format!("reviews.{name}")).to_f64s();
        let line = format!("train bert.onnx --data reviews.csv --label stars --tokenizer tokenizer.json {columns}");
        sandbox.run(&format!("{line} --lr 0 --save same.onnx"));
        for size in [1, 4, 64] {
            sandbox.run(&format!("predict same.onnx --data reviews.csv --batch-size {size} --output stars.csv"));
            let rows = sandbox.table("stars.csv");
            assert_eq!(rows[0][..4], ["title", "review", "stars", "prediction"]);
            assert_eq!(rows[0][5..], ["probability_High", "probability_Low"]);
            let chances = rows[1..].iter().flat_map(|row| &row[5..]).map(|cell| cell.parse().unwrap());
            assert_close(&Vec::from_iter(chances), &expected, 1e-5);
        }
    }
}

#[test]
fn sentences_that_are_longer_than_the_model_takes_lose_their_end() {
    let sandbox = Sandbox::with_own_files();
    sandbox.write("long.csv", format!("text,label\n{},High\nbad,Low\n", "very ".repeat(99)));
    let warnings =
        sandbox.warnings("train bert.onnx --data long.csv --tokenizer tokenizer.json --text text --context 24");
    assert!(warnings[0].contains("the rows of long.csv with over 24 tokens (1 of 2) lose their end"), "{warnings:?}");
}

#[test]
fn mistakes_with_tables() {
    let sandbox = Sandbox::with_own_files();
    sandbox.run(&format!("train mlp --data houses.csv {HOUSES} --steps 1 --save m.onnx"));
    sandbox.write("lacking.csv", "area,city,garden\n80,graz,1\n");
    sandbox.write("cut.parquet", &sandbox.read("houses-none.parquet")[..999]);
    sandbox.write("cut.csv.gz", &sandbox.read("houses.csv.gz")[..99]);
    sandbox.write("long.csv", format!("text,label\n{},High\nbad,Low\n", "very ".repeat(99)));
    let lines = [
        "train --data houses.csv --label price --loss mse",
        "train --data houses-zstd.parquet --label price --loss mse --ignore id",
        "train --data houses.csv --label price --loss mse --ignore id --categorical city",
        "train --data cut.parquet",
        "train --data cut.csv.gz",
        "train --data points.npy",
        "train --data points.npy --label kinds.npy --eval-data points.npy",
        "train --data trees.npz --standardize",
        "train --data trees.npz --holdout 10",
        "train --data trees.npz --holdout 0.99",
        "train bert.onnx --data reviews.csv --label stars",
        "train bert.onnx --data reviews.csv --label stars --text review",
        "train bert.onnx --data reviews.csv --label stars --text body --tokenizer tokenizer.json",
        "train bert.onnx --data reviews.csv --text review --tokenizer tokenizer.json",
        "train bert.onnx --data reviews.csv --label stars --text review --tokenizer kinds.json",
        "train bert.onnx --data long.csv --text text --tokenizer tokenizer.json",
        "train mlp --data reviews.csv --label stars --text review --tokenizer tokenizer.json",
        "predict m.onnx --data lacking.csv --output prices.csv",
        "predict m.onnx --data houses.csv --output prices.xlsx",
        "predict m.onnx --data photos --output prices.csv",
        "predict mlp --data houses.csv --output prices.csv",
    ];
    insta::assert_snapshot!(lines.map(|line| sandbox.refusal(line)).concat());
    assert!(!sandbox.path("prices.csv").exists());
    assert!(sandbox.refusal("predict m.onnx --data houses.csv --output houses.csv").contains("are both"));
}
