//! The one block of memory that an endpoint works in.

#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use zerocopy::FromZeros;

use crate::Error;

/// Every table starts on a cache line.
const ALIGN: usize = 64;

/// Zeroed memory lent to an endpoint, which cuts its tables from it.
///
/// All-zero is the empty state of every table, and slots are used from the front. Memory that is
/// mapped on demand therefore costs only what traffic has needed.
#[derive(Debug)]
pub struct Memory<'m> {
    next: NonNull<u8>,
    left: usize,
    loan: PhantomData<&'m mut [u8]>,
}

impl<'m> Memory<'m> {
    /// Zeroes `block` and lends it.
    pub fn new(block: &'m mut [MaybeUninit<u8>]) -> Self {
        block.fill(MaybeUninit::new(0));
        Self { left: block.len(), next: NonNull::from(block).cast(), loan: PhantomData }
    }

    /// Lends memory that is zero already, without touching it.
    ///
    /// # Safety
    /// The `len` bytes at `start` are zero, writable, and used by nothing else for `'m`.
    pub unsafe fn zeroed(start: NonNull<u8>, len: usize) -> Self {
        Self { next: start, left: len, loan: PhantomData }
    }

    /// The most that [`Self::take`] consumes for `count` values.
    pub(crate) const fn size_of<T>(count: usize) -> usize {
        size_of::<T>().saturating_mul(count).saturating_add(ALIGN - 1)
    }

    pub(crate) fn take<T: FromZeros>(&mut self, count: usize) -> Result<&'m mut [T], Error> {
        const { assert!(align_of::<T>() <= ALIGN) };
        let start = self.take_bytes(size_of::<T>().saturating_mul(count))?;
        // SAFETY: the range is aligned, handed out once, and zero, which `FromZeros` makes a valid `T`.
        Ok(unsafe { core::slice::from_raw_parts_mut(start.cast().as_ptr(), count) })
    }

    fn take_bytes(&mut self, len: usize) -> Result<NonNull<u8>, Error> {
        let padding = self.next.align_offset(ALIGN);
        self.left = self.left.checked_sub(len.saturating_add(padding)).ok_or(Error::MemoryTooSmall)?;
        // SAFETY: `left` covered the padding and the length.
        let (start, end) = unsafe { (self.next.add(padding), self.next.add(padding + len)) };
        self.next = end;
        Ok(start)
    }
}
