//! Which weights learn.

use globset::GlobMatcher;
use polyreme_core::ensure;

use crate::Result;
use crate::glob::{glob, matches_any};

#[derive(Clone, Default)]
pub(crate) struct Selection {
    frozen: Vec<GlobMatcher>,
    only: Vec<GlobMatcher>,
}

impl Selection {
    pub fn new(frozen: &[String], only: &[String]) -> Result<Self> {
        let compile = |patterns: &[String]| patterns.iter().map(|pattern| glob(pattern)).collect::<Result<_>>();
        Ok(Self { frozen: compile(frozen)?, only: compile(only)? })
    }

    pub fn none() -> Self {
        Self { frozen: vec![glob("*").expect("it is valid")], only: Vec::new() }
    }

    /// Whether a weight that goes by any of these names learns.
    pub fn learns(&self, names: &[String]) -> bool {
        let matches = |globs: &[GlobMatcher]| globs.iter().any(|glob| matches_any(glob, names));
        (self.only.is_empty() || matches(&self.only)) && !matches(&self.frozen)
    }

    /// Refuses a pattern that matches nothing: a slip in one would otherwise train the wrong weights in silence.
    pub fn check(&self, names: &[&String]) -> Result<()> {
        for glob in self.frozen.iter().chain(&self.only) {
            let pattern = glob.glob().glob();
            let some = &names[..names.len().min(6)];
            ensure!(
                names.iter().any(|name| glob.is_match(name)),
                Setting,
                "{pattern:?} matches no weight; their names begin with {some:?}"
            );
        }
        Ok(())
    }
}
