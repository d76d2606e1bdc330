//! What the same two CPUs can do with no library in the way, measured by two threads.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::pin;
use super::plan::{Buffers, Task, Test};
use super::workloads::window;

const TIME: Duration = Duration::from_millis(20);

/// Long enough for the follower to have gone to sleep, and to have left its CPU to us.
const SETTLE: Duration = Duration::from_millis(3);

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

/// The fewest seconds in which one message or access of a task could be done, where that can be said.
pub(super) fn measure(task: &Task, cpus: [usize; 2]) -> Result<Option<f64>> {
    std::thread::sleep(SETTLE);
    let (len, count) = (task.size, window(task.size));
    Ok(Some(match (task.test, task.buffers) {
        (Test::Latency, _) => line_transfer(cpus)? + if len > 16 { copy(len) } else { 0.0 },
        (Test::Rate | Test::Bandwidth, _) if len <= 16 => ring(cpus)?,
        // One core must read every byte of a private buffer. Two can share the reading of a shared one.
        (Test::Rate | Test::Bandwidth, Buffers::Private) => read(len, count),
        (Test::Rate | Test::Bandwidth, Buffers::Shared) => on_both(cpus, |_| read(len.div_ceil(2), count))?,
        (Test::Put | Test::Get, _) => copy(len),
        (Test::Atomic, _) => {
            let word = AtomicU64::new(0);
            repeat(|| _ = black_box(&word).fetch_add(1, AcqRel))
        }
        (Test::MatchPosted | Test::MatchUnexpected, _) => return Ok(None),
    }))
}

/// Seconds per call.
fn repeat(mut work: impl FnMut()) -> f64 {
    let mut calls = 1u64;
    loop {
        let start = Instant::now();
        (0..calls).for_each(|_| work());
        if start.elapsed() >= TIME / 2 {
            return start.elapsed().as_secs_f64() / calls as f64;
        }
        calls *= 2;
    }
}

/// Runs `work` on both CPUs, and returns what it gives on the first.
fn on_both(cpus: [usize; 2], work: impl Fn(bool) -> f64 + Sync) -> Result<f64> {
    let start = Barrier::new(2);
    std::thread::scope(|scope| {
        let second = scope.spawn(|| {
            let pinned = pin(cpus[1]);
            start.wait();
            work(false);
            pinned
        });
        start.wait();
        let seconds = work(true);
        second.join().map_err(|_| anyhow!("the floor's second thread failed"))?.map(|()| seconds)
    })
}

/// Waits until `word` is at least `value`, which it returns. It yields in case both share one CPU.
#[inline(always)]
fn await_value(word: &AtomicU64, value: u64) -> u64 {
    loop {
        for _ in 0..2000 {
            let seen = word.load(Acquire);
            if seen >= value {
                return seen;
            }
        }
        std::thread::yield_now();
    }
}

/// One cache line changes hands.
fn line_transfer(cpus: [usize; 2]) -> Result<f64> {
    const STOP: u64 = u64::MAX;
    let line = Line::default();
    on_both(cpus, |leads| {
        let mut turn = 0;
        while !leads && await_value(&line.0, turn + 1) != STOP {
            turn += 2;
            line.0.store(turn, Release);
        }
        let serve = || {
            line.0.store(turn + 1, Release);
            turn = await_value(&line.0, turn + 2);
        };
        let seconds = if leads { repeat(serve) / 2.0 } else { 0.0 };
        line.0.store(STOP, Release);
        seconds
    })
}

/// An endless stream of tag and payload through a bare ring, with no matching and no window.
fn ring(cpus: [usize; 2]) -> Result<f64> {
    const SLOTS: u64 = 1024;
    const MESSAGES: u64 = 4_000_000;
    let (slots, consumed) =
        ((0..SLOTS).map(|_| <[AtomicU64; 3]>::default()).collect::<Vec<_>>(), Line::default());
    on_both(cpus, |receives| {
        let (start, mut credit) = (Instant::now(), SLOTS);
        for number in 1..=MESSAGES {
            let [stamp, tag, payload] = &slots[(number % SLOTS) as usize];
            if receives {
                await_value(stamp, number);
                black_box((tag.load(Relaxed), payload.load(Relaxed)));
                if number % (SLOTS / 4) == 0 {
                    consumed.0.store(number, Release);
                }
            } else {
                if number > credit {
                    credit = await_value(&consumed.0, number - SLOTS) + SLOTS;
                }
                tag.store(number, Relaxed);
                payload.store(number, Relaxed);
                stamp.store(number, Release);
            }
        }
        start.elapsed().as_secs_f64() / MESSAGES as f64
    })
}

/// One copy of `len` bytes.
fn copy(len: usize) -> f64 {
    let (from, mut to) = (vec![1u8; len], vec![2u8; len]);
    repeat(|| black_box(&mut to).copy_from_slice(black_box(&from)))
}

/// Copying `len` bytes into the core's own cache, going round `count` buffers.
fn read(len: usize, count: usize) -> f64 {
    let (buffers, mut to) = (vec![vec![1u8; len]; count], vec![2u8; 16 << 10]);
    let mut buffers = buffers.iter().cycle();
    repeat(|| {
        for piece in buffers.next().into_iter().flat_map(|buffer| buffer.chunks(16 << 10)) {
            black_box(&mut to)[..piece.len()].copy_from_slice(piece);
        }
    })
}
