//! Splits the large products of a forward pass among the members of the mesh, together with what lies between them.
//!
//! `search` chooses an index for each node that is split. Here each node gets its inputs in the sharding that this calls
//! for, through a [`Reshard`] where they are in another. So any choice gives the right result, and autodiff finds the
//! exchanges of the backward pass. `exchanges` turns all into collectives at the very end.

mod exchanges;
mod region;
mod search;

use std::collections::HashMap;

pub(super) use exchanges::exchange;
use polyreme_core::ir::{Builder, Dim, Node, Operation, Part, Program, Rewriter, Type, Value, VariableId};
use polyreme_core::ops::{
    Along, Band, Binary, Cast, Concat, Conv, MatMul, OnBand, Op, Reduce, Reduction, Reshape, Reshard, Select, Sharding,
};
use polyreme_core::passes::prune;
use polyreme_core::{DType, Result};
use search::Choice;

use super::Dataflow;
use crate::collective::Group;

/// How a tensor is split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Cut {
    along: Along,
    /// The pieces that the members get whole, such as heads.
    units: usize,
}

/// For each variable's name: how it is split, if it is.
pub(super) type Splits = HashMap<String, Option<Cut>>;

/// How a member has a value.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
enum Form {
    #[default]
    Whole,
    /// Whole, for work that is split.
    Spread,
    Split(Cut),
    /// As a term of a sum.
    Partial,
}

struct Splitter<'a> {
    flow: &'a Dataflow<'a>,
    members: &'a Group,
    splits: &'a Splits,
    /// The form of each old value's image.
    forms: HashMap<Value, Form>,
    /// The other forms that have been made of it.
    resharded: HashMap<(Value, Form), Value>,
    /// The place of each old value that has one.
    places: HashMap<Value, usize>,
    /// Whether no gradient is taken of the nodes from here on.
    is_past_gradients: bool,
}

pub(super) fn split(program: Program, splits: &mut Splits, members: &Group) -> Result<Program> {
    let program = with_biases_apart(&program)?;
    let flow = Dataflow::new(&program);
    let choices = search::choose(&flow, splits, members.places.len());
    let last_gradients = flow.nodes.iter().rposition(|node| matches!(node.operation, Operation::Gradients));
    let mut splitter = Splitter {
        flow: &flow,
        members,
        splits,
        forms: HashMap::new(),
        resharded: HashMap::new(),
        places: HashMap::new(),
        is_past_gradients: false,
    };

    let split = program.rebuild(|rewriter| {
        splitter.keep_parts(rewriter.b);
        for (at, node) in flow.nodes.iter().enumerate() {
            splitter.is_past_gradients = last_gradients.is_some_and(|last| at > last);
            rewriter.b.inherit(node);
            splitter.node(rewriter, node, choices.get(&at))?;
            if let Some(place) = rewriter.b.place {
                splitter.places.extend(node.outputs.iter().map(|&output| (output, place)));
            }
        }
        rewriter.b.place = None;
        program.main().results.iter().map(|&result| splitter.get(rewriter, result, Form::Whole)).collect()
    });
    split.map(prune)
}

/// A product that is split along its inner axis must add its bias only once, after the sum.
fn with_biases_apart(program: &Program) -> Result<Program> {
    program.rewrite(|b, node, inputs| {
        let is_product = node.op::<MatMul>().is_some() || node.op::<Conv>().is_some();
        let (true, &[left, right, bias]) = (is_product, inputs) else { return Ok(None) };
        let product = b.add(node.operation.clone(), &[left, right], Vec::new())?[0];
        b.apply_all(Binary::Add, &[product, bias]).map(Some)
    })
}

/// Whether the sum of its results on terms is its result on their sums.
fn is_additive(node: &Node) -> bool {
    node.op() == Some(&Binary::Add)
        || node.op::<Cast>().is_some_and(|cast| cast.to.is_float())
        || node.op::<Reduce>().is_some_and(|op| op.reduction == Reduction::Sum)
        || node.op::<Concat>().is_some()
        || node.op::<Reshape>().is_some()
}

/// The size of each of an axis's runs.
fn run_of(ty: &Type, along: Along) -> usize {
    ty.shape[along.axis].over(along.outer).and_then(Dim::fixed).expect("the search takes only such indices")
}

impl Splitter<'_> {
    fn band(&self, units: usize) -> Band {
        Band { member: self.members.own, members: self.members.places.len(), units }
    }

    fn form(&self, old: Value) -> Form {
        self.forms.get(&old).copied().unwrap_or_default()
    }

    fn form_of_variable(&self, id: VariableId) -> Form {
        self.splits[&self.flow.program.variable(id).name].map_or(Form::Whole, Form::Split)
    }

    fn local_type(&self, old: Value, form: Form) -> Type {
        let ty = self.flow.program.ty(old);
        let Form::Split(Cut { along, units }) = form else { return ty.clone() };
        let own = self.band(units).of(run_of(ty, along));
        Type::new(ty.dtype, ty.shape.with(along.axis, along.outer.times(own.len())))
    }

    fn keep_parts(&self, b: &mut Builder) {
        for (id, variable) in self.flow.program.variables() {
            if let Some(&Some(Cut { along, units })) = self.splits.get(&variable.name) {
                let own = self.band(units).of(run_of(&variable.ty, along));
                b.keep_part(id, Part::band(&variable.ty, along.axis, along.outer.size(), own));
            }
        }
    }

    fn node(&mut self, rewriter: &mut Rewriter, node: &Node, choice: Option<&Choice>) -> Result<()> {
        if let (Operation::Compute(op), Some(choice)) = (&node.operation, choice) {
            return self.on_band(rewriter, node, &**op, choice);
        }

        let mut inputs = vec![Form::Whole; node.inputs.len()];
        let mut outputs = vec![Form::Whole; node.outputs.len()];
        match node.operation {
            Operation::Load(id) => outputs[0] = self.form_of_variable(id),
            Operation::Store(id) => inputs[0] = self.form_of_variable(id),
            Operation::Gradients => {
                outputs = node.inputs[1..].iter().map(|&source| self.form(source)).collect();
                inputs[1..].copy_from_slice(&outputs);
            }
            // So the alarms of all updates take one exchange, and so do the squares of all gradients.
            _ if is_additive(node) && node.inputs.iter().any(|&input| self.form(input) == Form::Partial) => {
                inputs.fill(Form::Partial);
                outputs.fill(Form::Partial);
            }
            _ => {}
        }
        let inputs = self.get_all(rewriter, &node.inputs, &inputs)?;
        rewriter.copy_with(node, &inputs, Rewriter::copy_block)?;
        self.forms.extend(node.outputs.iter().copied().zip(outputs));
        Ok(())
    }

    fn on_band(&mut self, rewriter: &mut Rewriter, node: &Node, op: &dyn Op, choice: &Choice) -> Result<()> {
        let Choice { index, units } = choice;
        let split = |along| Form::Split(Cut { along, units: *units });
        // It would otherwise follow its largest input, which may be another on each member.
        let mut bands = node.inputs.iter().zip(&index.inputs).filter(|(_, along)| along.is_some());
        rewriter.b.place = node.place.or_else(|| bands.find_map(|(input, _)| self.places.get(input).copied()));

        let shared = if self.is_past_gradients { Form::Whole } else { Form::Spread };
        let wanted = Vec::from_iter(index.inputs.iter().map(|along| along.map_or(shared, split)));
        let inputs = self.get_all(rewriter, &node.inputs, &wanted)?;
        let forms = Vec::from_iter(index.outputs.iter().map(|sharding| match *sharding {
            Sharding::Whole => Form::Whole,
            Sharding::Split(along) => split(along),
            Sharding::Partial(_) => Form::Partial,
        }));
        let types = Vec::from_iter(node.outputs.iter().zip(&forms).map(|(&old, &form)| self.local_type(old, form)));

        let b = &mut *rewriter.b;
        let at = OnBand { inputs: &inputs, outputs: &types, index, band: self.band(*units) };
        let mut outputs = match op.on_band(b, &at)? {
            Some(outputs) => outputs,
            None => b.add(node.operation.clone(), &inputs, Vec::new())?.into_vec(),
        };
        for ((&old, output), form) in node.outputs.iter().zip(&mut outputs).zip(forms) {
            if form == Form::Partial && !self.is_past_gradients {
                *output = b.apply(Reshard::Sum, &[*output])?;
            } else {
                self.forms.insert(old, form);
            }
        }
        rewriter.images.bind(&node.outputs, &outputs);
        Ok(())
    }

    fn get_all(&mut self, rewriter: &mut Rewriter, old: &[Value], forms: &[Form]) -> Result<Vec<Value>> {
        old.iter().zip(forms).map(|(&old, &form)| self.get(rewriter, old, form)).collect()
    }

    /// An old value in a form.
    fn get(&mut self, rewriter: &mut Rewriter, old: Value, wanted: Form) -> Result<Value> {
        let image = rewriter.images.one(old);
        if self.form(old) == wanted {
            return Ok(image);
        }
        if let Some(&made) = self.resharded.get(&(old, wanted)) {
            return Ok(made);
        }

        let ty = self.flow.program.ty(old);
        let maker = self.flow.maker(old);
        let made = match (self.form(old), wanted) {
            (Form::Split(cut), Form::Whole) => {
                self.move_band(rewriter.b, image, cut, |axis, band| Reshard::Join { axis, band })?
            }
            (_, Form::Whole) => rewriter.b.apply(Reshard::Sum, &[image])?,
            (_, Form::Spread) if !ty.dtype.is_float() => self.get(rewriter, old, Form::Whole)?,
            // Products that each flatten one input then share the sum of its gradient.
            (Form::Whole, Form::Spread) if maker.op::<Reshape>().is_some() => {
                let source = self.get(rewriter, maker.inputs[0], Form::Spread)?;
                rewriter.b.reshape(source, &ty.shape)?
            }
            (_, Form::Spread) => {
                let whole = self.get(rewriter, old, Form::Whole)?;
                rewriter.b.apply(Reshard::Spread, &[whole])?
            }
            (_, Form::Split(cut)) => {
                let whole = self.get(rewriter, old, Form::Whole)?;
                self.move_band(rewriter.b, whole, cut, |axis, band| Reshard::Keep { axis, band })?
            }
            (_, Form::Partial) => {
                // All members keep the nodes behind it, so that they keep the same exchanges.
                let whole = self.get(rewriter, old, Form::Whole)?;
                let is_first = rewriter.b.scalar(DType::Bool, (self.members.own == 0).into());
                let zero = rewriter.b.scalar(ty.dtype, 0.0);
                rewriter.b.apply(Select, &[is_first, whole, zero])?
            }
        };
        self.resharded.insert((old, wanted), made);
        Ok(made)
    }

    /// Keeps or joins bands, with the index as an axis of its own.
    fn move_band(&self, b: &mut Builder, x: Value, cut: Cut, op: fn(usize, Band) -> Reshard) -> Result<Value> {
        let Along { axis, outer } = cut.along;
        let band = self.band(cut.units);
        if outer == Dim::Fixed(1) {
            return b.apply(op(axis, band), &[x]);
        }
        let shape = b.shape(x);
        let run = run_of(b.ty(x), cut.along);
        let apart = b.reshape(x, &[&shape[..axis], &[outer, run.into()], &shape[axis + 1..]].concat())?;
        let moved = b.apply(op(axis + 1, band), &[apart])?;
        b.reshape(moved, &shape.with(axis, outer.times(b.shape(moved)[axis + 1])))
    }
}
