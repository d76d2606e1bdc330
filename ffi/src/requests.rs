//! Requests and statuses.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use doorbell::raw::{self, Driver, Engine, Started};
use doorbell::{ErrorKind, Peer};

use crate::Endpoint;
use crate::guard::{Outcome, array, attempt, code, on, required, timeout};

/// How an operation ended. All but `error` are set only for a message that was received or probed, and
/// `data` for an atomic.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    /// Zero, or a `doorbell_code`.
    pub error: c_int,
    /// The sender.
    pub peer: u32,
    /// The tag, or for an untagged message the number of its receive queue.
    pub tag: u64,
    /// The message's true length, even if it was truncated.
    pub length: u64,
    /// The immediate data, or the value that an atomic fetched.
    pub data: u64,
    /// Whether `data` is set.
    pub has_data: bool,
}

impl From<raw::Status> for Status {
    #[inline(always)]
    fn from(raw::Status { outcome, peer, tag, length, data }: raw::Status) -> Self {
        let (error, peer) = (outcome.code().into(), peer.map_or(0, Peer::bits));
        Self { error, peer, tag, length, data: data.unwrap_or(0), has_data: data.is_some() }
    }
}

/// A posted operation. It is the caller's plain data, and may be moved.
#[repr(C)]
pub struct Request {
    /// Zero once the operation is over, which it may be as soon as it is posted.
    pub handle: u64,
    /// Valid when `handle` is zero.
    pub status: Status,
}

/// An entry of the completion queue.
#[repr(C)]
pub struct Completion {
    /// What was given to `doorbell_notify` or `doorbell_post_recv_many`.
    pub context: u64,
    /// Where in a multi-receive buffer this message lies. Null for the buffer itself and for all else.
    pub part: *mut c_void,
    /// How the operation ended.
    pub status: Status,
}

/// What an operation that is over at once leaves in its request.
pub(crate) trait Report {
    unsafe fn report(self, status: *mut Status);
}

impl Report for () {
    #[inline(always)]
    unsafe fn report(self, status: *mut Status) {
        // SAFETY: the caller passes a valid status.
        unsafe { ((*status).error, (*status).peer) = (0, 0) };
    }
}

impl Report for raw::Status {
    #[inline(always)]
    unsafe fn report(self, status: *mut Status) {
        // SAFETY: the caller passes a valid status.
        unsafe { status.write(self.into()) };
    }
}

/// Records a new operation in a request.
#[inline(always)]
pub(crate) unsafe fn record(request: NonNull<Request>, started: Started<impl Report>) {
    // SAFETY: the caller passes a valid request. No reference is made, since it may be uninitialised.
    unsafe {
        (*request.as_ptr()).handle = match started {
            Started::Pending(pending) => pending.bits(),
            Started::Done(result) => {
                result.report(&raw mut (*request.as_ptr()).status);
                0
            }
        };
    }
}

/// Records a new operation in a request, or waits for it if that is null.
#[inline(always)]
pub(crate) unsafe fn record_or_wait(driver: &mut Driver, request: *mut Request, started: Started) -> Outcome {
    match (NonNull::new(request), started) {
        // SAFETY: the caller passes a valid request.
        (Some(request), _) => unsafe { record(request, started) },
        (None, Started::Pending(pending)) => driver.wait(pending)?.outcome.result()?,
        (None, Started::Done(())) => {}
    }
    Ok(())
}

/// Waits for a request if need be, and returns its error.
#[inline(always)]
unsafe fn finish(driver: &mut Driver, request: *mut Request) -> Outcome<c_int> {
    // SAFETY: the caller passes a request that a call has filled in.
    unsafe {
        if (*request).handle != 0 {
            let status = driver.wait(raw::Request::from_bits((*request).handle))?;
            request.write(Request { handle: 0, status: status.into() });
        }
        Ok((*request).status.error)
    }
}

/// Waits for an operation, and returns its `status.error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_wait(endpoint: *mut Endpoint, request: *mut Request) -> c_int {
    // SAFETY: the common terms.
    unsafe { attempt(endpoint, |driver| finish(driver, required(request)?.as_ptr())) }
        .unwrap_or_else(|kind| code(Err(kind)))
}

/// Takes the requests from `next` on while they are over, and returns the first that is not. It is a
/// function of its own so that its loop has the registers to itself.
#[inline(never)]
unsafe fn take_finished(
    engine: &mut Engine,
    next: &mut *mut Request,
    end: *mut Request,
    errors: &mut c_int,
) -> Outcome<Option<raw::Request>> {
    let (mut request, mut any_errors, mut pending) = (*next, 0, None);
    // SAFETY: the caller passes an array of requests that calls have filled in.
    unsafe {
        while request != end {
            if (*request).handle != 0 {
                let handle = raw::Request::from_bits((*request).handle);
                let Some(status) = engine.take(handle)? else {
                    pending = Some(handle);
                    break;
                };
                request.write(Request { handle: 0, status: status.into() });
            }
            (any_errors, request) = (any_errors | (*request).status.error, request.add(1));
        }
    }
    (*next, *errors) = (request, *errors | any_errors);
    Ok(pending)
}

/// Waits for all the operations, and returns the first `status.error` that is not zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_wait_all(
    endpoint: *mut Endpoint,
    requests: *mut Request,
    count: usize,
) -> c_int {
    // SAFETY: the common terms.
    let first_error = unsafe {
        attempt(endpoint, |driver| {
            let (requests, mut errors) = (array(requests, count)?.cast::<Request>(), 0);
            let (mut next, end) = (requests, requests.add(count));
            while let Some(pending) = take_finished(driver.engine(), &mut next, end, &mut errors)? {
                driver.wait_for_completion(pending);
            }
            let mut errors =
                (0..count).take_while(|_| errors != 0).map(|index| (*requests.add(index)).status.error);
            Ok(errors.find(|&error| error != 0).unwrap_or(0))
        })
    };
    first_error.unwrap_or_else(|kind| code(Err(kind)))
}

/// Waits up to `timeout_ns` (-1: for ever; 0: makes progress once) until one of the operations is over, and
/// yields its index. Its request then has its status. Otherwise `DOORBELL_TIMED_OUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_wait_any(
    endpoint: *mut Endpoint,
    requests: *mut Request,
    count: usize,
    timeout_ns: i64,
    index: *mut usize,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (requests, index) = (array(requests, count)?.cast::<Request>(), required(index)?);
            let found = driver.look(timeout(timeout_ns), |engine| {
                let is_over = |&index: &usize| {
                    !engine.is_pending(raw::Request::from_bits((*requests.add(index)).handle))
                };
                if count == 0 { Err(ErrorKind::InvalidArgument) } else { Ok((0..count).find(is_over)) }
            })?;
            finish(driver, requests.add(found))?;
            index.write(found);
            Ok(())
        })
    }
}

/// Makes progress once if the operation is not over. If it is then, `handle` is zero and `status` is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_test(endpoint: *mut Endpoint, request: *mut Request) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let handle = raw::Request::from_bits((*required(request)?.as_ptr()).handle);
            if driver.engine().is_pending(handle) {
                driver.progress();
            }
            if driver.engine().is_pending(handle) { Ok(()) } else { finish(driver, request).map(drop) }
        })
    }
}

/// Asks that a send, a receive or a watch end early. It must still be waited for, and then either has the
/// error `DOORBELL_CANCELLED` and delivered nothing, or has ended as it would have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_cancel(endpoint: *mut Endpoint, request: *const Request) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| match (*required(request)?.as_ptr()).handle {
            0 => Ok(()),
            handle => driver.engine().cancel(raw::Request::from_bits(handle)),
        })
    }
}

/// Has the completion queue report an operation, with `context`, in place of a wait for its request. The
/// request's `handle` must not be zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_notify(
    endpoint: *mut Endpoint,
    request: *const Request,
    context: u64,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            driver.engine().notify(raw::Request::from_bits((*required(request)?.as_ptr()).handle), context)
        })
    }
}

/// Takes up to `capacity` entries from the completion queue, oldest first, and yields their `count`. It
/// waits up to `timeout_ns` for the first, and yields zero if none comes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_completions(
    endpoint: *mut Endpoint,
    completions: *mut Completion,
    capacity: usize,
    timeout_ns: i64,
    count: *mut usize,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (completions, count, mut taken) =
                (array(completions, capacity)?.cast::<Completion>(), required(count)?, 0);
            driver.wait_until(timeout(timeout_ns), |engine| {
                while taken < capacity
                    && let Some(raw::Completion { context, status, part }) = engine.next_completion()
                {
                    completions.add(taken).write(Completion {
                        context,
                        part: part.unwrap_or_default().cast(),
                        status: status.into(),
                    });
                    taken += 1;
                }
                taken != 0 || capacity == 0
            });
            count.write(taken);
            Ok(())
        })
    }
}
