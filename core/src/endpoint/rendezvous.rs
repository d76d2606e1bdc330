//! Moving an announced message once it has matched.
//!
//! The receiver chooses the way. If it can map the sender's buffer it copies directly, and lets the sender
//! help if its own buffer can be mapped too. If a device can read the buffer, that does. Otherwise it
//! clears the sender to stream fragments.

use core::ops::Range;

use super::op::{Flags, Kind, Marks, Op, Phase, Reply, Work};
use super::service::{Blocked, Step};
use super::{Endpoint, Engine, Request, Slot};
use crate::buffer::Way;
use crate::link::{Custody, Direction, Exposure, Link, Shortcut, Transfer, TransferId, Window};
use crate::matching::UNTAGGED;
use crate::table::Id;
use crate::ticket::TICKETS;
use crate::wire::{Clear, Control, Copied, Data, Finished, Recall};
use crate::{Access, Counter, Error, Outcome};

/// A chunk is long enough to be worth a ticket's cache miss, and short enough to keep progress calls brief.
const MIN_CHUNK: u64 = 16 << 10;
const MAX_CHUNK: u64 = 256 << 10;

/// How both sides cut up a shared copy.
pub(super) struct Chunks {
    total: u64,
    size: u64,
}

impl Chunks {
    pub(super) fn of(total: u64) -> Self {
        let size = (total / 2).clamp(MIN_CHUNK, MAX_CHUNK).max(total >> 15);
        Self { total, size: size.next_multiple_of(4096) }
    }

    pub(super) fn count(&self) -> u16 {
        self.total.div_ceil(self.size) as u16
    }

    /// The bytes of a chunk, none if the peer has put a wrong number in the ticket.
    fn range(&self, chunk: u16) -> Range<u64> {
        let start = u64::from(chunk).saturating_mul(self.size).min(self.total);
        start..start + self.size.min(self.total - start)
    }
}

impl<L: Link> Endpoint<'_, L> {
    pub(super) fn send_reply(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let (op, Work { reply, token, total, moved, ticket, .. }) =
            (&self.engine.ops[id], &self.engine.work[id]);
        let (token, total, moved, ticket) = (*token, *total, *moved, *ticket);
        match reply {
            Reply::Fetch => self.choose_way(slot, id)?,
            Reply::Confirm => {
                let truncated = op.outcome == Error::Truncated.into();
                let outcome = if truncated { Outcome::OK } else { op.outcome };
                self.send_control(slot, &Finished { token: token.into(), value: 0.into(), outcome })?;
                self.engine.join_batch(slot, id);
                self.engine.ops[id].flags |= Flags::CONFIRMED;
                self.engine.work[id].marks.remove(Marks::CONFIRM);
                self.engine.move_to(id, Phase::Waiting);
                self.engine.check_received(id);
            }
            Reply::Copied => {
                self.send_control(slot, &Copied { receive: token.into(), bytes: moved.into(), ticket })?;
                if moved == total || self.engine.work[id].marks.contains(Marks::SETTLED) {
                    self.engine.complete(id, Outcome::OK);
                } else {
                    self.engine.move_to(id, Phase::Waiting);
                }
            }
            Reply::Recall => {
                let (tag, untagged) = (op.pattern.tag.into(), (op.pattern.source & UNTAGGED != 0).into());
                self.send_control(
                    slot,
                    &Recall { send: self.engine.request(id).bits().into(), tag, untagged },
                )?;
                self.engine.move_to(id, Phase::Waiting);
            }
            Reply::Withdraw => self.withdraw_and_complete(slot, id, Outcome::OK),
        }
        Ok(())
    }

    pub(super) fn withdraw_and_complete(&mut self, slot: Slot, id: Id<Op>, outcome: Outcome) {
        if self.engine.work[id].marks.contains(Marks::EXPOSED) {
            self.link.withdraw(self.engine.pairs[slot].routes.shortcut_path, self.engine.work[id].window);
        }
        self.engine.complete(id, outcome);
    }

    fn choose_way(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let Work { total, window, .. } = self.engine.work[id];
        let routes = &self.engine.pairs[slot].routes;
        let (path, shortcut) =
            (routes.shortcut_path, window.get().map_or(Shortcut::None, |_| routes.shortcut));
        if total == 0 {
            self.engine.work[id].marks |= Marks::CONFIRM;
            self.engine.move_to(id, Phase::Waiting);
            self.engine.check_received(id);
        } else if shortcut == Shortcut::Mapped
            && self.link.view(path, window, total as usize, Access::READ).is_some()
        {
            self.ask_for_help(slot, id)?;
            self.engine.work[id].marks.remove(Marks::CONFIRM);
            self.engine.move_to(id, Phase::Copying);
        } else if !(shortcut == Shortcut::Device && self.start_transfer(slot, id, Access::READ)?) {
            self.send_clear(slot, id, Window::NONE, 0)?;
            self.engine.work[id].marks |= Marks::EXPECTS_DATA;
            self.engine.move_to(id, Phase::Waiting);
        }
        Ok(())
    }

    fn send_clear(&mut self, slot: Slot, id: Id<Op>, window: Window, ticket: u8) -> Step {
        let (Work { token, total, .. }, receive) =
            (&self.engine.work[id], self.engine.request(id).bits().into());
        self.send_control(
            slot,
            &Clear { send: (*token).into(), receive, length: (*total).into(), window, ticket },
        )
    }

    /// Offers the sender a share of a direct copy, if that is possible and worthwhile.
    fn ask_for_help(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let (pair, op, total) = (&self.engine.pairs[slot], &self.engine.ops[id], self.engine.work[id].total);
        let (path, chunks) = (pair.routes.shortcut_path, Chunks::of(total).count());
        if chunks < 2 || op.flags.contains(Flags::INDIRECT) {
            return Ok(());
        }
        let number = (pair.our_tickets | pair.their_tickets).trailing_ones() as u8;
        if number >= TICKETS {
            // A ticket may come free while the copies ahead are made. With none ahead, do it alone.
            return if pair.first_in(Phase::Copying).is_some() { Err(Blocked) } else { Ok(()) };
        }
        let window = self.link.expose(path, op.start, total as usize, Exposure::Message(Access::WRITE));
        let Some((window, ticket)) = window.zip(self.link.ticket(path, Direction::Inbound, number)) else {
            return Ok(());
        };
        ticket.issue(chunks);
        self.send_clear(slot, id, window, number)?;
        let (pair, work) = (&mut self.engine.pairs[slot], &mut self.engine.work[id]);
        pair.our_tickets |= 1 << number;
        pair.their_tickets |= 1 << number;
        (work.ticket, work.marks) = (number, work.marks | Marks::TICKETED | Marks::HELPED);
        Ok(())
    }

    /// Hands an operation to the path's device. Returns false if frames must do instead.
    pub(super) fn start_transfer(&mut self, slot: Slot, id: Id<Op>, access: Access) -> Result<bool, Blocked> {
        let (op, work) = (&self.engine.ops[id], &self.engine.work[id]);
        if op.flags.contains(Flags::INDIRECT) {
            return Ok(false);
        }
        let (window, local, len) = (work.window.plus(work.offset), op.start, work.total as usize);
        let transfer =
            Transfer { id: TransferId(self.engine.request(id).bits()), access, window, local, len };
        // SAFETY: the buffer is lent until the operation completes, which only the link's report lets it do.
        match unsafe { self.link.transfer(self.engine.pairs[slot].routes.shortcut_path, transfer) } {
            Ok(custody) => self.engine.work[id].marks.set(Marks::COPIED, custody == Custody::Owner),
            Err(Error::Busy) => return Err(Blocked),
            Err(_) => return Ok(false),
        }
        self.engine.move_to(id, Phase::Device);
        Ok(true)
    }

    /// Sends one fragment of a cleared message, on the next path that has room.
    pub(super) fn stream(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let Work { token, total, moved, marks, .. } = self.engine.work[id];
        let (routes, header) =
            (self.engine.pairs[slot].routes, Data { receive: token.into(), offset: moved.into() }.header());
        let paths = routes.for_length(total);
        let mut turns = (1..=paths.len()).map(|step| (usize::from(routes.turn) + step) % paths.len());
        let turn = turns.find(|&turn| self.send_or_lend(paths[turn], &header, id).is_ok()).ok_or(Blocked)?;
        self.engine.pairs[slot].routes.turn = turn as u8;
        self.engine.pairs[slot].note_control_sent();
        if self.engine.work[id].moved < total {
        } else if marks.contains(Marks::UNTIL_DELIVERED) {
            self.engine.move_to(id, Phase::Waiting);
        } else {
            self.withdraw_and_complete(slot, id, Outcome::OK);
        }
        Ok(())
    }

    /// Copies one chunk between the two buffers, on either side, or ends this side's share.
    pub(super) fn copy_chunk(&mut self, slot: Slot, id: Id<Op>) -> Step {
        let Work { kind, marks, ticket, total, moved, window, .. } = self.engine.work[id];
        let (path, receiving) = (self.engine.pairs[slot].routes.shortcut_path, kind == Kind::Receive);
        let (access, way) = if receiving { (Access::READ, Way::Unpack) } else { (Access::WRITE, Way::Pack) };
        let theirs = self.link.view(path, window, total as usize, access);
        let range = theirs.and_then(|_| match (receiving, marks.contains(Marks::TICKETED)) {
            (true, false) => Some(moved..total.min(moved + MAX_CHUNK)),
            (true, true) => self
                .link
                .ticket(path, Direction::Inbound, ticket)?
                .take_front()
                .map(|n| Chunks::of(total).range(n)),
            (false, _) => self
                .link
                .ticket(path, Direction::Outbound, ticket)?
                .take_back()
                .map(|n| Chunks::of(total).range(n)),
        });
        let Some((theirs, range)) =
            theirs.zip(range.filter(|range| (1..=total - moved).contains(&(range.end - range.start))))
        else {
            self.engine.end_share(slot, id);
            return Ok(());
        };
        let (offset, len) = (range.start as usize, (range.end - range.start) as usize);
        // SAFETY: the range is within `total`, which is within both this operation's buffer and the view.
        unsafe { self.engine.move_bytes(id, way, offset, theirs.add(offset), len) };
        // A sender that gave up meanwhile may have reused its buffer. Its path then goes down.
        if !receiving || self.link.view(path, window, total as usize, access).is_some() {
            self.engine.work[id].moved += len as u64;
            self.engine.work[id].marks.set(Marks::CONFIRM, receiving);
            self.engine.count(Counter::BytesDirect, len as u64);
        }
        if self.engine.work[id].moved == total {
            self.engine.end_share(slot, id);
        }
        Ok(())
    }
}

impl Engine<'_> {
    /// The sender reports its share. The receiver confirms, unless the sender copied it all and knows.
    fn end_share(&mut self, slot: Slot, id: Id<Op>) {
        let work = &mut self.work[id];
        if work.kind == Kind::Send {
            return self.reply(id, Reply::Copied);
        }
        if work.marks.contains(Marks::TICKETED) {
            self.pairs[slot].our_tickets &= !(1 << work.ticket);
        }
        if work.marks.contains(Marks::CONFIRM) {
            self.reply(id, Reply::Confirm);
        } else {
            self.move_to(id, Phase::Waiting);
        }
        self.check_received(id);
    }

    pub(super) fn end_transfer(&mut self, transfer: TransferId, result: Result<(), Error>) {
        let Some(id) =
            self.op(Request::from_bits(transfer.0)).filter(|&id| self.ops[id].phase == Phase::Device)
        else {
            return;
        };
        if result.is_err() && self.ops[id].flags.contains(Flags::DETACHED) {
            let slot = self.slot_of(id);
            self.pairs[slot].remote.failure = result.into();
        }
        let work = &mut self.work[id];
        if work.kind == Kind::Receive && result.is_ok() {
            self.counters.add(Counter::BytesDirect, work.total);
        }
        if work.kind != Kind::Receive || !self.pairs[self.slot_of(id)].queue_pair.carries_data() {
            return self.complete(id, result.into());
        }
        if let Err(error) = result {
            self.ops[id].outcome = error.into();
        }
        let work = &mut self.work[id];
        (work.moved, work.marks) = (work.total, work.marks | Marks::CONFIRM | Marks::SETTLED);
        self.reply(id, Reply::Confirm);
    }
}
