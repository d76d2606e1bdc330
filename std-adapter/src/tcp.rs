//! The link over TCP, for hosts with no RDMA between them. It also sets connections over verbs up.
//!
//! Each path is a [`Stream`]. Frames gather in its buffer, and one system call sends them. A long payload
//! goes from the sender's buffer to the receiver's with no copy but the kernel's.
//!
//! While one stream has all the traffic, a poll reads it directly; with more, it asks `epoll` first. Once all
//! are quiet, few polls make a system call, so that local peers do not pay for remote ones.

mod addresses;
mod calls;
mod chores;
mod input;
mod stream;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

pub use addresses::Addresses;
pub(crate) use addresses::as_ipv6;
use doorbell_core::link::{Call, Flow, Link, Owner, Path, PathInfo, Post, Sink, Usage};
use doorbell_core::{Address, Contact};
use doorbell_sys::Poller;
use doorbell_sys::tcp::Listener;

use self::input::Turn;
use self::stream::{Life, Stream};
use crate::settings::{Key, Transport};
use crate::slots::Slots;
use crate::{ErrorKind, Settings, notice};

/// From here on, a copy costs more than the system call that it could share.
const LEND_FROM: usize = 16 << 10;

/// Polls after the last traffic until the link counts as quiet, and between its system calls from then on.
const WARM_POLLS: u32 = 4096;
const QUIET_POLLS: u32 = 256;

/// Polls after traffic on a second stream during which each asks `epoll`. Otherwise one in so many does.
const CROWDED_POLLS: u32 = 256;
const POLLS_PER_SURVEY: u32 = 16;

/// A socket that is read directly leaves the poller after so much traffic, since waking that adds a tenth to
/// each packet's latency.
const STREAK: u32 = 32;

/// The poller's token for the listener. Each other is a path.
const LISTENER: u64 = u64::MAX;

/// The TCP link.
#[derive(Debug)]
pub struct Tcp {
    /// Polls until the next that does anything, or zero if none will.
    countdown: u32,
    polls: u32,
    warm: u32,
    crowded: u32,
    /// The path that had the last traffic.
    latest: u32,
    /// How often in a row, with no sleep between. Beyond [`STREAK`], it has left the poller.
    streak: u32,
    /// The streams that carry data.
    carriers: u32,
    streams: Slots<Stream>,
    /// The paths that may have something to deliver.
    ready: VecDeque<u32>,
    poller: Poller,
    listener: Option<Listener>,
    addresses: Addresses,
    port: u16,
    id: u64,
    /// Otherwise it only sets connections up.
    carries_data: bool,
    /// There are other links to set up.
    serves_verbs: bool,
    /// A socket that carries no data is given up.
    is_frugal: bool,
    peer_timeout: Duration,
    /// Accepted paths that the engine has not bound, oldest first.
    strangers: VecDeque<u32>,
    /// Closed paths whose last bytes are not acknowledged.
    lingering: Vec<u32>,
    /// When to listen again, after running out of descriptors.
    deaf_until: Option<Duration>,
    next_review: Option<Duration>,
    trouble: notice::Once,
}

impl Tcp {
    /// A link that does not listen yet, and leads nowhere.
    pub(crate) fn new(id: u64, settings: &Settings) -> std::io::Result<Self> {
        Ok(Self {
            countdown: 0,
            polls: 0,
            warm: 0,
            crowded: 0,
            latest: 0,
            streak: 0,
            carriers: 0,
            streams: Slots::default(),
            ready: VecDeque::new(),
            poller: Poller::new()?,
            listener: None,
            addresses: Addresses::default(),
            port: 0,
            id,
            carries_data: settings.allows(Transport::Tcp),
            serves_verbs: false,
            is_frugal: settings.get(Key::VerbsConnect) != 0,
            peer_timeout: settings.time(Key::PeerTimeout),
            strangers: VecDeque::new(),
            lingering: Vec::new(),
            deaf_until: None,
            next_review: None,
            trouble: notice::Once::default(),
        })
    }

    /// Has the next poll look at a path.
    fn mark_ready(&mut self, path: u32) {
        let Some(stream) = self.streams.get_mut(path) else { return };
        if !std::mem::replace(&mut stream.is_ready, true) {
            self.ready.push_back(path);
        }
        self.countdown = 1;
    }

    fn note_traffic(&mut self, path: u32) {
        if self.latest != path {
            self.rejoin_poller();
            (self.latest, self.crowded) = (path, CROWDED_POLLS);
        }
        self.streak += u32::from(self.streak < STREAK);
        (self.warm, self.countdown) = (WARM_POLLS, 1);
    }

    /// Writes what a path has waiting. Returns whether that was all.
    fn flush(&mut self, path: u32) -> bool {
        let Some(stream) = self.streams.get_mut(path) else { return false };
        if stream.has_output() {
            let (was_blocked, mut is_alive) = (stream.is_blocked, stream.write(self.polls));
            self.note_traffic(path);
            if self.streams.get(path).is_some_and(|stream| stream.is_blocked != was_blocked) {
                self.rejoin_poller();
                is_alive &=
                    self.streams.get_mut(path).is_some_and(|stream| stream.watch_room(&self.poller, path));
            }
            if !is_alive {
                self.mark_ready(path);
            }
        }
        self.streams.get(path).is_some_and(|stream| !stream.has_output() && stream.failure.is_none())
    }

    /// A stream that has room for `len` more bytes, if need be once it has written what it holds.
    #[inline(never)]
    fn make_room(&mut self, path: u32, len: usize) -> Option<&mut Stream> {
        let stream = self.streams.get(path)?;
        let has_room = stream.takes_frames() && (stream.has_room(len) || self.flush(path));
        self.streams.get_mut(path).filter(|stream| has_room && stream.has_room(len))
    }

    /// Asks the kernel which sockets have news or room.
    fn survey(&mut self) {
        for token in self.poller.ready() {
            if token == LISTENER {
                self.accept();
            } else {
                self.flush(token as u32);
                self.mark_ready(token as u32);
            }
        }
    }

    /// Finds the paths that are worth a read.
    fn look_around(&mut self) {
        let is_lone = self.warm != 0
            && self.crowded == 0
            && self.streams.get(self.latest).is_some_and(|stream| !stream.is_blocked);
        if !is_lone {
            self.rejoin_poller();
        } else if self.streak == STREAK {
            self.streams.get(self.latest).into_iter().for_each(|stream| stream.leave_poller(&self.poller));
            self.streak += 1;
        }
        if !is_lone || self.streams.span() > 1 && self.polls.is_multiple_of(POLLS_PER_SURVEY) {
            self.survey();
        }
        if is_lone {
            self.mark_ready(self.latest);
        }
        (self.warm, self.crowded) = (self.warm.saturating_sub(1), self.crowded.saturating_sub(1));
    }

    /// Ends the streak of the latest stream, which puts that back in the poller if it has left.
    fn rejoin_poller(&mut self) {
        if std::mem::take(&mut self.streak) > STREAK
            && let Some(stream) =
                self.streams.get_mut(self.latest).filter(|stream| stream.life != Life::Reported)
            && stream.join_poller(&self.poller, self.latest).is_err()
        {
            stream.fail(ErrorKind::System);
            self.mark_ready(self.latest);
        }
    }

    #[inline(never)]
    fn poll_streams(&mut self, sink: &mut impl Sink) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if self.ready.is_empty() {
            self.look_around();
        }
        let mut worked = false;
        for _ in 0..self.ready.len() {
            let Some(path) = self.ready.pop_front() else { break };
            let Some(stream) = self.streams.get_mut(path) else { continue };
            stream.is_ready = false;
            let flow = match stream.take_turn(Path(path), sink, self.id) {
                Turn::Idle => continue,
                Turn::Delivered(flow) => {
                    if stream.has_input() {
                        self.mark_ready(path);
                    }
                    self.note_traffic(path);
                    flow
                }
                Turn::Ended(cause) => self.end(path, cause, sink),
            };
            worked = true;
            if flow == Flow::Pause {
                break;
            }
        }
        // Sockets that carry no data are left to the chores.
        self.countdown = match (self.carriers, self.warm) {
            _ if !self.ready.is_empty() => 1,
            (0, _) => 0,
            (_, 0) => QUIET_POLLS,
            _ => 1,
        };
        worked
    }

    /// A socket has nothing more to give.
    #[cold]
    fn end(&mut self, path: u32, cause: ErrorKind, sink: &mut impl Sink) -> Flow {
        let Some(cause) = self.try_next_address(path, cause) else { return Flow::Continue };
        let Some(stream) = self.streams.get_mut(path) else { return Flow::Continue };
        if stream.life == Life::Lingering || stream.owner == Owner::NOBODY {
            self.discard(path);
            return Flow::Continue;
        }
        stream.leave_poller(&self.poller);
        (stream.life, stream.failure) = (Life::Reported, Some(cause));
        _ = sink.down(stream.owner, Path(path), cause);
        Flow::Pause
    }

    fn discard(&mut self, path: u32) {
        let Some(stream) = self.streams.remove(path) else { return };
        self.streak *= u32::from(path != self.latest);
        stream.leave_poller(&self.poller);
        self.carriers -= u32::from(stream.is_established);
        self.ready.retain(|&ready| ready != path);
        self.strangers.retain(|&stranger| stranger != path);
        self.lingering.retain(|&lingering| lingering != path);
    }
}

// SAFETY: frames lie in a stream's own buffers. A loan ends when it is written or its path is closed.
unsafe impl Link for Tcp {
    fn describe(&self, contact: &mut Contact) {
        if self.listener.is_some() {
            contact.links |= Contact::SOCKET | if self.carries_data { Contact::TCP } else { 0 };
            contact.port = self.port.into();
            self.addresses.describe(contact);
        }
    }

    fn dial(&mut self, address: &Address, owner: Owner, call: Call) -> Result<Path, ErrorKind> {
        let links = address.contact().links;
        let carries_data = self.carries_data && links & Contact::TCP != 0;
        let has_verbs = self.serves_verbs && links & Contact::VERBS != 0;
        if self.listener.is_none() || links & Contact::SOCKET == 0 || !(carries_data || has_verbs) {
            return Err(ErrorKind::Unreachable);
        }
        self.call(address, owner, call, carries_data).map(Path)
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        self.strangers.retain(|&stranger| stranger != path.0);
        if let Some(stream) = self.streams.get_mut(path.0) {
            stream.owner = owner;
        }
    }

    fn establish(&mut self, path: Path) {
        if let Some(stream) = self.streams.get_mut(path.0) {
            (stream.is_established, self.carriers, self.countdown) = (true, self.carriers + 1, 1);
        }
    }

    fn close(&mut self, path: Path) {
        let Some(stream) = self.streams.get_mut(path.0) else { return };
        // Closing now would answer the peer's next byte with a reset, and drop what the kernel still holds.
        let lingers = stream.say_goodbye() && stream.is_established;
        self.flush(path.0);
        if lingers { self.lingering.push(path.0) } else { self.discard(path.0) }
    }

    fn shut(&mut self, path: Path) {
        if let Some(stream) = self.streams.get_mut(path.0) {
            stream.fail(ErrorKind::PeerLost);
        }
        self.mark_ready(path.0);
    }

    fn info(&self, path: Path) -> PathInfo {
        let stream = self.streams.get(path.0);
        PathInfo {
            usage: if stream.is_some_and(|stream| stream.may_carry_data) {
                Usage::LastResort
            } else {
                Usage::Setup
            },
            is_transient: self.is_frugal && stream.is_some_and(|stream| stream.was_accepted),
            is_buffered: true,
            lend_from: LEND_FROM,
            ..PathInfo::plain(c"tcp", stream::MAX_FRAME)
        }
    }

    /// The kernel may take only part of a frame, so none can be promised to go now.
    #[inline(always)]
    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        let is_busy = |stream: &&mut Stream| stream.takes_frames() && stream.pace.is_busy(self.polls);
        let stream = match post {
            Post::Quick | Post::Now => None,
            Post::Held => self.streams.get_mut(path.0).filter(is_busy),
            Post::Batched => self.make_room(path.0, len),
        };
        stream.and_then(|stream| stream.append(len)).map(fill).is_some()
    }

    unsafe fn lend(&mut self, path: Path, header: &[u8], payload: *const [u8]) -> bool {
        let Some(stream) = self.make_room(path.0, header.len()) else { return false };
        // SAFETY: the caller's promise.
        unsafe { stream.borrow(header, payload) };
        self.flush(path.0);
        true
    }

    #[inline(always)]
    fn is_busy(&self, path: Path) -> bool {
        self.streams.get(path.0).is_some_and(|stream| stream.pace.is_busy(self.polls))
    }

    #[inline(never)]
    fn ring(&mut self, path: Path) -> bool {
        self.streams.get(path.0).is_some_and(|stream| !stream.is_blocked) && self.flush(path.0)
    }

    /// A closed stream lingers until the peer's kernel has everything.
    fn unread(&self, path: Path) -> Option<u32> {
        self.streams.get(path.0).map(|_| 0)
    }

    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.countdown == 0
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let is_due = self.countdown == 1;
        self.countdown = self.countdown.saturating_sub(1);
        is_due && self.poll_streams(sink)
    }
}

impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
