//! Sizes that follow from the free axes of a program: polynomials in their names, such as `4 batch length - 1`.
//!
//! Each polynomial has one normal form and is interned, so equal sizes are equal words, and a shape stays `Copy`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::{LazyLock, Mutex};

use super::Dim;

/// Each product of names, in their order, with its factor. No factor is zero.
type Terms = BTreeMap<Vec<&'static str>, i64>;

/// A polynomial that has at least one name in it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Polynomial(&'static Terms);

/// A whole number that may depend on free axes. Unlike the size of an axis, it may be negative. Arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    /// One that is known.
    Number(i64),
    /// One that is known once the free axes are.
    Symbolic(Polynomial),
}

impl Size {
    /// The size of the free axis of this name.
    pub fn free(name: &'static str) -> Self {
        Self::from_terms(Terms::from([(vec![name], 1)]))
    }

    /// That of an axis, unless the axis has only a name or nothing at all.
    pub fn of(dim: Dim) -> Option<Self> {
        match dim {
            Dim::Fixed(size) => Some(Self::Number(size.try_into().unwrap_or(i64::MAX))),
            Dim::Symbolic(polynomial) => Some(Self::Symbolic(polynomial)),
            Dim::Named(_) | Dim::Unknown => None,
        }
    }

    /// An axis of this size, unless that is a negative number.
    pub fn dim(self) -> Option<Dim> {
        match self {
            Self::Number(number) => usize::try_from(number).ok().map(Dim::Fixed),
            Self::Symbolic(polynomial) => Some(Dim::Symbolic(polynomial)),
        }
    }

    /// The number, if it is known.
    pub fn number(self) -> Option<i64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    /// The number, where the free axes have been bound.
    pub fn bound(self) -> i64 {
        self.number().expect("the program's axes are bound")
    }

    /// The free axes that it depends on. A name may come several times.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let terms = if let Self::Symbolic(polynomial) = self { Some(polynomial.0) } else { None };
        terms.into_iter().flat_map(Terms::keys).flatten().copied()
    }

    /// What it is where each free axis has the size that `size_of` gives.
    pub fn substitute(self, size_of: impl Fn(&'static str) -> Self) -> Self {
        let Self::Symbolic(polynomial) = self else { return self };
        let mut sum = Self::Number(0);
        for (names, &factor) in polynomial.0 {
            sum = sum + names.iter().fold(Self::Number(factor), |product, &name| product * size_of(name));
        }
        sum
    }

    /// Whether it cannot fall as a free axis grows.
    pub fn never_falls(self) -> bool {
        self.terms().iter().all(|(names, &factor)| names.is_empty() || factor > 0)
    }

    /// The quotient, if `divisor` divides it whatever the free axes are.
    pub fn exactly_over(self, divisor: Self) -> Option<Self> {
        if let (Self::Number(dividend), Self::Number(divisor)) = (self, divisor) {
            return (dividend.checked_rem(divisor)? == 0).then(|| Self::Number(dividend / divisor));
        }
        // Long division. The leading term has the most names, so each round leaves a smaller one.
        let leading = |size: Self| size.terms().into_iter().max_by_key(|(names, _)| (names.len(), names.clone()));
        let (divisor_names, divisor_factor) = leading(divisor)?;
        let mut quotient = Self::Number(0);
        let mut rest = self;
        while let Some((mut names, factor)) = leading(rest) {
            for name in &divisor_names {
                names.remove(names.iter().position(|own| own == name)?);
            }
            if factor.checked_rem(divisor_factor)? != 0 {
                return None;
            }
            let term = Self::from_terms(Terms::from([(names, factor / divisor_factor)]));
            quotient = quotient + term;
            rest = rest - term * divisor;
        }
        Some(quotient)
    }

    fn terms(self) -> Terms {
        match self {
            Self::Number(0) => Terms::new(),
            Self::Number(number) => Terms::from([(Vec::new(), number)]),
            Self::Symbolic(polynomial) => polynomial.0.clone(),
        }
    }

    fn from_terms(mut terms: Terms) -> Self {
        static INTERNED: LazyLock<Mutex<HashSet<&'static Terms>>> = LazyLock::new(Mutex::default);
        terms.retain(|_, factor| *factor != 0);
        if terms.keys().all(Vec::is_empty) {
            return Self::Number(terms.into_values().sum());
        }
        let mut interned = INTERNED.lock().expect("nothing panics under it");
        if let Some(&known) = interned.get(&terms) {
            return Self::Symbolic(Polynomial(known));
        }
        let new = Box::leak(Box::new(terms));
        interned.insert(new);
        Self::Symbolic(Polynomial(new))
    }
}

fn add_term(terms: &mut Terms, names: Vec<&'static str>, factor: i64) {
    let sum = terms.entry(names).or_default();
    *sum = sum.saturating_add(factor);
}

impl From<i64> for Size {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        if let (Self::Number(left), Self::Number(right)) = (self, other) {
            return Self::Number(left.saturating_add(right));
        }
        let mut sum = self.terms();
        for (names, factor) in other.terms() {
            add_term(&mut sum, names, factor);
        }
        Self::from_terms(sum)
    }
}

impl Mul for Size {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        if let (Self::Number(left), Self::Number(right)) = (self, other) {
            return Self::Number(left.saturating_mul(right));
        }
        let mut product = Terms::new();
        for (left_names, left_factor) in self.terms() {
            for (mut names, right_factor) in other.terms() {
                names.extend(&left_names);
                names.sort_unstable();
                add_term(&mut product, names, left_factor.saturating_mul(right_factor));
            }
        }
        Self::from_terms(product)
    }
}

impl Neg for Size {
    type Output = Self;

    fn neg(self) -> Self {
        self * Self::Number(-1)
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Symbolic(polynomial) => write!(f, "{polynomial:?}"),
        }
    }
}

/// As in `4*batch*length-1`.
impl fmt::Debug for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for (names, &factor) in self.0.iter().rev() {
            text += if factor < 0 { "-" } else { "+" };
            let magnitude = factor.unsigned_abs().to_string();
            let shown = (magnitude != "1" || names.is_empty()).then_some(magnitude.as_str());
            text += &Vec::from_iter(shown.into_iter().chain(names.iter().copied())).join("*");
        }
        f.write_str(text.trim_start_matches('+'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Key;

    /// A small polynomial in `a` and `b`, drawn under a key.
    fn drawn(key: Key) -> Size {
        let [a, b] = ["a", "b"].map(Size::free);
        let terms = [Size::Number(1), a, b, a * b, a * a];
        let factor = |index: usize| Size::Number(key.below(index as u64, 5) as i64 - 2);
        (0..terms.len()).fold(Size::Number(0), |sum, index| sum + factor(index) * terms[index])
    }

    #[test]
    fn arithmetic_agrees_with_that_of_numbers() {
        let at = |size: Size| size.substitute(|name| Size::Number(if name == "a" { 7 } else { 11 })).number().unwrap();
        for seed in 0..200 {
            let [x, y] = [0, 1].map(|index| drawn(Key::new(seed).child(index)));
            assert_eq!([x + y, x - y, x * y].map(at), [at(x) + at(y), at(x) - at(y), at(x) * at(y)]);
            assert_eq!((x * y).exactly_over(y), (y != Size::Number(0)).then_some(x), "{x} times {y}");
            assert!(x.exactly_over(y).is_none_or(|quotient| quotient * y == x));
        }
    }

    #[test]
    fn a_polynomial_prints_in_one_form() {
        let [batch, length] = ["batch", "length"].map(Size::free);
        assert_eq!((length * batch * 4.into() - 1.into()).to_string(), "4*batch*length-1");
        assert_eq!((batch + length - batch - length).number(), Some(0));
    }
}
