//! Making streams: listening, and dialling a peer's addresses in turn.

use std::collections::VecDeque;
use std::io::{self, ErrorKind as Io};
use std::net::SocketAddr;
use std::time::Duration;

use doorbell_core::Address;
use doorbell_core::link::{Call, Owner};
use doorbell_sys::process;
use doorbell_sys::tcp::{Listener, Socket};

use super::stream::{Preface, Stream};
use super::{Addresses, LISTENER, Tcp};
use crate::settings::Key;
use crate::{Error, ErrorKind, Settings};

/// Connections accepted at a time. Each is read before more come.
const ACCEPTS: usize = 32;

/// The most sockets whose peer has not proved itself. The oldest makes way; a real peer dials again.
const STRANGERS: usize = 2 * ACCEPTS;

const DEAF_TIME: Duration = Duration::from_millis(100);

/// How long the first of several addresses may stay silent. Each further attempt gets half as long again.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);

/// The search for the address at which a peer answers.
#[derive(Debug)]
pub(super) struct Dial {
    pub(super) listener: u64,
    /// The one being tried, and then the others that have not refused.
    candidates: VecDeque<SocketAddr>,
    pub(super) deadline: Duration,
    patience: Duration,
    /// How much longer it may take. Time in which the owner made no call does not count.
    budget: Duration,
    /// What to report if none is left.
    verdict: ErrorKind,
    is_repeat: bool,
}

impl Dial {
    /// Starts to connect to the first candidate that has a route.
    fn connect(&mut self) -> io::Result<Option<Socket>> {
        while let Some(&address) = self.candidates.front().filter(|_| !self.budget.is_zero()) {
            match Socket::connect(address) {
                Ok(socket) => {
                    let patience =
                        if self.candidates.len() == 1 { self.budget } else { self.patience.min(self.budget) };
                    (self.deadline, self.patience) = (process::now() + patience, patience);
                    return Ok(Some(socket));
                }
                Err(cause) if process::is_out_of_descriptors(&cause) => return Err(cause),
                Err(_) => _ = self.candidates.pop_front(),
            }
        }
        Ok(None)
    }
}

impl Tcp {
    pub(crate) fn listen(&mut self, settings: &Settings, serves_verbs: bool) -> Result<(), Error> {
        (self.addresses, self.serves_verbs) = (Addresses::choose(settings)?, serves_verbs);
        let sole = self.addresses.sole(settings).inspect(|_| self.addresses.keep_first());
        let mut ports = settings.chosen(Key::TcpPort).map_or(0..=0, |first| first as u16..=u16::MAX);
        let is_taken =
            |bound: &io::Result<_>| bound.as_ref().is_err_and(|cause| cause.kind() == Io::AddrInUse);
        let mut listen = || {
            let bound = ports.by_ref().map(|port| Listener::bind(sole, port)).find(|bound| !is_taken(bound));
            let listener = bound.ok_or(Io::AddrInUse)??;
            self.poller.add(&listener, LISTENER)?;
            (self.port, self.listener) = (listener.port()?, Some(listener));
            Ok(())
        };
        listen().map_err(|cause| Error::system("listen for other hosts", &cause))
    }

    fn install(
        &mut self,
        socket: Socket,
        listener: u64,
        set_up: impl FnOnce(&mut Stream),
    ) -> io::Result<u32> {
        let now = process::now();
        let mut stream = Stream::new(socket, Preface::new(listener, self.peer_timeout), now)?;
        set_up(&mut stream);
        self.poller.add(&stream.socket, self.streams.vacant().into())?;
        self.review_by(now + self.review_interval());
        stream.dial.iter().for_each(|dial| self.review_by(dial.deadline));
        let path = self.streams.insert(stream);
        // Traffic moves paths on and off this list, and must not allocate.
        self.ready.reserve((self.streams.span() as usize).saturating_sub(self.ready.len()));
        Ok(path)
    }

    pub(super) fn call(
        &mut self,
        address: &Address,
        owner: Owner,
        call: Call,
        may_carry_data: bool,
    ) -> Result<u32, ErrorKind> {
        let (ips, port) = (self.addresses.candidates(address.contact()), address.contact().port.get());
        let mut dial = Dial {
            listener: address.id(),
            candidates: ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect(),
            deadline: Duration::ZERO,
            patience: FIRST_PATIENCE,
            budget: self.peer_timeout,
            verdict: ErrorKind::Unreachable,
            is_repeat: call == Call::Again,
        };
        let installed = dial.connect().transpose().ok_or(ErrorKind::Unreachable)?.and_then(|socket| {
            self.install(socket, address.id(), |stream| {
                (stream.owner, stream.may_carry_data, stream.dial) = (owner, may_carry_data, Some(dial));
            })
        });
        installed.map_err(|cause| self.complain("connect to another host", &cause))
    }

    /// Goes on with a stream's search, if it has one, after its socket has ended for `cause`. Otherwise
    /// returns what to report.
    pub(super) fn try_next_address(&mut self, path: u32, cause: ErrorKind) -> Option<ErrorKind> {
        let stream = self.streams.get_mut(path)?;
        let has_connected = stream.has_connected();
        let Some(dial) = stream.dial.as_mut().filter(|_| cause != ErrorKind::WrongVersion) else {
            return Some(cause);
        };
        let failed = dial.candidates.pop_front();
        if cause == ErrorKind::TimedOut && !has_connected && process::now() >= dial.deadline {
            dial.candidates.extend(failed);
            (dial.budget, dial.patience) = (dial.budget.saturating_sub(dial.patience), dial.patience * 3 / 2);
        } else if cause != ErrorKind::Unreachable && has_connected && !dial.is_repeat {
            // The peer died before it answered, or this is some other service. The next call will tell.
            dial.verdict = ErrorKind::PeerLost;
        }
        let (socket, deadline, verdict) = (dial.connect(), dial.deadline, dial.verdict);
        let Some(socket) = socket.transpose() else { return Some(verdict) };
        if let Err(cause) = socket.and_then(|socket| stream.restart(socket, &self.poller, path)) {
            return Some(self.complain("connect to another host", &cause));
        }
        self.review_by(deadline);
        self.flush(path);
        None
    }

    pub(super) fn accept(&mut self) {
        let carries_data = self.carries_data;
        for _ in 0..ACCEPTS {
            let Some(listener) = &self.listener else { return };
            let installed = listener.accept().and_then(|socket| {
                self.install(socket, self.id, |stream| {
                    (stream.was_accepted, stream.may_carry_data) = (true, carries_data)
                })
            });
            match installed {
                Ok(path) => self.welcome(path),
                Err(cause) if cause.kind() == Io::WouldBlock => break,
                Err(cause) if process::is_out_of_descriptors(&cause) || cause.kind() == Io::OutOfMemory => {
                    self.complain("accept a peer from another host", &cause);
                    self.listener.iter().for_each(|listener| self.poller.remove(listener));
                    self.deaf_until = Some(process::now() + DEAF_TIME);
                    break;
                }
                // The caller has gone already.
                Err(_) => {}
            }
        }
    }

    /// Our preface goes first, so that a caller of another version learns why it is hung up on.
    fn welcome(&mut self, path: u32) {
        self.flush(path);
        self.mark_ready(path);
        self.strangers.push_back(path);
        if self.strangers.len() > STRANGERS {
            self.discard(self.strangers[0]);
        }
    }

    pub(super) fn listen_again(&mut self, now: Duration) {
        if let Some(listener) = &self.listener
            && self.deaf_until.take_if(|until| *until <= now).is_some()
        {
            self.deaf_until = self.poller.add(listener, LISTENER).err().map(|_| now + DEAF_TIME);
        }
    }

    fn complain(&mut self, what: &str, cause: &io::Error) -> ErrorKind {
        self.trouble.print(Error::system(what, cause));
        ErrorKind::System
    }
}
