//! Finds the node that made the first NaN or infinity of a run.
//!
//! A probed program also gives the least and the largest element of each of its floats. A mask's infinities are harmless,
//! so the blame follows only those that reach a result or another place.

use std::collections::HashMap;

use crate::ir::{Node, Operation, Program, Value};
use crate::ops::Reduction;
use crate::{Array, Result};

/// Beside an input of this size, a result that is not finite is an overflow.
const HUGE: f64 = 1e15;

fn probed_outputs<'a>(program: &'a Program, node: &'a Node) -> impl Iterator<Item = Value> {
    let has_floats = |&output: &Value| program.ty(output).dtype.is_float() && program.ty(output).elements() > 0;
    node.outputs.iter().copied().filter(has_floats)
}

/// The program with two more results for each float of its outermost block.
pub(crate) fn probe(program: &Program) -> Result<Program> {
    program.rebuild(|rewriter| {
        let mut extremes = Vec::new();
        for node in &program.main().nodes {
            rewriter.copy(node)?;
            for output in probed_outputs(program, node) {
                for reduction in [Reduction::Min, Reduction::Max] {
                    extremes.push(rewriter.b.reduce_all(reduction, rewriter.images.one(output))?);
                }
            }
        }
        Ok([rewriter.images.of(&program.main().results), extremes].concat())
    })
}

/// What one place has found.
#[derive(Clone, Debug)]
pub struct Culprit {
    /// Of the culprits of all places, the one with the lowest is the likeliest cause.
    pub precedence: u8,
    /// What it is, what it made, and what to do about it.
    pub description: String,
}

#[derive(Clone, Copy)]
struct Range {
    least: f64,
    largest: f64,
}

impl Range {
    fn has_nan(self) -> bool {
        self.least.is_nan() || self.largest.is_nan()
    }

    fn is_finite(self) -> bool {
        self.least.is_finite() && self.largest.is_finite()
    }
}

/// The positions of the nodes behind a value that is not finite.
#[derive(Clone, Copy)]
struct Blame {
    /// The one that made it from finite numbers.
    first: usize,
    /// The one that made NaN, if it has any.
    nan: Option<usize>,
}

struct Inquiry<'a> {
    program: &'a Program,
    ranges: HashMap<Value, Range>,
    blames: HashMap<Value, Blame>,
}

/// The culprit in a run of the probed `program` that has `fetched` these. With `has_learnt`, steps have come before it.
pub(crate) fn culprit(program: &Program, fetched: &[Array], has_learnt: bool) -> Option<Culprit> {
    let main = program.main();
    let mut inquiry = Inquiry { program, ranges: HashMap::new(), blames: HashMap::new() };
    let mut extremes = fetched.get(main.results.len()..)?.iter().flat_map(Array::iter_f64);
    for (at, node) in main.nodes.iter().enumerate() {
        for output in probed_outputs(program, node) {
            let range = Range { least: extremes.next()?, largest: extremes.next()? };
            inquiry.note(at, output, range);
        }
    }

    let transfers = main.nodes.iter().filter(|node| matches!(node.operation, Operation::Collective(_)));
    let leaving = transfers.flat_map(|node| &node.inputs).chain(&main.results);
    let blames = leaving.filter_map(|value| inquiry.blames.get(value).copied());
    let is_own = |blame: &Blame| !matches!(main.nodes[blame.first].operation, Operation::Collective(_));
    let blame = blames.filter(is_own).min_by_key(|&blame| (inquiry.precedence(blame), blame.first))?;
    Some(Culprit { precedence: inquiry.precedence(blame), description: inquiry.describe(blame, has_learnt) })
}

impl Inquiry<'_> {
    fn node(&self, at: usize) -> &Node {
        &self.program.main().nodes[at]
    }

    fn note(&mut self, at: usize, output: Value, range: Range) {
        self.ranges.insert(output, range);
        if range.is_finite() {
            return;
        }
        let inherited = self.node(at).inputs.iter().filter_map(|input| self.blames.get(input).copied());
        // NaN spreads before any infinity, and an infinity that is written into the model is the least suspect.
        let is_written = |blame: &Blame| matches!(self.node(blame.first).operation, Operation::Constant(_));
        let inherited = inherited.min_by_key(|blame| (blame.nan.is_none(), is_written(blame), blame.first));
        let Blame { first, nan } = inherited.unwrap_or(Blame { first: at, nan: None });
        self.blames.insert(output, Blame { first, nan: range.has_nan().then(|| nan.unwrap_or(at)) });
    }

    /// An infinity that only goes to another place may be a mask.
    fn precedence(&self, blame: Blame) -> u8 {
        let first = self.node(blame.first);
        match (blame.nan, first.is_backward()) {
            (Some(_), false) => 0,
            (None, false) if matches!(first.operation, Operation::Constant(_)) => 4,
            (None, false) => 1,
            (Some(_), true) => 2,
            (None, true) => 3,
        }
    }

    fn name(&self, node: &Node) -> String {
        match node.operation {
            Operation::Input(index) => format!("the data's {:?}", self.program.inputs()[index].name),
            Operation::Load(id) => format!("the weight {:?}", self.program.variable(id).name),
            _ if node.is_backward() => format!("the gradient{}", node.origin),
            _ => format!("the {}{}", node.operation.name(), node.origin),
        }
    }

    fn describe(&self, Blame { first, nan }: Blame, has_learnt: bool) -> String {
        let node = self.node(first);
        let inputs = Vec::from_iter(node.inputs.iter().filter_map(|input| self.ranges.get(input).copied()));
        let what = if nan == Some(first) { "NaN" } else { "infinity" };
        let mut text = format!("the first {what} comes from {}", self.name(node));
        if !inputs.is_empty() {
            let ranges = Vec::from_iter(inputs.iter().map(|&range| shown(range)));
            text += &format!(", which is given {}", ranges.join(", and "));
        }
        if let Some(later) = nan.filter(|&later| later != first) {
            text += &format!("\n  {} then makes NaN of it", self.name(self.node(later)));
        }

        let is_huge = |range: &Range| range.least.abs().max(range.largest.abs()) >= HUGE;
        let has_poles = ["log", "sqrt", "div", "pow", "rem"].contains(&node.operation.name());
        let advice = match node.operation {
            Operation::Input(_) => "remove those samples, or fill in their numbers",
            Operation::Load(_) if !has_learnt => "start from weights that are finite",
            Operation::Constant(_) if nan.is_some() => {
                "if it is a mask, let it leave each row something, or make it finite"
            }
            Operation::Constant(_) => "make that number finite",
            Operation::Cond | Operation::While | Operation::Rewind => "look among the nodes inside it",
            _ if has_poles && !inputs.iter().any(is_huge) => {
                "keep its input where it is defined and has a slope, with an epsilon or a clamp"
            }
            _ if has_learnt => "numbers have grown too large; lower the learning rate, or clip the gradients",
            _ => "numbers are too large; scale down the data, or use smaller weights",
        };
        format!("{text}\n  {advice}")
    }
}

fn shown(Range { least, largest }: Range) -> String {
    let number = |x: f64| {
        if x == 0.0 || (1e-3..1e6).contains(&x.abs()) {
            format!("{}", (x * 1e3).round() / 1e3)
        } else {
            format!("{x:.1e}")
        }
    };
    if least == largest { number(least) } else { format!("{} to {}", number(least), number(largest)) }
}
