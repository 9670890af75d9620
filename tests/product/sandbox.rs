//! A temporary folder in which the binary runs.

use std::path::{Path, PathBuf};
use std::process::Command;

use polyreme::Array;
use polyreme_core::random::Key;
use serde_json::Value;

pub struct Sandbox(tempfile::TempDir);

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

/// Seeded `f32` numbers between -1 and 1.
pub fn noise(seed: u64, shape: &[usize]) -> Array {
    let numbers = (0..shape.iter().product::<usize>() as u64).map(|at| 2.0 * Key::new(seed).uniform(at) - 1.0);
    Array::new(shape, &numbers.collect::<Vec<f32>>()).unwrap()
}

/// The labels 0, 1, .. `classes` - 1, 0, ..
pub fn labels(rows: usize, classes: i64) -> Array {
    Array::new(&[rows], &(0..rows as i64).map(|row| row % classes).collect::<Vec<_>>()).unwrap()
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    let close = actual.len() == expected.len()
        && actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= tolerance * e.abs().max(1.0));
    assert!(close, "{actual:?} is not {expected:?}");
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A sandbox with copies of the files in `tests/fixtures`.
    pub fn with_fixtures() -> Self {
        Self::with_fixtures_in("")
    }

    /// The same, of a folder in there.
    pub fn with_fixtures_in(folder: &str) -> Self {
        let sandbox = Self::new();
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(folder);
        for entry in folder.read_dir().unwrap().flatten().filter(|entry| entry.path().is_file()) {
            std::fs::copy(entry.path(), sandbox.0.path().join(entry.file_name())).unwrap();
        }
        sandbox
    }

    /// A sandbox with the tiny language models, each with the tokenizer, and their adapters and rows.
    pub fn with_language_models() -> Self {
        let sandbox = Self::with_fixtures_in("language");
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/language");
        for entry in fixtures.read_dir().unwrap().flatten().filter(|entry| entry.path().is_dir()) {
            let name = entry.file_name().into_string().unwrap();
            sandbox.copy_folder(&entry.path(), &name);
            if entry.path().join("config.json").exists() {
                sandbox.copy_folder(&fixtures.join("tokenizer"), &name);
            }
        }
        sandbox
    }

    /// A sandbox with images, tables and sentences as people have them.
    pub fn with_own_files() -> Self {
        let sandbox = Self::new();
        sandbox.copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/own"), "");
        sandbox
    }

    /// Copies all that a folder has into one of this name.
    pub fn copy_folder(&self, source: &Path, name: &str) {
        std::fs::create_dir_all(self.path(name)).unwrap();
        for entry in source.read_dir().unwrap().flatten() {
            let target = self.path(name).join(entry.file_name());
            if entry.path().is_dir() {
                self.copy_folder(&entry.path(), target.to_str().unwrap());
            } else {
                std::fs::copy(entry.path(), target).unwrap();
            }
        }
    }

    /// Sets some entries of a file of JSON.
    pub fn change_json(&self, name: &str, entries: Value) {
        let mut object: Value = serde_json::from_slice(&self.read(name)).unwrap();
        object.as_object_mut().unwrap().extend(entries.as_object().unwrap().clone());
        self.write(name, object.to_string());
    }

    /// An array of an `.npz` file.
    pub fn array(&self, file: &str, name: &str) -> Array {
        polyreme::npz::load(self.path(file)).unwrap().into_iter().find(|(own, _)| own == name).expect(name).1
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The rows of a CSV file, from its header on.
    pub fn table(&self, name: &str) -> Vec<Vec<String>> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).from_path(self.path(name)).unwrap();
        reader.deserialize().map(Result::unwrap).collect()
    }

    /// Those of a trace.
    pub fn events(&self, name: &str) -> Vec<Value> {
        serde_json::from_value(serde_json::from_slice::<Value>(&self.read(name)).unwrap()["traceEvents"].take())
            .unwrap()
    }

    pub fn npz(&self, name: &str, arrays: &[(&str, Array)]) {
        let arrays: Vec<(String, Array)> =
            arrays.iter().map(|(name, array)| (name.to_string(), array.clone())).collect();
        polyreme_formats::npz::write(&self.path(name), &arrays).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_polyreme"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
    }

    /// The exit code, standard output and standard error.
    pub fn call(&self, line: &str) -> (i32, String, String) {
        let output = self.command(line).output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    }

    /// The standard output of a call that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let (code, output, errors) = self.call(line);
        assert_eq!(code, 0, "{line}: {errors}");
        output
    }

    /// A call that must fail, with its exit code and error, for a snapshot.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> String {
        let (code, output, errors) = self.call(line);
        assert!(code != 0 && output.is_empty(), "{line} did not fail");
        format!("$ polyreme {line}\n{}[exit {code}]\n", &errors[errors.find("error:").unwrap_or(0)..])
    }

    /// The warnings of a call that must succeed.
    #[track_caller]
    pub fn warnings(&self, line: &str) -> Vec<String> {
        let (code, _, errors) = self.call(line);
        assert_eq!(code, 0, "{line}: {errors}");
        errors.lines().filter(|line| line.starts_with("warning: ")).map(str::to_owned).collect()
    }

    fn records_in(&self, name: &str) -> Vec<Value> {
        String::from_utf8(self.read(name)).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    /// The loss of each step in a metrics file.
    pub fn losses_in(&self, name: &str) -> Vec<f64> {
        self.records_in(name).iter().filter_map(|record| record["loss"].as_f64()).collect()
    }

    /// Trains, and gives the records of the metrics file.
    #[track_caller]
    pub fn metrics(&self, line: &str) -> Vec<Value> {
        self.run(&format!("{line} --metrics metrics.jsonl"));
        self.records_in("metrics.jsonl")
    }

    /// Trains, and gives the loss of each step.
    #[track_caller]
    pub fn losses(&self, line: &str) -> Vec<f64> {
        self.run(&format!("{line} --metrics metrics.jsonl"));
        self.losses_in("metrics.jsonl")
    }
}
