//! Each mistake gets an error that names its cause, and the right exit code.

use polyreme::nn::{Conv, Linear, SelfAttention};
use polyreme::{Array, DType, Executor, Graph, Layout, Tensor};

use crate::sandbox::{Sandbox, labels, noise};

#[test]
fn wrong_calls() {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "words");
    let calls = [
        "train --batch-size 0",
        "train --steps 0",
        "train --lr -1",
        "train --lr nan",
        "train --momentum 0.9",
        "train --clip-norm 0",
        "train --threads 0",
        "train --batch-size 5000 --drop-last",
        "train --freeze encoder.*",
        "train --freeze *",
        "train --save weights.pt",
        "train --data text.txt --context 0",
        "train --save missing/w.safetensors",
        "train --trace .",
        "train gpt",
    ];
    insta::assert_snapshot!(calls.map(|call| sandbox.refusal(call)).join("\n"));
    for call in
        ["train --epochs 1 --steps 1", "train --places tpu", "eval", "train --data text.txt --metrics ./text.txt"]
    {
        assert_eq!(sandbox.call(call).0, 2, "{call}");
    }
    assert_eq!(sandbox.read("text.txt"), b"words");
}

#[test]
fn wrong_data() {
    let sandbox = Sandbox::new();
    let with = |name: &str, label: Array| sandbox.npz(name, &[("x", noise(0, &[3, 5])), ("label", label)]);
    with("good.npz", labels(3, 2));
    with("unequal.npz", labels(4, 2));
    with("negative.npz", Array::new(&[3], &[0i64, -100, -1]).unwrap());
    with("huge.npz", Array::new(&[3], &[0, 1, i64::MAX]).unwrap());
    with("more.npz", labels(3, 3));
    with("real.npz", Array::new(&[3], &[0.0, 1.5, 1.0]).unwrap());
    with("wide.npz", Array::new(&[3, 2], &[0i64; 6]).unwrap());
    sandbox.npz("none.npz", &[("x", noise(0, &[0, 5])), ("label", labels(0, 2))]);
    sandbox.npz("narrow.npz", &[("x", noise(0, &[3, 4])), ("label", labels(3, 2))]);
    sandbox.write("empty.npz", "");
    sandbox.write("cut.npz", &sandbox.read("good.npz")[..200]);
    sandbox.write("binary.pt", sandbox.read("good.npz"));
    sandbox.write("short.txt", "too short");
    let calls = [
        "missing.npz",
        "empty.npz",
        "cut.npz",
        "unequal.npz",
        "none.npz",
        "negative.npz",
        "huge.npz",
        "real.npz",
        "wide.npz",
        "binary.pt",
        "short.txt",
        ".",
        "good.npz --label y",
        "good.npz --eval-data more.npz",
        "good.npz --eval-data narrow.npz",
        "more.npz --loss bce",
        "good.npz cnn",
    ];
    insta::assert_snapshot!(calls.map(|call| sandbox.refusal(&format!("train --data {call}"))).join("\n"));
}

#[test]
fn doubtful_data_is_warned_of_or_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("words.csv", "a,label\n1,low\n2,high\n");
    assert!(sandbox.refusal("train --data words.csv --loss mse").contains("are words"));
    assert!(sandbox.call("train resnet --steps 1 --batch-size 3").2.starts_with("warning: a batch has one sample"));
    sandbox.write("data.csv", "a,label\n1,0\n2,1\n3,999\n");
    assert!(sandbox.call("train --data data.csv").2.starts_with("warning: the labels go up to 999, but only 3 occur"));
}

#[test]
fn a_run_that_diverges_says_when_saves_nothing_and_keeps_its_trace() {
    let sandbox = Sandbox::new();
    let mut x = noise(0, &[6, 2]);
    x.as_mut_slice::<f32>().unwrap()[9] = f32::NAN;
    sandbox.npz("data.npz", &[("x", x), ("label", labels(6, 2))]);
    sandbox.write("w.safetensors", "earlier");
    let error =
        sandbox.refusal("train --data data.npz --batch-size 2 --no-shuffle --save w.safetensors --trace trace.json");
    assert!(error.contains("the loss is NaN at step 3") && error.ends_with("[exit 1]\n"), "{error}");
    assert!(serde_json::from_slice::<serde_json::Value>(&sandbox.read("trace.json")).is_ok());
    // The only loss is finite here, and the update after it is not.
    let error =
        sandbox.refusal("train --data data.npz --batch-size 2 --no-shuffle --steps 1 --lr 1e300 --save w.safetensors");
    assert!(error.contains("is not finite, so nothing is saved"), "{error}");
    assert_eq!(sandbox.read("w.safetensors"), b"earlier");
}

#[test]
fn wrong_tensors() -> polyreme::Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, &["batch".into(), 784.into()])?;
    let weights = graph.constant(noise(0, &[512, 10]));
    let counts = graph.constant(labels(784, 2));
    let program = graph.finish()?;
    Linear::new("hidden", 4).forward(&x)?;
    let errors = [
        x.matmul(&weights).err(),
        (&x + &counts).err(),
        (&counts * 0.5).err(),
        x.softmax(2).err(),
        x.size(0).err(),
        Linear::new("hidden", 5).forward(&x).err(),
        Linear::new("head", 5).forward(&x.cast(DType::F64)?).err(),
        Conv::new("conv", 5, 3).forward(&x).err(),
        SelfAttention::new("block", 5).forward(&x.unsqueeze(1)?).err(),
        (&x + Graph::new().constant(noise(0, &[]))).err(),
        Tensor::concat(&[], 0).err(),
        Executor::new(&Layout::new())?.run(&program, &mut Default::default(), &[], &[&x.relu()?]).err(),
    ];
    let text = errors.map(|error| error.expect("refused").to_string()).join("\n\n");
    // Each names the line of the call, which is left out of the snapshot.
    let parts = text.split(concat!(file!(), ":")).enumerate();
    let parts: Vec<&str> =
        parts.map(|(at, part)| if at == 0 { part } else { part.trim_start_matches(char::is_numeric) }).collect();
    insta::assert_snapshot!(parts.join("THIS_LINE"));
    Ok(())
}
