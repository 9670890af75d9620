//! What the ranks tell one another outside of a step.

use std::collections::BTreeMap;
use std::slice;
use std::time::Instant;

use polyreme_core::ir::Type;
use polyreme_core::ops::Reduction;
use polyreme_core::{Array, DType, Result, ensure, error};
use polyreme_profiler::ClockOffset;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Job, judge};
use crate::collective::{Collective, Kind, Sum, between};

impl Job {
    pub(super) fn exchange(
        &self,
        kind: Kind,
        subject: &str,
        inputs: &[Array],
        outputs: Vec<Type>,
    ) -> Result<Vec<Array>> {
        self.endpoint.exchange(&Collective::new(kind, subject, &self.group, outputs), inputs)
    }

    fn send(&self, subject: &str, array: Array, to: usize) -> Result<()> {
        self.exchange(Kind::Send(to), subject, &[array], Vec::new()).map(drop)
    }

    fn receive(&self, subject: &str, ty: Type, from: usize) -> Result<Array> {
        Ok(self.exchange(Kind::Receive(from), subject, &[], vec![ty])?.remove(0))
    }

    /// The sum, or the largest or smallest, of an array that each rank has.
    pub fn all_reduce(&self, subject: &str, reduction: Reduction, array: &Array) -> Result<Array> {
        let kind = Kind::AllReduce(Sum { reduction, tree: None });
        Ok(self.exchange(kind, subject, slice::from_ref(array), vec![Type::of(array)])?.remove(0))
    }

    /// Rank 0's array, of a type that all know.
    pub fn broadcast(&self, subject: &str, ty: &Type, array: Option<Array>) -> Result<Array> {
        let kind = Kind::Broadcast(0);
        match array {
            Some(array) => self.exchange(kind, subject, slice::from_ref(&array), Vec::new()).map(|_| array),
            None => Ok(self.exchange(kind, subject, &[], vec![ty.clone()])?.remove(0)),
        }
    }

    /// On rank 0, the bytes of each rank.
    pub fn gather(&self, subject: &str, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let lengths = self.all_gather(subject, &own.len())?;
        if self.rank > 0 {
            self.send(subject, Array::new(&[own.len()], &own)?, 0)?;
            return Ok(Vec::new());
        }

        let mut all = vec![own];
        for (rank, &length) in lengths.iter().enumerate().skip(1) {
            all.push(self.receive(subject, Type::fixed(DType::U8, &[length]), rank)?.bytes().to_vec());
        }
        Ok(all)
    }

    /// Waits until all ranks are here.
    pub fn barrier(&self, subject: &str) -> Result<()> {
        self.all_reduce(subject, Reduction::Max, &Array::scalar(0u8)).map(drop)
    }

    /// What each rank has.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, subject: &str, own: &T) -> Result<Vec<T>> {
        let bytes = serde_json::to_vec(own).expect("only strings and numbers");
        let length = Array::new(&[1], &[bytes.len() as i64])?;
        let lengths = self.join_vectors(subject, length, (0..=self.ranks()).collect())?;

        let mut cuts = vec![0];
        for (rank, &length) in lengths.as_slice::<i64>()?.iter().enumerate() {
            cuts.push(cuts[rank] + length as usize);
        }
        let all = self.join_vectors(subject, Array::new(&[bytes.len()], &bytes)?, cuts.clone())?;

        let parse = |cut: &[usize]| {
            serde_json::from_slice(&all.bytes()[cut[0]..cut[1]]).map_err(|_| {
                error!(
                    Peer,
                    "a rank has sent something else than {subject}; all must run the same command, of the same version"
                )
            })
        };
        cuts.windows(2).map(parse).collect()
    }

    /// The ranks' vectors, end to end. The cuts are where each begins, and where the last ends.
    fn join_vectors(&self, subject: &str, own: Array, cuts: Vec<usize>) -> Result<Array> {
        let joined = Type::fixed(own.dtype(), &[cuts[self.ranks()]]);
        Ok(self.exchange(Kind::AllGather(vec![between(cuts)]), subject, &[own], vec![joined])?.remove(0))
    }

    /// Refuses to go on unless all ranks have the same facts, each of which is a name and a value.
    pub fn agree(&self, facts: &[(String, String)]) -> Result<()> {
        let all = self.all_gather("the ranks' settings", &facts.to_vec())?;
        let Some(other) = all.iter().find(|&facts| *facts != all[0]) else { return Ok(()) };

        let holders = Vec::from_iter((0..all.len()).filter(|&rank| all[rank] == *other));
        let lines = differences((&all[0], "on rank 0"), (other, &format!("on {}", judge::list(&holders))));
        ensure!(
            lines.is_empty(),
            Peer,
            "the ranks do not run the same job\n  {}\n  give all the same command line and files",
            lines.join("\n  ")
        );
        Ok(())
    }

    /// How far rank 0's time since its origin is ahead of this rank's. It is taken from the quickest of some round trips,
    /// and so is off by at most half of that.
    pub fn clock_offset(&self, origin: Instant) -> Result<ClockOffset> {
        const TRIPS: usize = 16;
        let now = || origin.elapsed().as_nanos() as i64;
        let send = |to| self.send("the time", Array::scalar(now()), to);
        let receive = |from| self.receive("the time", Type::fixed(DType::I64, &[]), from);

        let mut offset = ClockOffset { at: 0, ahead: 0 };
        if self.rank == 0 {
            for rank in (1..self.ranks()).flat_map(|rank| [rank; TRIPS]) {
                receive(rank)?;
                send(rank)?;
            }
        } else {
            let mut quickest = i64::MAX;
            for _ in 0..TRIPS {
                let before = now();
                send(0)?;
                let theirs = receive(0)?.as_slice::<i64>()?[0];
                let after = now();
                if after - before < quickest {
                    quickest = after - before;
                    offset = ClockOffset { at: after as u64, ahead: theirs - before.midpoint(after) };
                }
            }
        }
        self.barrier("the comparison of clocks")?;
        Ok(offset)
    }
}

/// A line for each of the first facts in which two lists differ. Each list comes with where it is from.
pub fn differences(
    (first, here): (&[(String, String)], &str),
    (second, there): (&[(String, String)], &str),
) -> Vec<String> {
    let [ours, theirs]: [BTreeMap<&String, &str>; 2] =
        [first, second].map(|facts| facts.iter().map(|(name, value)| (name, value.as_str())).collect());
    let names = first.iter().chain(second.iter().filter(|(name, _)| !ours.contains_key(name))).map(|(name, _)| name);
    let line = |name: &String| {
        let [ours, theirs] = [&ours, &theirs].map(|facts| facts.get(name).copied().unwrap_or("missing"));
        (ours != theirs).then(|| format!("{name}: {ours} {here}, but {theirs} {there}"))
    };
    names.filter_map(line).take(8).collect()
}
