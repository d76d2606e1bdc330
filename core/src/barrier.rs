//! A barrier among parties that share memory: one count of arrivals, which only rises.
//!
//! With `n` parties, a round is over when the count has risen by `n`. Nobody can arrive for the next round
//! before that, so nothing is ever reset, and a count can serve new parties while the old still read it.
//! A party that stalls holds up the others, as it must.

use crate::sync::{AtomicU64, Edge, Relaxed};

/// The word that the parties share.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Arrivals(AtomicU64);

impl Arrivals {
    /// The count from which new parties start. The last round of any earlier ones must be over.
    pub fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One party's view of a barrier. One thread uses it at a time.
#[derive(Debug)]
pub struct Party<'a> {
    arrivals: &'a Arrivals,
    parties: u64,
    /// The count at which the last round ended. It is private, and atomic only so that `&self` will do.
    passed: AtomicU64,
}

/// A count that a party waits for.
#[derive(Clone, Copy, Debug)]
#[must_use = "the barrier holds only once this is reached"]
pub struct Goal<'a>(&'a Arrivals, u64);

impl Goal<'_> {
    /// Whether it is reached. All that the counted parties did before they arrived is then visible.
    #[inline(always)]
    pub fn is_reached(self) -> bool {
        self.0.0.load(Edge::Arrival.acquire()) >= self.1
    }
}

impl<'a> Party<'a> {
    /// One of `parties`, which all start from the same [`Arrivals::count`].
    pub fn new(arrivals: &'a Arrivals, parties: u32, count: u64) -> Self {
        Self { arrivals, parties: parties.into(), passed: AtomicU64::new(count) }
    }

    /// The arrival of all others. One party may wait for that and meet a wider circle before it arrives,
    /// which makes a tree of barriers.
    #[inline(always)]
    pub fn others(&self) -> Goal<'a> {
        Goal(self.arrivals, self.passed.load(Relaxed) + self.parties - 1)
    }

    /// Arrives, and returns the end of the round.
    #[inline(always)]
    pub fn arrive(&self) -> Goal<'a> {
        let end = self.passed.load(Relaxed) + self.parties;
        self.passed.store(end, Relaxed);
        self.arrivals.0.fetch_add(1, Edge::Arrival.release());
        Goal(self.arrivals, end)
    }
}
