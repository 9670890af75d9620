//! Marks where the shards of a batch must meet, so that together they compute what one device would.
//!
//! What reduces the batch axis is combined over the shards. What enters the shards from outside, such as a weight, is
//! spread, so that its gradient is summed once. Whatever else mixes rows is refused.

use std::collections::{HashMap, HashSet};

use polyreme_core::ir::{Block, Builder, Dim, Node, Operation, Program, Rewriter, Value, describe};
use polyreme_core::ops::{
    Across, Along, BatchExtent, BatchNorm, Combine, Dropout, Extent, Index, Join, MeanOfShards, Op, RandomLike,
    Reduction, Reshape, Sharding, Spread,
};
use polyreme_core::{Error, Result, ensure, error};

use super::batch_axis;

/// How many ops of a weight, such as transposes, the shards repeat, so that its sum can go straight to its update.
const REPEATED: usize = 32;

/// What a value is to the shards. One that is not listed is the same in all, and so is its gradient.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Each has a part of its gradient.
    Own,
    /// Each has its rows of it, on this axis.
    Rows(usize),
}

struct Spreader<'a> {
    program: &'a Program,
    kinds: HashMap<Value, Kind>,
    /// The values whose axis with the batch in it has another axis outside that, so that a row is in several runs.
    interleaved: HashSet<Value>,
    spread: HashMap<Value, Value>,
    /// The values that gradients are taken with respect to, as they were, and their images.
    wanted: HashSet<Value>,
    sources: HashSet<Value>,
}

pub(super) fn mark(program: &Program) -> Result<Program> {
    ensure!(
        !program.main().communicates(),
        Invalid,
        "the batch of a program with go blocks or channels cannot be shared out; use one place"
    );
    let gradients = program.main().nodes.iter().filter(|node| matches!(node.operation, Operation::Gradients));
    let mut spreader = Spreader {
        program,
        kinds: HashMap::new(),
        interleaved: HashSet::new(),
        spread: HashMap::new(),
        wanted: gradients.flat_map(|node| &node.inputs[1..]).copied().collect(),
        sources: HashSet::new(),
    };
    program.rebuild(|rewriter| {
        let results = spreader.block(rewriter, program.main())?;
        results.into_iter().map(|result| spreader.fetch(rewriter.b, result)).collect()
    })
}

impl Spreader<'_> {
    fn block(&mut self, rewriter: &mut Rewriter, block: &Block) -> Result<Vec<Value>> {
        for node in &block.nodes {
            let inputs = rewriter.images.of(&node.inputs);
            rewriter.b.inherit(node);
            let outputs = self.node(rewriter, node, &inputs)?;
            rewriter.images.bind(&node.outputs, &outputs);
            for (old, new) in node.outputs.iter().zip(outputs) {
                self.sources.extend(self.wanted.contains(old).then_some(new));
            }
        }
        Ok(rewriter.images.of(&block.results))
    }

    fn rows(&self, value: Value) -> Option<usize> {
        if let Some(&Kind::Rows(axis)) = self.kinds.get(&value) { Some(axis) } else { None }
    }

    /// Notes that a value belongs to the shards. If it comes `from_rows`, an axis without a name may hide the batch.
    fn claim(&mut self, b: &Builder, value: Value, from_rows: bool) {
        let ty = b.ty(value);
        let hidden = || ty.shape.iter().position(|&dim| from_rows && dim == Dim::Unknown);
        self.kinds.insert(value, batch_axis(ty).or_else(hidden).map_or(Kind::Own, Kind::Rows));
    }

    fn refusal(&self, node: &Node, why: &str) -> Error {
        let what = describe(node.operation.name(), &self.program.types_of(&node.inputs), &node.origin);
        error!(
            Invalid,
            "cannot share out the batch of {what}\n  {why}; run on one place, without shards or micro-batches"
        )
    }

    /// How the shards' results of a node are combined, if it reduces the batch.
    fn reduction(&self, b: &Builder, node: &Node, op: &dyn Op, inputs: &[Value]) -> Result<Option<Reduction>> {
        let rows = Vec::from_iter(inputs.iter().map(|&input| self.rows(input).map(Along::axis)));
        let types = Vec::from_iter(inputs.iter().map(|&input| b.ty(input)));
        let has_rows = rows.iter().any(Option::is_some);
        let rule = has_rows.then(|| op.indices(&types, &self.program.types_of(&node.outputs)));
        let Some(indices) = rule.flatten() else { return Ok(None) };

        let is_batch = |index: &&Index| {
            !index.needs_band && rows.iter().zip(&index.inputs).all(|(rows, along)| rows.is_none() || rows == along)
        };
        match indices.iter().find(is_batch).map(|index| index.outputs[0]) {
            None => Err(self.refusal(node, "it mixes the rows of a batch, and a shard has only its own")),
            Some(Sharding::Partial(Reduction::Product)) => {
                Err(self.refusal(node, "a product over the batch is not supported, but a sum of logarithms is"))
            }
            Some(Sharding::Partial(reduction)) => Ok(Some(reduction)),
            Some(Sharding::Split(_) | Sharding::Whole) => Ok(None),
        }
    }

    /// Follows a batch axis that a reshape has joined with the axes before it.
    fn follow(&mut self, b: &Builder, node: &Node, inputs: &[Value], output: Value) -> Result<()> {
        let outer = |value: Value| {
            Some(b.shape(value)[..self.rows(value)?].iter().map(|dim| dim.fixed()).product::<Option<usize>>())
        };
        let moved = node.op::<Reshape>().is_some()
            && outer(inputs[0]).zip(outer(output)).is_some_and(|(before, after)| before != after);
        let was = inputs.iter().any(|input| self.interleaved.contains(input));
        let is_named = batch_axis(b.ty(output)).is_some();
        if (moved && is_named && !was) || (was && node.op::<Dropout>().is_some()) {
            return Err(self.refusal(
                node,
                "a reshape has put rows of the batch between one another, unless the batch axis comes first",
            ));
        }
        self.interleaved.extend(((moved || was) && !is_named && self.rows(output).is_some()).then_some(output));
        Ok(())
    }

    fn node(&mut self, rewriter: &mut Rewriter, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
        let makes_rows = |node: &Node| node.outputs.iter().any(|&output| batch_axis(self.program.ty(output)).is_some());
        let shared = !inputs.iter().any(|input| self.kinds.contains_key(input))
            && !node.contains(&|node| makes_rows(node) || node.op::<BatchNorm>().is_some());
        let rows = inputs.first().and_then(|&first| self.rows(first));
        let from_rows = inputs.iter().any(|&input| self.rows(input).is_some());
        let mut combined = None;
        match &node.operation {
            _ if shared => return self.copy(rewriter, node, inputs, false),
            Operation::Gradients => return self.gradients(rewriter.b, node, inputs),
            Operation::Store(_) if from_rows => {
                return Err(self.refusal(node, "a variable cannot hold one shard's rows"));
            }
            Operation::Store(_) => return self.copy(rewriter, node, inputs, false),
            Operation::Compute(op) => {
                combined = self.reduction(rewriter.b, node, &**op, inputs)?;
                if from_rows && op.downcast::<Across>().is_some() {
                    return Err(self.refusal(node, "the replicas have different numbers of rows"));
                }
            }
            _ => {}
        }
        if let Some(extent) = node.op::<Extent>().filter(|extent| rows.is_some_and(|axis| extent.axes.contains(&axis)))
        {
            return rewriter.b.apply_all(BatchExtent(extent.clone()), inputs);
        }
        if node.op::<Extent>().is_some() || node.op::<BatchExtent>().is_some() {
            return self.copy(rewriter, node, inputs, false);
        }
        let inputs: Vec<Value> =
            inputs.iter().map(|&input| self.enter(rewriter.b, input, REPEATED)).collect::<Result<_>>()?;
        rewriter.b.inherit(node);
        let outputs = if let Some(&dropout) = node.op::<Dropout>() {
            rewriter.b.apply_all(Dropout { batch_axis: rows, ..dropout }, &inputs)?
        } else if let Some(&random) = node.op::<RandomLike>() {
            rewriter.b.apply_all(RandomLike { batch_axis: rows, ..random }, &inputs)?
        } else {
            self.copy(rewriter, node, &inputs, true)?
        };
        if let Some(reduction) = combined {
            return rewriter.b.apply_all(Combine(reduction), &outputs);
        }
        for &output in &outputs {
            self.claim(rewriter.b, output, from_rows);
            self.follow(rewriter.b, node, &inputs, output)?;
        }
        Ok(outputs)
    }

    /// Adds a node as it is. With `own`, its blocks run in each shard.
    fn copy(&mut self, rewriter: &mut Rewriter, node: &Node, inputs: &[Value], own: bool) -> Result<Vec<Value>> {
        rewriter.copy_with(node, inputs, |rewriter, block| {
            if !own {
                return self.block(rewriter, block);
            }
            let passed = &inputs[inputs.len() - block.arguments.len()..];
            for (argument, &passed) in rewriter.images.of(&block.arguments).into_iter().zip(passed) {
                self.claim(rewriter.b, argument, self.rows(passed).is_some());
            }
            let results = self.block(rewriter, block)?;
            results.into_iter().map(|result| self.enter(rewriter.b, result, 0)).collect()
        })
    }

    /// The shards' own form of a value. They repeat up to `depth` of the ops that have made it.
    fn enter(&mut self, b: &mut Builder, value: Value, depth: usize) -> Result<Value> {
        if self.kinds.contains_key(&value) || !b.dtype(value).is_float() || b.as_constant(value).is_some() {
            return Ok(value);
        }
        if let Some(&spread) = self.spread.get(&value) {
            return Ok(spread);
        }
        let repeatable = |node: &&Node| {
            let meets =
                node.op::<Combine>().is_some() || node.op::<MeanOfShards>().is_some() || node.op::<Across>().is_some();
            matches!(node.operation, Operation::Compute(_)) && node.outputs.len() == 1 && !meets
        };
        let own =
            match b.producer(value).filter(|_| depth > 0 && !self.sources.contains(&value)).filter(repeatable).cloned()
            {
                Some(node) => {
                    let inputs: Vec<Value> =
                        node.inputs.iter().map(|&input| self.enter(b, input, depth - 1)).collect::<Result<_>>()?;
                    b.inherit(&node);
                    b.add(node.operation, &inputs, Vec::new())?[0]
                }
                None => b.apply(Spread, &[value])?,
            };
        self.kinds.insert(own, Kind::Own);
        self.spread.insert(value, own);
        Ok(own)
    }

    fn gradients(&mut self, b: &mut Builder, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
        if b.is_nested() {
            return Err(self.refusal(node, "gradients are summed over shards only outside of cond and while"));
        }
        let loss = self.fetch(b, inputs[0])?;
        let mut gradients = b.gradients(loss, &inputs[1..])?;
        for (gradient, source) in gradients.iter_mut().zip(&inputs[1..]) {
            match self.kinds.get(source) {
                Some(Kind::Own) => *gradient = b.apply(Combine(Reduction::Sum), &[*gradient])?,
                Some(&rows) => _ = self.kinds.insert(*gradient, rows),
                None => {}
            }
        }
        Ok(gradients)
    }

    /// A value as the whole batch has it. A number that each shard has by itself is taken to be a mean over rows.
    fn fetch(&mut self, b: &mut Builder, value: Value) -> Result<Value> {
        ensure!(
            !self.interleaved.contains(&value),
            Invalid,
            "cannot fetch {} from several shards: a reshape has put rows of the batch between one another; reshape it back first",
            b.ty(value)
        );
        match self.kinds.get(&value) {
            Some(Kind::Own) if b.dtype(value).is_float() => b.apply(MeanOfShards, &[value]),
            Some(&Kind::Rows(axis)) => b.apply(Join(axis), &[value]),
            _ => Ok(value),
        }
    }
}
