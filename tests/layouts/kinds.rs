//! Sound files that are given in the wrong place.

use std::io::Write;

use crate::checkpoints::files;
use crate::sandbox::{Sandbox, sample};
use crate::started::sandbox;

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123456789abcdef\nsize 12345\n";

/// A zip archive with an entry called `data.pkl`, which is how PyTorch's are known.
fn pytorch(sandbox: &Sandbox) -> Vec<u8> {
    sandbox.npz("zip", &[("model/data", polyreme::Array::scalar(0f32))]);
    let mut bytes = sandbox.read("zip");
    while let Some(at) = bytes.windows(4).position(|window| window == b".npy") {
        bytes[at..at + 4].copy_from_slice(b".pkl");
    }
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

#[test]
fn a_file_of_another_kind_is_named_wherever_it_is_given() {
    let sandbox = sandbox();
    let of_sample = |name: &str| std::fs::read(sample(name)).unwrap();
    // Each kind, its bytes or enough of them, and the places where it belongs.
    let kinds: [(&str, Vec<u8>, &[&str]); 14] = [
        ("ONNX model", sandbox.read("plain.onnx"), &["f.onnx"]),
        ("safetensors file", of_sample("weights-1.safetensors"), &["w.safetensors", "f.safetensors"]),
        ("checkpoint", of_sample("checkpoint-1.safetensors"), &["w.safetensors", "run/step-1.safetensors"]),
        (".npz archive", sandbox.read("images.npz"), &["f.npz"]),
        ("PyTorch file", pytorch(&sandbox), &[]),
        ("Python pickle", b"\x80\x04\x4b\x01.".to_vec(), &[]),
        ("HDF5 file", b"\x89HDF\r\n\x1a\n\0\0".to_vec(), &[]),
        ("GGUF model", b"GGUF\x03\0\0\0".to_vec(), &[]),
        ("Parquet file", b"PAR1\x15\0\0\0PAR1".to_vec(), &[]),
        ("PNG image", b"\x89PNG\r\n\x1a\n\0\0".to_vec(), &[]),
        ("gzip file", gzip(b"a,label\n1,2\n"), &["f.json"]),
        ("Git LFS pointer", POINTER.into(), &[]),
        ("HTML page", b"\n<!DOCTYPE html><html><body>Not found</body></html>".to_vec(), &[]),
        ("JSON", b"{\"hidden_size\": 64}".to_vec(), &["f.txt"]),
    ];
    let places = [
        ("f.onnx", "train f.onnx"),
        ("w.safetensors", "train --weights w.safetensors"),
        ("f.safetensors", "train --data f.safetensors"),
        ("f.npz", "train --data f.npz"),
        ("f.csv", "train --data f.csv"),
        ("f.txt", "train gpt --data f.txt"),
        ("f.json", "train --balance f.json"),
        ("run/step-1.safetensors", "train --data images.npz --checkpoint run --resume"),
    ];

    std::fs::create_dir(sandbox.path("run")).unwrap();
    for (kind, bytes, homes) in kinds {
        for (file, line) in places.iter().filter(|(file, _)| !homes.contains(file)) {
            sandbox.write(file, &bytes);
            let refusal = sandbox.refusal(line);
            let named = refusal.split("it is ").nth(1).and_then(|rest| rest.split(", ").next());
            assert!(named.is_some_and(|named| named.contains(kind)) && !refusal.contains("damaged"), "{refusal}");
        }
    }
    assert_eq!(files(&sandbox, "run"), ["step-1.safetensors"], "nothing is set aside as damaged");
}

#[test]
fn the_advice_fits_the_file_and_its_place() {
    let sandbox = sandbox();
    sandbox.run("train --data images.npz --steps 1 --checkpoint run --save w.safetensors");
    sandbox.write("model.pt", pytorch(&sandbox));
    sandbox.write("images.bin", sandbox.read("images.npz"));
    sandbox.write("rows.json", "[{\"a\": 1, \"label\": 0}]");
    sandbox.write("side.bin", POINTER);
    let lines = [
        "train w.safetensors",
        "train model.pt",
        "train side.onnx",
        "train --weights model.pt",
        "train --weights plain.onnx",
        "train --weights run",
        "train --data images.bin",
        "train --data rows.json",
        "train --data images.npz --checkpoint run/step-1.safetensors --resume",
    ];
    let folder = sandbox.path("").display().to_string();
    insta::assert_snapshot!(lines.map(|line| sandbox.refusal(line)).join("\n").replace(&folder, ""));
}

#[test]
fn text_that_begins_like_another_kind_is_read() {
    let sandbox = sandbox();
    for header in ["PAR1", "GGUF", "[0]", "{a}"] {
        sandbox.write("f.csv", format!("{header},label\n1,0\n2,1\n"));
        sandbox.run("train --data f.csv --steps 1");
    }
}
