//! Symmetric memory: the heap and the program's variables, and where other PEs' lie.
//!
//! Each is a *segment*. Addresses differ between PEs and offsets do not. A PE on this host is mapped on first
//! use, after which [`direct`] finds its objects with a few loads.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use doorbell::raw::SparseRegion;
use doorbell::{Access, Domain};
use doorbell_sys::{Mapping, MemoryFile, page_size, program};

use crate::call::Call;
use crate::fabric::Far;
use crate::globals;
use crate::world::World;

/// The heap, the variables, and two more that the large code models add.
const MAX_SEGMENTS: usize = 4;
const HEAP: usize = 0;

/// The heap starts at a multiple of its size, up to this, so that an offset is as aligned as its address.
const MAX_ALIGNMENT: usize = 1 << 30;

/// Where one PE's segments are mapped, or null.
type Bases = [AtomicPtr<u8>; MAX_SEGMENTS];

/// What the direct way reads. It has its own cache lines, since other PEs write to the variables around it.
#[repr(C, align(128))]
struct Direct {
    /// Zero while every access must take the checked way.
    pes: AtomicUsize,
    /// The first two segments, by address.
    spans: [Span; 2],
}

#[repr(C, align(32))]
struct Span {
    start: AtomicUsize,
    len: AtomicUsize,
    /// The segment's entry in the first PE's [`Bases`].
    bases: AtomicPtr<AtomicPtr<u8>>,
}

static DIRECT: Direct = Direct {
    pes: AtomicUsize::new(0),
    spans: [const {
        Span { start: AtomicUsize::new(0), len: AtomicUsize::new(0), bases: AtomicPtr::new(null_mut()) }
    }; 2],
};

#[inline(always)]
fn offset_in(start: usize, span: usize, address: usize, len: usize) -> Option<usize> {
    let offset = address.wrapping_sub(start);
    (offset.checked_add(len)? <= span).then_some(offset)
}

/// Where `len` bytes of a symmetric object lie in a PE that is mapped. If this finds nothing, [`World::target`]
/// does the rest.
#[inline(always)]
pub(crate) fn direct<T>(address: *const T, len: usize, pe: u32) -> Option<*mut u8> {
    if pe as usize >= DIRECT.pes.load(Acquire) {
        return None;
    }
    let span = &DIRECT.spans[usize::from(address.addr() >= DIRECT.spans[1].start.load(Relaxed))];
    let offset = offset_in(span.start.load(Relaxed), span.len.load(Relaxed), address.addr(), len)?;
    // SAFETY: the table has a row for each PE, and a PE's segment is as long as ours.
    unsafe {
        let base = (*span.bases.load(Relaxed).add(pe as usize * MAX_SEGMENTS)).load(Acquire);
        (!base.is_null()).then(|| base.add(offset))
    }
}

struct Segment {
    /// Where the program has it. The region has the same pages at other addresses.
    start: *mut u8,
    len: usize,
    region: SparseRegion,
}

pub(crate) struct Space {
    segments: Vec<Segment>,
    /// The executable's constants are the same everywhere, so they are read here.
    constants: Vec<program::Segment>,
    bases: Box<[Bases]>,
    heap_file: MemoryFile,
    heap_addresses: Mapping,
}

/// Where an access goes.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Mapped(*mut u8),
    Far(Far),
}

fn key(segment: usize) -> u64 {
    segment as u64 * SparseRegion::KEYS
}

impl Space {
    /// The heap has `heap_len` bytes for the program, and `annex_len` after them for the library.
    pub(crate) fn new(
        domain: &Domain,
        (me, pes): (u32, u32),
        heap_len: usize,
        annex_len: usize,
    ) -> Result<Self, String> {
        let heap_len = heap_len.next_multiple_of(page_size());
        let align = Self::alignment_for(heap_len);
        let make_heap = || {
            let (file, addresses) =
                (SparseRegion::file(heap_len + annex_len)?, Mapping::reserve(heap_len + annex_len + align)?);
            let start = addresses.start().as_ptr().map_addr(|start| start.next_multiple_of(align));
            // SAFETY: the addresses were reserved for this.
            unsafe { file.map_over(start, page_size(), true) }?;
            addresses.set_dumped(0, addresses.size(), false)?;
            std::io::Result::Ok((start, file.try_clone(), file, addresses))
        };
        let blame_size = |cause: &dyn std::fmt::Display| {
            format!("cannot make a heap of {heap_len} bytes (SHMEM_SYMMETRIC_SIZE): {cause}")
        };
        let (start, copy, heap_file, heap_addresses) = make_heap().map_err(|cause| blame_size(&cause))?;
        let blame_globals = |cause| format!("cannot share the program's variables: {cause}");
        let globals = globals::share().map_err(blame_globals)?;
        if globals.len() >= MAX_SEGMENTS {
            return Err(format!(
                "the program has {} writable segments, of {} allowed",
                globals.len(),
                MAX_SEGMENTS - 1
            ));
        }
        let globals = globals
            .iter()
            .map(|globals| (globals.start(), globals.segment.range.len(), globals.file.try_clone()));
        let open = |(index, (start, len, file)): (usize, (_, _, std::io::Result<_>))| {
            let region = SparseRegion::new(domain, key(index), file.map_err(blame_globals)?);
            region.map(|region| Segment { start, len, region }).map_err(|cause| blame_size(&cause))
        };
        let segments: Vec<_> = [(start, heap_len, copy)]
            .into_iter()
            .chain(globals)
            .enumerate()
            .map(open)
            .collect::<Result<_, _>>()?;
        let bases: Box<[Bases]> = (0..pes).map(|_| Bases::default()).collect();
        bases[me as usize]
            .iter()
            .zip(&segments)
            .for_each(|(base, segment)| base.store(segment.start, Relaxed));
        let constants = program::segments().into_iter().filter(|segment| !segment.is_writable).collect();
        Ok(Self { segments, constants, bases, heap_file, heap_addresses })
    }

    fn alignment_for(heap_len: usize) -> usize {
        heap_len.next_power_of_two().clamp(page_size(), MAX_ALIGNMENT)
    }

    pub(crate) fn heap_alignment(&self) -> usize {
        Self::alignment_for(self.heap().len())
    }

    pub(crate) fn heap(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.segments[HEAP].start, self.segments[HEAP].len)
    }

    /// The bytes of all the variables.
    pub(crate) fn globals_len(&self) -> usize {
        self.segments[HEAP + 1..].iter().map(|segment| segment.len).sum()
    }

    /// Puts the start of the heap into core dumps.
    pub(crate) fn dump_heap_up_to(&self, len: usize) {
        let offset = self.heap().addr() - self.heap_addresses.start().addr().get();
        _ = self.heap_addresses.set_dumped(offset, len.min(self.heap().len()), true);
    }

    /// Keeps a forked child's writes to the heap from its parent.
    pub(crate) fn make_heap_private(&self) -> std::io::Result<()> {
        // SAFETY: the same bytes are mapped.
        unsafe { self.heap_file.map_over(self.heap().cast(), page_size(), false) }
    }

    pub(crate) fn open_direct_way(&self) {
        let by_address = if self.segments[0].start < self.segments[1].start { [0, 1] } else { [1, 0] };
        for (span, index) in DIRECT.spans.iter().zip(by_address) {
            span.start.store(self.segments[index].start.addr(), Relaxed);
            span.len.store(self.segments[index].len, Relaxed);
            span.bases.store(self.bases.as_flattened()[index..].as_ptr().cast_mut(), Relaxed);
        }
        DIRECT.pes.store(self.bases.len(), Release);
    }

    pub(crate) fn close_direct_way() {
        DIRECT.pes.store(0, Release);
    }

    /// The segment that holds a range, and the offset in it.
    pub(crate) fn locate(&self, address: usize, len: usize) -> Option<(usize, usize)> {
        let mut segments = self.segments.iter().enumerate();
        segments.find_map(|(index, segment)| {
            Some((index, offset_in(segment.start.addr(), segment.len, address, len)?))
        })
    }

    pub(crate) fn is_symmetric(&self, address: usize, len: usize, access: Access) -> bool {
        let holds =
            |part: &program::Segment| offset_in(part.range.start, part.range.len(), address, len).is_some();
        self.locate(address, len).is_some() || access == Access::READ && self.constants.iter().any(holds)
    }

    /// Ends the job unless a range is empty or symmetric.
    pub(crate) fn require<T>(&self, call: Call, address: *const T, len: usize, access: Access) {
        if len == 0 || self.is_symmetric(address.addr(), len, access) {
            return;
        }
        call.fail(if self.is_symmetric(address.addr(), 1, access) {
            format!("{len} bytes from {address:p} reach beyond symmetric memory")
        } else if self.is_symmetric(address.addr(), 1, Access::READ) {
            format!("{address:p} is a constant, which cannot be written")
        } else {
            format!("{address:p} is not symmetric: it is neither in the symmetric heap nor a global or static variable")
        })
    }

    /// The address under which the engine knows a buffer, and can spare a copy or a registration.
    pub(crate) fn for_engine(&self, buffer: *mut u8, len: usize) -> *mut u8 {
        self.locate(buffer.addr(), len)
            .map_or(buffer, |(index, offset)| self.segments[index].region.start().wrapping_add(offset))
    }

    /// Maps a PE's segments, unless they are. Returns whether that has worked.
    pub(crate) fn map(&self, pe: u32, mut map: impl FnMut(u64) -> Option<*mut u8>) -> bool {
        let mut bases = self.bases[pe as usize][..self.segments.len()].iter().enumerate();
        bases.all(|(index, base)| {
            !base.load(Acquire).is_null() || map(key(index)).map(|start| base.store(start, Release)).is_some()
        })
    }
}

impl World {
    /// Where a segment of a PE on this host lies.
    fn base(&self, call: Call, pe: u32, segment: usize) -> *mut u8 {
        if !self.space.map(pe, |key| self.fabric.map(call, pe, key)) {
            call.fail(format_args!("cannot map the memory of PE {pe}, which is on this host"));
        }
        self.space.bases[pe as usize][segment].load(Acquire)
    }

    /// The library's part of the heap of a PE on this host.
    pub(crate) fn annex(&self, call: Call, pe: u32) -> *mut u8 {
        self.base(call, pe, HEAP).wrapping_add(self.space.heap().len())
    }

    /// Where `len` bytes of a symmetric object lie in a PE. The length is not zero.
    pub(crate) fn target<T>(
        &self,
        call: Call,
        address: *const T,
        len: usize,
        access: Access,
        pe: u32,
    ) -> Target {
        match self.space.locate(address.addr(), len) {
            Some((segment, offset)) if self.is_local(pe) => {
                Target::Mapped(self.base(call, pe, segment).wrapping_add(offset))
            }
            Some((segment, offset)) => Target::Far(Far { pe, key: key(segment), offset }),
            None => {
                self.space.require(call, address, len, access);
                Target::Mapped(address.cast_mut().cast())
            }
        }
    }
}
