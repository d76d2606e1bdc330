//! `doorbell perf`: one process leads and another follows. The leader starts its follower, or is the
//! client of one on another host.

mod floor;
mod payload;
mod plan;
mod rendezvous;
mod table;
mod workloads;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use doorbell::{Address, Endpoint, Match};
use indicatif::{ProgressBar, ProgressStyle};
pub(crate) use plan::Options;
use rustix::thread::CpuSet;
use serde::Serialize;

use self::plan::{Role, Task};
use self::table::Row;
use self::workloads::Pair;

/// The tag of the leader's instructions.
const TASK: u64 = u64::MAX;

#[derive(Serialize)]
struct Report {
    path: String,
    /// Where the follower is, unless it was started here.
    server: Option<String>,
    /// The leader's and the follower's, if they are pinned.
    cpus: [Option<usize>; 2],
    #[serde(skip)]
    has_floor: bool,
    results: Vec<Row>,
}

/// Keeps the calling thread on one CPU.
fn pin(cpu: usize) -> Result<()> {
    ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
    let mut set = CpuSet::new();
    set.set(cpu);
    rustix::thread::sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPU {cpu}"))
}

/// The first two CPUs that this process may use, or the only one twice.
fn default_cpus() -> Result<[usize; 2]> {
    let mut cpus = doorbell_sys::process::allowed_cpus()?.into_iter();
    let first = cpus.next().context("no CPU is allowed")?;
    Ok([first, cpus.next().unwrap_or(first)])
}

/// Swaps addresses through pipes, where other users cannot see their secrets.
fn meet(leads: bool, from: impl std::io::Read, mut to: impl Write) -> Result<Pair> {
    let mut endpoint = Endpoint::new()?;
    writeln!(to, "{}", endpoint.address().expose_hex())?;
    let mut line = String::new();
    BufReader::new(from).read_line(&mut line)?;
    let peer = endpoint.add_peer(&line.parse::<Address>().context("the other process did not start")?)?;
    endpoint.wait_connected(peer)?;
    Ok(Pair { endpoint, peer, leads })
}

/// The second process, which does not outlive an error here.
struct Follower(Child);

impl Drop for Follower {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub(crate) fn report(options: &Options) -> Result<String> {
    let report = match options.role()? {
        Role::Local { cpus } => run_locally(&options.tasks(), cpus.map_or_else(default_cpus, Ok)?)?,
        Role::Client { server, cpu } => {
            cpu.map(pin).transpose()?;
            let (mut pair, their_cpu) = rendezvous::call_server(server)?;
            let report = lead(&mut pair, &options.tasks(), None)
                .with_context(|| format!("the run with the server at {server} failed"))?;
            Report { server: Some(server.to_string()), cpus: [cpu, their_cpu], ..report }
        }
        Role::Server { host, port, cpu } => {
            cpu.map(pin).transpose()?;
            let mut pair = rendezvous::await_client(host, port, cpu)?;
            eprintln!("Following a client over {}", pair.endpoint.paths(pair.peer)?.join("+"));
            follow(&mut pair).context("the run with the client failed")?;
            return Ok(String::new());
        }
    };
    Ok(if options.json { serde_json::to_string_pretty(&report)? + "\n" } else { table::render(&report)? })
}

fn run_locally(tasks: &[Task], cpus: [usize; 2]) -> Result<Report> {
    // Bad settings and CPUs are reported here, once.
    doorbell::Domain::from_env()?;
    pin(cpus[1]).and_then(|()| pin(cpus[0]))?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut follower = Follower(
        command
            .args(["perf-peer", &cpus[1].to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?,
    );
    let (from, to) = follower.0.stdout.take().zip(follower.0.stdin.take()).context("no pipes")?;
    let mut pair = meet(true, from, to)?;
    let report = lead(&mut pair, tasks, Some(cpus))?;
    ensure!(follower.0.wait()?.success(), "the second process failed");
    Ok(report)
}

pub(crate) fn second_process(cpu: usize) -> Result<()> {
    pin(cpu)?;
    follow(&mut meet(false, std::io::stdin(), std::io::stdout())?)
}

/// Measures each task, and dismisses the follower. `local_cpus` are those of a pair on this machine.
fn lead(pair: &mut Pair, tasks: &[Task], local_cpus: Option<[usize; 2]>) -> Result<Report> {
    let path = pair.endpoint.paths(pair.peer)?.join("+");
    // The floor says what two cores can do through memory, which is no measure of any other path.
    let floor_cpus = local_cpus.filter(|_| path == "shm");
    let progress = ProgressBar::new(tasks.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut results = Vec::new();
    for task in tasks {
        progress.set_message(task.to_string());
        let floor = floor_cpus.map_or(Ok(None), |cpus| floor::measure(task, cpus))?;
        pair.endpoint.send(pair.peer, TASK, &serde_json::to_vec(task)?)?;
        results.push(Row::new(task, pair.run(task).with_context(|| task.to_string())?, floor));
        progress.inc(1);
    }
    progress.finish_and_clear();
    pair.endpoint.send(pair.peer, TASK, "")?;
    let cpus = local_cpus.map_or([None; 2], |cpus| cpus.map(Some));
    Ok(Report { path, server: None, cpus, has_floor: floor_cpus.is_some(), results })
}

fn follow(pair: &mut Pair) -> Result<()> {
    let mut text = [0u8; 256];
    loop {
        let task = match pair.endpoint.recv(Match::tag(TASK).from(pair.peer), &mut text)?.len {
            0 => return Ok(()),
            len => Task::from_json(&text[..len]).context("a task is refused")?,
        };
        pair.run(&task).with_context(|| task.to_string())?;
    }
}
