//! Ops between the replicas of a program. All replicas run the same ops, so none can wait for one that never comes.

use super::{Backward, Binary, Compare, Gradients, Op, Reduction, Select, operands};
use crate::ir::{Builder, Dim, Type, Value};
use crate::{DType, Result, bail, ensure};

/// What the replicas do with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Each gets the sum, or the largest or smallest.
    AllReduce(Reduction),
    /// Each gets one of the equal parts of the sum's first axis.
    ReduceScatter,
    /// Each gets all, joined along the first axis.
    AllGather,
    /// Each gets that of this replica.
    Broadcast(usize),
    /// The second of these gets that of the first. The others keep their own.
    Send(usize, usize),
}

/// A pattern among all replicas. With one, it is the identity; with more, distribution makes a collective of it.
#[derive(Clone, Copy, Debug)]
pub struct Across {
    /// What they do.
    pub pattern: Pattern,
    /// Their number, once it is known.
    pub replicas: Option<usize>,
}

impl Op for Across {
    fn name(&self) -> &str {
        match self.pattern {
            Pattern::AllReduce(_) => "all_reduce",
            Pattern::ReduceScatter => "reduce_scatter",
            Pattern::AllGather => "all_gather",
            Pattern::Broadcast(_) => "broadcast_from",
            Pattern::Send(..) => "send_between",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        let replicas = self.replicas.unwrap_or(usize::MAX);
        let sums = matches!(self.pattern, Pattern::AllReduce(Reduction::Sum) | Pattern::ReduceScatter);
        ensure!(!sums || x.dtype != DType::Bool, Invalid, "it needs numbers, not bool; cast the input");
        let last = match self.pattern {
            Pattern::AllReduce(_) => 0,
            Pattern::Broadcast(from) => from,
            Pattern::Send(from, to) => from.max(to),
            Pattern::ReduceScatter | Pattern::AllGather => {
                ensure!(x.rank() > 0, Invalid, "the input needs a first axis; reshape a scalar to [1]");
                let first = match x.shape[0].fixed().zip(self.replicas) {
                    None => Dim::Unknown,
                    Some((size, _)) if !sums => size.saturating_mul(replicas).into(),
                    Some((size, _)) if size % replicas == 0 => (size / replicas).into(),
                    Some((size, _)) => {
                        bail!(Invalid, "a first axis of {size} does not fall into {replicas} equal parts")
                    }
                };
                return Ok(vec![Type::new(x.dtype, x.shape.with(0, first))]);
            }
        };
        ensure!(last < replicas, Invalid, "there is no replica {last} among {replicas}, counted from 0");
        Ok(vec![x.clone()])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        match self.replicas {
            None => b.apply_all(Self { replicas: Some(b.position.replicas), ..*self }, inputs).map(Some),
            Some(replicas) => Ok((replicas == 1).then(|| inputs.to_vec())),
        }
    }

    /// That of the sum of all replicas' losses.
    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let g = at.gradient()?;
        let across = |b: &mut Builder, pattern| b.apply(Self { pattern, ..*self }, &[g]);
        let only_on = |b: &mut Builder, replica: usize, x: Value| {
            let own = b.apply(Replica::Number, &[])?;
            let zero = b.scalar(b.dtype(x), 0.0);
            let there = b.number_with(replica as f64, Compare::Equal, own)?;
            b.apply(Select, &[there, x, zero])
        };
        Ok(vec![Some(match self.pattern {
            Pattern::AllReduce(Reduction::Sum) => across(b, self.pattern)?,
            Pattern::AllReduce(_) => bail!(Invalid, "only the sum has a gradient; detach the input"),
            Pattern::ReduceScatter => across(b, Pattern::AllGather)?,
            Pattern::AllGather => across(b, Pattern::ReduceScatter)?,
            Pattern::Broadcast(from) => {
                let sum = across(b, Pattern::AllReduce(Reduction::Sum))?;
                only_on(b, from, sum)?
            }
            Pattern::Send(from, to) => {
                let back = across(b, Pattern::Send(to, from))?;
                let gained = only_on(b, from, back)?;
                let lost = only_on(b, to, g)?;
                let kept = b.apply(Binary::Sub, &[g, lost])?;
                b.apply(Binary::Add, &[kept, gained])?
            }
        })])
    }
}

/// An `i64` that says where the program runs.
#[derive(Clone, Copy, Debug)]
pub enum Replica {
    /// The number of this replica, from 0.
    Number,
    /// How many there are.
    Count,
}

impl Op for Replica {
    fn name(&self) -> &str {
        if matches!(self, Self::Number) { "replica" } else { "replicas" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        operands::<0>(inputs).map(|_| vec![Type::fixed(DType::I64, &[])])
    }

    fn lower(&self, b: &mut Builder, _: &[Value]) -> Result<Option<Vec<Value>>> {
        let number = if matches!(self, Self::Number) { b.position.replica } else { b.position.replicas };
        Ok(Some(vec![b.scalar(DType::I64, number as f64)]))
    }
}
