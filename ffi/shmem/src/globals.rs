//! Moves the program's variables into memory that other PEs can map, and out of it again in a forked child.
//!
//! Each writable segment of the executable is copied into a file, which is then mapped in its place. A store
//! between the two steps would be lost, so this happens before `main`, when no thread can make one. This
//! library's own variables are among those that move.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use doorbell::raw::SparseRegion;
use doorbell_sys::{Mapping, MemoryFile, page_size, process, program};

use crate::ending;

/// A writable segment, and the file behind it.
pub(crate) struct Globals {
    pub(crate) segment: program::Segment,
    pub(crate) file: MemoryFile,
}

/// Null unless they are shared. Only a child frees them.
static SHARED: AtomicPtr<Vec<Globals>> = AtomicPtr::new(null_mut());

thread_local! {
    /// What the variables held when this thread last began to fork. The child cannot trust a static for that.
    static COPIES: Cell<ManuallyDrop<Vec<io::Result<Mapping>>>> = const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

/// It runs before the program's own constructors. Its handlers are thus the last before a fork and the first after.
#[used]
#[unsafe(link_section = ".init_array.00099")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        // SAFETY: the handlers take no lock that another thread could hold.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        // A copy of this library in a plug-in must not take the variables from the program's own copy.
        let is_ours = |segment: &program::Segment| segment.range.contains(&(&raw const SHARED).addr());
        if program::segments().iter().any(is_ours) && program::has_loader() {
            // `shmem_init` tries again, and reports a failure.
            _ = share();
        }
    }
    construct
};

fn shared() -> Option<&'static [Globals]> {
    // SAFETY: the pointer is null or that of a box, which is freed only where no other thread exists.
    unsafe { SHARED.load(Ordering::Acquire).as_ref() }.map(Vec::as_slice)
}

/// Shares the variables, unless they are. They are not in a child that was forked before `shmem_init`, for one.
pub(crate) fn share() -> io::Result<&'static [Globals]> {
    if let Some(all) = shared() {
        return Ok(all);
    }
    let writable = program::segments().into_iter().filter(|segment| segment.is_writable);
    let all = writable.map(|segment| Ok(Globals { file: SparseRegion::file(segment.range.len())?, segment }));
    let all: Vec<_> = all.collect::<io::Result<_>>()?;
    let targets: Vec<_> = all.iter().map(|globals| globals.file.map(true)).collect::<io::Result<_>>()?;
    for (globals, target) in all.iter().zip(&targets) {
        if let Err(cause) = process::without_signals(|| globals.move_into(target)) {
            ending::die(format_args!("cannot share the program's variables: {cause}"));
        }
    }
    let all = Box::leak(Box::new(all));
    SHARED.store(all, Ordering::Release);
    Ok(all)
}

impl Globals {
    pub(crate) fn start(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.segment.range.start)
    }

    fn move_into(&self, file: &Mapping) -> io::Result<()> {
        let (program::Segment { range, zeros_from, .. }, page) = (&self.segment, page_size());
        let copy = |address: usize| {
            let offset = address - range.start;
            // SAFETY: the page lies in the segment, whose bytes start one page into the file.
            unsafe {
                copy_sparsely(self.start().add(offset), file.start().as_ptr().add(page + offset), page)
            };
        };
        let zeros = (*zeros_from).clamp(range.start, range.end)..range.end;
        (range.start..zeros.start).step_by(page).for_each(copy);
        if program::touched_pages(zeros.clone(), copy).is_err() {
            zeros.step_by(page).for_each(copy);
        }
        // SAFETY: the file now holds what the segment does.
        unsafe { self.file.map_over(self.start(), page, true) }
    }

    fn private_copy(&self) -> io::Result<Mapping> {
        let (copy, page) = (Mapping::inherited(self.segment.range.len())?, page_size());
        let mut next = page;
        while let Some(touched) = self.file.next_touched(next)? {
            let offset = touched.start - page;
            // SAFETY: the range lies in the file, so it lies in the segment and in the copy.
            unsafe {
                copy_sparsely(self.start().add(offset), copy.start().as_ptr().add(offset), touched.len())
            };
            next = touched.end;
        }
        Ok(copy)
    }
}

/// Copies whole pages onto zeros, and touches none that stays zero. It must not become a call of `memcpy`, in
/// which a sanitizer would object to the gaps between variables.
unsafe fn copy_sparsely(from: *const u8, to: *mut u8, len: usize) {
    for index in 0..len / 8 {
        // SAFETY: both ranges are aligned, and have `len` bytes.
        unsafe {
            let word = from.cast::<u64>().add(index).read_volatile();
            if word != 0 {
                to.cast::<u64>().add(index).write_volatile(word);
            }
        }
    }
}

/// The copy is made here, because the parent goes on writing as soon as it has forked.
extern "C" fn before_fork() {
    if shared().is_some() && !program::has_loader() {
        // The child's libc would write to its variables before any handler runs.
        ending::abort(format_args!("fork: a PE that is linked with -static cannot fork"));
    }
    COPIES.set(ManuallyDrop::new(shared().unwrap_or_default().iter().map(Globals::private_copy).collect()));
}

extern "C" fn in_parent() {
    drop(ManuallyDrop::into_inner(COPIES.take()));
}

extern "C" fn in_child() {
    let Some(all) = shared() else { return };
    for (globals, copy) in all.iter().zip(ManuallyDrop::into_inner(COPIES.take())) {
        // SAFETY: the copy holds what the segment did at the fork.
        if let Err(cause) = copy.and_then(|copy| unsafe { copy.move_over(globals.start()) }) {
            ending::die(format_args!("cannot give a forked child its own variables: {cause}"));
        }
    }
    // SAFETY: it is the box from `share`, and this is the only thread.
    drop(unsafe { Box::from_raw(SHARED.swap(null_mut(), Ordering::AcqRel)) });
    ending::disown();
}
