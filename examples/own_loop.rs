//! A training loop of your own: record the step once, then feed it.

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Executor, Graph, Layout, Loss, Result};

/// On the CPU, or where the variable `PLACES` says, such as `cuda:0`.
fn layout() -> Result<Layout> {
    Ok(Layout::new().places(std::env::var("PLACES").as_deref().unwrap_or("cpu").parse()?))
}

fn main() -> Result<()> {
    let graph = Graph::new().seed(1);
    let x = graph.input("x", DType::F32, &["batch".into(), 2.into()])?;
    let y = graph.input("y", DType::I64, &["batch".into()])?;
    let logits = Linear::new("head", 2).forward(&Linear::new("hidden", 16).forward(&x)?.tanh()?)?;
    let loss = Loss::CrossEntropy.of(&logits, &y)?;
    let predicted = logits.argmax(-1)?;
    let predict = graph.finish()?;
    Optimizer::adam(0.05).minimize(&loss)?;
    let train = graph.finish()?;

    let mut executor = Executor::new(&layout()?)?;
    let mut scope = executor.start(&train)?;
    let inputs = Array::new(&[4, 2], &[0f32, 0., 0., 1., 1., 0., 1., 1.])?;
    let xor = Array::new(&[4], &[0i64, 1, 1, 0])?;
    for step in 1..=100 {
        let loss = executor.run(&train, &mut scope, &[("x", &inputs), ("y", &xor)], &[&loss])?.values()?[0].item()?;
        if step % 20 == 0 {
            println!("step {step}: loss {loss:.4}");
        }
    }
    let answers = executor.run(&predict, &mut scope, &[("x", &inputs)], &[&predicted])?.values()?;
    println!("xor: {:?}", answers[0]);
    assert_eq!(answers[0], xor);
    Ok(())
}
