//! Posted operations, and the buffers that they own.
//!
//! A request that is dropped unfinished leaves its buffer among the `orphans`, and one that is forgotten
//! leaks it. Either way the memory outlives the operation.

use std::mem::{ManuallyDrop, MaybeUninit};

use doorbell_core::{Outcome, Status};

use crate::{Error, ErrorKind, Owned, Peer, orphans};

/// A message that was received, or that a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// Who sent it.
    pub peer: Peer,
    /// Its tag, or for an untagged message the number of its receive queue.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Its immediate data.
    pub data: Option<u64>,
}

/// What an operation yields: nothing, a fetched value, or a [`Received`].
pub trait Output: Copy {
    /// What a status has of it.
    fn of(status: &Status) -> Option<Self>;

    /// The error of an operation that ended so.
    #[cold]
    fn error(kind: ErrorKind, _partial: Option<Self>) -> Error {
        kind.into()
    }
}

impl Output for () {
    #[inline(always)]
    fn of(_: &Status) -> Option<()> {
        Some(())
    }
}

impl Output for u64 {
    #[inline(always)]
    fn of(status: &Status) -> Option<u64> {
        status.data
    }
}

impl Output for Received {
    #[inline(always)]
    fn of(&Status { peer, tag, length, data, .. }: &Status) -> Option<Self> {
        Some(Self { peer: peer?, tag, len: length.try_into().unwrap_or(usize::MAX), data })
    }

    fn error(kind: ErrorKind, partial: Option<Self>) -> Error {
        partial.filter(|_| kind == ErrorKind::Truncated).map_or(kind.into(), Error::of_truncation)
    }
}

/// How an operation ended. It is plain data, so that requests can stay in registers.
#[derive(Clone, Copy)]
pub(crate) struct Ending<T> {
    outcome: Outcome,
    output: Option<T>,
}

impl<T: Output> Ending<T> {
    #[inline(always)]
    pub(crate) fn of(status: Status) -> Self {
        Self { outcome: status.outcome, output: T::of(&status) }
    }

    #[inline(always)]
    pub(crate) fn success(output: T) -> Self {
        Self { outcome: Outcome::OK, output: Some(output) }
    }

    #[inline(always)]
    pub(crate) fn refusal(kind: ErrorKind) -> Self {
        Self { outcome: kind.into(), output: None }
    }

    #[inline(always)]
    pub(crate) fn result(self) -> Result<T, Error> {
        match self.output {
            Some(output) if self.outcome == Outcome::OK => Ok(output),
            partial => Err(T::error(self.outcome.result().err().unwrap_or(ErrorKind::Protocol), partial)),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum State<T> {
    Done(Ending<T>),
    Pending { request: doorbell_core::Request, endpoint: u64 },
}

/// A posted operation that owns a buffer `B` and yields a `T`. Give it to [`Endpoint::wait`] for both.
///
/// Dropping it does not cancel the operation: that goes on, and the buffer is dropped when it ends.
///
/// [`Endpoint::wait`]: crate::Endpoint::wait
#[must_use = "wait for it to learn the outcome and get the buffer back"]
pub struct Request<B: Owned, T = ()> {
    pub(crate) state: State<T>,
    /// Always initialised. The wrapper keeps the compiler from assuming that nothing else reaches its bytes.
    buffer: MaybeUninit<B>,
}

// SAFETY: it has no bytes.
unsafe impl Owned for () {}

impl<B: Owned, T> Request<B, T> {
    /// Moves the buffer in, and has `start` lend it to the engine.
    #[inline(always)]
    pub(crate) fn new(buffer: B, start: impl FnOnce(&mut B) -> State<T>) -> Self {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it has just been initialised.
        Self { state: start(unsafe { buffer.assume_init_mut() }), buffer }
    }

    /// # Safety
    /// The buffer is not used or dropped before the operation is over.
    #[inline(always)]
    pub(crate) unsafe fn into_parts(self) -> (State<T>, MaybeUninit<B>) {
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, and `this` is not dropped.
        unsafe { (std::ptr::read(&raw const this.state), std::ptr::read(&raw const this.buffer)) }
    }
}

impl<B: Owned, T> Drop for Request<B, T> {
    fn drop(&mut self) {
        let buffer = Lent(std::mem::replace(&mut self.buffer, MaybeUninit::uninit()));
        if let State::Pending { request, endpoint } = self.state {
            orphans::leave(endpoint, request, Box::new(buffer));
        }
    }
}

impl<B: Owned, T> std::fmt::Debug for Request<B, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if matches!(self.state, State::Done(_)) { "Request(done)" } else { "Request(posted)" })
    }
}

/// An initialised buffer that the engine may still be using.
struct Lent<B>(MaybeUninit<B>);

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and is dropped only once its operation or its endpoint has ended.
        unsafe { self.0.assume_init_drop() };
    }
}
