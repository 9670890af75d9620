//! The planned programs that an executor keeps, one for each set of input shapes.

use super::binding::Use;
use super::parallel::Planned;
use super::sequential::Interpreter;
use super::streamed::Issued;
use crate::Array;
use crate::compiler::Request;
use crate::ir::{Program, Type, Value};
use crate::plan::{BYTES_PER_NODE, Plan};

/// So many are kept whatever their size: for training and evaluation, each with a short last batch.
const LEAST: usize = 4;

/// More are kept while they take no more than this together.
const MOST_BYTES: usize = 64 << 20;

/// The search for one is linear.
const MOST: usize = 256;

/// What a run asks for, but for the values of its inputs.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub program: &'a Program,
    pub fetch: &'a [Value],
    pub inputs: &'a [Option<Array>],
    pub rows: Option<usize>,
    pub branches: &'a [bool],
}

/// What an entry was compiled for.
pub(super) struct Key {
    program: u64,
    fetch: Vec<Value>,
    inputs: Vec<Option<Type>>,
    rows: Option<usize>,
    branches: Vec<bool>,
}

impl Key {
    pub fn new(wanted: Wanted) -> Self {
        Self {
            program: wanted.program.id,
            fetch: wanted.fetch.to_vec(),
            inputs: wanted.inputs.iter().map(|input| input.as_ref().map(Array::ty)).collect(),
            rows: wanted.rows,
            branches: wanted.branches.to_vec(),
        }
    }

    pub fn request<'a>(&'a self, program: &'a Program) -> Request<'a> {
        Request { program, fetch: &self.fetch, inputs: &self.inputs, rows: self.rows, branches: &self.branches }
    }

    fn serves(&self, wanted: Wanted) -> bool {
        let is_alike = |(planned, given): (&Option<Type>, &Option<Array>)| match (planned, given) {
            (Some(ty), Some(array)) => array.is_of(ty),
            _ => planned.is_none() && given.is_none(),
        };
        self.program == wanted.program.id
            && self.rows == wanted.rows
            && self.inputs.iter().zip(wanted.inputs).all(is_alike)
            && self.fetch == wanted.fetch
            && self.branches == wanted.branches
    }
}

pub(super) enum Runner {
    Sequential(Interpreter),
    Parallel(Planned),
    Streamed(Issued),
}

impl Runner {
    pub fn plan(&self) -> Option<&Plan> {
        match self {
            Self::Sequential(_) => None,
            Self::Parallel(Planned { plan, .. }) | Self::Streamed(Issued { plan, .. }) => Some(plan),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct TensorBytes {
    pub weights: usize,
    pub optimizer_state: usize,
    pub arena: usize,
}

pub(super) struct Entry {
    pub key: Key,
    /// Whether it only gives the next branch.
    pub is_predicate: bool,
    pub program: Program,
    pub variables: Vec<Use>,
    pub tensor_bytes: TensorBytes,
    pub runner: Runner,
    pub fetched: Vec<Array>,
}

impl Entry {
    /// About what dropping it would free. All entries share one arena.
    fn own_bytes(&self) -> usize {
        let fetched: usize = self.fetched.iter().map(|array| array.bytes().len()).sum();
        let constants = self.runner.plan().map_or(0, Plan::constant_bytes);
        fetched + constants + BYTES_PER_NODE * self.program.main.nodes.len()
    }
}

#[derive(Default)]
pub(super) struct Cache {
    /// The most recently used comes last, and the one used longest ago goes first.
    #[expect(clippy::vec_box, reason = "entries are large, and move at each change of shape")]
    entries: Vec<Box<Entry>>,
    /// That of the device when they were planned.
    revision: usize,
}

impl Cache {
    /// Drops the entries of any other revision of the device.
    pub fn keep_revision(&mut self, revision: usize) {
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.entries.clear();
        }
    }

    /// Makes the entry for a run the last, if there is one.
    pub fn select(&mut self, wanted: Wanted) -> bool {
        let Some(index) = self.entries.iter().rposition(|entry| entry.key.serves(wanted)) else { return false };
        self.entries[index..].rotate_left(1);
        true
    }

    pub fn push(&mut self, entry: Entry) {
        self.entries.push(Box::new(entry));
        let mut bytes: usize = self.entries.iter().map(|entry| entry.own_bytes()).sum();
        while self.entries.len() > MOST || (self.entries.len() > LEAST && bytes > MOST_BYTES) {
            bytes -= self.entries.remove(0).own_bytes();
        }
    }

    pub fn last(&self) -> Option<&Entry> {
        self.entries.last().map(|entry| &**entry)
    }

    pub fn last_mut(&mut self) -> &mut Entry {
        self.entries.last_mut().expect("a run selects or pushes one first")
    }

    /// Never frees the last entry, whose memory something else may still touch.
    pub fn leak_last(&mut self) {
        std::mem::forget(self.entries.pop());
    }
}
