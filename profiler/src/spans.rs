//! Brings the application's `tracing` spans into the traces that are being recorded.
//!
//! `tracing-chrome` keeps its channel in a thread-local, so a process can have only one of its layers. That one writes
//! into a sink, which hands each finished span to the recorders.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Map, Value};
use tracing::dispatcher::{self, Dispatch};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing_chrome::{ChromeLayer, ChromeLayerBuilder, FlushGuard};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::record::{Category, Label, Recorder, lock};

struct Bridge {
    layer: ChromeLayer<Registry>,
    /// The time that the layer counts from.
    origin: Instant,
    flusher: Mutex<(FlushGuard, Receiver<()>)>,
}

static BRIDGE: LazyLock<Bridge> = LazyLock::new(|| {
    let (flushed, flushes) = channel();
    let sink = Sink { unread: Vec::new(), threads: HashMap::new(), flushed };
    let (layer, guard) = ChromeLayerBuilder::new().writer(sink).include_args(true).include_locations(false).build();
    Bridge { layer, origin: Instant::now(), flusher: Mutex::new((guard, flushes)) }
});
static RECORDERS: Mutex<Vec<Recorder>> = Mutex::new(Vec::new());
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static HAS_SPANS: AtomicBool = AtomicBool::new(false);

struct Spans;

/// The layer that passes spans on to the recorders. While there is none, it does nothing.
pub fn span_layer() -> impl Layer<Registry> {
    Spans
}

fn chrome() -> Option<&'static ChromeLayer<Registry>> {
    IS_RECORDING.load(Relaxed).then(|| {
        HAS_SPANS.store(true, Relaxed);
        &BRIDGE.layer
    })
}

impl Layer<Registry> for Spans {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<Registry>) {
        if let Some(layer) = chrome() {
            layer.on_new_span(attributes, id, context);
        }
    }

    fn on_record(&self, id: &Id, values: &Record, context: Context<Registry>) {
        if let Some(layer) = chrome() {
            layer.on_record(id, values, context);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<Registry>) {
        if let Some(layer) = chrome() {
            layer.on_enter(id, context);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<Registry>) {
        if let Some(layer) = chrome() {
            layer.on_exit(id, context);
        }
    }
}

/// Has `work`, on whatever thread, send its spans where this thread does.
pub fn inherit_subscriber<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let dispatch = dispatcher::get_default(Clone::clone);
    move || {
        if dispatch.is::<NoSubscriber>() { work() } else { dispatcher::with_default(&dispatch, work) }
    }
}

/// While it lives, a recorder gets the spans that end.
pub struct SpanCapture {
    recorder: Recorder,
    /// For a thread that has no subscriber.
    lent: Option<Dispatch>,
}

impl SpanCapture {
    /// Begins it.
    pub fn new(recorder: Recorder) -> Self {
        lock(&RECORDERS).push(recorder.clone());
        IS_RECORDING.store(true, Relaxed);
        let has_none = dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>());
        Self { recorder, lent: has_none.then(|| Dispatch::new(Registry::default().with(Spans))) }
    }

    /// Where the thread has no subscriber, lends it one for the time of `work`.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.lent {
            Some(dispatch) => dispatcher::with_default(dispatch, work),
            None => work(),
        }
    }
}

impl Drop for SpanCapture {
    fn drop(&mut self) {
        if HAS_SPANS.load(Relaxed) {
            let (guard, flushes) = &*lock(&BRIDGE.flusher);
            guard.flush();
            let _ = flushes.recv_timeout(Duration::from_secs(5));
        }
        let mut recorders = lock(&RECORDERS);
        recorders.retain(|other| !other.is(&self.recorder));
        IS_RECORDING.store(!recorders.is_empty(), Relaxed);
    }
}

#[derive(Deserialize)]
struct Event {
    ph: char,
    name: String,
    tid: u64,
    #[serde(default)]
    ts: f64,
    #[serde(default)]
    args: Map<String, Value>,
}

struct Sink {
    unread: Vec<u8>,
    /// Each thread's name, and the spans that it is in.
    threads: HashMap<u64, (String, Vec<Event>)>,
    flushed: Sender<()>,
}

impl Sink {
    fn take(&mut self, event: Event) {
        let (thread, open) = self.threads.entry(event.tid).or_default();
        match event.ph {
            'M' => *thread = format!("spans of {} ({})", event.args["name"].as_str().unwrap_or_default(), event.tid),
            'B' => open.push(event),
            _ => {
                // A span may have begun or ended while nothing was recorded.
                let Some(at) = open.iter().rposition(|begun| begun.name == event.name) else { return };
                let times = [open[at].ts, event.ts].map(|micros| BRIDGE.origin + Duration::from_secs_f64(micros / 1e6));
                let fields = Value::from(event.args).to_string();
                open.truncate(at);
                for recorder in lock(&RECORDERS).iter() {
                    let label = recorder.label(Label::new(Category::Span, &event.name));
                    recorder.track(thread).record_span(label, times, fields[1..fields.len() - 1].into());
                }
            }
        }
    }
}

/// It is given the text of a JSON array, with an event on each line.
impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.unread.extend(bytes);
        let text = std::mem::take(&mut self.unread);
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            match serde_json::Deserializer::from_slice(line).into_iter().next() {
                Some(Ok(event)) => self.take(event),
                _ if !line.ends_with(b"\n") => self.unread = line.to_vec(),
                _ => {}
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let _ = self.flushed.send(());
        Ok(())
    }
}
