//! Runs the main block and the `go` blocks of a program as fibers. Both engines use it.
//!
//! A fiber is a future. To use a channel or start a block, it leaves a request in its mailbox and returns to the
//! scheduler, so no thread ever blocks, and a deadlock shows at once: nothing is running, and nothing is ready.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::{Context, Poll, Waker};

use super::channels::{ChannelCall, Channels, MAIN, Reply};
use super::{Canceller, Workers};
use crate::crew::{Crew, Patience};
use crate::{Result, panicked};

/// After how many trips a loop lets other fibers run.
const TRIPS_PER_TURN: u32 = 64;

pub(super) type Task<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

enum Mail<'a> {
    Empty,
    ChannelCall(ChannelCall<'a>),
    Start(Fiber<'a>),
    Reply(Reply),
}

struct Mailbox<'a> {
    mail: Mutex<Mail<'a>>,
    worker: AtomicUsize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under it")
}

/// A fiber's way to the scheduler.
pub(super) struct Port<'a>(Arc<Mailbox<'a>>);

pub(super) struct Fiber<'a> {
    port: Port<'a>,
    task: Task<'a, ()>,
}

impl<'a> Fiber<'a> {
    pub fn new(task: impl FnOnce(Port<'a>) -> Task<'a, ()>) -> Self {
        let mailbox = Arc::new(Mailbox { mail: Mutex::new(Mail::Empty), worker: 0.into() });
        Self { task: task(Port(mailbox.clone())), port: Port(mailbox) }
    }
}

impl<'a> Port<'a> {
    /// The worker that runs the fiber now.
    pub fn worker(&self) -> usize {
        self.0.worker.load(Relaxed)
    }

    pub async fn call(&self, call: ChannelCall<'a>) -> Reply {
        self.swap(Mail::ChannelCall(call));
        suspend().await;
        let Mail::Reply(reply) = self.swap(Mail::Empty) else { unreachable!("a call is resumed with its reply") };
        reply
    }

    pub async fn start(&self, fiber: Fiber<'a>) {
        self.swap(Mail::Start(fiber));
        suspend().await;
    }

    /// Counts a trip of a loop, and now and then lets others run, so that an endless loop starves nobody.
    pub async fn trip(&self, trips: &mut u32) {
        *trips += 1;
        if *trips == TRIPS_PER_TURN {
            *trips = 0;
            suspend().await;
        }
    }

    fn swap(&self, mail: Mail<'a>) -> Mail<'a> {
        std::mem::replace(&mut lock(&self.0.mail), mail)
    }
}

fn suspend() -> impl Future<Output = ()> {
    let mut resumed = false;
    std::future::poll_fn(move |_| if std::mem::replace(&mut resumed, true) { Poll::Ready(()) } else { Poll::Pending })
}

#[derive(Default)]
struct Scheduler<'a> {
    ready: VecDeque<(usize, Fiber<'a>)>,
    /// By number. A number is used again once its fiber has ended.
    parked: Vec<Option<Fiber<'a>>>,
    spare_numbers: Vec<usize>,
    running: usize,
    channels: Channels<'a>,
    outcome: Option<Result<()>>,
}

impl<'a> Scheduler<'a> {
    fn start(&mut self, fiber: Fiber<'a>) {
        let number = self.spare_numbers.pop().unwrap_or_else(|| {
            self.parked.push(None);
            self.parked.len() - 1
        });
        self.ready.push_back((number, fiber));
    }

    /// Sees to a fiber that has just run, and gives it back if it can go on at once.
    fn settle(&mut self, number: usize, fiber: Fiber<'a>, polled: Poll<Result<()>>) -> Option<Fiber<'a>> {
        match (polled, fiber.port.swap(Mail::Empty)) {
            (Poll::Ready(Ok(())), _) if number != MAIN => self.spare_numbers.push(number),
            (Poll::Ready(result), _) => {
                _ = self.outcome.get_or_insert(result.map_err(|error| {
                    if number == MAIN { error } else { error.context(format!("go block {number} failed")) }
                }))
            }
            (_, Mail::Start(other)) => {
                self.start(other);
                return Some(fiber);
            }
            (_, Mail::ChannelCall(call)) => {
                let reply = self.channels.call(number, call);
                for (woken, reply) in self.channels.woken.drain(..) {
                    let fiber = self.parked[woken].take().expect("it was parked");
                    fiber.port.swap(Mail::Reply(reply));
                    self.ready.push_back((woken, fiber));
                }
                if let Some(reply) = reply {
                    fiber.port.swap(Mail::Reply(reply));
                    return Some(fiber);
                }
                self.parked[number] = Some(fiber);
            }
            _ => self.ready.push_back((number, fiber)),
        }
        self.running -= 1;
        if self.running == 0 && self.ready.is_empty() && self.outcome.is_none() {
            self.outcome = Some(Err(self.channels.deadlock()));
        }
        None
    }
}

/// Runs `main` and all that it starts, until it has ended or one has failed. The others are then dropped.
pub(super) fn drive<'a>(main: Fiber<'a>, crew: Option<&Crew>, canceller: &Canceller) -> Result<()> {
    // What idle workers watch without taking the lock.
    let scheduler = Mutex::new(Scheduler::default());
    let any_ready = AtomicBool::new(true);
    let over = AtomicBool::new(false);
    lock(&scheduler).start(main);
    let take = || {
        let mut scheduler = any_ready.load(Relaxed).then(|| lock(&scheduler))?;
        let next = scheduler.ready.pop_front()?;
        scheduler.running += 1;
        any_ready.store(!scheduler.ready.is_empty(), Relaxed);
        Some(next)
    };
    let work = |workers: Workers| {
        let mut patience = Patience::new();
        let mut current = None;
        while !over.load(Relaxed) {
            let Some((number, mut fiber)) = current.take().or_else(take) else {
                if workers.help() {
                    patience = Patience::new()
                } else {
                    patience.wait()
                }
                continue;
            };
            fiber.port.0.worker.store(workers.index(), Relaxed);
            let polled = fiber.task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let mut scheduler = lock(&scheduler);
            current = scheduler.settle(number, fiber, polled).map(|fiber| (number, fiber));
            if let Err(cancelled) = canceller.check() {
                scheduler.outcome.get_or_insert(Err(cancelled));
            }
            any_ready.store(!scheduler.ready.is_empty(), Relaxed);
            if scheduler.outcome.is_some() {
                over.store(true, Relaxed);
            }
        }
    };

    // The fiber that panicked still counts as running, so the other workers would wait for it for ever.
    let panic = OnceLock::new();
    let work = |workers: Workers| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(workers))) {
            _ = panic.set(panicked(payload));
            over.store(true, Relaxed);
        }
    };
    match crew {
        Some(crew) => crew.gather(&work),
        None => work(Workers::ALONE),
    }

    if let Some(error) = panic.into_inner() {
        return Err(error);
    }
    lock(&scheduler).outcome.take().expect("the run is over")
}
