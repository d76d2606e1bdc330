//! The executable's own memory: where its segments lie, and which of their pages have been touched.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::page_size;

/// A part of the executable, in whole pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its addresses.
    pub range: Range<usize>,
    /// Where the pages start that have no bytes in the file, and are zero until they are written.
    pub zeros_from: usize,
    /// Whether the program can write it.
    pub is_writable: bool,
}

/// Where the executable is loaded, and its program headers.
fn headers() -> (usize, &'static [libc::Elf64_Phdr]) {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object with this many headers, and `found` is the pair below.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            *found.cast() = ((*info).dlpi_addr as usize, headers);
        }
        1
    }
    let mut found: (usize, &[libc::Elf64_Phdr]) = (0, &[]);
    // SAFETY: the callback ends the walk at the first object, which is the executable and is never unloaded.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
    found
}

/// Whether the executable is linked dynamically.
pub fn has_loader() -> bool {
    headers().1.iter().any(|header| header.p_type == libc::PT_INTERP)
}

/// The executable's segments, in order. What the loader protects after relocation is not writable.
pub fn segments() -> Vec<Segment> {
    let ((base, headers), page) = (headers(), page_size());
    let (down, up) =
        (|at: u64| (base + at as usize) / page * page, |at: u64| (base + at as usize).next_multiple_of(page));
    let of_kind = |kind| headers.iter().filter(move |header| header.p_type == kind);
    // The loader rounds this down too.
    let protected_to = of_kind(libc::PT_GNU_RELRO).map(|relro| down(relro.p_vaddr + relro.p_memsz)).max();
    let loads = of_kind(libc::PT_LOAD).flat_map(|load| {
        let (start, end) = (down(load.p_vaddr), up(load.p_vaddr + load.p_memsz));
        let split =
            if load.p_flags & libc::PF_W == 0 { end } else { protected_to.unwrap_or(0).clamp(start, end) };
        let zeros_from = up(load.p_vaddr + load.p_filesz);
        [(start..split, false), (split..end, true)].map(|(range, is_writable)| Segment {
            range,
            zeros_from,
            is_writable,
        })
    });
    loads.filter(|segment| !segment.range.is_empty()).collect()
}

/// Calls `visit` with each page of a range that is in memory or in swap. It touches none of them.
///
/// # Errors
/// If `/proc` does not tell.
pub fn touched_pages(range: Range<usize>, mut visit: impl FnMut(usize)) -> io::Result<()> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    let (map, page) = (File::open("/proc/self/pagemap")?, page_size());
    let mut entries = [[0u8; 8]; 2048];
    for start in range.clone().step_by(entries.len() * page) {
        let count = entries.len().min((range.end - start) / page);
        map.read_exact_at(entries[..count].as_flattened_mut(), (start / page * 8) as u64)?;
        let pages = (start..).step_by(page).zip(&entries[..count]);
        pages
            .filter(|&(_, &entry)| u64::from_ne_bytes(entry) & PRESENT_OR_SWAPPED != 0)
            .for_each(|(at, _)| visit(at));
    }
    Ok(())
}

/// Whether the executable, or a library whose symbols are global, defines `name`.
pub fn defines(name: &std::ffi::CStr) -> bool {
    // SAFETY: the name is a string, and the address is not used.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    static VARIABLES: [AtomicU8; 1 << 20] = [const { AtomicU8::new(0) }; 1 << 20];
    /// It needs relocating, so it lies in a segment that starts out writable.
    static CONSTANT: &str = "text";

    #[test]
    fn variables_are_writable_and_relocated_constants_are_not() {
        let is_writable = |address: usize| {
            segments()
                .into_iter()
                .find(|segment| segment.range.contains(&address))
                .map(|segment| segment.is_writable)
        };
        assert_eq!(is_writable(VARIABLES.as_ptr().addr()), Some(true));
        assert_eq!(is_writable((&raw const CONSTANT).addr()), Some(false));
        assert_eq!(is_writable((&raw const *Box::new(1)).addr()), None);
    }

    #[test]
    fn only_a_written_page_is_touched() {
        let (memory, mut touched) = (crate::Mapping::private(4096 * page_size()).unwrap(), Vec::new());
        let (start, offset) = (memory.start().addr().get(), 3000 * page_size());
        // SAFETY: the byte lies in the mapping.
        unsafe { memory.start().add(offset).cast::<AtomicU8>().as_ref() }.store(1, Ordering::Relaxed);
        touched_pages(start..start + memory.size(), |page| touched.push(page)).unwrap();
        assert_eq!(touched, [start + offset]);
    }
}
