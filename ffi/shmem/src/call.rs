//! The call that a program has made, for the log and for errors.

use std::fmt::{self, Display};
use std::io::Write;
use std::panic::Location;
use std::ptr::NonNull;

use doorbell_sys::process;

use crate::ending;
use crate::world::{Phase, World};

/// From which value of `api_verbose` on a kind of call is logged.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Resources = 1,
    Synchronization = 2,
    Accesses = 3,
}

/// A call's name, in one register.
#[derive(Clone, Copy)]
pub(crate) struct Call(&'static &'static str);

impl Call {
    pub(crate) const fn new(name: &'static &'static str) -> Self {
        Self(name)
    }

    /// The world that the call acts on.
    #[inline]
    pub(crate) fn world(self) -> &'static World {
        World::current().unwrap_or_else(|| self.fail_for_phase())
    }

    /// As [`Self::world`], and logs the call if that is asked for.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn enter(self, level: Level, details: fmt::Arguments<'_>) -> &'static World {
        let world = self.world();
        if world.controls.logs(level) {
            self.log(details);
        }
        world
    }

    /// Writes a line in the form that Open MPI's logger has.
    #[cold]
    #[track_caller]
    pub(crate) fn log(self, details: fmt::Arguments<'_>) {
        let (host, id, place) = (process::host_name(), std::process::id(), Location::caller());
        let line = format!("[{host}:{id:05}] {}:{} - {}() {details}", place.file(), place.line(), self.0);
        _ = std::io::stderr().write_all((line.trim_end().to_owned() + "\n").as_bytes());
    }

    /// Ends the job.
    #[cold]
    #[inline(never)]
    pub(crate) fn fail(self, cause: impl Display) -> ! {
        ending::abort(format_args!("{}: {cause}", self.0))
    }

    #[cold]
    pub(crate) fn fail_for_phase(self) -> ! {
        self.fail(match Phase::now() {
            Phase::Fresh | Phase::Running => "called before shmem_init",
            Phase::Finalized => "called after shmem_finalize",
            Phase::Forked => "called in a forked child, which is not a PE",
        })
    }

    pub(crate) fn check<T>(self, result: Result<T, impl Display>) -> T {
        result.unwrap_or_else(|cause| self.fail(cause))
    }

    /// A pointer that must not be null.
    pub(crate) fn required<T>(self, pointer: *const T, name: &str) -> NonNull<T> {
        NonNull::new(pointer.cast_mut()).unwrap_or_else(|| self.fail(format_args!("{name} is null")))
    }

    /// Writes one of the call's results.
    pub(crate) unsafe fn give<T>(self, pointer: *mut T, name: &str, value: T) {
        // SAFETY: the crate's terms.
        unsafe { self.required(pointer, name).write(value) };
    }
}
