//! What an endpoint keeps for each connection while it carries data.

use zerocopy::FromZeros;

use super::directory::Known;
use super::op::{Op, Phase};
use super::parcel::Parcel;
use super::{Engine, Slot};
use crate::blocks::Cursor;
use crate::credit::{Account, Grant};
use crate::handshake::Tally;
use crate::link::{MAX_PATHS, Path, Shortcut};
use crate::sequence::Seq;
use crate::table::{Id, Linked, Links, List};
use crate::{Outcome, connection, queue_pair};

/// A queue pair. Short messages in either direction touch only its first cache line.
#[derive(FromZeros)]
#[repr(C, align(64))]
pub(super) struct Pair {
    /// The peer's handle while a send may go straight to the link, else zero.
    pub(super) open: u32,
    /// The peer's handle while receives may name it, else zero.
    pub(super) live: u32,
    /// The longest message that goes whole on the first path.
    pub(super) quick: u32,
    /// The first of [`Routes::paths`].
    pub(super) path: Path,
    /// What the peer lets us send.
    pub(super) allowance: Account,
    /// What we let it send.
    pub(super) grant: Grant,

    pub(super) state: connection::State,
    pub(super) queue_pair: queue_pair::State,
    pub(super) routes: Routes,
    /// The receive queue of its untagged messages.
    pub(super) queue: u32,
    /// Its frames in the store, and how many of those came early.
    pub(super) held: u32,
    pub(super) early: u32,
    pub(super) assembly: Assembly,
    /// Its working operations, and those among them in each [`Phase`] that has a list.
    pub(super) busy: u32,
    pub(super) lists: [List<Op>; Phase::LISTS],
    /// The peer's requests that are still to be answered.
    pub(super) answers: List<Parcel>,
    pub(super) acks: Acks,
    pub(super) remote: RemoteOrder,
    /// A bit for each inbound ticket that we, and that the peer, may still use.
    pub(super) our_tickets: u32,
    pub(super) their_tickets: u32,
    /// Control frames other than credit, for the tally in DREQ and DREP.
    pub(super) control_sent: u32,
    pub(super) control_received: u32,
    /// How many frames in a row, up to the tally `courteous_at`, carried no data.
    pub(super) courtesies: u32,
    pub(super) courteous_at: Tally,
    /// On a buffered connection: counts the batches, and whether the open one has frames.
    pub(super) batch: u32,
    pub(super) has_backlog: bool,
    pub(super) review_due: bool,
    /// The send queue has run out of the last credit.
    pub(super) stalled: bool,
    /// The owner has asked to disconnect.
    pub(super) leaving: bool,
    pub(super) is_scheduled: bool,
    pub(super) links: Links<Known>,
}

/// A connection's data paths, quickest first. Until it is made, those that are on offer.
#[derive(Clone, Copy, FromZeros)]
pub(super) struct Routes {
    pub(super) paths: [Path; MAX_PATHS],
    pub(super) min_message: [u32; MAX_PATHS],
    pub(super) count: u8,
    /// A bit for each path that is down.
    pub(super) down: u8,
    /// Some path has broken, and the connection's timer runs for what the others may still bring.
    pub(super) is_broken: bool,
    /// The path that took the last fragment.
    pub(super) turn: u8,
    /// There is one path, and it keeps order.
    pub(super) ordered: bool,
    /// Each path keeps order, so an eager message can go in fragments on the first.
    pub(super) are_ordered: bool,
    pub(super) is_buffered: bool,
    pub(super) lend_from: u32,
    pub(super) shortcut: Shortcut,
    pub(super) shortcut_path: Path,
    pub(super) shortcut_from: usize,
    pub(super) eager_limit: u32,
}

impl Routes {
    pub(super) fn all(&self) -> &[Path] {
        &self.paths[..usize::from(self.count).min(MAX_PATHS)]
    }

    pub(super) fn add(&mut self, path: Path) -> bool {
        let room = self.paths.get_mut(usize::from(self.count));
        self.count += u8::from(room.is_some());
        room.map(|room| *room = path).is_some()
    }

    /// The paths that a message of this length may use.
    pub(super) fn for_length(&self, len: u64) -> &[Path] {
        let further =
            self.min_message[1..self.all().len().max(1)].iter().filter(|&&min| u64::from(min) <= len);
        &self.paths[..=further.count()]
    }
}

/// The message whose further fragments are on their way. With neither target, they are dropped.
#[derive(Clone, Copy, FromZeros)]
pub(super) struct Assembly {
    pub(super) remaining: usize,
    pub(super) number: Seq,
    pub(super) receive: Id<Op>,
    pub(super) parcel: Id<Parcel>,
    pub(super) cursor: Cursor,
}

impl Assembly {
    pub(super) const IDLE: Self = Self {
        remaining: 0,
        number: Seq::new(0),
        receive: Id::NONE,
        parcel: Id::NONE,
        cursor: Cursor::NOWHERE,
    };
}

/// What each side knows of the frames that the other has taken.
#[derive(Clone, Copy, FromZeros)]
pub(super) struct Acks {
    /// The peer has taken our frames before this one.
    pub(super) acked: Seq,
    /// We want to hear of our frames before this one, and have yet to say so.
    pub(super) wanted: Seq,
    pub(super) must_ask: bool,
    pub(super) is_waiting: bool,
    /// We have told the peer of its frames before this one.
    pub(super) reported: Seq,
    /// The peer wants to hear of its frames before this one.
    pub(super) owed: Seq,
    pub(super) is_owed: bool,
    pub(super) must_send_credit: bool,
    pub(super) credits_sent: u32,
    pub(super) last_credit: u32,
}

/// What fence and flush need to know.
#[derive(Clone, Copy, FromZeros)]
pub(super) struct RemoteOrder {
    /// Unfinished remote accesses, and those among them that have left and await a reply or a device.
    pub(super) accesses: u32,
    pub(super) in_flight: u32,
    /// Fences not yet passed: one for each marked access, and one for `fence_next`.
    pub(super) fences: u32,
    pub(super) fence_next: bool,
    /// Writes went as frames, the last of them before `written`, and are not acknowledged.
    pub(super) dirty: bool,
    pub(super) written: Seq,
    /// Some of those, before `barrier`, precede a fence, so no shortcut may overtake them.
    pub(super) barred: bool,
    pub(super) barrier: Seq,
    /// The writes by frames since the last flush. If that followed a single one, the next asks for its
    /// acknowledgement at once, which spares a doorbell.
    pub(super) writes: u8,
    pub(super) asks_ahead: bool,
    /// Why a write of ours failed, until a flush reports it.
    pub(super) failure: Outcome,
    pub(super) refusals_heard: u32,
    /// The peer's writes that we refused.
    pub(super) refusals: u32,
    pub(super) last_refusal: Outcome,
    pub(super) refused_last_put: bool,
}

impl Linked<Known> for Pair {
    fn links(&mut self) -> &mut Links<Known> {
        &mut self.links
    }
}

impl Pair {
    pub(super) fn first_in(&self, phase: Phase) -> Option<Id<Op>> {
        self.lists[phase.list()?].first()
    }

    pub(super) fn note_control_sent(&mut self) {
        self.control_sent = self.control_sent.wrapping_add(1);
    }

    pub(super) fn sent(&self) -> Tally {
        Tally { numbered: self.allowance.next.number().into(), control: self.control_sent.into() }
    }

    pub(super) fn received(&self) -> Tally {
        Tally { numbered: self.grant.account.next.number().into(), control: self.control_received.into() }
    }

    /// Records a frame that carried no data, and that the tally counts if it is `tallied`.
    pub(super) fn note_courtesy(&mut self, tallied: bool) {
        self.courtesies = self.trailing_courtesies().saturating_add(1);
        self.control_sent = self.control_sent.wrapping_add(tallied.into());
        self.courteous_at = self.sent();
    }

    /// How many of the last frames sent a closing endpoint need not see taken.
    pub(super) fn trailing_courtesies(&self) -> u32 {
        if self.courteous_at == self.sent() { self.courtesies } else { 0 }
    }

    /// A send may skip the queue only while that is empty, and no other path can hold an earlier frame.
    pub(super) fn update_open(&mut self) {
        let open =
            self.queue_pair == queue_pair::State::ReadyToSend && self.first_in(Phase::Queued).is_none();
        let is_behind = self.has_backlog && self.routes.count > 1;
        self.open = if open && !self.leaving && !is_behind { self.live } else { 0 };
    }

    /// The first of the peer's frames that has not wholly taken effect.
    pub(super) fn taken(&self) -> Seq {
        let (next, Assembly { remaining, number, .. }) = (self.grant.account.next, self.assembly);
        if remaining != 0 && next.has_reached(number) { number } else { next }
    }

    /// Decides which frame next leaves the quick path: any while some wait out of order.
    pub(super) fn update_gate(&mut self) {
        let grant = &mut self.grant;
        grant.gate = match (self.early, self.review_due) {
            (0, false) => grant.review_at,
            (0, true) => grant.account.limit,
            _ => grant.account.next,
        };
    }

    /// Makes sure that the peer will report on all that we have sent so far.
    pub(super) fn want_ack(&mut self) {
        let acks = &mut self.acks;
        acks.must_ask |= !(acks.is_waiting && acks.wanted == self.allowance.next);
        (acks.wanted, acks.is_waiting) = (self.allowance.next, true);
    }

    /// Whether it has anything to send, now or once the link has room or the peer gives credit.
    pub(super) fn has_output(&self) -> bool {
        let sending = [Phase::Queued, Phase::Replying, Phase::Streaming, Phase::Copying];
        self.queue_pair.carries_data()
            && (self.has_backlog || self.review_due || self.acks.must_send_credit || self.acks.is_owed)
            || self.state.transmits()
                && (self.acks.must_ask
                    || !self.answers.is_empty()
                    || sending.into_iter().any(|phase| self.first_in(phase).is_some()))
    }
}

impl Engine<'_> {
    /// Has the next progress call look at a connection.
    #[inline(never)]
    pub(super) fn schedule(&mut self, slot: Slot) {
        if !core::mem::replace(&mut self.pairs[slot].is_scheduled, true) {
            self.scheduled.push(&mut self.pairs, slot);
        }
    }

    /// The connections that are scheduled.
    pub(super) fn each_scheduled(&self) -> impl Iterator<Item = Slot> {
        core::iter::successors(self.scheduled.first(), |&slot| self.pairs[slot].links.next.get())
    }
}
