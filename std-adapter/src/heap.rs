//! Memory that local peers can map: segments, and the allocator that cuts buffers from them.
//!
//! A segment is a memory file. Its first page holds one word, which is cleared when the owner is done with
//! it, so that peers stop using their mappings. Buffers share large segments, because each segment costs a
//! descriptor here and a mapping in every peer. A region has one to itself.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use doorbell_sys::{Mapping, MemoryFile, page_size, process, total_memory};

use crate::extents::Extents;
use crate::pins::{Pins, Range};
use crate::{Access, Error, ErrorKind, SharedBytes};

const POOL_SIZE: usize = 64 << 20;

/// What a segment is for, and so what peers may do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Buffers,
    Region { writable: bool },
}

#[derive(Debug)]
pub(crate) struct Segment {
    /// Not zero, and random, so that a window used with the wrong peer leads nowhere.
    pub(crate) name: u64,
    pub(crate) purpose: Purpose,
    pub(crate) file: MemoryFile,
    pub(crate) mapping: Mapping,
}

/// The word that is not zero while the owner uses the segment in `mapping`.
#[inline(always)]
pub(crate) fn live_word(mapping: &Mapping) -> &AtomicU32 {
    // SAFETY: a mapping is at least one aligned page, and the word is only used as an atomic.
    unsafe { mapping.start().cast().as_ref() }
}

impl Segment {
    /// Its bytes start one page into the file.
    fn new(purpose: Purpose, file: MemoryFile) -> io::Result<Self> {
        let name = u64::from_ne_bytes(process::random()?) | 1;
        let mapping = file.map(true)?;
        live_word(&mapping).store(1, Ordering::Relaxed);
        Ok(Self { name, purpose, file, mapping })
    }

    pub(crate) fn address(&self) -> usize {
        self.mapping.start().addr().get()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.purpose != Purpose::Region { writable: false }
    }
}

/// A segment, with the ranges of it that are free, by offset.
#[derive(Debug)]
struct Pool {
    segment: Arc<Segment>,
    free: Extents,
}

/// A domain's segments.
#[derive(Debug)]
pub(crate) struct Heap {
    /// By address.
    pools: Mutex<BTreeMap<usize, Pool>>,
    /// Changes with the set of segments, so that links can keep a copy of it and take no lock.
    version: AtomicU64,
    pins: Pins,
    process: u32,
}

impl Heap {
    pub(crate) fn new() -> Self {
        Self {
            pools: Mutex::default(),
            version: AtomicU64::new(0),
            pins: Pins::default(),
            process: std::process::id(),
        }
    }

    /// A forked child shares the segments with its parent, and must leave them alone.
    pub(crate) fn check_process(&self) -> Result<(), ErrorKind> {
        if self.process == std::process::id() { Ok(()) } else { Err(ErrorKind::Forked) }
    }

    pub(crate) fn pins(&self) -> &Pins {
        &self.pins
    }

    fn pools(&self) -> MutexGuard<'_, BTreeMap<usize, Pool>> {
        self.pools.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn alloc(self: &Arc<Self>, purpose: Purpose, len: usize) -> Result<SharedBuffer, Error> {
        self.check_process()?;
        if len as u64 > total_memory() {
            let message = format!("cannot allocate {len} bytes: the machine has {}", total_memory());
            return Err(Error::explained(ErrorKind::System, message));
        }
        self.cut(purpose, len)
            .map_err(|cause| Error::system(format_args!("allocate {len} shared bytes"), &cause))
    }

    fn cut(self: &Arc<Self>, purpose: Purpose, len: usize) -> io::Result<SharedBuffer> {
        let (mut pools, pages) = (self.pools(), whole_pages(len));
        let mut shared =
            pools.values_mut().filter(|pool| purpose == Purpose::Buffers && pool.segment.purpose == purpose);
        let (segment, offset) = match shared
            .find_map(|pool| pool.free.take(pages, 1).map(|offset| (pool.segment.clone(), offset)))
        {
            Some(found) => found,
            None => {
                // Pools grow with the heap, so that few descriptors hold much.
                let held: usize = pools.values().map(|pool| pool.segment.mapping.size()).sum();
                let size = if purpose == Purpose::Buffers {
                    whole_pages(POOL_SIZE.max(held / 2).min(MemoryFile::max_size() / 2)).max(pages)
                } else {
                    pages
                };
                let file = MemoryFile::new(c"doorbell-heap", page_size() + size)?;
                let (segment, mut free) = (Arc::new(Segment::new(purpose, file)?), Extents::default());
                free.give(page_size() + pages..page_size() + size);
                pools.insert(segment.address(), Pool { segment: segment.clone(), free });
                self.version.fetch_add(1, Ordering::Release);
                (segment, page_size())
            }
        };
        drop(pools);
        let start = segment.mapping.start().as_ptr().wrapping_add(offset);
        let buffer = SharedBuffer {
            start,
            len,
            range: self.pins.add(start, len, Access::READ_WRITE, None),
            heap: self.clone(),
        };
        segment.file.commit(offset, pages)?;
        if !segment.is_writable() {
            segment.file.forbid_new_writers()?;
        }
        Ok(buffer)
    }

    /// Makes a region's segment of a file, and commits none of it.
    pub(crate) fn adopt(&self, file: MemoryFile) -> io::Result<Arc<Segment>> {
        let segment = Arc::new(Segment::new(Purpose::Region { writable: true }, file)?);
        segment.mapping.set_dumped(0, segment.mapping.size(), false)?;
        self.pools().insert(segment.address(), Pool { segment: segment.clone(), free: Extents::default() });
        self.version.fetch_add(1, Ordering::Release);
        Ok(segment)
    }

    /// Ends what [`Self::adopt`] began.
    pub(crate) fn retire(&self, segment: &Segment) {
        if self.check_process().is_ok() {
            self.remove(&mut self.pools(), segment);
        }
    }

    fn remove(&self, pools: &mut BTreeMap<usize, Pool>, segment: &Segment) {
        live_word(&segment.mapping).store(0, Ordering::SeqCst);
        pools.remove(&segment.address());
        self.version.fetch_add(1, Ordering::Release);
    }

    fn free(&self, address: usize, len: usize) {
        let mut pools = self.pools();
        let is_only_pool =
            pools.values().filter(|pool| pool.segment.purpose == Purpose::Buffers).count() == 1;
        let Some((&base, pool)) = pools.range_mut(..address).next_back() else { return };
        let (segment, pages) = (pool.segment.clone(), whole_pages(len));
        let is_unused = page_size() + pool.free.give(address - base..address - base + pages).len()
            == segment.mapping.size();
        if is_unused && !(is_only_pool && segment.purpose == Purpose::Buffers) {
            self.remove(&mut pools, &segment);
        }
        // SAFETY: the range was the dropped buffer's. Only a sealed region refuses, and is not used again.
        _ = unsafe { segment.file.discard(address - base, pages) };
    }
}

fn whole_pages(len: usize) -> usize {
    len.max(1).next_multiple_of(page_size())
}

/// A link's own copy of the list of segments.
#[derive(Debug)]
pub(crate) struct Segments {
    heap: Arc<Heap>,
    version: u64,
    by_address: Vec<Arc<Segment>>,
}

impl Segments {
    pub(crate) fn of(heap: Arc<Heap>) -> Self {
        Self { heap, version: 0, by_address: Vec::new() }
    }

    /// Catches up with the heap. Returns whether anything had changed.
    pub(crate) fn refresh(&mut self) -> bool {
        let version = self.heap.version.load(Ordering::Acquire);
        let changed = std::mem::replace(&mut self.version, version) != version;
        if changed {
            self.by_address = self.heap.pools().values().map(|pool| pool.segment.clone()).collect();
        }
        changed
    }

    /// The segment that holds all of a range, and the range's offset in it.
    pub(crate) fn find(&self, address: usize, len: usize) -> Option<(&Segment, usize)> {
        let after = self.by_address.partition_point(|segment| segment.address() <= address);
        let segment = self.by_address.get(after.checked_sub(1)?)?;
        let offset = address - segment.address();
        (offset.checked_add(len)? <= segment.mapping.size()).then_some((segment, offset))
    }

    pub(crate) fn has(&self, name: u64) -> bool {
        self.by_address.iter().any(|segment| segment.name == name)
    }
}

/// A buffer from [`Domain::alloc`](crate::Domain::alloc), which local peers can map and devices keep
/// registered.
///
/// A long message from one is copied once, not twice, and if it goes into one too then both sides share
/// the copying. Allocation takes system calls and whole pages, so keep such buffers and reuse them.
#[derive(Debug)]
pub struct SharedBuffer {
    start: *mut u8,
    len: usize,
    range: Arc<Range>,
    heap: Arc<Heap>,
}

// SAFETY: it owns its bytes, which any thread may use as `SharedBytes`.
unsafe impl Send for SharedBuffer {}
// SAFETY: as above.
unsafe impl Sync for SharedBuffer {}

impl Deref for SharedBuffer {
    type Target = SharedBytes;

    #[inline(always)]
    fn deref(&self) -> &SharedBytes {
        // SAFETY: the heap keeps the segment mapped until this buffer is dropped.
        unsafe { &*SharedBytes::at(self.start, self.len) }
    }
}

impl DerefMut for SharedBuffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut SharedBytes {
        // SAFETY: as in `deref`.
        unsafe { &mut *SharedBytes::at(self.start, self.len) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        if self.heap.check_process().is_ok() {
            self.heap.pins.end(&self.range);
            self.heap.free(self.start.addr(), self.len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_ranges_merge_and_come_back_zeroed() {
        let (heap, page) = (Arc::new(Heap::new()), page_size());
        let [a, b, c, _guard] = [1, page + 1, 0, 1].map(|len| heap.alloc(Purpose::Buffers, len).unwrap());
        let first = a.as_ptr();
        b.fill(0xFF);
        drop((a, c, b));
        let merged = heap.alloc(Purpose::Buffers, 4 * page).unwrap();
        assert_eq!((merged.as_ptr(), merged.to_vec()), (first, vec![0; 4 * page]));
    }

    #[test]
    fn a_dropped_region_is_marked_dead_and_forgotten() {
        let heap = Arc::new(Heap::new());
        let (region, mut segments) =
            (heap.alloc(Purpose::Region { writable: true }, 10).unwrap(), Segments::of(heap));
        assert!(segments.refresh());
        let address = region.as_ptr().addr();
        assert!(segments.find(address, page_size() + 1).is_none());
        let peers_mapping = segments.find(address, 10).unwrap().0.file.map(false).unwrap();
        drop(region);
        assert_eq!(live_word(&peers_mapping).load(Ordering::Relaxed), 0);
        assert!(segments.refresh() && segments.find(address, 10).is_none());
    }

    #[test]
    fn more_than_the_machine_has_is_refused_with_both_sizes() {
        let message = Arc::new(Heap::new()).alloc(Purpose::Buffers, usize::MAX).unwrap_err().to_string();
        assert!(message.contains(&usize::MAX.to_string()) && message.contains(&total_memory().to_string()));
    }
}
