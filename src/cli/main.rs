//! The `polyreme` command. Each subcommand turns its flags into one call of the library.

mod eval;
mod flags;
mod inspect;
mod progress;
mod run;
mod train;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use polyreme::{Error, ErrorKind};

/// Trains neural networks.
#[derive(Parser)]
#[command(name = "polyreme", version, max_term_width = 120)]
enum Command {
    Train(Box<train::Train>),
    Eval(eval::Eval),
    Run(run::Run),
    Inspect(inspect::Inspect),
}

fn main() -> ExitCode {
    let start = Instant::now();
    let output = match Command::parse() {
        Command::Train(train) => train.run(start),
        Command::Eval(eval) => eval.run(),
        Command::Run(run) => run.run(),
        Command::Inspect(inspect) => inspect.run(),
    };
    let unprinted = |cause| Error::new(ErrorKind::System, format!("cannot print the result: {cause}"));
    let Err(error) = output.and_then(|text| writeln!(std::io::stdout(), "{text}").map_err(unprinted)) else {
        return ExitCode::SUCCESS;
    };
    progress::say(format_args!("error: {error}"));
    ExitCode::from(if error.kind() == ErrorKind::Setting { 2 } else { 1 })
}
