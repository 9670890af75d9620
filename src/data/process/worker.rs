//! What a worker process does in place of the program's own work.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use polyreme_core::reader::Source;
use rustix::event::{PollFd, PollFlags, poll};

use super::WORKER;
use super::link::{Failure, Greeting, Link, Order, Reply, Shared};
use crate::data::registry::Recipe;
use crate::{Array, Data, Result};

pub(in crate::data) fn serve_if_worker(make: impl FnOnce(&Recipe) -> Result<Data>) {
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

    let mut link = Link::accept(socket)?;
    let Greeting { recipe, batching } = link.receive()?;
    let mut source = make(&recipe).map(|data| data.source(batching));
    let mut batch = Vec::new();
    loop {
        let order = link.receive()?;
        let rows = match &mut source {
            Ok(source) => fill(&mut **source, order, &mut batch, &mut link.memories[0]),
            Err(error) => Err(error.clone()),
        };
        link.memories.reverse();
        link.send::<Reply>(&rows.map_err(Failure::new))?;
    }
}

fn fill(source: &mut dyn Source, order: Order, batch: &mut Vec<Array>, memory: &mut Shared) -> Result<Option<usize>> {
    let Some(rows) = source.fill(order.epoch, order.index, batch)? else { return Ok(None) };
    memory.transfer(batch, |array, shared| {
        shared.copy_from_slice(array.bytes());
        Ok(())
    })?;
    Ok(Some(rows))
}
