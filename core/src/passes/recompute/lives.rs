//! When each tensor of a step is made, and until when each pass needs it.

use crate::ir::{Node, Operation, Program, Value};

/// What is known of a tensor, which is a value together with its views.
#[derive(Clone, Copy, Default)]
pub(super) struct Life {
    /// The position of the last node outside the backward pass that uses it. A result's is past the end.
    pub last_forward_use: usize,
    pub first_backward_use: Option<usize>,
}

pub(super) struct Lives<'a> {
    pub program: &'a Program,
    pub nodes: &'a [Node],
    roots: Vec<Value>,
    /// For each value of the outermost block, the position of its node.
    makers: Vec<usize>,
    lives: Vec<Life>,
}

impl<'a> Lives<'a> {
    pub fn new(program: &'a Program) -> Self {
        let nodes = &program.main().nodes;
        let roots = program.roots();
        let mut makers = vec![0; roots.len()];
        let mut lives = vec![Life::default(); roots.len()];
        for (at, node) in nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| makers[output.index()] = at);
            if node.is_view() {
                continue;
            }
            for input in &node.inputs {
                let life = &mut lives[roots[input.index()].index()];
                if node.is_backward() {
                    life.first_backward_use.get_or_insert(at);
                } else {
                    life.last_forward_use = at;
                }
            }
        }
        for result in &program.main().results {
            lives[roots[result.index()].index()].last_forward_use = nodes.len();
        }
        Self { program, nodes, roots, makers, lives }
    }

    pub fn root(&self, value: Value) -> Value {
        self.roots[value.index()]
    }

    pub fn maker(&self, value: Value) -> usize {
        self.makers[value.index()]
    }

    pub fn of(&self, value: Value) -> Life {
        self.lives[self.root(value).index()]
    }

    /// Whether a value takes no memory of the step's own.
    pub fn is_given(&self, value: Value) -> bool {
        let maker = &self.nodes[self.maker(self.root(value))];
        matches!(maker.operation, Operation::Load(_) | Operation::Constant(_) | Operation::Input(_))
    }

    /// The tensors that a node of the forward pass computes, and so could compute again.
    pub fn computed(&self, at: usize) -> &'a [Value] {
        let node = &self.nodes[at];
        let computes = matches!(node.operation, Operation::Compute(_)) && !node.is_view();
        if computes && !node.is_backward() { &node.outputs } else { &[] }
    }

    /// The bytes of those of them that the backward pass reads.
    pub fn activation_bytes(&self, at: usize) -> usize {
        let kept = self.computed(at).iter().filter(|&&value| self.of(value).first_backward_use.is_some());
        kept.map(|&value| self.program.bytes(value)).sum()
    }
}
