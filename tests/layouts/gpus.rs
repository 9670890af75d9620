//! The CUDA back end, over the stand-in that `tests/standin/env` puts in place of NVIDIA's libraries.

use serde_json::Value;

use crate::sandbox::{Sandbox, assert_close};
use crate::started::{GPT, RESNET, Started, sandbox, saved};

const MLP: &str = "train mlp --data images.npz --batch-size 10 --optimizer sgd --lr 0.1";

/// The loss of each step of a shell command, unless it fails.
fn losses(sandbox: &Sandbox, line: &str) -> Result<Vec<f64>, String> {
    let (code, log) = Started::new(sandbox, &format!("{line} --metrics metrics.jsonl")).end();
    let records = std::fs::read_to_string(sandbox.path("metrics.jsonl")).unwrap_or_default();
    (code == Some(0))
        .then(|| records.lines().filter_map(|line| line.parse::<Value>().unwrap()["loss"].as_f64()).collect())
        .ok_or(log)
}

#[test]
#[ignore = "needs the stand-in"]
fn gpus_train_as_the_cpu_does() {
    let sandbox = sandbox();
    for model in [
        "resnet --data images.npz",
        "cnn --data images.npz --eval-data images.npz",
        "gpt --data text.npz --clip-norm 0.5",
        "stack-dynamo.onnx --data stack.npz",
    ] {
        let line = format!("$P train {model} --batch-size 10 --optimizer sgd --lr 0.02 --momentum 0.9 --steps 6");
        let expected = losses(&sandbox, &line).unwrap();
        let ranks = cfg!(feature = "mpi").then(|| format!("$MPIRUN -np 2 {line} --places cuda"));
        for line in ["cuda:1", "cuda:0,cuda:1", "cpu:0,cuda:0"]
            .map(|places| format!("{line} --places {places}"))
            .into_iter()
            .chain(ranks)
        {
            assert_close(&losses(&sandbox, &line).unwrap(), &expected, 2e-5);
        }
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn shards_give_the_same_bits_on_any_gpus_and_across_a_stop() {
    for model in [RESNET, GPT] {
        let sandbox = sandbox();
        let line = format!("$P {model} --shards 3");
        let expected = saved(&sandbox, &format!("{line} --steps 4 --places cuda:0"));
        Started::new(&sandbox, &format!("{line} --steps 2 --places cuda:0,cuda:1,cuda:2 --checkpoint run")).succeed();
        let last = if cfg!(feature = "mpi") {
            format!("$MPIRUN -np 2 {line} --places cuda")
        } else {
            format!("{line} --places cuda:0,cuda:1")
        };
        assert!(saved(&sandbox, &format!("{last} --steps 4 --checkpoint run --resume")) == expected);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_steady_step_is_one_graph_launch_and_allocates_nothing() {
    let sandbox = sandbox();
    let counts = |places: &str, steps: usize| {
        sandbox.write("counts", "");
        Started::new(
            &sandbox,
            &format!("env STANDIN_COUNTS=counts $P {GPT} --drop-last --places {places} --steps {steps}"),
        )
        .succeed();
        let lines = String::from_utf8(sandbox.read("counts")).unwrap();
        ["graph", "kernel", "allocation"].map(|what| lines.matches(what).count())
    };
    // A first start has the proofs of the fast paths.
    counts("cuda:0", 1);
    counts("cuda:0,cuda:1", 1);
    let [graphs, kernels, allocations] = counts("cuda:0", 3);
    assert_eq!((graphs, counts("cuda:0", 5)), (2, [4, kernels, allocations]));
    assert_eq!(
        counts("cuda:0,cuda:1", 3)[1..],
        counts("cuda:0,cuda:1", 5)[1..],
        "between collectives, all is replayed"
    );
}

/// The stand-in ignores one kind of wait at a time, as if the back end had left it out.
#[test]
#[ignore = "needs the stand-in"]
fn each_event_is_needed() {
    let sandbox = sandbox();
    let line = format!("$P {MLP} --steps 8 --places cuda:0,cuda:1");
    let expected = losses(&sandbox, &format!("env STANDIN_SEED=2 {line}"));
    assert!(expected.is_ok() && losses(&sandbox, &line) == expected);
    for (wait, streams) in
        [("kernels for uploads", "10"), ("collectives for kernels", "02"), ("kernels for collectives", "20")]
    {
        // A missing wait is a race, which one run may happen to win.
        let run = |seed| {
            losses(&sandbox, &format!("env STANDIN_SEED={seed} STANDIN_IGNORE_WAIT={streams} {line} --timeout 2"))
        };
        assert!((1..=12).any(|seed| run(seed) != expected), "{wait}");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn rounded_products_stay_close_and_only_happen_on_request() {
    let sandbox = sandbox();
    let run = |flags: &str| losses(&sandbox, &format!("$P {MLP} --steps 4 {flags}")).unwrap();
    let exact = run("--places cuda:0");
    let narrow = run("--precision bf16");
    for (flags, like) in [("--places cuda:0 --precision tf32", &exact), ("--places cuda:0 --precision bf16", &narrow)] {
        assert!(run(flags) != exact && narrow != run(""));
        assert_close(&run(flags), like, 2e-3);
    }
    assert_close(&narrow, &exact, 2e-2);
    sandbox.run("verify resnet --batch-size 16 --steps 2 --places cuda:0 --precision bf16");
}

#[test]
#[ignore = "needs the stand-in"]
fn each_stream_has_a_track_on_the_hosts_clock() {
    let sandbox = sandbox();
    sandbox.run(&format!("{MLP} --steps 4 --drop-last --places cuda:0,cuda:1 --trace trace.json"));
    let trace: Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let slices = |track: &str, category: &str| -> Vec<[f64; 2]> {
        let id = &events.iter().find(|event| event["args"]["name"] == track).expect(track)["tid"];
        let own = events.iter().filter(|event| event["tid"] == *id && event["cat"] == category);
        own.map(|event| ["ts", "dur"].map(|key| event[key].as_f64().unwrap()))
            .map(|[start, length]| [start, start + length])
            .collect()
    };
    let steps = slices("cuda:0 compute 0", "step");
    let kernels = slices("cuda:0 GPU compute", "kernel");
    let within: Vec<usize> = steps
        .iter()
        .map(|step| kernels.iter().filter(|kernel| step[0] <= kernel[0] && kernel[1] <= step[1]).count())
        .collect();
    assert!(
        within.len() == 4 && within[0] > 10 && within.iter().all(|&count| count == within[0]),
        "replayed steps have their kernels too: {within:?}"
    );
    assert!(!slices("cuda:1 GPU copy", "copy").is_empty() && !slices("cuda:1 GPU communication", "comm").is_empty());
}

#[test]
#[ignore = "needs the stand-in"]
fn kernels_on_a_gpu_have_a_roofline() {
    let sandbox = sandbox();
    for flags in ["--places cuda:0 --precision bf16", "--places cuda:0,cpu:0"] {
        sandbox.run(&format!("{MLP} --steps 3 --drop-last {flags} --trace trace.json"));
        let report: Value = sandbox.run("report trace.json --json").parse().unwrap();
        let kernels = report["kernels"].as_array().unwrap();
        assert!(!kernels.is_empty() && kernels.iter().all(|kernel| kernel["of_roofline"].is_f64()), "{report}");
        assert_eq!(report["places"][0]["peaks"]["cache_bytes"], 0);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_broken_nccl_ends_the_job_though_it_cannot_be_aborted() {
    let sandbox = sandbox();
    let ranks = cfg!(feature = "mpi").then(|| format!("$MPIRUN -np 2 $P {MLP} --places cuda"));
    for line in [format!("$P {MLP} --places cuda:0,cuda:1")].into_iter().chain(ranks) {
        let log = losses(&sandbox, &format!("env STANDIN_NCCL_BREAK=30 {line} --steps 9999")).unwrap_err();
        assert_eq!(log.matches("NCCL has failed: remote process exited").count(), 1, "{log}");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn what_is_missing_is_named() {
    let sandbox = sandbox();
    let refusal = |line: &str| losses(&sandbox, line).unwrap_err();
    let mut cases = vec![
        (format!("$P {MLP} --places cuda:3"), "there is no cuda:3: this process sees 3 GPUs"),
        (format!("env STANDIN_GPUS=0 $P {MLP} --places cuda"), "this process sees 0 GPUs"),
        (format!("env STANDIN_MEMORY=34000000 $P {MLP} --places cuda"), "and has 0.42 MB (the GPU's free memory)"),
        (format!("$P {MLP} --places cuda,cuda:0"), "cuda:0 and cuda:0 are the same GPU"),
    ];
    cases.extend(cfg!(feature = "mpi").then(|| {
        (format!("$MPIRUN -np 2 $P {MLP} --places cuda:0"), "cuda:0 of rank 0 and cuda:0 of rank 1 are the same GPU")
    }));
    // Only where the machine has none of NVIDIA's own can a library be made to be missing.
    if Started::new(
        &sandbox,
        "sh -c '! /sbin/ldconfig -p | grep -E \"libcuda|libnccl|libnvrtc|libcublas\" && ! test -e /usr/local/cuda'",
    )
    .end()
    .0 == Some(0)
    {
        for (file, message) in [
            ("libcuda.so.1", "there is no NVIDIA driver"),
            ("libnvrtc", "NVRTC (libnvrtc.so.13"),
            ("libcublas", "pip install nvidia-cublas"),
            ("libnccl", "NCCL (libnccl.so.2) is missing"),
        ] {
            Started::new(
                &sandbox,
                &format!("sh -c 'mkdir {file} && ln -s $STANDIN_SOURCES/../lib/* {file} && rm {file}/{file}*'"),
            )
            .succeed();
            cases.push((
                format!("env -i LD_LIBRARY_PATH={file} PATH=/nowhere $P {MLP} --places cuda:0,cuda:1"),
                message,
            ));
        }
    }
    for (line, message) in cases {
        assert!(refusal(&line).contains(message), "{line}: {}", refusal(&line));
    }
    assert!(sandbox.run("doctor").contains("cuda:2        stand-in, sm_90"));
}
