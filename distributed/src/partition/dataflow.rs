//! Which node of a program's outermost block makes each value, and which use it.

use std::collections::HashSet;

use polyreme_core::ir::{Effect, Node, Operation, Program, Value, VariableId};

pub(crate) struct Dataflow<'a> {
    pub program: &'a Program,
    pub nodes: &'a [Node],
    makers: Vec<usize>,
    users: Vec<Vec<usize>>,
}

impl<'a> Dataflow<'a> {
    pub fn new(program: &'a Program) -> Self {
        let nodes = &program.main().nodes;
        let makers = program.makers();
        let mut users = vec![Vec::new(); program.value_count()];
        for (at, node) in nodes.iter().enumerate() {
            for input in &node.inputs {
                if users[input.index()].last() != Some(&at) {
                    users[input.index()].push(at);
                }
            }
        }
        Self { program, nodes, makers, users }
    }

    /// The position of the node that makes a value.
    pub fn position(&self, value: Value) -> usize {
        self.makers[value.index()]
    }

    pub fn maker(&self, value: Value) -> &'a Node {
        &self.nodes[self.position(value)]
    }

    /// The positions of the nodes that use a value, in order.
    pub fn users(&self, value: Value) -> &[usize] {
        &self.users[value.index()]
    }

    pub fn is_result(&self, value: Value) -> bool {
        self.program.main().results.contains(&value)
    }

    /// The value that this one is a view of, or else itself.
    pub fn root(&self, mut value: Value) -> Value {
        while self.maker(value).is_view() {
            value = self.maker(value).inputs[0];
        }
        value
    }

    /// The variable that a value, or what it is a view of, has been loaded from.
    pub fn source(&self, value: Value) -> Option<VariableId> {
        if let Operation::Load(id) = self.maker(self.root(value)).operation { Some(id) } else { None }
    }

    /// The position of the first node that takes gradients, or else the end.
    pub fn end_of_forward_pass(&self) -> usize {
        let takes_gradients = |node: &Node| matches!(node.operation, Operation::Gradients);
        self.nodes.iter().position(takes_gradients).unwrap_or(self.nodes.len())
    }

    /// The variables that nested blocks load or store, which must therefore stay whole.
    pub fn used_in_blocks(&self) -> HashSet<VariableId> {
        let owners = self.nodes.iter().filter(|node| !node.blocks.is_empty());
        owners.flat_map(Node::effects).map(Effect::variable).collect()
    }
}
