//! The link between processes of one user on one host.
//!
//! Each path is a [`Channel`]: a memory file with a ring in each direction, and a socket. The dialler makes
//! the file and sends it through the socket. After that the socket only carries segments to map and wakes
//! sleepers, and its end or the peer's exit brings the path down. Nothing has a name in a file system.
//!
//! Only *active* channels are polled. An idle one is parked, and its peer rings this endpoint's [`Bell`].

mod channel;
mod chores;
mod growth;
mod layout;
mod packet;
mod sockets;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use doorbell_core::bell::{Bell, Reason};
use doorbell_core::link::{
    Call, Direction, Exposure, Flow, Link, Owner, Path, PathInfo, Post, Shortcut, Sink, Window,
};
use doorbell_core::ticket::Ticket;
use doorbell_core::{Access, Address, Contact};
use doorbell_sys::{Listener, Mapping, MemoryFile, Poller, Socket, barrier, page_size};

use self::channel::{BellPage, Channel, Life};
use self::sockets::Source;
use crate::heap::{Purpose, Segments};
use crate::settings::{Key, Transport};
use crate::slots::Slots;
use crate::{Domain, ErrorKind, notice};

/// What this machine lets the shared-memory link do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Abilities {
    /// A sleeper can fence for its senders. Otherwise every send pays for a fence.
    pub membarrier: bool,
    /// A peer's exit is noticed even while a child of it keeps its sockets open.
    pub process_descriptors: bool,
}

impl Abilities {
    /// Finds out by trying.
    ///
    /// # Errors
    /// [`ErrorKind::System`] if the link cannot work at all.
    pub fn probe() -> Result<Self, crate::Error> {
        let probe = || {
            let name = sockets::name(u64::from_ne_bytes(doorbell_sys::process::random()?));
            let (_listener, _memory) = (Listener::bind(&name)?, BellPage::create()?);
            let process_descriptors = Socket::connect(&name)?.peer().process()?.is_some();
            Ok(Self { membarrier: barrier::register().is_ok(), process_descriptors })
        };
        probe().map_err(|cause: io::Error| crate::Error::system("use shared memory", &cause))
    }
}

/// The sizes that settings choose.
#[derive(Clone, Copy, Debug)]
struct Tuning {
    narrow: usize,
    growth: usize,
    direct_from: usize,
}

/// The shared-memory link.
#[derive(Debug)]
pub struct Shm {
    /// By path.
    channels: Slots<Channel>,
    /// The paths that are polled.
    active: Vec<u32>,
    bell: BellPage,
    bell_file: MemoryFile,
    /// Paths whose peer has gone, until they are drained and reported.
    dying: Vec<u32>,
    /// Peers have been asked to wake us.
    is_asleep: bool,
    /// Whether `membarrier` stands in for the fences of our senders, and for our own as a sender.
    fences_others: bool,
    tuning: Tuning,
    segments: Segments,
    poller: Poller,
    /// None if the settings rule this link out.
    listener: Option<Listener>,
    /// Accepted sockets that have not yet said hello, oldest first.
    greeting: Vec<(u32, Socket)>,
    greetings: u32,
    /// When to listen again, after running out of descriptors.
    deaf_until: Option<Duration>,
    next_sweep: Duration,
    next_trim: Duration,
    /// The paths whose rings have grown or want to.
    growing: Vec<u32>,
    trouble: notice::Once,
}

impl Shm {
    pub(crate) fn new(id: u64, domain: &Domain) -> io::Result<Self> {
        let settings = domain.settings();
        let narrow = settings.size(Key::ShmRing).next_multiple_of(page_size());
        let growth = settings.size(Key::ShmRingGrowth).next_multiple_of(page_size());
        let ((bell, bell_file), poller) = (BellPage::create()?, Poller::new()?);
        let listener =
            settings.allows(Transport::Shm).then(|| Listener::bind(&sockets::name(id))).transpose()?;
        listener.iter().try_for_each(|listener| poller.add(listener, Source::Listener.token()))?;
        Ok(Self {
            channels: Slots::default(),
            active: Vec::new(),
            bell,
            bell_file,
            dying: Vec::new(),
            is_asleep: false,
            fences_others: settings.get(Key::ShmMembarrier) != 0 && barrier::register().is_ok(),
            tuning: Tuning { narrow, growth, direct_from: settings.size(Key::ShmDirectFrom) },
            segments: Segments::of(domain.heap().clone()),
            poller,
            listener,
            greeting: Vec::new(),
            greetings: 0,
            deaf_until: None,
            next_sweep: Duration::ZERO,
            next_trim: Duration::ZERO,
            growing: Vec::new(),
            trouble: notice::Once::default(),
        })
    }

    #[inline(always)]
    fn channel(&mut self, path: u32) -> Option<&mut Channel> {
        self.channels.get_mut(path)
    }

    fn channel_ref(&self, path: Path) -> Option<&Channel> {
        self.channels.get(path.0)
    }

    /// The view of a peer's segment that holds an address.
    pub(crate) fn mapping_at(&self, start: *mut u8) -> Option<Arc<Mapping>> {
        self.channels.iter().find_map(|channel| channel.mapping_at(start)).cloned()
    }

    /// Polls a path from now on.
    fn activate(&mut self, path: u32) {
        let Some(channel) = self.channel(path).filter(|channel| channel.life != Life::Reported) else {
            return;
        };
        channel.was_busy = true;
        if !std::mem::replace(&mut channel.is_active, true) {
            channel.our_side().attention.withdraw();
            self.active.push(path);
        }
    }

    fn deactivate(&mut self, path: u32) {
        self.active.retain(|&active| active != path);
    }

    /// A channel with no room stays active, so that a sleep can ask to hear of room.
    #[cold]
    fn note_blocked(&mut self, path: u32) {
        if let Some(channel) = self.channel(path) {
            channel.is_blocked = true;
            channel.growth.note_full();
        }
        self.activate(path);
    }

    /// Deals with all that rings our own bell: the end of a sleep, parked paths with news, and dying ones.
    #[cold]
    fn answer_bell(&mut self, sink: &mut impl Sink) -> Flow {
        let lines = self.bell.take();
        if self.is_asleep {
            self.wake_up();
        }
        for line in (0..Bell::LINES).filter(|line| lines >> line & 1 != 0) {
            for path in (line..self.channels.span()).step_by(Bell::LINES as usize) {
                if self
                    .channel(path)
                    .is_some_and(|channel| !channel.is_active && channel.our_side().attention.was_answered())
                {
                    self.activate(path);
                }
            }
        }
        self.report_dying(sink)
    }

    /// Reports one dying path that polling has drained, and keeps the bell ringing while any is left.
    fn report_dying(&mut self, sink: &mut impl Sink) -> Flow {
        if self.dying.is_empty() {
            return Flow::Continue;
        }
        self.bell.ring(0);
        for index in 0..self.dying.len() {
            let path = self.dying[index];
            let Some(channel) = self.channel(path) else { continue };
            let Life::Dying(cause) = channel.life else { continue };
            if cause == ErrorKind::Protocol || !channel.ring.has_frame() {
                (channel.life, channel.is_active) = (Life::Reported, false);
                let owner = channel.owner;
                self.dying.remove(index);
                self.deactivate(path);
                _ = sink.down(owner, Path(path), cause);
                return Flow::Pause;
            }
        }
        Flow::Continue
    }

    /// Marks a path as over. What is in its ring is still delivered.
    #[cold]
    fn condemn(&mut self, path: u32, cause: ErrorKind) {
        let Some(channel) = self.channels.get_mut(path) else {
            return;
        };
        if channel.life == Life::Up {
            channel.leave_poller(&self.poller);
            self.dying.push(path);
        }
        if channel.life == Life::Up || channel.life != Life::Reported && cause == ErrorKind::Protocol {
            channel.life = Life::Dying(cause);
        }
        self.activate(path);
        self.bell.ring(path);
    }
}

// SAFETY: frames lie in a channel's own mapping, and views in mappings that only chores and `close` remove,
// neither of which runs while the engine is at work.
unsafe impl Link for Shm {
    fn describe(&self, contact: &mut Contact) {
        contact.links |= self.listener.as_ref().map_or(0, |_| Contact::SHM);
    }

    fn dial(&mut self, address: &Address, owner: Owner, _: Call) -> Result<Path, ErrorKind> {
        if self.listener.is_none() || address.contact().links & Contact::SHM == 0 {
            return Err(ErrorKind::Unreachable);
        }
        self.call(address.id(), owner)
    }

    fn bind(&mut self, path: Path, owner: Owner) {
        self.adopt(path.0, owner);
    }

    fn close(&mut self, path: Path) {
        let Some(channel) = self.channels.remove(path.0) else { return };
        channel.shut();
        channel.leave_poller(&self.poller);
        self.growing.retain(|&growing| growing != path.0);
        self.deactivate(path.0);
        self.dying.retain(|&dying| dying != path.0);
    }

    fn shut(&mut self, path: Path) {
        self.channel_ref(path).map(Channel::shut);
    }

    fn info(&self, path: Path) -> PathInfo {
        let max_frame = channel::max_frame(self.channel_ref(path).map_or(0, |channel| channel.narrow));
        PathInfo {
            shortcut: Shortcut::Mapped,
            shortcut_from: self.tuning.direct_from,
            ..PathInfo::plain(c"shm", max_frame)
        }
    }

    fn bulk_frame(&self, path: Path) -> usize {
        self.channel_ref(path).map_or(0, Channel::bulk_frame)
    }

    #[inline(always)]
    fn send(&mut self, path: Path, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        let Some(channel) = self.channel(path.0).filter(|_| post != Post::Held) else { return false };
        if !channel.send(len, post, fill) {
            if post != Post::Quick {
                self.note_blocked(path.0);
            }
            return false;
        }
        if channel.their_side().attention.may_be_wanted(Reason::FRAMES) {
            channel.wake_peer(Reason::FRAMES);
        }
        true
    }

    /// Until it has answered, the peer may not yet have said whether we must fence.
    fn ring(&mut self, path: Path) -> bool {
        if let Some(channel) = self.channel(path.0).filter(|channel| channel.their_bell.is_none()) {
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            channel.wake_peer(Reason::FRAMES);
        }
        true
    }

    fn unread(&self, path: Path) -> Option<u32> {
        self.channel_ref(path).map(|channel| channel.ring.unread())
    }

    #[inline(always)]
    fn is_quiet(&self) -> bool {
        self.active.is_empty() && !self.bell.is_ringing()
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        if self.bell.is_ringing() && self.answer_bell(sink) == Flow::Pause {
            return true;
        }
        let (mut worked, mut turn) = (false, 0);
        while let Some(&path) = self.active.get(turn) {
            turn += 1;
            let Some(channel) = self.channel(path).filter(|channel| channel.ring.has_frame()) else {
                continue;
            };
            worked = true;
            match channel.deliver(Path(path), sink) {
                Ok(Flow::Continue) => {}
                Ok(Flow::Pause) if self.active.len() == 1 => break,
                Ok(Flow::Pause) => {
                    self.active.rotate_left(turn);
                    break;
                }
                Err(_) => self.condemn(path, ErrorKind::Protocol),
            }
        }
        worked
    }

    fn expose(&mut self, path: Path, start: *mut u8, len: usize, why: Exposure) -> Option<Window> {
        self.refresh_segments();
        let (segment, offset) = self.segments.find(start.addr(), len)?;
        let allowed = match (why, segment.purpose) {
            (Exposure::Message(access), _) => segment.is_writable() || access == Access::READ,
            // Only the end of a whole segment tells peers that a region has ended.
            (Exposure::Region(..), Purpose::Buffers) => false,
            (Exposure::Region(access, _), Purpose::Region { writable }) => {
                offset == page_size() && writable == access.contains(Access::WRITE)
            }
        };
        let channel = self.channels.get_mut(path.0)?;
        (allowed && channel.offer(segment))
            .then(|| Window { name: segment.name.into(), start: (offset as u64).into() })
    }

    #[inline(always)]
    fn view(&mut self, path: Path, window: Window, len: usize, access: Access) -> Option<*mut u8> {
        self.channel(path.0)?
            .view(window, len, access)
            .or_else(|| self.view_after_reading(path.0, window, len, access))
    }

    fn ticket(&self, path: Path, direction: Direction, index: u8) -> Option<&Ticket> {
        let channel = self.channel_ref(path)?;
        let receiver =
            if direction == Direction::Inbound { channel.our_side() } else { channel.their_side() };
        receiver.tickets.get(usize::from(index)).map(|spaced| &spaced.0)
    }
}

impl AsFd for Shm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
