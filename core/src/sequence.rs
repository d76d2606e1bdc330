//! Message numbers, and the ring in which early arrivals wait for their turn.

use zerocopy::FromZeros;

use crate::Error;

/// A 24-bit message number that wraps.
///
/// It is kept in the upper bits of a word, where a frame's head has it, so that one compare checks a
/// frame's kind and its order together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
pub struct Seq(u32);

impl Seq {
    const SHIFT: u32 = 8;

    /// The number with these low 24 bits.
    #[inline(always)]
    pub const fn new(number: u32) -> Self {
        Self(number << Self::SHIFT)
    }

    /// Its 24 bits.
    #[inline(always)]
    pub const fn number(self) -> u32 {
        self.0 >> Self::SHIFT
    }

    /// The number `steps` later.
    #[inline(always)]
    #[must_use]
    pub const fn plus(self, steps: u32) -> Self {
        Self(self.0.wrapping_add(steps << Self::SHIFT))
    }

    /// How many steps lead from `earlier` to this number.
    #[inline(always)]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) >> Self::SHIFT
    }

    /// Whether this is `other`, or less than half a lap after it.
    #[inline(always)]
    pub const fn has_reached(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() >= 0
    }

    /// The head of a frame with this number.
    #[inline(always)]
    pub(crate) const fn head(self, shape: u8) -> u32 {
        self.0 | shape as u32
    }

    /// The number in a frame's head.
    pub(crate) const fn of_head(head: u32) -> Self {
        Self::new(head >> Self::SHIFT)
    }
}

/// Items that came before their turn, each at `number & mask`. `T::default()` marks a vacant slot.
#[derive(Debug)]
pub struct SequenceRing<'a, T>(&'a mut [T]);

impl<'a, T: Copy + Default + PartialEq> SequenceRing<'a, T> {
    /// A ring over `slots`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless their count is a power of two.
    #[inline]
    pub fn new(slots: &'a mut [T]) -> Result<Self, Error> {
        if slots.len().is_power_of_two() { Ok(Self(slots)) } else { Err(Error::InvalidArgument) }
    }

    /// Holds `item` for turn `number`, while it is turn `now`.
    ///
    /// # Errors
    /// Hands the item back if its number is a lap or more ahead, or is held already.
    #[inline]
    pub fn hold(&mut self, now: Seq, number: Seq, item: T) -> Result<(), T> {
        if number.since(now) as usize >= self.0.len() || *self.slot(number) != T::default() {
            return Err(item);
        }
        *self.slot(number) = item;
        Ok(())
    }

    /// The item whose turn it is, if it has come.
    #[inline]
    pub fn take(&mut self, now: Seq) -> Option<T> {
        Some(core::mem::take(self.slot(now))).filter(|item| *item != T::default())
    }

    #[inline]
    fn slot(&mut self, number: Seq) -> &mut T {
        &mut self.0[number.number() as usize & (self.0.len() - 1)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST: Seq = Seq::new(0xFF_FFFF);

    #[test]
    fn numbers_compare_across_the_wrap() {
        assert_eq!(LAST.plus(3), Seq::new(2));
        assert_eq!(Seq::new(2).since(LAST), 3);
        assert!(Seq::new(2).has_reached(LAST) && LAST.has_reached(LAST));
        assert!(!LAST.has_reached(Seq::new(2)));
    }

    #[test]
    fn early_items_come_out_in_order_across_the_wrap() {
        let mut slots = [0u32; 4];
        let mut ring = SequenceRing::new(&mut slots).unwrap();
        for ahead in [3, 1, 2] {
            ring.hold(LAST, LAST.plus(ahead), ahead).unwrap();
        }
        assert_eq!(ring.hold(LAST, LAST.plus(2), 9), Err(9), "a duplicate");
        assert_eq!(ring.hold(LAST, LAST.plus(4), 9), Err(9), "a lap ahead");
        assert_eq!([0, 1, 2, 3].map(|turn| ring.take(LAST.plus(turn))), [None, Some(1), Some(2), Some(3)]);
        assert!(SequenceRing::new(&mut [0u32; 3]).is_err());
    }
}
