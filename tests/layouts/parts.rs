//! Checkpoints that each rank writes a part of.

use polyreme::Weights;

use crate::checkpoints::files;
use crate::sandbox::{Sandbox, assert_close, labels, noise, sample};
use crate::started::{GPT, Started, sandbox, saved};

/// The folder of a step's parts.
fn parts(sandbox: &Sandbox, step: u64) -> String {
    let is_it = |name: &String| name.starts_with(&format!("step-{step}.parts-"));
    format!("run/{}", files(sandbox, "run").into_iter().find(is_it).unwrap())
}

#[test]
fn each_rank_writes_its_slices_and_any_layout_goes_on_with_the_same_bits() {
    let sandbox = sandbox();
    let line = format!("$P {GPT} --shards 4");
    let expected = saved(&sandbox, &format!("{line} --steps 5"));
    let line = format!("{line} --checkpoint run --resume --checkpoint-every 1 --checkpoint-keep 2");

    let third = saved(&sandbox, &format!("$MPIRUN -np 3 {line} --steps 3 --shard-weights"));
    assert_eq!(files(&sandbox, "run").len(), 4, "two steps, each with its parts");
    let own = sandbox.read("run/step-3.safetensors").len() as f64;
    for rank in [1, 2] {
        let other = sandbox.read(&format!("{}/rank-{rank}.safetensors", parts(&sandbox, 3))).len() as f64;
        assert!((0.8..1.25).contains(&(other / own)));
    }
    sandbox.write("third.safetensors", third);
    let [kept, third] = ["run/step-3.safetensors", "third.safetensors"].map(|name| Weights::load(sandbox.path(name)));
    assert!(kept.unwrap() == third.unwrap());

    saved(&sandbox, &format!("$MPIRUN -np 4 {line} --steps 4 --stages 2 --shard-weights"));
    assert!(saved(&sandbox, &format!("{line} --steps 5")) == expected);
}

#[test]
fn split_products_go_on_from_other_splits() {
    let sandbox = sandbox();
    let line = format!("$P {GPT} --metrics metrics.jsonl");
    Started::new(&sandbox, &format!("{line} --steps 5")).succeed();
    let expected = sandbox.losses_in("metrics.jsonl");
    for (ranks, layout, steps) in
        [(4, "--tensor-parallel 2 --shard-weights", 2), (3, "--tensor-parallel 3", 4), (1, "", 5)]
    {
        let line = format!("$MPIRUN -np {ranks} {line} {layout} --steps {steps} --checkpoint run --resume");
        Started::new(&sandbox, &line).succeed();
    }
    assert_close(&sandbox.losses_in("metrics.jsonl"), &expected, 1e-4);
}

#[test]
fn a_part_that_is_damaged_or_missing_sets_its_checkpoint_aside() {
    let sandbox = sandbox();
    let line =
        format!("$MPIRUN -np 2 $P {GPT} --shard-weights --checkpoint run --checkpoint-every 1 --resume --steps 3");
    let expected = saved(&sandbox, &line);

    std::fs::remove_dir_all(sandbox.path(&parts(&sandbox, 3))).unwrap();
    let part = format!("{}/rank-1.safetensors", parts(&sandbox, 2));
    let mut bytes = sandbox.read(&part);
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    sandbox.write(&part, bytes);
    for step in [2, 3] {
        assert!(
            sandbox
                .refusal(&format!("eval gpt --data text.npz --weights run/step-{step}.safetensors"))
                .contains("rank-1")
        );
    }
    std::fs::create_dir(sandbox.path("run/step-9.parts-killed")).unwrap();

    assert!(saved(&sandbox, &line) == expected);
    let names = files(&sandbox, "run");
    assert_eq!(names.iter().filter(|name| name.ends_with(".damaged")).count(), 2);
    assert!(names.iter().all(|name| !name.starts_with("step-9")));
}

#[test]
fn a_folder_that_only_some_ranks_see_will_do() {
    let sandbox = sandbox();
    let line = format!("{} --shards 3", GPT.replace("text.npz", sandbox.path("text.npz").to_str().unwrap()));
    let expected = saved(&sandbox, &format!("$P {line} --steps 4"));

    // Rank 1 has another folder of that name.
    std::fs::create_dir_all(sandbox.path("elsewhere/run")).unwrap();
    for steps in [2, 4] {
        let train = format!("$P {line} --shard-weights --steps {steps} --checkpoint run --resume --save w.safetensors");
        let line = format!("$MPIRUN -np 3 sh -c '[ $OMPI_COMM_WORLD_RANK = 1 ] && cd elsewhere; exec {train}'");
        Started::new(&sandbox, &line).succeed();
    }
    assert!(sandbox.read("w.safetensors") == expected);
    assert_eq!(files(&sandbox, &parts(&sandbox, 4)), ["rank-2.safetensors"]);
    assert_eq!(files(&sandbox, "elsewhere/run"), [""; 0]);
}

#[test]
fn every_kind_of_file_is_saved_from_slices_as_from_whole_weights() {
    let sandbox = Sandbox::with_language_models();
    sandbox.npz("wide.npz", &[("x", noise(1, &[4, 200])), ("label", labels(4, 2))]);
    sandbox.run("train --data wide.npz --steps 1 --save wide.onnx");
    let cases = [
        ("mlp --data wide.npz", "w.onnx", "w.onnx"),
        ("wide.onnx --data wide.npz --lora 2", "w.onnx", "w.onnx"),
        ("llama --data rows.jsonl --lora 2 --merge", "merged", "merged/model.safetensors"),
        ("llama --data rows.jsonl --lora 8", "adapter", "adapter/adapter_model.safetensors"),
    ];
    for (model, path, file) in cases {
        let line = format!("train {model} --shards 2 --steps 2 --save {path}");
        sandbox.run(&line);
        let expected = sandbox.read(file);
        std::fs::remove_file(sandbox.path(file)).unwrap();
        Started::new(&sandbox, &format!("$MPIRUN -np 2 $P {line} --shard-weights")).succeed();
        assert!(sandbox.read(file) == expected, "{model}");
    }
}

/// The sample is of this command with `--steps 2 --tensor-parallel 2 --shard-weights` on four ranks. Change neither.
#[test]
fn a_checkpoint_of_format_2_goes_on() {
    let sandbox = Sandbox::with_language_models();
    let line = "train llama --data rows.jsonl --batch-size 2 --optimizer sgd --lr 0.1 --steps 4";
    for entry in sample("checkpoint-2").read_dir().unwrap().flatten().filter(|entry| entry.path().is_dir()) {
        sandbox.copy_folder(&entry.path(), &format!("run/{}", entry.file_name().display()));
    }
    std::fs::copy(sample("checkpoint-2/step-2.safetensors"), sandbox.path("run/step-2.safetensors")).unwrap();
    let resumed = sandbox.losses(&format!("{line} --checkpoint run --resume"));
    assert_close(&resumed, &sandbox.losses(line)[2..], 1e-5);
}
