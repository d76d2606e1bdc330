//! What many peers cost.

use doorbell::{Address, Match};

use crate::job::{MEMORY_FIGURES, Rank, is_emulated, job, limit_descriptors, memory, open_descriptors};

/// Sends `outgoing` to every other rank, and receives from each into one of `incoming`.
fn all_to_all(rank: &mut Rank, outgoing: &std::sync::Arc<[u8]>, incoming: &mut Vec<Vec<u8>>) {
    let (ranks, me) = (rank.addresses.len(), rank.number);
    let peers: Vec<_> = (1..ranks).map(|step| rank.peer((me + step) % ranks)).collect();
    let receives: Vec<_> = peers
        .iter()
        .zip(incoming.drain(..))
        .map(|(&peer, buffer)| rank.post_recv(Match::tag(1).from(peer), buffer))
        .collect();
    let sends: Vec<_> = peers.iter().map(|&peer| rank.post_send(peer, 1, outgoing.clone())).collect();
    for (step, (receive, send)) in (1..).zip(receives.into_iter().zip(sends)) {
        let (bytes, _) = rank.wait(receive).unwrap();
        assert!([bytes[0], bytes[bytes.len() - 1]] == [((me + step) % ranks) as u8; 2]);
        incoming.push(bytes);
        rank.wait(send).unwrap();
    }
}

#[test]
fn an_all_to_all_of_mebibytes_among_64_costs_each_at_most_8_mib() {
    job(64).on_shared_memory().partly_needs_real_cpu(MEMORY_FIGURES).run(|rank| {
        let (outgoing, mut incoming) =
            (vec![rank.number as u8; 1 << 20].into(), vec![vec![0xFF; 1 << 20]; 63]);
        // The endpoint is made anew, so that all of it counts.
        std::fs::write("/proc/self/clear_refs", "5").unwrap();
        let before = memory("VmHWM");
        **rank = doorbell::Endpoint::new().unwrap();
        rank.addresses = rank.exchange(rank.address());
        (0..if cfg!(feature = "full") { 4 } else { 1 })
            .for_each(|_| all_to_all(rank, &outgoing, &mut incoming));
        let cost = memory("VmHWM") - before;
        eprintln!("the all-to-all cost {cost} bytes");
        assert!(is_emulated() || cost <= 8 << 20);
    });
}

#[test]
fn two_hundred_and_fifty_six_peers_fit_a_thousand_descriptors() {
    job(257).on_shared_memory().run(|rank| {
        limit_descriptors(1024);
        if rank.number != 0 {
            let hub = rank.peer(0);
            let send = rank.post_send(hub, 1, "");
            rank.barrier();
            rank.recv(1, &mut [0u8; 0]).unwrap();
            rank.wait(send).unwrap();
            return rank.barrier();
        }
        // Every request crosses one from the other side, which is the worst case.
        let peers: Vec<_> = (1..=256).map(|number| rank.peer(number)).collect();
        let sends: Vec<_> = peers.iter().map(|&peer| rank.post_send(peer, 1, "")).collect();
        rank.barrier();
        peers.iter().for_each(|&peer| _ = rank.recv(Match::tag(1).from(peer), &mut [0u8; 0]).unwrap());
        sends.into_iter().for_each(|send| rank.wait(send).unwrap().1);
        // Those of the requests that lost go a little later.
        while open_descriptors() >= 2 * 256 + 20 {
            rank.idle(10);
        }
        rank.barrier();
    });
}

#[test]
fn a_known_but_unused_peer_costs_at_most_128_bytes() {
    job(1).on_shared_memory().partly_needs_real_cpu(MEMORY_FIGURES).run(|rank| {
        let (mut bytes, count) = (rank.address().to_bytes(), 50_000u64);
        let before = (memory("RssAnon"), open_descriptors());
        for id in 0..count {
            bytes[40..48].copy_from_slice(&id.to_le_bytes());
            rank.add_peer(&Address::from_bytes(&bytes).unwrap()).unwrap();
        }
        let cost = (memory("RssAnon") - before.0) as u64 / count;
        assert!(is_emulated() || (64..=128).contains(&cost), "{cost} bytes");
        assert_eq!(open_descriptors(), before.1);
    });
}

#[test]
fn a_ring_that_has_grown_gives_its_memory_back() {
    job(2).on_shared_memory().partly_needs_real_cpu("the emulator ignores MADV_REMOVE").run(|rank| {
        let (peer, mut bytes) = (rank.meet(), vec![1u8; 4 << 20]);
        let before = memory("RssShmem");
        for round in 0.. {
            let has_grown = u64::from(memory("RssShmem") > before + (1 << 20));
            if rank.number == 0 {
                rank.send(peer, round, &bytes).unwrap()
            } else {
                _ = rank.recv(round, &mut bytes).unwrap()
            }
            if rank.gather(has_grown) == [1, 1] {
                break;
            }
        }
        if is_emulated() {
            return;
        }
        // The sender sleeps until it is told, with no timeout to wake it.
        while rank.number == 1 && memory("RssShmem") > before + (128 << 10) {
            rank.idle(50);
        }
        rank.meet();
        while memory("RssShmem") > before + (128 << 10) {
            rank.idle(50);
        }
        rank.meet();
    });
}
