//! Which place of a job does what.

use std::ops::Range;
use std::sync::Arc;

use polyreme_core::compiler::Budget;
use polyreme_core::reader::Share;
use polyreme_core::{Result, ensure};

use crate::balance::{Balance, apportion};
use crate::collective::Group;
use crate::rewrite::Homes;
use crate::tree::Tree;

/// The most shards, or micro-batches, of one replica. Each is a copy of the model's ops in its program.
const MAX_PIECES: usize = 1024;

/// How a batch and a program are cut up.
#[derive(Clone, Debug, Default)]
pub struct Arrangement {
    /// Into so many shards, which are added in a fixed order.
    pub shards: Option<usize>,
    /// Into so many parts for each replica, which run one after another.
    pub micro_batches: Option<usize>,
    /// Whether batch norm sees only one shard.
    pub local_norm: bool,
    /// Among so many places each replica's program is cut up.
    pub stages: Option<usize>,
    /// Whether a place keeps few activations, and computes the rest again.
    pub recompute: bool,
    /// The most bytes for one place, if the user has said so.
    pub memory: Option<usize>,
    /// The costs by which stages and shares are balanced.
    pub balance: Arc<Balance>,
}

/// Where a place is.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    pub rank: usize,
    /// The first rank on its host.
    pub host: usize,
    /// Its number within its process.
    pub local: usize,
    pub name: String,
    /// What tells its GPU from all others, if it has one.
    pub gpu: Option<String>,
    pub budget: Budget,
}

/// One place's part.
pub(crate) struct Seat {
    /// The places of its stage, one for each replica.
    pub replicas: Arc<Group>,
    /// The places of its replica, one for each stage.
    pub chain: Arc<Group>,
    pub homes: Homes,
    pub balance: Arc<Balance>,
    /// The speed and the memory of each stage, on the replica where they are least.
    pub capacities: Vec<(f64, usize)>,
    /// The first part of a batch that each shard has, and then the number of parts.
    bounds: Vec<usize>,
    pub recompute: bool,
    /// The first shard of each replica, and then the number of shards.
    first: Vec<usize>,
    /// The order of their sums, if it is fixed.
    pub tree: Option<Arc<Tree>>,
    pub local_norm: bool,
}

impl Seat {
    pub fn new(places: &[Address], own: usize, arrangement: &Arrangement) -> Result<Self> {
        let (&Arrangement { shards, micro_batches, local_norm, stages, recompute, ref balance, .. }, count) =
            (arrangement, places.len());
        let (stages, fitting) = (stages.unwrap_or(1), || {
            (1..=count)
                .filter(|&stages| count % stages == 0)
                .map(|stages| stages.to_string())
                .collect::<Vec<_>>()
                .join(" or ")
        });
        ensure!(
            count.checked_rem(stages) == Some(0),
            Setting,
            "{count} places cannot run pipelines of {stages} stages; use {} stages, or as many places and ranks as a multiple of the stages",
            fitting()
        );
        let replicas = count / stages;
        ensure!(micro_batches != Some(0) && shards != Some(0), Setting, "use at least one shard and one micro-batch");
        let all = shards.unwrap_or(replicas.saturating_mul(micro_batches.unwrap_or(1)));
        ensure!(
            all >= replicas,
            Setting,
            "{replicas} replicas cannot share {all} shards; use at least {replicas} shards, or fewer places and ranks"
        );
        ensure!(
            all.div_ceil(replicas) <= MAX_PIECES,
            Setting,
            "a replica takes at most {MAX_PIECES} shards or micro-batches; use fewer"
        );
        // A faster replica gets more shards if those are fixed, and else larger ones.
        let (speeds, even) =
            (balance.replica_speeds(count, stages), (0..=replicas).map(|replica| (replica * all).div_ceil(replicas)));
        let first: Vec<usize> = speeds
            .as_ref()
            .filter(|_| shards.is_some())
            .map_or_else(|| even.collect(), |speeds| apportion(all, speeds));
        let bounds = match speeds
            .filter(|_| shards.is_none())
            .map(|speeds| (apportion(64 * replicas, &speeds), all / replicas))
        {
            Some((parts, each)) => (0..=all)
                .map(|shard| parts[shard / each] * (each - shard % each) + parts[shard.div_ceil(each)] * (shard % each))
                .collect(),
            None => (0..=all).collect(),
        };
        let least = |(speed, memory): (f64, usize), place: &Address| {
            (speed.min(balance.speed_of_kind(place.gpu.is_some())), memory.min(place.budget.bytes))
        };
        let capacities = (0..stages)
            .map(|stage| places[stage..].iter().step_by(stages).fold((f64::INFINITY, usize::MAX), least))
            .collect();
        let group = |members: Vec<usize>, own: usize| {
            let homes: Vec<[usize; 2]> =
                members.iter().map(|&place| [places[place].host, places[place].rank]).collect();
            Arc::new(Group { places: members, own, tree: Arc::new(Tree::local_first(&homes)), circle: None })
        };
        Ok(Self {
            replicas: group((own % stages..count).step_by(stages).collect(), own / stages),
            chain: group((own / stages * stages..).take(stages).collect(), own % stages),
            homes: Homes::new(),
            balance: balance.clone(),
            capacities,
            bounds,
            recompute,
            tree: shards.map(|_| Arc::new(Tree::of_shards(&first))),
            first,
            local_norm: local_norm || micro_batches > Some(1) || stages > 1,
        })
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.places.len()
    }

    pub fn stage_count(&self) -> usize {
        self.chain.places.len()
    }

    pub fn shard_count(&self) -> usize {
        self.first[self.replica_count()]
    }

    pub fn shards_of(&self, replica: usize) -> Range<usize> {
        self.first[replica]..self.first[replica + 1]
    }

    pub fn shards(&self) -> Range<usize> {
        self.shards_of(self.replicas.own)
    }

    /// The part of each batch that some shards are.
    pub fn share(&self, shards: Range<usize>) -> Share {
        Share { start: self.bounds[shards.start], end: self.bounds[shards.end], parts: self.bounds[self.shard_count()] }
    }
}
