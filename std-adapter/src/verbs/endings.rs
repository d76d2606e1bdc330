//! How a lane ends.
//!
//! One that is closed sends a goodbye behind its frames, and lingers until that is acknowledged. In the end
//! each goes to the error state. It is *drained* when a last request has come back flushed, so that the device
//! holds none of our memory. It is destroyed once it takes no more from the shared receive queue either.

use std::time::Duration;

use doorbell_core::link::{Flow, Owner, Path, Sink};
use doorbell_core::queue_pair::{Event, State};
use doorbell_sys::process;
use doorbell_sys::verbs::abi::QpAttr;

use super::Verbs;
use super::lane::Ending;
use super::posting::Debts;
use crate::ErrorKind;

/// How long a step of an ending is waited for. Soft-RoCE never reports a queue pair's last receive.
const GRACE: Duration = Duration::from_millis(500);

/// Long enough to fetch the completions that precede that report.
const LAST_FETCH: Duration = Duration::from_millis(5);

impl Verbs {
    pub(super) fn close_lane(&mut self, path: u32) {
        self.ring_lane(path);
        self.forget_latest(path);
        let Some(lane) = self.lanes.get_mut(path) else { return };
        let (sibling, has_peer_left) = (lane.sibling.take(), lane.has_peer_left);
        (lane.is_closed, lane.deadline) = (true, lane.deadline.filter(|_| lane.ending.is_some()));
        if (lane.is_established || lane.id.is_some()) && lane.step(Event::Drain, QpAttr::ZERO, 0).is_ok() {
            let is_awaited = lane.is_established && !has_peer_left;
            self.lingering.extend(is_awaited.then_some(path));
            self.owe(path, Debts::GOODBYE);
            if !is_awaited {
                self.set_deadline(path, GRACE);
            }
        } else {
            self.fail(path, ErrorKind::Disconnected);
            self.set_deadline(path, GRACE);
        }
        self.strangers.retain(|&stranger| stranger != path);
        sibling
            .and_then(|sibling| self.lanes.get_mut(sibling))
            .into_iter()
            .for_each(|sibling| sibling.sibling = None);
        self.call_for_errands();
    }

    /// A window is open on both of a connection's lanes, so they stop together.
    pub(super) fn shut_lane(&mut self, path: u32) {
        let sibling = self.lanes.get(path).and_then(|lane| lane.sibling);
        [path].into_iter().chain(sibling).for_each(|path| self.fail(path, ErrorKind::PeerLost));
    }

    /// Keeps a lane's packets off the quick way to the engine.
    fn forget_latest(&mut self, path: u32) {
        self.rails.iter_mut().filter(|rail| rail.latest.1 == path).for_each(|rail| rail.latest.0 = u32::MAX);
    }

    /// The queue pair stays as it is for now, in case the peer has missed the acknowledgement.
    pub(super) fn take_goodbye(&mut self, path: u32, sink: &mut impl Sink) -> Flow {
        self.ring_lane(path);
        let Some(lane) = self.lanes.get_mut(path) else { return Flow::Continue };
        (lane.has_peer_left, lane.cause, lane.quick) = (true, ErrorKind::Disconnected, 0);
        if lane.is_closed || lane.ending.is_some() || lane.held.iter().any(|held| held.job.is_some()) {
            self.fail(path, ErrorKind::Disconnected);
            return Flow::Continue;
        }
        self.report_down(path, sink)
    }

    /// Stops a lane. What has arrived on it is still delivered.
    #[cold]
    pub(super) fn fail(&mut self, path: u32, cause: ErrorKind) {
        let Some((lane, rail)) = self.lane_and_rail(path).filter(|(lane, _)| lane.ending.is_none()) else {
            return;
        };
        let was_connected = lane.state != State::Init;
        lane.ending = Some(Ending { failure: ErrorKind::PeerLost, is_drained: false });
        (lane.cause, lane.debts) = (if lane.has_peer_left { lane.cause } else { cause }, Debts::empty());
        _ = lane.step(Event::Fail, QpAttr::ZERO, 0);
        if let Some(buffer) = std::mem::take(&mut lane.packet).buffer {
            lane.give_back(rail, buffer);
            rail.room += 1;
        }
        self.lingering.retain(|&lingering| lingering != path);
        self.set_deadline(path, GRACE);
        if was_connected { self.defer(path, Debts::MARKER) } else { self.note_drained(path) }
    }

    pub(super) fn note_drained(&mut self, path: u32) {
        let Some((lane, rail)) = self.lane_and_rail(path) else { return };
        if let Some(ending) = lane.ending.as_mut().filter(|ending| !ending.is_drained) {
            (ending.is_drained, lane.debts) = (true, Debts::empty());
            rail.room += lane.posted.wrapping_sub(std::mem::replace(&mut lane.completed, lane.posted));
            self.drained.push(path);
            self.call_for_errands();
        }
    }

    /// Tells the engine of a lane that has drained. One on trial it learns of by asking.
    pub(super) fn report_drained(&mut self, path: u32, sink: &mut impl Sink) -> Flow {
        self.release(path, sink);
        if self.lanes.get(path).is_none_or(|lane| lane.is_on_trial) {
            Flow::Continue
        } else {
            self.report_down(path, sink)
        }
    }

    fn report_down(&mut self, path: u32, sink: &mut impl Sink) -> Flow {
        self.forget_latest(path);
        let Some(lane) = self.lanes.get_mut(path).filter(|lane| !lane.is_closed && !lane.is_reported) else {
            return Flow::Continue;
        };
        lane.is_reported = true;
        if lane.owner == Owner::NOBODY {
            self.close_lane(path);
            return Flow::Continue;
        }
        _ = sink.down(lane.owner, Path(path), lane.cause);
        Flow::Pause
    }

    pub(super) fn note_last_receive(&mut self, path: u32) {
        // The event can overtake the completion that says why the queue pair has failed.
        if self.lane_and_rail(path).is_some_and(|(_, rail)| !rail.has_completions()) {
            self.fail(path, ErrorKind::PeerLost);
        }
        if self.lanes.get(path).is_some_and(|lane| {
            lane.is_closed && lane.ending.as_ref().is_some_and(|ending| ending.is_drained)
        }) {
            self.set_deadline(path, LAST_FETCH);
        }
    }

    pub(super) fn set_deadline(&mut self, path: u32, after: Duration) {
        let deadline = process::now() + after;
        if let Some(lane) = self.lanes.get_mut(path) {
            (lane.deadline, lane.overdue_since) = (Some(deadline), None);
            self.review_by(deadline);
        }
    }

    /// A lane's deadline has passed, and its rail has no completion left that could still meet it.
    pub(super) fn time_out(&mut self, path: u32) {
        self.post_chain(path);
        let Some(lane) = self.lanes.get_mut(path) else { return };
        lane.deadline = None;
        match &lane.ending {
            None if lane.is_on_trial => self.give_up_trial(path, "no answer"),
            None => self.fail(path, ErrorKind::TimedOut),
            Some(Ending { is_drained: false, .. }) => {
                lane.qp = None;
                self.note_drained(path);
                self.set_deadline(path, LAST_FETCH);
            }
            Some(_) if !lane.is_closed => {}
            Some(_) if self.drained.contains(&path) => self.set_deadline(path, LAST_FETCH),
            Some(_) => {
                self.rails[lane.rail].lanes.retain(|_, &mut known| known != path);
                self.debtors.retain(|&debtor| debtor != path);
                self.lanes.remove(path);
            }
        }
    }
}
