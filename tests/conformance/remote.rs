//! Puts, gets and atomics.

use std::sync::atomic::Ordering;

use doorbell::{Access, Atomic, AtomicOp, Endpoint, ErrorKind, Gather, Remote, Signal};

use crate::job::{Rank, job};
use crate::{failure, pattern};

const MAPPED: u64 = 1;
const REGISTERED: u64 = 2;

/// Rank 1 owns a mapped and a registered region, and serves them while rank 0 uses each in turn, attached
/// and by key.
fn with_each_region(len: usize, access: Access, mut initiate: impl FnMut(&mut Rank, Remote, bool)) {
    job(2).run(|rank| {
        let peer = rank.meet();
        if rank.number == 1 {
            let domain = rank.domain().clone();
            let _regions = (
                domain.region_with_key(MAPPED, len, access).unwrap(),
                domain.register(Some(REGISTERED), vec![0u64; len / 8], access).unwrap(),
            );
            rank.barrier();
            rank.recv(0, &mut [0u8; 0]).unwrap();
            return;
        }
        rank.barrier();
        for key in [MAPPED, REGISTERED] {
            let attached = rank.attach(peer, key).unwrap();
            assert_eq!(
                (attached.length(), attached.is_direct()),
                (len as u64, rank.link.is("verbs") || key == MAPPED && rank.link.is("shm"))
            );
            initiate(rank, attached, true);
            initiate(rank, Remote::by_key(peer, key), false);
        }
        rank.send(peer, 0, "").unwrap();
    });
}

#[test]
fn what_is_put_can_be_got() {
    let mut seed = 0;
    with_each_region(1 << 20, Access::READ_WRITE, |rank, region, _| {
        for len in [0, 1, 16, 17, 1343, 1345, 8192, 8193, 70_000, (1 << 20) - 3] {
            seed += 1;
            let (bytes, mut got) = (pattern(len, seed), vec![0u8; len]);
            if seed % 2 == 0 {
                rank.put(&region, 3, &bytes)
            } else {
                rank.put(&region, 3, &Gather::new(bytes.chunks(999)))
            }
            .unwrap();
            rank.fence(region.peer()).and_then(|()| rank.get(&region, 3, &mut got)).unwrap();
            assert!(got == bytes, "{len} bytes");

            let get = rank.post_get(&region, 3, vec![0u8; len]);
            rank.fence(region.peer()).unwrap();
            let put = rank.post_put(&region, 3, vec![0u8; len]);
            assert!(rank.wait(get).unwrap().0 == bytes, "a put overtook the get before its fence");
            rank.wait(put).unwrap();
            rank.flush(region.peer()).unwrap();
        }
    });
}

#[test]
fn each_atomic_does_what_it_says_to_just_its_word() {
    with_each_region(64, Access::READ_WRITE, |rank, region, _| {
        use AtomicOp::*;
        let steps = [
            (Swap, 12, 0, 12),
            (Add, u64::MAX, 0, 11),
            (And, 6, 0, 2),
            (Or, 9, 0, 11),
            (Xor, 1, 0, 10),
            (CompareSwap, 5, 9, 10),
            (CompareSwap, 5, 10, 5),
            (Load, 99, 0, 5),
        ];
        for is_narrow in [false, true] {
            rank.put(&region, 0, &[0u64, u64::MAX]).and_then(|()| rank.flush(region.peer())).unwrap();
            let (offset, mut value) = (if is_narrow { 4 } else { 0 }, 0);
            for (op, operand, expected, after) in steps {
                let atomic =
                    if is_narrow { Atomic::u32(op, operand as u32) } else { Atomic::u64(op, operand) };
                assert_eq!(rank.fetch(&region, offset, atomic.expecting(expected)).unwrap(), value, "{op:?}");
                value = after;
            }
            let mut words = [0u32; 4];
            rank.get(&region, 0, &mut words).unwrap();
            assert_eq!((words[0] + words[1], words[2]), (5, u32::MAX));
        }
    });
}

/// A write that only the target can refuse is reported by the next flush, and by that one alone.
fn refusal(rank: &mut Rank, region: &Remote, result: Result<(), doorbell::Error>) -> ErrorKind {
    let kind = failure(result.and_then(|()| rank.flush(region.peer())));
    rank.flush(region.peer()).unwrap();
    kind
}

#[test]
fn an_access_out_of_bounds_or_misaligned_changes_nothing() {
    with_each_region(64, Access::READ_WRITE, |rank, region, _| {
        let (add, mut bytes) = (Atomic::u64(AtomicOp::Add, 1), [1u8; 64]);
        for offset in [57, 65, u64::MAX - 3] {
            let put = rank.put(&region, offset, &[1u64]);
            assert_eq!(refusal(rank, &region, put), ErrorKind::OutOfBounds);
            assert_eq!(failure(rank.get(&region, offset, &mut [0u64])), ErrorKind::OutOfBounds);
        }
        let signalled =
            rank.put_signal(&region, 60, &[1u64], Signal { region: &region, offset: 0, atomic: add });
        assert_eq!(refusal(rank, &region, signalled), ErrorKind::OutOfBounds);
        assert_eq!(failure(rank.fetch(&region, 4, add)), ErrorKind::Misaligned);
        let update = rank.update(&region, 4, add);
        assert_eq!(refusal(rank, &region, update), ErrorKind::Misaligned);
        assert_eq!(failure(rank.attach(region.peer(), 3)), ErrorKind::AccessDenied);
        rank.get(&region, 0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 64]);
    });
}

#[test]
fn a_read_only_region_cannot_be_written() {
    with_each_region(64, Access::READ, |rank, region, _| {
        let put = rank.put(&region, 0, "x");
        assert_eq!(refusal(rank, &region, put), ErrorKind::AccessDenied);
        assert_eq!(failure(rank.fetch(&region, 0, Atomic::u32(AtomicOp::Swap, 1))), ErrorKind::AccessDenied);
        assert_eq!(rank.fetch(&region, 0, Atomic::u64(AtomicOp::Load, 0)).unwrap(), 0);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(
            maps.lines().filter(|line| line.contains("doorbell-heap")).all(|line| line.contains(" r--s "))
        );
    });
}

#[test]
fn a_mapped_region_needs_no_call_by_its_owner_and_ends_with_its_drop() {
    job(2).on_shared_memory().run(|rank| {
        let (peer, region) = (rank.meet(), rank.domain().region(64, Access::READ_WRITE).unwrap());
        let key = rank.gather(region.key())[1 - rank.number];
        let remote = rank.attach(peer, key).unwrap();
        rank.meet();
        if rank.number == 1 {
            while region.atomic_u64(0).load(Ordering::Acquire) == 0 {
                std::thread::yield_now();
            }
            assert_eq!(region[8..13].to_vec(), b"hello");
            drop(region);
            rank.barrier();
            rank.recv(0, &mut [0u8; 0]).unwrap();
            return;
        }
        rank.put_signal(
            &remote,
            8,
            "hello",
            Signal { region: &remote, offset: 0, atomic: Atomic::u64(AtomicOp::Add, 1) },
        )
        .unwrap();
        rank.barrier();
        assert_eq!(failure(rank.get(&remote, 0, &mut [0u8])), ErrorKind::AccessDenied);
        rank.send(peer, 0, "").unwrap();
    });
}

/// The bytes and the flag each go by a mapping or as frames, in all four combinations.
#[test]
fn a_signal_or_a_fence_keeps_a_flag_behind_its_bytes() {
    job(2).run(|rank| {
        let (peer, len) = (rank.meet(), 20_000);
        let region = rank.domain().region_with_key(MAPPED, 8 + len, Access::READ_WRITE).unwrap();
        rank.barrier();
        let ways = [rank.attach(peer, MAPPED).unwrap(), Remote::by_key(peer, MAPPED)];
        for round in 1..=400u64 {
            if rank.number == 1 {
                rank.wait_until(None, || region.atomic_u64(0).load(Ordering::Acquire) == round).unwrap();
                assert!(region[8..].to_vec() == pattern(len, round), "round {round}");
                rank.send(peer, 0, "").unwrap();
                continue;
            }
            let (data, flag, atomic) = (
                &ways[round as usize & 1],
                &ways[round as usize >> 1 & 1],
                Atomic::u64(AtomicOp::Swap, round),
            );
            if round & 4 == 0 {
                rank.put_signal(data, 8, &pattern(len, round), Signal { region: flag, offset: 0, atomic })
                    .unwrap();
            } else {
                rank.put(data, 8, &pattern(len, round))
                    .and_then(|()| rank.fence(peer))
                    .and_then(|()| rank.update(flag, 0, atomic))
                    .unwrap();
            }
            rank.recv(0, &mut [0u8; 0]).unwrap();
        }
    });
}

#[test]
fn owner_mapping_peer_and_framed_peer_add_to_one_word_exactly() {
    const EACH: u64 = 20_000;
    job(3).run(|rank| {
        let (region, owner) =
            (rank.domain().region_with_key(MAPPED, 8, Access::READ_WRITE).unwrap(), rank.peer(0));
        rank.barrier();
        let remote = if rank.number == 1 {
            rank.attach(owner, MAPPED).unwrap()
        } else {
            Remote::by_key(owner, MAPPED)
        };
        let mut seen: Vec<u64> = (0..EACH)
            .map(|_| match rank.number {
                0 => rank.progress().map(|_| region.atomic_u64(0).fetch_add(1, Ordering::AcqRel)).unwrap(),
                _ => rank.fetch(&remote, 0, Atomic::u64(AtomicOp::Add, 1)).unwrap(),
            })
            .collect();
        if rank.number != 0 {
            return rank.send(owner, 0, &seen).unwrap();
        }
        seen.resize(3 * EACH as usize, 0);
        seen.chunks_mut(EACH as usize).skip(1).for_each(|theirs| _ = rank.recv(0, theirs).unwrap());
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..3 * EACH));
    });
}

#[test]
fn a_second_endpoint_serves_the_regions_of_its_domain() {
    job(2).run(|rank| {
        let (mut service, region) = (
            rank.domain().endpoint().unwrap(),
            rank.domain().register(Some(REGISTERED), vec![0u64], Access::READ_WRITE).unwrap(),
        );
        let address = rank.exchange(service.address())[1 - rank.number];
        let server = std::thread::spawn(move || service.recv(0, &mut [0u8; 0]).unwrap());
        let (peer, value) = (rank.add_peer(&address).unwrap(), rank.number as u64 + 1);
        rank.put(&Remote::by_key(peer, REGISTERED), 0, &[value]).and_then(|()| rank.flush(peer)).unwrap();
        rank.barrier();
        assert_eq!(region.into_inner(), [3 - value]);
        rank.send(peer, 0, "").unwrap();
        server.join().unwrap();
    });
}

#[test]
fn spinning_on_a_remote_word_moves_the_sends_that_it_waits_for() {
    job(2).run(|rank| {
        let (peer, region) =
            (rank.meet(), rank.domain().region_with_key(MAPPED, 8, Access::READ_WRITE).unwrap());
        rank.barrier();
        let remote = rank.attach(peer, MAPPED).unwrap();
        if rank.number == 0 {
            let send = rank.post_send(peer, 1, pattern(8 << 20, 1));
            while rank.fetch(&remote, 0, Atomic::u64(AtomicOp::Add, 0)).unwrap() == 0 {}
            rank.wait(send).unwrap();
        } else {
            rank.recv(1, &mut vec![0u8; 8 << 20]).unwrap();
            region.write(0, &1u64);
        }
        rank.meet();
    });
}

#[test]
fn a_remote_region_is_refused_by_another_endpoint() {
    job(1).run(|rank| {
        let (_region, address) =
            (rank.domain().region_with_key(MAPPED, 8, Access::READ_WRITE), rank.address());
        let peer = rank.add_peer(&address).unwrap();
        let remote = rank.attach(peer, MAPPED).unwrap();
        // The generations of two endpoints' handles are random, and may agree.
        let mut others = std::iter::repeat_with(|| Endpoint::new().unwrap());
        let mut other = others
            .find_map(|mut other| (other.add_peer(&other.address()).unwrap() != peer).then_some(other))
            .unwrap();
        assert_eq!(failure(other.put(&remote, 0, "oops")), ErrorKind::UnknownPeer);
    });
}
