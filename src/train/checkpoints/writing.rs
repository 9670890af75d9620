//! Writes a checkpoint on a thread of each rank, while training goes on.
//!
//! The thread shares the variables' memory, and the next step copies those that it still has. So training goes on only when
//! a small part is left: the rest is in the system's cache by then, and reaches the disk in the background. Rank 0's thread
//! gives its file a name once it sees those of the others, and that commits the checkpoint.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use polyreme_core::ir::Part;
use polyreme_core::{error, panicked};
use polyreme_distributed::{Holdings, Job, Piece};
use polyreme_formats::checkpoint::{self, Entry, Header, Parts};
use polyreme_formats::{Note, file};

use super::{Checkpoints, Folder};
use crate::train::session::Session;
use crate::weights::check_finite;
use crate::{Array, Result};

/// Training goes on when a quarter of a rank's bytes are left to write, or so many.
const LEFT_TO_WRITE: usize = 16 << 20;

/// How often rank 0 looks for the other ranks' files.
const LOOK: Duration = Duration::from_millis(20);

/// A checkpoint that is being written. If it is dropped, it is committed only if all its files are there in time.
pub(in crate::train) struct Writing {
    job: &'static Job,
    path: PathBuf,
    sees_folder: bool,
    /// Unless this rank writes nothing, or has been seen to be done.
    thread: Option<JoinHandle<Result<()>>>,
    /// Tells rank 0's thread that the others are done.
    others_done: Option<Sender<()>>,
    /// Whether it has been said to be written.
    is_announced: bool,
}

/// A tensor of the checkpoint, and the rank that writes it.
struct Assigned<'a> {
    name: &'a str,
    /// `None` for a variable that is put together from all its pieces.
    piece: Option<&'a Piece>,
    part: Part,
    writer: usize,
}

/// What one rank's thread does.
struct Writer {
    job: &'static Job,
    checkpoints: Checkpoints,
    header: Header,
    note: Note,
    parts: Option<Parts>,
    entries: Vec<Entry>,
    arrays: Receiver<Array>,
    /// Gets the bytes of each array that has been written.
    written: Sender<usize>,
    others_done: Receiver<()>,
}

impl Folder {
    /// Begins a checkpoint of a session. All ranks must call it together.
    pub(in crate::train) fn write(&self, session: &Session, header: Header, note: Note) -> Result<Writing> {
        let job = self.job;
        let step = header.progress.step;
        let unsaved = session.objective.unsaved();
        let holdings = &Holdings::new(job, &session.scope.places, |name| !unsaved.contains(name))?;
        let tensors = self.assign(holdings)?;
        let own = Vec::from_iter(tensors.iter().filter(|tensor| tensor.writer == job.rank()));
        let own_bytes: usize = own.iter().map(|tensor| tensor.part.ty.bytes()).sum();

        let (to_writer, arrays) = channel();
        let (written, from_writer) = channel();
        let (tell, others_done) = channel();
        let entries =
            own.iter().map(|tensor| Entry { name: tensor.name.to_owned(), part: tensor.part.clone() }).collect();
        let parts = self.parts(step, &tensors);
        let checkpoints = self.checkpoints.clone();
        let writer = Writer { job, checkpoints, header, note, parts, entries, arrays, written, others_done };
        let spawn = || std::thread::Builder::new().name("checkpoint".to_owned()).spawn(|| writer.run());
        let thread = (job.rank() == 0 || !own.is_empty()).then(spawn).transpose();
        let thread =
            thread.map_err(|cause| error!(System, "cannot start the thread that writes a checkpoint: {cause}"))?;
        let path = checkpoint::path(&self.checkpoints.folder, step);
        let mut writing = Writing {
            job,
            path,
            sees_folder: self.seen_by[job.rank()],
            thread,
            others_done: Some(tell),
            is_announced: false,
        };

        let weights = session.objective.names();
        // It owns the sender, so that the thread ends if this fails.
        let feed = move || {
            let mut queued = 0;
            for Assigned { name, piece, writer, .. } in tensors {
                let array = match piece {
                    Some(piece) => holdings.bring(name, piece, writer)?,
                    None => holdings.collect(name)?,
                };
                let Some(array) = array else { continue };
                if weights.contains(name) {
                    check_finite(name, &array)?;
                }
                queued += array.bytes().len();
                if to_writer.send(array).is_err() {
                    return Ok(false);
                }
                while queued > LEFT_TO_WRITE.max(own_bytes / 4) {
                    let Ok(bytes) = job.excused(|| from_writer.recv()) else { break };
                    queued -= bytes;
                }
            }
            Ok::<_, crate::Error>(true)
        };
        if !feed()? {
            writing.join()?;
        }
        Ok(writing)
    }

    /// One process writes whole variables. Wide elements come first.
    fn assign<'a>(&self, holdings: &'a Holdings) -> Result<Vec<Assigned<'a>>> {
        let mut tensors = Vec::new();
        for (name, ty) in holdings.types() {
            if self.job.ranks() == 1 {
                tensors.push(Assigned { name, piece: None, part: Part::all(ty), writer: 0 });
                continue;
            }
            for piece in holdings.pieces(name)? {
                let writer = if self.seen_by[piece.rank] { piece.rank } else { 0 };
                tensors.push(Assigned { name, piece: Some(piece), part: piece.part.clone(), writer });
            }
        }
        tensors.sort_by_key(|tensor| Reverse(tensor.part.ty.dtype.size()));
        Ok(tensors)
    }

    fn parts(&self, step: u64, tensors: &[Assigned]) -> Option<Parts> {
        let elsewhere = tensors.iter().filter(|tensor| tensor.writer > 0);
        let ranks = BTreeSet::from_iter(elsewhere.clone().map(|tensor| tensor.writer));
        let variables = BTreeSet::from_iter(elsewhere.map(|tensor| tensor.name.to_owned()));
        (!ranks.is_empty()).then(|| Parts {
            folder: Parts::folder_name(step, self.mark),
            ranks: ranks.into_iter().collect(),
            variables: variables.into_iter().collect(),
        })
    }
}

impl Writer {
    fn run(self) -> Result<()> {
        let Self { job, checkpoints, header, note, parts, entries, arrays, written, others_done } = self;
        let folder = &checkpoints.folder;
        let mut last_bytes = 0;
        let mut next = || {
            let _ = written.send(last_bytes);
            let array = arrays.recv().ok()?;
            last_bytes = array.bytes().len();
            Some(array)
        };

        if job.rank() > 0 {
            let path = parts.expect("this rank has one").path(folder, job.rank());
            std::fs::create_dir_all(file::folder_of(&path)).map_err(|cause| file::unwritable(&path, cause))?;
            return checkpoint::draft(&path, None, None, &entries, &mut next)?.publish();
        }

        let path = checkpoint::path(folder, header.progress.step);
        let awaited =
            Vec::from_iter(parts.iter().flat_map(|parts| parts.ranks.iter().map(|&rank| parts.path(folder, rank))));
        let draft = checkpoint::draft(&path, Some((header, note)), parts, &entries, &mut next)?;
        drop(written);
        while !awaited.iter().all(|part| part.exists()) {
            match others_done.recv_timeout(LOOK) {
                // A network file system may show their files late.
                Ok(()) => break,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
        draft.publish()?;
        job.set_checkpoint(path.display().to_string());
        checkpoints.prune()
    }
}

impl Writing {
    fn join(&mut self) -> Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        self.job.excused(|| thread.join()).unwrap_or_else(|payload| Err(panicked(payload)))
    }

    /// Its path, the first time that it is known to be written.
    fn announce(&mut self) -> Option<PathBuf> {
        self.job.set_checkpoint(self.path.display().to_string());
        (!std::mem::replace(&mut self.is_announced, true)).then(|| self.path.clone())
    }

    /// Its path, the first time that this rank sees it committed. It does not wait.
    pub fn poll(&mut self) -> Result<Option<PathBuf>> {
        if self.is_announced || self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(None);
        }
        self.join()?;
        if self.job.rank() > 0 && !(self.sees_folder && self.path.exists()) {
            return Ok(None);
        }
        Ok(self.announce())
    }

    /// Waits until it is committed, and gives its path unless [`Self::poll`] has. All ranks must call it together.
    pub fn finish(mut self) -> Result<Option<PathBuf>> {
        if self.job.rank() > 0 {
            self.join()?;
        }
        self.job.barrier("the parts of the checkpoint")?;
        if let Some(others_done) = &self.others_done {
            let _ = others_done.send(());
        }
        self.join()?;
        self.job.barrier("the end of the checkpoint")?;
        Ok(self.announce())
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        self.others_done = None;
        let _ = self.join();
    }
}
