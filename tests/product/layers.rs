//! What layers, losses and tensor methods add to the ops, which have a table of their own in `devices`.

use polyreme::nn::{
    BatchNorm, Conv, ConvTranspose, Embedding, GroupNorm, Linear, Pool, Recurrent, Upsample, attention, dropout,
};
use polyreme::{Array, DType, Executor, Graph, Layout, Loss, Result, Scope, Tensor, Weights, check_gradient};

use crate::sandbox::{Sandbox, assert_close, noise};

fn constant(graph: &Graph, shape: &[usize], numbers: &[f32]) -> Tensor {
    graph.constant(Array::new(shape, numbers).unwrap())
}

/// Runs the tensor's graph `runs` times, and gives its values and the scope.
fn run(tensor: &Tensor, runs: usize) -> Result<(Vec<Vec<f64>>, Scope)> {
    let program = tensor.graph().finish()?;
    let mut executor = Executor::new(&Layout::new())?;
    let mut scope = executor.start(&program)?;
    let values = (0..runs).map(|_| Ok(executor.run(&program, &mut scope, &[], &[tensor])?.values()?[0].to_f64s()));
    Ok((values.collect::<Result<_>>()?, scope))
}

fn value(tensor: Result<Tensor>) -> Vec<f64> {
    run(&tensor.unwrap(), 1).unwrap().0.remove(0)
}

#[test]
fn tensor_methods_mean_what_they_say() -> Result<()> {
    let x = constant(&Graph::new(), &[2, 3], &[1.0, 5.0, 3.0, 4.0, 2.0, 6.0]);
    assert_eq!(value(10.0 - &x), [9.0, 5.0, 7.0, 6.0, 8.0, 4.0]);
    assert_eq!(value(x.greater(3)?.where_cond(&x, 0)), [0.0, 5.0, 0.0, 4.0, 0.0, 6.0]);
    assert_eq!(value(x.greater_equal(3)), [0.0, 1.0, 1.0, 1.0, 0.0, 1.0]);
    assert_eq!(value(x.transpose(0, -1)), [1.0, 4.0, 5.0, 2.0, 3.0, 6.0]);
    assert_eq!(value(&x - x.mean(&[-1])?.unsqueeze(-1)?), [-2.0, 2.0, 0.0, 0.0, -2.0, 2.0]);
    assert_eq!(
        (value(x.argmax(1)), value(x.max(&[0])), value(x.min(&[0, 1]))),
        (vec![1.0, 2.0], vec![4.0, 5.0, 6.0], vec![1.0])
    );
    assert_eq!(value(Tensor::concat(&[&x.split(1, &[2, 1])?[1], &x.narrow(1, 0, 1)?], 1)), [3.0, 1.0, 6.0, 4.0]);
    assert_close(&value(x.softmax(0)?.sum(&[0])), &[1.0; 3], 1e-6);
    assert_eq!([x.unsqueeze(-2)?.size(1)?, x.unsqueeze(2)?.size(2)?, x.unsqueeze(-3)?.size(0)?], [1; 3]);
    let gradient = (&x * x.detach()?)?.sum_all()?.gradients(&[&x])?.remove(0);
    assert_eq!(value(Ok(gradient)), value(Ok(x)));
    Ok(())
}

#[test]
fn first_weights_follow_from_seed_and_name_and_have_pytorchs_spread() -> Result<()> {
    let first = |seed, names: &[&str]| -> Result<Vec<f64>> {
        let x = Graph::new().seed(seed).constant(noise(0, &[1, 100]));
        names.iter().try_for_each(|name| Linear::new(*name, 50).forward(&x).map(drop))?;
        Ok(run(&x, 0)?.1.get(&format!("{}.weight", names[names.len() - 1])).unwrap().to_f64s())
    };
    let weights = first(0, &["a"])?;
    assert!(weights == first(0, &["b", "a"])? && weights != first(1, &["a"])? && weights != first(0, &["b"])?);
    assert_close(
        &[weights.iter().copied().fold(0.0, f64::min), weights.iter().copied().fold(0.0, f64::max)],
        &[-0.1, 0.1],
        1e-3,
    );
    Ok(())
}

#[test]
fn images_are_channels_first() -> Result<()> {
    let x = constant(&Graph::new(), &[1, 2, 4], &[1.0, 2.0, 3.0, 4.0, 8.0, 7.0, 6.0, 5.0]);
    assert_eq!(value(Pool::max(2).forward(&x)), [2.0, 4.0, 8.0, 6.0]);
    assert_eq!(value(Pool::average(2).stride(4).padding(1).forward(&x)), [0.5, 2.0, 4.0, 2.5]);
    let (y, scope) = run(&Conv::new("conv", 2, 2).groups(2).dilation(3).bias(false).forward(&x)?, 1)?;
    let w = scope.get("conv.weight").unwrap().to_f64s();
    assert_close(&y[0], &[w[0] + 4.0 * w[1], 8.0 * w[2] + 5.0 * w[3]], 1e-6);
    Ok(())
}

#[test]
fn batch_norm_keeps_an_unbiased_running_variance_and_uses_it_in_inference() -> Result<()> {
    let normed = |training| {
        BatchNorm::new("norm").forward(&constant(&Graph::new().training(training), &[2, 1, 2], &[1.0, 3.0, 5.0, 7.0]))
    };
    let (y, scope) = run(&normed(true)?, 1)?;
    assert_close(&y[0], &[-3.0, -1.0, 1.0, 3.0].map(|x| x / 5f64.sqrt()), 1e-5);
    assert_close(
        &["mean", "var"].map(|name| scope.get(&format!("norm.running_{name}")).unwrap().item().unwrap()),
        &[0.4, 0.9 + 2.0 / 3.0],
        1e-6,
    );
    assert_close(&value(normed(false)), &[1.0, 3.0, 5.0, 7.0], 1e-5);
    Ok(())
}

#[test]
fn dropout_differs_by_run_and_use_keeps_the_mean_and_rests_in_inference() -> Result<()> {
    let ones = |training| constant(&Graph::new().training(training), &[4000], &[1.0; 4000]);
    let x = ones(true);
    let (runs, _) = run(&Tensor::concat(&[&dropout(&x, 0.25)?, &dropout(&x, 0.25)?], 0)?, 2)?;
    assert!(runs[0] != runs[1] && runs[0][..4000] != runs[0][4000..]);
    assert_close(&[runs[0].iter().sum::<f64>() / 8000.0], &[1.0], 0.02);
    assert_eq!(value(dropout(&ones(false), 0.25)), [1.0; 4000]);
    Ok(())
}

#[test]
fn causal_attention_sees_no_later_position() {
    let graph = Graph::new();
    let query = constant(&graph, &[2, 4], &[1.0; 8]);
    let key = constant(&graph, &[2, 4], &[0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    let values = constant(&graph, &[2, 1], &[10.0, 20.0]);
    let mixed = 10.0 + 10.0 / (1.0 + (-1f64).exp());
    assert_close(&value(attention(&query, &key, &values, true)), &[10.0, mixed], 1e-6);
    assert_close(&value(attention(&query, &key, &values, false)), &[mixed, mixed], 1e-6);
}

#[test]
fn a_token_out_of_range_names_the_layer() -> Result<()> {
    let tokens = Graph::new().constant(Array::new(&[2], &[1i32, 5])?);
    let error = run(&Embedding::new("words", 5, 2).forward(&tokens)?, 1).err().unwrap().to_string();
    assert!(error.contains("in words") && error.contains("index 5"), "{error}");
    Ok(())
}

#[test]
fn losses_are_means_over_the_labels_that_count() -> Result<()> {
    let graph = Graph::new();
    let logits = constant(&graph, &[3, 2], &[0.0, 1.0, 50.0, 0.0, 2.0, 0.0]);
    let classes = |labels: &[i64]| Loss::CrossEntropy.of(&logits, &graph.constant(Array::new(&[3], labels)?));
    let softplus = |x: f64| x.exp().ln_1p();
    assert_close(&value(classes(&[1, -100, 1])), &[(softplus(-1.0) + softplus(2.0)) / 2.0], 1e-6);
    assert_eq!(value(classes(&[-100; 3])), [0.0]);
    let output = constant(&graph, &[2, 1], &[200.0, -1.0]);
    let labels = constant(&graph, &[2], &[0.0, 1.0]);
    assert_eq!(value(Loss::Mse.of(&output, &labels)), [(40_000.0 + 4.0) / 2.0]);
    assert_close(&value(Loss::Bce.of(&output, &labels)), &[(200.0 + softplus(1.0)) / 2.0], 1e-6);
    Ok(())
}

#[test]
fn layers_and_their_gradients_are_pytorchs() -> Result<()> {
    type Layer = fn(&str, &Tensor) -> Result<Tensor>;
    let layers: [(&str, Layer); 15] = [
        ("group_norm", |name, x| GroupNorm::new(name, 2).forward(x)),
        ("transposed", |name, x| {
            ConvTranspose::new(name, 6, 3).stride(2).padding(1).output_padding(1).groups(2).forward(x)
        }),
        ("transposed_1d", |name, x| ConvTranspose::new(name, 2, 2).stride(2).bias(false).forward(x)),
        ("nearest", |_, x| Upsample::nearest(2).forward(x)),
        ("linear", |_, x| Upsample::linear(3).forward(x)),
        ("rnn", |name, x| Recurrent::rnn(name, 2).forward(x)),
        ("gru", |name, x| Recurrent::gru(name, 2).layers(2).forward(x)),
        ("lstm", |name, x| Recurrent::lstm(name, 2).layers(2).bidirectional(true).forward(x)),
        ("leaky_relu", |_, x| x.leaky_relu(0.2)),
        ("elu", |_, x| x.elu(1.5)),
        ("hard_sigmoid", |_, x| x.hard_sigmoid()),
        ("hard_swish", |_, x| x.hard_swish()),
        ("mish", |_, x| x.mish()),
        ("relu6", |_, x| x.relu6()),
        ("clamp", |_, x| x.clamp(-1.0, 2.0)),
    ];
    let sandbox = Sandbox::with_fixtures_in("options");
    let known = Weights::load(sandbox.path("layers.safetensors"))?;
    for (name, layer) in layers {
        let part = |part: &str| known.get(&format!("{name}.{part}")).unwrap();
        let x = Graph::new().with_weights(known.clone()).constant(part("x").clone());
        let y = layer(name, &x)?;
        let gradient = (&y * &y)?.sum_all()?.gradients(&[&x])?.remove(0);
        assert_close(&value(Ok(y)), &part("y").to_f64s(), 1e-5);
        assert_close(&value(Ok(gradient)), &part("gradient").to_f64s(), 1e-4);

        // As a model, it goes to ONNX and comes back.
        let rows = part("x").shape()[0];
        let data = polyreme::Data::from_arrays([("x", part("x").clone()), ("label", part("y").clone())])?;
        let loader = polyreme::DataLoader::new(data).batch_size(rows);
        let model = |x: &Tensor| layer(name, x)? * x.graph().parameter("one", &[1], polyreme::Init::Constant(1.0))?;
        let mut weights = Vec::from_iter(known.iter().map(|(name, array)| (name.to_owned(), array.clone())));
        weights.push(("one".to_owned(), Array::new(&[1], &[1f32])?));
        polyreme::Trainer::new(model, polyreme::optim::Optimizer::sgd(0.0))
            .weights(Weights::from_iter(weights))
            .loss(Loss::Mse)
            .save(sandbox.path("layer.onnx"))
            .fit(loader.clone(), polyreme::Length::Steps(1))?;
        let outputs = polyreme::Evaluator::new(polyreme::Onnx::load(sandbox.path("layer.onnx"))?).outputs(loader)?;
        assert_close(&outputs.to_f64s(), &part("y").to_f64s(), 1e-5);
    }
    Ok(())
}

#[test]
fn random_tensors_have_their_moments_and_are_new_in_each_run() -> Result<()> {
    type Draw = fn(&Tensor) -> Result<Tensor>;
    let draws: [(Draw, [f64; 2]); 4] = [
        (|x| x.uniform_like(), [0.5, 1.0 / 3.0]),
        (|x| x.normal_like(), [0.0, 1.0]),
        (|x| x.graph().uniform(&[100, 100]), [0.5, 1.0 / 3.0]),
        (|x| x.graph().normal(&[100, 100]), [0.0, 1.0]),
    ];
    for (draw, moments) in draws {
        let x = Graph::new().constant(Array::zeros(DType::F32, &[100, 100])?);
        let (runs, _) = run(&draw(&x)?, 2)?;
        let moment = |power| runs[0].iter().map(|number| number.powi(power)).sum::<f64>() / 1e4;
        assert_close(&[moment(1), moment(2)], &moments, 0.04);
        assert!(runs[0] != runs[1]);
    }
    Ok(())
}

#[test]
fn a_graph_lists_the_weights_that_learn() -> Result<()> {
    let graph = Graph::new();
    let x = graph.constant(noise(0, &[4, 3]));
    BatchNorm::new("norm").forward(&Linear::new("first", 2).forward(&x)?)?;
    let names = Vec::from_iter(graph.parameters()?.into_iter().map(|(name, _)| name));
    assert_eq!(names, ["first.weight", "first.bias", "norm.weight", "norm.bias"]);
    Ok(())
}

#[test]
fn a_gradient_check_names_the_element_that_is_wrong() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let inputs = [noise(1, &[2, 3]).cast(dtype)?, noise(2, &[3, 4]).cast(dtype)?];
        check_gradient(|x| x[0].matmul(&x[1])?.mish(), &inputs)?;
        let lacking = |x: &[Tensor]| {
            let last = x[1].narrow(0, 2, 1)?.detach()?;
            x[0].matmul(&Tensor::concat(&[&x[1].narrow(0, 0, 2)?, &last], 0)?)
        };
        let error = check_gradient(lacking, &inputs).unwrap_err().to_string();
        assert!(error.contains("element 8 of input 1 is 0"), "{error}");
    }
    Ok(())
}
