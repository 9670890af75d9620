//! `go` blocks and channels: one hand-over, and a chain of blocks that each add 1.

use polyreme::{Channel, DType, Executor, Graph, Layout, Result, Tensor, while_loop};

fn channel(graph: &Graph) -> Result<Channel> {
    graph.channel(DType::I64, &[], 0)
}

fn hand_over(graph: &Graph) -> Result<Tensor> {
    let channel = channel(graph)?;
    graph.go(|| channel.send(&Tensor::scalar(1234i64)))?;
    Ok(channel.receive()?.0)
}

/// Starts a block that passes on to `left` one more than it receives, and gives the channel that it receives from.
fn link(graph: &Graph, left: &Channel) -> Result<Channel> {
    let right = channel(graph)?;
    graph.go(|| left.send(&(right.receive()?.0 + 1)?))?;
    Ok(right)
}

fn chain(graph: &Graph) -> Result<Tensor> {
    let leftmost = channel(graph)?;
    let rightmost = (0..100).try_fold(leftmost.clone(), |left, _| link(graph, &left))?;
    rightmost.send(&Tensor::scalar(1i64))?;
    Ok(leftmost.receive()?.0)
}

/// The same chain, built while the program runs.
fn chain_by_loop(graph: &Graph) -> Result<Tensor> {
    let leftmost = channel(graph)?;
    let start = (graph.constant(polyreme::Array::scalar(0i64)), leftmost.clone());
    let (_, rightmost) =
        while_loop(start, |(links, _)| links.less(100), |(links, left)| Ok(((links + 1)?, link(graph, &left)?)))?;
    rightmost.send(&Tensor::scalar(1i64))?;
    Ok(leftmost.receive()?.0)
}

/// On the CPU, or where the variable `PLACES` says, such as `cuda:0`.
fn layout() -> Result<Layout> {
    Ok(Layout::new().places(std::env::var("PLACES").as_deref().unwrap_or("cpu").parse()?))
}

fn main() -> Result<()> {
    for (build, expected) in [(hand_over as fn(&Graph) -> _, 1234.0), (chain, 101.0), (chain_by_loop, 101.0)] {
        let graph = Graph::new();
        let result = build(&graph)?;
        let program = graph.finish()?;
        for layout in [layout()?, layout()?.sequential(true)] {
            let number =
                Executor::new(&layout)?.run(&program, &mut Default::default(), &[], &[&result])?.values()?[0].item()?;
            println!("{number}");
            assert_eq!(number, expected);
        }
    }
    Ok(())
}
