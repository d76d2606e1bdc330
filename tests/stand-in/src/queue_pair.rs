//! The entry points that make, change and destroy queue pairs.
//!
//! Destroying one takes its completions out of their queues, as on Mellanox devices, so the shared receive
//! buffers in them are lost.

use std::collections::VecDeque;
use std::ffi::c_int;

use doorbell_sys::verbs::abi::*;

use crate::control::{MAX_READS, MAX_REQUESTS, make, require};
use crate::traffic::{Qp, Receives};
use crate::{Fabric, fabric, key};

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: &RawPd, wanted: &QpInitAttr) -> Option<Box<RawQp>> {
    make(|fabric| {
        let (device, cap) = (fabric.device(pd.context), wanted.cap);
        require(matches!(wanted.qp_type, IBV_QPT_RC | IBV_QPT_UD) && wanted.sq_sig_all == 0)?;
        require(
            cap.max_send_wr.max(cap.max_recv_wr) <= MAX_REQUESTS && cap.max_inline_data <= device.inline,
        )?;
        require(cap.max_send_sge.max(cap.max_recv_sge) <= 1)?;
        fabric.serial += 1;
        let raw = Box::new(RawQp { context: pd.context, qp_num: fabric.serial, ..RawQp::ZERO });
        let qp = Qp {
            handle: key(&*raw),
            context: key(pd.context),
            device,
            reliable: wanted.qp_type == IBV_QPT_RC,
            send_cq: key(wanted.send_cq),
            recv_cq: key(wanted.recv_cq),
            srq: (!wanted.srq.is_null()).then(|| key(wanted.srq)),
            attributes: QpAttr { cap, ..QpAttr::ZERO },
            receives: Receives { pd: key(pd), room: cap.max_recv_wr as usize, posted: VecDeque::new() },
            sends: VecDeque::new(),
            posted: 0,
            retired: 0,
        };
        fabric.qps.insert(raw.qp_num, qp);
        Ok(raw)
    })
}

/// The attributes that a change of state needs, and the others that it allows.
fn masks(reliable: bool, from: u32, to: u32) -> Option<(u32, u32)> {
    let guard = if reliable { IBV_QP_ACCESS_FLAGS } else { IBV_QP_QKEY };
    let connected = |mask| if reliable { mask } else { 0 };
    let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard;
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    let running = IBV_QP_CUR_STATE | guard | connected(IBV_QP_MIN_RNR_TIMER);
    match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => Some((place, 0)),
        (IBV_QPS_INIT, IBV_QPS_INIT) => Some((0, place)),
        (IBV_QPS_INIT, IBV_QPS_RTR) => Some((connected(path | receiving), IBV_QP_PKEY_INDEX | guard)),
        (IBV_QPS_RTR, IBV_QPS_RTS) => Some((IBV_QP_SQ_PSN | connected(sending), running)),
        (IBV_QPS_RTS, IBV_QPS_RTS) => Some((0, running)),
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => Some((0, 0)),
        _ => None,
    }
}

/// The attributes after a change, if it is valid.
fn changed(qp: &Qp, wanted: &QpAttr, mask: u32) -> Option<QpAttr> {
    let mut new = qp.attributes;
    macro_rules! take {
        ($($bit:ident $field:ident $(if $valid:expr)?,)*) => {$(
            if mask & $bit != 0 {
                let $field = wanted.$field;
                $($valid.then_some(())?;)?
                new.$field = $field;
            }
        )*};
    }
    take! {
        IBV_QP_STATE qp_state,
        IBV_QP_ACCESS_FLAGS qp_access_flags,
        IBV_QP_PKEY_INDEX pkey_index if usize::from(pkey_index) < qp.device.pkeys.len(),
        IBV_QP_PORT port_num if qp.device.has_port(port_num),
        IBV_QP_QKEY qkey,
        IBV_QP_AV ah_attr if qp.device.accepts(&ah_attr),
        IBV_QP_PATH_MTU path_mtu if (IBV_MTU_256..=IBV_MTU_4096).contains(&path_mtu),
        IBV_QP_TIMEOUT timeout if timeout < 32,
        IBV_QP_RETRY_CNT retry_cnt if retry_cnt < 8,
        IBV_QP_RNR_RETRY rnr_retry if rnr_retry < 8,
        IBV_QP_RQ_PSN rq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic if max_rd_atomic <= MAX_READS,
        IBV_QP_MIN_RNR_TIMER min_rnr_timer if min_rnr_timer < 32,
        IBV_QP_SQ_PSN sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic if max_dest_rd_atomic <= MAX_READS,
        IBV_QP_DEST_QPN dest_qp_num if dest_qp_num < 1 << 24,
    }
    let (needed, allowed) = masks(qp.reliable, qp.attributes.qp_state, new.qp_state)?;
    (mask & needed == needed && mask & !(needed | allowed | IBV_QP_STATE) == 0).then_some(new)
}

impl Fabric {
    /// Discards a queue pair's work and its completions.
    fn reset(&mut self, number: u32) {
        let qp = self.qp(number);
        qp.sends.clear();
        qp.receives.posted.clear();
        qp.retired = qp.posted;
        for cq in [qp.send_cq, qp.recv_cq] {
            self.cqs.get_mut(&cq).expect("its queue exists").entries.retain(|entry| entry.0.qp_num != number);
        }
        self.stalled.remove(&number);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(raw: &RawQp, wanted: &QpAttr, mask: u32) -> c_int {
    let mut fabric = fabric();
    let qp = fabric.qp(raw.qp_num);
    let Some(new) = changed(qp, wanted, mask) else { return libc::EINVAL };
    match (qp.attributes.qp_state, new.qp_state) {
        (_, IBV_QPS_ERR) => fabric.fail(raw.qp_num),
        (_, IBV_QPS_RESET) => fabric.reset(raw.qp_num),
        (IBV_QPS_RTR, IBV_QPS_RTS) if qp.reliable => fabric.last_connected = Some(new),
        _ => {}
    }
    fabric.qp(raw.qp_num).attributes = new;
    fabric.resume();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(raw: Box<RawQp>) -> c_int {
    let handle = key(&*raw);
    {
        let mut fabric = fabric();
        fabric.reset(raw.qp_num);
        fabric.qps.remove(&raw.qp_num);
        let events = &mut fabric.contexts.get_mut(&key(raw.context)).expect("the context is open").events;
        while events.take(|event| event.1 == Some(handle)).is_some() {}
        fabric.resume();
    }
    while fabric().unacknowledged.contains(&handle) {
        std::thread::yield_now();
    }
    0
}
