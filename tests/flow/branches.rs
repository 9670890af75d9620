use polyreme::nn::dropout;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, ErrorKind, Executor, Graph, Result, Tensor, cond, while_loop};

use crate::{assert_refused, layouts, traced};

fn either(choice: &Tensor) -> Result<Tensor> {
    cond(choice, || Ok(Array::new(&[1, 2], &[1i32, 2])?.into()), || Ok(Array::new(&[3, 1], &[0.5f32; 3])?.into()))
}

#[test]
fn what_follows_branches_of_different_types_is_planned_for_each_and_writes_happen_once() -> Result<()> {
    let graph = Graph::new();
    let a = graph.input("a", DType::Bool, &[])?;
    let b = graph.input("b", DType::Bool, &[])?;
    let runs = graph.variable("runs", Array::scalar(0i64))?;
    runs.store(&(runs.load()? + 1)?)?;
    let nested = cond(&b, || either(&a.equal(0)?)?.cast(DType::I32)?.sum_all(), || Ok(Tensor::scalar(-1i32)))?;
    let sum = (either(&a)? * 3)?.sum_all()?;
    let program = graph.finish()?;
    for layout in layouts() {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&program)?;
        for (a, b) in [(true, true), (false, true), (true, false), (true, true)] {
            let fetched = executor
                .run(&program, &mut scope, &[("a", &Array::scalar(a)), ("b", &Array::scalar(b))], &[&sum, &nested])?
                .values()?;
            assert_eq!(
                fetched,
                [
                    if a { Array::scalar(9i32) } else { Array::scalar(4.5f32) },
                    Array::scalar(if !b {
                        -1
                    } else if a {
                        0
                    } else {
                        3i32
                    })
                ]
            );
        }
        assert_eq!(scope.get("runs"), Ok(Array::scalar(4i64)));
    }
    Ok(())
}

#[test]
fn a_loop_can_swap_its_state_and_its_condition_runs_once_more_than_its_body() -> Result<()> {
    let results = traced(&[Array::scalar(1i64), Array::scalar(2i64)], |graph, x| {
        let tests = graph.variable("tests", Array::scalar(0i64))?;
        let counted = |_: &_| tests.store(&(tests.load()? + 1)?).and_then(|()| tests.load()?.less(4));
        let (a, b) = while_loop((x[0].clone(), x[1].clone()), counted, |(a, b)| Ok((b, a)))?;
        Ok(vec![a, b, tests.load()?])
    });
    assert_eq!(results?, [[2.0], [1.0], [4.0]]);
    Ok(())
}

#[test]
fn dropout_in_a_loop_draws_anew_on_each_trip() -> Result<()> {
    let sums = traced(&[Array::scalar(0i64), Array::new(&[64], &[0.5f32; 64])?], |_, x| {
        Ok(vec![
            while_loop(
                (x[0].clone(), (&x[1] * 0)?),
                |(i, _)| i.less(2),
                |(i, sum)| Ok(((i + 1)?, (sum + dropout(&x[1], 0.5)?)?)),
            )?
            .1,
        ])
    })?;
    assert!([0.0, 1.0, 2.0].iter().all(|kept| sums[0].contains(kept)), "{sums:?}");
    Ok(())
}

#[test]
fn an_endless_loop_can_be_cancelled_and_the_executor_runs_again() -> Result<()> {
    for with_channel in [false, true] {
        let graph = Graph::new();
        let step = graph.input("step", DType::I64, &[])?;
        with_channel.then(|| graph.channel(DType::U8, &[], 0)).transpose()?;
        let count = while_loop(step.clone(), |i| i.less(10), |i| i + &step)?;
        let program = graph.finish()?;
        for layout in layouts() {
            let mut executor = Executor::new(&layout)?;
            let canceller = executor.canceller();
            let mut run = |step: i64| {
                executor
                    .run(&program, &mut Default::default(), &[("step", &Array::scalar(step))], &[&count])
                    .and_then(|outcome| outcome.values()?[0].item())
            };
            std::thread::spawn(move || {
                std::thread::sleep(std::time::Duration::from_millis(30));
                canceller.cancel();
            });
            assert_eq!((run(0).unwrap_err().kind(), run(3)?), (ErrorKind::Cancelled, 12.0));
        }
    }
    Ok(())
}

#[test]
fn mistakes_are_named() {
    let refused = |build: fn(&Graph, &Tensor) -> Result<Tensor>, cause| {
        assert_refused(traced(&[Array::scalar(true)], |graph, x| Ok(vec![build(graph, &x[0])?])), cause)
    };
    refused(|_, p| cond(&p.cast(DType::F32)?, || Ok(p.clone()), || Ok(p.clone())), "must be a single bool, not f32[]");
    refused(
        |_, p| while_loop(p.clone(), |p| p.cast(DType::Bool), |p| p.cast(DType::I32)),
        "(bool[], bool[]) and (bool[], i32[])",
    );
    refused(|_, p| cond(p, || p.unsqueeze(0), || Ok(p.clone()))?.equal(0), "can only be fetched");
    refused(
        |_, p| while_loop(p.clone(), |p| Ok(p.clone()), |p| either(&p)?.sum_all()?.less(0)),
        "both branches of a cond must give the same types",
    );
    refused(|graph, p| graph.channel(DType::U8, &[], 0).and(either(p)), "after a go block or a channel");
    refused(|_, p| p.item().map(Tensor::scalar), "it is traced");
    refused(|_, p| cond(p, || Optimizer::sgd(0.1).minimize(p), || Ok(())).map(|()| p.clone()), "cannot be inside cond");
    refused(
        |_, p| {
            let mut leaked = Vec::new();
            cond(p, || p.equal(0).map(|inner| leaked.push(inner)), || Ok(()))?;
            leaked[0].equal(0)
        },
        "block that has ended",
    );
}

#[test]
fn a_graph_goes_on_after_an_error_in_a_block() -> Result<()> {
    let results = traced(&[Array::scalar(true)], |_, p| {
        assert!(cond(&p[0], || p[0].sqrt(), || p[0].equal(0)).is_err());
        Ok(vec![p[0].equal(0)?])
    });
    assert_eq!(results?, [[0.0]]);
    Ok(())
}
