//! Records what each thread did and when, writes that as a Chrome trace, and reads from one where the time went.
//!
//! Everything that describes a slice is registered once as a [`Label`], so that recording one costs two clock reads
//! and a push.

mod chrome;
mod curves;
mod flows;
mod peaks;
mod read;
mod record;
mod report;
mod spans;

pub use chrome::{FORMAT_VERSION, write_chrome};
pub use curves::Curves;
pub use peaks::Peaks;
pub use read::{Recorded, Timings, Unreadable};
pub use record::{Category, ClockOffset, Label, LabelId, Lanes, Part, Recorder, Track};
pub use report::{Bottleneck, Report};
pub use spans::{SpanCapture, inherit_subscriber, span_layer};

/// The place that a track belongs to. In a process of several, its name begins with that of the place.
fn place_of(track: &str) -> &str {
    track.split(' ').next().filter(|word| word.contains(':')).unwrap_or_default()
}

/// The counters of a place's memory by kind, after the place's name.
pub const MEMORY_COUNTERS: [&str; 3] = ["weights, MB", "optimizer state, MB", "activations, MB"];
