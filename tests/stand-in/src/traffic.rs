//! Posting, carrying out and completing work requests.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr;
use std::time::Instant;

use doorbell_sys::verbs::abi::*;

use crate::device::{Device, Route, mtu_bytes};
use crate::region::REMOTE;
use crate::{Fabric, Key, fabric, key};

/// What a field holds when hardware would leave it undefined.
const JUNK: u32 = 0xa5a5_a5a5;

pub(crate) struct Cq {
    pub(crate) channel: Key,
    pub(crate) room: usize,
    pub(crate) armed: bool,
    /// Each with how many requests of its send queue it retires, counted from the first ever.
    pub(crate) entries: VecDeque<(Wc, u64)>,
}

#[derive(Default)]
pub(crate) struct Receives {
    pub(crate) pd: Key,
    pub(crate) room: usize,
    pub(crate) posted: VecDeque<(u64, Sge)>,
}

pub(crate) struct Request {
    wr: SendWr,
    buffer: Sge,
    inline: Option<Vec<u8>>,
    way: AhAttr,
    serial: u64,
    waited: bool,
}

pub(crate) struct Qp {
    pub(crate) handle: Key,
    pub(crate) context: Key,
    pub(crate) device: &'static Device,
    pub(crate) reliable: bool,
    pub(crate) send_cq: Key,
    pub(crate) recv_cq: Key,
    pub(crate) srq: Option<Key>,
    pub(crate) attributes: QpAttr,
    /// Its own. They also name its domain.
    pub(crate) receives: Receives,
    pub(crate) sends: VecDeque<Request>,
    pub(crate) posted: u64,
    pub(crate) retired: u64,
}

impl Qp {
    /// Whether it takes packets that `sender` sends along `way`.
    fn hears(&self, sender: &Self, way: &AhAttr) -> bool {
        let [ours, theirs] = [self, sender].map(|qp| qp.device.pkeys[usize::from(qp.attributes.pkey_index)]);
        // The top bit marks a full member, and two limited members cannot talk.
        let partition = ours << 1 == theirs << 1 && ours << 1 != 0 && (ours | theirs) >> 15 == 1;
        let ready = matches!(self.attributes.qp_state, IBV_QPS_RTR | IBV_QPS_RTS);
        partition && ready && self.reliable == sender.reliable && sender.device.reaches(way, self.device)
    }

    /// Whether requests of `sender`, whose number is given, arrive here and are acknowledged.
    fn answers(&self, sender: &Self, number: u32) -> bool {
        let (ours, theirs) = (&self.attributes, &sender.attributes);
        let back = sender.device.route(&theirs.ah_attr).map(|route| Route { from: route.to, to: route.from });
        self.hears(sender, &theirs.ah_attr)
            && sender.hears(self, &ours.ah_attr)
            && self.device.route(&ours.ah_attr) == back
            && ours.dest_qp_num == number
            && (ours.rq_psn ^ theirs.sq_psn) & 0xff_ffff == 0
            && ours.path_mtu == theirs.path_mtu
            && ours.path_mtu <= self.device.mtu.min(sender.device.mtu)
    }
}

/// Why a request did not succeed.
enum Stop {
    NotReady,
    Local(u32),
    /// The sender's status, and the event that the peer raises as it fails too, if no completion tells it.
    Remote(u32, Option<u32>),
}

fn failure(wr_id: u64, status: u32, qp_num: u32) -> Wc {
    Wc { wr_id, status, qp_num, opcode: JUNK, byte_len: JUNK, imm_data: JUNK, wc_flags: JUNK, ..Wc::ZERO }
}

impl Fabric {
    pub(crate) fn qp(&mut self, number: u32) -> &mut Qp {
        self.qps.get_mut(&number).expect("the queue pair exists")
    }

    fn cq(&mut self, cq: Key) -> &mut Cq {
        self.cqs.get_mut(&cq).expect("the completion queue exists")
    }

    fn receives(&mut self, number: u32) -> &mut Receives {
        match self.qps[&number].srq {
            Some(srq) => self.srqs.get_mut(&srq).expect("the shared receive queue exists"),
            None => &mut self.qp(number).receives,
        }
    }

    fn complete(&mut self, at: Key, completion: Wc, retires: u64) {
        let cq = self.cq(at);
        assert!(cq.entries.len() < cq.room, "a completion queue of {} entries overran", cq.room);
        cq.entries.push_back((completion, retires));
        let channel = cq.channel;
        if std::mem::take(&mut cq.armed) {
            self.channels.get_mut(&channel).expect("an armed queue has a channel").push(at);
        }
    }

    pub(crate) fn raise(&mut self, number: u32, event: u32) {
        let Qp { context, handle, .. } = self.qps[&number];
        self.contexts.get_mut(&context).expect("the context exists").events.push((event, Some(handle)));
    }

    /// Takes a queue pair to the error state, and flushes what it holds.
    pub(crate) fn fail(&mut self, number: u32) {
        let qp = self.qp(number);
        let was = std::mem::replace(&mut qp.attributes.qp_state, IBV_QPS_ERR);
        let Qp { send_cq, recv_cq, srq, .. } = *qp;
        while let Some(request) = self.qp(number).sends.pop_front() {
            self.complete(send_cq, failure(request.wr.wr_id, IBV_WC_WR_FLUSH_ERR, number), request.serial);
        }
        while let Some((id, _)) = self.qp(number).receives.posted.pop_front() {
            self.complete(recv_cq, failure(id, IBV_WC_WR_FLUSH_ERR, number), 0);
        }
        if was != IBV_QPS_ERR && srq.is_some() {
            self.raise(number, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    /// Tries the requests that wait for a receive buffer again.
    pub(crate) fn resume(&mut self) {
        std::mem::take(&mut self.stalled).into_iter().for_each(|number| self.run(number));
    }

    fn run(&mut self, number: u32) {
        if self.qps[&number].attributes.qp_state == IBV_QPS_ERR {
            return self.fail(number);
        }
        while let Some(mut request) = self.qp(number).sends.pop_front() {
            let Qp { send_cq, device, attributes, .. } = self.qps[&number];
            let (SendWr { wr_id, send_flags, .. }, byte_len) = (request.wr, request.buffer.length);
            let (status, remote) = match self.carry_out(number, &request) {
                Ok(opcode) => {
                    *self.bytes.entry(&device.name).or_default() += u64::from(byte_len);
                    if send_flags & IBV_SEND_SIGNALED != 0 {
                        self.complete(
                            send_cq,
                            Wc { wr_id, opcode, byte_len, qp_num: number, ..Wc::ZERO },
                            request.serial,
                        );
                    }
                    continue;
                }
                Err(Stop::NotReady) if attributes.rnr_retry == 0 => (IBV_WC_RNR_RETRY_EXC_ERR, None),
                Err(Stop::NotReady) => {
                    if !std::mem::replace(&mut request.waited, true) {
                        self.count("not_ready");
                    }
                    self.stalled.insert(number);
                    return self.qp(number).sends.push_front(request);
                }
                Err(Stop::Local(status)) => (status, None),
                Err(Stop::Remote(status, event)) => (status, Some(event)),
            };
            self.count("failed");
            self.complete(send_cq, failure(wr_id, status, number), request.serial);
            self.fail(number);
            if let Some(event) = remote {
                event.into_iter().for_each(|event| self.raise(attributes.dest_qp_num, event));
                self.fail(attributes.dest_qp_num);
            }
            // A request that waited for this queue pair will now never be answered.
            self.resume();
        }
    }

    /// Gives the opcode of the completion.
    fn carry_out(&mut self, number: u32, request: &Request) -> Result<u32, Stop> {
        let (qp, wr, length) = (&self.qps[&number], &request.wr, request.buffer.length);
        let reading = wr.opcode == IBV_WR_RDMA_READ;
        let local = match &request.inline {
            Some(bytes) => Some(bytes.as_ptr().cast_mut()),
            None => {
                self.reach(qp.receives.pd, request.buffer, if reading { IBV_ACCESS_LOCAL_WRITE } else { 0 })
            }
        };
        let local = local.ok_or(Stop::Local(IBV_WC_LOC_PROT_ERR))?;
        if length > if qp.reliable { qp.device.message } else { mtu_bytes(qp.device.mtu) as u32 } {
            return Err(Stop::Local(IBV_WC_LOC_LEN_ERR));
        }
        if !qp.reliable {
            self.send_datagram(number, request, local);
            return Ok(IBV_WC_SEND);
        }
        let to = qp.attributes.dest_qp_num;
        let peer = self.qps.get(&to).filter(|peer| peer.answers(qp, number));
        let peer = peer.ok_or(Stop::Local(IBV_WC_RETRY_EXC_ERR))?;
        if matches!(wr.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            return self.deliver(to, request, Wc::ZERO, &[], local).map(|()| IBV_WC_SEND);
        }
        let right = if reading { IBV_ACCESS_REMOTE_READ } else { IBV_ACCESS_REMOTE_WRITE };
        let depth_fits = (1..=peer.attributes.max_dest_rd_atomic).contains(&qp.attributes.max_rd_atomic);
        if peer.attributes.qp_access_flags & right == 0 || (reading && !depth_fits) {
            return Err(Stop::Remote(IBV_WC_REM_INV_REQ_ERR, Some(IBV_EVENT_QP_REQ_ERR)));
        }
        let remote =
            self.reach(peer.receives.pd, Sge { addr: wr.remote_addr, length, lkey: wr.rkey ^ REMOTE }, right);
        let remote = remote.ok_or(Stop::Remote(IBV_WC_REM_ACCESS_ERR, Some(IBV_EVENT_QP_ACCESS_ERR)))?;
        let (from, to, opcode) =
            if reading { (remote, local, IBV_WC_RDMA_READ) } else { (local, remote, IBV_WC_RDMA_WRITE) };
        // SAFETY: each side is inline or within a region that has the right, or the length is zero.
        unsafe { ptr::copy(from, to, length as usize) };
        Ok(opcode)
    }

    fn send_datagram(&mut self, number: u32, request: &Request, payload: *const u8) {
        let (qp, to, way) = (&self.qps[&number], request.wr.rkey, &request.way);
        // A key with the top bit set stands for the sender's own.
        let qkey =
            if request.wr.remote_qkey >> 31 == 1 { qp.attributes.qkey } else { request.wr.remote_qkey };
        let heard = self.qps.get(&to).is_some_and(|peer| {
            let fits = request.buffer.length as usize <= mtu_bytes(peer.device.mtu);
            fits && peer.hears(qp, way) && peer.attributes.qkey == qkey
        });
        let route = qp.device.route(way);
        let wc_flags = if route.is_some() { IBV_WC_GRH } else { 0 };
        let source =
            Wc { src_qp: number, slid: qp.device.lid.unwrap_or(0), sl: way.sl, wc_flags, ..Wc::ZERO };
        let header = route.map_or([JUNK as u8; GRH_SIZE], Route::header);
        match heard.then(|| self.deliver(to, request, source, &header, payload)) {
            Some(Ok(())) => return,
            Some(Err(Stop::Remote(..))) => self.fail(to),
            _ => {}
        }
        self.count("dropped");
    }

    /// Fills the next receive buffer of `to`, and completes it with what `source` says of the sender.
    fn deliver(
        &mut self,
        to: u32,
        request: &Request,
        source: Wc,
        header: &[u8],
        payload: *const u8,
    ) -> Result<(), Stop> {
        let (cq, receives) = (self.qps[&to].recv_cq, self.receives(to));
        let (pd, (wr_id, buffer)) = (receives.pd, receives.posted.pop_front().ok_or(Stop::NotReady)?);
        let byte_len = header.len() as u32 + request.buffer.length;
        let (ours, theirs) = match self.reach(pd, buffer, IBV_ACCESS_LOCAL_WRITE) {
            None => (IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR),
            Some(_) if buffer.length < byte_len => (IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR),
            Some(start) => {
                // SAFETY: the buffer is in a writable region and long enough, and the payload was checked.
                unsafe {
                    ptr::copy(header.as_ptr(), start, header.len());
                    ptr::copy(payload, start.add(header.len()), request.buffer.length as usize);
                }
                let mut completion =
                    Wc { wr_id, opcode: IBV_WC_RECV, byte_len, imm_data: JUNK, qp_num: to, ..source };
                if request.wr.opcode == IBV_WR_SEND_WITH_IMM {
                    completion.imm_data = request.wr.imm_data;
                    completion.wc_flags |= IBV_WC_WITH_IMM;
                }
                self.complete(cq, completion, 0);
                return Ok(());
            }
        };
        self.complete(cq, failure(wr_id, ours, to), 0);
        Err(Stop::Remote(theirs, None))
    }

    /// # Safety
    /// An inline buffer must be readable.
    unsafe fn accept(&mut self, number: u32, wr: &SendWr, buffer: Sge) -> Result<(), c_int> {
        let (qp, inline) = (&self.qps[&number], wr.send_flags & IBV_SEND_INLINE != 0);
        let supported = match wr.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => true,
            IBV_WR_RDMA_WRITE => qp.reliable,
            IBV_WR_RDMA_READ => qp.reliable && !inline,
            _ => false,
        };
        let QpAttr { qp_state, cap, ah_attr, .. } = qp.attributes;
        if !supported || qp_state < IBV_QPS_RTS || (inline && buffer.length > cap.max_inline_data) {
            return Err(libc::EINVAL);
        }
        if qp.posted - qp.retired == u64::from(cap.max_send_wr) {
            return Err(libc::ENOMEM);
        }
        for (name, holds) in [
            ("work_requests", true),
            ("signalled", wr.send_flags & IBV_SEND_SIGNALED != 0),
            ("inline", inline),
            ("rdma_reads", wr.opcode == IBV_WR_RDMA_READ),
            ("rdma_writes", wr.opcode == IBV_WR_RDMA_WRITE),
            ("datagrams", !qp.reliable),
        ] {
            *self.counts.entry(name).or_default() += u64::from(holds);
        }
        let way = if qp.reliable { ah_attr } else { self.ways[&(wr.remote_addr as Key)] };
        let inline = (inline && buffer.length > 0).then(|| {
            let start = ptr::with_exposed_provenance(buffer.addr as usize);
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(start, buffer.length as usize) }.to_vec()
        });
        let qp = self.qp(number);
        qp.posted += 1;
        qp.sends.push_back(Request { wr: *wr, buffer, inline, way, serial: qp.posted, waited: false });
        Ok(())
    }
}

/// # Safety
/// `list` must have `count` entries.
unsafe fn only_buffer(list: *const Sge, count: i32) -> Result<Sge, c_int> {
    match count {
        0 => Ok(Sge::ZERO),
        // SAFETY: the caller's promise.
        1 => Ok(unsafe { *list }),
        _ => Err(libc::EINVAL),
    }
}

pub(crate) unsafe extern "C" fn post_send(
    qp: *mut RawQp,
    mut next: *mut SendWr,
    bad: *mut *mut SendWr,
) -> c_int {
    let (mut fabric, mut code) = (fabric(), 0);
    fabric.count("doorbells");
    // SAFETY: the terms of `ibv_post_send`.
    let delay = fabric.qp(unsafe { (*qp).qp_num }).device.doorbell;
    if !delay.is_zero() {
        let start = Instant::now();
        while start.elapsed() < delay {}
    }
    // SAFETY: the terms of `ibv_post_send`.
    unsafe {
        while let Some(wr) = next.as_ref() {
            if let Err(error) =
                only_buffer(wr.sg_list, wr.num_sge).and_then(|buffer| fabric.accept((*qp).qp_num, wr, buffer))
            {
                bad.write(next);
                code = error;
                break;
            }
            next = wr.next;
        }
        fabric.run((*qp).qp_num);
    }
    code
}

impl Receives {
    /// # Safety
    /// As for `ibv_post_recv`.
    unsafe fn post(&mut self, mut next: *mut RecvWr, bad: *mut *mut RecvWr) -> c_int {
        // SAFETY: the caller's promise.
        unsafe {
            while let Some(wr) = next.as_ref() {
                match only_buffer(wr.sg_list, wr.num_sge) {
                    Ok(buffer) if self.posted.len() < self.room => self.posted.push_back((wr.wr_id, buffer)),
                    refused => {
                        bad.write(next);
                        return refused.err().unwrap_or(libc::ENOMEM);
                    }
                }
                next = wr.next;
            }
        }
        0
    }
}

pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut RawQp,
    first: *mut RecvWr,
    bad: *mut *mut RecvWr,
) -> c_int {
    // SAFETY: the terms of `ibv_post_recv`.
    let (mut fabric, number) = (fabric(), unsafe { (*qp).qp_num });
    let qp = fabric.qp(number);
    if qp.srq.is_some() || qp.attributes.qp_state == IBV_QPS_RESET {
        // SAFETY: likewise.
        unsafe { bad.write(first) };
        return libc::EINVAL;
    }
    // SAFETY: likewise.
    let code = unsafe { qp.receives.post(first, bad) };
    fabric.run(number);
    fabric.resume();
    code
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut RawSrq,
    first: *mut RecvWr,
    bad: *mut *mut RecvWr,
) -> c_int {
    let mut fabric = fabric();
    // SAFETY: the terms of `ibv_post_srq_recv`.
    let code = unsafe { fabric.srqs.get_mut(&key(srq)).expect("the queue exists").post(first, bad) };
    fabric.resume();
    code
}

pub(crate) unsafe extern "C" fn poll_cq(cq: *mut RawCq, room: c_int, completions: *mut Wc) -> c_int {
    let mut fabric = fabric();
    for count in 0..room {
        let Some((completion, retires)) = fabric.cq(key(cq)).entries.pop_front() else { return count };
        let qp = fabric.qp(completion.qp_num);
        qp.retired = qp.retired.max(retires);
        // SAFETY: the caller has room for that many.
        unsafe { completions.add(count as usize).write(completion) };
    }
    room
}

pub(crate) extern "C" fn req_notify_cq(cq: *mut RawCq, solicited_only: c_int) -> c_int {
    if solicited_only != 0 {
        return libc::EOPNOTSUPP;
    }
    fabric().cq(key(cq)).armed = true;
    0
}
