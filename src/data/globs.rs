//! The columns and arrays that the user picks by their names. The label is never among them.

use std::cell::Cell;

use globset::{GlobBuilder, GlobMatcher};
use polyreme_core::error;

use crate::Result;

#[derive(Clone)]
pub(super) struct Globs<'a> {
    patterns: Vec<Pattern<'a>>,
    label: &'a str,
}

#[derive(Clone)]
struct Pattern<'a> {
    text: &'a str,
    glob: GlobMatcher,
    has_matched: Cell<bool>,
}

impl<'a> Globs<'a> {
    pub fn new(globs: &'a [String], label: &'a str) -> Result<Self> {
        let pattern = |text: &'a String| {
            let glob =
                GlobBuilder::new(text).case_insensitive(true).build().map_err(|cause| error!(Setting, "{cause}"))?;
            Ok(Pattern { text, glob: glob.compile_matcher(), has_matched: Cell::new(false) })
        };
        Ok(Self { patterns: globs.iter().map(pattern).collect::<Result<_>>()?, label })
    }

    /// A name also matches itself, whatever its brackets would mean in a glob.
    pub fn matches(&self, name: &str) -> bool {
        if name.trim().eq_ignore_ascii_case(self.label.trim()) {
            return false;
        }

        let mut matches = false;
        for pattern in &self.patterns {
            if pattern.text.to_lowercase() == name.to_lowercase() || pattern.glob.is_match(name) {
                pattern.has_matched.set(true);
                matches = true;
            }
        }
        matches
    }

    /// The globs that have matched nothing.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().filter(|pattern| !pattern.has_matched.get()).map(|pattern| pattern.text)
    }
}
