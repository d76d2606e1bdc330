//! Sending a message: at once if it is short, else through its connection's queue.

use zerocopy::FromZeros;

use super::op::{Flags, Kind, Marks, Op, Phase, Work};
use super::service::Step;
use super::{Endpoint, Engine, Slot, Started};
use crate::blocks::{INLINE, blocks_for};
use crate::copy::copy;
use crate::link::{Exposure, Link, Path, Post, Shortcut, Window};
use crate::matching::UNTAGGED;
use crate::table::Id;
use crate::wire::{Control, Envelope, More, Shape};
use crate::{Access, Buffer, Counter, Error, Outcome, Peer};

/// The longest header of a message that goes at once: head, tag and data.
pub(super) const QUICK_HEADER: usize = 20;

/// When a send is complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Until {
    /// The buffer is free, and the message will arrive with no further call by the sender.
    #[default]
    Sent,
    /// The peer's endpoint has all of it. One that closes before a receive matches still drops it.
    Delivered,
    /// A receive has matched it: a synchronous send.
    Matched,
}

/// All about a message but its bytes and its peer.
///
/// ```
/// # use doorbell_core::{Label, Until};
/// Label::tag(7);
/// Label::untagged().with_data(42).until(Until::Matched);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    tag: u64,
    untagged: bool,
    data: Option<u64>,
    until: Until,
}

impl Label {
    /// A message for receives that accept this tag.
    #[inline(always)]
    pub const fn tag(tag: u64) -> Self {
        Self { tag, untagged: false, data: None, until: Until::Sent }
    }

    /// A message for untagged receives.
    #[inline(always)]
    pub const fn untagged() -> Self {
        Self { untagged: true, ..Self::tag(0) }
    }

    /// Adds 64 bits that reach the receiver in its status.
    #[inline(always)]
    #[must_use]
    pub const fn with_data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Chooses when the send is complete.
    #[inline(always)]
    #[must_use]
    pub const fn until(self, until: Until) -> Self {
        Self { until, ..self }
    }
}

impl From<u64> for Label {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

impl<L: Link> Endpoint<'_, L> {
    /// Sends a message, connecting first if need be. Messages to one peer match in the order sent.
    ///
    /// # Safety
    /// The buffer stays readable and unchanged until the send is done or its request has completed.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`], [`Error::TooManyRequests`], or why the connection has ended.
    #[inline(always)]
    pub unsafe fn send(&mut self, to: Peer, label: Label, buffer: Buffer) -> Result<Started, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.start_send::<false>(to, label, buffer) }
    }

    /// As [`Self::send`], for a caller that will not wait for it at once. While the link is busy, a short
    /// message then stays a request until the next progress call, and travels with those that follow it.
    ///
    /// # Safety
    /// As for [`Self::send`].
    ///
    /// # Errors
    /// As for [`Self::send`].
    #[inline(always)]
    pub unsafe fn post_send(&mut self, to: Peer, label: Label, buffer: Buffer) -> Result<Started, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.start_send::<true>(to, label, buffer) }
    }

    #[inline(always)]
    unsafe fn start_send<const MAY_WAIT: bool>(
        &mut self,
        to: Peer,
        label: Label,
        buffer: Buffer,
    ) -> Result<Started, Error> {
        // SAFETY: the caller's promise.
        if unsafe { self.try_send_short(to, label, buffer) } {
            return Ok(Started::Done(()));
        }
        // SAFETY: as above.
        if MAY_WAIT && let Some(request) = unsafe { self.try_hold_short(to, label, buffer) } {
            return Ok(Started::Pending(request));
        }
        // SAFETY: as above. The copies let the originals stay in registers.
        unsafe { self.send_any(to, &Label { ..label }, &Buffer { ..buffer }, MAY_WAIT) }
    }

    /// The part of [`Self::send`] that is worth inlining: a few bytes that can go right now, with no call.
    /// If it returns false, nothing has happened.
    ///
    /// # Safety
    /// The buffer is readable.
    #[inline(always)]
    pub unsafe fn try_send_short(&mut self, to: Peer, label: Label, buffer: Buffer) -> bool {
        // SAFETY: the caller's promise.
        buffer.len <= INLINE && unsafe { self.try_send_whole(to, label, buffer, Post::Quick) }
    }

    /// As [`Self::try_send_short`], where that takes a call, as a device's doorbell does.
    ///
    /// # Safety
    /// The buffer is readable.
    #[inline(always)]
    pub unsafe fn try_send_now(&mut self, to: Peer, label: Label, buffer: Buffer) -> bool {
        // SAFETY: the caller's promise.
        buffer.len <= INLINE && unsafe { self.try_send_whole(to, label, buffer, Post::Now) }
    }

    #[inline(always)]
    pub(super) unsafe fn try_send_whole(
        &mut self,
        to: Peer,
        label: Label,
        buffer: Buffer,
        post: Post,
    ) -> bool {
        let (engine, Buffer { start, len, .. }) = (&mut self.engine, buffer);
        let Some(slot) = engine.pairs.check(to.index()) else { return false };
        let (pair, counters, blocks) = (&mut engine.pairs[slot], &engine.counters, blocks_for(len));
        let fits = if len <= INLINE {
            pair.allowance.has_message()
        } else {
            len <= pair.quick as usize && pair.allowance.affords(blocks)
        };
        if !(pair.open == to.bits() && fits && buffer.is_contiguous() && label.until == Until::Sent) {
            return false;
        }
        let shape =
            Shape::MESSAGE.with(Shape::UNTAGGED, label.untagged).with(Shape::DATA, label.data.is_some());
        let header = if label.data.is_some() { QUICK_HEADER } else { QUICK_HEADER - 8 };
        self.link.send(
            pair.path,
            header + len,
            post,
            #[inline(always)]
            |frame| {
                let head = pair.allowance.next.head(shape.0);
                // SAFETY: the link lends `header + len` bytes, and the caller `len`.
                unsafe {
                    frame.cast::<u32>().write_unaligned(head.to_le());
                    frame.add(4).cast::<u64>().write_unaligned(label.tag.to_le());
                    if let Some(data) = label.data {
                        frame.add(12).cast::<u64>().write_unaligned(data.to_le());
                    }
                    copy(start, frame.add(header), len);
                }
                pair.allowance.spend(blocks);
                counters.add(Counter::MessagesSent, 1);
                counters.add(Counter::BytesSent, len as u64);
            },
        )
    }

    /// [`Self::send`], or [`Self::post_send`] if it `may_wait`, without the parts that are worth inlining.
    ///
    /// # Safety
    /// As for [`Self::send`].
    ///
    /// # Errors
    /// As for [`Self::send`].
    #[inline(never)]
    pub unsafe fn send_any(
        &mut self,
        to: Peer,
        label: &Label,
        buffer: &Buffer,
        may_wait: bool,
    ) -> Result<Started, Error> {
        // SAFETY: the promise of `send`'s caller.
        if unsafe { self.try_send_whole(to, *label, *buffer, Post::Now) } {
            return Ok(Started::Done(()));
        }
        // SAFETY: as above.
        match unsafe { self.try_batch(to, label, buffer, may_wait) } {
            Some(started) => Ok(started),
            None => self.queue_send(to, label, buffer),
        }
    }

    #[inline(never)]
    fn queue_send(&mut self, to: Peer, label: &Label, buffer: &Buffer) -> Result<Started, Error> {
        let slot = self.open_for_sends(to)?;
        let engine = &mut self.engine;
        let id = engine.new_send(to, label, *buffer)?;
        let marks = match label.until {
            Until::Sent => Marks::empty(),
            Until::Delivered => Marks::UNTIL_DELIVERED,
            Until::Matched => Marks::UNTIL_MATCHED,
        };
        engine.start_work(id, Work { marks, ..Work::new(Kind::Send, buffer.len as u64) }, Phase::Queued);
        self.serve(slot);
        // Earlier sends are still at work. Moving them on now overlaps them with whatever the caller does
        // between its posts.
        if self.engine.pairs[slot].busy > 1 {
            self.progress_outlined();
        }
        self.engine.started(id).checked(drop)
    }

    /// Sends the next frame of the message at the head of the queue.
    pub(super) fn advance_send(&mut self, slot: Slot, id: Id<Op>) -> Step {
        if self.engine.work[id].marks.contains(Marks::SENT) {
            self.send_or_lend(self.engine.pairs[slot].path, &More {}.header(), id)?;
            self.engine.pairs[slot].note_control_sent();
        } else {
            self.engine.require_credit(slot, 0)?;
            self.expose_message(slot, id);
            let (pair, work) = (&self.engine.pairs[slot], &self.engine.work[id]);
            let eager = work.window.get().is_none()
                && work.total <= u64::from(pair.routes.eager_limit)
                && (pair.allowance.affords(blocks_for(work.total as usize)) || !pair.allowance.tight);
            if !eager {
                return self.announce(slot, id);
            }
            self.start_eager(slot, id)?;
        }
        let engine = &mut self.engine;
        let Work { marks, moved, total, .. } = engine.work[id];
        if moved < total {
        } else if marks.contains(Marks::SETTLED) {
            engine.complete(id, Outcome::OK);
        } else if marks.intersects(Marks::UNTIL_DELIVERED | Marks::RECALLED) {
            engine.await_ack(slot, id);
        } else if marks.contains(Marks::UNTIL_MATCHED) {
            engine.move_to(id, Phase::Waiting);
        } else {
            engine.complete(id, Outcome::OK);
        }
        Ok(())
    }

    fn expose_message(&mut self, slot: Slot, id: Id<Op>) {
        let (routes, op) = (&self.engine.pairs[slot].routes, &self.engine.ops[id]);
        let work = &mut self.engine.work[id];
        if op.capacity < routes.shortcut_from
            || op.flags.contains(Flags::INDIRECT)
            || work.marks.contains(Marks::TRIED_SHORTCUT)
        {
            return;
        }
        let window =
            self.link.expose(routes.shortcut_path, op.start, op.capacity, Exposure::Message(Access::READ));
        work.window = window.unwrap_or(Window::NONE);
        work.marks |= Marks::TRIED_SHORTCUT;
        work.marks.set(Marks::EXPOSED, window.is_some() && routes.shortcut == Shortcut::Device);
    }

    fn start_eager(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let (total, marks) = (self.engine.work[id].total, self.engine.work[id].marks);
        let blocks = blocks_for(total as usize);
        self.engine.require_credit(slot, blocks)?;
        let pair = &self.engine.pairs[slot];
        let fits = |path: &Path| total <= self.fragment_size(*path) as u64;
        let path = pair.routes.for_length(total).last().copied().filter(fits).unwrap_or(pair.path);
        let synchronous = marks.contains(Marks::UNTIL_MATCHED);
        let mut envelope = self.engine.envelope(id, Shape::MESSAGE, synchronous);
        // A payload that is lent follows its envelope, so that the receiver knows its place when it comes.
        let is_lent = pair.routes.ordered && self.engine.is_lendable(id);
        let first = if is_lent { 0 } else { total.min(self.fragment_size(path) as u64) };
        envelope.shape = envelope.shape.with(Shape::LONG, first < total);
        envelope.shape = envelope.shape.with(Shape::CONFIRM, synchronous);
        self.send_fragment(path, &envelope.header(pair.allowance.next), id, first)?;
        self.engine.note_message_sent(slot, id, blocks, synchronous);
        Ok(())
    }

    fn announce(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let (engine, mut envelope) = (&self.engine, self.engine.envelope(id, Shape::ANNOUNCE, true));
        envelope.shape =
            envelope.shape.with(Shape::CONFIRM, engine.work[id].marks.contains(Marks::UNTIL_DELIVERED));
        let header = envelope.header(engine.pairs[slot].allowance.next).and(&engine.work[id].window);
        self.send_header(slot, &header)?;
        self.engine.note_message_sent(slot, id, 0, true);
        self.engine.count(Counter::Announced, 1);
        self.engine.work[id].marks |= Marks::ANNOUNCED;
        self.engine.move_to(id, Phase::Waiting);
        Ok(())
    }
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn new_send(&mut self, to: Peer, label: &Label, buffer: Buffer) -> Result<Id<Op>, Error> {
        let id =
            self.new_peer_op(to.bits() | if label.untagged { UNTAGGED } else { 0 }, label.tag, buffer)?;
        if let Some(data) = label.data {
            self.set_data(id, data);
        }
        Ok(id)
    }

    /// A send's envelope, with a token if it is to be `answered`.
    fn envelope(&self, id: Id<Op>, kind: Shape, answered: bool) -> Envelope {
        let op = &self.ops[id];
        let mut envelope = Envelope { tag: op.pattern.tag, length: op.length, ..Envelope::new_zeroed() };
        envelope.shape =
            kind.with(Shape::UNTAGGED, op.pattern.source & UNTAGGED != 0).with(Shape::LONG, answered);
        if op.flags.contains(Flags::DATA) {
            (envelope.shape, envelope.data) = (envelope.shape.with(Shape::DATA, true), self.extras[id].data);
        }
        envelope.token = if answered { self.request(id).bits() } else { 0 };
        envelope
    }

    fn note_message_sent(&mut self, slot: Slot, id: Id<Op>, blocks: usize, answered: bool) {
        self.pairs[slot].allowance.spend(blocks);
        self.work[id].marks |= if answered { Marks::SENT | Marks::ANSWERED } else { Marks::SENT };
        self.count(Counter::MessagesSent, 1);
        self.count(Counter::BytesSent, self.work[id].total);
    }
}
