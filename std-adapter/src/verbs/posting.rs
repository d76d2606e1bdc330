//! Posting work requests: packets of frames, the link's own packets, and which of them are signalled.
//!
//! A packet is a send with immediate data, which says what [`Kind`] it is and how many packets of frames the
//! peer may have sent. Each frame in it follows its length.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use doorbell_core::queue_pair::State;
use doorbell_sys::verbs::abi::{self, SendWr, Sge};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Verbs;
use super::lane::Lane;
use super::rail::{CHAIN, PACKET, Rail, SEND_DEPTH};
use crate::ErrorKind;

pub(super) const LENGTH: usize = size_of::<u16>();
pub(super) const MAX_FRAME: usize = PACKET - LENGTH;

/// At least one work request in so many is signalled, which frees the slots of those before it.
const SIGNAL_INTERVAL: u32 = 32;

/// Slots that frames and transfers leave to the link's own packets.
const RESERVE: u32 = 8;

/// Buffers for packets that go inline, and so give theirs back at once whatever their peer does.
const SPARE_BUFFERS: usize = 4;

/// Marks the id of a request that is the last on its queue pair. Otherwise an id is a lane and a count.
pub(super) const LAST: u64 = 1 << 62;

/// What a packet holds. Only frames need credit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Frames,
    /// Nothing.
    Credit,
    /// A [`Welcome`]: the sender now lets its memory be reached.
    Welcome,
    /// Nothing, and nothing follows.
    Goodbye,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Welcome {
    pub(super) beacon: U64,
    pub(super) rkey: U32,
}

bitflags::bitflags! {
    /// What the link has yet to post for itself, in this order.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Debts: u8 {
        const WELCOME = 1;
        const CREDIT = 1 << 1;
        /// A read of the peer's beacon, after writes.
        const SETTLE = 1 << 2;
        /// Something that the peer's device must acknowledge.
        const PROBE = 1 << 3;
        const GOODBYE = 1 << 4;
        /// On a queue pair that has failed: a request whose flush shows that all before it are back.
        const MARKER = 1 << 5;
    }
}

/// The packet that frames are added to. With no buffer it has no room.
#[derive(Debug, Default)]
pub(super) struct Packet {
    pub(super) buffer: Option<u16>,
    next: *mut u8,
    left: usize,
}

// SAFETY: it points into a buffer of its lane's rail, which moves between threads with the lane.
unsafe impl Send for Packet {}

impl Packet {
    #[inline(always)]
    fn append(&mut self, len: usize) -> Option<*mut u8> {
        self.left = self.left.checked_sub(LENGTH + len)?;
        let record = self.next;
        // SAFETY: the buffer is ours, and had room for the record.
        unsafe {
            self.next = record.add(LENGTH + len);
            record.cast::<u16>().write_unaligned((len as u16).to_le());
            Some(record.add(LENGTH))
        }
    }
}

/// What a work request keeps from being reused.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    pub(super) request: u32,
    pub(super) buffer: Option<u16>,
    pub(super) job: Option<u16>,
    /// It is over only once it is settled.
    pub(super) is_write: bool,
}

/// A work request in the making.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) opcode: u32,
    pub(super) flags: u32,
    pub(super) immediate: u32,
    pub(super) local: Sge,
    pub(super) remote: (u64, u32),
    /// The send buffer that `local` lies in.
    pub(super) buffer: Option<u16>,
    pub(super) job: Option<u16>,
    pub(super) is_last: bool,
}

impl Work {
    pub(super) const fn new(opcode: u32, flags: u32) -> Self {
        Self {
            opcode,
            flags,
            immediate: 0,
            local: Sge::ZERO,
            remote: (0, 0),
            buffer: None,
            job: None,
            is_last: false,
        }
    }
}

impl Lane {
    #[inline(always)]
    fn has_slot(&self, rail: &Rail, reserve: u32) -> bool {
        self.posted.wrapping_sub(self.completed) < SEND_DEPTH - reserve && rail.room > reserve
    }

    /// Whether a transfer has room. An open packet has set a slot aside already.
    #[inline(always)]
    pub(super) fn has_room(&self, rail: &Rail) -> bool {
        self.has_slot(rail, RESERVE)
    }

    #[inline(always)]
    fn has_credit(&self) -> bool {
        self.limit.wrapping_sub(self.sent).cast_signed() > 0
    }

    /// A buffer for at least `len` bytes, and how many it may take. A lane whose peer is out of receives
    /// holds on to its buffers, so it gets at most a third of those that others leave.
    pub(super) fn take_buffer(&mut self, rail: &mut Rail, len: usize) -> Option<(u16, usize)> {
        let has_share = 2 * self.buffers + SPARE_BUFFERS < rail.free.len();
        let capacity = if has_share { PACKET } else { self.inline as usize };
        let buffer = rail.free.pop_if(|_| len <= capacity)?;
        self.buffers += 1;
        Some((buffer, capacity))
    }

    pub(super) fn give_back(&mut self, rail: &mut Rail, buffer: u16) {
        self.buffers -= 1;
        rail.free.push(buffer);
    }

    #[inline(always)]
    fn immediate(&mut self, kind: Kind, window: u16) -> u32 {
        self.granted = self.received.wrapping_add(window);
        ((kind as u32) << 16 | u32::from(self.granted)).to_le()
    }

    /// Counts a request whose room has been taken. Returns its id, and the flag if it must be signalled.
    #[inline(always)]
    fn count(&mut self, path: u32, rail: &Rail) -> (u64, u32) {
        self.posted = self.posted.wrapping_add(1);
        let id = u64::from(path) << 32 | u64::from(self.posted);
        if self.posted.wrapping_sub(self.signalled) < SIGNAL_INTERVAL && rail.room > rail.low_room {
            return (id, 0);
        }
        self.signalled = self.posted;
        (id, abi::IBV_SEND_SIGNALED)
    }

    /// Adds a request to the rail's chain, which must be this lane's and have room.
    #[inline(always)]
    fn chain(&mut self, path: u32, rail: &mut Rail, work: &Work) {
        let (at, request) = (rail.chain.len % CHAIN, self.posted);
        let (id, signal) = self.count(path, rail);
        let is_inline = work.flags & abi::IBV_SEND_INLINE != 0;
        let (chain, is_write) = (&mut rail.chain, work.opcode == abi::IBV_WR_RDMA_WRITE);
        let next = &mut chain.requests[at];
        (next.wr_id, next.opcode, next.send_flags) =
            (if work.is_last { id | LAST } else { id }, work.opcode, work.flags | signal);
        (next.imm_data, next.num_sge) = (work.immediate, (work.local.length != 0).into());
        (next.remote_addr, next.rkey) = work.remote;
        (chain.pieces[at], chain.copied_from[at]) = (work.local, work.buffer.filter(|_| is_inline));
        (chain.len, chain.lane) = (at + 1, path);
        let buffer = work.buffer.filter(|_| !is_inline);
        if buffer.is_some() || work.job.is_some() {
            self.held.push_back(Held { request, buffer, job: work.job, is_write });
            // The read that settles a write is signalled.
            chain.is_awaited |= !is_write;
        }
    }

    fn packet(&mut self, kind: Kind, rail: &Rail, buffer: Option<u16>, len: usize) -> Work {
        let flags = if len <= self.inline as usize { abi::IBV_SEND_INLINE } else { 0 };
        let addr = buffer.map_or(0, |buffer| rail.buffer(buffer).addr() as u64);
        Work {
            immediate: self.immediate(kind, rail.window),
            local: Sge { addr, length: len as u32, lkey: rail.lkey },
            buffer,
            ..Work::new(abi::IBV_WR_SEND_WITH_IMM, flags)
        }
    }

    /// The request that pays a debt, if it can be made now.
    fn payment(&mut self, debt: Debts, rail: &mut Rail) -> Option<Work> {
        let nothing = Work::new(abi::IBV_WR_RDMA_WRITE, abi::IBV_SEND_SIGNALED);
        let signalled = |work: Work| Work { flags: work.flags | abi::IBV_SEND_SIGNALED, ..work };
        Some(match debt {
            Debts::WELCOME => {
                let (buffer, _) = self.take_buffer(rail, size_of::<Welcome>())?;
                let welcome = Welcome {
                    beacon: (rail.buffer(0).addr() as u64).into(),
                    rkey: rail.beacon.rkey().into(),
                };
                // SAFETY: the buffer is ours, and longer.
                unsafe { rail.buffer(buffer).cast::<Welcome>().write(welcome) };
                self.packet(Kind::Welcome, rail, Some(buffer), size_of::<Welcome>())
            }
            Debts::CREDIT => self.packet(Kind::Credit, rail, None, 0),
            Debts::SETTLE => {
                let remote = self.beacon.filter(|_| self.settling.is_none())?;
                self.settling = Some(self.posted);
                let local = Sge { addr: rail.buffer(0).addr() as u64 + 64, length: 1, lkey: rail.lkey };
                Work { local, remote, ..Work::new(abi::IBV_WR_RDMA_READ, abi::IBV_SEND_SIGNALED) }
            }
            // An empty write needs no receive, but it needs the right to write.
            Debts::PROBE if self.beacon.is_some() => nothing,
            Debts::PROBE => signalled(self.packet(Kind::Credit, rail, None, 0)),
            Debts::GOODBYE => Work { is_last: true, ..signalled(self.packet(Kind::Goodbye, rail, None, 0)) },
            _ => Work { is_last: true, ..nothing },
        })
    }
}

impl Verbs {
    #[inline(always)]
    pub(super) fn lane_and_rail(&mut self, path: u32) -> Option<(&mut Lane, &mut Rail)> {
        let lane = self.lanes.get_mut(path)?;
        let rail = self.rails.get_mut(lane.rail)?;
        Some((lane, rail))
    }

    /// Posts one frame inline, unless the lane is busy.
    #[inline(always)]
    pub(super) fn send_now(&mut self, path: u32, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        let polls = self.polls;
        let Some((lane, rail)) = self.lane_and_rail(path) else { return false };
        if LENGTH + len > lane.quick as usize
            || lane.pace.is_busy(polls)
            || !lane.has_credit()
            || !lane.has_room(rail)
        {
            return false;
        }
        let mut packet = MaybeUninit::<[u16; 512]>::uninit();
        let start = packet.as_mut_ptr().cast::<u16>();
        // SAFETY: no setting lets `quick` exceed the packet.
        unsafe { start.write((len as u16).to_le()) };
        fill(start.wrapping_add(1).cast());
        (lane.sent, rail.room) = (lane.sent.wrapping_add(1), rail.room - 1);
        let (wr_id, signal) = lane.count(path, rail);
        let mut piece =
            Sge { addr: start.expose_provenance() as u64, length: (LENGTH + len) as u32, lkey: 0 };
        let request = &mut rail.lone;
        (request.wr_id, request.send_flags) = (wr_id, abi::IBV_SEND_INLINE | signal);
        (request.sg_list, request.imm_data) = (&raw mut piece, lane.immediate(Kind::Frames, rail.window));
        // SAFETY: the device copies the packet before the call returns.
        let post = || lane.qp.as_ref().is_some_and(|qp| unsafe { qp.post_send(request) }.is_ok());
        lane.pace.time(polls, post) || self.refuse(path)
    }

    /// Where a frame goes in the lane's open packet, or else in a new one.
    #[inline(always)]
    pub(super) fn append(&mut self, path: u32, len: usize) -> Option<*mut u8> {
        self.lanes
            .get_mut(path)?
            .packet
            .append(len)
            .or_else(|| self.start_packet(path, LENGTH + len)?.append(len))
    }

    #[inline(always)]
    pub(super) fn append_if_busy(&mut self, path: u32, len: usize) -> Option<*mut u8> {
        self.lanes.get_mut(path).filter(|lane| lane.pace.is_busy(self.polls))?.packet.append(len)
    }

    #[inline(never)]
    fn start_packet(&mut self, path: u32, len: usize) -> Option<&mut Packet> {
        self.finish_packet(path);
        let (lane, rail) = self.lane_and_rail(path)?;
        if !lane.takes_work() || !lane.has_credit() || !lane.has_room(rail) {
            return None;
        }
        let (buffer, capacity) = lane.take_buffer(rail, len)?;
        lane.packet = Packet { buffer: Some(buffer), next: rail.buffer(buffer), left: capacity };
        (lane.quick, lane.sent, rail.room) = (0, lane.sent.wrapping_add(1), rail.room - 1);
        Some(&mut lane.packet)
    }

    fn finish_packet(&mut self, path: u32) {
        let Some((lane, rail)) = self.lane_and_rail(path) else { return };
        let Packet { buffer: Some(buffer), next, .. } = std::mem::take(&mut lane.packet) else { return };
        let len = next.addr() - rail.buffer(buffer).addr();
        let work = lane.packet(Kind::Frames, rail, Some(buffer), len);
        rail.room += 1;
        self.stage(path, &work);
    }

    /// Adds a request to the chain, for which the lane must have room.
    pub(super) fn stage(&mut self, path: u32, work: &Work) {
        let Some((_, rail)) = self.lane_and_rail(path) else { return };
        if rail.chain.len != 0 && rail.chain.lane != path {
            let other = rail.chain.lane;
            self.post_chain(other);
        }
        let Some((lane, rail)) = self.lane_and_rail(path) else { return };
        (lane.quick, rail.room) = (0, rail.room - 1);
        lane.chain(path, rail, work);
        if rail.chain.len == CHAIN {
            self.post_chain(path);
        }
    }

    /// Rings the doorbell for all that a lane has waiting. Returns false if it has failed.
    pub(super) fn ring_lane(&mut self, path: u32) -> bool {
        self.finish_packet(path);
        self.post_chain(path);
        self.lanes.get(path).is_none_or(|lane| lane.state != State::Error)
    }

    pub(super) fn post_chain(&mut self, path: u32) {
        let polls = self.polls;
        let Some((lane, rail)) = self.lane_and_rail(path).filter(|(_, rail)| rail.chain.lane == path) else {
            return;
        };
        let chain = &mut rail.chain;
        let Some(last) = std::mem::take(&mut chain.len).checked_sub(1) else { return };
        if std::mem::take(&mut chain.is_awaited) {
            chain.requests[last].send_flags |= abi::IBV_SEND_SIGNALED;
            lane.signalled = lane.posted;
        }
        let (requests, pieces): (*mut SendWr, *mut Sge) =
            (chain.requests.as_mut_ptr(), chain.pieces.as_mut_ptr());
        for at in 0..=last {
            // SAFETY: the chain is no longer than its arrays.
            unsafe {
                (*requests.add(at)).sg_list = pieces.add(at);
                (*requests.add(at)).next = if at < last { requests.add(at + 1) } else { null_mut() };
            }
        }
        // SAFETY: what each request names is copied now, or is held until it has completed.
        let post = || lane.qp.as_ref().is_some_and(|qp| unsafe { qp.post_send(requests) }.is_ok());
        let is_posted = lane.pace.time(polls, post);
        for at in 0..=last {
            rail.chain.copied_from[at].into_iter().for_each(|buffer| lane.give_back(rail, buffer));
        }
        lane.reopen();
        if !is_posted {
            self.refuse(path);
        }
    }

    /// The device has refused a post. No later frame goes either, so the engine may take this one as unsent.
    #[cold]
    fn refuse(&mut self, path: u32) -> bool {
        self.fail(path, ErrorKind::PeerLost);
        false
    }

    /// Posts for the link itself, at the next poll.
    pub(super) fn defer(&mut self, path: u32, debt: Debts) {
        let Some(lane) = self.lanes.get_mut(path) else { return };
        if !std::mem::replace(&mut lane.is_debtor, true) {
            self.debtors.push(path);
        }
        lane.debts |= debt;
        self.call_for_errands();
    }

    /// Posts for the link itself, now if there is room.
    #[inline(never)]
    pub(super) fn owe(&mut self, path: u32, debt: Debts) {
        self.defer(path, debt);
        self.pay(path);
    }

    /// Pays what a lane has room for. Returns whether debts are left.
    pub(super) fn pay(&mut self, path: u32) -> bool {
        for debt in self.lanes.get(path).map_or(Debts::empty(), |lane| lane.debts) {
            let Some((lane, rail)) = self.lane_and_rail(path) else { return false };
            let is_due = if debt == Debts::MARKER { lane.qp.is_some() } else { lane.state.carries_data() };
            if !is_due {
                lane.debts.remove(debt);
            } else if lane.has_slot(rail, lane.packet.buffer.is_some().into())
                && let Some(work) = lane.payment(debt, rail)
            {
                lane.debts = if work.is_last { Debts::empty() } else { lane.debts - debt };
                self.stage(path, &work);
            }
        }
        self.post_chain(path);
        self.lanes.get(path).is_some_and(|lane| !lane.debts.is_empty())
    }
}
