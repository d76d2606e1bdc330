//! Peers and connections.

use std::ffi::{c_char, c_int, c_void};

use doorbell::raw::{self, Engine, Started};
use doorbell::{Admission, ErrorKind, Peer, Queue};

use crate::guard::{self, Outcome, array, on, required, timeout};
use crate::requests::record_or_wait;
use crate::{Address, Endpoint, Request};

/// In place of the number of a shared receive queue: only receives that name the peer match its messages.
pub const DOORBELL_OWN_QUEUE: u32 = 0xFFFF_FFFF;

/// What travels with a request for a connection, or with the answer.
#[repr(C)]
pub struct PrivateData {
    /// How many of the bytes count.
    pub length: usize,
    /// The bytes.
    pub bytes: [u8; 96],
}

impl From<&[u8]> for PrivateData {
    fn from(data: &[u8]) -> Self {
        let mut bytes = [0; doorbell::MAX_PRIVATE_DATA];
        bytes[..data.len()].copy_from_slice(data);
        Self { length: data.len(), bytes }
    }
}

/// Someone who has asked a listener for a connection, and waits to be accepted or rejected.
#[repr(C)]
pub struct Caller {
    /// For `doorbell_accept` or `doorbell_reject`.
    pub handle: u32,
    /// The port that it called.
    pub port: u32,
    /// What it sent along.
    pub private_data: PrivateData,
}

fn receive_queue(number: u32) -> Queue {
    if number == DOORBELL_OWN_QUEUE { Queue::Own } else { Queue::Shared(number) }
}

fn waiting(handle: u32) -> Outcome<raw::Caller> {
    raw::Caller::from_bits(handle).ok_or(ErrorKind::UnknownPeer)
}

unsafe fn bytes<'a>(start: *const c_void, length: usize) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's bytes are valid.
    array(start.cast(), length).map(|bytes| unsafe { &*bytes })
}

/// Learns an address, and yields its handle, which is never zero. The connection is made on first use by
/// either side. An address has one handle, and the endpoint's own is a peer like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_add(
    endpoint: *mut Endpoint,
    address: *const Address,
    peer: *mut u32,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            required(peer)?.write(driver.engine().add_peer(&Address::read(address)?)?.bits());
            Ok(())
        })
    }
}

/// Gives a handle up, without waiting. Its connection ends once the sends on it have finished, and its
/// messages that were not received are dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_remove(endpoint: *mut Endpoint, peer: u32) -> c_int {
    // SAFETY: the common terms.
    unsafe { on(endpoint, |driver| driver.engine().remove_peer(guard::peer(peer)?)) }
}

/// Yields the static name of the link behind a peer's path number `index`, quickest first, such as `"shm"`.
/// It is null beyond the last, and unless the peer is connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_path(
    endpoint: *mut Endpoint,
    peer: u32,
    index: usize,
    link: *mut *const c_char,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            required(link)?.write(
                driver
                    .engine()
                    .paths(guard::peer(peer)?)?
                    .nth(index)
                    .map_or(std::ptr::null(), |name| name.as_ptr()),
            );
            Ok(())
        })
    }
}

/// What the peer sent with its request, acceptance or rejection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_private_data(
    endpoint: *mut Endpoint,
    peer: u32,
    data: *mut PrivateData,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            required(data)?.write(driver.engine().private_data(guard::peer(peer)?)?.into());
            Ok(())
        })
    }
}

/// Starts an operation that concerns a whole connection.
unsafe fn on_peer(
    endpoint: *mut Endpoint,
    peer: u32,
    request: *mut Request,
    start: fn(&mut Engine, Peer) -> Outcome<Started>,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let started = start(driver.engine(), guard::peer(peer)?)?;
            record_or_wait(driver, request, started)
        })
    }
}

/// Connects now if need be, and is over when the connection is made. A null `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_connected(
    endpoint: *mut Endpoint,
    peer: u32,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe { on_peer(endpoint, peer, request, Engine::established) }
}

/// Is over when the connection ends: with success if one side disconnected, and otherwise with the cause.
/// A null `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_watch(
    endpoint: *mut Endpoint,
    peer: u32,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe { on_peer(endpoint, peer, request, Engine::ended) }
}

/// Ends a connection once the operations on it have finished and the peer has agreed. Messages that have
/// arrived can still be received. A null `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_peer_disconnect(
    endpoint: *mut Endpoint,
    peer: u32,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe { on_peer(endpoint, peer, request, Engine::disconnect) }
}

/// Takes requests for connections on a port, which is any number but zero: from holders of the endpoint's
/// address, or with `admit_anyone` also from those who lack its secret.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_listen(endpoint: *mut Endpoint, port: u32, admit_anyone: bool) -> c_int {
    let admission = if admit_anyone { Admission::Anyone } else { Admission::AddressHolders };
    // SAFETY: the common terms.
    unsafe { on(endpoint, |driver| driver.engine().listen(port, admission)) }
}

/// Stops listening. Those who have asked already are still reported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_stop_listening(endpoint: *mut Endpoint, port: u32) -> c_int {
    // SAFETY: the common terms.
    unsafe { on(endpoint, |driver| driver.engine().stop_listening(port)) }
}

/// Waits up to `timeout_ns` for the next caller to any port. Otherwise `DOORBELL_TIMED_OUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_next_caller(
    endpoint: *mut Endpoint,
    timeout_ns: i64,
    caller: *mut Caller,
) -> c_int {
    let next = |engine: &mut Engine| {
        Ok(engine.next_caller()?.map(|(caller, port, data)| Caller {
            handle: caller.bits(),
            port,
            private_data: data.into(),
        }))
    };
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            required(caller)?.write(driver.look(timeout(timeout_ns), next)?);
            Ok(())
        })
    }
}

/// Accepts a caller onto a shared receive queue or `DOORBELL_OWN_QUEUE`, and yields its peer handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_accept(
    endpoint: *mut Endpoint,
    caller: u32,
    queue: u32,
    private_data: *const c_void,
    length: usize,
    peer: *mut u32,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            required(peer)?.write(
                driver
                    .engine()
                    .accept(waiting(caller)?, receive_queue(queue), bytes(private_data, length)?)?
                    .bits(),
            );
            Ok(())
        })
    }
}

/// Refuses a caller, who gets `DOORBELL_REJECTED` and this private data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_reject(
    endpoint: *mut Endpoint,
    caller: u32,
    private_data: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the common terms.
    unsafe { on(endpoint, |driver| driver.engine().reject(waiting(caller)?, bytes(private_data, length)?)) }
}

/// Asks a listener for a new connection, without waiting, and yields its peer handle. Sends may be posted
/// at once, and `doorbell_peer_connected` tells how the request ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_connect(
    endpoint: *mut Endpoint,
    address: *const Address,
    port: u32,
    queue: u32,
    private_data: *const c_void,
    length: usize,
    peer: *mut u32,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (out, address, data) =
                (required(peer)?, Address::read(address)?, bytes(private_data, length)?);
            driver
                .engine()
                .connect(&address, port, receive_queue(queue), data)
                .map(|peer| out.write(peer.bits()))
        })
    }
}
