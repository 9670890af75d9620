//! The gradients of recorded control flow, against those of the same function run eagerly, which unrolls it.

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Length, Result, Tensor, Trainer, cond, to_static, while_loop};

use crate::{assert_close, traced};

/// `function` takes two vectors and a number of trips.
fn check(function: fn(Tensor, Tensor, Tensor) -> Result<Tensor>) -> Result<()> {
    let both = |x: &[Tensor]| {
        let y = function(x[0].clone(), x[1].clone(), x[2].clone())?.sum_all()?;
        Ok([y.gradients(&[&x[0], &x[1]])?, vec![y]].concat())
    };
    for trips in [0, 1, 2, 7] {
        let inputs =
            [Array::new(&[3], &[0.3, -1.2, 0.8])?, Array::new(&[3], &[0.9, 0.4, -0.7])?, Array::scalar(trips as i64)];
        let [x, w, n] = inputs.clone().map(Tensor::from);
        let unrolled: Vec<Vec<f64>> = both(&[x.requires_grad()?, w.requires_grad()?, n])?
            .iter()
            .map(|tensor| Ok(tensor.to_array()?.to_f64s()))
            .collect::<Result<_>>()?;
        assert_close(&traced(&inputs, |_, x| both(x))?, &unrolled);
    }
    Ok(())
}

#[test]
fn a_loop_with_a_captured_weight_and_overwritten_variables() -> Result<()> {
    #[to_static]
    fn function(mut x: Tensor, w: Tensor, trips: Tensor) -> Result<Tensor> {
        let mut previous = x.clone();
        let mut overwritten = w.clone();
        for _ in 0..trips {
            overwritten = (&x * &x)?;
            (previous, x) = (x.clone(), ((&x * &w)?.sin()? + &previous)?);
        }
        (x * overwritten)? + w
    }
    check(function)
}

#[test]
fn nested_loops_and_branches_whose_trips_depend_on_the_data() -> Result<()> {
    #[to_static]
    fn function(mut x: Tensor, mut w: Tensor, trips: Tensor) -> Result<Tensor> {
        for trip in 0..trips {
            while x.abs()?.sum_all()? < 3 {
                x = ((&x * 1.3)? + (&w * 0.1)?)?;
            }
            if trip == 5 {
                break;
            } else if x.sum_all()? > 0 {
                x = (&x * &w)?;
                continue;
            }
            w = (&w + x.tanh()?)?;
            x = (&x * -0.5)?;
        }
        x * w
    }
    check(function)
}

#[test]
fn no_nan_leaks_from_a_branch_not_taken_or_from_state_that_is_not_used() -> Result<()> {
    #[to_static]
    fn function(x: Tensor, mut w: Tensor, trips: Tensor) -> Result<Tensor> {
        let mut unused = x.clone();
        for _ in 0..trips {
            unused = (unused * &w)?.log()?;
            (w, unused) = if x.min(&[0])? > 0 { ((x.sqrt()? / 0)?, x.clone()) } else { ((&w * &x)?, unused.sqrt()?) };
        }
        w + &x
    }
    check(function)
}

#[test]
fn the_backward_pass_sees_variables_as_they_were_and_does_not_write_them_again() -> Result<()> {
    let results = traced(&[Array::scalar(1f32), Array::scalar(0i64)], |graph, x| {
        let factor = graph.variable("factor", Array::scalar(2f32))?;
        let trip = |(y, i): (Tensor, Tensor)| {
            let y = (y * factor.load()?)?;
            cond(&i.less(2)?, || factor.store(&(factor.load()? + 1)?), || Ok(()))?;
            Ok((y, (i + 1)?))
        };
        let (y, _) = while_loop((x[0].clone(), x[1].clone()), |(_, i)| i.less(4), trip)?;
        let after = factor.load()?;
        factor.store(&Tensor::scalar(100f32))?;
        Ok(vec![y.gradients(&[&x[0]])?.remove(0), after, factor.load()?])
    });
    assert_eq!(results?, [[2.0 * 3.0 * 4.0 * 4.0], [4.0], [100.0]]);
    Ok(())
}

#[test]
fn layers_inside_control_flow_train_and_survive_onnx() -> Result<()> {
    #[to_static]
    fn model(images: &Tensor) -> Result<Tensor> {
        let mut x = Linear::new("in", 16).forward(&images.flatten(1)?)?;
        let mut left = images.max(&[0, 1, 2, 3])?;
        while left > 0.3 {
            if x.mean_all()? > -100 {
                x = (&x + Linear::new("again", 16).forward(&x)?.tanh()?)?;
            }
            left = (left / 2)?;
        }
        Linear::new("head", 10).forward(&x)
    }
    let folder = tempfile::tempdir().unwrap();
    let loader = DataLoader::new(Data::digits());
    let path = folder.path().join("model.onnx");
    let trained = Trainer::new(model, Optimizer::adam(0.01)).save(&path).fit(loader.clone(), Length::Epochs(3))?;
    assert!(trained.evaluation.unwrap().accuracy.unwrap() > 0.85);
    let original =
        Trainer::new(model, Optimizer::sgd(0.1)).weights(trained.weights).fit(loader.clone(), Length::Steps(5))?;
    let imported = Trainer::new(polyreme::Onnx::load(&path)?, Optimizer::sgd(0.1)).fit(loader, Length::Steps(5))?;
    let [original, imported] =
        [original, imported].map(|report| report.weights.iter().map(|(_, array)| array.to_f64s()).collect::<Vec<_>>());
    assert_close(&imported, &original);
    Ok(())
}
