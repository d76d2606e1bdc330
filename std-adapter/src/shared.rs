//! Bytes that a peer can write at any time.

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::slice::SliceIndex;
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Bytes that a peer can write at any time, and that therefore are never a `&[u8]`.
///
/// Values are copied in and out, and words can be used as atomics. A read that races with a write yields
/// some mixture of old and new bytes. Index it with a range for a part.
///
/// Such a race is outside Rust's memory model, between threads as between processes. The copies are plain
/// ones, of types that are valid for any bits, so nothing but their values can suffer.
///
/// ```
/// let buffer = doorbell::Domain::from_env()?.alloc(64)?;
/// buffer.write(8, b"doorbell");
/// assert_eq!(buffer[8..12].to_vec(), b"door");
/// assert_eq!(buffer.load::<[u8; 4]>(12), *b"bell");
/// # Ok::<(), doorbell::Error>(())
/// ```
#[repr(transparent)]
pub struct SharedBytes([UnsafeCell<u8>]);

// SAFETY: other threads are no different from peers: bytes are only copied, as types valid for any bits.
unsafe impl Sync for SharedBytes {}

impl SharedBytes {
    #[inline(always)]
    pub(crate) fn at(start: *mut u8, len: usize) -> *mut Self {
        std::ptr::slice_from_raw_parts_mut(start, len) as *mut Self
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first byte's address. Whoever makes a slice of it trusts every peer not to write meanwhile.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.0.as_ptr())
    }

    /// Fills `value` from the bytes at `offset`.
    ///
    /// # Panics
    /// If they reach beyond the end.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes + ?Sized>(&self, offset: usize, value: &mut T) {
        let (to, len) = (std::ptr::from_mut(value).cast(), size_of_val(value));
        // SAFETY: indexing checks the range, and any bytes are a valid `T`.
        unsafe { self[offset..][..len].as_ptr().copy_to_nonoverlapping(to, len) };
    }

    /// The value at `offset`, which need not be aligned.
    ///
    /// # Panics
    /// As for [`Self::read`].
    #[inline]
    pub fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, &mut value);
        value
    }

    /// Copies `value` to the bytes at `offset`.
    ///
    /// # Panics
    /// As for [`Self::read`].
    #[inline]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: indexing checks the range, and the bytes are in cells.
        unsafe {
            self[offset..][..bytes.len()].as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
    }

    /// Sets every byte.
    pub fn fill(&self, byte: u8) {
        // SAFETY: the range is the whole, and the bytes are in cells.
        unsafe { self.as_ptr().write_bytes(byte, self.len()) };
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut copy = vec![0; self.len()];
        self.read(0, &mut copy[..]);
        copy
    }

    /// The word at `offset`. Operations on it are atomic against those of peers.
    ///
    /// # Panics
    /// If it is out of range or not aligned.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `word` checks the range and the alignment.
        unsafe { AtomicU64::from_ptr(self.word(offset)) }
    }

    /// As [`Self::atomic_u64`], for 32 bits.
    ///
    /// # Panics
    /// As for [`Self::atomic_u64`].
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: `word` checks the range and the alignment.
        unsafe { AtomicU32::from_ptr(self.word(offset)) }
    }

    #[inline]
    fn word<W>(&self, offset: usize) -> *mut W {
        let word = self[offset..][..size_of::<W>()].as_ptr();
        assert!(word.addr().is_multiple_of(size_of::<W>()), "the word at offset {offset} is not aligned");
        word.cast()
    }
}

impl<R: SliceIndex<[UnsafeCell<u8>], Output = [UnsafeCell<u8>]>> Index<R> for SharedBytes {
    type Output = Self;

    #[inline]
    fn index(&self, range: R) -> &Self {
        // SAFETY: the layouts are the same, and the part is borrowed as the whole is.
        unsafe { &*(std::ptr::from_ref(&self.0[range]) as *const Self) }
    }
}

impl<R: SliceIndex<[UnsafeCell<u8>], Output = [UnsafeCell<u8>]>> IndexMut<R> for SharedBytes {
    #[inline]
    fn index_mut(&mut self, range: R) -> &mut Self {
        // SAFETY: as in `index`.
        unsafe { &mut *(std::ptr::from_mut(&mut self.0[range]) as *mut Self) }
    }
}

impl fmt::Debug for SharedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBytes({} bytes)", self.len())
    }
}
