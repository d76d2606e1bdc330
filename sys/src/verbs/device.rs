//! Finding devices, opening them, and asking about their ports.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io};

use rustix::process::Resource;

use super::abi::*;
use super::library::Verbs;
use super::{Handle, check, prepare_descriptor, text};

/// The most bytes that the process may pin, for queues and regions together, if there is a limit.
pub fn locked_memory_limit() -> Option<u64> {
    rustix::process::getrlimit(Resource::Memlock).current
}

/// Keeps a `fork` from taking registered pages away from the device, unless the kernel sees to that.
///
/// # Errors
/// If the library is missing, or if it is too late because the process has registered memory.
pub fn prepare_for_fork() -> io::Result<()> {
    let verbs = Verbs::get()?;
    // SAFETY: neither call takes an argument.
    unsafe {
        if (verbs.ibv_is_fork_initialized)() == IBV_FORK_DISABLED {
            check((verbs.ibv_fork_init)())
        } else {
            Ok(())
        }
    }
}

/// The machine's devices: none, if the kernel has no RDMA.
///
/// # Errors
/// `NotFound`, with the name, if the library or one of its symbols is missing. Others if the kernel refuses.
pub fn devices() -> io::Result<Vec<Device>> {
    let (verbs, mut count) = (Verbs::get()?, 0);
    // SAFETY: it writes only `count`.
    let list = match Handle::new(unsafe { (verbs.ibv_get_device_list)(&mut count) }) {
        Ok(raw) => Arc::new(List { raw, verbs }),
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    // SAFETY: the list has `count` entries.
    let entries = (0..count as usize).map(|index| unsafe { *list.raw.get().add(index) });
    entries.map(|entry| Ok(Device { raw: Handle::new(entry)?, list: list.clone() })).collect()
}

#[derive(Debug)]
struct List {
    raw: Handle<*mut RawDevice>,
    verbs: &'static Verbs,
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: no `Device` is left, and a context holds its own reference to its device.
        unsafe { (self.verbs.ibv_free_device_list)(self.raw.get()) }
    }
}

/// A device that has not been opened.
#[derive(Debug)]
pub struct Device {
    raw: Handle<RawDevice>,
    list: Arc<List>,
}

impl Device {
    /// The kernel's name for it, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        // SAFETY: the list keeps the device, whose name is terminated and never changes.
        unsafe { text((&raw const (*self.raw.get()).name).cast()) }
    }

    /// Whether it speaks InfiniBand's transport, as RoCE does and iWARP does not.
    pub fn is_infiniband_transport(&self) -> bool {
        // SAFETY: the list keeps the device.
        unsafe { (*self.raw.get()).transport_type == IBV_TRANSPORT_IB }
    }

    /// Opens it.
    ///
    /// # Errors
    /// If the kernel or the provider refuses.
    pub fn open(&self) -> io::Result<Arc<Context>> {
        let verbs = self.list.verbs;
        // SAFETY: the list keeps the device.
        let raw = Handle::new(unsafe { (verbs.ibv_open_device)(self.raw.get()) })?;
        let context = Context { raw, verbs };
        prepare_descriptor(context.as_fd())?;
        Ok(Arc::new(context))
    }
}

/// How packets from a GID are framed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    Ib,
    /// Ethernet, which no router passes.
    RoceV1,
    /// UDP.
    RoceV2,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The address.
    pub gid: [u8; 16],
    /// Its place in the port's table, as [`GlobalRoute::sgid_index`] takes it.
    pub index: u8,
    /// Its framing.
    pub kind: GidKind,
    /// The network interface that it belongs to, or zero.
    pub ifindex: u32,
}

/// What a device reports apart from completions. It displays as the library's words for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// The queue pair of this number went to the error state.
    QpFailed(u32),
    /// The queue pair of this number will take no more from its shared receive queue.
    LastWqeReached(u32),
    /// A completion queue overran, and is of no more use.
    CqFailed,
    /// A shared receive queue is of no more use.
    SrqFailed,
    /// The device is of no more use.
    DeviceFailed,
    /// This port lost its link.
    PortDown(u8),
    /// This port became active.
    PortUp(u8),
    /// Another `IBV_EVENT_` type.
    Other(u32),
}

impl AsyncEvent {
    /// The library's words for it.
    pub fn text(self) -> &'static str {
        let kind = match self {
            Self::Other(kind) => kind,
            Self::QpFailed(_) => IBV_EVENT_QP_FATAL,
            Self::LastWqeReached(_) => IBV_EVENT_QP_LAST_WQE_REACHED,
            Self::CqFailed => IBV_EVENT_CQ_ERR,
            Self::SrqFailed => IBV_EVENT_SRQ_ERR,
            Self::DeviceFailed => IBV_EVENT_DEVICE_FATAL,
            Self::PortDown(_) => IBV_EVENT_PORT_ERR,
            Self::PortUp(_) => IBV_EVENT_PORT_ACTIVE,
        };
        // SAFETY: it gives a static string for any number.
        Verbs::get().map_or("unknown", |verbs| unsafe { text((verbs.ibv_event_type_str)(kind)) })
    }
}

impl fmt::Display for AsyncEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.text())
    }
}

/// An open device. It is readable while it has an event. Ports count from one.
#[derive(Debug)]
pub struct Context {
    pub(super) raw: Handle<RawContext>,
    pub(super) verbs: &'static Verbs,
}

impl Context {
    /// The device's limits.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn query_device(&self) -> io::Result<DeviceAttr> {
        let mut attributes = DeviceAttr::ZERO;
        // SAFETY: the context is open, and the call writes only `attributes`.
        check(unsafe { (self.verbs.ibv_query_device)(self.raw.get(), &mut attributes) })?;
        Ok(attributes)
    }

    /// A port's state and limits.
    ///
    /// # Errors
    /// If there is no such port.
    pub fn query_port(&self, port: u8) -> io::Result<PortAttr> {
        let mut attributes = PortAttr::ZERO;
        // SAFETY: the context is open, and the call writes only `attributes`.
        check(unsafe { (self.verbs.ibv_query_port)(self.raw.get(), port, &mut attributes) })?;
        Ok(attributes)
    }

    /// The valid entries of a port's table of [`PortAttr::gid_tbl_len`] addresses, as far as a route can name
    /// them: the first 256.
    pub fn gids(&self, port: u8, table_len: i32) -> Vec<GidEntry> {
        (0..=u8::MAX)
            .take_while(|&index| i32::from(index) < table_len)
            .filter_map(|index| self.gid(port, index))
            .collect()
    }

    fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let (query, mut entry) = (self.verbs._ibv_query_gid_ex, RawGidEntry::ZERO);
        // SAFETY: the context is open, and the call writes only `entry`, whose size it is told.
        let code = unsafe {
            query(self.raw.get(), port.into(), index.into(), &mut entry, 0, size_of::<RawGidEntry>())
        };
        let kind = match entry.gid_type {
            IBV_GID_TYPE_IB => GidKind::Ib,
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => return None,
        };
        // An unused InfiniBand entry may come as a subnet prefix with no GUID.
        let unused = entry.gid == Gid::ZERO || (kind == GidKind::Ib && entry.gid.raw[8..] == [0; 8]);
        (code == 0 && !unused).then_some(GidEntry {
            gid: entry.gid.raw,
            index,
            kind,
            ifindex: entry.ndev_ifindex,
        })
    }

    /// An entry of a port's table of partition keys, in host order.
    ///
    /// # Errors
    /// If there is no such entry.
    pub fn pkey(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the call writes only `key`.
        check(unsafe { (self.verbs.ibv_query_pkey)(self.raw.get(), port, index.into(), &mut key) })?;
        Ok(u16::from_be(key))
    }

    /// The next event, already acknowledged, if there is one.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        let mut raw = RawAsyncEvent::ZERO;
        // SAFETY: the context is open, and the call writes only `raw`.
        if unsafe { (self.verbs.ibv_get_async_event)(self.raw.get(), &mut raw) } != 0 {
            return None;
        }
        // SAFETY: the type says which member is set. A queue pair outlives its unacknowledged events.
        let event = unsafe {
            match raw.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    AsyncEvent::QpFailed((*raw.element.qp).qp_num)
                }
                IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastWqeReached((*raw.element.qp).qp_num),
                IBV_EVENT_CQ_ERR => AsyncEvent::CqFailed,
                IBV_EVENT_SRQ_ERR => AsyncEvent::SrqFailed,
                IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
                IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(raw.element.port_num as u8),
                IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortUp(raw.element.port_num as u8),
                kind => AsyncEvent::Other(kind),
            }
        };
        // SAFETY: the event came from the library, and is acknowledged once.
        unsafe { (self.verbs.ibv_ack_async_event)(&mut raw) };
        Some(event)
    }

    /// One of the provider's functions.
    pub(super) fn operation<F>(&self, pick: impl FnOnce(&ContextOps) -> Option<F>) -> io::Result<F> {
        // SAFETY: the context is open, and its table does not change after that.
        pick(unsafe { &(*self.raw.get()).ops }).ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each child held a reference, so none is left.
        unsafe { (self.verbs.ibv_close_device)(self.raw.get()) };
    }
}
