//! Registered memory.
//!
//! A device keeps the pages that it pinned, even if the process maps others in their place. That cannot be
//! imitated, but it can be noticed: the first page of a region is locked, and a new mapping would not be.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use doorbell_sys::page_size;
use doorbell_sys::verbs::abi::*;

use crate::device::Device;
use crate::{Fabric, Key, key};

/// Remote keys differ from local ones, so that mixing them up shows.
pub(crate) const REMOTE: u32 = 1 << 31;

pub(crate) struct Region {
    device: &'static Device,
    pd: Key,
    bytes: Range<usize>,
    access: u32,
    /// The locked page, unless locking failed or the page has been found unmapped.
    witness: Option<usize>,
}

fn pages(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / page_size() * page_size()..bytes.end.next_multiple_of(page_size())
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

fn errno() -> Option<i32> {
    std::io::Error::last_os_error().raw_os_error()
}

fn is_locked(page: usize) -> bool {
    // SAFETY: on Linux this changes nothing. It only refuses locked pages.
    unsafe {
        libc::syscall(libc::SYS_msync, page, 1usize, libc::MS_INVALIDATE) != 0 && errno() == Some(libc::EBUSY)
    }
}

impl Fabric {
    /// Gives the local key, or an error number.
    pub(crate) fn register(&mut self, pd: &RawPd, bytes: Range<usize>, access: u32) -> Result<u32, i32> {
        let (device, span, writable) =
            (self.device(pd.context), pages(&bytes), access & IBV_ACCESS_LOCAL_WRITE != 0);
        if bytes.is_empty()
            || (!writable && access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0)
        {
            return Err(libc::EINVAL);
        }
        let held = self.regions.values().filter(|region| region.device.name == device.name);
        if device.locked.is_some_and(|most| {
            held.map(|region| pages(&region.bytes).len()).sum::<usize>() + span.len() > most
        }) {
            return Err(libc::ENOMEM);
        }
        let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        // SAFETY: this changes no byte. The empty range fails only if the kernel lacks the advice.
        if unsafe {
            libc::madvise(pointer(span.start), span.len(), advice) != 0
                && libc::madvise(pointer(span.start), 0, advice) == 0
        } {
            return Err(libc::EFAULT);
        }
        // Locking the page again would hide that it was replaced.
        self.find_stale_regions(|page| page == span.start);
        // SAFETY: locking changes no byte.
        unsafe { libc::mlock(pointer(span.start), 1) };
        let witness = is_locked(span.start).then_some(span.start);
        self.serial += 1;
        self.regions.insert(self.serial, Region { device, pd: key(pd), bytes, access, witness });
        self.count("registrations");
        Ok(self.serial)
    }

    pub(crate) fn deregister(&mut self, lkey: u32) {
        let witness = self.regions[&lkey].witness;
        self.find_stale_regions(|page| Some(page) == witness);
        if let Some(page) = self.regions.remove(&lkey).and_then(|region| region.witness)
            && self.regions.values().all(|region| region.witness != witness)
        {
            // SAFETY: unlocking changes no byte.
            unsafe { libc::munlock(pointer(page), 1) };
        }
    }

    pub(crate) fn find_stale_regions(&mut self, among: impl Fn(usize) -> bool) {
        let stale = |page: &mut usize| among(*page) && !is_locked(*page);
        let found = self.regions.values_mut().filter_map(|region| region.witness.take_if(stale)).count();
        *self.counts.entry("stale_regions").or_default() += found as u64;
    }

    /// The start of `buffer`, if its key is of a region in `pd` that holds it and has these rights. As on
    /// hardware, an empty buffer needs no key.
    pub(crate) fn reach(&self, pd: Key, buffer: Sge, rights: u32) -> Option<*mut u8> {
        let start = buffer.addr as usize;
        let end = start.checked_add(buffer.length as usize)?;
        let holds = |region: &Region| {
            region.pd == pd
                && region.access & rights == rights
                && region.bytes.start <= start
                && end <= region.bytes.end
        };
        (start == end || self.regions.get(&buffer.lkey).is_some_and(holds)).then(|| pointer(start).cast())
    }
}
