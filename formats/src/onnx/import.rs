//! Walks a graph and adds its nodes to a program that is being lowered.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use polyreme_core::device::Device;
use polyreme_core::ir::{Builder, Origin, Value};
use polyreme_core::ops::Identity;
use polyreme_core::{Array, Result, ensure};

use super::batch::Rebatch;
use super::call::Call;
use super::check::free_names;
use super::constants::Constants;
use super::declared::NarrowTypes;
use super::learning::Detached;
use super::names::Item;
pub(super) use super::names::Names;
use super::proto::{Graph, Node};
use super::sizes::Known;
use super::work::Work;
use super::{Network, operators};

#[derive(Clone, Copy)]
pub(super) enum Mode<'a> {
    /// Dropout and batch norm do what their nodes say.
    AsWritten,
    Inference,
    /// With the names of the weights that learn.
    Training(&'a HashSet<String>),
}

pub(super) struct Importer<'a> {
    pub network: &'a Network,
    device: &'a dyn Device,
    pub mode: Mode<'a>,
    pub random_key: Cell<Value>,
    next_stream: Cell<u64>,
    constants: RefCell<Constants>,
    /// Whether the values of the inputs decide every branch and loop, so that shapes can depend on what these give.
    pub follows_inputs: bool,
    /// The latest value of each running statistic that has been updated.
    pub statistics: RefCell<HashMap<String, Value>>,
    pub rebatch: Option<&'a Rebatch>,
    pub work: Work,
    /// How many copies of the present node the short loops around it make.
    pub short_copies: Cell<f64>,
    narrow_types: NarrowTypes,
    detached: Detached<'a>,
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
            constants: RefCell::default(),
            follows_inputs: false,
            statistics: RefCell::default(),
            rebatch: None,
            work: Work::default(),
            short_copies: Cell::new(1.0),
            narrow_types: NarrowTypes::default(),
            detached: if let Mode::Training(_) = mode { Detached::new(network.graph()) } else { Detached::default() },
        }
    }

    /// Lets shapes depend on these values of the inputs. The program is then right for them alone.
    pub fn knowing(self, inputs: HashMap<Value, Array>, follows_inputs: bool) -> Self {
        for (value, array) in inputs {
            self.constants.borrow_mut().add_input(value, array);
        }
        Self { follows_inputs, ..self }
    }

    /// Adds the nodes that `outputs` need. What is in `names` already stands for inputs and initializers.
    pub fn graph(&self, b: &mut Builder, graph: &Graph, names: &mut Names, outputs: &[&str]) -> Result<Vec<Value>> {
        let items = self.items(b, graph, names, outputs)?;
        items.iter().zip(outputs).map(|(item, name)| item.tensor(name)).collect()
    }

    /// The same, for outputs that need not be tensors.
    pub fn items(&self, b: &mut Builder, graph: &Graph, names: &mut Names, outputs: &[&str]) -> Result<Vec<Item>> {
        let (nodes, needed) = cone(graph, outputs);
        self.narrow_types.declare(graph);
        for tensor in graph.initializers.iter().filter(|tensor| needed.contains(&*tensor.name)) {
            if !names.has(&tensor.name) {
                names.set(&tensor.name, b.constant(tensor.array()?));
            }
        }
        for node in nodes {
            let outputs = self
                .node(b, node, names)
                .map_err(|error| error.context(format!("cannot import {} of {}", node.title(), self.network.file)))?;
            node.outputs.iter().zip(outputs).for_each(|(name, item)| names.set(name, item));
        }
        outputs.iter().map(|name| names.item(name).cloned()).collect()
    }

    fn node(&self, b: &mut Builder, node: &Node, names: &Names) -> Result<Vec<Item>> {
        self.work.add_nodes(1)?;
        b.origin = Origin { name: Some(node.title().into()), line: None };
        let tensor = |name: &String| if name.is_empty() { None } else { names.get(name).ok() };
        let mut inputs = Vec::from_iter(node.inputs.iter().map(tensor));
        for &index in self.detached.inputs_of(node) {
            if let Some(Some(input)) = inputs.get_mut(index)
                && b.dtype(*input).is_float()
            {
                *input = b.apply(Identity { differentiable: false }, &[*input])?;
            }
        }

        let call = Call::new(b, self, node, names, inputs);
        let mut outputs = operators::import(&call)?;
        for (index, output) in outputs.iter_mut().enumerate() {
            if let Item::Tensor(value) = output {
                *value = self.narrow_types.settle(&call, index, *value)?;
            }
        }
        let wanted = node.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        ensure!(wanted <= outputs.len(), Data, "it has {wanted} outputs, but only {} can be given", outputs.len());

        for output in &outputs {
            if let &Item::Tensor(value) = output {
                self.work.check_output(b, value)?;
            }
        }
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
        self.constants.borrow_mut().follow(b, self.device, &self.work, value, inputs)
    }

    /// The same, only for what follows from lists of sizes.
    pub fn follow_list(&self, b: &Builder, value: Value) -> Result<Option<Known>> {
        self.constants.borrow_mut().follow_list(b, self.device, value)
    }
}

/// The nodes that `outputs` are computed by, in order, and all the names that those use.
pub(super) fn cone<'g>(graph: &'g Graph, outputs: &[&'g str]) -> (Vec<&'g Node>, HashSet<&'g str>) {
    let mut nodes = Vec::new();
    let mut needed = outputs.iter().copied().collect::<HashSet<_>>();
    for node in graph.nodes.iter().rev() {
        if node.outputs.iter().any(|output| needed.contains(&**output)) {
            needed.extend(free_names(node));
            nodes.push(node);
        }
    }
    nodes.reverse();
    (nodes, needed)
}
