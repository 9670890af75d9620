//! Joins elementwise ops that follow one another, also across reshapes. It changes no bit.
//!
//! Only neighbours are joined, once the small ops between them have gone ahead, so no value lives much longer for it.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::Result;
use crate::ir::{Block, Node, Operation, Program, Rewriter, Value};
use crate::ops::{Formula, Fused, Link};

/// Joins the chains of a compiled program.
pub fn fuse(mut program: Program) -> Result<Program> {
    let nodes = std::mem::take(&mut program.main.nodes);
    program.main.nodes = small_ops_first(&program, nodes);
    let program = &program;
    let mut last_uses = HashMap::new();
    let mut blocks = vec![program.main()];
    while let Some(block) = blocks.pop() {
        for (position, node) in block.nodes.iter().enumerate() {
            last_uses.extend(node.inputs.iter().map(|&input| (input, position)));
            blocks.extend(&node.blocks);
        }
        last_uses.extend(block.results.iter().map(|&result| (result, usize::MAX)));
    }
    let fuser = Fuser { program, last_uses };
    program.rebuild(|rewriter| fuser.block(rewriter, program.main()))
}

/// Holds elementwise ops back while much smaller ops pass that do not need them, such as a batch norm's on its statistics.
fn small_ops_first(program: &Program, nodes: Vec<Node>) -> Vec<Node> {
    /// An op is small if each operand has at most one part in so many of the held ops' elements.
    const RATIO: usize = 4;
    let mut ordered = Vec::with_capacity(nodes.len());
    let mut held = Vec::new();
    let mut held_values = HashSet::new();
    let mut held_elements = 0;
    for node in nodes {
        let follows = node.inputs.iter().any(|input| held_values.contains(input));
        let is_small = |value: &Value| RATIO * program.ty(*value).elements() <= held_elements;
        let computes_little =
            matches!(node.operation, Operation::Compute(_)) && node.inputs.iter().chain(&node.outputs).all(is_small);
        if !follows && (is_free(&node) || computes_little) {
            ordered.push(node);
            continue;
        }
        let elements = formula(&node).map(|_| program.ty(node.outputs[0]).elements());
        if !node.is_view() && elements != Some(held_elements) {
            ordered.append(&mut held);
            held_values.clear();
            held_elements = elements.unwrap_or(0);
        }
        if node.is_view() || elements.is_some() {
            held_values.extend(node.outputs.iter().copied());
            held.push(node);
        } else {
            ordered.push(node);
        }
    }
    ordered.append(&mut held);
    ordered
}

/// Whether a node takes no kernel.
fn is_free(node: &Node) -> bool {
    let moves_nothing = matches!(
        node.operation,
        Operation::Constant(_) | Operation::Input(_) | Operation::Load(_) | Operation::Store(_)
    );
    moves_nothing || node.is_view()
}

/// A value from outside a chain, and the runs of the chain's elements over which it repeats.
type Source = (Value, Vec<[usize; 2]>);

#[derive(Default)]
struct Chain<'a> {
    nodes: Vec<&'a Node>,
    elements: usize,
    sources: Vec<Source>,
    /// The strides at which some source begins or ends to repeat. Each divides the next, so they make a shape.
    cuts: BTreeSet<usize>,
}

impl Chain<'_> {
    fn makes(&self, value: &Value) -> bool {
        self.nodes.iter().any(|node| node.outputs[0] == *value)
    }
}

struct Fuser<'a> {
    program: &'a Program,
    last_uses: HashMap<Value, usize>,
}

fn formula(node: &Node) -> Option<Formula> {
    if let Operation::Compute(op) = &node.operation { Formula::of(&**op) } else { None }
}

impl Fuser<'_> {
    fn block(&self, rewriter: &mut Rewriter, block: &Block) -> Result<Vec<Value>> {
        let mut chain = Chain::default();
        for (position, node) in block.nodes.iter().enumerate() {
            let follows = node.inputs.iter().any(|input| chain.makes(input));
            if node.is_view() && follows {
                chain.nodes.push(node);
            } else if is_free(node) && !follows {
                self.copy(rewriter, node)?;
            } else if !self.extend(&mut chain, node) {
                self.end(rewriter, std::mem::take(&mut chain), position)?;
                if !self.extend(&mut chain, node) {
                    self.copy(rewriter, node)?;
                }
            }
        }
        self.end(rewriter, chain, block.nodes.len())?;
        Ok(rewriter.images.of(&block.results))
    }

    fn source(&self, node: &Node, input: Value) -> Source {
        let own = self.program.ty(input).shape.sizes();
        let all = self.program.ty(node.outputs[0]).shape.sizes();
        let mut runs = Vec::<[usize; 2]>::new();
        let mut stride = 1;
        for (&size, &own) in
            all.iter().rev().zip(own.iter().rev().chain(std::iter::repeat(&1))).filter(|(size, _)| **size > 1)
        {
            match runs.last_mut() {
                _ if own > 1 => {}
                Some(last) if last[1] == stride => last[1] *= size,
                _ => runs.push([stride, stride * size]),
            }
            stride *= size;
        }
        (input, runs)
    }

    /// Adds a node to a chain, if it fits.
    fn extend<'a>(&self, chain: &mut Chain<'a>, node: &'a Node) -> bool {
        let Some(elements) = formula(node).map(|_| self.program.ty(node.outputs[0]).elements()) else { return false };
        let mut sources = chain.sources.clone();
        let mut cuts = chain.cuts.clone();
        for source in node.inputs.iter().filter(|input| !chain.makes(input)).map(|&input| self.source(node, input)) {
            cuts.extend(source.1.as_flattened());
            sources.extend((!sources.contains(&source)).then_some(source));
        }
        cuts.extend([1, elements]);
        let fits = elements > 0
            && (chain.nodes.is_empty() || chain.elements == elements)
            && cuts.iter().is_sorted_by(|a, b| **b % **a == 0);
        let fits = fits && chain.nodes.len() < Fused::MAX_LINKS && sources.len() <= Fused::MAX_INPUTS;
        if fits {
            chain.nodes.push(node);
            chain.elements = elements;
            chain.sources = sources;
            chain.cuts = cuts;
        }
        fits
    }

    /// Adds a chain that ends before `position`.
    fn end(&self, rewriter: &mut Rewriter, Chain { nodes, sources, cuts, .. }: Chain, position: usize) -> Result<()> {
        if nodes.iter().filter_map(|node| formula(node)).count() < 2 {
            return nodes.into_iter().try_for_each(|node| self.copy(rewriter, node));
        }
        let mut numbers = HashMap::<Value, usize>::new();
        let mut links = Vec::new();
        for node in &nodes {
            let number = |&input: &Value| {
                numbers
                    .get(&input)
                    .copied()
                    .or_else(|| sources.iter().position(|source| *source == self.source(node, input)))
            };
            let (operands, output): (Vec<usize>, _) =
                (node.inputs.iter().filter_map(number).collect(), node.outputs[0]);
            numbers.insert(output, formula(node).map_or(operands[0], |_| sources.len() + links.len()));
            links.extend(formula(node).map(|formula| Link { formula, operands, dtype: self.program.ty(output).dtype }));
        }
        let wanted: Vec<Value> = nodes
            .iter()
            .map(|node| node.outputs[0])
            .filter(|output| self.last_uses.get(output) >= Some(&position))
            .collect();
        let results = Vec::from_iter(wanted.iter().map(|output| numbers[output]).collect::<BTreeSet<_>>());
        let cuts = Vec::from_iter(cuts);
        let sizes =
            |repeats: &[[usize; 2]]| -> Vec<usize> {
                cuts.windows(2)
                    .rev()
                    .map(|axis| {
                        if repeats.iter().any(|run| (run[0]..run[1]).contains(&axis[0])) {
                            1
                        } else {
                            axis[1] / axis[0]
                        }
                    })
                    .collect()
            };
        rewriter.b.inherit(nodes[0]);
        let inputs: Vec<Value> = sources
            .iter()
            .map(|(value, repeats)| rewriter.b.reshape(rewriter.images.one(*value), &sizes(repeats)))
            .collect::<Result<_>>()?;
        let outputs =
            rewriter.b.apply_all(Fused::new(links, results.clone(), crate::ir::Shape::fixed(&sizes(&[]))), &inputs)?;
        for value in wanted {
            let output = outputs[results.partition_point(|&result| result < numbers[&value])];
            let shaped = rewriter.b.reshape(output, &self.program.ty(value).shape)?;
            rewriter.images.bind(&[value], &[shaped]);
        }
        Ok(())
    }

    fn copy(&self, rewriter: &mut Rewriter, node: &Node) -> Result<()> {
        let inputs = rewriter.images.of(&node.inputs);
        rewriter.copy_with(node, &inputs, |rewriter, inner| self.block(rewriter, inner)).map(drop)
    }
}
