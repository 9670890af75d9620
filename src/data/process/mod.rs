//! Worker processes.
//!
//! Orders and replies are lines of JSON on a socket, which is the worker's standard input. Batches pass through shared
//! memory that has no name, so it goes when both have ended, however they end. A worker ends as soon as the socket
//! does.
//!
//! Batches take turns in two memories, and the parent orders the next before it is asked for, so the worker need not
//! sleep between them.

mod link;
mod parent;
mod worker;

pub(super) use parent::spawn;
pub(super) use worker::serve_if_worker;

/// The variable that tells a process that it is a worker.
const WORKER: &str = "POLYREME_WORKER";
