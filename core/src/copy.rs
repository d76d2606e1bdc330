//! Copying bytes, where `memcpy` alone would be slow.

#![allow(unsafe_code)]

use core::mem::MaybeUninit as Any;

/// The most that [`copy_short`] copies.
pub(crate) const SHORT: usize = 64;

/// Copies `len` bytes, with no call if they are few. The ranges may overlap.
///
/// # Safety
/// `from` is readable and `to` writable for `len` bytes. With a length of zero neither is used.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if len <= 16 { copy_short(from, to, len) } else { core::ptr::copy(from, to, len) } }
}

/// Copies `len` bytes, and a word with one load and one store. The ranges may overlap.
///
/// `memcpy` stores a word twice. If it is a flag, the second store could undo its owner's answer to the first.
///
/// # Safety
/// `from` is readable and `to` writable for `len` bytes. With a length of zero neither is used.
#[inline(always)]
pub unsafe fn copy_whole(from: *const u8, to: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn word<W>(from: *const u8, to: *mut u8) {
        // SAFETY: the caller has checked that the range is one word long.
        unsafe { to.cast::<Any<W>>().write_unaligned(from.cast::<Any<W>>().read_unaligned()) };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            8 => word::<u64>(from, to),
            4 => word::<u32>(from, to),
            2 => word::<u16>(from, to),
            1 => word::<u8>(from, to),
            0 => {}
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            wide::FROM..=16384 => wide::copy_past_aliasing(from, to, len),
            _ => core::ptr::copy(from, to, len),
        }
    }
}

/// As [`copy`], for at most [`SHORT`] bytes and never with a call.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    /// Covers the range with two words, one at each end.
    #[inline(always)]
    unsafe fn ends<W>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<W>();
        // SAFETY: the caller has checked that the range is at least one word long.
        unsafe {
            let words = (from.cast::<W>().read_unaligned(), from.add(last).cast::<W>().read_unaligned());
            to.cast::<W>().write_unaligned(words.0);
            to.add(last).cast::<W>().write_unaligned(words.1);
        }
    }
    // SAFETY: the caller's promise, and each arm's length is between one and two of its words.
    unsafe {
        if len.wrapping_sub(8) <= 8 {
            return ends::<Any<u64>>(from, to, len);
        }
        core::hint::cold_path();
        if len > 32 {
            ends::<Any<[u128; 2]>>(from, to, len);
        } else if len > 16 {
            ends::<Any<u128>>(from, to, len);
        } else if len >= 4 {
            ends::<Any<u32>>(from, to, len);
        } else if len >= 2 {
            ends::<Any<u16>>(from, to, len);
        } else if len == 1 {
            ends::<Any<u8>>(from, to, len);
        }
    }
}

/// As [`copy`], for `len` bytes of a message of `whole` bytes that another core has just written.
///
/// `memcpy` uses `rep movsb` for more than about 2 KiB. That is slow to start, and reaches half the speed
/// of vector moves when the target is not in the cache, as with a long message. In between it is quicker.
///
/// # Safety
/// As for [`copy`], and the ranges do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_in(from: *const u8, to: *mut u8, len: usize, whole: u64) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    if len >= wide::FROM && !(8193..=65536).contains(&whole) && wide::is_available() {
        // SAFETY: the caller's promise, and the processor has the instructions.
        return unsafe { wide::copy(from, to, len) };
    }
    _ = whole;
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) };
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod wide {
    use core::arch::x86_64::{_mm512_loadu_si512, _mm512_storeu_si512};

    // Processors that have VBMI2 do not slow down for 512-bit moves.
    cpufeatures::new!(detected, "avx512f", "avx512vbmi2");

    /// Where `memcpy` stops using vector moves itself.
    pub(super) const FROM: usize = 2113;

    /// `memcpy` loses a third of its speed if the target lies a little further into its page than the source, as a
    /// long block from `malloc` does against one that starts on a page. Vector moves help within the first cache.
    ///
    /// # Safety
    /// As for [`super::copy_whole`], and the length is at least [`FROM`].
    #[inline(never)]
    pub(super) unsafe fn copy_past_aliasing(from: *const u8, to: *mut u8, len: usize) {
        let (lead, head) = (to.addr().wrapping_sub(from.addr()) % 4096, to.addr().wrapping_neg() % 64);
        // SAFETY: the caller's promise. The ranges are apart, and the processor has the instructions.
        unsafe {
            if (1..256).contains(&lead) && to.addr().abs_diff(from.addr()) >= len && is_available() {
                super::copy_short(from, to, head);
                copy(from.add(head), to.add(head), len - head);
            } else {
                core::ptr::copy(from, to, len);
            }
        }
    }

    pub(super) fn is_available() -> bool {
        detected::get()
    }

    /// # Safety
    /// As for [`super::copy_in`], and the length is at least 256.
    #[target_feature(enable = "avx512f")]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        const STEP: usize = 256;
        let mut at = 0;
        while at < len {
            // The last step goes back over bytes that are copied already.
            let start = at.min(len - STEP);
            // SAFETY: the step lies within both ranges.
            unsafe {
                let lines = [0, 64, 128, 192]
                    .map(|line| (start + line, _mm512_loadu_si512(from.add(start + line).cast())));
                lines.into_iter().for_each(|(at, line)| _mm512_storeu_si512(to.add(at).cast(), line));
            }
            at += STEP;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn copies_every_short_length_and_no_more() {
        let from: [u8; 80] = core::array::from_fn(|i| i as u8 + 1);
        for (copy, longest) in [(copy as unsafe fn(_, _, _), 79), (copy_whole, 79), (copy_short, SHORT)] {
            for len in 0..=longest {
                let mut to = [0; 80];
                // SAFETY: both arrays are longer than `len`.
                unsafe { copy(from.as_ptr(), to.as_mut_ptr(), len) };
                assert_eq!(to[..len], from[..len]);
                assert!(to[len..].iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn copies_long_ranges_whole_at_every_distance_within_a_page() {
        let pattern: Vec<u8> = (0..16_000).map(|i| (i % 251) as u8).collect();
        for distance in (0..300).chain(8192..8492) {
            let (mut memory, mut expected) = (pattern.clone(), pattern.clone());
            expected.copy_within(7..3007, 7 + distance);
            let start = memory.as_mut_ptr();
            // SAFETY: both ranges lie in the vector.
            unsafe { copy_whole(start.add(7), start.add(7 + distance), 3000) };
            assert!(memory == expected, "{distance}");
        }
    }

    #[test]
    fn copies_long_and_unaligned_ranges_in_and_no_more() {
        let from: Vec<u8> = (0..5000).map(|i| (i % 251) as u8 + 1).collect();
        for len in (2100..2400).chain([4096]) {
            let mut to = vec![0; 5000];
            // SAFETY: both vectors are longer than the ranges.
            unsafe { copy_in(from.as_ptr().add(3), to.as_mut_ptr().add(5), len, len as u64) };
            assert_eq!(to[5..5 + len], from[3..3 + len]);
            assert!(to[..5].iter().chain(&to[5 + len..]).all(|&byte| byte == 0));
        }
    }
}
