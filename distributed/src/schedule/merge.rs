//! Copies the nodes of a replica's shards into one program, and turns their collectives into local sums and transfers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use polyreme_core::compiler::Request;
use polyreme_core::ir::{Block, Builder, Images, Input, Node, Operation, Program, Type, Value, VariableId};
use polyreme_core::ops::{
    Across, Binary, Combine, Concat, Join, Pattern, Random, Reduction, Rows, Slice, Spread, Transpose,
};
use polyreme_core::{DType, Result, ensure};

use super::slices;
use super::survey::is_collective;
use crate::collective::{Collective, Kind, Sum, between};
use crate::mesh::MeshPosition;
use crate::partition::{Assemble, batch_axis};
use crate::tree::Terms;

/// One shard's copy of a compiled program.
pub(crate) struct Copy<'a> {
    pub program: &'a Program,
    /// `None` if it stands in for a replica without rows, and adds nothing to any sum.
    pub shard: Option<usize>,
    rows: Range<usize>,
    pub images: Images,
}

impl<'a> Copy<'a> {
    pub fn new(program: &'a Program, shard: Option<usize>, rows: Range<usize>) -> Self {
        Self { program, shard, rows, images: Images::default() }
    }

    pub fn has(&self, node: &Node) -> bool {
        node.outputs.first().is_some_and(|&output| self.images.get(output).is_some())
    }
}

pub(super) struct Merger<'a> {
    pub b: Builder,
    pub mesh: &'a MeshPosition,
    pub copies: Vec<Copy<'a>>,
    /// The inputs as the program declares them.
    declared: &'a [Input],
    /// The rows of the whole batch.
    rows: usize,
    /// The outputs of each node, by its address, for given inputs. What needs no rows is computed once for all shards.
    computed: HashMap<(usize, Vec<Value>), Vec<Value>>,
    loaded: HashMap<VariableId, Value>,
    /// The weights that all shards use, by the number of their gather.
    assembled: HashMap<usize, Vec<Value>>,
}

impl<'a> Merger<'a> {
    pub fn new(mesh: &'a MeshPosition, request: Request<'a>, rows: usize, copies: Vec<Copy<'a>>) -> Self {
        let mut b = Builder::like(copies[0].program).with_inputs(request.inputs, Arc::default());
        slices::keep(&mut b, copies[0].program, mesh);
        let declared = request.program.inputs();
        Self {
            b,
            mesh,
            copies,
            declared,
            rows,
            computed: HashMap::new(),
            loaded: HashMap::new(),
            assembled: HashMap::new(),
        }
    }

    fn load(&mut self, id: VariableId) -> Result<Value> {
        Ok(match self.loaded.entry(id) {
            Entry::Occupied(loaded) => *loaded.get(),
            Entry::Vacant(missing) => *missing.insert(self.b.load(id)?),
        })
    }

    /// Loads a variable of which this replica keeps only these elements.
    pub fn load_slice(&mut self, id: VariableId, elements: &Range<usize>) -> Result<Value> {
        if !self.mesh.shard_weights && !self.loaded.contains_key(&id) {
            self.b.keep_slice(id, elements.clone());
        }
        self.load(id)
    }

    fn assemble(&mut self, copy: usize, node: &Node, number: usize, inputs: &[Value]) -> Result<Vec<Value>> {
        if let Some(whole) = self.assembled.get(&number) {
            let program = self.copies[copy].program;
            let is_alike = whole.iter().map(|&weight| self.b.ty(weight)).eq(program.types_of(&node.outputs));
            ensure!(is_alike, Invalid, "the model has other ops for another number of rows; use shards of one size");
            return Ok(whole.clone());
        }
        let whole = slices::gather(&mut self.b, self.copies[copy].program, self.mesh, node, inputs)?;
        if self.mesh.gathers_once() {
            self.assembled.insert(number, whole.clone());
        }
        Ok(whole)
    }

    /// Adds one shard's copy of a node that is no collective.
    pub fn emit(&mut self, copy: usize, node: &Node) -> Result<()> {
        let inputs = self.copies[copy].images.of(&node.inputs);
        let rows = self.copies[copy].rows.clone();
        let is_own = |node: &Node| node.op::<Random>().is_some_and(|random| random.rows.is_some());
        let key =
            (!self.b.is_nested() && !node.contains(&is_own)).then(|| (std::ptr::from_ref(node).addr(), inputs.clone()));
        self.b.inherit(node);
        if let Some(&Assemble { number }) = node.op() {
            let whole = self.assemble(copy, node, number, &inputs)?;
            self.copies[copy].images.bind(&node.outputs, &whole);
            return Ok(());
        }
        let outputs = match (&node.operation, node.op::<Random>()) {
            _ if node.op::<Spread>().is_some() => inputs,
            (&Operation::Input(index), _) => vec![self.input(copy, index)?],
            (&Operation::Load(id), _) => vec![self.load(id)?],
            (&Operation::Store(id), _) => {
                slices::store(&mut self.b, self.copies[copy].program, self.mesh, id, inputs[0])?;
                Vec::new()
            }
            (_, Some(random @ &Random { rows: Some(Rows { axis, .. }), .. })) => {
                let each = random.shape.sizes()[axis] / rows.len();
                let rows = Some(Rows { axis, before: each * rows.start, after: each * (self.rows - rows.end) });
                self.b.apply_all(Random { rows, ..random.clone() }, &inputs)?
            }
            _ => match key.as_ref().and_then(|key| self.computed.get(key)) {
                Some(outputs) => outputs.clone(),
                None => {
                    let outputs = self.together(&[(copy, node)])?;
                    self.computed.extend(key.map(|key| (key, outputs.clone())));
                    outputs
                }
            },
        };
        self.copies[copy].images.bind(&node.outputs, &outputs);
        Ok(())
    }

    fn input(&mut self, copy: usize, index: usize) -> Result<Value> {
        let Copy { program, shard, rows, .. } = &self.copies[copy];
        let Input { ty, reader, .. } = &self.declared[index];
        let given = self.b.add(Operation::Input(index), &[], Vec::new())?[0];
        let first = if reader.is_some() { self.mesh.share(self.mesh.shards()).rows(self.rows).start } else { 0 };
        match batch_axis(ty) {
            Some(_) if shard.is_none() => self.b.fill(ty.dtype, &program.inputs()[index].ty.shape.sizes(), 0.0),
            Some(axis) if self.b.sizes(given)[axis] != rows.len() => {
                self.b.apply(Slice::run(axis, rows.start - first, rows.len()), &[given])
            }
            _ => Ok(given),
        }
    }

    /// Adds one node for these shards' copies of it. Its blocks hold the nodes of all, so those can meet inside.
    fn together(&mut self, nodes: &[(usize, &Node)]) -> Result<Vec<Value>> {
        let (first, lead) = nodes[0];
        // A node's operands fall into groups, such as a loop's state and what it captures. Each group is joined.
        let groups = |node: &Node| match node.operation {
            Operation::While | Operation::Rewind => {
                let state = node.blocks[1].results.len();
                let carried = node.outputs.len() - node.blocks[1].results.len();
                [0..state, state..node.inputs.len() - carried, node.inputs.len() - carried..node.inputs.len()]
            }
            _ => [0..0, 0..node.inputs.len() - usize::from(matches!(node.operation, Operation::Cond)), 0..0],
        };
        let skip = usize::from(matches!(lead.operation, Operation::Cond));
        let operands: Vec<(usize, &Node, usize)> = (0..3)
            .flat_map(|group| {
                nodes.iter().flat_map(move |&(copy, node)| groups(node)[group].clone().map(move |at| (copy, node, at)))
            })
            .collect();
        let passed: Vec<Value> =
            operands.iter().map(|&(copy, node, at)| self.copies[copy].images.one(node.inputs[skip + at])).collect();
        let mut blocks = Vec::new();
        for index in 0..lead.blocks.len() {
            for (&(copy, node, at), argument) in operands.iter().zip(self.b.open(&passed)?) {
                self.copies[copy].images.bind(&node.blocks[index].arguments[at..=at], &[argument]);
            }
            self.in_step(&nodes.iter().map(|&(copy, node)| (copy, &node.blocks[index])).collect::<Vec<_>>())?;
            // The shards agree on whether a loop goes on.
            let speakers = if index == 0 && skip == 0 { &nodes[..1] } else { nodes };
            let results = speakers
                .iter()
                .flat_map(|&(copy, node)| self.copies[copy].images.of(&node.blocks[index].results))
                .collect();
            blocks.push(Block { results, ..self.b.close() });
        }
        self.b.inherit(lead);
        let inputs = [self.copies[first].images.of(&lead.inputs[..skip]), passed].concat();
        let outputs = self.b.add(lead.operation.clone(), &inputs, blocks)?;
        let mut next = outputs.iter();
        for later in [false, true] {
            for &(copy, node) in nodes {
                let (state, rest) = node.outputs.split_at(groups(node)[0].len());
                let own = if later { rest } else { state };
                self.copies[copy].images.bind(own, &next.by_ref().take(own.len()).copied().collect::<Vec<_>>());
            }
        }
        Ok(outputs.into_vec())
    }

    /// Adds the shards' copies of a nested block: each up to the next collective, and then that.
    fn in_step(&mut self, blocks: &[(usize, &Block)]) -> Result<()> {
        let mut rest: Vec<_> = blocks.iter().map(|(_, block)| block.nodes.iter()).collect();
        loop {
            let mut collective = Vec::new();
            for (&(copy, _), nodes) in blocks.iter().zip(&mut rest) {
                for node in nodes {
                    if is_collective(node) {
                        collective.push(node);
                        break;
                    }
                    self.emit(copy, node)?;
                }
            }
            if collective.is_empty() {
                return Ok(());
            }
            self.add_collective(&collective)?;
        }
    }

    /// Adds a collective, given each shard's node for it, and waits for its result.
    pub fn add_collective(&mut self, nodes: &[&Node]) -> Result<()> {
        let lead = nodes[0];
        let alike =
            nodes.len() == self.copies.len() && nodes.iter().all(|node| node.operation.name() == lead.operation.name());
        ensure!(
            alike,
            Invalid,
            "the model has other ops{} for another number of rows; use shards of one size",
            lead.origin
        );
        if !lead.blocks.is_empty() {
            return self.together(&nodes.iter().copied().enumerate().collect::<Vec<_>>()).map(drop);
        }
        self.b.inherit(lead);
        let inputs: Vec<Value> =
            nodes.iter().zip(&self.copies).map(|(node, copy)| copy.images.one(node.inputs[0])).collect();
        let output = if let Some(&Combine(reduction)) = lead.op() {
            let mut terms = self.terms();
            inputs.iter().enumerate().try_for_each(|(copy, &input)| self.add(&mut terms, reduction, copy, input))?;
            let subject = format!("a sum over the batch{}", lead.origin);
            let ty = self.b.ty(inputs[0]).clone();
            self.all_reduce(&[(&terms, ty)], reduction, subject)?[0]
        } else if let Some(&Join(axis)) = lead.op() {
            let to_front = Transpose::moving(self.b.rank(inputs[0]), axis, 0);
            let turn = |b: &mut Builder, order: &Transpose, x: Value| {
                if axis == 0 { Ok(x) } else { b.apply(order.clone(), &[x]) }
            };
            let moved: Vec<Value> =
                inputs.iter().map(|&input| turn(&mut self.b, &to_front, input)).collect::<Result<_>>()?;
            let joined = self.join(&moved)?;
            turn(&mut self.b, &to_front.inverse(), joined)?
        } else {
            across(&mut self.b, self.mesh, lead, inputs[0], self.copies[0].program.ty(lead.outputs[0]))?
        };
        nodes.iter().zip(&mut self.copies).for_each(|(node, copy)| copy.images.bind(&node.outputs, &[output]));
        Ok(())
    }

    /// A sum that has only the shards without rows so far.
    pub fn terms(&self) -> Terms<Value> {
        let mut terms = Terms::new(self.mesh.tree.as_ref().map(|_| self.mesh.shard_count()));
        for shard in self.mesh.shards().filter(|&shard| self.mesh.share(shard..shard + 1).rows(self.rows).is_empty()) {
            let Ok(()) = terms.add(shard, None, |a, _| Ok::<_, std::convert::Infallible>(a));
        }
        terms
    }

    pub fn add(&mut self, terms: &mut Terms<Value>, reduction: Reduction, copy: usize, term: Value) -> Result<()> {
        let op = Binary::of(reduction);
        // Truths have no arithmetic, but their bytes do.
        let mut plus = |a, b| {
            let dtype = self.b.dtype(a);
            let [a, b] = [a, b].map(|x| self.b.cast(x, if dtype == DType::Bool { DType::U8 } else { dtype }));
            self.b.apply(op, &[a?, b?]).and_then(|sum| self.b.cast(sum, dtype))
        };
        self.copies[copy].shard.map_or(Ok(()), |shard| terms.add(shard, Some(term), &mut plus))
    }

    /// The inputs of a collective that finishes these sums. A part without rows is a tensor that changes no bit.
    pub fn parts(&mut self, sums: &[(&Terms<Value>, Type)], reduction: Reduction) -> Result<(Sum, Vec<Value>)> {
        let mut inputs = Vec::new();
        for part in 0..sums[0].0.parts().count() {
            for (terms, ty) in sums {
                let neutral = match reduction {
                    Reduction::Max if ty.dtype != DType::Bool => f64::NEG_INFINITY,
                    Reduction::Min => f64::INFINITY,
                    _ => -0.0,
                };
                let own = *terms.parts().nth(part).expect("all sums have the same parts");
                inputs.push(own.map_or_else(|| self.b.fill(ty.dtype, &ty.shape.sizes(), neutral), Ok)?);
            }
        }
        Ok((Sum { reduction, tree: self.mesh.tree.clone() }, inputs))
    }

    pub fn all_reduce(
        &mut self,
        sums: &[(&Terms<Value>, Type)],
        reduction: Reduction,
        subject: String,
    ) -> Result<Vec<Value>> {
        let (sum, inputs) = self.parts(sums, reduction)?;
        if self.mesh.replica_count() == 1 {
            return Ok(inputs);
        }
        let outputs = sums.iter().map(|(_, ty)| ty.clone()).collect();
        Collective::new(Kind::AllReduce(sum), subject, &self.mesh.replicas, outputs).add(&mut self.b, &inputs)
    }

    fn join(&mut self, shards: &[Value]) -> Result<Value> {
        let mesh = self.mesh;
        let ty = self.b.ty(shards[0]).clone();
        let rows = self.copies[0].rows.len();
        let with_rows = self.copies.iter().filter(|copy| copy.shard.is_some()).count();
        let own = if with_rows > 0 {
            self.b.apply(Concat { axis: 0 }, &shards[..with_rows])?
        } else {
            self.b.fill(ty.dtype, &[0], 0.0)?
        };
        if mesh.replica_count() == 1 {
            return Ok(own);
        }
        let starts = (0..mesh.replica_count()).map(|replica| mesh.share(mesh.shards_of(replica)).rows(self.rows).start);
        let cuts = between(starts.chain([self.rows]).map(|row| row * (ty.elements() / rows)));
        let whole = Type::new(ty.dtype, ty.shape.with(0, ty.shape.sizes()[0] / rows * self.rows));
        let gather = Collective::new(Kind::AllGather(vec![cuts]), "a fetched tensor", &mesh.replicas, vec![whole]);
        Ok(gather.add(&mut self.b, &[own])?[0])
    }
}

/// This replica's part in one of the user's own collectives.
fn across(b: &mut Builder, mesh: &MeshPosition, node: &Node, x: Value, result: &Type) -> Result<Value> {
    let own = mesh.replicas.own;
    let elements = b.ty(x).elements();
    let cuts = |each: usize| vec![between((0..=mesh.replica_count()).map(|replica| replica * each))];
    let (kind, gives, gets) = match node.op::<Across>().expect("the only other collective").pattern {
        Pattern::AllReduce(reduction) => (Kind::AllReduce(Sum { reduction, tree: None }), true, true),
        Pattern::ReduceScatter => {
            (Kind::ReduceScatter(Sum { reduction: Reduction::Sum, tree: None }, cuts(result.elements())), true, true)
        }
        Pattern::AllGather => (Kind::AllGather(cuts(elements)), true, true),
        Pattern::Broadcast(from) => (Kind::Broadcast(from), own == from, own != from),
        Pattern::Send(from, to) if from != to && own == from => (Kind::Send(to), true, false),
        Pattern::Send(from, to) if from != to && own == to => (Kind::Receive(from), false, true),
        Pattern::Send(..) => return Ok(x),
    };
    let subject = format!("{}{}", b.ty(x), node.origin);
    let collective = Collective::new(kind, subject, &mesh.replicas, Vec::from_iter(gets.then(|| result.clone())));
    let outputs = collective.add(b, gives.then_some(x).as_slice())?;
    Ok(outputs.first().copied().unwrap_or(x))
}

/// For a program without a batch: makes collectives of the user's own, and of the gathers of weights.
pub(crate) fn without_batch(program: &Program, mesh: &MeshPosition) -> Result<Program> {
    let detached = |node: &Node| matches!(node.operation, Operation::Go) && is_collective(node);
    let in_go = program.main().nodes.iter().any(|node| node.contains(&detached));
    ensure!(
        !in_go,
        Invalid,
        "go blocks run in no fixed order, so they cannot hold a collective; move it out of the block"
    );
    program.rebuild(|rewriter| {
        slices::keep(rewriter.b, program, mesh);
        rewriter.apply(program.main(), &mut |b: &mut Builder, node: &Node, inputs: &[Value]| {
            if let Operation::Store(id) = node.operation {
                slices::store(b, program, mesh, id, inputs[0]).map(|()| Some(Vec::new()))
            } else if node.op::<Assemble>().is_some() {
                slices::gather(b, program, mesh, node, inputs).map(Some)
            } else if node.op::<Across>().is_some() {
                Ok(Some(vec![across(b, mesh, node, inputs[0], program.ty(node.outputs[0]))?]))
            } else {
                Ok(None)
            }
        })
    })
}
