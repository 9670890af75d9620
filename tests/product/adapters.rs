//! Adapters for models in Rust and in ONNX.

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Evaluator, Init, Length, Lora, Onnx, Result, Tensor, Trainer, Weights};

use crate::sandbox::{Sandbox, assert_close, labels, noise};

fn data() -> Data {
    Data::from_arrays([("x", noise(0, &[8, 5])), ("label", labels(8, 3))]).unwrap()
}

fn loader() -> DataLoader {
    DataLoader::new(data())
}

/// The weight of `twice` is also used in a way that is no product.
fn model(x: &Tensor) -> Result<Tensor> {
    let hidden = Linear::new("first", 4).inputs_first(true).forward(x)?.tanh()?;
    let hidden = Linear::new("twice", 4).bias(false).forward(&hidden)?;
    let sums = x.graph().parameter("twice.weight", &[4, 4], Init::Constant(0.0))?.sum(&[0])?;
    Linear::new("head", 3).forward(&(hidden + sums)?.tanh()?)
}

/// The same, with adapters of rank 2 and alpha 5 written out.
fn written_out(x: &Tensor) -> Result<Tensor> {
    let parameter = |name: &str, shape: &[usize]| x.graph().parameter(name, shape, Init::Constant(0.0));
    let change = |layer: &str, inputs: usize| {
        let down = parameter(&format!("{layer}.lora_A.weight"), &[2, inputs])?;
        parameter(&format!("{layer}.lora_B.weight"), &[4, 2])?.matmul(&down)? * 2.5
    };
    let first = (parameter("first.weight", &[5, 4])? + change("first", 5)?.transpose(0, 1)?)?;
    let twice = (parameter("twice.weight", &[4, 4])? + change("twice", 4)?)?;
    let hidden = (x.matmul(&first)? + parameter("first.bias", &[4])?)?.tanh()?;
    let hidden = (hidden.matmul(&twice.transpose(0, 1)?)? + twice.sum(&[0])?)?;
    Linear::new("head", 3).forward(&hidden.tanh()?)
}

#[test]
fn a_rust_model_learns_as_if_its_adapters_were_written_out() -> Result<()> {
    let lora = || Lora::new(2).alpha(5.0);
    let unchanged = |trainer: Trainer| trainer.fit(loader(), Length::Steps(1)).map(|report| report.weights);
    let own = unchanged(Trainer::new(model, Optimizer::sgd(0.0)))?;
    let factors: Weights = unchanged(Trainer::new(model, Optimizer::sgd(0.0)).lora(lora()))?;
    let all: Weights = own.iter().chain(factors.iter()).map(|(name, array)| (name, array.clone())).collect();

    let trainer = Trainer::new(written_out, Optimizer::sgd(0.5)).weights(all).train_only("*.lora_*");
    let expected = trainer.fit(loader(), Length::Steps(4))?.weights;
    let adapted = Trainer::new(model, Optimizer::sgd(0.5)).lora(lora()).fit(loader(), Length::Steps(4))?.weights;
    assert_eq!(adapted.iter().count(), 4);
    for (name, array) in adapted.iter() {
        assert_ne!(Some(array), factors.get(name));
        assert_close(&array.to_f64s(), &expected.get(name).unwrap().to_f64s(), 1e-5);
    }
    Ok(())
}

#[test]
fn an_adapter_and_the_weights_that_it_is_merged_into_give_what_training_gave() -> Result<()> {
    let sandbox = Sandbox::new();
    let train = |path: &str| -> Result<f64> {
        let trainer = Trainer::new(model, Optimizer::adam(0.1)).lora(Lora::new(2).targets("first").targets("h*"));
        let report = trainer.eval_data(data()).save(sandbox.path(path)).fit(loader(), Length::Steps(3))?;
        Ok(report.evaluation.unwrap().loss)
    };
    let expected = [train("adapter")?, train("merged.safetensors")?, train("merged.onnx")?];
    let losses = [
        Evaluator::new(model).lora(Lora::load(sandbox.path("adapter"))?).run(loader())?.loss,
        Evaluator::new(model).weights(Weights::load(sandbox.path("merged.safetensors"))?).run(loader())?.loss,
        Evaluator::new(Onnx::load(sandbox.path("merged.onnx"))?).run(loader())?.loss,
    ];
    assert_close(&losses, &expected, 1e-5);
    assert!(expected[0] < Evaluator::new(model).run(loader())?.loss - 0.01);
    Ok(())
}

#[test]
fn every_export_of_a_module_gets_the_same_adapters_by_its_pytorch_names() -> Result<()> {
    let sandbox = Sandbox::with_fixtures_in("modules");
    let mut adapters = Vec::new();
    for way in ["legacy", "dynamo", "unoptimized"] {
        let model = format!("tied-{way}.onnx --data tied.npz");
        let train = format!(
            "train {model} --eval-data tied.npz --lora 2 --lora-targets first --lora-targets second --steps 3 --lr 0.1"
        );
        let trained = sandbox.run(&format!("{train} --save {way}"));
        sandbox.run(&format!("{train} --save {way}.onnx"));
        for flags in [format!("{model} --adapter {way}"), format!("{way}.onnx --data tied.npz")] {
            assert!(trained.ends_with(&sandbox.run(&format!("eval {flags}"))), "{flags}");
        }
        adapters.push(Weights::load(sandbox.path(way).join("adapter_model.safetensors"))?);
    }

    let numbers = |weights: &Weights| Vec::from_iter(weights.iter().map(|(_, array)| array).flat_map(Array::to_f64s));
    for adapter in &adapters {
        assert_eq!(adapter.get("base_model.model.second.lora_B.weight").unwrap().shape(), [4, 2]);
        assert_close(&numbers(adapter), &numbers(&adapters[0]), 1e-4);
    }
    Ok(())
}
