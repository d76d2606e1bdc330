//! Control frames as they arrive.
//!
//! One that names an operation which has ended is ignored: it may have crossed a cancellation or a
//! refusal. One that names a live operation in the wrong state is a violation.

use zerocopy::little_endian::U32;

use super::arrive::{Checked, Violation, ensure};
use super::op::{Flags, Kind, Marks, Op, Phase, Reply};
use super::{Engine, Slot};
use crate::link::{Flow, Frame, Part};
use crate::matching::{Key, UNTAGGED};
use crate::queue_pair::State::ReadyToReceive;
use crate::sequence::Seq;
use crate::table::Id;
use crate::ticket::TICKETS;
use crate::wire::{AckRequest, Clear, Control, Copied, Credit, Data, Finished, More, Recall};
use crate::{Error, Match, Outcome};

fn read<T: Control>(frame: &mut Frame<'_>) -> Checked<T> {
    frame.take().ok_or(Violation)
}

/// The header that the rest of a lent fragment would have by itself: a [`Data`], or none for a [`More`].
fn rest_of(part: &Part<'_>) -> Checked<Option<Data>> {
    let mut header = part.header;
    match header.take::<U32>().map(U32::get) {
        Some(More::HEAD) => Ok(None),
        Some(Data::HEAD) => {
            let data: Data = read(&mut header)?;
            Ok(Some(Data { offset: data.offset.get().saturating_add(part.done as u64).into(), ..data }))
        }
        _ => Err(Violation),
    }
}

impl Engine<'_> {
    pub(super) fn take_control(&mut self, slot: Slot, head: u32, mut frame: Frame<'_>) -> Checked<Flow> {
        let (pair, frame) = (&mut self.pairs[slot], &mut frame);
        // The peer's first credit may overtake its RTU.
        if head == Credit::HEAD && (pair.queue_pair.carries_data() || pair.queue_pair == ReadyToReceive) {
            return self.take_credit(slot, &read(frame)?).map(|()| Flow::Continue);
        }
        ensure(pair.queue_pair.carries_data())?;
        pair.control_received = pair.control_received.wrapping_add(1);
        match head {
            More::HEAD => return self.take_more(slot, *frame),
            Data::HEAD => self.take_data(slot, &read(frame)?, *frame)?,
            Clear::HEAD => self.take_clear(slot, &read(frame)?)?,
            Copied::HEAD => self.take_copied(slot, &read(frame)?)?,
            Finished::HEAD => self.take_finished(slot, &read(frame)?)?,
            Recall::HEAD => self.take_recall(slot, &read(frame)?),
            AckRequest::HEAD => self.take_ack_request(slot, &read(frame)?),
            _ => return Err(Violation),
        }
        Ok(Flow::Continue)
    }

    /// The next bytes of a fragment that its sender lent, which take effect like a shorter fragment.
    pub(super) fn take_part(&mut self, slot: Slot, part: &Part<'_>, bytes: Frame<'_>) -> Checked<Flow> {
        let pair = &mut self.pairs[slot];
        ensure(pair.queue_pair.carries_data())?;
        pair.control_received = pair.control_received.wrapping_add((bytes.len() == part.left).into());
        match rest_of(part)? {
            None => self.take_more(slot, bytes),
            Some(data) => self.take_data(slot, &data, bytes).map(|()| Flow::Continue),
        }
    }

    /// Where all the rest of such a fragment goes, if that is one piece of a receive's buffer.
    pub(super) fn place_part(&self, slot: Slot, part: &Part<'_>) -> Option<*mut u8> {
        let (id, offset) = match rest_of(part).ok()? {
            None => self.pairs[slot].assembly.receive.get().map(|id| (id, self.work[id].moved))?,
            Some(data) => {
                let id = self.op_for_token(slot, data.receive.get())?;
                self.work[id].marks.contains(Marks::EXPECTS_DATA).then_some((id, data.offset.get()))?
            }
        };
        let Op { start, capacity, flags, .. } = self.ops[id];
        let fits = offset.checked_add(part.left as u64)? <= self.work[id].total.min(capacity as u64);
        (fits && !flags.contains(Flags::INDIRECT)).then(|| start.wrapping_add(offset as usize))
    }

    fn unpack_unless_placed(&mut self, id: Id<Op>, offset: u64, bytes: Frame<'_>) {
        let Op { start, flags, .. } = self.ops[id];
        if flags.contains(Flags::INDIRECT) || bytes.start() != start.wrapping_add(offset as usize) {
            self.unpack(id, offset, bytes);
        }
    }

    fn take_credit(&mut self, slot: Slot, credit: &Credit) -> Checked {
        let pair = &mut self.pairs[slot];
        if credit.serial.get().wrapping_sub(pair.acks.last_credit).cast_signed() <= 0 {
            return Ok(());
        }
        pair.acks.last_credit = credit.serial.get();
        let (allowance, limit) = (&mut pair.allowance, Seq::new(credit.limit.get()));
        ensure(limit.has_reached(allowance.next))?;
        (allowance.limit, allowance.block_limit) = (limit, credit.block_limit.get());
        (allowance.tight, allowance.exhausted) = (credit.tight != 0, credit.exhausted != 0);
        // A stale count would come true again when the numbers wrap.
        (pair.stalled, pair.courtesies) = (false, pair.trailing_courtesies());
        if core::mem::replace(&mut pair.remote.refusals_heard, credit.refusals.get()) != credit.refusals.get()
        {
            pair.remote.failure = credit.last_refusal;
        }
        self.take_ack(slot, Seq::new(credit.received.get()));
        Ok(())
    }

    /// The peer has taken our frames before `received`.
    pub(super) fn take_ack(&mut self, slot: Slot, received: Seq) {
        let pair = &mut self.pairs[slot];
        if received.has_reached(pair.acks.acked) {
            pair.acks.acked = received;
        }
        let acked = pair.acks.acked;
        pair.acks.is_waiting &= !acked.has_reached(pair.acks.wanted);
        pair.remote.dirty &= !acked.has_reached(pair.remote.written);
        pair.remote.barred &= !acked.has_reached(pair.remote.barrier);
        while let Some(id) = self.pairs[slot].first_in(Phase::Acking)
            && acked.has_reached(self.work[id].mark)
        {
            if self.work[id].marks.contains(Marks::RECALLED) {
                self.reply(id, Reply::Recall);
            } else if self.work[id].kind == Kind::Flush {
                self.complete_flush(slot, id);
            } else {
                self.complete(id, Outcome::OK);
            }
        }
    }

    /// Has an operation wait until the peer has taken all that was sent so far.
    pub(super) fn await_ack(&mut self, slot: Slot, id: Id<Op>) {
        let pair = &mut self.pairs[slot];
        pair.want_ack();
        self.work[id].mark = pair.allowance.next;
        self.move_to(id, Phase::Acking);
        self.take_ack(slot, self.pairs[slot].acks.acked);
    }

    fn take_ack_request(&mut self, slot: Slot, request: &AckRequest) {
        let (acks, through) = (&mut self.pairs[slot].acks, Seq::new(request.through.get()));
        if !acks.is_owed || through.has_reached(acks.owed) {
            (acks.owed, acks.is_owed) = (through, true);
        }
        self.schedule(slot);
    }

    fn take_more(&mut self, slot: Slot, bytes: Frame<'_>) -> Checked<Flow> {
        let assembly = &mut self.pairs[slot].assembly;
        let (receive, parcel) = (assembly.receive, assembly.parcel);
        assembly.remaining = assembly.remaining.checked_sub(bytes.len()).ok_or(Violation)?;
        let is_last = assembly.remaining == 0;
        if is_last {
            (assembly.receive, assembly.parcel) = (Id::NONE, Id::NONE);
        }
        if parcel.get().is_some() {
            self.store.append(&mut assembly.cursor, bytes);
        } else if let Some(id) = receive.get() {
            self.unpack_unless_placed(id, self.work[id].moved, bytes);
            self.work[id].moved += bytes.len() as u64;
            self.check_received(id);
            if is_last {
                return Ok(self.flow_after_match());
            }
        }
        Ok(Flow::Continue)
    }

    fn take_data(&mut self, slot: Slot, data: &Data, bytes: Frame<'_>) -> Checked {
        let Some(id) = self.op_for_token(slot, data.receive.get()) else { return Ok(()) };
        let (work, offset, len) = (&mut self.work[id], data.offset.get(), bytes.len() as u64);
        ensure(
            work.marks.contains(Marks::EXPECTS_DATA)
                && len <= work.total - work.moved
                && offset <= work.total - len,
        )?;
        work.moved += len;
        self.unpack_unless_placed(id, offset, bytes);
        self.check_received(id);
        Ok(())
    }

    fn take_clear(&mut self, slot: Slot, clear: &Clear) -> Checked {
        let Some(id) = self.op_for_token(slot, clear.send.get()) else { return Ok(()) };
        let (work, length) = (&mut self.work[id], clear.length.get());
        ensure(work.marks & (Marks::ANNOUNCED | Marks::SETTLED) == Marks::ANNOUNCED)?;
        ensure((1..=work.total).contains(&length))?;
        work.marks = work.marks.difference(Marks::ANNOUNCED | Marks::RECALLED) | Marks::CLEARED;
        (work.token, work.total) = (clear.receive.get(), length);
        let Some(window) = clear.window.get() else {
            self.move_to(id, Phase::Streaming);
            return Ok(());
        };
        // Only a buffer that was offered for mapping is shared, so it is contiguous.
        ensure(
            clear.ticket < TICKETS && work.window.get().is_some() && !work.marks.contains(Marks::EXPOSED),
        )?;
        (work.window, work.ticket) = (window, clear.ticket);
        self.move_to(id, Phase::Copying);
        Ok(())
    }

    fn take_copied(&mut self, slot: Slot, copied: &Copied) -> Checked {
        ensure(copied.ticket < TICKETS)?;
        self.pairs[slot].their_tickets &= !(1 << copied.ticket);
        let Some(id) = self.op_for_token(slot, copied.receive.get()) else { return Ok(()) };
        let work = &mut self.work[id];
        ensure(work.marks.contains(Marks::HELPED) && copied.bytes.get() <= work.total - work.moved)?;
        work.marks.remove(Marks::HELPED);
        work.moved += copied.bytes.get();
        self.check_received(id);
        Ok(())
    }

    fn take_finished(&mut self, slot: Slot, finished: &Finished) -> Checked {
        let Some(id) = self.op_for_token(slot, finished.token.get()) else { return Ok(()) };
        let (work, phase) = (&mut self.work[id], self.ops[id].phase);
        ensure(work.marks & (Marks::ANSWERED | Marks::SETTLED) == Marks::ANSWERED)?;
        let holds_ticket = phase == Phase::Copying || phase == Phase::Replying && work.reply == Reply::Copied;
        if holds_ticket || phase == Phase::Queued && work.kind == Kind::Send {
            // It has still to give the ticket back, or to send the fragments that the peer counts on.
            work.marks |= Marks::SETTLED;
            self.ops[id].outcome = finished.outcome;
            return Ok(());
        }
        if work.kind == Kind::Fetch {
            self.set_data(id, finished.value.get());
        }
        self.finish(id, finished.outcome);
        Ok(())
    }

    fn take_recall(&mut self, slot: Slot, recall: &Recall) {
        let pair = &self.pairs[slot];
        let key = match recall.untagged {
            0 => Key { tag: recall.tag.get(), source: pair.live },
            _ => Key { tag: pair.queue.into(), source: pair.live | UNTAGGED },
        };
        let (store, token) = (&mut self.store, recall.send.get());
        let is_it = |parcel: &super::Parcel| token != 0 && parcel.token == token;
        if let Some(parcel) = store.unexpected.find(&mut store.parcels, &Match::exactly(key), is_it) {
            self.turn_away(parcel, Error::Cancelled);
        }
    }
}
