//! Why a call was refused or an operation failed.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// Why a call was refused or an operation failed.
///
/// The numbers travel between peers and are the C API's error codes. They are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, TryFromBytes, thiserror::Error)]
#[error("{}", self.text().to_str().unwrap_or_default())]
#[repr(u8)]
#[non_exhaustive]
pub enum Error {
    /// The message was longer than the buffer. The status has its true length.
    Truncated = 1,
    /// The operation was cancelled.
    Cancelled = 2,
    /// The peer died, or a path to it broke.
    PeerLost = 3,
    /// One side ended the connection.
    Disconnected = 4,
    /// No link leads to the address, or nobody is there.
    Unreachable = 5,
    /// The listener's owner refused the connection.
    Rejected = 6,
    /// Nobody listens on the port.
    NoListener = 7,
    /// The address does not hold the peer's secret.
    WrongSecret = 8,
    /// The peer speaks another version of the protocol.
    WrongVersion = 9,
    /// The peer broke the protocol.
    Protocol = 10,
    /// No region has the key, or the region does not allow the access.
    AccessDenied = 11,
    /// The access reaches outside the region.
    OutOfBounds = 12,
    /// An atomic word is not aligned to its size.
    Misaligned = 13,
    /// The peer handle is stale or was never issued.
    UnknownPeer = 14,
    /// The request or claim is stale or was never issued.
    UnknownRequest = 15,
    /// Every request slot is in use.
    TooManyRequests = 16,
    /// Every peer slot is in use, here or at the peer.
    TooManyPeers = 17,
    /// Every region slot is in use.
    TooManyRegions = 18,
    /// Every listener slot is in use.
    TooManyListeners = 19,
    /// The key or port is taken.
    InUse = 20,
    /// An argument is outside what the call accepts.
    InvalidArgument = 21,
    /// The bytes are not an address.
    InvalidAddress = 22,
    /// The lent memory is smaller than the capacity needs.
    MemoryTooSmall = 23,
    /// The link cannot do that right now. The engine retries by itself.
    Busy = 24,
    /// The deadline passed.
    TimedOut = 25,
    /// The operating system refused a resource.
    System = 26,
    /// A setting has a value that it does not accept.
    InvalidSetting = 27,
    /// The handle was inherited through `fork`.
    Forked = 28,
    /// The library found a bug in itself, and the handle is unusable.
    Panicked = 29,
}

impl Error {
    /// The error with this number.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::try_read_from_bytes(&[code]).ok()
    }

    /// A description, in the form that C callers need.
    pub const fn text(self) -> &'static core::ffi::CStr {
        match self {
            Self::Truncated => c"the message is longer than the buffer",
            Self::Cancelled => c"the operation was cancelled",
            Self::PeerLost => c"the peer was lost",
            Self::Disconnected => c"the connection was closed",
            Self::Unreachable => c"the peer cannot be reached",
            Self::Rejected => c"the peer rejected the connection",
            Self::NoListener => c"nobody listens on that port",
            Self::WrongSecret => c"the address does not hold the peer's secret",
            Self::WrongVersion => c"the peer speaks another protocol version",
            Self::Protocol => c"the peer broke the protocol",
            Self::AccessDenied => c"no region with that key allows the access",
            Self::OutOfBounds => c"the access is outside the region",
            Self::Misaligned => c"the atomic word is not aligned to its size",
            Self::UnknownPeer => c"the peer handle is stale or invalid",
            Self::UnknownRequest => c"the request is stale or invalid",
            Self::TooManyRequests => c"too many requests are outstanding (max_requests)",
            Self::TooManyPeers => c"too many peers (max_peers)",
            Self::TooManyRegions => c"too many regions (max_regions)",
            Self::TooManyListeners => c"too many listeners (max_listeners)",
            Self::InUse => c"the key or port is in use",
            Self::InvalidArgument => c"an argument is invalid",
            Self::InvalidAddress => c"the bytes are not a Doorbell address",
            Self::MemoryTooSmall => c"the lent memory is too small",
            Self::Busy => c"the link is busy",
            Self::TimedOut => c"the deadline passed",
            Self::System => c"the operating system refused a resource",
            Self::InvalidSetting => c"a setting is invalid",
            Self::Forked => c"the handle belongs to the parent process",
            Self::Panicked => c"an internal error made the handle unusable",
        }
    }
}

/// A `Result<(), Error>` in one byte, zero for success, fit for tables and frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Outcome(u8);

impl Outcome {
    /// Success.
    pub const OK: Self = Self(0);

    /// Zero, or the error's number.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// As a `Result`. An unknown number can only have come from a faulty peer.
    #[inline]
    pub fn result(self) -> Result<(), Error> {
        match self.0 {
            0 => Ok(()),
            code => Err(Error::from_code(code).unwrap_or(Error::Protocol)),
        }
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self(error as u8)
    }
}

impl From<Result<(), Error>> for Outcome {
    fn from(result: Result<(), Error>) -> Self {
        result.map_or_else(Self::from, |()| Self::OK)
    }
}
