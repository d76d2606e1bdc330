//! Put, get and atomics on peers' regions.

use std::ffi::{c_int, c_void};

use doorbell::raw::{Engine, RegionInfo, Started};
use doorbell::{AtomicOp, ErrorKind, Signal, Width};

use crate::domain::{create, destroy};
use crate::guard::{self, Outcome, attempt, on, required, timeout};
use crate::messages::contiguous;
use crate::requests::{Report, record, record_or_wait};
use crate::{Endpoint, Request, Status};

/// A peer's region, for use with the endpoint that made it.
pub struct Remote(doorbell::Remote);

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Operation {
    /// Leaves it as it is.
    DoorbellAtomicLoad = 0,
    /// Replaces it with the operand.
    DoorbellAtomicSwap = 1,
    /// Replaces it with the operand, if it equals `expected`.
    DoorbellAtomicCompareSwap = 2,
    /// Adds the operand, wrapping.
    DoorbellAtomicAdd = 3,
    /// Bitwise and.
    DoorbellAtomicAnd = 4,
    /// Bitwise or.
    DoorbellAtomicOr = 5,
    /// Bitwise exclusive or.
    DoorbellAtomicXor = 6,
}

/// An atomic operation on one word of a region.
#[repr(C)]
pub struct Atomic {
    /// The region.
    pub remote: *const Remote,
    /// The word's offset in it.
    pub offset: u64,
    /// The word's size in bytes, 4 or 8, to which it must be aligned.
    pub size: u32,
    /// A `doorbell_operation`.
    pub operation: u32,
    /// The operand.
    pub operand: u64,
    /// What `DOORBELL_ATOMIC_COMPARE_SWAP` looks for.
    pub expected: u64,
}

#[inline(always)]
unsafe fn region<'a>(remote: *const Remote) -> Outcome<&'a doorbell::Remote> {
    // SAFETY: a handle that is not null is valid.
    required(remote).map(|remote| unsafe { &remote.as_ref().0 })
}

#[inline(always)]
unsafe fn word<'a>(atomic: *const Atomic) -> Outcome<Signal<'a>> {
    // SAFETY: an argument that is not null is valid.
    let &Atomic { remote, offset, size, operation, operand, expected } =
        unsafe { required(atomic)?.as_ref() };
    let op = u8::try_from(operation).ok().and_then(AtomicOp::from_code).ok_or(ErrorKind::InvalidArgument)?;
    let width = match size {
        4 => Width::U32,
        8 => Width::U64,
        _ => return Err(ErrorKind::InvalidArgument),
    };
    // SAFETY: as above.
    let region = unsafe { region(remote) }?;
    Ok(Signal { region, offset, atomic: doorbell::Atomic { op, width, operand, expected } })
}

impl Report for u64 {
    #[inline(always)]
    unsafe fn report(self, status: *mut Status) {
        // SAFETY: the caller passes a valid status.
        unsafe { ((*status).error, (*status).data, (*status).has_data) = (0, self, true) };
    }
}

/// Asks a peer about its region with this key, waits for the answer, and maps the region if it can.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_remote_attach(
    endpoint: *mut Endpoint,
    peer: u32,
    key: u64,
    remote: *mut *mut Remote,
) -> c_int {
    // SAFETY: the common terms, and `info` outlives the wait.
    unsafe {
        create(remote, || {
            let (region, mut info) =
                (doorbell::Remote::by_key(guard::peer(peer)?, key), RegionInfo::default());
            attempt(endpoint, |driver| {
                let started = driver.engine().attach(&region, &raw mut info)?;
                record_or_wait(driver, std::ptr::null_mut(), started)
            })?;
            Ok(Remote(region.described_by(&info)))
        })
    }
}

/// A peer's region, without asking it. Every access then waits for the peer to make progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_remote_new(peer: u32, key: u64, remote: *mut *mut Remote) -> c_int {
    // SAFETY: the common terms.
    unsafe { create(remote, || Ok(Remote(doorbell::Remote::by_key(guard::peer(peer)?, key)))) }
}

/// Whether accesses to a region can complete while its owner makes no call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_remote_is_direct(remote: *const Remote) -> bool {
    // SAFETY: the common terms.
    unsafe { region(remote) }.is_ok_and(doorbell::Remote::is_direct)
}

/// Frees a handle to a peer's region. Operations on it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_remote_free(remote: *mut Remote) {
    // SAFETY: the common terms.
    unsafe { destroy(remote) }
}

#[inline(always)]
unsafe fn access(
    endpoint: *mut Endpoint,
    request: *mut Request,
    start: impl FnOnce(&mut Engine) -> Outcome<Started>,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            start(driver.engine_for_access()).and_then(|started| record_or_wait(driver, request, started))
        })
    }
}

/// Writes to a region. It is over when the buffer is free again; `doorbell_flush` waits for the target, and
/// reports what only the target can tell. A null `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_put(
    endpoint: *mut Endpoint,
    remote: *const Remote,
    offset: u64,
    buffer: *const c_void,
    length: usize,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        access(endpoint, request, |engine| engine.put(region(remote)?, offset, contiguous(buffer, length)?))
    }
}

/// Reads from a region. A null `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_get(
    endpoint: *mut Endpoint,
    remote: *const Remote,
    offset: u64,
    buffer: *mut c_void,
    length: usize,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        access(endpoint, request, |engine| engine.get(region(remote)?, offset, contiguous(buffer, length)?))
    }
}

/// A put, and then an atomic at the same peer that takes effect only when all the bytes are there. A null
/// `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_put_signal(
    endpoint: *mut Endpoint,
    remote: *const Remote,
    offset: u64,
    buffer: *const c_void,
    length: usize,
    signal: *const Atomic,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        access(endpoint, request, |engine| {
            engine.put_signal(region(remote)?, offset, contiguous(buffer, length)?, word(signal)?)
        })
    }
}

/// An atomic whose old value is not wanted. Like a put, it is over when it is on its way. A null `request`
/// waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_update(
    endpoint: *mut Endpoint,
    atomic: *const Atomic,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        access(endpoint, request, |engine| {
            word(atomic).and_then(|word| engine.update(word.region, word.offset, word.atomic))
        })
    }
}

/// An atomic that waits, and yields the word's old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_fetch(
    endpoint: *mut Endpoint,
    atomic: *const Atomic,
    old: *mut u64,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (word, old) = (word(atomic)?, required(old)?);
            old.write(match driver.engine_for_access().fetch(word.region, word.offset, word.atomic)? {
                Started::Done(value) => value,
                Started::Pending(request) => driver
                    .wait(request)
                    .and_then(|status| status.outcome.result().map(|()| status.data.unwrap_or(0)))?,
            });
            Ok(())
        })
    }
}

/// Starts an atomic whose `status.data` will be the word's old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_post_fetch(
    endpoint: *mut Endpoint,
    atomic: *const Atomic,
    request: *mut Request,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (word, request) = (word(atomic)?, required(request)?);
            driver
                .engine_for_access()
                .fetch(word.region, word.offset, word.atomic)
                .map(|started| record(request, started))
        })
    }
}

/// Makes the accesses to `peer` that were started before take effect before those started after.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_fence(endpoint: *mut Endpoint, peer: u32) -> c_int {
    // SAFETY: the common terms.
    unsafe { on(endpoint, |driver| driver.engine().fence(guard::peer(peer)?)) }
}

/// Is over when all earlier accesses to `peer` have taken effect there. A null `request` waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_flush(endpoint: *mut Endpoint, peer: u32, request: *mut Request) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let started = driver.engine_for_flush().flush(guard::peer(peer)?)?;
            record_or_wait(driver, request, started)
        })
    }
}

/// Makes progress until `done(context)` holds, as when a word of a region is to change. `done` must not
/// call into the endpoint. Returns `DOORBELL_TIMED_OUT` after `timeout_ns`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_wait_until(
    endpoint: *mut Endpoint,
    done: Option<unsafe extern "C" fn(context: *mut c_void) -> bool>,
    context: *mut c_void,
    timeout_ns: i64,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let done = done.ok_or(ErrorKind::InvalidArgument)?;
            if driver.watch_until(timeout(timeout_ns), |_| done(context)) {
                Ok(())
            } else {
                Err(ErrorKind::TimedOut)
            }
        })
    }
}
