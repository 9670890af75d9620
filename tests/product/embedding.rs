//! The library inside someone else's program: its signals, its threads, its loop and its memory.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{
    Array, Checkpoints, DType, Data, DataLoader, ErrorKind, Event, Executor, Graph, Layout, Length, Precision, Profile,
    Report, Result, Tensor, Trainer, Weights,
};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::low_level::{raise, register};

use crate::sandbox::{Sandbox, noise};

fn model(images: &Tensor) -> Result<Tensor> {
    Linear::new("head", 10).forward(&images.flatten(1)?)
}

fn trainer<'a>() -> Trainer<'a> {
    Trainer::new(model, Optimizer::adam(0.01))
}

fn digits() -> DataLoader {
    DataLoader::new(Data::digits())
}

/// Signals belong to a whole process, so `program` runs in one of its own, as this test.
fn in_own_process(program: fn()) -> ExitStatus {
    const CHILD: &str = "TEST_IS_CHILD";
    if std::env::var_os(CHILD).is_some() {
        program();
        std::process::exit(42);
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(CHILD, "1");
    child.stdout(Stdio::null()).status().unwrap()
}

/// Trains while it listens, and does something after step 2.
fn listen_and(mut act: impl FnMut()) -> Report {
    let observe = |event: &Event| {
        if matches!(event, Event::Step(step) if step.step == 2) {
            act();
        }
    };
    trainer().stop_on_signals(true).on_event(observe).fit(digits(), Length::Steps(9)).unwrap()
}

fn own_handler(signal: i32) -> Arc<AtomicBool> {
    let has_come = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal, has_come.clone()).unwrap();
    has_come
}

#[test]
fn a_programs_own_handlers_work_before_during_and_after_training() {
    let status = in_own_process(|| {
        let earlier = own_handler(SIGINT);
        let report = listen_and(|| raise(SIGINT).unwrap());
        assert_eq!((report.signal, report.last_step.step), (Some(SIGINT), 3));
        assert!(earlier.swap(false, SeqCst));
        raise(SIGINT).unwrap();
        assert!(earlier.load(SeqCst));

        let later = own_handler(SIGTERM);
        raise(SIGTERM).unwrap();
        assert!(later.load(SeqCst));

        let mut meanwhile = None;
        assert_eq!(listen_and(|| meanwhile = Some(own_handler(SIGUSR1))).signal, None);
        assert_eq!(listen_and(|| raise(SIGUSR1).unwrap()).signal, Some(SIGUSR1));
        assert!(meanwhile.unwrap().load(SeqCst));
    });
    assert_eq!(status.code(), Some(42));
}

#[test]
fn a_handler_that_came_during_one_run_is_called_once_for_each_signal_after_the_next() {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let status = in_own_process(|| {
        // SAFETY: the handler only uses an atomic.
        listen_and(|| _ = unsafe { register(SIGUSR1, || _ = CALLS.fetch_add(1, SeqCst)) }.unwrap());
        listen_and(|| {});
        raise(SIGUSR1).unwrap();
        assert_eq!(CALLS.load(SeqCst), 1);
    });
    assert_eq!(status.code(), Some(42));
}

#[test]
fn a_signal_between_the_last_step_and_an_early_finish_is_reported() {
    let status = in_own_process(|| {
        let mut training = trainer().stop_on_signals(true).start(digits(), Length::Steps(9)).unwrap();
        training.step().unwrap();
        raise(SIGTERM).unwrap();
        assert_eq!(training.finish().unwrap().signal, Some(SIGTERM));
    });
    assert_eq!(status.code(), Some(42));
}

#[test]
fn after_training_a_signal_without_a_handler_ends_the_program_as_ever() {
    let status = in_own_process(|| {
        assert_eq!(listen_and(|| raise(SIGUSR1).unwrap()).signal, Some(SIGUSR1));
        raise(SIGTERM).unwrap();
    });
    assert_eq!(status.signal(), Some(SIGTERM));
}

#[test]
fn a_signal_before_the_first_step_ends_the_run_and_not_the_program() {
    let status = in_own_process(|| {
        let mut training = trainer().stop_on_signals(true).start(digits(), Length::Steps(9)).unwrap();
        raise(SIGTERM).unwrap();
        std::thread::sleep(Duration::from_millis(1200));
        while training.step().unwrap().is_some() {}
        let report = training.finish().unwrap();
        assert_eq!((report.signal, report.last_step.step), (Some(SIGTERM), 1));
    });
    assert_eq!(status.code(), Some(42));
}

#[test]
fn a_sendable_trainer_trains_on_another_thread_to_the_same_weights() {
    let (sender, events) = mpsc::channel();
    let sendable = Trainer::sendable(model, Optimizer::adam(0.01));
    let sendable = sendable.on_event(move |event| sender.send(event.clone()).unwrap()).stop_when(|_| false);
    let report = std::thread::spawn(|| sendable.fit(digits(), Length::Steps(4))).join().unwrap().unwrap();

    assert_eq!(events.iter().filter(|event| matches!(event, Event::Step(_))).count(), 4);
    assert_eq!(report.weights, trainer().fit(digits(), Length::Steps(4)).unwrap().weights);
}

#[test]
fn runs_that_take_turns_and_end_early_equal_whole_ones() {
    let sandbox = Sandbox::new();
    let fitted = |seed, steps| trainer().seed(seed).fit(digits(), Length::Steps(steps)).unwrap();
    let checkpoints = || Checkpoints::new(sandbox.path("run")).resume(true);
    let saving = trainer().save(sandbox.path("early.safetensors")).trace(sandbox.path("trace.json"));
    let mut first =
        saving.checkpoints(checkpoints()).stop_on_signals(false).start(digits(), Length::Steps(99)).unwrap();
    let mut second = trainer().seed(1).start(digits(), Length::Steps(3)).unwrap();

    for step in 1..=5 {
        assert_eq!(first.step().unwrap().unwrap().step, step);
        assert_eq!(second.step().unwrap().is_some(), step <= 3);
        assert_eq!(first.weights().unwrap(), fitted(0, step).weights);
    }
    assert_eq!(second.finish().unwrap().weights, fitted(1, 3).weights);

    let early = first.finish().unwrap();
    assert_eq!(early.evaluation, fitted(0, 5).evaluation);
    assert_eq!(Weights::load(sandbox.path("early.safetensors")).unwrap(), early.weights);
    let traced = sandbox.events("trace.json");
    assert_eq!(traced.iter().filter(|event| event["name"] == "loss").count(), 5);

    let resumed = trainer().checkpoints(checkpoints()).stop_on_signals(false).fit(digits(), Length::Steps(8));
    assert_eq!(resumed.unwrap().weights, fitted(0, 8).weights);
}

#[test]
fn a_run_that_has_failed_or_is_dropped_leaves_its_trace_and_no_weights() {
    let sandbox = Sandbox::new();
    let start = |rate, name: &str| {
        let trainer = Trainer::new(model, Optimizer::sgd(rate)).save(sandbox.path("never.safetensors"));
        trainer.trace(sandbox.path(name)).stop_on_signals(false).start(digits(), Length::Steps(99)).unwrap()
    };

    let mut dropped = start(0.1, "dropped.json");
    dropped.step().unwrap();
    drop(dropped);

    let mut diverging = start(3e38, "failed.json");
    let error = (0..99).find_map(|_| diverging.step().err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::Diverged);
    assert_eq!(diverging.step().unwrap_err(), error);
    assert_eq!(diverging.finish().unwrap_err(), error);

    for name in ["dropped.json", "failed.json"] {
        Profile::read(sandbox.path(name)).unwrap();
    }
    assert!(!sandbox.path("never.safetensors").exists());
}

/// Lends all but its first number, so that they are aligned to no more than one of them.
struct Foreign {
    numbers: Arc<[f32]>,
    drops: Arc<AtomicU64>,
}

impl AsRef<[f32]> for Foreign {
    fn as_ref(&self) -> &[f32] {
        &self.numbers[1..]
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        self.drops.fetch_add(1, SeqCst);
    }
}

#[test]
fn borrowed_arrays_compute_as_copies_do_and_their_memory_never_changes() {
    let numbers: Arc<[f32]> = noise(1, &[1 + 64 * 64]).as_slice().unwrap().into();
    let drops = Arc::new(AtomicU64::new(0));
    let borrowed = Array::from_owner(&[64, 64], Foreign { numbers: numbers.clone(), drops: drops.clone() }).unwrap();
    let copy = Array::new(&[64, 64], &numbers[1..]).unwrap();
    assert_eq!(borrowed.as_slice::<f32>().unwrap().as_ptr(), numbers[1..].as_ptr());

    // It is the input, and the first value of a weight that learns.
    let learnt = |array: &Array, precision| -> Result<Array> {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, &["batch".into(), 64.into()])?;
        let loss = Linear::new("layer", 64).forward(&x)?.pow(2)?.mean_all()?;
        Optimizer::sgd(0.1).minimize(&loss)?;
        let program = graph.finish()?;
        let mut executor = Executor::new(&Layout::new().precision(precision))?;
        let mut scope = executor.start(&program)?;
        scope.set("layer.weight", array.clone());
        executor.run(&program, &mut scope, &[("x", array)], &[&loss])?;
        scope.get("layer.weight")
    };
    for precision in [Precision::F32, Precision::Bf16] {
        let weight = learnt(&borrowed, precision).unwrap();
        assert!(weight == learnt(&copy, precision).unwrap() && weight != copy);
    }

    let mut written = borrowed;
    assert_eq!(drops.load(SeqCst), 0);
    written.as_mut_slice::<f32>().unwrap().fill(7.0);
    assert_eq!(drops.load(SeqCst), 1);
    assert_eq!(numbers[1..], *copy.as_slice::<f32>().unwrap());

    let refusal = Array::from_owner(&[2, 2], vec![1i64; 3]).unwrap_err();
    assert_eq!(refusal.to_string(), "i64[2, 2] has 4 elements, but 3 were given");
}
