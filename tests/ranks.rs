//! Programs that use the library, as real `mpirun` jobs. This one starts itself, with the name of a case.

use std::process::Command;
use std::sync::OnceLock;
use std::thread::ThreadId;
use std::time::Duration;

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{
    Array, DType, Data, DataLoader, Event, Executor, Graph, Job, Layout, Length, Registry, Result, Sources, Tensor,
    Trainer, Workers,
};

/// Trains, and on rank 1 does `mischief` after step 3.
fn train(data: Data, workers: Workers, mischief: fn()) -> Result<()> {
    let job = Job::current()?;
    let observe = |event: &Event| {
        matches!(event, Event::Step(step) if step.step == 3 && job.rank() == 1).then(mischief).unwrap_or(())
    };
    let trainer = Trainer::new(|x: &Tensor| Linear::new("head", 10).forward(&x.flatten(1)?), Optimizer::adam(0.01));
    let report =
        trainer.on_event(observe).trace("trace.json").fit(DataLoader::new(data).workers(workers), Length::Steps(40))?;
    println!("the loss is {}", if report.last_step.loss < 1.5 { "low" } else { "high" });
    Ok(())
}

fn own_loop() -> Result<()> {
    let graph = Graph::new();
    let job = Job::current()?;
    let x = graph.input("x", DType::F32, &["batch".into(), 100.into()])?;
    let loss = Linear::new("wide", 200).forward(&x)?.pow(2)?.mean_all()?;
    let number = graph.replica()?;
    let numbers = (number.send(3, 1)?.unsqueeze(0)?.all_gather()? + number.broadcast_from(2)?)?;
    Optimizer::adam(0.01).minimize(&loss)?;
    let program = graph.finish()?;
    let feed = Array::from_f64s(DType::F32, &[4, 100], &[0.5; 400])?;
    let mut executor =
        Executor::new(&Layout::new().places(if job.rank() == 0 { "cpu:0,cpu:1" } else { "cpu" }.parse()?))?;
    let mut scope = executor.start(&program)?;

    let fetched = executor.run(&program, &mut scope, &[("x", &feed)], &[&numbers])?.values()?[0].to_f64s();
    assert!(scope.get("polyreme.mean.wide.weight").is_err(), "a rank has only its slice");
    let state = executor.variables(&scope)?;
    println!("replicas {fetched:?}, state {:?}", state.get("polyreme.mean.wide.weight").unwrap().shape());
    Ok(())
}

fn case(name: &str, registry: &Registry) -> Result<()> {
    let job = Job::current()?;
    let threads = Workers::Threads(1);
    job.set_timeout(Duration::from_secs(if name.starts_with("stuck") { 3 } else { 100 }))?;
    match name {
        "workers" => train(registry.data("digits", ())?, Workers::Processes(1), || {}),
        "own-loop" => own_loop(),
        "panic" => train(Data::digits(), threads, || panic!("planted")),
        "exit" => train(Data::digits(), threads, || std::process::exit(0)),
        "crash" => train(Data::digits(), threads, || std::process::abort()),
        "excused" => train(Data::digits(), threads, || Job::current().unwrap().excused(|| std::process::exit(0))),
        "stuck-source" => {
            let stuck = |_: &mut [Array], _: &mut polyreme::Draws| {
                static FIRST: OnceLock<ThreadId> = OnceLock::new();
                while *FIRST.get_or_init(|| std::thread::current().id()) == std::thread::current().id() {
                    std::thread::park();
                }
                Ok(())
            };
            let trainer =
                Trainer::new(|x: &Tensor| Linear::new("head", 10).forward(&x.flatten(1)?), Optimizer::adam(0.01));
            let trainer = trainer.layout(Layout::new().places("cpu:0,cpu:1".parse()?).alone(true));
            let error = trainer.fit(DataLoader::new(Data::digits().augment(stuck)), Length::Steps(1)).unwrap_err();
            // In one piece, and through a pipe, so that no other rank's lines come between these.
            let text = format!("{error}\n");
            eprint!("{text}");
            Ok(())
        }
        "stuck" => train(Data::digits(), threads, || std::thread::sleep(Duration::from_secs(999))),
        "stuck-at-the-end" => {
            train(Data::digits(), threads, || {})?;
            std::thread::sleep(Duration::from_secs(if job.rank() == 1 { 999 } else { 0 }));
            Ok(())
        }
        _ => {
            let broken = move |_: &mut [Array], _: &mut polyreme::Draws| {
                if job.rank() == 1 { panic!("planted") } else { Ok(()) }
            };
            std::panic::set_hook(Box::new(|_| {}));
            let error = train(Data::digits().augment(broken), threads, || {}).unwrap_err();
            eprintln!("{error}");
            // Every rank gets an error, and lives on until it chooses to end.
            let mark = |rank: usize| std::path::PathBuf::from(format!("rank-{rank}"));
            std::fs::write(mark(job.rank()), format!("{:?}", error.kind())).unwrap();
            while !(0..job.ranks()).all(|rank| mark(rank).exists()) {
                std::thread::sleep(Duration::from_millis(50));
            }
            std::thread::sleep(Duration::from_secs(2));
            let kinds = Vec::from_iter((0..job.ranks()).map(|rank| std::fs::read_to_string(mark(rank)).unwrap()));
            eprintln!("all live on, after {kinds:?}");
            Ok(())
        }
    }
}

fn main() -> Result<()> {
    let registry = Sources::new().add("digits", |()| Ok(Data::digits())).serve();
    if let Ok(name) = std::env::var("CASE") {
        return case(&name, &registry);
    }
    let cases = [
        ("workers", true, "the loss is low", 3),
        ("own-loop", true, "replicas [2.0, 5.0, 4.0, 5.0], state [200, 100]", 3),
        ("panic", false, "has ended, but the others still need it", 1),
        ("exit", false, "has ended, but the others still need it", 1),
        ("excused", false, "has ended, but the others still need it", 1),
        ("stuck-source", true, "has been silent for 3 s\n  cpu:", 3),
        ("crash", false, "the loss is", 0),
        ("stuck", false, "has been silent for 3 s\n  last seen: step 3", 1),
        ("stuck-at-the-end", false, "has not ended 3 s after rank 0", 1),
        ("ignored", false, "it panicked: planted", 1),
    ];
    std::thread::scope(|scope| {
        for (name, succeeds, text, times) in cases {
            scope.spawn(move || {
                let folder = tempfile::tempdir().unwrap();
                let mut mpirun = Command::new("mpirun");
                mpirun.args([
                    "--allow-run-as-root",
                    "--oversubscribe",
                    "--bind-to",
                    "none",
                    "--timeout",
                    "90",
                    "-np",
                    "3",
                ]);
                let output = mpirun
                    .arg(std::env::current_exe().unwrap())
                    .current_dir(folder.path())
                    .env("CASE", name)
                    .env("TMPDIR", folder.path())
                    .output()
                    .unwrap();
                let log = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
                let as_expected = (output.status.success(), log.matches(text).count()) == (succeeds, times)
                    && !log.contains("time limit");
                assert!(as_expected, "{name}: {}\n{log}", output.status);
                if name == "ignored" {
                    assert!(log.contains(r#"all live on, after ["Aborted", "Panic", "Aborted"]"#), "{log}");
                }
                if ["panic", "exit", "stuck"].contains(&name) {
                    let profile = polyreme::Profile::read(folder.path().join("trace.json")).expect(name).to_string();
                    assert!(
                        ["rank 1", "rank 2", "the job ended during step"].iter().all(|part| profile.contains(part)),
                        "{name}: {profile}"
                    );
                }
            });
        }
    });
    Ok(())
}
