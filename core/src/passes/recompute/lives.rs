//! When each tensor of a step is made, and until when each pass needs it.

use rustc_hash::FxHashMap;

use crate::ir::{Node, Operation, Program, Value, VariableId};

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
    /// For a gathered weight that only the forward pass uses, the same weight as the backward pass gathers it again.
    pub twins: FxHashMap<Value, Value>,
}

pub(super) fn gathers_weights(node: &Node) -> bool {
    matches!(&node.operation, Operation::Collective(op) if op.gathers_weights())
}

impl<'a> Lives<'a> {
    pub fn new(program: &'a Program) -> Self {
        let nodes = &program.main().nodes;
        let roots = program.roots();
        let makers = program.makers();
        let mut lives = vec![Life::default(); roots.len()];
        for (at, node) in nodes.iter().enumerate() {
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
        let mut lives = Self { program, nodes, roots, makers, lives, twins: FxHashMap::default() };
        lives.find_twins();
        lives
    }

    fn find_twins(&mut self) {
        let mut latest = FxHashMap::<VariableId, Value>::default();
        for node in self.nodes.iter().filter(|node| gathers_weights(node)) {
            for (&slice, &whole) in node.inputs.iter().zip(&node.outputs) {
                let earlier = self.variable_behind(slice).and_then(|id| latest.insert(id, whole));
                let is_forward = |earlier: &Value| !self.nodes[self.maker(*earlier)].is_backward();
                if let Some(earlier) = earlier.filter(is_forward)
                    && node.is_backward()
                    && self.of(earlier).first_backward_use.is_none()
                {
                    self.twins.insert(earlier, whole);
                }
            }
        }
    }

    /// A frozen slice may be widened after it is loaded.
    fn variable_behind(&self, value: Value) -> Option<VariableId> {
        let node = &self.nodes[self.maker(value)];
        match node.operation {
            Operation::Load(id) => Some(id),
            _ => self.variable_behind(*node.inputs.first()?),
        }
    }

    /// Whether a value is a gathered weight that the backward pass does not have.
    fn is_gone(&self, value: Value) -> bool {
        let root = self.root(value);
        let is_gathered = gathers_weights(&self.nodes[self.maker(root)]);
        is_gathered && !self.twins.contains_key(&root) && self.of(root).first_backward_use.is_none()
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
            || gathers_weights(maker)
    }

    /// The tensors that a node of the forward pass computes, and so could compute again.
    pub fn computed(&self, at: usize) -> &'a [Value] {
        let node = &self.nodes[at];
        let computes = matches!(node.operation, Operation::Compute(_)) && !node.is_view();
        let can_repeat = computes && !node.is_backward() && !node.inputs.iter().any(|&input| self.is_gone(input));
        if can_repeat { &node.outputs } else { &[] }
    }

    /// The bytes of those of them that the backward pass reads.
    pub fn activation_bytes(&self, at: usize) -> usize {
        let kept = self.computed(at).iter().filter(|&&value| self.of(value).first_backward_use.is_some());
        kept.map(|&value| self.program.bytes(value)).sum()
    }
}
