//! What outlives a run: persistent variables and started loaders, on each place of this process.

mod programs;

use std::collections::{BTreeMap, BTreeSet};

use polyreme_core::ensure;
use polyreme_core::reader::Share;
use polyreme_distributed::{Holdings, Job};

use crate::optim::is_master;
use crate::preset::Preset;
use crate::{Array, Result, Weights};
use programs::Programs;

/// The state that programs run on. Programs that share a scope share the variables that they name alike.
///
/// A variable that it lacks gets its first value from the first program with that variable to run on it.
pub struct Scope {
    pub(crate) places: Vec<polyreme_core::Scope>,
    /// The rows of each batch that each place reads.
    pub(crate) shares: Vec<Share>,
    /// Those of the places, if they are traced.
    pub(crate) tracks: Vec<polyreme_profiler::Track>,
    programs: Programs,
}

impl Default for Scope {
    fn default() -> Self {
        Self {
            places: vec![polyreme_core::Scope::new()],
            shares: vec![Share::ALL],
            tracks: Vec::new(),
            programs: Programs::default(),
        }
    }
}

impl Scope {
    /// An empty scope.
    pub fn new() -> Self {
        Self::default()
    }

    /// A variable's value: a snapshot, which later runs leave alone.
    ///
    /// The ranks of a job share out an optimizer's state, so that takes [`Executor::variables`](crate::Executor::variables).
    pub fn get(&self, name: &str) -> Result<Array> {
        let holdings = Holdings::new(Job::alone(), &self.places, |own| own == name)?;
        ensure!(
            holdings.types().count() == 1,
            Invalid,
            "the scope has no variable {name:?}; its names begin with {:?}",
            self.names().take(6).collect::<Vec<_>>()
        );
        holdings.everywhere(name)
    }

    /// Sets a variable. In a job, each rank must set the same value.
    pub fn set(&mut self, name: &str, value: Array) {
        self.programs.variables.insert(name.to_owned());
        for place in &mut self.places {
            place.variables.set(name, value.clone());
        }
    }

    /// Sets each of its variables to the array of that name, such as [`Executor::variables`](crate::Executor::variables)
    /// gives. If one is missing or has another shape, that is an error, and nothing is set.
    ///
    /// Other arrays become variables too, for the programs that have not yet run on it.
    pub fn restore(&mut self, variables: &Weights) -> Result<()> {
        let mut arrays: BTreeMap<String, Array> =
            variables.iter().map(|(name, array)| (name.to_owned(), array.clone())).collect();

        let given = Preset::from(variables);
        // A place may have only a slice of a variable, and these are the types of the whole.
        for (name, ty) in Holdings::new(Job::alone(), &self.places, |_| true)?.types() {
            let array = match variables.get(name) {
                None if is_master(name) => Array::zeros(ty.dtype, &ty.shape.sizes())?,
                _ => given.matching(name, ty)?.make()?,
            };
            arrays.insert(name.to_owned(), array);
        }

        for (name, array) in arrays {
            self.set(&name, array);
        }
        Ok(())
    }

    /// The names of its variables, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.iter().flat_map(|place| place.variables.types().into_keys()).collect::<BTreeSet<_>>().into_iter()
    }

    /// Lays it out for places that read these shares.
    fn fit(&mut self, shares: &[Share]) -> Result<()> {
        if self.shares == shares {
            return Ok(());
        }
        ensure!(
            !self.places.iter().any(|place| place.has_readers()),
            Invalid,
            "a loader was started in this scope for another layout; start it in a scope from Executor::start"
        );
        let mut fitted = Self {
            places: shares.iter().map(|_| polyreme_core::Scope::new()).collect(),
            shares: shares.to_vec(),
            ..Self::default()
        };
        self.names().try_for_each(|name| self.get(name).map(|value| fitted.set(name, value)))?;
        *self = Self { programs: std::mem::take(&mut self.programs), ..fitted };
        Ok(())
    }
}
