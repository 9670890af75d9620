//! Whether a model gets its input divided by 255.
//!
//! For a new model that follows from how the file stores it. A trained one gets the same pixels as the same numbers,
//! whichever type a later file has them in.

use polyreme_formats::Scale;

use super::trained::Origin;
use crate::{DType, Data, Graph, Result, Tensor};

const WHITE: f64 = 255.0;

/// What a new model takes an array of bytes for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Bytes {
    /// Pixels, which it wants from 0 to 1.
    Pixels,
    /// Numbers like any others.
    Numbers,
}

/// What the numbers of a field are like in their file.
struct Survey {
    /// The largest magnitude.
    largest: f64,
    are_whole: bool,
    has_negatives: bool,
    is_integer_type: bool,
    /// Whether a new model would get them divided.
    are_pixels: bool,
}

impl Survey {
    fn is_divided_after(&self, trained: Scale) -> bool {
        let had_fractions = trained.largest <= 1.0;
        if !trained.divided {
            return self.are_pixels && had_fractions && self.largest > 1.0;
        }
        if self.are_whole {
            // Floats that are all 0 or 1 are black and white, unless the bytes were 0 or 1 too.
            return self.is_integer_type || had_fractions || self.largest > 1.0;
        }
        // Resized images: of the two ranges, theirs is the nearer.
        !self.has_negatives && self.largest > WHITE.sqrt()
    }
}

/// The largest magnitude that the model gets.
fn seen(scale: Scale) -> f64 {
    if scale.divided { scale.largest / WHITE } else { scale.largest }
}

/// Whether one looks like pixels up to 255, and the other like pixels that have been scaled.
fn disagree(trained: Scale, given: Scale, survey: &Survey) -> bool {
    if trained.divided {
        return seen(given) > 1.5;
    }

    let is_bytes = |scale| (WHITE / 4.0..=WHITE).contains(&seen(scale));
    let is_scaled = |scale| seen(scale) > 0.0 && seen(scale) < 4.0;
    if survey.are_whole {
        let leaves_fractions = survey.is_integer_type && trained.largest <= 1.0 && seen(given) > 1.0;
        leaves_fractions || (is_scaled(trained) && is_bytes(given))
    } else {
        is_bytes(trained) && is_scaled(given)
    }
}

impl Data {
    /// `tensor`, which has the numbers of the model's one input, as floats of this type. Its graph notes the scale.
    pub(super) fn scaled(&self, field: usize, tensor: &Tensor, to: DType, bytes: Bytes) -> Result<Tensor> {
        let graph = tensor.graph();
        let Some(survey) = self.survey(field, bytes)? else { return tensor.cast(to) };
        let preset = || graph.state().settings.preset.as_ref()?.note.scale;
        let trained = self.trained.map_or_else(preset, |trained| trained.scale);

        let divided = trained.map_or(survey.are_pixels, |trained| survey.is_divided_after(trained));
        let given = Scale { largest: survey.largest, divided };
        graph.state().scale = Some(given);
        match trained {
            // Tables have no types, and their ranges differ for honest reasons.
            Some(_) if self.is_table_for_table() => {}
            Some(trained) if disagree(trained, given, &survey) => graph.warn(format!(
                "the model was trained on numbers up to {:.3}{}, but {self} gives it numbers up to {:.3}; scale both \
                 files alike",
                seen(trained),
                if trained.divided { " (pixels divided by 255)" } else { "" },
                seen(given)
            )),
            None if !divided => self.warn_of_bytes(graph, field),
            _ => {}
        }

        let exact = if to == DType::Bf16 { DType::F32 } else { to };
        match (self.has_pixels, divided) {
            (false, true) => (tensor.cast(exact)? / WHITE)?.cast(to),
            (true, false) => (tensor * WHITE)?.round()?.cast(to),
            _ => tensor.cast(to),
        }
    }

    pub(super) fn warn_of_bytes(&self, graph: &Graph, field: usize) {
        let field = &self.fields()[field];
        if field.dtype == DType::U8 {
            graph.warn(format!("{:?} holds bytes, which the model gets as they are, from 0 to 255", field.name));
        }
    }

    fn is_table_for_table(&self) -> bool {
        self.table.is_some() && self.trained.is_some_and(|trained| trained.origin == Origin::Named)
    }

    /// Of data that is not stored, only bytes say by their type what they are like.
    fn survey(&self, field: usize, bytes: Bytes) -> Result<Option<Survey>> {
        let dtype = self.fields()[field].dtype;
        let mut survey = Survey {
            largest: 0.0,
            are_whole: true,
            has_negatives: false,
            is_integer_type: self.has_pixels || matches!(dtype, DType::U8 | DType::I32 | DType::I64),
            are_pixels: self.has_pixels || (dtype == DType::U8 && bytes == Bytes::Pixels),
        };
        let Some(excerpt) = self.excerpt(field)? else {
            return Ok((dtype == DType::U8).then_some(Survey { largest: WHITE, ..survey }));
        };

        for number in excerpt.iter_f64().filter(|number| number.is_finite()) {
            let number = if self.has_pixels { (number * WHITE).round() } else { number };
            survey.largest = survey.largest.max(number.abs());
            survey.are_whole &= number.fract() == 0.0;
            survey.has_negatives |= number < 0.0;
        }
        Ok(Some(survey))
    }
}
