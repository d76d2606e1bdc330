//! Event counts that any thread may read while traffic runs.
//!
//! The endpoint's owner is the only writer, so an increment is a plain add. The writer never waits. On
//! targets without 64-bit atomics a reader retries if it meets a carry, once in 2³² counts.

use crate::sync::{AtomicU32, Edge, Ordering, Relaxed, relax};

macro_rules! counters {
    ($($(#[$doc:meta])+ $variant:ident = $name:literal,)+) => {
        /// Something that an endpoint counts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Counter { $($(#[$doc])+ $variant,)+ }

        impl Counter {
            /// Every counter.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name under which tools and the C API know it.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }
        }
    };
}

counters! {
    /// Messages handed to a link, whole or as an announcement.
    MessagesSent = "messages_sent",
    /// Their total length.
    BytesSent = "bytes_sent",
    /// Messages that matched a receive.
    MessagesReceived = "messages_received",
    /// Their total length.
    BytesReceived = "bytes_received",
    /// Messages that arrived before their receive.
    Unexpected = "unexpected",
    /// Frames that overtook an earlier one and waited in a sequence ring.
    Early = "early",
    /// Messages sent by rendezvous.
    Announced = "announced",
    /// Message bytes that this side moved straight between the two buffers.
    BytesDirect = "bytes_direct",
    /// Times that a send queue stopped for lack of credit.
    CreditStalls = "credit_stalls",
    /// Puts started.
    Puts = "puts",
    /// Gets started.
    Gets = "gets",
    /// Atomic operations started.
    Atomics = "atomics",
    /// Connections established.
    Connections = "connections",
    /// Connection frames sent again after a timeout.
    Retries = "retries",
    /// Connections that ended in an error.
    PeersLost = "peers_lost",
    /// Frames refused as malformed, unauthenticated or against the protocol.
    BadFrames = "bad_frames",
}

/// A 64-bit count with one writer, made of 32-bit atomics.
///
/// A carry writes `high_first`, `low` and `high_last` in that order, and a reader goes the other way.
#[derive(Debug, Default)]
pub struct SplitCount {
    high_first: AtomicU32,
    low: AtomicU32,
    high_last: AtomicU32,
}

impl SplitCount {
    /// Adds to the count. Only one thread may do so.
    #[inline]
    pub fn add(&self, amount: u64) {
        let high = self.high_last.load(Relaxed);
        let sum = (u64::from(high) << 32 | u64::from(self.low.load(Relaxed))).wrapping_add(amount);
        let new_high = (sum >> 32) as u32;
        if new_high == high {
            return self.low.store(sum as u32, Edge::CounterCarry.release());
        }
        self.high_first.store(new_high, Relaxed);
        self.low.store(sum as u32, Edge::CounterCarry.release());
        self.high_last.store(new_high, Edge::CounterCarry.release());
    }

    /// A value that the count has had.
    pub fn get(&self) -> u64 {
        loop {
            let high = self.high_last.load(Edge::CounterCarry.acquire());
            let low = self.low.load(Relaxed);
            Edge::CounterCarry.fence(Ordering::Acquire);
            if self.high_first.load(Relaxed) == high {
                return u64::from(high) << 32 | u64::from(low);
            }
            relax();
        }
    }
}

#[cfg(target_has_atomic = "64")]
#[derive(Debug, Default)]
struct Count(crate::sync::AtomicU64);

#[cfg(target_has_atomic = "64")]
impl Count {
    #[inline(always)]
    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline(always)]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[cfg(not(target_has_atomic = "64"))]
type Count = SplitCount;

/// One endpoint's counters, all zero by default.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Counters([Count; Counter::ALL.len()]);

impl Counters {
    /// A value that the counter has had, and no less than this thread read before.
    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].get()
    }

    /// Adds to a counter. A second writer would lose counts.
    #[inline(always)]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.0[counter as usize].add(amount);
    }
}
