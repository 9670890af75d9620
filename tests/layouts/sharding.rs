//! What sharded weights and split products hold and exchange, and what they must leave as it is.

use polyreme::nn::{Embedding, Linear};
use polyreme::optim::Optimizer;
use polyreme::{
    Array, Buffers, CustomOp, DType, Data, DataLoader, ErrorKind, Executor, Graph, Init, Layout, Length, Result,
    Tensor, Trainer,
};
use serde_json::Value;

use crate::places;
use crate::sandbox::{Sandbox, assert_close, labels, noise};
use crate::started::{GPT, sandbox, saved};

const WIDTH: usize = 256;
/// The bytes of the weights of [`equal_layers`].
const WEIGHTS: f64 = (24 * WIDTH * WIDTH * 4) as f64;

fn equal_layers(x: &Tensor) -> Result<Tensor> {
    (0..24)
        .try_fold(x.clone(), |x, number| Linear::new(format!("layer{number}"), WIDTH).bias(false).forward(&x)?.tanh())
}

/// The most that any place has of a field of the plan, over the weights' bytes.
fn planned(layout: Layout, optimizer: Optimizer, rows: usize, field: &str) -> f64 {
    let data = Data::from_arrays([("x", noise(0, &[rows, WIDTH])), ("label", labels(rows, 4))]).unwrap();
    let plan = Trainer::new(equal_layers, optimizer).layout(layout).plan(&DataLoader::new(data).batch_size(rows));
    let plan: Value = plan.unwrap().to_json().parse().unwrap();
    plan["places"].as_array().unwrap().iter().map(|place| place[field].as_f64().unwrap() / WEIGHTS).fold(0.0, f64::max)
}

#[test]
fn a_place_of_four_holds_a_quarter_of_the_variables_and_few_layers_beside_them() {
    let adam = Optimizer::adam(0.1);
    let sharded = || places(4).shard_weights(true);
    for layout in [sharded(), sharded().shards(8), sharded().micro_batches(2), places(4).tensor_parallel(4)] {
        assert!(planned(layout.clone(), adam.clone(), 8, "variable_bytes") < 0.76);
        let transient = planned(layout.clone(), adam.clone(), 8, "activation_bytes");
        assert!(transient < 0.55, "{transient} for {layout:?}");
    }
    assert!(planned(sharded(), adam.clone(), 8, "activation_bytes") < 0.3);
    assert!(planned(sharded(), adam.clip_norm(1.0), 8, "activation_bytes") < 0.55);
}

#[test]
fn recomputation_keeps_no_gathered_weight_for_the_backward_pass() {
    let sharded = |recompute| places(4).shard_weights(true).recompute(recompute);
    assert!(planned(sharded(true), Optimizer::adam(0.1), 8, "activation_bytes") < 0.35);

    let sandbox = Sandbox::with_language_models();
    let activations = |flags: &str| {
        let line = format!("inspect gpt --context 256 --json --places cpu:0,cpu:1 --shard-weights {flags}");
        sandbox.run(&line).parse::<Value>().unwrap()["places"][0]["activation_bytes"].as_f64().unwrap()
    };
    let share = activations("--recompute") / activations("");
    assert!(share < 0.6, "{share}");
}

#[test]
fn shards_of_few_rows_hold_no_copy_of_the_gradients() {
    let transient = planned(Layout::new().shards(32), Optimizer::adam(0.1), 32, "activation_bytes");
    assert!(transient < 0.6, "{transient}");
}

#[test]
fn shards_do_not_all_hold_the_gradient_of_a_tied_table() {
    let sandbox = Sandbox::with_language_models();
    let settings = r#"{"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "vocab_size": 50000, "tie_word_embeddings": true}"#;
    sandbox.write("config.json", settings);
    let (_, plan, _) = sandbox.call("inspect config.json --context 4 --batch-size 32 --shards 32 --json");
    let plan: serde_json::Value = plan.parse().unwrap();
    let tables = plan["places"][0]["activation_bytes"].as_f64().unwrap() / (4.0 * 64.0 * 50000.0);
    assert!(tables < 9.0, "{tables}");
}

#[test]
fn a_decoder_exchanges_twice_in_each_layer_and_each_direction() {
    for (model, layers) in [("llama", 2), ("gpt2", 2)] {
        let sandbox = Sandbox::with_language_models();
        let layout = "--places cpu:0,cpu:1 --tensor-parallel 2";
        sandbox.run(&format!("train {model} --data rows.jsonl --steps 1 {layout} --trace trace.json"));
        let events = sandbox.events("trace.json");
        let in_layers = events.iter().filter(|event| {
            event["args"]["of"].as_str().is_some_and(|of| of.contains(".layers.") || of.contains(".h."))
        });
        let names = Vec::from_iter(in_layers.map(|event| event["name"].as_str().unwrap()));
        assert_eq!(names, vec!["all_reduce"; 2 * 4 * layers], "{model}");
    }
}

/// A table of 601 tokens, which is the last layer too.
fn tied_vocabulary(tokens: &Tensor) -> Result<Tensor> {
    let features = Embedding::new("table", 601, 32).forward(tokens)?.tanh()?;
    Linear::new("table", 601).bias(false).forward(&features)
}

fn tokens(highest: i64) -> Data {
    let numbers =
        |step: i64| Array::new(&[8, 5], &Vec::from_iter((0..40).map(|at| at * step % (highest + 1)))).unwrap();
    let mut labels = numbers(67);
    labels.as_mut_slice::<i64>().unwrap()[..20].copy_from_slice(&[-100, 0, 600, 201, 200].repeat(4));
    Data::from_arrays([("x", numbers(highest)), ("label", labels)]).unwrap()
}

#[test]
fn a_vocabulary_is_split_for_the_lookup_and_the_loss() -> Result<()> {
    let trainer = |layout| Trainer::new(tied_vocabulary, Optimizer::adam(0.1)).layout(layout);
    let loader = |highest| DataLoader::new(tokens(highest));
    let figures = |layout| -> Result<Vec<f64>> {
        let report = trainer(layout).eval_data(tokens(600)).fit(loader(600), Length::Steps(12))?;
        let evaluation = report.evaluation.unwrap();
        Ok(vec![report.last_step.loss, evaluation.loss, evaluation.accuracy.unwrap()])
    };
    let split = || places(3).tensor_parallel(3);
    let expected = figures(Layout::new())?;
    assert!(expected[2] > 0.1, "the accuracy is worth comparing");
    assert_close(&figures(split())?, &expected, 1e-4);

    let plan: Value = trainer(split()).plan(&loader(600))?.to_json().parse().unwrap();
    assert!(plan["places"][0]["variable_bytes"].as_u64().unwrap() < 3 * 202 * 32 * 4);
    assert!(plan["places"][0]["sent_bytes"].as_u64().unwrap() < 601 * 32 * 2, "the table is not gathered");

    let refusal = |layout| trainer(layout).fit(loader(601), Length::Steps(1)).unwrap_err().to_string();
    assert!(refusal(split()).contains("601"), "{}", refusal(split()));
    Ok(())
}

/// Turns each row round, which a place could not do to a band of it.
struct Reverse;

impl CustomOp for Reverse {
    fn name(&self) -> &str {
        "reverse"
    }

    fn run(&self, buffers: &mut Buffers<'_>) -> Result<()> {
        let mut rows = buffers.input::<f32>(0)?.to_vec();
        rows.chunks_mut(64).for_each(<[f32]>::reverse);
        buffers.output::<f32>(0)?.copy_from_slice(&rows);
        Ok(())
    }

    fn gradient(&self, _: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(Tensor::custom(Reverse, &[&gradients[0]])?.remove(0))])
    }
}

#[test]
fn an_op_without_a_rule_and_a_weight_of_bf16_train_as_on_one_place() -> Result<()> {
    let model = |x: &Tensor| {
        let reversed = Tensor::custom(Reverse, &[&Linear::new("first", 64).forward(x)?])?.remove(0);
        let narrow = x.graph().parameter("narrow", &[64, 100], Init::Array(noise(2, &[64, 100]).cast(DType::Bf16)?))?;
        Linear::new("head", 3).forward(&reversed.matmul(&narrow.cast(DType::F32)?)?.tanh()?)
    };
    let train = |layout: Layout| -> Result<_> {
        let data = Data::from_arrays([("x", noise(1, &[6, 40])), ("label", labels(6, 3))])?;
        let trainer = Trainer::new(model, Optimizer::sgd(0.01).momentum(0.9).clip_norm(1.0)).layout(layout.shards(2));
        trainer.fit(DataLoader::new(data), Length::Steps(3))
    };
    let expected = train(Layout::new())?;
    assert!(train(places(2).shard_weights(true))?.weights == expected.weights);
    assert!(train(places(2))?.weights == expected.weights);
    assert_close(&[train(places(2).tensor_parallel(2))?.last_step.loss], &[expected.last_step.loss], 1e-3);
    Ok(())
}

#[test]
fn a_loop_of_ones_own_reads_writes_and_fetches_whole_weights() -> Result<()> {
    let run = |layout: Layout, axis: polyreme::Dim| -> Result<Vec<f64>> {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, &[axis, 80.into()])?;
        let loss = Linear::new("layer", 90).forward(&x)?.tanh()?.pow(2)?.mean_all()?;
        Optimizer::sgd(0.5).momentum(0.5).minimize(&loss)?;
        let stepped = graph.parameter("layer.weight", &[90, 80], Init::Constant(0.0))?;
        let program = graph.finish()?;

        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&program)?;
        let mut numbers = Vec::new();
        for step in 0..3 {
            let fetched = executor.run(&program, &mut scope, &[("x", &noise(step, &[4, 80]))], &[&loss, &stepped])?;
            numbers.extend(fetched.values()?.iter().flat_map(Array::to_f64s));
            numbers.extend(scope.get("layer.weight")?.to_f64s());
            if step == 0 {
                scope.set("layer.weight", noise(9, &[90, 80]));
            }
        }
        Ok(numbers)
    };
    for axis in ["batch".into(), 4.into()] {
        assert_close(&run(places(4).tensor_parallel(2).shard_weights(true), axis)?, &run(Layout::new(), axis)?, 1e-5);
    }
    Ok(())
}

#[test]
fn a_gradient_that_is_not_finite_in_one_slice_stops_all_places() {
    let model = |x: &Tensor| {
        Linear::new("head", 3).forward(&Linear::new("wide", 200).forward(x)?.narrow(1, 199, 1)?.abs()?.pow(0.5)?)
    };
    let data =
        Data::from_arrays([("x", Array::zeros(DType::F32, &[4, 64]).unwrap()), ("label", labels(4, 3))]).unwrap();
    let zeros = |name: &str, shape: &[usize]| (name.to_owned(), Array::zeros(DType::F32, shape).unwrap());
    let head = ("head.weight".to_owned(), noise(0, &[3, 1]));
    let weights = [zeros("wide.weight", &[200, 64]), zeros("wide.bias", &[200]), head, zeros("head.bias", &[3])];
    for layout in [places(2).shard_weights(true), places(2).tensor_parallel(2)] {
        let trainer = Trainer::new(model, Optimizer::sgd(0.1)).weights(weights.clone().into_iter().collect());
        let error = trainer.layout(layout).fit(DataLoader::new(data.clone()), Length::Steps(2)).unwrap_err();
        assert!(error.kind() == ErrorKind::Diverged && error.to_string().contains("not finite at step 1"), "{error}");
    }
}

#[test]
fn rounded_products_keep_their_bits_under_sharded_weights() {
    let sandbox = sandbox();
    let line = format!("$P {GPT} --steps 3 --shards 2 --precision bf16");
    let sharded = saved(&sandbox, &format!("{line} --places cpu:0,cpu:1 --shard-weights --recompute"));
    assert!(sharded == saved(&sandbox, &line));
}

#[test]
fn a_mesh_that_does_not_fit_the_places_is_refused() {
    let sandbox = Sandbox::new();
    let flags =
        ["--tensor-parallel 0", "--tensor-parallel 3", "--tensor-parallel 2 --stages 3", "--auto-layout --stages 3"];
    let refusal = |flags| sandbox.refusal(&format!("train --places cpu:0,cpu:1,cpu:2,cpu:3 {flags}"));
    insta::assert_snapshot!(flags.map(refusal).join("\n"));
}
