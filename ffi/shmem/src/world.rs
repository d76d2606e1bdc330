//! All that exists between `shmem_init` and `shmem_finalize`.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use zerocopy::TryFromBytes;

use crate::call::Call;
use crate::collectives::Groups;
use crate::fabric::Fabric;
use crate::heap::Heap;
use crate::settings::Controls;
use crate::space::Space;
use crate::teams::Teams;

/// Where this process is in its life as a PE.
#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Phase {
    Fresh = 0,
    Running,
    Finalized,
    /// It is the child of a PE.
    Forked,
}

static PHASE: AtomicU8 = AtomicU8::new(Phase::Fresh as u8);
static WORLD: AtomicPtr<World> = AtomicPtr::new(null_mut());

/// This PE's number, and the number of PEs. They outlast the world.
pub(crate) static RANK_AND_SIZE: OnceLock<(u32, u32)> = OnceLock::new();

impl Phase {
    pub(crate) fn now() -> Self {
        Self::try_read_from_bytes(&[PHASE.load(Ordering::Acquire)]).unwrap_or(Self::Fresh)
    }
}

/// Its fields are dropped in this order, each before what it points into.
pub(crate) struct World {
    pub(crate) me: u32,
    pub(crate) thread_level: i32,
    pub(crate) controls: Controls,
    /// For each PE, the first PE whose memory it maps.
    pub(crate) hosts: Vec<u32>,
    pub(crate) teams: Teams,
    pub(crate) groups: Groups,
    pub(crate) heap: Mutex<Heap>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) space: Space,
}

impl World {
    /// It is there in [`Phase::Running`]. The standard lets no call overlap `shmem_finalize`, which frees it.
    #[inline]
    pub(crate) fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or that of the box that `enter` was given.
        unsafe { WORLD.load(Ordering::Acquire).as_ref() }
    }

    pub(crate) fn enter(self: Box<Self>) -> &'static Self {
        let world = Box::leak(self);
        WORLD.store(world, Ordering::Release);
        PHASE.store(Phase::Running as u8, Ordering::Release);
        world
    }

    /// Makes every further call fail, and returns the box that [`Self::enter`] was given, or null.
    pub(crate) fn leave(next: Phase) -> *mut Self {
        PHASE.store(next as u8, Ordering::Release);
        Space::close_direct_way();
        WORLD.swap(null_mut(), Ordering::AcqRel)
    }

    pub(crate) fn size(&self) -> u32 {
        self.hosts.len() as u32
    }

    pub(crate) fn is_local(&self, pe: u32) -> bool {
        self.hosts[pe as usize] == self.hosts[self.me as usize]
    }

    /// Checks a PE's number in a team of `size`.
    pub(crate) fn rank_in(call: Call, pe: i32, size: usize) -> usize {
        let rank = usize::try_from(pe).ok().filter(|&rank| rank < size);
        rank.unwrap_or_else(|| call.fail(format_args!("there is no PE {pe}: the PEs are 0 to {}", size - 1)))
    }
}
