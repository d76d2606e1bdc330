//! How connections are made, and who is kept out.

use std::time::Duration;

use doorbell::{Address, Admission, ConnectionState, Counter, ErrorKind, Label, Match, Queue};

use crate::job::{MEMORY_FIGURES, is_emulated, job, memory, open_descriptors};
use crate::{failure, pattern};

#[test]
fn the_first_send_to_a_busy_peer_is_accepted_and_waits_for_it() {
    job(2).run(|rank| {
        if rank.number == 0 {
            let peer = rank.other();
            let send = rank.post_send(peer, 1, "first");
            rank.idle(1000);
            assert_eq!(rank.state(peer).unwrap(), ConnectionState::ReqSent);
            rank.barrier();
            return rank.wait(send).unwrap().1;
        }
        rank.barrier();
        // It has connected before its address is added, and keeps its handle.
        let message = rank.recv(1, &mut [0u8; 5]).unwrap();
        assert_eq!(message.peer, rank.other());
    });
}

#[test]
fn requests_that_cross_make_one_connection() {
    job(2).run(|rank| {
        for _ in 0..50 {
            let mut endpoint = rank.domain().endpoint().unwrap();
            let address = rank.exchange(endpoint.address())[1 - rank.number];
            let peer = endpoint.add_peer(&address).unwrap();
            let send = endpoint.post_send(peer, 1, "crossing");
            rank.barrier();
            assert_eq!(endpoint.recv(1, &mut [0u8; 8]).unwrap().peer, peer);
            endpoint.wait(send).unwrap();
            assert_eq!(endpoint.counters().get(Counter::Connections), 1);
        }
    });
}

#[test]
fn a_listener_accepts_and_rejects_with_private_data() {
    job(2).run(|rank| {
        let data = pattern(doorbell::MAX_PRIVATE_DATA, 1);
        if rank.number == 0 {
            rank.listen(7, Admission::AddressHolders)
                .and_then(|()| rank.listen(8, Admission::Anyone))
                .unwrap();
            assert_eq!(failure(rank.listen(7, Admission::Anyone)), ErrorKind::InUse);
            let first = rank.incoming(None).unwrap();
            assert_eq!((first.port, &first.private_data), (7, &data));
            rank.reject(first, b"no").unwrap();
            let second = rank.incoming(None).unwrap();
            assert_eq!(
                failure(rank.probe(1, Some(Duration::from_millis(20)))),
                ErrorKind::TimedOut,
                "nothing is granted yet"
            );
            let peer = rank.accept(second, Queue::default(), &data).unwrap();
            assert_eq!(rank.recv(1, &mut [0u8; 5]).unwrap().peer, peer);
            let ended = rank.watch(peer);
            return rank.wait(ended).unwrap().1;
        }
        let (whole, public) = (rank.addresses[0], rank.addresses[0].without_secret());
        assert_eq!(failure(rank.connect(&whole, 7, Queue::default(), &[0; 97])), ErrorKind::InvalidArgument);
        for (address, port, expected, answer) in [
            (whole, 9, ErrorKind::NoListener, &b""[..]),
            (public, 7, ErrorKind::WrongSecret, b""),
            (whole, 7, ErrorKind::Rejected, b"no"),
        ] {
            let peer = rank.connect(&address, port, Queue::default(), &data).unwrap();
            assert_eq!(
                (failure(rank.wait_connected(peer)), rank.private_data(peer).unwrap()),
                (expected, answer)
            );
        }
        let peer = rank.connect(&public, 8, Queue::default(), b"").unwrap();
        rank.send(peer, 1, "hello").unwrap();
        assert_eq!(rank.private_data(peer).unwrap(), data);
        rank.disconnect(peer).unwrap();
        assert_eq!(failure(rank.send(peer, 1, "")), ErrorKind::Disconnected);
    });
}

#[test]
fn connections_to_one_peer_have_their_own_or_a_shared_queue() {
    job(2).run(|rank| {
        let (queues, address) =
            ([Queue::Own, Queue::Shared(5), Queue::Shared(5), Queue::Shared(6)], rank.addresses[0]);
        if rank.number == 1 {
            for number in 0..4 {
                let peer = rank.connect(&address, 7, Queue::default(), b"").unwrap();
                rank.send(peer, Label::untagged().with_data(number).until(doorbell::Until::Delivered), "")
                    .unwrap();
            }
            return;
        }
        rank.listen(7, Admission::AddressHolders).unwrap();
        let peers = queues
            .map(|queue| rank.incoming(None).and_then(|incoming| rank.accept(incoming, queue, b"")).unwrap());
        let patterns = [
            Match::shared_queue(6),
            Match::shared_queue(5),
            Match::shared_queue(5),
            Match::untagged().from(peers[0]),
        ];
        for (pattern, number) in patterns.into_iter().zip([3, 1, 2, 0]) {
            let message = rank.recv(pattern, &mut [0u8; 0]).unwrap();
            assert_eq!((message.peer, message.data), (peers[number], Some(number as u64)));
            assert_eq!(failure(rank.probe(Match::untagged(), Some(Duration::ZERO))), ErrorKind::TimedOut);
        }
    });
}

#[test]
fn an_address_with_another_secret_or_no_owner_gets_nowhere() {
    job(2).run(|rank| {
        if rank.number == 0 {
            assert_eq!(rank.recv(Match::any_tag(), &mut [0u8; 0]).unwrap().tag, 2);
            // A datagram whose refusal is lost comes again.
            let most = if rank.link.is("verbs") { 20 } else { 1 };
            return assert!((1..=most).contains(&rank.counters().get(Counter::BadFrames)));
        }
        let mut bytes = rank.addresses[0].to_bytes();
        bytes[63] ^= 1;
        let gone = rank.domain().endpoint().unwrap().address();
        for (address, expected) in
            [(Address::from_bytes(&bytes).unwrap(), ErrorKind::WrongSecret), (gone, ErrorKind::Unreachable)]
        {
            let peer = rank.add_peer(&address).unwrap();
            assert_eq!(failure(rank.send(peer, 1, "")), expected);
            rank.remove_peer(peer).unwrap();
            assert_eq!(failure(rank.send(peer, 1, "")), ErrorKind::UnknownPeer);
        }
        let peer = rank.other();
        rank.send(peer, 2, "").unwrap();
    });
}

#[test]
fn silent_and_babbling_callers_cost_little_and_delay_nobody() {
    job(2).on_shared_memory().run(|rank| {
        if rank.number == 0 {
            let before = open_descriptors();
            rank.barrier();
            rank.recv(1, &mut [0u8; 0]).unwrap();
            assert!(open_descriptors() <= before + 70);
            return rank.barrier();
        }
        rank.barrier();
        let name = format!("doorbell-{:016x}", rank.addresses[0].id());
        let callers: Vec<_> = (0..300).map(|_| doorbell_sys::Socket::connect(&name).unwrap()).collect();
        for (seed, caller) in (0..).zip(&callers[..100]) {
            _ = caller.send([&b"GET / HTTP/1.1\r\n\r\n"[..], &pattern(16, seed)][seed as usize % 2], &[]);
        }
        let peer = rank.other();
        rank.send(peer, 1, "").unwrap();
        rank.barrier();
    });
}

#[test]
fn a_peer_that_scribbles_on_its_rings_loses_only_its_own_connection() {
    job(3).on_shared_memory().killing(1).run(|rank| {
        let first = (rank.number != 2).then(|| rank.meet());
        // Stamps with a length beyond any ring, wherever the reader is and whichever turn it expects.
        for stamp in [0x7FFF_FFF1u32, 0x7FFF_FFF3] {
            rank.barrier();
            if rank.number == 1 {
                fill_own_rings(stamp);
            }
            rank.barrier();
            if rank.number == 0 {
                rank.idle(5);
            }
        }
        rank.barrier();
        match rank.number {
            0 => assert_eq!(failure(rank.send(first.unwrap(), 1, "")), ErrorKind::Protocol),
            1 => rank.die(),
            _ => {}
        }
        let other = 2 - rank.number;
        rank.greet(other);
    });
}

fn fill_own_rings(word: u32) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut bounds = maps.lines().find(|line| line.contains("doorbell-rings")).unwrap().split(['-', ' ']);
    let [start, end] = [(); 2].map(|()| usize::from_str_radix(bounds.next().unwrap(), 16).unwrap());
    let rings = start + doorbell_sys::page_size();
    // SAFETY: the range is mapped, and the library treats it as memory that a peer may write at any time.
    unsafe { std::slice::from_raw_parts_mut(rings as *mut u32, (end - rings) / 4) }.fill(word);
}

#[test]
fn a_server_returns_to_its_baseline_after_many_clients() {
    let clients = if cfg!(feature = "full") { 5000 } else { 600 };
    job(2).set("MAX_PEERS", "100").partly_needs_real_cpu(MEMORY_FIGURES).run(|rank| {
        let mut baseline = None;
        for client in 0..clients {
            if rank.number == 1 {
                let mut endpoint = rank.domain().endpoint().unwrap();
                let server = endpoint.add_peer(&rank.addresses[0]).unwrap();
                endpoint.send(server, 1, "").and_then(|()| endpoint.disconnect(server)).unwrap();
                continue;
            }
            let peer = rank.recv(1, &mut [0u8; 0]).unwrap().peer;
            let ended = rank.watch(peer);
            rank.wait(ended).unwrap();
            let (bytes, descriptors) = (memory("RssAnon"), open_descriptors());
            if client >= 200 {
                let (first_bytes, first_descriptors) = *baseline.get_or_insert((bytes, descriptors));
                assert!(is_emulated() || bytes < first_bytes + (256 << 10));
                assert!(descriptors <= first_descriptors + 2);
            }
        }
    });
}
