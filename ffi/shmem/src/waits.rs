//! Waiting for this PE's own words, and testing them.

use std::sync::atomic::{Ordering, fence};

use doorbell::Access;

use crate::call::{Call, Level};
use crate::constants::{CMP_EQ, CMP_GE, CMP_GT, CMP_LT};
use crate::rma::bytes_of;
use crate::world::World;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Wait,
    Test,
}

/// What the words are compared with.
#[derive(Clone, Copy)]
pub(crate) enum Values<T> {
    One(T),
    Each(*mut T),
}

/// Some words, and the condition that they are to meet.
pub(crate) struct Words<T> {
    world: &'static World,
    call: Call,
    words: *const T,
    count: usize,
    /// Null, or for each word a flag that leaves it out.
    excluded: *const i32,
    comparison: i32,
    values: Values<T>,
}

#[inline(always)]
fn meets<T: Ord>(word: T, comparison: i32, value: T) -> bool {
    let outcome = if word == value {
        CMP_EQ
    } else if word < value {
        CMP_LT
    } else {
        CMP_GT
    };
    comparison & outcome != 0
}

impl<T: Ord + Copy> Words<T> {
    #[inline(always)]
    pub(crate) unsafe fn new(
        call: Call,
        words: *const T,
        count: usize,
        excluded: *const i32,
        comparison: i32,
        values: Values<T>,
    ) -> Self {
        let world = call.enter(Level::Accesses, format_args!(""));
        let is_plain =
            crate::space::direct(words, bytes_of::<T>(count), world.me).is_some() && words.is_aligned();
        if !is_plain || !(CMP_LT..=CMP_GE).contains(&comparison) {
            check(call, words.cast(), bytes_of::<T>(count), align_of::<T>(), comparison);
        }
        if let Values::Each(values) = values
            && count != 0
        {
            call.required(values, "the array of values");
        }
        Self { world, call, words, count, excluded, comparison, values }
    }

    #[inline(always)]
    fn is_included(&self, index: usize) -> bool {
        // SAFETY: the crate's terms, which `new` was called on.
        self.excluded.is_null() || unsafe { self.excluded.add(index).read() } == 0
    }

    /// The word, if it meets the condition.
    #[inline(always)]
    fn met(&self, index: usize) -> Option<T> {
        // SAFETY: as above. The word is aligned, so it is read whole.
        let (word, value) = unsafe {
            let value = match self.values {
                Values::One(value) => value,
                Values::Each(values) => values.add(index).read(),
            };
            (self.words.add(index).read_volatile(), value)
        };
        meets(word, self.comparison, value).then_some(word)
    }

    /// Looks until it finds something, or once. What was written before a word that it found is then visible.
    #[inline(always)]
    fn look<R>(&self, mode: Mode, mut find: impl FnMut() -> Option<R>) -> Option<R> {
        let mut found = find();
        if found.is_none() && mode == Mode::Test {
            self.world.fabric.breathe();
        } else if found.is_none() && (0..self.count).any(|index| self.is_included(index)) {
            self.world.fabric.watch(|| {
                found = find();
                found.is_some()
            });
        }
        fence(Ordering::Acquire);
        found
    }

    #[inline(always)]
    pub(crate) fn all(self, mode: Mode) -> i32 {
        let mut next = 0;
        let find = || {
            next = (next..self.count)
                .find(|&index| self.is_included(index) && self.met(index).is_none())
                .unwrap_or(self.count);
            (next == self.count).then_some(1)
        };
        self.look(mode, find).unwrap_or(0)
    }

    /// The search starts anywhere, so that a series of calls finds every word.
    pub(crate) fn any(self, mode: Mode) -> usize {
        let start = fastrand::usize(..self.count.max(1));
        let find = || {
            (start..self.count)
                .chain(0..start)
                .find(|&index| self.is_included(index) && self.met(index).is_some())
        };
        self.look(mode, find).unwrap_or(usize::MAX)
    }

    pub(crate) unsafe fn some(self, mode: Mode, indices: *mut usize) -> usize {
        let find = || {
            let found = (0..self.count).filter(|&index| self.is_included(index) && self.met(index).is_some());
            // SAFETY: the crate's terms, by which there is room for every index.
            let keep = |kept: usize, index| unsafe {
                self.call.required(indices, "indices").add(kept).write(index);
                kept + 1
            };
            Some(found.fold(0, keep)).filter(|&kept| kept != 0)
        };
        self.look(mode, find).unwrap_or(0)
    }
}

#[cold]
fn check(call: Call, words: *const u8, len: usize, align: usize, comparison: i32) {
    call.world().space.require(call, words, len, Access::READ);
    if !(CMP_LT..=CMP_GE).contains(&comparison) {
        call.fail(format_args!("{comparison} is none of the SHMEM_CMP_ constants"));
    } else if len != 0 && !words.addr().is_multiple_of(align) {
        call.fail(format_args!("{words:p} is not aligned to {align} bytes"));
    }
}

/// Returns the value that met the condition.
#[inline(always)]
pub(crate) unsafe fn until<T: Ord + Copy>(call: Call, word: *const T, comparison: i32, value: T) -> T {
    // SAFETY: the crate's terms.
    let words = unsafe { Words::new(call, word, 1, std::ptr::null(), comparison, Values::One(value)) };
    words.look(Mode::Wait, || words.met(0)).unwrap_or(value)
}

pub(crate) unsafe fn fetch_signal(call: Call, word: *const u64) -> u64 {
    // SAFETY: the crate's terms. Every value meets this condition.
    unsafe { until(call, word, CMP_GE, 0) }
}
