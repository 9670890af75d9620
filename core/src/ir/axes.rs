//! The named axes of a program that is being compiled, and what the compiler has assumed of the free ones.
//!
//! A program is compiled for one example of its input shapes, but a free axis stays a symbol in every type. Whatever
//! compares symbolic sizes gets the example's answer, and leaves a guard. Whatever needs a number *pins* the axes in
//! it: the attempt ends there, and the compiler starts again with those axes fixed. So a compiled program is right for
//! all shapes that meet its guards.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Mutex, MutexGuard};

use super::{Dim, Size};

/// The size of each named axis.
pub type AxisSizes = BTreeMap<&'static str, usize>;

/// A free axis is at least this long. One of size 1 broadcasts, and one of size 0 has no elements, so both are fixed.
const SHORTEST_FREE: usize = 2;

/// The named axes of one attempt to compile a program.
#[derive(Debug, Default)]
pub struct Axes {
    example: AxisSizes,
    free: BTreeSet<&'static str>,
    assumptions: Mutex<Assumptions>,
}

#[derive(Debug, Default)]
struct Assumptions {
    /// Sizes that must not be negative.
    guards: HashSet<Size>,
    pinned: BTreeSet<&'static str>,
}

impl Axes {
    /// The axes of `example`, of which those that `may_be_free` picks are free if they are long enough.
    pub fn new(example: AxisSizes, may_be_free: impl Fn(&'static str) -> bool) -> Self {
        let free = example.keys().copied().filter(|&name| may_be_free(name) && example[name] >= SHORTEST_FREE);
        Self { free: free.collect(), example, assumptions: Mutex::default() }
    }

    /// The names of the free ones.
    pub fn free(&self) -> &BTreeSet<&'static str> {
        &self.free
    }

    /// The free ones whose numbers something has needed.
    pub fn pinned(&self) -> BTreeSet<&'static str> {
        self.assumptions().pinned.clone()
    }

    /// Whether there are any such.
    pub fn has_pinned(&self) -> bool {
        !self.free.is_empty() && !self.assumptions().pinned.is_empty()
    }

    /// The size of a named axis, if an input has it: a symbol if it is free, and else a number.
    pub fn size_of(&self, name: &'static str) -> Option<Size> {
        let &example = self.example.get(name)?;
        Some(if self.free.contains(name) { Size::free(name) } else { Size::Number(example as i64) })
    }

    /// A size with numbers for the axes that are not free here.
    pub fn resolve(&self, size: Size) -> Size {
        size.substitute(|name| self.size_of(name).expect("a symbol is the axis of an input"))
    }

    /// What a size is in the example. It assumes nothing, so only estimates may follow from it.
    pub fn example(&self, size: Size) -> i64 {
        evaluate(size, &self.example)
    }

    /// The same, for an axis.
    pub fn example_dim(&self, dim: Dim) -> usize {
        match dim {
            Dim::Fixed(size) => size,
            other => self.example(Size::of(other).expect("the program is lowered")).max(0) as usize,
        }
    }

    /// The number that a size is. It pins the free axes in it.
    pub fn pin(&self, size: Size) -> i64 {
        if size.number().is_none() {
            self.assumptions().pinned.extend(size.names());
        }
        self.example(size)
    }

    /// Whether `small` is at most `large`, which is assumed from now on.
    pub fn is_at_most(&self, small: Size, large: Size) -> bool {
        if let (Size::Number(small), Size::Number(large)) = (small, large) {
            return small <= large;
        }
        let holds = self.example(large - small) >= 0;
        let guard = if holds { large - small } else { small - large - 1.into() };
        let at_shortest = guard.substitute(|_| Size::Number(SHORTEST_FREE as i64));
        let is_certain = guard.never_falls() && at_shortest.number() >= Some(0);
        if !is_certain {
            self.assumptions().guards.insert(guard);
        }
        holds
    }

    /// Whether two sizes are equal, which is assumed from now on.
    pub fn are_equal(&self, one: Size, other: Size) -> bool {
        if self.example(one) <= self.example(other) {
            self.is_at_most(other, one) && self.is_at_most(one, other)
        } else {
            self.is_at_most(one, other)
        }
    }

    /// Whether what was compiled with these axes is right for other sizes of them.
    pub fn admit(&self, sizes: &AxisSizes) -> bool {
        let fits = |(name, &example): (&&'static str, &usize)| match sizes.get(name) {
            Some(&size) if self.free.contains(name) => size >= SHORTEST_FREE,
            size => size == Some(&example),
        };
        sizes.len() == self.example.len()
            && self.example.iter().all(fits)
            && self.assumptions().guards.iter().all(|&guard| evaluate(guard, sizes) >= 0)
    }

    fn assumptions(&self) -> MutexGuard<'_, Assumptions> {
        self.assumptions.lock().expect("nothing panics under it")
    }
}

fn evaluate(size: Size, sizes: &AxisSizes) -> i64 {
    size.substitute(|name| Size::Number(sizes[name] as i64)).bound()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(size: usize) -> AxisSizes {
        AxisSizes::from([("length", size)])
    }

    #[test]
    fn a_comparison_holds_for_every_size_that_is_admitted() {
        let axes = Axes::new(length(40), |_| true);
        let free = axes.size_of("length").unwrap();
        assert!(axes.is_at_most(free, 64.into()));
        assert!(!axes.are_equal(free, 1.into()));
        assert!(!axes.is_at_most(free, 9.into()));
        let admitted = Vec::from_iter((0..100).filter(|&size| axes.admit(&length(size))));
        assert_eq!(admitted, Vec::from_iter(10..=64));
        assert!(!axes.has_pinned());
    }

    #[test]
    fn an_axis_of_one_is_never_free() {
        let axes = Axes::new(length(1), |_| true);
        assert_eq!(axes.size_of("length"), Some(Size::Number(1)));
        assert!(axes.admit(&length(1)) && !axes.admit(&length(2)));
    }
}
