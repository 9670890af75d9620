//! Places in one process, against one device.

use std::sync::{Arc, Mutex};

use polyreme::nn::{BatchNorm, Linear, dropout};
use polyreme::optim::Optimizer;
use polyreme::{
    Array, Batch, DType, Data, DataLoader, Dataset, Dim, Event, Executor, Field, Graph, Init, Layout, Length, Loss,
    Model, Result, Tensor, Trainer, Weights, cond, while_loop,
};

use crate::sandbox::{assert_close, labels, noise};
use crate::started::{GPT, RESNET, sandbox, saved};
use crate::{gpus, places};

/// Thirteen samples of three positions. Most labels of the first half are ignored.
fn data() -> Data {
    let labels: Vec<i64> = (0..39).map(|at| if at < 20 && at % 5 > 0 { -100 } else { at % 4 }).collect();
    Data::from_arrays([("x", noise(1, &[13, 3, 5])), ("label", Array::new(&[13, 3], &labels).unwrap())]).unwrap()
}

/// The loss of each step and evaluation, and the weights. Each epoch ends on a batch of one.
fn train(model: impl Model, data: Data, layout: Layout) -> Result<(Vec<f64>, Weights)> {
    let mut figures = Vec::new();
    let observe = |event: &Event| match event {
        Event::Step(step) => figures.extend([step.loss, step.samples as f64]),
        Event::Evaluation(all) => figures.extend([all.loss, all.accuracy.unwrap(), all.samples as f64]),
        _ => {}
    };
    let trainer =
        Trainer::new(model, Optimizer::sgd(0.1).momentum(0.9).weight_decay(0.01).clip_norm(0.4)).layout(layout);
    let weights = trainer
        .eval_data(data.clone())
        .on_event(observe)
        .fit(DataLoader::new(data).batch_size(6), Length::Epochs(2))?
        .weights;
    Ok((figures, weights))
}

#[track_caller]
fn agree<M: Model>(model: impl Fn() -> M, data: impl Fn() -> Data, accumulating: bool) {
    let numbers = |(figures, weights): &(Vec<f64>, Weights)| {
        [figures.clone(), weights.iter().flat_map(|(_, array)| array.to_f64s()).collect()].concat()
    };
    let run = |layout: Layout| train(model(), data(), layout).unwrap();
    let expected = numbers(&run(Layout::new().sequential(true)));
    let sharded = run(Layout::new().shards(5).sequential(true));
    assert_close(&numbers(&sharded), &expected, 2e-5);
    for layout in [places(2).threads(4), places(3).sequential(true), places(7)]
        .into_iter()
        .chain(accumulating.then(|| places(2).micro_batches(4)))
        .chain([places(4).shard_weights(true), places(4).tensor_parallel(2).shard_weights(true).recompute(true)])
        .chain(accumulating.then(|| places(3).shard_weights(true).micro_batches(2)))
        .chain(gpus("cuda:0,cuda:1"))
    {
        assert_close(&numbers(&run(layout)), &expected, 2e-5);
    }
    for count in [2, 3, 5] {
        assert!(run(places(count).shards(5)) == sharded, "5 shards have other bits on {count} places");
    }
    assert!(run(places(3).shards(5).shard_weights(true)) == sharded, "sharded weights have other bits");
}

fn dense(name: &str, x: &Tensor) -> Result<Tensor> {
    Linear::new(name, 4).forward(x)
}

#[test]
fn ignored_labels_dropout_and_clipping_follow_the_global_batch() {
    let model = |x: &Tensor| {
        // Wide enough for several buckets, and for weights that are cut between replicas.
        let hidden = dropout(&Linear::new("a", 300).forward(x)?.tanh()?, 0.3)?;
        let positions_first = dropout(&Linear::new("b", 150).forward(&hidden)?.transpose(0, 1)?, 0.2)?;
        let merged = positions_first.transpose(0, 1)?.reshape(&[Dim::Unknown, 150.into()])?;
        dense("head", &Linear::new("c", 300).forward(&dropout(&merged, 0.1)?)?.tanh()?)
    };
    agree(|| model, data, true);
}

#[test]
fn batch_norm_has_the_statistics_of_the_global_batch() {
    let model = |x: &Tensor| {
        dense(
            "head",
            &BatchNorm::new("second").forward(&dense("a", &BatchNorm::new("first").forward(&(x + 3)?)?)?.tanh()?)?,
        )
    };
    agree(|| model, data, false);
}

#[test]
fn reductions_over_the_batch_take_in_all_rows() {
    let model = |x: &Tensor| {
        let hidden = dense("a", x)?;
        let rows = hidden.sum(&[1])?;
        let centred = ((&hidden - hidden.mean(&[0])?)? + hidden.max(&[0, 1])?)?;
        dense("head", &centred.matmul(&(rows.transpose(0, 1)?.matmul(&rows)? * 0.1)?)?.tanh()?)
    };
    agree(|| model, data, true);
}

#[test]
fn branches_and_loops_go_the_same_way_in_all_shards() {
    let model = |x: &Tensor| {
        let hidden = dense("a", x)?;
        let normed = || BatchNorm::new("norm").forward(&dense("taken", &dropout(&hidden, 0.2)?)?);
        let hidden = cond(&x.mean_all()?.greater(0)?, normed, || dense("other", &hidden))?;
        let hidden = cond(&x.mean_all()?.greater(9)?, || dense("never", &hidden), || Ok(hidden.clone()))?;
        let shrink = |state: Tensor| (dense("again", &state)?.tanh()? * 0.1)? + ((&state - state.mean(&[0])?)? * 0.4)?;
        dense("head", &while_loop((hidden * 3)?, |state| state.abs()?.max(&[0, 1, 2])?.greater(0.9), shrink)?)
    };
    agree(|| model, data, false);
}

#[test]
fn a_weight_may_be_tied_or_enter_the_loss_by_itself() {
    struct Penalised;
    impl Model for Penalised {
        fn forward(&self, batch: &Batch) -> Result<Tensor> {
            let weight = batch.graph().parameter("w", &[5, 5], Init::Normal(0.5))?;
            let hidden = batch.get("x")?.matmul(&weight)?.tanh()?.matmul(&weight.transpose(0, 1)?)?;
            Loss::CrossEntropy.of(&hidden, &batch.get("label")?)? + (weight.pow(2)?.sum_all()? * 0.1)?
        }
    }
    let run = |layout| {
        let trainer = Trainer::new(Penalised, Optimizer::adam(0.01)).loss(Loss::Output(String::new())).layout(layout);
        trainer
            .fit(DataLoader::new(data()).batch_size(6), Length::Steps(5))
            .unwrap()
            .weights
            .get("w")
            .unwrap()
            .to_f64s()
    };
    assert_close(&run(places(3)), &run(Layout::new()), 1e-5);
}

/// Without clipping, updates and their all-gathers run in the middle of the backward pass.
#[test]
fn updates_during_the_backward_pass_keep_the_bits() {
    for has_norm in [false, true] {
        let layer = move |x: Tensor, number: usize| {
            let hidden = Linear::new(format!("layer{number}"), 200).forward(&x)?.tanh()?;
            if has_norm { BatchNorm::new(format!("norm{number}")).forward(&hidden) } else { Ok(hidden) }
        };
        let run = |layout: Layout| {
            let model = move |x: &Tensor| dense("head", &(0..5).try_fold(x.clone(), layer)?);
            Trainer::new(model, Optimizer::adam(0.01))
                .layout(layout.shards(5))
                .fit(DataLoader::new(data()).batch_size(6), Length::Steps(4))
                .unwrap()
                .weights
        };
        assert!(run(places(2).threads(4)) == run(Layout::new()) && run(places(4)) == run(Layout::new()));
    }
}

#[test]
fn a_generator_is_shared_out_and_augmented_as_on_one_place() {
    let data = || {
        let fields = [Field::new("x", DType::F32, &[5]), Field::new("label", DType::I64, &[])];
        let samples = |_| (0..13).map(|sample| Ok(vec![noise(sample, &[5]), Array::scalar(sample as i64 % 4)]));
        Data::from_samples(&fields, samples)
            .augment(|sample, draws| sample[0].as_mut_slice::<f32>().map(|x| x[0] += draws.uniform()))
    };
    agree(|| |x: &Tensor| dense("head", x), data, true);
}

#[test]
fn each_place_reads_only_its_share() -> Result<()> {
    struct Watched([Field; 2], Arc<Mutex<Vec<Vec<usize>>>>);
    impl Dataset for Watched {
        fn fields(&self) -> &[Field] {
            &self.0
        }
        fn len(&self) -> usize {
            9
        }
        fn gather(&self, field: usize, rows: &[usize], _: &mut Array) -> Result<()> {
            self.1.lock().unwrap().extend((field == 0).then(|| rows.to_vec()));
            Ok(())
        }
    }
    let reads = Arc::<Mutex<Vec<Vec<usize>>>>::default();
    let data =
        Data::new(Watched([Field::new("x", DType::F32, &[2]), Field::new("label", DType::I64, &[])], reads.clone()));
    let trainer = Trainer::new(|x: &Tensor| dense("head", x), Optimizer::sgd(0.1)).layout(places(3));
    trainer.fit(DataLoader::new(data).batch_size(7).shuffle(false), Length::Epochs(1))?;
    let reads: std::collections::BTreeSet<Vec<usize>> = reads.lock().unwrap().drain(..).collect();
    assert_eq!(Vec::from_iter(reads), [vec![0, 1, 2], vec![3, 4], vec![5, 6], vec![7], vec![8]]);
    Ok(())
}

#[test]
fn an_own_loop_is_fed_and_fetches_the_whole_batch_and_each_replica_keeps_a_slice_of_the_state() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, &[2.into(), "batch".into(), 90.into()])?;
    let y = Linear::new("wide", 200).forward(&x)?;
    let loss = y.pow(2)?.mean_all()?;
    let slope = loss.gradients(&[&x])?.remove(0);
    Optimizer::adam(0.01).minimize(&loss)?;
    let program = graph.finish()?;
    let run = |layout: Layout| -> Result<Vec<f64>> {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&program)?;
        let mut numbers = Vec::new();
        for rows in [5, 2, 5] {
            let fetched = executor
                .run(&program, &mut scope, &[("x", &noise(rows as u64, &[2, rows, 90]))], &[&y, &loss, &slope])?
                .values()?;
            assert_eq!(fetched[0].shape(), [2, rows, 200]);
            numbers.extend(fetched.iter().flat_map(Array::to_f64s));
        }
        let state = scope.get("polyreme.mean.wide.weight")?;
        assert_eq!(executor.variables(&scope)?.get("polyreme.mean.wide.weight"), Some(&state));
        scope.set("polyreme.mean.wide.weight", state.clone());
        executor.run(&program, &mut scope, &[("x", &noise(0, &[2, 4, 90]))], &[])?;
        Ok([numbers, state.to_f64s(), scope.get("polyreme.mean.wide.weight")?.to_f64s()].concat())
    };
    assert_close(&run(places(3))?, &run(Layout::new())?, 1e-4);
    Ok(())
}

#[test]
fn exported_models_match_one_place() {
    let sandbox = crate::sandbox::Sandbox::with_fixtures();
    sandbox.npz("rows.npz", &[("x", noise(1, &[11, 4])), ("label", labels(11, 2))]);
    let exports = ["images", "tokens", "stack"]
        .into_iter()
        .flat_map(|name| ["dynamo", "legacy"].map(|exporter| format!("{name}-{exporter}.onnx --data {name}.npz")));
    for model in exports.chain(
        ["across-rows.onnx", "loop-while.onnx", "baked-three.onnx", "own-loss.onnx --loss-output cost"]
            .map(|model| format!("{model} --data rows.npz")),
    ) {
        let line = format!("train {model} --batch-size 5 --steps 5 --optimizer sgd --lr 0.05");
        assert_close(
            &sandbox.losses(&format!("{line} --places cpu:0,cpu:1,cpu:2 --shards 7")),
            &sandbox.losses(&line),
            2e-5,
        );
    }
}

#[test]
fn shards_give_the_same_bits_on_any_threads_and_places() {
    let sandbox = sandbox();
    for model in [RESNET, GPT] {
        let weights = |layout: &str| saved(&sandbox, &format!("$P {model} --steps 4 --shards 4 {layout}"));
        let expected = weights("--threads 1");
        assert!(
            ["--threads 2", "--places cpu:0,cpu:1", "--places cpu:0,cpu:1,cpu:2"]
                .iter()
                .all(|layout| weights(layout) == expected)
        );
    }
}

#[test]
fn stages_without_micro_batches_keep_the_statistics_of_the_global_batch() {
    let sandbox = sandbox();
    let line = format!("{RESNET} --steps 3");
    let expected = sandbox.losses(&line);
    for flags in ["", "--shard-weights", "--recompute"] {
        let line = format!("{line} --places cpu:0,cpu:1,cpu:2,cpu:3 --stages 2 {flags}");
        assert_close(&sandbox.losses(&line), &expected, 1e-4);
        assert!(!sandbox.run(&line).contains("batch norm"));
    }
}

#[test]
fn local_batch_norm_differs_from_one_place_but_not_from_its_shards() {
    let sandbox = sandbox();
    let first = |flags: &str| sandbox.losses(&format!("{RESNET} --steps 1 {flags}"))[0];
    let local = first("--places cpu:0,cpu:1 --local-batch-norm");
    assert!(
        (local - first("")).abs() > 1e-4
            && local == first("--shards 2 --local-batch-norm")
            && local == first("--micro-batches 2")
    );
    assert!(
        sandbox.call(&format!("{RESNET} --steps 1 --micro-batches 2")).2.contains("batch norm sees one micro-batch")
    );
}

#[test]
fn verify_passes_a_good_layout_and_names_the_step_of_a_bad_one() {
    let sandbox = sandbox();
    let verify = |line: &str| sandbox.call(&line.replacen("train", "verify", 1));
    assert!(verify(&format!("{RESNET} --places cpu:0,cpu:1 --shards 3")).1.contains("all bits are equal"));
    assert_eq!(verify(&format!("{GPT} --places cpu:0,cpu:1 --micro-batches 2")).0, 0);
    sandbox.npz("rows.npz", &[("x", noise(1, &[11, 4])), ("label", labels(11, 2))]);
    let mixing = "train mixing-rows.onnx --data rows.npz --places cpu:0,cpu:1";
    assert!(sandbox.call(mixing).2.contains("mixes the rows of a batch"));
    assert!(verify(mixing).2.starts_with("error: step 1 differs from one place"));
}

#[test]
fn verify_names_a_tensor_whose_gradient_alone_is_wrong() {
    let calls = std::cell::Cell::new(0.0);
    let model = |x: &Tensor| {
        let hidden = dense("a", x)?;
        let zero = (&hidden - hidden.detach()?)?;
        dense("head", &(hidden + (zero * calls.replace(calls.get() + 1.0))?)?)
    };
    let error =
        Trainer::new(model, Optimizer::sgd(0.1)).layout(places(2)).verify(DataLoader::new(data()), 2).unwrap_err();
    assert!(error.to_string().contains("\"a.bias\" is off by"), "{error}");
}

#[test]
fn a_failure_on_one_place_stops_all_and_leaves_the_executor_usable() -> Result<()> {
    let graph = Graph::new();
    let positions = graph.input("positions", DType::I64, &["batch".into()])?;
    let total = graph.parameter("table", &[3], Init::Constant(1.0))?.take(0, &positions)?.sum_all()?;
    let program = graph.finish()?;
    let mut executor = Executor::new(&places(3))?;
    let mut scope = executor.start(&program)?;
    let error =
        executor.run(&program, &mut scope, &[("positions", &Array::new(&[3], &[0i64, 7, 1])?)], &[&total]).unwrap_err();
    assert!(error.to_string().ends_with("(on cpu:1)"), "{error}");
    assert_eq!(
        executor.run(&program, &mut scope, &[("positions", &labels(3, 3))], &[&total])?.values()?[0].item()?,
        3.0
    );
    Ok(())
}

#[test]
fn impossible_layouts_are_refused() {
    fn flat(x: &Tensor) -> Result<Tensor> {
        x.reshape(&[Dim::Unknown, 5.into()])
    }
    let mixers: [fn(&Tensor) -> Result<Tensor>; 6] = [
        |x| x.softmax(0),
        |x| x + Tensor::concat(&[&x.graph().parameter("bank", &[2, 3, 5], Init::Normal(1.0))?, x], 0)?.mean(&[0])?,
        |x| x + flat(x)?.matmul(&flat(x)?.transpose(0, 1)?)?.mean_all()?,
        |x| x + (x.unsqueeze(0)? - x.unsqueeze(1)?)?.mean_all()?,
        |x| x + dropout(&flat(&x.transpose(0, 1)?)?, 0.5)?.mean_all()?,
        |x| x.reshape(&[3.into(), "batch".into(), 5.into()])?.transpose(0, 1),
    ];
    for mix in mixers {
        let error = train(|x: &Tensor| dense("head", &mix(x)?), data(), places(2)).unwrap_err().to_string();
        assert!(error.contains("cannot share out the batch of"), "{error}");
    }
    let sandbox = sandbox();
    let flags = [
        "--places cpu:0,cpu:1,cpu:2 --shards 2",
        "--shards 0",
        "--shards 9999",
        "--micro-batches 0",
        "--places cpu,cpu:0",
        "--timeout 0",
        "--timeout nan",
    ];
    insta::assert_snapshot!(flags.map(|flags| sandbox.refusal(&format!("train {flags}"))).join("\n"));
}
