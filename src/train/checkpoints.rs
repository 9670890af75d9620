//! When checkpoints are written, which are kept, and how a run goes on from one. Only rank 0 touches the files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use polyreme_core::ir::Type;
use polyreme_core::{bail, ensure};
use polyreme_distributed::{Holdings, Job, differences};
use polyreme_formats::checkpoint::{self, Facts, Header, Progress};
use polyreme_formats::file::{self, FolderLock, Locking};
use polyreme_formats::{Note, Stored};

use super::Event;
use super::identity::comparable;
use super::objective::Objective;
use super::session::Session;
use crate::optim::is_master;
use crate::weights::check_finite;
use crate::{Array, DType, ErrorKind, Result, Scope};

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

/// The types of those that a run needs of a checkpoint.
type Variables<'a> = BTreeMap<&'a str, Type>;

/// The checkpoint that a run goes on from.
struct Found {
    progress: Progress,
    /// Ordered by name.
    tensors: Vec<(String, Stored)>,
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

    /// Makes the folder, and keeps other jobs out of it for as long as rank 0 keeps the lock.
    pub(super) fn lock(&self, job: &Job, announce: &mut dyn FnMut(Event)) -> Result<Option<FolderLock>> {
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

    /// Loads the checkpoint that the run described by `own` is to go on from.
    pub(super) fn open(
        &self,
        job: &Job,
        own: &Header,
        scope: &mut Scope,
        objective: &Objective,
        announce: &mut dyn FnMut(Event),
    ) -> Result<Option<Progress>> {
        let unsaved = objective.unsaved();
        let mut variables = scope.places[0].variables.types();
        variables.retain(|name, _| !unsaved.contains(*name));
        let found = if job.rank() == 0 { job.excused(|| self.find(own, &variables, announce))? } else { None };
        let progress = job.all_gather("the checkpoint's step", &found.as_ref().map(|found| found.progress))?[0];
        let Some(progress) = progress else { return Ok(None) };

        let replaced = load(job, found.as_ref(), scope, objective)?;
        if let Some(name) = job.all_gather("the frozen weights", &replaced)?.into_iter().flatten().next() {
            announce(Event::Warning(format!(
                "the checkpoint has other values than the model for frozen weights, such as {name:?}; the run goes on \
                 with the checkpoint's"
            )));
        }

        let path = checkpoint::path(&self.folder, progress.step);
        job.set_checkpoint(path.display().to_string());
        announce(Event::Resumed { path });
        Ok(Some(progress))
    }

    /// The last checkpoint that is whole.
    fn find(&self, own: &Header, variables: &Variables, announce: &mut dyn FnMut(Event)) -> Result<Option<Found>> {
        let folder = &self.folder;
        let steps = checkpoint::steps(folder)?;
        ensure!(
            self.resume || steps.is_empty(),
            Setting,
            "{} has checkpoints already; pass --resume to go on from them, or name another folder",
            folder.display()
        );
        file::remove_drafts(folder);

        let mut damaged = Vec::new();
        for path in steps.iter().rev().map(|&step| checkpoint::path(folder, step)) {
            let (header, tensors) = match checkpoint::read(&path) {
                Err(error) if error.kind() == ErrorKind::Data => {
                    damaged.push((path, error));
                    continue;
                }
                read => read?,
            };
            let found = Found { progress: header.progress, tensors };
            check_same_run(&path, &header.identity, &own.identity, &found, variables)?;
            for line in compare(&header.settings, &own.settings) {
                announce(Event::Warning(line));
            }

            // Under their old names, they would count among the newest, and be kept in place of good ones.
            for (broken, error) in damaged {
                std::fs::rename(&broken, broken.with_extension("damaged"))
                    .map_err(|cause| file::unwritable(&broken, cause))?;
                announce(Event::Warning(format!("{error}\n  it is now called *.damaged, and an earlier one is used")));
            }
            return Ok(Some(found));
        }

        let Some((_, error)) = damaged.first() else { return Ok(None) };
        bail!(Data, "no checkpoint in {} is whole; to start afresh, name another folder\n  {error}", folder.display())
    }

    /// Writes one, and only then removes old ones. All ranks call it together.
    pub(super) fn write(&self, session: &Session, header: &Header, note: &Note) -> Result<PathBuf> {
        let job = session.executor.job();
        let path = checkpoint::path(&self.folder, header.progress.step);
        let unsaved = session.objective.unsaved();
        let holdings = Holdings::new(job, &session.scope.places, |name| !unsaved.contains(name))?;
        let mut tensors: Vec<(&str, &Type)> = holdings.types().collect();
        checkpoint::sort(&mut tensors);

        if job.rank() > 0 {
            tensors.iter().try_for_each(|(name, _)| holdings.collect(name).map(drop))?;
        } else {
            let weights = session.objective.names();
            let fetch = |name: &str| {
                let array = job.attentive(|| holdings.collect(name))?.expect("on rank 0");
                if weights.contains(name) {
                    check_finite(name, &array)?
                }
                Ok(array)
            };
            job.excused(|| {
                checkpoint::write(&path, header, note, &tensors, fetch)?;
                self.prune()
            })?;
        }

        job.barrier("the end of the checkpoint")?;
        job.set_checkpoint(path.display().to_string());
        Ok(path)
    }

    fn prune(&self) -> Result<()> {
        for step in checkpoint::steps(&self.folder)?.into_iter().rev().skip(self.keep) {
            let old = checkpoint::path(&self.folder, step);
            std::fs::remove_file(&old).map_err(|cause| file::unwritable(&old, cause))?;
        }
        Ok(())
    }
}

/// A line for each fact in which this run differs from a checkpoint's.
fn compare(stored: &Facts, own: &Facts) -> Vec<String> {
    differences((stored, "in the checkpoint"), (&comparable(own, stored), "now"))
}

fn check_same_run(path: &Path, stored: &Facts, own: &Facts, found: &Found, variables: &Variables) -> Result<()> {
    let mut lines = compare(stored, own);
    if lines.is_empty() {
        for (name, ty) in variables {
            if !can_give(find_tensor(&found.tensors, name), name, ty) {
                lines.push(format!("it has no variable {name:?} of {ty}"));
            }
        }
    }
    ensure!(
        lines.is_empty(),
        Data,
        "cannot resume from {}, which is of another run\n  {}\n  run as before, or start from its weights with --weights and another folder",
        path.display(),
        lines.join("\n  ")
    );
    Ok(())
}

/// Gives all ranks the variables that rank 0 has found. The result is the name of a frozen weight that this has changed.
fn load(job: &Job, found: Option<&Found>, scope: &mut Scope, objective: &Objective) -> Result<Option<String>> {
    let frozen = objective.frozen();
    let unsaved = objective.unsaved();
    let holdings = Holdings::new(job, &scope.places, |name| !unsaved.contains(name))?;
    let types: Vec<(String, Type)> = holdings.types().map(|(name, ty)| (name.to_owned(), ty.clone())).collect();

    let mut replaced = None;
    for (name, ty) in types {
        let read = |found: &Found| match find_tensor(&found.tensors, &name) {
            Some(stored) => stored.to_array()?.cast(ty.dtype),
            None => Array::zeros(ty.dtype, &ty.shape.sizes()),
        };
        let array = job.broadcast(&name, &ty, job.excused(|| found.map(read).transpose())?)?;

        for place in &mut scope.places {
            if frozen.contains(&name)
                && let Some(own) = place.variables.get(&name)?
            {
                // It stays with its file, so that only its packed form takes memory.
                if own == array {
                    continue;
                }
                replaced.get_or_insert_with(|| name.clone());
            }
            place.variables.set(&name, array.clone());
        }
    }
    Ok(replaced)
}

fn find_tensor<'a>(tensors: &'a [(String, Stored)], name: &str) -> Option<&'a Stored> {
    let index = tensors.binary_search_by(|(own, _)| own.as_str().cmp(name)).ok()?;
    Some(&tensors[index].1)
}

/// For a `bf16` weight, the first release kept no master, and the optimizer's state in `bf16`.
fn can_give(stored: Option<&Stored>, name: &str, ty: &Type) -> bool {
    let Some(stored) = stored else { return is_master(name) };
    let widens = name.starts_with("polyreme.") && stored.dtype() == DType::Bf16 && ty.dtype == DType::F32;
    stored.shape() == ty.shape.sizes() && (stored.dtype() == ty.dtype || widens)
}
