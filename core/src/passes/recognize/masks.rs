//! Turns a mask of queries by keys into conditions on vectors, so that the matrix never exists.
//!
//! Nothing is assumed of what the vectors hold. A mask that compares a vector along the keys with one along the queries
//! becomes conditions on those very vectors, however an exporter has computed them. A mask that is not of that kind
//! stays a bias.

use rustc_hash::FxHashMap;

use super::numbers::{repeated_number, viewed};
use crate::device::Device;
use crate::ir::{Builder, Dim, Node, Operation, Value};
use crate::ops::{Binary, Broadcast, Compare, Condition, Formula, Hiding, Op, Slice};
use crate::{Array, DType, Result, evaluate};

const ONE: Dim = Dim::Fixed(1);

/// How many ops deep a mask is followed.
const DEPTH: usize = 32;

/// What the op of attention is to do to its scores.
#[derive(Default)]
pub(super) struct Mask {
    pub bias: Option<Value>,
    pub conditions: Vec<Condition>,
    pub hiding: Option<Hiding>,
    pub is_causal: bool,
}

/// A tensor as the sum of one that is the same for all keys and one that is the same for all queries. Only integers
/// have both.
#[derive(Clone, Copy)]
struct Parts {
    by_query: Option<Value>,
    by_key: Option<Value>,
}

impl Parts {
    fn only(self) -> Option<Value> {
        self.by_query.xor(self.by_key)
    }
}

/// A tensor of two numbers.
#[derive(Clone)]
struct Pattern {
    conditions: Vec<Condition>,
    /// What it is where all conditions hold, and elsewhere.
    inside: f64,
    outside: f64,
    /// Whether one of them orders the keys against the queries.
    is_causal: bool,
}

impl Pattern {
    fn uniform(number: f64) -> Self {
        Self { conditions: Vec::new(), inside: number, outside: number, is_causal: false }
    }

    fn truth(conditions: Vec<Condition>, is_causal: bool) -> Self {
        Self { conditions, inside: 1.0, outside: 0.0, is_causal }
    }

    /// The same tensor, with `number` inside. Only a single condition has an opposite that is one too.
    fn with_inside(self, b: &mut Builder, number: f64) -> Result<Option<Self>> {
        if self.inside == number {
            return Ok(Some(self));
        }
        let ([Condition { bounds, marks }], true) = (&self.conditions[..], self.outside == number) else {
            return Ok(None);
        };
        // A mark above its bound is, with both negated, at most one less than that.
        let opposite = Condition { bounds: b.number_with(-1.0, Binary::Sub, *bounds)?, marks: negated(b, *marks)? };
        Ok(Some(Self { conditions: vec![opposite], inside: self.outside, outside: self.inside, ..self }))
    }
}

fn negated(b: &mut Builder, x: Value) -> Result<Value> {
    b.number_with(0.0, Binary::Sub, x)
}

/// Whether a value varies along the queries, and along the keys.
fn varies(b: &Builder, value: Value) -> [bool; 2] {
    let shape = &b.ty(value).shape;
    [2, 1].map(|from_end| shape.len().checked_sub(from_end).is_some_and(|axis| shape[axis] != ONE))
}

/// The masks of one block. Layers share theirs, so each is worked out once.
pub(super) struct Masks<'a> {
    device: &'a dyn Device,
    parts: FxHashMap<Value, Option<Parts>>,
    patterns: FxHashMap<Value, Option<Pattern>>,
}

impl<'a> Masks<'a> {
    pub fn new(device: &'a dyn Device) -> Self {
        Self { device, parts: FxHashMap::default(), patterns: FxHashMap::default() }
    }

    /// Has `mask`, which has no conditions yet, put `otherwise` in place of the scores where a truth value is not
    /// `kept`. False if that takes the whole matrix.
    pub fn replace(
        &mut self,
        b: &mut Builder,
        mask: &mut Mask,
        truth: Value,
        kept: bool,
        otherwise: f64,
    ) -> Result<bool> {
        let Some(pattern) = self.pattern(b, truth, DEPTH)? else { return Ok(false) };
        let Some(pattern) = pattern.with_inside(b, kept.into())? else { return Ok(false) };
        mask.conditions = pattern.conditions;
        mask.hiding = Some(Hiding { score: otherwise, replaces: true });
        mask.is_causal = pattern.is_causal;
        Ok(true)
    }

    /// Has `mask` add `factor` times `term` to the scores.
    pub fn add_term(&mut self, b: &mut Builder, mask: &mut Mask, term: Value, factor: f64) -> Result<()> {
        let pattern = self.pattern(b, term, DEPTH)?;
        if let Some(pattern) = pattern.map_or(Ok(None), |pattern| pattern.with_inside(b, 0.0))? {
            if pattern.conditions.is_empty() {
                return Ok(());
            }
            let score = pattern.outside * factor;
            let hiding = if score == f64::NEG_INFINITY { Hiding::FULLY } else { Hiding { score, replaces: false } };
            // Two finite masks add up to a third number where both hide a key.
            let joins = mask.conditions.is_empty() || (hiding == Hiding::FULLY && mask.hiding == Some(hiding));
            if score <= Hiding::HIGHEST && joins {
                mask.conditions.extend(pattern.conditions);
                mask.hiding = Some(hiding);
                mask.is_causal |= pattern.is_causal;
                return Ok(());
            }
        }
        let vector = self.parts(b, term, DEPTH)?.and_then(Parts::only);
        if let (None, Some([first, second])) = (vector, b.operands(term, Binary::Add))
            && [first, second].iter().all(|&own| b.operands::<_, 2>(own, Binary::Add).is_none())
        {
            self.add_term(b, mask, first, factor)?;
            return self.add_term(b, mask, second, factor);
        }
        let mut bias = vector.unwrap_or(term);
        if factor != 1.0 {
            bias = b.with_number(bias, Binary::Mul, factor)?;
        }
        if let Some(earlier) = mask.bias {
            let earlier = b.cast(earlier, b.dtype(bias))?;
            bias = b.apply(Binary::Add, &[earlier, bias])?;
        }
        mask.bias = Some(bias);
        Ok(())
    }

    fn parts(&mut self, b: &mut Builder, value: Value, depth: usize) -> Result<Option<Parts>> {
        let repeated = b.made_by::<Broadcast>(value).map(|(_, source)| source);
        match (varies(b, value), repeated) {
            (_, Some(source)) => return self.parts(b, source, depth),
            ([false, _], None) => return Ok(Some(Parts { by_query: None, by_key: Some(value) })),
            ([_, false], None) => return Ok(Some(Parts { by_query: Some(value), by_key: None })),
            _ => {}
        }
        let Some(node) = b.producer(value).filter(|_| depth > 0).cloned() else { return Ok(None) };
        if let Some(&known) = self.parts.get(&value) {
            return Ok(known);
        }
        let parts = self.parts_of_node(b, &node, depth - 1)?;
        self.parts.insert(value, parts);
        Ok(parts)
    }

    fn parts_of_node(&mut self, b: &mut Builder, node: &Node, depth: usize) -> Result<Option<Parts>> {
        if keeps_matrices(b, node) {
            let Some(source) = self.parts(b, node.inputs[0], depth)? else { return Ok(None) };
            let [by_query, by_key] =
                [source.by_query, source.by_key].map(|part| part.map(|part| replay(b, node, part)).transpose());
            return Ok(Some(Parts { by_query: by_query?, by_key: by_key? }));
        }
        if elementwise(node).is_none() {
            return Ok(None);
        }
        let mut operands = Vec::new();
        for &input in &node.inputs {
            let Some(parts) = self.parts(b, input, depth)? else { return Ok(None) };
            operands.push(parts);
        }
        if let Some(vectors) = operands.iter().map(|parts| parts.only()).collect::<Option<Vec<_>>>() {
            let along = |axis: usize| vectors.iter().any(|&vector| varies(b, vector)[axis]);
            if !(along(0) && along(1)) {
                let vector = b.add(node.operation.clone(), &vectors, Vec::new())?[0];
                return self.parts(b, vector, depth);
            }
        }
        match node.op::<Binary>() {
            Some(&op @ (Binary::Add | Binary::Sub)) if b.dtype(node.outputs[0]) == DType::I64 => {
                let [by_query, by_key] = combine(b, op, operands[0], operands[1])?;
                Ok(Some(Parts { by_query: Some(by_query), by_key: Some(by_key) }))
            }
            _ => Ok(None),
        }
    }

    fn pattern(&mut self, b: &mut Builder, value: Value, depth: usize) -> Result<Option<Pattern>> {
        if let Some(number) = repeated_number(b, value) {
            return Ok(Some(Pattern::uniform(number)));
        }
        let Some(node) = b.producer(value).filter(|_| depth > 0).cloned() else { return self.truths(b, value, depth) };
        if let Some(known) = self.patterns.get(&value) {
            return Ok(known.clone());
        }
        let mut pattern = self.truths(b, value, depth)?;
        if pattern.is_none() {
            pattern = self.pattern_of_node(b, &node, depth - 1)?;
        }
        self.patterns.insert(value, pattern.clone());
        Ok(pattern)
    }

    /// That of a vector of truth values.
    fn truths(&mut self, b: &mut Builder, value: Value, depth: usize) -> Result<Option<Pattern>> {
        if b.dtype(value) != DType::Bool {
            return Ok(None);
        }
        let Some(parts) = self.parts(b, value, depth)? else { return Ok(None) };
        let Some(vector) = parts.only() else { return Ok(None) };
        let ones = b.cast(vector, DType::I64)?;
        let condition = match parts.by_query {
            Some(_) => Condition { bounds: ones, marks: b.scalar(DType::I64, 1.0) },
            None => Condition { bounds: b.scalar(DType::I64, -1.0), marks: negated(b, ones)? },
        };
        Ok(Some(Pattern::truth(vec![condition], false)))
    }

    fn pattern_of_node(&mut self, b: &mut Builder, node: &Node, depth: usize) -> Result<Option<Pattern>> {
        if let Operation::Constant(array) = &node.operation {
            return bands(b, array);
        }
        if node.op::<Broadcast>().is_some() {
            return self.pattern(b, node.inputs[0], depth);
        }
        if keeps_matrices(b, node) {
            let Some(mut pattern) = self.pattern(b, node.inputs[0], depth)? else { return Ok(None) };
            for Condition { bounds, marks } in &mut pattern.conditions {
                *bounds = replay(b, node, *bounds)?;
                *marks = replay(b, node, *marks)?;
            }
            return Ok(Some(pattern));
        }
        if let Some(&op) = node.op::<Compare>()
            && matches!(b.dtype(node.inputs[0]), DType::I64 | DType::I32)
            && let (Some(left), Some(right)) =
                (self.parts(b, node.inputs[0], depth)?, self.parts(b, node.inputs[1], depth)?)
        {
            return comparison(b, op, left, right).map(Some);
        }
        let Some(op) = elementwise(node) else { return Ok(None) };
        let mut operands = Vec::new();
        for &input in &node.inputs {
            let Some(pattern) = self.pattern(b, input, depth)? else { return Ok(None) };
            operands.push(pattern);
        }
        self.pattern_of_formula(b, node, op, operands)
    }

    /// Runs an elementwise op on each combination of its operands' numbers. The result is a pattern if one combination
    /// stands out from all others.
    fn pattern_of_formula(
        &self,
        b: &mut Builder,
        node: &Node,
        op: &dyn Op,
        operands: Vec<Pattern>,
    ) -> Result<Option<Pattern>> {
        // In combination `n`, an operand is outside if its bit of `n` is set. Equal conditions share a bit.
        let mut varying: Vec<&Pattern> = Vec::new();
        for pattern in operands.iter().filter(|pattern| !pattern.conditions.is_empty()) {
            if varying.iter().all(|other| other.conditions != pattern.conditions) {
                varying.push(pattern);
            }
        }
        let combinations = 1 << varying.len();
        let mut arrays = Vec::new();
        for (pattern, &input) in operands.iter().zip(&node.inputs) {
            let bit = varying.iter().position(|own| own.conditions == pattern.conditions);
            let is_outside = |combination: usize| bit.is_some_and(|bit| combination >> bit & 1 == 1);
            let numbers = (0..combinations).map(|at| if is_outside(at) { pattern.outside } else { pattern.inside });
            arrays.push(Array::from_f64s(b.dtype(input), &[combinations], &Vec::from_iter(numbers))?);
        }
        let results = evaluate(self.device, op, &arrays)?[0].to_f64s();
        if results.iter().all(|&result| result == results[0]) {
            return Ok(Some(Pattern::uniform(results[0])));
        }
        let stands_out = |&at: &usize| (0..combinations).all(|other| other == at || results[other] == results[at ^ 1]);
        let Some(special) = (0..combinations).find(stands_out) else { return Ok(None) };
        let mut joined = Pattern { inside: results[special], outside: results[special ^ 1], ..Pattern::uniform(0.0) };
        for (bit, pattern) in varying.into_iter().enumerate() {
            let truth = Pattern::truth(pattern.conditions.clone(), pattern.is_causal);
            let Some(truth) = truth.with_inside(b, f64::from(special >> bit & 1 == 0))? else { return Ok(None) };
            joined.conditions.extend(truth.conditions);
            joined.is_causal |= truth.is_causal;
        }
        Ok(Some(joined))
    }
}

fn elementwise(node: &Node) -> Option<&dyn Op> {
    let Operation::Compute(op) = &node.operation else { return None };
    (Formula::of(&**op).is_some() && node.op::<Broadcast>().is_none()).then_some(&**op)
}

/// Whether a node only picks or regroups matrices, or their rows or columns.
fn keeps_matrices(b: &Builder, node: &Node) -> bool {
    let matrix = |value: Value| b.ty(value).shape.last_chunk::<2>().copied();
    node.op::<Slice>().is_some()
        || viewed(b, node.outputs[0]).is_some_and(|source| matrix(source) == matrix(node.outputs[0]))
}

/// Does to a vector what such a node does to the tensor that the vector broadcasts to.
fn replay(b: &mut Builder, node: &Node, vector: Value) -> Result<Value> {
    let whole = b.shape(node.inputs[0]);
    let own = [vec![ONE; whole.len() - b.rank(vector)], b.shape(vector).to_vec()].concat();
    let padded = b.reshape(vector, &own)?;
    if let Some(&slice) = node.op::<Slice>() {
        return if own[slice.axis] == ONE { Ok(padded) } else { b.apply(slice, &[padded]) };
    }
    let (leading, matrix) = own.split_at(own.len().saturating_sub(2));
    if Dim::product(leading) == ONE {
        return b.reshape(vector, matrix);
    }
    let repeated = b.broadcast(padded, &[&whole[..leading.len()], matrix].concat())?;
    let result = b.shape(node.outputs[0]);
    b.reshape(repeated, &[&result[..result.len() - 2], matrix].concat())
}

/// The parts of a sum or a difference of integers, as `i64`.
fn combine(b: &mut Builder, op: Binary, left: Parts, right: Parts) -> Result<[Value; 2]> {
    let mut side = |terms: [Option<Value>; 2]| {
        let zero = b.scalar(DType::I64, 0.0);
        let [left, right] = terms.map(|term| b.cast(term.unwrap_or(zero), DType::I64));
        b.apply(op, &[left?, right?])
    };
    Ok([side([left.by_query, right.by_query])?, side([left.by_key, right.by_key])?])
}

fn comparison(b: &mut Builder, op: Compare, left: Parts, right: Parts) -> Result<Pattern> {
    // The left side less the right is `by_key + by_query`.
    let [by_query, by_key] = combine(b, Binary::Sub, left, right)?;
    let at_most = Condition { marks: by_key, bounds: negated(b, by_query)? };
    let orders = varies(b, by_query)[0] && varies(b, by_key)[1];
    Ok(match op {
        Compare::LessEqual => Pattern::truth(vec![at_most], orders),
        Compare::Less => {
            let bounds = b.with_number(at_most.bounds, Binary::Sub, 1.0)?;
            Pattern::truth(vec![Condition { bounds, ..at_most }], orders)
        }
        Compare::Equal | Compare::NotEqual => {
            let at_least = Condition { marks: negated(b, by_key)?, bounds: by_query };
            let equal = Pattern::truth(vec![at_most, at_least], false);
            if op == Compare::Equal { equal } else { Pattern { inside: 0.0, outside: 1.0, ..equal } }
        }
    })
}

/// The pattern of a constant matrix, if each row has its first element's number in one run, and one other elsewhere.
fn bands(b: &mut Builder, array: &Array) -> Result<Option<Pattern>> {
    let Some(&[rows, columns]) = array.shape().last_chunk() else { return Ok(None) };
    let size = array.dtype().size();
    if rows < 2 || columns < 2 || array.bytes().len() != rows * columns * size {
        return Ok(None);
    }
    let number = |bytes: &[u8]| Array::from_bytes(array.dtype(), &[], bytes)?.item();
    let inside = &array.bytes()[..size];
    let Some(outside) = array.bytes().chunks(size).find(|&element| element != inside) else {
        return Ok(Some(Pattern::uniform(number(inside)?)));
    };
    let mut negated_firsts = Vec::new();
    let mut lasts = Vec::new();
    for row in array.bytes().chunks(columns * size) {
        let first = row.chunks(size).take_while(|&element| element == outside).count();
        let len = row.chunks(size).skip(first).take_while(|&element| element == inside).count();
        if row.chunks(size).skip(first + len).any(|element| element != outside) {
            return Ok(None);
        }
        negated_firsts.push(-(first as i64));
        lasts.push((first + len) as i64 - 1);
    }
    let positions = b.iota(columns.into())?;
    let mut conditions = vec![Condition { bounds: b.constant(Array::new(&[rows, 1], &lasts)?), marks: positions }];
    if negated_firsts.iter().any(|&first| first != 0) {
        let bounds = b.constant(Array::new(&[rows, 1], &negated_firsts)?);
        conditions.push(Condition { bounds, marks: negated(b, positions)? });
    }
    let is_causal = lasts.iter().zip(0..).all(|(&last, row)| last <= row);
    Ok(Some(Pattern { conditions, inside: number(inside)?, outside: number(outside)?, is_causal }))
}
