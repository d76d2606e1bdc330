//! What an endpoint is made with.

use core::time::Duration;

use super::connect::Listener;
use super::directory::Directory;
use super::op::{Extra, Op, Work};
use super::pair::Pair;
use super::parcel::{Parcel, Store};
use super::setup::Setup;
use crate::blocks::{BLOCK, Blocks};
use crate::matching::Posted;
use crate::table::{Id, Table};
use crate::{Error, Memory, Peer, Secret};

/// How much an endpoint can hold at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Peers, known or connected: 1 to [`Peer::MAX`].
    pub peers: u32,
    /// Requests, from when they are posted until they are taken: 1 to [`Self::MAX_SLOTS`].
    pub requests: u32,
    /// Messages and announcements that have no receive yet: from `peers` to [`Self::MAX_SLOTS`].
    pub unexpected_messages: u32,
    /// Bytes of their payload. Messages of up to 16 bytes need none.
    pub unexpected_bytes: usize,
    /// The depth of each sequence ring, a power of two up to 16,384. It limits the frames in flight on a
    /// connection that has several paths or an unordered one.
    pub early: u32,
    /// Ports listened on.
    pub listeners: u32,
}

impl Capacity {
    /// The most requests, and the most unexpected messages.
    pub const MAX_SLOTS: u32 = 1 << 26;

    /// Sets both limits on unexpected traffic, so that it takes at most `bytes` with its bookkeeping.
    /// There is one message for every 512 bytes, and `peers` is lowered to half as many if it is more.
    #[must_use]
    pub fn with_unexpected_memory(self, bytes: usize) -> Self {
        let unexpected_messages = (bytes / 512).clamp(2, Self::MAX_SLOTS as usize) as u32;
        let peers = self.peers.min(unexpected_messages / 2);
        let envelopes = Self { peers, unexpected_messages, unexpected_bytes: 0, ..self };
        let blocks = bytes.saturating_sub(Store::size(&envelopes)) / Blocks::FOOTPRINT;
        Self { unexpected_bytes: blocks * BLOCK, ..envelopes }
    }

    /// The bytes that [`Endpoint::new`](super::Endpoint::new) needs.
    pub const fn memory_size(&self) -> usize {
        Table::<Pair>::size(self.peers)
            .saturating_add(Table::<Setup>::size(self.peers))
            .saturating_add(Directory::size(self.peers))
            .saturating_add(Table::<Op>::size(self.requests))
            .saturating_add(Table::<Extra>::size(self.requests))
            .saturating_add(Table::<Work>::size(self.requests))
            .saturating_add(Posted::<Op>::size(self.requests))
            .saturating_add(Store::size(self))
            .saturating_add(Memory::size_of::<Id<Parcel>>(self.early_slots()))
            .saturating_add(Memory::size_of::<Listener>(self.listeners as usize))
    }

    pub(super) const fn early_slots(&self) -> usize {
        (self.peers as usize + 1).saturating_mul(self.early as usize)
    }

    pub(super) const fn blocks(&self) -> u32 {
        let blocks = self.unexpected_bytes / BLOCK;
        if blocks < 1 << 30 { blocks as u32 } else { 1 << 30 }
    }
}

/// An endpoint's identity, capacity and tuning.
#[derive(Clone, Copy)]
pub struct Config {
    /// A number that no other endpoint has, such as a random one.
    pub id: u64,
    /// Unguessable bytes, fresh for each endpoint.
    pub secret: Secret,
    /// How much it can hold.
    pub capacity: Capacity,
    /// The longest message that is sent without asking the receiver first: up to 16 MiB.
    pub eager_limit: u32,
    /// The first wait before a connection frame is sent again. Each further wait is twice as long.
    pub first_retry: Duration,
    /// The longest such wait. Retries go on for as long as the link holds the peer to be alive.
    pub max_retry: Duration,
    /// Where each connection's counts start. Any value works.
    pub first_number: u32,
}

impl Config {
    /// The usual tuning.
    pub const fn new(id: u64, secret: Secret, capacity: Capacity) -> Self {
        Self {
            id,
            secret,
            capacity,
            eager_limit: 64 << 10,
            first_retry: Duration::from_millis(5),
            max_retry: Duration::from_millis(400),
            // Just below the wrap, so that a fault there could not hide in a rare long run.
            first_number: u32::MAX - 100,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let capacity = &self.capacity;
        let valid = (1..=Peer::MAX).contains(&capacity.peers)
            && (1..=Capacity::MAX_SLOTS).contains(&capacity.requests)
            && (capacity.peers..=Capacity::MAX_SLOTS).contains(&capacity.unexpected_messages)
            && capacity.early.is_power_of_two()
            && capacity.early <= 1 << 14
            && self.eager_limit <= 16 << 20
            && !self.first_retry.is_zero()
            && (self.first_retry..Duration::from_secs(3600)).contains(&self.max_retry);
        if valid { Ok(()) } else { Err(Error::InvalidArgument) }
    }
}
