//! Shares a program for one device out over the mesh.
//!
//! `batch` marks where the shards of a batch must meet, while that axis still has its name. The marked program is
//! compiled as usual, for each size that this replica's shards have. Before its gradient is taken, `stages` says where
//! each node runs, and `products` splits them among the members. Afterwards `weights` gathers the weights that the replicas
//! have shared out. The [scheduler](crate::schedule) then makes one program of the shards' copies.

mod batch;
mod dataflow;
mod products;
mod stages;
mod weights;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use dataflow::Dataflow;
use polyreme_core::compiler::{BATCH, Partitioner, Request, Share};
use polyreme_core::ir::{Dim, Input, Operation, Position, Program, Shard, Type, Value, VariableId};
use polyreme_core::ops::Op;
use polyreme_core::passes::{prune, purify};
use polyreme_core::{Result, ensure};
pub(crate) use stages::{Homes, is_everywhere};
pub(crate) use weights::{Assemble, Units};

use crate::collective::Group;
use crate::mesh::MeshPosition;
use crate::schedule::{self, Copy};

/// Where the variables are, by name. The first program that has one decides, for all later programs and batches.
#[derive(Default)]
pub(crate) struct Placement {
    /// Whether there has been a program.
    is_begun: bool,
    homes: Homes,
    splits: products::Splits,
    pub units: Units,
    /// Whether the stages have the memory to put the gradients of their weights off.
    pub defers: Option<bool>,
}

/// The axis along which a value is shared out.
pub(crate) fn batch_axis(ty: &Type) -> Option<usize> {
    ty.shape.iter().position(|&dim| dim == Dim::Named(BATCH))
}

/// The rows of the whole batch, if an input has them. A reader has given only this replica's, and a feed all.
fn batch_rows(request: Request) -> Result<Option<usize>> {
    let mut rows = request.rows;
    for (Input { name, ty, reader }, given) in request.program.inputs().iter().zip(request.inputs) {
        let (Some(given), Some(axis), None) = (given, batch_axis(ty), reader) else { continue };
        ensure!(ty.agrees_with(given), Invalid, "the input {name:?} must be {ty}, but it was given {given}");
        let own = given.shape.sizes()[axis];
        let first = *rows.get_or_insert(given.shape.sizes()[axis]);
        ensure!(
            own == first,
            Invalid,
            "the batch has {first} rows, but {name:?} has {own}; feed each rank the whole batch"
        );
    }
    ensure!(rows != Some(0), Data, "a batch without rows cannot be shared out");
    Ok(rows)
}

impl MeshPosition {
    /// Whether a replica's shards go through each layer together, so that they share its gathered weights.
    pub(crate) fn gathers_once(&self) -> bool {
        self.shard_weights && self.tree.is_some() && !self.accumulates
    }

    /// Each of this replica's shards that has rows of a batch, with those rows; and then its stand-ins.
    fn shards_with_rows(&self, batch: usize) -> Vec<(Option<usize>, Range<usize>)> {
        let of_replica = |replica: usize| {
            let shards = self.shards_of(replica).map(|shard| (Some(shard), self.share(shard..shard + 1).rows(batch)));
            shards.filter(|(_, rows)| !rows.is_empty())
        };
        // A replica without rows still takes part in every sum, and updates its weights. It learns how from one row.
        let mut copies = 1;
        if self.shard_weights && !self.gathers_once() {
            // It also gives its slices to every shard of the others.
            copies = (0..self.replica_count()).map(|replica| of_replica(replica).count()).max().unwrap_or(1);
        }
        let mut shards = Vec::from_iter(of_replica(self.replicas.own));
        shards.resize(shards.len().max(copies), (None, 0..1));
        shards
    }

    /// The rows of the batch, if it is shared out.
    fn shared_rows(&self, request: Request) -> Result<Option<usize>> {
        if self.shard_count() == 1 && self.stage_count() == 1 { Ok(None) } else { batch_rows(request) }
    }

    /// A shard's compiled program, as the scheduler takes it.
    fn for_scheduling(&self, program: Program) -> Result<Program> {
        let program = forward_stores(&purify(program)?)?;
        if self.shard_weights { weights::assemble(&program, self) } else { Ok(program) }
    }
}

impl Partitioner for MeshPosition {
    fn shares(&self, request: Request) -> Result<Vec<Share>> {
        let position = Position { replica: self.replicas.own, replicas: self.replica_count(), shard: None };
        let Some(batch) = self.shared_rows(request)? else {
            return Ok(vec![Share { position, inputs: request.inputs.to_vec() }]);
        };
        let mut sizes = Vec::new();
        // The first program places the variables, so it must be the same on all replicas.
        if !self.placement.is_begun && (self.stage_count() > 1 || self.member_count() > 1 || self.shard_weights) {
            sizes.push(batch.div_ceil(self.shard_count()));
        }
        for (_, rows) in self.shards_with_rows(batch) {
            if !sizes.contains(&rows.len()) {
                sizes.push(rows.len());
            }
        }
        let share = |rows: usize| {
            let narrow = |(input, given): (&Input, &Option<Type>)| {
                let mut ty = given.clone()?;
                if let Some(axis) = batch_axis(&input.ty) {
                    ty.shape[axis] = rows.into();
                }
                Some(ty)
            };
            let shard = Shard { rows, of: batch, local_norm: self.local_norm };
            Share {
                position: Position { shard: Some(shard), ..position },
                inputs: request.program.inputs().iter().zip(request.inputs).map(narrow).collect(),
            }
        };
        Ok(sizes.into_iter().map(share).collect())
    }

    fn mark(&self, program: Program) -> Result<Program> {
        if program.position().shard.is_some() { batch::mark(&program) } else { Ok(program) }
    }

    fn place(&mut self, mut program: Program) -> Result<Program> {
        if self.stage_count() > 1 {
            program = stages::place_forward(purify(program)?, self)?;
        }
        if self.member_count() > 1 {
            program = products::split(purify(program)?, &mut self.placement.splits, &self.members)?;
        }
        if self.shard_weights {
            program = purify(program)?;
            self.placement.units.extend(&program);
        }
        self.placement.is_begun |= program.position().shard.is_some();
        Ok(program)
    }

    fn merge(&mut self, request: Request, mut programs: Vec<Program>) -> Result<Program> {
        let mut merged = match self.shared_rows(request)? {
            None if self.shard_weights => schedule::without_batch(&self.for_scheduling(programs.remove(0))?, self)?,
            None => schedule::without_batch(&programs[0], self)?,
            Some(batch) => {
                let mut by_rows = HashMap::new();
                for program in programs {
                    let shard = program.position().shard.expect("it was compiled for one");
                    by_rows.insert(shard.rows, self.for_scheduling(program)?);
                }
                let shards = self.shards_with_rows(batch).into_iter();
                let copies = shards.map(|(shard, rows)| Copy::new(&by_rows[&rows.len()], shard, rows)).collect();
                schedule::schedule(self, request, batch, copies)?
            }
        };
        // Before pruning: a replica without rows has too few nodes left after it to agree with the others on places.
        if self.stage_count() > 1 {
            merged = stages::place_rest(merged, &mut self.placement.homes);
        }
        let merged = prune(merged);
        if self.member_count() > 1 { products::exchange(&merged, self) } else { Ok(merged) }
    }

    fn stage(&self) -> Option<usize> {
        (self.stage_count() > 1).then_some(self.chain.own)
    }

    fn cut(&self, program: &Program, stage: usize) -> Result<Program> {
        let chain =
            Group { places: self.chain.places.clone(), own: stage, tree: self.chain.tree.clone(), circle: None };
        schedule::piece(program, &Arc::new(chain), &self.placement.homes)
    }

    fn scratch(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> usize {
        self.scratch.of(op.downcast().expect("distribution has made it"), inputs, outputs)
    }
}

/// Leaves each variable one load and one store, so that data alone orders the nodes.
fn forward_stores(program: &Program) -> Result<Program> {
    let mut left = HashMap::<VariableId, usize>::new();
    let mut contents = HashMap::<VariableId, Value>::new();
    for node in &program.main().nodes {
        ensure!(
            node.blocks.is_empty() || node.effects().is_empty(),
            Invalid,
            "each shard would write a variable in the condition of the loop{}; write it in the body",
            node.origin
        );
        if let Operation::Store(id) = node.operation {
            *left.entry(id).or_default() += 1;
        }
    }
    program.rewrite(|b, node, inputs| match node.operation {
        Operation::Load(id) => {
            let value = contents.get(&id).map_or_else(|| b.load(id), |&value| Ok(value))?;
            Ok(Some(vec![*contents.entry(id).or_insert(value)]))
        }
        Operation::Store(id) => {
            contents.insert(id, inputs[0]);
            let left = left.entry(id).and_modify(|left| *left -= 1).or_default();
            Ok((*left > 0).then(Vec::new))
        }
        _ => Ok(None),
    })
}
