//! Whether a trainer may move to another thread, which depends on the model and the closures that it takes.

use std::marker::PhantomData;

/// Marks a [`Trainer`](super::Trainer) that takes any model and closure, and so is not [`Send`].
#[derive(Debug)]
pub struct ThisThread(PhantomData<*const ()>);

/// Marks a [`Trainer`](super::Trainer) that is [`Send`], and so takes only a model and closures that are.
#[derive(Debug)]
pub struct AnyThread(());

/// A trainer with this mark may keep a `T`. It is not exported, so nobody can add to these two.
pub trait Admits<T> {}

impl<T> Admits<T> for ThisThread {}

impl<T: Send> Admits<T> for AnyThread {}
