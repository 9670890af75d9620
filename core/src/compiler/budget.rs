//! Fits a place's program into its memory, with as little recomputation as that takes.

use super::Compiler;
use crate::ir::{Program, Value};
use crate::passes::{Pass, Recomputation, update_early};
use crate::plan::{BYTES_PER_NODE, Footprint};
use crate::{Error, Result, error};

/// From so many bytes of activations on, those that cost a CPU next to nothing are computed again in any case.
const LARGE: usize = 512 << 20;

/// The memory of one place.
#[derive(Clone, Debug)]
pub struct Budget {
    /// The most that it may take.
    pub bytes: usize,
    /// Where that figure comes from, as in "its share of the machine's 24 GB".
    pub source: String,
    /// If it is the host's memory: how much of it the process takes without any program.
    pub process_bytes: Option<usize>,
    /// Whether to recompute all that can be, even if more would fit.
    pub recomputes_all: bool,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: usize::MAX, source: String::new(), process_bytes: None, recomputes_all: false }
    }
}

/// A program that is ready to be planned.
pub struct Fitted {
    /// The program.
    pub program: Program,
    /// Why it must not run, if even its leanest form needs more than there is.
    pub refusal: Option<Error>,
}

/// Bytes as people read them, in the units of `--memory`.
pub fn format_bytes(bytes: usize) -> String {
    match bytes {
        ..10_000_000 => format!("{:.2} MB", bytes as f64 / 1e6),
        10_000_000..10_000_000_000 => format!("{:.0} MB", bytes as f64 / 1e6),
        _ => format!("{:.1} GB", bytes as f64 / 1e9),
    }
}

impl Compiler {
    /// What a finished program would take on this place.
    pub fn footprint(&self, program: &Program) -> Result<Footprint> {
        let mut footprint = Footprint::of(program, &*self.device, &|op, inputs, outputs| {
            self.partitioner.as_ref().map_or(0, |partitioner| partitioner.scratch(op, inputs, outputs))
        })?;
        if let Some(process_bytes) = self.budget.process_bytes {
            let slack = footprint.bytes() / 100;
            footprint.overhead += process_bytes + slack + BYTES_PER_NODE * program.main().nodes.len();
        }
        Ok(footprint)
    }

    pub(super) fn fit(&self, program: Program) -> Result<Fitted> {
        let schedules = self.passes.has(Pass::Schedule);
        let schedule = |program| if schedules { update_early(program) } else { program };
        let all_values = (0..program.value_count() as u32).map(|index| program.bytes(Value(index)));
        let all_bytes = all_values.fold(0, usize::saturating_add);
        // With four times the room of all its values together, it fits whatever its kernels' scratch memory is.
        let is_roomy = all_bytes < self.budget.bytes.saturating_sub(self.budget.process_bytes.unwrap_or(0)) / 4;
        if is_roomy && all_bytes < LARGE && !self.budget.recomputes_all {
            return Ok(Fitted { program: schedule(program), refusal: None });
        }

        let recomputation = Recomputation::new(&program);
        let attempt = |level: usize| -> Result<Fitted> {
            let program = schedule(recomputation.at_level(level)?);
            let refusal = if is_roomy { None } else { self.budget.refusal(&self.footprint(&program)?) };
            Ok(Fitted { program, refusal })
        };
        let highest = recomputation.highest_level();
        if self.budget.recomputes_all {
            return attempt(highest);
        }

        let drops_cheap_ones = schedules && !self.device.spares_passes() && recomputation.activation_bytes() >= LARGE;
        let first = if drops_cheap_ones { 1 } else { 0 };
        let fastest = attempt(first)?;
        if fastest.refusal.is_none() {
            return Ok(fastest);
        }
        lowest_fitting(first, highest, attempt)
    }
}

/// Bisects between two levels of recomputation. If not even the higher fits, that attempt comes back, with its refusal.
fn lowest_fitting(
    mut too_little: usize,
    mut enough: usize,
    attempt: impl Fn(usize) -> Result<Fitted>,
) -> Result<Fitted> {
    let mut best = attempt(enough)?;
    while best.refusal.is_none() && enough - too_little > 1 {
        let level = too_little.midpoint(enough);
        let fitted = attempt(level)?;
        if fitted.refusal.is_none() {
            best = fitted;
            enough = level;
        } else {
            too_little = level;
        }
    }
    Ok(best)
}

impl Budget {
    fn refusal(&self, footprint: &Footprint) -> Option<Error> {
        if footprint.bytes() <= self.bytes {
            return None;
        }
        let remedy = if footprint.overhead >= self.bytes {
            "allow more with --memory"
        } else if footprint.variables + footprint.overhead >= self.bytes {
            "spread the model over more machines or GPUs with --shard-weights or --auto-layout, or train adapters with --lora"
        } else {
            "use more --micro-batches, a smaller --batch-size or shorter rows, or more machines or GPUs"
        };
        Some(error!(
            Setting,
            "the job does not fit in memory: a place needs {}, and has {} ({})\n  \
             weights and optimizer state take {}, and activations {} with all recomputation\n  {remedy}",
            format_bytes(footprint.bytes()),
            format_bytes(self.bytes),
            self.source,
            format_bytes(footprint.variables),
            format_bytes(footprint.activations),
        ))
    }
}
