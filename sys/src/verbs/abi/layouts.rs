//! Compares our layouts with those that `rdma-sys` made from the installed headers.

use std::mem::offset_of;

use super::*;

/// `==` is for a whole type, and `<=` for the beginning of one.
macro_rules! layouts {
    ($($ours:ident $size:tt $theirs:ident { $($field:ident $(= $($path:ident).+)?),* })*) => {$(
        const _: () = {
            assert!(size_of::<$ours>() $size size_of::<rdma_sys::$theirs>());
            assert!(align_of::<$ours>() == align_of::<rdma_sys::$theirs>());
            $(assert!(offset_of!($ours, $field) == offset!($theirs, $field $(= $($path).+)?));)*
        };
    )*};
}

macro_rules! offset {
    ($theirs:ident, $field:ident) => {
        offset_of!(rdma_sys::$theirs, $field)
    };
    ($theirs:ident, $field:ident = $($path:ident).+) => {
        offset_of!(rdma_sys::$theirs, $($path).+)
    };
}

layouts! {
    Gid == ibv_gid { raw }
    RawGidEntry == ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
    DeviceAttr == ibv_device_attr {
        fw_ver, node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id, vendor_part_id, hw_ver,
        max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd,
        max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom, atomic_cap,
        max_ah, max_fmr, max_map_per_fmr, max_srq, max_srq_wr, max_srq_sge, max_pkeys, local_ca_ack_delay,
        phys_port_cnt
    }
    GlobalRoute == ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
    AhAttr == ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
    SrqInitAttr == ibv_srq_init_attr {
        srq_context, max_wr = attr.max_wr, max_sge = attr.max_sge, srq_limit = attr.srq_limit
    }
    QpCap == ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    QpInitAttr == ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
    QpAttr == ibv_qp_attr {
        qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags,
        cap, ah_attr, alt_ah_attr, pkey_index, alt_pkey_index, en_sqd_async_notify, sq_draining,
        max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry,
        alt_port_num, alt_timeout, rate_limit
    }
    Sge == ibv_sge { addr, length, lkey }
    SendWr == ibv_send_wr {
        wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data = imm_data_invalidated_rkey_union,
        remote_addr = wr.rdma.remote_addr, remote_addr = wr.ud.ah, rkey = wr.rdma.rkey,
        rkey = wr.ud.remote_qpn, remote_qkey = wr.ud.remote_qkey
    }
    RecvWr == ibv_recv_wr { wr_id, next, sg_list, num_sge }
    Wc == ibv_wc {
        wr_id, status, opcode, vendor_err, byte_len, imm_data = imm_data_invalidated_rkey_union, qp_num,
        src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits
    }
    RawAsyncEvent == ibv_async_event { element, event_type }
    ConnParam == rdma_conn_param {
        private_data, private_data_len, responder_resources, initiator_depth, flow_control, retry_count,
        rnr_retry_count, srq, qp_num
    }
    ContextOps == ibv_context_ops { poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv }
    PortAttr <= ibv_port_attr {
        state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr,
        pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width,
        active_speed, phys_state, link_layer, flags
    }
    RawDevice <= ibv_device { ops = _ops, node_type, transport_type, name }
    RawContext <= ibv_context { device, ops, cmd_fd, async_fd }
    RawPd <= ibv_pd { context }
    RawMr <= ibv_mr { context, pd, addr, length, handle, lkey, rkey }
    RawAh <= ibv_ah { context }
    RawCompChannel <= ibv_comp_channel { context, fd }
    RawCq <= ibv_cq { context, channel, cq_context, handle, cqe }
    RawSrq <= ibv_srq { context }
    RawQp <= ibv_qp { context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num }
    RawEventChannel <= rdma_event_channel { fd }
    RawCmId <= rdma_cm_id { verbs, channel, context, qp, route, ps, port_num }
    RawCmEvent <= rdma_cm_event { id, listen_id, event, status, param = param.conn }
}
