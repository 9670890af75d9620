//! Branching on a tensor.

use polyreme_core::ir::{Block, Operation, Origin};

use super::block::{Open, Truth, add};
use super::carried::{Carried, Slot, check_count, read, write};
use crate::{Result, Tensor};

/// Gives what `on_true` gives if the single `bool` `predicate` holds, and else what `on_false` gives.
///
/// With a traced predicate, both are recorded, and a run has the effects and the gradients of only one. Their results
/// may differ in shape and element type, except inside a loop or a `go` block, or after a channel has been used.
///
/// ```
/// use polyreme::{Tensor, cond};
///
/// let x = Tensor::scalar(-4f32);
/// let y = cond(&x.less(0)?, || -&x, || x.sqrt())?;
/// assert_eq!(y.item()?, 4.0);
/// # Ok::<(), polyreme::Error>(())
/// ```
#[track_caller]
pub fn cond<T: Carried>(
    predicate: &Tensor,
    on_true: impl FnOnce() -> Result<T>,
    on_false: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut branch = Branch::new(Truth::of(predicate)?, &mut [])?;
    let first = branch.takes_first().then(on_true).transpose()?;
    let second = branch.takes_second(&mut [])?.then(on_false).transpose()?;
    branch.finish(&mut [], first, second)
}

/// An `if`, in steps between which the caller runs its branches: one if the condition is known, and else both.
pub struct Branch {
    known: bool,
    recording: Option<Recording>,
}

struct Recording {
    predicate: Tensor,
    origin: Origin,
    open: Option<Open>,
    /// What the variables held before the branches, and then after the first.
    variables: Vec<Tensor>,
    first: Block,
}

impl Branch {
    /// Begins the first branch.
    #[track_caller]
    pub fn new(truth: Truth, slots: &mut [Slot]) -> Result<Self> {
        let predicate = match truth {
            Truth::Known(known) => return Ok(Self { known, recording: None }),
            Truth::Traced(predicate) => predicate,
        };
        let origin = predicate.graph().origin();
        let variables = read(slots).map_err(|error| error.context(format!("cannot record the branch{origin}")))?;
        let open = Some(Open::new(predicate.graph(), &[], false)?.0);
        Ok(Self {
            known: true,
            recording: Some(Recording { predicate, origin, open, variables, first: Block::default() }),
        })
    }

    /// Whether to run the first branch.
    pub fn takes_first(&self) -> bool {
        self.known
    }

    /// Ends the first branch, and says whether to run the second. The variables are as they were before.
    pub fn takes_second(&mut self, slots: &mut [Slot]) -> Result<bool> {
        let Some(recording) = &mut self.recording else { return Ok(!self.known) };
        recording.first = recording.open.take().expect("opened for the first").close();
        let before = std::mem::replace(&mut recording.variables, read(slots)?);
        write(slots, before)?;
        recording.open = Some(Open::new(recording.predicate.graph(), &[], false)?.0);
        Ok(true)
    }

    /// Gives the value of the branch that is taken, and leaves its variables in the slots.
    pub fn finish<T: Carried>(self, slots: &mut [Slot], first: Option<T>, second: Option<T>) -> Result<T> {
        let (Recording { predicate, origin, open, variables, first: block }, mut first, mut second) =
            match (self.recording, first, second) {
                (Some(recording), Some(first), Some(second)) => (recording, first, second),
                (_, first, second) => return Ok(first.or(second).expect("one branch has run")),
            };
        let graph = predicate.graph();
        let count = variables.len();
        let mut blocks = vec![block, open.expect("opened for the second").close()];
        let mut merged = [variables, read(&mut [Slot::Tensors(&mut first)])?].concat();
        let others = [read(slots)?, read(&mut [Slot::Tensors(&mut second)])?].concat();
        check_count(merged.len(), others.len())?;
        let differing: Vec<usize> = (0..merged.len()).filter(|&index| !merged[index].is(&others[index])).collect();
        for (block, tensors) in blocks.iter_mut().zip([&merged, &others]) {
            block.results = differing.iter().map(|&index| tensors[index].value_in(graph)).collect::<Result<_>>()?;
        }
        let outputs = add(graph, origin, Operation::Cond, &[predicate.value_in(graph)?], blocks)?;
        differing.into_iter().zip(outputs).for_each(|(index, output)| merged[index] = output);
        write(&mut [Slot::Tensors(&mut first)], merged.split_off(count))?;
        write(slots, merged)?;
        Ok(first)
    }
}
