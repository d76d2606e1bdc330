//! How a wait that finds nothing to do backs off: it spins, then yields, then sleeps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use doorbell_sys::process;

use crate::Settings;
use crate::settings::Key;

/// Looks between two readings of the clock: while spinning, and while yielding.
pub(crate) const SPINS: u32 = 128;
const SPINS_PER_YIELD: u32 = 8;

/// A yield that took longer than this gave the CPU to someone else.
const LONG_YIELD: Duration = Duration::from_micros(3);

/// The longest nap of a wait for something that rings no bell.
const NAP: Duration = Duration::from_millis(1);

/// The policy of waits, and what they have learnt about the CPU.
#[derive(Debug)]
pub struct Patience {
    spin_time: Duration,
    yield_time: Duration,
    /// The last yield showed that others want this CPU.
    is_crowded: AtomicBool,
}

impl Patience {
    /// As the settings say.
    pub fn new(settings: &Settings) -> Self {
        Self {
            spin_time: settings.time(Key::SpinTime),
            yield_time: settings.time(Key::YieldTime),
            is_crowded: false.into(),
        }
    }

    /// Yields from the start, for a caller who knows that those whom it waits for need its CPU.
    #[must_use]
    pub fn without_spinning(self) -> Self {
        Self { spin_time: Duration::ZERO, ..self }
    }

    /// Whether a wait that has been idle for so long should let others run.
    #[inline]
    pub fn yields(&self, idle: Duration) -> bool {
        idle >= self.spin_time || self.is_crowded.load(Ordering::Relaxed)
    }

    /// How often it should look before it backs off again.
    #[inline]
    pub fn looks(&self, idle: Duration) -> u32 {
        if self.yields(idle) { SPINS_PER_YIELD } else { SPINS }
    }

    /// Whether it should sleep.
    pub fn sleeps(&self, idle: Duration) -> bool {
        idle >= self.spin_time + self.yield_time
    }

    /// For how long, if nothing will wake it.
    pub fn nap(&self, idle: Duration) -> Duration {
        NAP.min(idle / 8)
    }

    /// Lets others run, and notes whether any did.
    pub fn yield_now(&self) {
        let before = process::now();
        std::thread::yield_now();
        self.is_crowded.store(process::now() - before > LONG_YIELD, Ordering::Relaxed);
    }
}
