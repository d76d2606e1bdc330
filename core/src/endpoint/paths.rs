//! Which paths a connection has, from the first that is dialled to the last that goes down.
//!
//! REQ offers further paths, and REP those that the passive side has an end for. The active side then has its
//! link try them, and RTU names those that really lead there.

use super::op::Phase;
use super::send::QUICK_HEADER;
use super::service::payload_room;
use super::{Endpoint, Engine, Slot};
use crate::Error;
use crate::connection::{Event, Message, State};
use crate::handshake::Handshake;
use crate::link::{Delivery, Joined, Link, MAX_PATHS, Owner, Path, Shortcut, Side, Usage};

impl<L: Link> Endpoint<'_, L> {
    /// Takes `first` as the connection's first path, and has the link offer more.
    pub(super) fn open_paths(&mut self, slot: Slot, first: Path, side: Side<'_>) {
        let info = self.link.info(first);
        self.engine.adopt_first_path(slot, first, info.delivery == Delivery::Lossy);
        let routes = &mut self.engine.pairs[slot].routes;
        let room = MAX_PATHS - usize::from(info.usage == Usage::Data);
        self.link.offer(&info, Owner(slot.index()), side, &mut |path| {
            routes.all().len() < room && routes.add(path)
        });
    }

    /// Keeps those of the offered paths that the peer's last offer has too. Says whether data can pass.
    pub(super) fn join_paths(&mut self, slot: Slot) -> Joined {
        let (routes, setup) = (&mut self.engine.pairs[slot].routes, &self.engine.setups[slot]);
        let (offered, mut is_trying) = (*routes, false);
        routes.count = 0;
        for &path in offered.all() {
            match self.link.join(path, &setup.their_offer) {
                Joined::No => self.link.close(path),
                joined => is_trying |= routes.add(path) && joined == Joined::Trying,
            }
        }
        match routes.count {
            _ if is_trying => Joined::Trying,
            0 if routes.is_broken || self.link.info(setup.first_path).usage == Usage::Setup => Joined::No,
            _ => Joined::Yes,
        }
    }

    /// Lets REP take effect, once the link has tried the paths that it offers. Returns whether it has.
    pub(super) fn take_reply(&mut self, slot: Slot) -> bool {
        let joined = self.join_paths(slot);
        self.engine.setups[slot].is_trying = joined == Joined::Trying;
        match joined {
            Joined::No => self.lack_paths(slot),
            Joined::Trying => self.engine.schedule(slot),
            Joined::Yes => _ = self.apply(slot, Event::Received(Message::Rep)),
        }
        joined != Joined::Trying
    }

    /// No path can carry data. After a lossy first path, a reliable one may still find some.
    pub(super) fn lack_paths(&mut self, slot: Slot) {
        if self.engine.setups[slot].is_lossy {
            self.lose(slot, Error::TimedOut);
        } else {
            self.end(slot, Event::Lost, Error::Unreachable);
        }
    }

    /// Decides what each path of a new connection is for.
    pub(super) fn settle_paths(&mut self, slot: Slot) {
        let engine = &mut self.engine;
        let (pair, setup) = (&mut engine.pairs[slot], &mut engine.setups[slot]);
        let (routes, first) = (&mut pair.routes, self.link.info(setup.first_path));
        // So far that can only be the first path, and the connection can do without it.
        let is_down = core::mem::take(&mut routes.is_broken);
        setup.wait = 0;
        if first.usage == Usage::Data && !is_down || routes.count == 0 {
            setup.has_first = !routes.add(setup.first_path);
        } else if core::mem::take(&mut setup.is_lossy) || first.is_transient || is_down {
            self.link.close(setup.first_path);
            setup.has_first = false;
        }
        let count = routes.all().len();
        for sorted in 0..count {
            let quickest =
                (sorted..count).min_by_key(|&index| self.link.info(routes.paths[index]).min_message);
            routes.paths.swap(sorted, quickest.unwrap_or(sorted));
        }
        let quickest = self.link.info(routes.paths[0]);
        routes.are_ordered = true;
        (routes.shortcut, routes.shortcut_from, routes.is_buffered) = (Shortcut::None, usize::MAX, false);
        let mut eager_limit = setup.their_eager_limit.min(engine.config.eager_limit) as usize;
        let (mut quick, mut lend_from) = (quickest.max_frame.saturating_sub(QUICK_HEADER), 0);
        for index in (0..count).rev() {
            let (path, info) = (routes.paths[index], self.link.info(routes.paths[index]));
            self.link.establish(path);
            routes.min_message[index] = u32::try_from(info.min_message).unwrap_or(u32::MAX);
            routes.is_buffered |= info.is_buffered;
            lend_from = lend_from.max(info.lend_from);
            if index != 0 {
                quick = quick.min(info.min_message.saturating_sub(1));
            }
            if info.delivery != Delivery::Ordered {
                routes.are_ordered = false;
                eager_limit = eager_limit.min(payload_room(info.max_frame));
            }
            if info.shortcut == Shortcut::Device || info.shortcut == Shortcut::Mapped && index == 0 {
                (routes.shortcut, routes.shortcut_path, routes.shortcut_from) =
                    (info.shortcut, path, info.shortcut_from);
            }
        }
        (routes.eager_limit, routes.lend_from) =
            (eager_limit as u32, lend_from.try_into().unwrap_or(u32::MAX));
        pair.quick = quick.min(eager_limit).min(routes.shortcut_from.min(lend_from).saturating_sub(1)) as u32;
        (pair.path, routes.ordered) = (routes.paths[0], count == 1 && routes.are_ordered);
    }

    pub(super) fn path_down(&mut self, slot: Slot, path: Path, cause: Error) {
        let (pair, setup) = (&mut self.engine.pairs[slot], &mut self.engine.setups[slot]);
        let (routes, carries_data) = (&mut pair.routes, pair.queue_pair.carries_data());
        let index = routes.all().iter().position(|&known| known == path);
        let was_closed = cause == Error::Disconnected;
        if pair.state == State::RepSent && (was_closed || setup.is_lossy && index.is_none()) {
            return self.await_rtu_elsewhere(slot, index, cause);
        }
        routes.down |= index.map_or(0, |index| 1 << index);
        if pair.state == State::Closed {
            self.release_paths(slot);
        } else if routes.down.trailing_ones() >= routes.count.into() || !carries_data {
            self.lose(slot, cause);
        } else if index.is_none() && cause != Error::PeerLost {
            // A witness that is dismissed or cut off says nothing of the peer.
            self.link.close(path);
            setup.has_first = false;
        } else if !(was_closed || core::mem::replace(&mut routes.is_broken, true)) {
            setup.start_timer(self.engine.config.max_retry);
            self.engine.schedule(slot);
        }
    }

    /// A path has ended before RTU, which another may still bring: the peer may hold the connection to be
    /// made. It has no credit yet, so nothing else can have been lost.
    fn await_rtu_elsewhere(&mut self, slot: Slot, offered: Option<usize>, cause: Error) {
        let (routes, setup) = (&mut self.engine.pairs[slot].routes, &mut self.engine.setups[slot]);
        if let Some(index) = offered {
            self.link.close(routes.paths[index]);
            routes.count -= 1;
            routes.paths[index] = routes.paths[usize::from(routes.count)];
        } else {
            (routes.is_broken, setup.is_overdue) = (true, false);
            setup.start_timer(self.engine.config.max_retry);
        }
        if routes.count == 0 && (routes.is_broken || setup.is_lossy) {
            self.lose(slot, cause);
        }
        self.engine.schedule(slot);
    }

    /// The other paths have had time to bring what the peer sent before one broke.
    pub(super) fn give_up_paths(&mut self, slot: Slot) {
        let (pair, setup) = (&self.engine.pairs[slot], &mut self.engine.setups[slot]);
        if pair.queue_pair.carries_data() {
            setup.wait = 0;
            pair.routes.all().iter().for_each(|&path| self.link.shut(path));
        } else if core::mem::replace(&mut setup.is_overdue, true) {
            self.lose(slot, Error::PeerLost);
        } else {
            // RTU may have come while the owner was busy.
            setup.start_timer(self.engine.config.first_retry);
        }
    }

    /// Closes a connection's paths, unless the peer may still be writing through the first of them.
    pub(super) fn release_paths(&mut self, slot: Slot) {
        let engine = &mut self.engine;
        if !engine.setups[slot].has_paths {
            return;
        }
        if engine.pairs[slot].state == State::Closed && engine.pairs[slot].busy != 0 {
            for id in engine.ops.touched() {
                if engine.ops[id].phase != Phase::Lent || engine.slot_of(id) != slot {
                } else if engine.pairs[slot].routes.down & 1 == 0 {
                    return self.link.shut(engine.pairs[slot].path);
                } else {
                    engine.complete(id, engine.cause(slot).into());
                }
            }
        }
        let (routes, setup) = (&mut engine.pairs[slot].routes, &mut engine.setups[slot]);
        let first = setup.has_first.then_some(&setup.first_path);
        routes.all().iter().chain(first).for_each(|&path| self.link.close(path));
        (routes.count, routes.down, routes.is_broken) = (0, 0, false);
        (setup.has_paths, setup.has_first, setup.is_trying) = (false, false, false);
        engine.schedule(slot);
    }
}

impl Engine<'_> {
    pub(super) fn adopt_first_path(&mut self, slot: Slot, path: Path, is_lossy: bool) {
        let setup = &mut self.setups[slot];
        (setup.first_path, setup.has_first, setup.has_paths, setup.is_lossy) = (path, true, true, is_lossy);
    }

    /// Takes what the peer's REQ or REP says of its end.
    pub(super) fn note_terms(&mut self, slot: Slot, theirs: &Handshake) {
        let setup = &mut self.setups[slot];
        (setup.their_first, setup.their_eager_limit) = (theirs.first.get(), theirs.eager_limit.get());
        (setup.their_data, setup.their_offer) = (theirs.private_data, theirs.offer);
        self.open_accounts(slot);
    }
}
