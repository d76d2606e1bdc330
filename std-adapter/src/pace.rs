//! When a path is so busy that a short message should wait for company.

use doorbell_sys::process::ticks;

/// A path is busy for this many times as long as its last doorbell took, so that doorbells take a small
/// share of a stream's time on any device.
const SPAN: u64 = 16;

/// But no longer than this, in case the process was preempted meanwhile.
const MAX_TICKS: u64 = 1 << 20;

/// A path's last doorbell. A poll ends the busy time: whoever polls is waiting for something.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    /// The link's count of polls at the time.
    polls: u32,
    busy_until: u64,
}

impl Pace {
    #[inline(always)]
    pub(crate) fn time<T>(&mut self, polls: u32, doorbell: impl FnOnce() -> T) -> T {
        let before = ticks();
        let result = doorbell();
        let after = ticks();
        let span = after.wrapping_sub(before).min(MAX_TICKS / SPAN) * SPAN;
        *self = Self { polls, busy_until: after.wrapping_add(span) };
        result
    }

    #[inline(always)]
    pub(crate) fn is_busy(&self, polls: u32) -> bool {
        self.polls == polls && self.busy_until.wrapping_sub(ticks()) <= MAX_TICKS
    }
}
