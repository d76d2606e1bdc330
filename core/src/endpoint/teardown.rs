//! How connections end, and what becomes of the work and the messages that they leave.

use super::connect::UNTIL_ESTABLISHED;
use super::directory::Listed;
use super::op::{Flags, Marks, Op, Phase};
use super::pair::Assembly;
use super::parcel::{Keeping, Parcel};
use super::rendezvous::Chunks;
use super::{Endpoint, Engine, Slot};
use crate::connection::{Event, State};
use crate::link::{Direction, Link, Shortcut};
use crate::table::Id;
use crate::wire::Shape;
use crate::{Counter, Error, Outcome, queue_pair};

impl<L: Link> Endpoint<'_, L> {
    /// Starts to disconnect from every peer, and refuses new ones. Operations that were started go on, but
    /// messages with no receive are dropped. Keep making progress until [`Self::is_closed`].
    pub fn close(&mut self) {
        self.engine.closing = true;
        for slot in self.engine.directory.slots() {
            if self.engine.pairs[slot].state != State::Idle {
                self.leave(slot);
            }
        }
        self.engine.turn_away_all(None);
    }

    /// Whether no connection is left: each peer has acknowledged all that was sent to it, or is lost.
    pub fn is_closed(&self) -> bool {
        self.engine.in_use == 0
    }

    /// Ends every connection now, and completes every operation but those of [`Self::lends_memory`].
    pub fn abort(&mut self) {
        self.engine.closing = true;
        // The sentinel stands for any source, and none is left.
        self.engine.pairs[Id::NONE].live = u32::MAX;
        for slot in self.engine.directory.slots() {
            self.end(slot, Event::Lost, Error::Disconnected);
        }
        for id in self.engine.ops.touched() {
            if self.engine.ops[id].phase == Phase::Posted {
                self.engine.unpost(id, Error::Cancelled);
            }
        }
    }

    /// Whether a device or a peer may still write to the buffer of some operation. Such an operation
    /// completes only when the link reports that it has stopped, even if its connection has ended.
    pub fn lends_memory(&self) -> bool {
        self.engine.ops.touched().any(|id| matches!(self.engine.ops[id].phase, Phase::Device | Phase::Lent))
    }

    /// Starts a graceful disconnect. A connection that is still being made first carries its sends.
    pub(super) fn leave(&mut self, slot: Slot) {
        self.engine.pairs[slot].leaving = true;
        self.engine.schedule(slot);
        if !matches!(self.engine.pairs[slot].state, State::ReqSent | State::RepSent) {
            self.apply(slot, Event::Disconnect);
        }
        self.serve(slot);
    }

    /// Applies an event that ends a connection for this cause.
    pub(super) fn end(&mut self, slot: Slot, event: Event, cause: Error) {
        let pair = &self.engine.pairs[slot];
        if pair.state.on(event).is_ok() && pair.queue_pair != queue_pair::State::Error {
            self.engine.setups[slot].cause = cause.into();
        }
        self.apply(slot, event);
    }

    /// Ends a connection for a cause that a link or a faulty peer has given. During set-up that may only be
    /// a request that crossed ours, met a full backlog or took a dead way, so the address is dialled again:
    /// that fails if nobody is there.
    pub(super) fn lose(&mut self, slot: Slot, cause: Error) {
        let (state, setup) = (self.engine.pairs[slot].state, &mut self.engine.setups[slot]);
        let has_hung_up = matches!(cause, Error::PeerLost | Error::Disconnected);
        let is_passing = has_hung_up || cause == Error::TimedOut;
        let may_answer = has_hung_up || is_passing && !setup.is_redialled;
        setup.was_reached |= has_hung_up;
        if self.engine.directory[slot].has_address
            && (state == State::RepSent || state == State::ReqSent && may_answer)
        {
            self.release_paths(slot);
            self.engine.setups[slot].start_timer(self.engine.config.first_retry);
            self.apply(slot, Event::Interrupted);
            return;
        }
        let cause = match state {
            // A peer that hangs up after its goodbye has merely not waited for the last word.
            State::DreqReceived | State::DrepReceived if is_passing => Error::Disconnected,
            _ if is_passing || cause == Error::Unreachable && setup.was_reached => Error::PeerLost,
            _ => cause,
        };
        self.end(slot, Event::Lost, cause);
    }

    /// Completes the operations of a connection whose queue pair has just failed.
    pub(super) fn flush_connection(&mut self, slot: Slot, was: queue_pair::State) {
        let cause = self.engine.cause(slot);
        if was.carries_data() {
            self.engine.budget.close(&mut self.engine.pairs[slot].grant);
        }
        if cause != Error::Disconnected && cause != Error::Rejected {
            self.engine.count(Counter::PeersLost, 1);
        }
        self.engine.end_batch(slot, cause.into());
        // A closed path may linger. The peer must not reach our memory meanwhile if it is faulty, or if it
        // may still read a buffer that is about to be given back.
        let pair = &self.engine.pairs[slot];
        if pair.state == State::Closed
            && pair.routes.shortcut == Shortcut::Device
            && (cause == Error::Protocol || pair.busy != 0)
        {
            self.link.shut(pair.routes.shortcut_path);
        }
        while let Some(id) = self.engine.pairs[slot].first_in(Phase::Watching) {
            let in_vain =
                cause != Error::Disconnected || self.engine.ops[id].pattern.tag == UNTIL_ESTABLISHED;
            self.engine.complete(id, if in_vain { cause.into() } else { Outcome::OK });
        }
        if self.engine.pairs[slot].busy != 0 || !self.engine.posted.is_empty() {
            for id in self.engine.ops.touched() {
                if self.engine.slot_of(id) == slot {
                    self.flush_op(slot, id, cause);
                }
            }
        }
        self.engine.flush_store(slot, cause);
    }

    fn flush_op(&mut self, slot: Slot, id: Id<Op>, cause: Error) {
        let Op { phase, flags, .. } = self.engine.ops[id];
        if phase == Phase::Posted {
            self.engine.unpost(id, cause);
        } else if flags.contains(Flags::WORKING) && phase != Phase::Device {
            let settled = self.engine.work[id].marks.contains(Marks::SETTLED);
            if !settled && self.is_being_written(slot, id) {
                self.engine.move_to(id, Phase::Lent);
            } else {
                self.withdraw_and_complete(slot, id, if settled { Outcome::OK } else { cause.into() });
            }
        }
    }

    /// Takes back the rest of a shared copy, and says whether the sender may be in the middle of a chunk.
    fn is_being_written(&self, slot: Slot, id: Id<Op>) -> bool {
        let (work, routes) = (&self.engine.work[id], &self.engine.pairs[slot].routes);
        let helped = work.marks.contains(Marks::HELPED) && routes.down & 1 == 0;
        let ticket = helped.then(|| self.link.ticket(routes.shortcut_path, Direction::Inbound, work.ticket));
        ticket.flatten().is_some_and(|ticket| ticket.revoke() < Chunks::of(work.total).count())
    }
}

impl Engine<'_> {
    /// Why a connection takes no more work.
    pub(super) fn cause(&self, slot: Slot) -> Error {
        self.setups[slot].cause.result().err().unwrap_or(Error::Disconnected)
    }

    /// Whole messages stay for their receives. Whatever needs the peer goes.
    fn flush_store(&mut self, slot: Slot, cause: Error) {
        while let Some(id) = self.pairs[slot].answers.first() {
            self.drop_answer(slot, id);
        }
        if core::mem::take(&mut self.pairs[slot].early) != 0 {
            self.early_slots(slot).fill(Id::NONE);
        }
        let partial = core::mem::replace(&mut self.pairs[slot].assembly, Assembly::IDLE).parcel;
        for id in self.parcels_of(Some(slot)) {
            let Parcel { status, shape, source, .. } = self.store.parcels[id];
            if self.slot_in(source) != slot {
                continue;
            }
            let is_whole = shape.kind() == Shape::MESSAGE && id != partial;
            match status {
                Keeping::Early => self.discard(id),
                Keeping::Unexpected | Keeping::Claimed if is_whole => self.store.parcels[id].token = 0,
                Keeping::Unexpected => {
                    self.store.parcels[id].token = 0;
                    self.turn_away(id, cause);
                }
                Keeping::Claimed => {
                    self.drop_payload(slot, id);
                    let parcel = &mut self.store.parcels[id];
                    (parcel.status, parcel.data) = (Keeping::Orphaned, Outcome::from(cause).code().into());
                }
                _ => {}
            }
        }
    }

    /// The parcels among which are those of one connection, or of all.
    fn parcels_of(&self, slot: Option<Slot>) -> impl Iterator<Item = Id<Parcel>> + use<> {
        let has_any = slot.is_none_or(|slot| self.pairs[slot].held != 0);
        self.store.parcels.touched().take_while(move |_| has_any)
    }

    /// Drops the unexpected messages of one connection, or of all.
    pub(super) fn turn_away_all(&mut self, slot: Option<Slot>) {
        for id in self.parcels_of(slot) {
            let Parcel { status, source, .. } = self.store.parcels[id];
            if status == Keeping::Unexpected && slot.is_none_or(|slot| self.slot_in(source) == slot) {
                self.turn_away(id, Error::Disconnected);
            }
        }
    }

    /// Lets the slot of a finished connection be reused, unless the owner holds its handle.
    pub(super) fn depart_if_finished(&mut self, slot: Slot) {
        let pair = &self.pairs[slot];
        if pair.state == State::Closed
            && pair.held | pair.busy == 0
            && !self.setups[slot].has_paths
            && !self.directory[slot].kept
        {
            self.directory.list(slot, Listed::Departed);
        }
    }
}
