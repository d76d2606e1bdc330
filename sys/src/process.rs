//! Facts about the calling process, and its clock.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::Resource;
use rustix::thread::CpuSet;
use rustix::time::ClockId;

/// The effective user id.
pub fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The most descriptors that the process may have open.
pub fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The host's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The CPUs on which the calling thread may run, in order.
///
/// # Errors
/// If the kernel refuses.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// A copy of the socket that the process has inherited under this number. Programs that it starts get neither.
///
/// # Errors
/// If there is no such socket.
pub fn take_over_socket(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call changes nothing about the original, and makes a descriptor that is ours.
    let copy = match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: as above.
        copy => unsafe { OwnedFd::from_raw_fd(copy) },
    };
    rustix::net::sockopt::socket_type(&copy)?;
    // SAFETY: the flag does not affect whoever else uses it in this process.
    unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
    Ok(copy)
}

/// Has the kernel kill a child when the thread that starts it ends, and keeps it on `cpus` if any are given.
pub fn tie_to_parent(command: &mut Command, cpus: Option<&[usize]>) {
    let mut set = CpuSet::new();
    cpus.into_iter().flatten().for_each(|&cpu| set.set(cpu));
    let arrange = move || {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        if set.count() == 0 { Ok(()) } else { Ok(rustix::thread::sched_setaffinity(None, &set)?) }
    };
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(arrange) };
}

/// Whether the process ignores a signal.
pub fn ignores(signal: i32) -> bool {
    // SAFETY: zeros are a valid action, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `work` with every signal blocked in this thread. A thread that it starts keeps them blocked.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid set, and with valid sets none of the calls can fail.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        result
    }
}

/// The error of a process that has run out of descriptors.
pub fn out_of_descriptors() -> io::Error {
    io::Error::from_raw_os_error(libc::EMFILE)
}

/// Whether an error means that the process or the system has run out of descriptors.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// A number that changes every few milliseconds, and costs a few nanoseconds to read.
#[inline]
pub fn coarse_tick() -> u64 {
    let now = rustix::time::clock_gettime(ClockId::MonotonicCoarse);
    (now.tv_sec as u64) << 32 | now.tv_nsec as u64
}

/// The monotonic clock.
#[inline]
pub fn now() -> Duration {
    let now = rustix::time::clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// A count that rises about once a nanosecond, give or take a factor of five, and is cheap to read.
#[inline(always)]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    return now().as_nanos() as u64;
}

/// Bytes from the kernel's random number generator, at most 256.
///
/// # Errors
/// If the kernel refuses.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    const { assert!(N <= 256, "only short reads are never cut off") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
