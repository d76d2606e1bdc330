//! What endpoints share: settings, regions and the allocator.

use std::sync::Arc;

use doorbell_core::{RegionSlot, Regions};
use doorbell_sys::Mapping;

use crate::heap::{Heap, Purpose};
use crate::settings::{Key, Transport};
use crate::{Endpoint, Error, ErrorKind, Settings, SharedBuffer};

/// Settings, regions and shared buffers, for any number of endpoints in any threads. Clones are the same
/// domain.
///
/// A peer of any of its endpoints can reach each of its regions whose key it knows.
#[derive(Clone, Debug)]
pub struct Domain(Arc<Common>);

#[derive(Debug)]
struct Common {
    settings: Settings,
    heap: Arc<Heap>,
    /// It borrows `_slots`, so it is declared first.
    regions: Regions<'static>,
    _slots: Mapping,
}

impl Domain {
    /// A domain with the settings of the environment.
    ///
    /// # Errors
    /// As for [`Settings::from_env`] and [`Self::new`].
    pub fn from_env() -> Result<Self, Error> {
        Self::new(Settings::from_env()?)
    }

    /// A domain with these settings.
    ///
    /// # Errors
    /// [`ErrorKind::System`], or [`ErrorKind::InvalidSetting`] if the settings allow no link that exists.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        if ![Transport::Shm, Transport::Verbs, Transport::Tcp].into_iter().any(|link| settings.allows(link)) {
            let message = format!("{} names no link that this release has", settings.quote(Key::Transports));
            return Err(Error::explained(ErrorKind::InvalidSetting, message));
        }
        let count = settings.size(Key::MaxRegions);
        let slots = Mapping::private(count * size_of::<RegionSlot>())
            .map_err(|cause| Error::system("map the region table", &cause))?;
        // SAFETY: zeros are empty slots, and the mapping outlives the table, which is never given out for
        // longer.
        let regions =
            Regions::new(unsafe { std::slice::from_raw_parts(slots.start().cast().as_ptr(), count) });
        Ok(Self(Arc::new(Common { settings, heap: Arc::new(Heap::new()), regions, _slots: slots })))
    }

    /// A new endpoint.
    ///
    /// # Errors
    /// [`ErrorKind::System`], [`ErrorKind::InvalidSetting`] if the settings name what this host lacks, or
    /// [`ErrorKind::Forked`] for a domain that was inherited.
    pub fn endpoint(&self) -> Result<Endpoint, Error> {
        Endpoint::open(self)
    }

    /// A zeroed buffer that starts on a page, and that local peers can map.
    ///
    /// # Errors
    /// As for [`Self::endpoint`].
    pub fn alloc(&self, len: usize) -> Result<SharedBuffer, Error> {
        self.0.heap.alloc(Purpose::Buffers, len)
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.0.heap
    }

    /// The table of regions.
    ///
    /// # Errors
    /// In a forked child, whose copy of it is wiped.
    pub(crate) fn regions(&self) -> Result<&Regions<'_>, ErrorKind> {
        self.0.heap.check_process().map(|()| &self.0.regions)
    }
}
