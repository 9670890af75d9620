//! What passes between a worker and its parent, and how.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use memmap2::{MmapOptions, MmapRaw};
use polyreme_core::error;
use polyreme_core::reader::{Batching, Share};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::data::registry::Recipe;
use crate::{Array, Error, ErrorKind, Result};

/// The first message: what the worker is to read.
#[derive(Deserialize, Serialize)]
pub(super) struct Greeting {
    pub recipe: Recipe,
    #[serde(with = "BatchingFields")]
    pub batching: Batching,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Batching")]
struct BatchingFields {
    size: usize,
    seed: u64,
    shuffle: bool,
    drop_last: bool,
    #[serde(with = "ShareFields")]
    share: Share,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Share")]
struct ShareFields {
    start: usize,
    end: usize,
    parts: usize,
}

/// Asks for a batch.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) struct Order {
    pub epoch: u64,
    pub index: usize,
}

/// The rows of the batch, if there is one.
pub(super) type Reply = std::result::Result<Option<usize>, Failure>;

#[derive(Deserialize, Serialize)]
pub(super) struct Failure {
    is_panic: bool,
    message: String,
}

impl Failure {
    pub fn new(error: Error) -> Self {
        Self { is_panic: error.kind() == ErrorKind::Panic, message: error.to_string() }
    }

    pub fn into_error(self) -> Error {
        Error::new(if self.is_panic { ErrorKind::Panic } else { ErrorKind::Data }, self.message)
    }
}

/// One end. The worker touches a memory between an order and its reply, and the parent between that and the next order.
pub(super) struct Link {
    pub socket: BufReader<UnixStream>,
    /// That of the next reply comes first.
    pub memories: [Shared; 2],
}

pub(super) struct Shared {
    file: File,
    mapped: Option<MmapRaw>,
}

impl Link {
    fn new(socket: UnixStream, files: [File; 2]) -> Self {
        Self { socket: BufReader::new(socket), memories: files.map(|file| Shared { file, mapped: None }) }
    }

    /// The parent's end. It makes the memories, and hands them over.
    pub fn offer(socket: UnixStream) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        let memory = || rustix::fs::memfd_create("polyreme batch", rustix::fs::MemfdFlags::CLOEXEC).map(File::from);
        #[cfg(not(target_os = "linux"))]
        let memory = tempfile::tempfile;
        let files = [memory()?, memory()?];

        let descriptors = files.each_ref().map(File::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&socket, &[IoSlice::new(b" ")], &mut attached, SendFlags::empty())?;
        Ok(Self::new(socket, files))
    }

    /// The worker's end.
    pub fn accept(socket: UnixStream) -> io::Result<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::empty())?;
        let Some(RecvAncillaryMessage::ScmRights(descriptors)) = attached.drain().next() else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let files = Vec::from_iter(descriptors.map(File::from)).try_into();
        Ok(Self::new(socket, files.map_err(|_| io::ErrorKind::InvalidInput)?))
    }

    pub fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.socket.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

impl Shared {
    /// Its first bytes. It grows as needed.
    fn bytes(&mut self, len: usize) -> io::Result<&mut [u8]> {
        if self.mapped.as_ref().is_none_or(|mapped| mapped.len() < len) {
            self.file.set_len(self.file.metadata()?.len().max(len as u64))?;
            self.mapped = Some(MmapOptions::new().map_raw(&self.file)?);
        }
        let start = self.mapped.as_ref().expect("just mapped").as_mut_ptr();
        // SAFETY: the mapping has these bytes and never shrinks, and the other end waits for a message meanwhile.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    /// Shows `copy` each array of a batch with its place in the memory.
    pub fn transfer(
        &mut self,
        batch: &mut [Array],
        mut copy: impl FnMut(&mut Array, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let bytes = batch.iter().map(|array| array.bytes().len()).sum::<usize>().max(1);
        let refused = |cause| error!(System, "cannot share {bytes} bytes with a worker: {cause}");
        let mut rest = self.bytes(bytes).map_err(refused)?;
        for array in batch {
            let own = rest.split_off_mut(..array.bytes().len()).expect("counted above");
            copy(array, own)?;
        }
        Ok(())
    }
}
