//! Attention and the other large ops are found in exports, whatever their length. `tests/fixtures/make_transformers.py`
//! records what PyTorch does.

use polyreme::nn::attention;
use polyreme::{Array, DType, Executor, Graph, Layout, Onnx, Result};
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close, noise};

const EXPORTS: [&str; 5] =
    ["llama-sdpa-dynamo", "mistral-eager-legacy", "gpt2-sdpa-legacy", "bert-eager-dynamo", "vit-sdpa-dynamo"];

fn data_of(export: &str) -> &'static str {
    if export.starts_with("vit") { "pictures.npz" } else { "padded.npz" }
}

#[test]
fn exports_train_as_in_pytorch_with_their_ops_recognised() {
    let sandbox = Sandbox::with_fixtures();
    let mut recognised = String::new();
    for export in EXPORTS {
        let job = format!("{export}.onnx --data {} --batch-size 2", data_of(export));
        let losses = sandbox.losses(&format!("train {job} --optimizer sgd --lr 0.1 --steps 3 --no-shuffle"));
        assert_close(&losses, &sandbox.array("transformers-pytorch.npz", export).to_f64s(), 1e-5);
        let plan: Value = sandbox.run(&format!("inspect {job} --json")).parse().unwrap();
        recognised += &format!("{export}: {}\n", plan["large_ops"]);
    }
    insta::assert_snapshot!(recognised);
}

#[test]
fn evaluation_gives_the_loss_and_accuracy_of_whole_logits() {
    let sandbox = Sandbox::with_fixtures();
    let job = "gpt2-sdpa-legacy.onnx --data padded.npz";
    sandbox.run(&format!("train {job} --steps 12 --lr 0.05 --save learnt.safetensors"));
    let line = format!("eval {job} --weights learnt.safetensors");
    let spelled_out = sandbox.command(&line).env("POLYREME_SKIP_PASSES", "recognize").output().unwrap();
    assert_eq!(sandbox.run(&line), String::from_utf8(spelled_out.stdout).unwrap());
}

#[test]
fn memory_is_linear_in_the_length() {
    let sandbox = Sandbox::with_fixtures();
    for model in ["llama-sdpa-dynamo.onnx", "mistral-eager-legacy.onnx", "gpt"] {
        let [short, long] = [4096, 32768].map(|length| {
            let plan: Value =
                sandbox.run(&format!("inspect {model} --batch-size 1 --context {length} --json")).parse().unwrap();
            plan["places"][0]["activation_bytes"].as_f64().unwrap()
        });
        assert!(long < 9.0 * short, "{model}: {short} and {long}");
    }
}

#[test]
fn one_recording_serves_all_lengths_with_the_bits_of_a_fixed_one() -> Result<()> {
    let model = Onnx::load(Sandbox::with_fixtures().path("llama-sdpa-dynamo.onnx"))?;
    let record = |length: polyreme::Dim| {
        let graph = Graph::new();
        let tokens = graph.input("tokens", DType::I64, &["batch".into(), length])?;
        let logits = model.apply(&[("input_ids", &tokens)])?;
        Ok::<_, polyreme::Error>((graph.finish()?, logits))
    };
    let mut executor = Executor::new(&Layout::new())?;
    let (free, free_logits) = record("length".into())?;
    let mut scope = executor.start(&free)?;
    for length in [9, 2, 40, 1, 9] {
        let tokens = Array::new(&[2, length], &Vec::from_iter((0..2 * length as i64).map(|at| at * 37 % 512)))?;
        let (fixed, logits) = record(length.into())?;
        let expected = executor.run(&fixed, &mut scope, &[("tokens", &tokens)], &[&logits])?.values()?.to_vec();
        assert_eq!(executor.run(&free, &mut scope, &[("tokens", &tokens)], &[&free_logits])?.values()?, expected);
    }
    Ok(())
}

#[test]
fn attention_has_a_second_derivative() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F64, &[1.into(), 4.into(), 3.into()])?;
    let slope = attention(&x, &x, &x, true)?.tanh()?.sum_all()?.gradients(&[&x])?.remove(0);
    let penalty = (&slope * &slope)?.sum_all()?;
    let curvature = penalty.gradients(&[&x])?.remove(0);
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new())?;
    let mut scope = executor.start(&program)?;
    let mut at = |shift: f64| -> Result<Vec<Array>> {
        let mut point = noise(3, &[1, 4, 3]).cast(DType::F64)?;
        point.as_mut_slice::<f64>()?[4] += shift;
        Ok(executor.run(&program, &mut scope, &[("x", &point)], &[&penalty, &curvature])?.values()?.to_vec())
    };
    let difference = (at(1e-6)?[0].item()? - at(-1e-6)?[0].item()?) / 2e-6;
    assert_close(&[at(0.0)?[1].to_f64s()[4]], &[difference], 1e-6);
    Ok(())
}
