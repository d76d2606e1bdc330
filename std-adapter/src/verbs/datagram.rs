//! Setting connections up over one unreliable datagram queue pair, which costs no descriptor for each peer.
//!
//! Silence cannot tell a busy peer from a dead one. So a conversation that has heard nothing for a while goes
//! down, and the engine dials again by a way that can.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use doorbell_core::link::{Flow, MIN_FRAME, Owner, Path, Sink};
use doorbell_core::{Address, Contact};
use doorbell_sys::verbs::abi::{self, GRH_SIZE, QpAttr, RecvWr, SendWr, Sge, Wc};
use doorbell_sys::verbs::{Ah, Capacities, Cq, Mr, Qp, QpKind};
use doorbell_sys::{Mapping, process};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::gid;
use super::rail::{RECEIVE, Rail};
use super::tuning::Tuning;
use crate::ErrorKind;
use crate::slots::Slots;

/// Marks a path as a conversation.
pub(super) const DATAGRAM: u32 = 1 << 24;

const QKEY: u32 = 0x0D00_BE11;
const SENDS: usize = 64;
const BUFFER: usize = 384;

/// Datagrams dealt with in one poll.
const BUDGET: usize = 64;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    /// The dialler's name for the conversation.
    conversation: U64,
    /// The endpoint that is dialled, or zero in an answer.
    listener: U64,
}

static_assertions::const_assert!(GRH_SIZE + size_of::<Header>() + MIN_FRAME <= BUFFER);

#[derive(Debug)]
struct Conversation {
    name: u64,
    listener: u64,
    owner: Owner,
    route: Arc<Ah>,
    their_number: u32,
    /// When it goes down, until it has.
    deadline: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Datagrams {
    qp: Qp,
    pub(super) cq: Arc<Cq>,
    id: u64,
    patience: Duration,
    conversations: Slots<Conversation>,
    /// By name, and by whether we have dialled: an endpoint may call its own listener.
    by_name: BTreeMap<(u64, bool), u32>,
    /// For each send buffer that the device has, the route that it needs.
    sending: Vec<Option<Arc<Ah>>>,
    pub(super) next_deadline: Option<Duration>,
    /// There may be completions, or a deadline has passed.
    pub(super) has_news: bool,
    registration: Mr,
    /// The send buffers, and then the receive buffers.
    memory: Mapping,
}

impl Datagrams {
    pub(super) fn open(id: u64, rail: &Rail, tuning: &Tuning) -> io::Result<Self> {
        let receives = (2 * tuning.receives).min(rail.port.limits.max_qp_wr.max(0) as u32);
        let memory = Mapping::private((SENDS + receives as usize) * BUFFER)?;
        // SAFETY: the mapping outlives it, and its bytes are only reached through raw pointers.
        let registration = unsafe {
            Mr::new(&rail.pd, memory.start().as_ptr(), memory.size(), abi::IBV_ACCESS_LOCAL_WRITE)
        }?;
        let cq = Cq::new(&rail.port.context, SENDS as u32 + receives)?;
        let qp = Qp::new(
            &rail.pd,
            &cq,
            None,
            QpKind::Ud,
            Capacities { sends: SENDS as u32, receives, inline: 0 },
        )?;
        cq.arm()?;
        let mut datagrams = Self {
            qp,
            cq,
            id,
            patience: tuning.connect_timeout,
            conversations: Slots::default(),
            by_name: BTreeMap::new(),
            sending: vec![None; SENDS],
            next_deadline: None,
            has_news: false,
            registration,
            memory,
        };
        datagrams.start_over(rail).map(|()| datagrams)
    }

    /// Brings the queue pair up. Anyone can make it fail, with a datagram that is too long.
    fn start_over(&mut self, rail: &Rail) -> io::Result<()> {
        let attributes = QpAttr {
            pkey_index: rail.port.pkey_index,
            port_num: rail.port.number,
            qkey: QKEY,
            ..QpAttr::ZERO
        };
        for (qp_state, mask) in [
            (abi::IBV_QPS_RESET, 0),
            (abi::IBV_QPS_INIT, abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_PORT | abi::IBV_QP_QKEY),
            (abi::IBV_QPS_RTR, 0),
            (abi::IBV_QPS_RTS, abi::IBV_QP_SQ_PSN),
        ] {
            self.qp.modify(&QpAttr { qp_state, ..attributes }, mask | abi::IBV_QP_STATE)?;
        }
        while self.cq.poll(&mut [Wc::ZERO; 16])? != 0 {}
        self.sending.fill(None);
        (SENDS..self.memory.size() / BUFFER).try_for_each(|buffer| self.post_receive(buffer))
    }

    fn buffer(&self, number: usize) -> *mut u8 {
        self.memory.start().as_ptr().wrapping_add(number * BUFFER)
    }

    fn piece(&self, buffer: usize, len: usize) -> Sge {
        Sge { addr: self.buffer(buffer).addr() as u64, length: len as u32, lkey: self.registration.lkey() }
    }

    fn post_receive(&self, buffer: usize) -> io::Result<()> {
        let mut piece = self.piece(buffer, BUFFER);
        let mut request =
            RecvWr { wr_id: RECEIVE | buffer as u64, sg_list: &raw mut piece, num_sge: 1, ..RecvWr::ZERO };
        // SAFETY: the buffer is registered, and is not used until it completes.
        unsafe { self.qp.post_recv(&raw mut request) }
    }

    /// On InfiniBand the local id leads here, and the address's IP stays free for the socket.
    pub(super) fn describe(&self, rail: &Rail, contact: &mut Contact) {
        contact.links |= Contact::DATAGRAM;
        (contact.lid, contact.verbs_service) = (rail.port.attributes.lid.into(), self.qp.number().into());
        if let Some(entry) = gid::to_offer(&rail.port.gids, &[]).filter(|_| !rail.port.is_infiniband()) {
            contact.ip = entry.gid;
        }
    }

    pub(super) fn dial(
        &mut self,
        rail: &Rail,
        address: &Address,
        owner: Owner,
        tuning: &Tuning,
    ) -> Option<Path> {
        let (contact, table) = (address.contact(), &rail.port.gids);
        let (from, to) = match (rail.port.is_infiniband(), contact.lid.get()) {
            (true, 1..) => table.first().map(|from| (*from, from.gid))?,
            (false, 0) => (gid::to_reach(table, &contact.ip, gid::ANY_KIND)?, contact.ip),
            _ => return None,
        };
        let route = Ah::new(&rail.pd, &rail.route(&from, contact.lid.get(), to, tuning)).ok()?;
        let name = u64::from_ne_bytes(process::random().ok()?);
        let path = self.start(name, address.id(), route, contact.verbs_service.get());
        self.bind(path, owner);
        Some(path)
    }

    fn start(&mut self, name: u64, listener: u64, route: Ah, their_number: u32) -> Path {
        let deadline = process::now() + self.patience;
        let conversation = Conversation {
            name,
            listener,
            owner: Owner::NOBODY,
            route: route.into(),
            their_number,
            deadline: Some(deadline),
        };
        let number = self.conversations.insert(conversation);
        self.by_name.insert((name, listener != 0), number);
        self.next_deadline.get_or_insert(deadline);
        Path(number | DATAGRAM)
    }

    pub(super) fn bind(&mut self, path: Path, owner: Owner) {
        if let Some(conversation) = self.conversations.get_mut(path.0 ^ DATAGRAM) {
            conversation.owner = owner;
        }
    }

    pub(super) fn close(&mut self, path: Path) {
        if let Some(conversation) = self.conversations.remove(path.0 ^ DATAGRAM) {
            self.by_name.remove(&(conversation.name, conversation.listener != 0));
        }
    }

    /// One that the device refuses is lost, as any may be.
    #[cold]
    pub(super) fn send(&mut self, path: Path, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        let vacant = self.sending.iter().position(Option::is_none).filter(|_| len <= MIN_FRAME);
        let Some((to, buffer)) = self.conversations.get(path.0 ^ DATAGRAM).zip(vacant) else { return false };
        // SAFETY: the buffer is vacant, and has room for the header and the frame.
        unsafe {
            self.buffer(buffer)
                .cast::<Header>()
                .write(Header { conversation: to.name.into(), listener: to.listener.into() })
        };
        fill(self.buffer(buffer).wrapping_add(size_of::<Header>()));
        let mut piece = self.piece(buffer, size_of::<Header>() + len);
        let (opcode, send_flags) = (abi::IBV_WR_SEND, abi::IBV_SEND_SIGNALED);
        let mut request = SendWr {
            wr_id: buffer as u64,
            sg_list: &raw mut piece,
            num_sge: 1,
            opcode,
            send_flags,
            ..SendWr::ZERO
        };
        to.route.address(&mut request, to.their_number, QKEY);
        // SAFETY: the buffer and the route are kept until it completes.
        self.sending[buffer] = unsafe { self.qp.post_send(&raw mut request) }.ok().map(|()| to.route.clone());
        true
    }

    /// Delivers until the engine has something to heed.
    pub(super) fn poll(&mut self, rail: &Rail, sink: &mut impl Sink) -> Flow {
        for _ in 0..BUDGET {
            let mut completion = [Wc::ZERO];
            if !matches!(self.cq.poll(&mut completion), Ok(1)) {
                return self.report_silence(sink);
            }
            let ([completion], buffer) = (completion, completion[0].wr_id as u32 as usize);
            if completion.status != abi::IBV_WC_SUCCESS {
                // Should that fail, callers hear nothing and take the socket.
                _ = self.start_over(rail);
            } else if completion.wr_id & RECEIVE == 0 {
                self.sending[buffer] = None;
            } else {
                let flow = self.deliver(rail, &completion, buffer, sink);
                _ = self.post_receive(buffer);
                if flow == Some(Flow::Pause) {
                    return Flow::Pause;
                }
            }
        }
        Flow::Continue
    }

    fn deliver(&mut self, rail: &Rail, completion: &Wc, buffer: usize, sink: &mut impl Sink) -> Option<Flow> {
        // SAFETY: the device has finished with the buffer, and gets it back only afterwards.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.buffer(buffer), BUFFER.min(completion.byte_len as usize))
        };
        let (grh, rest) = bytes.split_first_chunk()?;
        let (header, frame) = Header::read_from_prefix(rest).ok()?;
        let (name, listener) = (header.conversation.get(), header.listener.get());
        let path = match self.by_name.get(&(name, listener == 0)) {
            Some(&number) => Path(number | DATAGRAM),
            None if listener == self.id => self.start(
                name,
                0,
                Ah::for_reply(&rail.pd, completion, grh, rail.port.number).ok()?,
                completion.src_qp,
            ),
            None => return None,
        };
        let conversation = self.conversations.get_mut(path.0 ^ DATAGRAM)?;
        *conversation.deadline.as_mut()? = process::now() + self.patience;
        Some(sink.frames(conversation.owner, path, std::iter::once(frame.into())))
    }

    /// Reports one conversation that has heard nothing for too long.
    fn report_silence(&mut self, sink: &mut impl Sink) -> Flow {
        let now = process::now();
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            for number in 0..self.conversations.span() {
                if let Some(conversation) = self.conversations.get_mut(number)
                    && conversation.deadline.take_if(|deadline| *deadline <= now).is_some()
                {
                    _ = sink.down(conversation.owner, Path(number | DATAGRAM), ErrorKind::TimedOut);
                    return Flow::Pause;
                }
            }
            self.next_deadline =
                self.conversations.iter().filter_map(|conversation| conversation.deadline).min();
        }
        self.has_news = false;
        Flow::Continue
    }
}
