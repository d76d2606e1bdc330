//! Posted operations, and the buffers that they own.
//!
//! A request that is dropped unfinished leaves its buffer in a list for its endpoint, which frees it when
//! the operation ends. One that is forgotten leaks it. Either way the memory outlives the operation.

use std::collections::BTreeMap;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use doorbell_core::{Outcome, Status};

use crate::{Error, ErrorKind, Owned, Peer};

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
    #[inline(always)]
    fn drop(&mut self) {
        let pending = if let State::Pending { request, endpoint } = self.state {
            Some((request, endpoint))
        } else {
            None
        };
        abandon(pending, Lent(std::mem::replace(&mut self.buffer, MaybeUninit::uninit())));
    }
}

#[cold]
fn abandon<B: Owned>(pending: Option<(doorbell_core::Request, u64)>, buffer: Lent<B>) {
    if let Some((request, endpoint)) = pending
        && let Some(orphans) = orphanage().get_mut(&endpoint)
    {
        orphans.push(Orphan { request, _buffer: Box::new(buffer) });
        ORPHANS.fetch_add(1, Ordering::Relaxed);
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

struct Orphan {
    request: doorbell_core::Request,
    _buffer: Box<dyn Send>,
}

/// How many orphans there are, so that endpoints need not take the lock to learn that there are none.
static ORPHANS: AtomicUsize = AtomicUsize::new(0);

/// The dropped requests of each endpoint that may still touch a buffer.
fn orphanage() -> MutexGuard<'static, BTreeMap<u64, Vec<Orphan>>> {
    static ORPHANAGE: Mutex<BTreeMap<u64, Vec<Orphan>>> = Mutex::new(BTreeMap::new());
    ORPHANAGE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An endpoint's entry in the orphanage. Drop it only when the endpoint touches no buffer any more.
pub(crate) struct Guardian(u64);

impl Guardian {
    pub(crate) fn new(endpoint: u64) -> Self {
        orphanage().insert(endpoint, Vec::new());
        Self(endpoint)
    }

    /// Drops the buffers of the orphans that are `finished`.
    pub(crate) fn reap(&self, mut finished: impl FnMut(doorbell_core::Request) -> bool) {
        if ORPHANS.load(Ordering::Relaxed) != 0 {
            let mut orphanage = orphanage();
            let orphans = orphanage.get_mut(&self.0).into_iter();
            let done = orphans.flat_map(|orphans| {
                orphans.extract_if(.., |orphan| finished(orphan.request)).collect::<Vec<_>>()
            });
            let done = done.collect();
            drop(orphanage);
            release(done);
        }
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let orphans = orphanage().remove(&self.0);
        release(orphans.unwrap_or_default());
    }
}

/// A buffer's destructor must not unwind through a blocking call that has lent out a borrowed one.
fn release(orphans: Vec<Orphan>) {
    ORPHANS.fetch_sub(orphans.len(), Ordering::Relaxed);
    _ = catch_unwind(AssertUnwindSafe(|| drop(orphans)));
}
