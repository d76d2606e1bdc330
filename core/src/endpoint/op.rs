//! Operations in progress, and how they move between lists until they complete.
//!
//! An operation is three records with one index. [`Op`] is one cache line, and all that a short receive
//! touches. [`Extra`] holds what few operations have, and [`Work`] the state of those that send frames.

use zerocopy::FromZeros;

use super::{Engine, Request, Slot};
use crate::buffer::{Walker, Way};
use crate::copy::copy_in;
use crate::link::{Frame, Window};
use crate::matching::Receive;
use crate::sequence::Seq;
use crate::table::{Id, Linked, Links};
use crate::{Atomic, Buffer, Error, Match, Outcome, Peer};

/// Where an operation is. The first seven after `Free` are the lists of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub(super) enum Phase {
    Free = 0,
    /// In line for a number and for credit.
    Queued,
    /// Owes the control frame that its [`Reply`] names.
    Replying,
    /// Sends the fragments of a cleared message.
    Streaming,
    /// Copies between mapped buffers.
    Copying,
    /// Waits until the peer has taken the frames before its `mark`.
    Acking,
    /// Waits for its connection to be made, or to end.
    Watching,
    /// It is over, but its last frame is still in a buffered path's batch.
    Leaving,
    /// Waits for frames addressed to it, or a multi-receive buffer for its parts.
    Waiting,
    /// Waits for a message to match.
    Posted,
    /// Its buffer is a device's.
    Device,
    /// It has failed, but the peer may still be writing to its buffer.
    Lent,
    Done,
}

impl Phase {
    pub(super) const LISTS: usize = 7;

    pub(super) fn list(self) -> Option<usize> {
        (self as usize).checked_sub(1).filter(|&list| list < Self::LISTS)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
pub(super) struct Flags(u8);

bitflags::bitflags! {
    impl Flags: u8 {
        /// The buffer is reached through [`Extra::walker`].
        const INDIRECT = 1;
        /// A multi-receive buffer. `length` is how much of it is used.
        const MULTI = 2;
        /// One message in the multi-receive buffer [`Extra::parent`].
        const PART = 4;
        /// Its completion is queued.
        const NOTIFY = 8;
        /// [`Extra::data`] is part of its status.
        const DATA = 16;
        /// It has [`Work`], and its connection counts it as busy.
        const WORKING = 32;
        /// Nobody holds its request, so it is freed when it completes.
        const DETACHED = 64;
        /// A receive that has confirmed its message, and has it even if that frame never leaves.
        const CONFIRMED = 128;
    }
}

#[derive(FromZeros)]
#[repr(C)]
pub(super) struct Op {
    /// What a receive accepts, and then what it got. Other operations keep their peer and tag or key here.
    pub(super) pattern: Match,
    pub(super) start: *mut u8,
    pub(super) capacity: usize,
    /// The true length of the message.
    pub(super) length: u64,
    links: Links<Op>,
    pub(super) generation: u32,
    pub(super) phase: Phase,
    pub(super) flags: Flags,
    pub(super) outcome: Outcome,
}

#[cfg(target_pointer_width = "64")]
static_assertions::assert_eq_size!(Op, [u8; 64]);

impl Linked for Op {
    #[inline(always)]
    fn links(&mut self) -> &mut Links<Self> {
        &mut self.links
    }
}

impl Receive for Op {
    #[inline(always)]
    fn pattern(&self) -> &Match {
        &self.pattern
    }
}

#[derive(FromZeros)]
pub(super) struct Extra {
    pub(super) context: u64,
    /// Immediate data, or what an atomic fetched.
    pub(super) data: u64,
    pub(super) walker: Walker,
    /// A multi-receive buffer is released when less than this is left.
    pub(super) min_free: usize,
    pub(super) unfinished_parts: u32,
    pub(super) parent: Id<Op>,
}

#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub(super) enum Kind {
    Send = 0,
    Receive,
    Put,
    Get,
    Attach,
    /// An atomic whose old value nobody wants.
    Update,
    /// An update that follows a put.
    Signal,
    Fetch,
    Flush,
}

impl Kind {
    pub(super) fn is_remote_access(self) -> bool {
        !matches!(self, Self::Send | Self::Receive | Self::Flush)
    }
}

/// What an operation in [`Phase::Replying`] has to do.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub(super) enum Reply {
    /// Choose how an announced message is to come.
    Fetch = 0,
    /// Tell the sender that it is finished.
    Confirm,
    /// Tell the receiver how much was copied for it.
    Copied,
    /// Take the message back.
    Recall,
    /// Close its window, and complete.
    Withdraw,
}

#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
pub(super) struct Marks(u32);

bitflags::bitflags! {
    impl Marks: u32 {
        /// A send completes when the peer's endpoint has the message.
        const UNTIL_DELIVERED = 1;
        /// A send completes when a receive has matched it.
        const UNTIL_MATCHED = 1 << 1;
        /// The link has been asked for its shortcut.
        const TRIED_SHORTCUT = 1 << 2;
        /// Its first frame has gone.
        const SENT = 1 << 3;
        /// A send that the receiver will answer by its token.
        const ANSWERED = 1 << 4;
        /// A send that was announced, and is not yet cleared.
        const ANNOUNCED = 1 << 5;
        /// A send that is known to have matched.
        const CLEARED = 1 << 6;
        /// A send that its owner wants back.
        const RECALLED = 1 << 7;
        /// A send whose window must be withdrawn.
        const EXPOSED = 1 << 8;
        /// Its outcome is decided, whatever happens to the connection.
        const SETTLED = 1 << 9;
        /// A receive that owes the sender a confirmation.
        const CONFIRM = 1 << 10;
        /// It takes data frames.
        const EXPECTS_DATA = 1 << 11;
        /// A receive that takes chunks with its ticket.
        const TICKETED = 1 << 12;
        /// A receive whose sender may be copying into its buffer.
        const HELPED = 1 << 13;
        /// A remote access that waits for those before it.
        const FENCED = 1 << 14;
        /// A remote access that a fence must wait for.
        const IN_FLIGHT = 1 << 15;
        /// A put whose buffer the device does not need.
        const COPIED = 1 << 16;
    }
}

#[derive(FromZeros)]
pub(super) struct Work {
    pub(super) kind: Kind,
    pub(super) reply: Reply,
    pub(super) marks: Marks,
    pub(super) ticket: u8,
    pub(super) mark: Seq,
    /// The batch that its last frame joined, on a buffered connection.
    pub(super) batch: u32,
    /// The peer's operation.
    pub(super) token: u64,
    /// The bytes to move, and how many have been.
    pub(super) total: u64,
    pub(super) moved: u64,
    /// The peer's memory, or a send's own until it is cleared.
    pub(super) window: Window,
    /// Where in its region a remote access goes.
    pub(super) offset: u64,
    pub(super) atomic: Atomic,
}

impl Work {
    pub(super) fn new(kind: Kind, total: u64) -> Self {
        Self { kind, total, ..Self::new_zeroed() }
    }
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn new_op(&mut self, pattern: Match, buffer: Buffer, phase: Phase) -> Result<Id<Op>, Error> {
        let id = self.ops.allocate().ok_or(Error::TooManyRequests)?;
        let flags = if buffer.is_contiguous() { Flags::empty() } else { Flags::INDIRECT };
        let op = &mut self.ops[id];
        (op.pattern, op.start, op.capacity) = (pattern, buffer.start, buffer.len);
        (op.phase, op.flags, op.outcome) = (phase, flags, Outcome::OK);
        if !buffer.is_contiguous() {
            self.extras[id].walker = Walker::new(buffer.shape);
        }
        Ok(id)
    }

    /// A new operation towards a peer, in no list yet.
    #[inline(always)]
    pub(super) fn new_peer_op(&mut self, source: u32, tag: u64, buffer: Buffer) -> Result<Id<Op>, Error> {
        let id = self.new_op(Match { source, ..Match::tag(tag) }, buffer, Phase::Waiting)?;
        self.ops[id].length = buffer.len as u64;
        Ok(id)
    }

    #[inline(always)]
    pub(super) fn free_op(&mut self, id: Id<Op>) {
        let op = &mut self.ops[id];
        (op.phase, op.generation) = (Phase::Free, op.generation.wrapping_add(1));
        self.ops.free(id);
    }

    #[inline(always)]
    pub(super) fn request(&self, id: Id<Op>) -> Request {
        Request::new(id.index(), self.ops[id].generation)
    }

    /// The operation that a request or token names, if it is still the same one.
    #[inline(always)]
    pub(super) fn op(&self, request: Request) -> Option<Id<Op>> {
        let id = self.ops.check(request.index())?;
        if self.ops[id].generation != request.generation() || self.ops[id].phase == Phase::Free {
            core::hint::cold_path();
            return None;
        }
        Some(id)
    }

    /// The working operation of this connection that a peer's token names.
    pub(super) fn op_for_token(&self, slot: Slot, token: u64) -> Option<Id<Op>> {
        let id = self.op(Request::from_bits(token))?;
        (self.ops[id].flags.contains(Flags::WORKING) && self.slot_of(id) == slot).then_some(id)
    }

    /// The slot in a source, which is the sentinel for any source.
    #[inline(always)]
    pub(super) fn slot_in(&self, source: u32) -> Slot {
        self.pairs.check(source & Peer::MAX).unwrap_or_default()
    }

    pub(super) fn slot_of(&self, id: Id<Op>) -> Slot {
        self.slot_in(self.ops[id].pattern.source)
    }

    pub(super) fn set_data(&mut self, id: Id<Op>, data: u64) {
        self.extras[id].data = data;
        self.ops[id].flags |= Flags::DATA;
    }

    /// Makes an operation one that its connection works on.
    pub(super) fn start_work(&mut self, id: Id<Op>, work: Work, phase: Phase) {
        let slot = self.slot_of(id);
        let pair = &mut self.pairs[slot];
        pair.busy += 1;
        pair.remote.accesses += u32::from(work.kind.is_remote_access());
        self.ops[id].flags |= Flags::WORKING;
        self.ops[id].phase = Phase::Waiting;
        self.work[id] = work;
        self.move_to(id, phase);
    }

    pub(super) fn move_to(&mut self, id: Id<Op>, phase: Phase) {
        let slot = self.slot_of(id);
        if let Some(list) = core::mem::replace(&mut self.ops[id].phase, phase).list() {
            self.pairs[slot].lists[list].remove(&mut self.ops, id);
        }
        if let Some(list) = phase.list() {
            self.pairs[slot].lists[list].push(&mut self.ops, id);
            self.schedule(slot);
        }
        self.pairs[slot].update_open();
    }

    pub(super) fn reply(&mut self, id: Id<Op>, reply: Reply) {
        self.work[id].reply = reply;
        self.move_to(id, Phase::Replying);
    }

    /// Completes a working operation, after its window has been withdrawn if it has one.
    pub(super) fn finish(&mut self, id: Id<Op>, outcome: Outcome) {
        if !self.work[id].marks.contains(Marks::EXPOSED) {
            return self.complete(id, outcome);
        }
        self.ops[id].outcome = outcome;
        self.work[id].marks |= Marks::SETTLED;
        self.reply(id, Reply::Withdraw);
    }

    /// Completes an operation that is not posted. Success leaves an earlier truncation standing.
    pub(super) fn complete(&mut self, id: Id<Op>, outcome: Outcome) {
        let Op { flags, phase, .. } = self.ops[id];
        if outcome != Outcome::OK {
            self.ops[id].outcome = outcome;
        }
        if flags.contains(Flags::WORKING) {
            self.stop_work(id);
            if self.is_in_open_batch(id) {
                return self.move_to(id, Phase::Leaving);
            }
        } else if phase.list().is_some() {
            self.move_to(id, Phase::Done);
        }
        self.ops[id].phase = Phase::Done;
        if flags.contains(Flags::DETACHED) {
            self.free_op(id);
        } else if flags.contains(Flags::NOTIFY) {
            self.completions.push(&mut self.ops, id);
        }
        if flags.contains(Flags::PART) {
            let parent = self.extras[id].parent;
            self.extras[parent].unfinished_parts -= 1;
            self.release_if_unused(parent);
        }
    }

    fn stop_work(&mut self, id: Id<Op>) {
        self.move_to(id, Phase::Done);
        self.ops[id].flags.remove(Flags::WORKING);
        let slot = self.slot_of(id);
        let (pair, work) = (&mut self.pairs[slot], &self.work[id]);
        pair.busy -= 1;
        pair.remote.accesses -= u32::from(work.kind.is_remote_access());
        pair.remote.in_flight -= u32::from(work.marks.contains(Marks::IN_FLIGHT));
        pair.remote.fences -= u32::from(work.marks.contains(Marks::FENCED));
        if pair.busy == 0 && pair.open == 0 {
            self.schedule(slot);
        }
    }

    /// Moves the `len` bytes at `offset` of an operation's buffer into or out of `fragment`.
    ///
    /// # Safety
    /// The operation is not complete, the range is within its capacity, and `fragment` has `len` bytes.
    #[inline(always)]
    pub(super) unsafe fn move_bytes(
        &mut self,
        id: Id<Op>,
        way: Way,
        offset: usize,
        fragment: *mut u8,
        len: usize,
    ) {
        let Op { start, flags, .. } = self.ops[id];
        if !flags.contains(Flags::INDIRECT) {
            // SAFETY: the buffer is lent until the operation completes, and the caller checked the range.
            unsafe { way.copy(start.wrapping_add(offset), fragment, len) };
        } else {
            // SAFETY: as above.
            unsafe { self.extras[id].walker.walk(way, start, offset, fragment, len) };
        }
    }

    /// Writes the bytes at `offset` of a message into an unfinished receive or get, as far as they fit.
    #[inline(always)]
    pub(super) fn unpack(&mut self, id: Id<Op>, offset: u64, bytes: Frame<'_>) {
        let Op { start, capacity, length, flags, .. } = self.ops[id];
        let (offset, len) =
            (offset as usize, bytes.len().min((capacity as u64).saturating_sub(offset) as usize));
        // SAFETY: the length is cut to the capacity and the frame, and unpacking only reads the frame.
        unsafe {
            if flags.contains(Flags::INDIRECT) {
                self.move_bytes(id, Way::Unpack, offset, bytes.start().cast_mut(), len);
            } else {
                copy_in(bytes.start(), start.wrapping_add(offset), len, length);
            }
        }
    }
}
