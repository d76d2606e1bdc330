//! The kernel's connection manager, for queue pairs that the caller makes and moves itself.
//!
//! | Active side | Passive side |
//! |---|---|
//! | [`Id::resolve_address`], then `AddressResolved` | [`Id::bind`], [`Id::listen`] |
//! | [`Id::resolve_route`], then `RouteResolved` | |
//! | [`Id::connect`] | `ConnectRequest`: move the queue pair as [`Id::qp_attr`] says, [`Id::accept`] |
//! | `ConnectResponse`: move the queue pair likewise, [`Id::establish`] | `Established` |

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use rustix::net::SocketAddrAny;

use super::abi::*;
use super::library::Cm;
use super::{Handle, check, prepare_descriptor, text};

/// What happened to an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// The id now has a device and a port.
    AddressResolved,
    /// No device reaches the address.
    AddressError,
    /// The id may connect.
    RouteResolved,
    /// The fabric gave no path.
    RouteError,
    /// A peer asks a listener for a connection.
    ConnectRequest,
    /// The peer accepted.
    ConnectResponse,
    /// The handshake failed.
    ConnectError,
    /// The peer did not answer.
    Unreachable,
    /// The peer, or its kernel, refused.
    Rejected,
    /// The active side confirmed the connection.
    Established,
    /// Either side ended the connection.
    Disconnected,
    /// The device is going away, and waits for the id to be dropped.
    DeviceRemoved,
    /// Another `RDMA_CM_EVENT_` type.
    Other(u32),
}

impl EventKind {
    fn new(kind: u32) -> Self {
        match kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => Self::AddressResolved,
            RDMA_CM_EVENT_ADDR_ERROR => Self::AddressError,
            RDMA_CM_EVENT_ROUTE_RESOLVED => Self::RouteResolved,
            RDMA_CM_EVENT_ROUTE_ERROR => Self::RouteError,
            RDMA_CM_EVENT_CONNECT_REQUEST => Self::ConnectRequest,
            RDMA_CM_EVENT_CONNECT_RESPONSE => Self::ConnectResponse,
            RDMA_CM_EVENT_CONNECT_ERROR => Self::ConnectError,
            RDMA_CM_EVENT_UNREACHABLE => Self::Unreachable,
            RDMA_CM_EVENT_REJECTED => Self::Rejected,
            RDMA_CM_EVENT_ESTABLISHED => Self::Established,
            RDMA_CM_EVENT_DISCONNECTED => Self::Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => Self::DeviceRemoved,
            other => Self::Other(other),
        }
    }
}

/// One side's terms for a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Param {
    /// The number of its queue pair.
    pub qp_num: u32,
    /// How many of the other side's reads it serves at once.
    pub responder_resources: u8,
    /// How many reads it has under way at once.
    pub initiator_depth: u8,
    /// How often a packet is sent again, at most 7. The active side decides for both.
    pub retry_count: u8,
    /// How often the other side tries again when this one has no buffer. 7 is for ever.
    pub rnr_retry_count: u8,
    /// Whether its queue pair shares a receive queue.
    pub srq: bool,
    /// Bytes for the other side.
    pub private_data: [u8; 16],
}

impl Param {
    /// # Safety
    /// Its private data is readable.
    unsafe fn new(raw: &ConnParam) -> Self {
        let ConnParam { qp_num, responder_resources, initiator_depth, retry_count, rnr_retry_count, .. } =
            *raw;
        let has_data = !raw.private_data.is_null() && raw.private_data_len >= 16;
        // SAFETY: the caller's promise, and the length has been checked.
        let private_data = has_data.then(|| unsafe { raw.private_data.cast::<[u8; 16]>().read() });
        let private_data = private_data.unwrap_or_default();
        Self {
            qp_num,
            responder_resources,
            initiator_depth,
            retry_count,
            rnr_retry_count,
            srq: raw.srq != 0,
            private_data,
        }
    }

    fn raw(&self) -> ConnParam {
        ConnParam {
            qp_num: self.qp_num,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            srq: self.srq.into(),
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: 16,
            ..ConnParam::ZERO
        }
    }
}

/// An event that has been acknowledged.
#[derive(Debug)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The library's name for that.
    pub text: &'static str,
    /// Zero, a negative error number, or InfiniBand's reason for a rejection.
    pub status: i32,
    /// The id's token. A request has its listener's.
    pub token: u64,
    /// For a request, the new connection, with its listener's token. Dropping it rejects the request.
    pub id: Option<Id>,
    /// For a request or a response, the peer's terms. The two depths come swapped, for use on this side.
    pub peer: Param,
}

/// Where the events of some ids arrive. It is readable while it has one.
#[derive(Debug)]
pub struct Channel {
    raw: Handle<RawEventChannel>,
    cm: &'static Cm,
}

impl Channel {
    /// A channel with no ids.
    ///
    /// # Errors
    /// `NotFound`, with the name, if the library or one of its symbols is missing. `ENODEV` if the kernel has
    /// no connection manager or no device.
    pub fn new() -> io::Result<Arc<Self>> {
        let cm = Cm::get()?;
        // SAFETY: it takes no argument.
        let channel = Self { raw: Handle::new(unsafe { (cm.rdma_create_event_channel)() })?, cm };
        prepare_descriptor(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// The next event, if there is one.
    pub fn next_event(self: &Arc<Self>) -> Option<Event> {
        let mut raw = null_mut();
        // SAFETY: the channel is alive, and the call writes only `raw`.
        if unsafe { (self.cm.rdma_get_cm_event)(self.raw.get(), &mut raw) } != 0 {
            return None;
        }
        // SAFETY: the event and its id live until the acknowledgement, which comes last. A request's id
        // is new, so it has no other owner.
        unsafe {
            let RawCmEvent { id, event, status, param, .. } = raw.read();
            let kind = EventKind::new(event);
            let event = Event {
                kind,
                text: text((self.cm.rdma_event_str)(event)),
                status,
                token: token_of(id).load(Ordering::Relaxed).addr() as u64,
                id: if kind == EventKind::ConnectRequest { Id::own(id, self).ok() } else { None },
                peer: Param::new(&param),
            };
            (self.cm.rdma_ack_cm_event)(raw);
            Some(event)
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: each id held a reference, so none is left.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.raw.get()) }
    }
}

/// # Safety
/// The id must live for `'a`.
unsafe fn token_of<'a>(id: *mut RawCmId) -> &'a AtomicPtr<c_void> {
    // SAFETY: the caller's promise. The field is the user's, and we reach it only through here.
    unsafe { AtomicPtr::from_ptr(&raw mut (*id).context) }
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}

/// A listener, or one end of a reliable connection. Dropping it ends either, and discards its events.
///
/// Reading an event updates the id inside the library, so use the id on the thread that reads its channel.
#[derive(Debug)]
pub struct Id {
    raw: Handle<RawCmId>,
    channel: Arc<Channel>,
    _not_sync: PhantomData<Cell<()>>,
}

impl Id {
    /// An id whose events come to `channel` and carry `token`.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn new(channel: &Arc<Channel>, token: u64) -> io::Result<Self> {
        let (mut raw, token) = (null_mut(), ptr::without_provenance_mut(token as usize));
        // SAFETY: the channel is alive, the token is never followed, and the call writes only `raw`.
        check(unsafe { (channel.cm.rdma_create_id)(channel.raw.get(), &mut raw, token, RDMA_PS_TCP) })?;
        Self::own(raw, channel)
    }

    fn own(raw: *mut RawCmId, channel: &Arc<Channel>) -> io::Result<Self> {
        Ok(Self { raw: Handle::new(raw)?, channel: channel.clone(), _not_sync: PhantomData })
    }

    /// Changes the token of the events that have not been read yet.
    pub fn set_token(&self, token: u64) {
        // SAFETY: the id is alive.
        unsafe { token_of(self.raw.get()) }
            .store(ptr::without_provenance_mut(token as usize), Ordering::Relaxed);
    }

    /// Sets the traffic class or service level of the next route, or of a listener's children.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn set_type_of_service(&self, mut service: u8) -> io::Result<()> {
        let (set, service) = (self.channel.cm.rdma_set_option, (&raw mut service).cast());
        // SAFETY: the id is alive, and the option is one byte long.
        check(unsafe { set(self.raw.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, service, 1) })
    }

    /// Takes a local address. Port zero asks for any that is free.
    ///
    /// # Errors
    /// If the port is taken, or no device has the address.
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let address = SocketAddrAny::from(address);
        // SAFETY: the id is alive, and the address is as long as its family says.
        check(unsafe { (self.channel.cm.rdma_bind_addr)(self.raw.get(), address.as_ptr().cast()) })
    }

    /// Listens, with the longest backlog that the system allows.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { (self.channel.cm.rdma_listen)(self.raw.get(), 0) })
    }

    /// The port of its local address, or zero.
    pub fn port(&self) -> u16 {
        // SAFETY: the id is alive.
        u16::from_be(unsafe { (self.channel.cm.rdma_get_src_port)(self.raw.get()) })
    }

    /// Starts looking for the device that reaches `destination`.
    ///
    /// # Errors
    /// If no device has `source`, or the kernel refuses.
    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let (source, destination) = (source.map(SocketAddrAny::from), SocketAddrAny::from(destination));
        let (from, to) =
            (source.as_ref().map_or(null(), |source| source.as_ptr().cast()), destination.as_ptr().cast());
        // SAFETY: the id is alive, and each address is as long as its family says.
        check(unsafe { (self.channel.cm.rdma_resolve_addr)(self.raw.get(), from, to, milliseconds(timeout)) })
    }

    /// Starts looking for a path to the resolved address.
    ///
    /// # Errors
    /// If no address is resolved.
    pub fn resolve_route(&self, timeout: Duration) -> io::Result<()> {
        self.device().ok_or_else(|| io::Error::from_raw_os_error(libc::EINVAL))?;
        // SAFETY: the id is alive, and has the device that the library looks at.
        check(unsafe { (self.channel.cm.rdma_resolve_route)(self.raw.get(), milliseconds(timeout)) })
    }

    fn device(&self) -> Option<*mut RawDevice> {
        // SAFETY: the id is alive, and keeps the library's own context open once it has one.
        unsafe {
            let context = (*self.raw.get()).verbs;
            (!context.is_null()).then(|| (*context).device)
        }
    }

    /// The name of its device, once it has one.
    pub fn device_name(&self) -> Option<&str> {
        // SAFETY: the id keeps the device, whose name is terminated and never changes.
        self.device().map(|device| unsafe { text((&raw const (*device).name).cast()) })
    }

    /// The port of its device, or zero.
    pub fn port_number(&self) -> u8 {
        // SAFETY: the id is alive.
        unsafe { (*self.raw.get()).port_num }
    }

    /// The attributes and the mask that take a queue pair to an `IBV_QPS_` state for this connection.
    ///
    /// # Errors
    /// If the handshake has not come far enough to know them.
    pub fn qp_attr(&self, state: u32) -> io::Result<(QpAttr, u32)> {
        let (mut attributes, mut mask) = (QpAttr { qp_state: state, ..QpAttr::ZERO }, 0);
        // SAFETY: the id is alive, and the call writes only `attributes` and `mask`.
        check(unsafe { (self.channel.cm.rdma_init_qp_attr)(self.raw.get(), &mut attributes, &mut mask) })?;
        Ok((attributes, mask))
    }

    /// Sends a request along the resolved route.
    ///
    /// # Errors
    /// If there is none, or the depths exceed the device's.
    pub fn connect(&self, terms: &Param) -> io::Result<()> {
        // SAFETY: the id is alive, and the terms point to nothing.
        check(unsafe { (self.channel.cm.rdma_connect)(self.raw.get(), &mut terms.raw()) })
    }

    /// Accepts the request that made this id.
    ///
    /// # Errors
    /// If the request was withdrawn, or the depths exceed the device's.
    pub fn accept(&self, terms: &Param) -> io::Result<()> {
        // SAFETY: the id is alive, and the terms point to nothing.
        check(unsafe { (self.channel.cm.rdma_accept)(self.raw.get(), &mut terms.raw()) })
    }

    /// Confirms the connection after the peer's response.
    ///
    /// # Errors
    /// If there was none, or the peer has given up.
    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { (self.channel.cm.rdma_establish)(self.raw.get()) })
    }

    /// Refuses a request or a response.
    ///
    /// # Errors
    /// If there is neither.
    pub fn reject(&self) -> io::Result<()> {
        // SAFETY: the id is alive, and there is no private data.
        check(unsafe { (self.channel.cm.rdma_reject)(self.raw.get(), null(), 0) })
    }

    /// Ends the connection, or answers the peer's ending it. The queue pair stays as it is.
    ///
    /// # Errors
    /// If there is no connection.
    pub fn disconnect(&self) -> io::Result<()> {
        self.device().ok_or_else(|| io::Error::from_raw_os_error(libc::EINVAL))?;
        // SAFETY: the id is alive, and has the device that the library looks at.
        check(unsafe { (self.channel.cm.rdma_disconnect)(self.raw.get()) })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is ours, and every event that was read is acknowledged.
        unsafe { (self.channel.cm.rdma_destroy_id)(self.raw.get()) };
    }
}
