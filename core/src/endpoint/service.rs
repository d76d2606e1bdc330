//! What a connection sends when the link has room, and in which order.
//!
//! Credit goes first, then replies and answers, and only then frames that need credit. So nothing that a
//! peer waits for is ever stuck behind data that is held back.

use super::op::{Flags, Kind, Op, Phase, Work};
use super::{Endpoint, Engine, Slot, Started, Status};
use crate::buffer::Way;
use crate::credit::Circumstances;
use crate::link::{Link, Path, Post};
use crate::table::Id;
use crate::wire::{AckRequest, Control, Credit, Header, MAX_HEADER};
use crate::{Counter, Peer};

/// Notices dealt with in one progress call. Each takes another poll.
const NOTICES: u32 = 64;

/// Frames from each list in one turn of a connection. A turn copies one chunk between mapped buffers.
const SHORT_FRAMES: u32 = 256;
const FRAGMENTS: u32 = 32;

/// The longest payload that is lent at once. Control frames wait behind it, and so do a socket's own
/// acknowledgements.
const MAX_LOAN: u64 = 256 << 10;

/// A step cannot be taken until the link or the peer has moved.
pub(super) struct Blocked;

pub(super) type Step = Result<(), Blocked>;

/// Messages are held up because a receiver has reached its cap on unexpected ones.
///
/// It ends when that receiver posts receives for some of those that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// This endpoint is at its cap, and takes no more from this peer.
    Receiving(Peer),
    /// This peer is at its cap, and sends to it are waiting.
    Sending(Peer),
}

impl<L: Link> Endpoint<'_, L> {
    /// A stall at a limit, if there is one. It explains a wait that does not end.
    pub fn stall(&self) -> Option<Stall> {
        self.engine.each_scheduled().find_map(|slot| {
            let pair = &self.engine.pairs[slot];
            let peer = Peer::from_bits(pair.live)?;
            let sending = !pair.allowance.has_message()
                && pair.allowance.exhausted
                && pair.first_in(Phase::Queued).is_some();
            pair.grant
                .account
                .exhausted
                .then_some(Stall::Receiving(peer))
                .or(sending.then_some(Stall::Sending(peer)))
        })
    }

    #[inline(never)]
    pub(super) fn service(&mut self) -> bool {
        let mut worked = self.engine.notice.is_some();
        for left in (0..NOTICES).rev() {
            let Some(notice) = self.engine.notice.take() else { break };
            self.heed(&notice);
            if left != 0 {
                self.link.poll(&mut self.engine);
            }
        }
        let mut next = self.engine.scheduled.first();
        while let Some(slot) = next {
            worked |= self.serve(slot);
            let engine = &mut self.engine;
            next = engine.pairs[slot].links.next.get();
            if !engine.pairs[slot].has_output() && !engine.needs_tending(slot) {
                engine.unschedule(slot);
                engine.depart_if_finished(slot);
            }
        }
        worked
    }

    /// Gives a connection one turn. Returns whether anything happened.
    pub(super) fn serve(&mut self, slot: Slot) -> bool {
        self.take_turn(slot, false)
    }

    /// If its frames `may_wait` and the path is busy, they leave with the next progress call.
    fn take_turn(&mut self, slot: Slot, may_wait: bool) -> bool {
        let mut worked = self.engine.needs_tending(slot) && self.tend(slot);
        if self.engine.pairs[slot].queue_pair.carries_data() {
            worked |= self.send_credit(slot);
        }
        if self.engine.pairs[slot].state.transmits() {
            worked |= self.work_off(slot, Phase::Replying, SHORT_FRAMES, Self::send_reply);
            worked |= (0..FRAGMENTS).take_while(|_| self.send_answer(slot).is_ok()).count() != 0;
            worked |= self.work_off(slot, Phase::Queued, SHORT_FRAMES, Self::advance_queue);
            worked |= self.work_off(slot, Phase::Streaming, FRAGMENTS, Self::stream);
            worked |= self.work_off(slot, Phase::Copying, 1, Self::copy_chunk);
            worked |= self.ask_for_ack(slot);
        }
        let pair = &self.engine.pairs[slot];
        if (worked || pair.has_backlog) && pair.queue_pair.carries_data() {
            worked |= self.ring_or_hold(slot, may_wait);
        }
        worked
    }

    #[inline(always)]
    fn work_off(
        &mut self,
        slot: Slot,
        phase: Phase,
        budget: u32,
        step: fn(&mut Self, Slot, Id<Op>) -> Step,
    ) -> bool {
        let mut steps = 0;
        while steps < budget
            && let Some(id) = self.engine.pairs[slot].first_in(phase)
            && step(self, slot, id).is_ok()
        {
            steps += 1;
        }
        steps != 0
    }

    /// Puts a new operation in line, and starts on it if nothing is ahead.
    pub(super) fn enqueue(&mut self, slot: Slot, id: Id<Op>, work: Work) -> Started<Status> {
        // A write that a device has copied is done at once, so it cannot wait.
        let may_wait = matches!(work.kind, Kind::Get | Kind::Update | Kind::Fetch)
            || work.kind == Kind::Put && work.window.get().is_none();
        self.engine.start_work(id, work, Phase::Queued);
        if self.engine.pairs[slot].first_in(Phase::Queued) == Some(id) {
            self.take_turn(slot, may_wait);
            // What waits may lie on a second path, where no send must pass it.
            self.engine.pairs[slot].update_open();
        }
        self.engine.started(id)
    }

    fn advance_queue(&mut self, slot: Slot, id: Id<Op>) -> Step {
        match self.engine.work[id].kind {
            Kind::Send => self.advance_send(slot, id),
            _ => self.advance_access(slot, id),
        }
    }

    fn send_credit(&mut self, slot: Slot) -> bool {
        let engine = &mut self.engine;
        let pair = &mut engine.pairs[slot];
        if pair.review_due {
            let max_messages = if pair.routes.ordered { u32::MAX } else { engine.config.capacity.early };
            let now = Circumstances { free: engine.store.free(), held: pair.held, max_messages };
            pair.acks.must_send_credit |= engine.budget.review(&mut pair.grant, &now);
            // No frame can come to prompt the next review, so keep trying as receives free room.
            pair.review_due = pair.grant.account.exhausted;
            pair.update_gate();
        }
        let (taken, acks, account) = (pair.taken(), &mut pair.acks, &pair.grant.account);
        acks.is_owed &= !acks.reported.has_reached(acks.owed);
        if !(acks.must_send_credit || acks.is_owed && taken != acks.reported) {
            return false;
        }
        let credit = Credit {
            serial: acks.credits_sent.wrapping_add(1).into(),
            limit: account.limit.number().into(),
            block_limit: account.block_limit.into(),
            received: taken.number().into(),
            refusals: pair.remote.refusals.into(),
            last_refusal: pair.remote.last_refusal,
            tight: account.tight.into(),
            exhausted: account.exhausted.into(),
        };
        let sent = emit(&mut self.link, pair.path, credit.header().bytes(), 0, &mut |_| {}).is_ok();
        if sent {
            (acks.credits_sent, acks.reported, acks.must_send_credit) = (credit.serial.get(), taken, false);
            pair.note_courtesy(false);
        }
        sent
    }

    fn ask_for_ack(&mut self, slot: Slot) -> bool {
        let acks = self.engine.pairs[slot].acks;
        let sent = acks.must_ask
            && self.send_control(slot, &AckRequest { through: acks.wanted.number().into() }).is_ok();
        self.engine.pairs[slot].acks.must_ask &= !sent;
        sent
    }

    /// Sends a frame with no payload on the quickest path.
    pub(super) fn send_header(&mut self, slot: Slot, header: &Header) -> Step {
        emit(&mut self.link, self.engine.pairs[slot].path, header.bytes(), 0, &mut |_| {})
    }

    pub(super) fn send_control(&mut self, slot: Slot, control: &impl Control) -> Step {
        self.send_header(slot, &control.header())?;
        self.engine.pairs[slot].note_courtesy(true);
        Ok(())
    }

    /// The payload of one fragment: whole cache lines.
    pub(super) fn fragment_size(&self, path: Path) -> usize {
        payload_room(self.link.bulk_frame(path))
    }

    /// Sends the next fragment of an operation's buffer, which ends no later than offset `end`.
    pub(super) fn send_fragment(&mut self, path: Path, header: &Header, id: Id<Op>, end: u64) -> Step {
        let offset = self.engine.work[id].moved;
        let len = (end - offset).min(self.fragment_size(path) as u64) as usize;
        // SAFETY: `end` is within the buffer of this unfinished operation, and the link lends `len` bytes.
        let mut pack = |to| unsafe { self.engine.move_bytes(id, Way::Pack, offset as usize, to, len) };
        emit(&mut self.link, path, header.bytes(), len, &mut pack)?;
        self.engine.note_fragment(id, len);
        Ok(())
    }

    /// As [`Self::send_fragment`] up to a message's end, for the frames that a peer can take in parts.
    pub(super) fn send_or_lend(&mut self, path: Path, header: &Header, id: Id<Op>) -> Step {
        let Work { moved, total, .. } = self.engine.work[id];
        if !self.engine.is_lendable(id) {
            return self.send_fragment(path, header, id, total);
        }
        let (start, len) =
            (self.engine.ops[id].start.wrapping_add(moved as usize), (total - moved).min(MAX_LOAN));
        // SAFETY: the range is within the buffer, and the operation waits for its batch to leave. Only a
        // connection that closes its paths completes it sooner.
        if !unsafe {
            self.link.lend(path, header.bytes(), core::ptr::slice_from_raw_parts(start, len as usize))
        } {
            return Err(Blocked);
        }
        self.engine.note_fragment(id, len as usize);
        Ok(())
    }
}

pub(super) const fn payload_room(frame: usize) -> usize {
    frame.saturating_sub(MAX_HEADER) & !63
}

/// Sends a header and the `len` bytes that `fill` writes. The caller rings the path afterwards.
#[inline(never)]
pub(super) fn emit(
    link: &mut impl Link,
    path: Path,
    header: &[u8],
    len: usize,
    fill: &mut dyn FnMut(*mut u8),
) -> Step {
    let sent = link.send(path, header.len() + len, Post::Batched, |frame| {
        // The header shares a line with the stamp that the peer is polling, so it is written last.
        fill(frame.wrapping_add(header.len()));
        // SAFETY: the link lends room for the header.
        unsafe { frame.copy_from_nonoverlapping(header.as_ptr(), header.len()) };
    });
    if sent { Ok(()) } else { Err(Blocked) }
}

impl Engine<'_> {
    pub(super) fn is_lendable(&self, id: Id<Op>) -> bool {
        let lend_from = self.pairs[self.slot_of(id)].routes.lend_from;
        let is_long = lend_from != u32::MAX && self.work[id].total >= lend_from.into();
        is_long && !self.ops[id].flags.contains(Flags::INDIRECT)
    }

    fn note_fragment(&mut self, id: Id<Op>, len: usize) {
        self.work[id].moved += len as u64;
        self.join_batch(self.slot_of(id), id);
    }

    /// Holds up the send queue unless there is credit for one numbered frame and `blocks`.
    pub(super) fn require_credit(&mut self, slot: Slot, blocks: usize) -> Step {
        let pair = &mut self.pairs[slot];
        if pair.allowance.affords(blocks) {
            return Ok(());
        }
        if !core::mem::replace(&mut pair.stalled, true) {
            self.count(Counter::CreditStalls, 1);
        }
        Err(Blocked)
    }

    pub(super) fn unschedule(&mut self, slot: Slot) {
        if core::mem::take(&mut self.pairs[slot].is_scheduled) {
            self.scheduled.remove(&mut self.pairs, slot);
        }
    }
}
