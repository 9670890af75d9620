//! Replaces each call of a function that a file defines by the function's nodes. All that follows sees one plain graph.
//!
//! Each call's own values get a prefix with a slash, which also marks them as names that no author has given.

use std::collections::HashMap;

use polyreme_core::{Result, bail, ensure};
use prost::Message;

use super::check::defined;
use super::operators;
use super::proto::{Attribute, Function, Graph, Model, Node, Opset};

/// How deep calls and the subgraphs between them may nest.
const MAX_DEPTH: usize = 32;

/// The most calls, and nodes that they stand for, in all.
const MAX_NODES: usize = 1 << 18;

/// The most bytes that those may have, beyond a few times the file's own.
const MAX_BYTES: usize = 1 << 27;

/// The opset in which the most operators have changed, some of them in their meaning alone.
const WATERSHED: i64 = 13;

/// The domain, name and overload of a function.
type Signature<'a> = [&'a str; 3];

/// Also moves the functions' opsets to the model.
pub(super) fn expand(model: &mut Model) -> Result<()> {
    if model.functions.is_empty() {
        return Ok(());
    }
    let bytes_left = MAX_BYTES + 4 * model.encoded_len();
    let functions = std::mem::take(&mut model.functions);
    let mut expander = Expander {
        functions: functions.iter().map(|own| ([&*own.domain, &own.name, &own.overload], own)).collect(),
        opsets: &mut model.opsets,
        calls: 0,
        nodes_left: MAX_NODES,
        bytes_left,
    };
    expander.graph(&mut model.graph, 0)
}

struct Expander<'a> {
    functions: HashMap<Signature<'a>, &'a Function>,
    opsets: &'a mut Vec<Opset>,
    calls: usize,
    nodes_left: usize,
    bytes_left: usize,
}

impl<'a> Expander<'a> {
    fn graph(&mut self, graph: &mut Graph, depth: usize) -> Result<()> {
        for node in std::mem::take(&mut graph.nodes) {
            self.node(node, &mut graph.nodes, depth)?;
        }
        Ok(())
    }

    fn node(&mut self, mut node: Node, expanded: &mut Vec<Node>, depth: usize) -> Result<()> {
        let Some(function) = self.callee(&node) else {
            for inner in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()) {
                self.graph(inner, depth + 1)?;
            }
            expanded.push(node);
            return Ok(());
        };
        ensure!(
            depth < MAX_DEPTH,
            Data,
            "its function {:?} calls itself, or calls nest deeper than the limit of {MAX_DEPTH}",
            function.name
        );
        self.adopt_opsets(function)?;
        for inner in self.body(function, &node)? {
            self.node(inner, expanded, depth + 1)?;
        }
        Ok(())
    }

    /// A standard operator keeps its meaning, even if the file spells it out too.
    fn callee(&self, node: &Node) -> Option<&'a Function> {
        let function = self.functions.get(&[&*node.domain, &node.operator, &node.overload]).copied();
        function.filter(|_| operators::find(node).is_none())
    }

    fn adopt_opsets(&mut self, function: &Function) -> Result<()> {
        for opset in &function.opsets {
            let same = |own: &&Opset| own.domain == opset.domain || (own.is_standard() && opset.is_standard());
            let Some(own) = self.opsets.iter().find(same) else {
                self.opsets.push(opset.clone());
                continue;
            };
            ensure!(
                !opset.is_standard() || (own.version < WATERSHED) == (opset.version < WATERSHED),
                Data,
                "its function {:?} is in opset {}, but the model in {}; convert them to one opset",
                function.name,
                opset.version,
                own.version
            );
        }
        Ok(())
    }

    /// The nodes that one call stands for, which may be calls themselves.
    fn body(&mut self, function: &Function, call: &Node) -> Result<Vec<Node>> {
        ensure!(
            call.inputs.len() <= function.inputs.len() && call.outputs.len() <= function.outputs.len(),
            Data,
            "{} has more inputs or outputs than its function",
            call.title()
        );
        self.spend(function.inputs.len() + function.opsets.len())?;
        self.calls += 1;
        let prefix = format!("{}_{}", function.name, self.calls);
        let mut scope = Scope { function, call, prefix: &prefix, names: HashMap::new() };
        for (index, formal) in function.inputs.iter().enumerate() {
            scope.names.insert(formal, call.input(index));
        }

        // An output that is also an input, or another output, has its name already.
        let mut aliases = Vec::new();
        for (formal, actual) in function.outputs.iter().zip(&call.outputs).filter(|(_, actual)| !actual.is_empty()) {
            match scope.names.get(&**formal) {
                Some(&source) => aliases.push(Node::new("Identity", vec![source.into()], vec![actual.clone()], vec![])),
                None => _ = scope.names.insert(formal, actual),
            }
        }

        let mut nodes = Vec::new();
        for template in &function.nodes {
            let mut node = template.clone();
            self.instantiate(&mut node, &scope)?;
            nodes.push(node);
        }
        for alias in aliases {
            self.spend(alias.encoded_len())?;
            nodes.push(alias);
        }
        Ok(nodes)
    }

    /// Gives a copy of a function's node the names and attributes that it has in one call.
    fn instantiate(&mut self, node: &mut Node, scope: &Scope) -> Result<()> {
        for name in node.inputs.iter_mut().chain(&mut node.outputs) {
            *name = scope.name(name);
        }
        node.name = scope.node_name(node);
        if node.metadata.is_empty() {
            node.metadata = scope.call.metadata.clone();
        }
        self.spend(node.encoded_len())?;

        for mut attribute in std::mem::take(&mut node.attributes) {
            if attribute.reference.is_empty() {
                if let Some(graph) = &mut attribute.graph {
                    self.instantiate_graph(graph, scope)?;
                }
                node.attributes.push(attribute);
            } else if let Some(given) = scope.attribute(&attribute.reference) {
                // A graph that is passed in has the caller's names, which stay.
                self.spend(given.encoded_len())?;
                node.attributes.push(Attribute { name: attribute.name, ..given.clone() });
            }
        }
        Ok(())
    }

    fn instantiate_graph(&mut self, graph: &mut Graph, outer: &Scope) -> Result<()> {
        let mut scope = outer.clone();
        for hiding in defined(graph) {
            scope.names.remove(hiding);
        }
        for info in graph.inputs.iter_mut().chain(&mut graph.outputs).chain(&mut graph.values) {
            info.name = scope.name(&info.name);
        }
        for tensor in &mut graph.initializers {
            tensor.name = scope.name(&tensor.name);
        }
        graph.nodes.iter_mut().try_for_each(|node| self.instantiate(node, &scope))
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        if self.nodes_left == 0 || self.bytes_left < bytes {
            bail!(Data, "its functions expand beyond the limit of {MAX_NODES} nodes or {} MB", MAX_BYTES >> 20);
        }
        self.nodes_left -= 1;
        self.bytes_left -= bytes;
        Ok(())
    }
}

/// What a function's names stand for in one call.
#[derive(Clone)]
struct Scope<'a> {
    function: &'a Function,
    call: &'a Node,
    prefix: &'a str,
    /// The caller's name for each input and output. That of an input which is left out is empty.
    names: HashMap<&'a str, &'a str>,
}

impl Scope<'_> {
    fn name(&self, name: &str) -> String {
        match self.names.get(name) {
            Some(&actual) => actual.to_owned(),
            None if name.is_empty() => String::new(),
            None => format!("{}/{name}", self.prefix),
        }
    }

    /// Errors then show the path of calls to a node.
    fn node_name(&self, node: &Node) -> String {
        if node.name.is_empty() {
            return String::new();
        }
        let caller = if self.call.name.is_empty() { self.prefix } else { &self.call.name };
        format!("{caller}/{}", node.name.trim_start_matches('/'))
    }

    /// As the call gives it, or else its default. With neither, the nodes that refer to it go without.
    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.call.attribute(name).or_else(|| self.function.defaults.iter().find(|default| default.name == name))
    }
}
