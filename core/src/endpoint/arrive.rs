//! What a poll delivers: numbered frames are checked against credit, put in order, and matched.

use zerocopy::little_endian::U32;

use super::admit::Notice;
use super::op::{Flags, Phase};
use super::parcel::{Keeping, Parcel};
use super::{Engine, Slot};
use crate::blocks::{INLINE, blocks_for};
use crate::link::{Flow, Frame, Owner, Part, Path, Sink, TransferId};
use crate::matching::{Key, Stored, UNTAGGED};
use crate::sequence::{Seq, SequenceRing};
use crate::table::Id;
use crate::wire::{Envelope, Shape};
use crate::{Counter, Error, handshake, queue_pair};

/// The peer has broken the protocol.
pub(super) struct Violation;

pub(super) type Checked<T = ()> = Result<T, Violation>;

pub(super) fn ensure(holds: bool) -> Checked {
    if holds { Ok(()) } else { Err(Violation) }
}

impl Sink for Engine<'_> {
    #[inline(always)]
    fn frames<'a>(&mut self, owner: Owner, path: Path, mut frames: impl Iterator<Item = Frame<'a>>) -> Flow {
        let slot = self.slot_in(owner.0);
        loop {
            match self.take_run(slot, &mut frames).map(|frame| self.take_frame(slot, path, frame)) {
                Ok(Flow::Continue) => {}
                Ok(flow) | Err(flow) => return flow,
            }
        }
    }

    fn place(&mut self, owner: Owner, part: &Part<'_>) -> Option<*mut u8> {
        let slot = self.slot_in(owner.0);
        self.place_part(slot, part).filter(|_| self.pairs[slot].queue_pair.carries_data())
    }

    fn part(&mut self, owner: Owner, path: Path, part: &Part<'_>, bytes: Frame<'_>) -> Flow {
        let slot = self.slot_in(owner.0);
        if self.pairs[slot].queue_pair == queue_pair::State::Error {
            return Flow::Continue;
        }
        self.take_part(slot, part, bytes)
            .unwrap_or_else(|Violation| self.give_notice(Notice::Violation { slot, path }))
    }

    fn down(&mut self, owner: Owner, path: Path, cause: Error) -> Flow {
        self.give_notice(Notice::Down { slot: self.slot_in(owner.0), path, cause })
    }

    fn transferred(&mut self, id: TransferId, result: Result<(), Error>) {
        self.end_transfer(id, result);
    }
}

impl Engine<'_> {
    /// With no receive left, further messages are better off in the link than copied to the store: the
    /// owner will probably post for them next.
    #[inline(always)]
    pub(super) fn flow_after_match(&self) -> Flow {
        if self.posted.is_empty() { Flow::Pause } else { Flow::Continue }
    }

    fn give_notice(&mut self, notice: Notice) -> Flow {
        self.notice = Some(notice);
        Flow::Pause
    }

    /// Any frame. The next commonest is a whole tagged message in order, which needs no review of credit.
    #[inline(never)]
    fn take_frame(&mut self, slot: Slot, path: Path, frame: Frame<'_>) -> Flow {
        let (grant, mut payload) = (&mut self.pairs[slot].grant, frame);
        let (next, len) = (grant.account.next, frame.len().wrapping_sub(12));
        let blocks = blocks_for(len);
        let affordable = len <= INLINE
            || (grant.account.blocks() as usize).saturating_sub(grant.low_blocks as usize) >= blocks;
        let Some((_, tag)) = payload
            .take_head_and_tag()
            .filter(|&(head, _)| head == next.head(Shape::MESSAGE.0) && next != grant.gate && affordable)
        else {
            return self.examine(slot, path, frame);
        };
        grant.account.spend(blocks);
        let envelope =
            Envelope { shape: Shape::MESSAGE, tag, data: 0, length: payload.len() as u64, token: 0 };
        self.match_message(slot, &envelope, payload)
            .unwrap_or_else(|Violation| self.give_notice(Notice::Violation { slot, path }))
    }

    #[inline(never)]
    fn examine(&mut self, slot: Slot, path: Path, frame: Frame<'_>) -> Flow {
        let mut rest = frame;
        let result = match (rest.take::<U32>().map(U32::get), self.pairs[slot].queue_pair) {
            (Some(handshake::HEAD), _) => {
                return self.give_notice(Notice::Handshake { slot, path, frame: frame.padded() });
            }
            (_, queue_pair::State::Error) => Ok(Flow::Continue),
            (Some(head), _) if Shape(head as u8).is_control() => self.take_control(slot, head, rest),
            (Some(head), state) if state.carries_data() => self.take_numbered(slot, head, rest),
            _ => Err(Violation),
        };
        result.unwrap_or_else(|Violation| self.give_notice(Notice::Violation { slot, path }))
    }

    fn take_numbered(&mut self, slot: Slot, head: u32, mut payload: Frame<'_>) -> Checked<Flow> {
        let envelope = Envelope::read(Shape(head as u8), &mut payload).ok_or(Violation)?;
        let blocks = self.cost(slot, &envelope, payload.len())?;
        let (account, number) = (&mut self.pairs[slot].grant.account, Seq::of_head(head));
        let now = account.next;
        ensure(number.since(now) < account.limit.since(now) && account.affords(blocks))?;
        account.spend_blocks(blocks);
        if envelope.shape.kind() == Shape::MESSAGE && envelope.length != payload.len() as u64 {
            self.pairs[slot].assembly.number = number;
        }

        let mut flow = Flow::Continue;
        if number == now {
            self.pairs[slot].grant.account.next = now.plus(1);
            if envelope.shape.is_message() {
                flow = self.match_message(slot, &envelope, payload)?;
            } else {
                self.serve_access(slot, &envelope, payload)?;
            }
            self.take_early(slot)?;
        } else {
            let parcel = self.keep(slot, self.key(slot, &envelope), &envelope, payload, Keeping::Early);
            self.sequence_ring(slot)?.hold(now, number, parcel.ok_or(Violation)?).map_err(|_| Violation)?;
            self.pairs[slot].early += 1;
            self.count(Counter::Early, 1);
        }

        // An announcement under a tight grant may be a message that would have come whole.
        let pair = &mut self.pairs[slot];
        if pair.grant.is_low() || pair.grant.account.tight && envelope.shape.kind() == Shape::ANNOUNCE {
            (pair.review_due, pair.grant.low_blocks) = (true, 0);
            self.schedule(slot);
        }
        self.pairs[slot].update_gate();
        Ok(flow)
    }

    /// The blocks that a frame costs, if its envelope and payload agree.
    fn cost(&self, slot: Slot, envelope: &Envelope, payload: usize) -> Checked<usize> {
        let (pair, whole) = (&self.pairs[slot], envelope.length == payload as u64);
        let assembling = pair.assembly.remaining != 0;
        match envelope.shape.kind() {
            Shape::MESSAGE if whole => Ok(blocks_for(payload)),
            Shape::MESSAGE
                if pair.routes.are_ordered && !assembling && envelope.length > payload.max(INLINE) as u64 =>
            {
                usize::try_from(envelope.length).map(blocks_for).map_err(|_| Violation)
            }
            // On an ordered connection a put is never stored.
            Shape::PUT if whole => Ok(if pair.routes.ordered { 0 } else { blocks_for(payload) }),
            Shape::ANNOUNCE if payload == INLINE && envelope.token != 0 => Ok(0),
            Shape::ATOMIC if payload == INLINE => Ok(0),
            Shape::GET | Shape::ATTACH if payload == 0 && envelope.token != 0 => Ok(0),
            _ => Err(Violation),
        }
    }

    #[inline(always)]
    pub(super) fn key(&self, slot: Slot, envelope: &Envelope) -> Key {
        let pair = &self.pairs[slot];
        if envelope.shape.has(Shape::UNTAGGED) {
            Key { tag: pair.queue.into(), source: pair.live | UNTAGGED }
        } else {
            Key { tag: envelope.tag, source: pair.live }
        }
    }

    #[inline(always)]
    fn match_message(&mut self, slot: Slot, envelope: &Envelope, payload: Frame<'_>) -> Checked<Flow> {
        let key = self.key(slot, envelope);
        let receive = self.take_receive(key, envelope.length);
        self.last_was_unexpected = receive.is_none();
        let Some(id) = receive else {
            let parcel = self.keep(slot, key, envelope, payload, Keeping::Unexpected).ok_or(Violation)?;
            self.leave_unexpected(slot, parcel);
            return Ok(Flow::Continue);
        };
        self.note_match(id, key, envelope);
        if envelope.shape.kind() == Shape::ANNOUNCE {
            self.await_rest(slot, id, envelope, 0, payload.padded());
            return Ok(Flow::Continue);
        }
        self.unpack(id, 0, payload);
        if envelope.shape.has(Shape::LONG) || self.ops[id].flags.intersects(Flags::NOTIFY) {
            self.await_rest(slot, id, envelope, payload.len(), crate::link::Window::NONE);
        } else {
            self.ops[id].phase = Phase::Done;
        }
        Ok(if envelope.length > payload.len() as u64 { Flow::Continue } else { self.flow_after_match() })
    }

    #[inline(always)]
    fn leave_unexpected(&mut self, slot: Slot, parcel: Id<Parcel>) {
        self.store.unexpected.push(&mut self.store.parcels, parcel);
        self.count(Counter::Unexpected, 1);
        if self.is_unwanted(slot) {
            self.turn_away(parcel, Error::Disconnected);
        }
    }

    /// Lets the frames that were waiting for their turn take effect.
    fn take_early(&mut self, slot: Slot) -> Checked {
        while self.pairs[slot].early != 0 {
            let now = self.pairs[slot].grant.account.next;
            let Some(parcel) = self.sequence_ring(slot)?.take(now) else { break };
            self.pairs[slot].early -= 1;
            self.pairs[slot].grant.account.next = now.plus(1);
            let stored = &mut self.store.parcels[parcel];
            let (key, length) = (stored.key(), stored.length);
            if !stored.shape.is_message() {
                self.serve_stored_access(slot, parcel)?;
            } else if let Some(id) = self.take_receive(key, length) {
                self.deliver_parcel(id, parcel);
            } else {
                self.store.parcels[parcel].status = Keeping::Unexpected;
                self.leave_unexpected(slot, parcel);
            }
        }
        Ok(())
    }

    pub(super) fn early_slots(&mut self, slot: Slot) -> &mut [Id<Parcel>] {
        let depth = self.config.capacity.early as usize;
        &mut self.early[slot.index() as usize * depth..][..depth]
    }

    /// An ordered connection has no use for one.
    fn sequence_ring(&mut self, slot: Slot) -> Checked<SequenceRing<'_, Id<Parcel>>> {
        ensure(!self.pairs[slot].routes.ordered)?;
        SequenceRing::new(self.early_slots(slot)).map_err(|_| Violation)
    }
}
