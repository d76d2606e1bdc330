//! The entry points for devices, and for every object but the queue pair.
//!
//! References and boxes in the signatures stand for the pointers of the C header.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::{self, null_mut};

use doorbell_sys::verbs::abi::*;

use crate::device::{Device, Route};
use crate::region::REMOTE;
use crate::traffic::{self, Cq, Receives};
use crate::{Context, Events, Fabric, fabric, key};

pub(crate) const MAX_REQUESTS: u32 = 1 << 15;
const MAX_COMPLETIONS: i32 = 1 << 22;
pub(crate) const MAX_READS: u8 = 16;

fn set_errno(errno: c_int) -> c_int {
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// Runs a constructor, and reports its error as the library does.
pub(crate) fn make<T>(constructor: impl FnOnce(&mut Fabric) -> Result<Box<T>, c_int>) -> Option<Box<T>> {
    let made = constructor(&mut fabric());
    made.map_err(set_errno).ok()
}

pub(crate) fn require(valid: bool) -> Result<(), c_int> {
    if valid { Ok(()) } else { Err(libc::EINVAL) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *const RawDevice {
    let Ok(descriptions) = std::env::var("STAND_IN_DEVICES") else {
        set_errno(libc::ENOSYS);
        return null_mut();
    };
    let (known, mut list) = (&mut fabric().devices, Vec::new());
    for text in descriptions.split(';').map(str::trim).filter(|text| !text.is_empty()) {
        let place = known.iter().position(|device| device.description == text).unwrap_or_else(|| {
            let device = Device::parse(text, (known.len() + 1) as u8);
            known.push(Box::leak(Box::new(device.unwrap_or_else(|| panic!("this is no device: {text}")))));
            known.len() - 1
        });
        list.push(&raw const known[place].raw);
    }
    count.into_iter().for_each(|count| *count = list.len() as c_int);
    list.push(ptr::null());
    Box::into_raw(list.into_boxed_slice()).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *const RawDevice) {
    // SAFETY: the list is a boxed slice that ends with its only null.
    unsafe {
        let devices = (0..).take_while(|&index| !(*list.add(index)).is_null()).count();
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(list, devices + 1)));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(raw: *mut RawDevice) -> Option<Box<RawContext>> {
    make(|fabric| {
        let device = *fabric.devices.iter().find(|device| ptr::eq(&device.raw, raw)).expect("it was listed");
        let events = device.open_error.map_or_else(Events::new, Err)?;
        let mut context =
            Box::new(RawContext { device: raw, async_fd: events.descriptor.as_raw_fd(), ..RawContext::ZERO });
        context.ops.poll_cq = Some(traffic::poll_cq);
        context.ops.req_notify_cq = Some(traffic::req_notify_cq);
        context.ops.post_srq_recv = Some(traffic::post_srq_recv);
        context.ops.post_send = Some(traffic::post_send);
        context.ops.post_recv = Some(traffic::post_recv);
        fabric.contexts.insert(key(&*context), Context { device, events });
        Ok(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Box<RawContext>) -> c_int {
    fabric().contexts.remove(&key(&*context)).expect("the context is open");
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: &RawContext, attributes: &mut DeviceAttr) -> c_int {
    let phys_port_cnt = fabric().device(context).ports;
    let mut limits =
        DeviceAttr { max_mr_size: u64::MAX, max_cqe: MAX_COMPLETIONS, phys_port_cnt, ..DeviceAttr::ZERO };
    [limits.max_qp, limits.max_cq, limits.max_mr, limits.max_pd, limits.max_ah, limits.max_srq] =
        [1 << 20; 6];
    [limits.max_qp_wr, limits.max_srq_wr] = [MAX_REQUESTS as i32; 2];
    [limits.max_sge, limits.max_sge_rd, limits.max_srq_sge] = [1; 3];
    [limits.max_qp_rd_atom, limits.max_qp_init_rd_atom] = [MAX_READS.into(); 2];
    *attributes = DeviceAttr { max_pkeys: fabric().device(context).pkeys.len() as u16, ..limits };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(context: &RawContext, port: u8, attributes: &mut PortAttr) -> c_int {
    let device = fabric().device(context);
    *attributes = PortAttr {
        state: if device.is_up() { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        max_mtu: IBV_MTU_4096,
        active_mtu: device.mtu,
        gid_tbl_len: device.gids.len() as i32,
        max_msg_sz: device.message,
        pkey_tbl_len: device.pkeys.len() as u16,
        lid: device.lid.unwrap_or(0),
        // Four lanes of 25 Gb/s.
        active_width: 2,
        active_speed: 32,
        link_layer: if device.lid.is_some() { IBV_LINK_LAYER_INFINIBAND } else { IBV_LINK_LAYER_ETHERNET },
        flags: if device.lid.is_some() { 0 } else { IBV_QPF_GRH_REQUIRED },
        ..PortAttr::ZERO
    };
    require(device.has_port(port)).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: &RawContext,
    port_num: u32,
    gid_index: u32,
    entry: &mut RawGidEntry,
    _: u32,
    _: usize,
) -> c_int {
    let device = fabric().device(context);
    let Some(slot) = device.gids.get(gid_index as usize).filter(|_| device.has_port(port_num)) else {
        return libc::EINVAL;
    };
    let Some(address) = slot else { return libc::ENODATA };
    let gid = Gid { raw: address.ip.octets() };
    *entry = RawGidEntry { gid, gid_index, port_num, gid_type: address.kind, ndev_ifindex: device.ifindex };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(context: &RawContext, port: u8, index: c_int, pkey: &mut u16) -> c_int {
    let device = fabric().device(context);
    let found = device.pkeys.get(index as usize).filter(|_| device.has_port(port));
    let Some(found) = found else { return set_errno(libc::EINVAL) };
    *pkey = found.to_be();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(context: &RawContext, event: &mut RawAsyncEvent) -> c_int {
    let mut fabric = fabric();
    let events = &mut fabric.contexts.get_mut(&key(context)).expect("the context is open").events;
    let Some((event_type, qp)) = events.take(|_| true) else { return set_errno(libc::EAGAIN) };
    fabric.unacknowledged.extend(qp);
    *event = RawAsyncEvent { event_type, ..RawAsyncEvent::ZERO };
    match qp {
        Some(qp) => event.element.qp = ptr::with_exposed_provenance_mut(qp),
        None => event.element.port_num = 1,
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &RawAsyncEvent) {
    // SAFETY: the whole union was set. A port's number is no queue pair's address.
    let (qp, waiting) = (key(unsafe { event.element.qp }), &mut fabric().unacknowledged);
    if let Some(place) = waiting.iter().position(|&other| other == qp) {
        waiting.swap_remove(place);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_event_type_str(event_type: u32) -> *const c_char {
    CStr::as_ptr(match event_type {
        IBV_EVENT_CQ_ERR => c"CQ error",
        IBV_EVENT_QP_FATAL..=IBV_EVENT_QP_ACCESS_ERR => c"work queue error",
        IBV_EVENT_DEVICE_FATAL => c"local catastrophic error",
        IBV_EVENT_PORT_ACTIVE => c"port active",
        IBV_EVENT_PORT_ERR => c"port error",
        IBV_EVENT_SRQ_ERR => c"SRQ catastrophic error",
        IBV_EVENT_QP_LAST_WQE_REACHED => c"last WQE reached",
        _ => c"unknown",
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    CStr::as_ptr(match status {
        IBV_WC_SUCCESS => c"success",
        IBV_WC_LOC_LEN_ERR => c"local length error",
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_WR_FLUSH_ERR => c"Work Request Flushed Error",
        IBV_WC_REM_INV_REQ_ERR => c"remote invalid request error",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_REM_OP_ERR => c"remote operation error",
        IBV_WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => c"RNR retry counter exceeded",
        _ => c"unknown",
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut RawContext) -> Box<RawPd> {
    Box::new(RawPd { context })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(_: Box<RawPd>) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(pd: &RawPd, addr: *mut c_void, length: usize, access: u32) -> Option<Box<RawMr>> {
    make(|fabric| {
        let lkey =
            fabric.register(pd, key(addr)..key(addr).checked_add(length).ok_or(libc::EINVAL)?, access)?;
        Ok(Box::new(RawMr { context: pd.context, addr, length, lkey, rkey: lkey ^ REMOTE, ..RawMr::ZERO }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Box<RawMr>) -> c_int {
    fabric().deregister(mr.lkey);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &RawPd, way: &AhAttr) -> Option<Box<RawAh>> {
    make(|fabric| {
        require(fabric.device(pd.context).accepts(way))?;
        let ah = Box::new(RawAh { context: pd.context });
        fabric.ways.insert(key(&*ah), *way);
        Ok(ah)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: &RawPd,
    wc: &Wc,
    header: &[u8; GRH_SIZE],
    port_num: u8,
) -> Option<Box<RawAh>> {
    let device = fabric().device(pd.context);
    let mut way = AhAttr { dlid: wc.slid, sl: wc.sl, port_num, ..AhAttr::ZERO };
    if wc.wc_flags & IBV_WC_GRH != 0 {
        let Route { from, to } = Route::from_header(header, device);
        let Some(index) = device.gids.iter().position(|&entry| entry == Some(to)) else {
            return make(|_| Err(libc::ENOENT));
        };
        (way.is_global, way.grh.hop_limit) = (1, u8::MAX);
        (way.grh.dgid.raw, way.grh.sgid_index) = (from.ip.octets(), index as u8);
    }
    ibv_create_ah(pd, &way)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Box<RawAh>) -> c_int {
    fabric().ways.remove(&key(&*ah)).expect("the address handle exists");
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: *mut RawContext) -> Option<Box<RawCompChannel>> {
    make(|fabric| {
        let events = Events::new()?;
        let channel = Box::new(RawCompChannel { context, fd: events.descriptor.as_raw_fd() });
        fabric.channels.insert(key(&*channel), events);
        Ok(channel)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Box<RawCompChannel>) -> c_int {
    fabric().channels.remove(&key(&*channel)).expect("the channel exists");
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: *mut RawContext,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut RawCompChannel,
    _: c_int,
) -> Option<Box<RawCq>> {
    make(|fabric| {
        require((1..=MAX_COMPLETIONS).contains(&cqe))?;
        let cq = Box::new(RawCq { context, channel, cq_context, cqe, handle: 0 });
        fabric.cqs.insert(
            key(&*cq),
            Cq { channel: key(channel), room: cqe as usize, armed: false, entries: VecDeque::new() },
        );
        Ok(cq)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Box<RawCq>) -> c_int {
    let mut fabric = fabric();
    fabric.cqs.remove(&key(&*cq)).expect("the completion queue exists");
    if let Some(events) = fabric.channels.get_mut(&key(cq.channel)) {
        while events.take(|&fired| fired == key(&*cq)).is_some() {}
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: &RawCompChannel,
    cq: &mut *const RawCq,
    token: &mut *mut c_void,
) -> c_int {
    let mut fabric = fabric();
    let events = fabric.channels.get_mut(&key(channel)).expect("the channel exists");
    let Some(fired) = events.take(|_| true) else { return set_errno(libc::EAGAIN) };
    *cq = ptr::with_exposed_provenance(fired);
    // SAFETY: destroying a queue removes its events, under the lock that we hold.
    *token = unsafe { (**cq).cq_context };
    0
}

/// Acknowledging only lets the queue be destroyed, which does not wait here.
#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(_: &RawCq, _: u32) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: &RawPd, wanted: &SrqInitAttr) -> Option<Box<RawSrq>> {
    make(|fabric| {
        require((1..=MAX_REQUESTS).contains(&wanted.max_wr) && wanted.max_sge <= 1)?;
        let srq = Box::new(RawSrq { context: pd.context });
        fabric.srqs.insert(
            key(&*srq),
            Receives { pd: key(pd), room: wanted.max_wr as usize, posted: VecDeque::new() },
        );
        Ok(srq)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Box<RawSrq>) -> c_int {
    fabric().srqs.remove(&key(&*srq)).expect("the shared receive queue exists");
    0
}

/// As librdmacm, it answers like a kernel with no connection manager. The real one cannot load on top of this
/// library, and a program that links it would not start.
#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> Option<Box<RawEventChannel>> {
    make(|_| Err(libc::ENODEV))
}

macro_rules! needing_a_channel {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            unreachable!("no channel was ever made");
        }
    )*};
}

needing_a_channel! {
    rdma_destroy_event_channel rdma_get_cm_event rdma_ack_cm_event rdma_event_str rdma_create_id
    rdma_destroy_id rdma_set_option rdma_bind_addr rdma_listen rdma_get_src_port rdma_resolve_addr
    rdma_resolve_route rdma_init_qp_attr rdma_connect rdma_accept rdma_establish rdma_reject rdma_disconnect
}
