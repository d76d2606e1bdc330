//! No wake-up is lost, whether the sender or the sleeper pays for the fence.
//!
//! A real sleeper would hang. Here it only notes that it has gone to sleep, and in the end it must have been
//! woken if there is something for it.

#![cfg(loom)]

use std::sync::Arc;

use doorbell_core::Edge;
use doorbell_core::bell::{Attention, Bell, Reason};
use doorbell_core::ring::Ring;
use doorbell_loom_tests::{Memory, check, receive, send, until};
use loom::sync::atomic::{AtomicBool, Ordering, fence};

const PATH: u32 = 3;

struct Pair {
    memory: Memory,
    attention: Attention,
    bell: Bell,
    membarrier: Membarrier,
}

/// `membarrier` as its manual defines it: the other thread runs a full fence at some point of its program
/// between the call and its return. That thread offers each such point by calling `interrupt`.
#[derive(Default)]
struct Membarrier {
    is_requested: AtomicBool,
    is_served: AtomicBool,
}

impl Membarrier {
    fn call(&self) {
        self.is_requested.store(true, Ordering::Release);
        until(|| self.is_served.load(Ordering::Acquire).then_some(()));
    }

    fn interrupt(&self) -> bool {
        let is_requested = self.is_requested.load(Ordering::Acquire);
        if is_requested {
            fence(Ordering::SeqCst);
            self.is_served.store(true, Ordering::Release);
        }
        is_requested
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fencing {
    BySender,
    ByMembarrier,
    /// The sleeper counts on `membarrier`, and does not call it.
    Forgotten,
}

fn pair(fencing: Fencing) -> Arc<Pair> {
    let pair = Pair {
        memory: Memory::new(24),
        attention: Attention::default(),
        bell: Bell::default(),
        membarrier: Membarrier::default(),
    };
    if fencing == Fencing::BySender {
        pair.attention.require_fence();
    }
    Arc::new(pair)
}

/// One side does `work` and answers `reason`, while the other goes to sleep unless it `has_news`.
fn race(
    pair: &Arc<Pair>,
    fencing: Fencing,
    reason: Reason,
    work: impl FnOnce() + Send + 'static,
    has_news: impl FnOnce() -> bool,
) {
    let worker = loom::thread::spawn({
        let pair = pair.clone();
        move || {
            let mut served = fencing != Fencing::ByMembarrier || pair.membarrier.interrupt();
            work();
            served = served || pair.membarrier.interrupt();
            let wakes = pair.attention.answer(reason) && pair.bell.ring(PATH);
            until(|| (served || pair.membarrier.interrupt()).then_some(()));
            wakes
        }
    });
    pair.attention.request(reason);
    Attention::barrier(|| {
        if fencing == Fencing::ByMembarrier {
            pair.membarrier.call();
        }
    });
    let sleeps = !has_news() && pair.bell.fall_asleep();
    assert!(worker.join().unwrap() || !sleeps, "a wake-up was lost");
}

fn sleep_until_a_frame(fencing: Fencing) {
    let pair = pair(fencing);
    let (mut sender, receiver) = (pair.memory.end(0), pair.memory.end(1));
    race(&pair, fencing, Reason::FRAMES, move || assert!(send(&mut sender, 1, 1)), || receiver.has_frame());
}

fn sleep_until_there_is_room(fencing: Fencing) {
    let pair = pair(fencing);
    let (mut sender, mut receiver): (Ring, _) = (pair.memory.end(0), pair.memory.end(1));
    while send(&mut sender, 1, 1) {}
    let read_two = move || assert_eq!([(); 2].map(|()| receive(&mut receiver)), [Some(1); 2]);
    race(&pair, fencing, Reason::SPACE, read_two, || sender.peer_has_advanced());
}

#[test]
fn a_frame_or_room_wakes_a_sleeper_when_senders_fence() {
    check(None, || sleep_until_a_frame(Fencing::BySender));
    check(None, || sleep_until_there_is_room(Fencing::BySender));
}

#[test]
fn a_frame_or_room_wakes_a_sleeper_that_calls_membarrier() {
    check(None, || sleep_until_a_frame(Fencing::ByMembarrier));
    check(None, || sleep_until_there_is_room(Fencing::ByMembarrier));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn a_frame_needs_the_fences() {
    check(Some(Edge::Attention), || sleep_until_a_frame(Fencing::BySender));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn room_needs_the_fences() {
    check(Some(Edge::Attention), || sleep_until_there_is_room(Fencing::BySender));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn a_sender_that_does_not_fence_needs_membarrier() {
    check(None, || sleep_until_a_frame(Fencing::Forgotten));
}

/// Several paths share each bit of the bell, so the one that rang must be recognisable when it is heard.
fn unpark() {
    let pair = pair(Fencing::BySender);
    pair.attention.request(Reason::FRAMES);
    let sender = loom::thread::spawn({
        let pair = pair.clone();
        move || pair.attention.answer(Reason::FRAMES) && pair.bell.ring(PATH)
    });
    until(|| pair.bell.is_ringing().then_some(()));
    assert_eq!(pair.bell.take(), 1 << PATH);
    assert!(pair.attention.was_answered(), "the path stays parked");
    assert!(!sender.join().unwrap(), "nobody was asleep");
}

#[test]
fn a_parked_path_is_found_when_its_bell_rings() {
    check(None, unpark);
}

#[test]
#[should_panic = "the path stays parked"]
fn unparking_needs_the_bell_ordered() {
    check(Some(Edge::BellRung), unpark);
}
