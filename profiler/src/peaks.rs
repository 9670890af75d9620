//! What a place can do at best. The job measures that, and its trace carries it to the report.

use serde::{Deserialize, Serialize};

/// Those of a whole place, with all its threads.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Peaks {
    /// The threads that they were measured for; 1 on a GPU.
    pub threads: usize,
    /// Its arithmetic, in GFLOP/s.
    pub gflops: f64,
    /// What it reads and writes in main memory, or in a GPU's own, in GB/s.
    pub memory_gbytes: f64,
    /// The same in its cache.
    pub cache_gbytes: f64,
    /// How many of a kernel's bytes are taken to be in that cache.
    pub cache_bytes: usize,
}

impl Peaks {
    /// A file may say anything.
    pub(crate) fn are_valid(&self) -> bool {
        let rates = [self.gflops, self.memory_gbytes, self.cache_gbytes];
        self.threads > 0 && rates.iter().all(|&rate| rate > 0.0)
    }

    /// The least microseconds for so many FLOPs.
    pub(crate) fn arithmetic_micros(&self, flops: f64) -> f64 {
        flops / self.gflops / 1e3
    }

    /// The least microseconds for a kernel to read and write so many bytes.
    pub(crate) fn traffic_micros(&self, bytes: f64) -> f64 {
        let cached = bytes.min(self.cache_bytes as f64);
        (cached / self.cache_gbytes + (bytes - cached) / self.memory_gbytes) / 1e3
    }
}

/// An entry of a trace's `otherData.peaks`.
#[derive(Deserialize, Serialize)]
pub(crate) struct PlacePeaks {
    pub rank: u64,
    /// What the names of its tracks begin with.
    pub place: String,
    #[serde(flatten)]
    pub peaks: Peaks,
}
