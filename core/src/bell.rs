//! How a receiver stops polling a ring, or sleeps, without missing a frame.
//!
//! 1. The waiter sets a reason in the path's [`Attention`], runs a barrier, and looks at the ring once more.
//! 2. The worker writes to the ring and then reads the attention. If a reason is set, it clears it and
//!    rings the waiter's [`Bell`], which says whether the waiter is asleep and needs a system call too.
//!
//! Both sides store and then load, so both need a full fence in between. Where the waiter's barrier fences
//! every other core for it (`membarrier`), the worker gets away with a plain load. Elsewhere one of them
//! calls [`Attention::require_fence`] first. No step waits for the other side.

use core::sync::atomic::compiler_fence;

use crate::sync::{AtomicU32, Edge, Ordering, Relaxed};

bitflags::bitflags! {
    /// What a waiter wants to be told of.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Reason: u32 {
        /// A frame was sent to it.
        const FRAMES = 1;
        /// Frames that it sent were read.
        const SPACE = 2;
    }
}

const FENCE: u32 = 4;

/// A word for each side of a path, in which that side asks to be rung.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Attention(AtomicU32);

impl Attention {
    /// Makes the worker fence for itself. Call it before the first frame or the first request.
    pub fn require_fence(&self) {
        self.0.fetch_or(FENCE, Relaxed);
    }

    /// The waiter asks to be rung. It must then run [`Self::barrier`] and look for work once more.
    pub fn request(&self, reason: Reason) {
        self.0.fetch_or(reason.bits(), Relaxed);
    }

    /// The waiter's barrier. `fence_others` fences every worker that does not fence for itself.
    pub fn barrier(fence_others: impl FnOnce()) {
        Edge::Attention.fence(Ordering::SeqCst);
        fence_others();
    }

    /// The waiter polls again, and needs no ring.
    pub fn withdraw(&self) {
        self.0.fetch_and(FENCE, Relaxed);
    }

    /// Whether a worker has taken the waiter's request.
    pub fn was_answered(&self) -> bool {
        self.0.load(Relaxed) & Reason::all().bits() == 0
    }

    /// The worker's check after its work: true if it must ring the bell.
    #[inline(always)]
    pub fn answer(&self, reason: Reason) -> bool {
        self.may_be_wanted(reason) && self.answer_fenced(reason)
    }

    /// The part of [`Self::answer`] that is worth inlining: if it is false, so is the whole.
    #[inline(always)]
    pub fn may_be_wanted(&self, reason: Reason) -> bool {
        compiler_fence(Ordering::SeqCst);
        self.0.load(Relaxed) & (reason.bits() | FENCE) != 0
    }

    #[cold]
    fn answer_fenced(&self, reason: Reason) -> bool {
        Edge::Attention.fence(Ordering::SeqCst);
        self.0.load(Relaxed) & reason.bits() != 0 && self.0.fetch_and(FENCE, Relaxed) & reason.bits() != 0
    }
}

/// One word for a whole endpoint, which tells it which of its parked paths to look at.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Paths share this many bits: path `n` has bit `n % LINES`.
    pub const LINES: u32 = 31;
    const ASLEEP: u32 = 1 << Self::LINES;

    /// Rings for a path. Returns true if the owner is asleep, and must be woken by other means.
    pub fn ring(&self, path: u32) -> bool {
        self.0.fetch_or(1 << (path % Self::LINES), Edge::BellRung.release()) & Self::ASLEEP != 0
    }

    /// Whether [`Self::take`] has anything to report.
    #[inline(always)]
    pub fn is_ringing(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// The bits rung since the last call. The owner is awake from here on.
    pub fn take(&self) -> u32 {
        self.0.swap(0, Edge::BellRung.acquire()) & !Self::ASLEEP
    }

    /// Declares the owner asleep, unless the bell has rung.
    pub fn fall_asleep(&self) -> bool {
        self.0.compare_exchange(0, Self::ASLEEP, Relaxed, Relaxed).is_ok()
    }
}
