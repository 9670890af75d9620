//! The four kinds of source, on a worker thread and in a worker process, iterated and read by a program.

use polyreme::{Array, DType, Data, DataLoader, Executor, Field, Graph, Layout, Outcome, Result, Sources, Workers};

/// The samples from `first` on, with `rows` as their leading axes. Every other pixel is negative.
fn samples(first: usize, rows: &[usize]) -> Result<Vec<Array>> {
    let labels: Vec<i64> = (first as i64..).take(rows.iter().product()).collect();
    let pixels: Vec<f32> = labels.iter().flat_map(|&label| [label as f32, -1.0].repeat(392)).collect();
    Ok(vec![Array::new(&[rows, &[784]].concat(), &pixels)?, Array::new(&[rows, &[1]].concat(), &labels)?])
}

fn source((kind, batches): (String, usize)) -> Result<Data> {
    let fields = [Field::new("image", DType::F32, &[784]), Field::new("label", DType::I64, &[1])];
    let list = |batch| (0..8).map(|row| samples(8 * batch + row, &[])).collect();
    Ok(match kind.as_str() {
        "samples" => Data::from_samples(&fields, move |_epoch| (0..8 * batches).map(|row| samples(row, &[]))),
        "lists" => Data::from_sample_lists(&fields, move |_epoch| (0..batches).map(list)),
        "batches" => Data::from_batches(&fields, move |_epoch| (0..batches).map(|batch| samples(8 * batch, &[8]))),
        _ => Data::from_arrays(["image", "label"].into_iter().zip(samples(0, &[8 * batches])?))?,
    })
}

/// The sum of the positive pixels of three batches.
const TOTAL: f64 = 392.0 * (23.0 * 24.0 / 2.0);

fn iterate(loader: DataLoader) -> Result<()> {
    let mut loader = loader.places("cpu:0,cpu:1".parse()?);
    for _epoch in 0..2 {
        let mut total = 0.0;
        for batch in &mut loader {
            let batch = batch?;
            assert_eq!(
                [batch.arrays()[0].shape(), batch.arrays()[1].shape(), batch.share(1)?.arrays()[1].shape()],
                [[8, 784], [8, 1], [4, 1]]
            );
            total += batch.get("image")?.relu()?.sum_all()?.item()?;
        }
        assert_eq!(total, TOTAL);
    }
    Ok(())
}

fn read_in_a_program(loader: &DataLoader, layout: &Layout) -> Result<()> {
    let graph = Graph::new();
    let sum = graph.read(loader)?[0].relu()?.sum_all()?;
    let program = graph.finish()?;
    let mut executor = Executor::new(layout)?;
    let mut scope = executor.start(&program)?;
    loader.start(&mut scope)?;
    for _epoch in 0..2 {
        let mut total = 0.0;
        while let Outcome::Fetched(values) = executor.run(&program, &mut scope, &[], &[&sum])? {
            total += values[0].item()?;
        }
        assert_eq!(total, TOTAL);
        loader.reset(&mut scope)?;
    }
    Ok(())
}

/// On the CPU, or where the variable `PLACES` says, such as `cuda:0`.
fn layout() -> Result<Layout> {
    Ok(Layout::new().places(std::env::var("PLACES").as_deref().unwrap_or("cpu").parse()?))
}

fn main() -> Result<()> {
    let registry = Sources::new().add("images", source).serve();
    for kind in ["samples", "lists", "batches", "indexed"] {
        for workers in [Workers::Threads(1), Workers::Processes(1)] {
            let loader =
                DataLoader::new(registry.data("images", (kind, 3))?).batch_size(8).capacity(4).workers(workers);
            read_in_a_program(&loader, &layout()?)?;
            read_in_a_program(&loader, &layout()?.sequential(true))?;
            iterate(loader)?;
            println!("{kind}, {workers:?}: {TOTAL}");
        }
    }
    Ok(())
}
