//! Shares one copy between the two sides that have both buffers mapped.
//!
//! The receiver takes chunks from the front and the sender from the back, until they meet. Either side
//! can do it all, and each core tends to keep the same half in its cache. The ticket only divides the
//! work: frames publish it and report the results, so it needs no ordering of its own.

use core::ops::Range;

use crate::sync::{AtomicU32, Relaxed};

/// The tickets that a path has in each direction.
pub const TICKETS: u8 = 32;

/// The chunks that nobody has taken yet: the first in the low half, the end in the high half.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Ticket(AtomicU32);

fn unpack(word: u32) -> Range<u16> {
    word as u16..(word >> 16) as u16
}

impl Ticket {
    /// Offers `chunks` chunks. Both sides must be finished with the ticket's last use.
    pub fn issue(&self, chunks: u16) {
        self.0.store(u32::from(chunks) << 16, Relaxed);
    }

    /// The receiver's next chunk.
    pub fn take_front(&self) -> Option<u16> {
        self.shrink(|word| word + 1).map(|left| left.start)
    }

    /// The sender's next chunk.
    pub fn take_back(&self) -> Option<u16> {
        self.shrink(|word| word - (1 << 16)).map(|left| left.end - 1)
    }

    /// Withdraws what is left, and returns the first chunk that the sender has taken.
    pub fn revoke(&self) -> u16 {
        unpack(self.0.fetch_or(u32::from(u16::MAX), Relaxed)).end
    }

    fn shrink(&self, step: impl Fn(u32) -> u32) -> Option<Range<u16>> {
        let step = |word| (!unpack(word).is_empty()).then(|| step(word));
        self.0.fetch_update(Relaxed, Relaxed, step).ok().map(unpack)
    }
}
