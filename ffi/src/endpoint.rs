//! An endpoint's life, its progress and its counters.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use doorbell::raw::{Driver, ForkLocal};
use doorbell::{Counter, ErrorKind};

use crate::Domain;
use crate::domain::{create, destroy, text};
use crate::error::remember;
use crate::guard::{Outcome, attempt, guard, on, required};

/// One party to messages and remote accesses. One thread at a time may use it.
pub struct Endpoint(());

/// An endpoint's counters. Any thread may read them, even after the endpoint is freed.
pub struct Counters(Arc<doorbell::Counters>);

/// All that a peer needs to reach an endpoint. It contains the endpoint's secret.
#[repr(C)]
pub struct Address {
    /// The same on every architecture.
    pub bytes: [u8; 64],
}

impl Address {
    pub(crate) unsafe fn read(address: *const Self) -> Outcome<doorbell::Address> {
        // SAFETY: an address that is not null is valid.
        doorbell::Address::from_bytes(unsafe { &required(address)?.as_ref().bytes })
    }
}

/// An endpoint in `domain`. If that is null it gets its own, with the settings of the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_endpoint_new(domain: *const Domain, endpoint: *mut *mut Endpoint) -> c_int {
    // SAFETY: the common terms. No entry point moves the driver.
    guard(|| unsafe {
        let out = required(endpoint)?;
        let domain =
            domain.as_ref().map_or_else(doorbell::Domain::from_env, |domain| Ok(domain.inner.clone()));
        out.write(
            domain.and_then(|domain| Driver::open(&domain)).map_err(remember)?.into_raw().cast().as_ptr(),
        );
        Ok(())
    })
}

/// Disconnects from every peer. It finishes the operations that were started, and waits until each peer has
/// taken what was sent to it or is lost: `DOORBELL_TIMED_OUT` after `close_timeout`. A stopped peer may then
/// still finish a copy into a buffer from `doorbell_buffer_new`, whose receive is not over until it has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_endpoint_close(endpoint: *mut Endpoint) -> c_int {
    // SAFETY: the common terms.
    unsafe { on(endpoint, |driver| driver.close().map_err(remember)) }
}

/// Closes an endpoint if need be, and frees it. Returns what the closing did. Null is no endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_endpoint_free(endpoint: *mut Endpoint) -> c_int {
    let Ok(handle) = required(endpoint) else { return 0 };
    // SAFETY: the common terms. The caller gives the handle up.
    unsafe {
        let closed = doorbell_endpoint_close(endpoint);
        guard(|| {
            drop(ForkLocal::<Driver>::from_raw(handle.cast()));
            Ok(())
        });
        closed
    }
}

/// An endpoint's address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_endpoint_address(endpoint: *mut Endpoint, address: *mut Address) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            required(address).map(|out| out.write(Address { bytes: driver.engine().address().to_bytes() }))
        })
    }
}

/// Takes the secret out of an address. It then reaches only listeners that admit anyone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_address_remove_secret(address: *mut Address) -> c_int {
    // SAFETY: the common terms.
    guard(|| unsafe {
        Address::read(address).map(|whole| (*address).bytes = whole.without_secret().to_bytes())
    })
}

/// Moves messages along once, without waiting. `worked`, unless null, says whether anything happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_progress(endpoint: *mut Endpoint, worked: *mut bool) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let any = driver.progress();
            worked.as_mut().into_iter().for_each(|worked| *worked = any);
            Ok(())
        })
    }
}

/// For event loops, once progress has found nothing to do: yields a descriptor that becomes readable when
/// there is news, and the most nanoseconds to wait for that, or -1. Then make progress again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_prepare_to_sleep(
    endpoint: *mut Endpoint,
    descriptor: *mut c_int,
    timeout_ns: *mut i64,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        on(endpoint, |driver| {
            let (descriptor, timeout_ns) = (required(descriptor)?, required(timeout_ns)?);
            timeout_ns.write(
                driver.prepare_to_sleep().map_or(-1, |timeout| timeout.as_nanos().try_into().unwrap_or(-1)),
            );
            descriptor.write(driver.as_fd().as_raw_fd());
            Ok(())
        })
    }
}

/// A handle to an endpoint's counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_counters_new(
    endpoint: *mut Endpoint,
    counters: *mut *mut Counters,
) -> c_int {
    // SAFETY: the common terms.
    unsafe { create(counters, || attempt(endpoint, |driver| Ok(Counters(driver.counters().clone())))) }
}

/// Reads a counter by its name, such as `"messages_sent"`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_counters_read(
    counters: *const Counters,
    name: *const c_char,
    value: *mut u64,
) -> c_int {
    // SAFETY: the common terms.
    guard(|| unsafe {
        let name = text(name)?;
        let counter =
            Counter::ALL.iter().find(|counter| counter.name() == name).ok_or(ErrorKind::InvalidArgument)?;
        required(value)?.write(required(counters)?.as_ref().0.get(*counter));
        Ok(())
    })
}

/// Frees a handle to counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_counters_free(counters: *mut Counters) {
    // SAFETY: the common terms.
    unsafe { destroy(counters) }
}
