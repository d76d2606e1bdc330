//! What a poll finds: packets, and work requests that are over.

use doorbell_core::link::{Flow, Frame, Path, Sink};
use doorbell_core::queue_pair::State;
use doorbell_sys::verbs::abi::{self, Wc};
use doorbell_sys::verbs::status_text;
use zerocopy::FromBytes;

use super::Verbs;
use super::lane::Lane;
use super::posting::{Debts, Held, Kind, LAST, LENGTH, Welcome};
use super::rail::{PACKET, RECEIVE};
use crate::ErrorKind;

#[inline(always)]
fn next_frame<'a>(rest: &mut &'a [u8]) -> Option<Frame<'a>> {
    let (len, after) = rest.split_first_chunk::<LENGTH>()?;
    let frame;
    (frame, *rest) = after.split_at_checked(u16::from_le_bytes(*len).into())?;
    Some(frame.into())
}

/// Whether request number `request` is among the first `count`.
fn is_within(request: u32, count: u32) -> bool {
    count.wrapping_sub(request).cast_signed() > 0
}

impl Lane {
    fn is_over(&self, held: &Held) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.is_drained)
            || self.state != State::Error
                && is_within(held.request, if held.is_write { self.settled } else { self.completed })
    }
}

impl Verbs {
    /// Deals with one batch of a rail's completions. Returns what the sink said, if it was told anything.
    #[inline(always)]
    pub(super) fn poll_rail(&mut self, index: usize, sink: &mut impl Sink) -> Option<Flow> {
        let mut rail = self.rails.get_mut(index)?;
        if !rail.has_completions() {
            return None;
        }
        let mut outcome = None;
        while let Some(completion) = rail.completions[..rail.fetched].get(rail.handled) {
            let (buffer, immediate) = (completion.wr_id as u16, u32::from_le(completion.imm_data));
            let is_usual = completion.wr_id & RECEIVE != 0
                && completion.status == abi::IBV_WC_SUCCESS
                && immediate >> 16 == Kind::Frames as u32
                && completion.qp_num == rail.latest.0;
            let path = rail.latest.1;
            let flow = match self.lanes.get_mut(path) {
                Some(lane) if is_usual => {
                    let len = (completion.byte_len as usize).min(PACKET);
                    // SAFETY: the device has finished with the buffer, and gets it back only below.
                    let mut rest = unsafe { std::slice::from_raw_parts(rail.buffer(buffer), len) }
                        .get(rail.offset..)
                        .unwrap_or_default();
                    let flow =
                        sink.frames(lane.owner, Path(path), std::iter::from_fn(|| next_frame(&mut rest)));
                    if flow == Flow::Pause && !rest.is_empty() {
                        rail.offset = len - rest.len();
                        return Some(flow);
                    }
                    (rail.handled, rail.offset) = (rail.handled + 1, 0);
                    (lane.limit, lane.received) = (immediate as u16, lane.received.wrapping_add(1));
                    rail.recycle(buffer);
                    if !rest.is_empty() {
                        self.fail(path, ErrorKind::Protocol);
                    } else if lane.granted.wrapping_sub(lane.received).cast_signed()
                        < (rail.window / 2).cast_signed()
                    {
                        self.owe(path, Debts::CREDIT);
                    }
                    Some(flow)
                }
                _ => self.take_unusual(index, sink),
            };
            outcome = flow.or(outcome);
            if outcome == Some(Flow::Pause) {
                break;
            }
            rail = self.rails.get_mut(index)?;
        }
        outcome
    }

    /// Any completion but a packet of frames from the lane that brought the last.
    #[inline(never)]
    fn take_unusual(&mut self, index: usize, sink: &mut impl Sink) -> Option<Flow> {
        let rail = &mut self.rails[index];
        let completion = rail.completions[rail.handled];
        if completion.wr_id & RECEIVE == 0 {
            rail.handled += 1;
            return self.take_sent(&completion, sink).then_some(Flow::Continue);
        }
        let (path, rail) = (self.lane_of(index, completion.qp_num), &mut self.rails[index]);
        let lane = self.lanes.get_mut(path).filter(|_| completion.status == abi::IBV_WC_SUCCESS);
        let (buffer, immediate) = (completion.wr_id as u16, u32::from_le(completion.imm_data));
        let (kind, len) = (immediate >> 16, (completion.byte_len as usize).min(PACKET));
        if kind == Kind::Frames as u32
            && lane.as_ref().is_some_and(|lane| !lane.is_closed && !lane.is_reported)
        {
            rail.latest = (completion.qp_num, path);
            return None;
        }
        // SAFETY: the device has finished with the buffer, and gets it back only below.
        let welcome =
            Welcome::read_from_bytes(unsafe { std::slice::from_raw_parts(rail.buffer(buffer), len) }).ok();
        (rail.handled, rail.offset) = (rail.handled + 1, 0);
        rail.recycle(buffer);
        let Some(lane) = lane else {
            self.fail(path, ErrorKind::PeerLost);
            return None;
        };
        lane.limit = immediate as u16;
        match welcome {
            Some(Welcome { beacon, rkey }) if kind == Kind::Welcome as u32 => {
                lane.beacon = Some((beacon.get(), rkey.get()));
                self.call_for_errands();
            }
            _ if kind == Kind::Goodbye as u32 => return Some(self.take_goodbye(path, sink)),
            _ if kind == Kind::Credit as u32 || kind == Kind::Frames as u32 => {}
            _ => self.fail(path, ErrorKind::Protocol),
        }
        None
    }

    /// Returns whether a transfer has ended.
    fn take_sent(&mut self, completion: &Wc, sink: &mut impl Sink) -> bool {
        let transfers = self.transfers.under_way();
        let (path, count) = (((completion.wr_id & !LAST) >> 32) as u32, completion.wr_id as u32);
        let Some((lane, rail)) =
            self.lane_and_rail(path).filter(|(lane, _)| lane.number == completion.qp_num)
        else {
            return false;
        };
        if lane.ending.as_ref().is_some_and(|ending| ending.is_drained) {
            return false;
        }
        rail.room += count.wrapping_sub(std::mem::replace(&mut lane.completed, count));
        let is_last = completion.wr_id & LAST != 0;
        if lane.state == State::Error {
            if is_last && count == lane.posted && !lane.debts.contains(Debts::MARKER) {
                self.note_drained(path);
            }
        } else if completion.status != abi::IBV_WC_SUCCESS {
            self.take_error(path, completion.status);
        } else {
            lane.settled = lane.settling.take_if(|read| is_within(*read, count)).unwrap_or(lane.settled);
            if lane.settling.is_none() && !lane.debts.contains(Debts::SETTLE) {
                // No write is unsettled. A count that was left behind would in time seem to be ahead.
                lane.settled = count;
            }
            if std::mem::take(&mut lane.is_on_trial) {
                lane.deadline = None;
            }
            self.release(path, sink);
            if is_last {
                self.fail(path, ErrorKind::Disconnected);
            }
        }
        if !(self.debtors.is_empty() && self.transfers.are_fed()) {
            self.call_for_errands();
        }
        self.transfers.under_way() != transfers
    }

    /// Frees what a lane's finished requests held, and reports the transfers that end with them.
    pub(super) fn release(&mut self, path: u32, sink: &mut impl Sink) {
        while let Some((lane, rail)) = self.lane_and_rail(path)
            && let Some(held) = lane.held.front().copied().filter(|held| lane.is_over(held))
        {
            lane.held.pop_front();
            let failure = lane.ending.as_ref().map(|ending| ending.failure);
            if let Some(buffer) = held.buffer {
                if held.job.is_some() && !held.is_write && failure.is_none() {
                    let (to, len) = rail.destinations[usize::from(buffer)];
                    // SAFETY: a read has filled the buffer, for this part of a transfer that is not reported.
                    unsafe {
                        rail.buffer(buffer)
                            .copy_to_nonoverlapping(std::ptr::with_exposed_provenance_mut(to), len)
                    };
                }
                lane.give_back(rail, buffer);
            }
            if let Some(job) = held.job {
                self.transfers.end_chunk(job, failure, sink);
            }
        }
    }

    #[cold]
    fn take_error(&mut self, path: u32, status: u32) {
        let Some((lane, rail)) = self.lane_and_rail(path) else { return };
        let (port, why) = (rail.port.name.clone(), status_text(status));
        let is_the_peers = [
            abi::IBV_WC_WR_FLUSH_ERR,
            abi::IBV_WC_RETRY_EXC_ERR,
            abi::IBV_WC_REM_ACCESS_ERR,
            abi::IBV_WC_REM_INV_REQ_ERR,
        ];
        if lane.is_on_trial {
            self.give_up_trial(path, why);
        } else if !is_the_peers.contains(&status) {
            self.trouble.print(format_args!("a connection through {port} has failed: {why}"));
        }
        self.fail(path, ErrorKind::PeerLost);
        if let Some(ending) = self.lanes.get_mut(path).and_then(|lane| lane.ending.as_mut())
            && status == abi::IBV_WC_REM_ACCESS_ERR
        {
            ending.failure = ErrorKind::AccessDenied;
        }
    }
}
