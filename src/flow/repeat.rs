//! Looping on a tensor.

use polyreme_core::ir::{Operation, Origin, Value};

use super::block::{Open, Truth, add};
use super::carried::{Carried, Slot, check_count, read, write};
use crate::{Graph, Result, Tensor};

/// Replaces `state` by what `body` gives, for as long as `condition` gives a single `bool` that holds.
///
/// While the condition is eager, this is a Rust loop. Once it is traced, `body` is called one last time, to be
/// recorded, and the state must keep its types from trip to trip. Gradients flow through any number of trips.
///
/// ```
/// use polyreme::{Tensor, while_loop};
///
/// let power = while_loop(Tensor::scalar(1i64), |x| x.less(100), |x| x * 2)?;
/// assert_eq!(power.item()?, 128.0);
/// # Ok::<(), polyreme::Error>(())
/// ```
#[track_caller]
pub fn while_loop<T: Carried>(
    mut state: T,
    mut condition: impl FnMut(&T) -> Result<Tensor>,
    mut body: impl FnMut(T) -> Result<T>,
) -> Result<T> {
    let mut repeat = Loop::default();
    while repeat.goes_on(Truth::of(&condition(&state)?)?, &mut [Slot::Tensors(&mut state)])? {
        state = body(state)?;
    }
    Ok(state)
}

/// A `while`, in steps between which the caller runs its body.
///
/// The condition is recorded before the loop and at the end of its body, and is carried as the first of its state. So
/// it runs as often as in Rust, even if it has effects.
#[derive(Default)]
pub struct Loop(Option<Recording>);

struct Recording {
    graph: Graph,
    origin: Origin,
    initial: Vec<Value>,
    open: Open,
}

impl Loop {
    /// Whether to run the body, again or for the first time.
    #[track_caller]
    pub fn goes_on(&mut self, truth: Truth, slots: &mut [Slot]) -> Result<bool> {
        let values = |graph: &Graph, first: Tensor, slots: &mut [Slot]| {
            [first].iter().chain(&read(slots)?).map(|tensor| tensor.value_in(graph)).collect::<Result<Vec<_>>>()
        };
        match (self.0.take(), truth) {
            (None, Truth::Known(truth)) => Ok(truth),
            (None, Truth::Traced(predicate)) => {
                let graph = predicate.graph().clone();
                let origin = predicate.graph().origin();
                let initial = values(&graph, predicate, slots)
                    .map_err(|error| error.context(format!("cannot record the loop{origin}")))?;
                let (open, mut arguments) = Open::new(&graph, &initial, true)?;
                write(slots, arguments.split_off(1))?;
                self.0 = Some(Recording { graph, origin, initial, open });
                Ok(true)
            }
            (Some(Recording { graph, origin, initial, open }), truth) => {
                let results = values(&graph, truth.tensor(), slots)?;
                check_count(initial.len() - 1, results.len() - 1)?;
                let body = polyreme_core::ir::Block { results, ..open.close() };
                let condition = graph.state().main.nest(&initial, |_, state| Ok(vec![state[0]]))?;
                write(slots, add(&graph, origin, Operation::While, &initial, vec![condition, body])?.split_off(1))?;
                Ok(false)
            }
        }
    }
}
