//! Received bytes that their sender could still change.

use core::marker::PhantomData;

use zerocopy::{FromBytes, IntoBytes};

/// The unread part of a frame. It is never a slice: each value is copied out once, and only the copy is used.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    start: *const u8,
    len: usize,
    loan: PhantomData<&'a [u8]>,
}

impl<'a> Frame<'a> {
    /// A frame in memory that others may write.
    ///
    /// # Safety
    /// The `len` bytes at `start` are readable for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, loan: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> *const u8 {
        self.start
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) -> Option<*const u8> {
        self.len = self.len.checked_sub(len)?;
        let next = self.start.wrapping_add(len);
        Some(core::mem::replace(&mut self.start, next))
    }

    /// Copies out the next value.
    #[inline(always)]
    pub(crate) fn take<T: FromBytes>(&mut self) -> Option<T> {
        // SAFETY: `advance` found the bytes inside the frame, and any bytes are a valid `T`.
        let value = unsafe { self.advance(size_of::<T>())?.cast::<T>().read_unaligned() };
        // Keeps the compiler from reading the frame again in place of the copy.
        core::sync::atomic::compiler_fence(crate::sync::Ordering::Acquire);
        Some(value)
    }

    /// Reads a head and a tag. Volatile reads rule out a second read at no cost to the code around them.
    #[inline(always)]
    pub(crate) fn take_head_and_tag(&mut self) -> Option<(u32, u64)> {
        #[repr(C, packed)]
        struct Unaligned<T>(T);

        let start = self.advance(size_of::<u32>() + size_of::<u64>())?;
        // SAFETY: `advance` found both inside the frame.
        let (head, tag) = unsafe {
            (
                start.cast::<Unaligned<u32>>().read_volatile(),
                start.add(4).cast::<Unaligned<u64>>().read_volatile(),
            )
        };
        Some((u32::from_le(head.0), u64::from_le(tag.0)))
    }

    /// Copies out as much of a value as there is, and leaves the rest of it zero.
    pub(crate) fn padded<T: FromBytes + IntoBytes>(self) -> T {
        let mut value = T::new_zeroed();
        let len = self.len.min(size_of::<T>());
        // SAFETY: both sides have `len` bytes, and the value is private.
        unsafe { crate::copy::copy(self.start, value.as_mut_bytes().as_mut_ptr(), len) };
        value
    }
}

/// How far a [lent](super::Link::lend) frame has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    /// Its header.
    pub header: Frame<'a>,
    /// The bytes of its payload that have been delivered.
    pub done: usize,
    /// Those that have not.
    pub left: usize,
}

impl<'a> From<&'a [u8]> for Frame<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), loan: PhantomData }
    }
}
