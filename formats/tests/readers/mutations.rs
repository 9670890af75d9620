//! Seeded damage to valid files: a reader may refuse them or read them, but never panics.

use std::path::Path;

use polyreme_core::random::Key;
use polyreme_core::reader::Dataset;
use polyreme_core::{Array, Result};
use polyreme_formats::idx::{self, Part};
use polyreme_formats::images::{Images, Listing, Wishes};
use polyreme_formats::{Note, Stored, npz, safetensors, table};

use crate::arrays::{IMAGES, LABELS, gzip};
use crate::{contents, fixture};

/// Writes damaged copies of `whole` to `path`, and calls `read` on each.
pub fn survive(path: &Path, whole: &[u8], rounds: u64, read: impl Fn() -> Result<()>) {
    std::fs::write(path, whole).unwrap();
    read().unwrap();
    let mut refused = 0;
    for key in (0..rounds).map(Key::new) {
        let mut bytes = whole.to_vec();
        for key in (0..1 + key.below(0, 3) as u64).map(|round| key.child(round)) {
            let at = key.below(0, bytes.len());
            match key.below(1, 8) {
                0 => bytes.truncate(at + 1),
                1 => drop(bytes.splice(at..at, *b"9999999999")),
                2 => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
                3 => bytes[at] = 0,
                4 => bytes[at] = bytes[at].wrapping_add(1),
                5 => bytes[at] = whole[key.below(2, whole.len())],
                _ => bytes[at] ^= 1 << key.below(2, 8),
            }
        }
        std::fs::write(path, bytes).unwrap();
        refused += usize::from(read().is_err());
    }
    assert!(refused as u64 >= rounds / 10, "only {refused} were refused");
}

fn decode(arrays: Vec<(String, Stored)>) -> Result<()> {
    arrays.iter().try_for_each(|(_, stored)| stored.to_array().map(drop))
}

#[test]
fn readers_of_data_never_panic() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("train-images-idx3-ubyte");
    for name in ["stored.npz", "compressed.npz"] {
        survive(&path, &std::fs::read(fixture(name)).unwrap(), 1000, || decode(npz::read(&path)?));
    }
    safetensors::write(
        &path,
        vec![("a".into(), Array::new(&[2, 2], &[1f32; 4])?.into()), ("b".into(), Array::scalar(true).into())],
        &Note::default(),
    )?;
    survive(&path, &std::fs::read(&path).unwrap(), 1000, || decode(safetensors::read(&path)?.tensors));
    survive(&path, crate::tables::CLEAN.as_bytes(), 1000, || table::read(&path, "label")?.arrays().map(drop));
    std::fs::write(folder.path().join("train-labels-idx1-ubyte"), LABELS).unwrap();
    for images in [IMAGES.to_vec(), gzip(IMAGES)] {
        survive(&path, &images, 1000, || {
            let arrays = idx::read(folder.path(), Part::Train, "label")?.unwrap();
            contents(&arrays, &[arrays.len() - 1]);
            Ok(())
        });
    }
    Ok(())
}

fn own_file(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/own").join(name)).unwrap()
}

#[test]
fn readers_of_tables_never_panic() {
    let folder = tempfile::tempdir().unwrap();
    let role = |name: &str| if ["id", "city"].contains(&name) { table::Role::Category } else { table::Role::Number };
    let choice = table::Choice { label: "price", role: &role, known: &[], allows_gaps: true, is_for_prediction: false };
    for name in ["houses-none.parquet", "houses-snappy.parquet", "houses-zstd.parquet", "houses.csv.gz"] {
        let path = folder.path().join(name);
        survive(&path, &own_file(name), 400, || {
            let how = table::Preparing { fills: true, standardizes: true };
            table::Table::new(table::read_columns(&path, &choice)?, how).map(drop)
        });
    }
    for name in ["kinds.npy", "points.npy"] {
        let path = folder.path().join(name);
        survive(&path, &own_file(name), 400, || npz::Contents::default().add_file("x", &path));
    }
}

#[test]
fn readers_of_images_never_panic() {
    let folder = tempfile::tempdir().unwrap();
    let read = || {
        let wishes = Wishes { size: Some(8), ..Wishes::default() };
        let images = Images::new(Listing::new(folder.path(), false)?, "label", wishes)?;
        for (number, field) in images.fields().iter().enumerate() {
            images.gather(number, &[0], &mut field.zeros(1)?)?;
        }
        Ok(())
    };
    let path = folder.path().join("image.png");
    for name in ["cat/wide.jpg", "cat/TALL.JPG", "bird/turn-6.jpg", "Dog/palette.png", "Dog/alpha.png"] {
        survive(&path, &own_file(&format!("photos/{name}")), 200, read);
    }

    for part in ["images", "masks"] {
        std::fs::create_dir(folder.path().join(part)).unwrap();
    }
    std::fs::write(folder.path().join("images/1.png"), own_file("scenes/images/1.png")).unwrap();
    survive(&folder.path().join("masks/1.png"), &own_file("scenes/masks/1.png"), 200, read);
}
