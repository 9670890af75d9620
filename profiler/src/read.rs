//! Reads a trace back, or as much as there is of one that was cut off.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::peaks::PlacePeaks;
use crate::record::Category;
use crate::{FORMAT_VERSION, place_of};

/// Why a file is no trace that can be used.
#[derive(Debug)]
pub struct Unreadable(pub String);

/// Times are in microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slice {
    pub category: Category,
    /// Positions among the trace's texts.
    pub name: usize,
    pub origin: usize,
    pub start: f64,
    pub end: f64,
    pub flops: f64,
    pub bytes: f64,
    /// The number of a step, if it has one.
    pub number: Option<u64>,
    pub unfinished: bool,
}

#[derive(Default)]
pub(crate) struct Track {
    pub name: String,
    /// In the order of their starts.
    pub slices: Vec<Slice>,
    /// Those that a `B` event has begun.
    open: Vec<Slice>,
}

/// A rank, and a track's number.
pub(crate) type TrackId = (u64, u64);

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct About {
    polyreme_trace: u32,
    pub ranks: usize,
    pub stages: Option<usize>,
    pub tensor_parallel: Option<usize>,
    pub dropped_steps: Option<u64>,
    pub peaks: Vec<PlacePeaks>,
}

/// A trace as a file has it.
#[derive(Default)]
pub struct Recorded {
    pub(crate) about: About,
    pub(crate) tracks: BTreeMap<TrackId, Track>,
    pub(crate) hosts: BTreeMap<u64, String>,
    /// The track and the time of both ends of each arrow.
    pub(crate) flows: HashMap<String, [Option<(TrackId, f64)>; 2]>,
    /// The highest value of each counter, by its rank and name.
    pub(crate) peaks: HashMap<(u64, String), f64>,
    pub(crate) texts: Vec<String>,
    known: HashMap<String, usize>,
    /// If the file was cut off, the time of its last event.
    pub(crate) cut_off: Option<f64>,
}

/// The kernels of one place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timings {
    /// Whether it is a GPU.
    pub is_gpu: bool,
    /// For each origin: the nanoseconds that its kernels have taken, their FLOPs, and their bytes.
    pub origins: BTreeMap<String, [f64; 3]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    ph: char,
    #[serde(borrow)]
    name: Cow<'a, str>,
    cat: Category,
    pid: u64,
    tid: u64,
    ts: f64,
    dur: f64,
    id: Option<&'a RawValue>,
    /// An application's spans may have anything here.
    args: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments<'a> {
    name: String,
    host: String,
    #[serde(borrow)]
    origin: Cow<'a, str>,
    flops: f64,
    bytes: f64,
    step: Option<u64>,
    unfinished: bool,
    value: f64,
    of: String,
}

impl Recorded {
    /// Reads JSON text.
    pub fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        let mut trace = Self { cut_off: Some(0.0), ..Self::default() };
        match Events(&mut trace).deserialize(&mut serde_json::Deserializer::from_slice(json)) {
            _ if trace.about.polyreme_trace > FORMAT_VERSION => {
                return Err(Unreadable("it is a trace of a newer format; update Polyreme".to_owned()));
            }
            Ok(()) => trace.cut_off = None,
            Err(cause) if cause.is_eof() && !trace.tracks.is_empty() => {}
            Err(cause) => {
                return Err(Unreadable(format!("it is not a Chrome trace ({cause}); record one with --trace")));
            }
        }
        trace.tracks.values_mut().for_each(|track| track.slices.sort_by(|a, b| a.start.total_cmp(&b.start)));
        Ok(trace)
    }

    /// The tracks of each place that has run a kernel, by rank and then in the order of its places.
    pub(crate) fn places(&self) -> Vec<Vec<(TrackId, &Track)>> {
        let mut places = Vec::<Vec<_>>::new();
        let mut numbers = HashMap::new();
        for (&id, track) in &self.tracks {
            let number = *numbers.entry((id.0, place_of(&track.name))).or_insert(places.len());
            places.resize_with(places.len().max(number + 1), Vec::new);
            places[number].push((id, track));
        }
        places.retain(|tracks| tracks.iter().any(|(_, track)| track.has(Category::Kernel)));
        places
    }

    /// What it says of how long kernels take, for balancing a later run.
    pub fn timings(&self) -> Vec<Timings> {
        let of_place = |tracks: Vec<(TrackId, &Track)>| {
            let mut timings = Timings { is_gpu: tracks.iter().any(|(_, track)| track.is_gpu()), ..Timings::default() };
            for kernel in tracks.iter().flat_map(|(_, track)| track.of(Category::Kernel)) {
                let terms = [(kernel.end - kernel.start) * 1e3, kernel.flops, kernel.bytes];
                let sums = timings.origins.entry(self.texts[kernel.origin].clone()).or_default();
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
            timings
        };
        self.places().into_iter().map(of_place).collect()
    }

    fn text(&mut self, text: &str) -> usize {
        self.known.get(text).copied().unwrap_or_else(|| {
            self.known.insert(text.to_owned(), self.texts.len());
            self.texts.push(text.to_owned());
            self.texts.len() - 1
        })
    }

    fn add(&mut self, Event { ph, name, cat, pid, tid, ts, dur, id, args }: Event) {
        let Arguments { name: title, host, origin, flops, bytes, step, unfinished, value, of } =
            args.and_then(|args| serde_json::from_str(args.get()).ok()).unwrap_or_default();
        self.cut_off = self.cut_off.map(|last| last.max(ts));
        match (ph, &*name.clone(), id) {
            ('M', "process_name", _) => _ = self.hosts.insert(pid, host),
            ('M', "thread_name", _) => self.tracks.entry((pid, tid)).or_default().name = title,
            ('C', ..) => {
                let peak = self.peaks.entry((pid, name.into_owned())).or_default();
                *peak = value.max(*peak);
            }
            ('s' | 'f', _, Some(id)) => {
                self.flows.entry(id.get().to_owned()).or_default()[usize::from(ph == 'f')] = Some(((pid, tid), ts))
            }
            ('X' | 'B', ..) => {
                // A collective comes from what it moves.
                let origin = if cat == Category::Comm { of.into() } else { origin };
                let name = self.text(&name);
                let origin = self.text(&origin);
                let [flops, bytes, length] = [flops, bytes, dur].map(|x| x.max(0.0));
                let slice = Slice {
                    category: cat,
                    name,
                    origin,
                    start: ts,
                    end: ts + length,
                    flops,
                    bytes,
                    number: step,
                    unfinished,
                };
                let track = self.tracks.entry((pid, tid)).or_default();
                if ph == 'X' { &mut track.slices } else { &mut track.open }.push(slice);
            }
            ('E', ..) => {
                let track = self.tracks.entry((pid, tid)).or_default();
                track.slices.extend(track.open.pop().map(|slice| Slice { end: ts.max(slice.start), ..slice }));
            }
            _ => {}
        }
    }
}

impl Track {
    pub fn of(&self, category: Category) -> impl Iterator<Item = &Slice> {
        self.slices.iter().filter(move |slice| slice.category == category)
    }

    pub fn has(&self, category: Category) -> bool {
        self.of(category).next().is_some()
    }

    pub fn is_gpu(&self) -> bool {
        self.name.contains("GPU")
    }
}

/// Adds each event as it is parsed, so that those before an error are kept.
struct Events<'a>(&'a mut Recorded);

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.0.add(event);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            match &*key {
                "traceEvents" => members.next_value_seed(Events(self.0))?,
                "otherData" => self.0.about = members.next_value()?,
                _ => _ = members.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
