//! Which place of a job does what.
//!
//! The places form a mesh of three axes. From the slowest to the fastest: *replicas* share out the batch and perhaps the
//! weights, *stages* the layers, and *members* each large product.

use std::ops::Range;
use std::sync::Arc;

use polyreme_core::reader::Share;
use polyreme_core::{Result, ensure};

use crate::balance::{Balance, apportion};
use crate::collective::{Circle, Group};
use crate::partition::Placement;
use crate::transport::{Address, ScratchSizes};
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
    /// Into so many stages each replica's program is cut.
    pub stages: Option<usize>,
    /// So many places share each large product.
    pub members: Option<usize>,
    /// Whether each replica keeps only a slice of the weights.
    pub shard_weights: bool,
    /// Whether MPI's own collectives do the work that they can.
    pub mpi_collectives: bool,
    /// Whether a place keeps few activations, and computes the rest again.
    pub recompute: bool,
    /// The most bytes for one place, if the user has said so.
    pub memory: Option<usize>,
    /// The costs by which stages and shares are balanced.
    pub balance: Arc<Balance>,
}

impl Arrangement {
    /// The places of one replica.
    pub fn width(&self) -> usize {
        self.stages.unwrap_or(1).saturating_mul(self.members.unwrap_or(1))
    }

    /// Whether a replica's parts of a batch run one after another.
    pub fn accumulates(&self) -> bool {
        self.micro_batches > Some(1) || (self.stages > Some(1) && self.shards > Some(1))
    }

    /// The replicas that so many places make.
    pub(crate) fn replicas(&self, places: usize) -> Result<usize> {
        let stages = self.stages.unwrap_or(1);
        let members = self.members.unwrap_or(1);
        let divisors = |count: usize| {
            let all = (1..=count).filter(|&divisor| count.is_multiple_of(divisor));
            Vec::from_iter(all.map(|divisor| divisor.to_string())).join(" or ")
        };
        ensure!(
            places.checked_rem(members) == Some(0),
            Setting,
            "{places} places cannot share products {members} at a time; use --tensor-parallel {}, or as many places and ranks as a multiple of it",
            divisors(places)
        );
        let groups = places / members;
        let who = if members > 1 { format!("{groups} groups of {members} places") } else { format!("{places} places") };
        ensure!(
            groups.checked_rem(stages) == Some(0),
            Setting,
            "{who} cannot run pipelines of {stages} stages; use {} stages, or as many places and ranks as a multiple of the stages",
            divisors(groups)
        );
        Ok(groups / stages)
    }
}

/// What MPI knows a place's groups as, if its own collectives are to do the work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Circles {
    pub replicas: Option<Circle>,
    pub members: Option<Circle>,
}

/// What a stage can do, on the place where that is least.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub speed: f64,
    pub memory: usize,
}

/// One place's position in the mesh, and its part of the work.
pub(crate) struct MeshPosition {
    /// The places that differ from it only in their replica.
    pub replicas: Arc<Group>,
    /// Those that differ only in their stage.
    pub chain: Arc<Group>,
    /// Those that share its products.
    pub members: Arc<Group>,
    pub placement: Placement,
    pub scratch: ScratchSizes,
    pub balance: Arc<Balance>,
    pub capacities: Vec<Capacity>,
    /// The first part of a batch that each shard has, and then the number of parts.
    bounds: Vec<usize>,
    pub recompute: bool,
    pub shard_weights: bool,
    /// Whether the user has asked for a replica's shards to run one after another.
    pub accumulates: bool,
    /// The first shard of each replica, and then the number of shards.
    first: Vec<usize>,
    /// The order of their sums, if it is fixed.
    pub tree: Option<Arc<Tree>>,
    pub local_norm: bool,
}

impl MeshPosition {
    pub fn new(places: &[Address], own: usize, arrangement: &Arrangement, circles: Circles) -> Result<Self> {
        let &Arrangement { shards, micro_batches, local_norm, recompute, ref balance, .. } = arrangement;
        let replicas = arrangement.replicas(places.len())?;
        let stages = arrangement.stages.unwrap_or(1);
        let members = arrangement.members.unwrap_or(1);
        let width = arrangement.width();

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
        let mut first = Vec::from_iter((0..=replicas).map(|replica| (replica * all).div_ceil(replicas)));
        let mut bounds = Vec::from_iter(0..=all);
        match balance.replica_speeds(places.len(), width) {
            Some(speeds) if shards.is_some() => first = apportion(all, &speeds),
            Some(speeds) => bounds = weighted_bounds(&speeds, all / replicas),
            None => {}
        }

        let mut capacities = vec![Capacity { speed: f64::INFINITY, memory: usize::MAX }; stages];
        for (number, place) in places.iter().enumerate() {
            let least = &mut capacities[number % width / members];
            least.speed = least.speed.min(balance.speed_of_kind(place.gpu.is_some()));
            least.memory = least.memory.min(place.budget.bytes);
        }

        let along = |stride: usize, count: usize, circle: Option<Circle>| {
            let position = own / stride % count;
            let group = Vec::from_iter((0..count).map(|number| own - position * stride + number * stride));
            let homes = Vec::from_iter(group.iter().map(|&place| [places[place].host, places[place].rank]));
            Arc::new(Group { places: group, own: position, tree: Arc::new(Tree::local_first(&homes)), circle })
        };
        let accumulates = arrangement.accumulates();
        Ok(Self {
            replicas: along(width, replicas, circles.replicas),
            chain: along(members, stages, None),
            members: along(1, members, circles.members),
            placement: Placement::default(),
            scratch: ScratchSizes::default(),
            balance: balance.clone(),
            capacities,
            bounds,
            recompute,
            shard_weights: arrangement.shard_weights && replicas > 1,
            accumulates,
            tree: shards.map(|_| Arc::new(Tree::of_shards(&first))),
            first,
            local_norm: local_norm || accumulates,
        })
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.places.len()
    }

    pub fn stage_count(&self) -> usize {
        self.chain.places.len()
    }

    pub fn member_count(&self) -> usize {
        self.members.places.len()
    }

    pub fn shard_count(&self) -> usize {
        self.first[self.replica_count()]
    }

    /// Whether its programs are anything but those of a single device.
    pub fn partitions(&self) -> bool {
        self.shard_count() > 1 || self.stage_count() > 1 || self.member_count() > 1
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

/// The bounds of the shards, if each replica has so many, and those are the larger the faster it is.
fn weighted_bounds(speeds: &[f64], each: usize) -> Vec<usize> {
    let parts = apportion(64 * speeds.len(), speeds);
    let bound = |shard: usize| {
        let within = shard % each;
        parts[shard / each] * (each - within) + parts[shard.div_ceil(each)] * within
    };
    (0..=speeds.len() * each).map(bound).collect()
}
