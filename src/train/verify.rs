//! Checks a layout against one place with the sequential executor.
//!
//! Before each step the reference gets the layout's state, so that rounding cannot build up, and a difference shows in
//! the step that makes it.

use std::collections::BTreeMap;

use polyreme_core::{bail, ensure};
use polyreme_distributed::{Holdings, Job};

use super::Length;
use super::session::Session;
use super::setup::Setup;
use crate::{Array, DataLoader, Error, Layout, Result};

struct Tolerance {
    /// The share by which the loss may differ.
    loss: f64,
    /// The same for a step's change: a sum in another order can put a ReLU on its other side.
    change: f64,
    /// The share of Adam's largest square below which a gradient may be only rounding.
    squares: f64,
}

const PLAIN: Tolerance = Tolerance { loss: 1e-4, change: 0.02, squares: 1e-8 };
/// Where products are rounded.
const ROUNDED: Tolerance = Tolerance { loss: 1e-2, change: 0.3, squares: 1.0 };

/// What [`Trainer::verify`](super::Trainer::verify) has found.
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

/// What a step has come to.
struct Outcome {
    loss: f64,
    state: State,
}

impl Outcome {
    /// Only rank 0 gets the variables.
    fn of(session: &Session) -> Result<Self> {
        let holdings = Holdings::new(session.executor.job(), &session.scope.places, |_| true)?;
        let mut state = State::new();
        for (name, _) in holdings.types() {
            if let Some(array) = holdings.collect(name)? {
                state.insert(name.to_owned(), array);
            }
        }
        Ok(Self { loss: session.progress.loss, state })
    }
}

struct Reference {
    session: Session,
    is_bitwise: bool,
}

pub(super) fn verify(setup: &Setup, loader: DataLoader, steps: u64, job: &Job) -> Result<Verification> {
    let loader = setup.prepare(loader)?;
    let start = |layout: &Layout| {
        let mut session = Session::new(setup, layout, &loader, Length::Steps(steps))?;
        session.start_reading().map(|()| session)
    };
    let layout = setup.chosen_layout(&loader)?;
    let mut tested = start(&layout)?;

    let layouts = layout.references(&tested.executor, tested.objective.has_statistics());
    let bitwise = layouts.iter().any(|&(_, is_bitwise)| is_bitwise);
    let mut references = Vec::new();
    if job.rank() == 0 {
        for (layout, is_bitwise) in layouts {
            references.push(Reference { session: job.excused(|| start(&layout))?, is_bitwise });
        }
    }

    let tolerance = if setup.layout.is_rounded() { ROUNDED } else { PLAIN };
    let mut difference = 0f64;
    let mut before = Outcome::of(&tested)?.state;
    for step in 1..=steps {
        tested.step()?;
        let actual = Outcome::of(&tested)?;
        let explain =
            |error: Error| error.context(format!("step {step} differs from one place with the sequential executor"));

        for Reference { session, is_bitwise } in &mut references {
            for (name, array) in &before {
                session.scope.set(name, array.clone());
            }
            job.excused(|| session.step())?;
            let expected = Outcome::of(session)?;
            if *is_bitwise {
                check_bits(&actual, &expected).map_err(explain)?;
            } else {
                difference = difference.max(check_close(&before, &actual, &expected, &tolerance).map_err(explain)?);
            }
        }
        before = actual.state;
    }
    Ok(Verification { steps, bitwise, difference })
}

fn check_bits(actual: &Outcome, expected: &Outcome) -> Result<()> {
    let advice =
        "with the same shards, all bits should be equal; do all ranks have the same build and processor model?";
    ensure!(actual.loss == expected.loss, Data, "the loss is {}, not {}\n  {advice}", actual.loss, expected.loss);

    let differing = expected.state.iter().find(|&(name, array)| actual.state[name] != *array);
    let Some((name, array)) = differing else { return Ok(()) };
    let mut pairs = actual.state[name].iter_f64().zip(array.iter_f64()).enumerate();
    let (index, (is, should)) = pairs.find(|(_, (a, b))| a.to_bits() != b.to_bits()).unwrap_or_default();
    bail!(Data, "element {index} of {name:?} is {is}, not {should}\n  {advice}")
}

/// Norms over a variable's elements.
#[derive(Default)]
struct Norms {
    /// Of the difference from the reference.
    error: f64,
    /// Of what the reference's step has changed.
    change: f64,
    size: f64,
}

impl Norms {
    /// Adam makes a full step of a gradient that is only rounding, so a weight whose square is at most `noise` is left out.
    /// It is judged by Adam's state alone.
    fn of(name: &str, before: &State, actual: &State, expected: &State, noise: f64) -> Self {
        let mut squares = expected.get(&format!("polyreme.square.{name}")).map(Array::iter_f64);
        let mut sums = Self::default();
        for ((old, is), should) in before[name].iter_f64().zip(actual[name].iter_f64()).zip(expected[name].iter_f64()) {
            if squares.as_mut().and_then(Iterator::next).is_none_or(|square| square > noise) {
                sums.error += (is - should).powi(2);
                sums.change += (should - old).powi(2);
                sums.size += should.powi(2);
            }
        }
        Self { error: sums.error.sqrt(), change: sums.change.sqrt(), size: sums.size.sqrt() }
    }
}

/// The kind of the optimizer's state that a variable is, such as `mean`. Weights have the empty one.
fn family(name: &str) -> &str {
    name.strip_prefix("polyreme.").and_then(|rest| rest.split('.').next()).unwrap_or_default()
}

/// Gives the largest difference, as a share of what the step has changed.
fn check_close(before: &State, actual: &Outcome, expected: &Outcome, tolerance: &Tolerance) -> Result<f64> {
    let advice = "does the model mix the rows of a batch, or the data differ from run to run?";
    let is_close = (actual.loss - expected.loss).abs() <= tolerance.loss * expected.loss.abs().max(1e-2);
    ensure!(is_close, Data, "the loss is {}, not {}\n  {advice}", actual.loss, expected.loss);

    let squares = expected.state.iter().filter(|(name, _)| family(name) == "square");
    let noise = tolerance.squares * squares.flat_map(|(_, array)| array.iter_f64()).fold(0.0, f64::max);
    let mut norms = BTreeMap::new();
    let mut largest_changes = BTreeMap::<&str, f64>::new();
    for name in expected.state.keys() {
        let own = Norms::of(name, before, &actual.state, &expected.state, noise);
        let largest = largest_changes.entry(family(name)).or_default();
        *largest = largest.max(own.change);
        norms.insert(name, own);
    }

    let mut worst = 0f64;
    for (name, Norms { error, change, size }) in norms {
        let scale = change + 1e-5 * size + 1e-3 * largest_changes[family(name)];
        let share = error / (scale + f64::MIN_POSITIVE);
        ensure!(
            share <= tolerance.change,
            Data,
            "{name:?} is off by {:.1}% of its change in that step\n  {advice}",
            100.0 * share
        );
        worst = worst.max(share);
    }
    Ok(worst)
}
