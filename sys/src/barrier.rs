//! A memory fence on other processes' cores: `membarrier`.

use std::io;

use rustix::thread::{MembarrierCommand, membarrier};

/// Lets [`fence_others`], called by any process, reach this one's threads.
///
/// # Errors
/// If the kernel lacks it or a sandbox forbids it.
pub fn register() -> io::Result<()> {
    Ok(membarrier(MembarrierCommand::RegisterGlobalExpedited)?)
}

/// Returns once every running thread of every registered process has passed a full fence.
///
/// # Errors
/// As for [`register`].
pub fn fence_others() -> io::Result<()> {
    Ok(membarrier(MembarrierCommand::GlobalExpedited)?)
}
