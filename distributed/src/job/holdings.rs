//! Finds the variables that the places of a job hold, whole or in parts, and brings them to one rank.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use polyreme_core::ir::{Part, Type};
use polyreme_core::{Array, DType, Result, Scope, ensure};
use serde::{Deserialize, Serialize};

use super::Job;
use crate::collective::Kind;

/// Ranks name an element type by its position here.
const DTYPES: [DType; 7] = [DType::F32, DType::F64, DType::Bf16, DType::I32, DType::I64, DType::U8, DType::Bool];

/// Some elements of a variable, and the first place that has them.
pub struct Piece {
    /// That place's rank.
    pub rank: usize,
    place: usize,
    /// The elements, as a vector.
    pub part: Part,
}

/// What the other ranks learn of a place's variable.
#[derive(Serialize, Deserialize)]
struct Listed {
    name: String,
    dtype: usize,
    sizes: Vec<usize>,
    place: usize,
    period: usize,
    stripe: Range<usize>,
    elements: Range<usize>,
}

struct Holding {
    ty: Type,
    pieces: Vec<Piece>,
    /// The ranks that have it whole on some place.
    whole_on: BTreeSet<usize>,
}

/// Where each variable of a job can be found.
pub struct Holdings<'a> {
    job: &'a Job,
    scopes: &'a [Scope],
    variables: BTreeMap<String, Holding>,
}

fn list(scopes: &[Scope], wanted: impl Fn(&str) -> bool) -> Vec<Listed> {
    let mut listed = Vec::new();
    for (place, scope) in scopes.iter().enumerate() {
        for (name, held) in scope.variables.types().into_iter().filter(|(name, _)| wanted(name)) {
            let part = scope.variables.part(name).cloned().unwrap_or_else(|| Part::all(&held));
            let Part { whole, period, stripe, elements, .. } = part;
            let dtype = DTYPES.iter().position(|&dtype| dtype == whole.dtype).expect("all are listed");
            let sizes = whole.shape.sizes();
            listed.push(Listed { name: name.to_owned(), dtype, sizes, place, period, stripe, elements });
        }
    }
    listed
}

impl Holding {
    fn add(&mut self, piece: Piece) {
        let is_all = piece.part.is_all();
        if is_all {
            self.whole_on.insert(piece.rank);
        }
        let is_known = self.pieces.iter().any(|known| known.part.is_all() || known.part == piece.part);
        if is_known || (piece.part.elements.is_empty() && !is_all) {
            return;
        }
        if is_all {
            self.pieces.clear();
        }
        self.pieces.push(piece);
    }
}

impl<'a> Holdings<'a> {
    /// Those of the variables whose names are `wanted`. All ranks of `job` must call it together.
    pub fn new(job: &'a Job, scopes: &'a [Scope], wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut variables = BTreeMap::new();
        for (rank, held) in job.all_gather("the list of variables", &list(scopes, wanted))?.into_iter().enumerate() {
            for Listed { name, dtype, sizes, place, period, stripe, elements } in held {
                let whole = Type::fixed(DTYPES[dtype], &sizes);
                let blank = || Holding { ty: whole.clone(), pieces: Vec::new(), whole_on: BTreeSet::new() };
                let holding = variables.entry(name).or_insert_with(blank);
                let ty = Type::fixed(whole.dtype, &[elements.len()]);
                holding.add(Piece { rank, place, part: Part { whole, ty, period, stripe, elements } });
            }
        }
        Ok(Self { job, scopes, variables })
    }

    /// Their names and types, ordered by name.
    pub fn types(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.variables.iter().map(|(name, holding)| (name.as_str(), &holding.ty))
    }

    /// Whether some place of a rank has one of them whole.
    pub fn is_whole_on(&self, name: &str, rank: usize) -> bool {
        self.variables[name].whole_on.contains(&rank)
    }

    /// The pieces of one of them, which have each element once.
    pub fn pieces(&self, name: &str) -> Result<&[Piece]> {
        let Holding { ty, pieces, .. } = &self.variables[name];
        let held: usize = pieces.iter().map(|piece| piece.part.elements.len()).sum();
        ensure!(
            held == ty.elements(),
            Invalid,
            "other ranks hold parts of the variable {name:?}; call Executor::variables on all"
        );
        Ok(pieces)
    }

    /// The elements of a piece, on the rank `to`. That and the piece's own must call it together.
    pub fn bring(&self, name: &str, piece: &Piece, to: usize) -> Result<Option<Array>> {
        let rank = self.job.rank();
        if piece.rank != rank {
            let receive = || self.job.exchange(Kind::Receive(piece.rank), name, &[], vec![piece.part.ty.clone()]);
            return Ok((rank == to).then(receive).transpose()?.and_then(|mut received| received.pop()));
        }

        let own = self.scopes[piece.place].variables.get(name)?.expect("it has said so");
        if rank == to {
            return own.reshape(&[piece.part.elements.len()]).map(Some);
        }
        self.job.exchange(Kind::Send(to), name, &[own], Vec::new())?;
        Ok(None)
    }

    /// One of them, on all ranks. All must call it together.
    pub fn everywhere(&self, name: &str) -> Result<Array> {
        let Holding { ty, whole_on, .. } = &self.variables[name];
        if whole_on.len() < self.job.ranks() {
            return self.job.broadcast(name, ty, self.collect(name)?);
        }
        let has_all = |scope: &&Scope| scope.variables.part(name).is_none_or(Part::is_all);
        let own = self.scopes.iter().filter(has_all).find_map(|scope| scope.variables.get(name).transpose());
        own.expect("it has said so")?.reshape(&ty.shape.sizes())
    }

    /// One of them, on rank 0. All ranks must call it together.
    pub fn collect(&self, name: &str) -> Result<Option<Array>> {
        let all = Part::all(&self.variables[name].ty);
        let mut whole = None;
        for piece in self.pieces(name)? {
            let Some(elements) = self.bring(name, piece, 0)? else { continue };
            if piece.part.is_all() {
                return all.cut(&elements).map(Some);
            }
            let mut array = whole.map_or_else(|| all.zeros(), Ok)?;
            all.fill(&mut array, &piece.part, &elements)?;
            whole = Some(array);
        }
        Ok(whole)
    }
}
