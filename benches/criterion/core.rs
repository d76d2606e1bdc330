//! What the ring, the matcher and the sequence ring cost on one core, with no other in the way.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use criterion::{BenchmarkId, Criterion, Throughput};
use doorbell_core::ring::{EXPRESS_SIZE, Lane, Ring};
use doorbell_core::sequence::{Seq, SequenceRing};
use doorbell_core::{Match, Matcher, Memory, Peer, Shared};

const BURST: u32 = 64;

fn shuffled(count: u32) -> Vec<u32> {
    let mut order = Vec::from_iter(0..count);
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    order
}

fn ring(criterion: &mut Criterion) {
    const SIZE: usize = 1 << 19;
    #[derive(Clone)]
    #[repr(align(64))]
    struct Line(#[expect(dead_code, reason = "it is reached through the ring")] [u8; 64]);

    let mut group = criterion.benchmark_group("ring");
    group.throughput(Throughput::Elements(BURST.into()));
    for len in [20, 268, 4108] {
        let mut memory = vec![Line([0; 64]); 2 * SIZE / 64 + 3];
        let start = Shared::new(NonNull::from(&mut memory[..]).cast());
        // SAFETY: the memory is two rings, an express line and two cursors, and outlives both ends.
        let [mut sender, mut receiver] = [0, 1].map(|side| unsafe {
            let lane = |side| Lane {
                ring: start.at(side * SIZE),
                express: start.at(2 * SIZE + side * EXPRESS_SIZE),
                cursor: start.at(2 * SIZE + 64 + side * 64),
            };
            Ring::new(lane(side), lane(1 - side), SIZE)
        });
        group.bench_function(BenchmarkId::new("send and receive", len), |bencher| {
            bencher.iter(|| {
                for _ in 0..BURST {
                    // SAFETY: the ring lends `len` bytes.
                    let fill = |frame: Shared| unsafe { frame.as_ptr().write_bytes(1, len) };
                    assert!(sender.find_room(len) && sender.send(len, fill));
                }
                assert_eq!(
                    receiver.receive(BURST, |frames| frames.map(black_box).count()),
                    Ok(BURST as usize)
                );
            });
        });
    }
}

fn matcher(criterion: &mut Criterion) {
    let (mut group, peer) = (criterion.benchmark_group("matcher"), Peer::from_bits(1).unwrap());
    for depth in [16, 4096, 100_000] {
        let mut memory = vec![MaybeUninit::uninit(); Matcher::size(depth)];
        let mut matcher = Matcher::new(Memory::new(&mut memory), depth).unwrap();
        // As under an MPI, every receive ignores a bit.
        let post = |matcher: &mut Matcher, name: u32| {
            matcher.post(name, Match::tag(u64::from(name) * 7919).ignoring(1 << 60).from(peer))
        };
        let arrive = |matcher: &mut Matcher, name: u32| matcher.arrive(name, peer, u64::from(name) * 7919);
        group.throughput(Throughput::Elements(depth.into()));
        for (name, order) in [("in order", Vec::from_iter(0..depth)), ("shuffled", shuffled(depth))] {
            group.bench_function(BenchmarkId::new(format!("posted, {name}"), depth), |bencher| {
                bencher.iter(|| {
                    (0..depth).for_each(|name| assert_eq!(post(&mut matcher, name), Ok(None)));
                    order.iter().for_each(|&name| assert_eq!(arrive(&mut matcher, name), Ok(Some(name))));
                });
            });
            group.bench_function(BenchmarkId::new(format!("unexpected, {name}"), depth), |bencher| {
                bencher.iter(|| {
                    (0..depth).for_each(|name| assert_eq!(arrive(&mut matcher, name), Ok(None)));
                    order.iter().for_each(|&name| assert_eq!(post(&mut matcher, name), Ok(Some(name))));
                });
            });
        }
    }
}

fn sequence_ring(criterion: &mut Criterion) {
    let (mut slots, order, mut now) = ([0u32; BURST as usize], shuffled(BURST), Seq::new(u32::MAX));
    let mut ring = SequenceRing::new(&mut slots).unwrap();
    let mut group = criterion.benchmark_group("sequence ring");
    group.throughput(Throughput::Elements(BURST.into())).bench_function("hold and take", |bencher| {
        bencher.iter(|| {
            order.iter().for_each(|&ahead| ring.hold(now, now.plus(ahead), ahead + 1).unwrap());
            (0..BURST).for_each(|turn| assert_eq!(ring.take(now.plus(turn)), Some(turn + 1)));
            now = now.plus(BURST);
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    [ring, matcher, sequence_ring].into_iter().for_each(|bench| bench(&mut criterion));
    criterion.final_summary();
}
