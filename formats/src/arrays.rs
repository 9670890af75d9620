//! Named arrays as a dataset: a sample is one row of each.

use polyreme_core::reader::{Dataset, Field};
use polyreme_core::{Array, Result, ensure};

use crate::Stored;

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
        let fields =
            names.iter().zip(&arrays).map(|(name, array)| Field::new(name, array.dtype(), &array.shape()[1..]));
        Ok(Self { fields: fields.collect(), arrays })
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
