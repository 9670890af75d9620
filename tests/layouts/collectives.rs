//! The user's own collectives, against plain arithmetic.

use polyreme::{Array, DType, Executor, Graph, Layout, Result, Scope, Tensor};

use crate::{gpus, places};

/// What `build` makes on each replica of `x[i] = 100 * replica + i % 7`, and the gradient of its square's sum.
fn run(layout: &Layout, len: usize, build: &dyn Fn(&Tensor) -> Result<Tensor>, slope: bool) -> Result<Vec<f64>> {
    let graph = Graph::new();
    let base =
        graph.constant(Array::from_f64s(DType::F64, &[len], &(0..len).map(|at| (at % 7) as f64).collect::<Vec<_>>())?);
    let x = (base + (graph.replica()? * 100)?.cast(DType::F64)?)?;
    let y = build(&x)?;
    let seen = if slope { (y.pow(2)?.sum_all()? / 2)?.gradients(&[&x])?.remove(0) } else { y }.all_gather()?;
    Ok(Executor::new(layout)?.run(&graph.finish()?, &mut Scope::new(), &[], &[&seen])?.values()?[0].to_f64s())
}

#[test]
fn each_collective_and_its_gradient_is_right_on_any_number_of_replicas() -> Result<()> {
    let cpus = [(1, 3), (2, 1), (3, 5000), (4, 2), (5, 3000), (7, 0), (7, 1300)]
        .map(|(count, each)| (places(count).sequential(count == 4), count, each));
    let gpus = [
        ("cuda:0,cuda:1,cuda:2", false),
        ("cuda:2,cuda:1,cuda:0", false),
        ("cuda:0,cpu,cuda:1", false),
        ("cuda:1,cuda:0,cpu", true),
    ]
    .map(|(places, sequential)| Some((gpus(places)?.sequential(sequential), 3, 50)));
    for (layout, count, each) in cpus.into_iter().chain(gpus.into_iter().flatten()) {
        let len = count * each;
        let last = count - 1;
        let x = |replica: usize, at: usize| (100 * replica + at % 7) as f64;
        let sum = |at: usize| (0..count).map(|replica| x(replica, at)).sum::<f64>();
        let check = |build: &dyn Fn(&Tensor) -> Result<Tensor>,
                     slope: bool,
                     made: usize,
                     expected: &dyn Fn(usize, usize) -> f64| {
            let expected: Vec<f64> =
                (0..count).flat_map(|replica| (0..made).map(move |at| expected(replica, at))).collect();
            run(&layout, len, build, slope).map(|actual| assert!(actual == expected, "{count} replicas of {len}"))
        };
        check(&|x| x.all_reduce(), false, len, &|_, at| sum(at))?;
        check(&|x| x.all_reduce(), true, len, &|_, at| count as f64 * sum(at))?;
        check(&|x| x.all_reduce_max(), false, len, &|_, at| x(last, at))?;
        check(&|x| x.reduce_scatter(), false, each, &|replica, at| sum(replica * each + at))?;
        check(&|x| x.reduce_scatter(), true, len, &|_, at| sum(at))?;
        check(&|x| x.all_gather(), false, count * len, &|_, at| x(at / len, at % len))?;
        check(&|x| x.all_gather(), true, len, &|replica, at| count as f64 * x(replica, at))?;
        check(&|x| x.broadcast_from(last), false, len, &|_, at| x(last, at))?;
        check(&|x| x.broadcast_from(last), true, len, &|replica, at| {
            if replica == last { count as f64 * x(last, at) } else { 0.0 }
        })?;
        check(&|x| x.send(last, 0), false, len, &|replica, at| x(if replica == 0 { last } else { replica }, at))?;
        let uses = |replica: usize| 1 + usize::from(replica == last) - usize::from(replica == 0);
        check(&|x| x.send(last, 0), true, len, &|replica, at| uses(replica) as f64 * x(replica, at))?;
    }
    Ok(())
}

#[test]
fn collectives_work_in_loops() -> Result<()> {
    let grow =
        |x: &Tensor| polyreme::while_loop(x.clone(), |x| x.max(&[0])?.all_reduce_max()?.less(1000), |x| x.all_reduce());
    assert_eq!(run(&places(3), 1, &grow, false)?, [2700.0; 3]);
    Ok(())
}

#[test]
fn a_collective_that_cannot_be_is_refused() {
    let refusal = |build: &dyn Fn(&Tensor) -> Result<Tensor>| run(&places(2), 3, build, false).unwrap_err().to_string();
    assert!(refusal(&|x| x.reduce_scatter()).contains("a first axis of 3 does not fall into 2 equal parts"));
    assert!(refusal(&|x| x.send(0, 2)).contains("there is no replica 2 among 2"));
}
