//! The parts of `infiniband/verbs.h` and `rdma/rdma_cma.h` that Doorbell uses.
//!
//! Fields and constants have their C names. Enums are integers, since a newer library may give values that
//! are not listed here. The feature `linked-verbs` checks all this against the installed headers.

#![allow(missing_docs, reason = "the manual pages of rdma-core describe each field and constant")]

mod constants;
#[cfg(feature = "linked-verbs")]
mod layouts;
mod objects;

use std::ffi::c_void;

pub use constants::*;
pub use objects::*;

const _: () = assert!(size_of::<usize>() == 8, "unions are flattened for 64-bit pointers");

/// The room that a datagram's receive buffer must leave for the routing header.
pub const GRH_SIZE: usize = 40;

/// `ibv_gid`.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub raw: [u8; 16],
}

/// `ibv_gid_entry`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RawGidEntry {
    pub gid: Gid,
    pub gid_index: u32,
    pub port_num: u32,
    pub gid_type: u32,
    pub ndev_ifindex: u32,
}

/// `ibv_device_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceAttr {
    pub fw_ver: [u8; 64],
    /// In network order.
    pub node_guid: u64,
    /// In network order.
    pub sys_image_guid: u64,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub max_qp: i32,
    pub max_qp_wr: i32,
    pub device_cap_flags: u32,
    pub max_sge: i32,
    pub max_sge_rd: i32,
    pub max_cq: i32,
    pub max_cqe: i32,
    pub max_mr: i32,
    pub max_pd: i32,
    pub max_qp_rd_atom: i32,
    pub max_ee_rd_atom: i32,
    pub max_res_rd_atom: i32,
    pub max_qp_init_rd_atom: i32,
    pub max_ee_init_rd_atom: i32,
    pub atomic_cap: u32,
    /// From `max_ee` to `max_total_mcast_qp_attach`.
    pub unused: [i32; 8],
    pub max_ah: i32,
    pub max_fmr: i32,
    pub max_map_per_fmr: i32,
    pub max_srq: i32,
    pub max_srq_wr: i32,
    pub max_srq_sge: i32,
    pub max_pkeys: u16,
    pub local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
}

/// `ibv_port_attr`, as far as the exported `ibv_query_port` fills it. Later fields need another call.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PortAttr {
    pub state: u32,
    pub max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: i32,
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    pub flags: u8,
}

/// `ibv_global_route`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// `ibv_ah_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

/// `ibv_srq_init_attr`, with its `attr` laid flat.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SrqInitAttr {
    pub srq_context: *mut c_void,
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

/// `ibv_qp_cap`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// `ibv_qp_init_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QpInitAttr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut RawCq,
    pub recv_cq: *mut RawCq,
    pub srq: *mut RawSrq,
    pub cap: QpCap,
    pub qp_type: u32,
    pub sq_sig_all: i32,
}

/// `ibv_qp_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: QpCap,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

/// `ibv_sge`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// `ibv_send_wr`, with the union `wr` laid flat.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *mut SendWr,
    pub sg_list: *mut Sge,
    pub num_sge: i32,
    pub opcode: u32,
    pub send_flags: u32,
    /// In network order.
    pub imm_data: u32,
    /// For a datagram, the address handle: see [`Ah::address`](super::Ah::address).
    pub remote_addr: u64,
    /// For a datagram, the number of the remote queue pair.
    pub rkey: u32,
    pub remote_qkey: u32,
    /// For atomics, XRC, memory windows and segmentation.
    pub unused: [u64; 9],
}

/// `ibv_recv_wr`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *mut RecvWr,
    pub sg_list: *mut Sge,
    pub num_sge: i32,
}

// SAFETY: it is plain data. Only the unsafe calls that post it follow its pointers.
unsafe impl Send for SendWr {}
// SAFETY: as for `SendWr`.
unsafe impl Send for RecvWr {}

/// `ibv_wc`. After a failure only `wr_id`, `status`, `vendor_err` and `qp_num` mean anything.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    /// In network order.
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

/// `ibv_async_event`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RawAsyncEvent {
    pub element: Element,
    pub event_type: u32,
}

/// What an event is about: its type says which.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Element {
    pub qp: *mut RawQp,
    pub port_num: i32,
}

impl std::fmt::Debug for Element {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Element").finish_non_exhaustive()
    }
}

/// `rdma_conn_param`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConnParam {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

macro_rules! zero_by_default {
    ($($name:ident),*) => {$(
        impl $name {
            // SAFETY: it holds only integers, raw pointers and optional functions.
            pub const ZERO: Self = unsafe { std::mem::zeroed() };
        }

        impl Default for $name {
            fn default() -> Self {
                Self::ZERO
            }
        }
    )*};
}

zero_by_default!(Gid, RawGidEntry, DeviceAttr, PortAttr, GlobalRoute, AhAttr, SrqInitAttr, QpCap, QpInitAttr);
zero_by_default!(QpAttr, Sge, SendWr, RecvWr, Wc, RawAsyncEvent, ConnParam);
zero_by_default!(RawDevice, RawContext, RawMr, RawCq, RawQp);
