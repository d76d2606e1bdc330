//! Sends, receives and probes.

use std::time::Duration;

use doorbell_core::{Claim, Started, Status};

use crate::driver::Driver;
use crate::request::{Ending, State};
use crate::{Endpoint, Error, ErrorKind, Label, Match, Owned, Peer, Received, Request, Source, Target};

/// A message that [`Endpoint::claim`] has set aside. No other receive can match it.
#[derive(Debug)]
#[must_use = "the message is kept until it is received"]
pub struct Claimed {
    /// Its sender, tag and length.
    pub message: Received,
    claim: Claim,
    endpoint: u64,
}

impl Endpoint {
    /// Sends a message under a tag or a [`Label`], and returns when `bytes` is free again.
    ///
    /// A short message is then on its way, and arrives even if this process makes no further call. A long
    /// one waits for its receive, and the first to a peer for the connection.
    ///
    /// # Errors
    /// Why the peer cannot be reached, or [`ErrorKind::TooManyRequests`].
    #[inline(always)]
    pub fn send<S: Source + ?Sized>(
        &mut self,
        to: Peer,
        label: impl Into<Label>,
        bytes: &S,
    ) -> Result<(), Error> {
        let (label, buffer) = (label.into(), bytes.source());
        self.block(
            // SAFETY: `bytes` is borrowed until `block` has run the send to its end.
            #[inline(always)]
            |driver| unsafe { driver.engine().send(to, label, buffer) },
        )
    }

    /// Starts a send. It never waits, and never fails: [`Self::wait`] reports any error.
    ///
    /// Across hosts, short messages that follow each other closely travel together. All but the first then
    /// leave with the next call that makes progress, such as the wait.
    ///
    /// ```
    /// # let mut endpoint = doorbell::Endpoint::new()?;
    /// # let peer = endpoint.add_peer(&endpoint.address())?;
    /// let receive = endpoint.post_recv(1, vec![0.0f64; 1 << 20]);
    /// let send = endpoint.post_send(peer, 1, vec![0.5f64; 1 << 20]);
    /// let (sent, ()) = endpoint.wait(send)?;
    /// let (values, message) = endpoint.wait(receive)?;
    /// assert!(values == sent && message.len == 8 << 20);
    /// # Ok::<(), doorbell::Error>(())
    /// ```
    #[inline(always)]
    pub fn post_send<B: Owned + Source>(
        &mut self,
        to: Peer,
        label: impl Into<Label>,
        buffer: B,
    ) -> Request<B> {
        let label = label.into();
        Request::new(
            buffer,
            #[inline(always)]
            |buffer| {
                self.start(
                    // SAFETY: the request keeps the buffer until the send is over.
                    #[inline(always)]
                    |driver| unsafe { driver.engine().post_send(to, label, B::source(buffer)) },
                    Ending::success,
                )
            },
        )
    }

    /// Receives the oldest message with a tag, or that a [`Match`] accepts.
    ///
    /// # Errors
    /// [`ErrorKind::Truncated`], which has [the message](Error::truncated); why a named peer will send no
    /// more; or [`ErrorKind::TooManyRequests`].
    #[inline(always)]
    pub fn recv<T: Target + ?Sized>(
        &mut self,
        pattern: impl Into<Match>,
        bytes: &mut T,
    ) -> Result<Received, Error> {
        let (pattern, buffer) = (pattern.into(), bytes.target());
        let state = self.start_receive(
            // SAFETY: `bytes` is borrowed until `finish` has run the receive to its end.
            #[inline(always)]
            |driver| unsafe { driver.engine().receive(pattern, buffer) },
        );
        self.finish(state)
    }

    /// Starts a receive. It never waits, and never fails: [`Self::wait`] reports any error.
    #[inline(always)]
    pub fn post_recv<B: Owned + Target>(
        &mut self,
        pattern: impl Into<Match>,
        buffer: B,
    ) -> Request<B, Received> {
        let pattern = pattern.into();
        Request::new(
            buffer,
            #[inline(always)]
            |buffer| {
                self.start_receive(
                    // SAFETY: the request keeps the buffer until the receive is over.
                    #[inline(always)]
                    |driver| unsafe { driver.engine().receive(pattern, buffer.target()) },
                )
            },
        )
    }

    #[inline(always)]
    fn start_receive(
        &mut self,
        start: impl FnOnce(&mut Driver) -> Result<Started<Status>, ErrorKind>,
    ) -> State<Received> {
        self.start(start, Ending::of)
    }

    /// Waits until a receive with this pattern would match, and describes the message without taking it.
    /// A timeout of zero only looks.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], or why a named peer will send no more.
    pub fn probe(&mut self, pattern: impl Into<Match>, timeout: Option<Duration>) -> Result<Received, Error> {
        let pattern = pattern.into();
        Ending::of(self.driver()?.look(timeout, |engine| engine.probe(pattern))?).result()
    }

    /// As [`Self::probe`], and sets the message aside for [`Self::recv_claimed`].
    ///
    /// ```
    /// # let mut endpoint = doorbell::Endpoint::new()?;
    /// # let peer = endpoint.add_peer(&endpoint.address())?;
    /// # endpoint.send(peer, 1, "of any length")?;
    /// let claimed = endpoint.claim(1, None)?;
    /// let mut bytes = vec![0u8; claimed.message.len];
    /// endpoint.recv_claimed(claimed, &mut bytes)?;
    /// assert_eq!(bytes, b"of any length");
    /// # Ok::<(), doorbell::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Self::probe`].
    pub fn claim(&mut self, pattern: impl Into<Match>, timeout: Option<Duration>) -> Result<Claimed, Error> {
        let pattern = pattern.into();
        let (claim, status) = self.driver()?.look(timeout, |engine| engine.claim(pattern))?;
        Ok(Claimed { message: Ending::of(status).result()?, claim, endpoint: self.address.id() })
    }

    /// Receives a claimed message.
    ///
    /// # Errors
    /// As for [`Self::recv`], and [`ErrorKind::UnknownRequest`] if another endpoint claimed it.
    pub fn recv_claimed<T: Target + ?Sized>(
        &mut self,
        claimed: Claimed,
        bytes: &mut T,
    ) -> Result<Received, Error> {
        // SAFETY: `bytes` is borrowed until `finish` has run the receive to its end.
        let state = unsafe { self.start_claimed(&claimed, bytes) };
        self.finish(state)
    }

    /// Starts to receive a claimed message.
    pub fn post_recv_claimed<B: Owned + Target>(
        &mut self,
        claimed: Claimed,
        buffer: B,
    ) -> Request<B, Received> {
        // SAFETY: the request keeps the buffer until the receive is over.
        Request::new(buffer, |buffer| unsafe { self.start_claimed(&claimed, buffer) })
    }

    unsafe fn start_claimed<T: Target + ?Sized>(
        &mut self,
        claimed: &Claimed,
        bytes: &mut T,
    ) -> State<Received> {
        if claimed.endpoint != self.address.id() {
            return State::Done(Ending::refusal(ErrorKind::UnknownRequest));
        }
        // SAFETY: the caller keeps `bytes` until the receive is over.
        self.start_receive(|driver| unsafe { driver.engine().receive_claimed(claimed.claim, bytes.target()) })
    }
}
