//! The tables of entry points: all that differs between opening the libraries and linking them.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

use libc::sockaddr;

use super::abi::*;

#[cfg(feature = "linked-verbs")]
mod source {
    pub(super) use rdma_sys::*;

    // `rdma-sys` skips names that begin with an underscore. The table has the signature.
    unsafe extern "C" {
        pub(super) fn _ibv_query_gid_ex();
    }
}

macro_rules! table {
    ($table:ident in $file:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[derive(Debug)]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// The table. Only the first call looks for the library.
            pub(super) fn get() -> io::Result<&'static Self> {
                static TABLE: OnceLock<Result<$table, String>> = OnceLock::new();
                let table = TABLE.get_or_init(Self::load).as_ref();
                table.map_err(|cause| io::Error::new(io::ErrorKind::NotFound, cause.as_str()))
            }

            fn load() -> Result<Self, String> {
                #[cfg(not(feature = "linked-verbs"))]
                let library = crate::library::Library::open($file)?;
                Ok(Self {$(
                    $name: {
                        #[cfg(not(feature = "linked-verbs"))]
                        let address = library.find(stringify!($name), "rdma-core 35")?;
                        #[cfg(feature = "linked-verbs")]
                        let address = source::$name as *const ();
                        type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                        // SAFETY: the header gives it this signature, and the library stays loaded.
                        unsafe { std::mem::transmute::<*const (), Function>(address) }
                    },
                )*})
            }
        }
    };
}

table!(Verbs in "libibverbs.so.1" {
    fn ibv_is_fork_initialized() -> u32;
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(*mut c_int) -> *mut *mut RawDevice;
    fn ibv_free_device_list(*mut *mut RawDevice);
    fn ibv_open_device(*mut RawDevice) -> *mut RawContext;
    fn ibv_close_device(*mut RawContext) -> c_int;
    fn ibv_query_device(*mut RawContext, *mut DeviceAttr) -> c_int;
    fn ibv_query_port(*mut RawContext, u8, *mut PortAttr) -> c_int;
    fn _ibv_query_gid_ex(*mut RawContext, u32, u32, *mut RawGidEntry, u32, usize) -> c_int;
    fn ibv_query_pkey(*mut RawContext, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut RawContext, *mut RawAsyncEvent) -> c_int;
    fn ibv_ack_async_event(*mut RawAsyncEvent);
    fn ibv_event_type_str(u32) -> *const c_char;
    fn ibv_alloc_pd(*mut RawContext) -> *mut RawPd;
    fn ibv_dealloc_pd(*mut RawPd) -> c_int;
    fn ibv_reg_mr(*mut RawPd, *mut c_void, usize, u32) -> *mut RawMr;
    fn ibv_dereg_mr(*mut RawMr) -> c_int;
    fn ibv_create_ah(*mut RawPd, *mut AhAttr) -> *mut RawAh;
    fn ibv_create_ah_from_wc(*mut RawPd, *const Wc, *const c_void, u8) -> *mut RawAh;
    fn ibv_destroy_ah(*mut RawAh) -> c_int;
    fn ibv_create_comp_channel(*mut RawContext) -> *mut RawCompChannel;
    fn ibv_destroy_comp_channel(*mut RawCompChannel) -> c_int;
    fn ibv_create_cq(*mut RawContext, c_int, *mut c_void, *mut RawCompChannel, c_int) -> *mut RawCq;
    fn ibv_destroy_cq(*mut RawCq) -> c_int;
    fn ibv_get_cq_event(*mut RawCompChannel, *mut *mut RawCq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut RawCq, c_uint);
    fn ibv_wc_status_str(u32) -> *const c_char;
    fn ibv_create_srq(*mut RawPd, *mut SrqInitAttr) -> *mut RawSrq;
    fn ibv_destroy_srq(*mut RawSrq) -> c_int;
    fn ibv_create_qp(*mut RawPd, *mut QpInitAttr) -> *mut RawQp;
    fn ibv_modify_qp(*mut RawQp, *mut QpAttr, u32) -> c_int;
    fn ibv_destroy_qp(*mut RawQp) -> c_int;
});

table!(Cm in "librdmacm.so.1" {
    fn rdma_create_event_channel() -> *mut RawEventChannel;
    fn rdma_destroy_event_channel(*mut RawEventChannel);
    fn rdma_get_cm_event(*mut RawEventChannel, *mut *mut RawCmEvent) -> c_int;
    fn rdma_ack_cm_event(*mut RawCmEvent) -> c_int;
    fn rdma_event_str(u32) -> *const c_char;
    fn rdma_create_id(*mut RawEventChannel, *mut *mut RawCmId, *mut c_void, u32) -> c_int;
    fn rdma_destroy_id(*mut RawCmId) -> c_int;
    fn rdma_set_option(*mut RawCmId, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut RawCmId, *const sockaddr) -> c_int;
    fn rdma_listen(*mut RawCmId, c_int) -> c_int;
    fn rdma_get_src_port(*mut RawCmId) -> u16;
    fn rdma_resolve_addr(*mut RawCmId, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut RawCmId, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut RawCmId, *mut QpAttr, *mut u32) -> c_int;
    fn rdma_connect(*mut RawCmId, *mut ConnParam) -> c_int;
    fn rdma_accept(*mut RawCmId, *mut ConnParam) -> c_int;
    fn rdma_establish(*mut RawCmId) -> c_int;
    fn rdma_reject(*mut RawCmId, *const c_void, u8) -> c_int;
    fn rdma_disconnect(*mut RawCmId) -> c_int;
});
