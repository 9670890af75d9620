//! How the ranks learn of one another's places.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use polyreme_core::{Result, bail};
use polyreme_devices::cuda::Cuda;
use serde::{Deserialize, Serialize};

use super::Member;
use crate::Job;
use crate::memory::{self, Pool};
use crate::mesh::Arrangement;
use crate::transport::Address;

/// What the other ranks learn of a place.
#[derive(Clone, Serialize, Deserialize)]
struct Introduction {
    name: String,
    gpu: Option<String>,
    pools: Vec<Pool>,
}

impl Member {
    fn introduction(&self) -> Result<Introduction> {
        let name = self.name.clone();
        let Some(gpu) = self.gpu.as_ref().map(Cuda::gpu) else {
            return Ok(Introduction { name, gpu: None, pools: Pool::of_process() });
        };
        let identity = format!("{:x}", gpu.identity);
        let [free, _] = gpu.memory()?;
        Ok(Introduction { name, pools: vec![Pool::of_gpu(&identity, free)], gpu: Some(identity) })
    }
}

/// The places of all ranks, which must call it together.
pub(super) fn addresses(job: &Job, members: &[Member], arrangement: &Arrangement) -> Result<Vec<Address>> {
    agree(job, members, arrangement)?;
    let own: Vec<Introduction> = members.iter().map(Member::introduction).collect::<Result<_>>()?;
    let ranks = job.all_gather("the ranks' places", &own)?;
    let mut addresses = Vec::new();
    for (rank, places) in ranks.iter().enumerate() {
        let neighbours = Vec::from_iter((0..ranks.len()).filter(|&other| job.host(other) == job.host(rank)));
        let on_host = neighbours.iter().flat_map(|&other| &ranks[other]);
        let on_host = Vec::from_iter(on_host.map(|place| place.pools.as_slice()));
        let cpu_places = places.iter().filter(|place| place.gpu.is_none()).count();
        for (local, Introduction { name, gpu, pools }) in places.iter().enumerate() {
            let process_bytes = gpu.is_none().then(|| memory::process_bytes(cpu_places, job.ranks()));
            addresses.push(Address {
                rank,
                host: neighbours[0],
                local,
                name: if job.ranks() > 1 { format!("{name} of rank {rank}") } else { name.clone() },
                gpu: gpu.clone(),
                budget: memory::budget(pools, &on_host, process_bytes, arrangement),
            });
        }
    }
    check_gpus_apart(&addresses)?;
    Ok(addresses)
}

fn agree(job: &Job, members: &[Member], arrangement: &Arrangement) -> Result<()> {
    let &Arrangement { shards, micro_batches, local_norm, stages, recompute, ref balance, .. } = arrangement;
    let count = |count: Option<usize>| count.map_or("none".to_owned(), |count| count.to_string());
    let facts = [
        ("version", env!("CARGO_PKG_VERSION").to_owned()),
        ("shards", count(shards)),
        ("stages", count(stages)),
        ("tensor parallelism", count(arrangement.members)),
        ("sharded weights", arrangement.shard_weights.to_string()),
        ("MPI's collectives", arrangement.mpi_collectives.to_string()),
        ("balance", format!("{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{balance:?}")))),
        ("recompute", recompute.to_string()),
        ("memory", count(arrangement.memory)),
        ("micro-batches", count(micro_batches)),
        ("local batch norm", local_norm.to_string()),
        ("bf16", members[0].passes.bf16.to_string()),
    ];
    job.agree(&facts.map(|(name, value)| (name.to_owned(), value)))
}

fn check_gpus_apart(addresses: &[Address]) -> Result<()> {
    let mut users = HashMap::new();
    for Address { name, gpu, .. } in addresses {
        if let Some(gpu) = gpu
            && let Some(other) = users.insert(gpu, name)
        {
            bail!(
                Setting,
                "{other} and {name} are the same GPU\n  start at most one rank for each GPU, with --places cuda, which picks by local rank"
            );
        }
    }
    Ok(())
}
