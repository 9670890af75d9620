//! What lets several programs run on one scope: each brings the variables that the scope lacks, and takes over the
//! optimizer's state that another has shared out among the replicas.

use std::collections::{BTreeMap, HashMap, HashSet};

use polyreme_core::Deferred;
use polyreme_core::ir::Part;
use polyreme_distributed::{Holdings, Team};

use super::Scope;
use crate::host::cpu;
use crate::optim::is_state;
use crate::{Program, Result};

/// The part of a variable that each place has.
type Slices = Vec<Option<Part>>;

/// What a scope remembers of its programs. It is the same on all ranks, but for the slices.
#[derive(Default)]
pub(super) struct Programs {
    /// The variables that have been given a value. Another rank's stage may hold them by now.
    pub variables: HashSet<String>,
    /// For each program's number, how the replicas had its optimizer's state after its last run.
    slices: HashMap<u64, BTreeMap<String, Slices>>,
    last: Option<u64>,
    /// Whether several have the same state of an optimizer.
    share_state: bool,
}

impl Scope {
    /// Makes it ready for a run of `program`. All ranks must call it together.
    pub(crate) fn admit(&mut self, program: &Program, team: &Team) -> Result<()> {
        self.fit(team.shares())?;
        if self.programs.last == Some(program.number) {
            return Ok(());
        }

        if !self.programs.slices.contains_key(&program.number) {
            self.add_missing(program)?;
            self.programs.slices.insert(program.number, BTreeMap::new());
        }
        if self.programs.share_state && team.replicas() > 1 {
            self.take_over_state(program, team)?;
        }
        self.programs.last = Some(program.number);
        Ok(())
    }

    fn add_missing(&mut self, program: &Program) -> Result<()> {
        let host = cpu()? as _;
        let given = program.given.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let first_values: BTreeMap<_, _> = Deferred::stores(&program.startup, &host).chain(given).collect();

        for (name, value) in first_values {
            if self.programs.variables.insert(name.to_owned()) {
                for place in &mut self.places {
                    place.variables.defer(name, value.clone());
                }
            } else if is_state(name) {
                self.programs.share_state = true;
            }
        }
        Ok(())
    }

    /// Each program slices the state in its own way. Unless that is known to be the present one, it starts from the whole.
    fn take_over_state(&mut self, program: &Program, team: &Team) -> Result<()> {
        let now = self.slices();
        let is_own = |name: &str| is_state(name) && program.given.contains_key(name);
        let wanted = &self.programs.slices[&program.number];
        let differs = now.iter().any(|(name, slices)| is_own(name) && wanted.get(name) != Some(slices));
        if let Some(last) = self.programs.last {
            self.programs.slices.insert(last, now);
        }
        if !team.job().all_gather("the slices of the optimizer's state", &differs)?.contains(&true) {
            return Ok(());
        }

        let holdings = Holdings::new(team.job(), &self.places, is_own)?;
        let whole = holdings.types().map(|(name, _)| Ok((name.to_owned(), holdings.everywhere(name)?)));
        for (name, array) in whole.collect::<Result<Vec<_>>>()? {
            self.set(&name, array);
        }
        Ok(())
    }

    /// Those of each variable that is shared out.
    fn slices(&self) -> BTreeMap<String, Slices> {
        let of = |name| Vec::from_iter(self.places.iter().map(|place| place.variables.part(name).cloned()));
        let all = self.names().map(|name| (name.to_owned(), of(name)));
        all.filter(|(_, slices)| slices.iter().any(Option::is_some)).collect()
    }
}
