//! When checkpoints are written, which are kept, and how a run goes on from one. Only rank 0 touches the files.

use std::collections::HashSet;
use std::path::PathBuf;

use polyreme_core::ir::Type;
use polyreme_core::{bail, ensure};
use polyreme_distributed::{Holdings, Job, differences};
use polyreme_formats::checkpoint::{self, Header, Progress};
use polyreme_formats::{Note, Stored, file};

use super::Event;
use super::session::Session;
use crate::optim::is_master;
use crate::weights::check_finite;
use crate::{Array, DType, ErrorKind, Result, Scope};

/// A folder of checkpoints. Each has the weights, the optimizer's state, the random state and the position in the data,
/// and fits any layout. One is written at the end of training, and when a signal stops it.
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

    /// Makes the folder ready, and loads the checkpoint that the run described by `own` is to go on from.
    pub(super) fn open(
        &self,
        job: &Job,
        own: &Header,
        scope: &mut Scope,
        frozen: &HashSet<String>,
        announce: &mut dyn FnMut(Event),
    ) -> Result<Option<Progress>> {
        ensure!(
            self.every != Some(0) && self.keep > 0,
            Setting,
            "the steps between checkpoints, and the number to keep, must be at least 1"
        );
        let found = (job.rank() == 0).then(|| job.excused(|| self.find(own, scope, announce))).transpose()?.flatten();
        let Some(progress) =
            job.all_gather("the checkpoint's step", &found.as_ref().map(|(progress, _)| *progress))?[0]
        else {
            return Ok(None);
        };
        let types: Vec<(String, Type)> = Holdings::new(job, &scope.places, |_| true)?
            .types()
            .map(|(name, ty)| (name.to_owned(), ty.clone()))
            .collect();
        for (name, ty) in types {
            let read = |(_, tensors): &(Progress, Vec<(String, Stored)>)| match find_tensor(tensors, &name) {
                Some(stored) => stored.to_array()?.cast(ty.dtype),
                None => Array::zeros(ty.dtype, &ty.shape.sizes()),
            };
            let array = job.broadcast(&name, &ty, job.excused(|| found.as_ref().map(read).transpose())?)?;
            for place in &mut scope.places {
                // A frozen weight stays with its file, so that only its packed form takes memory.
                if !frozen.contains(&name) || place.variables.get(&name)?.as_ref() != Some(&array) {
                    place.variables.set(&name, array.clone());
                }
            }
        }
        let path = checkpoint::path(&self.folder, progress.step);
        job.set_checkpoint(path.display().to_string());
        announce(Event::Resumed { path });
        Ok(Some(progress))
    }

    /// The last checkpoint that is whole, with its tensors ordered by name.
    #[expect(clippy::type_complexity)]
    fn find(
        &self,
        own: &Header,
        scope: &Scope,
        announce: &mut dyn FnMut(Event),
    ) -> Result<Option<(Progress, Vec<(String, Stored)>)>> {
        let folder = &self.folder;
        std::fs::create_dir_all(folder).map_err(|cause| file::unwritable(folder, cause))?;
        let (steps, mut damaged) = (checkpoint::steps(folder)?, Vec::new());
        ensure!(
            self.resume || steps.is_empty(),
            Setting,
            "{} has checkpoints already; pass --resume to go on from them, or name another folder",
            folder.display()
        );
        file::remove_drafts(folder);
        file::check_writable(&folder.join("step"))?;
        for path in steps.iter().rev().map(|&step| checkpoint::path(folder, step)) {
            let (header, tensors) = match checkpoint::read(&path) {
                Err(error) if error.kind() == ErrorKind::Data => {
                    damaged.push((path, error));
                    continue;
                }
                read => read?,
            };
            let compare = |theirs, ours| differences((theirs, "in the checkpoint"), (ours, "now"));
            let mut lines = compare(&header.identity, &own.identity);
            let types = scope.places[0].variables.types();
            for &name in types.keys().filter(|_| header.identity == own.identity) {
                let ty = &types[name];
                if !can_give(find_tensor(&tensors, name), name, ty) {
                    lines.push(format!("it has no variable {name:?} of {ty}"));
                }
            }
            ensure!(
                lines.is_empty(),
                Data,
                "cannot resume from {}, which is of another run\n  {}\n  run as before, or start from its weights with --weights and another folder",
                path.display(),
                lines.join("\n  ")
            );
            compare(&header.settings, &own.settings).into_iter().for_each(|line| announce(Event::Warning(line)));
            // Under their old names, they would count among the newest, and be kept in place of good ones.
            for (broken, error) in damaged {
                std::fs::rename(&broken, broken.with_extension("damaged"))
                    .map_err(|cause| file::unwritable(&broken, cause))?;
                announce(Event::Warning(format!("{error}\n  it is now called *.damaged, and an earlier one is used")));
            }
            return Ok(Some((header.progress, tensors)));
        }
        let Some((_, error)) = damaged.first() else { return Ok(None) };
        bail!(Data, "no checkpoint in {} is whole; to start afresh, name another folder\n  {error}", folder.display())
    }

    /// Writes one, and only then removes old ones. All ranks call it together.
    pub(super) fn write(&self, session: &Session, note: &Note) -> Result<PathBuf> {
        let (job, header, scope, weights) =
            (session.executor.job(), &session.header(), &session.scope, session.objective.names());
        let (holdings, path) =
            (Holdings::new(job, &scope.places, |_| true)?, checkpoint::path(&self.folder, header.progress.step));
        let mut tensors: Vec<(&str, &Type)> = holdings.types().collect();
        checkpoint::sort(&mut tensors);
        if job.rank() > 0 {
            tensors.iter().try_for_each(|(name, _)| holdings.collect(name).map(drop))?;
        } else {
            let fetch = |name: &str| {
                let array = job.attentive(|| holdings.collect(name))?.expect("on rank 0");
                if weights.contains(name) {
                    check_finite(name, &array)?
                }
                Ok(array)
            };
            job.excused(|| {
                checkpoint::write(&path, header, note, &tensors, fetch)?;
                let old = checkpoint::steps(&self.folder)?
                    .into_iter()
                    .rev()
                    .skip(self.keep)
                    .map(|step| checkpoint::path(&self.folder, step));
                old.into_iter()
                    .try_for_each(|old| std::fs::remove_file(&old).map_err(|cause| file::unwritable(&old, cause)))
            })?;
        }
        job.barrier("the end of the checkpoint")?;
        job.set_checkpoint(path.display().to_string());
        Ok(path)
    }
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
