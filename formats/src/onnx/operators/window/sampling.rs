//! Where each position of a resized axis lies on the old one, and how much each neighbour there weighs.

use std::ops::Range;

/// By how much an axis grows.
#[derive(Clone, Copy)]
pub(super) enum Scale {
    /// As the file gives it. It is the rounding of a number such as 0.7, so what follows from it is rounded to `f32` too:
    /// 10 positions then become 7, and not 6.
    Factor(f32),
    /// The quotient of two sizes. It is kept apart, so that a position that is whole comes out whole.
    Sizes { new: usize, old: usize },
}

impl Scale {
    pub fn number(self) -> f64 {
        match self {
            Self::Factor(factor) => factor.into(),
            Self::Sizes { new, old } => new as f64 / old as f64,
        }
    }

    /// What a length on the old axis is on the new one.
    pub fn apply(self, length: usize) -> f64 {
        match self {
            Self::Factor(factor) => (length as f32 * factor).into(),
            Self::Sizes { new, old } => length as f64 * new as f64 / old as f64,
        }
    }

    /// What a length on the new axis is on the old one.
    fn undo(self, length: f64) -> f64 {
        match self {
            Self::Factor(factor) => (length as f32 / factor).into(),
            Self::Sizes { new, old } => length * old as f64 / new as f64,
        }
    }
}

/// ONNX's `coordinate_transformation_mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    HalfPixelForNearest,
    AlignCorners,
    Asymmetric,
    /// Between two fractions of the old axis.
    Crop {
        start: f64,
        end: f64,
    },
}

/// A function of the distance from a position, which gives a neighbour's weight.
#[derive(Clone, Copy)]
pub(super) enum Filter {
    Linear,
    /// Keys's cubic convolution, with its free coefficient.
    Cubic(f64),
}

impl Filter {
    /// The distance from which all weights are zero.
    fn radius(self) -> f64 {
        match self {
            Self::Linear => 1.0,
            Self::Cubic(_) => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        match self {
            _ if distance >= self.radius() => 0.0,
            Self::Linear => 1.0 - distance,
            Self::Cubic(a) if distance <= 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            Self::Cubic(a) => a * (distance - 1.0) * (distance - 2.0) * (distance - 2.0),
        }
    }
}

/// How neighbours are averaged.
#[derive(Clone, Copy)]
pub(super) struct Interpolation {
    pub filter: Filter,
    /// Whether the filter widens as the axis shrinks.
    pub antialias: bool,
    /// Whether neighbours beyond the axis are left out. If not, they repeat its ends.
    pub exclude_outside: bool,
}

/// One neighbour of a position.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    pub source: i64,
    pub weight: f64,
}

/// One axis that is resized.
pub(super) struct Sampling {
    pub old: usize,
    pub new: usize,
    pub scale: Scale,
    pub coordinates: Coordinates,
}

impl Sampling {
    /// Where a position of the new axis lies on the old one. That may be outside it.
    pub fn position(&self, at: usize) -> f64 {
        let at = at as f64;
        let last = self.old as f64 - 1.0;
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if self.new == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => self.scale.undo(at + 0.5) - 0.5,
            Coordinates::HalfPixelSymmetric => {
                let from_middle = at - (self.new as f64 - 1.0) / 2.0;
                last / 2.0 + self.scale.undo(from_middle)
            }
            Coordinates::HalfPixelForNearest => self.scale.undo(at + 0.5),
            Coordinates::AlignCorners => at * last / (self.new - 1) as f64,
            Coordinates::Asymmetric => self.scale.undo(at),
            Coordinates::Crop { start, end } if self.new == 1 => (start + end) * last / 2.0,
            Coordinates::Crop { start, end } => start * last + at * (end - start) * last / (self.new - 1) as f64,
        }
    }

    pub fn is_inside(&self, position: f64) -> bool {
        (0.0..=self.old as f64 - 1.0).contains(&position)
    }

    /// The position of the old axis that is closest to a whole number.
    pub fn clamp(&self, position: f64) -> i64 {
        (position as i64).clamp(0, self.old as i64 - 1)
    }

    /// The factor on distances, before the filter sees them.
    fn sharpness(&self, interpolation: Interpolation) -> f64 {
        if interpolation.antialias { self.scale.number().min(1.0) } else { 1.0 }
    }

    /// The neighbours of each position, counted from the whole number at or below it.
    pub fn reach(&self, interpolation: Interpolation) -> Range<i64> {
        let radius = (interpolation.filter.radius() / self.sharpness(interpolation)).ceil() as i32;
        1 - i64::from(radius)..1 + i64::from(radius)
    }

    /// The neighbours of a position of the new axis. Their weights add up to 1.
    pub fn taps(&self, at: usize, interpolation: Interpolation) -> Vec<Tap> {
        let position = self.position(at);
        let tap = |offset: i64| {
            let neighbour = position.floor() + offset as f64;
            let distance = (neighbour - position).abs() * self.sharpness(interpolation);
            let is_left_out = interpolation.exclude_outside && !self.is_inside(neighbour);
            let weight = if is_left_out { 0.0 } else { interpolation.filter.weight(distance) };
            Tap { source: self.clamp(neighbour), weight }
        };
        let mut taps: Vec<Tap> = self.reach(interpolation).map(tap).collect();

        let total: f64 = taps.iter().map(|tap| tap.weight).sum();
        if total != 0.0 {
            for tap in &mut taps {
                tap.weight /= total;
            }
        }
        taps
    }
}
