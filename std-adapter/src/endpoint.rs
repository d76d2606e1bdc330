//! The safe face of an endpoint.

mod connections;
mod messages;
mod remote;
mod requests;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

pub use connections::Incoming;
use doorbell_sys::ForkLocal;
pub use messages::Claimed;

use crate::driver::{Driver, Engine};
use crate::error::kind_of;
use crate::{Address, Counters, Domain, Error, ErrorKind, Stall, notice};

/// One party to messages and remote accesses.
///
/// It has one owner and no lock: give each thread its own. Nothing moves unless its owner is in one of its
/// calls, except peers' accesses to [mapped regions](Domain::region). Dropping it [closes](Self::close) it.
///
/// In a forked child, calls on an inherited endpoint fail with [`ErrorKind::Forked`].
pub struct Endpoint {
    driver: ForkLocal<Driver>,
    /// What must stay readable in a forked child.
    address: Address,
    domain: Domain,
    counters: Arc<Counters>,
}

impl Endpoint {
    /// An endpoint in a domain of its own, with the settings of the environment.
    ///
    /// # Errors
    /// As for [`Domain::from_env`] and [`Domain::endpoint`].
    pub fn new() -> Result<Self, Error> {
        Domain::from_env()?.endpoint()
    }

    pub(crate) fn open(domain: &Domain) -> Result<Self, Error> {
        // SAFETY: only `raw` gives the driver out, on the same terms.
        let mut driver = unsafe { Driver::open(domain) }?;
        let (address, counters) = driver
            .get_mut()
            .map(|driver| (driver.engine().address(), driver.counters().clone()))
            .map_err(kind_of)?;
        Ok(Self { driver, address, domain: domain.clone(), counters })
    }

    /// What a peer needs in order to reach this endpoint.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its domain, for buffers and regions.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Its counters. Clone the `Arc` to read them from another thread.
    pub fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    /// Moves messages along once, without waiting. Returns whether anything happened.
    ///
    /// # Errors
    /// [`ErrorKind::Forked`].
    #[inline]
    pub fn progress(&mut self) -> Result<bool, Error> {
        Ok(self.driver()?.progress())
    }

    /// Makes progress until `done` holds, as when a word of a region is to change.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`].
    pub fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut() -> bool,
    ) -> Result<(), Error> {
        if self.driver()?.watch_until(timeout, |_| done()) { Ok(()) } else { Err(ErrorKind::TimedOut.into()) }
    }

    /// For event loops: when [`Self::progress`] has returned false, this returns a descriptor that becomes
    /// readable when there is news, and for how long at most to wait for that. Then make progress again.
    ///
    /// # Errors
    /// [`ErrorKind::Forked`].
    pub fn prepare_to_sleep(&mut self) -> Result<(BorrowedFd<'_>, Option<Duration>), Error> {
        let driver = self.driver()?;
        let timeout = driver.prepare_to_sleep();
        Ok(((*driver).as_fd(), timeout))
    }

    /// Whether messages are held up by a cap on unexpected ones. A wait that stalls for a second also says
    /// so on standard error, once.
    pub fn stall(&self) -> Option<Stall> {
        self.engine().ok()?.stall()
    }

    /// Disconnects from every peer. It first finishes the operations that were started, and waits until each
    /// peer has taken what was sent to it or is lost. Afterwards every request is complete, except a receive
    /// into a shared buffer whose sender was stopped while copying: that ends when the sender goes on or
    /// dies.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`] after `close_timeout`. Messages whose send was done can then still arrive.
    pub fn close(&mut self) -> Result<(), Error> {
        self.driver()?.close()
    }

    /// The engine and its driver.
    ///
    /// # Safety
    /// The caller does not move either out, and does not take the requests of this type's own methods.
    ///
    /// # Errors
    /// [`ErrorKind::Forked`].
    #[inline(always)]
    pub unsafe fn raw(&mut self) -> Result<&mut Driver, ErrorKind> {
        self.driver()
    }

    #[inline(always)]
    fn driver(&mut self) -> Result<&mut Driver, ErrorKind> {
        self.driver.get_mut().map_err(kind_of)
    }

    fn engine(&self) -> Result<&Engine, ErrorKind> {
        self.driver.get().map(Driver::engine_ref).map_err(kind_of)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.driver().ok().map(Driver::close) {
            notice::print(error);
        }
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address).finish()
    }
}
