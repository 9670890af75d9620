//! The critical path of a step: from its end, back through each wait to the place that was waited for.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::place::{Breakdown, Place};

/// A part of the path that stays on one place.
#[derive(Serialize)]
pub(super) struct Leg {
    pub place: String,
    /// From the start of the step.
    pub from_ms: f64,
    pub to_ms: f64,
    #[serde(flatten)]
    pub breakdown: Breakdown,
    /// The three dearest, each with its milliseconds.
    pub layers: Vec<(String, f64)>,
}

/// A place that another has waited for.
#[derive(Clone, Copy)]
struct Cause {
    place: usize,
    until: f64,
}

/// Whom a place has waited for while it ran no kernel. An arrow that leaves in that time says so. Without one it is the
/// place that works on: that may be late to take a tensor, or to move one that it has long since begun to send.
fn awaited(places: &[Place], own: usize, gap: &Range<f64>) -> Option<Cause> {
    let half_ms = (gap.end - gap.start) / 2e3;
    if places[own].breakdown(gap).busy() > half_ms {
        return None;
    }
    let middle = gap.start.midpoint(gap.end);
    let mut arrivals = places[own].arrivals.iter().rev();
    let arrow = arrivals.find(|arrival| gap.contains(&arrival.sent) && (middle..=gap.end).contains(&arrival.arrived));
    let by_arrow = arrow.map(|arrival| Cause { place: arrival.from, until: arrival.sent });
    if by_arrow.is_some_and(|cause| cause.until >= middle) {
        return by_arrow;
    }

    let computes = |place: &usize| places[*place].breakdown(gap).compute_ms;
    let busiest = (0..places.len()).max_by(|a, b| computes(a).total_cmp(&computes(b)));
    let Some(place) = busiest.filter(|place| computes(place) > half_ms) else { return by_arrow };
    let rest = places[place].gaps(gap.clone()).next().filter(|last| last.end == gap.end);
    Some(Cause { place, until: rest.map_or(gap.end, |rest| rest.start) })
}

pub(super) fn critical_path(places: &[Place], step: &Range<f64>, texts: &[String]) -> Vec<Leg> {
    let finish = |place: &Place| {
        let kernels = place.kernels().filter(|kernel| step.contains(&kernel.start));
        kernels.fold(step.start, |last, kernel| last.max(kernel.end))
    };
    let last = places.iter().map(finish).enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
    let mut at = last.map(|(number, _)| number);
    let mut end = step.end;
    let mut legs = Vec::new();
    while let Some(own) = at {
        let place = &places[own];
        let mut waits = place.gaps(step.start..end).filter(|gap| gap.end - gap.start > (step.end - step.start) / 200.0);
        let awaited =
            waits.find_map(|gap| awaited(places, own, &gap).filter(|cause| cause.until < end || legs.is_empty()));
        let stretch = awaited.map_or(step.start, |cause| cause.until)..end;
        let mut layers = BTreeMap::<&str, f64>::new();
        for kernel in place.kernels().filter(|kernel| stretch.contains(&kernel.start)) {
            let name = [kernel.origin, kernel.name].map(|text| &texts[text]).into_iter().find(|text| !text.is_empty());
            *layers.entry(name.map_or("", |name| name)).or_default() += (kernel.end - kernel.start) / 1e3;
        }
        let mut layers: Vec<(String, f64)> = layers.into_iter().map(|(name, time)| (name.to_owned(), time)).collect();
        layers.sort_by(|a, b| b.1.total_cmp(&a.1));
        layers.truncate(3);
        let [from_ms, to_ms] = [stretch.start, end].map(|time| (time - step.start) / 1e3);
        legs.push(Leg { place: place.name.clone(), from_ms, to_ms, breakdown: place.breakdown(&stretch), layers });
        at = awaited.map(|cause| cause.place);
        end = stretch.start;
    }
    legs.reverse();
    legs
}
