//! The handle by which an endpoint's owner names another endpoint.

use core::num::NonZeroU32;

/// One connection of an endpoint, made or still to be made.
///
/// It is a slot and a generation, so a handle that outlives its peer is refused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(NonZeroU32);

impl Peer {
    /// The most peers that an endpoint can have.
    pub const MAX: u32 = (1 << 20) - 1;

    const GENERATION: u32 = 0x3FF << 20;

    /// Receives that name no source do not match this peer's messages.
    pub(crate) const OWN_QUEUE: u32 = 1 << 30;

    /// The handle as a number, which is never zero.
    #[inline(always)]
    pub const fn bits(self) -> u32 {
        self.0.get()
    }

    /// The handle with these [`Self::bits`], or `None` if no handle could have them.
    #[inline(always)]
    pub const fn from_bits(bits: u32) -> Option<Self> {
        match NonZeroU32::new(bits) {
            Some(number) if bits.cast_signed() > 0 => Some(Self(number)),
            _ => None,
        }
    }

    /// A small number, from 1, that no other present peer of the endpoint has.
    #[inline(always)]
    pub const fn index(self) -> u32 {
        self.bits() & Self::MAX
    }

    /// The peer in a message's source.
    #[inline(always)]
    pub(crate) const fn of_source(source: u32) -> Option<Self> {
        Self::from_bits(source & !crate::matching::UNTAGGED)
    }

    /// The bits for the next occupant of slot `index`.
    pub(crate) const fn successor(previous: u32, index: u32) -> u32 {
        previous.wrapping_add(Self::MAX + 1) & Self::GENERATION | index
    }
}

impl core::fmt::Debug for Peer {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Peer({})", self.index())
    }
}
