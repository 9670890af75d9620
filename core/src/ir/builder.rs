//! Builds programs node by node. Each node is type-checked as it is added, and a refused one changes nothing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use super::undecided::Undecided;
use super::verify::{describe, infer};
use super::{
    Axes, Block, Dim, Direction, Form, Input, Node, Operation, Origin, Part, Position, Program, Purpose, Shape, Size,
    StoredAs, Type, Value, Variable, VariableId,
};
use crate::ops::Op;
use crate::{Array, DType, Result, ensure, error};

/// A program under construction. Each op family adds its own methods.
#[derive(Clone, Default)]
pub struct Builder {
    types: Vec<Type>,
    /// For each value, the position of its node in its block.
    positions: Vec<usize>,
    inputs: Vec<Input>,
    variables: Vec<Variable>,
    variable_ids: HashMap<String, VariableId>,
    pub(super) block: Block,
    pub(super) enclosing: Vec<Block>,
    /// Blocks are numbered from 1 as they are opened. These are the last number, those of the open ones, and that of
    /// each value's block, which is 0 for the outermost.
    pub(super) blocks: u32,
    pub(super) path: Vec<u32>,
    homes: Vec<u32>,
    pub(super) undecided: HashMap<Value, Undecided>,
    /// Whether the last `cond` was refused because its branches give different types.
    pub(crate) disagreed: bool,
    /// In a pass: the named axes. Each size is then a number or symbolic, and composite ops are lowered at once.
    axes: Option<Arc<Axes>>,
    /// The origin that new nodes get.
    pub origin: Origin,
    /// The place that they get.
    pub place: Option<usize>,
    /// The pass that they belong to.
    pub direction: Direction,
    /// Which copy of the program it is, for lowerings.
    pub position: Position,
}

impl Builder {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty program all of whose axes will be fixed. Composite ops are lowered as they are added.
    pub fn fixed() -> Self {
        Self::lowering(Arc::default())
    }

    /// An empty program with these named axes. Composite ops are lowered as they are added.
    pub fn lowering(axes: Arc<Axes>) -> Self {
        Self { axes: Some(axes), ..Self::default() }
    }

    /// An empty program for a pass to fill, with the inputs, the variables and the axes of `program`.
    pub fn like(program: &Program) -> Self {
        Self {
            inputs: program.inputs.clone(),
            variables: program.variables.clone(),
            position: program.position,
            axes: program.axes.clone(),
            ..Self::default()
        }
    }

    /// The same, with other axes, and with these types for the inputs that have one.
    pub fn with_inputs(mut self, types: &[Option<Type>], axes: Arc<Axes>) -> Self {
        for (input, ty) in self.inputs.iter_mut().zip(types) {
            if let Some(ty) = ty {
                input.ty = ty.clone();
            }
        }
        Self { axes: Some(axes), ..self }
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> &Type {
        &self.types[value.index()]
    }

    /// The element type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> Shape {
        self.ty(value).shape.clone()
    }

    /// The number of axes of a value.
    pub fn rank(&self, value: Value) -> usize {
        self.ty(value).rank()
    }

    /// The sizes of a value as numbers. It pins the free axes among them, so prefer [`Self::shape`].
    pub fn sizes(&self, value: Value) -> Vec<usize> {
        self.ty(value).shape.iter().map(|&dim| self.pin(dim)).collect()
    }

    /// The size of an axis as a number. It pins the free axes in it.
    pub fn pin(&self, dim: Dim) -> usize {
        match dim {
            Dim::Symbolic(polynomial) => self.axes().pin(Size::Symbolic(polynomial)).max(0) as usize,
            fixed => fixed.size(),
        }
    }

    /// The named axes. For lowerings, gradient rules and passes.
    pub fn axes(&self) -> &Axes {
        self.axes.as_ref().expect("only a program that is being lowered has them")
    }

    /// The node of the open block that defines `value`.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        self.block.nodes.get(self.positions[value.index()]).filter(|node| node.outputs.contains(&value))
    }

    /// The op and first input of the node of the open block that defines `value`, if that op is a `T`.
    pub fn made_by<T: Op + Clone>(&self, value: Value) -> Option<(T, Value)> {
        let node = self.producer(value)?;
        Some((node.op::<T>()?.clone(), node.inputs[0]))
    }

    /// The inputs of the node of the open block that defines `value`, if its op is this one.
    pub fn operands<T: Op + PartialEq, const N: usize>(&self, value: Value, op: T) -> Option<[Value; N]> {
        self.producer(value).filter(|node| node.op() == Some(&op))?.inputs[..].try_into().ok()
    }

    /// The node that defines `value`, in the open block or one around it.
    pub fn definition(&self, value: Value) -> Option<&Node> {
        let mut nodes = self
            .enclosing
            .iter()
            .chain([&self.block])
            .filter_map(|block| block.nodes.get(self.positions[value.index()]));
        nodes.find(|node| node.outputs.contains(&value))
    }

    /// The array of a constant.
    pub fn as_constant(&self, value: Value) -> Option<&Array> {
        if let Operation::Constant(array) = &self.producer(value)?.operation { Some(array) } else { None }
    }

    /// The values of the open block that `values` are computed from, themselves included.
    pub fn ancestors(&self, values: &[Value]) -> HashSet<Value> {
        self.block.ancestors(values.iter().copied())
    }

    pub(super) fn is_lowering(&self) -> bool {
        self.axes.is_some()
    }

    /// The nodes of the open block.
    pub(crate) fn nodes(&self) -> &[Node] {
        &self.block.nodes
    }

    /// An axis as this program has it: a name becomes a symbol or a number, and so does each symbol. For lowerings.
    pub fn resolve(&self, dim: Dim) -> Result<Dim> {
        let size = match dim {
            Dim::Fixed(_) | Dim::Unknown => return Ok(dim),
            Dim::Named(name) => self.axes().size_of(name),
            Dim::Symbolic(polynomial) => Some(self.axes().resolve(Size::Symbolic(polynomial))),
        };
        let size = size.ok_or_else(|| error!(Invalid, "nothing that is fed has an axis {:?}", dim.to_string()))?;
        size.dim().ok_or_else(|| error!(Invalid, "an axis of {dim} would have size {size}"))
    }

    /// The same, for each axis of a shape.
    pub fn resolve_shape(&self, shape: &[Dim]) -> Result<Shape> {
        shape.iter().map(|&dim| self.resolve(dim)).collect()
    }

    /// Declares a tensor that is fed by name.
    pub fn feed(&mut self, name: &str, ty: Type) -> Result<Value> {
        self.input(Input { name: name.to_owned(), ty, reader: None })
    }

    /// Declares a field of the batches of a reader. Each run takes one batch, before it does anything else.
    pub fn read(&mut self, reader: &str, field: &str, ty: Type) -> Result<Value> {
        self.input(Input { name: field.to_owned(), ty, reader: Some(reader.to_owned()) })
    }

    fn input(&mut self, input: Input) -> Result<Value> {
        let Input { name, reader, ty } = &input;
        ty.check_size()?;
        let taken = self.inputs.iter().any(|other| other.name == *name && other.reader == *reader)
            || (reader.is_none() && self.variable_ids.contains_key(name));
        ensure!(!taken, Invalid, "the name {name:?} is in use; give each input and variable its own");
        ensure!(self.enclosing.is_empty(), Invalid, "declare the input {name:?} outside of cond and while");
        self.inputs.push(input);
        Ok(self.add(Operation::Input(self.inputs.len() - 1), &[], Vec::new())?[0])
    }

    /// Declares a persistent variable, or finds the one of this name.
    pub fn variable(&mut self, name: &str, dtype: DType, sizes: &[usize]) -> Result<VariableId> {
        let ty = Type::fixed(dtype, sizes);
        ty.check_size()?;
        if let Some(&id) = self.variable_ids.get(name) {
            let first = &self.variables[id.0].ty;
            ensure!(*first == ty, Invalid, "the variable {name:?} is declared as {first} and as {ty}; rename one");
            return Ok(id);
        }
        let fed = self.inputs.iter().any(|input| input.name == name && input.reader.is_none());
        ensure!(!fed, Invalid, "the name {name:?} is in use; give each input and variable its own");
        let id = VariableId(self.variables.len());
        self.variables.push(Variable {
            name: name.to_owned(),
            ty,
            purpose: Purpose::Other,
            split: None,
            part: None,
            elsewhere: false,
            frozen: None,
            form: None,
        });
        self.variable_ids.insert(name.to_owned(), id);
        Ok(id)
    }

    /// Says what a variable is for.
    pub fn set_purpose(&mut self, variable: VariableId, purpose: Purpose) {
        self.variables[variable.0].purpose = purpose;
    }

    /// Says along which axis the places of a product are to split a variable.
    pub fn set_split(&mut self, variable: VariableId, axis: usize) {
        self.variables[variable.0].split = Some(axis);
    }

    /// Makes a variable, before its first use, only a part of itself.
    pub fn keep_part(&mut self, variable: VariableId, part: Part) {
        let variable = &mut self.variables[variable.0];
        variable.ty = part.ty.clone();
        variable.part = Some(part);
    }

    /// Makes it a vector of only these of the elements that it has so far.
    pub fn keep_slice(&mut self, variable: VariableId, elements: std::ops::Range<usize>) {
        let Variable { ty, part, .. } = &self.variables[variable.0];
        let part = part.clone().unwrap_or_else(|| Part::all(ty));
        self.keep_part(variable, part.slice(elements));
    }

    /// Promises that no program writes a variable, and says how its file has it.
    pub fn freeze(&mut self, variable: VariableId, stored_as: StoredAs) {
        self.variables[variable.0].frozen = Some(stored_as);
    }

    /// Has just those variables frozen that are so in `other`, so that programs on one scope share their forms.
    pub fn freeze_like(&mut self, other: &Self) {
        for variable in &mut self.variables {
            variable.frozen = other.variable_ids.get(&variable.name).and_then(|id| other.variables[id.0].frozen);
        }
    }

    /// Makes the loads of a frozen variable give what `op` makes of it. It comes before the first of them.
    pub fn read_as(&mut self, variable: VariableId, op: impl Op) -> Result<()> {
        let Variable { ty, form, .. } = &mut self.variables[variable.0];
        *ty = op.infer(&[ty])?.remove(0);
        *form = Some(Form { name: format!("{op:?}"), op: Arc::new(op) });
        Ok(())
    }

    /// Notes the variables that other places hold, by their names.
    pub fn disown(&mut self, is_elsewhere: impl Fn(&str) -> bool) {
        for variable in &mut self.variables {
            variable.elsewhere = is_elsewhere(&variable.name);
        }
    }

    /// Gives new nodes the origin, the place and the direction of `node`.
    pub fn inherit(&mut self, node: &Node) {
        self.origin = node.origin.clone();
        self.place = node.place;
        self.direction = node.direction;
    }

    /// Makes the open block's nodes from `first` on part of the gradient of a node on `place`.
    pub(crate) fn mark_backward(&mut self, first: usize, place: Option<usize>) {
        for node in &mut self.block.nodes[first..] {
            node.place = place;
            node.direction = Direction::Backward;
        }
    }

    /// The value that a variable has at this point.
    pub fn load(&mut self, variable: VariableId) -> Result<Value> {
        Ok(self.add(Operation::Load(variable), &[], Vec::new())?[0])
    }

    /// Writes a variable.
    pub fn store(&mut self, variable: VariableId, value: Value) -> Result<()> {
        self.add(Operation::Store(variable), &[value], Vec::new()).map(drop)
    }

    /// A fixed array.
    pub fn constant(&mut self, array: Array) -> Value {
        let ty = array.ty();
        self.push(Operation::Constant(array), &[], Vec::new(), vec![ty])[0]
    }

    /// A fixed number.
    pub fn scalar(&mut self, dtype: DType, number: f64) -> Value {
        self.constant(Array::from_f64s(dtype, &[], &[number]).expect("one element fits"))
    }

    /// The gradients of the scalar `loss` with respect to each of `sources`; zeros where it does not depend on one.
    pub fn gradients(&mut self, loss: Value, sources: &[Value]) -> Result<Vec<Value>> {
        Ok(self.add(Operation::Gradients, &[&[loss], sources].concat(), Vec::new())?.into_vec())
    }

    /// Applies an op that has one output.
    pub fn apply(&mut self, op: impl Op, inputs: &[Value]) -> Result<Value> {
        Ok(self.apply_all(op, inputs)?[0])
    }

    /// Applies an op.
    pub fn apply_all(&mut self, op: impl Op, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(self.add(Operation::Compute(Arc::new(op)), inputs, Vec::new())?.into_vec())
    }

    /// Adds a node of any kind.
    pub fn add(
        &mut self,
        mut operation: Operation,
        inputs: &[Value],
        blocks: Vec<Block>,
    ) -> Result<SmallVec<[Value; 4]>> {
        if let Operation::Compute(op) = &mut operation
            && self.is_lowering()
            && let Some(resolved) = op.resolve(self, inputs)?
        {
            *op = resolved;
        }
        self.check_unpinned()?;
        let (types, undecided) = self.check(&operation, inputs, &blocks).map_err(|error| {
            let operands: Vec<&Type> = inputs.iter().map(|&input| self.ty(input)).collect();
            error.context(format!("cannot apply {}", describe(operation.name(), &operands, &self.origin)))
        })?;
        if self.is_lowering() {
            if let Operation::Compute(op) = &operation
                && let Some(outputs) = op.lower(self, inputs)?
            {
                return Ok(outputs.into());
            }
            if types.iter().any(|ty| ty.shape.contains(&Dim::Unknown)) {
                // The shape rule needs numbers.
                for &input in inputs.iter() {
                    self.sizes(input);
                }
                self.check_unpinned()?;
            }
        }
        let outputs = self.push(operation, inputs, blocks, types);
        self.undecided.extend(outputs.iter().zip(undecided).filter_map(|(&output, what)| Some((output, what?))));
        Ok(outputs)
    }

    fn push(
        &mut self,
        operation: Operation,
        inputs: &[Value],
        blocks: Vec<Block>,
        types: Vec<Type>,
    ) -> SmallVec<[Value; 4]> {
        let outputs: SmallVec<[Value; 4]> = types.into_iter().map(|ty| self.define(ty)).collect();
        self.block.nodes.push(Node {
            operation,
            inputs: inputs.into(),
            outputs: outputs.clone(),
            blocks,
            origin: self.origin.clone(),
            place: self.place,
            direction: self.direction,
        });
        outputs
    }

    /// Ends an attempt in which a free axis has been pinned. The compiler then tries again with it fixed.
    pub fn check_unpinned(&self) -> Result<()> {
        let Some(axes) = self.axes.as_ref().filter(|axes| axes.has_pinned()) else { return Ok(()) };
        let names = Vec::from_iter(axes.pinned()).join(" and ");
        Err(error!(Invalid, "it needs a fixed size for the axis {names}"))
    }

    fn check(
        &mut self,
        operation: &Operation,
        inputs: &[Value],
        blocks: &[Block],
    ) -> Result<(Vec<Type>, Vec<Option<Undecided>>)> {
        let visible =
            inputs.iter().map(|input| self.homes[input.index()]).all(|home| home == 0 || self.path.contains(&home));
        ensure!(
            visible,
            Invalid,
            "an input was made in a cond, while or go block that has ended; make it a result of that block"
        );
        let types = infer(operation, inputs, blocks, &self.types, &self.inputs, &self.variables)?;
        let undecided = self.undecided_outputs(operation, inputs, blocks, types.len())?;
        Ok((types, undecided))
    }

    pub(super) fn define(&mut self, ty: Type) -> Value {
        self.homes.push(self.path.last().copied().unwrap_or(0));
        self.types.push(ty);
        self.positions.push(self.block.nodes.len());
        Value(self.types.len() as u32 - 1)
    }

    /// Ends the program. Runs choose what to fetch; `results` are for passes and printing.
    pub fn finish(self, results: &[Value]) -> Result<Program> {
        ensure!(!self.is_nested(), Invalid, "a program cannot be finished inside cond, while or go");
        self.check_unpinned()?;
        let program = Program {
            id: Program::next_id(),
            is_probed: false,
            types: self.types,
            position: self.position,
            axes: self.axes,
            inputs: self.inputs,
            variables: self.variables,
            main: Block { results: results.to_vec(), ..self.block },
        };
        // Each node has been checked as it was added, so for a pass this only finds mistakes of our own.
        if program.axes.is_none() || cfg!(debug_assertions) {
            program.verify()?;
        }
        Ok(program)
    }
}
