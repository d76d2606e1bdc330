//! Error codes and their texts.

use std::cell::Cell;
use std::ffi::{c_char, c_int};

use doorbell::ErrorKind;

/// What every fallible call returns, as an `int`. The numbers never change.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Code {
    /// Success.
    DoorbellOk = 0,
    /// The message was longer than the buffer. The status has its true length.
    DoorbellTruncated = 1,
    /// The operation was cancelled.
    DoorbellCancelled = 2,
    /// The peer died, or a path to it broke.
    DoorbellPeerLost = 3,
    /// One side ended the connection.
    DoorbellDisconnected = 4,
    /// No link leads to the address, or nobody is there.
    DoorbellUnreachable = 5,
    /// The listener's owner refused the connection.
    DoorbellRejected = 6,
    /// Nobody listens on the port.
    DoorbellNoListener = 7,
    /// The address does not hold the peer's secret.
    DoorbellWrongSecret = 8,
    /// The peer speaks another version of the protocol.
    DoorbellWrongVersion = 9,
    /// The peer broke the protocol.
    DoorbellProtocol = 10,
    /// No region has the key, or the region does not allow the access.
    DoorbellAccessDenied = 11,
    /// The access reaches outside the region.
    DoorbellOutOfBounds = 12,
    /// An atomic word is not aligned to its size.
    DoorbellMisaligned = 13,
    /// The peer handle is stale or was never issued.
    DoorbellUnknownPeer = 14,
    /// The request or claim is stale or was never issued.
    DoorbellUnknownRequest = 15,
    /// `max_requests` is reached.
    DoorbellTooManyRequests = 16,
    /// `max_peers` is reached, here or at the peer.
    DoorbellTooManyPeers = 17,
    /// `max_regions` is reached.
    DoorbellTooManyRegions = 18,
    /// `max_listeners` is reached.
    DoorbellTooManyListeners = 19,
    /// The key or port is taken.
    DoorbellInUse = 20,
    /// A pointer is null, or an argument is outside what the call accepts.
    DoorbellInvalidArgument = 21,
    /// The bytes are not an address.
    DoorbellInvalidAddress = 22,
    /// Lent memory is too small.
    DoorbellMemoryTooSmall = 23,
    /// A link cannot do that right now.
    DoorbellBusy = 24,
    /// The time ran out first.
    DoorbellTimedOut = 25,
    /// The operating system refused a resource.
    DoorbellSystem = 26,
    /// A setting has a value that it does not accept.
    DoorbellInvalidSetting = 27,
    /// The handle was inherited through `fork`.
    DoorbellForked = 28,
    /// The library found a bug in itself. The endpoint can only be freed.
    DoorbellPanicked = 29,
}

/// A static description of a code.
#[unsafe(no_mangle)]
pub extern "C" fn doorbell_strerror(code: c_int) -> *const c_char {
    let kind = u8::try_from(code).ok().and_then(ErrorKind::from_code);
    kind.map_or(if code == 0 { c"success" } else { c"unknown error" }, ErrorKind::text).as_ptr()
}

thread_local! {
    /// Plain bytes, so that the thread has no destructor to run after the library is unloaded.
    static DETAIL: Cell<[u8; 512]> = const { Cell::new([0; 512]) };
}

/// The full message of this thread's last failure to make, set or close something, such as which setting
/// was wrong and what it accepts. It is valid until the thread's next such failure.
#[unsafe(no_mangle)]
pub extern "C" fn doorbell_last_error() -> *const c_char {
    DETAIL.with(|detail| detail.as_ptr().cast())
}

/// Keeps an error's message for `doorbell_last_error`.
pub(crate) fn remember(error: doorbell::Error) -> ErrorKind {
    let (text, mut detail) = (error.to_string(), [0; 512]);
    let len = text.floor_char_boundary(detail.len() - 1);
    detail[..len].copy_from_slice(&text.as_bytes()[..len]);
    DETAIL.set(detail);
    error.kind()
}
