//! How the owner learns that an operation is over, and how it gives one up.

use super::op::{Flags, Kind, Marks, Op, Phase};
use super::{Endpoint, Engine};
use crate::link::Link;
use crate::table::Id;
use crate::{Error, Outcome, Peer};

/// An operation that has not been taken yet. It is a slot and a generation, so a stale one is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a request holds its slot until it is taken"]
pub struct Request(u64);

impl Request {
    #[inline(always)]
    pub(super) const fn new(index: u32, generation: u32) -> Self {
        Self((generation as u64) << 32 | index as u64)
    }

    /// The handle as a number, which is not zero for a real request.
    #[inline(always)]
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// The handle with these [`Self::bits`].
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub(super) const fn index(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub(super) const fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// An operation that was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a request holds its slot until it is taken"]
pub enum Started<T = ()> {
    /// It is over already, and its buffer is the caller's again.
    Done(T),
    /// It will complete exactly once.
    Pending(Request),
}

impl<T> Started<T> {
    /// Changes the result of one that is over already.
    #[inline(always)]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Started<U> {
        match self {
            Self::Done(result) => Started::Done(change(result)),
            Self::Pending(request) => Started::Pending(request),
        }
    }
}

/// How an operation ended, or what a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// Success, or the error.
    pub outcome: Outcome,
    /// The other side. A receive from any source that never matched has none.
    pub peer: Option<Peer>,
    /// The message's tag, or for an untagged message the number of its receive queue.
    pub tag: u64,
    /// The message's true length, even if it was truncated.
    pub length: u64,
    /// The message's immediate data, or the value that an atomic fetched.
    pub data: Option<u64>,
}

/// An entry of the completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// What was given to [`Endpoint::notify`] or [`Endpoint::receive_many`].
    pub context: u64,
    /// How the operation ended.
    pub status: Status,
    /// Where in a multi-receive buffer this message lies. The buffer's own completion has none.
    pub part: Option<*mut u8>,
}

impl<L: Link> Endpoint<'_, L> {
    /// If the request is complete, frees it and returns its status. It makes no progress.
    ///
    /// # Errors
    /// [`Error::UnknownRequest`].
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> Result<Option<Status>, Error> {
        let id = self.engine.op(request).ok_or(Error::UnknownRequest)?;
        if self.engine.ops[id].phase == Phase::Done { Ok(Some(self.engine.take_done(id))) } else { Ok(None) }
    }

    /// Whether [`Self::take`] would return `None`.
    #[inline(always)]
    pub fn is_pending(&self, request: Request) -> bool {
        self.engine.op(request).is_some_and(|id| self.engine.ops[id].phase != Phase::Done)
    }

    /// Has [`Self::next_completion`] report the request, with `context`, when it is complete.
    ///
    /// # Errors
    /// [`Error::UnknownRequest`].
    pub fn notify(&mut self, request: Request, context: u64) -> Result<(), Error> {
        let engine = &mut self.engine;
        let id = engine.op(request).ok_or(Error::UnknownRequest)?;
        engine.extras[id].context = context;
        if !engine.ops[id].flags.contains(Flags::NOTIFY) && engine.ops[id].phase == Phase::Done {
            engine.completions.push(&mut engine.ops, id);
        }
        engine.ops[id].flags |= Flags::NOTIFY;
        Ok(())
    }

    /// Takes the oldest completion that asked to be reported. It makes no progress.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        let engine = &mut self.engine;
        let id = engine.completions.first()?;
        let part = engine.ops[id].flags.contains(Flags::PART).then_some(engine.ops[id].start);
        Some(Completion { context: engine.extras[id].context, part, status: engine.take_done(id) })
    }

    /// Asks that a message operation end early. The request still completes exactly once: with
    /// [`Error::Cancelled`] if nothing was delivered, and as usual if it was too late.
    ///
    /// A receive can be cancelled until it matches, and a watch at any time. A send can be cancelled until
    /// it is done or has matched; once it has been announced, that takes an answer from the peer.
    ///
    /// # Errors
    /// [`Error::UnknownRequest`].
    pub fn cancel(&mut self, request: Request) -> Result<(), Error> {
        let engine = &mut self.engine;
        let id = engine.op(request).ok_or(Error::UnknownRequest)?;
        let Op { phase, flags, .. } = engine.ops[id];
        if phase == Phase::Posted {
            engine.unpost(id, Error::Cancelled);
        } else if phase == Phase::Watching {
            engine.complete(id, Error::Cancelled.into());
        } else if flags.contains(Flags::WORKING) && engine.work[id].kind == Kind::Send {
            let (slot, marks) = (engine.slot_of(id), engine.work[id].marks);
            if !marks.contains(Marks::SENT) {
                engine.finish(id, Error::Cancelled.into());
            } else if marks & (Marks::ANSWERED | Marks::CLEARED | Marks::RECALLED | Marks::SETTLED)
                == Marks::ANSWERED
            {
                engine.work[id].marks |= Marks::RECALLED;
                if phase == Phase::Waiting {
                    engine.await_ack(slot, id);
                }
            }
            self.serve(slot);
        }
        Ok(())
    }
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn status(&self, id: Id<Op>) -> Status {
        let Op { pattern, length, outcome, .. } = self.ops[id];
        Status { outcome, peer: Peer::of_source(pattern.source), tag: pattern.tag, length, data: None }
    }

    #[inline(always)]
    pub(super) fn take_done(&mut self, id: Id<Op>) -> Status {
        let (mut status, flags) = (self.status(id), self.ops[id].flags);
        if flags.intersects(Flags::DATA | Flags::NOTIFY) {
            core::hint::cold_path();
            status.data = flags.contains(Flags::DATA).then(|| self.extras[id].data);
            if flags.contains(Flags::NOTIFY) {
                self.completions.remove(&mut self.ops, id);
            }
        }
        self.free_op(id);
        status
    }

    /// What to return for a new operation, which may be over already.
    pub(super) fn started(&mut self, id: Id<Op>) -> Started<Status> {
        if self.ops[id].phase == Phase::Done {
            Started::Done(self.take_done(id))
        } else {
            Started::Pending(self.request(id))
        }
    }
}

impl Started<Status> {
    /// Turns a failure that is known already into an error, and keeps the wanted part of a success.
    pub(super) fn checked<T>(self, part: impl FnOnce(Status) -> T) -> Result<Started<T>, Error> {
        match self {
            Self::Done(status) => status.outcome.result().map(|()| Started::Done(part(status))),
            Self::Pending(request) => Ok(Started::Pending(request)),
        }
    }
}
