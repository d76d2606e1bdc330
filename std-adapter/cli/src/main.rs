//! The `doorbell` command.

#![forbid(unsafe_code)]

mod info;
mod perf;

use std::io::Write;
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
    /// The second process of `perf`
    #[command(hide = true)]
    PerfPeer { cpu: usize },
}

fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Info { json } => info::report(json),
        Command::Perf(options) => perf::report(&options),
        Command::PerfPeer { cpu } => perf::second_process(cpu).map(|()| String::new()),
    };
    // A reader such as `head` may have seen enough.
    let print = |text: String| match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    };
    match report.and_then(print) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("doorbell: {error:#}");
            ExitCode::FAILURE
        }
    }
}
