//! What a branch can give, and a loop can carry.

use polyreme_core::{bail, ensure};

use crate::{Result, Tensor};

/// Tensors that travel together: a tensor, a channel, or a tuple, array, vector or option of such.
///
/// Implement it for a struct of your own by visiting each field.
pub trait Carried {
    /// Shows `visit` each of its tensors, always in the same order.
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()>;
}

impl Carried for Tensor {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
        visit(self);
        Ok(())
    }
}

/// An error in either branch is the error of the whole.
impl<T: Carried> Carried for Result<T> {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
        self.as_mut().map_err(|error| error.clone())?.visit(visit)
    }
}

macro_rules! collections {
    ($([$($parameter:tt)*] $collection:ty),+) => {$(
        impl<T: Carried, $($parameter)*> Carried for $collection {
            fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
                self.iter_mut().try_for_each(|item| item.visit(visit))
            }
        }
    )+};
}

collections!([] Vec<T>, [] Option<T>, [const N: usize] [T; N]);

macro_rules! tuples {
    ($($name:ident)*) => {
        #[allow(non_snake_case, unused_variables)]
        impl<$($name: Carried),*> Carried for ($($name,)*) {
            fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
                let ($($name,)*) = self;
                $($name.visit(visit)?;)*
                Ok(())
            }
        }
        tuples!(@shorter $($name)*);
    };
    (@shorter) => {};
    (@shorter $first:ident $($name:ident)*) => { tuples!($($name)*); };
}

tuples!(A B C D E F G H);

/// A variable that a block assigns to.
pub enum Slot<'a> {
    /// It holds tensors.
    Tensors(&'a mut dyn Carried),
    /// It holds a plain Rust value, and has this name.
    Plain(&'static str),
}

/// The tensors that the variables hold.
pub(super) fn read(slots: &mut [Slot]) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for slot in slots {
        match slot {
            Slot::Tensors(carried) => carried.visit(&mut |tensor| tensors.push(tensor.clone()))?,
            Slot::Plain(name) => bail!(
                Invalid,
                "whether `{name}` changes depends on a traced tensor, but it is a plain Rust value; make it a tensor"
            ),
        }
    }
    Ok(tensors)
}

pub(super) fn write(slots: &mut [Slot], tensors: Vec<Tensor>) -> Result<()> {
    check_count(read(slots)?.len(), tensors.len())?;
    let mut tensors = tensors.into_iter();
    slots.iter_mut().try_for_each(|slot| match slot {
        Slot::Tensors(carried) => carried.visit(&mut |tensor| *tensor = tensors.next().expect("counted above")),
        Slot::Plain(_) => Ok(()),
    })
}

pub(super) fn check_count(one: usize, other: usize) -> Result<()> {
    ensure!(
        one == other,
        Invalid,
        "the number of tensors cannot depend on a traced tensor, but it is {one} one way and {other} the other"
    );
    Ok(())
}
