//! From probabilities back to the logits that a loss takes.
//!
//! A function of each element can go before any op that only moves elements. So the sigmoid or softmax that has made
//! some probabilities can be undone behind any change of shape, and nothing is lost where it has rounded to 0 or 1.

use std::collections::{BTreeSet, HashMap};

use super::{
    Binary, Broadcast, Cast, Concat, Gather, Identity, Op, Reshape, Slice, Softmax, Split, Transpose, Unary, operands,
    same_float,
};
use crate::Result;
use crate::ir::{Builder, Dim, Node, Origin, Type, Value};

/// What has made some probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Squash {
    /// A sigmoid.
    Sigmoid,
    /// A sigmoid, beside one minus that.
    TwoClasses,
    /// A softmax, with the axis along which they still add up to 1, if that is known.
    Softmax(Option<usize>),
    /// The logarithm of a softmax, likewise. These are logits already.
    LogSoftmax(Option<usize>),
}

/// The last arithmetic of a model, if that gives probabilities.
#[derive(Clone, Debug)]
pub struct Squashing {
    /// What it is.
    pub squash: Squash,
    /// Where it is.
    pub origin: Origin,
}

/// The logits of some probabilities.
#[derive(Clone, Copy, Debug)]
pub enum Logits {
    /// Those of which each is the sigmoid.
    OfChances,
    /// Some of which they are the softmax along this axis.
    OfClasses(usize),
}

impl Op for Logits {
    fn name(&self) -> &str {
        "logits"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        same_float(inputs)?;
        Ok(vec![operands::<1>(inputs)?[0].clone()])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let moves = Moves::of(b, inputs[0]);
        let logits = match *self {
            Self::OfChances => moves.after(b, logit)?,
            Self::OfClasses(axis) if moves.squash(b) == Some(Squash::Softmax(Some(axis))) => {
                moves.after(b, |b, softmax| Ok(b.made_by::<Softmax>(softmax).map_or(softmax, |(_, x)| x)))?
            }
            Self::OfClasses(_) => moves.after(b, logarithm)?,
        };
        Ok(Some(vec![logits]))
    }
}

impl Builder {
    /// What has made a value, if that is only moved probabilities.
    pub fn squashing(&self, value: Value) -> Option<Squashing> {
        let moves = Moves::of(self, value);
        let squash = moves.squash(self)?;
        let source = *moves.sources.first()?;
        let maker = self.producer(complemented(self, source).unwrap_or(source))?;
        Some(Squashing { squash, origin: maker.origin.clone() })
    }

    /// The logarithm of a value that is a moved sigmoid, or one minus that. Unlike the plain one, it is always finite.
    pub(crate) fn log_of_sigmoid(&mut self, value: Value) -> Result<Option<Value>> {
        let complement = complemented(self, value);
        let moves = Moves::of(self, complement.unwrap_or(value));
        if moves.squash(self) != Some(Squash::Sigmoid) {
            return Ok(None);
        }

        let mut logits = moves.after(self, logit)?;
        if complement.is_some() {
            logits = self.apply(Unary::Neg, &[logits])?;
        }
        log_sigmoid(self, logits).map(Some)
    }
}

/// `p`, if a value is `1 - p`.
fn complemented(b: &Builder, value: Value) -> Option<Value> {
    let is_one = |one: Value| b.number(one) == Some(1.0);
    let negated = |term: Value| b.operands(term, Unary::Neg).map(|[p]| p);
    let p = match (b.operands(value, Binary::Sub), b.operands(value, Binary::Add)) {
        (Some([one, p]), _) if is_one(one) => p,
        (_, Some([term, one])) if is_one(one) => negated(term)?,
        (_, Some([one, term])) if is_one(one) => negated(term)?,
        _ => return None,
    };
    (b.ty(p) == b.ty(value)).then_some(p)
}

fn log_sigmoid(b: &mut Builder, x: Value) -> Result<Value> {
    let negated = b.apply(Unary::Neg, &[x])?;
    let softplus = b.apply(Unary::Softplus, &[negated])?;
    b.apply(Unary::Neg, &[softplus])
}

/// Probabilities that have rounded to zero count as this much.
const LEAST: f64 = 1e-30;

fn logarithm(b: &mut Builder, p: Value) -> Result<Value> {
    if let Some(exact) = b.log_of_sigmoid(p)? {
        return Ok(exact);
    }
    if let Some((Softmax { log: false }, x)) = b.made_by(p) {
        return b.apply(Softmax { log: true }, &[x]);
    }
    let positive = b.with_number(p, Binary::Max, LEAST)?;
    b.apply(Unary::Log, &[positive])
}

fn logit(b: &mut Builder, p: Value) -> Result<Value> {
    if let Some([x]) = b.operands(p, Unary::Sigmoid) {
        return Ok(x);
    }
    let rest = b.number_with(1.0, Binary::Sub, p)?;
    let log_of_rest = logarithm(b, rest)?;
    let log = logarithm(b, p)?;
    b.apply(Binary::Sub, &[log, log_of_rest])
}

/// The ops at the end of a value that only move elements.
struct Moves {
    result: Value,
    /// Their outputs. Values are numbered in the order in which they are made.
    moved: BTreeSet<Value>,
    /// What they move.
    sources: BTreeSet<Value>,
}

/// The inputs whose elements a node only moves, if that is all that it does.
fn moved_inputs<'n>(b: &Builder, node: &'n Node) -> Option<&'n [Value]> {
    if node.op::<Concat>().is_some() {
        return Some(&node.inputs);
    }
    let moves = node.op::<Reshape>().is_some()
        || node.op::<Transpose>().is_some()
        || node.op::<Broadcast>().is_some()
        || node.op::<Slice>().is_some()
        || node.op::<Split>().is_some()
        || node.op::<Gather>().is_some()
        || node.op::<Identity>().is_some()
        || (node.op::<Cast>().is_some() && b.dtype(node.inputs[0]).is_float());
    moves.then(|| &node.inputs[..1])
}

impl Moves {
    fn of(b: &Builder, result: Value) -> Self {
        let mut moves = Self { result, moved: BTreeSet::new(), sources: BTreeSet::new() };
        let mut pending = vec![result];
        while let Some(value) = pending.pop() {
            match b.producer(value).and_then(|node| moved_inputs(b, node)) {
                Some(inputs) if moves.moved.insert(value) => pending.extend(inputs),
                Some(_) => {}
                None => _ = moves.sources.insert(value),
            }
        }
        moves
    }

    fn squash(&self, b: &Builder) -> Option<Squash> {
        let all_are = |such: &dyn Fn(Value) -> bool| self.sources.iter().all(|&source| such(source));
        let is_softmax = |value: Value, log: bool| b.made_by::<Softmax>(value).is_some_and(|(op, _)| op.log == log);
        let is_sigmoid = |value: Value| b.operands::<_, 1>(value, Unary::Sigmoid).is_some();
        let is_complement =
            |value: Value| complemented(b, value).is_some_and(|p| Self::of(b, p).sources.into_iter().all(is_sigmoid));

        if !b.dtype(self.result).is_float() {
            None
        } else if all_are(&is_sigmoid) {
            Some(Squash::Sigmoid)
        } else if all_are(&|source| is_sigmoid(source) || is_complement(source)) {
            Some(Squash::TwoClasses)
        } else if all_are(&|source| is_softmax(source, false)) {
            Some(Squash::Softmax(self.last_axis_of_sources(b)))
        } else if all_are(&|source| is_softmax(source, true)) {
            Some(Squash::LogSoftmax(self.last_axis_of_sources(b)))
        } else {
            None
        }
    }

    /// Where that has gone, if it is still whole.
    fn last_axis_of_sources(&self, b: &Builder) -> Option<usize> {
        let mut axes: HashMap<Value, usize> = self.sources.iter().map(|&source| (source, b.rank(source) - 1)).collect();
        for &value in &self.moved {
            let node = b.producer(value)?;
            let inputs = moved_inputs(b, node)?;
            let axis = axes[&inputs[0]];
            if inputs.iter().any(|input| axes[input] != axis) {
                return None;
            }
            axes.insert(value, moved_axis(node, &b.shape(inputs[0]), &b.shape(value), axis)?);
        }
        Some(axes[&self.result])
    }

    /// The same moves, after `function` of each source.
    fn after(&self, b: &mut Builder, function: impl Fn(&mut Builder, Value) -> Result<Value>) -> Result<Value> {
        let mut images = HashMap::new();
        for &source in &self.sources {
            images.insert(source, function(b, source)?);
        }
        for &value in &self.moved {
            let node = b.producer(value).expect("a move has made it").clone();
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| *images.get(input).unwrap_or(input)));
            let outputs = b.add(node.operation, &inputs, Vec::new())?;
            images.extend(node.outputs.into_iter().zip(outputs));
        }
        Ok(images[&self.result])
    }
}

/// Where a node that makes the shape `to` of the shape `from` puts an axis, unless it cuts, joins or picks from it.
fn moved_axis(node: &Node, from: &[Dim], to: &[Dim], axis: usize) -> Option<usize> {
    if let Some(transpose) = node.op::<Transpose>() {
        return Some(transpose.inverse().axes[axis]);
    }
    if node.op::<Reshape>().is_some() {
        let stride = |dims: &[Dim]| {
            let fixed = Vec::from_iter(dims.iter().filter_map(|dim| dim.fixed()));
            (fixed.iter().product::<usize>(), dims.len() - fixed.len())
        };
        let is_the_same = |&own: &usize| to[own] == from[axis] && stride(&to[own + 1..]) == stride(&from[axis + 1..]);
        return (0..to.len()).find(is_the_same);
    }
    let moved = match node.op::<Gather>() {
        Some(gather) if gather.axis == axis => return None,
        Some(gather) if gather.axis > axis => axis,
        _ => axis + to.len() - from.len(),
    };
    (to[moved] == from[axis]).then_some(moved)
}
