use polyreme::nn::{BatchNorm, Conv, Linear, Pool};
use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Graph, Length, Loss, Result, Tensor, Trainer};

use crate::{assert_close, assert_refused};

fn model(x: &Tensor) -> Result<Tensor> {
    let x = BatchNorm::new("norm").forward(&Conv::new("conv", 16, 3).bias(false).forward(x)?)?.relu()?;
    Linear::new("head", 10).forward(&Pool::max(2).forward(&x)?.flatten(1)?)
}

#[test]
fn an_eager_loop_trains_as_the_trainer_does() -> Result<()> {
    let mut loader = DataLoader::new(Data::digits()).batch_size(400);
    let optimizer = Optimizer::sgd(0.1).momentum(0.9).clip_norm(1.0);
    let planned = Trainer::new(model, optimizer.clone()).fit(loader.clone(), Length::Epochs(2))?.weights;
    let graph = Graph::eager();
    for _ in 0..2 {
        for batch in &mut loader {
            let batch = batch?;
            let logits = model(&graph.constant(batch.arrays()[0].clone()))?;
            optimizer.minimize(&Loss::CrossEntropy.of(&logits, &batch.get("label")?)?)?;
        }
    }
    let [eager, planned] =
        [graph.weights()?, planned].map(|weights| weights.iter().map(|(_, array)| array.to_f64s()).collect::<Vec<_>>());
    assert_close(&eager, &planned);
    Ok(())
}

#[test]
fn backward_adds_up_over_uses_and_calls_and_stops_at_detach() -> Result<()> {
    let x = Tensor::from(Array::new(&[2], &[2f32, 3.0])?).requires_grad()?;
    let parts = x.split(0, &[1, 1])?;
    let loss = ((&parts[0] * &parts[1])? + (&parts[0] * x.detach()?)?)?.sum_all()?;
    loss.backward()?;
    loss.backward()?;
    assert_eq!(loss.gradients(&[&parts[1]])?[0].item()?, 4.0);
    assert_eq!(x.take_grad().unwrap().to_array()?.to_f64s(), [2.0 * (6.0 + 5.0), 2.0 * 4.0]);
    assert!(x.take_grad().is_none());
    Ok(())
}

#[test]
fn a_long_history_needs_no_deep_stack() -> Result<()> {
    let x = Tensor::scalar(1f32).requires_grad()?;
    (0..20_000).try_fold(x.clone(), |sum, _| sum + &x)?.backward()?;
    assert_eq!(x.take_grad().unwrap().item()?, 20_001.0);
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let plain = Tensor::scalar(1f32);
    let vector = Tensor::from(Array::new(&[1, 2], &[1f32; 2])?);
    assert_refused(plain.backward(), "no tensor that requires a gradient");
    assert_refused(plain.gradients(&[&plain]), "requires_grad");
    assert_refused(vector.requires_grad()?.backward(), "only a float scalar");
    assert_refused(Linear::new("head", 2).forward(&vector), "Graph::eager()");
    assert_refused(Graph::new().constant(Array::scalar(1f32)) + plain.requires_grad()?, "detach it");
    assert_refused(vector.take(1, &Tensor::scalar(2i64)), concat!("at ", file!()));
    Ok(())
}
