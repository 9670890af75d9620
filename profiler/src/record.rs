//! Per-thread buffers of timed slices. They share one budget, and the oldest steps make room for new ones.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Peaks;

/// The most bytes that an event takes in the file beside its label, and that both ends of an arrow do.
const EVENT_BYTES: usize = 110;
const FLOW_BYTES: usize = 350;

/// What kind of work a slice stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    /// One step of training, or one run of a program.
    Step,
    /// One kernel.
    Kernel,
    /// A collective, or waiting for one.
    Comm,
    /// Assembling a batch, or waiting for one.
    Reader,
    /// Moving bytes.
    Copy,
    /// Compiling, evaluating or saving.
    Host,
    /// A quantity over time.
    Counter,
    /// The application's own work.
    #[default]
    #[serde(other)]
    Span,
}

/// The part of a slice that is the same each time it occurs.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Label {
    pub(crate) name: String,
    pub(crate) category: Category,
    pub(crate) arguments: Map<String, Value>,
}

impl Label {
    /// A label without arguments.
    pub fn new(category: Category, name: impl Into<String>) -> Self {
        Self { name: name.into(), category, arguments: Map::new() }
    }

    /// Adds an entry to the slice's `args`. Slices with the same `among` are paired across places, in their order.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.arguments.insert(key.to_owned(), value.into());
        self
    }

    /// As JSON members, up to the arguments' closing brace.
    pub(crate) fn members(&self) -> String {
        let text = json!({ "cat": self.category, "name": self.name, "args": self.arguments }).to_string();
        text[1..text.len() - 2].to_owned()
    }
}

/// A label registered with a [`Recorder`].
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct LabelId(pub(crate) u32, u32);

/// What differs between the slices of one label. Such a label has no arguments.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Detail {
    Step(u64),
    /// A step that had not ended when the trace was written, or has failed.
    Unfinished(u64),
    /// What tells a batch from all others of its place.
    Batch(u64),
    Value(f64),
    /// The members of a JSON object.
    Fields(Box<str>),
}

/// Its start and end are nanoseconds since the recorder was made.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Slice(pub LabelId, pub u64, pub u64, pub Option<Detail>);

impl Slice {
    fn bytes(&self) -> usize {
        self.0.1 as usize + if let Some(Detail::Fields(fields)) = &self.3 { fields.len() } else { 0 }
    }
}

struct Timeline {
    name: String,
    slices: Mutex<Vec<Slice>>,
}

/// How a rank's clock compares with rank 0's, in nanoseconds.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct ClockOffset {
    /// Its own time.
    pub at: u64,
    /// How far rank 0's clock was ahead then.
    pub ahead: i64,
}

/// One rank's part of a trace.
#[derive(Default, Deserialize, Serialize)]
pub struct Part {
    /// Its rank.
    pub rank: usize,
    /// Its host.
    pub host: String,
    /// From its start, and from its end if it has got there.
    pub offsets: Vec<ClockOffset>,
    pub(crate) stages: usize,
    pub(crate) members: usize,
    pub(crate) peaks: BTreeMap<String, Peaks>,
    /// The slices and the steps that there was no room for.
    pub(crate) dropped: [u64; 2],
    pub(crate) labels: Vec<Label>,
    pub(crate) tracks: Vec<(String, Vec<Slice>)>,
}

type OpenStep = (Arc<Timeline>, Slice);

struct Recording {
    origin: Instant,
    limit: usize,
    window: RangeInclusive<u64>,
    /// The times at which the window has opened and closed.
    open: [AtomicU64; 2],
    /// All that began before this has been dropped.
    horizon: AtomicU64,
    /// The bytes that the slices would take in the file.
    held: AtomicUsize,
    dropped: [AtomicU64; 2],
    stages: AtomicUsize,
    members: AtomicUsize,
    /// By the name of their place.
    peaks: Mutex<BTreeMap<String, Peaks>>,
    labels: Mutex<(Vec<Label>, HashMap<String, LabelId>)>,
    timelines: Mutex<Vec<Arc<Timeline>>>,
    /// The last step to have begun, and until it ends, its timeline and slice.
    step: Mutex<(u64, Option<OpenStep>)>,
    step_label: LabelId,
}

/// One rank's trace in the making. Clones record into the same trace.
#[derive(Clone)]
pub struct Recorder(Arc<Recording>);

impl Recorder {
    /// One that keeps the last of the steps in `window` that fit in `limit` bytes of a file.
    pub fn new(limit: usize, window: RangeInclusive<u64>) -> Self {
        let mut labels = Default::default();
        Self(Arc::new(Recording {
            origin: Instant::now(),
            limit,
            open: [if *window.start() > 1 { u64::MAX } else { 0 }, u64::MAX].map(AtomicU64::new),
            window,
            horizon: 0.into(),
            held: 0.into(),
            dropped: Default::default(),
            stages: 1.into(),
            members: 1.into(),
            peaks: Mutex::default(),
            step_label: register(&mut labels, Label::new(Category::Step, "step")),
            labels: Mutex::new(labels),
            timelines: Mutex::default(),
            step: Mutex::default(),
        }))
    }

    /// The time that its slices are counted from.
    pub fn origin(&self) -> Instant {
        self.0.origin
    }

    /// Notes the stages of a replica, and how many neighbouring places share each.
    pub fn set_mesh(&self, stages: usize, members: usize) {
        self.0.members.store(members, Relaxed);
        self.0.stages.store(stages, Relaxed);
    }

    /// Notes the peaks of the place with which tracks' names begin. Of several executors there, the fastest counts.
    pub fn set_peaks(&self, place: &str, peaks: Peaks) {
        let mut all = lock(&self.0.peaks);
        if all.get(place).is_none_or(|known| known.gflops < peaks.gflops) {
            all.insert(place.to_owned(), peaks);
        }
    }

    /// Registers a label.
    pub fn label(&self, label: Label) -> LabelId {
        register(&mut lock(&self.0.labels), label)
    }

    /// Tracks of this name and a number, as many as are needed.
    pub fn lanes(&self, name: &str) -> Lanes {
        Lanes { recorder: self.clone(), name: name.to_owned(), tracks: Vec::new() }
    }

    /// The track of this name, made on first use. Its slices must nest, so one thread at a time records on it.
    pub fn track(&self, name: &str) -> Track {
        let mut timelines = lock(&self.0.timelines);
        let index = timelines.iter().position(|timeline| timeline.name == name).unwrap_or_else(|| {
            timelines.push(Arc::new(Timeline { name: name.to_owned(), slices: Mutex::default() }));
            timelines.len() - 1
        });
        Track { recorder: self.clone(), timeline: timelines[index].clone() }
    }

    /// The last steps that fit in `limit` bytes, with the one under way. Any thread may call it at any time.
    pub fn part(&self, limit: usize) -> Part {
        let open = lock(&self.0.step).1.clone();
        let now = self.since(Instant::now());
        let timelines = lock(&self.0.timelines);
        let cutoff = cutoff(&timelines, limit);
        let mut dropped = self.0.dropped.each_ref().map(|count| count.load(Relaxed));
        let of_timeline = |timeline: &Arc<Timeline>| {
            let mut slices = lock(&timeline.slices).clone();
            let open = open.iter().filter(|(own, slice)| Arc::ptr_eq(own, timeline) && self.is_open(slice.1));
            slices.extend(open.map(|(_, Slice(label, start, _, detail))| Slice(*label, *start, now, detail.clone())));
            drop_before(cutoff.max(self.0.horizon.load(Relaxed)), &mut slices, &mut dropped);
            (timeline.name.clone(), slices)
        };
        let tracks = timelines.iter().map(of_timeline).collect();
        let stages = self.0.stages.load(Relaxed);
        let labels = lock(&self.0.labels).0.clone();
        let peaks = lock(&self.0.peaks).clone();
        Part { stages, members: self.0.members.load(Relaxed), peaks, dropped, labels, tracks, ..Part::default() }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn since(&self, instant: Instant) -> u64 {
        instant.duration_since(self.0.origin).as_nanos() as u64
    }

    fn is_open(&self, time: u64) -> bool {
        (self.0.open[0].load(Relaxed)..self.0.open[1].load(Relaxed)).contains(&time)
    }

    /// Frees an eighth of the budget, so that the cost of looking through all slices is spread over many.
    #[cold]
    fn make_room(&self) {
        let timelines = lock(&self.0.timelines);
        let mut dropped = [0; 2];
        let cutoff = cutoff(&timelines, self.0.limit / 8 * 7);
        self.0.horizon.fetch_max(cutoff, Relaxed);
        for timeline in timelines.iter() {
            self.0.held.fetch_sub(drop_before(cutoff, &mut lock(&timeline.slices), &mut dropped), Relaxed);
        }
        self.0.dropped.iter().zip(dropped).for_each(|(count, more)| _ = count.fetch_add(more, Relaxed));
    }
}

fn register((labels, known): &mut (Vec<Label>, HashMap<String, LabelId>), label: Label) -> LabelId {
    *known.entry(label.members()).or_insert_with_key(|members| {
        let flow = if matches!(label.category, Category::Comm | Category::Reader) { FLOW_BYTES } else { 0 };
        labels.push(label);
        LabelId(labels.len() as u32 - 1, (members.len() + EVENT_BYTES + flow) as u32)
    })
}

/// A time from which on the slices fit in `limit` bytes: the start of a step, unless not even one fits.
fn cutoff(timelines: &[Arc<Timeline>], limit: usize) -> u64 {
    let mut sizes = Vec::new();
    let mut steps = Vec::new();
    for timeline in timelines {
        let slices = lock(&timeline.slices);
        sizes.extend(slices.iter().map(|slice| (slice.1, slice.bytes())));
        steps.extend(slices.iter().filter(|slice| matches!(slice.3, Some(Detail::Step(_)))).map(|slice| slice.1));
    }
    // Each timeline is all but sorted, which this sort makes use of.
    sizes.sort_by_key(|size| size.0);
    let mut total = 0;
    let overflows = |(_, bytes): &(u64, usize)| {
        total += bytes;
        total > limit
    };
    let Some((last, _)) = sizes.into_iter().rfind(overflows) else { return 0 };
    steps.into_iter().filter(|&start| start > last).min().unwrap_or(last + 1)
}

/// Gives the bytes that it has freed.
fn drop_before(cutoff: u64, slices: &mut Vec<Slice>, dropped: &mut [u64; 2]) -> usize {
    let count = |slice: Slice| {
        *dropped = [dropped[0] + 1, dropped[1] + u64::from(matches!(slice.3, Some(Detail::Step(_))))];
        slice.bytes()
    };
    slices.extract_if(.., |slice| slice.1 < cutoff).map(count).sum()
}

/// Rows of the trace for slices that overlap without nesting. Each goes on the first row that is free.
pub struct Lanes {
    recorder: Recorder,
    name: String,
    /// Each with the end of its last slice.
    tracks: Vec<(Track, Instant)>,
}

impl Lanes {
    /// Records a slice that began at `start` and ends now.
    pub fn record(&mut self, label: LabelId, start: Instant) {
        let free = self.tracks.iter().position(|(_, end)| *end <= start).unwrap_or_else(|| {
            self.tracks.push((self.recorder.track(&format!("{} {}", self.name, self.tracks.len())), start));
            self.tracks.len() - 1
        });
        self.tracks[free].0.record(label, start);
        self.tracks[free].1 = Instant::now();
    }
}

/// One row of the trace.
#[derive(Clone)]
pub struct Track {
    recorder: Recorder,
    timeline: Arc<Timeline>,
}

impl Track {
    /// What it is a part of.
    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Records a slice that began at `start` and ends now.
    pub fn record(&self, label: LabelId, start: Instant) {
        self.record_between(label, start, Instant::now());
    }

    /// Another track of the same place.
    pub fn sibling(&self, name: &str) -> Self {
        self.recorder.track(&self.qualify(name))
    }

    /// Registers a counter of its place.
    pub fn counter(&self, name: &str) -> LabelId {
        self.recorder.label(Label::new(Category::Counter, self.qualify(name)))
    }

    /// Does some work, and records it.
    pub fn time<T>(track: Option<&Self>, category: Category, name: &str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        if let Some(track) = track {
            track.record(track.recorder.label(Label::new(category, name)), start);
        }
        result
    }

    fn qualify(&self, name: &str) -> String {
        format!("{} {name}", crate::place_of(&self.timeline.name)).trim_start().to_owned()
    }

    /// Records a slice that has ended.
    pub fn record_between(&self, label: LabelId, start: Instant, end: Instant) {
        self.push(label, [start, end], None);
    }

    /// Records the making of a batch, or the taking of it. An arrow joins the two.
    pub fn record_batch(&self, label: LabelId, start: Instant, batch: u64) {
        self.push(label, [start, Instant::now()], Some(Detail::Batch(batch)));
    }

    /// Records the present value of a counter.
    pub fn count(&self, label: LabelId, value: f64) {
        if value.is_finite() {
            self.push(label, [Instant::now(); 2], Some(Detail::Value(value)));
        }
    }

    /// Begins the step of this number, or else the one after the last.
    pub fn begin_step(&self, number: Option<u64>) {
        let Recording { window, open, step, step_label, .. } = &*self.recorder.0;
        let now = self.recorder.since(Instant::now());
        let mut step = lock(step);
        let number = number.unwrap_or(step.0 + 1);
        if window.contains(&number) {
            open[0].fetch_min(now, Relaxed);
        }
        *step = (number, Some((self.timeline.clone(), Slice(*step_label, now, now, Some(Detail::Unfinished(number))))));
    }

    /// Ends the step, which is no step after all unless it `has_run`.
    pub fn end_step(&self, has_run: bool) {
        let Recording { window, open, step, .. } = &*self.recorder.0;
        let now = self.recorder.since(Instant::now());
        let mut step = lock(step);
        step.0 -= u64::from(!has_run);
        if let (number, Some((_, Slice(label, start, ..)))) = (step.0, step.1.take().filter(|_| has_run)) {
            drop(step);
            self.keep(Slice(label, start, now, Some(Detail::Step(number))));
            if number >= *window.end() {
                open[1].fetch_min(now, Relaxed);
            }
        }
    }

    /// A span may outlast all that is kept, so it is cut short and not dropped.
    pub(crate) fn record_span(&self, label: LabelId, [start, end]: [Instant; 2], fields: Box<str>) {
        let Recording { open, horizon, .. } = &*self.recorder.0;
        let [start, end] = [start, end].map(|time| self.recorder.since(time));
        let start = start.max(open[0].load(Relaxed)).max(horizon.load(Relaxed).min(end));
        if start <= end {
            self.keep(Slice(label, start, end.min(open[1].load(Relaxed)), Some(Detail::Fields(fields))));
        }
    }

    fn push(&self, label: LabelId, times: [Instant; 2], detail: Option<Detail>) {
        let [start, end] = times.map(|time| self.recorder.since(time));
        self.keep(Slice(label, start, end, detail));
    }

    fn keep(&self, slice: Slice) {
        if self.recorder.is_open(slice.1) {
            let held = self.recorder.0.held.fetch_add(slice.bytes(), Relaxed);
            lock(&self.timeline.slices).push(slice);
            if held > self.recorder.0.limit {
                self.recorder.make_room();
            }
        }
    }
}

/// A push leaves its list whole even if the thread then panics, and a trace is wanted most after a failure.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
