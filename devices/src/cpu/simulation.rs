//! Shows how kernels would use more threads than the machine has.
//!
//! Each kernel cuts its work for that many, and runs the parts one after another. Their times are dealt out to the threads
//! in turn, as they would come free. Memory, caches and kernels that run side by side are left out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use polyreme_core::Result;
use polyreme_core::device::{Device, Kernel, Launch};
use polyreme_core::executor::{SimulatedThreads, Workers};
use polyreme_core::ir::{Program, Type};
use polyreme_core::ops::Op;
use polyreme_core::passes::Passes;

use super::Cpu;

/// What it is taken to cost to hand out parts, and to learn that they have ended.
const HAND_OFF: Duration = Duration::from_micros(2);

/// The CPU as if it had so many threads. When it is dropped, it prints a table on standard error.
pub struct Simulation {
    cpu: Cpu,
    threads: usize,
    tallies: Mutex<BTreeMap<String, Arc<Mutex<Tally>>>>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// On one thread.
    alone: Duration,
    /// How much of that lies in parts, and how long those would take.
    in_parts: Duration,
    shared: Duration,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.alone += other.alone;
        self.in_parts += other.in_parts;
        self.shared += other.shared;
    }

    fn serial(self) -> Duration {
        self.alone.saturating_sub(self.in_parts)
    }

    fn together(self) -> Duration {
        self.serial() + self.shared
    }

    fn row(self, name: &str) -> String {
        let [alone, serial, together] =
            [self.alone, self.serial(), self.together()].map(|time| time.as_secs_f64() * 1e3);
        format!("{name:40}{alone:12.2}{serial:12.2}{together:12.2}{:12.1}", alone / together)
    }
}

impl Simulation {
    /// For at least one thread.
    pub fn new(cpu: Cpu, threads: usize) -> Self {
        Self { cpu, threads: threads.max(1), tallies: Mutex::default() }
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        let tallies = self.tallies.lock().expect("nothing panics under it");
        let mut rows = Vec::from_iter(tallies.iter().map(|(name, tally)| (name, *tally.lock().expect("likewise"))));
        rows.retain(|(_, tally)| !tally.alone.is_zero());
        rows.sort_by_key(|(_, tally)| Reverse(tally.together()));
        if rows.is_empty() {
            return;
        }
        let mut all = Tally::default();
        let threads = format!("{} threads", self.threads);
        eprintln!("{:40}{:>12}{:>12}{threads:>12}{:>12}", "ms, without first runs", "one thread", "serial", "speed-up");
        for (name, tally) in rows {
            eprintln!("{}", tally.row(name));
            all.add(tally);
        }
        eprintln!("{}", all.row("all"));
    }
}

impl Device for Simulation {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
        let kernel = self.cpu.prepare(op, inputs, outputs)?;
        let tally = self.tallies.lock().expect("nothing panics under it").entry(op.name().into()).or_default().clone();
        Ok(Box::new(Timed { kernel, threads: self.threads, tally, has_run: Mutex::new(false) }))
    }

    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        self.cpu.supports(op, inputs, outputs)
    }

    fn tune(&self, program: Program, passes: Passes) -> Result<Program> {
        self.cpu.tune(program, passes)
    }
}

struct Timed {
    kernel: Box<dyn Kernel>,
    threads: usize,
    tally: Arc<Mutex<Tally>>,
    /// A first run mostly waits for new pages.
    has_run: Mutex<bool>,
}

impl Kernel for Timed {
    fn scratch(&self) -> usize {
        self.kernel.scratch()
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        let threads = Threads { count: self.threads, tally: Mutex::default() };
        let start = Instant::now();
        self.kernel.run(&launch.with_workers(Workers::simulated(&threads)))?;
        let own = Tally { alone: start.elapsed(), ..threads.tally.into_inner().expect("nothing panics under it") };
        if std::mem::replace(&mut self.has_run.lock().expect("likewise"), true) {
            self.tally.lock().expect("likewise").add(own);
        }
        Ok(())
    }
}

struct Threads {
    count: usize,
    tally: Mutex<Tally>,
}

impl SimulatedThreads for Threads {
    fn count(&self) -> usize {
        self.count
    }

    fn each(&self, parts: usize, part: &dyn Fn(usize)) {
        let start = Instant::now();
        let mut ends = BinaryHeap::from(vec![Reverse(Duration::ZERO); self.count]);
        for number in 0..parts {
            let begun = Instant::now();
            part(number);
            let taken = begun.elapsed();
            ends.peek_mut().expect("there is a thread").0 += taken;
        }
        let last = ends.iter().map(|end| end.0).max().unwrap_or_default();
        let tally = Tally { in_parts: start.elapsed(), shared: last + HAND_OFF, ..Tally::default() };
        self.tally.lock().expect("nothing panics under it").add(tally);
    }
}
