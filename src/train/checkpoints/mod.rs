//! When checkpoints are written and which are kept. Each rank that can see the folder reads and writes its own slices, and
//! rank 0 does that for the others.

mod resume;
mod writing;

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use polyreme_core::{bail, ensure};
use polyreme_distributed::Job;
use polyreme_formats::checkpoint;
use polyreme_formats::file::{self, FolderLock, Locking};
pub(super) use writing::Writing;

use super::Event;
use crate::Result;

/// A folder of checkpoints. Each has the weights, the optimizer's state, the random state and the position in the data,
/// and fits any layout. One is written at the end of training, and when a signal stops it. Only one job at a time can
/// use a folder.
///
/// ```no_run
/// # use polyreme::{Checkpoints, Trainer, models::BuiltIn, optim::Optimizer};
/// let trainer = Trainer::new(BuiltIn::Mlp, Optimizer::adam(1e-3)).checkpoints(Checkpoints::new("run").every(1000).resume(true));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Checkpoints {
    folder: PathBuf,
    pub(super) every: Option<u64>,
    keep: usize,
    pub(super) resume: bool,
}

/// A folder of checkpoints that a job has to itself.
pub(super) struct Folder {
    job: &'static Job,
    checkpoints: Checkpoints,
    /// Tells this job's files from those of earlier ones.
    mark: u64,
    /// For each rank, whether it can read and write there.
    seen_by: Vec<bool>,
    _lock: Option<FolderLock>,
}

impl Checkpoints {
    /// Checkpoints in this folder, of which the last three are kept.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), every: None, keep: 3, resume: false }
    }

    /// Also writes one after every so many steps.
    pub fn every(self, steps: u64) -> Self {
        Self { every: Some(steps), ..self }
    }

    /// Sets how many are kept.
    pub fn keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// Sets whether training goes on from the last one, if there is one. If not, the folder must have none.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Takes the folder, and finds out which ranks can see it. All must call it together.
    pub(super) fn take(&self, job: &'static Job, announce: &mut dyn FnMut(Event)) -> Result<Folder> {
        let lock = self.lock(job, announce)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let mark = job.all_gather("the job's mark", &now)?[0];

        let mut seen_by = vec![true];
        if job.ranks() > 1 {
            // Another host may have a folder of the same name. The next job removes this file if a kill leaves it.
            let sign = self.folder.join(format!(".polyreme-{mark:x}"));
            if job.rank() == 0 {
                job.excused(|| file::write(&sign, |_| Ok(())))?;
            }
            job.barrier("the sign in the folder of checkpoints")?;
            let sees = sign.exists() && file::check_writable(&self.folder.join(format!("rank-{}", job.rank()))).is_ok();
            seen_by = job.all_gather("who sees the folder of checkpoints", &sees)?;
            if job.rank() == 0 {
                std::fs::remove_file(&sign).map_err(|cause| file::unwritable(&sign, cause))?;
            }
        }
        Ok(Folder { job, checkpoints: self.clone(), mark, seen_by, _lock: lock })
    }

    /// Makes the folder, and keeps other jobs out of it for as long as rank 0 keeps the lock.
    fn lock(&self, job: &Job, announce: &mut dyn FnMut(Event)) -> Result<Option<FolderLock>> {
        ensure!(
            self.every != Some(0) && self.keep > 0,
            Setting,
            "the steps between checkpoints, and the number to keep, must be at least 1"
        );
        if job.rank() > 0 {
            return Ok(None);
        }

        let folder = &self.folder;
        file::check_checkpoint_folder(folder)?;
        std::fs::create_dir_all(folder).map_err(|cause| file::unwritable(folder, cause))?;
        file::check_writable(&folder.join("step"))?;
        match job.excused(|| FolderLock::acquire(folder)) {
            Locking::Locked(lock) => Ok(Some(lock)),
            Locking::Taken => bail!(
                Setting,
                "another job is using {} for its checkpoints; wait until that has ended, or name another folder",
                folder.display()
            ),
            Locking::Unsupported(cause) => {
                announce(Event::Warning(format!(
                    "{} cannot be locked ({cause}), so make sure that no other job uses it",
                    folder.display()
                )));
                Ok(None)
            }
        }
    }

    fn prune(&self) -> Result<()> {
        for step in checkpoint::steps(&self.folder)?.into_iter().rev().skip(self.keep) {
            let old = checkpoint::path(&self.folder, step);
            std::fs::remove_file(&old).map_err(|cause| file::unwritable(&old, cause))?;
        }
        checkpoint::remove_stray_parts(&self.folder)
    }
}
