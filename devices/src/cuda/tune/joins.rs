//! Joins a norm with the residual sum beside it, and a product with its activation.

use std::collections::HashMap;
use std::sync::Arc;

use polyreme_core::ir::{Node, Operation, Program, Rewriter, Value};
use polyreme_core::ops::{Binary, Cast, LayerNorm, LayerNormGrad, MatMul, Mixed, Op, RmsNorm, RmsNormGrad, Unary};
use polyreme_core::passes::Passes;
use polyreme_core::{DType, Result};

use crate::cuda::joined::{Activated, WithResidual};

/// An op that takes a node's place, and gives values of other nodes too.
struct Join {
    op: Arc<dyn Op>,
    /// The first and the residual are read in the shape of the node's first input.
    inputs: Vec<Value>,
    residual: Option<Value>,
    outputs: Vec<Value>,
}

/// Who makes and who uses the values of the outermost block.
struct Flow<'a> {
    program: &'a Program,
    nodes: &'a [Node],
    makers: HashMap<Value, usize>,
    users: HashMap<Value, Vec<usize>>,
}

pub(super) fn join(program: Program, passes: Passes) -> Result<Program> {
    let flow = Flow::new(&program);
    let mut joins = HashMap::new();
    for (at, node) in flow.nodes.iter().enumerate() {
        let Operation::Compute(op) = &node.operation else { continue };
        let inner = Mixed::inner(&**op);
        let join = if inner.downcast::<LayerNorm>().is_some() || inner.downcast::<RmsNorm>().is_some() {
            flow.norm_of_sum(at, op)
        } else if inner.downcast::<LayerNormGrad>().is_some() || inner.downcast::<RmsNormGrad>().is_some() {
            flow.sum_of_gradient(at, op)
        } else if inner.downcast::<MatMul>().is_some() && !passes.same_bits {
            // The library may then sum in another order, and a stage may end between the two.
            flow.activated(at, op)
        } else {
            None
        };
        joins.extend(join.map(|join| (at, join)));
    }
    if joins.is_empty() {
        return Ok(program);
    }
    program.rebuild(|rewriter| {
        for (at, node) in flow.nodes.iter().enumerate() {
            if let Some(join) = joins.get(&at) {
                flow.add(rewriter, at, join)?;
            } else if node.outputs.first().is_none_or(|&output| rewriter.images.get(output).is_none()) {
                rewriter.copy(node)?;
            }
        }
        Ok(rewriter.images.of(&program.main().results))
    })
}

impl<'a> Flow<'a> {
    fn new(program: &'a Program) -> Self {
        let nodes = &program.main().nodes[..];
        let mut makers = HashMap::new();
        let mut users = HashMap::<Value, Vec<usize>>::new();
        for (at, node) in nodes.iter().enumerate() {
            makers.extend(node.outputs.iter().map(|&output| (output, at)));
            for &input in &node.inputs {
                users.entry(input).or_default().push(at);
            }
        }
        for &result in &program.main().results {
            users.entry(result).or_default().push(nodes.len());
        }
        Self { program, nodes, makers, users }
    }

    fn dtype(&self, value: Value) -> DType {
        self.program.ty(value).dtype
    }

    fn maker(&self, value: Value) -> &'a Node {
        &self.nodes[self.makers[&value]]
    }

    /// The value that this one is a view of, or itself.
    fn root(&self, value: Value) -> Value {
        let maker = self.maker(value);
        if maker.is_view() { self.root(maker.inputs[0]) } else { value }
    }

    /// The positions of the nodes that read a value or a view of it. That of a result is past the end.
    fn readers(&self, value: Value) -> Vec<usize> {
        let mut readers = Vec::new();
        for &at in self.users.get(&value).into_iter().flatten() {
            match self.nodes.get(at).filter(|node| node.is_view()) {
                Some(view) => readers.extend(self.readers(view.outputs[0])),
                None => readers.push(at),
            }
        }
        readers
    }

    fn sole_reader(&self, value: Value) -> Option<&'a Node> {
        let [at] = self.readers(value)[..] else { return None };
        self.nodes.get(at)
    }

    /// For a value of `dtype`, what a cast has made it of, if there is one. Ops on `bf16` have casts around them.
    fn before_cast(&self, value: Value, dtype: DType) -> Option<Value> {
        let root = self.root(value);
        if self.dtype(root) == dtype {
            return Some(root);
        }
        let cast = self.maker(root);
        cast.op::<Cast>()?;
        Some(self.root(cast.inputs[0])).filter(|&source| self.dtype(source) == dtype)
    }

    /// A value in `dtype`, if it has that, or if its only use is a cast to that.
    fn after_cast(&self, value: Value, dtype: DType) -> Option<Value> {
        if self.dtype(value) == dtype {
            return Some(value);
        }
        let cast = self.sole_reader(value)?;
        (cast.op::<Cast>()?.to == dtype).then_some(cast.outputs[0])
    }

    /// The two tensors like `sum` that it is the sum of.
    fn terms(&self, sum: Value) -> Option<[Value; 2]> {
        let ty = self.program.ty(sum);
        let wide = if ty.dtype == DType::Bf16 { DType::F32 } else { ty.dtype };
        let exact = self.before_cast(sum, wide)?;
        let add = self.maker(exact);
        if add.op() != Some(&Binary::Add) || self.after_cast(exact, ty.dtype) != Some(self.root(sum)) {
            return None;
        }
        let term = |input: Value| {
            self.before_cast(input, ty.dtype).filter(|&term| self.program.ty(term).elements() == ty.elements())
        };
        Some([term(add.inputs[0])?, term(add.inputs[1])?])
    }

    fn norm_of_sum(&self, at: usize, norm: &Arc<dyn Op>) -> Option<Join> {
        let node = &self.nodes[at];
        let sum = self.root(node.inputs[0]);
        let [x, residual] = self.terms(sum)?;
        self.readers(sum).iter().all(|&reader| reader >= at).then(|| Join {
            op: Arc::new(WithResidual::before(norm.clone())),
            inputs: [&[x], &node.inputs[1..]].concat(),
            residual: Some(residual),
            outputs: [&node.outputs[..], &[sum]].concat(),
        })
    }

    fn sum_of_gradient(&self, at: usize, gradient: &Arc<dyn Op>) -> Option<Join> {
        let node = &self.nodes[at];
        let own = node.outputs[0];
        let dtype = self.dtype(own);
        let wide = self.after_cast(own, if dtype == DType::Bf16 { DType::F32 } else { dtype })?;
        let sum = self.after_cast(*self.sole_reader(wide)?.outputs.first()?, dtype)?;
        let terms = self.terms(sum).filter(|terms| terms.contains(&own))?;
        let residual = terms.into_iter().find(|&term| self.makers[&term] < at)?;
        Some(Join {
            op: Arc::new(WithResidual::after(gradient.clone())),
            inputs: node.inputs.to_vec(),
            residual: Some(residual),
            outputs: [&[sum], &node.outputs[1..]].concat(),
        })
    }

    fn activated(&self, at: usize, product: &Arc<dyn Op>) -> Option<Join> {
        let node = &self.nodes[at];
        let own = node.outputs[0];
        let readers = self.readers(own);
        let mut first = self.nodes.get(*readers.iter().min()?)?;
        if first.op::<Cast>().is_some_and(|cast| cast.to == DType::F32) {
            first = self.sole_reader(first.outputs[0])?;
        }
        let &activation = first.op::<Unary>()?;
        let activated = self.after_cast(first.outputs[0], self.dtype(own))?;
        let keeps_product = readers.len() > 1;
        let is_known = activation == Unary::GeluTanh || (activation == Unary::Relu && !keeps_product);
        is_known.then(|| Join {
            op: Arc::new(Activated::new(product.clone(), activation, keeps_product)),
            inputs: node.inputs.to_vec(),
            residual: None,
            outputs: if keeps_product { vec![activated, own] } else { vec![activated] },
        })
    }

    fn add(&self, rewriter: &mut Rewriter, at: usize, join: &Join) -> Result<()> {
        let node = &self.nodes[at];
        rewriter.b.inherit(node);
        let shape = &self.program.ty(node.inputs[0]).shape;
        let mut inputs = rewriter.images.of(&join.inputs);
        inputs[0] = rewriter.b.reshape(inputs[0], shape)?;
        if let Some(residual) = join.residual {
            inputs.push(rewriter.b.reshape(rewriter.images.one(residual), shape)?);
        }
        let outputs = rewriter.b.add(Operation::Compute(join.op.clone()), &inputs, Vec::new())?;
        // What only led up to an output is still copied, and pruned afterwards.
        if !join.outputs.contains(&node.outputs[0]) {
            self.bind(rewriter, node.outputs[0], outputs[0])?;
        }
        for (&old, new) in join.outputs.iter().zip(outputs) {
            self.bind(rewriter, old, new)?;
        }
        Ok(())
    }

    /// Makes `new` stand for a value and its views.
    fn bind(&self, rewriter: &mut Rewriter, old: Value, new: Value) -> Result<()> {
        let shaped = rewriter.b.reshape(new, &self.program.ty(old).shape)?;
        rewriter.images.bind(&[old], &[shaped]);
        for view in self.users.get(&old).into_iter().flatten().filter_map(|&at| self.nodes.get(at)) {
            if view.is_view() {
                self.bind(rewriter, view.outputs[0], new)?;
            }
        }
        Ok(())
    }
}
