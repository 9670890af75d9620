//! Loaders' workers. A worker process is this program again, and the checks count threads and descriptors, so it has a
//! `main` of its own and runs one check at a time.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use polyreme::nn::Linear;
use polyreme::optim::Optimizer;
use polyreme::{
    Array, DType, Data, DataLoader, ErrorKind, Event, Executor, Field, Graph, Layout, Length, Registry, Result,
    Sources, Tensor, Trainer, Workers,
};

const ALL: [Workers; 6] = [
    Workers::Threads(0),
    Workers::Threads(1),
    Workers::Threads(4),
    Workers::Processes(0),
    Workers::Processes(1),
    Workers::Processes(4),
];

/// 22 samples, each its number and a random draw. At sample 13 it does what `mishap` says.
fn source((generated, mishap): (bool, String)) -> Result<Data> {
    let sample = |row: i64| Ok(vec![Array::new(&[1], &[0f32])?, Array::scalar(row)]);
    let data = match generated {
        true => {
            Data::from_samples(&[Field::new("x", DType::F32, &[1]), Field::new("label", DType::I64, &[])], move |_| {
                (0..22).map(sample)
            })
        }
        false => Data::from_arrays([
            ("x", Array::zeros(DType::F32, &[22, 1])?),
            ("label", Array::new(&[22], &Vec::from_iter(0..22i64))?),
        ])?,
    };
    Ok(data.augment(move |sample, draws| {
        match (sample[1].item()?, mishap.as_str()) {
            (13.0, "error") => return Array::new(&[2], &[0u8]).map(drop),
            (13.0, "panic") => panic!("unlucky"),
            (13.0, "shape") => sample[0] = Array::scalar(0f32),
            (13.0, "death") => _ = Command::new("sh").args(["-c", "kill -9 $PPID"]).status(),
            (13.0, "stall") => std::thread::sleep(Duration::from_secs(600)),
            _ => {}
        }
        sample[0].as_mut_slice::<f32>()?[0] = draws.uniform();
        Ok(())
    }))
}

fn loader(registry: &Registry, generated: bool, mishap: &str, workers: Workers) -> DataLoader {
    DataLoader::new(registry.data("rows", (generated, mishap)).unwrap()).batch_size(4).workers(workers)
}

fn epoch(loader: &mut DataLoader) -> Result<Vec<Vec<Array>>> {
    loader.into_iter().map(|batch| Ok(batch?.arrays().to_vec())).collect()
}

/// The threads, descriptors, shared mappings and child processes of a process.
fn resources(process: u32) -> (usize, usize, usize, Vec<String>) {
    let entries = |folder| std::fs::read_dir(format!("/proc/{process}/{folder}")).unwrap().count();
    let mappings = std::fs::read_to_string(format!("/proc/{process}/maps")).unwrap().matches("memfd:").count();
    let is_child = |id: &String| {
        std::fs::read_to_string(format!("/proc/{id}/status"))
            .is_ok_and(|status| status.contains(&format!("\nPPid:\t{process}\n")))
    };
    let all = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let children = all.filter(is_child).collect();
    (entries("task"), entries("fd"), mappings, children)
}

/// The kernel lists a thread for a moment after it has been joined.
#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never came to hold");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn batches_and_draws_depend_on_sample_and_epoch_and_not_on_workers(registry: &Registry) -> Result<()> {
    for generated in [false, true] {
        let epochs = |mut loader| Ok([epoch(&mut loader)?, epoch(&mut loader)?]);
        let expected = epochs(loader(registry, generated, "", ALL[0]))?;
        let mut draws: Vec<f64> = expected.iter().flatten().flat_map(|batch| batch[0].to_f64s()).collect();
        draws.sort_by(f64::total_cmp);
        draws.dedup();
        assert_eq!(draws.len(), 44);
        for workers in ALL {
            match (epochs(loader(registry, generated, "", workers)), workers) {
                (Err::<_, polyreme::Error>(error), Workers::Threads(4) | Workers::Processes(4)) if generated => {
                    assert!(error.to_string().contains("repeat the generator"))
                }
                (batches, _) => assert_eq!(batches?, expected, "{workers:?}"),
            }
        }
    }
    Ok(())
}

fn a_reset_in_mid_epoch_goes_on_with_the_next(registry: &Registry) -> Result<()> {
    for (generated, workers) in
        [(false, ALL[0]), (false, ALL[2]), (false, ALL[5]), (true, ALL[0]), (true, ALL[1]), (true, ALL[4])]
    {
        let mut loader = loader(registry, generated, "", workers).capacity(9);
        let graph = Graph::new();
        let fields = graph.read(&loader)?;
        let program = graph.finish()?;
        let mut executor = Executor::new(&Layout::new().threads(1))?;
        let mut scope = executor.start(&program)?;
        loader.start(&mut scope)?;
        for taken in [2, 0, 6, 0, 0, 1] {
            for expected in &epoch(&mut loader)?[..taken] {
                assert_eq!(executor.run(&program, &mut scope, &[], &[&fields[0], &fields[1]])?.values()?, expected);
            }
            loader.reset(&mut scope)?;
        }
    }
    Ok(())
}

fn failures_reach_the_caller_with_their_cause_and_sample(registry: &Registry) -> Result<()> {
    for generated in [false, true] {
        for (mishap, cause) in [("error", "2 elements"), ("panic", "unlucky"), ("shape", "\"x\" must be f32[1]")] {
            for workers in [ALL[0], ALL[1], ALL[4]] {
                let error = epoch(&mut loader(registry, generated, mishap, workers)).unwrap_err().to_string();
                assert!(error.contains("sample 13") && error.contains(cause), "{error}");
            }
        }
        let error = epoch(&mut loader(registry, generated, "death", ALL[4]).shuffle(false)).unwrap_err().to_string();
        assert!(
            error.contains("SIGKILL") && error.contains(if generated { "from sample 12" } else { "[12, 13, 14, 15]" }),
            "{error}"
        );
    }
    let fields = [Field::new("x", DType::I32, &[])];
    for panics in [false, true] {
        let generator = move |_| {
            (0..9).map(move |row| {
                if row < 6 {
                    Ok(vec![Array::scalar(row)])
                } else if panics {
                    panic!("unlucky")
                } else {
                    Err(polyreme::Error::new(ErrorKind::Data, "unlucky"))
                }
            })
        };
        let error =
            epoch(&mut DataLoader::new(Data::from_samples(&fields, generator)).batch_size(4)).unwrap_err().to_string();
        assert!(error.contains("sample 6") && error.contains("unlucky"), "{error}");
    }
    assert!(epoch(&mut DataLoader::new(Data::digits()).workers(ALL[4])).unwrap_err().to_string().contains("Registry"));
    Ok(())
}

fn leaving_early_leaves_nothing_behind_over_many_epochs(registry: &Registry) -> Result<()> {
    let resident =
        || std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse::<usize>().unwrap();
    let before = resources(std::process::id());
    for (mishap, workers) in [("", ALL[2]), ("", Workers::Processes(2)), ("stall", ALL[5])] {
        let mut loader = loader(registry, false, mishap, workers).shuffle(false);
        let mut settled = 0;
        for number in 0..200 {
            loader
                .into_iter()
                .take(if mishap.is_empty() { number % 8 } else { 1 })
                .try_for_each(|batch| batch.map(drop))?;
            settled = if number == 20 { resident() } else { settled };
        }
        eventually(|| resources(std::process::id()) == before);
        assert!(resident() < settled + 256, "it grew from {settled} to {} pages", resident());
    }
    Ok(())
}

fn workers_end_when_their_parent_is_killed(_: &Registry) -> Result<()> {
    let mut parent =
        Command::new(std::env::current_exe().unwrap()).arg("--be-a-parent").stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(parent.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let workers = resources(parent.id()).3;
    assert_eq!(workers.len(), 4);
    parent.kill().and_then(|()| parent.wait()).unwrap();
    eventually(|| {
        workers.iter().all(|id| {
            !std::fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|status| !status.contains("zombie"))
        })
    });
    Ok(())
}

fn a_wait_for_a_stalled_worker_can_be_cancelled(registry: &Registry) -> Result<()> {
    let loader = loader(registry, false, "stall", ALL[4]).batch_size(22);
    let graph = Graph::new();
    let _ = graph.read(&loader)?;
    let program = graph.finish()?;
    let mut executor = Executor::new(&Layout::new().threads(1))?;
    let mut scope = executor.start(&program)?;
    let canceller = executor.canceller();
    loader.start(&mut scope)?;
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(50));
        canceller.cancel();
    });
    assert_eq!(executor.run(&program, &mut scope, &[], &[]).unwrap_err().kind(), ErrorKind::Cancelled);
    Ok(())
}

fn a_trainer_finds_the_epochs_of_a_generator(registry: &Registry) -> Result<()> {
    let [indexed, generated] = [false, true].map(|generated| {
        let mut steps = Vec::new();
        let trainer = Trainer::new(|x: &Tensor| Linear::new("head", 22).forward(x), Optimizer::adam(0.1))
            .layout(Layout::new().threads(1));
        let note = |event: &Event| {
            if let Event::Step(step) = event {
                steps.push((step.epoch, step.ends_epoch, step.samples, step.loss))
            }
        };
        trainer
            .on_event(note)
            .fit(loader(registry, generated, "", ALL[4]).shuffle(false), Length::Epochs(2))
            .map(|_| steps)
    });
    assert_eq!(indexed, generated);
    assert_eq!(indexed?.len(), 12);
    Ok(())
}

fn main() -> Result<()> {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.payload().downcast_ref() != Some(&"unlucky") {
            usual(panic)
        }
    }));
    let registry = Sources::new().add("rows", source).serve();
    if std::env::args().any(|argument| argument == "--be-a-parent") {
        return loader(&registry, false, "stall", ALL[5])
            .shuffle(false)
            .into_iter()
            .try_for_each(|batch| batch.map(|_| println!("reading")));
    }
    macro_rules! run {
        ($($check:ident)+) => {$(
            $check(&registry)?;
            println!("test {} ... ok", stringify!($check));
        )+};
    }
    run! {
        leaving_early_leaves_nothing_behind_over_many_epochs
        batches_and_draws_depend_on_sample_and_epoch_and_not_on_workers
        a_reset_in_mid_epoch_goes_on_with_the_next
        failures_reach_the_caller_with_their_cause_and_sample
        workers_end_when_their_parent_is_killed
        a_wait_for_a_stalled_worker_can_be_cancelled
        a_trainer_finds_the_epochs_of_a_generator
    }
    Ok(())
}
