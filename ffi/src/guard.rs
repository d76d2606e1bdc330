//! What every entry point does around its work: checks pointers, and keeps panics out of C.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::time::Duration;

use doorbell::raw::{Driver, Engine, ForkLocal, kind_of};
use doorbell::{ErrorKind, Peer};

use crate::Endpoint;

pub(crate) type Outcome<T = ()> = Result<T, ErrorKind>;

#[inline(always)]
pub(crate) fn code(outcome: Outcome) -> c_int {
    outcome.map_or_else(|kind| kind as c_int, |()| 0)
}

/// Runs the body of an entry point that has no endpoint.
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> c_int {
    code(catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(ErrorKind::Panicked)))
}

/// Runs `body` on an endpoint, which a panic poisons.
///
/// # Safety
/// `endpoint` is null or a live handle that no other thread is using.
#[inline(always)]
pub(crate) unsafe fn attempt<T>(
    endpoint: *mut Endpoint,
    body: impl FnOnce(&mut Driver) -> Outcome<T>,
) -> Outcome<T> {
    // SAFETY: the caller's promise. The handle stays the caller's, because this owner is never dropped.
    let mut owner = ManuallyDrop::new(unsafe { ForkLocal::<Driver>::from_raw(required(endpoint)?.cast()) });
    let driver = owner.get_mut().map_err(kind_of)?;
    catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || body(driver),
    ))
    .unwrap_or_else(|panic| {
        std::mem::forget(panic);
        owner.poison();
        Err(ErrorKind::Panicked)
    })
}

/// Runs one of the engine's short paths, which have no way to panic, without the cost of a guard.
/// `None` sends the caller down its guarded path, which finds out what was wrong.
///
/// # Safety
/// As for [`attempt`].
#[inline(always)]
pub(crate) unsafe fn short<T>(
    endpoint: *mut Endpoint,
    body: impl FnOnce(&mut Engine) -> Option<T>,
) -> Option<T> {
    // SAFETY: as in `attempt`.
    let mut owner =
        ManuallyDrop::new(unsafe { ForkLocal::<Driver>::from_raw(NonNull::new(endpoint)?.cast()) });
    body(owner.get_mut().ok()?.engine())
}

/// As [`attempt`], for the whole of an entry point.
///
/// # Safety
/// As for [`attempt`].
#[inline(always)]
pub(crate) unsafe fn on(endpoint: *mut Endpoint, body: impl FnOnce(&mut Driver) -> Outcome) -> c_int {
    // SAFETY: the caller's promise.
    code(unsafe { attempt(endpoint, body) })
}

/// A pointer that must not be null. Entry points check their outputs so before they do anything.
#[inline(always)]
pub(crate) fn required<T>(pointer: *const T) -> Outcome<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or(ErrorKind::InvalidArgument)
}

/// The start of an array, which may be null only if it is empty.
#[inline(always)]
pub(crate) fn array<T>(start: *const T, len: usize) -> Outcome<*mut [T]> {
    let start = if len == 0 { NonNull::dangling() } else { required(start)? };
    let fits = len <= isize::MAX as usize / size_of::<T>();
    fits.then(|| std::ptr::slice_from_raw_parts_mut(start.as_ptr(), len)).ok_or(ErrorKind::InvalidArgument)
}

#[inline(always)]
pub(crate) fn peer(bits: u32) -> Outcome<Peer> {
    Peer::from_bits(bits).ok_or(ErrorKind::UnknownPeer)
}

/// Nanoseconds, or for ever if negative.
pub(crate) fn timeout(nanoseconds: i64) -> Option<Duration> {
    nanoseconds.try_into().ok().map(Duration::from_nanos)
}

/// Reads a struct that starts with its own size. Fields that the caller's header lacks are zero.
///
/// # Safety
/// `options` is null or readable for the size that it starts with, and zeros are valid for all of `T`.
pub(crate) unsafe fn sized<T>(options: *const T) -> Outcome<T> {
    let start = required(options)?.cast::<u8>();
    // SAFETY: the caller's promise.
    unsafe {
        let (size, mut whole) = (start.cast::<usize>().read(), std::mem::zeroed::<T>());
        // Fields of a newer header are fine as long as they ask for nothing.
        if !(size_of::<usize>()..=4096).contains(&size)
            || (size_of::<T>()..size).any(|at| start.add(at).read() != 0)
        {
            return Err(ErrorKind::InvalidArgument);
        }
        start.as_ptr().copy_to((&raw mut whole).cast(), size.min(size_of::<T>()));
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{doorbell_endpoint_free, doorbell_endpoint_new, doorbell_progress};

    #[test]
    fn a_panic_is_a_code_and_poisons_the_endpoint() {
        let (mut endpoint, panicked) = (std::ptr::null_mut(), ErrorKind::Panicked as c_int);
        // SAFETY: the handle is made, used and freed here.
        unsafe {
            assert_eq!(doorbell_endpoint_new(std::ptr::null(), &raw mut endpoint), 0);
            assert_eq!(on(endpoint, |_| panic!("on purpose")), panicked);
            assert_eq!(doorbell_progress(endpoint, std::ptr::null_mut()), panicked);
            doorbell_endpoint_free(endpoint);
        }
    }
}
