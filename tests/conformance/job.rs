//! Runs a test's body in several processes.
//!
//! The test starts copies of its own program, each told to run the same test as one rank. It relays their
//! barriers, which use no endpoint, and ends them all if one fails or the deadline passes.

use std::io::{Read, Seek, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::RwLock;
use std::time::{Duration, Instant};

use doorbell::{Address, Endpoint, Peer};
use rustix::process::{Pid, Signal};

use crate::links::{self, Link};

/// The seconds that a job may take, unless `CONFORMANCE_DEADLINE` gives others.
const DEADLINE: u64 = if cfg!(feature = "full") { 600 } else { 120 };

/// The variable that names an emulator, with its arguments, through which ranks are started.
const RUNNER: &str = "CONFORMANCE_RUNNER";

/// Why a bound on private memory means nothing under an emulator.
pub(crate) const MEMORY_FIGURES: &str = "figures of memory include the emulator's own";

/// What each rank contributes to a barrier.
type Note = [u8; Address::SIZE];

/// Jobs that would crowd the others out of the CPU run alone.
static MACHINE: RwLock<()> = RwLock::new(());

pub(crate) struct Job {
    ranks: usize,
    links: Vec<&'static Link>,
    settings: Vec<(&'static str, &'static str)>,
    victim: Option<usize>,
    notice: Option<&'static str>,
    may_stall: bool,
    is_exclusive: bool,
}

/// A job of this many ranks.
pub(crate) fn job(ranks: usize) -> Job {
    Job {
        ranks,
        links: links::selected(),
        settings: Vec::new(),
        victim: None,
        notice: None,
        may_stall: false,
        is_exclusive: ranks > 4,
    }
}

impl Job {
    pub(crate) fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    /// This rank must end by `SIGKILL`.
    pub(crate) fn killing(self, victim: usize) -> Self {
        Self { victim: Some(victim), ..self }
    }

    /// Some rank must print this. Otherwise the library must print nothing.
    pub(crate) fn noticing(self, notice: &'static str) -> Self {
        Self { notice: Some(notice), ..self }
    }

    /// For a job that reaches a cap, and on a slow machine stays there long enough to say so.
    pub(crate) fn stalling(self) -> Self {
        Self { may_stall: true, ..self }
    }

    /// For what only shared memory has, with its default settings.
    pub(crate) fn on_shared_memory(self) -> Self {
        self.on(|link| link.name == "shm")
    }

    /// For what only some links have.
    pub(crate) fn on(mut self, has_it: impl Fn(&Link) -> bool) -> Self {
        self.links.retain(|link| has_it(link));
        self
    }

    pub(crate) fn alone(self) -> Self {
        Self { is_exclusive: true, ..self }
    }

    /// Says what the body leaves out when it [`is_emulated`], so that this does not pass in silence.
    pub(crate) fn partly_needs_real_cpu(self, reason: &str) -> Self {
        if is_emulated() && std::env::var_os("CONFORMANCE_RANK").is_none() {
            let line = format!("partly left out: {}: {reason}\n", std::thread::current().name().unwrap());
            // Unlike `eprint!`, this is not captured.
            std::io::stderr().write_all(line.as_bytes()).unwrap();
        }
        self
    }

    pub(crate) fn run(self, body: impl FnOnce(&mut Rank)) {
        if let Ok(role) = std::env::var("CONFORMANCE_RANK") {
            let (number, link) = role.split_once(' ').unwrap();
            return body(&mut Rank::join(number.parse().unwrap(), self.ranks, links::named(link)));
        }
        let _shared = (!self.is_exclusive).then(|| MACHINE.read());
        let _exclusive = self.is_exclusive.then(|| MACHINE.write());
        self.links.iter().for_each(|link| self.supervise(link));
    }

    fn supervise(&self, link: &Link) {
        let mut log = tempfile::tempfile().unwrap();
        let mut ranks: Vec<_> = (0..self.ranks).map(|number| self.spawn(number, link, &log)).collect();
        let outcome = self.relay_barriers(&mut ranks);
        drop(ranks);
        let mut output = String::new();
        log.rewind().and_then(|()| log.read_to_string(&mut output)).unwrap();
        let name = link.name;
        outcome.unwrap_or_else(|problem| panic!("on {name}: {problem}\n{output}"));
        print!("{output}");
        match self.notice {
            Some(notice) => assert!(output.contains(notice), "on {name}, no rank said {notice:?}:\n{output}"),
            None => {
                let is_excused = |line: &str| self.may_stall && line.contains("]: stalled: ");
                let complained = output.lines().any(|line| line.contains("doorbell[") && !is_excused(line));
                assert!(!complained, "on {name}, the library complained:\n{output}");
            }
        }
    }

    fn spawn(&self, number: usize, link: &Link, log: &std::fs::File) -> Process {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let runner = link.launcher(number) + &std::env::var(RUNNER).unwrap_or_default();
        let mut words = runner.split_whitespace().map(Into::into).chain([std::env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--test-threads=1"]);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("DOORBELL_")) {
            command.env_remove(name);
        }
        let settings = link.settings(number).chain(self.settings.iter().copied());
        command.envs(settings.map(|(name, value)| (format!("DOORBELL_{name}"), value)));
        command.env("CONFORMANCE_RANK", format!("{number} {}", link.name));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(log.try_clone().unwrap());
        ours.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        Process { child: command.spawn().unwrap(), channel: ours, has_ended: false }
    }

    /// A barrier is over when every rank has joined it or has ended.
    fn relay_barriers(&self, ranks: &mut [Process]) -> Result<(), String> {
        let seconds = std::env::var("CONFORMANCE_DEADLINE").map_or(DEADLINE, |text| text.parse().unwrap());
        let (deadline, mut barriers) = (Instant::now() + Duration::from_secs(seconds), 0);
        while ranks.iter().any(|rank| !rank.has_ended) {
            let mut notes = vec![[0; Address::SIZE]; ranks.len()];
            for number in 0..ranks.len() {
                while !ranks[number].has_ended
                    && ranks[number].channel.read_exact(&mut notes[number]).is_err()
                {
                    self.check_exits(ranks)?;
                    if Instant::now() > deadline {
                        return Err(format!("rank {number} is stuck after barrier {barriers}"));
                    }
                }
            }
            ranks.iter_mut().for_each(|rank| _ = rank.channel.write_all(notes.as_flattened()));
            barriers += 1;
        }
        if barriers > 2 { Ok(()) } else { Err("the ranks did not run the test".into()) }
    }

    fn check_exits(&self, ranks: &mut [Process]) -> Result<(), String> {
        for (number, rank) in ranks.iter_mut().enumerate() {
            let Some(status) = rank.child.try_wait().unwrap() else { continue };
            rank.has_ended = true;
            if if self.victim == Some(number) {
                status.signal() != Some(libc::SIGKILL)
            } else {
                !status.success()
            } {
                return Err(format!("rank {number} ended with {status}"));
            }
        }
        Ok(())
    }
}

struct Process {
    child: Child,
    channel: UnixStream,
    has_ended: bool,
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// One process of a job, which is also its endpoint.
pub(crate) struct Rank {
    pub(crate) number: usize,
    pub(crate) link: &'static Link,
    pub(crate) addresses: Vec<Address>,
    processes: Vec<Pid>,
    endpoint: Endpoint,
    channel: UnixStream,
    ranks: usize,
}

impl Rank {
    fn join(number: usize, ranks: usize, link: &'static Link) -> Self {
        // A failing rank must not wait to close.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::exit(101);
        }));
        if let Ok(size) = std::env::var("CONFORMANCE_PAGE_SIZE") {
            assert_eq!(doorbell_sys::page_size().to_string(), size, "the page size is not the one asked for");
        }
        let channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        let mut rank = Self {
            number,
            link,
            addresses: Vec::new(),
            processes: Vec::new(),
            endpoint: Endpoint::new().unwrap(),
            channel,
            ranks,
        };
        rank.addresses = rank.exchange(rank.endpoint.address());
        let processes = rank.gather(std::process::id().into());
        rank.processes = processes.into_iter().map(|id| Pid::from_raw(id as i32).unwrap()).collect();
        rank
    }

    fn gather_notes(&mut self, note: Note) -> Vec<Note> {
        let mut notes = vec![[0; Address::SIZE]; self.ranks];
        self.channel
            .write_all(&note)
            .and_then(|()| self.channel.read_exact(notes.as_flattened_mut()))
            .unwrap();
        notes
    }

    /// A barrier that also gives each rank's value to all. No endpoint makes progress meanwhile.
    pub(crate) fn gather(&mut self, value: u64) -> Vec<u64> {
        let notes = self.gather_notes(zerocopy::transmute!([value; 8]));
        notes.into_iter().map(|note| u64::from_ne_bytes(note.as_chunks().0[0])).collect()
    }

    pub(crate) fn exchange(&mut self, address: Address) -> Vec<Address> {
        self.gather_notes(address.to_bytes()).iter().map(|note| Address::from_bytes(note).unwrap()).collect()
    }

    pub(crate) fn barrier(&mut self) {
        self.gather(0);
    }

    pub(crate) fn peer(&mut self, number: usize) -> Peer {
        self.endpoint.add_peer(&self.addresses[number]).unwrap()
    }

    /// The other rank of two.
    pub(crate) fn other(&mut self) -> Peer {
        self.peer(1 - self.number)
    }

    /// Exchanges a message with a rank that does the same, after which both can send at once.
    pub(crate) fn greet(&mut self, number: usize) -> Peer {
        let peer = self.peer(number);
        self.send(peer, u64::MAX, "").unwrap();
        self.recv(doorbell::Match::tag(u64::MAX).from(peer), &mut [0u8; 0]).unwrap();
        peer
    }

    /// Greets the other rank of two.
    pub(crate) fn meet(&mut self) -> Peer {
        self.greet(1 - self.number)
    }

    /// Makes progress for a while, for things that must not happen.
    pub(crate) fn idle(&mut self, milliseconds: u64) {
        assert!(self.wait_until(Some(Duration::from_millis(milliseconds)), || false).is_err());
    }

    pub(crate) fn signal(&self, number: usize, signal: Signal) {
        rustix::process::kill_process(self.processes[number], signal).unwrap();
    }

    /// Stops a rank, and waits until it has stopped.
    pub(crate) fn stop(&self, number: usize) {
        self.signal(number, Signal::STOP);
        let status = format!("/proc/{}/status", self.processes[number].as_raw_nonzero());
        while !std::fs::read_to_string(&status).unwrap().contains("State:\tT") {
            std::thread::yield_now();
        }
    }

    pub(crate) fn die(&self) -> ! {
        self.signal(self.number, Signal::KILL);
        unreachable!()
    }
}

impl Deref for Rank {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}

pub(crate) fn is_emulated() -> bool {
    std::env::var(RUNNER).is_ok_and(|runner| !runner.trim().is_empty())
}

/// This process's resident memory in bytes: now (`VmRSS`), or at its peak (`VmHWM`).
pub(crate) fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

pub(crate) fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

pub(crate) fn limit_descriptors(limit: usize) {
    let limit = rustix::process::Rlimit { current: Some(limit as u64), maximum: Some(limit as u64) };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
}
