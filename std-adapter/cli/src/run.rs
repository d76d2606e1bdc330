//! `doorbell run`, also called `oshrun`: starts a job's processes on this host, and ends it when one fails.

mod pinning;
mod server;

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Context;
use doorbell::launch::pmi::Line;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::low_level::signal_name;

use self::server::{Server, Stage};

/// How long processes get between being asked to end and being killed.
const GRACE: Duration = Duration::from_secs(2);

/// Start a program's PEs on this host
#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many PEs to start. Also -np
    #[arg(short = 'n', long = "np", value_name = "PES", value_parser = clap::value_parser!(u32).range(1..=65536))]
    pes: u32,
    /// Leave the PEs on all CPUs. By default each gets an equal share, unless there are too few
    #[arg(long)]
    no_pin: bool,
    /// Set a variable for the PEs, which inherit all others
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    variables: Vec<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Spells `-np`, which every other launcher takes, as the parser needs it. The program's own arguments stay.
pub(crate) fn respell(arguments: &mut [OsString]) {
    let mut rest = arguments.iter_mut();
    while let Some(option) =
        rest.next().filter(|word| word.as_encoded_bytes().starts_with(b"-") && **word != "--")
    {
        if option == "-np" {
            *option = "-n".into();
        }
        if option == "-n" || option == "--np" || option == "-x" {
            rest.next();
        }
    }
}

enum Event {
    Request(usize, io::Result<Line>),
    Signal(i32),
}

/// Why a job ends early.
struct Failure {
    status: u8,
    message: String,
    /// What the other processes are sent.
    signal: i32,
}

impl Failure {
    fn new(status: u8, message: String) -> Self {
        Self { status, message, signal: SIGTERM }
    }
}

struct Job {
    /// By rank, until they have ended.
    children: Vec<Option<Child>>,
    server: Server,
    /// That of the first process to fail when the others no longer needed it.
    late_failure: Option<Failure>,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<ExitCode> {
    let (sender, events) = channel();
    watch_signals(sender.clone()).context("cannot watch for signals")?;
    // A PE takes one descriptor here, and two in each of its peers.
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let needed = Some(2 * u64::from(options.pes) + 256).max(limit.current).min(limit.maximum);
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: needed, ..limit });

    let mut job = Job { children: Vec::new(), server: Server::new(options.pes as usize), late_failure: None };
    let outcome = job.start(options, &sender).and_then(|()| job.supervise(&events));
    let Some(failure) = outcome.err().or(job.late_failure.take()) else { return Ok(ExitCode::SUCCESS) };
    eprintln!("doorbell: {}", failure.message);
    job.end(failure.signal, &events);
    Ok(failure.status.into())
}

fn watch_signals(sender: Sender<Event>) -> io::Result<()> {
    // What `nohup` or a shell has set to be ignored stays so, for the PEs to inherit.
    let wanted = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter();
    let wanted = wanted.filter(|&signal| !doorbell_sys::process::ignores(signal)).chain([SIGCHLD]);
    let mut signals = signal_hook::iterator::Signals::new(wanted)?;
    let forward = move || signals.forever().try_for_each(|signal| sender.send(Event::Signal(signal)));
    std::thread::Builder::new().spawn(forward).map(drop)
}

impl Job {
    fn start(&mut self, options: &Options, sender: &Sender<Event>) -> Result<(), Failure> {
        let shares = if options.no_pin { Vec::new() } else { pinning::shares(options.pes as usize) };
        for rank in 0..options.pes as usize {
            self.start_one(options, rank, shares.get(rank), sender.clone()).map_err(|cause| {
                // As a shell would say.
                let status = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                Failure::new(status, format!("cannot start {:?} as PE {rank}: {cause}", options.command[0]))
            })?;
        }
        Ok(())
    }

    fn start_one(
        &mut self,
        options: &Options,
        rank: usize,
        cpus: Option<&Vec<usize>>,
        sender: Sender<Event>,
    ) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        // No other thread starts a process, so only this PE inherits it.
        rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
        let mut command = Command::new(&options.command[0]);
        command.args(&options.command[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.envs(options.variables.iter().filter_map(|variable| variable.split_once('=')));
        command.env("PMI_FD", theirs.as_raw_fd().to_string()).env("PMI_RANK", rank.to_string());
        command.env("PMI_SIZE", options.pes.to_string());
        doorbell_sys::process::tie_to_parent(&mut command, cpus.map(Vec::as_slice));
        self.children.push(Some(command.spawn()?));

        let socket = Arc::new(ours);
        self.server.add(socket.clone());
        let read = move || {
            let mut reader = BufReader::new(&*socket);
            std::iter::from_fn(|| Line::read(&mut reader).transpose()).all(|line| {
                let is_sound = line.is_ok();
                sender.send(Event::Request(rank, line)).is_ok() && is_sound
            })
        };
        std::thread::Builder::new().stack_size(64 << 10).spawn(read).map(drop)
    }

    fn supervise(&mut self, events: &Receiver<Event>) -> Result<(), Failure> {
        for event in events {
            match event {
                Event::Request(rank, Ok(line)) => self.server.answer(rank, &line)?,
                Event::Request(rank, Err(cause)) if cause.kind() == io::ErrorKind::InvalidData => {
                    return Err(Failure::new(1, format!("PE {rank} wrote junk to its PMI_FD: {cause}")));
                }
                // It has died, which its exit will tell better.
                Event::Request(..) => {}
                Event::Signal(SIGCHLD) => {
                    self.reap().into_iter().try_for_each(|(rank, status)| self.judge(rank, status))?
                }
                Event::Signal(signal @ (SIGUSR1 | SIGUSR2)) => self.signal_all(signal),
                Event::Signal(signal) => {
                    let message = format!("ending the job on {}", signal_name(signal).unwrap_or_default());
                    return Err(Failure { status: 128 + signal as u8, message, signal });
                }
            }
            let is_absent = |&rank: &usize| self.children[rank].is_none();
            if let Some(rank) = self.server.awaited().find(is_absent) {
                return Err(Failure::new(
                    1,
                    format!("PE {rank} has exited, and the others wait for it to start up"),
                ));
            } else if self.children.iter().all(Option::is_none) {
                break;
            }
        }
        Ok(())
    }

    fn reap(&mut self) -> Vec<(usize, ExitStatus)> {
        let ended = |(rank, slot): (usize, &mut Option<Child>)| {
            let status = slot.as_mut()?.try_wait().ok()??;
            slot.take().map(|_| (rank, status))
        };
        self.children.iter_mut().enumerate().filter_map(ended).collect()
    }

    fn judge(&mut self, rank: usize, status: ExitStatus) -> Result<(), Failure> {
        let stage = self.server.stage(rank);
        let failure = match (status.code(), status.signal()) {
            (Some(0), _) if stage != Stage::Joined => return Ok(()),
            (Some(0), _) => Failure::new(1, format!("PE {rank} exited without finalizing")),
            (Some(code), _) => Failure::new(code as u8, format!("PE {rank} exited with status {code}")),
            (None, signal) => {
                let signal = signal.unwrap_or_default();
                let name = signal_name(signal).map_or_else(|| format!("signal {signal}"), Into::into);
                Failure::new(128 + signal as u8, format!("PE {rank} was killed by {name}"))
            }
        };
        if stage != Stage::Finalized {
            return Err(failure);
        }
        self.late_failure.get_or_insert(failure);
        Ok(())
    }

    /// A child that has not been reaped keeps its id, so no stranger is hit.
    fn signal_all(&self, signal: i32) {
        for (child, signal) in
            self.children.iter().flatten().zip(Signal::from_named_raw(signal).into_iter().cycle())
        {
            _ = rustix::process::kill_process(Pid::from_child(child), signal);
        }
    }

    fn end(&mut self, signal: i32, events: &Receiver<Event>) {
        self.signal_all(signal);
        let deadline = Instant::now() + GRACE;
        while self.children.iter().any(Option::is_some)
            && events.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok()
            && Instant::now() < deadline
        {
            self.reap();
        }
        for child in self.children.iter_mut().flatten() {
            _ = child.kill().and_then(|()| child.wait());
        }
    }
}
