//! Makes one replica's program of a program for the whole batch.
//!
//! `spread` marks where shards must meet, while the batch axis still has its name. The marked program is compiled as
//! usual, for each size that this replica's shards have. `merge` then joins a copy for each shard into one program, in
//! the order that `order` decides. Where a replica has several places, `stages` says where each node runs, and `pieces`
//! keeps this place's.

mod buckets;
mod merge;
mod order;
mod pieces;
mod pipeline;
mod spread;
mod stages;
mod survey;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use polyreme_core::compiler::{BATCH, Partitioner, Request, Share};
use polyreme_core::ir::{Dim, Input, Operation, Position, Program, Shard, Type, Value, VariableId};
use polyreme_core::ops::Op;
use polyreme_core::passes::{prune, purify};
use polyreme_core::{Result, ensure};

use crate::collective::Group;
use crate::mesh::Seat;
use crate::transport::scratch_bytes;
use merge::{Copy, Merger};
pub(crate) use stages::Homes;

/// The axis along which a value is shared out.
fn batch_axis(ty: &Type) -> Option<usize> {
    ty.shape.iter().position(|&dim| dim == Dim::Named(BATCH))
}

/// The rows of the whole batch, if an input has them. A reader has given only this replica's, and a feed all.
fn batch_rows(request: Request) -> Result<Option<usize>> {
    let mut rows = request.rows;
    for (Input { name, ty, reader }, given) in request.program.inputs().iter().zip(request.inputs) {
        let (Some(given), Some(axis), None) = (given, batch_axis(ty), reader) else { continue };
        ensure!(ty.agrees_with(given), Invalid, "the input {name:?} must be {ty}, but it was given {given}");
        let (own, first) = (given.shape.sizes()[axis], *rows.get_or_insert(given.shape.sizes()[axis]));
        ensure!(
            own == first,
            Invalid,
            "the batch has {first} rows, but {name:?} has {own}; feed each rank the whole batch"
        );
    }
    ensure!(rows != Some(0), Data, "a batch without rows cannot be shared out");
    Ok(rows)
}

impl Seat {
    /// Each of this replica's shards that has rows of a batch, with those rows.
    fn shards_with_rows(&self, batch: usize) -> Vec<(Option<usize>, Range<usize>)> {
        let shards = self.shards().map(|shard| (Some(shard), self.share(shard..shard + 1).rows(batch)));
        let mut shards = Vec::from_iter(shards.filter(|(_, rows)| !rows.is_empty()));
        // A replica without rows still takes part in every sum, and updates its weights. It learns how from one row.
        if shards.is_empty() {
            shards.push((None, 0..1));
        }
        shards
    }
}

impl Partitioner for Seat {
    fn shares(&self, request: Request) -> Result<Vec<Share>> {
        let position = Position { replica: self.replicas.own, replicas: self.replica_count(), shard: None };
        let Some(batch) = batch_rows(request)? else {
            return Ok(vec![Share { position, inputs: request.inputs.to_vec() }]);
        };
        let mut sizes = Vec::new();
        // The first program gives the variables their places, so it must be the same on all replicas.
        if self.stage_count() > 1 && self.homes.is_empty() {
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
        if program.position().shard.is_some() { spread::spread(&program) } else { Ok(program) }
    }

    fn place(&mut self, program: Program) -> Result<Program> {
        if self.stage_count() > 1 { stages::place_forward(purify(program)?, self) } else { Ok(program) }
    }

    fn merge(&mut self, request: Request, programs: Vec<Program>) -> Result<Program> {
        let mut merged = match batch_rows(request)? {
            None => merge::collectives(&programs[0], self)?,
            Some(batch) => {
                let mut by_rows = HashMap::new();
                for program in programs {
                    let shard = program.position().shard.expect("it was compiled for one");
                    by_rows.insert(shard.rows, forward_stores(&purify(program)?)?);
                }
                let shards = self.shards_with_rows(batch).into_iter();
                let copies = shards.map(|(shard, rows)| Copy::new(&by_rows[&rows.len()], shard, rows)).collect();
                order::merge(Merger::new(self, request, batch, copies))?
            }
        };
        // Before pruning: a replica without rows has too few nodes left after it to agree with the others on places.
        if self.stage_count() > 1 {
            merged = stages::place_rest(merged, &mut self.homes);
        }
        Ok(prune(merged))
    }

    fn stage(&self) -> Option<usize> {
        (self.stage_count() > 1).then_some(self.chain.own)
    }

    fn cut(&self, program: &Program, stage: usize) -> Result<Program> {
        let chain =
            Group { places: self.chain.places.clone(), own: stage, tree: self.chain.tree.clone(), circle: None };
        pieces::piece(program, &Arc::new(chain), &self.homes)
    }

    fn scratch(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> usize {
        scratch_bytes(op.downcast().expect("distribution has made it"), inputs, outputs)
    }
}

/// Leaves each variable one load and one store, so that data alone orders the nodes.
fn forward_stores(program: &Program) -> Result<Program> {
    let (mut left, mut contents) = (HashMap::<VariableId, usize>::new(), HashMap::<VariableId, Value>::new());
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
