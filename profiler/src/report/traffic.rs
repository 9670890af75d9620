//! What each place holds, and what the collectives of a step move.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::place::Place;
use crate::read::Recorded;
use crate::record::Category;
use crate::{MEMORY_COUNTERS, place_of};

/// The most that a place has held of each kind.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Memory {
    pub weights_mb: f64,
    pub optimizer_state_mb: f64,
    /// With gradients, gathered weights and scratch memory.
    pub activations_mb: f64,
}

impl Memory {
    /// `None` if the trace does not say.
    pub fn of(place: &Place, trace: &Recorded) -> Option<Self> {
        let own = place_of(&place.tracks[0].name);
        let peak =
            |counter: &str| trace.peaks.get(&(place.rank, format!("{own} {counter}").trim_start().to_owned())).copied();
        let [weights, state, activations] = MEMORY_COUNTERS.map(peak);
        Some(Self { weights_mb: weights?, optimizer_state_mb: state?, activations_mb: activations? })
    }
}

/// One kind of collective in a step, as the mean of the places.
#[derive(Default, Serialize)]
pub(super) struct Traffic {
    pub name: String,
    /// What it is for.
    pub of: &'static str,
    pub calls: f64,
    pub sent_mb: f64,
    /// From their starts to their ends, however much of that compute hides.
    pub under_way_ms: f64,
}

/// What a collective is for, by what it says that it moves.
fn purpose(name: &str, of: &str) -> &'static str {
    match of {
        _ if super::place::is_transfer(name) => "stages",
        _ if of.starts_with("the weights of bucket") => "updated weights",
        _ if of.starts_with("the weights") => "sharded weights",
        _ if of.starts_with("a split") => "tensor parallelism",
        _ if of.starts_with("bucket") => "gradients",
        _ => "other",
    }
}

/// The largest comes first.
pub(super) fn traffic(places: &[Place], step: &Range<f64>, texts: &[String]) -> Vec<Traffic> {
    let mut kinds = BTreeMap::<_, Traffic>::new();
    let share = 1.0 / places.len() as f64;
    let slices = places.iter().flat_map(|place| &place.tracks).flat_map(|track| track.of(Category::Comm));
    for slice in slices.filter(|slice| step.contains(&slice.start) && !texts[slice.origin].is_empty()) {
        let name = &texts[slice.name];
        let of = purpose(name, &texts[slice.origin]);
        let kind = kinds.entry((name, of)).or_insert_with(|| Traffic { name: name.clone(), of, ..Traffic::default() });
        kind.calls += share;
        kind.sent_mb += share * slice.bytes / 1e6;
        kind.under_way_ms += share * (slice.end - slice.start) / 1e3;
    }
    let mut kinds = Vec::from_iter(kinds.into_values());
    kinds.sort_by(|a, b| b.sent_mb.total_cmp(&a.sent_mb));
    kinds
}
