//! Times work on streams with events, and puts it on the host's clock.
//!
//! Each synchronisation ends with an event whose time the host knows, because it has just waited for it. The others are
//! measured back from that one, so the two clocks cannot drift apart.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use polyreme_core::Result;
use polyreme_core::accelerator::Stream;
use polyreme_profiler::{LabelId, Track};

use super::driver::{Event, Streams, ask, check};
use super::libcuda::cuda;

/// Some work between two events. A graph keeps those that it has, and they are recorded at each replay.
pub(super) struct Span {
    stream: Stream,
    label: LabelId,
    events: [Event; 2],
}

pub(super) struct Timeline {
    streams: Arc<Streams>,
    /// For each stream, with the end of its last slice.
    tracks: [(Track, Instant); 3],
    pub open: Vec<Arc<Span>>,
    spare: Vec<Arc<Span>>,
    pub anchor: Event,
    pub is_capturing: bool,
}

impl Timeline {
    pub fn new(streams: &Arc<Streams>, tracks: [Track; 3]) -> Result<Self> {
        let tracks = tracks.map(|track| (track, Instant::now()));
        Ok(Self {
            streams: streams.clone(),
            tracks,
            open: Vec::new(),
            spare: Vec::new(),
            anchor: Event::new(streams, true)?,
            is_capturing: false,
        })
    }

    pub fn begin(&mut self, stream: Stream, label: LabelId) -> Result<Span> {
        let events = match self.spare.pop().and_then(Arc::into_inner) {
            Some(span) => span.events,
            None => [Event::new(&self.streams, true)?, Event::new(&self.streams, true)?],
        };
        self.mark(&events[0], stream).map(|()| Span { stream, label, events })
    }

    pub fn end(&mut self, span: Span) -> Result<()> {
        self.mark(&span.events[1], span.stream)?;
        self.open.push(Arc::new(span));
        Ok(())
    }

    /// In a capture, a plain record only orders streams, and takes no time stamp.
    fn mark(&self, event: &Event, stream: Stream) -> Result<()> {
        let flags = if self.is_capturing { sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32 } else { 0 };
        // SAFETY: both are alive, and of one context.
        check(unsafe { (cuda().record_event_with_flags)(event.handle.0, self.streams.get(stream)?, flags) })
    }

    /// Records the spans that have ended, given that the anchor has just passed.
    pub fn resolve(&mut self, now: Instant) -> Result<()> {
        let time = |event: &Event| {
            // SAFETY: both events are timed, and past.
            let milliseconds = f64::from(unsafe {
                ask(|elapsed| (cuda().elapsed_time)(elapsed, event.handle.0, self.anchor.handle.0))
            }?);
            Ok(now - Duration::from_secs_f64(milliseconds.max(0.0) / 1e3))
        };
        for span in std::mem::take(&mut self.open) {
            if !span.events[1].is_past()? {
                self.open.push(span);
                continue;
            }
            let [start, end]: [Result<Instant>; 2] = span.events.each_ref().map(time);
            let (track, last) = &mut self.tracks[span.stream as usize];
            let start = start?.max(*last);
            *last = end?.max(start);
            track.record_between(span.label, start, *last);
            self.spare.extend((Arc::strong_count(&span) == 1).then_some(span));
        }
        Ok(())
    }
}
