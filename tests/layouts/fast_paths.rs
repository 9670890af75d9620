//! What a step costs on a GPU, and what happens when one of its fast paths is wrong. It runs over the stand-in.

use std::path::Path;

use polyreme::Array;
use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close, labels, noise};
use crate::started::{Started, sandbox};

const MLP: &str = "train mlp --data images.npz --batch-size 10 --optimizer sgd --lr 0.1 --steps 4";

/// Makes the kernels on GPU 1 wrong that read packs.
const FAULTY: &str = "XDG_CACHE_HOME=$PWD/cache STANDIN_FAULTY='PACKED = true'";

fn plan(sandbox: &Sandbox, job: &str) -> Value {
    let text = sandbox.run(&format!("inspect {job} --places cuda:0 --json"));
    text.parse::<Value>().unwrap()["places"][0].take()
}

fn tokens(sandbox: &Sandbox, shape: [usize; 2], vocabulary: usize) {
    let text = |shift: usize| {
        let tokens = (0..shape[0] * shape[1]).map(|at| (vocabulary - 1 - (at * 97 + shift) % vocabulary) as i64);
        Array::new(&shape, &Vec::from_iter(tokens)).unwrap()
    };
    sandbox.npz("tokens.npz", &[("x", text(0)), ("label", text(1))]);
}

/// The built-in models at sizes where activations outweigh weights. Each budget is some 5% above what it takes.
#[test]
fn steps_stay_within_their_budgets() {
    let sandbox = Sandbox::new();
    tokens(&sandbox, [16, 1024], 5003);
    sandbox.npz("images.npz", &[("x", noise(1, &[64, 3, 64, 64])), ("label", labels(64, 10))]);
    for (job, traffic, memory) in
        [("gpt --data tokens.npz --batch-size 16", 3350, 515), ("resnet --data images.npz --batch-size 64", 850, 118)]
    {
        let place = plan(&sandbox, &format!("{job} --precision bf16"));
        let megabytes = ["traffic_bytes", "memory_bytes"].map(|key| place[key].as_u64().unwrap() / 1_000_000);
        assert!(megabytes[0] <= traffic && megabytes[1] <= memory, "{job} takes {megabytes:?} MB");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn inspect_counts_the_launches_and_bytes_that_a_step_has() {
    let sandbox = sandbox();
    tokens(&sandbox, [8, 24], 601);
    for job in ["gpt --data tokens.npz --batch-size 4", "resnet --data images.npz --batch-size 10"] {
        let job = format!("{job} --precision bf16");
        let launches = |steps: usize| {
            sandbox.write("traffic", "");
            let line = format!("env STANDIN_TRAFFIC=traffic $P train {job} --places cuda:0 --steps {steps}");
            Started::new(&sandbox, &line).succeed();
            let text = String::from_utf8(sandbox.read("traffic")).unwrap();
            Vec::from_iter(text.lines().map(|line| line.parse::<u64>().unwrap()))
        };
        // The first start has the proofs.
        launches(1);
        let first = launches(1).len();
        let step = launches(2).split_off(first);

        let place = plan(&sandbox, &job);
        assert_eq!(place["launches"], step.len(), "{job}");
        // A norm reads again the sum that it has just written, which the plan takes to be in the cache.
        let ratio = place["traffic_bytes"].as_f64().unwrap() / step.iter().sum::<u64>() as f64;
        assert!((0.99..1.01).contains(&ratio), "{job}: the plan has {ratio} times the bytes");
    }
}

/// One in which no verdict is kept yet. It shares the compiled kernels.
fn without_verdicts() -> Sandbox {
    let sandbox = sandbox();
    let kernels = Path::new(&std::env::var_os("XDG_CACHE_HOME").unwrap()).join("polyreme/kernels");
    std::fs::create_dir_all(&kernels).unwrap();
    std::fs::create_dir_all(sandbox.path("cache/polyreme")).unwrap();
    std::os::unix::fs::symlink(kernels, sandbox.path("cache/polyreme/kernels")).unwrap();
    sandbox
}

#[test]
#[ignore = "needs the stand-in"]
fn a_wrong_kernel_is_caught_and_replaced_and_stays_so() {
    let sandbox = without_verdicts();
    let expected = sandbox.losses(MLP);
    let run = |environment: &str| {
        let (code, log) =
            Started::new(&sandbox, &format!("env {environment} $P {MLP} --places cuda:1 --metrics losses.jsonl")).end();
        assert_eq!(code, Some(0), "{log}");
        assert_close(&sandbox.losses_in("losses.jsonl"), &expected, 2e-5);
        log
    };
    let warning = "cuda:1 (stand-in) has failed its check of 16-byte accesses";
    assert_eq!(run(FAULTY).matches(warning).count(), 1);

    // The verdict outlives the fault, until the file that the warning names is deleted.
    let log = run("XDG_CACHE_HOME=$PWD/cache");
    assert_eq!(log.matches(warning).count(), 1);
    std::fs::remove_file(log.split("delete ").nth(1).unwrap().lines().next().unwrap()).unwrap();
    assert!(!run("XDG_CACHE_HOME=$PWD/cache").contains("warning"));
}

#[test]
#[ignore = "needs the stand-in"]
fn all_gpus_give_up_a_path_that_fails_on_one() {
    let sandbox = without_verdicts();
    // Layer norm sums in another order when it reads packs, so the bits show which way each GPU has gone.
    tokens(&sandbox, [8, 32], 11);
    let job = "train gpt --data tokens.npz --batch-size 4 --shards 2 --steps 2 --save model.safetensors";
    let saved = |line: String| {
        Started::new(&sandbox, &line).succeed();
        sandbox.read("model.safetensors")
    };
    let fast = saved(format!("$P {job} --places cuda:0"));
    let plain = saved(format!("env {FAULTY} $P {job} --places cuda:1"));
    assert!(plain != fast);
    assert!(saved(format!("env {FAULTY} $P {job} --places cuda:0,cuda:1")) == plain);
    if cfg!(feature = "mpi") {
        assert!(saved(format!("env {FAULTY} $MPIRUN -np 2 $P {job} --places cuda")) == plain);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn doctor_confirms_a_sound_card_and_names_a_faulty_one() {
    let sandbox = without_verdicts();
    let (code, log) = Started::new(&sandbox, "env STANDIN_GPUS=1 $P doctor --check-gpus").end();
    assert!(code == Some(0) && log.contains("34 layers and their gradients agree with the CPU"), "{log}");

    let line = "env STANDIN_GPUS=2 XDG_CACHE_HOME=$PWD/cache STANDIN_FAULTY=polyreme_softmax $P doctor --check-gpus";
    let (code, log) = Started::new(&sandbox, line).end();
    assert!(code != Some(0) && log.contains("(stand-in) has failed:\n  softmax in f32"), "{log}");
    assert_eq!(log.matches("agree with the CPU").count(), 1, "{log}");
}
