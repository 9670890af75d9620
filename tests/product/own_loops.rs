//! What a training loop that is not the trainer's needs, and where one can steer the trainer's.

use polyreme::models::BuiltIn;
use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{
    Array, Batch, Checkpoints, Data, DataLoader, Evaluator, Executor, Graph, Init, Layout, Length, Loss, Model, Onnx,
    Result, Trainer, Weights,
};

use crate::sandbox::{Sandbox, assert_close, noise};

fn digits() -> DataLoader {
    DataLoader::new(Data::digits()).batch_size(64)
}

#[test]
fn an_imported_model_trains_in_a_loop_as_in_the_trainer_and_is_saved() -> Result<()> {
    let sandbox = Sandbox::new();
    sandbox.run("train --steps 1 --save first.onnx");
    let model = Onnx::load(sandbox.path("first.onnx"))?;
    let optimizer = Optimizer::adam(0.01);
    let loader = digits();
    let graph = Graph::new();
    let loss = Loss::CrossEntropy;
    let batch = Batch::new(graph.clone(), &loader, &loss)?;
    optimizer.minimize(&loss.of(&model.forward(&batch)?, &batch.get("label")?)?)?;
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new())?;
    let mut scope = executor.start(&program)?;
    loader.start(&mut scope)?;
    (0..5).try_for_each(|_| executor.run(&program, &mut scope, &[], &[]).map(drop))?;
    model.clone().with_weights(&executor.weights(&program, &scope)?)?.save(sandbox.path("second.onnx"))?;

    let expected = Trainer::new(model, optimizer).fit(digits(), Length::Steps(5))?.evaluation.unwrap();
    let saved = Evaluator::new(Onnx::load(sandbox.path("second.onnx"))?);
    assert_close(&[saved.run(DataLoader::new(Data::digits().test().unwrap().clone()))?.loss], &[expected.loss], 1e-5);
    Ok(())
}

#[test]
fn an_eager_graph_goes_on_from_saved_weights() -> Result<()> {
    let output = |graph: &Graph| Linear::new("line", 2).forward(&graph.constant(noise(0, &[3, 4])))?.to_array();
    let first = Graph::eager().seed(1);
    let other = Graph::eager().seed(2);
    let expected = output(&first)?;
    assert_ne!(output(&other)?, expected);
    assert_eq!(output(&Graph::eager().seed(2).with_weights(first.weights()?))?, expected);
    Ok(())
}

#[test]
fn two_optimizers_keep_to_their_weights_and_count_their_own_steps() -> Result<()> {
    let graph = Graph::eager();
    let loss = || graph.parameter("a", &[], Init::Constant(1.0))? * graph.parameter("b", &[], Init::Constant(2.0))?;
    Optimizer::adam(0.25).minimize_only(&loss()?, "a")?;
    Optimizer::adam(0.5).minimize_only(&loss()?, "b")?;
    // Adam's first step is as long as its rate.
    assert_close(
        &graph.weights()?.iter().flat_map(|(_, weight)| weight.to_f64s()).collect::<Vec<_>>(),
        &[0.75, 1.5],
        1e-6,
    );
    assert!(Optimizer::adam(0.5).minimize_only(&loss()?, "c").is_err());
    Ok(())
}

#[test]
fn training_stops_early_and_still_saves() -> Result<()> {
    let sandbox = Sandbox::new();
    let mut evaluations = 0;
    let mut events = [0; 2];
    let [first, second] = &mut events;
    let trainer = Trainer::new(BuiltIn::Mlp, Optimizer::adam(1e-3)).save(sandbox.path("best.safetensors"));
    let trainer = trainer.on_event(|_| *first += 1).on_event(|_| *second += 1).stop_when(|_| {
        evaluations += 1;
        evaluations == 2
    });
    let report = trainer.fit(digits(), Length::Epochs(50))?;
    assert!(report.last_step.epoch == 2 && report.evaluation.is_some() && sandbox.path("best.safetensors").exists());
    assert_eq!(events, [report.last_step.step + 2; 2]);
    Ok(())
}

#[test]
fn a_loaders_own_seed_goes_before_the_trainers() -> Result<()> {
    let loss = |loader| {
        Ok(Trainer::new(BuiltIn::Mlp, Optimizer::sgd(0.1)).seed(3).fit(loader, Length::Steps(1))?.last_step.loss)
    };
    let losses: Vec<f64> =
        [digits(), digits().seed(3), digits().seed(4)].into_iter().map(loss).collect::<Result<_>>()?;
    assert!(losses[0] == losses[1] && losses[1] != losses[2]);
    Ok(())
}

#[test]
fn a_loop_goes_on_with_its_state_and_its_place_in_the_data() -> Result<()> {
    let graph = Graph::new();
    let loader = digits();
    let loss = Loss::CrossEntropy;
    let batch = Batch::new(graph.clone(), &loader, &loss)?;
    Optimizer::adam(0.01).minimize(&loss.of(&BuiltIn::Mlp.forward(&batch)?, &batch.get("label")?)?)?;
    let program = graph.finish()?;
    let train = |from: Option<&Weights>, steps: std::ops::Range<usize>| {
        let mut executor = Executor::new(&Layout::new())?;
        let mut scope = executor.start(&program)?;
        from.map_or(Ok(()), |variables| scope.restore(variables))?;
        loader.start_at(&mut scope, 1, steps.start)?;
        steps.into_iter().try_for_each(|_| executor.run(&program, &mut scope, &[], &[]).map(drop))?;
        executor.variables(&scope)
    };
    let half = train(None, 0..3)?;
    assert!(train(Some(&half), 3..6)? == train(None, 0..6)?);
    let renamed = half.iter().map(|(name, array)| (format!("module.{name}"), array.clone())).collect();
    assert!(train(Some(&renamed), 3..6).is_err() && train(None, 99..100).is_err());
    Ok(())
}

#[test]
fn an_evaluations_generator_gets_the_same_epoch_after_a_resume() -> Result<()> {
    let loss = |lengths: &[u64]| {
        let sandbox = Sandbox::new();
        let digits_fields = Data::digits().fields().to_vec();
        let fit = |&steps: &u64| {
            let fields = digits_fields.clone();
            let sample = move |epoch: u64| {
                fields
                    .iter()
                    .map(|field| {
                        Array::from_f64s(field.dtype, &field.shape, &vec![epoch as f64; field.shape.iter().product()])
                    })
                    .collect()
            };
            let data = Data::from_samples(&digits_fields, move |epoch| [sample(epoch)]);
            let trainer = Trainer::new(BuiltIn::Mlp, Optimizer::sgd(0.1))
                .checkpoints(Checkpoints::new(sandbox.path("run")).resume(true));
            Ok(trainer.eval_data(data).fit(digits().batch_size(800), Length::Steps(steps))?.evaluation.unwrap().loss)
        };
        lengths.iter().map(fit).collect::<Result<Vec<f64>>>().map(|losses| losses[losses.len() - 1])
    };
    let whole = loss(&[6])?;
    assert_eq!([loss(&[2, 6])?, loss(&[3, 6])?, loss(&[6, 6])?], [whole; 3]);
    Ok(())
}
