//! What the link does by the clock.
//!
//! Both kernels probe an idle connection, and answer for a process that is computing. So a live host always
//! sends some segment, whichever way data is stuck, and one that sends none is lost.

use std::time::Duration;

use doorbell_core::link::Owner;

use super::Tcp;
use super::stream::{Life, Stream};
use crate::ErrorKind;

/// How often closed streams are looked at. Nothing tells when their last bytes are acknowledged.
const LINGER_INTERVAL: Duration = Duration::from_millis(1);

impl Tcp {
    pub(crate) fn do_chores(&mut self, now: Duration) {
        if self.listener.is_none() {
            return;
        }
        self.listen_again(now);
        // Those that were accepted last are read before more can push them out.
        if self.strangers.is_empty() || self.ready.is_empty() {
            self.survey();
        }
        for index in (0..self.lingering.len()).rev() {
            if self.streams.get(self.lingering[index]).is_some_and(Stream::is_acknowledged) {
                self.discard(self.lingering[index]);
            }
        }
        if self.next_review.take_if(|due| *due <= now).is_some() {
            (0..self.streams.span()).for_each(|path| self.review(path, now));
        }
    }

    /// Whether the last bytes of some closed stream are still on their way.
    pub(crate) fn is_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }

    /// Gives up what closed streams have not written. Their sockets stay, for what the kernel has.
    pub(crate) fn abort(&mut self) {
        self.lingering
            .iter()
            .filter_map(|&path| self.streams.get(path))
            .for_each(|stream| stream.socket.finish_sending());
    }

    /// Returns when we must wake by ourselves, whatever the poller says.
    pub(crate) fn prepare_to_sleep(&mut self, now: Duration) -> Option<Duration> {
        self.rejoin_poller();
        let linger = self.is_lingering().then_some(now + LINGER_INTERVAL);
        [self.ready.front().map(|_| now), self.next_review, self.deaf_until, linger]
            .into_iter()
            .flatten()
            .min()
    }

    pub(super) fn review_interval(&self) -> Duration {
        self.peer_timeout / 8
    }

    pub(super) fn review_by(&mut self, due: Duration) {
        self.next_review = Some(self.next_review.map_or(due, |next| next.min(due)));
    }

    fn review(&mut self, path: u32, now: Duration) {
        // A survey shows only so many sockets, and this one may have connected long ago.
        if self.streams.get(path).is_some_and(|stream| !stream.has_connected()) {
            self.flush(path);
        }
        let mut next = now + self.review_interval();
        let Some(stream) = self.streams.get_mut(path).filter(|stream| stream.life != Life::Reported) else {
            return;
        };
        stream.trim();
        let (segments, (before, since)) = (stream.socket.segments_received(), stream.silence);
        // Two hosts that both wait for room probe each other ever more rarely.
        let is_unread = || stream.socket.unread().is_ok_and(|bytes| bytes != 0);
        let deadline = match &stream.dial {
            Some(dial) if !stream.has_connected() => dial.deadline,
            // A stranger's signs of life earn it no time.
            _ if stream.owner != Owner::NOBODY
                && (segments != before || segments.is_none() || is_unread()) =>
            {
                stream.silence = (segments, now);
                now + self.peer_timeout
            }
            _ => since + self.peer_timeout,
        };
        if deadline <= now {
            stream.fail(ErrorKind::TimedOut);
            self.mark_ready(path);
        } else {
            next = next.min(deadline);
        }
        self.review_by(next);
    }
}
