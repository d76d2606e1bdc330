//! RDMA devices, through libibverbs and librdmacm of rdma-core 35 or later.
//!
//! [`abi`] declares the C types. The rest owns the objects behind them: [`devices`] leads to a [`Context`],
//! that to a [`Pd`] and a [`Cq`], and those to [`Mr`], [`Ah`], [`Srq`] and [`Qp`]. A child keeps its parents
//! alive, so any order of dropping is right. Every descriptor is non-blocking.
//!
//! The libraries are opened when first needed, or linked with the feature `linked-verbs`.

pub mod abi;
pub mod cm;
mod device;
mod domain;
mod library;
mod queue;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rustix::fs::OFlags;
use rustix::io::FdFlags;

pub use device::{
    AsyncEvent, Context, Device, GidEntry, GidKind, devices, locked_memory_limit, prepare_for_fork,
};
pub use domain::{Ah, Mr, Pd};
pub use queue::{Capacities, Cq, Qp, QpKind, Srq, status_text};

/// An object that one of the libraries made.
#[derive(Debug)]
struct Handle<T>(NonNull<T>);

// SAFETY: the libraries tie no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: they lock inside their calls. The wrappers of objects that they change unlocked are not `Sync`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that gives null and sets `errno` when it fails.
    fn new(made: *mut T) -> io::Result<Self> {
        NonNull::new(made).map(Self).ok_or_else(io::Error::last_os_error)
    }

    #[inline(always)]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

#[inline(always)]
fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(code)) }
}

/// Calls and providers differ: an error comes as its number, as the negative of that, or as -1 and `errno`.
#[cold]
#[inline(never)]
fn failure(code: c_int) -> io::Error {
    if code == -1 { io::Error::last_os_error() } else { io::Error::from_raw_os_error(code.saturating_abs()) }
}

fn prepare_descriptor(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    rustix::io::fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
    Ok(rustix::fs::fcntl_setfl(descriptor, rustix::fs::fcntl_getfl(descriptor)? | OFlags::NONBLOCK)?)
}

/// # Safety
/// `text` must be a C string that lives for `'a`.
unsafe fn text<'a>(text: *const c_char) -> &'a str {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("unknown")
}
