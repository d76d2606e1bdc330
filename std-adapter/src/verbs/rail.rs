//! What all connections through one port share: its queues, and one registered block of buffers.

use std::collections::BTreeMap;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use doorbell_sys::Mapping;
use doorbell_sys::verbs::abi::{self, AhAttr, Gid, GlobalRoute, RecvWr, SendWr, Sge, Wc};
use doorbell_sys::verbs::{Capacities, Cq, GidEntry, Mr, Pd, Qp, QpKind, Srq};

use super::ports::Port;
use super::tuning::Tuning;

/// The size of a buffer: room for 8 KiB of payload and its headers, in whole cache lines.
pub(super) const PACKET: usize = (8 << 10) + 64;

/// Work requests on one queue pair that are not known to have completed.
pub(super) const SEND_DEPTH: u32 = 128;

/// The same for all of a port's together. Each could yield a completion, for which there must be room.
const ALL_SENDS: u32 = 8192;

/// Work requests behind one doorbell, and completions fetched at once.
pub(super) const CHAIN: usize = 8;
const BATCH: usize = 16;

/// Marks the id of a receive. The rest is its buffer.
pub(super) const RECEIVE: u64 = 1 << 63;

/// Work requests of one queue pair that wait for their doorbell.
#[derive(Debug)]
pub(super) struct Chain {
    pub(super) requests: [SendWr; CHAIN],
    pub(super) pieces: [Sge; CHAIN],
    /// For each that is inline from a buffer: that buffer, which is free once it is posted.
    pub(super) copied_from: [Option<u16>; CHAIN],
    pub(super) len: usize,
    pub(super) lane: u32,
    /// Something waits for one of them to complete.
    pub(super) is_awaited: bool,
}

#[derive(Debug)]
pub(super) struct Rail {
    /// Completions that have been fetched: all, those dealt with, and how far into the next one's packet.
    pub(super) completions: [Wc; BATCH],
    pub(super) fetched: usize,
    pub(super) handled: usize,
    pub(super) offset: usize,
    /// Counts the fetches that found any. After `entries` more, all that are queued now have been dealt with.
    pub(super) fetches: u32,
    pub(super) entries: u32,
    /// The queue pair that received last, and its lane.
    pub(super) latest: (u32, u32),
    /// Lanes by the number of their queue pair.
    pub(super) lanes: BTreeMap<u32, u32>,
    /// Receive buffers that are to be posted again.
    spent: [Sge; BATCH],
    receives: [RecvWr; BATCH],
    spent_count: usize,
    /// Send buffers that are free. For each that a read lands in, where its bytes belong.
    pub(super) free: Vec<u16>,
    pub(super) destinations: Vec<(usize, usize)>,
    pub(super) chain: Chain,
    /// The request for a frame that goes by itself.
    pub(super) lone: SendWr,
    /// Work requests that may still be posted, and the number below which each is signalled.
    pub(super) room: u32,
    pub(super) low_room: u32,
    /// The packets that each peer may have on their way or unread: a quarter of the buffers.
    pub(super) window: u16,
    inline: u32,
    pub(super) is_failed: bool,
    pub(super) port: Port,
    pub(super) cq: Arc<Cq>,
    srq: Arc<Srq>,
    pub(super) pd: Arc<Pd>,
    pub(super) lkey: u32,
    /// A word that peers read after their writes, which pushes those through to memory.
    pub(super) beacon: Mr,
    _registration: Mr,
    /// The beacon's buffer, the receive buffers, and the send buffers. It must outlive all of the above.
    memory: Mapping,
}

impl Rail {
    pub(super) fn open(port: Port, tuning: &Tuning) -> io::Result<Self> {
        let limit = |limit: i32| limit.max(0) as u32;
        let receives = tuning.receives.min(limit(port.limits.max_srq_wr));
        let room = ALL_SENDS.min(limit(port.limits.max_cqe).saturating_sub(receives));
        if receives < 4 * BATCH as u32 || room < SEND_DEPTH {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "it has no shared receive queues, or too short ones",
            ));
        }
        let buffers = 1 + receives + receives / 2;
        let (memory, pd) = (Mapping::private(buffers as usize * PACKET)?, Pd::new(&port.context)?);
        let start = memory.start().as_ptr();
        // SAFETY: the mapping outlives both, and its bytes are only reached through raw pointers.
        let (registration, beacon) = unsafe {
            (
                Mr::new(&pd, start, memory.size(), abi::IBV_ACCESS_LOCAL_WRITE)?,
                Mr::new(&pd, start, 1, abi::IBV_ACCESS_REMOTE_READ)?,
            )
        };
        let lkey = registration.lkey();
        let mut rail = Self {
            completions: [Wc::ZERO; BATCH],
            fetched: 0,
            handled: 0,
            offset: 0,
            fetches: 0,
            entries: receives + room,
            latest: (u32::MAX, 0),
            lanes: BTreeMap::new(),
            spent: [Sge { addr: 0, length: PACKET as u32, lkey }; BATCH],
            receives: [RecvWr { num_sge: 1, ..RecvWr::ZERO }; BATCH],
            spent_count: 0,
            free: (1 + receives as u16..buffers as u16).rev().collect(),
            destinations: vec![(0, 0); buffers as usize],
            chain: Chain {
                requests: [SendWr::ZERO; CHAIN],
                pieces: [Sge::ZERO; CHAIN],
                copied_from: [None; CHAIN],
                len: 0,
                lane: 0,
                is_awaited: false,
            },
            lone: SendWr { num_sge: 1, opcode: abi::IBV_WR_SEND_WITH_IMM, ..SendWr::ZERO },
            room,
            low_room: room / 2,
            window: (receives / 4).min(SEND_DEPTH * 3 / 4) as u16,
            inline: tuning.inline,
            is_failed: false,
            cq: Cq::new(&port.context, receives + room)?,
            srq: Srq::new(&pd, receives)?,
            port,
            pd,
            lkey,
            beacon,
            _registration: registration,
            memory,
        };
        (1..=receives as u16).for_each(|buffer| rail.recycle(buffer));
        if rail.is_failed { Err(io::Error::other("it takes no receives")) } else { Ok(rail) }
    }

    /// Whether new connections may use it.
    pub(super) fn is_usable(&self) -> bool {
        !self.is_failed && self.port.attributes.state == abi::IBV_PORT_ACTIVE
    }

    #[inline(always)]
    pub(super) fn buffer(&self, number: u16) -> *mut u8 {
        self.memory.start().as_ptr().wrapping_add(usize::from(number) * PACKET)
    }

    /// Gives a receive buffer back to the device, in batches.
    #[inline(always)]
    pub(super) fn recycle(&mut self, buffer: u16) {
        let at = self.spent_count % BATCH;
        (self.spent[at].addr, self.receives[at].wr_id) =
            (self.buffer(buffer).addr() as u64, RECEIVE | u64::from(buffer));
        self.spent_count += 1;
        if at == BATCH - 1 {
            self.post_receives();
        }
    }

    #[inline(never)]
    fn post_receives(&mut self) {
        let (receives, pieces) = (self.receives.as_mut_ptr(), self.spent.as_mut_ptr());
        // SAFETY: the indices are within both arrays, and each buffer is registered and now the device's.
        self.is_failed |= unsafe {
            // The links are the same each time, unless the rail has moved.
            if (*receives).sg_list != pieces {
                for at in 0..BATCH {
                    (*receives.add(at)).sg_list = pieces.add(at);
                    (*receives.add(at)).next = if at + 1 < BATCH { receives.add(at + 1) } else { null_mut() };
                }
            }
            self.srq.post(receives).is_err()
        };
    }

    /// Whether there are completions to deal with. It fetches more if need be.
    #[inline(always)]
    pub(super) fn has_completions(&mut self) -> bool {
        if self.handled == self.fetched {
            match self.cq.poll(&mut self.completions) {
                Ok(0) => return false,
                Ok(fetched) => {
                    (self.handled, self.fetched, self.fetches) = (0, fetched, self.fetches.wrapping_add(1))
                }
                Err(_) => {
                    self.is_failed = true;
                    return false;
                }
            }
        }
        true
    }

    /// A reliable queue pair. No query tells how much a device can send inline, so it is asked for less and
    /// less.
    pub(super) fn new_queue_pair(&mut self) -> io::Result<Qp> {
        loop {
            let capacities = Capacities { sends: SEND_DEPTH, receives: 0, inline: self.inline };
            match Qp::new(&self.pd, &self.cq, Some(&self.srq), QpKind::Rc, capacities) {
                Err(cause) if self.inline != 0 && cause.kind() == io::ErrorKind::InvalidInput => {
                    self.inline /= 2
                }
                made => return made,
            }
        }
    }

    /// The way from one of our GIDs to a peer's port.
    pub(super) fn route(&self, from: &GidEntry, lid: u16, gid: [u8; 16], tuning: &Tuning) -> AhAttr {
        let is_local = self.port.is_infiniband()
            && from.gid[..8] == gid[..8]
            && self.port.attributes.flags & abi::IBV_QPF_GRH_REQUIRED == 0;
        AhAttr {
            grh: GlobalRoute {
                dgid: Gid { raw: gid },
                flow_label: 0,
                sgid_index: from.index,
                hop_limit: 255,
                traffic_class: tuning.traffic_class,
            },
            dlid: lid,
            sl: tuning.service_level,
            is_global: (!is_local).into(),
            port_num: self.port.number,
            ..AhAttr::ZERO
        }
    }
}
