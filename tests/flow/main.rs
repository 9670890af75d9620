//! Control flow, channels, eager mode and `#[to_static]`.

mod branches;
mod channels;
mod converted;
mod eager;
mod gradients;
mod order;
mod random_programs;
mod shared_scopes;

use polyreme::{Array, Executor, Graph, Layout, Result, Tensor};

fn layouts() -> [Layout; 3] {
    [Layout::new().sequential(true), Layout::new().threads(1), Layout::new().threads(3)]
}

/// Feeds `inputs` to what `build` makes of them, in each executor. All must give the same values, or the same error.
fn traced(inputs: &[Array], build: impl FnOnce(&Graph, &[Tensor]) -> Result<Vec<Tensor>>) -> Result<Vec<Vec<f64>>> {
    let graph = Graph::new();
    let names = ["a", "b", "c"];
    let input = |(name, array): (&&str, &Array)| {
        graph.input(name, array.dtype(), &array.shape().iter().map(|&size| size.into()).collect::<Vec<_>>())
    };
    let results = build(&graph, &names.iter().zip(inputs).map(input).collect::<Result<Vec<_>>>()?)?;
    let program = graph.finish()?;
    let feeds = names.into_iter().zip(inputs).collect::<Vec<_>>();
    let [first, others @ ..] = layouts().map(|layout| {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&program)?;
        Ok(executor.run(&program, &mut scope, &feeds, &results.iter().collect::<Vec<_>>())?.values()?.to_vec())
    });
    others.iter().for_each(|other| assert_eq!(*other, first));
    first.map(|arrays: Vec<Array>| arrays.iter().map(Array::to_f64s).collect())
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect("it is refused").to_string();
    assert!(error.contains(cause), "{error}");
}

#[track_caller]
fn assert_close(actual: &[Vec<f64>], expected: &[Vec<f64>]) {
    let a = actual.concat();
    let e = expected.concat();
    assert!(
        a.len() == e.len() && a.iter().zip(&e).all(|(a, e)| (a - e).abs() <= 1e-5 * e.abs().max(1.0)),
        "{actual:?} is not {expected:?}"
    );
}
