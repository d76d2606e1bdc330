//! Peers and connections.

use std::time::Duration;

use doorbell_core::Caller;

use crate::driver::Engine;
use crate::request::Ending;
use crate::{Address, Admission, ConnectionState, Endpoint, Error, ErrorKind, Peer, Queue, Request};

/// Someone who has asked a listener for a connection.
#[derive(Debug)]
#[must_use = "the caller waits until it is accepted or rejected"]
pub struct Incoming {
    /// The port that it called.
    pub port: u32,
    /// What it sent along.
    pub private_data: Vec<u8>,
    caller: Caller,
    endpoint: u64,
}

impl Endpoint {
    /// Learns an address, at the cost of a table entry. The connection is made on first use by either side.
    ///
    /// An address has one handle: adding it again, or after its endpoint has sent to this one, returns the
    /// same. The endpoint's own address is a peer like any other.
    ///
    /// # Errors
    /// [`ErrorKind::TooManyPeers`].
    pub fn add_peer(&mut self, address: &Address) -> Result<Peer, Error> {
        Ok(self.driver()?.engine().add_peer(address)?)
    }

    /// Gives a handle up, without waiting. Its connection ends once the sends on it have finished, and its
    /// messages that were not received are dropped.
    ///
    /// # Errors
    /// [`ErrorKind::UnknownPeer`].
    pub fn remove_peer(&mut self, peer: Peer) -> Result<(), Error> {
        Ok(self.driver()?.engine().remove_peer(peer)?)
    }

    /// Takes requests for connections on a port, which is any number but zero.
    ///
    /// ```
    /// use doorbell::{Admission, Endpoint, Label, Match, Queue};
    ///
    /// let mut server = Endpoint::new()?;
    /// server.listen(80, Admission::AddressHolders)?;
    /// let address = server.address();
    /// let client = std::thread::spawn(move || {
    ///     let mut client = Endpoint::new()?;
    ///     let server = client.connect(&address, 80, Queue::Own, b"may I?")?;
    ///     client.wait_connected(server)?;
    ///     assert_eq!(client.private_data(server)?, b"you may");
    ///     client.send(server, Label::untagged(), "thanks")
    /// });
    ///
    /// let incoming = server.incoming(None)?;
    /// assert_eq!(incoming.private_data, b"may I?");
    /// let peer = server.accept(incoming, Queue::Own, b"you may")?;
    /// server.recv(Match::untagged().from(peer), &mut [0u8; 6])?;
    /// # client.join().unwrap()?;
    /// # Ok::<(), doorbell::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`], [`ErrorKind::InUse`] and [`ErrorKind::TooManyListeners`].
    pub fn listen(&mut self, port: u32, admission: Admission) -> Result<(), Error> {
        Ok(self.driver()?.engine().listen(port, admission)?)
    }

    /// Stops listening. Those who have asked already are still reported.
    ///
    /// # Errors
    /// [`ErrorKind::NoListener`].
    pub fn stop_listening(&mut self, port: u32) -> Result<(), Error> {
        Ok(self.driver()?.engine().stop_listening(port)?)
    }

    /// Waits for the next request to any of this endpoint's ports.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`].
    pub fn incoming(&mut self, timeout: Option<Duration>) -> Result<Incoming, Error> {
        let endpoint = self.address.id();
        let next = |engine: &mut Engine| {
            Ok(engine.next_caller()?.map(|(caller, port, data)| Incoming {
                port,
                private_data: data.into(),
                caller,
                endpoint,
            }))
        };
        Ok(self.driver()?.look(timeout, next)?)
    }

    /// Accepts a request, without waiting. The handle is valid until [`Self::remove_peer`].
    ///
    /// # Errors
    /// Why the caller has gone, or [`ErrorKind::InvalidArgument`] for more private data than
    /// [`MAX_PRIVATE_DATA`](crate::MAX_PRIVATE_DATA), which rejects it.
    pub fn accept(&mut self, incoming: Incoming, queue: Queue, private_data: &[u8]) -> Result<Peer, Error> {
        self.decide(&incoming, |engine| engine.accept(incoming.caller, queue, private_data))
    }

    /// Refuses a request. The caller gets [`ErrorKind::Rejected`] and this private data.
    ///
    /// # Errors
    /// As for [`Self::accept`].
    pub fn reject(&mut self, incoming: Incoming, private_data: &[u8]) -> Result<(), Error> {
        self.decide(&incoming, |engine| engine.reject(incoming.caller, private_data))
    }

    fn decide<T>(
        &mut self,
        incoming: &Incoming,
        decide: impl FnOnce(&mut Engine) -> Result<T, ErrorKind>,
    ) -> Result<T, Error> {
        if incoming.endpoint != self.address.id() {
            return Err(ErrorKind::UnknownPeer.into());
        }
        let engine = self.driver()?.engine();
        // The request has been consumed, so a caller that is still waiting would wait for ever.
        Ok(decide(engine).inspect_err(|_| _ = engine.reject(incoming.caller, &[]))?)
    }

    /// Asks a listener for a new connection, without waiting. Sends may be posted at once, and the handle is
    /// valid until [`Self::remove_peer`].
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for port zero or too much private data, and
    /// [`ErrorKind::TooManyPeers`].
    pub fn connect(
        &mut self,
        address: &Address,
        port: u32,
        queue: Queue,
        private_data: &[u8],
    ) -> Result<Peer, Error> {
        Ok(self.driver()?.engine().connect(address, port, queue, private_data)?)
    }

    /// Connects now if need be, and waits until the connection is made.
    ///
    /// # Errors
    /// Why it was not.
    pub fn wait_connected(&mut self, peer: Peer) -> Result<(), Error> {
        self.block(|driver| driver.engine().established(peer))
    }

    /// A request that ends with the connection: in success if one side disconnected, else with the cause.
    pub fn watch(&mut self, peer: Peer) -> Request<()> {
        Request::new((), |()| self.start(|driver| driver.engine().ended(peer), Ending::success))
    }

    /// Ends a connection, and waits until the operations on it have finished and the peer has agreed.
    /// Messages that have arrived can still be received.
    ///
    /// # Errors
    /// Why the connection broke instead.
    pub fn disconnect(&mut self, peer: Peer) -> Result<(), Error> {
        self.block(|driver| driver.engine().disconnect(peer))
    }

    /// What the peer sent with its request, acceptance or rejection.
    ///
    /// # Errors
    /// [`ErrorKind::UnknownPeer`].
    pub fn private_data(&self, peer: Peer) -> Result<&[u8], Error> {
        Ok(self.engine()?.private_data(peer)?)
    }

    /// The state of a peer's connection.
    ///
    /// # Errors
    /// [`ErrorKind::UnknownPeer`].
    pub fn state(&self, peer: Peer) -> Result<ConnectionState, Error> {
        Ok(self.engine()?.state(peer)?)
    }

    /// The links that carry a peer's data, such as `shm`, quickest first. None unless it is connected.
    ///
    /// # Errors
    /// [`ErrorKind::UnknownPeer`].
    pub fn paths(&self, peer: Peer) -> Result<Vec<&'static str>, Error> {
        Ok(self.engine()?.paths(peer)?.filter_map(|link| link.to_str().ok()).collect())
    }
}
