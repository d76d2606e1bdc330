//! The endpoint: every protocol, over any [`Link`].
//!
//! It has two halves. [`Engine`] is all the state, and takes in what a poll delivers; it cannot reach the
//! link, so whatever must be sent in answer is left on a connection's lists. [`Endpoint`] adds the link,
//! takes the owner's calls, and works those lists off.
//!
//! | Module | Job |
//! |---|---|
//! | `op`, `parcel`, `pair`, `directory` | the tables: operations, stored frames, connections, known peers |
//! | `send`, `receive`, `remote`, `request` | the owner's calls |
//! | `run`, `arrive`, `control`, `target` | numbered frames, control frames, and peers' remote accesses |
//! | `service`, `batch`, `rendezvous` | what is sent, and in which order |
//! | `connect`, `setup`, `paths`, `admit`, `teardown` | the life of a connection |

#![allow(unsafe_code)]

mod admit;
mod arrive;
mod batch;
mod config;
mod connect;
mod control;
mod directory;
mod op;
mod pair;
mod parcel;
mod paths;
mod receive;
mod remote;
mod rendezvous;
mod request;
mod run;
mod send;
mod service;
mod setup;
mod target;
mod teardown;

pub use config::{Capacity, Config};
pub use connect::{Admission, Caller, Queue};
pub use receive::Claim;
pub use remote::{RegionInfo, Remote, Signal};
pub use request::{Completion, Request, Started, Status};
pub use send::{Label, Until};
pub use service::Stall;

use self::admit::Notice;
use self::connect::Listener;
use self::directory::{Directory, Known};
use self::op::{Extra, Op, Work};
use self::pair::Pair;
use self::parcel::{Parcel, Store};
use self::setup::Setup;
use crate::blocks::blocks_for;
use crate::credit::Budget;
use crate::link::Link;
use crate::matching::Posted;
use crate::table::{Id, List, Pool, Table};
use crate::{Address, Counter, Counters, Error, Memory, Regions};

/// The index of a peer, in the directory and in the tables of connections.
type Slot = Id<Known>;

/// One party to messages and remote accesses. It has one owner and no lock.
///
/// Make it with [`Self::new`], give its [`Self::address`] to others, and [`Self::add_peer`] theirs. An
/// operation either finishes at once or returns a [`Request`]. Call [`Self::progress`] until [`Self::take`]
/// yields the request's status, and [`Self::tick`] now and then with the time. End with [`Self::close`].
pub struct Endpoint<'m, L> {
    link: L,
    engine: Engine<'m>,
}

// SAFETY: the raw pointers are to buffers that the callers of unsafe methods lent to the endpoint,
// whichever thread it moves to. The rest is plain data and references to thread-safe tables.
unsafe impl<L: Send> Send for Endpoint<'_, L> {}

struct Engine<'m> {
    pairs: Table<'m, Pair, Known>,
    ops: Pool<'m, Op>,
    extras: Table<'m, Extra, Op>,
    work: Table<'m, Work, Op>,
    posted: Posted<'m, Op>,
    store: Store<'m>,
    /// A hint for which kind of run to try.
    last_was_unexpected: bool,
    /// Finished operations that asked to be reported.
    completions: List<Op>,
    /// Connections with something to send or to wait out.
    scheduled: List<Known>,
    /// What a poll found that only the half with the link can deal with.
    notice: Option<Notice>,
    budget: Budget,
    /// Each connection's sequence ring, one after another.
    early: &'m mut [Id<Parcel>],
    directory: Directory<'m>,
    setups: Table<'m, Setup, Known>,
    listeners: &'m mut [Listener],
    counters: &'m Counters,
    regions: &'m Regions<'m>,
    config: Config,
    nonces: u64,
    /// Connections that are neither idle nor closed.
    in_use: u32,
    /// Those among them that wait for the owner to accept or reject.
    undecided: u32,
    closing: bool,
}

impl<'m, L: Link> Endpoint<'m, L> {
    /// An endpoint in `memory`, which must have [`Capacity::memory_size`] bytes.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a `config` outside its documented limits, and
    /// [`Error::MemoryTooSmall`].
    pub fn new(
        config: Config,
        mut memory: Memory<'m>,
        link: L,
        regions: &'m Regions<'m>,
        counters: &'m Counters,
    ) -> Result<Self, Error> {
        config.check()?;
        let (memory, capacity) = (&mut memory, config.capacity);
        let eager_blocks = blocks_for(config.eager_limit as usize).max(1) as u32;
        let engine = Engine {
            pairs: Table::new(memory, capacity.peers)?,
            ops: Pool::new(memory, capacity.requests)?,
            extras: Table::new(memory, capacity.requests)?,
            work: Table::new(memory, capacity.requests)?,
            posted: Posted::new(memory, capacity.requests)?,
            store: Store::new(memory, &capacity)?,
            last_was_unexpected: false,
            completions: List::EMPTY,
            scheduled: List::EMPTY,
            notice: None,
            budget: Budget::new(capacity.unexpected_messages, capacity.peers, eager_blocks),
            early: memory.take(capacity.early_slots())?,
            directory: Directory::new(memory, capacity.peers, config.id)?,
            setups: Table::new(memory, capacity.peers)?,
            listeners: memory.take(capacity.listeners as usize)?,
            counters,
            regions,
            config,
            nonces: 0,
            in_use: 0,
            undecided: 0,
            closing: false,
        };
        Ok(Self { link, engine })
    }

    /// What peers need in order to reach this endpoint.
    pub fn address(&self) -> Address {
        Address::new(self.engine.config.id, self.engine.config.secret, |contact| self.link.describe(contact))
    }

    /// The link.
    pub fn link(&self) -> &L {
        &self.link
    }

    /// The link, for what only its own kind knows, such as how to sleep.
    ///
    /// # Safety
    /// The caller does not replace it, and leaves the methods of [`Link`] to the endpoint.
    #[inline(always)]
    pub unsafe fn link_mut(&mut self) -> &mut L {
        &mut self.link
    }

    /// Takes in what has arrived and sends what can be sent, within a bounded amount of work.
    ///
    /// Returns false if there was nothing to do. Nothing changes then until the link has news, a call is
    /// made, or [`Self::next_deadline`] passes, so the owner may sleep.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let arrived = self.link.poll(&mut self.engine);
        if self.engine.notice.is_some() || !self.engine.scheduled.is_empty() {
            return self.service() | arrived;
        }
        arrived
    }

    /// [`Self::progress`] as a call, for where it is not the innermost loop.
    #[inline(never)]
    pub fn progress_outlined(&mut self) -> bool {
        self.progress()
    }
}

impl Engine<'_> {
    #[inline(always)]
    fn count(&self, counter: Counter, amount: u64) {
        self.counters.add(counter, amount);
    }
}
