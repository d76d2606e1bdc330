//! What the models share. `make loom` runs them; without `--cfg loom` this crate is empty.

#![cfg(loom)]

use std::ptr::NonNull;

use doorbell_core::ring::{EXPRESS_SIZE, Lane, Ring};
use doorbell_core::{Edge, ModelWord, Shared};

/// The search stops at this many preemptions in one execution, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
const PREEMPTIONS: usize = 3;

/// Explores a model, with one of its edges made relaxed if `weakened` names any.
pub fn check(weakened: Option<Edge>, model: impl Fn() + Send + Sync + 'static) {
    weakened.into_iter().for_each(Edge::weaken);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(PREEMPTIONS));
    builder.max_branches = 100_000;
    builder.check(model);
}

/// The memory that two ends of a ring share.
pub struct Memory(Vec<ModelWord>, usize);

// SAFETY: the cells are what loom watches for races; a real one is reported, never executed.
unsafe impl Sync for Memory {}
// SAFETY: as above.
unsafe impl Send for Memory {}

impl Memory {
    /// Memory for two rings of `size` bytes.
    pub fn new(size: usize) -> Self {
        Self((0..2 * (size + EXPRESS_SIZE + 8) / 4).map(|_| ModelWord::default()).collect(), size)
    }

    /// One of the two ends, each of which may be taken once. It must not outlive the memory.
    pub fn end(&self, side: usize) -> Ring {
        let (start, size) = (Shared::new(NonNull::from(&self.0[..]).cast()), self.1);
        // SAFETY: each lane is a ring, an express slot and a cursor, inside the vector.
        unsafe {
            let lane = |side: usize| {
                let ring = start.at(side * (size + EXPRESS_SIZE + 8));
                Lane { ring, express: ring.at(size), cursor: ring.at(size + EXPRESS_SIZE) }
            };
            Ring::new(lane(side), lane(1 - side), size)
        }
    }
}

/// Sends `words` copies of `value`, if there is room.
///
/// Each word is written as an atomic, so that old payload could be mistaken for a stamp, and as a cell, so
/// that loom reports any race on it.
pub fn send(ring: &mut Ring, value: u32, words: usize) -> bool {
    ring.find_room(4 * words)
        && ring.send(4 * words, |frame| {
            for word in 0..words {
                // SAFETY: the ring lends this many words.
                let ModelWord(atomic, cell) = unsafe { &*frame.as_ptr().add(word) };
                atomic.store(value, loom::sync::atomic::Ordering::Relaxed);
                // SAFETY: loom checks that the access is exclusive.
                cell.with_mut(|cell| unsafe { *cell = value });
            }
        })
}

/// The value of the next frame, if one has come.
pub fn receive(ring: &mut Ring) -> Option<u32> {
    let first = ring.receive(1, |frames| {
        frames.next().map(|(frame, len)| {
            // SAFETY: the ring lends `len` bytes, and loom checks that nobody writes them meanwhile.
            let words: Vec<u32> = (0..len / 4)
                .map(|word| unsafe { (*frame.as_ptr().add(word)).1.with(|cell| *cell) })
                .collect();
            assert!(!words.is_empty() && words.iter().all(|&word| word == words[0]), "a torn frame");
            words[0]
        })
    });
    first.expect("a stamp was nonsense")
}

/// A plain number, on which loom reports any race.
#[derive(Default)]
pub struct Watched(loom::cell::UnsafeCell<u32>);

// SAFETY: as for `Memory`.
unsafe impl Sync for Watched {}

impl Watched {
    /// Adds one, and returns the old value.
    pub fn increment(&self) -> u32 {
        // SAFETY: loom checks that the access is exclusive.
        self.0.with_mut(|value| unsafe { value.replace(*value + 1) })
    }
}

/// Tries until something comes of it.
pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}
