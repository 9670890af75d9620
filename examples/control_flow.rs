//! A `cond` whose branches give different types, and a `while_loop`.

use polyreme::{Array, Executor, Graph, Layout, Result, cond, while_loop};

/// On the CPU, or where the variable `PLACES` says, such as `cuda:0`.
fn layout() -> Result<Layout> {
    Ok(Layout::new().places(std::env::var("PLACES").as_deref().unwrap_or("cpu").parse()?))
}

fn main() -> Result<()> {
    let graph = Graph::new();
    let ones = Array::new(&[1, 2], &[1i32; 2])?;
    let truths = Array::new(&[2, 3], &[true; 6])?;
    let untouched = graph.variable("untouched", Array::scalar(0i32))?;
    let (first, second) = cond(
        &graph.constant(Array::scalar(0.1f32)).less(0.23)?,
        || Ok((graph.constant(ones.clone()), graph.constant(truths.clone()))),
        || {
            untouched.store(&(untouched.load()? + 1)?)?;
            Ok((graph.constant(Array::new(&[3, 4], &[3f32; 12])?), graph.constant(Array::new(&[4, 5], &[2i64; 20])?)))
        },
    )?;
    let count = while_loop(graph.constant(Array::scalar(0i64)), |i| i.less(10), |i| i + 1)?;
    let program = graph.finish()?;

    let expected = [ones, truths, Array::scalar(10i64)];
    for layout in [layout()?, layout()?.sequential(true)] {
        let mut executor = Executor::new(&layout)?;
        let mut scope = executor.start(&program)?;
        for _ in 0..4 {
            assert_eq!(executor.run(&program, &mut scope, &[], &[&first, &second, &count])?.values()?, expected);
        }
        assert_eq!(scope.get("untouched"), Ok(Array::scalar(0i32)));
    }
    println!("{expected:?}");
    Ok(())
}
