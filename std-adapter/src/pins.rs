//! The memory that devices may keep registered: shared buffers and regions.
//!
//! Only of these does the library see the end. Each registration is undone there, so none outlives its
//! mapping. All other memory is copied, or registered for one transfer.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use doorbell_sys::verbs::Mr;

use crate::Access;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A shared buffer or a region.
#[derive(Debug)]
pub(crate) struct Range {
    pub(crate) start: usize,
    pub(crate) len: usize,
    /// What may be done to its bytes.
    pub(crate) access: Access,
    /// A region's.
    pub(crate) key: Option<u64>,
    pub(crate) serial: u64,
    is_live: AtomicBool,
    /// Each with the endpoint that made it.
    registrations: Mutex<Vec<(u64, Mr)>>,
}

impl Range {
    /// Whether its registrations still stand. Whoever has lent the memory to an operation keeps it so.
    pub(crate) fn is_live(&self) -> bool {
        self.is_live.load(Ordering::Relaxed)
    }

    pub(crate) fn holds(&self, start: usize, len: usize) -> bool {
        start.checked_sub(self.start).is_some_and(|offset| offset <= self.len && len <= self.len - offset)
    }

    /// Keeps a registration until the range ends. Returns false if it has.
    pub(crate) fn keep(&self, endpoint: u64, registration: Mr) -> bool {
        let mut registrations = lock(&self.registrations);
        registrations.extend(self.is_live().then_some((endpoint, registration)));
        self.is_live()
    }

    pub(crate) fn forget(&self, endpoint: u64) {
        lock(&self.registrations).retain(|&(maker, _)| maker != endpoint);
    }
}

/// A domain's ranges, by start.
#[derive(Debug, Default)]
pub(crate) struct Pins {
    ranges: Mutex<BTreeMap<(usize, u64), Arc<Range>>>,
    serials: AtomicU64,
}

/// Only in a forked child is any left, and its registrations are the parent's.
impl Drop for Pins {
    fn drop(&mut self) {
        let ranges = std::mem::take(self.ranges.get_mut().unwrap_or_else(PoisonError::into_inner));
        ranges.into_values().for_each(std::mem::forget);
    }
}

impl Pins {
    pub(crate) fn add(&self, start: *mut u8, len: usize, access: Access, key: Option<u64>) -> Arc<Range> {
        let (start, serial) = (start.expose_provenance(), self.serials.fetch_add(1, Ordering::Relaxed));
        let range = Arc::new(Range {
            start,
            len,
            access,
            key,
            serial,
            is_live: true.into(),
            registrations: Mutex::default(),
        });
        lock(&self.ranges).insert((start, serial), range.clone());
        range
    }

    /// No device reaches the range once this returns.
    pub(crate) fn end(&self, range: &Range) {
        lock(&self.ranges).remove(&(range.start, range.serial));
        let mut registrations = lock(&range.registrations);
        range.is_live.store(false, Ordering::Relaxed);
        registrations.clear();
    }

    /// Among the ranges that start nearest below `start`, the oldest that `suits`.
    pub(crate) fn find(&self, start: usize, suits: impl Fn(&Range) -> bool) -> Option<Arc<Range>> {
        let ranges = lock(&self.ranges);
        let (&(nearest, _), _) = ranges.range(..=(start, u64::MAX)).next_back()?;
        ranges
            .range((nearest, 0)..=(nearest, u64::MAX))
            .map(|(_, range)| range)
            .find(|range| suits(range))
            .cloned()
    }
}
