//! The objects that the libraries allocate, each declared only up to the last field that is read.
//!
//! That leaves out the mutexes, whose size differs between processors.

use std::ffi::{c_int, c_void};

use super::{ConnParam, RecvWr, SendWr, Wc};

pub type PollCq = unsafe extern "C" fn(*mut RawCq, c_int, *mut Wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut RawCq, c_int) -> c_int;
pub type PostSrqRecv = unsafe extern "C" fn(*mut RawSrq, *mut RecvWr, *mut *mut RecvWr) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut RawQp, *mut SendWr, *mut *mut SendWr) -> c_int;
pub type PostRecv = unsafe extern "C" fn(*mut RawQp, *mut RecvWr, *mut *mut RecvWr) -> c_int;

/// `ibv_device`.
#[repr(C)]
#[derive(Debug)]
pub struct RawDevice {
    pub ops: [usize; 2],
    pub node_type: i32,
    pub transport_type: i32,
    pub name: [u8; 64],
}

/// `ibv_context_ops`: the provider's functions, which the C header calls from inline code.
#[repr(C)]
#[derive(Debug)]
pub struct ContextOps {
    pub before_cq: [usize; 11],
    pub poll_cq: Option<PollCq>,
    pub req_notify_cq: Option<ReqNotifyCq>,
    pub before_srq: [usize; 7],
    pub post_srq_recv: Option<PostSrqRecv>,
    pub before_qp: [usize; 4],
    pub post_send: Option<PostSend>,
    pub post_recv: Option<PostRecv>,
    pub after_qp: [usize; 5],
}

/// `ibv_context`.
#[repr(C)]
#[derive(Debug)]
pub struct RawContext {
    pub device: *mut RawDevice,
    pub ops: ContextOps,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
}

/// `ibv_pd`.
#[repr(C)]
#[derive(Debug)]
pub struct RawPd {
    pub context: *mut RawContext,
}

/// `ibv_mr`.
#[repr(C)]
#[derive(Debug)]
pub struct RawMr {
    pub context: *mut RawContext,
    pub pd: *mut RawPd,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// `ibv_ah`.
#[repr(C)]
#[derive(Debug)]
pub struct RawAh {
    pub context: *mut RawContext,
}

/// `ibv_comp_channel`.
#[repr(C)]
#[derive(Debug)]
pub struct RawCompChannel {
    pub context: *mut RawContext,
    pub fd: c_int,
}

/// `ibv_cq`.
#[repr(C)]
#[derive(Debug)]
pub struct RawCq {
    pub context: *mut RawContext,
    pub channel: *mut RawCompChannel,
    pub cq_context: *mut c_void,
    pub handle: u32,
    pub cqe: c_int,
}

/// `ibv_srq`.
#[repr(C)]
#[derive(Debug)]
pub struct RawSrq {
    pub context: *mut RawContext,
}

/// `ibv_qp`.
#[repr(C)]
#[derive(Debug)]
pub struct RawQp {
    pub context: *mut RawContext,
    pub qp_context: *mut c_void,
    pub pd: *mut RawPd,
    pub send_cq: *mut RawCq,
    pub recv_cq: *mut RawCq,
    pub srq: *mut RawSrq,
    pub handle: u32,
    pub qp_num: u32,
}

/// `rdma_event_channel`.
#[repr(C)]
#[derive(Debug)]
pub struct RawEventChannel {
    pub fd: c_int,
}

/// `rdma_cm_id`.
#[repr(C)]
#[derive(Debug)]
pub struct RawCmId {
    pub verbs: *mut RawContext,
    pub channel: *mut RawEventChannel,
    pub context: *mut c_void,
    pub qp: *mut RawQp,
    pub route: [u64; 39],
    pub ps: u32,
    pub port_num: u8,
}

/// `rdma_cm_event`, with `param.conn` for `param`.
#[repr(C)]
#[derive(Debug)]
pub struct RawCmEvent {
    pub id: *mut RawCmId,
    pub listen_id: *mut RawCmId,
    pub event: u32,
    pub status: c_int,
    pub param: ConnParam,
}
