//! Batches on buffered paths, where a doorbell is dear and may not take all that was written.
//!
//! An operation whose frame is in the open batch is not done: the frame would not arrive if the owner made no
//! further call. So it waits in [`Phase::Leaving`] until the link has been rung. That also lets a posted
//! send or an access leave the ringing to the next progress call, and a link borrow a payload.

use super::op::{Flags, Op, Phase};
use super::{Endpoint, Engine, Label, Request, Slot, Started};
use crate::blocks::INLINE;
use crate::link::{Link, Post};
use crate::queue_pair::State;
use crate::table::{Id, Linked, List};
use crate::{Buffer, Outcome, Peer};

impl<L: Link> Endpoint<'_, L> {
    /// Whether some connection has work left for the next progress call. Otherwise no batch is open.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.engine.scheduled.is_empty()
    }

    /// The part of [`Self::post_send`] that is worth inlining on a busy link: a few bytes join a batch that
    /// is waiting already, with no call. If it returns `None`, nothing has happened.
    ///
    /// # Safety
    /// The buffer is readable.
    #[inline(always)]
    pub unsafe fn try_hold_short(&mut self, to: Peer, label: Label, buffer: Buffer) -> Option<Request> {
        let slot = self.engine.pairs.check(to.index())?;
        let may_join =
            buffer.len <= INLINE && self.engine.pairs[slot].has_backlog && self.engine.ops.has_freed();
        // SAFETY: the caller's promise.
        if !(may_join && unsafe { self.try_send_whole(to, label, buffer, Post::Held) }) {
            return None;
        }
        let id = self.engine.new_send(to, &label, buffer).ok()?;
        self.engine.await_batch(slot, id);
        Some(self.engine.request(id))
    }

    /// Adds a whole message to the open batch, which is sent at once unless the message `may_wait` and the
    /// path is busy. If it returns `None`, nothing has happened.
    ///
    /// # Safety
    /// The buffer is readable.
    #[inline(never)]
    pub(super) unsafe fn try_batch(
        &mut self,
        to: Peer,
        &label: &Label,
        &buffer: &Buffer,
        may_wait: bool,
    ) -> Option<Started> {
        let slot =
            self.engine.pairs.check(to.index()).filter(|&slot| self.engine.pairs[slot].routes.is_buffered)?;
        let id = self.engine.new_send(to, &label, buffer).ok()?;
        // SAFETY: the caller's promise.
        if !unsafe { self.try_send_whole(to, label, buffer, Post::Batched) } {
            self.engine.free_op(id);
            return None;
        }
        self.engine.await_batch(slot, id);
        self.ring_or_hold(slot, may_wait);
        if self.engine.ops[id].phase != Phase::Done {
            return Some(Started::Pending(self.engine.request(id)));
        }
        self.engine.free_op(id);
        Some(Started::Done(()))
    }

    /// As [`Self::ring`], unless the batch `may_wait` for company and its path is busy.
    pub(super) fn ring_or_hold(&mut self, slot: Slot, may_wait: bool) -> bool {
        let pair = &mut self.engine.pairs[slot];
        if !(may_wait && pair.routes.is_buffered && self.link.is_busy(pair.path)) {
            return self.ring(slot);
        } else if !core::mem::replace(&mut pair.has_backlog, true) {
            self.engine.schedule(slot);
        }
        false
    }

    /// Rings every path, and completes what waited for that. Returns whether a backlog has gone.
    pub(super) fn ring(&mut self, slot: Slot) -> bool {
        let pair = &mut self.engine.pairs[slot];
        let has_left = pair.routes.all().iter().fold(true, |has_left, &path| self.link.ring(path) & has_left);
        let had_backlog = core::mem::replace(&mut pair.has_backlog, !has_left);
        if had_backlog == has_left {
            pair.update_open();
        }
        if !has_left {
            self.engine.schedule(slot);
        } else if pair.routes.is_buffered {
            self.engine.end_batch(slot, Outcome::OK);
        }
        had_backlog && has_left
    }
}

impl Engine<'_> {
    #[inline(always)]
    fn await_batch(&mut self, slot: Slot, id: Id<Op>) {
        self.ops[id].phase = Phase::Leaving;
        self.pairs[slot].lists[Phase::LISTS - 1].push(&mut self.ops, id);
    }

    /// Notes that a working operation has written a frame.
    pub(super) fn join_batch(&mut self, slot: Slot, id: Id<Op>) {
        self.work[id].batch = self.pairs[slot].batch;
    }

    pub(super) fn is_in_open_batch(&self, id: Id<Op>) -> bool {
        let pair = &self.pairs[self.slot_of(id)];
        pair.routes.is_buffered && self.work[id].batch == pair.batch && pair.queue_pair != State::Error
    }

    pub(super) fn end_batch(&mut self, slot: Slot, outcome: Outcome) {
        let pair = &mut self.pairs[slot];
        // Zero is for operations that have written nothing.
        pair.batch = pair.batch.wrapping_add(1).max(1);
        let mut next = core::mem::replace(&mut pair.lists[Phase::LISTS - 1], List::EMPTY).first();
        while let Some(id) = next {
            let op = &mut self.ops[id];
            (next, op.phase) = (op.links().next.get(), Phase::Done);
            let outcome = if op.flags.contains(Flags::CONFIRMED) { Outcome::OK } else { outcome };
            if op.flags.intersects(Flags::DETACHED | Flags::NOTIFY) || outcome != Outcome::OK {
                self.complete(id, outcome);
            }
        }
    }
}
