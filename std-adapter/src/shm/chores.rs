//! What the link does by the clock, and how it goes to sleep.

use std::time::Duration;

use doorbell_core::bell::{Attention, Reason};
use doorbell_core::link::{Link, Owner, Path};
use doorbell_sys::barrier;

use super::Shm;
use super::channel::Life;
use super::sockets::Source;

/// A channel that has brought nothing for this long is parked.
const SWEEP_INTERVAL: Duration = Duration::from_millis(10);

/// A grown ring that has carried nothing long for this long shrinks again.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

impl Shm {
    /// Notices new and dead peers, and keeps polling and memory in step with the traffic.
    pub(crate) fn do_chores(&mut self, now: Duration) {
        let Some(listener) = &self.listener else { return };
        if self.deaf_until.take_if(|until| *until <= now).is_some() {
            self.deaf_until =
                self.poller.add(listener, Source::Listener.token()).err().map(|_| now + TRIM_INTERVAL);
        }
        self.read_sockets(now);
        self.share_out_growth();
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.park_idle();
        }
        if now >= self.next_trim && self.channels.span() != 0 {
            self.next_trim = now + TRIM_INTERVAL;
            self.trim();
        }
    }

    /// Gives back what has not been needed for a while.
    fn trim(&mut self) {
        self.refresh_segments();
        for path in 0..self.channels.span() {
            let Some(channel) = self.channels.get_mut(path) else { continue };
            channel.drop_dead_views();
            channel.review_growth();
            // A caller that brought rings but no request is hung up on. A real one dials again.
            if channel.owner == Owner::NOBODY && std::mem::replace(&mut channel.is_overdue, true) {
                self.close(Path(path));
            } else if channel.owes_welcome {
                self.send_welcome(path);
            }
        }
    }

    pub(super) fn refresh_segments(&mut self) {
        if self.segments.refresh() {
            for channel in self.channels.iter_mut() {
                channel.offered.retain(|&name| self.segments.has(name));
            }
        }
    }

    /// Stops polling the channels that have been idle since the last sweep. A lone one costs nothing.
    fn park_idle(&mut self) {
        if self.active.len() < 2 || self.is_asleep {
            return;
        }
        let mut any = false;
        for channel in self.channels.iter_mut().filter(|channel| channel.is_active) {
            if !std::mem::take(&mut channel.was_busy) && channel.life == Life::Up {
                channel.our_side().attention.request(Reason::FRAMES);
                (channel.is_active, any) = (false, true);
            }
        }
        let fenced = any && self.barrier();
        self.active.retain(|&path| {
            let Some(channel) = self.channels.get_mut(path) else { return false };
            if !channel.is_active && (!fenced || channel.ring.has_frame()) {
                channel.our_side().attention.withdraw();
                channel.is_active = true;
            }
            channel.is_active
        });
    }

    /// The waiter's side of the fence. Returns false if it did not reach the senders this time.
    fn barrier(&mut self) -> bool {
        let mut fenced = true;
        Attention::barrier(|| fenced = !self.fences_others || barrier::fence_others().is_ok());
        if !fenced {
            self.trouble.print("membarrier is forbidden, so each send to this process pays for a fence");
            self.fences_others = false;
            self.channels.iter().for_each(|channel| channel.our_side().attention.require_fence());
        }
        fenced
    }

    /// Asks every peer to wake us. Returns when we must wake by ourselves: `now` if there is news already.
    /// The next poll ends the arrangement.
    pub(crate) fn prepare_to_sleep(&mut self, now: Duration) -> Option<Duration> {
        for &path in &self.active {
            let Some(channel) = self.channels.get(path) else { continue };
            channel.our_side().attention.request(if channel.is_blocked {
                Reason::all()
            } else {
                Reason::FRAMES
            });
        }
        self.is_asleep = true;
        let mut has_news = !self.active.is_empty() && !self.barrier();
        for &path in &self.active {
            let Some(channel) = self.channels.get_mut(path) else { continue };
            has_news |= channel.ring.has_frame()
                | (std::mem::take(&mut channel.is_blocked) && channel.ring.peer_has_advanced());
        }
        // Either way the bell is not silent now, so the next poll calls `wake_up`.
        if !self.bell.fall_asleep() || has_news {
            return Some(now);
        }
        let needs_trimming = self.channels.iter().any(|channel| channel.needs_trimming());
        self.deaf_until.into_iter().chain(needs_trimming.then_some(self.next_trim)).min()
    }

    pub(super) fn wake_up(&mut self) {
        self.is_asleep = false;
        for &path in &self.active {
            self.channels.get(path).iter().for_each(|channel| channel.our_side().attention.withdraw());
        }
    }
}
