//! One reliable queue pair, and the states that it goes through.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use doorbell_core::link::Owner;
use doorbell_core::queue_pair::{Event, State};
use doorbell_sys::verbs::abi::{self, AhAttr, QpAttr};
use doorbell_sys::verbs::{Qp, cm};

use super::pairing::Record;
use super::posting::{Debts, Held, Packet};
use super::rail::{Rail, SEND_DEPTH};
use super::tuning::Tuning;
use crate::ErrorKind;
use crate::pace::Pace;

/// The packets that a side may send before it has heard from the other.
pub(super) const FIRST_WINDOW: u16 = 4;

/// What the two ends of a queue pair have agreed on.
pub(super) struct Terms {
    pub(super) route: AhAttr,
    pub(super) mtu: u32,
    pub(super) their_number: u32,
    pub(super) their_psn: u32,
    pub(super) our_psn: u32,
    /// How many reads each side may have under way.
    pub(super) reads: u8,
}

/// A queue pair in the error state, on its way out.
#[derive(Debug)]
pub(super) struct Ending {
    /// What its transfers fail with.
    pub(super) failure: ErrorKind,
    /// All that was posted has come back, or the queue pair has been destroyed.
    pub(super) is_drained: bool,
}

#[derive(Debug)]
pub(super) struct Lane {
    /// The longest packet that can go inline right now: zero while frames wait, and unless it is ready.
    pub(super) quick: u32,
    /// Packets of frames: those sent and the peer's limit on them, those received and our limit as last told.
    pub(super) sent: u16,
    pub(super) limit: u16,
    pub(super) received: u16,
    pub(super) granted: u16,
    /// Work requests: all, those known to have completed, and those up to the last that is signalled.
    pub(super) posted: u32,
    pub(super) completed: u32,
    pub(super) signalled: u32,
    pub(super) pace: Pace,
    pub(super) owner: Owner,
    /// It is destroyed early only if the device does not flush it.
    pub(super) qp: Option<Qp>,
    pub(super) number: u32,
    pub(super) rail: usize,
    pub(super) inline: u32,
    pub(super) packet: Packet,
    /// What is free again as work requests complete, oldest first, and the buffers among that.
    pub(super) held: VecDeque<Held>,
    pub(super) buffers: usize,
    pub(super) debts: Debts,
    pub(super) is_debtor: bool,
    /// The requests before `settled` are visible to the peer's CPU. A read that will settle more is under way.
    pub(super) settled: u32,
    pub(super) settling: Option<u32>,
    /// The peer's beacon, once it has let us reach its memory.
    pub(super) beacon: Option<(u64, u32)>,
    pub(super) state: State,
    /// Our end, as an offer describes it. Its `order` is 0 or 1, the same at both ends.
    pub(super) record: Record,
    /// The connection's other lane.
    pub(super) sibling: Option<u32>,
    /// For a lane that the connection manager makes: its id there, and the endpoint that it is to reach.
    pub(super) id: Option<cm::Id>,
    pub(super) listener: u64,
    /// The active side waits for its first packet to be acknowledged.
    pub(super) is_on_trial: bool,
    /// Another path could carry the data, so that is not waited for to the device's last retry.
    pub(super) has_fallback: bool,
    pub(super) is_established: bool,
    pub(super) has_peer_left: bool,
    /// Why it is down, and whether the engine has been told.
    pub(super) cause: ErrorKind,
    pub(super) is_reported: bool,
    pub(super) is_closed: bool,
    pub(super) ending: Option<Ending>,
    /// When to stop waiting for whatever its state waits for.
    pub(super) deadline: Option<Duration>,
    /// Its rail's count of fetches when that was found to have passed.
    pub(super) overdue_since: Option<u32>,
    /// `received` at the last check that the peer lives.
    pub(super) heard: u16,
}

impl Lane {
    pub(super) fn open(rail: &mut Rail, index: usize, owner: Owner, tuning: &Tuning) -> io::Result<Self> {
        let qp = rail.new_queue_pair()?;
        let mut lane = Self {
            quick: 0,
            sent: 0,
            limit: FIRST_WINDOW,
            received: 0,
            granted: FIRST_WINDOW,
            posted: 0,
            completed: 0,
            signalled: 0,
            pace: Pace::default(),
            owner,
            number: qp.number(),
            inline: qp.inline_size().min(tuning.inline),
            record: Record::new(&rail.port, qp.number(), tuning)?,
            qp: Some(qp),
            rail: index,
            packet: Packet::default(),
            held: VecDeque::with_capacity(SEND_DEPTH as usize),
            buffers: 0,
            debts: Debts::empty(),
            is_debtor: false,
            settled: 0,
            settling: None,
            beacon: None,
            state: State::Reset,
            sibling: None,
            id: None,
            listener: 0,
            is_on_trial: false,
            has_fallback: false,
            is_established: false,
            has_peer_left: false,
            cause: ErrorKind::PeerLost,
            is_reported: false,
            is_closed: false,
            ending: None,
            deadline: None,
            overdue_since: None,
            heard: 0,
        };
        lane.join_partition(rail.port.number, rail.port.pkey_index)?;
        Ok(lane)
    }

    /// Takes the step that the core's machine allows, on the device.
    pub(super) fn step(&mut self, event: Event, attributes: QpAttr, mask: u32) -> io::Result<()> {
        let next = self.state.on(event).map_err(|_| io::ErrorKind::InvalidInput)?;
        let qp_state = match next {
            State::Reset => abi::IBV_QPS_RESET,
            State::Init => abi::IBV_QPS_INIT,
            State::ReadyToReceive => abi::IBV_QPS_RTR,
            // A lane that drains only takes no more. The device must go on sending.
            State::ReadyToSend | State::SendDrain => abi::IBV_QPS_RTS,
            State::Error => abi::IBV_QPS_ERR,
        };
        let qp = self.qp.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let modified = qp.modify(&QpAttr { qp_state, ..attributes }, mask | abi::IBV_QP_STATE);
        self.state = if modified.is_ok() || next == State::Error { next } else { self.state };
        self.reopen();
        modified
    }

    /// No remote access is allowed yet.
    pub(super) fn join_partition(&mut self, port_num: u8, pkey_index: u16) -> io::Result<()> {
        let mask = abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_PORT | abi::IBV_QP_ACCESS_FLAGS;
        self.step(Event::Init, QpAttr { port_num, pkey_index, ..QpAttr::ZERO }, mask)
    }

    pub(super) fn connect(&mut self, terms: &Terms, tuning: &Tuning) -> io::Result<()> {
        let attributes = QpAttr {
            ah_attr: terms.route,
            path_mtu: terms.mtu,
            dest_qp_num: terms.their_number,
            rq_psn: terms.their_psn,
            sq_psn: terms.our_psn,
            max_dest_rd_atomic: terms.reads,
            max_rd_atomic: terms.reads,
            min_rnr_timer: tuning.rnr_timer,
            timeout: tuning.ack_timer,
            retry_cnt: tuning.ack_retries,
            rnr_retry: tuning.rnr_retries,
            ..QpAttr::ZERO
        };
        let path = abi::IBV_QP_AV | abi::IBV_QP_PATH_MTU | abi::IBV_QP_DEST_QPN;
        let responder = abi::IBV_QP_RQ_PSN | abi::IBV_QP_MAX_DEST_RD_ATOMIC | abi::IBV_QP_MIN_RNR_TIMER;
        let timers = abi::IBV_QP_TIMEOUT | abi::IBV_QP_RETRY_CNT | abi::IBV_QP_RNR_RETRY;
        self.step(Event::Receive, attributes, path | responder)?;
        self.step(Event::Send, attributes, timers | abi::IBV_QP_SQ_PSN | abi::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Lets the peer reach the memory whose keys it has.
    pub(super) fn trust(&mut self) -> io::Result<()> {
        let qp_access_flags = abi::IBV_ACCESS_REMOTE_READ | abi::IBV_ACCESS_REMOTE_WRITE;
        self.step(Event::Send, QpAttr { qp_access_flags, ..QpAttr::ZERO }, abi::IBV_QP_ACCESS_FLAGS)
    }

    #[inline(always)]
    pub(super) fn takes_work(&self) -> bool {
        self.state == State::ReadyToSend && !self.has_peer_left
    }

    /// Lets frames go at once again, if no earlier one waits.
    #[inline(always)]
    pub(super) fn reopen(&mut self) {
        self.quick = if self.takes_work() && self.packet.buffer.is_none() { self.inline } else { 0 };
    }
}
