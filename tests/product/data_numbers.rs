//! Numbers reach the model with the size and the digits that they have in the file, or the user is told.

use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Data, DataLoader, Init, Length, Loss, Tensor, Trainer};

use crate::data_classes::{assert_quiet, assert_refuses, assert_warns, warned};
use crate::sandbox::{Sandbox, labels, noise};

const ROWS: usize = 16;

/// Has the same images in a file for each type, and in the folder `idx`. In `fractions.npz` they are divided by 255.
fn with_pixels() -> Sandbox {
    let sandbox = Sandbox::new();
    let pixels = Vec::from_iter(noise(0, &[ROWS, 4]).iter_f64().map(|number| (127.0 * (number + 1.0)).round()));
    let write = |name: &str, dtype, numbers: &[f64]| {
        let x = Array::from_f64s(dtype, &[ROWS, 4], numbers).unwrap();
        sandbox.npz(&format!("{name}.npz"), &[("x", x), ("label", labels(ROWS, 2))]);
    };
    for dtype in [DType::U8, DType::I64, DType::F32] {
        write(&dtype.to_string(), dtype, &pixels);
    }
    write("fractions", DType::F32, &Vec::from_iter(pixels.iter().map(|pixel| pixel / 255.0)));
    write("standard", DType::F32, &Vec::from_iter(pixels.iter().map(|pixel| (pixel - 127.0) / 50.0)));

    std::fs::create_dir(sandbox.path("idx")).unwrap();
    let images =
        [0, 0, 8, 2, 0, 0, 0, ROWS as u8, 0, 0, 0, 4].into_iter().chain(pixels.iter().map(|&pixel| pixel as u8));
    let classes = [0, 0, 8, 1, 0, 0, 0, ROWS as u8].into_iter().chain((0..ROWS as u8).map(|row| row % 2));
    sandbox.write("idx/train-images-idx2-ubyte", Vec::from_iter(images));
    sandbox.write("idx/train-labels-idx1-ubyte", Vec::from_iter(classes));
    sandbox
}

#[test]
fn the_same_pixels_give_the_same_loss_in_any_type() {
    let sandbox = with_pixels();
    let raw = ["u8.npz", "i64.npz", "f32.npz", "idx"];
    for trained in raw {
        let report =
            assert_quiet(&sandbox, &format!("train --data {trained} --eval-data {trained} --save w.safetensors"));
        let expected = report.lines().last().unwrap();
        for other in raw {
            let during = assert_quiet(&sandbox, &format!("train --data {trained} --eval-data {other}"));
            let later = assert_quiet(&sandbox, &format!("eval mlp --weights w.safetensors --data {other}"));
            assert_eq!([during.lines().last().unwrap(), later.trim()], [expected; 2], "{trained}, then {other}");
        }
    }
}

#[test]
fn pixels_that_are_divided_already_stay_as_they_are() {
    let sandbox = with_pixels();
    for trained in ["u8.npz", "fractions.npz"] {
        sandbox.run(&format!("train --data {trained} --save w.safetensors"));
        let eval = |data| assert_quiet(&sandbox, &format!("eval mlp --weights w.safetensors --data {data}"));
        assert_eq!(eval("fractions.npz"), eval("u8.npz"));
    }
}

#[test]
fn a_saved_model_remembers_its_scale() {
    let sandbox = with_pixels();
    for trained in ["idx", "f32.npz"] {
        sandbox.run(&format!("train --data {trained} --save m.onnx"));
        let eval = |data| assert_quiet(&sandbox, &format!("eval m.onnx --data {data}"));
        assert_eq!([eval("u8.npz"), eval("i64.npz"), eval("f32.npz")], [(); 3].map(|()| eval("idx")));
    }

    // This export divides by itself.
    sandbox.run("train --data u8.npz --save w.safetensors");
    let report = sandbox.run("train --weights w.safetensors --data f32.npz --eval-data u8.npz --save m.onnx");
    assert_eq!(sandbox.run("eval m.onnx --data f32.npz").trim(), report.lines().last().unwrap());
}

#[test]
fn scales_that_cannot_be_matched_are_named() {
    let sandbox = with_pixels();
    for (trained, other) in [("u8", "standard"), ("standard", "u8"), ("fractions", "i64"), ("i64", "fractions")] {
        assert_warns(
            &sandbox,
            &format!("train --data {trained}.npz --eval-data {other}.npz"),
            "scale both files alike",
        );
    }
}

#[test]
fn rounding_is_named_where_it_loses_what_tells_samples_apart() {
    let sandbox = Sandbox::new();
    let write = |dtype, number: fn(f64) -> f64| {
        let numbers = Vec::from_iter((0..ROWS).map(|row| number(row as f64)));
        let array = Array::from_f64s(dtype, &[ROWS, 1], &numbers).unwrap();
        sandbox.npz("x.npz", &[("x", array.clone()), ("label", labels(ROWS, 2))]);
        sandbox.npz("label.npz", &[("x", noise(0, &[ROWS, 1])), ("label", array)]);
        sandbox.write(
            "x.csv",
            String::from_iter(["time,label\n".into()].into_iter().chain(numbers.iter().map(|x| format!("{x},0\n")))),
        );
    };
    let lines = ["train --data x.npz", "train --data label.npz --loss mse", "train --data x.csv --loss mse"];

    write(DType::I64, |row| 16_777_216.0 + row);
    for line in lines {
        assert_warns(&sandbox, line, "16777216 and 16777217 become the same number");
    }
    write(DType::F64, |row| 52.5 + row * 1e-7);
    for line in lines {
        assert_warns(&sandbox, line, "is rounded to f32, in which numbers from 52.5 to");
    }
    for honest in [|row| row / 7.0, |row| 331_002_651.0 + 1e6 * row] {
        write(DType::F64, honest);
        for line in lines {
            assert_quiet(&sandbox, line);
        }
    }
    write(DType::F64, |row| row * 1e300);
    assert_refuses(&sandbox, lines[0], "too large for f32");

    let huge = Array::new(&[2], &[1i64 << 60, (1 << 60) + 1]).unwrap();
    sandbox.npz("x.npz", &[("x", huge), ("label", labels(2, 2))]);
    assert_warns(&sandbox, "train --data x.npz --lr 0", "1152921504606846977 become the same");
}

#[test]
fn a_table_reaches_a_model_of_wider_inputs_unrounded() -> polyreme::Result<()> {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "time,label\n16777217,1\n16777219,3\n");
    for dtype in [DType::F64, DType::I64] {
        let model =
            |x: &Tensor| (x - 16_777_216)?.cast(DType::F32)? * x.graph().parameter("w", &[], Init::Constant(1.0))?;
        let data = Data::from_arrays([("x", Array::zeros(dtype, &[2, 1])?), ("label", noise(0, &[2, 1]))])?;
        let trainer = Trainer::new(model, Optimizer::sgd(0.0)).loss(Loss::Mse).save(sandbox.path("m.onnx"));
        trainer.fit(DataLoader::new(data), Length::Steps(1))?;

        assert!(assert_quiet(&sandbox, "eval m.onnx --data t.csv --loss mse").contains("loss 0.0000"));
        let metrics = sandbox.metrics("train m.onnx --data t.csv --eval-data t.csv --loss mse --lr 0");
        assert_eq!([&metrics[0]["loss"], &metrics[1]["eval_loss"]], [0.0; 2]);
    }

    sandbox.write("t.csv", "time,label\n1.5,1\n");
    assert_refuses(&sandbox, "eval m.onnx --data t.csv --loss mse", "1.5 is no i64");
    Ok(())
}

/// Writes `d.npz` with these arrays of `f32`, and `odd` in another of NumPy's types of eight bytes.
fn write_with_odd_array(sandbox: &Sandbox, plain: &[&str], odd: &str, rows: usize, dtype: &str) {
    let mut arrays = Vec::from_iter(plain.iter().map(|&name| (name, labels(4, 2).cast(DType::F32).unwrap())));
    arrays.push((odd, Array::new(&[rows], &vec![-1i64; rows]).unwrap()));
    sandbox.npz("d.npz", &arrays);

    let mut bytes = sandbox.read("d.npz");
    let at = bytes.windows(5).position(|window| window == b"'<i8'").unwrap();
    bytes[at..at + 5].copy_from_slice(dtype.as_bytes());
    sandbox.write("d.npz", bytes);
}

#[test]
fn no_array_that_could_be_an_input_is_dropped_in_silence() {
    let sandbox = Sandbox::new();
    let line = "train --data d.npz";
    for (dtype, content) in [("'|O' ", "Python objects"), ("'<U2'", "text"), ("'<u8'", "integers of 2^63 or more")] {
        for (plain, odd) in [(&["other", "label"][..], "x"), (&["label"], "images"), (&["x"], "label")] {
            // Labels may be the names of classes.
            if (odd, content) == ("label", "text") {
                continue;
            }
            write_with_odd_array(&sandbox, plain, odd, 4, dtype);
            assert_refuses(&sandbox, line, &format!("cannot read {odd:?} in d.npz: it holds {content}"));
        }

        write_with_odd_array(&sandbox, &["x", "label"], "extra", 4, dtype);
        assert_warns(&sandbox, line, &format!("\"extra\" in d.npz holds {content}"));
        assert_quiet(&sandbox, "train --data d.npz --ignore extra");
        write_with_odd_array(&sandbox, &["x", "label"], "classes", 2, dtype);
        assert_quiet(&sandbox, line);
    }

    write_with_odd_array(&sandbox, &["x", "label"], "mask", 4, "'<i8'");
    assert!(warned(&sandbox, line).1[0].contains(r#"takes only "x" of d.npz, and not ["mask"]"#));
}

#[test]
fn samples_without_numbers_are_refused() -> polyreme::Result<()> {
    let sandbox = Sandbox::new();
    let endless = Array::zeros(DType::U8, &[1_000_000_000_000, 0])?;
    sandbox.npz("endless.npz", &[("x", endless.clone()), ("label", endless)]);
    assert_refuses(&sandbox, "train --data endless.npz", "rows hold no numbers");
    sandbox.npz("blank.npz", &[("x", Array::zeros(DType::F32, &[4, 0])?), ("label", labels(4, 2))]);
    assert_refuses(&sandbox, "train --data blank.npz", "holds no numbers");
    Ok(())
}
