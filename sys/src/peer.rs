//! Who is at the other end of a local socket.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};

/// The process that connected to a socket, listened for it or made its pair.
#[derive(Clone, Copy, Debug)]
pub struct PeerOf<'a>(pub BorrowedFd<'a>);

impl PeerOf<'_> {
    /// The effective user id of the process at the other end.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn user(&self) -> io::Result<u32> {
        Ok(self.credentials()?.uid)
    }

    /// A descriptor that becomes readable when the process at the other end exits, or `None` if this
    /// kernel cannot name that process.
    ///
    /// # Errors
    /// `NotFound` if it has exited already.
    pub fn process(&self) -> io::Result<Option<OwnedFd>> {
        let Some(process) = self.open_process()? else { return Ok(None) };
        let poll =
            || rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default()));
        if rustix::io::retry_on_intr(poll)? == 0 {
            Ok(Some(process))
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    fn open_process(&self) -> io::Result<Option<OwnedFd>> {
        let failure = match self.option::<libc::c_int>(libc::SO_PEERPIDFD, -1) {
            // SAFETY: the kernel has just made this descriptor for us.
            Ok(process) => return Ok(Some(unsafe { OwnedFd::from_raw_fd(process) })),
            // Before Linux 6.5 there is only the process id, which another namespace may hide.
            Err(Errno::NOPROTOOPT) => match Pid::from_raw(self.credentials()?.pid) {
                Some(pid) => match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
                    Ok(process) => return Ok(Some(process)),
                    Err(error) => error,
                },
                None => return Ok(None),
            },
            Err(error) => error,
        };
        match failure {
            Errno::SRCH | Errno::INVAL => Err(io::ErrorKind::NotFound.into()),
            Errno::NOSYS | Errno::PERM => Ok(None),
            error => Err(error.into()),
        }
    }

    fn credentials(&self) -> Result<libc::ucred, Errno> {
        self.option(libc::SO_PEERCRED, libc::ucred { pid: 0, uid: 0, gid: 0 })
    }

    /// Reads an option whose type `T` is made of integers.
    fn option<T>(&self, name: libc::c_int, mut value: T) -> Result<T, Errno> {
        let mut len = size_of::<T>() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes of `value`, and any bytes are valid for it.
        match unsafe {
            libc::getsockopt(
                self.0.as_raw_fd(),
                libc::SOL_SOCKET,
                name,
                (&raw mut value).cast(),
                &raw mut len,
            )
        } {
            0 => Ok(value),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }
}
