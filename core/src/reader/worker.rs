//! One source, on a thread of its own or on the consumer's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use polyreme_profiler::{Category, Label, Track, inherit_subscriber};

use super::Source;
use crate::cancel::Canceller;
use crate::{Array, Result, error};

pub(super) struct Order {
    pub epoch: u64,
    pub index: usize,
    pub batch: Vec<Array>,
}

impl Order {
    /// What tells its batch from all others in a trace.
    pub fn name(&self, reader: u64) -> u64 {
        crate::random::Key::new(reader).child(self.epoch).bits(self.index as u64)
    }
}

pub(super) struct Delivery {
    pub order: Order,
    /// Those of the whole batch, if there was one.
    pub rows: Result<Option<usize>>,
}

pub(super) enum Worker {
    Inline {
        fill: Box<dyn FnMut(Order) -> Delivery + Send>,
        order: Option<Order>,
    },
    Thread {
        orders: Option<Sender<Order>>,
        deliveries: Receiver<Delivery>,
        /// The next delivery, if it has been looked at.
        arrived: Option<Delivery>,
        interrupt: Option<Box<dyn FnOnce() + Send>>,
        thread: Option<JoinHandle<()>>,
    },
}

impl Worker {
    /// It gets a thread if it is told how many `buffers` may be with it.
    pub fn start(
        name: String,
        mut source: Box<dyn Source>,
        buffers: Option<usize>,
        epoch: Arc<AtomicU64>,
        tracing: Option<(&Track, u64)>,
    ) -> Result<Self> {
        let tracing = tracing.map(|(track, reader)| {
            (track.sibling(&name), track.recorder().label(Label::new(Category::Reader, "read batch")), reader)
        });
        let interrupt = source.interrupter();
        let mut fill = move |mut order: Order| {
            if order.epoch < epoch.load(Ordering::Relaxed) {
                return Delivery { order, rows: Ok(None) };
            }
            let start = Instant::now();
            let rows = source.fill(order.epoch, order.index, &mut order.batch);
            if let Some((track, label, reader)) = &tracing {
                track.record_batch(*label, start, order.name(*reader));
            }
            Delivery { order, rows }
        };
        let Some(buffers) = buffers else { return Ok(Self::Inline { fill: Box::new(fill), order: None }) };
        let (orders, inbox) = bounded(buffers);
        let (outbox, deliveries) = bounded(buffers);
        let thread = std::thread::Builder::new()
            .name(name)
            .spawn(inherit_subscriber(move || _ = inbox.iter().try_for_each(|order| outbox.send(fill(order)))));
        let thread = thread.map_err(|cause| error!(System, "cannot start a reader's thread: {cause}"))?;
        Ok(Self::Thread { orders: Some(orders), deliveries, arrived: None, interrupt, thread: Some(thread) })
    }

    pub fn order(&mut self, new: Order) {
        match self {
            Self::Inline { order, .. } => *order = Some(new),
            Self::Thread { orders, .. } => _ = orders.as_ref().map(|orders| orders.send(new)),
        }
    }

    pub fn collect(&mut self, canceller: Option<&Canceller>) -> Result<Delivery> {
        match self {
            Self::Inline { fill, order } => Ok(fill(order.take().expect("an order is out"))),
            Self::Thread { arrived: arrived @ Some(_), .. } => Ok(arrived.take().expect("just seen")),
            Self::Thread { deliveries, .. } => loop {
                // Waking a sleeper costs the worker more than a small batch does, and this thread has nothing else to
                // do.
                let start = Instant::now();
                while deliveries.is_empty() && start.elapsed() < Duration::from_micros(200) {
                    std::thread::yield_now();
                }
                match deliveries.recv_timeout(Duration::from_millis(20)) {
                    Ok(delivery) => return Ok(delivery),
                    Err(waiting) if waiting.is_timeout() => canceller.map_or(Ok(()), Canceller::check)?,
                    Err(_) => return Err(error!(Panic, "a reader's thread has ended")),
                }
            },
        }
    }

    /// The number of its deliveries that are here.
    pub fn ready(&self) -> usize {
        let Self::Thread { deliveries, arrived, .. } = self else { return 0 };
        deliveries.len() + usize::from(arrived.is_some())
    }

    /// The next delivery, if it is here.
    pub fn peek(&mut self) -> Option<&Delivery> {
        let Self::Thread { deliveries, arrived, .. } = self else { return None };
        if arrived.is_none() {
            *arrived = deliveries.try_recv().ok();
        }
        arrived.as_ref()
    }

    /// Lets its thread end, without waiting for that.
    pub fn stop(&mut self) {
        if let Self::Thread { orders, interrupt, .. } = self {
            *orders = None;
            if let Some(interrupt) = interrupt.take() {
                interrupt();
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
        if let Self::Thread { thread, .. } = self {
            // A thread that is stuck in its source is left behind, or the error that says so would never get out.
            let start = Instant::now();
            while thread.as_ref().is_some_and(|thread| !thread.is_finished())
                && start.elapsed() < Duration::from_secs(1)
            {
                std::thread::sleep(Duration::from_micros(50));
            }
            // Sources catch their panics and deliver them as errors, so there is nothing to learn here.
            let _ = thread.take().filter(JoinHandle::is_finished).map(JoinHandle::join);
        }
    }
}
