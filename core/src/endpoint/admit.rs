//! What a poll leaves for the half with the link: connection frames, dead paths and faulty peers.

use zerocopy::IntoBytes;

use super::directory::Listed;
use super::service::emit;
use super::{Endpoint, Slot};
use crate::connection::{Event, Message, State};
use crate::handshake::Handshake;
use crate::link::{Delivery, Joined, Link, Owner, Path, Side};
use crate::sequence::Seq;
use crate::{Address, Counter, Error, Secret};

/// Callers that may wait for the owner's answer. Further ones are hung up on, and dial again.
const BACKLOG: u32 = 128;

/// In each, the slot is the sentinel if no connection owns the path.
#[expect(clippy::large_enum_variant, reason = "there is one per endpoint, and no heap")]
pub(super) enum Notice {
    Handshake { slot: Slot, path: Path, frame: Handshake },
    Down { slot: Slot, path: Path, cause: Error },
    Violation { slot: Slot, path: Path },
}

/// Why a request gets no connection: a reason to tell, or `None` to hang up so that the peer tries again.
type Refusal = Option<Error>;

impl<L: Link> Endpoint<'_, L> {
    #[cold]
    pub(super) fn heed(&mut self, notice: &Notice) {
        match *notice {
            Notice::Handshake { slot, path, ref frame } => match slot.get() {
                Some(slot) => self.take_handshake(slot, path, frame),
                None => self.take_request(path, frame),
            },
            Notice::Down { slot, path, cause } => match slot.get() {
                Some(slot) => self.path_down(slot, path, cause),
                None => self.link.close(path),
            },
            Notice::Violation { slot, path } => {
                self.engine.count(Counter::BadFrames, 1);
                match slot.get() {
                    Some(slot) => self.lose(slot, Error::Protocol),
                    None => self.link.close(path),
                }
            }
        }
    }

    /// A connection frame on a path that a stranger has opened.
    fn take_request(&mut self, path: Path, request: &Handshake) {
        let admitted =
            if request.message() == Some(Message::Req) { self.admit(path, request) } else { Err(None) };
        let Err(refusal) = admitted else { return };
        if let Some(reason) = refusal {
            if matches!(reason, Error::WrongSecret | Error::WrongVersion) {
                self.engine.count(Counter::BadFrames, 1);
            }
            let mut rejection = Handshake::new(Message::Rej);
            (rejection.active_nonce, rejection.reason) = (request.active_nonce, reason.into());
            if emit(&mut self.link, path, rejection.as_bytes(), 0, &mut |_| {}).is_ok() {
                _ = self.link.ring(path);
            }
        }
        self.link.close(path);
    }

    fn admit(&mut self, path: Path, request: &Handshake) -> Result<(), Refusal> {
        let (key, port) = (self.authenticate(request)?, request.port.get());
        let caller = Address::new(request.from.get(), Secret::default(), |_| {});
        let slot = if port == 0 {
            self.slot_for_invitation(&caller, path, request)?
        } else {
            self.slot_for_caller(&caller)?
        };
        let nonce = self.engine.nonce();
        let setup = &mut self.engine.setups[slot];
        (setup.key, setup.port, setup.is_undecided) = (key, port, port != 0);
        (setup.active_nonce, setup.passive_nonce) = (request.active_nonce.get(), nonce);
        self.link.bind(path, Owner(slot.index()));
        self.open_paths(slot, path, Side::Passive(&request.offer));
        self.engine.note_terms(slot, request);
        let has_data_path = self.join_paths(slot) != Joined::No;
        if port == 0 {
            self.apply(slot, Event::Invited);
        } else {
            self.apply(slot, Event::Asked);
            self.engine.undecided += 1;
            self.engine.directory.list(slot, Listed::Callers);
        }
        // Without a data path the peer still needs REP, to find that out for itself.
        if !has_data_path {
            if port != 0 && !self.engine.setups[slot].is_lossy {
                self.end(slot, Event::Reject, Error::Unreachable);
            }
            self.serve(slot);
            self.lack_paths(slot);
        }
        Ok(())
    }

    /// The key that a request is signed with, if that admits it.
    fn authenticate(&mut self, request: &Handshake) -> Result<Secret, Error> {
        let (engine, port) = (&mut self.engine, request.port.get());
        if !request.has_our_version() {
            return Err(Error::WrongVersion);
        }
        let admits_anyone =
            engine.listener(port).filter(|_| port != 0).map(|listener| listener.admits_anyone);
        let keys = [Some(engine.config.secret), (admits_anyone == Some(true)).then(Secret::default)];
        match keys.into_iter().flatten().find(|key| request.is_signed_by(key)) {
            None => Err(Error::WrongSecret),
            Some(_) if engine.closing => Err(Error::Disconnected),
            Some(_) if port != 0 && admits_anyone.is_none() => Err(Error::NoListener),
            Some(key) => Ok(key),
        }
    }

    fn slot_for_caller(&mut self, caller: &Address) -> Result<Slot, Refusal> {
        if self.engine.undecided >= BACKLOG.min(self.engine.config.capacity.peers.div_ceil(2)) {
            return Err(None);
        }
        Ok(self.engine.new_slot(caller)?)
    }

    fn slot_for_invitation(
        &mut self,
        caller: &Address,
        path: Path,
        request: &Handshake,
    ) -> Result<Slot, Refusal> {
        let is_reliable = self.link.info(path).delivery != Delivery::Lossy;
        let engine = &mut self.engine;
        if caller.id() == engine.config.id {
            return Err(None);
        }
        let slot = engine.directory.foremost(caller.id()).map_or_else(|| engine.slot_for_id(caller), Ok)?;
        let (pair, setup) = (&engine.pairs[slot], &engine.setups[slot]);
        match pair.state {
            State::Idle => {}
            // Two requests have crossed, and that of the higher id stands.
            State::ReqSent if caller.id() > engine.config.id => self.release_paths(slot),
            // We were too busy to answer in time, and the peer has dialled again.
            State::RepSent if setup.is_lossy && is_reliable => self.release_paths(slot),
            State::Closed
                if !setup.has_paths && pair.busy == 0 && setup.active_nonce != request.active_nonce.get() =>
            {
                engine.reset(slot);
                engine.directory.list(slot, Listed::Nowhere);
            }
            _ => return Err(None),
        }
        Ok(slot)
    }

    /// A connection frame on one of a connection's paths.
    fn take_handshake(&mut self, slot: Slot, path: Path, frame: &Handshake) {
        let (setup, state) = (&self.engine.setups[slot], self.engine.pairs[slot].state);
        let is_ours = frame.active_nonce.get() == setup.active_nonce;
        let is_genuine = frame.has_our_version()
            && frame.from.get() == self.engine.directory[slot].address.id()
            && frame.is_signed_by(&setup.key);
        match frame.message().filter(|_| is_ours) {
            // A refusal for lack of the secret cannot be signed with it.
            Some(Message::Rej) if state == State::ReqSent => {
                if is_genuine {
                    self.engine.setups[slot].their_data = frame.private_data;
                }
                let reason = frame.reason.result().err().unwrap_or(Error::Rejected);
                self.end(slot, Event::Received(Message::Rej), reason);
            }
            Some(Message::Rep) if is_genuine && state == State::ReqSent => {
                if !setup.is_trying {
                    self.engine.setups[slot].passive_nonce = frame.passive_nonce.get();
                    self.engine.note_terms(slot, frame);
                    self.take_reply(slot);
                }
            }
            Some(message)
                if is_genuine
                    && (message == Message::Req || frame.passive_nonce.get() == setup.passive_nonce) =>
            {
                if state == State::RepSent && matches!(message, Message::Rtu | Message::Dreq) {
                    self.engine.setups[slot].their_offer = frame.offer;
                    if self.join_paths(slot) == Joined::No {
                        return self.lack_paths(slot);
                    }
                }
                let is_goodbye = matches!(message, Message::Dreq | Message::Drep);
                // The link may have written a backlog by itself, and the peer's hang-up may come next.
                if self.engine.pairs[slot].has_backlog {
                    self.ring(slot);
                }
                if self.apply(slot, Event::Received(message))
                    && is_goodbye
                    && self.engine.pairs[slot].live != 0
                {
                    self.engine.setups[slot].their_tally = frame.sent;
                    self.engine.take_ack(slot, Seq::new(frame.received.get()));
                }
            }
            // Anyone can put anything on a lossy path, so that must not end the connection.
            _ if setup.is_lossy && path == setup.first_path => self.engine.count(Counter::BadFrames, 1),
            _ => self.heed(&Notice::Violation { slot, path }),
        }
    }
}
