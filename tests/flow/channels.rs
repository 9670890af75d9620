use polyreme::{Array, Case, Channel, DType, ErrorKind, Graph, Result, Tensor, to_static, while_loop};

use crate::{assert_refused, traced};

fn run(build: impl FnOnce(&Graph) -> Result<Vec<Tensor>>) -> Result<Vec<f64>> {
    Ok(traced(&[], |graph, _| build(graph))?.concat())
}

fn numbers(graph: &Graph, capacity: usize) -> Result<Channel> {
    graph.channel(DType::I64, &[], capacity)
}

fn number(graph: &Graph, number: i64) -> Tensor {
    graph.constant(Array::scalar(number))
}

#[test]
fn a_closed_channel_drains_in_order_and_then_says_so() -> Result<()> {
    let received = run(|graph| {
        let channel = numbers(graph, 2)?;
        [7, 8].into_iter().try_for_each(|x| channel.send(&number(graph, x)))?;
        channel.close()?;
        Ok((0..3).map(|_| channel.receive().map(<[Tensor; 2]>::from)).collect::<Result<Vec<_>>>()?.concat())
    });
    assert_eq!(received?, [7.0, 1.0, 8.0, 1.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn a_pipeline_keeps_the_order_at_any_capacity() -> Result<()> {
    #[to_static]
    fn pipeline(graph: &Graph, capacity: usize) -> Result<Vec<Tensor>> {
        // Large enough for the blocks to run on several threads.
        let matrices = graph.channel(DType::F32, &[128, 128], capacity)?;
        let sums = graph.channel(DType::F32, &[], capacity)?;
        graph.go(|| -> Result<()> {
            for i in 0..number(graph, 6) {
                matrices.send(&i.cast(DType::F32)?.broadcast(&[128.into(), 128.into()])?)?;
            }
            matrices.close()
        })?;
        graph.go(|| -> Result<()> {
            loop {
                let (matrix, ok) = matrices.receive()?;
                if !ok {
                    break;
                }
                sums.send(&(matrix.matmul(&matrix)?.mean_all()? / 128)?.sqrt()?)?;
            }
            sums.close()
        })?;
        let mut digits = Tensor::scalar(9f32);
        let (mut digit, mut ok) = sums.receive()?;
        while ok {
            digits = ((digits * 10)? + &digit)?;
            (digit, ok) = sums.receive()?;
        }
        Ok(vec![digits])
    }
    for capacity in [0, 1, 3, 100] {
        assert_eq!(run(|graph| pipeline(graph, capacity))?, [9_012_345.0]);
    }
    Ok(())
}

#[test]
fn select_takes_a_ready_case_and_starves_none() -> Result<()> {
    let results = run(|graph| {
        let silent = numbers(graph, 0)?;
        let late = graph.channel(DType::F32, &[2], 0)?;
        let full = numbers(graph, 0)?;
        let five = number(graph, 5);
        let nothing = graph.try_select(&[Case::Receive(&silent)])?;
        graph.go(|| late.send(&Array::new(&[2], &[1f32, 2.0])?.into()))?;
        let mut selected = graph.select(&[Case::Receive(&silent), Case::Send(&full, &five), Case::Receive(&late)])?;
        // The select has left the queues of its other cases.
        graph.go(|| silent.send(&five))?;
        let after = silent.receive()?.0;
        [&silent, &full].into_iter().try_for_each(Channel::close)?;
        let count = |(i, seconds): (Tensor, Tensor)| {
            Ok(((i + 1)?, (seconds + graph.select(&[Case::Receive(&silent), Case::Receive(&full)])?.case)?))
        };
        let (_, seconds) = while_loop((number(graph, 0), number(graph, 0)), |(i, _)| i.less(10), count)?;
        selected.received.extend([nothing.case, nothing.ok, selected.case, selected.ok, after, seconds]);
        Ok(selected.received)
    });
    assert_eq!(results?, [0.0, 1.0, 2.0, -1.0, 0.0, 2.0, 1.0, 5.0, 5.0]);
    Ok(())
}

#[test]
fn blocks_that_wait_or_loop_for_ever_end_with_the_main_block() -> Result<()> {
    let received = run(|graph| {
        let never = numbers(graph, 0)?;
        let soon = numbers(graph, 0)?;
        graph.go(|| never.receive().map(drop))?;
        graph.go(|| never.send(&while_loop(number(graph, 0), |i| i.less(1), |i| i * 2)?))?;
        graph.go(|| soon.send(&number(graph, 3)))?;
        Ok(vec![soon.receive()?.0])
    });
    assert_eq!(received?, [3.0]);
    Ok(())
}

#[test]
fn a_deadlock_lists_what_each_block_waits_for() {
    let line = line!();
    let error = run(|graph| {
        let a = numbers(graph, 0)?;
        let b = numbers(graph, 0)?;
        graph.go(|| a.send(&number(graph, 1)))?;
        Ok(vec![b.receive()?.0])
    });
    let error = error.unwrap_err();
    let file = file!();
    let expected = format!(
        "deadlock: every block waits, and none can go on\n  the main block waits to receive from channel 1 at \
         {file}:{}\n  go block 1 waits to send on channel 0 at {file}:{}",
        line + 5,
        line + 4
    );
    assert_eq!((error.kind(), error.to_string()), (ErrorKind::Deadlock, expected));
}

#[test]
fn mistakes_are_named() {
    let refused = |misuse: fn(&Graph, &Channel) -> Result<()>, cause| {
        assert_refused(run(|graph| misuse(graph, &numbers(graph, 0)?).map(|()| Vec::new())), cause)
    };
    refused(|graph, channel| channel.close().and(channel.send(&number(graph, 1))), "channel 0 is closed");
    refused(|graph, channel| graph.go(|| channel.close()).and(channel.send(&number(graph, 1))), "channel 0 is closed");
    refused(|_, channel| channel.close().and(channel.close()), "closed already");
    refused(|_, channel| channel.send(&Tensor::scalar(1f32)), "the channel carries i64[], not f32[]");
    refused(
        |graph, _| graph.go(|| graph.variable("v", Array::scalar(1))?.load().map(drop)),
        "race for the variable \"v\"",
    );
    refused(
        |graph, channel| {
            graph
                .go(|| channel.send(&number(graph, 1).unsqueeze(0)?.take(0, &number(graph, 4))?))
                .and(channel.receive().map(drop))
        },
        "go block 1 failed\n  gather",
    );
    assert_refused(numbers(&Graph::eager(), 0), "needs a graph that records");
}
