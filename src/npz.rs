//! NumPy's `.npz` files of named arrays.

use std::path::Path;

use polyreme_core::bail;
use polyreme_formats::{Unread, npz};

use crate::{Array, Result};

/// Reads all arrays of numbers. A type that tensors lack becomes the narrowest that holds it.
pub fn load(path: impl AsRef<Path>) -> Result<Vec<(String, Array)>> {
    let path = path.as_ref();
    let mut arrays = Vec::new();
    for (name, stored) in npz::read(path)? {
        if let Some(Unread { content, .. }) = Unread::of_large_numbers(&name, &stored) {
            bail!(Data, "cannot read {name:?} in {}: it holds {content}; save it as float64", path.display());
        }
        arrays.push((name, stored.to_array()?));
    }
    Ok(arrays)
}

/// Writes arrays, uncompressed. NumPy has no `bf16`, so that becomes `f32`.
pub fn save(path: impl AsRef<Path>, arrays: &[(String, Array)]) -> Result<()> {
    npz::write(path.as_ref(), arrays)
}
