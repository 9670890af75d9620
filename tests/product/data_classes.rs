//! A table's classes and columns mean the same to the model as to the user, or the user is told.

use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Init, Length, Tensor, Trainer};

use crate::sandbox::{Sandbox, labels, noise};

/// A table in which each class has its own large feature, of `a`, `b` and `c`. An empty name leaves its class out.
fn table(names: [&str; 3]) -> String {
    let mut text = "a,b,c,label\n".to_owned();
    for row in 0..30 {
        let features = [0, 1, 2].map(|column| if column == row % 3 { "2.5" } else { "0.1" });
        if !names[row % 3].is_empty() {
            text += &format!("{},{}\n", features.join(","), names[row % 3]);
        }
    }
    text
}

/// The standard output and the warnings of a call that must succeed.
#[track_caller]
pub fn warned(sandbox: &Sandbox, line: &str) -> (String, Vec<String>) {
    let (code, output, errors) = sandbox.call(line);
    assert_eq!(code, 0, "{line}: {errors}");
    (output, errors.split("warning: ").skip(1).map(str::to_owned).collect())
}

#[track_caller]
pub fn assert_warns(sandbox: &Sandbox, line: &str, words: &str) -> String {
    let (output, warnings) = warned(sandbox, line);
    assert!(matches!(&warnings[..], [only] if only.contains(words)), "{line}: {warnings:?}");
    output
}

#[track_caller]
pub fn assert_quiet(sandbox: &Sandbox, line: &str) -> String {
    let (output, warnings) = warned(sandbox, line);
    assert!(warnings.is_empty(), "{line}: {warnings:?}");
    output
}

#[track_caller]
pub fn assert_refuses(sandbox: &Sandbox, line: &str, words: &str) {
    let refusal = sandbox.refusal(line);
    assert!(refusal.contains(words), "{refusal}");
}

/// Has `plain.onnx`, which picks the largest of three features and knows no names.
fn with_plain_model() -> Sandbox {
    let sandbox = Sandbox::new();
    let identity = Array::new(&[3, 3], &[1f32, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]).unwrap();
    let model = |x: &Tensor| x.matmul(&x.graph().parameter("w", &[3, 3], Init::Array(identity.clone()))?);
    let data = Data::from_arrays([("x", noise(0, &[3, 3])), ("label", labels(3, 3))]).unwrap();
    let trainer = Trainer::new(model, Optimizer::sgd(0.0)).save(sandbox.path("plain.onnx"));
    trainer.fit(DataLoader::new(data), Length::Steps(1)).unwrap();
    sandbox
}

#[test]
fn names_meet_a_model_that_has_none() {
    let sandbox = with_plain_model();
    let line = "eval plain.onnx --data t.csv";
    sandbox.write("t.csv", table(["ash", "birch", "cedar"]));
    assert!(assert_quiet(&sandbox, line).contains("100.00%"));

    sandbox.write("t.csv", table(["", "birch", "cedar"]));
    assert_warns(&sandbox, line, r#"names 2 of the model's 3 classes; they are taken as "birch" = 0, "cedar" = 1"#);
    sandbox.write("t.csv", table(["", "1", "2"]));
    assert!(assert_quiet(&sandbox, line).contains("100.00%"));

    sandbox.write("t.csv", table(["Zebra", "ant", "bee"]));
    assert_warns(&sandbox, line, r#""bee" of t.csv comes before "Zebra""#);
    sandbox.write("t.csv", table(["ash", "birch", "cedar"]) + "0,0,0,oak\n");
    assert_refuses(&sandbox, line, "names 4 classes, but the model has 3");
}

#[test]
fn one_logit_stands_for_two_names() {
    let sandbox = Sandbox::new();
    let line = "train --data t.csv --loss bce --steps 1";
    sandbox.write("t.csv", table(["no", "yes", ""]));
    assert_quiet(&sandbox, line);
    sandbox.write("t.csv", table(["", "yes", ""]));
    assert_warns(&sandbox, line, r#""yes" = 0"#);
    sandbox.write("t.csv", table(["no", "yes", "maybe"]));
    assert_refuses(&sandbox, line, "names 3 classes, but the model has 2");
}

#[test]
fn later_tables_take_the_names_that_were_trained_on() {
    let sandbox = Sandbox::new();
    let train = "train --data train.csv --steps 10";
    sandbox.write("train.csv", table(["ash", "birch", "cedar"]));
    assert_quiet(&sandbox, &format!("{train} --save w.safetensors"));
    assert_quiet(&sandbox, &format!("{train} --save m.onnx"));

    for line in [
        "eval mlp --weights w.safetensors --data t.csv",
        "eval m.onnx --data t.csv",
        &format!("{train} --eval-data t.csv"),
    ] {
        sandbox.write("t.csv", table(["", " Birch", "CEDAR"]));
        assert!(assert_quiet(&sandbox, line).contains("100.00%"));
        sandbox.write("t.csv", table(["0", "1", "2"]));
        assert!(assert_warns(&sandbox, line, r#"taken as "ash" = 0"#).contains("100.00%"));
        sandbox.write("t.csv", table(["ash", "birch", "Oak"]));
        assert_refuses(&sandbox, line, r#"it has the label "Oak""#);
    }
}

#[test]
fn numbers_among_names_are_names_in_later_tables_too() {
    let sandbox = Sandbox::new();
    sandbox.write("train.csv", table(["2", "many", "none"]));
    sandbox.write("t.csv", table(["2.0", "", ""]));
    assert!(assert_quiet(&sandbox, "train --data train.csv --eval-data t.csv --steps 10").contains("100.00%"));
}

#[test]
fn names_do_not_follow_numbers_in_silence() {
    let sandbox = Sandbox::new();
    sandbox.write("numbers.csv", table(["0", "1", "2"]));
    sandbox.npz("numbers.npz", &[("x", noise(0, &[9, 3])), ("label", labels(9, 3))]);
    sandbox.write("t.csv", table(["ash", "birch", "cedar"]));

    let words = "the model was trained on numbers";
    assert_refuses(&sandbox, "train --data numbers.csv --eval-data t.csv", words);
    assert_warns(&sandbox, "train --data numbers.npz --eval-data t.csv --save w.safetensors", words);
    assert_warns(&sandbox, "eval mlp --weights w.safetensors --data t.csv", words);
}

#[test]
fn names_that_are_merged_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", table(["a", "A", "b"]));
    assert_warns(&sandbox, "train --data t.csv --eval-data t.csv", r#""A" and "a" in t.csv count as one class"#);
}

#[test]
fn a_column_of_row_numbers_is_named_and_can_be_left_out() {
    let sandbox = Sandbox::new();
    let plain = table(["ash", "birch", "cedar"]);
    let number = |(row, line)| if row == 0 { format!("Id,{line}\n") } else { format!("{row},{line}\n") };
    sandbox.write("ids.csv", String::from_iter(plain.lines().enumerate().map(number)));
    sandbox.write("plain.csv", plain);

    assert_warns(&sandbox, "train --data ids.csv --eval-data ids.csv --save with.safetensors", r#"--ignore "Id""#);
    assert_quiet(&sandbox, "eval mlp --weights with.safetensors --data ids.csv");

    assert_quiet(&sandbox, "train --data ids.csv --eval-data plain.csv --ignore id --save without.safetensors");
    assert_quiet(&sandbox, "train --data plain.csv --save plain.safetensors");
    assert!(sandbox.read("without.safetensors") == sandbox.read("plain.safetensors"));
    assert_quiet(&sandbox, "eval mlp --weights without.safetensors --data ids.csv");
    assert_warns(&sandbox, "train --weights without.safetensors --data ids.csv", r#"does not get the column "Id""#);
}

#[test]
fn an_ignored_column_may_hold_anything() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "name [en],size,label,note\nAda,1,0,\nBo,2,1,NA\n");
    assert_quiet(&sandbox, "train --data t.csv --ignore n*");
    assert_warns(&sandbox, "train --data t.csv --ignore n* --ignore sise", r#""sise" leaves out nothing"#);
    assert_refuses(&sandbox, "train --data t.csv --ignore *", "no column is left");
}
