//! Has all GPUs of a job take the same fast paths, so that they round alike.

use std::collections::HashSet;
use std::sync::Mutex;

use polyreme_core::Result;
use polyreme_devices::cuda::{Cuda, Paths};
use serde::{Deserialize, Serialize};

use crate::Job;

/// A new shape may bring new code, which may fail on one GPU. The others follow within so many runs.
const INTERVAL: usize = 100;

/// What one rank tells the others.
#[derive(Serialize, Deserialize)]
struct Findings {
    paths: u8,
    warnings: Vec<String>,
}

pub(crate) struct FastPaths {
    /// Those of this process.
    gpus: Vec<Cuda>,
    /// The programs that have run.
    programs: HashSet<u64>,
    runs: usize,
    /// Those of other ranks too.
    warnings: Mutex<Vec<String>>,
}

impl FastPaths {
    pub fn new(gpus: Vec<Cuda>) -> Self {
        Self { gpus, programs: HashSet::new(), runs: 0, warnings: Mutex::default() }
    }

    /// Counts a run, and says whether the places are to plan it and agree first. All ranks get the same answer.
    pub fn is_due(&mut self, program: u64) -> bool {
        self.runs += 1;
        self.programs.insert(program) || self.runs.is_multiple_of(INTERVAL)
    }

    /// Keeps the paths that all GPUs of the job have.
    pub fn agree(&self, job: &Job) -> Result<()> {
        let own = Findings {
            paths: self.gpus.iter().fold(Paths::ALL.0, |paths, gpu| paths & gpu.paths().0),
            warnings: self.gpus.iter().flat_map(Cuda::take_warnings).collect(),
        };
        for (rank, findings) in job.all_gather("the GPUs' fast paths", &own)?.into_iter().enumerate() {
            for gpu in &self.gpus {
                gpu.restrict(Paths(findings.paths));
            }
            let origin = if job.ranks() > 1 { format!("on rank {rank}, ") } else { String::new() };
            let warnings = findings.warnings.iter().map(|warning| format!("{origin}{warning}"));
            self.warnings.lock().expect("nothing panics under it").extend(warnings);
        }
        Ok(())
    }

    /// With other ranks, a failure is only told once they have agreed.
    pub fn take_warnings(&self, job: &Job) -> Vec<String> {
        let mut warnings = std::mem::take(&mut *self.warnings.lock().expect("nothing panics under it"));
        if job.ranks() == 1 {
            warnings.extend(self.gpus.iter().flat_map(Cuda::take_warnings));
        }
        warnings
    }
}
