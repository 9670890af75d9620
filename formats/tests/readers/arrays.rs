use std::io::Write;

use polyreme_core::reader::Dataset;
use polyreme_core::{Array, DType, Result};
use polyreme_formats::idx::{self, Part};
use polyreme_formats::{Arrays, Note, file, npz, safetensors, text};

use crate::{contents, fixture};

pub const IMAGES: &[u8] = &[0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0, 255, 255, 0];
pub const LABELS: &[u8] = &[0, 0, 8, 1, 0, 0, 0, 2, 7, 9];

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn numpys_types_orders_and_compression_give_the_same_numbers() -> Result<()> {
    for name in ["stored.npz", "compressed.npz"] {
        let arrays = Arrays::new(npz::read(&fixture(name))?)?;
        let numbers = "[2, 2] [8.0, 9.0, 10.0, 11.0, 0.0, 1.0, 2.0, 3.0]";
        let names = ["plain f32", "fortran f64", "big_endian i32", "half f32", "short i32", "unsigned i64"];
        assert_eq!(contents(&arrays, &[2, 0]), names.map(|name| format!("{name}{numbers}")));
    }
    Ok(())
}

#[test]
fn rows_that_take_no_room_are_refused() -> Result<()> {
    let empty = Array::zeros(DType::F32, &[1_000_000_000, 0])?;
    let error = Arrays::new(["x", "label"].map(|name| (name.to_owned(), empty.clone().into()))).err().unwrap();
    assert!(error.to_string().contains("1000000000 rows hold no numbers"), "{error}");
    Ok(())
}

#[test]
fn every_type_comes_back_from_both_containers() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for dtype in [DType::F32, DType::F64, DType::Bf16, DType::I32, DType::I64, DType::U8, DType::Bool] {
        for (shape, numbers) in [(&[][..], &[1.0][..]), (&[2, 0], &[]), (&[1, 3], &[1.0, 0.0, 1.0])] {
            let array = Array::from_f64s(dtype, shape, numbers)?;
            let name = "a/\"b\" é";
            let path = folder.path().join("file");
            safetensors::write(&path, vec![(name.to_owned(), array.clone().into())], &Note::default())?;
            let (read, stored) = safetensors::read(&path)?.tensors.remove(0);
            assert_eq!((&*read, &stored.to_array()?), (name, &array));
            npz::write(&path, &[(name.to_owned(), array.clone())])?;
            let (read, stored) = npz::read(&path)?.remove(0);
            assert_eq!((&*read, stored.shape(), stored.to_array()?.to_f64s()), (name, shape, array.to_f64s()));
        }
    }
    Ok(())
}

#[test]
fn idx_files_are_found_under_their_usual_names_gzipped_or_not() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    let read = |part| idx::read(folder.path(), part, "label");
    write("train-images-idx3-ubyte.gz", &gzip(IMAGES));
    assert!(read(Part::Train).err().unwrap().to_string().contains("needs its partner"));
    write("train-images.idx3-ubyte", IMAGES);
    write("TRAIN-labels-idx1-ubyte", &gzip(LABELS));
    assert_eq!(contents(&read(Part::Train)?.unwrap(), &[1]), ["x f32[1, 1, 2] [1.0, 0.0]", "label i64[] [9.0]"]);
    assert!(read(Part::Test)?.is_none());
    write("t10k-labels-idx1-ubyte", LABELS);
    write("t10k-images-idx3-ubyte", &IMAGES[..19]);
    let error = read(Part::Test).err().unwrap().to_string();
    assert!(error.contains("t10k-images") && error.contains("needs 4 bytes, but it has 3"), "{error}");
    Ok(())
}

#[test]
fn text_is_windows_labelled_with_the_next_byte() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "abcdef").unwrap();
    let text = text::read(file.path(), 2, "label")?;
    assert_eq!(
        (text.len(), contents(&text, &[1])),
        (2, vec!["x u8[2] [99.0, 100.0]".into(), "label u8[2] [100.0, 101.0]".into()])
    );
    Ok(())
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    std::fs::write(&path, "old").unwrap();
    let error =
        file::write(&path, |to| to.write_all(&[0; 100_000]).and(Err(std::io::Error::other("disk full")))).unwrap_err();
    assert!(error.to_string().ends_with("disk full"));
    assert_eq!((std::fs::read(&path).unwrap(), folder.path().read_dir().unwrap().count()), (b"old".to_vec(), 1));
}
