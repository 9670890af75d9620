//! Recomputation and budgets: less memory, the same bits, and a refusal where nothing helps.

use serde_json::Value;

use crate::sandbox::Sandbox;
use crate::started::{GPT, RESNET, sandbox, saved};

fn first_place(sandbox: &Sandbox, job: &str, field: &str) -> u64 {
    let plan: Value = sandbox.run(&format!("inspect {job} --json")).parse().unwrap();
    plan["places"][0][field].as_u64().unwrap()
}

#[test]
fn recomputation_and_early_updates_change_no_bit() {
    let sandbox = sandbox();
    let exported = "train mistral-eager-legacy.onnx --data padded.npz --batch-size 4";
    let looped = "train stack-legacy.onnx --data stack.npz --optimizer sgd --momentum 0.9";
    for job in [GPT, RESNET, exported, looped, "train dropout.onnx --data rows.npz"] {
        sandbox.npz("rows.npz", &[("x", crate::sandbox::noise(1, &[9, 4])), ("label", crate::sandbox::labels(9, 2))]);
        let weights = |flags: &str| saved(&sandbox, &format!("$P {job} --steps 3 {flags}"));
        assert!(weights("--recompute") == weights("--executor sequential"), "{job}");
        assert!(weights("--shards 2 --recompute --places cpu:0,cpu:1") == weights("--shards 2"), "{job}");
    }
}

#[test]
fn a_place_recomputes_as_little_as_fits() {
    let sandbox = sandbox();
    let job = "gpt --batch-size 16 --context 256";
    let field = |flags: &str, field: &str| first_place(&sandbox, &format!("{job} {flags}"), field);
    let most = field("", "memory_bytes");
    let least = field("--recompute", "memory_bytes");
    assert!(2 * least < most, "{least} and {most}");
    let mut launches = Vec::new();
    for quarters in 0..=4 {
        let budget = (least + (most - least) * quarters / 4).next_multiple_of(1_000_000);
        let flag = format!("--memory {}MB", budget / 1_000_000);
        assert!(field(&flag, "memory_bytes") <= budget);
        launches.push(field(&flag, "launches"));
    }
    assert!(launches.is_sorted_by(|tight, loose| tight >= loose) && launches[1] > launches[3], "{launches:?}");
    assert_eq!(launches[4], field("", "launches"));
}

#[test]
fn gradients_are_freed_at_once_unless_clipping_needs_them() -> polyreme::Result<()> {
    use polyreme::nn::Linear;
    use polyreme::optim::Optimizer;
    let model =
        |x: &polyreme::Tensor| (0..8).try_fold(x.clone(), |x, layer| Linear::new(layer.to_string(), 500).forward(&x));
    let data = [("x", crate::sandbox::noise(0, &[2, 500])), ("label", crate::sandbox::labels(2, 2))];
    let loader = polyreme::DataLoader::new(polyreme::Data::from_arrays(data)?);
    let memory = |optimizer| {
        Ok::<usize, polyreme::Error>(polyreme::Trainer::new(model, optimizer).plan(&loader)?.peak_bytes().sum())
    };
    let saved = memory(Optimizer::adam(0.1).clip_norm(1.0))? - memory(Optimizer::adam(0.1))?;
    assert!(saved > 6 * 500 * 500 * 4, "{saved}");
    Ok(())
}

#[test]
fn a_job_that_cannot_fit_is_refused_with_its_need() {
    let sandbox = sandbox();
    sandbox.write("long.txt", "abcdefg ".repeat(400_000));
    let jobs = [
        "train gpt --data long.txt --context 4096 --batch-size 8 --memory 100MB",
        "train gpt --data long.txt --batch-size 2 --memory 24MB",
        "train gpt --data long.txt --memory 12",
    ];
    // The need depends on the processor's kernels.
    let without_figures = |text: String| text.replace(|digit: char| digit.is_ascii_digit(), "#").replace(". MB", " MB");
    insta::assert_snapshot!(jobs.map(|job| without_figures(sandbox.refusal(job))).concat());
    if cfg!(target_os = "linux") {
        sandbox.write("long.txt", "abcdefg ".repeat(4_000_000));
        let refusal =
            sandbox.refusal("train gpt --data long.txt --context 200000 --batch-size 150 --places cpu:0,cpu:1");
        assert!(refusal.contains("does not fit in memory") && refusal.contains("2 places share"), "{refusal}");
    }
}

#[test]
fn a_gpu_is_inspected_without_a_driver() {
    let output =
        sandbox().command("inspect gpt --places cuda:7 --json").env_remove("LD_LIBRARY_PATH").output().unwrap();
    let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
    for field in ["memory_bytes", "launches", "traffic_bytes"] {
        assert!(plan["places"][0][field].as_u64() > Some(100), "{plan}");
    }
}
