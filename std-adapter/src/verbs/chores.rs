//! What the link does by the clock and on its devices' events, and how it goes to sleep.

use std::time::Duration;

use doorbell_core::queue_pair::State;
use doorbell_sys::verbs::AsyncEvent;

use super::Verbs;
use super::posting::Debts;
use crate::ErrorKind;

const OVERDUE_INTERVAL: Duration = Duration::from_millis(5);

/// What a descriptor in the poller belongs to.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Completions(usize),
    Device(usize),
    Datagrams,
    Manager,
}

impl Source {
    const ALL: [Self; 6] = [
        Self::Completions(0),
        Self::Completions(1),
        Self::Device(0),
        Self::Device(1),
        Self::Datagrams,
        Self::Manager,
    ];

    pub(super) fn token(self) -> u64 {
        match self {
            Self::Completions(rail) => rail as u64,
            Self::Device(rail) => 2 + rail as u64,
            Self::Datagrams => 4,
            Self::Manager => 5,
        }
    }
}

impl Verbs {
    pub(crate) fn do_chores(&mut self, now: Duration) {
        if self.rails.is_empty() {
            return;
        }
        for token in self.poller.ready() {
            match (Source::ALL[token as usize], &mut self.datagrams) {
                (Source::Completions(rail), _) => _ = self.rails[rail].cq.take_events(),
                (Source::Device(rail), _) => self.read_device(rail),
                (Source::Manager, _) => self.read_manager(),
                (Source::Datagrams, Some(datagrams)) => {
                    datagrams.has_news |= datagrams.cq.take_events() | datagrams.cq.arm().is_ok()
                }
                (Source::Datagrams, None) => {}
            }
        }
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.has_news |= datagrams.next_deadline.is_some_and(|deadline| deadline <= now);
            if datagrams.has_news {
                self.call_for_errands();
            }
        }
        if self.next_review.take_if(|due| *due <= now).is_some()
            || self.rails.iter().any(|rail| rail.is_failed && !rail.lanes.is_empty())
        {
            self.review(now);
        }
    }

    fn read_device(&mut self, index: usize) {
        // Two ports of one device share its events.
        let context = self.rails[index].port.context.clone();
        while let Some(event) = context.next_event() {
            for rail in 0..self.rails.len() {
                if std::sync::Arc::ptr_eq(&self.rails[rail].port.context, &context) {
                    self.take_device_event(rail, event);
                }
            }
        }
    }

    /// A port that goes down may come back before its connections have run out of retries.
    fn take_device_event(&mut self, index: usize, event: AsyncEvent) {
        let rail = &mut self.rails[index];
        match event {
            AsyncEvent::QpFailed(number) => {
                return self.fail(self.lane_of(index, number), ErrorKind::PeerLost);
            }
            AsyncEvent::LastWqeReached(number) => return self.note_last_receive(self.lane_of(index, number)),
            AsyncEvent::CqFailed | AsyncEvent::SrqFailed | AsyncEvent::DeviceFailed => rail.is_failed = true,
            _ => _ = rail.port.refresh(&self.tuning),
        }
        if rail.is_failed || event == AsyncEvent::PortDown(rail.port.number) {
            self.trouble.print(format_args!("{} reports: {event}", rail.port.name));
        }
    }

    /// The path of a queue pair, or a number that is none.
    pub(super) fn lane_of(&self, rail: usize, number: u32) -> u32 {
        self.rails[rail].lanes.get(&number).copied().unwrap_or(u32::MAX)
    }

    pub(super) fn probe_interval(&self) -> Duration {
        self.tuning.peer_timeout / 8
    }

    pub(super) fn review_by(&mut self, due: Duration) {
        self.next_review = Some(self.next_review.map_or(due, |next| next.min(due)));
    }

    /// Probes the peers that have been silent, and looks at every deadline.
    fn review(&mut self, now: Duration) {
        let is_probing = now >= self.next_probe;
        if is_probing {
            self.next_probe = now + self.probe_interval();
        }
        for path in 0..self.lanes.span() {
            let Some((lane, rail)) = self.lane_and_rail(path) else { continue };
            let is_watched = lane.state == State::ReadyToSend
                && (lane.is_established || lane.id.is_some() && lane.deadline.is_none());
            if rail.is_failed && lane.ending.is_none() {
                self.fail(path, ErrorKind::PeerLost);
            } else if lane.deadline.is_some_and(|deadline| deadline <= now) {
                // What it waits for may be among the completions that nobody has looked at yet.
                let since = *lane.overdue_since.get_or_insert(rail.fetches);
                if rail.has_completions() && rail.fetches.wrapping_sub(since) <= rail.entries {
                    lane.deadline = Some(now + OVERDUE_INTERVAL);
                } else {
                    self.time_out(path);
                }
            } else if is_probing
                && std::mem::replace(&mut lane.heard, lane.received) == lane.received
                && is_watched
                && !lane.has_peer_left
            {
                self.owe(path, Debts::PROBE);
            }
            if let Some(lane) = self.lanes.get(path) {
                self.review_by(
                    lane.deadline.map_or(self.next_probe, |deadline| deadline.min(self.next_probe)),
                );
            }
        }
        self.call_for_errands();
    }

    /// Asks the devices to wake us. Returns when we must wake by ourselves: `now` if there is news already.
    pub(crate) fn prepare_to_sleep(&mut self, now: Duration) -> Option<Duration> {
        let mut has_news = self.has_errands;
        for rail in self.rails.iter_mut().filter(|rail| !rail.lanes.is_empty() && !rail.is_failed) {
            rail.is_failed = rail.cq.arm().is_err();
            has_news |= rail.has_completions() || rail.is_failed;
        }
        let silence = self.datagrams.as_ref().and_then(|datagrams| datagrams.next_deadline);
        [has_news.then_some(now), self.next_review, silence].into_iter().flatten().min()
    }

    /// Whether the last frames of some closed lane are still on their way.
    pub(crate) fn is_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }

    /// Stops waiting for them.
    pub(crate) fn abort(&mut self) {
        while let Some(path) = self.lingering.pop() {
            self.fail(path, ErrorKind::TimedOut);
        }
    }

    /// Whether a device may still use a buffer of the engine's.
    pub(crate) fn has_transfers(&self) -> bool {
        self.transfers.under_way() != 0
    }
}
