//! Drives each connection's state machine: its frames and its timer.

use core::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::connect::UNTIL_ESTABLISHED;
use super::directory::Listed;
use super::op::Phase;
use super::pair::Pair;
use super::service::emit;
use super::{Endpoint, Engine, Slot};
use crate::connection::{Event, Message, State};
use crate::credit::{Account, Grant};
use crate::handshake::{Handshake, PrivateData, Tally, keyed_hash};
use crate::link::{Call, Link, Offer, Owner, Path, Side};
use crate::table::Linked;
use crate::{Counter, Error, Outcome, Secret, queue_pair};

/// What a connection needs only while it is made or ended.
#[derive(FromZeros)]
pub(super) struct Setup {
    pub(super) key: Secret,
    pub(super) active_nonce: u64,
    pub(super) passive_nonce: u64,
    pub(super) port: u32,
    /// The path that sets the connection up. It is open while `has_first`, or as one of the routes.
    pub(super) first_path: Path,
    pub(super) has_first: bool,
    pub(super) has_paths: bool,
    /// Connection frames may be lost. Once the connection is made, they take a data path and cannot.
    pub(super) is_lossy: bool,
    /// REP has come, and the link is trying the paths that it offers.
    pub(super) is_trying: bool,
    /// REQ or REP is still in the first path's batch.
    pub(super) must_ring: bool,
    /// The first path was dialled as [`Call::Again`], so its silence means that nobody is there.
    pub(super) is_redialled: bool,
    /// The time for RTU to outlive the first path is up, but for one more poll.
    pub(super) is_overdue: bool,
    /// An earlier attempt found the peer there.
    pub(super) was_reached: bool,
    /// The frame to send next, as a [`Message`] or zero.
    owed: u8,
    /// Why the connection has ended.
    pub(super) cause: Outcome,
    pub(super) was_established: bool,
    /// It is a caller that the owner has not answered.
    pub(super) is_undecided: bool,
    /// The timer's length in microseconds, or zero if it is off; and when it ends, or zero until the next
    /// tick.
    pub(super) wait: u32,
    deadline: u64,
    pub(super) their_first: u32,
    pub(super) their_eager_limit: u32,
    pub(super) their_tally: Tally,
    pub(super) our_data: PrivateData,
    pub(super) their_data: PrivateData,
    pub(super) their_offer: Offer,
}

impl Setup {
    pub(super) fn start_timer(&mut self, wait: Duration) {
        (self.wait, self.deadline) = ((wait.as_micros() as u32).max(1), 0);
    }
}

impl<L: Link> Endpoint<'_, L> {
    /// Runs the timers. `now` counts from any fixed moment and never goes back. Returns whether any ran out.
    pub fn tick(&mut self, now: Duration) -> bool {
        let mut any = false;
        let (now, mut next) = (now.as_micros() as u64, self.engine.scheduled.first());
        while let Some(slot) = next {
            let setup = &mut self.engine.setups[slot];
            if setup.wait != 0 && setup.deadline == 0 {
                setup.deadline = now.saturating_add(setup.wait.into());
            } else if setup.wait != 0 && setup.deadline <= now {
                setup.start_timer(
                    Duration::from_micros(2 * u64::from(setup.wait)).min(self.engine.config.max_retry),
                );
                setup.deadline = now.saturating_add(setup.wait.into());
                self.time_out(slot);
                any = true;
            }
            next = self.engine.pairs[slot].links.next.get();
        }
        any
    }

    /// When [`Self::tick`] is next needed, on its clock. It may be in the past.
    pub fn next_deadline(&self) -> Option<Duration> {
        let setups = self.engine.each_scheduled().map(|slot| &self.engine.setups[slot]);
        setups.filter(|setup| setup.wait != 0).map(|setup| setup.deadline).min().map(Duration::from_micros)
    }

    fn time_out(&mut self, slot: Slot) {
        if self.engine.pairs[slot].routes.is_broken {
            self.give_up_paths(slot);
        } else if self.apply(slot, Event::Timeout) && self.engine.setups[slot].owed != 0 {
            self.engine.count(Counter::Retries, 1);
        }
    }

    /// Starts an idle connection.
    #[cold]
    pub(super) fn begin(&mut self, slot: Slot) {
        let (setup, config) = (&mut self.engine.setups[slot], &self.engine.config);
        if self.engine.directory[slot].address.id() != config.id || setup.port != 0 {
            self.apply(slot, Event::Connect);
        } else {
            (setup.their_first, setup.their_eager_limit) = (config.first_number, config.eager_limit);
            // The link has one path to its own endpoint, and nobody wants what an earlier user sent on it.
            if let Some(earlier) = self.engine.predecessor(slot) {
                self.end(earlier, Event::Lost, Error::Disconnected);
            }
            match self.link.dial_self(Owner(slot.index())) {
                Ok(path) => {
                    self.engine.adopt_first_path(slot, path, false);
                    self.engine.open_accounts(slot);
                    self.apply(slot, Event::ConnectToSelf);
                }
                Err(cause) => self.end(slot, Event::Disconnect, cause),
            }
        }
        self.serve(slot);
    }

    /// Applies an event, with all that follows from the new state. Returns false if it means nothing here.
    pub(super) fn apply(&mut self, slot: Slot, event: Event) -> bool {
        let engine = &mut self.engine;
        let (pair, setup) = (&mut engine.pairs[slot], &mut engine.setups[slot]);
        let (before, was) = (pair.state, pair.queue_pair);
        let Ok(step) = before.on(event) else { return false };
        let now = step.queue_pair.iter().fold(was, |state, &event| state.on(event).unwrap_or(state));
        (pair.state, pair.queue_pair) = (step.next, now);
        pair.live = if now.takes_receives() { engine.directory[slot].handle } else { 0 };
        pair.update_open();

        if step.send.is_some() || step.next == State::Closed || event == Event::Interrupted {
            setup.owed = step.send.map_or(0, |message| message as u8);
        }
        // A timer that runs for a broken path outlasts changes of state.
        if step.next == State::Closed || before != step.next && !pair.routes.is_broken {
            setup.wait = 0;
        }
        if step.next.has_timer() && setup.wait == 0 {
            let is_over = now == queue_pair::State::Error;
            setup.start_timer(if is_over { engine.config.max_retry } else { engine.config.first_retry });
        }
        let in_use = |state| u32::from(!matches!(state, State::Idle | State::Closed));
        engine.in_use = engine.in_use + in_use(step.next) - in_use(before);
        if before == State::ReqReceived {
            engine.undecided -= 1;
            engine.directory.list(slot, Listed::Nowhere);
        }
        engine.schedule(slot);

        if now.carries_data() && !was.carries_data() {
            self.establish(slot);
        }
        if now == queue_pair::State::Error && was != now {
            self.flush_connection(slot, was);
        }
        if step.next == State::Closed {
            self.release_paths(slot);
            if self.engine.directory[slot].forgotten {
                self.engine.directory.withdraw(slot);
            }
        }
        true
    }

    /// Does what a connection's state calls for. Returns whether anything happened.
    #[cold]
    pub(super) fn tend(&mut self, slot: Slot) -> bool {
        let setup = &mut self.engine.setups[slot];
        setup.must_ring = setup.must_ring && setup.has_first && !self.link.ring(setup.first_path);
        let moved = self.engine.setups[slot].is_trying && self.take_reply(slot)
            || self.engine.due_event(slot).is_some_and(|event| self.apply(slot, event));
        let Some(message) = Message::from_code(self.engine.setups[slot].owed) else {
            return moved || self.is_acknowledged(slot) && self.apply(slot, Event::Settled);
        };
        if !self.engine.setups[slot].has_paths && !self.dial(slot) {
            return true;
        }
        let (frame, setup) = (self.handshake(slot, message), &self.engine.setups[slot]);
        let path = if setup.was_established { self.engine.pairs[slot].path } else { setup.first_path };
        if emit(&mut self.link, path, frame.as_bytes(), 0, &mut |_| {}).is_err() {
            return moved;
        }
        let has_left = self.link.ring(path);
        let (setup, pair) = (&mut self.engine.setups[slot], &mut self.engine.pairs[slot]);
        (setup.owed, setup.must_ring) = (0, !has_left);
        pair.note_courtesy(false);
        // On a reliable path the frame will arrive, or the path will go down.
        if !setup.is_lossy && !pair.routes.is_broken {
            setup.wait = 0;
            if pair.queue_pair == queue_pair::State::Error {
                self.apply(slot, Event::Timeout);
            }
        }
        true
    }

    /// Whether a closing endpoint can leave without DREP, which a peer that is computing would not send.
    fn is_acknowledged(&self, slot: Slot) -> bool {
        let pair = &self.engine.pairs[slot];
        let needless = if pair.routes.ordered { pair.trailing_courtesies() } else { 0 };
        let has_all = |&path| self.link.unread(path).is_some_and(|unread| unread <= needless);
        self.engine.closing
            && pair.state == State::DreqSent
            && !pair.has_backlog
            && pair.routes.all().iter().all(has_all)
    }

    fn dial(&mut self, slot: Slot) -> bool {
        let (address, setup) = (self.engine.directory[slot].address, &self.engine.setups[slot]);
        let call = match (setup.active_nonce, setup.port) {
            (0, 0) => Call::First,
            (0, _) => Call::ToListener,
            _ => Call::Again,
        };
        let dialled = match self.engine.predecessor(slot) {
            Some(_) => Err(Error::Busy),
            None => self.link.dial(&address, Owner(slot.index()), call),
        };
        match dialled {
            Ok(path) => {
                let nonce = self.engine.nonce();
                let setup = &mut self.engine.setups[slot];
                (setup.key, setup.active_nonce, setup.passive_nonce) = (address.secret(), nonce, 0);
                setup.is_redialled = call == Call::Again;
                self.open_paths(slot, path, Side::Active(address.contact()));
            }
            Err(Error::Busy) => self.engine.setups[slot].owed = 0,
            Err(cause) => self.lose(slot, cause),
        }
        self.engine.setups[slot].has_paths
    }

    fn handshake(&self, slot: Slot, message: Message) -> Handshake {
        let engine = &self.engine;
        let (pair, setup, mut frame) = (&engine.pairs[slot], &engine.setups[slot], Handshake::new(message));
        (frame.active_nonce, frame.passive_nonce) = (setup.active_nonce.into(), setup.passive_nonce.into());
        (frame.from, frame.port, frame.reason) =
            (engine.config.id.into(), setup.port.into(), engine.cause(slot).into());
        (frame.first, frame.eager_limit) =
            (engine.config.first_number.into(), engine.config.eager_limit.into());
        (frame.sent, frame.received, frame.private_data) =
            (pair.sent(), pair.taken().number().into(), setup.our_data);
        pair.routes.all().iter().for_each(|&path| self.link.advertise(path, &mut frame.offer));
        frame.sign(&setup.key);
        frame
    }

    /// Settles how the paths are used, and grants the first credit.
    fn establish(&mut self, slot: Slot) {
        self.settle_paths(slot);
        let engine = &mut self.engine;
        let (pair, setup) = (&mut engine.pairs[slot], &mut engine.setups[slot]);
        (pair.review_due, pair.batch, setup.was_established) = (true, 1, true);
        engine.budget.open();
        engine.count(Counter::Connections, 1);

        let mut next = engine.pairs[slot].first_in(Phase::Watching);
        while let Some(id) = next {
            next = engine.ops[id].links().next.get();
            if engine.ops[id].pattern.tag == UNTIL_ESTABLISHED {
                engine.complete(id, Outcome::OK);
            }
        }
    }
}

impl Engine<'_> {
    /// A connection to the same address that was given up, and must end before this one is made.
    fn predecessor(&mut self, slot: Slot) -> Option<Slot> {
        let foremost = self.directory.foremost(self.directory[slot].address.id());
        foremost.filter(|&foremost| foremost != slot && self.setups[slot].port == 0)
    }

    /// Starts all counts where each side has said that it will.
    pub(super) fn open_accounts(&mut self, slot: Slot) {
        let (ours, theirs, pair) =
            (self.config.first_number, self.setups[slot].their_first, &mut self.pairs[slot]);
        (pair.allowance, pair.grant) = (Account::new(ours), Grant::new(theirs));
        (pair.control_sent, pair.control_received) = (ours, theirs);
        let acks = &mut pair.acks;
        (acks.acked, acks.credits_sent) = (pair.allowance.next, ours);
        (acks.reported, acks.last_credit) = (pair.grant.account.next, theirs);
    }

    /// An unpredictable number that this endpoint has not used before.
    pub(super) fn nonce(&mut self) -> u64 {
        self.nonces += 1;
        keyed_hash(&self.config.secret, &self.nonces.to_le_bytes()) as u64
    }

    /// The event that a connection's own progress has made due.
    fn due_event(&self, slot: Slot) -> Option<Event> {
        let pair = &self.pairs[slot];
        let is_idle = pair.busy == 0 && pair.answers.is_empty();
        // Whoever has REP is owed a goodbye. But a closing endpoint does not wait for one it never accepted.
        let is_unasked_for = self.closing && self.setups[slot].port == 0;
        match pair.state {
            State::ReqSent if pair.leaving && is_idle => Some(Event::Disconnect),
            State::RepSent if is_unasked_for && is_idle => Some(Event::Disconnect),
            State::Established if pair.leaving => Some(Event::Disconnect),
            State::Draining if is_idle => Some(Event::Drained),
            // The link may still be reading a buffer that was lent to it.
            _ if pair.has_backlog => None,
            State::DreqReceived | State::DrepReceived if pair.received() == self.setups[slot].their_tally => {
                Some(Event::Settled)
            }
            _ => None,
        }
    }

    #[inline]
    pub(super) fn needs_tending(&self, slot: Slot) -> bool {
        let (pair, setup) = (&self.pairs[slot], &self.setups[slot]);
        setup.owed != 0
            || setup.wait != 0
            || setup.is_trying
            || setup.must_ring
            || pair.state.is_parting()
            || pair.leaving && self.due_event(slot).is_some()
    }

    /// Clears the state of a connection that has ended, but not its count of stored messages.
    pub(super) fn reset(&mut self, slot: Slot) {
        self.unschedule(slot);
        self.pairs[slot] = Pair { held: self.pairs[slot].held, ..Pair::new_zeroed() };
        self.setups[slot] = Setup::new_zeroed();
    }
}
