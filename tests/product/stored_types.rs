//! Weights that a file has in 16 bits, learning and frozen.

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{
    Array, DType, Data, DataLoader, Executor, Graph, Init, Layout, Length, Result, Tensor, Trainer, Weights,
};
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close, labels, sample};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixtures();
    sandbox.npz("words.npz", &[("x", labels(28, 28)), ("label", labels(28, 4))]);
    sandbox
}

#[test]
fn steps_too_small_for_bf16_add_up_in_a_master_that_yields_to_a_set_weight() -> Result<()> {
    let narrow = |number: f32| Array::new(&[1], &[number])?.cast(DType::Bf16);
    let graph = Graph::new();
    let weight = graph.parameter("w", &[1], Init::Array(narrow(1.0)?))?;
    Optimizer::sgd(1.0 / 1024.0).minimize(&weight.sum_all()?)?;
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new())?;
    let mut scope = executor.start(&program)?;
    for (start, end) in [(1.0, 0.9375), (2.0, 1.9375)] {
        scope.set("w", narrow(start)?);
        for _ in 0..64 {
            executor.run(&program, &mut scope, &[], &[])?;
        }
        assert_eq!(scope.get("w")?, narrow(end)?);
    }
    Ok(())
}

#[test]
fn a_bf16_file_learns_as_an_f16_one_does_on_any_layout() {
    let sandbox = sandbox();
    let train = |job: &str| sandbox.losses(&format!("train {job} --data words.npz --lr 1e-4 --steps 150"));
    let expected = train("float16.onnx");
    assert!(expected[149] < 0.7 * expected[0], "{expected:?}");
    for layout in ["", "--places cpu:0,cpu:1 --clip-norm 100", "--places cpu:0,cpu:1 --stages 2 --micro-batches 2"] {
        assert_close(&train(&format!("bfloat16.onnx {layout}")), &expected, 0.02);
    }
}

#[test]
fn a_checkpoint_of_format_1_without_masters_goes_on() {
    let sandbox = sandbox();
    std::fs::create_dir(sandbox.path("run")).unwrap();
    let name = polyreme_formats::checkpoint::path(&sandbox.path("run"), 3);
    std::fs::copy(sample("checkpoint-1-bf16.safetensors"), name).unwrap();
    let line = "train bfloat16.onnx --data words.npz --train-only head --lr 0.05 --steps 6";
    let resumed = sandbox.losses(&format!("{line} --checkpoint run --resume"));
    assert_close(&resumed, &sandbox.losses(line)[3..], 0.02);
}

#[test]
fn frozen_weights_keep_their_size_and_change_no_bit() -> Result<()> {
    let sandbox = sandbox();
    for (model, flags) in [
        ("float16.onnx", "--freeze up --freeze down"),
        ("float16.onnx", "--train-only head --places cpu:0,cpu:1 --stages 2"),
        ("bfloat16.onnx", "--freeze up --freeze down"),
        ("mlp", "--freeze 3.*"),
    ] {
        let data = if model == "mlp" { "" } else { "--data words.npz" };
        let [packed, plain] = ["parallel", "sequential"].map(|executor| {
            let losses = sandbox
                .losses(&format!("train {model} {data} {flags} --steps 3 --executor {executor} --save w.safetensors"));
            (losses, Weights::load(sandbox.path("w.safetensors")).unwrap())
        });
        assert!(packed == plain, "{model} {flags}");
    }
    let plan: Value = sandbox.run("inspect float16.onnx --train-only head --json").parse().unwrap();
    let frozen = (200 * 21 + 21 * 275 + 19 * 275) as f64;
    assert!(plan["places"][0]["variable_bytes"].as_f64() < Some(3.0 * frozen), "{plan}");
    Ok(())
}

#[test]
fn a_run_with_frozen_weights_resumes_in_every_bit() {
    let sandbox = sandbox();
    let line = "train float16.onnx --data words.npz --eval-data words.npz --freeze up --freeze words --checkpoint run --resume";
    let whole = sandbox.losses(&format!("{} --steps 4", line.replace("run", "other")));
    sandbox.run(&format!("{line} --steps 2"));
    std::fs::remove_file(sandbox.path("metrics.jsonl")).unwrap();
    assert_eq!(sandbox.losses(&format!("{line} --steps 4")), whole[2..]);
}

#[test]
fn a_frozen_weight_that_the_model_writes_itself_is_read_anew() -> Result<()> {
    let model = |x: &Tensor| {
        let teacher = x.graph().parameter("teacher", &[64, 64], Init::Normal(0.1))?;
        let variable = x.graph().variable("teacher", Array::zeros(DType::F32, &[64, 64])?)?;
        variable.store(&(&teacher * 0.5)?)?;
        Linear::new("head", 10).forward(&x.flatten(1)?.cast(DType::F32)?.matmul(&teacher)?)
    };
    let train = |layout: Layout| {
        let trainer = Trainer::new(model, Optimizer::sgd(0.1)).freeze("teacher").layout(layout);
        trainer.fit(DataLoader::new(Data::digits()), Length::Steps(3)).map(|report| report.evaluation)
    };
    assert_eq!(train(Layout::new())?, train(Layout::new().sequential(true))?);
    Ok(())
}

#[test]
fn joining_batch_norm_with_its_neighbours_changes_no_bit_of_bf16() {
    let sandbox = Sandbox::new();
    let trained = ["", "fuse"].map(|skipped| {
        let mut command =
            sandbox.command("train resnet --steps 3 --batch-size 8 --precision bf16 --save w.safetensors");
        assert!(command.env("POLYREME_SKIP_PASSES", skipped).output().unwrap().status.success());
        sandbox.read("w.safetensors")
    });
    assert!(trained[0] == trained[1]);
}

#[test]
fn simulated_threads_change_no_bit_and_give_a_table() {
    let sandbox = Sandbox::new();
    let line = "train cnn --steps 3 --threads 1 --save";
    sandbox.run(&format!("{line} plain.safetensors"));
    let mut command = sandbox.command(&format!("{line} simulated.safetensors"));
    let table = String::from_utf8(command.env("POLYREME_SIMULATE_THREADS", "64").output().unwrap().stderr).unwrap();
    assert!(table.contains("64 threads") && table.contains("\nconv_weight_grad "), "{table}");
    assert!(sandbox.read("plain.safetensors") == sandbox.read("simulated.safetensors"));
}
