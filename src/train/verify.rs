//! Checks a layout against one place with the sequential executor.
//!
//! Before each step the reference gets the layout's state, so that rounding cannot build up, and a difference shows in
//! the step that makes it.

use std::collections::BTreeMap;

use polyreme_core::{bail, ensure};
use polyreme_distributed::{Holdings, Job};

use super::session::Session;
use super::{Length, Trainer};
use crate::{Array, DataLoader, Result};

/// The shares by which the loss and a step's change may differ: a sum in another order can put a ReLU on its other
/// side. Then the share of Adam's largest square below which a gradient may be only rounding.
const PLAIN: [f64; 3] = [1e-4, 0.02, 1e-8];
/// The same where products are rounded.
const ROUNDED: [f64; 3] = [1e-2, 0.3, 1.0];

/// What [`Trainer::verify`] has found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verification {
    /// The steps that were compared.
    pub steps: u64,
    /// Whether the layout has shards, and so was held to the same bits as one place with those shards.
    pub bitwise: bool,
    /// The largest difference from one place, as a share of what the step has changed. Only rank 0 knows it.
    pub difference: f64,
}

type State = BTreeMap<String, Array>;

/// All variables, on rank 0.
fn state(session: &Session) -> Result<State> {
    let holdings = Holdings::new(session.executor.job(), &session.scope.places, |_| true)?;
    holdings
        .types()
        .filter_map(|(name, _)| holdings.collect(name).map(|array| Some((name.to_owned(), array?))).transpose())
        .collect()
}

pub(super) fn verify(trainer: &Trainer, loader: DataLoader, steps: u64, job: &Job) -> Result<Verification> {
    let loader = trainer.prepare(loader)?;
    let start = |layout| {
        let mut session = Session::new(trainer, &layout, &loader, Length::Steps(steps))?;
        session.start_reading().map(|()| session)
    };
    let layout = trainer.chosen_layout(&loader)?;
    let mut tested = start(layout.clone())?;
    let layouts = layout.references(&tested.executor, tested.objective.has_statistics());
    let mut verification =
        Verification { steps, bitwise: layouts.iter().any(|(_, bitwise)| *bitwise), difference: 0.0 };
    let references =
        layouts.into_iter().filter(|_| job.rank() == 0).map(|(layout, bitwise)| Ok((start(layout)?, bitwise)));
    let (mut references, mut before) = (job.excused(|| references.collect::<Result<Vec<_>>>())?, state(&tested)?);
    for step in 1..=steps {
        tested.step()?;
        let after = state(&tested)?;
        for (reference, bitwise) in &mut references {
            before.iter().for_each(|(name, array)| reference.scope.set(name, array.clone()));
            job.excused(|| reference.step())?;
            let (losses, expected) = ([tested.progress.loss, reference.progress.loss], state(reference)?);
            let difference = if *bitwise {
                same_bits(losses, &after, &expected)
            } else {
                close(losses, &before, &after, &expected, if trainer.layout.is_rounded() { ROUNDED } else { PLAIN })
            };
            let headline = format!("step {step} differs from one place with the sequential executor");
            verification.difference = verification.difference.max(difference.map_err(|error| error.context(headline))?);
        }
        before = after;
    }
    Ok(verification)
}

fn same_bits([loss, expected_loss]: [f64; 2], actual: &State, expected: &State) -> Result<f64> {
    let advice =
        "with the same shards, all bits should be equal; do all ranks have the same build and processor model?";
    ensure!(loss == expected_loss, Data, "the loss is {loss}, not {expected_loss}\n  {advice}");
    let Some((name, array)) = expected.iter().find(|&(name, array)| actual[name] != *array) else { return Ok(0.0) };
    let pairs = actual[name].numbers().zip(array.numbers()).enumerate();
    let (index, (is, should)) = pairs.into_iter().find(|(_, (a, b))| a.to_bits() != b.to_bits()).unwrap_or_default();
    bail!(Data, "element {index} of {name:?} is {is}, not {should}\n  {advice}")
}

fn close(
    [loss, expected_loss]: [f64; 2],
    before: &State,
    actual: &State,
    expected: &State,
    [of_loss, of_change, of_squares]: [f64; 3],
) -> Result<f64> {
    let advice = "does the model mix the rows of a batch, or the data differ from run to run?";
    ensure!(
        (loss - expected_loss).abs() <= of_loss * expected_loss.abs().max(1e-2),
        Data,
        "the loss is {loss}, not {expected_loss}\n  {advice}"
    );
    // Adam makes a full step of a gradient that is only rounding, so such weights are judged by its state alone.
    let squares = expected.iter().filter(|(name, _)| name.starts_with("polyreme.square."));
    let noise = of_squares * squares.flat_map(|(_, array)| array.numbers()).fold(0.0, f64::max);
    let (mut rows, mut largest) = (Vec::new(), BTreeMap::<&str, f64>::new());
    for (name, array) in expected {
        let mut squares = expected.get(&format!("polyreme.square.{name}")).map(Array::numbers);
        let mut sums = [0.0; 3];
        for ((old, is), should) in before[name].numbers().zip(actual[name].numbers()).zip(array.numbers()) {
            if squares.as_mut().and_then(Iterator::next).is_none_or(|square| square > noise) {
                sums.iter_mut().zip([is - should, should - old, should]).for_each(|(sum, term)| *sum += term * term);
            }
        }
        let [off, change, size] = sums.map(f64::sqrt);
        let family = name.strip_prefix("polyreme.").and_then(|rest| rest.split('.').next()).unwrap_or_default();
        largest.entry(family).and_modify(|largest| *largest = change.max(*largest)).or_insert(change);
        rows.push((name, family, off, change + 1e-5 * size));
    }
    rows.into_iter().try_fold(0.0, |worst: f64, (name, family, off, change)| {
        let share = off / (change + 1e-3 * largest[family] + f64::MIN_POSITIVE);
        ensure!(
            share <= of_change,
            Data,
            "{name:?} is off by {:.1}% of its change in that step\n  {advice}",
            100.0 * share
        );
        Ok(worst.max(share))
    })
}
