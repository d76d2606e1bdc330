//! Atomic operations on a word of a region, made by a CPU: the initiator's if it maps the region, else the
//! target's. Either way they are atomic against each other and against the owner's own atomics.

#![allow(unsafe_code, clippy::disallowed_types, reason = "the words are the user's, and no protocol of ours")]

use core::sync::atomic::{AtomicU32, Ordering};

use zerocopy::{FromZeros, TryFromBytes};

use crate::Error;

/// What an atomic operation does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum AtomicOp {
    /// Leaves it as it is.
    Load = 0,
    /// Replaces it with the operand.
    Swap = 1,
    /// Replaces it with the operand, if it equals the expected value.
    CompareSwap = 2,
    /// Adds the operand, wrapping.
    Add = 3,
    /// Bitwise and.
    And = 4,
    /// Bitwise or.
    Or = 5,
    /// Bitwise exclusive or.
    Xor = 6,
}

impl AtomicOp {
    /// The operation with this number.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::try_read_from_bytes(&[code]).ok()
    }
}

/// The size of an atomic word, to which it must also be aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum Width {
    /// 64 bits.
    U64 = 0,
    /// 32 bits. Only the low half of each value counts.
    U32 = 1,
}

impl Width {
    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::U64 => 8,
            Self::U32 => 4,
        }
    }
}

/// One atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
pub struct Atomic {
    /// What it does.
    pub op: AtomicOp,
    /// To how large a word.
    pub width: Width,
    /// With what.
    pub operand: u64,
    /// The value that [`AtomicOp::CompareSwap`] looks for.
    pub expected: u64,
}

macro_rules! apply {
    ($atomic:ident, $word:expr, $integer:ty) => {{
        let (word, operand, expected) = ($word, $atomic.operand as $integer, $atomic.expected as $integer);
        u64::from(match $atomic.op {
            AtomicOp::Load => word.load(Ordering::Acquire),
            AtomicOp::Swap => word.swap(operand, Ordering::AcqRel),
            AtomicOp::CompareSwap => word
                .compare_exchange(expected, operand, Ordering::AcqRel, Ordering::Acquire)
                .unwrap_or_else(|old| old),
            AtomicOp::Add => word.fetch_add(operand, Ordering::AcqRel),
            AtomicOp::And => word.fetch_and(operand, Ordering::AcqRel),
            AtomicOp::Or => word.fetch_or(operand, Ordering::AcqRel),
            AtomicOp::Xor => word.fetch_xor(operand, Ordering::AcqRel),
        })
    }};
}

impl Atomic {
    /// An operation on a 64-bit word.
    pub const fn u64(op: AtomicOp, operand: u64) -> Self {
        Self { op, width: Width::U64, operand, expected: 0 }
    }

    /// An operation on a 32-bit word.
    pub const fn u32(op: AtomicOp, operand: u32) -> Self {
        Self { op, width: Width::U32, operand: operand as u64, expected: 0 }
    }

    /// Sets the value that [`AtomicOp::CompareSwap`] looks for.
    #[must_use]
    pub const fn expecting(self, expected: u64) -> Self {
        Self { expected, ..self }
    }

    /// Carries it out, and returns the word's old value.
    ///
    /// # Safety
    /// `word` is valid for the access and the width.
    ///
    /// # Errors
    /// [`Error::Misaligned`].
    #[inline(always)]
    pub unsafe fn apply(self, word: *mut u8) -> Result<u64, Error> {
        if word.addr() & (self.width.bytes() as usize - 1) != 0 {
            return Err(Error::Misaligned);
        }
        // SAFETY: the caller's promise, and the check above.
        Ok(unsafe {
            match self.width {
                Width::U32 => apply!(self, AtomicU32::from_ptr(word.cast()), u32),
                #[cfg(target_has_atomic = "64")]
                Width::U64 => apply!(self, core::sync::atomic::AtomicU64::from_ptr(word.cast()), u64),
                #[cfg(not(target_has_atomic = "64"))]
                Width::U64 => self.apply_plainly(word.cast()),
            }
        })
    }

    /// Without 64-bit atomics, the operation is atomic only among those that one endpoint carries out.
    #[cfg(any(test, not(target_has_atomic = "64")))]
    unsafe fn apply_plainly(self, word: *mut u64) -> u64 {
        // SAFETY: the word is valid and aligned.
        let old = unsafe { word.read_volatile() };
        let new = match self.op {
            AtomicOp::CompareSwap if old == self.expected => self.operand,
            AtomicOp::Load | AtomicOp::CompareSwap => return old,
            AtomicOp::Swap => self.operand,
            AtomicOp::Add => old.wrapping_add(self.operand),
            AtomicOp::And => old & self.operand,
            AtomicOp::Or => old | self.operand,
            AtomicOp::Xor => old ^ self.operand,
        };
        // SAFETY: as above.
        unsafe { word.write_volatile(new) };
        old
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plain_form_agrees_with_the_cpu() {
        for op in (0..).map_while(AtomicOp::from_code) {
            for start in [0b0110, u64::MAX] {
                let atomic = Atomic::u64(op, 0b1100).expecting(0b0110);
                let (mut plain, mut real) = (start, start);
                // SAFETY: both are aligned local words.
                let old =
                    unsafe { (atomic.apply_plainly(&raw mut plain), atomic.apply((&raw mut real).cast())) };
                assert_eq!((old, plain), ((start, Ok(start)), real), "{op:?}");
            }
        }
    }
}
