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

// Taking a line from another core's cache is slow, and a sender's other stores fill its store buffer within
// a few frames, so both sides ask for lines before they need them. Too far ahead, and each takes the other's.
const WRITE_AHEAD: usize = 6 * LINE;
const READ_AHEAD: usize = 3 * LINE;
const BURST_LINES: usize = 8;
/// Longer frames are written by whole lines, which need not be fetched first.
const MEDIUM_FRAME: usize = 2112;

/// In place of a stamp that was read: it made no sense. It lacks `READY`, so it is no real one.
const NONSENSE: u32 = 8;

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
    /// The peer has read our last express frame.
    express_is_free: bool,
    sent: u32,
    /// Where `write` was at the last express frame.
    last_express: usize,
    reader: Reader,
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
            express_is_free: true,
            sent: 0,
            last_express: 0,
            reader: Reader { lane: inbound, at: 0, expected: READY, heard: 0, count: 0 },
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
        self.write_limit = self.write_limit.min(self.span & !7);
    }

    /// How much of the ring is used for sending.
    pub fn span(&self) -> usize {
        self.span
    }

    /// Whether a frame of `len` bytes fits, after a look at how far the peer has read if need be.
    #[inline(always)]
    pub fn find_room(&mut self, len: usize) -> bool {
        self.knows_of_room(len) || self.make_room(len)
    }

    #[inline(always)]
    fn knows_of_room(&self, len: usize) -> bool {
        len <= MAX_SIZE && place(self.write, len).1 < self.write_limit
    }

    /// Sends a frame of `len` bytes, which `fill` writes in place. Returns false if it knows of no room
    /// for it: [`Self::find_room`] may find some.
    #[inline(always)]
    pub fn send(&mut self, len: usize, fill: impl FnOnce(Shared)) -> bool {
        let Lane { ring, express, .. } = self.out;
        let (at, is_express) = (self.write, len <= EXPRESS_FRAME && self.express_is_free);
        let (stamp_at, bytes, place_in_ring) = if is_express {
            (self.marks, self.express_is_free) = (self.marks ^ TURN, false);
            if core::mem::replace(&mut self.last_express, at) != at {
                // What followed the last express frame may well follow this one.
                (0..BURST_LINES).for_each(|line| ring.prefetch_to_write(at + line * LINE));
            }
            // SAFETY: the express slot is a stamp and `EXPRESS_FRAME` bytes.
            (express, unsafe { express.at(STAMP) }, (at as u32) << OFFSET_SHIFT)
        } else if self.knows_of_room(len) {
            let (start, next) = place(at, len);
            self.write = next;
            if len <= EXPRESS_FRAME {
                ring.prefetch_to_write(next + WRITE_AHEAD);
            }
            // SAFETY: `at <= start <= next < write_limit <= size`, and stamps and limits are multiples of 8.
            unsafe {
                ring.at(next).word().store(0, Relaxed);
                (ring.at(at), ring.at(start), 0)
            }
        } else {
            return false;
        };
        let stamp = place_in_ring | (len as u32) << LEN_SHIFT | self.marks;
        self.sent = self.sent.wrapping_add(1);
        fill(bytes);
        // SAFETY: both places start with a stamp.
        unsafe { stamp_at.word() }.store(stamp, Edge::FrameReady.release());
        if (EXPRESS_FRAME + 1..=MEDIUM_FRAME).contains(&len) {
            (at..self.write)
                .step_by(LINE)
                .for_each(|line| ring.prefetch_to_write(line + (self.write - at) + 2 * LINE));
        }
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
        if self.knows_of_room(len) {
            return true;
        }
        let limit_after_wrap = self.peer_read.min(self.span) & !7;
        if lapping || len > MAX_SIZE || place(0, len).1 >= limit_after_wrap {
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

    /// Whether nothing beyond the span is unread, or will be written before the span grows again.
    pub fn is_within_span(&self) -> bool {
        let peer_read = self.load_peer_cursor();
        peer_read == self.write || peer_read < self.write && self.write < self.span
    }

    /// How many frames this end has read. The count wraps.
    pub fn frames_read(&self) -> u32 {
        self.reader.count
    }

    /// How many of the frames sent the peer has yet to read.
    pub fn unread(&self) -> u32 {
        // SAFETY: the count is the cursor's second word.
        self.sent.wrapping_sub(unsafe { self.out.cursor.at(4).word() }.load(Edge::SpaceFree.acquire()))
    }

    /// Whether [`Self::receive`] would find something.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.reader.load_stamp() & (READY | TURN) == self.reader.expected
            || self.reader.express_stamp().is_some()
    }

    /// Lends `read` up to `budget` frames, in order and in place. Each is the sender's again once the next
    /// is asked for.
    ///
    /// # Errors
    /// [`Corrupt`] if the peer wrote nonsense. The frames before it were delivered.
    #[inline(always)]
    pub fn receive<T>(&mut self, budget: u32, read: impl FnOnce(&mut Frames) -> T) -> Result<T, Corrupt> {
        // A copy, which the compiler can keep in registers while payloads are written.
        let mut frames =
            Frames { reader: self.reader, size: self.size, left: budget, repeated: 0, step: MAX_SIZE };
        let result = read(&mut frames);
        let Reader { at, expected, heard, lane, .. } = frames.reader;
        self.reader = Reader {
            at,
            expected,
            heard,
            count: self.reader.count.wrapping_add(budget - frames.left),
            ..self.reader
        };
        self.marks = self.marks & !SEEN | (expected & TURN) << 1;
        self.express_is_free = (heard >> 1 ^ self.marks) & TURN == 0;
        // SAFETY: the cursor is two words of the lane.
        unsafe { lane.cursor.at(4).word() }.store(self.reader.count, Edge::SpaceFree.release());
        frames.reader.publish();
        if heard == NONSENSE { Err(Corrupt) } else { Ok(result) }
    }
}

/// The receiving half of an end.
#[derive(Clone, Copy, Debug)]
struct Reader {
    lane: Lane,
    /// Where the next stamp is in the ring: a multiple of 8 below its size.
    at: usize,
    /// `READY`, and the `TURN` of the last express frame read.
    expected: u32,
    /// The last stamp read, for its `SEEN`.
    heard: u32,
    /// The frames read.
    count: u32,
}

impl Reader {
    /// The word where the ring's next stamp goes.
    #[inline(always)]
    fn load_stamp(&self) -> u32 {
        // SAFETY: `at` is a stamp's place inside the ring.
        unsafe { self.lane.ring.at(self.at).word() }.load(Edge::FrameReady.acquire())
    }

    /// The next frame's stamp, if it is in the express slot.
    #[inline(always)]
    fn express_stamp(&self) -> Option<u32> {
        // SAFETY: the express slot starts with a stamp.
        let stamp = unsafe { self.lane.express.word() }.load(Edge::FrameReady.acquire());
        let wanted = (self.at as u32) << OFFSET_SHIFT | self.expected ^ TURN;
        (stamp & !(SEEN | EXPRESS_LEN) == wanted).then_some(stamp)
    }

    /// Gives the space before `at` back.
    #[inline(always)]
    fn publish(&self) {
        // SAFETY: the cursor is a word of the lane.
        unsafe { self.lane.cursor.word() }.store(self.at as u32, Edge::SpaceFree.release());
    }
}

/// The frames that have arrived: where each starts, and its length.
#[derive(Debug)]
pub struct Frames {
    reader: Reader,
    size: usize,
    left: u32,
    /// The stamp and the size of the last frame, if that was a short one in the ring. Else the step is too
    /// long.
    repeated: u32,
    step: usize,
}

impl Iterator for Frames {
    type Item = (Shared, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<(Shared, usize)> {
        let (reader, left) = (&mut self.reader, self.left.checked_sub(1)?);
        loop {
            let stamp = reader.load_stamp();
            // Streams repeat their stamps. Going by the last step, which a branch can predict, lets the
            // processor read on while this stamp is still on its way from the other core.
            if stamp != self.repeated || reader.at + self.step >= self.size {
                core::hint::cold_path();
                if stamp & (READY | TURN) != reader.expected {
                    break;
                }
                let len = (stamp >> LEN_SHIFT) as usize;
                let (start, next) = place(reader.at, len);
                if next >= self.size {
                    if len != WRAP || core::mem::take(&mut reader.at) == 0 {
                        reader.heard = NONSENSE;
                        return None;
                    }
                    continue;
                }
                reader.heard = stamp;
                if len > EXPRESS_FRAME {
                    // The sender may be waiting for the room that long frames took.
                    reader.publish();
                    if next - reader.at == 2 * LINE {
                        // Too short for the processor to read ahead: ask for the rest, and the next stamp.
                        (1..=2).for_each(|line| reader.lane.ring.prefetch(reader.at + line * LINE));
                    }
                    (reader.at, self.left, self.step) = (next, left, MAX_SIZE);
                    // SAFETY: `start + len <= next < size`.
                    return Some((unsafe { reader.lane.ring.at(start) }, len));
                }
                (self.repeated, self.step) = (stamp, next - reader.at);
            }
            let at = reader.at;
            reader.lane.ring.prefetch(at + READ_AHEAD);
            (reader.at, self.left) = (at + self.step, left);
            // SAFETY: the step is that of a frame with this stamp, and ends inside the ring.
            return Some((unsafe { reader.lane.ring.at(at + STAMP) }, (self.repeated >> LEN_SHIFT) as usize));
        }
        let stamp = reader.express_stamp()?;
        (reader.expected, reader.heard, self.left, self.step) =
            (reader.expected ^ TURN, stamp, left, MAX_SIZE);
        let len = ((stamp & EXPRESS_LEN) >> LEN_SHIFT) as usize;
        // SAFETY: the slot is a stamp and `EXPRESS_FRAME` bytes.
        Some((unsafe { reader.lane.express.at(STAMP) }, len.min(EXPRESS_FRAME)))
    }
}
