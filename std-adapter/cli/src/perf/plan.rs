//! What to measure.

use std::fmt;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::ValueEnum;
use doorbell::settings::Type;
use serde::{Deserialize, Serialize};

use super::rendezvous::{DEFAULT_PORT, Place};

const SIZE: Type = Type::Size(0, 1 << 30);
const DEPTH: Type = Type::Count(1, 500_000);
const TIME: Type = Type::Time(1_000_000, 3_600_000_000_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Test {
    /// Half the round trip of a ping-pong
    Latency,
    /// Messages a second, with up to 64 in flight
    Rate,
    /// The same stream, in bytes a second
    Bandwidth,
    /// Time per message while many receives wait, with shuffled tags
    MatchPosted,
    /// Time per message while many messages wait, with shuffled tags
    MatchUnexpected,
    /// Time per put to a peer's region, with a flush after each 64
    Put,
    /// Time per get from a peer's region
    Get,
    /// Time per fetch-and-add on a peer's word
    Atomic,
}

impl Test {
    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    pub(super) fn is_matching(self) -> bool {
        matches!(self, Self::MatchPosted | Self::MatchUnexpected)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Buffers {
    /// Ordinary memory, and regions that are registered
    Private,
    /// Memory from Doorbell's allocator, and regions that peers map
    Shared,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The tests to run [default: all]
    #[arg(value_enum)]
    tests: Vec<Test>,
    /// Message sizes, such as 8,4k,1M. A range such as 1..4M sweeps by doubling
    #[arg(long, short, value_delimiter = ',', value_parser = |text: &str| sweep(SIZE, text))]
    sizes: Vec<Sweep>,
    /// Queue depths for the matching tests, written like sizes [default: 256,4096]
    #[arg(long, short, value_delimiter = ',', value_parser = |text: &str| sweep(DEPTH, text))]
    depths: Vec<Sweep>,
    /// The kind of memory [default: private for messages, both for bandwidth, shared for regions]
    #[arg(long, short, value_enum)]
    buffers: Option<Buffers>,
    /// How long each figure is measured
    #[arg(long, short, default_value = "100ms", value_parser = time)]
    time: Duration,
    /// The CPUs of the two processes, such as 0,2, or the one of a server or a client [default: the first
    /// two, or any]
    #[arg(long, short, alias = "cpu", value_delimiter = ',', value_parser = cpu)]
    cpus: Vec<usize>,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Wait for one client, follow its tests and exit
    #[arg(long, conflicts_with_all = ["client", "tests", "sizes", "depths", "buffers", "time", "json"])]
    server: bool,
    #[arg(long, short, help = format!("The server's TCP port, or 0 for a free one [default: {DEFAULT_PORT}]"))]
    port: Option<u16>,
    /// The address at which the server waits [default: all]
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<String>,
    /// Measure against a server
    #[arg(long, value_name = "HOST[:PORT]")]
    client: Option<Place>,
}

/// The part that this process plays.
pub(super) enum Role<'a> {
    Local { cpus: Option<[usize; 2]> },
    Server { host: Option<&'a str>, port: u16, cpu: Option<usize> },
    Client { server: &'a Place, cpu: Option<usize> },
}

#[derive(Clone)]
struct Sweep(Vec<usize>);

fn parse(accepts: Type, text: &str) -> Result<u64, String> {
    accepts.parse(text).ok_or_else(|| format!("it must be {accepts}"))
}

fn sweep(accepts: Type, text: &str) -> Result<Sweep, String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (parse(accepts, first)? as usize, parse(accepts, last)? as usize);
    if first > last {
        return Err("the range must run upwards".into());
    }
    Ok(Sweep(
        std::iter::successors(Some(first), |&size| (size < last).then(|| (2 * size).clamp(1, last)))
            .collect(),
    ))
}

fn time(text: &str) -> Result<Duration, String> {
    parse(TIME, text).map(Duration::from_nanos)
}

fn cpu(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().map_err(|_| "it must be the number of a CPU")
}

/// One figure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Task {
    pub(super) test: Test,
    /// Bytes, or for a matching test the depth.
    pub(super) size: usize,
    pub(super) buffers: Buffers,
    pub(super) time: Duration,
}

impl Task {
    /// Reads a leader's task, which must be one that the options could have asked for.
    pub(super) fn from_json(text: &[u8]) -> anyhow::Result<Self> {
        let task: Self = serde_json::from_slice(text)?;
        let sizes = match task.test {
            Test::MatchPosted | Test::MatchUnexpected => DEPTH,
            Test::Atomic => Type::Size(8, 8),
            _ => SIZE,
        };
        ensure!(sizes.parse(&task.size.to_string()).is_some(), "its size must be {sizes}");
        ensure!(TIME.parse(&format!("{}ns", task.time.as_nanos())).is_some(), "its time must be {TIME}");
        Ok(task)
    }

    pub(super) fn size_text(&self) -> String {
        match SIZE.show(self.size as u64) {
            _ if self.test.is_matching() => format!("{} deep", self.size),
            text if text.ends_with('B') => format!("{} {}", &text[..text.len() - 3], &text[text.len() - 3..]),
            text => text + " B",
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.test.name(), self.size_text())
    }
}

impl Options {
    pub(super) fn role(&self) -> anyhow::Result<Role<'_>> {
        ensure!(
            self.server || self.port.is_none() && self.bind.is_none(),
            "--port and --bind go with --server; a client takes --client HOST:PORT"
        );
        let cpu = self.cpus.first().copied();
        Ok(match (self.server, &self.client, &self.cpus[..]) {
            (false, None, []) => Role::Local { cpus: None },
            (false, None, &[first, second]) => Role::Local { cpus: Some([first, second]) },
            (false, None, _) => bail!("--cpus must be two CPU numbers with a comma between"),
            (_, _, [_, _, ..]) => bail!("--cpus must be one CPU number for a server or a client"),
            (_, Some(server), _) => Role::Client { server, cpu },
            (true, None, _) => {
                Role::Server { host: self.bind.as_deref(), port: self.port.unwrap_or(DEFAULT_PORT), cpu }
            }
        })
    }

    pub(super) fn tasks(&self) -> Vec<Task> {
        use {Buffers::*, Test::*};
        let mut tasks = Vec::new();
        for &test in if self.tests.is_empty() { Test::value_variants() } else { &self.tests } {
            let (chosen, usual_sizes, usual_buffers): (&[_], &[_], &[_]) = match test {
                Latency => (&self.sizes, &[8, 256, 4096], &[Private]),
                Rate => (&self.sizes, &[8], &[Private]),
                Bandwidth => (&self.sizes, &[128 << 10, 4 << 20], &[Private, Shared]),
                MatchPosted | MatchUnexpected => (&self.depths, &[256, 4096], &[Private]),
                Put | Get => (&self.sizes, &[8, 1 << 20], &[Shared]),
                Atomic => (&[], &[8], &[Shared]),
            };
            let sizes = if chosen.is_empty() {
                usual_sizes.to_vec()
            } else {
                chosen.iter().flat_map(|sweep| sweep.0.clone()).collect()
            };
            let buffers = if self.buffers.is_none() || test.is_matching() {
                usual_buffers
            } else {
                self.buffers.as_slice()
            };
            for &buffers in buffers {
                tasks.extend(sizes.iter().map(|&size| Task { test, size, buffers, time: self.time }));
            }
        }
        tasks
    }
}
