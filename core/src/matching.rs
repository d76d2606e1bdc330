//! Matching of messages and receives by MPI's rules: the oldest that fits wins.
//!
//! Both queues try their head first, which is all that orderly traffic needs. Only on a miss do they hash
//! the entries that they pass over, each once. Hashing is per *class*, meaning per mask, so a receive that
//! ignores some bits is found as fast as an exact one.

mod posted;
#[cfg(any(test, feature = "standalone-matcher"))]
mod standalone;
mod unexpected;

pub(crate) use posted::{Posted, Quick, Receive};
#[cfg(any(test, feature = "standalone-matcher"))]
pub use standalone::Matcher;
pub(crate) use unexpected::{Stored, Unexpected};
use zerocopy::FromZeros;

use crate::Peer;

/// Beside a peer's bits in a source: the message is untagged. Its tag is then its connection's queue.
pub(crate) const UNTAGGED: u32 = 1 << 31;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) tag: u64,
    pub(crate) source: u32,
}

/// The bits of a key that count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mask {
    tag: u64,
    source: u32,
}

impl Mask {
    #[inline(always)]
    fn hash(self, key: Key) -> u32 {
        let source = u64::from(key.source & self.source).wrapping_mul(0xD6E8_FEB8_6659_FD93);
        crate::chains::hash((key.tag & self.tag).wrapping_add(source))
    }
}

/// Which messages a receive or a probe accepts.
///
/// ```
/// # use doorbell_core::{Match, Peer};
/// # fn patterns(peer: Peer) {
/// Match::tag(7); // tag 7, from anyone
/// Match::tag(0x700).ignoring(0xFF).from(peer); // 0x700 to 0x7FF, from one peer
/// Match::untagged().from(peer);
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
pub struct Match {
    pub(crate) tag: u64,
    pub(crate) tag_mask: u64,
    pub(crate) source: u32,
    pub(crate) source_mask: u32,
}

impl Match {
    /// Any source, but not a connection that has its own receive queue.
    const ANY_SOURCE: u32 = UNTAGGED | Peer::OWN_QUEUE;

    /// Tagged messages with this tag, from any peer.
    #[inline(always)]
    pub const fn tag(tag: u64) -> Self {
        Self { tag, tag_mask: u64::MAX, source: 0, source_mask: Self::ANY_SOURCE }
    }

    /// Tagged messages with any tag, from any peer.
    #[inline(always)]
    pub const fn any_tag() -> Self {
        Self::tag(0).ignoring(u64::MAX)
    }

    /// Untagged messages from any connection on the default receive queue.
    #[inline(always)]
    pub const fn untagged() -> Self {
        Self::shared_queue(0)
    }

    /// Untagged messages from any connection on this shared receive queue.
    #[inline(always)]
    pub const fn shared_queue(queue: u32) -> Self {
        Self { source: UNTAGGED, ..Self::tag(queue as u64) }
    }

    /// Leaves the set bits out when tags are compared.
    #[inline(always)]
    #[must_use]
    pub const fn ignoring(self, bits: u64) -> Self {
        Self { tag_mask: self.tag_mask & !bits, ..self }
    }

    /// Only from this peer.
    #[inline(always)]
    #[must_use]
    pub const fn from(self, peer: Peer) -> Self {
        let untagged = self.source & UNTAGGED;
        let tag_mask = if untagged == 0 { self.tag_mask } else { 0 };
        Self { tag: self.tag, tag_mask, source: untagged | peer.bits(), source_mask: u32::MAX }
    }

    pub(crate) const fn exactly(key: Key) -> Self {
        Self { tag: key.tag, tag_mask: u64::MAX, source: key.source, source_mask: u32::MAX }
    }

    #[inline(always)]
    pub(crate) fn accepts(&self, key: Key) -> bool {
        (self.tag ^ key.tag) & self.tag_mask | u64::from((self.source ^ key.source) & self.source_mask) == 0
    }

    #[inline(always)]
    fn key(&self) -> Key {
        Key { tag: self.tag, source: self.source }
    }

    #[inline(always)]
    fn mask(&self) -> Mask {
        Mask { tag: self.tag_mask, source: self.source_mask }
    }
}

impl From<u64> for Match {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

#[cfg(test)]
mod tests;
