//! The only door to atomics, so that loom checks the code that ships.
//!
//! Every ordering that a protocol relies on is named by an [`Edge`], at both of its ends. Under loom a
//! model can weaken one edge, to show that it would notice.

#![allow(unsafe_code, clippy::disallowed_types, clippy::disallowed_methods)]

use core::ptr::NonNull;
pub(crate) use core::sync::atomic::Ordering::{self, Relaxed};
#[cfg(all(not(loom), target_has_atomic = "64"))]
pub(crate) type AtomicU64 = core::sync::atomic::AtomicU64;
#[cfg(not(loom))]
pub(crate) type AtomicU32 = core::sync::atomic::AtomicU32;
#[cfg(not(loom))]
use core::{cell::UnsafeCell, hint::spin_loop, sync::atomic::fence};

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64};
#[cfg(loom)]
use loom::{cell::UnsafeCell, hint::spin_loop, sync::atomic::fence};

/// A happens-before edge that some protocol depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(loom), expect(unreachable_pub, reason = "only the models see it"))]
pub enum Edge {
    /// A frame's bytes are written before its stamp is seen.
    FrameReady,
    /// A frame is read before its space is written again.
    SpaceFree,
    /// Either the waiter sees the work, or the worker sees the waiter.
    Attention,
    /// A path is marked before its bell is heard.
    BellRung,
    /// The halves of a split counter are seen in the order written.
    CounterCarry,
    /// A region is described before it can be pinned.
    RegionLive,
    /// An access ends before its region is removed.
    RegionUnpinned,
    /// One registration ends before the next begins.
    Registrar,
    /// A direct write to a peer's region is visible before what follows a fence, signal or flush.
    RemoteWrite,
    /// What a party did before a barrier is visible to all who have passed it.
    #[cfg(target_has_atomic = "64")]
    Arrival,
    /// A party has prepared its node before its predecessor writes there.
    LockRequested,
    /// What a lock's holder did is visible to the next.
    LockGranted,
}

#[cfg(loom)]
std::thread_local! {
    static WEAKENED: core::cell::Cell<Option<Edge>> = const { core::cell::Cell::new(None) };
}

impl Edge {
    /// Makes this edge relaxed for the models that the calling thread runs.
    #[cfg(loom)]
    pub fn weaken(self) {
        WEAKENED.set(Some(self));
    }

    #[inline(always)]
    fn or_weakened(self, ordering: Ordering) -> Ordering {
        #[cfg(loom)]
        if WEAKENED.get() == Some(self) {
            return Relaxed;
        }
        ordering
    }

    #[inline(always)]
    pub(crate) fn release(self) -> Ordering {
        self.or_weakened(Ordering::Release)
    }

    #[inline(always)]
    pub(crate) fn acquire(self) -> Ordering {
        self.or_weakened(Ordering::Acquire)
    }

    #[inline(always)]
    pub(crate) fn fence(self, ordering: Ordering) {
        if self.or_weakened(ordering) != Relaxed {
            fence(ordering);
        }
    }
}

#[inline]
pub(crate) fn relax() {
    spin_loop();
}

/// Data that an atomic protocol guards, reached only through closures so that loom sees each access.
#[derive(Debug, Default)]
pub(crate) struct Guarded<T>(UnsafeCell<T>);

impl<T: Copy> Guarded<T> {
    #[cfg(not(loom))]
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    /// No thread writes meanwhile.
    pub(crate) unsafe fn read(&self) -> T {
        // SAFETY: the caller excludes writers.
        #[cfg(not(loom))]
        return unsafe { *self.0.get() };
        // SAFETY: as above.
        #[cfg(loom)]
        return self.0.with(|value| unsafe { *value });
    }

    /// # Safety
    /// No thread reads or writes meanwhile.
    pub(crate) unsafe fn write(&self, new: T) {
        // SAFETY: the caller excludes everyone else.
        #[cfg(not(loom))]
        return unsafe { *self.0.get() = new };
        // SAFETY: as above.
        #[cfg(loom)]
        return self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// Four bytes of shared memory under loom: an atomic, and a cell that detects races on payload.
#[cfg(loom)]
#[derive(Default)]
pub struct ModelWord(pub AtomicU32, pub UnsafeCell<u32>);

#[cfg(loom)]
type Unit = ModelWord;
#[cfg(not(loom))]
type Unit = u8;
const BYTES_PER_UNIT: usize = if cfg!(loom) { 4 } else { 1 };

/// A position in memory that another process or device also writes.
#[derive(Clone, Copy, Debug)]
pub struct Shared(NonNull<Unit>);

// SAFETY: it is only an address; each access through it is unsafe and argued where it is made.
unsafe impl Send for Shared {}

impl Shared {
    /// Wraps an address.
    pub const fn new(at: NonNull<Unit>) -> Self {
        Self(at)
    }

    /// The address.
    #[inline(always)]
    pub const fn as_ptr(self) -> *mut Unit {
        self.0.as_ptr()
    }

    /// The position `bytes` further on.
    ///
    /// # Safety
    /// It lies in the same mapping.
    #[inline(always)]
    pub unsafe fn at(self, bytes: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { self.0.add(bytes / BYTES_PER_UNIT) })
    }

    /// Hints that the cache line `bytes` further on will be read. It need not be mapped.
    #[inline(always)]
    pub(crate) fn prefetch(self, bytes: usize) {
        let _at = self.as_ptr().wrapping_byte_add(bytes);
        // SAFETY: a prefetch has no effect that a program can observe, and never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            core::arch::asm!("prefetcht0 [{}]", in(reg) _at, options(nostack, readonly, preserves_flags))
        };
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            core::arch::asm!("prfm pldl1keep, [{}]", in(reg) _at, options(nostack, readonly, preserves_flags))
        };
    }

    /// As [`Self::prefetch`], for a line that will be written: it is taken from other cores' caches.
    #[inline(always)]
    pub(crate) fn prefetch_to_write(self, bytes: usize) {
        let _at = self.as_ptr().wrapping_byte_add(bytes);
        // SAFETY: as in `prefetch`.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            core::arch::asm!("prefetchw [{}]", in(reg) _at, options(nostack, readonly, preserves_flags))
        };
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            core::arch::asm!("prfm pstl1keep, [{}]", in(reg) _at, options(nostack, readonly, preserves_flags))
        };
    }

    /// # Safety
    /// The position is aligned to four bytes and stays mapped for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn word<'a>(self) -> &'a AtomicU32 {
        // SAFETY: the caller's promise; every bit pattern is a valid atomic.
        #[cfg(not(loom))]
        return unsafe { self.0.cast().as_ref() };
        // SAFETY: as above.
        #[cfg(loom)]
        return unsafe { &self.0.as_ref().0 };
    }
}
