//! Works out from a trace where a step's time goes, and why.

mod html;
mod kernels;
mod path;
mod pictures;
mod place;
mod text;
mod traffic;
mod verdict;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use html::page;
use place::{Breakdown, Place};
use serde::Serialize;
pub use verdict::Bottleneck;

use crate::Peaks;
use crate::read::{Recorded, Unreadable};
use crate::record::Category;

#[derive(Serialize)]
struct Row {
    rank: u64,
    place: String,
    #[serde(flatten)]
    breakdown: Breakdown,
    memory: Option<traffic::Memory>,
    peaks: Option<Peaks>,
    #[serde(skip)]
    is_gpu: bool,
}

/// What one core of the first place can do, or its GPU.
#[derive(Serialize)]
struct CorePeaks {
    host: String,
    gflops: f64,
    /// In its cache.
    gbytes: f64,
}

impl CorePeaks {
    fn of(place: &Place, trace: &Recorded) -> Option<Self> {
        let peaks = place.peaks?;
        Some(Self {
            host: trace.hosts.get(&place.rank).cloned().unwrap_or_default(),
            gflops: peaks.gflops / peaks.threads as f64,
            gbytes: peaks.cache_gbytes / peaks.threads as f64,
        })
    }
}

/// The findings. It prints as text, and serialises as `report --json` has it.
#[derive(Serialize)]
pub struct Report {
    /// The mean of the steps that compile nothing.
    pub step_ms: f64,
    steps: usize,
    #[serde(flatten)]
    verdict: verdict::Verdict,
    /// The mean of the places.
    breakdown: Breakdown,
    places: Vec<Row>,
    /// The step of middle length, which the path and the timeline are of.
    typical_step: u64,
    critical_path: Vec<path::Leg>,
    /// Those of that step.
    collectives: Vec<traffic::Traffic>,
    kernels: Vec<kernels::Kernel>,
    peaks: Option<CorePeaks>,
    notes: Vec<String>,
    #[serde(skip)]
    timeline: pictures::Timeline,
}

/// The whole steps that all ranks have, each with its stretch of time on each rank.
fn steps(trace: &Recorded) -> BTreeMap<u64, BTreeMap<u64, Range<f64>>> {
    let mut steps = BTreeMap::<u64, BTreeMap<_, _>>::new();
    let mut compiling = Vec::new();
    for (&(rank, _), track) in &trace.tracks {
        let whole = (1..).zip(track.of(Category::Step)).filter(|(_, step)| !step.unfinished && step.end > step.start);
        for (count, step) in whole.filter(|(_, step)| trace.cut_off.is_none_or(|time| step.end <= time)) {
            steps.entry(step.number.unwrap_or(count)).or_default().insert(rank, step.start..step.end);
        }
        let compiles = track.of(Category::Host).filter(|slice| trace.texts[slice.name] == "compile");
        compiling.extend(compiles.map(|slice| (rank, slice.start)));
    }
    let ranks = steps.values().map(BTreeMap::len).max();
    steps.retain(|_, step| Some(step.len()) == ranks);
    let compiles = |step: &BTreeMap<u64, Range<f64>>| {
        compiling.iter().any(|(rank, time)| step.get(rank).is_some_and(|step| step.contains(time)))
    };
    if !steps.values().all(compiles) {
        steps.retain(|_, step| !compiles(step));
    }
    steps
}

fn notes(trace: &Recorded, places: &[Place]) -> Vec<String> {
    let present = trace.hosts.len();
    let ranks = trace.about.ranks;
    let without_peaks = places.iter().find(|place| place.peaks.is_none());
    let unfinished = trace.tracks.values().flat_map(|track| track.of(Category::Step)).find(|step| step.unfinished);
    let notes = [
        trace.cut_off.map(|_| "the file is truncated; this is of the whole steps that it has".to_owned()),
        trace
            .about
            .dropped_steps
            .filter(|&steps| steps > 0)
            .map(|steps| format!("{steps} earlier steps did not fit the trace's limit")),
        (present < ranks).then(|| format!("only {present} of the job's {ranks} ranks could write their part")),
        unfinished.and_then(|step| step.number).map(|number| format!("the job ended during step {number}")),
        without_peaks
            .map(|place| format!("the trace has no peaks for {}, so its kernels have no roofline", place.name)),
    ];
    notes.into_iter().flatten().collect()
}

impl Report {
    /// The report on a trace.
    pub fn new(trace: &Recorded) -> Result<Self, Unreadable> {
        let steps = Vec::from_iter(steps(trace));
        let places = Place::all(trace);
        let count = places.len();
        let has_transfers = trace.texts.iter().any(|name| place::is_transfer(name));
        if !places.iter().any(|place| !steps.is_empty() && steps.iter().all(|(_, step)| step.contains_key(&place.rank)))
        {
            let cause =
                "it has no whole step with kernels; record one with --trace, in a window of steps that the run reaches";
            return Err(Unreadable(cause.to_owned()));
        }
        let own = |step: &BTreeMap<u64, Range<f64>>, place: &Place| {
            step.get(&place.rank).or(step.values().next()).cloned().unwrap_or_default()
        };
        let row = |place: &Place| {
            let breakdown = Breakdown::mean(steps.iter().map(|(_, step)| place.breakdown(&own(step, place))));
            Row {
                rank: place.rank,
                place: place.name.clone(),
                breakdown,
                memory: traffic::Memory::of(place, trace),
                peaks: place.peaks,
                is_gpu: place.is_gpu(),
            }
        };
        let rows: Vec<Row> = places.iter().map(row).collect();
        let breakdown = Breakdown::mean(rows.iter().map(|row| row.breakdown));
        let own_steps = |place: &Place| steps.iter().map(|(_, step)| own(step, place)).collect();
        let kernels = kernels::kernels(&places, own_steps, &trace.texts);
        let step_ms = breakdown.parts().iter().sum();
        let stages = trace.about.stages.unwrap_or(if has_transfers { count } else { 1 });
        let span = |(number, step): &(u64, BTreeMap<u64, Range<f64>>)| {
            (*number, step.values().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default())
        };
        let mut spans: Vec<_> = steps.iter().map(span).collect();
        spans.sort_by(|(_, a), (_, b)| (a.end - a.start).total_cmp(&(b.end - b.start)));
        let (typical_step, typical) = &spans[spans.len() / 2];
        let collectives = traffic::traffic(&places, typical, &trace.texts);
        Ok(Self {
            step_ms,
            steps: steps.len(),
            verdict: verdict::judge(
                &rows,
                stages.saturating_mul(trace.about.tensor_parallel.unwrap_or(1)).max(1),
                step_ms,
                breakdown,
                &kernels,
                &collectives,
            ),
            breakdown,
            places: rows,
            typical_step: *typical_step,
            critical_path: path::critical_path(&places, typical, &trace.texts),
            collectives,
            kernels,
            notes: notes(trace, &places),
            peaks: CorePeaks::of(&places[0], trace),
            timeline: pictures::Timeline::new(&places, typical, &trace.texts),
        })
    }

    /// What holds the job up.
    pub fn bottleneck(&self) -> Bottleneck {
        self.verdict.bottleneck
    }

    /// The rank that the others wait for.
    pub fn straggler(&self) -> Option<u64> {
        self.verdict.straggler
    }

    /// The places to show: all of a small job, and else the busiest.
    fn shown(&self) -> Vec<&Row> {
        let mut rows: Vec<&Row> = self.places.iter().collect();
        if rows.len() > pictures::PLACES {
            rows.sort_by(|a, b| b.breakdown.busy().total_cmp(&a.breakdown.busy()));
            rows.truncate(pictures::PLACES);
        }
        rows
    }
}
