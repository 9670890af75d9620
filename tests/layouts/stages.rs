//! Programs that are cut into pieces, against one device.

use polyreme::nn::{Embedding, Linear, dropout};
use polyreme::optim::Optimizer;
use polyreme::{
    Array, DType, Data, DataLoader, Executor, Graph, Layout, Length, Result, Tensor, Trainer, cond, while_loop,
};
use polyreme_core::random::Key;

use crate::sandbox::{assert_close, labels, noise};
use crate::started::{GPT, Started, sandbox, saved};
use crate::{gpus, places};

#[test]
fn stages_keep_the_bits_of_shards_with_tied_weights_skips_and_dropout() {
    let model = |tokens: &Tensor| {
        let first = Embedding::new("words", 11, 90).forward(tokens)?;
        let layer =
            |x: Tensor, number: usize| dropout(&Linear::new(format!("layer{number}"), 90).forward(&x)?.tanh()?, 0.1);
        let table = tokens.graph().parameter("words.weight", &[11, 90], polyreme::Init::Constant(0.0))?;
        ((0..6).try_fold(first.clone(), layer)? + first)?.matmul(&table.transpose(0, 1)?)
    };
    let data = Data::from_arrays([("x", labels(13, 11)), ("label", labels(13, 5))]).unwrap();
    for optimizer in [Optimizer::adamw(0.01).clip_norm(0.3), Optimizer::sgd(0.1).momentum(0.9)] {
        let run = |layout: Layout| {
            let trainer = Trainer::new(model, optimizer.clone()).layout(layout.shards(5)).eval_data(data.clone());
            let report = trainer.fit(DataLoader::new(data.clone()).batch_size(6), Length::Epochs(2)).unwrap();
            (report.weights, report.evaluation)
        };
        let expected = run(Layout::new());
        let layouts = [
            places(2).stages(2),
            places(4).stages(4).recompute(true),
            places(6).stages(3),
            places(4).stages(2).sequential(true),
        ];
        layouts.into_iter().for_each(|layout| assert!(run(layout.clone()) == expected, "{layout:?}"));
        for layout in [gpus("cpu:0,cuda:0"), gpus("cuda:0,cuda:1")].into_iter().flatten() {
            assert_close(&[run(layout.stages(2)).1.unwrap().loss], &[expected.1.unwrap().loss], 1e-4);
        }
    }
}

#[test]
fn a_checkpoint_moves_between_stages_and_none() {
    let sandbox = sandbox();
    let line = format!("$P {GPT} --shards 4 --checkpoint run --resume");
    let staged = if cfg!(feature = "mpi") {
        format!("$MPIRUN -np 4 {line} --stages 2")
    } else {
        format!("{line} --places cpu:0,cpu:1 --stages 2")
    };
    Started::new(&sandbox, &format!("{staged} --steps 2")).succeed();
    Started::new(&sandbox, &format!("{line} --steps 4")).succeed();
    assert!(
        saved(&sandbox, &format!("{staged} --steps 5")) == saved(&sandbox, &format!("$P {GPT} --shards 4 --steps 5"))
    );
}

#[test]
fn exported_models_are_cut_with_no_help_and_more_micro_batches_than_rows() {
    let sandbox = crate::sandbox::Sandbox::with_fixtures();
    for model in ["tokens-dynamo.onnx --data tokens.npz --tie *", "stack-legacy.onnx --data stack.npz"] {
        let line = format!("train {model} --batch-size 5 --steps 5 --optimizer sgd --lr 0.05");
        assert_close(
            &sandbox.losses(&format!("{line} --places cpu:0,cpu:1,cpu:2 --stages 3 --micro-batches 8")),
            &sandbox.losses(&line),
            2e-5,
        );
    }
    assert!(
        sandbox
            .refusal("train --places cpu:0,cpu:1,cpu:2 --stages 2")
            .contains("3 places cannot run pipelines of 2 stages; use 1 or 3 stages")
    );
}

/// Ops, branches, loops, variables and, unless it is `smooth`, channels; most on a place that is drawn for them.
fn random_program(graph: &Graph, key: Key, smooth: bool) -> Result<Vec<Tensor>> {
    let mut values = vec![graph.input("x", DType::F32, &[3.into(), 3.into()])?];
    for step in 0..4 + key.below(0, 25) as u64 {
        let draw = |number: u64, bound: usize| key.child(step + 1).below(number, bound);
        let a = &values[draw(0, values.len())];
        let b = &values[draw(1, values.len())];
        let name = draw(2, 3);
        let variable = || graph.variable(&format!("v{name}"), noise(name as u64, &[3, 3]));
        let build = || match draw(3, 8) {
            0 => a + b,
            1 => a.matmul(b)?.tanh(),
            2 => a * graph.parameter(&format!("w{name}"), &[3, 3], polyreme::Init::Normal(1.0))?,
            3 => variable()?.store(a).map(|()| b.clone()),
            4 => variable()?.load()? - a,
            5 => cond(
                &a.sum_all()?.greater(0)?,
                || variable()?.store(b).and_then(|()| graph.on_place(draw(4, 3), || a * b)),
                || b.sin(),
            ),
            6 => while_loop(a.clone(), |x| x.abs()?.max(&[0, 1])?.greater(0.5), |x| (x * 0.3)? + (b.tanh()? * 0.1)?),
            _ if smooth => a.transpose(0, 1),
            _ => {
                let channel = graph.channel(DType::F32, &[3, 3], 0)?;
                graph.go(|| channel.send(&a.cos()?))?;
                graph.on_place(draw(4, 3), || channel.receive())?.0 + b
            }
        };
        values.push(if draw(5, 4) > 0 { graph.on_place(draw(6, 3), build) } else { build() }?);
    }
    let last = values[values.len() - 1].clone();
    if smooth {
        Optimizer::adam(0.1)
            .minimize(&(&last * graph.parameter("scale", &[1], polyreme::Init::Constant(1.0))?)?.sum_all()?)?;
    }
    Ok(vec![last, values[key.below(1, values.len())].clone()])
}

#[test]
fn random_programs_under_random_placements_equal_the_sequential_executor() -> Result<()> {
    for seed in 0..150 {
        let graph = Graph::new();
        let fetch = random_program(&graph, Key::new(seed), seed % 2 == 0)?;
        let program = graph.finish()?;
        let history = |layout: Layout| -> Result<_> {
            let mut executor = Executor::new(&layout)?;
            let mut scope = executor.start(&program)?;
            let mut fetched = Vec::<Array>::new();
            for step in 0..3 {
                fetched.extend_from_slice(
                    executor
                        .run(&program, &mut scope, &[("x", &noise(step, &[3, 3]))], &[&fetch[0], &fetch[1]])?
                        .values()?,
                );
            }
            Ok((fetched, executor.variables(&scope)?))
        };
        assert!(history(places(3).stages(3))? == history(Layout::new().sequential(true))?, "seed {seed}:\n{program}");
    }
    Ok(())
}

/// The numbers of each line of the table that `inspect` ends with.
fn partition(sandbox: &crate::sandbox::Sandbox, line: &str) -> Vec<Vec<f64>> {
    let numbers = |line: &str| line.split([' ', '%']).filter_map(|word| word.parse().ok()).take(7).collect();
    sandbox
        .run(&format!("inspect {line}"))
        .lines()
        .skip_while(|line| !line.starts_with("replica"))
        .skip(1)
        .map(numbers)
        .collect()
}

#[test]
fn stages_are_even_and_their_activations_do_not_grow_with_the_micro_batches() {
    let sandbox = sandbox();
    let table = |flags: &str| partition(&sandbox, &format!("gpt {flags}"));
    let whole = table("--batch-size 32 --micro-batches 4");
    let few = table("--batch-size 32 --stages 2 --micro-batches 4");
    assert!(few.iter().all(|stage| (45.0..=55.0).contains(&stage[3]) && stage[4] < 0.6 * whole[0][4]), "{few:?}");
    assert_eq!(few[0][6], 1.05, "it sends one tensor of 32 x 64 x 128 floats");
    let many = table("--batch-size 256 --stages 2 --micro-batches 32");
    let again = table("--batch-size 32 --stages 2 --micro-batches 4 --recompute");
    assert!(many[0][5] < 1.1 * few[0][5] && again[0][5] < 0.7 * few[0][5], "{few:?} {many:?} {again:?}");
    assert_eq!(partition(&sandbox, "stack-legacy.onnx --stages 2 --places cuda:0,cuda:1,cuda:2,cuda:3").len(), 4);
}

#[test]
fn a_trace_moves_the_cut_and_the_shares() {
    let sandbox = sandbox();
    let slowed = |flags: &str, is_slow: &dyn Fn(&serde_json::Value) -> bool| {
        sandbox.run(&format!("{GPT} --steps 1 --trace trace.json {flags}"));
        let mut trace: serde_json::Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
        for kernel in trace["traceEvents"].as_array_mut().unwrap().iter_mut().filter(|event| event["cat"] == "kernel") {
            let [flops, bytes] = ["flops", "bytes"].map(|key| kernel["args"][key].as_f64().unwrap());
            kernel["dur"] = ((flops / 64.0 + bytes / 32.0) * if is_slow(kernel) { 3.0 } else { 1.0 }).into();
        }
        sandbox.write("trace.json", trace.to_string());
    };
    slowed("", &|kernel| kernel["args"]["origin"].as_str().is_some_and(|origin| origin.starts_with("blocks.0")));
    let weights = |flags: &str| partition(&sandbox, &format!("gpt --stages 2 {flags}"))[0][4];
    assert!(weights("--balance trace.json") < 0.7 * weights(""));
    let two = "--places cpu:0,cpu:1";
    slowed(two, &|kernel| kernel["tid"] != 2);
    let rows = |flags: &str| {
        partition(&sandbox, &format!("gpt {two} --balance trace.json {flags}"))
            .iter()
            .map(|place| place[2])
            .collect::<Vec<_>>()
    };
    assert_eq!([rows("--micro-batches 2"), rows("--shards 4")], [[48.0, 16.0]; 2]);
    let line = "train gpt --data text.npz --batch-size 10 --steps 4 --optimizer sgd";
    assert_close(
        &sandbox.losses(&format!("{line} {two} --balance trace.json --micro-batches 2")),
        &sandbox.losses(line),
        2e-5,
    );
    assert!(sandbox.refusal("train --balance text.npz").contains("it is a NumPy .npz archive"));
}

#[test]
#[ignore = "needs the stand-in"]
fn the_cut_keeps_within_a_gpus_memory_or_says_what_would_do() {
    let sandbox = sandbox();
    // cuBLAS's workspace takes 33.6 MB, and all of the model with Adam's state 14 MB more.
    let on = |memory: u32, flags: &str| {
        Started::new(&sandbox, &format!("env STANDIN_MEMORY={memory} $P {GPT} --steps 2 {flags}")).end()
    };
    assert!(on(40_000_000, "--places cuda:0").1.contains("does not fit in memory"));
    assert_eq!(on(40_000_000, "--places cpu:0,cuda:0 --stages 2").0, Some(0));
    assert!(on(34_500_000, "--places cuda:0,cuda:1 --stages 2").1.contains("stages on such places"));
}
