//! Finds the last checkpoint that is whole, and has a run go on from it. A place reads its slices when it first needs them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use polyreme_core::ir::Type;
use polyreme_core::{Deferred, bail, ensure};
use polyreme_distributed::differences;
use polyreme_formats::checkpoint::{self, Checkpoint, Facts, Header, Progress};
use polyreme_formats::file;

use super::Folder;
use crate::optim::is_master;
use crate::train::Event;
use crate::train::identity::comparable;
use crate::train::objective::Objective;
use crate::{Array, DType, ErrorKind, Result, Scope};

/// A file goes to the ranks that cannot see it in messages of so many bytes.
const MESSAGE: usize = 4 << 20;

/// The types of the variables that a run needs of a checkpoint.
type Needed = BTreeMap<String, Type>;

impl Folder {
    /// Loads the checkpoint that the run described by `own` is to go on from. All ranks must call it together.
    pub(in crate::train) fn resume(
        &self,
        own: &Header,
        scope: &mut Scope,
        objective: &Objective,
        announce: &mut dyn FnMut(Event),
    ) -> Result<Option<Progress>> {
        let Some((path, found)) = self.find(announce)? else { return Ok(None) };
        let unsaved = objective.unsaved();
        let variables = scope.places[0].variables.types().into_iter();
        let needed =
            variables.filter(|(name, _)| !unsaved.contains(*name)).map(|(name, ty)| (name.to_owned(), ty)).collect();
        check_same_run(&path, &own.identity, &found, &needed)?;
        for line in compare(&found.header.settings, &own.settings) {
            announce(Event::Warning(line));
        }

        self.load(&found, needed, scope, objective, announce)?;
        self.job.set_checkpoint(path.display().to_string());
        announce(Event::Resumed { path });
        Ok(Some(found.header.progress))
    }

    /// On rank 0, the steps that have a checkpoint.
    fn steps(&self) -> Result<Vec<u64>> {
        let folder = &self.checkpoints.folder;
        let steps = checkpoint::steps(folder)?;
        ensure!(
            self.checkpoints.resume || steps.is_empty(),
            Setting,
            "{} has checkpoints already; pass --resume to go on from them, or name another folder",
            folder.display()
        );
        file::remove_drafts(folder);
        checkpoint::remove_stray_parts(folder)?;
        Ok(steps)
    }

    fn find(&self, announce: &mut dyn FnMut(Event)) -> Result<Option<(PathBuf, Checkpoint)>> {
        let job = self.job;
        let folder = &self.checkpoints.folder;
        let steps = if job.rank() == 0 { job.excused(|| self.steps())? } else { Vec::new() };
        let steps = job.all_gather("the checkpoints' steps", &steps)?.swap_remove(0);

        let mut damaged = Vec::new();
        for path in steps.into_iter().rev().map(|step| checkpoint::path(folder, step)) {
            let (opened, damage) = match job.excused(|| self.open(&path)) {
                Err(error) if error.kind() == ErrorKind::Data => (None, Some(error.to_string())),
                opened => (opened?, None),
            };
            if let Some(damage) = job.all_gather("the checkpoint's checksums", &damage)?.into_iter().flatten().next() {
                damaged.push((path, damage));
                continue;
            }

            // Under their old names, they would count among the newest, and be kept in place of good ones.
            for (broken, damage) in damaged {
                if job.rank() == 0 {
                    std::fs::rename(&broken, broken.with_extension("damaged"))
                        .map_err(|cause| file::unwritable(&broken, cause))?;
                }
                announce(Event::Warning(format!("{damage}\n  it is now called *.damaged, and an earlier one is used")));
            }
            let found = self.pass_on(&path, opened)?;
            return Ok(Some((path, found)));
        }

        let Some((_, damage)) = damaged.first() else { return Ok(None) };
        bail!(Data, "no checkpoint in {} is whole; to start afresh, name another folder\n  {damage}", folder.display())
    }

    /// Opens a checkpoint if this rank can see it, and checks its share of the files.
    fn open(&self, path: &Path) -> Result<Option<Checkpoint>> {
        let readers = Vec::from_iter((0..self.job.ranks()).filter(|&rank| self.seen_by[rank]));
        if !readers.contains(&self.job.rank()) {
            return Ok(None);
        }
        let checkpoint = Checkpoint::open(path)?;
        checkpoint.verify(|number| readers[number % readers.len()] == self.job.rank())?;
        Ok(Some(checkpoint))
    }

    /// Gives each rank that cannot see the folder a copy of the files, on its own disk.
    fn pass_on(&self, path: &Path, opened: Option<Checkpoint>) -> Result<Checkpoint> {
        let job = self.job;
        if !self.seen_by.contains(&false) {
            return Ok(opened.expect("this rank sees it"));
        }
        let files = opened.as_ref().filter(|_| job.rank() == 0).map(|checkpoint| &checkpoint.files);
        let lengths = Vec::from_iter(files.into_iter().flatten().map(|(_, bytes)| bytes.len()));
        let lengths = job.all_gather("the checkpoint's files", &lengths)?.swap_remove(0);

        let mut copies = Vec::new();
        for (number, length) in lengths.into_iter().enumerate() {
            let receive = |write: &mut dyn FnMut(&[u8]) -> Result<()>| {
                for start in (0..length).step_by(MESSAGE) {
                    let len = MESSAGE.min(length - start);
                    let own = files.map(|files| &files[number].1[start..start + len]);
                    let message = own.map(|bytes| Array::new(&[len], bytes)).transpose()?;
                    file::give_back(own.unwrap_or_default());
                    write(job.broadcast("the checkpoint", &Type::fixed(DType::U8, &[len]), message)?.bytes())?;
                }
                Ok(())
            };
            if opened.is_some() {
                receive(&mut |_| Ok(()))?;
            } else {
                copies.push(file::spill(&std::env::temp_dir(), receive)?);
            }
        }
        let mut copies = copies.into_iter();
        opened.map_or_else(|| Checkpoint::of_files(path, &mut |_| Ok(copies.next().expect("rank 0 has sent all"))), Ok)
    }

    fn load(
        &self,
        found: &Checkpoint,
        needed: Needed,
        scope: &mut Scope,
        objective: &Objective,
        announce: &mut dyn FnMut(Event),
    ) -> Result<()> {
        let job = self.job;
        let value = |name: &String, ty: &Type| match found.variables.get(name) {
            Some(stored) => stored.clone().cast(ty.dtype),
            None => Deferred::zeros(ty.clone()),
        };

        // A frozen weight that is the same stays with its file, so that it is kept in the type that it has there.
        let frozen = objective.frozen();
        let mut changed = Vec::new();
        for (name, ty) in needed.iter().filter(|(name, _)| frozen.contains(*name)).skip(job.rank()).step_by(job.ranks())
        {
            if job.excused(|| {
                Ok::<_, crate::Error>(scope.places[0].variables.get(name)? != Some(value(name, ty).make()?))
            })? {
                changed.push(name.clone());
            }
        }
        let changed = job.all_gather("the frozen weights", &changed)?.concat();
        if let Some(name) = changed.iter().min() {
            announce(Event::Warning(format!(
                "the checkpoint has other values than the model for frozen weights, such as {name:?}; the run goes on \
                 with the checkpoint's"
            )));
        }

        for (name, ty) in needed.iter().filter(|(name, _)| !frozen.contains(*name) || changed.contains(name)) {
            for place in &mut scope.places {
                place.variables.defer(name, value(name, ty));
            }
        }
        Ok(())
    }
}

/// A line for each fact in which this run differs from a checkpoint's.
fn compare(stored: &Facts, own: &Facts) -> Vec<String> {
    differences((stored, "in the checkpoint"), (&comparable(own, stored), "now"))
}

fn check_same_run(path: &Path, own: &Facts, found: &Checkpoint, needed: &Needed) -> Result<()> {
    let mut lines = compare(&found.header.identity, own);
    if lines.is_empty() {
        for (name, ty) in needed {
            if !can_give(found.variables.get(name).map(Deferred::ty), name, ty) {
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

/// For a `bf16` weight, the first release kept no master, and the optimizer's state in `bf16`.
fn can_give(stored: Option<&Type>, name: &str, ty: &Type) -> bool {
    let Some(stored) = stored else { return is_master(name) };
    let widens = name.starts_with("polyreme.") && stored.dtype == DType::Bf16 && ty.dtype == DType::F32;
    stored.shape == ty.shape && (stored.dtype == ty.dtype || widens)
}
