//! Has a shard's program gather the weights that the replicas have shared out, shortly before it uses them.
//!
//! The nodes that use weights fall into *visits* to one [unit](Units) after another. Each visit gathers what it needs,
//! and does so when the one before begins. Nothing of a weight is kept from one visit to the next, not even its transpose.
//! The visits follow from the order of the nodes and from the units, so all replicas have the same.

mod units;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use polyreme_core::Result;
use polyreme_core::ir::{Direction, Node, Operation, Program, Rewriter, Type, Value, VariableId};
use polyreme_core::ops::{Op, Reshard};
use polyreme_core::passes::prune;
pub(crate) use units::Units;

use super::Dataflow;
use crate::mesh::MeshPosition;
use crate::schedule::{is_collective, updating_nodes};

/// Gives some loaded weights whole. The scheduler loads their slices instead, and makes a collective of it.
#[derive(Debug)]
pub(crate) struct Assemble {
    /// Counts those of one program.
    pub number: usize,
}

impl Op for Assemble {
    fn name(&self) -> &str {
        "assemble"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(inputs.iter().map(|&ty| ty.clone()).collect())
    }
}

/// For each value that is a wanted variable, or as large a function of just one: that variable's load.
fn forms(flow: &Dataflow, is_wanted: &dyn Fn(VariableId) -> bool) -> HashMap<Value, Value> {
    let elements = |value: Value| {
        let ty = flow.program.ty(value);
        ty.shape.is_fixed().then(|| ty.elements())
    };
    let is_constant = |input: &&Value| matches!(flow.maker(**input).operation, Operation::Constant(_));
    let mut forms = HashMap::new();
    for node in flow.nodes {
        let &[output] = &node.outputs[..] else { continue };
        match node.operation {
            Operation::Load(id) if is_wanted(id) => _ = forms.insert(output, output),
            Operation::Compute(_) if !is_collective(node) && node.op() != Some(&Reshard::Sum) => {
                let mut loads = node.inputs.iter().filter(|input| !is_constant(input)).map(|input| forms.get(input));
                if let Some(Some(&load)) = loads.next()
                    && loads.all(|other| other == Some(&load))
                    && elements(output) == elements(load)
                {
                    forms.insert(output, load);
                }
            }
            _ => {}
        }
    }
    forms
}

/// A stage's forward or backward pass. Without stages there is only one lane.
type Lane = Option<(Option<usize>, Direction)>;

struct Visit {
    /// The position of its first node.
    first: usize,
    lane: Lane,
    direction: Direction,
    units: BTreeSet<usize>,
    loads: BTreeSet<Value>,
    /// What it has gathered, and made of that.
    images: HashMap<Value, Value>,
}

struct Assembler<'a> {
    flow: &'a Dataflow<'a>,
    mesh: &'a MeshPosition,
    forms: HashMap<Value, Value>,
    visits: Vec<Visit>,
    /// For the position of each node that needs whole weights, its visit. The results count as a last node.
    visit_of: HashMap<usize, usize>,
    gathers: usize,
}

pub(super) fn assemble(program: &Program, mesh: &MeshPosition) -> Result<Program> {
    let flow = Dataflow::new(program);
    let forms = forms(&flow, &|id| mesh.placement.units.of(program.variable(id)).is_some());
    let mut assembler =
        Assembler { flow: &flow, mesh, forms, visits: Vec::new(), visit_of: HashMap::new(), gathers: 0 };
    assembler.find_visits(&updating_nodes(&flow, mesh));
    assembler.add_vectors();

    // For a position, the visits whose gathers start there.
    let mut starts = HashMap::<usize, Vec<usize>>::new();
    let mut previous = HashMap::new();
    for (number, visit) in assembler.visits.iter().enumerate() {
        let start = previous.insert(visit.lane, visit.first).unwrap_or(visit.first);
        starts.entry(start).or_default().push(number);
    }

    let assembled = program.rebuild(|rewriter| {
        let mut inputs = |rewriter: &mut Rewriter, at: usize, old: &[Value]| {
            for &visit in starts.get(&at).into_iter().flatten() {
                assembler.gather(rewriter, visit)?;
            }
            old.iter().map(|&value| assembler.image(rewriter, at, value)).collect::<Result<Vec<_>>>()
        };
        for (at, node) in flow.nodes.iter().enumerate() {
            let is_loaded = node.outputs.first().is_some_and(|&output| rewriter.images.get(output).is_some());
            if !is_loaded {
                let inputs = inputs(rewriter, at, &node.inputs)?;
                rewriter.copy_with(node, &inputs, Rewriter::copy_block)?;
            }
        }
        inputs(rewriter, flow.nodes.len(), &program.main().results)
    });
    assembled.map(prune)
}

impl Assembler<'_> {
    fn variable(&self, load: Value) -> VariableId {
        self.flow.source(load).expect("it is a load")
    }

    fn unit(&self, load: Value) -> usize {
        self.mesh.placement.units.of(self.flow.program.variable(self.variable(load))).expect("only those have forms")
    }

    /// The `updating` nodes work on slices.
    fn find_visits(&mut self, updating: &HashSet<usize>) {
        let flow = self.flow;
        for (at, node) in flow.nodes.iter().enumerate() {
            let is_form = node.outputs.first().is_some_and(|output| self.forms.contains_key(output));
            if !is_form && !updating.contains(&at) {
                self.note_use(at, &node.inputs, Some(node));
            }
        }
        self.note_use(flow.nodes.len(), &flow.program.main().results, None);
    }

    fn note_use(&mut self, at: usize, inputs: &[Value], node: Option<&Node>) {
        let loads = Vec::from_iter(inputs.iter().filter_map(|input| self.forms.get(input).copied()));
        if loads.is_empty() {
            return;
        }
        let units = BTreeSet::from_iter(loads.iter().map(|&load| self.unit(load)));
        let direction = node.map(|node| node.direction).unwrap_or_default();
        let lane = (self.mesh.stage_count() > 1).then(|| (node.and_then(|node| node.place), direction));

        let goes_on = self.visits.last().is_some_and(|visit| visit.lane == lane && units.is_subset(&visit.units));
        if !goes_on {
            self.visits.push(Visit {
                first: at,
                lane,
                direction,
                units,
                loads: BTreeSet::new(),
                images: HashMap::new(),
            });
        }
        let number = self.visits.len() - 1;
        self.visits[number].loads.extend(loads);
        self.visit_of.insert(at, number);
    }

    /// No gradient needs a bias, but recomputing a layer does. So the backward pass gathers its units' vectors too.
    fn add_vectors(&mut self) {
        let mut vectors = HashMap::<usize, BTreeSet<Value>>::new();
        for &load in self.visits.iter().flat_map(|visit| &visit.loads) {
            if self.flow.program.ty(load).rank() == 1 {
                vectors.entry(self.unit(load)).or_default().insert(load);
            }
        }
        for visit in self.visits.iter_mut().filter(|visit| visit.direction == Direction::Backward) {
            visit.loads.extend(visit.units.iter().filter_map(|unit| vectors.remove(unit)).flatten());
        }
    }

    fn gather(&mut self, rewriter: &mut Rewriter, visit: usize) -> Result<()> {
        let visit = &mut self.visits[visit];
        let mut by_place = BTreeMap::<Option<usize>, Vec<Value>>::new();
        for &load in &visit.loads {
            if rewriter.images.get(load).is_none() {
                rewriter.copy(self.flow.maker(load))?;
            }
            by_place.entry(self.flow.maker(load).place).or_default().push(load);
        }

        for loads in by_place.into_values() {
            rewriter.b.inherit(self.flow.maker(loads[0]));
            rewriter.b.direction = visit.direction;
            let whole = rewriter.b.apply_all(Assemble { number: self.gathers }, &rewriter.images.of(&loads))?;
            visit.images.extend(loads.into_iter().zip(whole));
            self.gathers += 1;
        }
        Ok(())
    }

    /// What the node at a position gets for an old value.
    fn image(&mut self, rewriter: &mut Rewriter, at: usize, value: Value) -> Result<Value> {
        let Some(&visit) = self.visit_of.get(&at).filter(|_| self.forms.contains_key(&value)) else {
            return Ok(rewriter.images.one(value));
        };
        if let Some(&image) = self.visits[visit].images.get(&value) {
            return Ok(image);
        }

        let maker = self.flow.maker(value);
        let inputs = maker.inputs.iter().map(|&input| self.image(rewriter, at, input)).collect::<Result<Vec<_>>>()?;
        rewriter.b.inherit(maker);
        rewriter.b.direction = self.flow.nodes.get(at).map_or(maker.direction, |user| user.direction);
        let image = rewriter.b.add(maker.operation.clone(), &inputs, Vec::new())?[0];
        self.visits[visit].images.insert(value, image);
        Ok(image)
    }
}
