//! The memory that a message comes from or goes to: one piece, several, or a callback.

#![allow(unsafe_code)]

use core::ffi::c_void;

use zerocopy::FromZeros;

use crate::copy::{copy, copy_whole};

/// One piece of a scattered buffer. It has the layout of `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Piece {
    /// Its first byte.
    pub start: *mut u8,
    /// Its length.
    pub len: usize,
}

/// Packs or unpacks one fragment: exactly the `len` bytes from `offset` in the message, at `bytes`.
///
/// Fragments may be unpacked in any order. `bytes` may lie in memory shared with the peer, and is valid
/// only during the call. The callback must not call into the endpoint.
pub type Packer = unsafe extern "C" fn(context: *mut c_void, offset: usize, bytes: *mut u8, len: usize);

/// Where a message's bytes are. The calls that take one say how long the memory must stay valid.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// The first byte, the first [`Piece`] or the packer's context.
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    Contiguous,
    Scattered,
    Packed(Packer),
}

impl Buffer {
    /// `len` bytes at `start`.
    #[inline(always)]
    pub const fn contiguous(start: *mut u8, len: usize) -> Self {
        Self { start, len, shape: Shape::Contiguous }
    }

    /// The pieces one after another, or `None` if their total length overflows. The list itself must stay
    /// valid and unchanged for as long as its memory.
    pub fn scattered(pieces: &[Piece]) -> Option<Self> {
        if let [only] = pieces {
            return Some(Self::contiguous(only.start, only.len));
        }
        let len = pieces.iter().try_fold(0usize, |sum, piece| sum.checked_add(piece.len))?;
        Some(Self { start: pieces.as_ptr().cast_mut().cast(), len, shape: Shape::Scattered })
    }

    /// `len` bytes that `packer` produces or consumes, a fragment at a time.
    pub const fn packed(packer: Packer, context: *mut c_void, len: usize) -> Self {
        Self { start: context.cast(), len, shape: Shape::Packed(packer) }
    }

    /// Its first byte and its length, if it is one piece.
    #[inline(always)]
    pub fn as_piece(&self) -> Option<Piece> {
        self.is_contiguous().then_some(Piece { start: self.start, len: self.len })
    }

    #[inline(always)]
    pub(crate) fn is_contiguous(&self) -> bool {
        matches!(self.shape, Shape::Contiguous)
    }

    /// Moves the whole buffer into or out of `other`.
    ///
    /// # Safety
    /// The buffer is valid for the way, and `other` is valid for as many bytes.
    #[inline(always)]
    pub(crate) unsafe fn move_all(self, way: Way, other: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.shape {
                Shape::Contiguous if way == Way::Pack => copy_whole(self.start, other, self.len),
                Shape::Contiguous => copy_whole(other, self.start, self.len),
                shape => Walker::new(shape).walk(way, self.start, 0, other, self.len),
            }
        }
    }
}

/// Which way bytes move between a buffer and a fragment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Pack,
    Unpack,
}

/// How to reach any offset of a buffer that is not contiguous.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Walker {
    packer: Option<Packer>,
    /// The piece that the last fragment ended in, and that piece's offset in the message.
    piece: usize,
    piece_offset: usize,
}

impl Walker {
    pub(crate) fn new(shape: Shape) -> Self {
        let packer = if let Shape::Packed(packer) = shape { Some(packer) } else { None };
        Self { packer, piece: 0, piece_offset: 0 }
    }

    /// Moves the `len` bytes at `offset` of the buffer into or out of `fragment`.
    ///
    /// # Safety
    /// `start` is that of the valid buffer that this walker was made for, the range lies within it, and
    /// `fragment` has `len` bytes.
    pub(crate) unsafe fn walk(
        &mut self,
        way: Way,
        start: *mut u8,
        offset: usize,
        fragment: *mut u8,
        len: usize,
    ) {
        if let Some(packer) = self.packer.filter(|_| len != 0) {
            // SAFETY: the buffer's owner vouched for the packer and its context.
            return unsafe { packer(start.cast(), offset, fragment, len) };
        }
        // SAFETY: the loops stay among the pieces, because the range lies within their total length.
        let piece = |index: usize| unsafe { *start.cast::<Piece>().add(index) };
        while len != 0 && offset < self.piece_offset {
            self.piece -= 1;
            self.piece_offset -= piece(self.piece).len;
        }
        let mut done = 0;
        while done < len {
            let (current, within) = (piece(self.piece), offset + done - self.piece_offset);
            if within >= current.len {
                self.piece += 1;
                self.piece_offset += current.len;
                continue;
            }
            let step = (current.len - within).min(len - done);
            // SAFETY: `step` bytes remain in both the piece and the fragment.
            unsafe { way.copy(current.start.add(within), fragment.add(done), step) };
            done += step;
        }
    }
}

impl Way {
    /// # Safety
    /// As for [`copy`].
    #[inline(always)]
    pub(crate) unsafe fn copy(self, buffer: *mut u8, fragment: *mut u8, len: usize) {
        let (from, to) = if self == Self::Pack { (buffer, fragment) } else { (fragment, buffer) };
        // SAFETY: the caller's promise.
        unsafe { copy(from, to, len) };
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn walks_pieces_in_any_order() {
        let mut memory: Vec<u8> = (0..20).collect();
        let base = memory.as_mut_ptr();
        let pieces = [(10, 0), (15, 5), (3, 0), (0, 3), (9, 1), (0, 0)]
            .map(|(at, len)| Piece { start: base.wrapping_add(at), len });
        let buffer = Buffer::scattered(&pieces).unwrap();
        let (mut walker, mut message) = (Walker::new(buffer.shape), [0u8; 9]);
        for (offset, len) in [(6, 3), (0, 2), (9, 0), (2, 4)] {
            // SAFETY: the ranges lie within the nine bytes of the pieces and of `message`.
            unsafe { walker.walk(Way::Pack, buffer.start, offset, message.as_mut_ptr().add(offset), len) };
        }
        assert_eq!(message, [15, 16, 17, 18, 19, 0, 1, 2, 9]);
    }
}
