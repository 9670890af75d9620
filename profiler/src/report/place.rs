//! Says of any stretch of time what one place did in it.

use std::collections::HashMap;
use std::ops::Range;

use serde::Serialize;

use crate::read::{Recorded, Slice, Track, TrackId};
use crate::record::Category;
use crate::{Peaks, place_of};

/// A stretch of time in five parts, in milliseconds. Each moment counts for the first that applies.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Breakdown {
    /// A kernel runs.
    pub compute_ms: f64,
    /// It waits for a batch.
    pub reader_ms: f64,
    /// A collective is under way, or data from another stage.
    pub comm_ms: f64,
    /// It waits for another stage to send something.
    pub pipeline_ms: f64,
    pub overhead_ms: f64,
}

impl Breakdown {
    pub const NAMES: [&str; 5] = ["compute", "reader", "communication", "pipeline", "overhead"];

    pub fn new([compute_ms, reader_ms, comm_ms, pipeline_ms, overhead_ms]: [f64; 5]) -> Self {
        Self { compute_ms, reader_ms, comm_ms, pipeline_ms, overhead_ms }
    }

    pub fn parts(self) -> [f64; 5] {
        [self.compute_ms, self.reader_ms, self.comm_ms, self.pipeline_ms, self.overhead_ms]
    }

    pub fn mean(all: impl ExactSizeIterator<Item = Self>) -> Self {
        let count = all.len() as f64;
        Self::new(all.fold([0.0; 5], |sums, one| std::array::from_fn(|part| sums[part] + one.parts()[part] / count)))
    }

    /// The time in which it waits for no other place.
    pub fn busy(self) -> f64 {
        self.compute_ms + self.reader_ms + self.overhead_ms
    }
}

/// Stretches of time that do not overlap, each with the length of all before it.
struct Cover(Vec<(Range<f64>, f64)>);

impl Cover {
    fn new(stretches: &mut [Range<f64>]) -> Self {
        stretches.sort_by(|a, b| a.start.total_cmp(&b.start));
        let mut joined = Vec::<(Range<f64>, f64)>::new();
        for stretch in stretches {
            match joined.last_mut() {
                Some((last, _)) if stretch.start <= last.end => last.end = last.end.max(stretch.end),
                last => {
                    let before = last.map_or(0.0, |(last, before)| *before + last.end - last.start);
                    joined.push((stretch.clone(), before));
                }
            }
        }
        Self(joined)
    }

    fn within(&self, stretch: &Range<f64>) -> f64 {
        let until = |time: f64| {
            let last = self.0[..self.0.partition_point(|(own, _)| own.start < time)].last();
            last.map_or(0.0, |(own, before)| before + own.end.min(time) - own.start)
        };
        until(stretch.end) - until(stretch.start)
    }
}

/// An arrow from another place.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub from: usize,
    pub sent: f64,
    pub arrived: f64,
}

pub(super) struct Place<'a> {
    pub rank: u64,
    pub name: String,
    pub peaks: Option<Peaks>,
    pub tracks: Vec<&'a Track>,
    /// In the order in which they arrive.
    pub arrivals: Vec<Arrival>,
    /// Each has all that those before it have, and then: kernels; waits for batches; collectives, and data that is on its
    /// way; sends and receives; other waits for peers.
    covers: [Cover; 5],
}

pub(super) fn is_transfer(name: &str) -> bool {
    ["send", "receive", "recv"].iter().any(|verb| name.starts_with(verb))
}

impl<'a> Place<'a> {
    pub fn all(trace: &'a Recorded) -> Vec<Self> {
        let places = trace.places();
        let numbered =
            places.iter().enumerate().flat_map(|(number, tracks)| tracks.iter().map(move |(id, _)| (*id, number)));
        let numbers = numbered.collect::<HashMap<TrackId, usize>>();
        let mut arrivals = vec![Vec::new(); places.len()];
        for ends in trace.flows.values() {
            let ends = ends.map(|end| end.and_then(|(track, time)| Some((*numbers.get(&track)?, time))));
            if let [Some((from, sent)), Some((to, arrived))] = ends
                && from != to
                && sent < arrived
            {
                arrivals[to].push(Arrival { from, sent, arrived });
            }
        }
        places.into_iter().zip(arrivals).map(|(tracks, arrivals)| Self::new(trace, tracks, arrivals)).collect()
    }

    fn new(trace: &Recorded, tracks: Vec<(TrackId, &'a Track)>, mut arrivals: Vec<Arrival>) -> Self {
        arrivals.sort_by(|a, b| a.arrived.total_cmp(&b.arrived));
        let mut classes: [Vec<Range<f64>>; 5] = Default::default();
        classes[2].extend(arrivals.iter().map(|arrival| arrival.sent..arrival.arrived));
        for (_, track) in &tracks {
            // A reader's own thread works ahead, and holds nothing up.
            let is_waiting = track.has(Category::Kernel) || track.has(Category::Step);
            for &Slice { category, name, start, end, .. } in &track.slices {
                let name = &trace.texts[name];
                let class = match category {
                    Category::Kernel => 0,
                    Category::Reader if is_waiting || name.starts_with("wait") => 1,
                    Category::Copy if name == "upload" => 1,
                    Category::Comm if is_transfer(name) => 3,
                    Category::Comm if name.starts_with("wait") => 4,
                    Category::Comm => 2,
                    _ => continue,
                };
                classes[class].push(start..end);
            }
        }
        let mut so_far = Vec::new();
        let (rank, _) = tracks[0].0;
        let own = place_of(&tracks[0].1.name);
        let covers = classes.map(|class| {
            so_far.extend(class);
            Cover::new(&mut so_far)
        });
        let name = format!("rank {rank} {own}").trim_end().to_owned();
        let listed = trace.about.peaks.iter().find(|listed| listed.rank == rank && listed.place == own);
        let peaks = listed.map(|listed| listed.peaks).filter(Peaks::are_valid);
        Self { rank, name, peaks, tracks: tracks.into_iter().map(|(_, track)| track).collect(), arrivals, covers }
    }

    pub fn breakdown(&self, stretch: &Range<f64>) -> Breakdown {
        let [kernels, batches, wire, transfers, all] = self.covers.each_ref().map(|cover| cover.within(stretch));
        let parts = [
            kernels,
            batches - kernels,
            wire - batches + all - transfers,
            transfers - wire,
            stretch.end - stretch.start - all,
        ];
        Breakdown::new(parts.map(|micros| micros.max(0.0) / 1e3))
    }

    /// The stretches within `time` in which it runs no kernel, from the last to the first.
    pub fn gaps(&self, time: Range<f64>) -> impl Iterator<Item = Range<f64>> {
        let busy = &self.covers[0].0;
        let busy = busy[..busy.partition_point(|(own, _)| own.start < time.end)].iter().map(|(own, _)| own.clone());
        let mut end = time.end;
        let gaps = busy.rev().chain([time.start..time.start]).map(move |before| {
            let gap = before.end.max(time.start)..end;
            end = before.start;
            gap
        });
        gaps.take_while(move |gap| gap.end > time.start).filter(|gap| gap.start < gap.end)
    }

    pub fn kernels(&self) -> impl Iterator<Item = &'a Slice> {
        self.tracks.iter().flat_map(|track| track.of(Category::Kernel))
    }

    pub fn is_gpu(&self) -> bool {
        self.tracks.iter().any(|track| track.is_gpu())
    }
}
