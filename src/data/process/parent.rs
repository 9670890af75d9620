//! A worker process as a source of batches.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use polyreme_core::reader::{Batching, Source, resize};
use polyreme_core::{bail, ensure, error};
use polyreme_distributed::{Job, LAUNCHER_VARIABLES};

use super::WORKER;
use super::link::{Failure, Greeting, Link, Order, Reply};
use crate::{Array, Data, Error, Field, Result};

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
    /// The orders that are out, oldest first.
    ordered: VecDeque<Order>,
}

pub(in crate::data) fn spawn(data: &Data, batching: Batching, stride: usize) -> Result<Box<dyn Source>> {
    let Some(recipe) = data.recipe.clone() else {
        bail!(Setting, "a worker process cannot make {data}; make it, augmentation included, through a Registry")
    };
    ensure!(std::env::var_os(WORKER).is_none(), Setting, "a worker process cannot start workers of its own");

    let failed = |cause| error!(System, "cannot start a worker process: {cause}");
    let (link, child) = start_process().map_err(failed)?;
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
    remote.link.send(&Greeting { recipe, batching }).map_err(failed)?;
    Ok(Box::new(remote))
}

/// Starts this program again.
fn start_process() -> io::Result<(Link, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    let link = Link::offer(ours)?;

    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(WORKER, "1").stdin(OwnedFd::from(theirs));
    // A worker is no rank.
    command.env(Job::ALONE, "1");
    for name in LAUNCHER_VARIABLES.as_flattened() {
        command.env_remove(name);
    }
    Ok((link, command.spawn()?))
}

impl Remote {
    /// If the worker has gone, its next reply shows that.
    fn order(&mut self, order: Order) {
        self.ordered.push_back(order);
        let _ = self.link.send(&order);
    }

    /// Takes the reply to the oldest order. Its batch is then in the second memory.
    fn reply(&mut self) -> Result<Reply> {
        let order = self.ordered.pop_front().expect("an order is out");
        self.link.memories.reverse();
        self.link.receive().map_err(|_| self.loss(order))
    }

    fn loss(&mut self, Order { epoch, index }: Order) -> Error {
        let _ = self.child.kill();
        let end = self.child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());

        let mut order = Vec::new();
        if let Some(samples) = self.samples {
            self.batching.order(samples, epoch, &mut order);
        }
        let samples = match order.chunks(self.batching.size).nth(index) {
            Some(rows) => format!("of the samples {:?}", &rows[self.batching.share.rows(rows.len())]),
            None => format!("from sample {}", self.arrived),
        };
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
        if index == 0 {
            self.arrived = 0;
        }
        while self.ordered.front().is_some_and(|&oldest| oldest != Order { epoch, index }) {
            self.reply().map(drop)?;
        }
        while self.ordered.len() < 2 {
            self.order(Order { epoch, index: index + self.ordered.len() * self.stride });
        }

        let Some(rows) = self.reply()?.map_err(Failure::into_error)? else { return Ok(None) };
        self.arrived += rows;
        resize(batch, &self.fields, self.batching.share.rows(rows).len())?;
        self.link.memories[1].transfer(batch, |array, shared| array.write_bytes(|own| own.copy_from_slice(shared)))?;
        self.order(Order { epoch, index: index + 2 * self.stride });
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
