//! Gives each axis a number or a symbol, checks each node again, and lowers composite ops.
//!
//! It runs twice. First a recorded program is lowered with its free axes as symbols. Then, for each set of input shapes,
//! the compiled program is lowered again with none free, which binds them.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::ir::{Axes, AxisSizes, Block, Builder, Dim, Input, Node, Operation, Program, Rewriter, Type, Value};
use crate::ops::Identity;
use crate::{Result, bail, ensure};

/// A lowered program.
pub struct Lowered {
    /// The program.
    pub program: Program,
    /// Whether it only gives the predicate of a `cond` whose branches give different types. What follows that can be
    /// lowered only when the branch is known.
    pub is_predicate: bool,
}

/// The size of each named axis of a program's inputs, which have the `given` types.
pub fn axis_sizes(program: &Program, given: &[Option<Type>]) -> Result<AxisSizes> {
    let mut sizes = AxisSizes::new();
    for (Input { name, ty, .. }, own) in program.inputs.iter().zip(given) {
        let Some(own) = own else { continue };
        ensure!(ty.agrees_with(own), Invalid, "the input {name:?} must be {ty}, but it was given {own}");
        for (&dim, size) in ty.shape.iter().zip(own.shape.sizes()) {
            let Dim::Named(axis) = dim else { continue };
            let first = *sizes.entry(axis).or_insert(size);
            if first != size {
                let mut fed = program.inputs.iter().zip(given).filter(|(_, given)| given.is_some());
                let other = fed.find(|(input, _)| input.ty.shape.contains(&dim)).map_or(name, |(input, _)| &input.name);
                bail!(Invalid, "the axis {axis:?} is {first} in {other:?}, but {size} in {name:?}");
            }
        }
    }
    Ok(sizes)
}

/// Lowers a recorded program for inputs of the `given` types. `branches` says which branch each `cond` takes whose
/// branches give different types, as far as that is known.
pub fn lower(program: &Program, given: &[Option<Type>], axes: Arc<Axes>, branches: &[bool]) -> Result<Lowered> {
    let inputs =
        program.inputs.iter().zip(given).map(|(input, given)| Some(lowered_type(input, given.as_ref()?, &axes)));
    let mut b = Builder::like(program).with_inputs(&Vec::from_iter(inputs), axes.clone());
    let mut lowering = Lowering { program, given, sources: FxHashSet::default(), branches, predicate: None };
    lowering.find_sources(&program.main);
    let results = lowering.block(&mut Rewriter::new(&mut b), &program.main);
    let Some(predicate) = lowering.predicate else {
        return Ok(Lowered { program: b.finish(&results?)?, is_predicate: false });
    };
    let program = b.finish(&[predicate])?;
    // It is run to find the branch, and run again with the rest, and a race could go otherwise then.
    ensure!(
        !program.main.communicates(),
        Invalid,
        "after a go block or a channel, both branches of a cond must give the same types"
    );
    Ok(Lowered { program, is_predicate: true })
}

/// A lowered program with numbers for its free axes, for inputs of the `given` types.
pub fn bind(program: &Program, given: &[Option<Type>], sizes: AxisSizes) -> Result<Program> {
    let mut b = Builder::like(program).with_inputs(given, Arc::new(Axes::new(sizes, |_| false)));
    let results = Rewriter::new(&mut b).copy_block(&program.main)?;
    b.finish(&results)
}

fn lowered_type(input: &Input, given: &Type, axes: &Axes) -> Type {
    let axis = |(&declared, &given): (&Dim, &Dim)| match declared {
        Dim::Named(name) => axes.size_of(name).and_then(|size| size.dim()).unwrap_or(given),
        _ => given,
    };
    let shape = input.ty.shape.iter().zip(&*given.shape).map(axis).collect();
    Type { dtype: given.dtype, shape }
}

struct Lowering<'a> {
    program: &'a Program,
    given: &'a [Option<Type>],
    /// The values that a gradient is taken with respect to. Each is wrapped in an identity, so that no later pass merges
    /// it with another value or goes around it.
    sources: FxHashSet<Value>,
    /// The branches that are known and have not been taken yet.
    branches: &'a [bool],
    /// The predicate of the first `cond` that needs its branch known, and has not.
    predicate: Option<Value>,
}

impl Lowering<'_> {
    fn find_sources(&mut self, block: &Block) {
        for node in &block.nodes {
            if let Operation::Gradients = node.operation {
                self.sources.extend(&node.inputs[1..]);
            }
            for inner in &node.blocks {
                self.find_sources(inner);
            }
        }
    }

    fn block(&mut self, rewriter: &mut Rewriter, block: &Block) -> Result<Vec<Value>> {
        self.wrap_sources(rewriter, &block.arguments)?;
        for node in &block.nodes {
            if let Operation::Input(index) = node.operation
                && self.given[index].is_none()
            {
                let Input { name, ty, .. } = &self.program.inputs[index];
                bail!(Invalid, "the input {name:?} is needed, but was not fed; feed it an array of {ty}");
            }
            self.node(rewriter, node)?;
            self.wrap_sources(rewriter, &node.outputs)?;
        }
        Ok(rewriter.images.of(&block.results))
    }

    fn wrap_sources(&self, rewriter: &mut Rewriter, values: &[Value]) -> Result<()> {
        for &source in values.iter().filter(|value| self.sources.contains(value)) {
            let wrapped = rewriter.b.apply(Identity { differentiable: true }, &[rewriter.images.one(source)])?;
            rewriter.images.bind(&[source], &[wrapped]);
        }
        Ok(())
    }

    fn node(&mut self, rewriter: &mut Rewriter, node: &Node) -> Result<()> {
        let inputs = rewriter.images.of(&node.inputs);
        rewriter.b.disagreed = false;
        let Err(error) = rewriter.copy_with(node, &inputs, |rewriter, inner| self.block(rewriter, inner)) else {
            return Ok(());
        };
        if !rewriter.b.disagreed {
            return Err(error);
        }
        if !matches!(node.operation, Operation::Cond) {
            rewriter.b.disagreed = false;
            let name = node.operation.name();
            let headline = format!("inside {name}{}, both branches of a cond must give the same types", node.origin);
            return Err(error.context(headline));
        }
        if rewriter.b.is_nested() {
            return Err(error);
        }
        let Some((&taken, later)) = self.branches.split_first() else {
            self.predicate = Some(inputs[0]);
            return Err(error);
        };
        self.branches = later;
        let branch = &node.blocks[usize::from(!taken)];
        rewriter.images.bind(&branch.arguments, &inputs[1..]);
        let outputs = self.block(rewriter, branch)?;
        rewriter.images.bind(&node.outputs, &outputs);
        Ok(())
    }
}
