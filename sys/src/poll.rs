//! Waiting for many descriptors: `epoll`.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;

const BATCH: usize = 64;

/// A set of descriptors. It is itself readable while any of them is.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty set.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Reports `token` for as long as `source` is readable or hung up.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn add(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, source, EventData::new_u64(token), EventFlags::IN)?)
    }

    /// Changes whether a source in the set is also reported while it is writable.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn watch_room(&self, source: impl AsFd, token: u64, wanted: bool) -> io::Result<()> {
        let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.0, source, EventData::new_u64(token), flags)?)
    }

    /// Stops reporting `source`, if it is in the set. Closing it would not, if a forked child has a copy.
    pub fn remove(&self, source: impl AsFd) {
        _ = epoll::delete(&self.0, source);
    }

    /// The tokens of some of the sources that are ready now.
    pub fn ready(&self) -> impl Iterator<Item = u64> + use<> {
        let (mut events, mut tokens) = ([MaybeUninit::uninit(); BATCH], [0; BATCH]);
        let ready = epoll::wait(&self.0, &mut events, Some(&Timespec::default()))
            .map_or(&mut [][..], |ready| ready.0);
        tokens.iter_mut().zip(&*ready).for_each(|(token, event)| *token = { event.data }.u64());
        tokens.into_iter().take(ready.len())
    }

    /// Sleeps until a source is ready, a signal comes or the time is up.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn sleep(&self, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that one thread makes readable to wake another: an `eventfd`.
#[derive(Debug)]
pub struct Alarm(OwnedFd);

impl Alarm {
    /// A silent one.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Makes it readable.
    pub fn ring(&self) {
        // It fails only if it has rung 2^64 times unheard.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable, whether it has rung or not.
    pub fn silence(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
