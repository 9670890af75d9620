//! The data structures of a finished program.

use std::collections::HashSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::{Axes, Communication, Dim, Part, Position, Type};
use crate::Array;
use crate::ops::Op;

/// A tensor in a program, numbered across all its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// Its number, counted from 0 within its program.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A variable of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VariableId(pub(crate) usize);

/// A tensor that persists in a scope from run to run. Its axes are fixed.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its name in the scope.
    pub name: String,
    /// Its type.
    pub ty: Type,
    /// What it is for.
    pub purpose: Purpose,
    /// The axis along which the places of a product are to split it, if the user has said so.
    pub split: Option<usize>,
    /// What it is a part of, if places share it out.
    pub part: Option<Part>,
    /// Whether another place holds it, so that this one must not keep a copy.
    pub elsewhere: bool,
    /// If it never changes, and can be made again from where it came from: how its elements are stored there.
    pub frozen: Option<StoredAs>,
    /// What a device makes of it once, and reads in its stead. The type is then that of the form.
    pub form: Option<Form>,
}

/// What a variable is for. Weights and state are the same on all replicas, which may therefore share them out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A model's weight, frozen or not.
    Weight,
    /// What an optimizer keeps for one.
    State,
    /// Anything else.
    Other,
}

/// The element type of a frozen weight in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredAs {
    /// The one that it is computed in.
    Computed,
    /// `bf16`, whatever it is computed in.
    Bf16,
    /// `f16`, which is computed in `f32`.
    F16,
}

/// A function of a frozen variable.
#[derive(Clone, Debug)]
pub struct Form {
    /// Tells it from the variable's other forms.
    pub name: String,
    /// What makes it.
    pub op: Arc<dyn Op>,
}

/// A tensor that comes from outside on each run.
#[derive(Clone, Debug)]
pub struct Input {
    /// The name that it is fed by, or the name of the reader's field.
    pub name: String,
    /// Its type.
    pub ty: Type,
    /// The reader whose batches hold it, unless it is fed.
    pub reader: Option<String>,
}

/// Where a node came from, for errors and traces.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// A layer, or a node of an imported file.
    pub name: Option<Arc<str>>,
    /// A line of the user's source.
    pub line: Option<&'static Location<'static>>,
}

impl Origin {
    /// What a trace calls it: its name, or else its line.
    pub fn label(&self) -> String {
        let line = || self.line.map(|line| format!("{}:{}", line.file(), line.line()));
        self.name.as_deref().map(str::to_owned).or_else(line).unwrap_or_default()
    }
}

/// Shown as a suffix: empty, or starting with a space.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(f, " in {name}")?;
        }
        self.line.map_or(Ok(()), |line| write!(f, " at {}:{}", line.file(), line.line()))
    }
}

/// The pass of a step that a node belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Direction {
    /// The model, its loss, and the optimizer.
    #[default]
    Forward,
    /// The gradients.
    Backward,
}

/// What a node does.
#[derive(Clone, Debug)]
pub enum Operation {
    /// A pure function of its inputs.
    Compute(Arc<dyn Op>),
    /// A fixed array.
    Constant(Array),
    /// The input of this index.
    Input(usize),
    /// The present value of a variable. Later stores do not change it.
    Load(VariableId),
    /// Makes its input the value of a variable.
    Store(VariableId),
    /// Runs its first block if its first input is true, and else its second, on its other inputs.
    Cond,
    /// Runs its second block while its first gives true. Both take all inputs; the second replaces the leading ones.
    While,
    /// Loops as `While` does, and then runs its third block on the state before each trip, from the last to the first.
    /// That block replaces the trailing inputs. It gives the first state, and then those.
    Rewind,
    /// Starts its block on copies of its inputs, and goes on at once.
    Go,
    /// Makes, closes or uses channels.
    Communicate(Arc<Communication>),
    /// This place's part in an op that a communicator runs. Collectives start in their order, and are never pruned.
    Collective(Arc<dyn Op>),
    /// The gradients of its first input with respect to each of the others. The autodiff pass replaces it.
    Gradients,
}

impl Operation {
    /// The name in printed programs, errors and traces.
    pub fn name(&self) -> &str {
        match self {
            Self::Compute(op) | Self::Collective(op) => op.name(),
            Self::Constant(_) => "constant",
            Self::Input(_) => "input",
            Self::Load(_) => "load",
            Self::Store(_) => "store",
            Self::Cond => "cond",
            Self::While => "while",
            Self::Rewind => "rewind",
            Self::Go => "go",
            Self::Communicate(what) => what.name(),
            Self::Gradients => "gradients",
        }
    }
}

/// How a node touches state. Nodes are ordered by their data and by these, and by nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Reads a variable.
    Read(VariableId),
    /// Writes a variable.
    Write(VariableId),
}

impl Effect {
    /// The variable that it touches.
    pub fn variable(self) -> VariableId {
        let (Self::Read(id) | Self::Write(id)) = self;
        id
    }
}

/// One use of an operation.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it does.
    pub operation: Operation,
    /// The values that it uses.
    pub inputs: SmallVec<[Value; 4]>,
    /// The values that it defines.
    pub outputs: SmallVec<[Value; 4]>,
    /// The blocks that it owns.
    pub blocks: Vec<Block>,
    /// Where it came from.
    pub origin: Origin,
    /// The place that it runs on, numbered among those of a replica.
    pub place: Option<usize>,
    /// The pass that it belongs to.
    pub direction: Direction,
}

impl Node {
    /// Its op, if that is a `T`.
    pub fn op<T: Op>(&self) -> Option<&T> {
        if let Operation::Compute(op) = &self.operation { op.downcast() } else { None }
    }

    /// Whether it is part of a gradient.
    pub fn is_backward(&self) -> bool {
        self.direction == Direction::Backward
    }

    /// Whether its output is its first input's memory.
    pub fn is_view(&self) -> bool {
        matches!(&self.operation, Operation::Compute(op) if op.is_view())
    }

    /// Whether it or one of its blocks starts a block or uses a channel. Such nodes keep their order, and are never
    /// pruned.
    pub fn communicates(&self) -> bool {
        self.contains(&|node| matches!(node.operation, Operation::Go | Operation::Communicate(_)))
    }

    /// Whether it or a node in its blocks is such.
    pub fn contains(&self, such: &impl Fn(&Self) -> bool) -> bool {
        such(self) || self.blocks.iter().flat_map(|block| &block.nodes).any(|node| node.contains(such))
    }

    /// Whether it is a collective, or has one in its blocks.
    pub fn has_collective(&self) -> bool {
        self.contains(&|node| matches!(node.operation, Operation::Collective(_)))
    }

    /// Its effects and those of its blocks.
    pub fn effects(&self) -> Vec<Effect> {
        match self.operation {
            Operation::Load(variable) => vec![Effect::Read(variable)],
            Operation::Store(variable) => vec![Effect::Write(variable)],
            _ => self.blocks.iter().flat_map(|block| &block.nodes).flat_map(Self::effects).collect(),
        }
    }
}

/// Nodes in an order in which they can run.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// The values that its owner passes in.
    pub arguments: Vec<Value>,
    /// Its nodes.
    pub nodes: Vec<Node>,
    /// The values that it gives back.
    pub results: Vec<Value>,
}

impl Block {
    /// Whether one of its nodes does.
    pub fn communicates(&self) -> bool {
        self.nodes.iter().any(Node::communicates)
    }

    /// The values that `values` are computed from, themselves included.
    pub fn ancestors(&self, values: impl IntoIterator<Item = Value>) -> HashSet<Value> {
        let mut found = HashSet::from_iter(values);
        for node in self.nodes.iter().rev() {
            if node.outputs.iter().any(|output| found.contains(output)) {
                found.extend(&node.inputs);
            }
        }
        found
    }
}

/// A finished, immutable program.
#[derive(Clone, Debug)]
pub struct Program {
    /// Tells programs apart in a cache of plans.
    pub(crate) id: u64,
    pub(crate) types: Vec<Type>,
    pub(crate) position: Position,
    /// What it has been lowered for, unless it is as it was recorded.
    pub(crate) axes: Option<Arc<Axes>>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) variables: Vec<Variable>,
    pub(crate) main: Block,
    /// Whether its runs are to show where a NaN comes from.
    pub(crate) is_probed: bool,
}

impl Program {
    /// What tells it from all other programs of this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The outermost block.
    pub fn main(&self) -> &Block {
        &self.main
    }

    /// What it is fed and what it reads.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// Which copy of a program it is.
    pub fn position(&self) -> Position {
        self.position
    }

    /// One of its variables.
    pub fn variable(&self, id: VariableId) -> &Variable {
        &self.variables[id.0]
    }

    /// All of them.
    pub fn variables(&self) -> impl Iterator<Item = (VariableId, &Variable)> {
        self.variables.iter().enumerate().map(|(index, variable)| (VariableId(index), variable))
    }

    /// Sets the place of each node of the outermost block.
    pub fn place(&mut self, places: &[Option<usize>]) {
        self.main.nodes.iter_mut().zip(places).for_each(|(node, &place)| node.place = place);
    }

    /// The nanoseconds that so much arithmetic and traffic take on one core.
    pub fn estimate(flops: f64, bytes: f64) -> f64 {
        flops / 64.0 + bytes / 32.0
    }

    /// The nanoseconds that a node takes on one core, within a small factor. A block counts once.
    pub fn cost(&self, node: &Node) -> u64 {
        const OVERHEAD: u64 = 30;
        if node.is_view() {
            return 0;
        }
        let bytes = node.inputs.iter().chain(&node.outputs).map(|&value| self.bytes(value) as f64).sum();
        let cost_of_block = |block: &Block| block.nodes.iter().map(|inner| self.cost(inner)).sum();
        let dearest_block = node.blocks.iter().map(cost_of_block).max();
        OVERHEAD + dearest_block.unwrap_or_else(|| Self::estimate(self.flops(node) as f64, bytes) as u64)
    }

    /// The arithmetic of a node that computes. Free axes count as in the example.
    pub fn flops(&self, node: &Node) -> u64 {
        let Operation::Compute(op) = &node.operation else { return 0 };
        let example = |&value: &Value| {
            let Type { dtype, shape } = self.ty(value);
            Type { dtype: *dtype, shape: shape.iter().map(|&dim| Dim::Fixed(self.example(dim))).collect() }
        };
        let inputs: SmallVec<[Type; 4]> = node.inputs.iter().map(example).collect();
        let outputs: SmallVec<[Type; 4]> = node.outputs.iter().map(example).collect();
        op.flops(&Vec::from_iter(&inputs), &Vec::from_iter(&outputs))
    }

    /// The bytes of a value of a lowered program. Free axes count as in the example.
    pub fn bytes(&self, value: Value) -> usize {
        let Type { dtype, shape } = self.ty(value);
        shape.iter().fold(dtype.size(), |bytes, &dim| bytes.saturating_mul(self.example(dim)))
    }

    fn example(&self, dim: Dim) -> usize {
        self.axes.as_ref().map_or_else(|| dim.size(), |axes| axes.example_dim(dim))
    }

    /// Whether some node, in any block, is such.
    pub fn contains(&self, such: impl Fn(&Node) -> bool) -> bool {
        self.main.nodes.iter().any(|node| node.contains(&such))
    }

    /// For each value that a node of the main block makes, the position of that node.
    pub fn makers(&self) -> Vec<usize> {
        let mut makers = vec![0; self.types.len()];
        for (at, node) in self.main.nodes.iter().enumerate() {
            for output in &node.outputs {
                makers[output.index()] = at;
            }
        }
        makers
    }

    /// For each value, how many inputs of nodes and results of blocks it is.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.types.len()];
        let mut blocks = vec![&self.main];
        while let Some(block) = blocks.pop() {
            block
                .nodes
                .iter()
                .flat_map(|node| &node.inputs)
                .chain(&block.results)
                .for_each(|value| uses[value.index()] += 1);
            blocks.extend(block.nodes.iter().flat_map(|node| &node.blocks));
        }
        uses
    }

    /// For each value of the outermost block, the one that it is a view of, or else itself.
    pub(crate) fn roots(&self) -> Vec<Value> {
        let mut roots = Vec::from_iter((0..self.types.len() as u32).map(Value));
        for view in self.main.nodes.iter().filter(|node| node.is_view()) {
            roots[view.outputs[0].index()] = roots[view.inputs[0].index()];
        }
        roots
    }

    /// The same program with other results.
    pub fn fetching(&self, results: &[Value]) -> crate::Result<Self> {
        let mut program = self.clone();
        program.main.results = results.to_vec();
        program.verify().map(|()| program)
    }

    /// The same program, after whose runs [`Compiler::culprit`](crate::compiler::Compiler::culprit) can be asked.
    pub fn probed(&self) -> Self {
        Self { id: Self::next_id(), is_probed: true, ..self.clone() }
    }

    pub(super) fn next_id() -> u64 {
        static PROGRAMS: AtomicU64 = AtomicU64::new(0);
        PROGRAMS.fetch_add(1, Ordering::Relaxed)
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> &Type {
        &self.types[value.index()]
    }

    /// How many values it has, in all its blocks.
    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    /// Whether a value of its builder was made before it was finished.
    pub fn defines(&self, value: Value) -> bool {
        value.index() < self.types.len()
    }

    /// The type of each value.
    pub fn types_of(&self, values: &[Value]) -> Vec<&Type> {
        values.iter().map(|&value| self.ty(value)).collect()
    }
}
