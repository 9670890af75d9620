//! Reads a trace, and says where the time went.

use std::fmt;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use polyreme_core::{ensure, error};
use polyreme_formats::file;
use polyreme_profiler::{Bottleneck, Recorded, Report, Unreadable};

use crate::{Curves, Result};

/// The most bytes that a gzipped trace may unpack to.
const MOST_UNPACKED: u64 = 4_000_000_000;

/// Reads a trace, which may be gzipped or cut off, for `use_it`. Errors name the file.
pub(crate) fn read_trace<T>(path: &Path, use_it: impl FnOnce(&Recorded) -> Result<T, Unreadable>) -> Result<T> {
    file::read_as(path, file::Wanted::Trace, |mut bytes| {
        if bytes.starts_with(&[0x1f, 0x8b]) {
            let mut text = Vec::new();
            // What comes before the damage is still a trace.
            let _ = flate2::bufread::MultiGzDecoder::new(&bytes[..]).take(MOST_UNPACKED).read_to_end(&mut text);
            ensure!((text.len() as u64) < MOST_UNPACKED, Data, "it unpacks to over 4 GB; record fewer steps");
            bytes = text.into();
        }
        Recorded::parse(&bytes).and_then(|trace| use_it(&trace)).map_err(|Unreadable(cause)| error!(Data, "{cause}"))
    })
}

/// Where the time of a traced job went, and what to try. It prints as text; [`Trace`](crate::Trace) has an example.
pub struct Profile(Report);

impl Profile {
    /// Reads a trace, which may be gzipped or cut off.
    pub fn read(trace: impl AsRef<Path>) -> Result<Self> {
        read_trace(trace.as_ref(), Report::new).map(Self)
    }

    /// The mean time of the steps that compile nothing.
    pub fn step(&self) -> Duration {
        Duration::try_from_secs_f64(self.0.step_ms / 1e3).unwrap_or(Duration::MAX)
    }

    /// What holds the job up.
    pub fn bottleneck(&self) -> Bottleneck {
        self.0.bottleneck()
    }

    /// The rank that the others wait for, if there is one.
    pub fn straggler(&self) -> Option<usize> {
        self.0.straggler().map(|rank| rank as usize)
    }

    /// All its figures, as a JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&self.0).expect("only strings and numbers")
    }

    /// Writes one self-contained page, with pictures.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), |to| to.write_all(self.0.html(None).as_bytes()))
    }

    /// The same, with the curves of some runs at its end.
    pub fn save_html_with(&self, curves: &Curves, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), |to| to.write_all(self.0.html(Some(&curves.0)).as_bytes()))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
