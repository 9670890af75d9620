//! Worker processes: both ends of one.
//!
//! Orders and replies are lines of JSON on a socket, which is the worker's standard input. Batches pass through shared
//! memory that has no name, so it goes when both have ended, however they end. A worker ends as soon as the socket
//! does.
//!
//! Batches take turns in two memories, and the parent orders the next before it is asked for, so the worker need not
//! sleep between them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use memmap2::{MmapOptions, MmapRaw};
use polyreme_core::reader::{Batching, Share, Source, resize};
use polyreme_core::{ensure, error};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::registry::Recipe;
use crate::{Array, Data, Error, ErrorKind, Field, Result};

/// The variable that tells a process that it is a worker.
const WORKER: &str = "POLYREME_WORKER";

/// The recipe, and the batching's size, seed, shuffle, drop-last and share.
type Greeting = (Recipe, usize, u64, bool, bool, [usize; 3]);

/// The rows of the batch, if there is one; or whether it was a panic, and the error.
type Reply = std::result::Result<Option<usize>, (bool, String)>;

/// One end. The worker touches a memory between an order and its reply, and the parent between that and the next order.
struct Link {
    socket: BufReader<UnixStream>,
    /// That of the next reply comes first.
    memories: [Shared; 2],
}

struct Shared {
    file: File,
    mapped: Option<MmapRaw>,
}

impl Link {
    fn new(socket: UnixStream, files: [File; 2]) -> Self {
        Self { socket: BufReader::new(socket), memories: files.map(|file| Shared { file, mapped: None }) }
    }

    fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.socket.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

impl Shared {
    /// Shows `copy` each array of a batch with its place in the memory, which grows as needed.
    fn transfer(
        &mut self,
        batch: &mut [Array],
        mut copy: impl FnMut(&mut Array, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let bytes = batch.iter().map(|array| array.bytes().len()).sum::<usize>().max(1);
        if self.mapped.as_ref().is_none_or(|mapped| mapped.len() < bytes) {
            let grown = self.file.metadata().and_then(|metadata| self.file.set_len(metadata.len().max(bytes as u64)));
            self.mapped = Some(
                grown
                    .and_then(|()| MmapOptions::new().map_raw(&self.file))
                    .map_err(|cause| error!(System, "cannot share {bytes} bytes with a worker: {cause}"))?,
            );
        }
        // SAFETY: the mapping has these bytes and never shrinks, and the other end waits for a message meanwhile.
        let mut rest =
            unsafe { std::slice::from_raw_parts_mut(self.mapped.as_ref().expect("just mapped").as_mut_ptr(), bytes) };
        batch.iter_mut().try_for_each(|array| {
            let own = rest.split_off_mut(..array.bytes().len()).expect("counted above");
            copy(array, own)
        })
    }
}

/// The parent's end.
struct Remote {
    link: Link,
    child: Child,
    fields: Vec<Field>,
    samples: Option<usize>,
    batching: Batching,
    /// The samples of this epoch that have arrived.
    arrived: usize,
    /// The number of workers, which is the distance to the batch that this one reads next.
    stride: usize,
    /// The epoch and number of the batches that have been ordered.
    ordered: VecDeque<(u64, usize)>,
}

pub(super) fn spawn(data: &Data, batching: Batching, stride: usize) -> Result<Box<dyn Source>> {
    let Some(recipe) = data.recipe.clone() else {
        return Err(error!(
            Setting,
            "a worker process cannot make {data}; make it, augmentation included, through a Registry"
        ));
    };
    ensure!(std::env::var_os(WORKER).is_none(), Setting, "a worker process cannot start workers of its own");
    let start = || -> io::Result<Remote> {
        #[cfg(target_os = "linux")]
        let memory = || rustix::fs::memfd_create("polyreme batch", rustix::fs::MemfdFlags::CLOEXEC).map(File::from);
        #[cfg(not(target_os = "linux"))]
        let memory = tempfile::tempfile;
        let memories = [memory()?, memory()?];
        let ((ours, theirs), mut space) =
            (UnixStream::pair()?, [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        let (files, mut attached) = (memories.each_ref().map(File::as_fd), SendAncillaryBuffer::new(&mut space));
        attached.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&ours, &[IoSlice::new(b" ")], &mut attached, SendFlags::empty())?;
        let mut command = Command::new(std::env::current_exe()?);
        // A worker is no rank.
        polyreme_distributed::LAUNCHER_VARIABLES.as_flattened().iter().for_each(|name| _ = command.env_remove(name));
        command.env(polyreme_distributed::Job::ALONE, "1");
        let child = command.args(std::env::args_os().skip(1)).env(WORKER, "1").stdin(OwnedFd::from(theirs)).spawn()?;
        let link = Link::new(ours, memories);
        let mut remote = Remote {
            link,
            child,
            fields: data.fields().to_vec(),
            samples: data.samples(),
            batching,
            arrived: 0,
            stride,
            ordered: VecDeque::new(),
        };
        let Batching { size, seed, shuffle, drop_last, share } = batching;
        let greeting: Greeting = (recipe, size, seed, shuffle, drop_last, [share.start, share.end, share.parts]);
        remote.link.send(&greeting).map(|()| remote)
    };
    Ok(Box::new(start().map_err(|cause| error!(System, "cannot start a worker process: {cause}"))?))
}

impl Remote {
    /// If the worker has gone, its next reply shows that.
    fn order(&mut self, order: (u64, usize)) {
        self.ordered.push_back(order);
        let _ = self.link.send(&order);
    }

    /// Takes the reply to the oldest order. Its batch is then in the second memory.
    fn reply(&mut self) -> Result<Reply> {
        let (epoch, index) = self.ordered.pop_front().expect("an order is out");
        self.link.memories.reverse();
        self.link.receive().map_err(|_| self.loss(epoch, index))
    }

    fn loss(&mut self, epoch: u64, index: usize) -> Error {
        let _ = self.child.kill();
        let end = self.child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
        let mut order = Vec::new();
        self.samples.into_iter().for_each(|samples| self.batching.order(samples, epoch, &mut order));
        let samples =
            order.chunks(self.batching.size).nth(index).map_or(format!("from sample {}", self.arrived), |rows| {
                format!("of the samples {:?}", &rows[self.batching.share.rows(rows.len())])
            });
        error!(
            System,
            "worker process {} has ended ({end})\n  it was reading batch {index} of epoch {epoch}, {samples} (all \
             counted from 0)",
            self.child.id()
        )
    }
}

impl Source for Remote {
    fn fill(&mut self, epoch: u64, index: usize, batch: &mut Vec<Array>) -> Result<Option<usize>> {
        self.arrived = if index == 0 { 0 } else { self.arrived };
        while self.ordered.front().is_some_and(|&oldest| oldest != (epoch, index)) {
            self.reply().map(drop)?;
        }
        while self.ordered.len() < 2 {
            self.order((epoch, index + self.ordered.len() * self.stride));
        }
        let failure =
            |(panicked, message)| Error::new(if panicked { ErrorKind::Panic } else { ErrorKind::Data }, message);
        let Some(rows) = self.reply()?.map_err(failure)? else { return Ok(None) };
        self.arrived += rows;
        resize(batch, &self.fields, self.batching.share.rows(rows).len())?;
        self.link.memories[1].transfer(batch, |array, shared| array.write_bytes(|own| own.copy_from_slice(shared)))?;
        self.order((epoch, index + 2 * self.stride));
        Ok(Some(rows))
    }

    fn interrupter(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let socket = self.link.socket.get_ref().try_clone().ok()?;
        Some(Box::new(move || _ = socket.shutdown(std::net::Shutdown::Both)))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(super) fn serve_if_worker(make: impl FnOnce(&Recipe) -> Result<Data>) {
    if std::env::var_os(WORKER).is_some() {
        // It ends only when the socket does, and the parent says why if it still cares.
        let _ = serve(make);
        std::process::exit(1);
    }
}

fn serve(make: impl FnOnce(&Recipe) -> Result<Data>) -> io::Result<()> {
    // These reach the whole process group. The parent needs its batches until it has saved.
    crate::signals::outlive();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let lifeline = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        // A hang-up is reported though no event is asked for, and ends a worker that is deep in its source.
        while poll(&mut [PollFd::new(&lifeline, PollFlags::empty())], None) == Err(rustix::io::Errno::INTR) {}
        std::process::exit(1)
    })?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::empty())?;
    let Some(RecvAncillaryMessage::ScmRights(files)) = attached.drain().next() else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let mut link = Link::new(
        socket,
        files.map(File::from).collect::<Vec<_>>().try_into().map_err(|_| io::ErrorKind::InvalidInput)?,
    );
    let (recipe, size, seed, shuffle, drop_last, [start, end, parts]): Greeting = link.receive()?;
    let (mut source, mut batch) = (
        make(&recipe)
            .map(|data| data.source(Batching { size, seed, shuffle, drop_last, share: Share { start, end, parts } })),
        Vec::new(),
    );
    loop {
        let (epoch, index) = link.receive()?;
        let filled =
            source.as_mut().map_err(|error| error.clone()).and_then(|source| source.fill(epoch, index, &mut batch));
        let share = |array: &mut Array, shared: &mut [u8]| {
            shared.copy_from_slice(array.bytes());
            Ok(())
        };
        let rows = filled.and_then(|filled| {
            filled.map(|rows| link.memories[0].transfer(&mut batch, share).map(|()| rows)).transpose()
        });
        link.memories.reverse();
        link.send::<Reply>(&rows.map_err(|error| (error.kind() == ErrorKind::Panic, error.to_string())))?;
    }
}
