//! What a converted loop keeps from trip to trip: its flags, and its place in a range or an iterator.

#![allow(missing_docs)]

use std::iter::Peekable;
use std::ops::{Range, RangeInclusive};

use polyreme_core::ensure;

use super::carried::Slot;
use super::converted::{Condition, OnTensors, Pair, Plain, Test};
use crate::{Carried, Operand, Result, Tensor};

/// Whether a `break` or `continue` has been passed.
#[derive(Clone)]
pub struct Flag(Tensor);

impl Flag {
    pub fn new(raised: bool) -> Self {
        Self(Tensor::scalar(raised))
    }

    #[track_caller]
    pub fn is_clear(&self) -> Result<Test<OnTensors>> {
        self.0.test()?.negated()
    }
}

impl Carried for Flag {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
        self.0.visit(visit)
    }
}

/// A `for` over a range of which a bound is a tensor.
pub struct Counter {
    next: Tensor,
    end: Tensor,
    inclusive: bool,
}

impl Counter {
    pub(super) fn new(like: &Tensor, start: impl Operand, end: impl Operand, inclusive: bool) -> Result<Self> {
        Ok(Self { next: start.beside(like)?, end: end.beside(like)?, inclusive })
    }

    #[track_caller]
    pub fn has_more(&mut self, stop: &Flag) -> Result<Test<OnTensors>> {
        let going = stop.is_clear()?;
        let inside = if self.inclusive { self.next.less_equal(&self.end)? } else { self.next.less(&self.end)? };
        let inside = (!going.is(false)).then_some(inside.test()?);
        going.join(false, inside)
    }

    pub fn item(&mut self) -> Result<Tensor> {
        let following = (&self.next + 1)?;
        Ok(std::mem::replace(&mut self.next, following))
    }

    pub fn slot(&mut self) -> Slot<'_> {
        Slot::Tensors(&mut self.next)
    }
}

/// A `for` over a plain iterator. It is unrolled, even after a `break` on a traced tensor.
pub struct Items<I: Iterator>(Peekable<I>, usize);

impl<I: Iterator> Items<I> {
    /// The most trips that are recorded after a `break` that may have been taken.
    const MAX_GUARDED: usize = 10_000;

    pub fn new(items: impl IntoIterator<IntoIter = I>) -> Result<Self> {
        Ok(Self(items.into_iter().peekable(), 0))
    }

    #[track_caller]
    pub fn has_more(&mut self, stop: &Flag) -> Result<Test<Plain>> {
        self.1 += usize::from(stop.0.is_traced());
        ensure!(
            self.1 <= Self::MAX_GUARDED,
            Invalid,
            "the loop{} would be unrolled more than {} times; loop on a tensor",
            stop.0.graph().origin(),
            Self::MAX_GUARDED
        );
        (!stop.is_clear()?.is(false) && self.0.peek().is_some()).test()
    }

    pub fn item(&mut self) -> Result<I::Item> {
        Ok(self.0.next().expect("it has more"))
    }

    pub fn slot(&mut self) -> Slot<'_> {
        Slot::Plain("the iterator")
    }
}

pub trait PlainRange<T> {
    fn until(self) -> Result<Items<Range<T>>>
    where
        Range<T>: Iterator;
    fn through(self) -> Result<Items<RangeInclusive<T>>>
    where
        RangeInclusive<T>: Iterator;
}

impl<T: Clone> PlainRange<T> for Pair<'_, T, T> {
    fn until(self) -> Result<Items<Range<T>>>
    where
        Range<T>: Iterator,
    {
        Items::new(self.0.clone()..self.1.clone())
    }

    fn through(self) -> Result<Items<RangeInclusive<T>>>
    where
        RangeInclusive<T>: Iterator,
    {
        Items::new(self.0.clone()..=self.1.clone())
    }
}
