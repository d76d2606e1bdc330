//! Frames arrive whole and in order, through the ring and the express slot.

#![cfg(loom)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use doorbell_core::Edge;
use doorbell_loom_tests::{Memory, check, receive, send, until};

/// As payload, this looks like the stamp of a frame of one word.
const LIKE_A_STAMP: u32 = 4 << 3 | 1;

/// The first frame goes express, and the next two fill the ring. Each later one fits, by wrapping, only if
/// the receiver is seen to have read on. Neither side waits, which keeps the search small.
fn stream() {
    let memory = Arc::new(Memory::new(32));
    let (mut sender, mut receiver) = (memory.end(0), memory.end(1));
    assert!(send(&mut sender, 1, 1) && send(&mut sender, LIKE_A_STAMP | 2, 3));
    let thread = loom::thread::spawn({
        let memory = memory.clone();
        move || (Vec::from_iter((3..=5).filter(|&value| send(&mut sender, value, 1))), memory)
    });
    let mut received = Vec::from_iter((0..5).filter_map(|_| receive(&mut receiver)));
    let (sent, _) = thread.join().unwrap();
    received.extend(std::iter::from_fn(|| receive(&mut receiver)));
    assert_eq!(received, [&[1, LIKE_A_STAMP | 2], &sent[..]].concat());
    WRAPPED.fetch_or(sent.len() == 3, Relaxed);
    WAS_FULL.fetch_or(sent.len() == 1, Relaxed);
}

static WRAPPED: AtomicBool = AtomicBool::new(false);
static WAS_FULL: AtomicBool = AtomicBool::new(false);

#[test]
fn a_stream_is_full_empty_and_wraps() {
    check(None, stream);
    assert!(WRAPPED.load(Relaxed) && WAS_FULL.load(Relaxed));
}

#[test]
#[should_panic = "Causality violation"]
fn a_stream_needs_its_stamps_ordered() {
    check(Some(Edge::FrameReady), stream);
}

#[test]
#[should_panic = "Causality violation"]
fn a_stream_needs_its_cursor_ordered() {
    check(Some(Edge::SpaceFree), stream);
}

/// Whether a frame goes express depends on whether the reply has been seen, so the two kinds interleave in
/// every way.
fn conversation() {
    let memory = Arc::new(Memory::new(64));
    let (mut asker, mut answerer) = (memory.end(0), memory.end(1));
    let thread = loom::thread::spawn(move || {
        let mut answers = Vec::new();
        for value in 1..=4 {
            assert!(send(&mut asker, value, 1));
            answers.extend(receive(&mut asker));
        }
        assert!(answers.iter().copied().eq(11..11 + answers.len() as u32));
        memory
    });
    for value in 1..=4 {
        assert_eq!(until(|| receive(&mut answerer)), value);
        assert!(value > 2 || send(&mut answerer, 10 + value, 1));
    }
    thread.join().unwrap();
}

#[test]
fn express_and_ring_frames_keep_their_order() {
    check(None, conversation);
}

#[test]
#[should_panic = "Causality violation"]
fn the_express_slot_needs_its_stamps_ordered() {
    check(Some(Edge::FrameReady), conversation);
}
