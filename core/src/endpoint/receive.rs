//! Receives, probes and multi-receive buffers, and what happens when a message meets its receive.

use zerocopy::FromZeros;

use super::op::{Flags, Kind, Marks, Op, Phase, Reply, Work};
use super::parcel::{Keeping, Parcel};
use super::{Endpoint, Engine, Request, Slot, Started, Status};
use crate::blocks::INLINE;
use crate::copy::copy_short;
use crate::link::{Link, Window};
use crate::matching::{Key, Stored, UNTAGGED};
use crate::table::Id;
use crate::wire::{Envelope, Shape};
use crate::{Buffer, Counter, Error, Match, Outcome, Peer};

/// Messages in a multi-receive buffer start at multiples of this from its beginning.
const PART_ALIGNMENT: usize = 8;

/// A message that a probe has taken out of matching, for [`Endpoint::receive_claimed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a claimed message is kept until it is received"]
pub struct Claim(Request);

impl Claim {
    /// The handle as a number, which is not zero for a real claim.
    pub const fn bits(self) -> u64 {
        self.0.bits()
    }

    /// The handle with these [`Self::bits`].
    pub const fn from_bits(bits: u64) -> Self {
        Self(Request::from_bits(bits))
    }
}

impl<L: Link> Endpoint<'_, L> {
    /// Receives the oldest message that `pattern` accepts, now or when it comes.
    ///
    /// A receive that names a peer connects to it, and fails if it is lost. Messages that it sent before
    /// can still be received. A receive from any source is not affected by peers that come and go.
    ///
    /// # Safety
    /// The buffer is writable and otherwise unused until the receive is done or its request has completed.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`], [`Error::TooManyRequests`], or why the connection has ended.
    #[inline(always)]
    pub unsafe fn receive(&mut self, pattern: Match, buffer: Buffer) -> Result<Started<Status>, Error> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(request) = self.try_post(pattern, buffer) {
                return Ok(Started::Pending(request));
            }
            // Copies, so that the originals can stay in registers.
            self.receive_any(&Match { ..pattern }, &Buffer { ..buffer })
        }
    }

    /// The part of [`Self::receive`] that is worth inlining: no message waits, so the receive joins the
    /// queue. If it returns `None`, nothing has happened.
    ///
    /// # Safety
    /// As for [`Self::receive`].
    #[inline(always)]
    pub unsafe fn try_post(&mut self, pattern: Match, buffer: Buffer) -> Option<Request> {
        let engine = &mut self.engine;
        if engine.store.unexpected.is_empty() && engine.expects(&pattern) {
            engine.post(pattern, buffer).ok()
        } else {
            None
        }
    }

    /// Whether any message waits for a receive.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        !self.engine.store.unexpected.is_empty()
    }

    /// The other part that is worth inlining: a few bytes wait, and are found at once. If it returns
    /// `None`, nothing has happened.
    ///
    /// # Safety
    /// As for [`Self::receive`].
    #[inline(always)]
    pub unsafe fn try_take_short(&mut self, pattern: Match, buffer: Buffer) -> Option<Status> {
        let (store, room) = (&mut self.engine.store, buffer.as_piece()?.len.min(INLINE));
        let is_plain = |parcel: &Parcel| parcel.length <= room as u64 && parcel.token == 0;
        let id = store.unexpected.take_quickly(&mut store.parcels, &pattern, is_plain)?;
        let parcel = &store.parcels[id];
        let (status, source) = (parcel.status(), parcel.source);
        // SAFETY: only a whole message has no token, and its length is within the body and the buffer.
        unsafe { copy_short(parcel.body.as_ptr(), buffer.start, (status.length as usize).min(INLINE)) };
        self.engine.count_received(status.length);
        self.engine.discard_short(self.engine.slot_in(source), id);
        Some(status)
    }

    #[inline(never)]
    unsafe fn receive_any(&mut self, pattern: &Match, buffer: &Buffer) -> Result<Started<Status>, Error> {
        // SAFETY: the promise of `receive`'s caller.
        if let Some(status) = unsafe { self.try_take_short(*pattern, *buffer) } {
            return Ok(Started::Done(status));
        }
        match self.find_unexpected(pattern)? {
            Some(parcel) => self.receive_parcel(parcel, buffer),
            None => self.engine.post(*pattern, *buffer).map(Started::Pending),
        }
    }

    #[inline(never)]
    fn receive_parcel(&mut self, parcel: Id<Parcel>, buffer: &Buffer) -> Result<Started<Status>, Error> {
        let engine = &mut self.engine;
        let id = engine.new_op(Match::new_zeroed(), *buffer, Phase::Waiting)?;
        if engine.store.parcels[parcel].status == Keeping::Unexpected {
            engine.store.unexpected.remove(&mut engine.store.parcels, parcel);
        }
        engine.deliver_parcel(id, parcel);
        if engine.ops[id].phase == Phase::Replying {
            self.serve(self.engine.slot_of(id));
        }
        Ok(self.engine.started(id))
    }

    /// Describes the message that a receive would take now, if there is one. It makes no progress.
    ///
    /// # Errors
    /// If there is none and `pattern` names a peer: [`Error::UnknownPeer`], or why the connection has ended.
    pub fn probe(&mut self, pattern: Match) -> Result<Option<Status>, Error> {
        Ok(self.find_unexpected(&pattern)?.map(|parcel| self.engine.store.parcels[parcel].status()))
    }

    /// As [`Self::probe`], and takes the message out of reach of other receives.
    ///
    /// # Errors
    /// As for [`Self::probe`].
    pub fn claim(&mut self, pattern: Match) -> Result<Option<(Claim, Status)>, Error> {
        let Some(id) = self.find_unexpected(&pattern)? else { return Ok(None) };
        let store = &mut self.engine.store;
        store.unexpected.remove(&mut store.parcels, id);
        let parcel = &mut store.parcels[id];
        parcel.status = Keeping::Claimed;
        Ok(Some((Claim(Request::new(id.index(), parcel.generation.into())), parcel.status())))
    }

    /// Receives a claimed message. An empty buffer discards it.
    ///
    /// # Safety
    /// As for [`Self::receive`].
    ///
    /// # Errors
    /// [`Error::UnknownRequest`], why the sender went before the payload came, or
    /// [`Error::TooManyRequests`], which leaves the claim standing.
    pub unsafe fn receive_claimed(&mut self, claim: Claim, buffer: Buffer) -> Result<Started<Status>, Error> {
        let parcels = &self.engine.store.parcels;
        let id = parcels.check(claim.0.index()).ok_or(Error::UnknownRequest)?;
        let Parcel { status, generation, data, .. } = parcels[id];
        match status {
            _ if u32::from(generation) != claim.0.generation() => Err(Error::UnknownRequest),
            Keeping::Claimed => self.receive_parcel(id, &buffer),
            Keeping::Orphaned => {
                self.engine.discard(id);
                Err(Error::from_code(data as u8).unwrap_or(Error::PeerLost))
            }
            _ => Err(Error::UnknownRequest),
        }
    }

    /// Posts one buffer for many messages, which are laid one after another at multiples of eight bytes.
    ///
    /// Each message is reported by [`Self::next_completion`] with `context`, and after them the buffer
    /// itself. The buffer is released when less than `min_free` is left, or when a message does not fit;
    /// that message goes to the next receive, or is truncated if the buffer was still empty.
    ///
    /// A message holds a request until it is reported. If none is left, the buffer ends with
    /// [`Error::TooManyRequests`], and the message waits for the next receive.
    ///
    /// # Safety
    /// The `len` bytes at `start` are writable until the buffer's own completion. Before it, the caller
    /// uses only the messages that were reported.
    ///
    /// # Errors
    /// As for [`Self::receive`].
    pub unsafe fn receive_many(
        &mut self,
        pattern: Match,
        (start, len): (*mut u8, usize),
        min_free: usize,
        context: u64,
    ) -> Result<Request, Error> {
        self.find_unexpected(&pattern)?;
        let engine = &mut self.engine;
        let id = engine.new_op(pattern, Buffer::contiguous(start, len), Phase::Posted)?;
        (engine.ops[id].flags, engine.ops[id].length) = (Flags::MULTI | Flags::NOTIFY, 0);
        let extra = &mut engine.extras[id];
        (extra.context, extra.min_free, extra.unfinished_parts) = (context, min_free, 0);
        engine.posted.push(&mut engine.ops, id);
        while engine.ops[id].phase == Phase::Posted
            && let Some(parcel) = engine.store.unexpected.find(&mut engine.store.parcels, &pattern, |_| true)
            && let Some(part) = engine.carve(id, engine.store.parcels[parcel].length)
        {
            engine.store.unexpected.remove(&mut engine.store.parcels, parcel);
            engine.deliver_parcel(part, parcel);
        }
        if let Err(error) = self.open_for_receives(&pattern)
            && self.engine.ops[id].phase == Phase::Posted
        {
            self.engine.unpost(id, error);
        }
        Ok(self.engine.request(id))
    }

    fn find_unexpected(&mut self, pattern: &Match) -> Result<Option<Id<Parcel>>, Error> {
        let store = &mut self.engine.store;
        match store.unexpected.find(&mut store.parcels, pattern, |_| true) {
            None => self.open_for_receives(pattern).map(|()| None),
            found => Ok(found),
        }
    }
}

impl Parcel {
    #[inline(always)]
    fn status(&self) -> Status {
        let data = self.shape.has(Shape::DATA).then_some(self.data);
        Status {
            outcome: Outcome::OK,
            peer: Peer::of_source(self.source),
            tag: self.tag,
            length: self.length,
            data,
        }
    }
}

impl Engine<'_> {
    /// Whether a message for `pattern` may still come. The sentinel's zero stands for any source.
    #[inline(always)]
    pub(super) fn expects(&self, pattern: &Match) -> bool {
        let source = pattern.source & !UNTAGGED;
        self.pairs.check(source & Peer::MAX).is_some_and(|slot| self.pairs[slot].live == source)
    }

    #[inline(always)]
    fn post(&mut self, pattern: Match, buffer: Buffer) -> Result<Request, Error> {
        let id = self.new_op(pattern, buffer, Phase::Posted)?;
        self.posted.push(&mut self.ops, id);
        Ok(self.request(id))
    }

    /// Ends a posted receive that has no message.
    pub(super) fn unpost(&mut self, id: Id<Op>, why: Error) {
        if self.ops[id].flags.contains(Flags::MULTI) {
            return self.close_buffer(id, why.into());
        }
        self.posted.remove(&mut self.ops, id);
        self.ops[id].length = 0;
        self.complete(id, why.into());
    }

    /// Takes the receive that a message of this length goes to.
    #[inline(always)]
    pub(super) fn take_receive(&mut self, key: Key, length: u64) -> Option<Id<Op>> {
        loop {
            let id = self.posted.find(&mut self.ops, key)?;
            if !self.ops[id].flags.contains(Flags::MULTI) {
                self.posted.remove(&mut self.ops, id);
                return Some(id);
            }
            if let Some(part) = self.carve(id, length) {
                return Some(part);
            }
        }
    }

    /// Cuts a receive for one message out of a multi-receive buffer, or closes the buffer.
    #[inline(never)]
    fn carve(&mut self, buffer: Id<Op>, length: u64) -> Option<Id<Op>> {
        let Op { pattern, start, capacity, length: used, .. } = self.ops[buffer];
        let (used, left) = (used as usize, capacity - used as usize);
        let room = Buffer::contiguous(start.wrapping_add(used), length.min(left as u64) as usize);
        if used != 0 && length > left as u64 {
            self.close_buffer(buffer, Outcome::OK);
            return None;
        }
        let part = self.new_op(pattern, room, Phase::Waiting);
        let part = part.inspect_err(|&error| self.close_buffer(buffer, error.into())).ok()?;
        self.ops[part].flags = Flags::PART | Flags::NOTIFY;
        (self.extras[part].parent, self.extras[part].context) = (buffer, self.extras[buffer].context);
        self.extras[buffer].unfinished_parts += 1;
        let taken = room.len.checked_next_multiple_of(PART_ALIGNMENT).unwrap_or(left).min(left);
        self.ops[buffer].length += taken as u64;
        if left - taken < self.extras[buffer].min_free.max(1) {
            self.close_buffer(buffer, Outcome::OK);
        }
        Some(part)
    }

    fn close_buffer(&mut self, buffer: Id<Op>, outcome: Outcome) {
        self.posted.remove(&mut self.ops, buffer);
        (self.ops[buffer].phase, self.ops[buffer].outcome) = (Phase::Waiting, outcome);
        self.release_if_unused(buffer);
    }

    /// Completes a closed multi-receive buffer after its last part.
    pub(super) fn release_if_unused(&mut self, buffer: Id<Op>) {
        if self.ops[buffer].phase == Phase::Waiting && self.extras[buffer].unfinished_parts == 0 {
            self.complete(buffer, Outcome::OK);
        }
    }

    #[inline(always)]
    pub(super) fn count_received(&self, length: u64) {
        self.count(Counter::MessagesReceived, 1);
        self.count(Counter::BytesReceived, length);
    }

    /// Records in a receive which message it has matched.
    #[inline(always)]
    pub(super) fn note_match(&mut self, id: Id<Op>, key: Key, envelope: &Envelope) {
        let op = &mut self.ops[id];
        (op.pattern.tag, op.pattern.source, op.length) = (key.tag, key.source, envelope.length);
        if envelope.length > op.capacity as u64 {
            op.outcome = Error::Truncated.into();
        }
        if envelope.shape.has(Shape::DATA) {
            self.set_data(id, envelope.data);
        }
        self.count_received(envelope.length);
    }

    /// Hands a parcel that is in no queue to its receive.
    pub(super) fn deliver_parcel(&mut self, id: Id<Op>, parcel: Id<Parcel>) {
        let stored = &self.store.parcels[parcel];
        let (key, envelope, window) = (stored.key(), stored.envelope(), zerocopy::transmute!(stored.body));
        let slot = self.slot_in(key.source);
        let arrived = self.arrived(slot, parcel);
        self.note_match(id, key, &envelope);
        self.each_run(parcel, arrived, |engine, offset, run| engine.unpack(id, offset as u64, run));
        self.discard(parcel);
        self.await_rest(slot, id, &envelope, arrived, window);
    }

    /// Completes a matched receive that has `arrived` bytes, or sets it up for whatever is left to do.
    pub(super) fn await_rest(
        &mut self,
        slot: Slot,
        id: Id<Op>,
        envelope: &Envelope,
        arrived: usize,
        window: Window,
    ) {
        let announced = envelope.shape.kind() == Shape::ANNOUNCE;
        let confirm = envelope.shape.has(Shape::CONFIRM) && envelope.token != 0;
        if !announced && !confirm && arrived as u64 == envelope.length {
            return self.complete(id, Outcome::OK);
        }
        let total =
            if announced { envelope.length.min(self.ops[id].capacity as u64) } else { envelope.length };
        let marks = if confirm { Marks::CONFIRM } else { Marks::empty() };
        let work = Work {
            marks,
            window,
            token: envelope.token,
            moved: arrived as u64,
            ..Work::new(Kind::Receive, total)
        };
        self.start_work(id, work, Phase::Waiting);
        if announced {
            self.reply(id, Reply::Fetch);
        } else if (arrived as u64) < total {
            let assembly = &mut self.pairs[slot].assembly;
            (assembly.remaining, assembly.receive) = (total as usize - arrived, id);
        } else {
            self.check_received(id);
        }
    }

    /// Moves a working receive or get on, if it waits and all its bytes are there.
    pub(super) fn check_received(&mut self, id: Id<Op>) {
        let work = &mut self.work[id];
        if work.moved < work.total {
            return;
        }
        work.marks |= Marks::SETTLED;
        match self.ops[id].phase {
            Phase::Waiting if work.marks.contains(Marks::CONFIRM) => self.reply(id, Reply::Confirm),
            Phase::Waiting => self.complete(id, Outcome::OK),
            _ => {}
        }
    }
}
