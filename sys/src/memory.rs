//! Mappings, and the nameless files through which processes share them.

use std::ffi::CStr;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The size of a page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// The machine's memory and swap together, in bytes.
pub fn total_memory() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram as u64 + info.totalswap as u64) * u64::from(info.mem_unit)
}

/// Mapped memory, unmapped on drop. Its pages cost nothing until they are touched.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns a range of addresses, and gives out only raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Private zeroed memory, in small pages so that sparse use stays cheap. A forked child sees zeros.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn private(len: usize) -> io::Result<Self> {
        let mapping = Self::inherited(len)?;
        // SAFETY: the range is the new mapping, and neither advice changes what this process sees.
        unsafe {
            // A kernel without huge pages refuses this, and has no need of it.
            _ = mapping.advise(0, len, Advice::LinuxNoHugepage);
            mapping.advise(0, len, Advice::LinuxWipeOnFork)?;
        }
        Ok(mapping)
    }

    /// Private zeroed memory, of which a forked child gets a copy.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn inherited(len: usize) -> io::Result<Self> {
        Self::anonymous(len, READ_WRITE)
    }

    /// Addresses with nothing behind them, for [`MemoryFile::map_over`].
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn reserve(len: usize) -> io::Result<Self> {
        Self::anonymous(len, ProtFlags::empty())
    }

    fn anonymous(len: usize, rights: ProtFlags) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        Self::new(unsafe { rustix::mm::mmap_anonymous(null_mut(), len, rights, flags) }?, len)
    }

    /// Moves it to `start`, in place of what is there, and leaves it for good.
    ///
    /// # Safety
    /// Whoever uses those pages is served as well by these.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub unsafe fn move_over(self, start: *mut u8) -> io::Result<()> {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the source is this value's own, and the caller answers for the target.
        if unsafe { libc::mremap(self.start.as_ptr().cast(), self.len, self.len, flags, start) }
            == libc::MAP_FAILED
        {
            return Err(io::Error::last_os_error());
        }
        std::mem::forget(self);
        Ok(())
    }

    /// Chooses whether a core dump has a range of whole pages. Dumping shared pages would commit them all.
    ///
    /// # Errors
    /// If the kernel refuses, or the range is not within the mapping.
    pub fn set_dumped(&self, offset: usize, len: usize, is_dumped: bool) -> io::Result<()> {
        // SAFETY: the advice changes nothing that the process can see.
        unsafe {
            self.advise(offset, len, if is_dumped { Advice::LinuxDoDump } else { Advice::LinuxDontDump })
        }
    }

    fn new(start: *mut std::ffi::c_void, len: usize) -> io::Result<Self> {
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// The first byte, aligned to a page.
    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The length in bytes, which is never zero.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Leaves the mapping out of forked children, so that they do not keep its memory alive.
    ///
    /// # Safety
    /// No child uses or drops it.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub unsafe fn hide_from_children(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping, and the caller answers for children.
        unsafe { self.advise(0, self.len, Advice::LinuxDontFork) }
    }

    /// Backs whole pages of a writable mapping with memory now, so that a shortage is an error here and not
    /// a signal later. Before Linux 5.14 it does nothing.
    ///
    /// # Errors
    /// If there is no memory, or the range is not within the mapping.
    pub fn populate(&self, offset: usize, len: usize) -> io::Result<()> {
        // SAFETY: the advice changes nothing that the process can see.
        match unsafe { self.advise(offset, len, Advice::LinuxPopulateWrite) } {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => result,
        }
    }

    /// Stops counting whole pages of a shared mapping as this process's, until it touches them again.
    ///
    /// # Safety
    /// The mapping is shared, so that nothing is lost.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub unsafe fn let_go(&self, offset: usize, len: usize) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.advise(offset, len, Advice::LinuxDontNeed) }
    }

    /// # Safety
    /// What the advice does to the range is harmless.
    unsafe fn advise(&self, offset: usize, len: usize, advice: Advice) -> io::Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > self.len.next_multiple_of(page_size())) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: the range is within this mapping, and the caller answers for the effect.
        Ok(unsafe { rustix::mm::madvise(self.start.add(offset).as_ptr().cast(), len, advice) }?)
    }

    /// Gives whole pages of a writable shared mapping back to the kernel. They read as zeros afterwards.
    ///
    /// # Safety
    /// Nobody needs what is in the range.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub unsafe fn discard(&self, offset: usize, len: usize) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.advise(offset, len, Advice::LinuxRemove) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own. Unmapping a whole mapping cannot fail.
        _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Memory with a descriptor and no name. Its size is sealed, so that no peer can pull it from under a
/// mapping.
#[derive(Debug)]
pub struct MemoryFile {
    file: OwnedFd,
    len: usize,
}

impl MemoryFile {
    /// `len` zero bytes. The `label` shows in `/proc`, and names nothing.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn new(label: &CStr, len: usize) -> io::Result<Self> {
        // Growing a file beyond the limit would raise a signal.
        if len > Self::max_size() {
            let (needed, limit) = (len.div_ceil(1024), Self::max_size() / 1024);
            let message = format!("it needs a memory file of {needed} KiB, and `ulimit -f` allows {limit}");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        let file = rustix::fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // In place of a standard stream that was closed, it would take what the program prints.
        let file = if file.as_raw_fd() < 3 { rustix::io::fcntl_dupfd_cloexec(file, 3)? } else { file };
        rustix::fs::ftruncate(&file, len as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(Self { file, len })
    }

    /// The largest that this process may make.
    pub fn max_size() -> usize {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
    }

    /// A file that another process has sent.
    ///
    /// # Errors
    /// If it is not memory whose size is sealed.
    pub fn adopt(file: OwnedFd) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the shared memory could shrink"));
        }
        let len = usize::try_from(rustix::fs::fstat(&file)?.st_size).map_err(io::Error::other)?;
        Ok(Self { file, len })
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Forbids writing, except through the mappings that exist now.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn forbid_new_writers(&self) -> io::Result<()> {
        Ok(rustix::fs::fcntl_add_seals(&self.file, SealFlags::FUTURE_WRITE)?)
    }

    /// Backs a range with memory now, so that a shortage is an error here and not a signal later.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn commit(&self, offset: usize, len: usize) -> io::Result<()> {
        Ok(rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&self.file, FallocateFlags::empty(), offset as u64, len as u64)
        })?)
    }

    /// Gives a range back to the kernel. It reads as zeros afterwards. Unlike [`Mapping::discard`], this works
    /// on locked memory, and emulators do not ignore it.
    ///
    /// # Safety
    /// Nobody needs what is in the range.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub unsafe fn discard(&self, offset: usize, len: usize) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.file, flags, offset as u64, len as u64))?)
    }

    /// Maps all of it, shared.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn map(&self, writable: bool) -> io::Result<Mapping> {
        let rights = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { rustix::mm::mmap(null_mut(), self.len, rights, MapFlags::SHARED, &self.file, 0) }?;
        Mapping::new(start, self.len)
    }

    /// Maps all from `offset` on at `start`, in place of what is there. Writes reach the file if `is_shared`.
    ///
    /// # Safety
    /// Whoever uses those pages is served as well by the file's.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub unsafe fn map_over(&self, start: *mut u8, offset: usize, is_shared: bool) -> io::Result<()> {
        let flags = MapFlags::FIXED
            | if is_shared { MapFlags::SHARED } else { MapFlags::PRIVATE | MapFlags::NORESERVE };
        // SAFETY: the caller's promise.
        unsafe {
            rustix::mm::mmap(start.cast(), self.len - offset, READ_WRITE, flags, &self.file, offset as u64)
        }?;
        Ok(())
    }

    /// The first range from `offset` on that has been touched. The rest reads as zeros.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn next_touched(&self, offset: usize) -> io::Result<Option<Range<usize>>> {
        match rustix::fs::seek(&self.file, SeekFrom::Data(offset as u64)) {
            Ok(start) => {
                Ok(Some(start as usize..rustix::fs::seek(&self.file, SeekFrom::Hole(start))? as usize))
            }
            Err(Errno::NXIO) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Another descriptor for the same memory.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()?, len: self.len })
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = rustix::fs::memfd_create(c"test", MemfdFlags::ALLOW_SEALING).unwrap();
        assert_eq!(MemoryFile::adopt(file).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_file_discards_memory_that_is_locked() {
        let file = MemoryFile::new(c"test", page_size()).unwrap();
        let mapping = file.map(true).unwrap();
        // SAFETY: the page is mapped, and is this test's alone.
        unsafe {
            mapping.start().write(1);
            rustix::mm::mlock(mapping.start().as_ptr().cast(), page_size()).unwrap();
            assert!(mapping.discard(0, page_size()).is_err());
            file.discard(0, page_size()).unwrap();
            assert_eq!(mapping.start().read(), 0);
        }
    }

    #[test]
    fn a_read_only_file_cannot_be_mapped_for_writing() {
        let file = MemoryFile::new(c"test", page_size()).unwrap();
        file.forbid_new_writers().unwrap();
        assert!(file.map(true).is_err() && file.map(false).is_ok());
    }
}
