//! Which elements of a variable one place holds.

use std::ops::Range;

use super::Type;
use crate::{Array, Result};

/// A place's part of a variable. It keeps the same `stripe` of every `period` elements, which is a band of one axis, and
/// of those, as they follow one another, a run of `elements`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// The type of the variable.
    pub whole: Type,
    /// The type that the place has it in.
    pub ty: Type,
    /// At least 1.
    pub period: usize,
    /// Not empty, and within the period.
    pub stripe: Range<usize>,
    /// Counted among those of the stripes.
    pub elements: Range<usize>,
}

/// Elements that two parts both have.
pub struct Overlap {
    /// Where they begin in the first.
    pub first: usize,
    /// Where they begin in the second.
    pub second: usize,
    /// How many they are.
    pub len: usize,
}

impl Part {
    /// All of a variable.
    pub fn all(ty: &Type) -> Self {
        let period = ty.elements().max(1);
        Self { whole: ty.clone(), ty: ty.clone(), period, stripe: 0..period, elements: 0..ty.elements() }
    }

    /// These positions of each of the `outer` equal runs of an axis.
    pub fn band(whole: &Type, axis: usize, outer: usize, positions: Range<usize>) -> Self {
        let sizes = whole.shape.sizes();
        let inner: usize = sizes[axis + 1..].iter().product();
        let ty = Type::new(whole.dtype, whole.shape.with(axis, outer * positions.len()));
        Self {
            whole: whole.clone(),
            period: sizes[axis] / outer * inner,
            stripe: positions.start * inner..positions.end * inner,
            elements: 0..ty.elements(),
            ty,
        }
    }

    /// Some of its elements, as a vector.
    pub fn slice(self, elements: Range<usize>) -> Self {
        let first = self.elements.start;
        let ty = Type::fixed(self.ty.dtype, &[elements.len()]);
        Self { ty, elements: first + elements.start..first + elements.end, ..self }
    }

    /// Whether it has all elements.
    pub fn is_all(&self) -> bool {
        self.elements.len() == self.whole.elements()
    }

    /// Where its elements lie in the whole, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Self { mut period, mut stripe, elements, .. } = self.clone();
        if stripe.len() == period {
            period = elements.end.max(1);
            stripe = 0..period;
        }
        let width = stripe.len();
        let stripes = elements.start / width..elements.end.div_ceil(width);
        let runs = stripes.map(move |number| {
            let before = number * width;
            let start = number * period + stripe.start;
            start + elements.start.saturating_sub(before)..start + (elements.end - before).min(width)
        });
        runs.filter(|run| !run.is_empty())
    }

    /// What it has in common with another part of the same variable, in order.
    pub fn overlaps(&self, other: &Self) -> impl Iterator<Item = Overlap> + use<> {
        let mut own_runs = self.numbered_runs().peekable();
        let mut other_runs = other.numbered_runs().peekable();
        std::iter::from_fn(move || {
            loop {
                let (own_start, own) = own_runs.peek()?.clone();
                let (other_start, other) = other_runs.peek()?.clone();
                let common = own.start.max(other.start)..own.end.min(other.end);
                if own.end <= other.end {
                    own_runs.next();
                } else {
                    other_runs.next();
                }
                if !common.is_empty() {
                    let first = own_start + common.start - own.start;
                    let second = other_start + common.start - other.start;
                    return Some(Overlap { first, second, len: common.len() });
                }
            }
        })
    }

    /// Each run, after the number of elements in those before it.
    fn numbered_runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        self.runs().scan(0, |before, run| {
            let start = *before;
            *before += run.len();
            Some((start, run))
        })
    }

    /// Copies what it has in common with the `source`, whose elements are `from`, into its own.
    pub fn fill(&self, own: &mut Array, source: &Self, from: &Array) -> Result<()> {
        let size = self.ty.dtype.size();
        own.write_bytes(|bytes| {
            for Overlap { first, second, len } in self.overlaps(source) {
                bytes[first * size..][..len * size].copy_from_slice(&from.bytes()[second * size..][..len * size]);
            }
        })
    }

    /// Its elements of the whole.
    pub fn cut(&self, whole: &Array) -> Result<Array> {
        if self.is_all() {
            return whole.reshape(&self.ty.shape.sizes());
        }
        let mut own = self.zeros()?;
        self.fill(&mut own, &Self::all(&self.whole), whole)?;
        Ok(own)
    }

    /// Room for its elements.
    pub fn zeros(&self) -> Result<Array> {
        Array::zeros(self.ty.dtype, &self.ty.shape.sizes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn any_part_is_filled_from_the_parts_of_any_other_layout() -> Result<()> {
        let ty = Type::fixed(DType::F32, &[3, 12, 2]);
        let whole = Array::new(&[3, 12, 2], &Vec::from_iter((0..72).map(|at| at as f32)))?;
        let band = Part::band(&ty, 1, 3, 1..2);
        assert_eq!(band.cut(&whole)?.to_f64s()[..8], [2.0, 3.0, 10.0, 11.0, 18.0, 19.0, 26.0, 27.0]);
        assert_eq!(band.slice(3..6).cut(&whole)?.to_f64s(), [11.0, 18.0, 19.0]);

        let sliced = |part: Part| {
            let len = part.elements.len();
            [0..0, 0..5, 5..len].map(|elements| part.clone().slice(elements))
        };
        let layouts = [
            Vec::from(sliced(Part::all(&ty))),
            [0..1, 1..4].map(|positions| sliced(Part::band(&ty, 1, 3, positions))).concat(),
            Vec::from([0..2, 2..3].map(|positions| Part::band(&ty, 0, 1, positions))),
        ];
        for sources in &layouts {
            for wanted in layouts.iter().flatten() {
                let mut own = wanted.zeros()?;
                for source in sources {
                    wanted.fill(&mut own, source, &source.cut(&whole)?)?;
                }
                assert_eq!(own, wanted.cut(&whole)?);
            }
        }
        Ok(())
    }
}
