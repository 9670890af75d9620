//! Walks a graph and adds its nodes to a program that is being lowered.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use polyreme_core::device::Device;
use polyreme_core::evaluate;
use polyreme_core::ir::{self, Builder, Operation, Origin, Value};
use polyreme_core::ops::{Op, SizeOf};
use polyreme_core::{Array, Result, ensure, error};

use super::batch::Rebatch;
use super::call::Call;
use super::check::free_names;
use super::declared::NarrowTypes;
use super::proto::{Graph, Node};
use super::sizes::{self, Known};
use super::{Network, operators};

/// The most elements of a tensor that is computed from constants in order to find a shape.
const MAX_KNOWN: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(super) enum Mode<'a> {
    /// Dropout and batch norm do what their nodes say.
    AsWritten,
    Inference,
    /// With the names of the weights that learn.
    Training(&'a HashSet<String>),
}

/// The value of each name that a graph can see.
#[derive(Default)]
pub(super) struct Names<'a> {
    own: HashMap<String, Value>,
    outer: Option<&'a Names<'a>>,
}

impl<'a> Names<'a> {
    pub fn inside(outer: &'a Names<'a>) -> Self {
        Self { own: HashMap::new(), outer: Some(outer) }
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.own.insert(name.to_owned(), value);
    }

    pub fn get(&self, name: &str) -> Result<Value> {
        match (self.own.get(name), self.outer) {
            (Some(&value), _) => Ok(value),
            (None, Some(outer)) => outer.get(name),
            (None, None) => Err(error!(Data, "nothing gives {name:?}")),
        }
    }
}

pub(super) struct Importer<'a> {
    pub network: &'a Network,
    device: &'a dyn Device,
    pub mode: Mode<'a>,
    pub random_key: Cell<Value>,
    next_stream: Cell<u64>,
    known: RefCell<HashMap<Value, Known>>,
    /// Whether the values of the inputs are among the known ones.
    knows_inputs: bool,
    /// Whether those decide every branch and loop, so that shapes can depend on what these give.
    pub follows_inputs: bool,
    /// The latest value of each running statistic that has been updated.
    pub statistics: RefCell<HashMap<String, Value>>,
    pub rebatch: Option<&'a Rebatch>,
    /// The nodes imported so far, trips of unrolled loops included.
    pub nodes: Cell<usize>,
    narrow_types: NarrowTypes,
}

impl<'a> Importer<'a> {
    /// `random` is the key of random draws, and the first stream to draw from.
    pub fn new(network: &'a Network, device: &'a dyn Device, mode: Mode<'a>, random: (Value, u64)) -> Self {
        Self {
            network,
            device,
            mode,
            random_key: random.0.into(),
            next_stream: random.1.into(),
            known: RefCell::default(),
            knows_inputs: false,
            follows_inputs: false,
            statistics: RefCell::default(),
            rebatch: None,
            nodes: Cell::new(0),
            narrow_types: NarrowTypes::default(),
        }
    }

    /// Lets shapes depend on these values of the inputs. The program is then right for them alone.
    pub fn knowing(self, inputs: HashMap<Value, Array>, follows_inputs: bool) -> Self {
        let known = inputs.into_iter().map(|(value, array)| (value, Known::Array(array)));
        Self { known: RefCell::new(known.collect()), knows_inputs: true, follows_inputs, ..self }
    }

    /// Adds the nodes that `outputs` need. What is in `names` already stands for inputs and initializers.
    pub fn graph(&self, b: &mut Builder, graph: &Graph, names: &mut Names, outputs: &[&str]) -> Result<Vec<Value>> {
        let (nodes, needed) = cone(graph, outputs);
        self.narrow_types.declare(graph);
        for tensor in graph.initializers.iter().filter(|tensor| needed.contains(&*tensor.name)) {
            if !names.own.contains_key(&tensor.name) {
                names.set(&tensor.name, b.constant(tensor.array()?));
            }
        }
        for node in nodes {
            let outputs = self
                .node(b, node, names)
                .map_err(|error| error.context(format!("cannot import {} of {}", node.title(), self.network.file)))?;
            node.outputs.iter().zip(outputs).for_each(|(name, value)| names.set(name, value));
        }
        outputs.iter().map(|name| names.get(name)).collect()
    }

    fn node(&self, b: &mut Builder, node: &Node, names: &Names) -> Result<Vec<Value>> {
        self.nodes.set(self.nodes.get() + 1);
        let inputs = node
            .inputs
            .iter()
            .map(|name| (!name.is_empty()).then(|| names.get(name)).transpose())
            .collect::<Result<_>>()?;
        b.origin = Origin { name: Some(node.title().into()), line: None };
        let call = Call::new(b, self, node, names, inputs);
        let mut outputs = operators::import(&call)?;
        for (index, output) in outputs.iter_mut().enumerate() {
            *output = self.narrow_types.settle(&call, index, *output)?;
        }
        let wanted = node.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        ensure!(wanted <= outputs.len(), Data, "it has {wanted} outputs, but only {} can be given", outputs.len());
        Ok(outputs)
    }

    /// A running statistic as its last update has left it.
    pub fn statistic(&self, name: &str, names: &Names) -> Result<Value> {
        self.statistics.borrow().get(name).map_or_else(|| names.get(name), |&updated| Ok(updated))
    }

    pub fn random(&self) -> (Value, u64) {
        (self.random_key.get(), self.next_stream.replace(self.next_stream.get() + 1))
    }

    /// The elements of a value that follows from constants and shapes alone, or with `inputs` from known inputs too.
    /// It pins the free axes that they depend on.
    pub fn known(&self, b: &Builder, value: Value, inputs: bool) -> Result<Option<Array>> {
        self.follow(b, value, inputs)?.map(|known| known.pinned(b)).transpose()
    }

    /// The same, but a list of sizes keeps its symbols.
    pub fn follow(&self, b: &Builder, value: Value, inputs: bool) -> Result<Option<Known>> {
        let sees_inputs = self.knows_inputs && inputs;
        if !sees_inputs && !is_constant(b, value) {
            return Ok(None);
        }
        let mut known = self.known.borrow_mut();
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            if known.contains_key(&next) {
                pending.pop();
                continue;
            }
            let Some(node) = b.definition(next) else { return Ok(None) };
            let missing = node.inputs.iter().find(|input| !known.contains_key(input));
            match (&node.operation, missing) {
                (Operation::Constant(array), _) => _ = known.insert(next, Known::Array(array.clone())),
                (Operation::Compute(_), Some(&input)) => pending.push(input),
                (Operation::Compute(op), None) => {
                    let operands: Vec<&Known> = node.inputs.iter().map(|input| &known[input]).collect();
                    let outputs = match sizes::evaluate(b, node, &operands) {
                        Some(lists) => lists,
                        None => self.compute(b, node, &**op, &operands)?,
                    };
                    known.extend(node.outputs.iter().copied().zip(outputs));
                }
                _ => return Ok(None),
            }
        }
        Ok(known.get(&value).cloned())
    }

    /// Runs a node's kernel, which takes numbers.
    fn compute(&self, b: &Builder, node: &ir::Node, op: &dyn Op, operands: &[&Known]) -> Result<Vec<Known>> {
        if let Some(&SizeOf { size, .. }) = op.downcast() {
            b.axes().pin(size);
        }
        let elements = |&output: &Value| b.sizes(output).iter().product::<usize>();
        let largest = node.outputs.iter().map(elements).max().unwrap_or(0);
        ensure!(largest <= MAX_KNOWN || self.knows_inputs, Data, "a shape depends on a tensor of {largest} elements");
        let arrays: Vec<Array> = operands.iter().map(|operand| operand.pinned(b)).collect::<Result<_>>()?;
        b.check_unpinned()?;
        Ok(evaluate(self.device, op, &arrays)?.into_iter().map(Known::Array).collect())
    }
}

fn is_constant(b: &Builder, value: Value) -> bool {
    let (mut pending, mut seen) = (vec![value], HashSet::new());
    while let Some(next) = pending.pop() {
        match b.definition(next) {
            Some(node) if matches!(node.operation, Operation::Constant(_) | Operation::Compute(_)) => {
                pending.extend(node.inputs.iter().filter(|&&input| seen.insert(input)));
            }
            _ => return false,
        }
    }
    true
}

/// The nodes that `outputs` are computed by, in order, and all the names that those use.
pub(super) fn cone<'g>(graph: &'g Graph, outputs: &[&'g str]) -> (Vec<&'g Node>, HashSet<&'g str>) {
    let (mut nodes, mut needed) = (Vec::new(), outputs.iter().copied().collect::<HashSet<_>>());
    for node in graph.nodes.iter().rev() {
        if node.outputs.iter().any(|output| needed.contains(&**output)) {
            needed.extend(free_names(node));
            nodes.push(node);
        }
    }
    nodes.reverse();
    (nodes, needed)
}
