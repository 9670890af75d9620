//! Each reader, on files as they are really written and on damaged ones.

mod arrays;
mod mutations;
mod onnx_cases;
mod onnx_corners;
mod onnx_scenarios;
mod tables;

use std::path::{Path, PathBuf};

use polyreme_core::reader::Dataset;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Each field's name, type and numbers, for the given rows.
fn contents(dataset: &dyn Dataset, rows: &[usize]) -> Vec<String> {
    let field = |(index, field): (usize, &polyreme_core::reader::Field)| {
        let mut batch = field.zeros(rows.len()).unwrap();
        dataset.gather(index, rows, &mut batch).unwrap();
        format!("{} {}{:?} {:?}", field.name, field.dtype, field.shape, batch.to_f64s())
    };
    dataset.fields().iter().enumerate().map(field).collect()
}
