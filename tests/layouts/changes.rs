//! Files that change while a job reads them, and jobs that are killed while they write.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use polyreme::models::BuiltIn;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Data, DataLoader, Event, Length, Onnx, Result, Trainer};

use crate::checkpoints::files;
use crate::sandbox::{Sandbox, labels, noise};
use crate::started::{RESNET, Started, eventually, sandbox, signal};

/// More than is copied when a model is opened.
const LARGE: u64 = 40 << 20;

fn writable(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn truncate(path: &Path) {
    writable(path).set_len(0).unwrap();
}

fn overwrite(path: &Path) {
    let len = path.metadata().unwrap().len();
    writable(path).write_all_at(&vec![1; len as usize], 0).unwrap();
}

fn replace(path: &Path) {
    std::fs::write(path.with_extension("new"), "another").unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

fn delete(path: &Path) {
    std::fs::remove_file(path).unwrap();
}

fn touch(path: &Path) {
    writable(path).set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

fn append(path: &Path) {
    File::options().append(true).open(path).unwrap().write_all(b"more").unwrap();
}

/// The bytes of a model that is loaded, then has `change` done to one of its files, and is then trained and saved.
fn trained_after(sandbox: &Sandbox, model: &str, file: &str, change: fn(&Path)) -> Result<Vec<u8>> {
    let model = Onnx::load(sandbox.path(model))?;
    change(&sandbox.path(file));

    let data = Data::from_arrays([("x", noise(1, &[8, 4])), ("label", labels(8, 2))])?;
    let trainer = Trainer::new(model, Optimizer::sgd(0.1)).save(sandbox.path("trained.onnx"));
    trainer.fit(DataLoader::new(data), Length::Steps(2))?;
    Ok(sandbox.read("trained.onnx"))
}

#[test]
fn nothing_that_is_done_to_a_model_reaches_the_result() -> Result<()> {
    let files =
        [("side.onnx", "side.bin", None), ("side.onnx", "side.bin", Some(LARGE)), ("norm.onnx", "norm.onnx", None)];
    for (model, file, len) in files.into_iter().filter(|(.., len)| len.is_none() || cfg!(target_os = "linux")) {
        let expected = trained_after(&Sandbox::with_fixtures(), model, file, |_| {})?;
        for change in [truncate, overwrite, replace, delete, touch] {
            let sandbox = Sandbox::with_fixtures();
            if let Some(len) = len {
                // Were this process to write it, a child that another test starts could keep it open, and so unleased.
                Started::new(&sandbox, &format!("dd if=/dev/null of={file} bs=1 seek={len}")).succeed();
            }
            assert!(trained_after(&sandbox, model, file, change)? == expected, "{file}, of {len:?} bytes");
        }
    }
    Ok(())
}

#[test]
fn a_model_that_could_not_be_copied_is_not_used_once_it_has_changed() {
    let sandbox = sandbox();
    writable(&sandbox.path("side.bin")).set_len(LARGE).unwrap();
    Started::new(&sandbox, "mkfifo pipe").succeed();

    // The limit forbids a copy. The job waits for the pipe's reader after it has made its folder, and before step 1.
    let line = "$P train side.onnx --data rows.npz --checkpoint run --metrics pipe --save trained.onnx";
    let started = Started::new(&sandbox, &format!("sh -c 'ulimit -f 100; exec {line}'"));
    eventually("the folder", || sandbox.path("run").exists().then_some(()));
    truncate(&sandbox.path("side.bin"));
    sandbox.read("pipe");

    let (code, log) = started.end();
    assert!(code == Some(1) && log.contains("side.bin has been truncated while it was in use"), "{log}");
    assert!(!sandbox.path("trained.onnx").exists());
}

/// The last loss of a run whose data has `change` done to it after step 1.
fn loss_after(path: &Path, change: fn(&Path)) -> Result<f64> {
    let model = if path.ends_with("book.txt") { BuiltIn::Gpt } else { BuiltIn::Mlp };
    let trainer = Trainer::new(model, Optimizer::sgd(0.01)).on_event(|event| {
        if matches!(event, Event::Step(step) if step.step == 1) {
            change(path);
        }
    });
    Ok(trainer.fit(DataLoader::new(Data::open(path)?).batch_size(1), Length::Steps(8))?.last_step.loss)
}

fn with_data() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.npz("rows.npz", &[("x", noise(1, &[900, 4])), ("label", labels(900, 2))]);
    sandbox.write("book.txt", "row, row, row your boat. ".repeat(900));
    sandbox
}

#[test]
fn data_that_shrinks_or_is_rewritten_stops_the_run_by_name() {
    for file in ["rows.npz", "book.txt"] {
        for (change, verb) in [(truncate as fn(&Path), "truncated"), (overwrite, "rewritten")] {
            let error = loss_after(&with_data().path(file), change).unwrap_err().to_string();
            assert!(error.contains(&format!("{file} has been {verb} while it was in use")), "{error}");
        }
    }
}

#[test]
fn data_whose_bytes_stay_is_used_to_the_end() -> Result<()> {
    let expected = loss_after(&with_data().path("rows.npz"), |_| {})?;
    for change in [replace, delete, touch, append] {
        assert_eq!(loss_after(&with_data().path("rows.npz"), change)?, expected);
    }
    Ok(())
}

#[test]
fn a_write_between_the_samples_of_large_data_is_warned_of_once() -> Result<()> {
    let sandbox = Sandbox::new();
    sandbox.npz("rows.npz", &[("x", Array::zeros(DType::F32, &[20_000, 64])?), ("label", labels(20_000, 2))]);
    let mut started = Started::new(&sandbox, "$P train --data rows.npz --steps 999999 --metrics metrics.jsonl");

    for round in 1..=2 {
        started.reach(1);
        writable(&sandbox.path("rows.npz")).write_all_at(&[round], 40_000)?;
        let lines = sandbox.read("metrics.jsonl").iter().filter(|&&byte| byte == b'\n').count();
        started.reach(lines + 5);
    }
    signal(started.child.id(), "TERM");

    let (_, log) = started.end();
    assert_eq!(log.matches("warning: rows.npz has been written to or touched").count(), 1, "{log}");
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_kill_in_the_middle_of_a_write_leaves_no_draft() {
    let sandbox = sandbox();
    std::fs::create_dir(sandbox.path("out")).unwrap();
    for flags in ["--checkpoint out", "--save out/w.safetensors", "--save out/m.onnx", "--trace out/trace.json"] {
        // A write past this limit kills the process.
        let line = format!("sh -c 'ulimit -c 0; ulimit -f 10; exec $P {RESNET} --steps 2 {flags}'");
        let (code, log) = Started::new(&sandbox, &line).end();
        assert_eq!((code, files(&sandbox, "out")), (None, Vec::new()), "{flags}: {log}");
    }
}
