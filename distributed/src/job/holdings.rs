//! Brings the variables that the places of a job hold, whole or in parts, to one rank.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use polyreme_core::ir::Type;
use polyreme_core::{Array, DType, Result, Scope, ensure};

use super::Job;
use crate::collective::Kind;

/// Ranks name an element type by its position here.
const DTYPES: [DType; 7] = [DType::F32, DType::F64, DType::Bf16, DType::I32, DType::I64, DType::U8, DType::Bool];

/// Some elements of a variable, and the rank and place that have them.
struct Piece {
    rank: usize,
    place: usize,
    elements: Range<usize>,
}

/// Where each variable of a job can be found.
pub struct Holdings<'a> {
    job: &'a Job,
    scopes: &'a [Scope],
    variables: BTreeMap<String, (Type, Vec<Piece>)>,
    /// For each, the ranks that have it whole on some place.
    whole: BTreeMap<String, BTreeSet<usize>>,
}

impl<'a> Holdings<'a> {
    /// Those of the variables whose names are `wanted`. All ranks of `job` must call it together.
    pub fn new(job: &'a Job, scopes: &'a [Scope], wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut own = Vec::new();
        for (place, scope) in scopes.iter().enumerate() {
            for (name, held) in scope.variables.types().into_iter().filter(|(name, _)| wanted(name)) {
                let (ty, elements) = scope.variables.part(name).map_or_else(
                    || (held.clone(), 0..held.elements()),
                    |part| (part.whole.clone(), part.elements.clone()),
                );
                own.push((
                    name.to_owned(),
                    DTYPES.iter().position(|&dtype| dtype == ty.dtype).expect("all are listed"),
                    ty.shape.sizes(),
                    place,
                    elements,
                ));
            }
        }
        let mut variables = BTreeMap::<String, (Type, Vec<Piece>)>::new();
        let mut whole = BTreeMap::<String, BTreeSet<usize>>::new();
        for (rank, held) in job.all_gather("the list of variables", &own)?.into_iter().enumerate() {
            for (name, dtype, sizes, place, elements) in held {
                whole
                    .entry(name.clone())
                    .or_default()
                    .extend((elements.len() == sizes.iter().product::<usize>()).then_some(rank));
                let (_, pieces) =
                    variables.entry(name).or_insert_with(|| (Type::fixed(DTYPES[dtype], &sizes), Vec::new()));
                if !elements.is_empty() && pieces.iter().all(|piece| !piece.elements.contains(&elements.start)) {
                    pieces.push(Piece { rank, place, elements });
                }
            }
        }
        Ok(Self { job, scopes, variables, whole })
    }

    /// Their names and types, ordered by name.
    pub fn types(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.variables.iter().map(|(name, (ty, _))| (name.as_str(), ty))
    }

    /// One of them, on all ranks. All must call it together.
    pub fn everywhere(&self, name: &str) -> Result<Array> {
        let ty = &self.variables[name].0;
        let has_all =
            |scope: &&Scope| scope.variables.part(name).is_none_or(|part| part.elements.len() == ty.elements());
        let mut own = self.scopes.iter().filter(|_| self.whole[name].len() == self.job.ranks()).filter(has_all);
        match own.find_map(|scope| scope.variables.get(name).transpose()) {
            Some(array) => array?.reshape(&ty.shape.sizes()),
            None => self.job.broadcast(name, ty, self.collect(name)?),
        }
    }

    /// One of them, on rank 0. All ranks must call it together.
    pub fn collect(&self, name: &str) -> Result<Option<Array>> {
        let ((ty, pieces), rank) = (&self.variables[name], self.job.rank());
        let held: usize = pieces.iter().map(|piece| piece.elements.len()).sum();
        ensure!(
            held == ty.elements(),
            Invalid,
            "other ranks hold parts of the variable {name:?}; call Executor::gather on all"
        );
        let own =
            |piece: &Piece| self.scopes[piece.place].variables.get(name).map(|array| array.expect("it has said so"));
        if rank > 0 {
            let mut pieces = pieces.iter().filter(|piece| piece.rank == rank);
            return pieces
                .try_for_each(|piece| self.job.exchange(Kind::Send(0), name, &[own(piece)?], Vec::new()).map(drop))
                .map(|()| None);
        }
        let fetch = |piece: &Piece| match piece.rank {
            0 => own(piece),
            from => Ok(self
                .job
                .exchange(Kind::Receive(from), name, &[], vec![Type::fixed(ty.dtype, &[piece.elements.len()])])?
                .remove(0)),
        };
        if let [only] = &pieces[..] {
            return fetch(only)?.reshape(&ty.shape.sizes()).map(Some);
        }
        let mut whole = Array::zeros(ty.dtype, &ty.shape.sizes())?;
        for piece in pieces {
            let part: Array = fetch(piece)?;
            whole.write_bytes(|bytes| {
                bytes[piece.elements.start * ty.dtype.size()..][..part.bytes().len()].copy_from_slice(part.bytes())
            })?;
        }
        Ok(Some(whole))
    }
}
