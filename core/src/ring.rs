//! Frames in both directions between two parties that share memory.
//!
//! Each direction has a ring, half of one shared *express* line, and a cursor. The sender alone writes
//! the first two and the receiver the third. Neither side ever waits for the other.
//!
//! - **Ring.** A frame is a stamp word and its bytes. The sender zeroes the next stamp before it writes
//!   this one, so old payload is never mistaken for a stamp and the receiver polls only the line that the
//!   frame arrives in. The sender reads the cursor only when the space that it knew of runs out.
//! - **Express.** A request and its reply are fastest on one cache line, which changes hands once per
//!   message. A short frame goes there if the previous one is known to be read. It records the ring offset
//!   at which it belongs and flips the sender's `TURN`; each stamp carries `TURN`, so neither kind of frame
//!   can overtake the other. Each stamp also carries `SEEN`, the last `TURN` that its writer read.
//!
//! All that the peer wrote is checked against sizes kept in private memory.

#![allow(unsafe_code)]

use crate::link::Flow;
use crate::sync::{Edge, Relaxed, Shared};

const STAMP: usize = 4;
const LINE: usize = 64;

/// The bytes that one direction has in the express line.
pub const EXPRESS_SIZE: usize = LINE / 2;
const EXPRESS_FRAME: usize = EXPRESS_SIZE - STAMP;

/// The largest ring.
pub const MAX_SIZE: usize = 1 << 23;

// A stamp's low bits. Above them a ring stamp has the length, and an express stamp the length and offset.
const READY: u32 = 1;
const TURN: u32 = 2;
const SEEN: u32 = 4;
const LEN_SHIFT: u32 = 3;
const EXPRESS_LEN: u32 = 31 << LEN_SHIFT;
const OFFSET_SHIFT: u32 = 8;
/// In place of a length: the next frame is at the start of the ring.
const WRAP: usize = (u32::MAX >> LEN_SHIFT) as usize;

/// After a frame this long the cursor is published at once, since the sender may be waiting for room.
const LONG_FRAME: usize = 1024;

/// Where one direction lives. All of it starts as zeros.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    /// The ring, aligned to 64 bytes.
    pub ring: Shared,
    /// [`EXPRESS_SIZE`] bytes, best in one cache line with those of the other direction.
    pub express: Shared,
    /// Two words, the offset and the count of frames read, best in a cache line of its own.
    pub cursor: Shared,
}

/// The peer wrote a stamp that points outside the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// One party's end: it sends on one [`Lane`] and receives on the other.
#[derive(Debug)]
pub struct Ring {
    out: Lane,
    /// Where the next stamp goes.
    write: usize,
    /// The space up to here is known to be free.
    write_limit: usize,
    /// The low bits of our stamps.
    marks: u32,
    /// The last stamp read, for its `SEEN`.
    heard: u32,
    sent: u32,
    received: u32,
    inbound: Lane,
    read: usize,
    /// `READY`, and the `TURN` of the last express frame read.
    expected: u32,
    size: usize,
    span: usize,
    /// The peer's cursor when last read.
    peer_read: usize,
}

/// For a frame stamped at `at`: where its bytes start, and where the next stamp goes.
///
/// Short frames are packed. Others end with a cache line, which aligns payloads of round sizes.
#[inline(always)]
fn place(at: usize, len: usize) -> (usize, usize) {
    if len <= EXPRESS_FRAME {
        (at + STAMP, (at + STAMP + len + 7) & !7)
    } else {
        let end = (at + STAMP + len + LINE - 1) & !(LINE - 1);
        (end - len, end)
    }
}

impl Ring {
    /// An end over rings of `size` bytes each.
    ///
    /// # Safety
    /// Both lanes are as [`Lane`] describes and outlive the value. `size` is a multiple of 8, at most
    /// [`MAX_SIZE`], and the same at both ends. Nothing else in this process uses this end.
    pub unsafe fn new(out: Lane, inbound: Lane, size: usize) -> Self {
        Self {
            out,
            write: 0,
            write_limit: 0,
            marks: READY,
            heard: 0,
            sent: 0,
            received: 0,
            inbound,
            read: 0,
            expected: READY,
            size,
            span: size,
            peer_read: 0,
        }
    }

    /// Sends in only the first `span` bytes of the ring from now on, leaving the rest untouched.
    ///
    /// A frame of up to a third of the span always finds room once the peer has caught up.
    pub fn set_span(&mut self, span: usize) {
        self.span = span.min(self.size);
        self.write_limit = 0;
    }

    /// How much of the ring is used for sending.
    pub fn span(&self) -> usize {
        self.span
    }

    /// Sends a frame of `len` bytes, which `fill` writes in place. Returns false if there is no room.
    #[inline(always)]
    pub fn send(&mut self, len: usize, fill: impl FnOnce(Shared)) -> bool {
        let express_is_free = (self.heard >> 1 ^ self.marks) & TURN == 0;
        if len <= EXPRESS_FRAME && express_is_free {
            self.marks ^= TURN;
            self.sent = self.sent.wrapping_add(1);
            let stamp = (self.write as u32) << OFFSET_SHIFT | (len as u32) << LEN_SHIFT | self.marks;
            // SAFETY: the express slot is a stamp and `EXPRESS_FRAME` bytes.
            let (word, bytes) = unsafe { (self.out.express.word(), self.out.express.at(STAMP)) };
            fill(bytes);
            word.store(stamp, Edge::FrameReady.release());
            return true;
        }
        if len > MAX_SIZE || place(self.write, len).1 >= self.write_limit && !self.make_room(len) {
            return false;
        }
        let (Lane { ring, .. }, at, marks) = (self.out, self.write, self.marks);
        let (start, next) = place(at, len);
        (self.write, self.sent) = (next, self.sent.wrapping_add(1));
        // SAFETY: `at <= start <= next < write_limit <= size`, and stamps and limits are multiples of 8.
        let (word, bytes, following) = unsafe { (ring.at(at).word(), ring.at(start), ring.at(next).word()) };
        following.store(0, Relaxed);
        fill(bytes);
        word.store((len as u32) << LEN_SHIFT | marks, Edge::FrameReady.release());
        true
    }

    fn load_peer_cursor(&self) -> usize {
        // SAFETY: the cursor is a word of the lane.
        let cursor = unsafe { self.out.cursor.word() }.load(Edge::SpaceFree.acquire());
        (cursor as usize & !7).min(self.size)
    }

    /// Looks how far the peer has read, and wraps if that gives room. The writer never quite catches up
    /// with the reader, so equal offsets mean an empty ring.
    #[cold]
    fn make_room(&mut self, len: usize) -> bool {
        self.peer_read = self.load_peer_cursor();
        let lapping = self.peer_read > self.write;
        self.write_limit = if lapping { self.peer_read.min(self.span) } else { self.span } & !7;
        if place(self.write, len).1 < self.write_limit {
            return true;
        }
        let limit_after_wrap = self.peer_read.min(self.span) & !7;
        if lapping || place(0, len).1 >= limit_after_wrap {
            return false;
        }
        // SAFETY: `write` is a stamp's place inside the ring, as is 0.
        let (start, word) = unsafe { (self.out.ring.word(), self.out.ring.at(self.write).word()) };
        start.store(0, Relaxed);
        word.store((WRAP as u32) << LEN_SHIFT | self.marks, Edge::FrameReady.release());
        (self.write, self.write_limit) = (0, limit_after_wrap);
        true
    }

    /// Whether the peer has read on since a send last looked.
    pub fn peer_has_advanced(&self) -> bool {
        self.load_peer_cursor() != self.peer_read
    }

    /// How many of the frames sent the peer has yet to read.
    pub fn unread(&self) -> u32 {
        // SAFETY: the count is the cursor's second word.
        self.sent.wrapping_sub(unsafe { self.out.cursor.at(4).word() }.load(Edge::SpaceFree.acquire()))
    }

    /// The next frame's stamp, if it is in the ring.
    #[inline(always)]
    fn ring_stamp(&self) -> Option<u32> {
        // SAFETY: `read` is a multiple of 8 below `size`.
        let stamp = unsafe { self.inbound.ring.at(self.read).word() }.load(Edge::FrameReady.acquire());
        (stamp & (READY | TURN) == self.expected).then_some(stamp)
    }

    /// The next frame's stamp, if it is in the express slot.
    #[inline(always)]
    fn express_stamp(&self) -> Option<u32> {
        // SAFETY: the express slot starts with a stamp.
        let stamp = unsafe { self.inbound.express.word() }.load(Edge::FrameReady.acquire());
        let wanted = (self.read as u32) << OFFSET_SHIFT | self.expected ^ TURN;
        (stamp & !(SEEN | EXPRESS_LEN) == wanted).then_some(stamp)
    }

    /// Whether [`Self::receive`] would find something.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.ring_stamp().is_some() || self.express_stamp().is_some()
    }

    /// Shows frames to `deliver` in order and in place, until it pauses or has seen `budget` of them.
    ///
    /// # Errors
    /// [`Corrupt`] if the peer wrote nonsense. The frames before it were delivered.
    #[inline(always)]
    pub fn receive(
        &mut self,
        budget: u32,
        mut deliver: impl FnMut(Shared, usize) -> Flow,
    ) -> Result<Flow, Corrupt> {
        let mut flow = Flow::Continue;
        for _ in 0..budget {
            let (bytes, len) = if let Some(stamp) = self.ring_stamp() {
                self.heard = stamp;
                let len = (stamp >> LEN_SHIFT) as usize;
                let (start, next) = place(self.read, len);
                if next >= self.size {
                    self.read = if len == WRAP { 0 } else { return Err(Corrupt) };
                    continue;
                }
                self.read = next;
                // SAFETY: `start + len <= next < size`.
                (unsafe { self.inbound.ring.at(start) }, len)
            } else if let Some(stamp) = self.express_stamp() {
                self.heard = stamp;
                self.expected ^= TURN;
                self.marks ^= SEEN;
                let len = ((stamp & EXPRESS_LEN) >> LEN_SHIFT) as usize;
                // SAFETY: the slot is a stamp and `EXPRESS_FRAME` bytes.
                (unsafe { self.inbound.express.at(STAMP) }, len.min(EXPRESS_FRAME))
            } else {
                break;
            };
            self.received = self.received.wrapping_add(1);
            flow = deliver(bytes, len);
            if flow == Flow::Pause {
                break;
            }
            if len >= LONG_FRAME {
                self.publish_cursor();
            }
        }
        self.publish_cursor();
        Ok(flow)
    }

    #[inline(always)]
    fn publish_cursor(&self) {
        // SAFETY: the cursor is two words of the lane.
        let (offset, count) = unsafe { (self.inbound.cursor.word(), self.inbound.cursor.at(4).word()) };
        offset.store(self.read as u32, Edge::SpaceFree.release());
        count.store(self.received, Edge::SpaceFree.release());
    }
}
