//! One path: the rings, the socket, and the peer's segments that have been mapped.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use doorbell_core::bell::{Bell, Reason};
use doorbell_core::link::{Flow, Frame, MIN_FRAME, Owner, Path, Post, Sink, Window};
use doorbell_core::ring::{self, Corrupt, Lane, Ring};
use doorbell_core::{Access, Shared};
use doorbell_sys::{Mapping, MemoryFile, Poller, Socket, page_size};

use super::growth::Growth;
use super::layout::{Header, Side};
use super::packet::Packet;
use crate::ErrorKind;
use crate::heap::{Segment, live_word};

/// Frames taken from one channel before the next has its turn.
const BUDGET: u32 = 256;

/// Only frames longer than this make a grown ring worth keeping.
const LONG_FRAME: usize = 256;

const MAX_FRAGMENT: usize = 32 << 10;

/// The longest frame for a ring: a third of it, and room for a header.
pub(super) fn max_frame(span: usize) -> usize {
    (span / 3 + 56).max(MIN_FRAME)
}

/// An endpoint's bell, in a page of its own that all its peers map.
#[derive(Debug)]
pub(super) struct BellPage(Mapping);

impl BellPage {
    pub(super) fn create() -> io::Result<(Self, MemoryFile)> {
        let file = MemoryFile::new(c"doorbell-bell", page_size())?;
        file.commit(0, page_size())?;
        Ok((Self::map(&file)?, file))
    }

    pub(super) fn map(file: &MemoryFile) -> io::Result<Self> {
        map_for_this_process(file, true).map(Self)
    }
}

impl Deref for BellPage {
    type Target = Bell;

    #[inline(always)]
    fn deref(&self) -> &Bell {
        // SAFETY: a mapping is at least one aligned page, and a bell is one atomic word.
        unsafe { self.0.start().cast().as_ref() }
    }
}

fn map_for_this_process(file: &MemoryFile, writable: bool) -> io::Result<Mapping> {
    let mapping = file.map(writable)?;
    // SAFETY: a link is owned by a `ForkLocal`, so no child reaches it.
    unsafe { mapping.hide_from_children() }?;
    Ok(mapping)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    Up,
    /// The peer has gone, and the ring is being drained.
    Dying(ErrorKind),
    /// The engine knows.
    Reported,
}

/// Who made the path. It also numbers the two sides of the shared memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Dialler = 0,
    Listener = 1,
}

/// One of the peer's segments.
#[derive(Debug)]
struct View {
    name: u64,
    mapping: Arc<Mapping>,
    writable: bool,
}

#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct Channel {
    pub(super) ring: Ring,
    theirs: NonNull<Side>,
    pub(super) owner: Owner,
    /// It has carried a frame to us since the last sweep.
    pub(super) was_busy: bool,
    /// A send has found it full since the last sleep.
    pub(super) is_blocked: bool,
    pub(super) is_active: bool,
    pub(super) life: Life,
    pub(super) growth: Growth,
    pub(super) owes_welcome: bool,
    /// It had no owner at the last trim.
    pub(super) is_overdue: bool,
    /// The span of our ring before it grows.
    pub(super) narrow: usize,
    ours: NonNull<Side>,
    role: Role,
    views: Vec<View>,
    /// The names of our segments that the peer has been sent.
    pub(super) offered: Vec<u64>,
    /// The peer's bell, and its number for this path.
    pub(super) their_bell: Option<(BellPage, u32)>,
    pub(super) socket: Socket,
    /// Readable once the peer has exited.
    pub(super) process: Option<OwnedFd>,
    memory: Mapping,
}

// SAFETY: the pointers are into `memory`, which goes with them.
unsafe impl Send for Channel {}

impl Channel {
    /// The memory for a new channel whose rings can grow to `size` bytes.
    pub(super) fn create_memory(size: usize) -> io::Result<MemoryFile> {
        MemoryFile::new(c"doorbell-rings", page_size() + 2 * size)
    }

    pub(super) fn new(
        role: Role,
        socket: Socket,
        rings: &MemoryFile,
        narrow: usize,
    ) -> io::Result<Box<Self>> {
        let size = rings.size().saturating_sub(page_size()) / 2;
        if !(page_size()..=ring::MAX_SIZE).contains(&size) || !size.is_multiple_of(page_size()) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let memory = map_for_this_process(rings, true)?;
        // SAFETY: the mapping starts with a header, which is atomics only, and has two rings of `size` after
        // its first page. It outlives the ring and the pointers, and each role takes its own end.
        let (mut ring, ours, theirs) = unsafe {
            let header: &Header = memory.start().cast().as_ref();
            let lane = |sender: usize| Lane {
                ring: Shared::new(memory.start().add(page_size() + sender * size)),
                express: Shared::new(NonNull::from(&header.express.0[sender]).cast()),
                cursor: Shared::new(NonNull::from(&header.sides[1 - sender].cursor).cast()),
            };
            let (us, them) = (role as usize, 1 - role as usize);
            (
                Ring::new(lane(us), lane(them), size),
                NonNull::from(&header.sides[us]),
                NonNull::from(&header.sides[them]),
            )
        };
        ring.set_span(narrow);
        memory.populate(0, page_size())?;
        memory.populate(page_size() + role as usize * size, ring.span())?;
        Ok(Box::new(Self {
            narrow: ring.span(),
            ring,
            theirs,
            owner: Owner::NOBODY,
            was_busy: false,
            is_blocked: false,
            is_active: false,
            life: Life::Up,
            growth: Growth::default(),
            owes_welcome: false,
            is_overdue: false,
            ours,
            role,
            views: Vec::new(),
            offered: Vec::new(),
            their_bell: None,
            socket,
            process: None,
            memory,
        }))
    }

    #[inline(always)]
    pub(super) fn our_side(&self) -> &Side {
        // SAFETY: it lies in `memory`.
        unsafe { self.ours.as_ref() }
    }

    #[inline(always)]
    pub(super) fn their_side(&self) -> &Side {
        // SAFETY: it lies in `memory`.
        unsafe { self.theirs.as_ref() }
    }

    /// Longer frames cost less for each byte, and shorter ones let copying in and out overlap sooner.
    pub(super) fn bulk_frame(&self) -> usize {
        max_frame(self.narrow).max((self.ring.span() / 16).min(MAX_FRAGMENT) + 56)
    }

    #[inline(always)]
    pub(super) fn send(&mut self, len: usize, post: Post, fill: impl FnOnce(*mut u8)) -> bool {
        if len > LONG_FRAME {
            self.growth.volume = self.growth.volume.saturating_add(len);
        }
        (post == Post::Quick || self.ring.find_room(len))
            && self.ring.send(
                len,
                #[inline(always)]
                |bytes| fill(bytes.as_ptr()),
            )
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, path: Path, sink: &mut impl Sink) -> Result<Flow, Corrupt> {
        self.was_busy = true;
        let owner = self.owner;
        let flow = self.ring.receive(
            BUDGET,
            #[inline(always)]
            |frames| {
                // SAFETY: the ring has checked that each frame lies within it.
                sink.frames(
                    owner,
                    path,
                    frames.map(|(bytes, len)| unsafe { Frame::from_raw(bytes.as_ptr(), len) }),
                )
            },
        );
        if self.their_side().attention.may_be_wanted(Reason::SPACE) {
            self.wake_peer(Reason::SPACE);
        }
        flow
    }

    /// Rings the peer's bell if it has asked for that. The socket always works, and the bell is quicker.
    #[cold]
    #[inline(never)]
    pub(super) fn wake_peer(&self, reason: Reason) {
        if self.their_side().attention.answer(reason)
            && self.their_bell.as_ref().is_none_or(|(bell, path)| bell.ring(*path))
        {
            // A full socket is readable already, and a broken one is noticed by the chores.
            _ = Packet::Wake.send(&self.socket);
        }
    }

    /// Makes sure that the peer has a segment of ours. Returns false if it cannot be sent now.
    pub(super) fn offer(&mut self, segment: &Segment) -> bool {
        let (file, name, writable) = (segment.file.as_fd(), segment.name, segment.is_writable());
        self.offered.contains(&name)
            || Packet::Segment { file, name, writable }
                .send(&self.socket)
                .inspect(|()| self.offered.push(name))
                .is_ok()
    }

    pub(super) fn add_view(&mut self, file: &MemoryFile, name: u64, writable: bool) -> io::Result<()> {
        let mapping = map_for_this_process(file, writable)?;
        mapping.set_dumped(0, mapping.size(), false)?;
        self.views.push(View { name, mapping: mapping.into(), writable });
        Ok(())
    }

    pub(super) fn mapping_at(&self, start: *mut u8) -> Option<&Arc<Mapping>> {
        let mut mappings = self.views.iter().map(|view| &view.mapping);
        mappings.find(|mapping| start.addr().wrapping_sub(mapping.start().addr().get()) < mapping.size())
    }

    pub(super) fn has_view(&self, window: Window) -> bool {
        self.views.iter().any(|view| view.name == window.name.get())
    }

    #[inline(always)]
    pub(super) fn view(&self, window: Window, len: usize, access: Access) -> Option<*mut u8> {
        let view = self.views.iter().find(|view| view.name == window.name.get())?;
        let start = usize::try_from(window.start.get()).ok()?;
        // Pairs with the fence in `shut`: a read that saw reused memory also sees `closed`.
        fence(Ordering::Acquire);
        let usable = start.checked_add(len)? <= view.mapping.size()
            && (view.writable || access == Access::READ)
            && live_word(&view.mapping).load(Ordering::Relaxed) != 0
            && self.their_side().closed.load(Ordering::Relaxed) == 0;
        usable.then(|| view.mapping.start().as_ptr().wrapping_add(start))
    }

    /// Unmaps the segments that the peer is done with.
    pub(super) fn drop_dead_views(&mut self) {
        self.views.retain(|view| live_word(&view.mapping).load(Ordering::Relaxed) != 0);
    }

    /// The offset and the size of the ring that a side sends in.
    fn ring_of(&self, side: usize) -> (usize, usize) {
        let size = (self.memory.size() - page_size()) / 2;
        (page_size() + side * size, size)
    }

    /// Backs the start of our ring with memory. Returns false if there is none.
    pub(super) fn populate(&self, span: usize) -> bool {
        let (start, size) = self.ring_of(self.role as usize);
        self.memory.populate(start, span.min(size)).is_ok()
    }

    /// Gives the pages beyond the span back. The ring must be within it.
    pub(super) fn discard_beyond_span(&self) {
        let ((start, size), span) = (self.ring_of(self.role as usize), self.ring.span());
        // SAFETY: the range is the unused end of our own ring, where zeros are as good as old frames.
        _ = unsafe { self.memory.discard(start + span, size - span) };
    }

    /// Stops paying for the peer's ring, which it is not using.
    pub(super) fn let_go_of_their_ring(&self) {
        let (start, size) = self.ring_of(1 - self.role as usize);
        // SAFETY: the mapping is shared.
        _ = unsafe { self.memory.let_go(start, size) };
    }

    /// Whether a later trim may have something to do.
    pub(super) fn needs_trimming(&self) -> bool {
        self.growth.holds_memory()
            || !self.views.is_empty()
            || !self.offered.is_empty()
            || self.owes_welcome
            || self.owner == Owner::NOBODY
    }

    /// Tells the peer that we are finished with the path, and that our memory is ours again.
    pub(super) fn shut(&self) {
        self.our_side().closed.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.socket.finish_sending();
    }

    pub(super) fn leave_poller(&self, poller: &Poller) {
        poller.remove(&self.socket);
        self.process.iter().for_each(|process| poller.remove(process));
    }
}
