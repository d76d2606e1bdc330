//! The peers that an endpoint knows of. One that has never been used costs only its entry here.

use core::ops::{Index, IndexMut};

use zerocopy::FromZeros;

use super::Slot;
use crate::chains::{Chains, hash};
use crate::table::{Linked, Links, List, Pool, Table};
use crate::{Address, Error, Memory, Peer};

/// Departed peers whose handles still explain how they ended, before their slots are reused.
const REMEMBERED: u32 = 64;

/// Which of the directory's lists an entry is on.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub(super) enum Listed {
    Nowhere = 0,
    Callers,
    Departed,
}

#[derive(FromZeros)]
pub(super) struct Known {
    /// Without `has_address`, only its id is set.
    pub(super) address: Address,
    pub(super) handle: u32,
    links: Links<Known>,
    pub(super) listed: Listed,
    pub(super) has_address: bool,
    /// The owner holds the handle, so the slot outlives the connection.
    pub(super) kept: bool,
    /// The owner has given the handle up.
    pub(super) forgotten: bool,
}

impl Linked for Known {
    fn links(&mut self) -> &mut Links<Self> {
        &mut self.links
    }
}

pub(super) struct Directory<'m> {
    entries: Pool<'m, Known>,
    /// The connection that each address stands for, by endpoint id, behind any that were given up and have
    /// yet to end.
    by_id: Chains<'m, Known>,
    /// Requests to a listener that the owner has not seen, oldest first.
    callers: List<Known>,
    departed: List<Known>,
    departures: u32,
    /// Differs between endpoints, so that a handle given to the wrong one is nearly always refused.
    first_generation: u32,
}

impl<'m> Directory<'m> {
    pub(super) const fn size(peers: u32) -> usize {
        Table::<Known>::size(peers).saturating_add(Chains::<Known>::size(peers))
    }

    pub(super) fn new(memory: &mut Memory<'m>, peers: u32, endpoint: u64) -> Result<Self, Error> {
        let (entries, by_id) = (Pool::new(memory, peers)?, Chains::new(memory, peers)?);
        Ok(Self {
            entries,
            by_id,
            callers: List::EMPTY,
            departed: List::EMPTY,
            departures: 0,
            first_generation: hash(endpoint),
        })
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        self.entries.touched()
    }

    pub(super) fn peer(&self, slot: Slot) -> Result<Peer, Error> {
        Peer::from_bits(self[slot].handle).ok_or(Error::UnknownPeer)
    }

    pub(super) fn resolve(&self, peer: Peer) -> Result<Slot, Error> {
        let slot = self.entries.check(peer.index());
        slot.filter(|&slot| self[slot].handle == peer.bits() && !self[slot].forgotten)
            .ok_or(Error::UnknownPeer)
    }

    /// The entry that an address stands for.
    pub(super) fn find(&mut self, id: u64) -> Option<Slot> {
        self.by_id
            .find(hash(id), |slot| self.entries[slot].address.id() == id && !self.entries[slot].forgotten)
    }

    /// The entry whose turn it is to be connected: the peer has room for only one at a time.
    pub(super) fn foremost(&mut self, id: u64) -> Option<Slot> {
        self.by_id.find(hash(id), |slot| self.entries[slot].address.id() == id)
    }

    /// A new entry. The flag says whether the slot has held a connection before.
    pub(super) fn add(&mut self, address: Address) -> Result<(Slot, bool), Error> {
        let unused = if self.departures > REMEMBERED { None } else { self.entries.allocate() };
        let slot = unused.or(self.departed.first()).ok_or(Error::TooManyPeers)?;
        self.withdraw(slot);
        self.list(slot, Listed::Nowhere);
        let handle = Peer::successor(
            if unused.is_some() { self.first_generation } else { self[slot].handle },
            slot.index(),
        );
        self[slot] = Known { address, handle, ..Known::new_zeroed() };
        Ok((slot, unused.is_none()))
    }

    /// Makes an entry the one that its address stands for.
    pub(super) fn publish(&mut self, slot: Slot) {
        self.by_id.reserve(slot.index());
        self.by_id.insert(slot, hash(self[slot].address.id()));
    }

    pub(super) fn withdraw(&mut self, slot: Slot) {
        if self.by_id.contains(slot) {
            self.by_id.remove(slot);
        }
    }

    pub(super) fn forget(&mut self, slot: Slot) {
        (self[slot].kept, self[slot].forgotten) = (false, true);
    }

    pub(super) fn first_caller(&self) -> Option<Slot> {
        self.callers.first()
    }

    /// Moves an entry to the end of a list, unless it is on it.
    pub(super) fn list(&mut self, slot: Slot, to: Listed) {
        let from = core::mem::replace(&mut self[slot].listed, to);
        match from {
            _ if from == to => return,
            Listed::Nowhere => {}
            Listed::Callers => self.callers.remove(&mut self.entries, slot),
            Listed::Departed => self.departed.remove(&mut self.entries, slot),
        }
        match to {
            Listed::Nowhere => {}
            Listed::Callers => self.callers.push(&mut self.entries, slot),
            Listed::Departed => self.departed.push(&mut self.entries, slot),
        }
        self.departures =
            self.departures + u32::from(to == Listed::Departed) - u32::from(from == Listed::Departed);
    }
}

impl Index<Slot> for Directory<'_> {
    type Output = Known;

    fn index(&self, slot: Slot) -> &Known {
        &self.entries[slot]
    }
}

impl IndexMut<Slot> for Directory<'_> {
    fn index_mut(&mut self, slot: Slot) -> &mut Known {
        &mut self.entries[slot]
    }
}
