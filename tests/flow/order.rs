//! A program sees each store and each step of an optimizer where it was recorded, as eager mode does.

use polyreme::optim::Optimizer;
use polyreme::{Array, Graph, Init, Result, Tensor, Variable, cond, while_loop};

use crate::{assert_close, assert_refused, traced};

/// The weight of this name, which starts as 1.
fn weight(graph: &Graph, name: &str) -> Result<Tensor> {
    graph.parameter(name, &[], Init::Constant(1.0))
}

/// The variable that holds that weight.
fn variable(graph: &Graph, name: &str) -> Result<Variable> {
    weight(graph, name)?;
    graph.variable(name, Array::scalar(1f32))
}

fn truth(graph: &Graph, truth: bool) -> Tensor {
    graph.constant(Array::scalar(truth))
}

#[track_caller]
fn assert_both_give(expected: &[f64], build: impl Fn(&Graph) -> Result<Vec<Tensor>>) -> Result<()> {
    let eager: Vec<f64> = build(&Graph::eager())?.iter().map(Tensor::item).collect::<Result<_>>()?;
    assert_close(&[eager], &[expected.to_vec()]);
    assert_close(&traced(&[], |graph, _| build(graph))?, &[expected.to_vec()]);
    Ok(())
}

#[test]
fn a_second_step_starts_from_the_first() -> Result<()> {
    assert_both_give(&[1.0, 0.9, 0.89], |graph| {
        let mut seen = vec![weight(graph, "w")?];
        for rate in [0.1, 0.01] {
            Optimizer::sgd(rate).minimize(&weight(graph, "w")?)?;
            seen.push(weight(graph, "w")?);
        }
        Ok(seen)
    })
}

#[test]
fn a_loss_from_before_a_step_has_its_own_gradient_and_moves_the_new_weight() -> Result<()> {
    assert_both_give(&[0.78], |graph| {
        let loss = weight(graph, "w")?.pow(2)?;
        Optimizer::sgd(0.1).minimize(&loss)?;
        Optimizer::sgd(0.01).minimize(&loss)?;
        Ok(vec![weight(graph, "w")?])
    })
}

#[test]
fn the_gradients_of_a_weights_old_and_new_values_add_up() -> Result<()> {
    assert_both_give(&[0.71], |graph| {
        let old = weight(graph, "w")?;
        Optimizer::sgd(0.1).minimize(&old)?;
        Optimizer::sgd(0.1).minimize(&(weight(graph, "w")? * &old)?)?;
        Ok(vec![weight(graph, "w")?])
    })
}

#[test]
fn a_store_that_is_skipped_takes_no_gradient_away() -> Result<()> {
    assert_both_give(&[0.8], |graph| {
        let before = weight(graph, "w")?;
        cond(&truth(graph, false), || variable(graph, "w")?.store(&Tensor::scalar(5f32)), || Ok(()))?;
        Optimizer::sgd(0.1).minimize(&(before + weight(graph, "w")?)?)?;
        Ok(vec![weight(graph, "w")?])
    })
}

#[test]
fn a_weight_without_a_gradient_does_not_decay() -> Result<()> {
    assert_both_give(&[0.85, 1.0, 1.0, 1.0, 1.0], |graph| {
        let taken = cond(&truth(graph, true), || weight(graph, "taken"), || weight(graph, "skipped"))?;
        let looped = while_loop(taken, |x| x.less(0), |x| x * weight(graph, "no trips")?)?;
        let constants = (weight(graph, "detached")?.detach()? + weight(graph, "rounded")?.round()?)?;
        Optimizer::sgd(0.1).weight_decay(0.5).minimize(&(looped + constants)?)?;
        ["taken", "skipped", "no trips", "detached", "rounded"].iter().map(|name| weight(graph, name)).collect()
    })
}

#[test]
fn a_store_in_one_branch_shows_after_it_and_not_in_the_other() -> Result<()> {
    for (first, expected) in [(true, [0.0, 5.0]), (false, [1.0, 1.0])] {
        assert_both_give(&expected, |graph| {
            let w = variable(graph, "w")?;
            let store = || w.store(&Tensor::scalar(5f32)).map(|()| Tensor::scalar(0f32));
            let result = cond(&truth(graph, first), store, || weight(graph, "w"))?;
            Ok(vec![result, weight(graph, "w")?])
        })?;
    }
    Ok(())
}

#[test]
fn a_use_that_no_gradient_could_reach_is_refused() -> Result<()> {
    let graph = Graph::new();
    let w = variable(&graph, "w")?;
    let double = || w.store(&(weight(&graph, "w")? * 2)?);

    let after = cond(&truth(&graph, true), || double().and_then(|()| weight(&graph, "w")), || w.load());
    assert_refused(after, "after a store to it in the same cond or while");
    let each_trip = while_loop((), |()| w.load()?.less(9), |()| double());
    assert_refused(each_trip, "in a loop that uses it");
    Ok(())
}
