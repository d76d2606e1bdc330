//! Lets the rings that are a bottleneck grow, within a budget.
//!
//! A long message moves fastest through a ring much larger than a core's own cache, and no endpoint can
//! afford that for every peer. So a ring is narrow until it is busy or full. Both ends map what it
//! grows by, so each has a budget, one for each direction, which it divides among the rings that want it.

use std::sync::atomic::Ordering::Relaxed;

use doorbell_sys::page_size;

use super::Shm;
use super::channel::Channel;

/// One channel's part in this. All amounts are bytes beyond the narrow span.
#[derive(Debug, Default)]
pub(super) struct Growth {
    /// The bytes of long frames sent in this interval.
    pub(super) volume: usize,
    was_busy: bool,
    /// How much of our ring may hold memory.
    held: usize,
    /// How much the peer's may.
    allowed: usize,
    /// The count of frames read at the last trim, and whether it was the same at the one before.
    read_at_trim: u32,
    peer_was_silent: bool,
    is_listed: bool,
}

impl Growth {
    /// A ring wants to grow once it has carried this much in an interval, and for the next interval too.
    const BUSY: usize = 4 << 20;

    fn is_wanted(&self) -> bool {
        self.was_busy || self.volume >= Self::BUSY
    }

    /// A ring that was found full is busy whatever it carries.
    pub(super) fn note_full(&mut self) {
        self.volume = self.volume.max(Self::BUSY);
    }

    pub(super) fn holds_memory(&self) -> bool {
        self.held != 0 || self.allowed != 0
    }
}

impl Channel {
    /// Starts the next interval. A silent peer may be computing, and cannot be asked to give anything back,
    /// so its ring stops counting here.
    pub(super) fn review_growth(&mut self) {
        let (growth, read) = (&mut self.growth, self.ring.frames_read());
        growth.was_busy = std::mem::take(&mut growth.volume) >= Growth::BUSY;
        growth.peer_was_silent = std::mem::replace(&mut growth.read_at_trim, read) == read;
        if growth.peer_was_silent && std::mem::take(&mut growth.allowed) != 0 {
            self.our_side().allows_growth.store(0, Relaxed);
            self.let_go_of_their_ring();
        }
    }

    fn peer_wants_growth(&self) -> bool {
        let is_silent = self.growth.peer_was_silent && self.ring.frames_read() == self.growth.read_at_trim;
        !is_silent && self.their_side().wants_growth.load(Relaxed) != 0
    }

    fn is_growing(&self) -> bool {
        self.growth.is_wanted()
            || self.growth.held != 0
            || self.growth.allowed != 0
            || self.peer_wants_growth()
    }

    /// Moves our ring towards `share`, as far as the peer and what is `left` of the budget allow.
    fn resize_ours(&mut self, share: usize, left: &mut usize) {
        self.our_side().wants_growth.store_if_changed(self.growth.is_wanted().into());
        let permitted = self.their_side().allows_growth.load(Relaxed) as usize / page_size() * page_size();
        let target =
            if self.growth.is_wanted() { share.min(permitted).min(self.growth.held + *left) } else { 0 };
        if target > self.growth.held && !self.populate(self.narrow + target) {
            self.growth = Growth { volume: 0, was_busy: false, ..self.growth };
            return;
        }
        self.ring.set_span(self.narrow + target);
        if target < self.growth.held && !self.ring.is_within_span() {
            return;
        }
        if target < self.growth.held {
            self.discard_beyond_span();
        }
        *left = *left + self.growth.held - target;
        self.growth.held = target;
        self.our_side().holds_growth.store_if_changed(target as u32);
    }

    /// Moves what the peer's ring may hold towards `share`. What it has yet to give back still counts.
    fn resize_theirs(&mut self, share: usize, left: &mut usize) {
        let target = if self.peer_wants_growth() { share.min(self.growth.allowed + *left) } else { 0 };
        self.our_side().allows_growth.store_if_changed(target as u32);
        let allowed =
            target.max((self.their_side().holds_growth.load(Relaxed) as usize).min(self.growth.allowed));
        *left = *left + self.growth.allowed - allowed;
        self.growth.allowed = allowed;
    }
}

impl Shm {
    pub(super) fn share_out_growth(&mut self) {
        for &path in &self.active {
            if let Some(channel) = self.channels.get_mut(path)
                && !channel.growth.is_listed
                && channel.is_growing()
            {
                channel.growth.is_listed = true;
                self.growing.push(path);
            }
        }
        let (budget, mut wanted, mut taken) = (self.tuning.growth, [0; 2], [0; 2]);
        for channel in self.growing.iter().filter_map(|&path| self.channels.get(path)) {
            wanted = [
                wanted[0] + usize::from(channel.growth.is_wanted()),
                wanted[1] + usize::from(channel.peer_wants_growth()),
            ];
            taken = [taken[0] + channel.growth.held, taken[1] + channel.growth.allowed];
        }
        let [our_share, their_share] = wanted.map(|rings| budget / rings.max(1) / page_size() * page_size());
        let [mut ours_left, mut theirs_left] = taken.map(|taken| budget - taken);
        self.growing.retain(|&path| {
            let Some(channel) = self.channels.get_mut(path) else { return false };
            channel.resize_ours(our_share, &mut ours_left);
            channel.resize_theirs(their_share, &mut theirs_left);
            channel.growth.is_listed = channel.is_growing();
            channel.growth.is_listed
        });
    }
}

trait StoreIfChanged {
    /// Leaves the cache line shared if there is no news: the peer reads it with every send.
    fn store_if_changed(&self, value: u32);
}

impl StoreIfChanged for std::sync::atomic::AtomicU32 {
    fn store_if_changed(&self, value: u32) {
        if self.load(Relaxed) != value {
            self.store(value, Relaxed);
        }
    }
}
