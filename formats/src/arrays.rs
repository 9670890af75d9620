//! Named arrays as a dataset: a sample is one row of each.

use polyreme_core::reader::{Dataset, Field};
use polyreme_core::{Array, Result, ensure};

use crate::Stored;
use crate::stored::Encoding;

/// An array of a file that no tensor can hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unread {
    /// Its name.
    pub name: String,
    /// The size of its first axis, if it has one.
    pub rows: Option<usize>,
    /// What it holds, such as "text".
    pub content: &'static str,
}

impl Unread {
    /// The reason not to read an array of `u64`, if it has a number that would change as an `i64`.
    pub fn of_large_numbers(name: &str, array: &Stored) -> Option<Self> {
        let top = if array.big_endian { 0 } else { 7 };
        let is_large = array.encoding == Encoding::U64 && array.bytes().chunks_exact(8).any(|word| word[top] > 127);
        let rows = array.shape().first().copied();
        is_large.then(|| Self { name: name.to_owned(), rows, content: "integers of 2^63 or more" })
    }
}

/// Arrays with equally many rows.
pub struct Arrays {
    fields: Vec<Field>,
    arrays: Vec<Stored>,
}

impl Arrays {
    /// Refuses arrays of unequal length. Scalars describe no sample, and are left out.
    pub fn new(named: impl IntoIterator<Item = (String, Stored)>) -> Result<Self> {
        let (names, arrays): (Vec<String>, Vec<Stored>) =
            named.into_iter().filter(|(_, array)| !array.shape().is_empty()).unzip();
        ensure!(!arrays.is_empty(), Data, "it holds no array of numbers");
        let lengths = || names.iter().zip(&arrays).map(|(name, array)| format!("{name:?} has {}", array.shape()[0]));
        let equal = arrays.iter().all(|array| array.shape()[0] == arrays[0].shape()[0]);
        ensure!(
            equal,
            Data,
            "each array needs one row for each sample, but {}; keep other arrays, and a test set, in another file",
            lengths().collect::<Vec<_>>().join(", ")
        );
        // Such rows take no room, so a tiny file could declare any number of them.
        let rows = arrays[0].shape()[0];
        let are_empty = rows > 0 && arrays.iter().all(|array| array.shape().contains(&0));
        ensure!(!are_empty, Data, "its {rows} rows hold no numbers: each array has an axis of size 0");

        let fields =
            names.iter().zip(&arrays).map(|(name, array)| Field::new(name, array.dtype(), &array.shape()[1..]));
        Ok(Self { fields: fields.collect(), arrays })
    }

    /// Whether the first array gives the bytes of its file divided by 255.
    pub fn has_pixels(&self) -> bool {
        self.arrays[0].encoding == Encoding::Pixel
    }
}

impl Dataset for Arrays {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> usize {
        self.arrays[0].shape()[0]
    }

    fn gather(&self, field: usize, rows: &[usize], batch: &mut Array) -> Result<()> {
        self.arrays[field].gather(rows.iter().copied(), batch)
    }
}
