//! Starting operations, and waiting for them.

use std::time::Duration;

use doorbell_core::Started;

use crate::driver::Driver;
use crate::request::{Ending, Output, State};
use crate::{Endpoint, Error, ErrorKind, Failed, Owned, Request};

impl Endpoint {
    /// Waits for an operation, and returns its buffer and its result.
    ///
    /// # Errors
    /// Why the operation was refused or failed, with the buffer.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    #[inline(always)]
    pub fn wait<B: Owned, T: Output>(&mut self, request: Request<B, T>) -> Result<(B, T), Failed<B>> {
        self.pending(&request);
        // SAFETY: the operation is this endpoint's, so it is over when `finish` returns. In a forked child
        // the buffer is a copy that no operation uses.
        let (result, buffer) = unsafe {
            let (state, buffer) = request.into_parts();
            (self.finish(state), buffer.assume_init())
        };
        match result {
            Ok(output) => Ok((buffer, output)),
            Err(error) => Err(Failed { error, buffer }),
        }
    }

    /// Makes progress once if need be, and says whether [`Self::wait`] would return at once.
    ///
    /// # Panics
    /// As for [`Self::wait`].
    #[inline]
    pub fn test<B: Owned, T>(&mut self, request: &Request<B, T>) -> bool {
        let (Some(request), Ok(driver)) = (self.pending(request), self.driver()) else { return true };
        if driver.engine().is_pending(request) {
            driver.progress();
        }
        !driver.engine().is_pending(request)
    }

    /// Waits until one of the operations is over, and returns its index. [`Self::wait`] then takes it.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`], and [`ErrorKind::InvalidArgument`] if there are none.
    ///
    /// # Panics
    /// As for [`Self::wait`].
    pub fn wait_any<B: Owned, T>(
        &mut self,
        requests: &[Request<B, T>],
        timeout: Option<Duration>,
    ) -> Result<usize, Error> {
        if requests.iter().filter(|request| self.pending(request).is_some()).count() == 0 {
            return requests.first().map(|_| 0).ok_or(ErrorKind::InvalidArgument.into());
        }
        Ok(self.driver()?.look(timeout, |engine| {
            let is_pending = |state: &State<T>| match *state {
                State::Pending { request, .. } => engine.is_pending(request),
                State::Done(_) => false,
            };
            Ok(requests.iter().position(|request| !is_pending(&request.state)))
        })?)
    }

    /// Asks that a send or a receive end early. [`Self::wait`] then tells which of two things happened:
    /// it fails with [`ErrorKind::Cancelled`] and nothing was delivered, or it ends as it would have.
    ///
    /// # Panics
    /// As for [`Self::wait`].
    pub fn cancel<B: Owned, T>(&mut self, request: &Request<B, T>) {
        if let (Some(request), Ok(driver)) = (self.pending(request), self.driver()) {
            _ = driver.engine().cancel(request);
        }
    }

    /// The engine's handle for a request that was not over at once.
    #[inline(always)]
    fn pending<B: Owned, T>(&self, request: &Request<B, T>) -> Option<doorbell_core::Request> {
        let State::Pending { request, endpoint } = request.state else { return None };
        assert!(endpoint == self.address.id(), "the request is another endpoint's");
        Some(request)
    }

    /// Starts an operation. `done` gives the result of one that is over at once.
    #[inline(always)]
    pub(super) fn start<D, T: Output>(
        &mut self,
        start: impl FnOnce(&mut Driver) -> Result<Started<D>, ErrorKind>,
        done: impl FnOnce(D) -> Ending<T>,
    ) -> State<T> {
        let started = match self.driver() {
            Ok(driver) => start(driver),
            Err(kind) => Err(kind),
        };
        match started {
            Ok(Started::Pending(request)) => State::Pending { request, endpoint: self.address.id() },
            Ok(Started::Done(value)) => State::Done(done(value)),
            Err(kind) => State::Done(Ending::refusal(kind)),
        }
    }

    #[inline(always)]
    pub(super) fn finish<T: Output>(&mut self, state: State<T>) -> Result<T, Error> {
        match state {
            State::Done(ending) => ending.result(),
            State::Pending { request, .. } => Ending::of(self.driver()?.wait(request)?).result(),
        }
    }

    /// Runs an operation to its end, so that whatever it borrows is free again on return.
    #[inline(always)]
    pub(super) fn block<T: Output>(
        &mut self,
        start: impl FnOnce(&mut Driver) -> Result<Started<T>, ErrorKind>,
    ) -> Result<T, Error> {
        let state = self.start(start, Ending::success);
        self.finish(state)
    }
}
