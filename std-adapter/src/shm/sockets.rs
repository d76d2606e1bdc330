//! Making channels, and reading their sockets.

use std::io::{self, ErrorKind as Io};
use std::os::fd::AsFd;
use std::time::Duration;

use doorbell_core::link::{Owner, Path, Window};
use doorbell_core::{Access, Error as ErrorKind};
use doorbell_sys::{MemoryFile, Poller, Socket, process};

use super::Shm;
use super::channel::{BellPage, Channel, Life, Role};
use super::packet::Packet;
use crate::Error;

/// Connections accepted at a time. The engine closes those that it has no use for before more come.
const ACCEPTS: usize = 32;

/// The most sockets that have not said hello. The oldest makes way; if it was a real peer, it dials again.
const STRANGERS: usize = 2 * ACCEPTS;

/// Packets read from one socket at a time.
const PACKETS: usize = 1024;

const DEAF_TIME: Duration = Duration::from_millis(100);

/// The abstract name of an endpoint's listener.
pub(super) fn name(id: u64) -> String {
    format!("doorbell-{id:016x}")
}

/// What a descriptor in the poller belongs to.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Listener,
    Greeting(u32),
    Socket(u32),
    Process(u32),
}

impl Source {
    pub(super) fn token(self) -> u64 {
        let (kind, number) = match self {
            Self::Listener => (0, 0),
            Self::Greeting(number) => (1, number),
            Self::Socket(path) => (2, path),
            Self::Process(path) => (3, path),
        };
        kind << 32 | u64::from(number)
    }

    fn of(token: u64) -> Self {
        match token >> 32 {
            0 => Self::Listener,
            1 => Self::Greeting(token as u32),
            2 => Self::Socket(token as u32),
            _ => Self::Process(token as u32),
        }
    }
}

impl Channel {
    /// Has the poller report the peer's exit, if there is a descriptor for that.
    fn watch_process(&self, poller: &Poller, path: u32) -> io::Result<()> {
        self.process.iter().try_for_each(|process| poller.add(process, Source::Process(path).token()))
    }
}

impl Shm {
    /// Opens a channel to an endpoint. That endpoint need not be running for this.
    pub(super) fn call(&mut self, id: u64, owner: Owner) -> Result<Path, ErrorKind> {
        self.try_call(id, owner).map_err(|cause| match cause.kind() {
            Io::WouldBlock => ErrorKind::Busy,
            Io::ConnectionRefused | Io::ConnectionReset | Io::BrokenPipe | Io::NotFound => {
                ErrorKind::Unreachable
            }
            kind => {
                self.complain("connect to a local peer", &cause);
                if kind == Io::PermissionDenied { ErrorKind::Unreachable } else { ErrorKind::System }
            }
        })
    }

    fn try_call(&mut self, id: u64, owner: Owner) -> io::Result<Path> {
        let socket = Socket::connect(&name(id))?;
        if socket.peer().user()? != process::user_id() {
            return Err(io::Error::new(Io::PermissionDenied, "it belongs to another user"));
        }
        let (rings, path) =
            (Channel::create_memory(self.tuning.narrow + self.tuning.growth)?, self.channels.vacant());
        let mut channel = self.new_channel(Role::Dialler, socket, &rings)?;
        (channel.owner, channel.process) = (owner, channel.socket.peer().process()?);
        Packet::Hello { rings: rings.as_fd(), bell: self.bell_file.as_fd(), path }.send(&channel.socket)?;
        self.install(channel)?;
        Ok(Path(path))
    }

    fn new_channel(&self, role: Role, socket: Socket, rings: &MemoryFile) -> io::Result<Box<Channel>> {
        let channel = Channel::new(role, socket, rings, self.tuning.narrow)?;
        if !self.fences_others {
            channel.our_side().attention.require_fence();
            channel.their_side().attention.require_fence();
        }
        Ok(channel)
    }

    fn install(&mut self, channel: Box<Channel>) -> io::Result<()> {
        let path = self.channels.vacant();
        let watched = self.poller.add(&channel.socket, Source::Socket(path).token());
        let watched = watched.and_then(|()| channel.watch_process(&self.poller, path));
        watched.inspect_err(|_| channel.leave_poller(&self.poller))?;
        self.channels.insert(channel);
        // Traffic moves paths on and off these lists, and must not allocate.
        for list in [&mut self.active, &mut self.growing] {
            list.reserve((self.channels.span() as usize).saturating_sub(list.len()));
        }
        self.activate(path);
        Ok(())
    }

    /// The engine wants a channel that a peer opened. Only now does it get a second descriptor and our bell.
    pub(super) fn adopt(&mut self, path: u32, owner: Owner) {
        let Some(channel) = self.channels.get_mut(path) else {
            return;
        };
        (channel.owner, channel.owes_welcome) = (owner, true);
        if channel.life != Life::Up {
            return;
        }
        let watched = channel.socket.peer().process().and_then(|process| {
            channel.process = process;
            channel.watch_process(&self.poller, path)
        });
        match watched {
            Ok(()) => self.send_welcome(path),
            Err(cause) => {
                if cause.kind() != Io::NotFound {
                    self.complain("watch a local peer", &cause);
                }
                self.condemn(path, ErrorKind::PeerLost);
            }
        }
    }

    pub(super) fn send_welcome(&mut self, path: u32) {
        if let Some(channel) = self.channels.get_mut(path) {
            let sent = Packet::Welcome { bell: self.bell_file.as_fd(), path }.send(&channel.socket);
            channel.owes_welcome = sent.is_err_and(|cause| cause.kind() == Io::WouldBlock);
        }
    }

    /// Deals with every descriptor that is ready.
    pub(super) fn read_sockets(&mut self, now: Duration) {
        for source in self.poller.ready().map(Source::of) {
            match source {
                Source::Listener => self.accept(now),
                Source::Greeting(number) => self.read_greeting(number),
                Source::Socket(path) => self.read_socket(path),
                Source::Process(path) => self.condemn(path, ErrorKind::PeerLost),
            }
        }
    }

    fn accept(&mut self, now: Duration) {
        for _ in 0..ACCEPTS {
            let Some(listener) = &self.listener else { return };
            match listener.accept() {
                Ok(socket) => self.greet(socket),
                Err(cause) if cause.kind() == Io::WouldBlock => break,
                Err(cause) => {
                    self.poller.remove(listener);
                    self.complain("accept a local peer", &cause);
                    self.deaf_until = Some(now + DEAF_TIME);
                    break;
                }
            }
        }
    }

    fn greet(&mut self, socket: Socket) {
        self.greetings = self.greetings.wrapping_add(1);
        let is_ours = socket.peer().user().is_ok_and(|user| user == process::user_id());
        if is_ours && self.poller.add(&socket, Source::Greeting(self.greetings).token()).is_ok() {
            self.greeting.push((self.greetings, socket));
            self.read_greeting(self.greetings);
        }
        if self.greeting.len() > STRANGERS {
            self.poller.remove(&self.greeting.remove(0).1);
        }
    }

    fn read_greeting(&mut self, number: u32) {
        let Some(index) = self.greeting.iter().position(|&(known, _)| known == number) else { return };
        let hello = Packet::receive(&self.greeting[index].1);
        if hello.as_ref().is_err_and(|cause| cause.kind() == Io::WouldBlock) {
            return;
        }
        let (_, socket) = self.greeting.remove(index);
        self.poller.remove(&socket);
        let installed = hello.and_then(|hello| {
            let Packet::Hello { rings, bell, path } = hello else { return Err(Io::InvalidData.into()) };
            let mut channel = self.new_channel(Role::Listener, socket, &rings)?;
            channel.their_bell = Some((BellPage::map(&bell)?, path));
            self.install(channel)
        });
        // Junk and hang-ups are the caller's affair. A lack of resources is ours.
        if let Err(cause) = installed
            && matches!(cause.kind(), Io::QuotaExceeded | Io::OutOfMemory | Io::StorageFull)
        {
            self.complain("accept a local peer", &cause);
        }
    }

    fn read_socket(&mut self, path: u32) {
        for _ in 0..PACKETS {
            let Some(channel) = self.channel(path).filter(|channel| channel.life == Life::Up) else { return };
            let mapped = match Packet::receive(&channel.socket) {
                Ok(Packet::Wake) => {
                    self.activate(path);
                    Ok(())
                }
                Ok(Packet::Welcome { bell, path }) => {
                    BellPage::map(&bell).map(|bell| channel.their_bell = Some((bell, path)))
                }
                Ok(Packet::Segment { file, name, writable }) => channel.add_view(&file, name, writable),
                Ok(Packet::Hello { .. }) => return self.condemn(path, ErrorKind::Protocol),
                Err(cause) => match cause.kind() {
                    Io::WouldBlock => return,
                    Io::QuotaExceeded => Err(cause),
                    Io::InvalidData => return self.condemn(path, ErrorKind::Protocol),
                    _ => return self.condemn(path, ErrorKind::PeerLost),
                },
            };
            if let Err(cause) = mapped {
                self.complain("map a local peer's memory, so a slower way is taken", &cause);
            }
        }
    }

    /// A segment is sent before the first frame that refers to it, so it may be waiting in the socket.
    #[cold]
    pub(super) fn view_after_reading(
        &mut self,
        path: u32,
        window: Window,
        len: usize,
        access: Access,
    ) -> Option<*mut u8> {
        if !self.channel(path)?.has_view(window) {
            self.read_socket(path);
        }
        self.channel(path)?.view(window, len, access)
    }

    fn complain(&mut self, what: &str, cause: &io::Error) {
        let out_of_descriptors = (cause.kind() == Io::QuotaExceeded).then(process::out_of_descriptors);
        self.trouble.print(Error::system(what, out_of_descriptors.as_ref().unwrap_or(cause)));
    }
}
