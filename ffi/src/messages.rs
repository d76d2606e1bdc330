//! Sends, receives and probes.
//!
//! The four plain calls try the engine's inlined short path, and jump to a second function for all else.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use doorbell::raw::{self, Buffer, Claim, Piece, Started};
use doorbell::{ErrorKind, Label, Match, Peer, Until};
use libc::iovec;

use crate::guard::{Outcome, array, attempt, on, peer, required, short, sized, timeout};
use crate::requests::{Report, record, record_or_wait};
use crate::{Endpoint, Request, Status};

/// In place of a peer: a receive from any source.
pub const DOORBELL_ANY_PEER: u32 = 0;

/// The message is untagged. For a receive from any source, `tag` is then the number of the shared queue.
pub const DOORBELL_UNTAGGED: u32 = 1;
/// The message carries `data`.
pub const DOORBELL_WITH_DATA: u32 = 2;
/// The send is over only when the peer's endpoint has the whole message.
pub const DOORBELL_UNTIL_DELIVERED: u32 = 4;
/// The send is over only when a receive has matched it.
pub const DOORBELL_UNTIL_MATCHED: u32 = 8;

/// Packs or unpacks exactly the `length` bytes from `offset` in a message, at `bytes`. Fragments may be
/// unpacked in any order. It must not call into the endpoint.
pub type Packer =
    Option<unsafe extern "C" fn(context: *mut c_void, offset: usize, bytes: *mut u8, length: usize)>;

/// Everything about a send, a receive or a probe. Zero is the default of each field.
#[repr(C)]
pub struct Message {
    /// `sizeof(doorbell_message)`.
    pub struct_size: usize,
    /// The other side, or for a receive `DOORBELL_ANY_PEER`.
    pub peer: u32,
    /// `DOORBELL_UNTAGGED` and, for a send, its siblings.
    pub flags: u32,
    /// The tag.
    pub tag: u64,
    /// The bits of the tag that a receive does not compare.
    pub ignore: u64,
    /// A send's immediate data.
    pub data: u64,
    /// The bytes, or the context of `packer`.
    pub buffer: *mut c_void,
    /// Their length.
    pub length: usize,
    /// If set, the pieces of the message, in place of `buffer` and `length`. The array must stay valid
    /// until the operation is over.
    pub pieces: *const iovec,
    /// How many there are.
    pub piece_count: usize,
    /// If set, it produces or consumes the `length` bytes.
    pub packer: Packer,
}

const _: () = assert!(
    size_of::<iovec>() == size_of::<Piece>()
        && std::mem::offset_of!(iovec, iov_len) == std::mem::offset_of!(Piece, len)
);

#[inline(always)]
pub(crate) fn contiguous(start: *const c_void, length: usize) -> Outcome<Buffer> {
    array(start.cast::<u8>(), length).map(|bytes| Buffer::contiguous(bytes.cast(), length))
}

/// A short path leaves the odd cases to the guarded one.
#[inline(always)]
fn short_buffer(start: *const c_void, length: usize) -> Option<Buffer> {
    (!start.is_null()).then_some(Buffer::contiguous(start.cast_mut().cast(), length))
}

#[inline(always)]
fn narrowed(pattern: Match, source: u32) -> Outcome<Match> {
    if source == DOORBELL_ANY_PEER { Ok(pattern) } else { Ok(pattern.from(peer(source)?)) }
}

impl Message {
    unsafe fn bytes(&self) -> Outcome<Buffer> {
        match (self.packer, self.pieces.is_null()) {
            (None, true) if self.piece_count == 0 => contiguous(self.buffer, self.length),
            (Some(packer), true) => Ok(Buffer::packed(packer, self.buffer, self.length)),
            (None, false) => {
                // SAFETY: the caller's array is valid, and the layouts are asserted to be the same.
                let pieces = unsafe { &*array(self.pieces.cast::<Piece>(), self.piece_count)? };
                pieces.iter().try_for_each(|piece| array(piece.start, piece.len).map(drop))?;
                Buffer::scattered(pieces).ok_or(ErrorKind::InvalidArgument)
            }
            _ => Err(ErrorKind::InvalidArgument),
        }
    }

    fn label(&self) -> Outcome<Label> {
        let label =
            if self.flags & DOORBELL_UNTAGGED == 0 { Label::tag(self.tag) } else { Label::untagged() };
        let label = if self.flags & DOORBELL_WITH_DATA == 0 { label } else { label.with_data(self.data) };
        match self.flags & !(DOORBELL_UNTAGGED | DOORBELL_WITH_DATA) {
            0 => Ok(label),
            DOORBELL_UNTIL_DELIVERED => Ok(label.until(Until::Delivered)),
            DOORBELL_UNTIL_MATCHED => Ok(label.until(Until::Matched)),
            _ => Err(ErrorKind::InvalidArgument),
        }
    }

    fn pattern(&self) -> Outcome<Match> {
        match (self.flags, u32::try_from(self.tag)) {
            (0, _) => narrowed(Match::tag(self.tag).ignoring(self.ignore), self.peer),
            (DOORBELL_UNTAGGED, Ok(queue)) => narrowed(Match::shared_queue(queue), self.peer),
            _ => Err(ErrorKind::InvalidArgument),
        }
    }
}

#[inline(always)]
unsafe fn sent_at_once(
    endpoint: *mut Endpoint,
    to: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
) -> bool {
    // SAFETY: the common terms.
    let sent = unsafe {
        short(
            endpoint,
            #[inline(always)]
            |engine| {
                Some(engine.try_send_short(
                    Peer::from_bits(to)?,
                    Label::tag(tag),
                    short_buffer(buffer, length)?,
                ))
            },
        )
    };
    sent == Some(true)
}

/// Sends, and records the request or else waits. A few bytes on an idle device take the short way.
#[inline(never)]
unsafe extern "C" fn send(
    endpoint: *mut Endpoint,
    to: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        let sent = attempt(endpoint, |driver| {
            let message = Peer::from_bits(to).zip(short_buffer(buffer, length));
            Ok(message.is_some_and(|(to, buffer)| driver.engine().try_send_now(to, Label::tag(tag), buffer)))
        });
        if sent == Ok(true) { 0 } else { send_any(endpoint, to, buffer, length, tag, request) }
    }
}

#[inline(never)]
unsafe extern "C" fn send_any(
    endpoint: *mut Endpoint,
    to: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        let error = on(endpoint, |driver| {
            let (engine, to, label, buffer) =
                (driver.engine(), peer(to)?, Label::tag(tag), contiguous(buffer, length)?);
            let started = engine.send_any(to, &label, &buffer, !request.is_null())?;
            record_or_wait(driver, request, started)
        });
        // The request was marked as done beforehand, and must not read as a success.
        if !request.is_null() {
            (*request).status.error = error;
        }
        error
    }
}

/// Sends a tagged message, and returns when the buffer is free again. A short one then arrives even if this
/// process makes no further call. A long one waits for its receive, and the first for the connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_send(
    endpoint: *mut Endpoint,
    peer: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        if sent_at_once(endpoint, peer, buffer, length, tag) {
            0
        } else {
            send(endpoint, peer, buffer, length, tag, std::ptr::null_mut())
        }
    }
}

/// Starts to send a tagged message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_send(
    endpoint: *mut Endpoint,
    peer: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        match short(endpoint, |engine| Some(engine.has_work())) {
            Some(true) => hold_shortly(endpoint, peer, buffer, length, tag, request),
            _ => post_send_shortly(endpoint, peer, buffer, length, tag, request),
        }
    }
}

/// Adds a short message to a batch that is waiting.
#[inline(never)]
unsafe extern "C" fn hold_shortly(
    endpoint: *mut Endpoint,
    to: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        let held = short(
            endpoint,
            #[inline(always)]
            |engine| {
                let (request, buffer) = (NonNull::new(request)?, short_buffer(buffer, length)?);
                let held = engine.try_hold_short(Peer::from_bits(to)?, Label::tag(tag), buffer)?;
                record(request, Started::<()>::Pending(held));
                Some(0)
            },
        );
        held.unwrap_or_else(|| post_send_shortly(endpoint, to, buffer, length, tag, request))
    }
}

#[inline(never)]
unsafe extern "C" fn post_send_shortly(
    endpoint: *mut Endpoint,
    peer: u32,
    buffer: *const c_void,
    length: usize,
    tag: u64,
    request: *mut Request,
) -> c_int {
    let Ok(out) = required(request) else { return ErrorKind::InvalidArgument as c_int };
    // SAFETY: the common terms.
    unsafe {
        // Before the send, so that nothing is left to do after it.
        record(out, Started::Done(()));
        if sent_at_once(endpoint, peer, buffer, length, tag) {
            0
        } else {
            send(endpoint, peer, buffer, length, tag, request)
        }
    }
}

/// What a plain receive asks for.
#[inline(always)]
fn plain(source: u32, buffer: *mut c_void, length: usize, tag: u64, ignore: u64) -> Outcome<(Match, Buffer)> {
    Ok((narrowed(Match::tag(tag).ignoring(ignore), source)?, contiguous(buffer, length)?))
}

/// Receives the oldest message from `peer` whose tag equals `tag` in the bits that are not in `ignore`.
/// Returns `status->error`. `status` may be null, and is also set if the message is truncated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_recv(
    endpoint: *mut Endpoint,
    peer: u32,
    buffer: *mut c_void,
    length: usize,
    tag: u64,
    ignore: u64,
    status: *mut Status,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (pattern, buffer) = plain(peer, buffer, length, tag, ignore)?;
            let received = match driver.engine().receive(pattern, buffer)? {
                Started::Done(received) => received,
                Started::Pending(request) => driver.wait(request)?,
            };
            if !status.is_null() {
                received.report(status);
            }
            received.outcome.result()
        })
    }
}

/// Starts a receive as `doorbell_recv` describes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_recv(
    endpoint: *mut Endpoint,
    peer: u32,
    buffer: *mut c_void,
    length: usize,
    tag: u64,
    ignore: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        match short(endpoint, |engine| Some(engine.has_unexpected())) {
            Some(false) => post_recv_shortly::<false>(endpoint, peer, buffer, length, tag, ignore, request),
            _ => post_recv_shortly::<true>(endpoint, peer, buffer, length, tag, ignore, request),
        }
    }
}

/// Takes a short message that `WAITS`, or else joins the queue of receives. Apart, each needs few registers.
#[inline(never)]
unsafe extern "C" fn post_recv_shortly<const WAITS: bool>(
    endpoint: *mut Endpoint,
    source: u32,
    buffer: *mut c_void,
    length: usize,
    tag: u64,
    ignore: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        let started = short(
            endpoint,
            #[inline(always)]
            |engine| {
                let (request, buffer) = (NonNull::new(request)?, short_buffer(buffer, length)?);
                let pattern = narrowed(Match::tag(tag).ignoring(ignore), source).ok()?;
                let started = if WAITS {
                    Started::Done(engine.try_take_short(pattern, buffer)?)
                } else {
                    Started::Pending(engine.try_post(pattern, buffer)?)
                };
                record(request, started);
                Some(0)
            },
        );
        started.unwrap_or_else(|| post_recv(endpoint, source, buffer, length, tag, ignore, request))
    }
}

#[inline(never)]
unsafe extern "C" fn post_recv(
    endpoint: *mut Endpoint,
    source: u32,
    buffer: *mut c_void,
    length: usize,
    tag: u64,
    ignore: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (request, (pattern, buffer)) =
                (required(request)?, plain(source, buffer, length, tag, ignore)?);
            driver.engine().receive(pattern, buffer).map(|started| record(request, started))
        })
    }
}

/// Starts any kind of send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_send_message(
    endpoint: *mut Endpoint,
    message: *const Message,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (message, request) = (sized(message)?, required(request)?);
            driver
                .engine()
                .post_send(peer(message.peer)?, message.label()?, message.bytes()?)
                .map(|started| record(request, started))
        })
    }
}

/// Starts any kind of receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_recv_message(
    endpoint: *mut Endpoint,
    message: *const Message,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (message, request) = (sized(message)?, required(request)?);
            driver
                .engine()
                .receive(message.pattern()?, message.bytes()?)
                .map(|started| record(request, started))
        })
    }
}

/// Posts one contiguous buffer for many messages, which are laid one after another at multiples of eight
/// bytes. The completion queue reports each with `context`, and after them the buffer itself: when less than
/// `min_free` is left, when a message does not fit, or when `request` is cancelled. A message holds a
/// request until it is reported. If none is left, the buffer ends with `DOORBELL_TOO_MANY_REQUESTS`, and
/// the message waits for the next receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_recv_many(
    endpoint: *mut Endpoint,
    message: *const Message,
    min_free: usize,
    context: u64,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (message, request) = (sized(message)?, required(request)?);
            let Piece { start, len } = message.bytes()?.as_piece().ok_or(ErrorKind::InvalidArgument)?;
            let posted = driver.engine().receive_many(message.pattern()?, (start, len), min_free, context)?;
            record(request, Started::<()>::Pending(posted));
            Ok(())
        })
    }
}

/// Waits up to `timeout_ns` until a receive for `message` would match, and describes what it would get.
/// Otherwise `DOORBELL_TIMED_OUT`. Unless `claim` is null, the message is set aside under that handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_probe(
    endpoint: *mut Endpoint,
    message: *const Message,
    timeout_ns: i64,
    status: *mut Status,
    claim: *mut u64,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (pattern, status) = (sized(message)?.pattern()?, required(status)?);
            let found: raw::Status = match NonNull::new(claim) {
                None => driver.look(timeout(timeout_ns), |engine| engine.probe(pattern))?,
                Some(out) => {
                    let (claim, found) = driver.look(timeout(timeout_ns), |engine| engine.claim(pattern))?;
                    out.write(claim.bits());
                    found
                }
            };
            status.write(found.into());
            Ok(())
        })
    }
}

/// Starts to receive a claimed message into the bytes that `message` describes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_recv_claimed(
    endpoint: *mut Endpoint,
    claim: u64,
    message: *const Message,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (buffer, request) = (sized(message)?.bytes()?, required(request)?);
            driver
                .engine()
                .receive_claimed(Claim::from_bits(claim), buffer)
                .map(|started| record(request, started))
        })
    }
}
