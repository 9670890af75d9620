//! Groups instructions into tasks, and orders the tasks by their reads and writes.
//!
//! A task is a run of consecutive instructions, so edges only point forwards. Their number is linear in the number of
//! operands.

use std::ops::Range;

/// Memory with more last users than this is released through one of them, so that reusing it in many small pieces
/// cannot make a quadratic number of edges.
const MAX_USERS: usize = 8;

pub(crate) struct Task {
    pub instructions: Range<usize>,
    /// An estimate of its nanoseconds on one core.
    pub cost: u64,
    pub predecessors: usize,
    pub successors: Vec<usize>,
}

/// The tasks that have used a piece of memory: the last writer, and the readers since.
#[derive(Default)]
pub(super) struct Accesses {
    writer: Option<usize>,
    readers: Vec<usize>,
}

pub(super) struct Order {
    tasks: Vec<Task>,
    grain: u64,
    /// The cost of the last task so far.
    cost: u64,
    pub total_cost: u64,
}

impl Order {
    pub fn new(grain: u64) -> Self {
        Self { tasks: Vec::new(), grain, cost: grain, total_cost: 0 }
    }

    /// Adds the next instruction. All that follows is about its task.
    pub fn add_instruction(&mut self, cost: u64) {
        if self.cost >= self.grain {
            let start = self.tasks.last().map_or(0, |task| task.instructions.end);
            self.tasks.push(Task { instructions: start..start, cost: 0, predecessors: 0, successors: Vec::new() });
            self.cost = 0;
        }
        self.total_cost = self.total_cost.saturating_add(cost);
        self.cost = self.cost.saturating_add(cost);
        let task = self.tasks.last_mut().expect("pushed at the first instruction");
        task.instructions.end += 1;
        task.cost = self.cost;
    }

    /// Adds an instruction that waits for, or is waited for by, another place. It is a task by itself.
    pub fn add_alone(&mut self) {
        self.cost = self.grain;
        self.add_instruction(0);
        self.cost = self.grain;
    }

    pub fn current(&self) -> usize {
        self.tasks.len() - 1
    }

    pub fn after(&mut self, earlier: usize) {
        let current = self.current();
        if earlier != current && self.tasks[earlier].successors.last() != Some(&current) {
            self.tasks[earlier].successors.push(current);
            self.tasks[current].predecessors += 1;
        }
    }

    pub fn read(&mut self, memory: &mut Accesses) {
        if let Some(writer) = memory.writer {
            self.after(writer);
        }
        if memory.readers.last() != Some(&self.current()) {
            memory.readers.push(self.current());
        }
    }

    pub fn write(&mut self, memory: &mut Accesses) {
        let writer = memory.writer.replace(self.current());
        memory.readers.drain(..).chain(writer).for_each(|user| self.after(user));
    }

    /// The tasks that whoever writes this memory next must wait for.
    pub fn retire(&mut self, mut memory: Accesses) -> Vec<usize> {
        if memory.readers.len() > MAX_USERS {
            self.write(&mut memory);
        }
        if memory.readers.is_empty() { memory.writer.into_iter().collect() } else { memory.readers }
    }

    pub fn finish(self) -> Vec<Task> {
        self.tasks
    }
}
