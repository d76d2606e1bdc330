//! Locks: the core's queue lock, laid into a symmetric `long`.
//!
//! Each PE's node is one half of its own copy. The tail is the other half of one PE's, chosen by the lock's
//! address so that the locks of an array have different homes.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;

use doorbell::raw::lock::{Lock, Word};
use doorbell::settings::Key;
use doorbell::{Access, Atomic};

use crate::atomics::{self, Operation};
use crate::call::{Call, Level};
use crate::contexts::Ctx;
use crate::lock;
use crate::world::World;

/// With `lock_recursive`, how often each lock is held beyond the first time, by its address.
static DEPTHS: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());

struct Symmetric {
    call: Call,
    world: &'static World,
    halves: *mut u32,
}

impl Symmetric {
    #[inline(always)]
    #[track_caller]
    fn new(call: Call, word: *mut i64) -> Self {
        let world = call.enter(Level::Synchronization, format_args!("{word:p}"));
        world.space.require(call, word, size_of::<i64>(), Access::WRITE);
        if !word.is_aligned() {
            call.fail(format_args!("{word:p} is not aligned to 8 bytes"));
        }
        Self { call, world, halves: word.cast() }
    }

    #[inline(always)]
    fn place(&self, word: Word) -> (*mut u32, i32) {
        match word {
            // An offset within a page is the same in every PE.
            Word::Tail => (self.halves, ((self.halves.addr() as u32 % 4096 / 8) % self.world.size()) as i32),
            Word::Node(pe) if pe < self.world.size() => (self.halves.wrapping_add(1), pe as i32),
            Word::Node(_) => self
                .call
                .fail(format_args!("the lock at {:p} was not zero before its first use", self.halves)),
        }
    }

    /// Counts a lock that this PE holds once more, if the settings allow that.
    fn deepen(&self) -> bool {
        let is_allowed = self.world.controls.is_on(Key::LockRecursive);
        if is_allowed {
            *lock(&DEPTHS).entry(self.halves.addr()).or_default() += 1;
        }
        is_allowed
    }

    /// Undoes one [`Self::deepen`], if there was any.
    fn surface(&self) -> bool {
        self.world.controls.is_on(Key::LockRecursive) && {
            let mut depths = lock(&DEPTHS);
            let depth = depths.remove(&self.halves.addr());
            depths.extend(depth.filter(|&depth| depth > 1).map(|depth| (self.halves.addr(), depth - 1)));
            depth.is_some()
        }
    }
}

impl Lock for Symmetric {
    fn party(&self) -> u32 {
        self.world.me
    }

    fn node(&self) -> &AtomicU32 {
        // SAFETY: the lock has been found symmetric and aligned, and is used only by atomics.
        unsafe { AtomicU32::from_ptr(self.halves.add(1)) }
    }

    #[inline(always)]
    fn fetch(&self, word: Word, atomic: Atomic) -> u32 {
        let (half, pe) = self.place(word);
        // SAFETY: the only pointer is checked.
        unsafe { atomics::fetch(half, Operation::of(atomic), pe, Ctx::DEFAULT, self.call) }
    }

    #[inline(always)]
    fn update(&self, word: Word, atomic: Atomic) {
        let (half, pe) = self.place(word);
        // SAFETY: as above.
        unsafe { atomics::update(half, Operation::of(atomic), pe, Ctx::DEFAULT, self.call) };
        // The other PE is waiting for it, so it must not wait for company.
        if !self.world.is_local(pe as u32) {
            self.world.fabric.poll();
        }
    }

    #[inline(always)]
    fn wait(&self, done: impl FnMut() -> bool) {
        self.world.fabric.watch(done);
    }
}

pub(crate) fn set(call: Call, word: *mut i64) {
    let lock = Symmetric::new(call, word);
    if !lock.is_queued() {
        lock.acquire();
    } else if !lock.deepen() {
        call.fail(format_args!(
            "this PE holds the lock at {word:p} already, and DOORBELL_LOCK_RECURSIVE is off"
        ));
    }
}

pub(crate) fn test(call: Call, word: *mut i64) -> i32 {
    let lock = Symmetric::new(call, word);
    let is_ours = if lock.is_queued() { lock.deepen() } else { lock.try_acquire() };
    if !is_ours {
        lock.world.fabric.breathe();
    }
    (!is_ours).into()
}

pub(crate) fn clear(call: Call, word: *mut i64) {
    let lock = Symmetric::new(call, word);
    if !lock.is_queued() {
        call.fail(format_args!("this PE does not hold the lock at {word:p}"));
    }
    lock.world.fabric.flush(call, Ctx::DEFAULT.stream(call));
    if !lock.surface() {
        lock.release();
    }
}
