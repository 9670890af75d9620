//! Chooses a layout: it plans a step on each candidate, and takes the fastest that fits.

use polyreme_core::compiler::Budget;
use polyreme_core::ir::{Program, Purpose};
use polyreme_core::{bail, error};
use polyreme_distributed::{Arrangement, PlacePreview};

use super::speeds::Speeds;
use super::{Layout, Place};
use crate::{DataLoader, Error, Executor, Result};

/// Meshes are tried from the narrowest replica on, until so many have fitted.
const MESHES: usize = 6;

/// Once a candidate fits, the search ends when its plans have had so many kernels in all. That takes some seconds.
const MOST_KERNELS: usize = 100_000;

/// Wider products would leave one host.
const MOST_MEMBERS: usize = 8;

/// The search for enough places ends here.
const MOST_PLACES: usize = 4096;

/// A step, as a layout is chosen for it.
pub(crate) struct Workload<'a> {
    pub program: Program,
    pub loader: &'a DataLoader,
    /// Whether micro-batches and stages would change the result, as they do with batch norm.
    pub needs_whole_batches: bool,
}

#[derive(Clone, Copy)]
struct Candidate {
    members: usize,
    stages: usize,
    shard_weights: bool,
    micro_batches: usize,
}

struct Search<'a> {
    layout: &'a Layout,
    workload: &'a Workload<'a>,
    speeds: Speeds,
    budget: Option<Budget>,
    /// The fastest so far, and its seconds.
    best: Option<(Candidate, f64)>,
    /// Why the first candidate would not do.
    refusal: Option<Error>,
    /// Those of all plans so far.
    kernels: usize,
}

/// What planning a candidate has shown.
#[derive(PartialEq)]
enum Verdict {
    /// It fits without recomputing for want of memory.
    Roomy,
    Fits,
    /// Smaller micro-batches might fit.
    TooLarge,
    /// They would not.
    Hopeless,
}

impl Layout {
    pub(crate) fn is_auto(&self) -> bool {
        self.is_auto
    }

    fn has_gpus(&self) -> bool {
        self.places.0.iter().any(|place| !matches!(place, Place::Cpu(_)))
    }

    /// The best for this job's places, which it measures. All ranks must call it together.
    pub(crate) fn choose(&self, workload: &Workload) -> Result<Self> {
        let arrangement = Arrangement { memory: self.arrangement.memory, ..Arrangement::default() };
        let mut executor = Executor::unsettled(&Self { arrangement, sequential: false, ..self.clone() })?;
        let speeds = Speeds::measure(&mut executor, self.has_gpus())?;
        let budget = Budget { recomputes_all: self.arrangement.recompute, ..executor.team.least_budget().clone() };
        let places = executor.team.places();
        let job = executor.job();
        drop(executor);

        let mut chosen = [0; 4];
        if job.rank() == 0 {
            let best = job.excused(|| Search::new(self, workload, speeds, Some(budget)).run(places))?;
            chosen = [best.members, best.stages, best.shard_weights.into(), best.micro_batches];
        }
        let [members, stages, shard_weights, micro_batches] = job.all_gather("the layout", &chosen)?[0];
        Ok(self.with(Candidate { members, stages, shard_weights: shard_weights != 0, micro_batches }))
    }

    /// The best for so many places that are not started.
    pub(crate) fn choose_on_paper(&self, workload: &Workload, places: usize) -> Result<Self> {
        Search::new(self, workload, Speeds::assumed(self.has_gpus()), None).run(places).map(|best| self.with(best))
    }

    fn with(&self, candidate: Candidate) -> Self {
        let above_one = |count: usize| (count > 1).then_some(count);
        let arrangement = Arrangement {
            members: above_one(candidate.members),
            stages: above_one(candidate.stages),
            shard_weights: candidate.shard_weights,
            micro_batches: above_one(candidate.micro_batches),
            ..self.arrangement.clone()
        };
        Self { arrangement, is_auto: false, ..self.clone() }
    }

    /// The flags that ask for its mesh and its micro-batches.
    pub(crate) fn flags(&self) -> String {
        let Arrangement { members, stages, micro_batches, shard_weights, recompute, .. } = self.arrangement;
        let numbers = [("--tensor-parallel", members), ("--stages", stages), ("--micro-batches", micro_batches)];
        let mut flags = Vec::from_iter(numbers.map(|(flag, number)| format!("{flag} {}", number.unwrap_or(1))));
        flags.extend(shard_weights.then(|| "--shard-weights".to_owned()));
        flags.extend(recompute.then(|| "--recompute".to_owned()));
        flags.join(" ")
    }
}

impl<'a> Search<'a> {
    fn new(layout: &'a Layout, workload: &'a Workload<'a>, speeds: Speeds, budget: Option<Budget>) -> Self {
        Self { layout, workload, speeds, budget, best: None, refusal: None, kernels: 0 }
    }

    fn run(mut self, places: usize) -> Result<Candidate> {
        if self.workload.needs_whole_batches {
            self.try_meshes(places, true, MESHES)?;
        }
        if self.best.is_none() {
            self.try_meshes(places, false, MESHES)?;
        }
        if let Some((best, _)) = self.best {
            return Ok(best);
        }

        let refusal =
            self.refusal.take().unwrap_or_else(|| error!(Setting, "its weights alone take more memory than they have"));
        let cause = refusal.to_string();
        let cause = cause.lines().next().unwrap_or_default();
        let doubled =
            std::iter::successors(Some(16), |count| Some(2 * count)).take_while(|&count| count <= MOST_PLACES);
        for more in (1..=8).chain(doubled).filter(|&more| more > places) {
            self.try_meshes(more, false, 1)?;
            if let Some((best, _)) = self.best {
                let flags = self.layout.with(best).flags();
                bail!(
                    Setting,
                    "no layout fits {places} places\n  {cause}\n  {more} such places would do, with {flags}"
                );
            }
        }
        bail!(Setting, "no layout fits {places} places, nor {MOST_PLACES} such\n  {refusal}")
    }

    /// What the user has set stays as it is.
    fn try_meshes(&mut self, places: usize, whole_batches: bool, enough: usize) -> Result<()> {
        let given = &self.layout.arrangement;
        let mut meshes = Vec::new();
        for members in given.members.map_or(1..=MOST_MEMBERS, |members| members..=members) {
            let stages = given.stages.map_or(1..=if whole_batches { 1 } else { places }, |stages| stages..=stages);
            let divides = |&stages: &usize| places.checked_rem(members.saturating_mul(stages)) == Some(0);
            meshes.extend(stages.filter(divides).map(|stages| (members, stages)));
        }
        if meshes.is_empty() && self.refusal.is_none() {
            // It says why what the user has set does not divide the places.
            self.refusal = self.layout.preview(&self.workload.program, self.workload.loader, places).err();
        }
        meshes.sort_by_key(|&(members, stages)| members * stages);

        let mut fitting = 0;
        for (members, stages) in meshes {
            let mut fits = false;
            for shard_weights in [false, true].into_iter().filter(|&shards| shards || !given.shard_weights) {
                let mesh = Candidate { members, stages, shard_weights, micro_batches: 1 };
                let verdict = self.try_micro_batches(mesh, places, whole_batches)?;
                fits |= matches!(verdict, Verdict::Roomy | Verdict::Fits);
                if verdict == Verdict::Roomy || members * stages == places {
                    break;
                }
            }
            fitting += usize::from(fits);
            if fitting == enough {
                break;
            }
        }
        Ok(())
    }

    fn try_micro_batches(&mut self, mesh: Candidate, places: usize, whole_batches: bool) -> Result<Verdict> {
        let given = &self.layout.arrangement;
        let replicas = places / (mesh.members * mesh.stages);
        let rows = self.workload.loader.sizes()?[0].div_ceil(replicas);
        let [fewest, most] = match given.micro_batches {
            Some(count) => [count; 2],
            None if whole_batches || given.shards.is_some() => [1; 2],
            None => [if mesh.stages > 1 { rows.min(2 * mesh.stages) } else { 1 }, rows],
        };

        let mut outcome = Verdict::Hopeless;
        let mut micro_batches = fewest;
        loop {
            let verdict = self.plan(Candidate { micro_batches, ..mesh }, places);
            let is_filled = mesh.stages == 1 || micro_batches >= 8 * mesh.stages;
            let is_last =
                micro_batches >= most || verdict == Verdict::Hopeless || (verdict == Verdict::Roomy && is_filled);
            if matches!(verdict, Verdict::Roomy | Verdict::Fits) {
                // Sharded weights may leave the room to do with fewer.
                let is_free = verdict == Verdict::Roomy && (micro_batches == fewest || outcome == Verdict::Roomy);
                outcome = if is_free { Verdict::Roomy } else { Verdict::Fits };
            }
            if is_last {
                return Ok(outcome);
            }
            micro_batches = most.min(2 * micro_batches);
        }
    }

    fn memory(&self) -> Option<usize> {
        self.budget.as_ref().map(|budget| budget.bytes).or(self.layout.arrangement.memory)
    }

    /// Less than a place needs for its variables alone. It spares planning what cannot fit.
    fn least_bytes(&self, candidate: Candidate, places: usize) -> usize {
        let holders = if candidate.shard_weights { places } else { candidate.members * candidate.stages };
        let share = |(_, variable): (_, &polyreme_core::ir::Variable)| match variable.purpose {
            Purpose::Weight if variable.frozen.is_some() => variable.ty.bytes() / 2 / holders,
            Purpose::Weight => variable.ty.bytes() / holders,
            Purpose::State => variable.ty.bytes() / places,
            Purpose::Other => 0,
        };
        self.workload.program.variables().map(share).sum()
    }

    fn plan(&mut self, candidate: Candidate, places: usize) -> Verdict {
        let memory = self.memory().unwrap_or(usize::MAX);
        let is_over = self.best.is_some() && self.kernels > MOST_KERNELS;
        if is_over || self.least_bytes(candidate, places) > memory {
            return Verdict::Hopeless;
        }
        let Workload { program, loader, .. } = self.workload;
        let preview = match self.layout.with(candidate).sketch(program, loader, places, self.budget.clone(), true) {
            Ok(preview) => preview,
            Err(error) => {
                self.refusal.get_or_insert(error);
                return Verdict::Hopeless;
            }
        };

        let chain = preview.places.iter().filter(|place| place.replica == 0 && place.member == 0);
        self.kernels += chain.map(|place| place.footprint.launches()).sum::<usize>();

        if let Some(refusal) = preview.places.iter().find_map(|place| place.refusal.clone()) {
            self.refusal.get_or_insert(refusal);
            let is_full = |place: &PlacePreview| place.footprint.variables + place.footprint.overhead >= memory;
            return if preview.places.iter().any(is_full) { Verdict::Hopeless } else { Verdict::TooLarge };
        }
        let replicas = places / (candidate.members * candidate.stages);
        let parts = self.layout.arrangement.shards.map_or(candidate.micro_batches, |shards| shards.div_ceil(replicas));
        let seconds = self.speeds.step(&preview, candidate.stages, parts);
        if self.best.is_none_or(|(_, best)| seconds < best) {
            self.best = Some((candidate, seconds));
        }
        if preview.places.iter().all(|place| place.footprint.bytes() < memory / 3 * 2) {
            Verdict::Roomy
        } else {
            Verdict::Fits
        }
    }
}
