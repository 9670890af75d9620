//! Patterns for the names of weights.

use globset::{Glob, GlobMatcher};
use polyreme_core::error;

use crate::Result;

pub(crate) fn glob(pattern: &str) -> Result<GlobMatcher> {
    Glob::new(pattern).map(|glob| glob.compile_matcher()).map_err(|cause| error!(Setting, "{cause}"))
}

/// Whether it matches a weight that goes by any of these names.
pub(crate) fn matches_any(glob: &GlobMatcher, names: &[String]) -> bool {
    names.iter().any(|name| glob.is_match(name))
}
