//! Put, get and atomics on peers' regions.

use doorbell_core::RegionInfo;

use crate::request::Ending;
use crate::{Atomic, Endpoint, Error, Owned, Peer, Remote, Request, Signal, Source, Target};

impl Endpoint {
    /// Asks a peer about its region with this key, and maps it if that is possible.
    ///
    /// [`Remote::by_key`] needs no answer, but its accesses always wait for the owner to make progress.
    ///
    /// # Errors
    /// [`AccessDenied`](crate::ErrorKind::AccessDenied) if it has none, and as for [`Self::send`].
    pub fn attach(&mut self, owner: Peer, key: u64) -> Result<Remote, Error> {
        let (region, mut info) = (Remote::by_key(owner, key), RegionInfo::default());
        // SAFETY: `info` lives until `block` has run the operation to its end.
        self.block(|driver| unsafe { driver.engine_for_access().attach(&region, &raw mut info) })?;
        Ok(region.described_by(&info))
    }

    /// Writes to a region, and returns when `bytes` is free again. [`Self::flush`] waits for the target.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds), [`AccessDenied`](crate::ErrorKind::AccessDenied), and
    /// as for [`Self::send`]. What only the target can tell is reported by the next flush.
    #[inline(always)]
    pub fn put<S: Source + ?Sized>(&mut self, to: &Remote, offset: u64, bytes: &S) -> Result<(), Error> {
        // SAFETY: `bytes` is borrowed until `block` has run the put to its end.
        self.block(|driver| unsafe { driver.engine_for_access().put(to, offset, bytes.source()) })
    }

    /// Starts a put.
    #[inline]
    pub fn post_put<B: Owned + Source>(&mut self, to: &Remote, offset: u64, buffer: B) -> Request<B> {
        Request::new(buffer, |buffer| {
            // SAFETY: the request keeps the buffer until the put is over.
            self.start(
                |driver| unsafe { driver.engine_for_access().put(to, offset, B::source(buffer)) },
                Ending::success,
            )
        })
    }

    /// A put, and then an atomic that its target sees only when all the bytes are there.
    ///
    /// # Errors
    /// As for [`Self::put`] and [`Self::update`].
    #[inline]
    pub fn put_signal<S: Source + ?Sized>(
        &mut self,
        to: &Remote,
        offset: u64,
        bytes: &S,
        signal: Signal<'_>,
    ) -> Result<(), Error> {
        // SAFETY: `bytes` is borrowed until `block` has run the put to its end.
        self.block(|driver| unsafe {
            driver.engine_for_access().put_signal(to, offset, bytes.source(), signal)
        })
    }

    /// Starts a put with a signal.
    pub fn post_put_signal<B: Owned + Source>(
        &mut self,
        to: &Remote,
        offset: u64,
        buffer: B,
        signal: Signal<'_>,
    ) -> Request<B> {
        Request::new(buffer, |buffer| {
            // SAFETY: the request keeps the buffer until the put is over.
            self.start(
                |driver| unsafe {
                    driver.engine_for_access().put_signal(to, offset, B::source(buffer), signal)
                },
                Ending::success,
            )
        })
    }

    /// Fills `bytes` from a region.
    ///
    /// # Errors
    /// As for [`Self::put`], but all of them at once.
    #[inline(always)]
    pub fn get<T: Target + ?Sized>(
        &mut self,
        from: &Remote,
        offset: u64,
        bytes: &mut T,
    ) -> Result<(), Error> {
        // SAFETY: `bytes` is borrowed until `block` has run the get to its end.
        self.block(|driver| unsafe { driver.engine_for_access().get(from, offset, bytes.target()) })
    }

    /// Starts a get.
    #[inline]
    pub fn post_get<B: Owned + Target>(&mut self, from: &Remote, offset: u64, buffer: B) -> Request<B> {
        Request::new(buffer, |buffer| {
            // SAFETY: the request keeps the buffer until the get is over.
            self.start(
                |driver| unsafe { driver.engine_for_access().get(from, offset, buffer.target()) },
                Ending::success,
            )
        })
    }

    /// An atomic whose old value is not wanted. Like a put, it returns when it is on its way.
    ///
    /// # Errors
    /// [`Misaligned`](crate::ErrorKind::Misaligned), and as for [`Self::put`].
    #[inline(always)]
    pub fn update(&mut self, region: &Remote, offset: u64, atomic: Atomic) -> Result<(), Error> {
        self.block(|driver| driver.engine_for_access().update(region, offset, atomic))
    }

    /// An atomic that returns the word's old value.
    ///
    /// # Errors
    /// [`Misaligned`](crate::ErrorKind::Misaligned), and as for [`Self::get`].
    #[inline(always)]
    pub fn fetch(&mut self, region: &Remote, offset: u64, atomic: Atomic) -> Result<u64, Error> {
        self.block(|driver| driver.engine_for_access().fetch(region, offset, atomic))
    }

    /// Starts an atomic that yields the word's old value.
    pub fn post_fetch(&mut self, region: &Remote, offset: u64, atomic: Atomic) -> Request<(), u64> {
        Request::new((), |()| {
            self.start(|driver| driver.engine_for_access().fetch(region, offset, atomic), Ending::success)
        })
    }

    /// Makes the accesses to `peer` that were started before take effect before those started after. It
    /// does not wait.
    ///
    /// # Errors
    /// [`UnknownPeer`](crate::ErrorKind::UnknownPeer).
    #[inline]
    pub fn fence(&mut self, peer: Peer) -> Result<(), Error> {
        Ok(self.driver()?.engine().fence(peer)?)
    }

    /// Waits until all earlier accesses to `peer` have taken effect there.
    ///
    /// # Errors
    /// Why the peer refused a put or an update since the last flush, and as for [`Self::send`].
    #[inline]
    pub fn flush(&mut self, peer: Peer) -> Result<(), Error> {
        self.block(|driver| driver.engine_for_flush().flush(peer))
    }
}
