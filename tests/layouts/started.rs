//! Commands that run in the background, alone or under `mpirun`, and the data that they train on.

use std::fs::File;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use polyreme::Array;

use crate::sandbox::{Sandbox, labels, noise};

/// Far beyond any deadline of the product's. It only keeps a hang from holding up the tests for ever.
const PATIENCE: Duration = Duration::from_secs(120);

pub const RESNET: &str =
    "train resnet --data images.npz --batch-size 10 --optimizer adamw --weight-decay 0.1 --clip-norm 0.5";
pub const GPT: &str = "train gpt --data text.npz --batch-size 10 --optimizer adamw --weight-decay 0.1 --clip-norm 0.5";

/// With 23 samples, so that an epoch ends on a batch of 3.
pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixtures();
    sandbox.npz("images.npz", &[("x", noise(1, &[23, 1, 8, 8])), ("label", labels(23, 4))]);
    let text =
        |shift: i64| Array::new(&[23, 6], &(0..23 * 6).map(|at| (at * at + shift) % 11).collect::<Vec<i64>>()).unwrap();
    sandbox.npz("text.npz", &[("x", text(0)), ("label", text(3))]);
    sandbox.npz("rows.npz", &[("x", noise(1, &[11, 4])), ("label", labels(11, 2))]);
    sandbox
}

pub fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Compiles C functions that take the place of a library's, with `LD_PRELOAD=./preload.so`.
pub fn preload(sandbox: &Sandbox, source: &str) {
    sandbox.write("preload.c", source);
    Started::new(sandbox, "cc -shared -fPIC preload.c -o preload.so").succeed();
}

/// Writes a fixture again, as `other.onnx`, with another value for the first float that has the `old` one.
pub fn with_other_float(sandbox: &Sandbox, model: &str, old: f32, new: f32) {
    let mut bytes = sandbox.read(model);
    let at = bytes.windows(4).position(|window| window == old.to_le_bytes()).unwrap();
    bytes[at..at + 4].copy_from_slice(&new.to_le_bytes());
    sandbox.write("other.onnx", bytes);
}

pub fn signal(process: u32, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).output().unwrap();
}

/// A shell command in a sandbox, in which `$P` is the binary and `$MPIRUN` the launcher.
pub struct Started<'a> {
    sandbox: &'a Sandbox,
    pub child: Child,
}

impl<'a> Started<'a> {
    pub fn new(sandbox: &'a Sandbox, line: &str) -> Self {
        let log = File::create(sandbox.path("log")).unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("exec {line}")])
            .current_dir(sandbox.path(""))
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        command
            .env("P", env!("CARGO_BIN_EXE_polyreme"))
            .env("MPIRUN", "mpirun --allow-run-as-root --oversubscribe --bind-to none");
        // Launchers that start together race to make one folder of theirs.
        Self {
            sandbox,
            child: command.env("TMPDIR", sandbox.path("")).stdin(std::process::Stdio::null()).spawn().unwrap(),
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.sandbox.read("log")).into_owned()
    }

    /// Waits until `metrics.jsonl` has so many lines.
    pub fn reach(&mut self, lines: usize) {
        eventually("steps", || {
            assert!(self.child.try_wait().unwrap().is_none(), "it has ended early:\n{}", self.log());
            std::fs::read_to_string(self.sandbox.path("metrics.jsonl"))
                .ok()
                .filter(|text| text.lines().count() >= lines)
        });
    }

    /// The exit code, unless a signal has killed it, and all that it has printed.
    pub fn end(mut self) -> (Option<i32>, String) {
        (eventually("the end", || self.child.try_wait().unwrap()).code(), self.log())
    }

    #[track_caller]
    pub fn succeed(self) -> String {
        let (code, log) = self.end();
        assert_eq!(code, Some(0), "{log}");
        log
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            // A launcher needs a moment to end its ranks.
            signal(self.child.id(), "TERM");
            std::thread::sleep(Duration::from_secs(3));
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

/// The bytes of the weights that a command saves.
#[track_caller]
pub fn saved(sandbox: &Sandbox, line: &str) -> Vec<u8> {
    let _ = std::fs::remove_file(sandbox.path("saved.safetensors"));
    Started::new(sandbox, &format!("{line} --save saved.safetensors")).succeed();
    sandbox.read("saved.safetensors")
}
