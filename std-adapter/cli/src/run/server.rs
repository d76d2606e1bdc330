//! The launcher's side of PMI-1: a table of keys, and a barrier.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use doorbell::launch::pmi::{Line, OWN_SPACE};

use super::Failure;

/// A client asks once and then reads, so a reply that does not fit its socket is not being read.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);

/// How far a process has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// It has not spoken, and may be any program.
    Silent,
    Joined,
    Finalized,
}

struct Client {
    socket: Arc<UnixStream>,
    stage: Stage,
    is_in_barrier: bool,
}

pub(super) struct Server {
    size: usize,
    clients: Vec<Client>,
    in_barrier: usize,
    values: HashMap<String, String>,
}

impl Server {
    pub(super) fn new(size: usize) -> Self {
        let one_host = ("PMI_process_mapping".into(), format!("(vector,(0,1,{size}))"));
        Self { size, clients: Vec::new(), in_barrier: 0, values: HashMap::from([one_host]) }
    }

    pub(super) fn add(&mut self, socket: Arc<UnixStream>) {
        _ = socket.set_write_timeout(Some(WRITE_PATIENCE));
        self.clients.push(Client { socket, stage: Stage::Silent, is_in_barrier: false });
    }

    pub(super) fn stage(&self, rank: usize) -> Stage {
        self.clients[rank].stage
    }

    /// The ranks that others wait for in the barrier.
    pub(super) fn awaited(&self) -> impl Iterator<Item = usize> {
        (0..if self.in_barrier == 0 { 0 } else { self.size })
            .filter(|&rank| !self.clients[rank].is_in_barrier)
    }

    pub(super) fn answer(&mut self, rank: usize, request: &Line) -> Result<(), Failure> {
        let word = |key| request.get(key).unwrap_or_default();
        let reply = match word("cmd") {
            "init" => {
                self.clients[rank].stage = Stage::Joined;
                format!(
                    "response_to_init pmi_version=1 pmi_subversion=1 rc={}",
                    if word("pmi_version") == "1" { 0 } else { -1 }
                )
            }
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum appnum=0".into(),
            "get_universe_size" => format!("universe_size size={}", self.size),
            "get_my_kvsname" => format!("my_kvsname kvsname={OWN_SPACE}{}", std::process::id()),
            "put" => {
                self.values.insert(word("key").into(), word("value").into());
                "put_result rc=0 msg=success".into()
            }
            "get" => match self.values.get(word("key")) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=no_such_key".into(),
            },
            "barrier_in" => {
                self.enter_barrier(rank);
                return Ok(());
            }
            "finalize" => {
                self.clients[rank].stage = Stage::Finalized;
                "finalize_ack".into()
            }
            "abort" => {
                let status = word("exitcode").parse::<i32>().unwrap_or(1);
                return Err(Failure::new(
                    status as u8,
                    format!("PE {rank} has ended the job with status {status}"),
                ));
            }
            other => {
                return Err(Failure::new(1, format!("PE {rank} asked for {other:?}, which is not served")));
            }
        };
        self.clients[rank].tell(&reply);
        Ok(())
    }

    fn enter_barrier(&mut self, rank: usize) {
        self.in_barrier += usize::from(!std::mem::replace(&mut self.clients[rank].is_in_barrier, true));
        if self.in_barrier == self.size {
            self.in_barrier = 0;
            for client in &mut self.clients {
                client.is_in_barrier = false;
                client.tell("barrier_out");
            }
        }
    }
}

impl Client {
    /// One that has died is judged by its exit.
    fn tell(&self, reply: &str) {
        _ = (&*self.socket).write_all(format!("cmd={reply}\n").as_bytes());
    }
}
