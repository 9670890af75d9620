//! Reads the numbers of a table, whose decimal mark is a point or a comma throughout.

use polyreme_core::{Result, bail, ensure};

/// A cell and its line.
type Witness = Option<(String, u64)>;

/// What the cells so far say about the decimal mark.
pub(super) struct Numbers {
    delimiter: u8,
    point: Marks,
    comma: Marks,
}

#[derive(Default)]
struct Marks {
    first: Witness,
    /// Whether some cell's mark cannot be a separator of thousands.
    decimal: bool,
}

impl Numbers {
    pub fn new(delimiter: u8) -> Self {
        Self { delimiter, point: Marks::default(), comma: Marks::default() }
    }

    pub fn parse(&mut self, cell: &str, line: u64) -> Result<f64> {
        let Ok(number) = cell.parse::<f64>().or_else(|_| cell.replace(',', ".").replace('\u{2212}', "-").parse())
        else {
            match cell.to_lowercase().as_str() {
                "true" => return Ok(1.0),
                "false" => return Ok(0.0),
                _ => bail!(
                    Data,
                    "{cell:?} is not a number; write it with no unit and no separator of thousands, or leave the \
                     column out (--ignore)\n  --categorical takes a column of categories, and --text with --tokenizer one of sentences"
                ),
            }
        };
        ensure!((number as f32).is_finite(), Data, "{cell:?} is not a finite number; replace it or remove the row");
        for (mark, marks) in [('.', &mut self.point), (',', &mut self.comma)] {
            if let Some((whole, fraction)) = cell.split_once(mark).filter(|_| !marks.decimal) {
                let whole = whole.trim_start_matches(['-', '+']);
                marks.first.get_or_insert_with(|| (cell.to_owned(), line));
                marks.decimal = fraction.len() != 3 || !(1..=3).contains(&whole.len()) || whole.starts_with('0');
            }
        }
        Ok(number)
    }

    /// Refuses a table in which a mark may separate thousands.
    pub fn check(&self) -> Result<()> {
        const REMEDY: &str = "save the numbers with one decimal mark and no separator of thousands";
        let (usual, unusual) =
            if self.delimiter == b';' { (&self.comma, &self.point) } else { (&self.point, &self.comma) };
        match (&usual.first, &unusual.first) {
            (Some((one, first)), Some((other, second))) => {
                bail!(Data, "line {first} has {one:?} and line {second} has {other:?}; {REMEDY}")
            }
            (None, Some((cell, line))) if !unusual.decimal => {
                bail!(Data, "{cell:?} on line {line} may be a fraction or thousands; {REMEDY}")
            }
            _ => Ok(()),
        }
    }
}
