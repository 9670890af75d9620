//! What a graph has recorded, ready to run.

use std::collections::HashMap;
use std::fmt;

use polyreme_core::{Deferred, ir};

use crate::tensor::Content;
use crate::{Graph, Tensor};

/// A start-up program, which gives each variable its first value, and a main program, which runs many times.
///
/// It prints as both, a line for each op.
#[derive(Clone)]
pub struct Program {
    /// Tells programs apart. Clones share it.
    pub(crate) number: u64,
    pub(crate) graph: Graph,
    pub(crate) startup: ir::Program,
    pub(crate) given: HashMap<String, Deferred>,
    pub(crate) main: ir::Program,
}

impl Program {
    /// The value that a tensor is in the main program.
    pub(crate) fn value(&self, tensor: &Tensor) -> Option<ir::Value> {
        let &Content::Traced(value) = tensor.content() else { return None };
        (tensor.graph().is(&self.graph) && self.main.defines(value)).then_some(value)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "start-up:\n{}\nmain:\n{}", self.startup, self.main)
    }
}
