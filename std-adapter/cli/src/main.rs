//! The `doorbell` command.

#![forbid(unsafe_code)]

mod info;
mod perf;
mod run;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

/// Tagged messages and remote memory between processes, with no kernel in the data path
#[derive(Parser)]
#[command(name = "doorbell", version)]
enum Command {
    /// Show the links, limits and settings in force
    Info {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure two processes on this machine, beside its floor, or on two hosts
    Perf(perf::Options),
    Run(run::Options),
    /// The second process of `perf`
    #[command(hide = true)]
    PerfPeer {
        cpu: usize,
    },
}

/// Start a program's PEs on this host
#[derive(Parser)]
#[command(name = "oshrun", version)]
struct Oshrun {
    #[command(flatten)]
    options: run::Options,
}

fn parse() -> Command {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("oshrun")) {
        run::respell(&mut arguments[1..]);
        return Command::Run(Oshrun::parse_from(arguments).options);
    } else if arguments.get(1).is_some_and(|subcommand| subcommand == "run") {
        run::respell(&mut arguments[2..]);
    }
    Command::parse_from(arguments)
}

/// A reader such as `head` may have seen enough.
fn print(report: String) -> anyhow::Result<ExitCode> {
    match std::io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn main() -> ExitCode {
    let outcome = match parse() {
        Command::Info { json } => info::report(json).and_then(print),
        Command::Perf(options) => perf::report(&options).and_then(print),
        Command::Run(options) => run::run(&options),
        Command::PerfPeer { cpu } => perf::second_process(cpu).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("doorbell: {error:#}");
        ExitCode::FAILURE
    })
}
