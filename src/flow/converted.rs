//! What the code that `#[to_static]` writes calls. It is no part of the API.
//!
//! The macro cannot see types, so it leaves each choice between plain Rust and tensors to method resolution: an
//! inherent method for tensors comes before a trait's for everything else.

#![allow(missing_docs)]

pub use super::block::Truth;
pub use super::branch::Branch;
pub use super::carried::Slot;
pub use super::repeat::Loop;
pub use super::trips::{Counter, Flag, Items, PlainRange};
use crate::{Carried, Operand, Result, Tensor};

/// The kind of a condition on plain values, under which any variable may change.
#[derive(Clone, Copy, Default)]
pub struct Plain;

/// The kind of a condition on tensors, under which only tensors may.
#[derive(Clone, Copy, Default)]
pub struct OnTensors;

#[diagnostic::on_unimplemented(
    message = "`{Self}` is a plain Rust value, which cannot change under a condition on tensors",
    label = "this depends on a tensor",
    note = "make it a `Tensor`, or a tuple or vector of tensors"
)]
pub trait MadeOfTensors: Carried {}

#[diagnostic::do_not_recommend]
impl<T: Carried> MadeOfTensors for T {}

impl Plain {
    pub fn slot<'a, T: ?Sized>(self, name: &'static str, _: &mut T) -> Slot<'a> {
        Slot::Plain(name)
    }

    pub fn finish<T>(self, _: Branch, _: &mut [Slot], first: Option<T>, second: Option<T>) -> Result<T> {
        Ok(first.or(second).expect("one branch has run"))
    }
}

impl OnTensors {
    pub fn slot<'a, T: MadeOfTensors>(self, _: &'static str, variable: &'a mut T) -> Slot<'a> {
        Slot::Tensors(variable)
    }

    pub fn finish<T: MadeOfTensors>(
        self,
        branch: Branch,
        slots: &mut [Slot],
        first: Option<T>,
        second: Option<T>,
    ) -> Result<T> {
        branch.finish(slots, first, second)
    }
}

/// A variable under a `break` or `continue`, of which only the run shows whether it depends on a traced tensor.
pub struct Probe<'a, T: ?Sized>(pub &'static str, pub &'a mut T);

impl<'a, T: Carried> Probe<'a, T> {
    pub fn slot(self) -> Slot<'a> {
        Slot::Tensors(self.1)
    }
}

pub trait PlainProbe {
    fn slot<'a>(self) -> Slot<'a>;
}

impl<T: ?Sized> PlainProbe for Probe<'_, T> {
    fn slot<'a>(self) -> Slot<'a> {
        Slot::Plain(self.0)
    }
}

/// Borrows a variable, or what it refers to if it is a reference.
pub trait Reborrow {
    fn __reborrow(&mut self) -> &mut Self {
        self
    }
}

impl<T: ?Sized> Reborrow for T {}

/// A condition and its kind.
pub struct Test<K>(pub Truth, pub K);

#[diagnostic::on_unimplemented(message = "a condition must be a `bool` or a `Tensor`, not `{Self}`")]
pub trait Condition {
    type Kind;

    #[track_caller]
    fn test(&self) -> Result<Test<Self::Kind>>;
}

impl Condition for bool {
    type Kind = Plain;

    fn test(&self) -> Result<Test<Plain>> {
        Ok(Test(Truth::Known(*self), Plain))
    }
}

impl Condition for Tensor {
    type Kind = OnTensors;

    fn test(&self) -> Result<Test<OnTensors>> {
        Ok(Test(Truth::of(self)?, OnTensors))
    }
}

impl<T: Condition> Condition for &T {
    type Kind = T::Kind;

    fn test(&self) -> Result<Test<T::Kind>> {
        T::test(self)
    }
}

/// The kind of a condition that is made of two.
pub trait Join<K> {
    type Kind: Default;
}

impl<K: Default> Join<K> for Plain {
    type Kind = K;
}

impl<K> Join<K> for OnTensors {
    type Kind = Self;
}

impl<K> Test<K> {
    /// Whether it is known to be `truth`, so that the other side of `&&` or `||` is not evaluated.
    pub fn is(&self, truth: bool) -> bool {
        matches!(self.0, Truth::Known(own) if own == truth)
    }

    #[track_caller]
    pub fn negated(self) -> Result<Self> {
        let truth = match self.0 {
            Truth::Known(truth) => Truth::Known(!truth),
            Truth::Traced(tensor) => Truth::Traced(tensor.equal(0)?),
        };
        Ok(Self(truth, self.1))
    }

    /// `||` if `decisive` is true, and else `&&`.
    #[track_caller]
    pub fn join<L>(self, decisive: bool, other: Option<Test<L>>) -> Result<Test<K::Kind>>
    where
        K: Join<L>,
    {
        let truth = match (self.0, other.map(|other| other.0)) {
            (own, None) => own,
            (Truth::Known(_), Some(other)) => other,
            (Truth::Traced(own), Some(other)) if decisive => Truth::Traced(own.maximum(other.tensor())?),
            (Truth::Traced(own), Some(other)) => Truth::Traced(own.minimum(other.tensor())?),
        };
        Ok(Test(truth, Default::default()))
    }
}

#[diagnostic::on_unimplemented(
    message = "`#[to_static]` cannot convert this condition on a tensor",
    label = "this depends on a tensor",
    note = "its block has a `return`, gives a variable its first value, or has a `break` or `continue` that is not a \
        plain statement of the loop"
)]
pub trait StaysPlain {}

#[diagnostic::do_not_recommend]
impl StaysPlain for Plain {}

pub fn plain<K: StaysPlain>(test: Test<K>) -> bool {
    test.is(true)
}

/// The two sides of a comparison or a range.
pub struct Pair<'a, L: ?Sized, R: ?Sized>(pub &'a L, pub &'a R);

/// A number on the left of a tensor.
pub trait Number: Operand + Copy {}

impl Number for i32 {}
impl Number for f64 {}

macro_rules! comparisons {
    ($($name:ident $mirror:ident $operator:tt $bound:ident $plain:ident;)+) => {
        comparisons!(@tensor Tensor, $($name $mirror)+);
        comparisons!(@tensor &Tensor, $($name $mirror)+);
        $(pub trait $plain {
            fn $name(self) -> Result<Test<Plain>>;
        }

        impl<L: $bound<R> + ?Sized, R: ?Sized> $plain for Pair<'_, L, R> {
            fn $name(self) -> Result<Test<Plain>> {
                (*self.0 $operator *self.1).test()
            }
        })+
    };
    (@tensor $tensor:ty, $($name:ident $mirror:ident)+) => {
        impl<R: Operand + Clone> Pair<'_, $tensor, R> {
            $(#[track_caller]
            pub fn $name(self) -> Result<Test<OnTensors>> {
                self.0.$name(self.1.clone())?.test()
            })+

            pub fn until(self) -> Result<Counter> {
                Counter::new(self.0, Tensor::clone(self.0), self.1.clone(), false)
            }

            pub fn through(self) -> Result<Counter> {
                Counter::new(self.0, Tensor::clone(self.0), self.1.clone(), true)
            }
        }

        impl<L: Number> Pair<'_, L, $tensor> {
            $(#[track_caller]
            pub fn $name(self) -> Result<Test<OnTensors>> {
                self.1.$mirror(*self.0)?.test()
            })+

            pub fn until(self) -> Result<Counter> {
                Counter::new(self.1, *self.0, Tensor::clone(self.1), false)
            }

            pub fn through(self) -> Result<Counter> {
                Counter::new(self.1, *self.0, Tensor::clone(self.1), true)
            }
        }
    };
}

comparisons! {
    less greater < PartialOrd PlainLess;
    less_equal greater_equal <= PartialOrd PlainLessEqual;
    greater less > PartialOrd PlainGreater;
    greater_equal less_equal >= PartialOrd PlainGreaterEqual;
    equal equal == PartialEq PlainEqual;
    not_equal not_equal != PartialEq PlainNotEqual;
}
