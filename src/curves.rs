//! Reads files of metrics, and draws their curves.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use polyreme_core::error;
use polyreme_formats::file;
use polyreme_profiler::Unreadable;

use crate::Result;

/// The losses and other figures of some runs, by step. It prints as a line for each run.
pub struct Curves(pub(crate) polyreme_profiler::Curves);

impl Curves {
    /// Reads what [`Trainer::metrics`](crate::Trainer::metrics) has written, or is still writing.
    pub fn read(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut curves = polyreme_profiler::Curves::default();
        for path in paths {
            let name = path.as_ref().display().to_string();
            let added = std::fs::read(&path).map_err(|cause| error!(System, "{cause}"));
            let added =
                added.and_then(|lines| curves.add(&name, &lines).map_err(|Unreadable(cause)| error!(Data, "{cause}")));
            added.map_err(|error| error.context(format!("cannot read {name}")))?;
        }
        Ok(Self(curves))
    }

    /// Whether a file begins as one of metrics does.
    pub fn is_metrics_file(path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        let file = path.is_file().then(|| std::fs::File::open(path).ok()).flatten();
        let line = file.and_then(|file| BufReader::new(file.take(1 << 16)).lines().next()?.ok());
        let Some(record) = line.and_then(|line| line.parse::<serde_json::Value>().ok()) else { return false };
        record["step"].is_u64() && ["loss", "eval_loss"].iter().any(|field| record.get(field).is_some())
    }

    /// Writes one self-contained page, with a picture for each figure.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), |to| to.write_all(self.0.html().as_bytes()))
    }
}

impl fmt::Display for Curves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Curves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Curves").finish_non_exhaustive()
    }
}
