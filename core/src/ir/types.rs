//! The type of a value: its element type and its shape, any axis of which may be unknown until the program runs.

use std::fmt;
use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

use super::{Polynomial, Size};
use crate::{DType, Result, bail, ensure};

/// The most bytes that one tensor may have. It keeps all index arithmetic far from overflow.
const MAX_BYTES: usize = 1 << 44;

/// The size of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dim {
    /// A number.
    Fixed(usize),
    /// Decided by what is fed. Axes of one name have one size.
    Named(&'static str),
    /// Decided by what is fed, or following from such sizes. In a reshape: whatever is left.
    Unknown,
    /// Follows from free axes. Only a program that is being compiled has it, and then none of the two above.
    #[doc(hidden)]
    Symbolic(Polynomial),
}

/// Arithmetic on sizes, for the crates of Polyreme. What follows from a name alone is unknown.
#[doc(hidden)]
impl Dim {
    /// The size, where all are known.
    pub fn size(self) -> usize {
        self.fixed().expect("the program's axes are bound")
    }

    pub fn plus(self, other: impl Into<Self>) -> Self {
        self.combine(other.into(), |left, right| Some(left + right))
    }

    /// Unknown if it is negative.
    pub fn minus(self, other: impl Into<Self>) -> Self {
        self.combine(other.into(), |left, right| Some(left - right))
    }

    pub fn times(self, other: impl Into<Self>) -> Self {
        match (self, other.into()) {
            (Self::Fixed(1), dim) | (dim, Self::Fixed(1)) => dim,
            (left, right) => left.combine(right, |left, right| Some(left * right)),
        }
    }

    /// The quotient, if it is exact whatever is fed.
    pub fn over(self, other: impl Into<Self>) -> Option<Self> {
        Some(self.combine(other.into(), Size::exactly_over)).filter(|&quotient| quotient != Self::Unknown)
    }

    pub fn product(dims: &[Self]) -> Self {
        dims.iter().fold(Self::Fixed(1), |product, &dim| product.times(dim))
    }

    fn combine(self, other: Self, operation: impl Fn(Size, Size) -> Option<Size>) -> Self {
        let result = Size::of(self).zip(Size::of(other)).and_then(|(left, right)| operation(left, right));
        result.and_then(Size::dim).unwrap_or(Self::Unknown)
    }
}

impl Dim {
    /// The size, if it is known.
    pub fn fixed(self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(size) } else { None }
    }

    /// The better known of two sizes that must be equal, or `None` if they cannot be. A symbolic size equals
    /// only itself, for nothing checks it later.
    pub(crate) fn unify(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Fixed(a), Self::Fixed(b)) if a != b => None,
            (Self::Unknown, _) => Some(other),
            (_, Self::Unknown) => Some(self),
            (Self::Symbolic(_), _) | (_, Self::Symbolic(_)) => (self == other).then_some(self),
            (_, Self::Fixed(_)) => Some(other),
            _ => Some(self),
        }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&'static str> for Dim {
    fn from(name: &'static str) -> Self {
        Self::Named(name)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
            Self::Symbolic(polynomial) => write!(f, "{polynomial:?}"),
        }
    }
}

/// The sizes of a value's axes, slowest first.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Shape(SmallVec<[Dim; 4]>);

impl Shape {
    /// A shape of known sizes.
    pub fn fixed(sizes: &[usize]) -> Self {
        sizes.iter().map(|&size| Dim::Fixed(size)).collect()
    }

    /// Whether every size is known.
    pub fn is_fixed(&self) -> bool {
        self.iter().all(|dim| dim.fixed().is_some())
    }

    /// The sizes.
    ///
    /// # Panics
    /// If one is not known. All are once a program's axes have been bound.
    pub fn sizes(&self) -> Vec<usize> {
        self.iter().map(|dim| dim.size()).collect()
    }

    /// This shape with another size for one axis.
    pub fn with(&self, axis: usize, dim: impl Into<Dim>) -> Self {
        let mut shape = self.clone();
        shape[axis] = dim.into();
        shape
    }

    /// The better known of two shapes that must be equal, or `None` if they cannot be.
    pub fn unify(&self, other: &[Dim]) -> Option<Self> {
        (self.len() == other.len()).then(|| self.iter().zip(other).map(|(a, b)| a.unify(*b)).collect())?
    }

    /// The shape of an elementwise result, by NumPy's rule.
    pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Self> {
        let rank = a.len().max(b.len());
        let at = |shape: &[Dim], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1.into(), |own| shape[own]);
        let size = |axis| match (at(a, axis), at(b, axis)) {
            (Dim::Fixed(1), dim) | (dim, Dim::Fixed(1)) => Ok(dim),
            (a, b) if a.unify(b).is_none() => {
                bail!(Invalid, "sizes {a} and {b} do not broadcast: from the last axis on, they must be equal or 1")
            }
            (dim @ Dim::Fixed(_), _) | (_, dim @ Dim::Fixed(_)) => Ok(dim),
            (a, b) => Ok(if a == b { a } else { Dim::Unknown }),
        };
        (0..rank).map(size).collect()
    }
}

impl Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut [Dim] {
        &mut self.0
    }
}

impl FromIterator<Dim> for Shape {
    fn from_iter<I: IntoIterator<Item = Dim>>(dims: I) -> Self {
        Self(dims.into_iter().collect())
    }
}

impl<D: Into<Dim> + Copy> From<&[D]> for Shape {
    fn from(dims: &[D]) -> Self {
        dims.iter().map(|&dim| dim.into()).collect()
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
    }
}

/// The element type and shape of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of the elements.
    pub dtype: DType,
    /// The sizes of the axes.
    pub shape: Shape,
}

impl Type {
    /// That of an array.
    pub fn of(array: &crate::Array) -> Self {
        array.ty()
    }

    /// A type of the given shape.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// A type of known sizes.
    pub fn fixed(dtype: DType, sizes: &[usize]) -> Self {
        Self::new(dtype, Shape::fixed(sizes))
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements. Panics as [`Shape::sizes`] does.
    pub fn elements(&self) -> usize {
        self.shape.iter().map(|dim| dim.size()).product()
    }

    /// The number of bytes. Panics as [`Shape::sizes`] does.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// Whether a value could have both types.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape.unify(&other.shape).is_some()
    }

    /// Refuses a type that is too large to index. An empty axis counts as 1, because strides ignore it.
    pub fn check_size(&self) -> Result<()> {
        let sizes = self.shape.iter().filter_map(|dim| dim.fixed());
        let bytes = sizes.fold(self.dtype.size(), |bytes, size| bytes.saturating_mul(size.max(1)));
        ensure!(bytes <= MAX_BYTES, Invalid, "{self} is too large: a tensor may have at most 16 TiB");
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
