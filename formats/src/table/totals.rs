//! Finds the row of sums that a spreadsheet has under its table. As a sample, it would swamp all others.

/// Fewer terms than this may add up to the next number by chance.
const LEAST_TERMS: usize = 4;

/// A sum may have been rounded by this share.
const ROUNDING: f64 = 1e-3;

/// Whether most of the columns that can tell end in their sum. A gap is NaN.
pub(super) fn end_in_sums<'a>(columns: impl Iterator<Item = &'a [f64]>) -> bool {
    let verdicts = Vec::from_iter(columns.filter_map(ends_in_sum));
    let sums = verdicts.iter().filter(|&&is_sum| is_sum).count();
    2 * sums > verdicts.len()
}

/// A column can tell if its sum lies well beyond each of its terms.
fn ends_in_sum(column: &[f64]) -> Option<bool> {
    let (last, above) = column.split_last()?;
    let mut terms = 0;
    let mut sum: f64 = 0.0;
    let mut largest = 0.0;
    for term in above.iter().filter(|term| term.abs() > 0.0) {
        terms += 1;
        sum += term;
        largest = term.abs().max(largest);
    }

    let can_tell = !last.is_nan() && terms >= LEAST_TERMS && sum.abs() > 2.0 * largest;
    can_tell.then(|| (last - sum).abs() <= ROUNDING * sum.abs())
}
