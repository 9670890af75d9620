//! NumPy's `.npz` files of named arrays.

use std::path::Path;

use polyreme_formats::npz;

use crate::{Array, Result};

/// Reads all arrays of numbers. A type that tensors lack becomes the narrowest that holds it.
pub fn load(path: impl AsRef<Path>) -> Result<Vec<(String, Array)>> {
    npz::read(path.as_ref())?.into_iter().map(|(name, stored)| Ok((name, stored.to_array()?))).collect()
}

/// Writes arrays, uncompressed. NumPy has no `bf16`, so that becomes `f32`.
pub fn save(path: impl AsRef<Path>, arrays: &[(String, Array)]) -> Result<()> {
    npz::write(path.as_ref(), arrays)
}
