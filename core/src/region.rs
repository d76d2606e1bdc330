//! The table of memory that peers may reach, shared by the endpoints of a domain.
//!
//! An access pins its slot for the length of one copy and never waits. Registration and removal take
//! turns among themselves, and removal also waits for the pins, so that the memory is the caller's again
//! when it returns. `state` guards a slot's `region`: it is written while not live and not pinned, and
//! read while pinned.

#![allow(unsafe_code)]

use crate::Error;
use crate::chains::hash;
use crate::sync::{AtomicU32, Edge, Guarded, Relaxed, relax};

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Get from it.
        const READ = 1;
        /// Put into it.
        const WRITE = 2;
        /// Both, which atomics need.
        const READ_WRITE = 3;
    }
}

/// Checks an access of `len` bytes at `offset` against a region's length and rights.
#[inline(always)]
pub(crate) fn permit(size: u64, rights: Access, offset: u64, len: u64, wanted: Access) -> Result<(), Error> {
    if !rights.contains(wanted) {
        Err(Error::AccessDenied)
    } else if offset > size || len > size - offset {
        Err(Error::OutOfBounds)
    } else {
        Ok(())
    }
}

/// Memory that peers address by key and offset.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    /// The name by which peers know it.
    pub key: u64,
    /// Its first byte.
    pub base: *mut u8,
    /// Its length.
    pub len: usize,
    /// What peers may do.
    pub access: Access,
}

impl Region {
    /// The address of an access, if the region allows it.
    pub(crate) fn locate(&self, offset: u64, len: u64, wanted: Access) -> Result<*mut u8, Error> {
        permit(self.len as u64, self.access, offset, len, wanted)?;
        Ok(self.base.wrapping_add(offset as usize))
    }
}

const LIVE: u32 = 1 << 31;

/// Room for one region. All-zero bytes are an empty slot.
#[derive(Debug, Default)]
pub struct RegionSlot {
    /// `LIVE`, and the number of pins.
    state: AtomicU32,
    region: Guarded<Region>,
}

// SAFETY: `state` guards `region`, as the module describes.
unsafe impl Sync for RegionSlot {}
// SAFETY: the pointer is to memory that `Regions::register` was promised for all threads.
unsafe impl Send for RegionSlot {}

impl RegionSlot {
    /// A slot with no region.
    #[cfg(not(loom))]
    #[expect(clippy::declare_interior_mutable_const, reason = "it initialises arrays")]
    pub const EMPTY: Self = Self {
        state: AtomicU32::new(0),
        region: Guarded::new(Region { key: 0, base: core::ptr::null_mut(), len: 0, access: Access::empty() }),
    };

    fn pin(&self) -> Option<Pinned<'_>> {
        let pin = |state| (state & LIVE != 0).then_some(state + 1);
        self.state.fetch_update(Edge::RegionLive.acquire(), Relaxed, pin).ok()?;
        // SAFETY: the slot is pinned, so nobody writes it.
        Some(Pinned { slot: self, region: unsafe { self.region.read() } })
    }
}

/// A region that cannot be removed while this value lives.
#[derive(Debug)]
pub struct Pinned<'a> {
    slot: &'a RegionSlot,
    region: Region,
}

impl core::ops::Deref for Pinned<'_> {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        self.slot.state.fetch_sub(1, Edge::RegionUnpinned.release());
    }
}

/// Regions by key, in an open-addressed table over lent slots.
#[derive(Debug)]
pub struct Regions<'m> {
    slots: &'m [RegionSlot],
    /// The longest probe that any registration has needed. A lookup goes no further.
    reach: AtomicU32,
    registering: AtomicU32,
}

impl<'m> Regions<'m> {
    /// A table over empty `slots`. Lookups are quickest while half of them stay empty.
    pub fn new(slots: &'m [RegionSlot]) -> Self {
        Self { slots, reach: AtomicU32::new(0), registering: AtomicU32::new(0) }
    }

    /// Opens a region to peers.
    ///
    /// # Safety
    /// Until the key is deregistered, the memory is valid for the access from any thread at any time.
    ///
    /// # Errors
    /// [`Error::InUse`] if the key is taken, and [`Error::TooManyRegions`].
    pub unsafe fn register(&self, region: Region) -> Result<(), Error> {
        self.exclusively(|| {
            if self.pin(region.key).is_some() {
                return Err(Error::InUse);
            }
            let mut slots = self.probe(region.key, self.slots.len()).zip(1..);
            let (slot, reach) =
                slots.find(|(slot, _)| slot.state.load(Relaxed) == 0).ok_or(Error::TooManyRegions)?;
            self.reach.store(self.reach.load(Relaxed).max(reach), Relaxed);
            // SAFETY: the slot is neither live nor pinned, and only the registrar makes it live.
            unsafe { slot.region.write(region) };
            slot.state.store(LIVE, Edge::RegionLive.release());
            Ok(())
        })
    }

    /// Closes a region, and waits for any copy into or out of it that another thread has begun.
    ///
    /// # Errors
    /// [`Error::AccessDenied`] if no region has the key.
    pub fn deregister(&self, key: u64) -> Result<(), Error> {
        self.exclusively(|| {
            let slot = self.pin(key).ok_or(Error::AccessDenied)?.slot;
            slot.state.fetch_and(!LIVE, Relaxed);
            while slot.state.load(Edge::RegionUnpinned.acquire()) != 0 {
                relax();
            }
            Ok(())
        })
    }

    /// The region with this key.
    pub fn pin(&self, key: u64) -> Option<Pinned<'m>> {
        let reach = self.reach.load(Relaxed) as usize;
        self.probe(key, reach).filter_map(RegionSlot::pin).find(|region| region.key == key)
    }

    fn probe(&self, key: u64, count: usize) -> impl Iterator<Item = &'m RegionSlot> {
        let home = (u64::from(hash(key)) * self.slots.len() as u64) >> 32;
        let (before, after) = self.slots.split_at(home as usize);
        after.iter().chain(before).take(count)
    }

    fn exclusively<T>(&self, change: impl FnOnce() -> T) -> T {
        while self.registering.compare_exchange(0, 1, Edge::Registrar.acquire(), Relaxed).is_err() {
            relax();
        }
        let result = change();
        self.registering.store(0, Edge::Registrar.release());
        result
    }
}
