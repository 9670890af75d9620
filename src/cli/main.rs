//! The `polyreme` command. Each subcommand turns its flags into one call of the library.

mod data;
mod eval;
mod flags;
mod generate;
mod inspect;
mod predict;
mod progress;
mod report;
mod run;
mod signals;
mod train;

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{CommandFactory, Parser};
use polyreme::{Error, ErrorKind, Job, Result};

/// Trains neural networks.
#[derive(Parser)]
#[command(
    name = "polyreme",
    version,
    max_term_width = 120,
    after_help = "Examples:
  polyreme train
  polyreme train model.onnx --data train.npz --epochs 3 --save trained.onnx --trace trace.json
  polyreme train HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 8 --save adapter
  polyreme report trace.json
  polyreme train --help"
)]
enum Command {
    Train(Box<train::Train>),
    Eval(eval::Eval),
    Predict(predict::Predict),
    Generate(generate::Generate),
    Run(run::Run),
    Inspect(inspect::Inspect),
    Report(report::Report),

    #[command(
        about = "Checks a few steps on a layout against one place; it takes train's flags, and writes no file",
        after_help = "Example:\n  mpirun -np 3 polyreme verify resnet --data train.npz --shards 4"
    )]
    Verify(Box<train::Train>),
    /// Shows the cores, instructions and libraries that each rank sees, and times an all-reduce
    #[command(after_help = "Example:\n  mpirun -np 2 polyreme doctor")]
    Doctor {
        /// Instead, run a table of layers on each GPU, and compare them with the CPU
        #[arg(long)]
        check_gpus: bool,
    },
    /// Prints a script with which a shell completes commands and flags
    #[command(after_help = "Example:\n  source <(polyreme completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// How a command ends, if not in an error.
enum Ending {
    /// With a result, for standard output.
    Done(String),
    /// By this signal.
    Stopped(i32, String),
}

fn run(command: Command, start: Instant) -> Result<ExitCode> {
    match command {
        Command::Train(train) => in_job(Job::join(train.layout.timeout())?, |_| train.run(start)),
        Command::Verify(train) => in_job(Job::join(train.layout.timeout())?, |_| train.verify().map(Ending::Done)),
        Command::Eval(eval) => in_job(Job::join(eval.layout.timeout())?, |_| eval.run().map(Ending::Done)),
        Command::Predict(predict) => in_job(Job::join(predict.layout.timeout())?, |_| predict.run().map(Ending::Done)),
        Command::Doctor { check_gpus: true } => in_job(Job::current()?, |job| job.check_gpus().map(Ending::Done)),
        Command::Doctor { check_gpus: false } => in_job(Job::current()?, |job| job.doctor().map(Ending::Done)),
        Command::Generate(generate) => without_job(|| generate.run()),
        Command::Run(run) => without_job(|| run.run()),
        Command::Report(report) => without_job(|| report.run()),
        Command::Inspect(inspect) => without_job(|| inspect.run()),
        Command::Completions { shell } => without_job(|| Ok(completions(shell))),
    }
}

/// Runs a command on all ranks. Rank 0 tells how it has ended.
fn in_job(job: Job, command: impl FnOnce(Job) -> Result<Ending>) -> Result<ExitCode> {
    match job.settle(command(job))? {
        Ending::Done(text) => {
            if job.rank() == 0 {
                job.settle(print(&text))?;
            }
            Ok(ExitCode::SUCCESS)
        }
        Ending::Stopped(signal, text) => {
            if job.rank() == 0 {
                progress::say(format_args!("{text}"));
            }
            Ok(ExitCode::from(128 + signal as u8))
        }
    }
}

/// Runs a command that needs no other rank. In a shell that a launcher has started, there is none to wait for.
fn without_job(command: impl FnOnce() -> Result<String>) -> Result<ExitCode> {
    if Job::launched_rank() == 0 {
        print(&command()?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "polyreme", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

fn print(text: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").map_err(unprintable)
}

fn unprintable(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::System, format!("cannot print the result: {cause}"))
}

/// Shows the help, the version, or what is wrong with the command line.
fn explain(unparsed: &clap::Error) -> ExitCode {
    if Job::launched_rank() > 0 {
        if !unparsed.use_stderr() {
            return ExitCode::SUCCESS;
        }
        // If rank 0 has the same fault, it tells, and the launcher ends this one meanwhile.
        std::thread::sleep(Duration::from_secs(5));
    }
    unparsed.exit()
}

fn main() -> ExitCode {
    let start = Instant::now();
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(unparsed) => return explain(&unparsed),
    };

    run(command, start).unwrap_or_else(|error| {
        // The rank that has the cause is the only one to speak.
        if error.kind() != ErrorKind::Aborted {
            progress::say(format_args!("error: {error}"));
        }
        ExitCode::from(if error.kind() == ErrorKind::Setting { 2 } else { 1 })
    })
}
