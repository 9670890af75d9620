//! A run takes its batch before it writes anything, so the end of the data leaves the scope as it was.

use std::time::Duration;

use polyreme::{Array, DType, Data, DataLoader, Executor, Field, Graph, Layout, Outcome, Result, Workers};

fn count_batches(layout: &Layout, workers: Workers) -> Result<()> {
    let slow = |_epoch| {
        (0..3).map(|_| {
            std::thread::sleep(Duration::from_millis(20));
            Ok(vec![Array::zeros(DType::F32, &[1, 4])?])
        })
    };
    let loader =
        DataLoader::new(Data::from_batches(&[Field::new("x", DType::F32, &[4])], slow)).capacity(16).workers(workers);
    let graph = Graph::new();
    graph.read(&loader)?;
    let counter = graph.variable("counter", Array::scalar(100i64))?;
    counter.store(&(counter.load()? + 1)?)?;
    let count = counter.load()?;
    let program = graph.finish()?;

    let mut executor = Executor::new(layout)?;
    let mut scope = executor.start(&program)?;
    loader.start(&mut scope)?;
    let first = Array::scalar(-1i64);
    for (feeds, expected) in [(&[("counter", &first)][..], 0.0), (&[], 1.0), (&[], 2.0)] {
        assert_eq!(executor.run(&program, &mut scope, feeds, &[&count])?.values()?[0].item()?, expected);
    }
    assert_eq!(executor.run(&program, &mut scope, &[], &[&count])?, Outcome::EndOfData);
    assert_eq!(scope.get("counter"), Ok(Array::scalar(2i64)));

    loader.reset(&mut scope)?;
    assert_eq!(executor.run(&program, &mut scope, &[], &[&count])?.values()?[0].item()?, 3.0);
    Ok(())
}

/// On the CPU, or where the variable `PLACES` says, such as `cuda:0`.
fn layout() -> Result<Layout> {
    Ok(Layout::new().places(std::env::var("PLACES").as_deref().unwrap_or("cpu").parse()?))
}

fn main() -> Result<()> {
    for layout in [layout()?, layout()?.sequential(true)] {
        count_batches(&layout, Workers::Threads(1))?;
        count_batches(&layout, Workers::Threads(0))?;
    }
    println!("0, 1, 2, end of data; after a reset, 3");
    Ok(())
}
