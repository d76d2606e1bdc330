//! The owner's calls about peers and connections.

use core::ffi::CStr;

use zerocopy::FromZeros;

use super::directory::Listed;
use super::op::Phase;
use super::remote::NO_BUFFER;
use super::{Endpoint, Engine, Slot, Started};
use crate::connection::{Event, State};
use crate::handshake::PrivateData;
use crate::link::Link;
use crate::{Address, Error, Match, Peer};

/// Who may ask a listener for a connection. Nothing is granted before its owner accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Admission {
    /// Those who hold the endpoint's whole address.
    #[default]
    AddressHolders,
    /// Also those who have it [`Address::without_secret`].
    Anyone,
}

/// Which receives a connection's messages can match, besides those that name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Tagged receives from any source, and untagged ones posted to the shared queue of this number.
    Shared(u32),
    /// None.
    Own,
}

impl Default for Queue {
    /// The queue that [`Endpoint::add_peer`] uses.
    fn default() -> Self {
        Self::Shared(0)
    }
}

#[derive(FromZeros)]
pub(super) struct Listener {
    /// Zero in a vacant slot.
    pub(super) port: u32,
    pub(super) admits_anyone: bool,
}

/// Someone who has asked a listener for a connection, and waits to be accepted or rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a caller waits until it is accepted or rejected"]
pub struct Caller(Peer);

impl Caller {
    /// The handle as a number, which is never zero.
    pub const fn bits(self) -> u32 {
        self.0.bits()
    }

    /// The handle with these [`Self::bits`], or `None` if no handle could have them.
    pub fn from_bits(bits: u32) -> Option<Self> {
        Peer::from_bits(bits).map(Self)
    }
}

/// What an operation in [`Phase::Watching`] waits for, in place of a tag.
pub(super) const UNTIL_ESTABLISHED: u64 = 1;
const UNTIL_ENDED: u64 = 0;

impl<L: Link> Endpoint<'_, L> {
    /// Learns an address. The connection is made when it is first used, by either side.
    ///
    /// An address has one handle: adding it again, or after its endpoint has connected to this one, returns
    /// the same. The endpoint's own address is a peer like any other.
    ///
    /// # Errors
    /// [`Error::TooManyPeers`].
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer, Error> {
        let engine = &mut self.engine;
        let slot = engine.slot_for_id(address)?;
        engine.directory.list(slot, Listed::Nowhere);
        // A request of its own that came to nothing is no reason not to dial it.
        let is_unused = !engine.directory[slot].has_address && !engine.setups[slot].was_established;
        if is_unused && engine.pairs[slot].state == State::Closed {
            engine.reset(slot);
        }
        let known = &mut engine.directory[slot];
        (known.address, known.has_address, known.kept) = (*address, true, true);
        engine.directory.peer(slot)
    }

    /// Gives a handle up. The connection ends as by [`Self::disconnect`], and messages from it that were not
    /// received are dropped. Adding the address again makes a new connection, once that one has ended.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`].
    pub fn remove_peer(&mut self, peer: Peer) -> Result<(), Error> {
        let slot = self.engine.directory.resolve(peer)?;
        self.engine.directory.forget(slot);
        if self.engine.pairs[slot].state == State::Closed {
            self.engine.directory.withdraw(slot);
        }
        self.leave(slot);
        self.engine.turn_away_all(Some(slot));
        Ok(())
    }

    /// The state of a peer's connection.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`].
    pub fn state(&self, peer: Peer) -> Result<State, Error> {
        Ok(self.engine.pairs[self.engine.directory.resolve(peer)?].state)
    }

    /// The links that carry a peer's data, one for each path, quickest first. None unless it is connected.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`].
    pub fn paths(&self, peer: Peer) -> Result<impl Iterator<Item = &'static CStr>, Error> {
        let pair = &self.engine.pairs[self.engine.directory.resolve(peer)?];
        Ok(pair
            .routes
            .all()
            .iter()
            .filter(|_| pair.queue_pair.carries_data())
            .map(|&path| self.link.info(path).link))
    }

    /// Takes requests for connections on a port, which is any number but zero.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`], [`Error::InUse`] and [`Error::TooManyListeners`].
    pub fn listen(&mut self, port: u32, admission: Admission) -> Result<(), Error> {
        if port == 0 {
            return Err(Error::InvalidArgument);
        }
        if self.engine.listener(port).is_some() {
            return Err(Error::InUse);
        }
        let vacant = self.engine.listener(0).ok_or(Error::TooManyListeners)?;
        *vacant = Listener { port, admits_anyone: admission == Admission::Anyone };
        Ok(())
    }

    /// Stops listening. Callers that have asked already are still reported.
    ///
    /// # Errors
    /// [`Error::NoListener`].
    pub fn stop_listening(&mut self, port: u32) -> Result<(), Error> {
        self.engine.listener(port).filter(|_| port != 0).ok_or(Error::NoListener)?.port = 0;
        Ok(())
    }

    /// The next caller, with the port that it called and its private data. It makes no progress.
    ///
    /// # Errors
    /// [`Error::Disconnected`] once the endpoint is closing.
    #[expect(clippy::type_complexity, reason = "the three parts are used at once, and never stored")]
    pub fn next_caller(&mut self) -> Result<Option<(Caller, u32, &[u8])>, Error> {
        let engine = &mut self.engine;
        let Some(slot) = engine.directory.first_caller() else {
            return if engine.closing { Err(Error::Disconnected) } else { Ok(None) };
        };
        engine.directory.list(slot, Listed::Nowhere);
        engine.directory[slot].kept = true;
        let setup = &engine.setups[slot];
        Ok(Some((Caller(engine.directory.peer(slot)?), setup.port, setup.their_data.get())))
    }

    /// Accepts a caller. The handle can be used at once, and is valid until [`Self::remove_peer`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for too much private data, which leaves the caller waiting;
    /// [`Error::UnknownPeer`]; or why the caller has gone.
    pub fn accept(&mut self, caller: Caller, queue: Queue, private_data: &[u8]) -> Result<Peer, Error> {
        let slot = self.decide(caller, private_data)?;
        self.engine.use_queue(slot, queue);
        self.apply(slot, Event::Accept);
        self.serve(slot);
        self.engine.directory.peer(slot)
    }

    /// Refuses a caller, whose connection ends with [`Error::Rejected`] and this private data.
    ///
    /// # Errors
    /// As for [`Self::accept`].
    pub fn reject(&mut self, caller: Caller, private_data: &[u8]) -> Result<(), Error> {
        let slot = self.decide(caller, private_data)?;
        self.engine.directory.forget(slot);
        self.end(slot, Event::Reject, Error::Rejected);
        self.serve(slot);
        Ok(())
    }

    fn decide(&mut self, caller: Caller, private_data: &[u8]) -> Result<Slot, Error> {
        let engine = &mut self.engine;
        let slot = engine.directory.resolve(caller.0)?;
        let setup = &mut engine.setups[slot];
        if !core::mem::take(&mut setup.is_undecided) {
            return Err(Error::UnknownPeer);
        }
        setup.our_data = PrivateData::new(private_data).inspect_err(|_| setup.is_undecided = true)?;
        if engine.pairs[slot].state == State::ReqReceived {
            return Ok(slot);
        }
        engine.directory.forget(slot);
        engine.schedule(slot);
        Err(engine.cause(slot))
    }

    /// Asks a listener for a new connection, however many there are to that endpoint already.
    ///
    /// The handle can be used at once, and is valid until [`Self::remove_peer`]. [`Self::established`] tells
    /// how the request ends.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for port zero or too much private data, [`Error::TooManyPeers`], and
    /// [`Error::Disconnected`] once the endpoint is closing.
    pub fn connect(
        &mut self,
        address: &Address,
        port: u32,
        queue: Queue,
        private_data: &[u8],
    ) -> Result<Peer, Error> {
        let (engine, private_data) = (&mut self.engine, PrivateData::new(private_data)?);
        if port == 0 || engine.closing {
            return Err(if port == 0 { Error::InvalidArgument } else { Error::Disconnected });
        }
        let slot = engine.new_slot(address)?;
        (engine.directory[slot].has_address, engine.directory[slot].kept) = (true, true);
        (engine.setups[slot].port, engine.setups[slot].our_data) = (port, private_data);
        engine.use_queue(slot, queue);
        self.start_connecting(slot);
        self.engine.directory.peer(slot)
    }

    /// What the peer sent with its request, acceptance or rejection.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`].
    pub fn private_data(&self, peer: Peer) -> Result<&[u8], Error> {
        Ok(self.engine.setups[self.engine.directory.resolve(peer)?].their_data.get())
    }

    /// Connects now if need be, and completes when the connection is made.
    ///
    /// # Errors
    /// [`Error::UnknownPeer`], [`Error::TooManyRequests`], or why the connection has ended.
    pub fn established(&mut self, peer: Peer) -> Result<Started, Error> {
        let slot = self.engine.directory.resolve(peer)?;
        self.start_connecting(slot);
        match self.engine.pairs[slot].state {
            state if state.is_connecting() => self.engine.watch(peer, UNTIL_ESTABLISHED),
            _ if self.engine.setups[slot].was_established => Ok(Started::Done(())),
            _ => Err(self.engine.cause(slot)),
        }
    }

    /// Connects now if need be, and completes when the connection ends: with success if one side
    /// disconnected, and otherwise with the cause.
    ///
    /// # Errors
    /// As for [`Self::established`].
    pub fn ended(&mut self, peer: Peer) -> Result<Started, Error> {
        let slot = self.engine.directory.resolve(peer)?;
        self.start_connecting(slot);
        match self.engine.cause(slot) {
            _ if self.engine.pairs[slot].live != 0 => self.engine.watch(peer, UNTIL_ENDED),
            Error::Disconnected => Ok(Started::Done(())),
            cause => Err(cause),
        }
    }

    /// Ends a connection once the operations started on it have finished and the peer has all that was
    /// sent. New sends are refused, and messages that have arrived can still be received. The request is
    /// that of [`Self::ended`].
    ///
    /// # Errors
    /// As for [`Self::established`].
    pub fn disconnect(&mut self, peer: Peer) -> Result<Started, Error> {
        self.leave(self.engine.directory.resolve(peer)?);
        self.ended(peer)
    }

    /// The slot of a peer that sends may be posted to.
    #[inline]
    pub(super) fn open_for_sends(&mut self, peer: Peer) -> Result<Slot, Error> {
        let slot = self.engine.directory.resolve(peer)?;
        self.start_connecting(slot);
        let pair = &self.engine.pairs[slot];
        if pair.queue_pair.takes_sends() && !pair.leaving { Ok(slot) } else { Err(self.engine.cause(slot)) }
    }

    /// Makes sure that a message for `pattern` may still come.
    #[inline]
    pub(super) fn open_for_receives(&mut self, pattern: &Match) -> Result<(), Error> {
        if self.engine.expects(pattern) {
            return Ok(());
        }
        let slot =
            self.engine.directory.resolve(Peer::of_source(pattern.source).ok_or(Error::Disconnected)?)?;
        self.start_connecting(slot);
        if self.engine.expects(pattern) { Ok(()) } else { Err(self.engine.cause(slot)) }
    }

    #[inline]
    fn start_connecting(&mut self, slot: Slot) {
        if self.engine.pairs[slot].state == State::Idle && !self.engine.closing {
            self.begin(slot);
        }
    }
}

impl Engine<'_> {
    pub(super) fn listener(&mut self, port: u32) -> Option<&mut Listener> {
        self.listeners.iter_mut().find(|listener| listener.port == port)
    }

    fn use_queue(&mut self, slot: Slot, queue: Queue) {
        match queue {
            Queue::Shared(number) => self.pairs[slot].queue = number,
            Queue::Own => self.directory[slot].handle |= Peer::OWN_QUEUE,
        }
    }

    fn watch(&mut self, peer: Peer, until: u64) -> Result<Started, Error> {
        let id = self.new_peer_op(peer.bits(), until, NO_BUFFER)?;
        self.move_to(id, Phase::Watching);
        Ok(Started::Pending(self.request(id)))
    }

    /// The slot of the connection that an address stands for.
    pub(super) fn slot_for_id(&mut self, address: &Address) -> Result<Slot, Error> {
        match self.directory.find(address.id()) {
            Some(slot) => Ok(slot),
            None => self.new_slot(address).inspect(|&slot| self.directory.publish(slot)),
        }
    }

    pub(super) fn new_slot(&mut self, address: &Address) -> Result<Slot, Error> {
        let (slot, was_used) = self.directory.add(*address)?;
        if was_used {
            self.reset(slot);
        }
        Ok(slot)
    }
}
