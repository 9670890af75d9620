//! What numbers lose in a narrower type. Ordinary rounding is no loss.

use std::collections::HashMap;

use polyreme_core::{ensure, with_element};

use crate::{DType, Element, Result};

/// From here on, an `f64` no longer holds every whole number.
pub(super) const EXACT_LIMIT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Refuses a number that an integer type does not hold.
pub(super) fn check_integer(number: f64, to: DType) -> Result<()> {
    let range = match to {
        DType::Bool => 0.0..=1.0,
        DType::U8 => 0.0..=255.0,
        DType::I32 => f64::from(i32::MIN)..=f64::from(i32::MAX),
        _ => i64::MIN as f64..=(i64::MAX as f64).next_down(),
    };
    ensure!(number.fract() == 0.0 && range.contains(&number), Data, "{number} is no {to}");
    Ok(())
}

/// What one feature's numbers lose as floats of this type, if that matters. One that becomes infinite is an error.
pub(super) fn loss(numbers: impl Iterator<Item = f64>, to: DType) -> Result<Option<String>> {
    let round: fn(f64) -> f64 = with_element!(to, T => |number| T::from_f64(number).to_f64());
    let mut low = f64::INFINITY;
    let mut high = f64::NEG_INFINITY;
    let mut worst = 0f64;
    let mut whole = WholeNumbers::new(to);
    for number in numbers.filter(|number| number.is_finite()) {
        let rounded = round(number);
        ensure!(rounded.is_finite(), Data, "{number:e} is too large for {to}; scale the numbers down");
        low = low.min(number);
        high = high.max(number);
        worst = worst.max((rounded - number).abs());
        whole.add(number, rounded);
    }

    if let Some([one, other]) = whole.merged {
        return Ok(Some(format!("{one} and {other} become the same number")));
    }
    // A smaller spread is only the rounding of a constant; and `bf16` is known to be coarse.
    let spread = high - low;
    let is_blurred = to == DType::F32 && spread > 1e-13 * high.abs() && worst > spread / 100.0;
    Ok(is_blurred.then(|| format!("numbers from {low:?} to {high:?} change by up to {worst:.1e}")))
}

/// What [`loss`] cannot see: two integers that not even `f64` tells apart.
pub(super) fn loss_in_f64(integers: &[i64]) -> Option<String> {
    let mut large = Vec::from_iter(integers.iter().copied().filter(|&integer| (integer as f64).abs() >= EXACT_LIMIT));
    large.sort_unstable();
    large.dedup();
    let pair = large.windows(2).find(|pair| pair[0] as f64 == pair[1] as f64)?;
    Some(format!("{} and {} become the same number", pair[0], pair[1]))
}

/// Looks for two whole numbers that round alike.
struct WholeNumbers {
    /// Smaller ones are exact.
    limit: f64,
    /// The first that has been rounded to each value.
    seen: HashMap<u64, f64>,
    merged: Option<[f64; 2]>,
}

impl WholeNumbers {
    fn new(to: DType) -> Self {
        let limit = if to == DType::Bf16 { 1 << 8 } else { 1 << f32::MANTISSA_DIGITS };
        Self { limit: limit.into(), seen: HashMap::new(), merged: None }
    }

    fn add(&mut self, number: f64, rounded: f64) {
        if self.merged.is_none() && number.abs() >= self.limit && number.fract() == 0.0 {
            let first = *self.seen.entry(rounded.to_bits()).or_insert(number);
            self.merged = (first != number).then_some([first, number]);
        }
    }
}
