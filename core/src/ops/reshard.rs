//! Changes what the places that share a product have of a value. None of it has a kernel: distribution makes collectives
//! and slices of it.

use super::{Backward, Band, Gradients, Op, operands};
use crate::Result;
use crate::ir::{Builder, Type};

/// From one sharding to another. The gradient of each is its neighbour here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reshard {
    /// Hands a whole value to work that is shared out, so each place gets a term of its gradient.
    Spread,
    /// Adds up the places' terms.
    Sum,
    /// Keeps this place's band of an axis.
    Keep { axis: usize, band: Band },
    /// Joins the places' bands of an axis.
    Join { axis: usize, band: Band },
}

impl Op for Reshard {
    fn name(&self) -> &str {
        match self {
            Self::Spread => "spread_to_bands",
            Self::Sum => "sum_of_bands",
            Self::Keep { .. } => "keep_band",
            Self::Join { .. } => "join_bands",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        let shape = match *self {
            Self::Spread | Self::Sum => x.shape.clone(),
            Self::Keep { axis, band } => x.shape.with(axis, band.of(x.shape[axis].size()).len()),
            Self::Join { axis, band } => x.shape.with(axis, band.whole(x.shape[axis].size())),
        };
        Ok(vec![Type::new(x.dtype, shape)])
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let transposed = match *self {
            Self::Spread => Self::Sum,
            Self::Sum => Self::Spread,
            Self::Keep { axis, band } => Self::Join { axis, band },
            Self::Join { axis, band } => Self::Keep { axis, band },
        };
        Ok(vec![Some(b.apply(transposed, &[at.gradient()?])?)])
    }

    fn is_view(&self) -> bool {
        *self == Self::Spread
    }
}
