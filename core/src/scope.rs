//! What outlives a run: persistent variables and started readers, by name.

use std::collections::BTreeMap;

use crate::ir::Program;
use crate::reader::Reader;
use crate::{Result, Store};

/// One place's state. Programs that share a scope share the variables that they name alike.
#[derive(Default)]
pub struct Scope {
    /// Its variables.
    pub variables: Store,
    readers: BTreeMap<String, Reader>,
}

impl Scope {
    /// An empty scope.
    pub fn new() -> Self {
        Self::default()
    }

    /// Its variables, without its readers.
    pub(crate) fn snapshot(&self) -> Result<Self> {
        Ok(Self { variables: self.variables.snapshot()?, readers: BTreeMap::new() })
    }

    /// Hands the batches that a program has run on back to their readers.
    pub fn release_batches(&mut self, program: &Program) {
        for reader in program.inputs().iter().filter_map(|input| input.reader.as_deref()) {
            self.reader(reader).into_iter().for_each(Reader::release);
        }
    }

    /// Whether a reader has been attached.
    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    /// Makes `reader` the source of the programs that read from `name`.
    pub fn attach(&mut self, name: &str, reader: Reader) {
        self.readers.insert(name.to_owned(), reader);
    }

    /// Ends the reader attached as `name`, if there is one.
    pub fn detach(&mut self, name: &str) {
        self.readers.remove(name);
    }

    /// The reader attached as `name`.
    pub fn reader(&mut self, name: &str) -> Option<&mut Reader> {
        self.readers.get_mut(name)
    }
}
